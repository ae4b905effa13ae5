//! The simulated topic, and the truth about each of its records.

use std::rc::Rc;

use fastrand::Rng;
use weirline_core::{Chunk, Ordering};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Nature {
    Good,
    /// It fails this many more times.
    Flaky(u8),
    Rejected,
    AlwaysFails,
    Panics,
    Hangs,
    Fatal,
}

pub(crate) struct Record {
    pub(crate) offset: i64,
    pub(crate) key: Option<u64>,
    pub(crate) lane: Option<u64>,
    /// The record before it in its lane.
    pub(crate) ahead: Option<usize>,
    pub(crate) nature: Nature,
    /// It has been applied, or is in the dead-letter topic.
    pub(crate) settled: bool,
    /// A transaction has committed its output.
    pub(crate) has_output: bool,
}

pub(crate) struct Partition {
    pub(crate) records: Vec<Record>,
    /// How many records have been produced so far.
    pub(crate) produced: usize,
    /// Past the last record, and any markers after it.
    pub(crate) end: i64,
    pub(crate) commit: (i64, String),
    first_unsettled: usize,
}

impl Partition {
    pub(crate) fn new(rng: &mut Rng, count: usize, ordering: Ordering) -> Self {
        let keys = [1, 3, 20, 1000][rng.usize(..4)];
        let bad_in_1000 = [0, 5, 30, 300][rng.usize(..4)];
        let (mut records, mut end) = (Vec::<Record>::new(), rng.i64(0..3));
        for _ in 0..count {
            let key = (rng.u8(..20) > 0).then(|| rng.u64(1..=keys));
            let lane = [key, Some(0), None][ordering as usize];
            let ahead = records.iter().rposition(|other| lane.is_some() && other.lane == lane);
            let nature = match (rng.u32(..1000) < bad_in_1000, rng.u8(..100)) {
                (true, ..60) => Nature::Rejected,
                (true, ..75) => Nature::AlwaysFails,
                (true, ..88) => Nature::Panics,
                (true, ..99) => Nature::Hangs,
                (true, _) => Nature::Fatal,
                (false, ..3) => Nature::Flaky(rng.u8(1..3)),
                (false, _) => Nature::Good,
            };
            records.push(Record {
                offset: end,
                key,
                lane,
                ahead,
                nature,
                settled: false,
                has_output: false,
            });
            end += if rng.u8(..8) == 0 { rng.i64(2..6) } else { 1 };
        }
        Self {
            produced: rng.usize(..=count),
            records,
            end,
            commit: (0, String::new()),
            first_unsettled: 0,
        }
    }

    pub(crate) fn index_from(&self, offset: i64) -> usize {
        self.records.partition_point(|record| record.offset < offset)
    }

    /// The offset of a record, or the end if there is none.
    pub(crate) fn offset_of(&self, index: usize) -> i64 {
        self.records.get(index).map_or(self.end, |record| record.offset)
    }

    /// The highest offset that it is safe to commit.
    pub(crate) fn safe_offset(&mut self) -> i64 {
        let rest = &self.records[self.first_unsettled..];
        self.first_unsettled += rest.iter().take_while(|record| record.settled).count();
        self.offset_of(self.first_unsettled)
    }
}

/// A record as a call sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Id {
    pub(crate) partition: usize,
    pub(crate) index: usize,
}

pub(crate) struct Fetched {
    pub(crate) records: Vec<(Id, i64, Option<u64>)>,
    /// Counts the chunks that are alive.
    pub(crate) memory: Rc<()>,
}

impl Chunk for Fetched {
    type Record = Id;

    fn count(&self) -> usize {
        self.records.len()
    }

    fn offset(&self, index: usize) -> i64 {
        self.records[index].1
    }

    fn key_hash(&self, index: usize) -> Option<u64> {
        self.records[index].2
    }

    fn record(&self, index: usize, _: u32) -> Id {
        self.records[index].0
    }

    fn extract(&self, index: usize) -> Self {
        Self { records: vec![self.records[index]], memory: self.memory.clone() }
    }
}
