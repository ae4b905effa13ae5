//! What the PostgreSQL and SQLite sinks share: from records to rows, statements and the ledger.

pub(crate) mod books;
pub(crate) mod cell;
pub(crate) mod ledger;
mod statements;
pub(crate) mod suspects;
pub(crate) mod table;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use weirline::{Builder, Error};

/// How records become rows.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Each is a new row. A tombstone is skipped.
    #[default]
    Insert,
    /// Each replaces the row with its primary key. A tombstone deletes the row of its Kafka key.
    Upsert,
}

/// What happens to an insert whose key is there already.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum OnConflict {
    /// It is a bad record.
    #[default]
    Reject,
    /// It is counted as skipped.
    Skip,
}

/// How often a record may be applied.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    /// Once, by way of a ledger table or a Kafka transaction.
    #[default]
    ExactlyOnce,
    /// Again after a crash or a lost acknowledgement.
    AtLeastOnce,
}

/// The settings of an SQL sink.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SqlOptions {
    /// The table, which must exist. Its columns take the JSON fields of the same names.
    pub table: String,
    /// How records become rows.
    pub mode: Mode,
    /// What happens to an insert whose key is there already.
    pub on_conflict: OnConflict,
    /// A column by which an upsert that is older than the row is skipped.
    pub version: Option<String>,
    /// Other sources for columns: a path such as `address.city`, or `$topic`, `$partition`,
    /// `$offset`, `$key`, `$value`, `$timestamp` or `$traceparent`.
    pub columns: BTreeMap<String, String>,
    /// How often a record may be applied.
    pub delivery: Delivery,
    /// In PostgreSQL, a batch that takes longer counts as an outage. It replaces the engine's timeout.
    pub timeout: Duration,
    /// Whether the database's message, which may quote a value, goes into a dead letter.
    pub quote_errors: bool,
}

impl SqlOptions {
    /// A batch size that makes the cost of a transaction small.
    pub(crate) const BATCH_RECORDS: usize = 5000;

    /// Inserts into `table`, exactly once.
    pub fn new(table: impl Into<String>) -> Self {
        Self {
            table: table.into(),
            mode: Mode::default(),
            on_conflict: OnConflict::default(),
            version: None,
            columns: BTreeMap::new(),
            delivery: Delivery::default(),
            timeout: Duration::from_secs(30),
            quote_errors: true,
        }
    }

    /// Whether a replay could overwrite what a later record wrote, and so has to be forced.
    pub fn replay_needs_force(&self) -> bool {
        self.mode == Mode::Upsert && self.version.is_none()
    }

    /// Refuses an engine that could make these options write a wrong row.
    pub fn permits(&self, engine: &Builder) -> Result<(), Error> {
        let why = "retry topics let a key's records pass each other, so an older upsert could undo a \
                   later one; give the sink a version, or remove retry.topic_delays";
        match self.replay_needs_force() && engine.client().uses_retry_topics() {
            true => Err(Error::Sink(why.into())),
            false => Ok(()),
        }
    }

    /// What is wrong with the options themselves, each with the name of its option.
    pub fn problems(&self) -> Vec<(&'static str, String)> {
        let mut problems: Vec<_> = self
            .columns
            .values()
            .filter_map(|source| Some(("columns", table::Source::parse(source).err()?)))
            .collect();
        if self.version.is_some() && self.mode != Mode::Upsert {
            problems.push((
                "version",
                "a version guards upserts; set mode = \"upsert\", or remove it".into(),
            ));
        }
        if self.on_conflict == OnConflict::Skip && self.mode != Mode::Insert {
            problems.push((
                "on_conflict",
                "it is for inserts; remove it, or set mode = \"insert\"".into(),
            ));
        }
        problems
    }
}

pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
