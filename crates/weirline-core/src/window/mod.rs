//! One partition's unsettled records, and the safe prefix that follows from them.
//!
//! Chunks wait unopened until a call needs their records, and a settled record leaves at once.
//! So the bookkeeping is as small as the work in hand, however much is done past a stuck record.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut, Range};

use slab::Slab;

use crate::{Checkpoint, Comeback, Lineage};

/// Records of one partition, in rising offset order, that were fetched together.
pub trait Chunk: Sized {
    /// What a handler is given.
    type Record;

    /// How many records it holds: at least one.
    fn count(&self) -> usize;
    /// The offset of a record.
    fn offset(&self, index: usize) -> i64;
    /// The hash of a record's key, if it has one.
    fn key_hash(&self, index: usize) -> Option<u64>;
    /// A record, for its `attempt`th call.
    fn record(&self, index: usize, attempt: u32) -> Self::Record;
    /// What a guest's record stands for.
    fn comeback(&self, _index: usize) -> Option<Comeback> {
        None
    }
    /// A copy of one record that does not keep this chunk alive.
    fn extract(&self, index: usize) -> Self;
    /// Tells the chunk that none of its records is waiting to be looked at any more.
    fn opened(&self) {}
}

/// Names an open record until it is settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(NonZeroU32);

impl Slot {
    fn new(key: usize) -> Self {
        Self(NonZeroU32::MIN.checked_add(key as u32).expect("fewer than 2^32 open records"))
    }

    fn key(self) -> usize {
        self.0.get() as usize - 1
    }

    /// Stands in a lane for the records of the guest at `index`. No record's slot is that high.
    pub(crate) fn of_guest(index: usize) -> Self {
        Self::new((u32::MAX - 1) as usize - index)
    }

    #[inline]
    pub(crate) fn guest(self) -> Option<usize> {
        (self.0.get() > u32::MAX / 2).then(|| (u32::MAX - self.0.get()) as usize)
    }
}

struct Stored<C> {
    chunk: C,
    /// Records that are unopened or unsettled.
    live: usize,
    /// The oldest open record. Those of one chunk are neighbours in the list.
    first: Option<Slot>,
}

/// Kept to a cache line: with thousands of calls in flight, misses are most of the cost.
struct Entry<T> {
    offset: i64,
    chunk: u32,
    index: u32,
    older: Option<Slot>,
    newer: Option<Slot>,
    task: T,
}

pub(crate) struct Window<C, T> {
    chunks: Slab<Stored<C>>,
    unopened: VecDeque<usize>,
    /// The next record of the first unopened chunk.
    cursor: usize,
    unopened_records: usize,
    /// Open chunks of several records, which a few slow ones could pin.
    shared: Vec<usize>,
    /// Open records, linked in offset order.
    entries: Slab<Entry<T>>,
    oldest: Option<Slot>,
    newest: Option<Slot>,
    /// No record below this offset is still to come.
    fetched_to: i64,
    /// What the previous owner finished past its commit.
    inherited: VecDeque<Range<i64>>,
    lineage: Lineage,
}

impl<C: Chunk, T> Window<C, T> {
    pub(crate) fn new(start: Checkpoint) -> Self {
        Self {
            chunks: Slab::new(),
            unopened: VecDeque::new(),
            cursor: 0,
            unopened_records: 0,
            shared: Vec::new(),
            entries: Slab::new(),
            oldest: None,
            newest: None,
            fetched_to: start.offset,
            inherited: start.done.into(),
            lineage: start.lineage,
        }
    }

    pub(crate) fn admit(&mut self, chunk: C) {
        // Going back would commit past, or repeat, records that are still open.
        assert!(chunk.offset(0) >= self.fetched_to, "a chunk arrived out of order");
        let live = chunk.count();
        self.fetched_to = chunk.offset(live - 1) + 1;
        self.unopened_records += live;
        self.unopened.push_back(self.chunks.insert(Stored { chunk, live, first: None }));
    }

    pub(crate) fn skip_to(&mut self, offset: i64) {
        self.fetched_to = self.fetched_to.max(offset);
    }

    /// Opens the oldest record that is still to do. `task` is given its key's hash.
    #[inline]
    pub(crate) fn open(&mut self, task: impl FnOnce(Option<u64>) -> T) -> Option<Slot> {
        loop {
            let (id, index) = (*self.unopened.front()?, self.cursor);
            let chunk = &self.chunks[id].chunk;
            let (offset, key_hash) = (chunk.offset(index), chunk.key_hash(index));
            self.unopened_records -= 1;
            self.cursor += 1;
            if self.cursor == chunk.count() {
                chunk.opened();
                self.unopened.pop_front();
                self.cursor = 0;
                self.shared.extend((index > 0).then_some(id));
            }
            while self.inherited.pop_front_if(|done| done.end <= offset).is_some() {}
            if self.inherited.front().is_some_and(|done| done.start <= offset) {
                self.release(id);
                continue;
            }
            let (older, task) = (self.newest, task(key_hash));
            let slot = Slot::new(self.entries.insert(Entry {
                offset,
                chunk: id as u32,
                index: index as u32,
                older,
                newer: None,
                task,
            }));
            match self.newest.replace(slot) {
                Some(older) => self.entries[older.key()].newer = Some(slot),
                None => self.oldest = Some(slot),
            }
            self.chunks[id].first.get_or_insert(slot);
            return Some(slot);
        }
    }

