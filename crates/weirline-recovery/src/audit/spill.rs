//! Records and rows, spread by key over files that have no name and vanish with the process.

use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

use serde::{Deserialize, Serialize};
use weirline_rules::Decimal;

use crate::Result;

const RECORDS_PER_FILE: i64 = 100_000;
/// Well within the usual limit on open files.
const MOST_FILES: i64 = 800;

/// Money, exactly. `1.50` and `1.5` are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(super) struct Amount {
    pub(super) units: i128,
    pub(super) scale: u8,
}

impl Amount {
    /// Nothing for a number of more than 38 digits.
    pub(super) fn of(number: Option<&Decimal>) -> Option<Self> {
        let scale = u8::try_from(number?.scale().max(0)).ok().filter(|&scale| scale <= 38)?;
        Some(Self { units: number?.scaled(scale.into())?, scale })
    }
}

/// What should have become of a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Fate {
    /// It is a row, and no record.
    #[default]
    Row,
    /// It must have landed.
    Expected,
    Skipped,
    Pending,
    Discarded,
    Unread,
    /// It is not audited, but may explain a row.
    OutOfBounds,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(super) struct Entry {
    pub(super) fate: Fate,
    pub(super) is_tombstone: bool,
    /// Its place among the source topics.
    pub(super) topic: u32,
    pub(super) partition: i32,
    pub(super) offset: i64,
    pub(super) timestamp: i64,
    pub(super) amount: Option<Amount>,
    pub(super) version: Option<i128>,
}

pub(super) struct Spill {
    files: Vec<BufWriter<File>>,
    hasher: foldhash::quality::RandomState,
    buffer: Vec<u8>,
}

impl Spill {
    pub(super) fn new(records: i64) -> io::Result<Self> {
        let count = (records / RECORDS_PER_FILE + 1).clamp(1, MOST_FILES);
        let files =
            (0..count).map(|_| Ok(BufWriter::with_capacity(32 << 10, tempfile::tempfile()?)));
        Ok(Self {
            files: files.collect::<io::Result<_>>()?,
            hasher: Default::default(),
            buffer: Vec::new(),
        })
    }

    pub(super) fn add(&mut self, key: &[u8], entry: &Entry) -> Result<()> {
        let place = self.hasher.hash_one(key) % self.files.len() as u64;
        self.buffer.clear();
        postcard::to_extend(&(key, entry), &mut self.buffer).map_err(io::Error::other)?;
        let file = &mut self.files[place as usize];
        file.write_all(&(self.buffer.len() as u32).to_le_bytes())?;
        Ok(file.write_all(&self.buffer)?)
    }

    pub(super) fn into_files(self) -> impl Iterator<Item = io::Result<File>> {
        self.files.into_iter().map(|file| Ok(file.into_inner()?))
    }
}

pub(super) fn read(
    mut file: &File,
    mut each: impl FnMut(&[u8], Entry) -> Result<()>,
) -> Result<()> {
    file.rewind()?;
    let (mut file, mut buffer, mut length) =
        (BufReader::with_capacity(256 << 10, file), Vec::new(), [0; 4]);
    while !file.fill_buf()?.is_empty() {
        file.read_exact(&mut length)?;
        buffer.resize(u32::from_le_bytes(length) as usize, 0);
        file.read_exact(&mut buffer)?;
        let (key, entry) = postcard::from_bytes(&buffer).map_err(io::Error::other)?;
        each(key, entry)?;
    }
    Ok(())
}
