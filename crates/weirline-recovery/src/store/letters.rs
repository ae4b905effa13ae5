//! Reads dead letters: their standing alone, or whole.

use compact_str::CompactString;
use jiff::Timestamp;
use weirline::Record;

use super::database::{Connection, Row, Value, values};
use super::events::History;
use crate::{Error, Letter, Result, State};

/// Letters that an action takes at a time. Fewer would write the same pages of the indexes more
/// often, and reach the sink in smaller batches.
pub(crate) const STEP: usize = 10_000;
/// Whole letters are read no more than this many bytes at a time.
const BATCH_BYTES: i64 = 32 << 20;
/// Letters that a page or a scan takes at a time.
pub(crate) const BATCH_LETTERS: usize = 2000;

const STANDING: &str = "SELECT id, original_topic, original_partition, original_offset, \
    original_timestamp, state, replay_count, error_class, error_message, error_round, partner_id, \
    failed_at, payload_round, history";
pub(super) const AT_ORIGIN: &str = "consumer_group = $1 AND original_topic = $2 AND \
    original_partition = $3 AND original_offset = $4 AND original_timestamp = $5";

/// What tells one source record from every other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Origin {
    pub(crate) topic: CompactString,
    pub(crate) partition: i32,
    pub(crate) offset: i64,
    pub(crate) timestamp: i64,
}

impl Origin {
    pub(crate) fn of(record: &Record) -> Self {
        let (topic, timestamp) = (record.topic().into(), record.timestamp().unwrap_or(-1));
        Self { topic, partition: record.partition(), offset: record.offset(), timestamp }
    }

    /// Reads a [`Record::id`].
    pub(crate) fn parse(id: &str) -> Option<Self> {
        let mut parts = id.rsplitn(4, ':');
        let (timestamp, offset) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        Some(Self {
            partition: parts.next()?.parse().ok()?,
            topic: parts.next()?.into(),
            offset,
            timestamp,
        })
    }

    pub(crate) fn record_id(&self) -> String {
        format!("{}:{}:{}:{}", self.topic, self.partition, self.offset, self.timestamp)
    }

    pub(super) fn values(&self, group: &str) -> Vec<Value> {
        values![group, &self.topic, self.partition, self.offset, self.timestamp]
    }
}

/// All of a dead letter that events change, or that decides what they change.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Standing {
    pub(crate) id: i64,
    pub(crate) origin: Origin,
    pub(crate) state: State,
    /// The latest replay.
    pub(crate) round: u32,
    pub(crate) class: CompactString,
    pub(crate) message: String,
    /// The replay that the class and message come from.
    pub(crate) error_round: u32,
    pub(crate) partner: Option<CompactString>,
    pub(crate) failed_at: Timestamp,
    /// The replay that the stored record comes from: 0, unless its first dead letter is not in yet.
    pub(crate) payload_round: u32,
    pub(crate) history: History,
}

impl Standing {
    fn read(row: &mut Row) -> Self {
        let (id, topic, partition) = (row.integer(), row.name(), row.integer() as i32);
        Self {
            id,
            origin: Origin { topic, partition, offset: row.integer(), timestamp: row.integer() },
            state: row.name().parse().unwrap_or(State::PendingReview),
            round: row.integer() as u32,
            class: row.name(),
            message: row.text(),
            error_round: row.integer() as u32,
            partner: row.maybe_name(),
            failed_at: row.time(),
            payload_round: row.integer() as u32,
            history: History(row.name()),
        }
    }
}

fn standings(rows: Vec<Row>) -> Vec<Standing> {
    rows.into_iter().map(|mut row| Standing::read(&mut row)).collect()
}

pub(crate) fn at<'a>(
    connection: &Connection,
    group: &str,
    origins: impl IntoIterator<Item = &'a Origin>,
) -> Result<Vec<Standing>> {
    let query = format!("{STANDING} FROM dead_letters WHERE {AT_ORIGIN}");
    connection
        .for_each(&query, origins.into_iter().map(|origin| origin.values(group)))
        .map(standings)
}

/// The `||` keeps the planners from an index that starts with the group.
fn by_id(
    connection: &Connection,
    (select, and): (&str, &str),
    group: &str,
    ids: &[i64],
) -> Result<Vec<Row>> {
    let query =
        format!("{select} FROM dead_letters WHERE id = $1 AND consumer_group || '' = $2{and}");
    connection.for_each(&query, ids.iter().map(|&id| values![id, group]))
}

pub(crate) fn with_ids(connection: &Connection, group: &str, ids: &[i64]) -> Result<Vec<Standing>> {
    by_id(connection, (STANDING, ""), group, ids).map(standings)
}