    #[inline]
    pub(crate) fn settle(&mut self, slot: Slot) -> T {
        let Entry { chunk, older, newer, task, .. } = self.entries.remove(slot.key());
        match older {
            Some(older) => self.entries[older.key()].newer = newer,
            None => self.oldest = newer,
        }
        match newer {
            Some(newer) => self.entries[newer.key()].older = older,
            None => self.newest = older,
        }
        if self.chunks[chunk as usize].first == Some(slot) {
            self.chunks[chunk as usize].first =
                newer.filter(|&newer| self.entries[newer.key()].chunk == chunk);
        }
        self.release(chunk as usize);
        task
    }

    #[inline]
    fn release(&mut self, id: usize) {
        self.chunks[id].live -= 1;
        if self.chunks[id].live == 0 && self.chunks.remove(id).chunk.count() > 1 {
            self.shared.retain(|&shared| shared != id);
        }
    }

    /// Gives the last few records of mostly settled chunks copies of their own.
    pub(crate) fn unpin(&mut self) {
        let sparse = |stored: &Stored<C>| stored.live * 4 <= stored.chunk.count();
        let pinned: Vec<_> = self.shared.extract_if(.., |id| sparse(&self.chunks[*id])).collect();
        for id in pinned {
            let Stored { chunk, live, mut first } = self.chunks.remove(id);
            for _ in 0..live {
                let entry = &mut self.entries[first.expect("a live record is open").key()];
                let copy = Stored { chunk: chunk.extract(entry.index as usize), live: 1, first };
                (entry.chunk, entry.index) = (self.chunks.insert(copy) as u32, 0);
                first = entry.newer;
            }
        }
    }

    /// Gives back room for more than `keep` records if none is open, and says whether it did.
    pub(crate) fn shrink(&mut self, keep: usize) -> bool {
        let shrinks = self.entries.is_empty() && self.entries.capacity() > keep;
        if shrinks {
            self.entries = Slab::new();
            self.chunks.shrink_to_fit();
        }
        shrinks
    }

    pub(crate) fn offset(&self, slot: Slot) -> i64 {
        self.entries[slot.key()].offset
    }

    #[inline(always)]
    pub(crate) fn record(&self, slot: Slot, attempt: u32) -> C::Record {
        let entry = &self.entries[slot.key()];
        self.chunks[entry.chunk as usize].chunk.record(entry.index as usize, attempt)
    }

    /// The offsets of the open records on either side of one.
    #[inline]
    pub(crate) fn neighbours(&self, slot: Slot) -> [Option<i64>; 2] {
        let Entry { older, newer, .. } = self.entries[slot.key()];
        [older, newer].map(|neighbour| Some(self.offset(neighbour?)))
    }

    pub(crate) fn comeback(&self, slot: Slot) -> Option<Comeback> {
        let entry = &self.entries[slot.key()];
        self.chunks[entry.chunk as usize].chunk.comeback(entry.index as usize)
    }

    pub(crate) fn source_offset(&self, slot: Slot) -> i64 {
        self.comeback(slot).map_or(self.offset(slot), |comeback| comeback.offset)
    }

    pub(crate) fn oldest_record(&self) -> Option<C::Record> {
        let unopened = || Some(self.chunks[*self.unopened.front()?].chunk.record(self.cursor, 0));
        self.oldest.map(|slot| self.record(slot, 0)).or_else(unopened)
    }

    /// The open records, oldest first.
    pub(crate) fn slots(&self) -> impl Iterator<Item = Slot> {
        std::iter::successors(self.oldest, |&slot| self.entries[slot.key()].newer)
    }

    pub(crate) fn holds(&self, slot: Slot, offset: i64) -> bool {
        self.entries.get(slot.key()).is_some_and(|entry| entry.offset == offset)
    }

    pub(crate) fn unopened(&self) -> usize {
        self.unopened_records
    }

    pub(crate) fn unsettled(&self) -> usize {
        self.entries.len() + self.unopened_records
    }

    /// Where the records that nobody has looked at begin.
    fn frontier(&self) -> i64 {
        let next = |&id: &usize| self.chunks[id].chunk.offset(self.cursor);
        self.unopened.front().map_or(self.fetched_to, next)
    }

    /// Every record below this offset is settled.
    pub(crate) fn safe_prefix(&self) -> i64 {
        self.oldest.map_or_else(|| self.frontier(), |slot| self.offset(slot))
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        let frontier = self.frontier();
        let between = self.slots().map(|slot| {
            let entry = &self.entries[slot.key()];
            entry.offset + 1..entry.newer.map_or(frontier, |newer| self.offset(newer))
        });
        let ahead = self.inherited.iter().map(|done| done.start.max(frontier)..done.end);
        let done = between.chain(ahead).filter(|stretch| !stretch.is_empty()).collect();
        Checkpoint { offset: self.safe_prefix(), done, lineage: self.lineage }
    }
}

impl<C, T> Index<Slot> for Window<C, T> {
    type Output = T;

    fn index(&self, slot: Slot) -> &T {
        &self.entries[slot.key()].task
    }
}

impl<C, T> IndexMut<Slot> for Window<C, T> {
    fn index_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.entries[slot.key()].task
    }
}

#[cfg(test)]
mod tests;
