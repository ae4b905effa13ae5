//! Folds dead letters and events into the store.
//!
//! They come from several topics, in any order and any number of times, so each change is a step
//! up a fixed ladder. That is what lets a store be rebuilt.

use std::collections::BTreeSet;

use compact_str::CompactString;
use weirline::{DeadLetter, ReviewAction, ReviewEvent};

use super::counts::Changes;
use super::database::{Connection, storable, values};
use super::events::History;
use super::letters::{self, AT_ORIGIN, Origin, Standing};
use super::{events, next_id};
use crate::{Result, State, time};

/// An index entry has a limit, and these are in one.
const LONGEST_NAME: usize = 256;
const LONGEST_MESSAGE: usize = 4096;

fn cut(text: &str, limit: usize) -> CompactString {
    storable(&text[..text.floor_char_boundary(limit)])
}

/// A record that has landed stays so. Otherwise the latest round counts, and its latest stage.
fn rung(state: State, round: u32) -> (u8, u32, u8) {
    match state {
        State::Resolved => (2, round, 0),
        State::Superseded => (1, round, 0),
        State::Replaying => (0, round, 0),
        State::PendingReview => (0, round, 1),
        State::Discarded => (0, round, 2),
    }
}

impl Standing {
    fn new(id: i64, letter: &DeadLetter) -> Self {
        Self {
            id,
            origin: Origin::of(&letter.record),
            state: State::PendingReview,
            round: letter.round,
            class: cut(&letter.class, LONGEST_NAME),
            message: cut(&letter.message, LONGEST_MESSAGE).into(),
            error_round: letter.round,
            partner: letter
                .partner
                .as_ref()
                .filter(|id| !id.is_empty())
                .map(|id| cut(id, LONGEST_NAME)),
            failed_at: time(letter.failed_at),
            payload_round: letter.round,
            history: History::default(),
        }
    }

    /// Its latest failure as an event, if that is also its first.
    pub(crate) fn failure(&self) -> ReviewEvent {
        let (record, at) = (self.origin.record_id(), self.failed_at.as_millisecond());
        let mut event = ReviewEvent::new(record, ReviewAction::Failed, self.error_round, at);
        (event.class, event.why) = (Some(self.class.to_string()), Some(self.message.clone()));
        event
    }

    fn take(&mut self, event: &ReviewEvent) {
        let state = match event.action {
            ReviewAction::Edited => return,
            ReviewAction::Replayed => State::Replaying,
            ReviewAction::Discarded => State::Discarded,
            ReviewAction::Failed => State::PendingReview,
            ReviewAction::Resolved => State::Resolved,
            ReviewAction::Superseded => State::Superseded,
        };
        if rung(state, event.round) > rung(self.state, self.round) {
            self.state = state;
        }
        self.round = self.round.max(event.round);
        if event.action == ReviewAction::Failed && event.round > self.error_round {
            self.class = cut(event.class.as_deref().unwrap_or_default(), LONGEST_NAME);
            self.message = cut(event.why.as_deref().unwrap_or_default(), LONGEST_MESSAGE).into();
            self.error_round = event.round;
        }
    }
}

/// One transaction's changes to one group's letters.
struct Merge<'a> {
    tx: &'a Connection,
    group: &'a str,
    /// By their records' ids, each as the table has it and as it is to be.
    known: foldhash::HashMap<String, (Standing, Standing)>,
    /// Rows that it has inserted, or replaced, each with what it adds to the counts.
    written: Vec<(Standing, i64)>,
    next_action: i64,
    /// The actions to log, each with one of its events.
    actions: Vec<(i64, ReviewEvent)>,
}

/// Takes in what was read from the topics.
pub(crate) fn receive(
    tx: &Connection,
    group: &str,
    new: &[DeadLetter],
    mut events: Vec<ReviewEvent>,
) -> Result<()> {
    let named = events.iter().filter_map(|event| Origin::parse(&event.record));
    let origins =
        BTreeSet::from_iter(named.chain(new.iter().map(|letter| Origin::of(&letter.record))));
    let mut merge = Merge::new(tx, group, letters::at(tx, group, &origins)?)?;
    let added = merge.add_letters(new, &mut events)?;
    for (action_id, event) in events::unpark(tx, group, &added)? {
        merge.apply(action_id, &event)?;
    }
    let mut early = Vec::new();
    for alike in events.chunk_by(ReviewEvent::is_alike) {
        let Some(action_id) = merge.apply_action(alike)? else { continue };
        let unknown = alike.iter().filter(|event| !merge.known.contains_key(&event.record));
        early.extend(unknown.map(|event| (action_id, event)));
    }
    events::park(tx, group, &early)?;
    merge.finish()
}

