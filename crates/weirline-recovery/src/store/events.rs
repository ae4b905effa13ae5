//! The log of what happened to each dead letter, and the part of it that Kafka does not have yet.

use std::ops::RangeInclusive;

use serde::Deserialize;
use serde::de::IntoDeserializer;
use weirline::{ReviewAction, ReviewEvent};

use super::database::{Connection, Row, Value, values};
use super::next_id;
use crate::{Result, time};

const COLUMNS: &str =
    "record_id, action, round, happened_at, who, why, error_class, forced, correction";

fn name(action: ReviewAction) -> String {
    format!("{action:?}").to_lowercase()
}

fn read(mut row: Row) -> Option<ReviewEvent> {
    let record = row.text();
    let action: Result<_, serde::de::value::Error> =
        ReviewAction::deserialize(row.text().into_deserializer());
    let mut event = ReviewEvent::new(record, action.ok()?, row.integer() as u32);
    event.at = row.time().as_millisecond();
    (event.who, event.why, event.class) = (row.maybe_text(), row.maybe_text(), row.maybe_text());
    (event.forced, event.value) = (row.integer() != 0, row.bytes());
    Some(event)
}

/// Adds those that are new, and gives the ids that they lie within. Only edits happen twice in a
/// round.
pub(super) fn log(
    tx: &Connection,
    group: &str,
    events: &[ReviewEvent],
) -> Result<RangeInclusive<i64>> {
    let first = next_id(tx, "dead_letter_actions")?;
    let row = |(event, id): (&ReviewEvent, i64)| {
        let edit_ms = if event.action == ReviewAction::Edited { event.at } else { 0 };
        let [who, why, class] =
            [&event.who, &event.why, &event.class].map(|text| Value::from(text.as_deref()));
        let (action, value) = (name(event.action), event.value.as_deref());
        values![
            id,
            group,
            edit_ms,
            &event.record,
            &action,
            event.round,
            time(event.at),
            who,
            why,
            class,
            event.forced,
            value
        ]
    };
    let insert = format!(
        "INSERT INTO dead_letter_actions (id, consumer_group, edit_ms, {COLUMNS}) \
         SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12 {{from}} WHERE true ON CONFLICT DO NOTHING"
    );
    tx.for_each(&insert, events.iter().zip(first..).map(row))?;
    Ok(first..=next_id(tx, "dead_letter_actions")? - 1)
}

/// Everything that happened to these records.
pub(crate) fn of(
    connection: &Connection,
    group: &str,
    records: impl IntoIterator<Item = String>,
) -> Result<Vec<ReviewEvent>> {
    let query = format!(
        "SELECT {COLUMNS} FROM dead_letter_actions WHERE consumer_group = $1 AND record_id = $2"
    );
    let rows =
        connection.for_each(&query, records.into_iter().map(|record| values![group, &record]))?;
    Ok(rows.into_iter().filter_map(read).collect())
}

/// Puts logged events in the outbox.
pub(super) fn post(tx: &Connection, group: &str, ids: RangeInclusive<i64>) -> Result<()> {
    let insert = "INSERT INTO dead_letter_outbox VALUES ($1, $2, $3)";
    match ids.is_empty() {
        true => Ok(()),
        false => tx.query(insert, values![*ids.start(), *ids.end(), group]).map(drop),
    }
}

/// The ids of the oldest batch in the outbox.
pub(crate) fn next_posted(
    connection: &Connection,
    group: &str,
) -> Result<Option<RangeInclusive<i64>>> {
    let query = "SELECT first_action, last_action FROM dead_letter_outbox WHERE consumer_group = $1 \
                 ORDER BY first_action LIMIT 1";
    Ok(connection.query(query, values![group])?.pop().map(|mut row| row.integer()..=row.integer()))
}

/// Takes the oldest batch out of the outbox, for good if `tx` commits.
pub(crate) fn take_posted(tx: &Connection, group: &str) -> Result<Vec<ReviewEvent>> {
    let Some((first, last)) = next_posted(tx, group)?.map(RangeInclusive::into_inner) else {
        return Ok(Vec::new());
    };
    tx.query("DELETE FROM dead_letter_outbox WHERE first_action = $1", values![first])?;
    let query =
        format!("SELECT {COLUMNS} FROM dead_letter_actions WHERE id BETWEEN $1 AND $2 ORDER BY id");
    Ok(tx.query(&query, values![first, last])?.into_iter().filter_map(read).collect())
}
