//! The ledger's rules and tables. This is a stored format: see `docs/formats.md`.
//!
//! A batch locks its partition's row, leaves out the offsets that the row has, and adds the rest,
//! all in the transaction of its own writes. So whether a lost commit landed never has to be asked.

use std::ops::Range;

use rangemap::RangeSet;
use weirline::{Failure, LedgerPosition, Record, Replay, ReplayOutcome, Tenure};

const VERSION: i64 = 1;
const RANGES_PER_STATEMENT: usize = 5000;

/// Valid in PostgreSQL and SQLite.
pub(crate) const CREATE: &str = "\
CREATE TABLE IF NOT EXISTS weirline_ledger (
    consumer_group text NOT NULL,
    topic text NOT NULL,
    kafka_partition bigint NOT NULL,
    log_id bigint NOT NULL,
    format_version bigint NOT NULL,
    run_id bigint NOT NULL,
    previous_run_id bigint NOT NULL,
    owner bigint NOT NULL,
    floor_offset bigint NOT NULL,
    applied text NOT NULL,
    PRIMARY KEY (consumer_group, topic, kafka_partition, log_id)
);
CREATE TABLE IF NOT EXISTS weirline_unapplied (
    consumer_group text NOT NULL,
    topic text NOT NULL,
    kafka_partition bigint NOT NULL,
    log_id bigint NOT NULL,
    from_offset bigint NOT NULL,
    to_offset bigint NOT NULL,
    PRIMARY KEY (consumer_group, topic, kafka_partition, log_id, from_offset)
);
";

macro_rules! of_partition {
    ($start:literal, $end:literal) => {
        concat!(
            $start,
            " WHERE consumer_group = $1 AND topic = $2 AND kafka_partition = $3 AND log_id = $4",
            $end
        )
    };
}

pub(crate) const READ: &str = of_partition!(
    "SELECT format_version, run_id, previous_run_id, owner, floor_offset, applied FROM weirline_ledger",
    ""
);
pub(crate) const READ_GROUP: &str = "SELECT topic, kafka_partition, log_id, run_id, owner, floor_offset FROM weirline_ledger WHERE consumer_group = $1";
/// Gives the first writers a row to lock.
pub(crate) const OPEN: &str =
    "INSERT INTO weirline_ledger VALUES ($1, $2, $3, $4, 1, 0, 0, 0, 0, '') ON CONFLICT DO NOTHING";
const WRITE: &str = of_partition!(
    "UPDATE weirline_ledger SET run_id = $5, previous_run_id = $6, owner = $7, floor_offset = $8, applied = $9",
    ""
);
/// The ranges that touch the offsets from `$5` to `$6`.
const READ_UNAPPLIED: &str = concat!(
    of_partition!(
        "SELECT from_offset, to_offset FROM weirline_unapplied",
        " AND from_offset <= $6"
    ),
    of_partition!(
        " AND from_offset >= coalesce((SELECT max(from_offset) FROM weirline_unapplied",
        " AND from_offset <= $5), 0) ORDER BY from_offset"
    ),
);
const KEEP: &str = "INSERT INTO weirline_unapplied SELECT $1, $2, $3, $4, column1, column2 FROM";
const FORGET: &str = of_partition!("DELETE FROM weirline_unapplied", " AND from_offset IN");
const REOPEN: [&str; 2] = [
    of_partition!("DELETE FROM weirline_unapplied", " AND from_offset >= $5"),
    of_partition!("UPDATE weirline_unapplied SET to_offset = $5", " AND to_offset > $5"),
];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Parameter {
    Number(i64),
    Text(String),
}

pub(crate) type Statement = (String, Vec<Parameter>);

/// A partition's row: its five numbers in the order of [`READ`], and its applied offsets.
pub(crate) type Row = ([i64; 5], String);

/// `numbers` are in the order of [`READ_GROUP`].
pub(crate) fn position(
    topic: String,
    [partition, log, run, owner, floor]: [i64; 5],
) -> LedgerPosition {
    LedgerPosition {
        topic,
        partition: partition as i32,
        log: log as u32,
        run: run as u64,
        owner: owner as u32,
        floor,
    }
}

pub(crate) fn only_new(records: &[Record], is_new: &[bool]) -> Vec<Record> {
    records
        .iter()
        .zip(is_new)
        .filter(|(_, is_new)| **is_new)
        .map(|(record, _)| record.clone())
        .collect()
}

