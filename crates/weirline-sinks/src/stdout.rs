//! Writes each record as a line of standard output.

use std::io::Write;
use std::num::NonZeroUsize;
use std::time::Duration;

use weirline::{Builder, Error, Failure, Record};

use crate::{Body, envelope};

const PIECE: usize = 64 << 10;

/// Writes each record as a line of standard output, and commits it once it is flushed.
#[derive(Clone, Copy, Debug)]
pub struct StdoutSink {
    body: Body,
}

impl StdoutSink {
    /// [`Body::Envelope`] is always one line. [`Body::Value`] is written as it is, line breaks
    /// and all, and a tombstone is an empty line.
    pub fn new(body: Body) -> Self {
        Self { body }
    }

    /// Gives `engine` the settings that suit this sink, which later ones override.
    pub fn suit(&self, engine: Builder) -> Builder {
        engine
            .concurrency(std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4)))
    }

    /// Runs `engine` into this sink, with one call at a time for each partition and no timeout. A
    /// reader that is slow is waited for, and one that has gone stops the engine.
    pub async fn run(self, engine: Builder) -> Result<(), Error> {
        let failed = |error| Failure::fatal(format!("cannot write to standard output: {error}"));
        let engine = engine.partition_concurrency(NonZeroUsize::MIN).timeout(Duration::MAX);
        engine.run_blocking_batch(move |records| self.write(&records).map_err(failed)).await
    }

    /// Lines are made outside the lock, and written whole.
    fn write(self, records: &[Record]) -> std::io::Result<()> {
        let (mut out, mut lines) = (std::io::stdout(), Vec::with_capacity(2 * PIECE));
        for record in records {
            // Large records take turns, so that no more than one is in memory twice.
            let value = record.value().unwrap_or_default();
            let turn = (value.len() >= PIECE).then(|| out.lock());
            match self.body {
                Body::Value if turn.is_some() => out
                    .write_all(&std::mem::take(&mut lines))
                    .and_then(|()| out.write_all(value))?,
                Body::Value => lines.extend_from_slice(value),
                Body::Envelope => envelope::write(record, &mut lines),
            }
            lines.push(b'\n');
            if turn.is_some() || lines.len() >= PIECE {
                out.write_all(&lines)?;
                lines.clear();
                lines.shrink_to(2 * PIECE);
            }
        }
        out.write_all(&lines).and_then(|()| out.flush())
    }
}
