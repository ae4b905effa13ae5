//! What a sink needs to know to keep a ledger of the offsets that it has applied.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use parking_lot::Mutex;
use weirline_core::{Checkpoint, Lineage};

use crate::{Failure, Position};

pub(crate) type ReadLedger =
    Arc<dyn Fn(&str) -> Result<Vec<LedgerPosition>, Failure> + Send + Sync>;

pub(crate) type ReadBookmarks = Arc<dyn Fn() -> Result<Vec<Position>, Failure> + Send + Sync>;

/// One member's hold on one partition. All of it is committed to Kafka before the first call.
#[derive(Debug)]
#[non_exhaustive]
pub struct Tenure {
    /// The consumer group.
    pub group: String,
    /// Differs for a topic made anew under the same name. 0 if the brokers have no topic ids.
    pub log: u32,
    /// Stays the same through crashes and rebalances, and changes when the group is rewound.
    pub run: u64,
    /// Rises with each owner in a run.
    pub owner: u32,
    /// The commit that it started from.
    pub start: i64,
    /// Earlier owners may have settled offsets below this one.
    inherited_to: i64,
    committed: AtomicI64,
    dead_letters: Mutex<BTreeSet<i64>>,
}

impl Tenure {
    pub(crate) fn new(group: &str, start: &Checkpoint) -> Self {
        let Lineage { log, run, owner } = start.lineage;
        Self {
            group: group.into(),
            log,
            run,
            owner,
            start: start.offset,
            inherited_to: start.done.last().map_or(start.offset, |done| done.end),
            committed: AtomicI64::new(-1),
            dead_letters: Mutex::default(),
        }
    }

    pub(crate) fn confirm(&self, offset: i64) {
        self.committed.store(offset, Ordering::Release);
    }

    pub(crate) fn is_confirmed(&self) -> bool {
        self.committed() >= 0
    }

    pub(crate) fn note_dead_letter(&self, offset: i64) {
        self.dead_letters.lock().insert(offset);
    }

    /// The last commit that the broker confirmed. No offset below it is delivered again in this run.
    pub fn committed(&self) -> i64 {
        self.committed.load(Ordering::Acquire)
    }

    /// The parts of `offsets` that may have been dead-lettered. It forgets those below the range,
    /// so start it only at what the ledger has safely stored.
    pub fn possible_dead_letters(&self, offsets: Range<i64>) -> Vec<Range<i64>> {
        let mut known = self.dead_letters.lock();
        *known = known.split_off(&offsets.start);
        let unknown = offsets.start..offsets.end.min(self.inherited_to);
        let own = known.range(..offsets.end).map(|&offset| offset..offset + 1);
        own.chain([unknown]).filter(|range| !range.is_empty()).collect()
    }
}

/// How far a sink's ledger has come in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LedgerPosition {
    /// The topic.
    pub topic: String,
    /// The partition.
    pub partition: i32,
    /// [`Tenure::log`] of its last writer.
    pub log: u32,
    /// [`Tenure::run`] of its last writer.
    pub run: u64,
    /// [`Tenure::owner`] of its last writer.
    pub owner: u32,
    /// Every offset below this is settled.
    pub floor: i64,
}

/// Where to go on when the ledger knows a partition and Kafka has no commit for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResumeFrom {
    /// Where the ledger stands, applying nothing twice.
    Ledger,
    /// Where a new group would, applying everything again.
    Start,
}
