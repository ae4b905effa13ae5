//! A record that comes back through a private topic. This is a stored format: see
//! `docs/formats.md`.

use std::sync::Arc;

use crossbeam::atomic::AtomicCell;
use serde::{Deserialize, Serialize};
use weirline_core::{Errand, HoldReason};

use crate::{Header, Output};

const FORMAT_VERSION: u32 = 1;
/// It follows the record's own headers.
const HEADER: &[u8] = b"x-weirline-origin";

/// Where a record in a private topic came from. The topic and partition follow from where it is.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Origin {
    version: u32,
    /// Two groups' private topics can have one name.
    pub(crate) group: String,
    pub(crate) offset: i64,
    pub(crate) timestamp: i64,
    pub(crate) topic_id: u32,
    pub(crate) round: u32,
    pub(crate) forced: bool,
    #[serde(default)]
    pub(crate) errand: Errand,
    /// Set in the holds topic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) held: Option<Holding>,
    /// Set in a retry topic, where the round is 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) retry: Option<Postponement>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Holding {
    pub(crate) reason: HoldReason,
    /// There a null value would end the hold, so an empty one stands for it.
    pub(crate) is_tombstone: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Postponement {
    /// The number of its retry topic, from 1.
    pub(crate) stage: usize,
    /// In milliseconds since 1970.
    pub(crate) due_at: i64,
    /// Calls that it has been part of.
    pub(crate) attempts: u32,
    /// One of those was cut off.
    pub(crate) outcome_unknown: bool,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// Reads JSON of this release's format. Gives nothing if it is none of Weirline's, and the version
/// if it is of a later one.
pub(crate) fn read_versioned<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<Option<T>, u32> {
    match serde_json::from_slice(json) {
        Ok(Versioned { version: FORMAT_VERSION }) => Ok(serde_json::from_slice(json).ok()),
        Ok(Versioned { version: later @ 2.. }) => Err(later),
        _ => Ok(None),
    }
}

impl Origin {
    pub(crate) fn new(group: &str, record: &crate::Record, topic_id: u32, round: u32) -> Self {
        Self {
            version: FORMAT_VERSION,
            group: group.into(),
            offset: record.offset(),
            timestamp: record.timestamp().unwrap_or(-1),
            topic_id,
            round,
            forced: false,
            errand: Errand::Replay,
            held: None,
            retry: None,
        }
    }

    /// The copy of `record` that travels, in the same partition of `topic`.
    pub(crate) fn carry(&self, record: &crate::Record, topic: impl Into<Arc<str>>) -> Output {
        let json = serde_json::to_vec(self).expect("it is plain data");
        let copy = Output::copy_of(record, topic).header(HEADER, json);
        Output { partition: Some(record.partition()), timestamp: None, ..copy }
    }

    /// Takes the origin off the end of a private record's headers.
    pub(crate) fn take_from(headers: &mut Vec<Header<'_>>) -> Result<Option<Self>, u32> {
        let last = headers.pop().filter(|header| header.name == HEADER);
        read_versioned(last.and_then(|header| header.value).unwrap_or_default())
    }
}

/// What a call that succeeded did with a replayed record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplayOutcome {
    /// It was applied. This is assumed unless the handler says otherwise.
    Applied,
    /// The sink had it already.
    AlreadyApplied,
    /// A rule passed it over.
    Skipped,
    /// The sink has a later version, and kept that.
    Superseded,
}

/// What is known of a record that has come back, as a [replay](crate::Record::replay) or from a
/// retry topic.
#[derive(Debug)]
pub struct Replay {
    pub(crate) origin: Origin,
    /// Its offset in the private topic.
    pub(crate) carried_at: i64,
    /// No later record of its key can have run.
    is_in_order: bool,
    outcome: AtomicCell<ReplayOutcome>,
}

impl Replay {
    pub(crate) fn new(origin: Origin, carried_at: i64, is_in_order: bool) -> Self {
        Self { origin, carried_at, is_in_order, outcome: ReplayOutcome::Applied.into() }
    }

    /// Which replay of the record this is, from 1. It is 0 for one from a retry topic.
    pub fn round(&self) -> u32 {
        self.origin.round
    }

    /// Whether it may overwrite what its key has written: a reviewer has forced it, or its key was
    /// held, so that no later record has run.
    pub fn is_forced(&self) -> bool {
        self.origin.forced || self.is_in_order
    }

    /// The [id](crate::Client::topic_id) that the topic had when it held the record.
    pub fn topic_id(&self) -> u32 {
        self.origin.topic_id
    }

    /// Says what became of the record, for the review store. The last report counts.
    pub fn report(&self, outcome: ReplayOutcome) {
        self.outcome.store(outcome);
    }

    /// The last report.
    pub fn outcome(&self) -> ReplayOutcome {
        self.outcome.load()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(value: &str) -> Result<Option<Origin>, u32> {
        Origin::take_from(&mut vec![Header { name: HEADER, value: Some(value.as_bytes()) }])
    }

    #[test]
    fn the_stored_sample_of_version_1_is_read_and_a_later_version_is_named() {
        let sample = r#"{"version":1,"group":"g","offset":7,"timestamp":9,"topic_id":3,"round":2,"forced":true}"#;
        let origin = take(sample).unwrap().unwrap();
        assert_eq!((origin.offset, origin.timestamp, origin.round, origin.forced), (7, 9, 2, true));
        assert_eq!(take(r#"{"version":2}"#).unwrap_err(), 2);
        assert!(take("junk").unwrap().is_none());
    }
}
