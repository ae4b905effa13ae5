//! The log of what happened, and the part of it that Kafka does not have yet.
//!
//! One action on many letters is one row, which each of them names in its history.

use std::fmt::Write;

use compact_str::{CompactString, format_compact};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use weirline::{ReviewAction, ReviewEvent};

use super::database::{Connection, Row, Value, values};
use super::letters::Standing;
use crate::{Error, Result, time};

const COLUMNS: &str = "action, happened_at, who, why, error_class, forced, correction";

/// A letter's steps, each as `<action id>/<round>/<action>`. Only edits happen twice in a round, so
/// they have their time instead of their name.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct History(pub(super) CompactString);

impl History {
    fn steps(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split(' ').filter_map(|step| step.split_once('/'))
    }

    fn mark(event: &ReviewEvent) -> CompactString {
        match event.action {
            ReviewAction::Edited => format_compact!("{}/{}", event.round, event.at),
            action => format_compact!("{}/{}", event.round, action),
        }
    }

    pub(crate) fn has(&self, event: &ReviewEvent) -> bool {
        let mark = Self::mark(event);
        self.steps().any(|(_, known)| known == mark)
    }

    pub(super) fn add(&mut self, action_id: i64, event: &ReviewEvent) {
        let gap = if self.0.is_empty() { "" } else { " " };
        write!(self.0, "{gap}{action_id}/{}", Self::mark(event)).expect("a string takes it");
    }

    /// The time of the latest edit.
    pub(crate) fn corrected_at(&self) -> Option<i64> {
        self.steps().filter_map(|(_, mark)| mark.split_once('/')?.1.parse().ok()).max()
    }
}

/// Reads [`COLUMNS`], for a record and its round.
fn read(row: &mut Row, record: String, round: u32) -> Option<ReviewEvent> {
    let action: Result<_, serde::de::value::Error> =
        ReviewAction::deserialize(row.text().into_deserializer());
    let mut event = ReviewEvent::new(record, action.ok()?, round, row.time().as_millisecond());
    (event.who, event.why, event.class) = (row.maybe_text(), row.maybe_text(), row.maybe_text());
    (event.forced, event.value) = (row.integer() != 0, row.bytes());
    Some(event)
}

fn named(mut row: Row) -> Option<(i64, ReviewEvent)> {
    let (id, record, round) = (row.integer(), row.text(), row.integer() as u32);
    Some((id, read(&mut row, record, round)?))
}

/// Adds actions under their ids, each from one of its events.
pub(super) fn log(tx: &Connection, actions: &[(i64, ReviewEvent)]) -> Result<()> {
    let row = |(id, event): &(i64, ReviewEvent)| {
        let [who, why, class] =
            [&event.who, &event.why, &event.class].map(|text| Value::from(text.as_deref()));
        values![
            *id,
            &event.action.to_string(),
            time(event.at),
            who,
            why,
            class,
            event.forced,
            event.value.as_deref()
        ]
    };
    let insert = format!(
        "INSERT INTO dead_letter_actions (id, {COLUMNS}) SELECT $1, $2, $3, $4, $5, $6, $7, $8 {{from}}"
    );
    tx.for_each(&insert, actions.iter().map(row)).map(drop)
}

/// Everything in a letter's history.
pub(crate) fn of(connection: &Connection, letter: &Standing) -> Result<Vec<ReviewEvent>> {
    let step = |(id, mark): (&str, &str)| {
        let round: i64 = mark.split_once('/')?.0.parse().ok()?;
        Some(values![id.parse::<i64>().ok()?, &letter.origin.record_id(), round])
    };
    let query = format!(
        "SELECT id, $2 AS record, $3 AS round, {COLUMNS} FROM dead_letter_actions WHERE id = $1"
    );
    let rows = connection.for_each(&query, letter.history.steps().filter_map(step))?;
    Ok(rows.into_iter().filter_map(named).map(|(_, event)| event).collect())
}

