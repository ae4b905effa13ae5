//! Outputs that wait for the transaction whose commit covers their records.
//!
//! A record is settled as soon as its outputs are here, so its key goes on at once. If the
//! transaction then fails, its partitions start over from their last commits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::RwLock;
use tokio::sync::Notify;
use weirline_core::PartitionId;

use crate::kafka::TopicPartition;
use crate::kafka::producer::SendError;
use crate::{Output, Position, Record};

/// What an output takes beyond its bytes, here and in the client.
const BYTES_PER_OUTPUT: usize = 300;

pub(crate) struct Staged {
    pub(crate) owner: PartitionId,
    /// Its record's offset in the owner's partition.
    pub(crate) fetched_at: i64,
    source_offset: i64,
    pub(crate) output: Output,
}

impl Staged {
    /// The owner is filled in when it is [added](Stage::add).
    pub(crate) fn new(record: &Record, output: Output) -> Self {
        Self {
            owner: PartitionId::default(),
            fetched_at: record.fetched_at(),
            source_offset: record.offset(),
            output,
        }
    }

    fn bytes(&self) -> usize {
        BYTES_PER_OUTPUT + self.output.size()
    }
}

/// Lives under the scheduler's lock, so that outputs count only if their call does.
pub(crate) struct Stage {
    outputs: Vec<Staged>,
    bytes: usize,
    /// So many bytes are worth a transaction at once.
    enough: usize,
    /// The engine's count of the bytes that it holds.
    held: Arc<AtomicUsize>,
    pub(crate) is_full: Arc<Notify>,
}

impl Stage {
    pub(crate) fn new(memory: usize, held: Arc<AtomicUsize>) -> Self {
        Self { outputs: Vec::new(), bytes: 0, enough: memory / 8, held, is_full: Arc::default() }
    }

    pub(crate) fn add(&mut self, owner: PartitionId, staged: Staged) {
        let (bytes, was_full) = (staged.bytes(), self.bytes >= self.enough);
        self.outputs.push(Staged { owner, ..staged });
        self.held.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
        if self.bytes >= self.enough && !was_full {
            self.is_full.notify_one();
        }
    }

    /// They count against the budget until they are given to [`free`].
    pub(crate) fn take(&mut self) -> Vec<Staged> {
        self.bytes = 0;
        std::mem::take(&mut self.outputs)
    }
}

pub(crate) fn free(held: &AtomicUsize, outputs: Vec<Staged>) {
    held.fetch_sub(outputs.into_iter().map(|staged| staged.bytes()).sum(), Relaxed);
}

/// An output's record, its topic, whether it has a key and a value, and how many headers.
type Name = (Position, Arc<str>, bool, bool, usize);

fn name(at: Position, output: &Output) -> Name {
    (
        at,
        output.topic.clone(),
        output.key.is_some(),
        output.value.is_some(),
        output.headers().count(),
    )
}

/// Outputs that have made a transaction fail. When its record runs again, such a one fails alone.
#[derive(Default)]
pub(crate) struct Refusals(RwLock<BTreeMap<Name, SendError>>);

impl Refusals {
    pub(crate) fn note(&self, source: &TopicPartition, staged: &Staged, why: SendError) {
        self.0.write().insert(name(source.at(staged.source_offset), &staged.output), why);
    }

    pub(crate) fn check(&self, record: &Record, output: &Output) -> Result<(), SendError> {
        let known = self.0.read();
        let why =
            (!known.is_empty()).then(|| known.get(&name(record.position(), output))).flatten();
        why.cloned().map_or(Ok(()), Err)
    }

    /// Forgets those whose records have now been committed, so that a replay is given its chance.
    pub(crate) fn forget<'a>(
        &self,
        committed: impl Iterator<Item = (&'a TopicPartition, &'a Staged)>,
    ) {
        if !self.0.read().is_empty() {
            let done =
                BTreeSet::from_iter(committed.map(|(source, it)| source.at(it.source_offset)));
            self.0.write().retain(|(at, ..), _| !done.contains(at));
        }
    }

    /// An operator may have made room in the topic.
    pub(crate) fn forget_all(&self) {
        self.0.write().clear();
    }
}
