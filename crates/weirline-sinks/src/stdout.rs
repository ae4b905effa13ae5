//! Writes each record as a line of standard output.

use std::io::Write;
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

    /// Runs `engine` into this sink. A reader that is slow is waited for, however long it takes,
    /// and one that has gone stops the engine.
    pub async fn run(self, engine: Builder) -> Result<(), Error> {
        engine.timeout(Duration::MAX).run_blocking_batch(move |records| self.write(&records)).await
    }

    fn write(self, records: &[Record]) -> Result<(), Failure> {
        let mut lines = Vec::new();
        for record in records {
            match self.body {
                Body::Value => lines.extend_from_slice(record.value().unwrap_or_default()),
                Body::Envelope => envelope::write(record, &mut lines),
            }
            lines.push(b'\n');
        }
        let mut stdout = std::io::stdout().lock();
        let written = stdout.write_all(&lines).and_then(|()| stdout.flush());
        written.map_err(|error| Failure::fatal(format!("cannot write to standard output: {error}")))
    }
}