/// Keeps events that have come before their letters.
pub(super) fn park(tx: &Connection, group: &str, early: &[(i64, &ReviewEvent)]) -> Result<()> {
    let insert = "INSERT INTO dead_letter_early_actions SELECT $1, $2, $3, $4 {from} WHERE true ON CONFLICT DO NOTHING";
    tx.for_each(
        insert,
        early.iter().map(|(id, event)| values![group, &event.record, *id, event.round]),
    )
    .map(drop)
}

/// Takes the events that were kept for these records, each with its action's id.
pub(super) fn unpark(
    tx: &Connection,
    group: &str,
    records: &[String],
) -> Result<Vec<(i64, ReviewEvent)>> {
    let any = "SELECT round FROM dead_letter_early_actions WHERE consumer_group = $1 LIMIT 1";
    if records.is_empty() || tx.query(any, values![group])?.is_empty() {
        return Ok(Vec::new());
    }
    let query = format!(
        "SELECT id, record_id, round, {COLUMNS} FROM dead_letter_early_actions JOIN dead_letter_actions \
         ON id = action_id WHERE consumer_group = $1 AND record_id = $2"
    );
    let rows = tx.for_each(&query, records.iter().map(|record| values![group, record]))?;
    let found = Vec::from_iter(rows.into_iter().filter_map(named));
    let delete =
        "DELETE FROM dead_letter_early_actions {from} WHERE consumer_group = $1 AND record_id = $2";
    tx.for_each(delete, found.iter().map(|(_, event)| values![group, &event.record])).map(|_| found)
}

/// One action that Kafka does not have yet.
pub(crate) struct Posted {
    action_id: i64,
    pub(crate) letter_ids: Vec<i64>,
    /// One for each letter.
    pub(crate) events: Vec<ReviewEvent>,
}

/// Puts a logged action in the outbox, with each of its letters' id, record and round.
pub(super) fn post(
    tx: &Connection,
    group: &str,
    action_id: i64,
    letters: &[(i64, &str, u32)],
) -> Result<()> {
    let letters = serde_json::to_string(letters).expect("it is plain data");
    tx.query(
        "INSERT INTO dead_letter_outbox VALUES ($1, $2, $3)",
        values![action_id, group, &letters],
    )
    .map(drop)
}

pub(crate) fn has_posted(connection: &Connection, group: &str) -> Result<bool> {
    let query = "SELECT action_id FROM dead_letter_outbox WHERE consumer_group = $1 LIMIT 1";
    Ok(!connection.query(query, values![group])?.is_empty())
}

/// The oldest action in the outbox.
pub(crate) fn next_posted(connection: &Connection, group: &str) -> Result<Option<Posted>> {
    let query = format!(
        "SELECT action_id, letters, {COLUMNS} FROM dead_letter_outbox JOIN dead_letter_actions ON id = action_id \
         WHERE consumer_group = $1 ORDER BY action_id LIMIT 1"
    );
    let Some(mut row) = connection.query(&query, values![group])?.pop() else { return Ok(None) };
    let (action_id, letters) =
        (row.integer(), serde_json::from_str::<Vec<(i64, String, u32)>>(&row.text()));
    let damaged =
        || Error::Refused(format!("action {action_id} in the review store's outbox is damaged"));
    let (letters, model) =
        letters.ok().zip(read(&mut row, String::new(), 0)).ok_or_else(damaged)?;
    let one = |(id, record, round)| {
        let mut event = model.clone();
        (event.record, event.round) = (record, round);
        (id, event)
    };
    let (letter_ids, events) = letters.into_iter().map(one).unzip();
    Ok(Some(Posted { action_id, letter_ids, events }))
}

pub(crate) fn mark_sent(tx: &Connection, posted: &Posted) -> Result<()> {
    tx.query("DELETE FROM dead_letter_outbox WHERE action_id = $1", values![posted.action_id])
        .map(drop)
}
