//! A dead letter as the review store has it.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use weirline::{Record, ReviewAction};

/// Where a dead letter stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum State {
    /// It waits for a person.
    PendingReview,
    /// A replay has been asked for, and its outcome is not known yet.
    Replaying,
    /// A replay succeeded.
    Resolved,
    /// A replay found a later version in the sink.
    Superseded,
    /// A person gave it up.
    Discarded,
}

impl State {
    /// Every state.
    pub const ALL: [Self; 5] =
        [Self::PendingReview, Self::Replaying, Self::Resolved, Self::Superseded, Self::Discarded];

    /// Its name in the store.
    pub fn name(self) -> &'static str {
        ["PENDING_REVIEW", "REPLAYING", "RESOLVED", "SUPERSEDED", "DISCARDED"][self as usize]
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for State {
    type Err = String;

    /// Takes any case, and `pending` for short.
    fn from_str(text: &str) -> Result<Self, String> {
        let letters = text
            .trim()
            .bytes()
            .map(|byte| if b"- ".contains(&byte) { b'_' } else { byte.to_ascii_uppercase() });
        let mut names = Self::ALL
            .into_iter()
            .map(|state| (state, state.name()))
            .chain([(Self::PendingReview, "PENDING")]);
        let found =
            names.find(|(_, name)| letters.clone().eq(name.bytes())).map(|(state, _)| state);
        found.ok_or_else(|| "expected pending, replaying, resolved, superseded or discarded".into())
    }
}

/// A record that failed, and what has come of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Letter {
    /// What commands take. A store that is rebuilt numbers its letters anew.
    pub id: i64,
    /// Where it stands.
    pub state: State,
    /// The record as it first failed, at its original position.
    pub record: Record,
    /// Whether its value was left out, and has to be fetched from its topic.
    pub is_reference: bool,
    /// The value that a replay sends instead of the original.
    pub correction: Option<Vec<u8>>,
    /// The sort of its latest failure.
    pub error_class: String,
    /// That failure, in words.
    pub error_message: String,
    /// Who sent it.
    pub partner_id: Option<String>,
    /// The trace that it belongs to.
    pub trace_id: Option<String>,
    /// The version of the handler that it first failed in.
    pub handler_version: Option<String>,
    /// When it first failed.
    pub failed_at: Timestamp,
    /// Calls that it was part of then.
    pub attempts: u32,
    /// Whether one of them was cut off, and may have landed.
    pub outcome_unknown: bool,
    /// Replays that have been asked for.
    pub replay_count: u32,
    pub(crate) topic_id: Option<u32>,
}

impl Letter {
    /// The Schema Registry frame before its JSON, if it has one. A correction should keep it.
    pub fn frame(&self) -> &[u8] {
        let value = self.record.value().unwrap_or_default();
        let is_framed = matches!(value, [0, _, _, _, _, ..]) && self.record.json_bytes().is_ok();
        &value[..if is_framed { 5 } else { 0 }]
    }

    /// `original`, with the correction if there is one.
    pub(crate) fn corrected(&self, mut original: Record) -> Record {
        self.correction.iter().for_each(|value| original.set_value(value));
        original
    }
}

/// One step in a dead letter's history.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// When.
    pub at: Timestamp,
    /// What happened.
    pub action: ReviewAction,
    /// The replay that it belongs to or follows.
    pub round: u32,
    /// Who did it, if a person did.
    pub who: Option<String>,
    /// That person's reason, or the words of the outcome.
    pub why: Option<String>,
    /// The sort of a failure.
    pub class: Option<String>,
    /// Whether a replay was forced.
    pub forced: bool,
}