/// The states of those of `ids` that are not resolved.
pub(crate) fn unresolved(connection: &Connection, ids: &[i64]) -> Result<Vec<(i64, State)>> {
    let query = "SELECT id, state FROM dead_letters WHERE id = $1 AND state <> 'RESOLVED'";
    let rows = connection.for_each(query, ids.iter().map(|&id| values![id]))?;
    Ok(rows
        .into_iter()
        .filter_map(|mut row| Some((row.integer(), row.name().parse().ok()?)))
        .collect())
}

/// PostgreSQL leaves an index entry behind for each letter that leaves a state, and the first scan
/// to meet it pays for striking it out. This scan spares a reviewer's page that.
pub(crate) fn sweep(connection: &Connection) -> Result<()> {
    for state in connection.choose(&[][..], &[State::PendingReview, State::Replaying]) {
        for direction in ["ASC", "DESC"] {
            let scan = format!(
                "SELECT id FROM dead_letters WHERE state = '{state}' ORDER BY failed_at {direction} OFFSET {BATCH_LETTERS} LIMIT 1"
            );
            connection.query(&scan, Vec::new())?;
        }
    }
    Ok(())
}

/// Those of one partition from an offset on, as many as make a batch.
pub(crate) fn from_offset(
    connection: &Connection,
    group: &str,
    from: &Origin,
) -> Result<Vec<Standing>> {
    let query = format!(
        "{STANDING} FROM dead_letters WHERE consumer_group = $1 AND original_topic = $2 AND \
         original_partition = $3 AND (original_offset, original_timestamp) >= ($4, $5) \
         ORDER BY original_offset, original_timestamp LIMIT {BATCH_LETTERS}"
    );
    connection.query(&query, from.values(group)).map(standings)
}

fn whole() -> String {
    format!(
        "{STANDING}, trace_id, handler_version, original_topic_id, attempts, outcome_unknown, \
         is_reference, correction, record_key, payload, headers"
    )
}

pub(crate) fn one(connection: &Connection, group: &str, id: i64) -> Result<(Standing, Letter)> {
    let mut row =
        by_id(connection, (&whole(), ""), group, &[id])?.pop().ok_or(Error::Unknown(id))?;
    let standing = Standing::read(&mut row);
    Ok((standing.clone(), read_letter(standing, row)))
}

/// Gives whole letters in the order of `ids`, a batch at a time, while `each` says to go on.
pub(crate) fn load(
    connection: &Connection,
    group: &str,
    ids: &[i64],
    mut each: impl FnMut(Vec<Letter>) -> Result<bool>,
) -> Result<()> {
    let size = "CAST(coalesce(length(payload), 0) + coalesce(length(correction), 0) + \
                coalesce(length(record_key), 0) + length(headers) AS bigint)";
    let (whole, read) = (whole(), |mut row| read_letter(Standing::read(&mut row), row));
    let mut give = |rows: Vec<Row>| each(rows.into_iter().map(read).collect());
    for ids in ids.chunks(STEP) {
        // Most batches are small enough whatever they hold, and so need no second look.
        let is_small = format!(" AND {size} <= {}", BATCH_BYTES / ids.len() as i64);
        let small = by_id(connection, (&whole, &is_small), group, ids)?;
        if small.len() == ids.len() {
            if !give(small)? {
                break;
            }
            continue;
        }
        drop(small);
        let (mut total, mut batches) = (0, vec![Vec::new()]);
        for mut row in by_id(connection, (&format!("SELECT id, {size}"), ""), group, ids)? {
            if total >= BATCH_BYTES {
                total = 0;
                batches.push(Vec::new());
            }
            batches.last_mut().expect("there is one").push(row.integer());
            total += row.integer();
        }
        for ids in batches {
            if !give(by_id(connection, (&whole, ""), group, &ids)?)? {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn read_letter(standing: Standing, mut row: Row) -> Letter {
    let Standing { id, origin, state, round, class, message, partner, failed_at, .. } = standing;
    let Origin { topic, partition, offset, timestamp } = origin;
    Letter {
        id,
        state,
        replay_count: round,
        error_class: class.into(),
        error_message: message,
        partner_id: partner.map(String::from),
        failed_at,
        trace_id: row.maybe_text(),
        handler_version: row.maybe_text(),
        topic_id: row.maybe_integer().map(|id| id as u32),
        attempts: row.integer() as u32,
        outcome_unknown: row.integer() != 0,
        is_reference: row.integer() != 0,
        correction: row.bytes(),
        record: (Record::builder()
            .topic(topic)
            .partition(partition)
            .offset(offset)
            .timestamp(timestamp))
        .contents(row.bytes().as_deref(), row.bytes().as_deref(), [])
        .encoded_headers(row.bytes().unwrap_or_default())
        .build(),
    }
}
