//! Records of one partition, copied into one buffer so that the work is done per chunk.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;

use crate::kafka::raw;
use crate::{Header, Replay, Tenure, headers};

/// Seeded for each process, so that no producer can aim keys at one lane.
static KEY_HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);

#[inline]
pub(crate) fn key_hash(key: &[u8]) -> u64 {
    KEY_HASHER.hash_one(key)
}

/// The length of a key or value that is null.
const NULL: u32 = u32::MAX;

/// One record's place in the buffer, which holds its key, its value and then its headers as
/// Kafka encodes them.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) offset: i64,
    /// Negative if the record has none.
    pub(crate) timestamp: i64,
    key_hash: u64,
    start: usize,
    key_len: u32,
    value_len: u32,
}

fn length(bytes: Option<&[u8]>) -> u32 {
    bytes.map_or(NULL, |bytes| bytes.len().try_into().expect("Kafka's lengths fit in 31 bits"))
}

#[inline]
fn span(start: usize, len: u32) -> Option<Range<usize>> {
    (len != NULL).then(|| start..start + len as usize)
}

impl Entry {
    pub(crate) fn key_hash(&self) -> Option<u64> {
        (self.key_len != NULL).then_some(self.key_hash)
    }

    #[inline]
    pub(crate) fn key(&self) -> Option<Range<usize>> {
        span(self.start, self.key_len)
    }

    #[inline]
    pub(crate) fn value(&self) -> Option<Range<usize>> {
        span(self.key().map_or(self.start, |key| key.end), self.value_len)
    }
}

pub(crate) struct Chunk {
    pub(crate) topic: Arc<str>,
    pub(crate) partition: i32,
    /// Set if the sink keeps a ledger.
    pub(crate) tenure: Option<Arc<Tenure>>,
    pub(crate) data: Bytes,
    pub(crate) entries: Vec<Entry>,
    /// One for each entry if they came through a private topic, and otherwise none.
    pub(crate) replays: Vec<Arc<Replay>>,
}

impl Chunk {
    fn replay_of(&self, index: usize) -> Vec<Arc<Replay>> {
        self.replays.get(index).into_iter().cloned().collect()
    }

    fn end_of(&self, index: usize) -> usize {
        self.entries.get(index + 1).map_or(self.data.len(), |next| next.start)
    }

    pub(crate) fn encoded_headers(&self, index: usize) -> &[u8] {
        let entry = &self.entries[index];
        let start = entry.value().or(entry.key()).map_or(entry.start, |last| last.end);
        &self.data[start..self.end_of(index)]
    }

    /// A chunk with one record, whose value is replaced.
    pub(crate) fn with_value(&self, index: usize, value: &[u8]) -> Self {
        let (entry, mut writer) =
            (&self.entries[index], ChunkWriter::with_capacity(1, value.len() + 64));
        let key = entry.key().map(|key| &self.data[key]);
        writer.push(entry.offset, entry.timestamp, key, Some(value), self.encoded_headers(index));
        let chunk = writer.finish(self.topic.clone(), self.partition).expect("it has one record");
        Self { tenure: self.tenure.clone(), replays: self.replay_of(index), ..chunk }
    }

    pub(crate) fn headers(&self, index: usize) -> impl Iterator<Item = Header<'_>> {
        headers::decode(self.encoded_headers(index))
    }

    /// Starts fetching a record, so that its call need not wait for memory.
    #[inline]
    pub(crate) fn prefetch(&self, index: usize) {
        raw::prefetch(self.data.as_ptr().addr() + self.entries[index].start);
    }

    /// Keys are asked for in order, so this starts fetching a later one.
    #[inline]
    pub(crate) fn key_hash(&self, index: usize) -> Option<u64> {
        raw::prefetch(self.entries.as_ptr().wrapping_add(index + 8).addr());
        self.entries[index].key_hash()
    }

    /// A chunk with a copy of one record.
    pub(crate) fn extract(&self, index: usize) -> Self {
        let entry = self.entries[index];
        Self {
            topic: self.topic.clone(),
            partition: self.partition,
            tenure: self.tenure.clone(),
            data: Bytes::copy_from_slice(&self.data[entry.start..self.end_of(index)]),
            entries: vec![Entry { start: 0, ..entry }],
            replays: self.replay_of(index),
        }
    }
}

pub(crate) struct ChunkWriter {
    data: Vec<u8>,
    entries: Vec<Entry>,
}

impl ChunkWriter {
    pub(crate) fn with_capacity(records: usize, bytes: usize) -> Self {
        Self { data: Vec::with_capacity(bytes), entries: Vec::with_capacity(records) }
    }

    #[inline]
    pub(crate) fn push(
        &mut self,
        offset: i64,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[u8],
    ) {
        self.entries.push(Entry {
            offset,
            timestamp,
            key_hash: key.map_or(0, key_hash),
            start: self.data.len(),
            key_len: length(key),
            value_len: length(value),
        });
        self.data.extend_from_slice(key.unwrap_or_default());
        self.data.extend_from_slice(value.unwrap_or_default());
        self.data.extend_from_slice(headers);
    }

    /// The chunk, unless it would be empty.
    pub(crate) fn finish(self, topic: Arc<str>, partition: i32) -> Option<Chunk> {
        let data = self.data.into();
        (!self.entries.is_empty()).then(|| Chunk {
            topic,
            partition,
            tenure: None,
            data,
            entries: self.entries,
            replays: Vec::new(),
        })
    }
}
