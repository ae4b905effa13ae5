//! The review topic: what was done about each dead letter. This is a stored format: see
//! `docs/formats.md`.

use serde::{Deserialize, Serialize};

use crate::replay::read_versioned;
use crate::{Failure, Record, ReplayOutcome};

/// What happened to a dead letter.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReviewAction {
    /// Someone corrected its value.
    Edited,
    /// Someone asked for a replay.
    Replayed,
    /// Someone gave it up.
    Discarded,
    /// A replay failed.
    Failed,
    /// A replay succeeded.
    Resolved,
    /// A replay found a later version in the sink.
    Superseded,
}

/// One step in the history of a dead letter.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ReviewEvent {
    version: u32,
    /// The [id](Record::id) of the record that failed.
    pub record: String,
    /// What happened.
    pub action: ReviewAction,
    /// The replay that it belongs to or follows, or 0 before the first.
    pub round: u32,
    /// When, in milliseconds since 1970.
    pub at: i64,
    /// Who did it, if a person did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub who: Option<String>,
    /// That person's reason, or the words of the outcome.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    /// The sort of a failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    /// Whether a replay was [forced](crate::Replay::is_forced).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub forced: bool,
    /// The value after an edit.
    #[serde(skip)]
    pub value: Option<Vec<u8>>,
}

impl ReviewEvent {
    /// The event is JSON in this header, so that an edit's bytes can be the record's value.
    pub(crate) const HEADER: &str = "x-weirline-review";

    /// An event that happens now.
    pub fn new(record: String, action: ReviewAction, round: u32) -> Self {
        let at = jiff::Timestamp::now().as_millisecond();
        let (who, why, class) = Default::default();
        Self { version: 1, record, action, round, at, who, why, class, forced: false, value: None }
    }

    /// The receipt for a replay that has succeeded.
    pub(crate) fn receipt(record: &Record) -> Option<Self> {
        let replay = record.replay()?;
        let (action, why) = match replay.outcome() {
            ReplayOutcome::Applied => (ReviewAction::Resolved, None),
            ReplayOutcome::AlreadyApplied => {
                (ReviewAction::Resolved, Some("the sink had it already"))
            }
            ReplayOutcome::Skipped => (ReviewAction::Resolved, Some("a rule skipped it")),
            ReplayOutcome::Superseded => {
                (ReviewAction::Superseded, Some("the sink kept its own row"))
            }
        };
        Some(Self { why: why.map(String::from), ..Self::new(record.id(), action, replay.round()) })
    }

    /// Reads a record of the review topic, or nothing if it is no event.
    ///
    /// # Errors
    ///
    /// A fatal failure, for an event that a later release wrote in a later format.
    pub fn read(record: &Record) -> Result<Option<Self>, Failure> {
        let event = read_versioned(record.header(Self::HEADER).unwrap_or_default());
        let event = event.map_err(|later| {
            Failure::fatal(format!(
                "it is a review event of format {later}, which needs a later release of Weirline"
            ))
        })?;
        Ok(event.map(|event| Self { value: record.value().map(Vec::from), ..event }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_sample_of_version_1_is_read() {
        let json =
            r#"{"version":1,"record":"t:0:7:9","action":"edited","round":0,"at":5,"who":"ops"}"#;
        let record = Record::builder().header(ReviewEvent::HEADER, json).value("{}").build();
        let event = ReviewEvent::read(&record).unwrap().unwrap();
        assert_eq!(serde_json::to_string(&event).unwrap(), json);
        assert_eq!((event.action, event.value), (ReviewAction::Edited, Some(b"{}".into())));
    }
}
