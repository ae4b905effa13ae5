//! Reads stretches of partitions, outside the group.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use crossbeam::sync::Parker;
use rdkafka::Offset;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode;

use super::context::Context;
use super::offsets::{self, NO_EPOCH};
use super::raw::Queue;
use super::{Consumer, REQUEST_TIMEOUT, TopicPartition, properties};
use crate::chunk::ChunkWriter;
use crate::settings::Settings;
use crate::{Error, Record};

/// With records of up to a megabyte, more would hold too much at once.
const RECORDS_PER_READ: usize = 64;

pub(crate) struct Reader(Arc<Consumer>);

impl Reader {
    pub(crate) fn new(settings: &Settings) -> Result<Self, Error> {
        let mut config = properties::onlooker(settings);
        config.set("fetch.wait.max.ms", "1");
        Ok(Self(Arc::new(Context::connect(settings, config, None)?)))
    }

    /// Gives each record in `offsets`, up to the end of the partition, and blocks.
    pub(crate) fn read<E: From<Error>>(
        &mut self,
        name: &TopicPartition,
        offsets: Range<i64>,
        mut each: impl FnMut(Record) -> Result<(), E>,
    ) -> Result<(), E> {
        Context::authorize(self.0.client())?;
        let failed =
            |why: &dyn std::fmt::Display| Error::Kafka(format!("cannot read {name}: {why}"));
        let parker = Parker::new();
        let unparker = parker.unparker().clone();
        let queue = Queue::split(&self.0, name, Box::new(move || unparker.unpark()));
        let mut queue = queue.ok_or_else(|| failed(&"the client has no queue for it"))?;
        let start = offsets::list([(name, Offset::Offset(offsets.start), NO_EPOCH)]);
        self.0.assign(&start).map_err(|error| failed(&error))?;

        let (mut next, mut heard_at) = (offsets.start, Instant::now());
        let outcome = loop {
            let mut writer = ChunkWriter::with_capacity(RECORDS_PER_READ, 0);
            let messages = queue.read(RECORDS_PER_READ);
            let (is_silent, mut error) = (messages.is_empty(), None);
            for message in messages.iter() {
                let (offset, key, value) = (message.offset(), message.key(), message.value());
                match message.error() {
                    Some(RDKafkaErrorCode::PartitionEOF) => next = offsets.end,
                    Some(code) => error = Some(code),
                    None if (next..offsets.end).contains(&offset) => {
                        writer.push(offset, message.timestamp(), key, value, message.headers());
                        next = offset + 1;
                    }
                    None => next = next.max(offset),
                }
            }
            drop(messages);
            if let Some(code) = error {
                break Err(failed(&code).into());
            }
            let chunk = writer.finish(name.topic.clone(), name.partition).map(Arc::new);
            let given = chunk.into_iter().try_for_each(|chunk| {
                (0..chunk.entries.len()).try_for_each(|at| each(Record::new(chunk.clone(), at, 1)))
            });
            match is_silent {
                _ if given.is_err() || next >= offsets.end => break given,
                false => heard_at = Instant::now(),
                true if heard_at.elapsed() > 4 * REQUEST_TIMEOUT => {
                    break Err(failed(&"its broker does not answer").into());
                }
                true => parker.park_timeout(REQUEST_TIMEOUT / 50),
            }
        };
        // What was fetched past the end is freed only by reading it.
        self.0.unassign().map_err(|error| failed(&error))?;
        while !queue.read(1024).is_empty() {}
        outcome
    }
}