/// A batch's claim on its partition's row.
pub(crate) struct Claim<'a> {
    records: &'a [Record],
    tenure: &'a Tenure,
    /// The tenure's, unless these are replays from a topic that has been made anew since.
    log: u32,
}

/// A claim, and what the ledger says of it.
pub(crate) struct Entry<'a> {
    claim: Claim<'a>,
    /// Which records are still to be applied.
    pub(crate) is_new: Vec<bool>,
    previous_run: i64,
    floor: i64,
    applied: RangeSet<i64>,
    /// Rows of `weirline_unapplied`: those that a replay has read, and those to add.
    stored: Vec<Range<i64>>,
    unapplied: RangeSet<i64>,
    is_new_run: bool,
}

impl<'a> Claim<'a> {
    pub(crate) fn new(records: &'a [Record]) -> Result<Self, Failure> {
        let is_one_partition = records.windows(2).all(|pair| {
            (pair[0].topic(), pair[0].partition()) == (pair[1].topic(), pair[1].partition())
        });
        let tenure = records.first().and_then(Record::tenure).filter(|_| is_one_partition);
        let tenure = tenure.ok_or_else(|| {
            Failure::fatal(
                "a ledger takes the records of one call, from an engine that it is attached to",
            )
        })?;
        let log = records[0].comeback().map(Replay::topic_id);
        if log.is_some()
            && records.iter().any(|record| record.comeback().map(Replay::topic_id) != log)
        {
            // The engine answers this by halving the batch.
            return Err(Failure::reject("the replays are from different topics of one name"));
        }
        Ok(Self { records, tenure, log: log.unwrap_or(tenure.log) })
    }

    /// The first four parameters of every statement.
    pub(crate) fn key(&self) -> Vec<Parameter> {
        let record = &self.records[0];
        let texts = [&self.tenure.group, record.topic()].map(|text| Parameter::Text(text.into()));
        texts
            .into_iter()
            .chain([record.partition().into(), self.log.into()].map(Parameter::Number))
            .collect()
    }

    fn statement(
        &self,
        sql: impl Into<String>,
        numbers: impl IntoIterator<Item = i64>,
    ) -> Statement {
        let numbers = numbers.into_iter().map(Parameter::Number);
        (sql.into(), self.key().into_iter().chain(numbers).collect())
    }

    /// The query for the offsets that these records need to know of, if they are replays.
    pub(crate) fn unapplied_query(&self) -> Option<Statement> {
        let offsets = self.records.iter().map(Record::offset);
        self.records[0].comeback()?;
        Some(self.statement(READ_UNAPPLIED, [offsets.clone().min()?, offsets.max()?]))
    }

    /// Works out which records are new. `stored` answers [`Self::unapplied_query`].
    pub(crate) fn open(
        self,
        ([version, run, previous_run, owner, floor], applied): Row,
        stored: Vec<Range<i64>>,
    ) -> Result<Entry<'a>, Failure> {
        let Some(applied) = read_ranges(&applied).filter(|_| version == VERSION) else {
            return Err(Failure::fatal(format!(
                "the ledger has a row of format {version} that this release cannot read"
            )));
        };
        let (tenure, own_run) = (self.tenure, self.tenure.run as i64);
        if own_run == previous_run || (own_run == run && i64::from(tenure.owner) < owner) {
            return Err(Failure::unavailable(
                "a later owner of the partition has written to the ledger; if this lasts, the group has an \
                 outdated commit, so reset its offsets",
            ));
        }
        let is_new_run = own_run != run && self.log == tenure.log;
        let (is_new, unapplied) = Default::default();
        let mut entry = Entry {
            claim: self,
            is_new,
            previous_run,
            floor,
            applied,
            stored,
            unapplied,
            is_new_run,
        };
        if is_new_run {
            // The group was moved, or is new. All from its start on is processed in full.
            let start = tenure.start;
            entry.unapplied.extend(entry.applied.gaps(&(floor..start.max(floor))));
            entry.stored.iter_mut().for_each(|range| range.end = range.end.min(start));
            (entry.previous_run, entry.floor, entry.applied) = (run, start, RangeSet::new());
        }
        entry.is_new =
            entry.claim.records.iter().map(|record| entry.lacks(record.offset())).collect();
        entry.settle_replays();
        Ok(entry)
    }
}

