//! What a member tells of itself.

use std::io::{self, Read, Write};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::clock::{self, Nanos};

/// One call of the sink.
#[derive(Deserialize, Serialize)]
pub(crate) struct Call {
    pub(crate) began: Nanos,
    pub(crate) ended: Nanos,
    pub(crate) is_applied: bool,
    pub(crate) partition: u32,
    pub(crate) offsets: SmallVec<u32, 4>,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(crate) struct Pulse {
    pub(crate) partitions: usize,
    pub(crate) rebalances: u64,
    /// Since its first call.
    pub(crate) cpu: Nanos,
    pub(crate) peak_bytes: Option<usize>,
}

/// The rules' decision against a record.
#[derive(Deserialize, Serialize)]
pub(crate) struct Rejection {
    /// Its partition and offset.
    pub(crate) place: (usize, usize),
    pub(crate) began: Nanos,
    pub(crate) ended: Nanos,
}

#[derive(Deserialize, Serialize)]
pub(super) enum Entry {
    Call(Call),
    Pulse(Pulse),
    Rejection(Rejection),
    /// What holds a partition back.
    Error(String),
}

impl Entry {
    pub(super) fn write(&self, to: &mut impl Write) -> io::Result<()> {
        let mut bytes = SmallVec::<u8, 64>::new();
        postcard::to_extend(self, &mut bytes).map_err(io::Error::other)?;
        to.write_all(&(bytes.len() as u32).to_le_bytes())?;
        to.write_all(&bytes)
    }

    fn read(from: &mut impl Read, buffer: &mut Vec<u8>) -> io::Result<Self> {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        buffer.resize(u32::from_le_bytes(length) as usize, 0);
        from.read_exact(buffer)?;
        postcard::from_bytes(buffer).map_err(io::Error::other)
    }
}

/// What all members of a group have told.
#[derive(Default)]
pub(crate) struct Journal {
    pub(crate) calls: Vec<Call>,
    pub(crate) applied: u64,
    pub(crate) rebalances: Vec<Nanos>,
    pub(crate) rejections: Vec<Rejection>,
    pub(crate) last_error: Option<String>,
}

/// An entry that a kill cut short ends it too.
pub(super) fn read(mut entries: impl Read, journal: &Mutex<Journal>, latest: &Mutex<Pulse>) {
    let mut buffer = Vec::new();
    while let Ok(entry) = Entry::read(&mut entries, &mut buffer) {
        let mut journal = journal.lock();
        match entry {
            Entry::Call(call) => {
                journal.applied += if call.is_applied { call.offsets.len() as u64 } else { 0 };
                journal.calls.push(call);
            }
            Entry::Pulse(pulse) => {
                let before = std::mem::replace(&mut *latest.lock(), pulse).rebalances;
                journal.rebalances.extend((before..pulse.rebalances).map(|_| clock::now()));
            }
            Entry::Rejection(rejection) => journal.rejections.push(rejection),
            Entry::Error(why) => journal.last_error = Some(why),
        }
    }
}
