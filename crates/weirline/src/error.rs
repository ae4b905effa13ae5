//! Why an engine did not start, or stopped.

use std::fmt;
use std::ops::Range;

/// A setting that cannot be used as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The setting's path in a config file, such as `["retry", "attempts"]`.
    pub setting: Vec<String>,
    /// What is wrong, and how to fix it.
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.setting.join("."), self.message)
    }
}

/// Where a record is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Position {
    /// Its topic.
    pub topic: String,
    /// Its partition.
    pub partition: i32,
    /// Its offset.
    pub offset: i64,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}] offset {}", self.topic, self.partition, self.offset)
    }
}

/// Why an engine did not start, or stopped. Whatever the cause, nothing unsettled is committed.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings are wrong.
    #[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
    Settings(Vec<Problem>),

    /// No broker answered at the start.
    #[error(
        "cannot reach Kafka at {brokers}: {cause}. Check the address and port, that the brokers \
         are running, their advertised listeners, and the TLS and SASL properties"
    )]
    Unreachable {
        /// The addresses tried.
        brokers: String,
        /// The client's last complaint.
        cause: String,
    },

    /// A source topic cannot be read.
    #[error("topic \"{topic}\" {reason}")]
    Topic {
        /// Its name.
        topic: String,
        /// What is wrong, and what to check.
        reason: String,
    },

    /// A topic that the engine writes to cannot keep what it is given.
    #[error("topic \"{topic}\", which Weirline writes to, {reason}")]
    DeadLetterTopic {
        /// Its name.
        topic: String,
        /// What is wrong, and what to do.
        reason: String,
    },

    /// A record cannot succeed, and the policy is [`Stop`](crate::DeadLetterPolicy::Stop).
    #[error("stopped at a bad record, {at}, which is not committed: {class}: {message}")]
    BadRecord {
        /// Where the record is.
        at: Position,
        /// The sort of failure.
        class: String,
        /// The last failure, in words.
        message: String,
    },

    /// The handler returned [`Failure::fatal`](crate::Failure::fatal).
    #[error("the handler cannot go on, at {at}: {message}")]
    Fatal {
        /// The record that it was handling, or the first of its batch.
        at: Position,
        /// The handler's words.
        message: String,
    },

    /// Retention deleted records before they were read.
    #[error(
        "{topic}[{partition}]: offsets {} to {} were deleted before they were read. Set on_gap to \
         \"continue\" to go on without them",
        lost.start, lost.end - 1
    )]
    Gap {
        /// The topic.
        topic: String,
        /// The partition.
        partition: i32,
        /// The offsets that are gone.
        lost: Range<i64>,
    },

    /// The log lost records that had been read, as after an unclean leader election.
    #[error(
        "the log was truncated below {at}. The commit is moved back to {resume_at}, where the next \
         run starts; records applied from there on may no longer be in the topic"
    )]
    Truncated {
        /// How far the group had read.
        at: Position,
        /// Where the log is known to be unchanged up to.
        resume_at: i64,
    },

    /// The sink's ledger knows a partition that the group has no commit for.
    #[error(
        "the sink's ledger has reached {0}, but the group has no commit there, as when its offsets \
         have expired. Use `run --resume-from ledger` to go on from the ledger, or `--resume-from \
         start` to process everything again"
    )]
    NoCommit(Position),

    /// The sink cannot be set up.
    #[error("{0}")]
    Sink(String),

    /// Kafka refused something that the engine needs, or gave data that cannot be read.
    #[error("{0}")]
    Kafka(String),

    /// A part of the engine failed, or handlers blocked every thread that it may start.
    #[error("the engine cannot go on: {0}")]
    Internal(String),
}

// A `main` that returns an error prints it with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    pub(crate) fn internal(cause: impl fmt::Display) -> Self {
        Self::Internal(cause.to_string())
    }
}

/// ` Did you mean "x"?`, if one of `names` is close to `given`.
pub(crate) fn suggestion<'a>(given: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    let scored = names.into_iter().map(|name| (strsim::damerau_levenshtein(given, name), name));
    match scored.min().filter(|(distance, _)| *distance <= given.len() / 3) {
        Some((_, name)) => format!(" Did you mean \"{name}\"?"),
        None => String::new(),
    }
}
