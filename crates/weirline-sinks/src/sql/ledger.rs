//! The ledger's rules and tables. This is a stored format: see `docs/formats.md`.
//!
//! A batch locks its partition's row, leaves out the offsets that the row has, and adds the rest,
//! all in the transaction of its own writes. So whether a lost commit landed never has to be asked.

use std::ops::Range;

use rangemap::RangeSet;
use weirline::{Failure, LedgerPosition, Record, Tenure};

const VERSION: i64 = 1;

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
const KEEP: &str = "INSERT INTO weirline_unapplied VALUES ($1, $2, $3, $4, $5, $6)";
const REOPEN: [&str; 2] = [
    of_partition!("DELETE FROM weirline_unapplied", " AND from_offset >= $5"),
    of_partition!("UPDATE weirline_unapplied SET to_offset = $5", " AND to_offset > $5"),
];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Parameter {
    Number(i64),
    Text(String),
}

pub(crate) type Statement = (&'static str, Vec<Parameter>);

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
}

impl<'a> Claim<'a> {
    pub(crate) fn new(records: &'a [Record]) -> Result<Self, Failure> {
        let is_one_partition = records.windows(2).all(|pair| {
            (pair[0].topic(), pair[0].partition()) == (pair[1].topic(), pair[1].partition())
        });
        let tenure = records.first().and_then(Record::tenure).filter(|_| is_one_partition);
        let misused = || {
            Failure::fatal(
                "a ledger takes the records of one call, from an engine that it is attached to",
            )
        };
        Ok(Self { records, tenure: tenure.ok_or_else(misused)? })
    }

    /// The first four parameters of every statement.
    pub(crate) fn key(&self) -> Vec<Parameter> {
        let record = &self.records[0];
        let texts = [&self.tenure.group, record.topic()].map(|text| Parameter::Text(text.into()));
        texts
            .into_iter()
            .chain([record.partition().into(), self.tenure.log.into()].map(Parameter::Number))
            .collect()
    }

    fn statement(&self, sql: &'static str, numbers: impl IntoIterator<Item = i64>) -> Statement {
        (sql, self.key().into_iter().chain(numbers.into_iter().map(Parameter::Number)).collect())
    }

    /// Says which records are still to be applied, and gives the statements that record them.
    pub(crate) fn settle(
        &self,
        ([version, run, mut previous_run, owner, mut floor], applied): Row,
    ) -> Result<(Vec<bool>, Vec<Statement>), Failure> {
        let Some(mut applied) = read_ranges(&applied).filter(|_| version == VERSION) else {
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
        let mut statements = Vec::new();
        let mut unapplied = RangeSet::new();
        if own_run != run {
            // The group was moved, or is new. All from its start on is processed in full.
            statements.extend(REOPEN.map(|sql| self.statement(sql, [tenure.start])));
            unapplied.extend(applied.gaps(&(floor..tenure.start.max(floor))).filter(|_| run != 0));
            (previous_run, floor, applied) = (run, tenure.start, RangeSet::new());
        }
        let is_new: Vec<_> = self
            .records
            .iter()
            .map(|record| record.offset() >= floor && !applied.contains(&record.offset()))
            .collect();
        let new: Vec<_> = self
            .records
            .iter()
            .zip(&is_new)
            .filter(|(_, is_new)| **is_new)
            .map(|(record, _)| record.offset())
            .collect();
        applied.extend(new.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1));

        // Below the commit only what a replay may yet need is kept: what might be a dead letter.
        let pruned = floor..tenure.committed();
        if !pruned.is_empty() {
            for suspects in tenure.possible_dead_letters(pruned.clone()) {
                unapplied.extend(applied.gaps(&suspects));
            }
            floor = pruned.end;
            applied.remove(pruned);
        }
        statements
            .extend(unapplied.iter().map(|range| self.statement(KEEP, [range.start, range.end])));
        let mut write = self.statement(WRITE, [own_run, previous_run, tenure.owner.into(), floor]);
        write.1.push(Parameter::Text(write_ranges(&applied)));
        statements.push(write);
        Ok((is_new, statements))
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