/// Takes in what a reviewer does to `standings`, and leaves it in the outbox.
pub(crate) fn act(
    tx: &Connection,
    group: &str,
    standings: Vec<Standing>,
    events: &[ReviewEvent],
) -> Result<()> {
    let mut merge = Merge::new(tx, group, standings)?;
    for alike in events.chunk_by(ReviewEvent::is_alike) {
        let Some(action_id) = merge.apply_action(alike)? else { continue };
        let letters = alike.iter().map(|it| (merge.known[&it.record].0.id, &*it.record, it.round));
        events::post(tx, group, action_id, &Vec::from_iter(letters))?;
    }
    merge.finish()
}

impl<'a> Merge<'a> {
    fn new(tx: &'a Connection, group: &'a str, standings: Vec<Standing>) -> Result<Self> {
        let known =
            standings.into_iter().map(|old| (old.origin.record_id(), (old.clone(), old))).collect();
        let (next_action, (written, actions)) =
            (next_id(tx, "dead_letter_actions")?, Default::default());
        Ok(Self { tx, group, known, written, next_action, actions })
    }

    /// Adds to `events` the failures that the letters tell of, and gives the records that are new.
    fn add_letters(
        &mut self,
        letters: &[DeadLetter],
        events: &mut Vec<ReviewEvent>,
    ) -> Result<Vec<String>> {
        let mut letters = Vec::from_iter(letters);
        letters.sort_by_key(|letter| letter.round);
        let (mut id, mut rows, mut added) =
            (next_id(self.tx, "dead_letters")?, Vec::new(), Vec::new());
        for letter in letters {
            let new = Standing::new(id, letter);
            let row = |new: &Standing| {
                let DeadLetter { record, trace_id, handler_version, topic_id, .. } = letter;
                let [trace_id, version] = [trace_id, handler_version]
                    .map(|text| text.as_ref().map(|text| cut(text, LONGEST_NAME)));
                let contents = values![
                    new.partner.as_deref(),
                    new.failed_at,
                    new.payload_round,
                    trace_id.as_deref(),
                    version.as_deref(),
                    topic_id.map(i64::from),
                    letter.attempts,
                    letter.outcome_unknown,
                    letter.is_reference,
                    record.key(),
                    Some(record.encoded_headers()),
                    record.value(),
                ];
                new.origin.values(self.group).into_iter().chain(contents).collect::<Vec<_>>()
            };
            let record_id = new.origin.record_id();
            let known = self.known.get_mut(&record_id);
            let is_earlier =
                known.as_ref().is_some_and(|(_, old)| letter.round < old.payload_round);
            events.extend((letter.round > 0 || is_earlier).then(|| new.failure()));
            match known {
                None => {
                    let mut row = row(&new);
                    row.extend(values![id, new.round, &new.class, &new.message]);
                    rows.push(row);
                    added.push(record_id.clone());
                    self.written.push((new.clone(), 1));
                    self.known.insert(record_id, (new.clone(), new));
                    id += 1;
                }
                Some((stored, wanted)) if is_earlier => {
                    self.tx.query(&format!("{REPLACE} WHERE {AT_ORIGIN}"), row(&new))?;
                    self.written.push((stored.clone(), -1));
                    let Standing { partner, failed_at, payload_round, .. } = new;
                    *stored = Standing { partner, failed_at, payload_round, ..stored.clone() };
                    *wanted = stored.clone();
                    self.written.push((stored.clone(), 1));
                }
                Some(_) => {}
            }
        }
        // For a SELECT, SQLite would journal each row's pages, to be able to undo that row alone.
        let (open, close) = self.tx.choose(("VALUES (", ")"), ("SELECT", "{from}"));
        self.tx.for_each(&format!("{INSERT} {open} {NEW_ROW} {close}"), rows).map(|_| added)
    }

    /// Gives the action's id, unless all its letters have it already.
    fn apply_action(&mut self, alike: &[ReviewEvent]) -> Result<Option<i64>> {
        let is_new = |event: &ReviewEvent| {
            self.known.get(&event.record).is_none_or(|(_, it)| !it.history.has(event))
        };
        if !alike.iter().any(is_new) {
            return Ok(None);
        }
        let action_id = self.next_action;
        self.next_action += 1;
        self.actions.push((action_id, alike[0].clone()));
        alike.iter().try_for_each(|event| self.apply(action_id, event)).map(|()| Some(action_id))
    }

    fn apply(&mut self, action_id: i64, event: &ReviewEvent) -> Result<()> {
        let known = self.known.get_mut(&event.record).filter(|(_, it)| !it.history.has(event));
        let Some((_, letter)) = known else { return Ok(()) };
        if let Some(value) =
            event.value.as_deref().filter(|_| Some(event.at) > letter.history.corrected_at())
        {
            self.tx.query(
                "UPDATE dead_letters SET correction = $2 WHERE id = $1",
                values![letter.id, Some(value)],
            )?;
        }
        // Most records fail once, so the first failure is logged only when it is overwritten.
        let overwrites = event.action == ReviewAction::Failed && event.round > 0;
        let first = (overwrites && letter.error_round == 0).then(|| letter.failure());
        letter.history.add(action_id, event);
        letter.take(event);
        self.apply_action(first.as_slice()).map(drop)
    }

