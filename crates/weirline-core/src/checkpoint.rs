//! A commit, and the metadata that tells the next owner what is done past it.
//!
//! Version 1 is `wl1:<offset>:<log>:<run>:<owner>:<runs>:<crc>`. `offset` is decimal, and the next
//! three are the [`Lineage`] in hex. Counting from the offset, `runs` gives in turn the length of a
//! stretch still to do (plus one) and of a stretch that is done, each as an Elias gamma code,
//! padded with zero bits and written in unpadded URL-safe Base64. `crc` is the CRC-32 of all
//! before the last colon, in eight hex digits.

use std::ops::Range;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

const VERSION: &str = "wl1";
/// For the digits that the offset and the lineage gain.
const ROOM_TO_GROW: usize = 24;

/// Which log a commit was made on, and which unbroken chain of commits it belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lineage {
    /// Part of the topic's id, which changes when the topic is made anew. 0 if unknown.
    pub log: u32,
    /// Drawn anew whenever someone else has set the group's position. 0 if unknown.
    pub run: u64,
    /// Counts the assignments in this run, so that a sink can tell the latest owner.
    pub owner: u32,
}

/// How far a partition has been settled.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// Every record below this offset is settled.
    pub offset: i64,
    /// Ascending, disjoint stretches from `offset` on that hold no unsettled record.
    pub done: Vec<Range<i64>>,
    /// Handed from each owner of the partition to the next.
    pub lineage: Lineage,
}

/// Why a commit's metadata is ignored. Processing then starts at exactly the committed offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MetadataError {
    /// It does not start with a version that this release reads.
    #[error("it was written by another client or a later version")]
    Foreign,
    /// Its checksum or its runs do not add up.
    #[error("it is cut short or damaged")]
    Damaged,
    /// The offset was changed and the metadata kept.
    #[error("it belongs to another offset")]
    Moved,
}

impl Checkpoint {
    /// A checkpoint with nothing done past `offset`.
    pub fn at(offset: i64) -> Self {
        Self { offset, ..Self::default() }
    }

    /// Writes as many of the lowest stretches as fit in `limit` bytes of ASCII.
    pub fn metadata(&self, limit: usize) -> String {
        let Lineage { log, run, owner } = self.lineage;
        let head = format!("{VERSION}:{}:{log:x}:{run:x}:{owner:x}:", self.offset);
        let Some(room) = limit.checked_sub(head.len() + ":00000000".len()) else {
            return String::new();
        };
        let room_bits = room.saturating_mul(6) / 8 * 8;
        let mut bits = Vec::new();
        let mut from = self.offset;
        for range in &self.done {
            let before = bits.len();
            push_gamma(&mut bits, range.start.abs_diff(from) + 1);
            push_gamma(&mut bits, range.end.abs_diff(range.start));
            if bits.len() > room_bits {
                bits.truncate(before);
                break;
            }
            from = range.end;
        }
        let pack = |bits: &[bool]| (0..bits.len()).map(|i| u8::from(bits[i]) << (7 - i)).sum();
        let body = head + &URL_SAFE_NO_PAD.encode(bits.chunks(8).map(pack).collect::<Vec<u8>>());
        format!("{body}:{:08x}", crc32fast::hash(body.as_bytes()))
    }

    /// Whether the record at `offset` is settled.
    pub fn covers(&self, offset: i64) -> bool {
        let next = self.done.partition_point(|done| done.end <= offset);
        offset < self.offset || self.done.get(next).is_some_and(|done| done.start <= offset)
    }

    /// As much of it as `limit` bytes of metadata describe, without losing any of `earlier`. This is
    /// for a transaction, whose commit must describe every record that has had its outputs.
    pub fn within(&self, earlier: &Self, limit: usize) -> Option<Self> {
        let with_first = |count: usize| {
            let from = self.done[..count].last().map_or(self.offset, |last| last.end);
            let rest = earlier.done.iter().map(|done| done.start.max(from)..done.end);
            let done =
                self.done[..count].iter().cloned().chain(rest.filter(|done| !done.is_empty()));
            Self { done: done.collect(), ..Self::at(self.offset) }
        };
        let fitting = |count, limit| {
            let part = Self { lineage: self.lineage, ..with_first(count) };
            let read = Self::from_commit(part.offset, part.metadata(limit).as_bytes());
            read.is_ok_and(|read| read.done == part.done).then_some(part)
        };
        let mut counts = std::iter::successors(Some(self.done.len()), |count| Some(count / 2))
            .take_while(|&count| count > 0);
        counts
            .find_map(|count| fitting(count, limit.saturating_sub(ROOM_TO_GROW)))
            .or_else(|| fitting(0, limit))
    }

    /// Reads a commit. The metadata may be any bytes.
    pub fn from_commit(offset: i64, metadata: &[u8]) -> Result<Self, MetadataError> {
        if metadata.is_empty() {
            return Ok(Self::at(offset));
        }
        let text = str::from_utf8(metadata).map_err(|_| MetadataError::Foreign)?;
        let fields: Vec<_> = text.splitn(7, ':').collect();
        if fields[0] != VERSION {
            return Err(MetadataError::Foreign);
        }
        let [_, tied_to, log, run, owner, runs, crc] = fields[..] else {
            return Err(MetadataError::Damaged);
        };
        let body = &metadata[..metadata.len() - crc.len() - 1];
        if crc != format!("{:08x}", crc32fast::hash(body)) {
            return Err(MetadataError::Damaged);
        }
        if tied_to.parse() != Ok(offset) {
            return Err(MetadataError::Moved);
        }
        let done = read_runs(offset, runs).ok_or(MetadataError::Damaged)?;
        let log = u32::from_str_radix(log, 16).map_err(|_| MetadataError::Damaged)?;
        let owner = u32::from_str_radix(owner, 16).map_err(|_| MetadataError::Damaged)?;
        let run = u64::from_str_radix(run, 16).map_err(|_| MetadataError::Damaged)?;
        Ok(Self { offset, done, lineage: Lineage { log, run, owner } })
    }
}

fn push_gamma(bits: &mut Vec<bool>, number: u64) {
    let width = number.ilog2();
    bits.extend((0..width).map(|_| false));
    bits.extend((0..=width).rev().map(|bit| number >> bit & 1 == 1));
}

fn read_runs(offset: i64, runs: &str) -> Option<Vec<Range<i64>>> {
    let bytes = URL_SAFE_NO_PAD.decode(runs).ok()?;
    let mut bits = bytes.iter().flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1));
    let mut numbers = Vec::new();
    while let Some(width) = bits.position(|bit| bit == 1) {
        let append = |number: i64, _| Some(number.checked_mul(2)? + i64::from(bits.next()?));
        numbers.push((0..width).try_fold(1, append)?);
    }
    let (pairs, []) = numbers.as_chunks::<2>() else {
        return None;
    };
    let mut from = offset;
    let stretch = |[to_do, done]: &[i64; 2]| {
        let start = from.checked_add(to_do - 1)?;
        from = start.checked_add(*done)?;
        Some(start..from)
    };
    pairs.iter().map(stretch).collect()
}