impl Entry<'_> {
    fn stored_range(&self, offset: i64) -> Option<&Range<i64>> {
        let after = self.stored.partition_point(|range| range.start <= offset);
        self.stored[..after].last().filter(|range| range.contains(&offset))
    }

    fn lacks(&self, offset: i64) -> bool {
        match offset >= self.floor {
            true => !self.applied.contains(&offset),
            false => self.unapplied.contains(&offset) || self.stored_range(offset).is_some(),
        }
    }

    /// One batch can hold a replay twice.
    fn settle_replays(&mut self) {
        let mut seen = foldhash::HashSet::default();
        let replays =
            self.claim.records.iter().map_while(|record| Some((record, record.comeback()?)));
        for ((record, replay), is_new) in replays.zip(&mut self.is_new) {
            *is_new &= seen.insert(record.offset());
            replay.report(if *is_new {
                ReplayOutcome::Applied
            } else {
                ReplayOutcome::AlreadyApplied
            });
        }
    }

    /// The statements that record the new records as applied. A replay that was superseded is left
    /// out, so that a repeat of it comes to the same end.
    pub(crate) fn statements(mut self) -> Vec<Statement> {
        let (claim, tenure) = (&self.claim, self.claim.tenure);
        let is_superseded = |replay: &Replay| replay.outcome() == ReplayOutcome::Superseded;
        let landed = (claim.records.iter().zip(&self.is_new))
            .filter(|(record, is_new)| **is_new && !record.comeback().is_some_and(is_superseded));
        let (old, new): (Vec<_>, Vec<_>) =
            landed.map(|(record, _)| record.offset()).partition(|&offset| offset < self.floor);
        self.applied
            .extend(new.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1));

        let mut split: Vec<_> =
            old.iter().filter_map(|&at| self.stored_range(at).cloned()).collect();
        split.dedup();
        self.unapplied.extend(split.iter().cloned());
        old.iter().for_each(|&offset| self.unapplied.remove(offset..offset + 1));

        // Below the commit only what a replay may yet need is kept: what might be a dead letter.
        let pruned = self.floor..tenure.committed();
        if !pruned.is_empty() && claim.log == tenure.log {
            for suspects in tenure.possible_dead_letters(pruned.clone()) {
                self.unapplied.extend(self.applied.gaps(&suspects));
            }
            self.floor = pruned.end;
            self.applied.remove(pruned);
        }

        let mut statements = Vec::new();
        if self.is_new_run {
            statements.extend(REOPEN.map(|sql| claim.statement(sql, [tenure.start])));
        }
        for ranges in split.chunks(RANGES_PER_STATEMENT) {
            let starts = Vec::from_iter(ranges.iter().map(|range| range.start.to_string()));
            statements.push(claim.statement(format!("{FORGET} ({})", starts.join(",")), []));
        }
        let rows = self.unapplied.iter().map(|range| format!("({},{})", range.start, range.end));
        for rows in Vec::from_iter(rows).chunks(RANGES_PER_STATEMENT) {
            statements
                .push(claim.statement(format!("{KEEP} (VALUES {}) AS new", rows.join(",")), []));
        }
        let numbers = [tenure.run as i64, self.previous_run, tenure.owner.into(), self.floor];
        let mut write = claim.statement(WRITE, numbers);
        write.1.push(Parameter::Text(write_ranges(&self.applied)));
        statements.push(write);
        statements
    }
}

fn write_ranges(ranges: &RangeSet<i64>) -> String {
    ranges
        .iter()
        .map(|range| format!("{}..{}", range.start, range.end))
        .collect::<Vec<_>>()
        .join(",")
}

fn read_ranges(text: &str) -> Option<RangeSet<i64>> {
    let range = |text: &str| {
        let (start, end) = text.split_once("..")?;
        Some(start.parse().ok()?..end.parse().ok()?).filter(|range: &Range<i64>| !range.is_empty())
    };
    text.split_terminator(',').map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_sample_of_version_1_is_read_and_written() {
        let ranges = RangeSet::from_iter([10..20, 25..26]);
        assert_eq!(
            (read_ranges("10..20,25..26"), write_ranges(&ranges).as_str()),
            (Some(ranges), "10..20,25..26")
        );
        assert_eq!(
            (read_ranges(""), read_ranges("5..5"), read_ranges("5")),
            (Some(RangeSet::new()), None, None)
        );
    }
}
