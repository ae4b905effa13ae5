//! Writes each record as a line of standard output.

use std::io::{BufWriter, Write};
use std::time::Duration;

use weirline::{Builder, Error, Failure, Record};

use crate::{Body, envelope};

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

    /// Runs `engine` into this sink, one call at a time and with no timeout. A reader that is
    /// slow is waited for, and one that has gone stops the engine.
    pub async fn run(self, engine: Builder) -> Result<(), Error> {
        let failed = |error| Failure::fatal(format!("cannot write to standard output: {error}"));
        let engine = engine.concurrency(1).timeout(Duration::MAX);
        engine.run_blocking_batch(move |records| self.write(&records).map_err(failed)).await
    }

    fn write(self, records: &[Record]) -> std::io::Result<()> {
        let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
        let mut line = Vec::new();
        for record in records {
            out.write_all(match self.body {
                Body::Value => record.value().unwrap_or_default(),
                Body::Envelope => {
                    line.clear();
                    envelope::write(record, &mut line);
                    &line
                }
            })?;
            out.write_all(b"\n")?;
        }
        out.flush()
    }
}
