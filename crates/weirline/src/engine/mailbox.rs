//! The bounded way from the poll loop to a partition's actor, and the count of what is held.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crossbeam::queue::ArrayQueue;
use weirline_core::Comeback;

use crate::Record;
use crate::chunk::Chunk;
use crate::replay::Origin;

const MAILBOX_CHUNKS: usize = 32;
/// What the engine spends on a record beyond its bytes: its entry, and its place in the scheduler.
pub(crate) const BYTES_PER_RECORD: usize = 200;
const BYTES_PER_CHUNK: usize = 256;

/// The result of one read.
pub(crate) struct Mail {
    pub(crate) chunk: Option<Held>,
    /// No record below this offset is still to come.
    pub(crate) fetched_to: i64,
}

pub(crate) struct Mailbox {
    pub(crate) queue: ArrayQueue<Mail>,
    pub(crate) gauge: Arc<Gauge>,
}

impl Mailbox {
    pub(crate) fn new(engine_total: Arc<AtomicUsize>) -> Self {
        let gauge = Gauge { engine_total, held: 0.into(), sent: 0.into(), opened: 0.into() };
        Self { queue: ArrayQueue::new(MAILBOX_CHUNKS), gauge: Arc::new(gauge) }
    }

    /// Charges a chunk to this partition.
    pub(crate) fn hold(&self, chunk: Chunk) -> Held {
        self.gauge.sent.fetch_add(1, Relaxed);
        Held::new(chunk, self.gauge.clone())
    }
}

/// What a partition holds, readable without the scheduler's lock.
pub(crate) struct Gauge {
    engine_total: Arc<AtomicUsize>,
    pub(crate) held: AtomicUsize,
    sent: AtomicU64,
    pub(crate) opened: AtomicU64,
}

impl Gauge {
    /// Only for the poll loop, which is the one that sends.
    pub(crate) fn unopened(&self) -> u64 {
        self.sent.load(Relaxed) - self.opened.load(Relaxed)
    }
}

/// A chunk that counts against the budget for as long as the engine needs it. Records that a
/// handler keeps do not: they could otherwise stall the engine for good.
pub(crate) struct Held {
    chunk: Arc<Chunk>,
    gauge: Arc<Gauge>,
}

impl Held {
    fn new(chunk: Chunk, gauge: Arc<Gauge>) -> Self {
        let held = Self { chunk: Arc::new(chunk), gauge };
        held.gauge.held.fetch_add(held.bytes(), Relaxed);
        held.gauge.engine_total.fetch_add(held.bytes(), Relaxed);
        held
    }

    pub(crate) fn bytes(&self) -> usize {
        let Chunk { data, entries, replays, .. } = &*self.chunk;
        BYTES_PER_CHUNK + data.len() + (entries.len() + replays.len()) * BYTES_PER_RECORD
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.gauge.held.fetch_sub(self.bytes(), Relaxed);
        self.gauge.engine_total.fetch_sub(self.bytes(), Relaxed);
    }
}

impl weirline_core::Chunk for Held {
    type Record = Record;

    #[inline]
    fn count(&self) -> usize {
        self.chunk.entries.len()
    }

    #[inline]
    fn offset(&self, index: usize) -> i64 {
        let carried_at = self.chunk.replays.get(index).map(|replay| replay.carried_at);
        carried_at.unwrap_or(self.chunk.entries[index].offset)
    }

    #[inline]
    fn key_hash(&self, index: usize) -> Option<u64> {
        self.chunk.key_hash(index)
    }

    #[inline(always)]
    fn record(&self, index: usize, attempt: u32) -> Record {
        self.chunk.prefetch(index);
        let earlier = self.chunk.replays.get(index).and_then(|replay| replay.origin.retry);
        let earlier = earlier.map_or(0, |retry| retry.attempts);
        Record::new(self.chunk.clone(), index, attempt.saturating_add(earlier))
    }

    fn comeback(&self, index: usize) -> Option<Comeback> {
        let Origin { offset, errand, forced, retry, .. } = self.chunk.replays.get(index)?.origin;
        Some(Comeback { offset, errand, forced: forced || retry.is_some() })
    }

    fn extract(&self, index: usize) -> Self {
        Self::new(self.chunk.extract(index), self.gauge.clone())
    }

    fn opened(&self) {
        self.gauge.opened.fetch_add(1, Relaxed);
    }
}