    fn finish(self) -> Result<()> {
        let mut changed =
            Vec::from_iter(self.known.values().filter(|(stored, wanted)| stored != wanted));
        changed.sort_unstable_by_key(|(stored, _)| stored.id);
        let mut counts = Changes::default();
        self.written.iter().for_each(|(letter, count)| counts.add(letter, *count));
        let (mut moves, mut errors) = (Vec::new(), Vec::new());
        for (stored, wanted) in changed {
            counts.add(stored, -1);
            counts.add(wanted, 1);
            let Standing { id, state, round, class, message, error_round, history, .. } = wanted;
            moves.push(values![*id, state.name(), *round, &history.0]);
            errors.extend(
                (stored.error_round != *error_round)
                    .then(|| values![*id, class, message, *error_round]),
            );
        }
        self.tx.for_each(SET_ERROR, errors).and_then(|_| self.tx.for_each(MOVE, moves))?;
        events::log(self.tx, &self.actions)?;
        counts.write(self.tx, self.group)
    }
}

const INSERT: &str = "INSERT INTO dead_letters (consumer_group, original_topic, original_partition, \
    original_offset, original_timestamp, partner_id, failed_at, payload_round, trace_id, \
    handler_version, original_topic_id, attempts, outcome_unknown, is_reference, record_key, headers, \
    payload, id, replay_count, error_round, error_class, error_message, state, history)";
const NEW_ROW: &str = "$1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, \
    $18, $19, $19, $20, $21, 'PENDING_REVIEW', ''";
const REPLACE: &str = "UPDATE dead_letters SET partner_id = $6, failed_at = $7, payload_round = $8, \
    trace_id = $9, handler_version = $10, original_topic_id = $11, attempts = $12, \
    outcome_unknown = $13, is_reference = $14, record_key = $15, headers = $16, payload = $17";
const MOVE: &str =
    "UPDATE dead_letters SET state = $2, replay_count = $3, history = $4 {from} WHERE id = $1";
const SET_ERROR: &str = "UPDATE dead_letters SET error_class = $2, error_message = $3, error_round = $4 \
    {from} WHERE id = $1";

#[cfg(test)]
mod tests {
    use weirline::{Engine, Record};

    use super::*;
    use crate::{Recovery, Selection, Store};

    fn letter(round: u32, class: &str, value: &str) -> DeadLetter {
        let record = Record::builder().offset(7).timestamp(9).value(value).build();
        let mut letter = DeadLetter::new(&record, record.clone(), class.into(), "why".into());
        (letter.round, letter.failed_at) = (round, (1000 + round).into());
        letter
    }

    fn event(action: ReviewAction, round: u32, value: Option<&str>) -> ReviewEvent {
        let mut event = ReviewEvent::new("test:0:7:9".into(), action, round, (2000 + round).into());
        event.value = value.map(Vec::from);
        event
    }

    #[test]
    fn any_order_and_any_repeats_give_the_same_letter_history_and_counts() {
        use ReviewAction::*;
        let letters = [letter(0, "First", "original"), letter(1, "Second", "edit 1")];
        let events = [
            event(Edited, 0, Some("edit 1")),
            event(Replayed, 1, None),
            event(Edited, 1, Some("edit 2")),
            event(Discarded, 1, None),
            event(Replayed, 2, None),
        ];
        let folder = tempfile::TempDir::new().unwrap();
        let store = Store::sqlite(folder.path().join("review.db"));
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut order = Vec::from_iter((0..7).chain((0..4).map(|_| rng.usize(..7))));
            rng.shuffle(&mut order);
            let recovery =
                Recovery::new(&Engine::builder("unused", format!("g{seed}")), store.clone());
            for batch in order.chunks(rng.usize(1..6)) {
                let new = Vec::from_iter(batch.iter().filter_map(|&at| letters.get(at).cloned()));
                let events = batch.iter().filter_map(|&at| events.get(at.checked_sub(2)?).cloned());
                store.write(|tx| receive(tx, recovery.group(), &new, events.collect())).unwrap();
            }
            let (found, history) = recovery.letter(seed as i64 + 1).unwrap();
            assert_eq!(
                (found.state, found.replay_count, &*found.error_class),
                (State::Replaying, 2, "Second"),
                "{order:?}"
            );
            assert_eq!(
                (found.record.value(), found.correction.as_deref()),
                (Some(&b"original"[..]), Some(&b"edit 2"[..]))
            );
            assert_eq!(
                (found.failed_at, history.len(), history[0].class.as_deref()),
                (time(1000), 7, Some("First"))
            );
            let summary = recovery
                .summary(&Selection { states: State::ALL.into(), ..Selection::default() })
                .unwrap();
            assert_eq!(
                Vec::from_iter(summary.groups.iter().map(|g| (g.state, &*g.error_class, g.count))),
                [(State::Replaying, "Second", 1)]
            );
        }
    }
}
