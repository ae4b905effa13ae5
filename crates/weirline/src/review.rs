//! The review topic: what was done about each dead letter. This is a stored format: see
//! `docs/formats.md`.

use serde::{Deserialize, Serialize};

use crate::replay::read_versioned;
use crate::{Failure, Output, Record, Replay, ReplayOutcome};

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

impl std::fmt::Display for ReviewAction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// One step in the history of a dead letter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReviewEvent {
    /// The [id](Record::id) of the record that failed.
    pub record: String,
    /// What happened.
    pub action: ReviewAction,
    /// The replay that it belongs to or follows, or 0 before the first.
    pub round: u32,
    /// When, in milliseconds since 1970.
    pub at: i64,
    /// Who did it, if a person did.
    pub who: Option<String>,
    /// That person's reason, or the words of the outcome.
    pub why: Option<String>,
    /// The sort of a failure.
    pub class: Option<String>,
    /// Whether a replay was [forced](crate::Replay::is_forced).
    pub forced: bool,
    /// The value after an edit.
    pub value: Option<Vec<u8>>,
}

/// One thing that happened to several records. It is JSON in a header, so that an edit's bytes can
/// be the value.
#[derive(Deserialize, Serialize)]
struct Announcement {
    version: u32,
    action: ReviewAction,
    at: i64,
    who: Option<String>,
    why: Option<String>,
    class: Option<String>,
    forced: bool,
    /// Each one's id and round.
    records: Vec<(String, u32)>,
}

const HEADER: &[u8] = b"x-weirline-review";
/// Keeps an announcement under the 64 KiB that every topic of Weirline's has room for.
const RECORD_BYTES: usize = 48 << 10;

/// The records that tell of `events`.
pub(crate) fn announcements(topic: &str, events: &[ReviewEvent]) -> Vec<Output> {
    let parts = events.chunk_by(ReviewEvent::is_alike).flat_map(|alike| {
        let longest = alike.iter().map(|event| event.record.len()).max().unwrap_or(0);
        alike.chunks(RECORD_BYTES / (longest + 16))
    });
    parts
        .map(|part| {
            let ReviewEvent { action, at, who, why, class, forced, value, .. } = part[0].clone();
            let records = part.iter().map(|event| (event.record.clone(), event.round)).collect();
            let announcement =
                Announcement { version: 1, action, at, who, why, class, forced, records };
            let json = serde_json::to_vec(&announcement).expect("it is plain data");
            Output { value: value.map(Into::into), ..Output::to(topic).header(HEADER, json) }
        })
        .collect()
}

impl ReviewEvent {
    /// An event with no person, reason or value.
    pub fn new(record: String, action: ReviewAction, round: u32, at: i64) -> Self {
        let (who, why, class) = Default::default();
        Self { record, action, round, at, who, why, class, forced: false, value: None }
    }

    /// Whether they are one thing that happened to two records.
    pub fn is_alike(&self, other: &Self) -> bool {
        (self.action, self.at, self.forced) == (other.action, other.at, other.forced)
            && (&self.who, &self.why, &self.class) == (&other.who, &other.why, &other.class)
            && self.action != ReviewAction::Edited
    }

    /// The receipt for a dead letter that has run. One that is no replay was read again while held.
    pub(crate) fn receipt(record: &Record, at: i64) -> Self {
        let replay = record.replay();
        let (action, why) = match replay.map_or(ReplayOutcome::Applied, Replay::outcome) {
            ReplayOutcome::Applied => (ReviewAction::Resolved, None),
            ReplayOutcome::AlreadyApplied => {
                (ReviewAction::Resolved, Some("the sink had it already"))
            }
            ReplayOutcome::Skipped => (ReviewAction::Resolved, Some("a rule skipped it")),
            ReplayOutcome::Superseded => {
                (ReviewAction::Superseded, Some("the sink kept its own row"))
            }
        };
        let round = replay.map_or(0, Replay::round);
        Self { why: why.map(String::from), ..Self::new(record.id(), action, round, at) }
    }

    /// The events in a record of the review topic. They were all made in one step.
    ///
    /// # Errors
    ///
    /// A fatal failure, for events that a later release wrote in a later format.
    pub fn read(record: &Record) -> Result<Vec<Self>, Failure> {
        let read = read_versioned(record.header(HEADER).unwrap_or_default()).map_err(|later| {
            Failure::fatal(format!(
                "it is a review event of format {later}, which needs a later release of Weirline"
            ))
        })?;
        let Some(Announcement { action, at, who, why, class, forced, records, .. }) = read else {
            return Ok(Vec::new());
        };
        let value = record.value().filter(|_| action == ReviewAction::Edited && records.len() == 1);
        let model = Self {
            who,
            why,
            class,
            forced,
            value: value.map(Vec::from),
            ..Self::new(String::new(), action, 0, at)
        };
        Ok(records
            .into_iter()
            .map(|(record, round)| Self { record, round, ..model.clone() })
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_sample_of_version_1_is_read_and_written() {
        let json = r#"{"version":1,"action":"edited","at":5,"who":"ops","why":null,"class":null,"forced":false,"records":[["t:0:7:9",2]]}"#;
        let events =
            ReviewEvent::read(&Record::builder().header(HEADER, json).value("{}").build()).unwrap();
        assert_eq!(
            (&*events[0].record, events[0].action, events[0].round),
            ("t:0:7:9", ReviewAction::Edited, 2)
        );
        assert_eq!(announcements("r", &events), [Output::to("r").header(HEADER, json).value("{}")]);
    }
}
