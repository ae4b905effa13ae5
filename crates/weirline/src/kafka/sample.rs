//! Reads the newest records of the source topics, outside the group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode;

use super::context::Context;
use super::offsets::{self, NO_EPOCH};
use super::raw::Queue;
use super::{Consumer, REQUEST_TIMEOUT, inspection, properties};
use crate::chunk::ChunkWriter;
use crate::settings::Settings;
use crate::{DeadLetterPolicy, Error, Record};

pub(crate) fn read(
    settings: &Settings,
    mut count: usize,
    mut each: impl FnMut(Record),
) -> Result<(), Error> {
    let mut settings = Settings { on_gap: crate::OnGap::Continue, ..settings.clone() };
    settings.policy.dead_letter = DeadLetterPolicy::Stop;
    let mut found = inspection::inspect(&settings);
    if let Some(error) = found.errors.pop() {
        return Err(error);
    }
    let failed = |why: &dyn std::fmt::Display| Error::Kafka(format!("cannot read a sample: {why}"));
    let mut config = properties::consumer(&settings, found.partitions.len());
    config.remove("group.instance.id").set("fetch.wait.max.ms", "1");
    let consumer: Arc<Consumer> =
        Arc::new(config.create_with_context(Context::quiet()).map_err(|e| failed(&e))?);

    // What the short partitions cannot give, the longer ones do.
    found.partitions.sort_by_key(|partition| partition.end - partition.first);
    for (left, partition) in (1..=found.partitions.len()).rev().zip(&found.partitions) {
        let share = (count / left).min((partition.end - partition.first) as usize);
        count -= share;
        let (name, mut next) = (partition.name(), partition.end - share as i64);
        let mut queue =
            Queue::split(&consumer, &name, Box::new(|| {})).ok_or_else(|| failed(&"no queue"))?;
        consumer
            .assign(&offsets::list([(&name, Offset::Offset(next), NO_EPOCH)]))
            .map_err(|e| failed(&e))?;
        let mut heard_at = Instant::now();
        while next < partition.end {
            let messages = queue.read(1000);
            if messages.is_empty() && heard_at.elapsed() > 2 * REQUEST_TIMEOUT {
                return Err(failed(&format!("{name} does not answer")));
            } else if messages.is_empty() {
                std::thread::sleep(Duration::from_millis(1));
            }
            for message in messages {
                (next, heard_at) = (message.offset() + 1, Instant::now());
                match message.error() {
                    Some(RDKafkaErrorCode::PartitionEOF) => next = partition.end,
                    Some(code) => return Err(failed(&code)),
                    None if message.offset() >= partition.end => {}
                    None => {
                        let mut writer = ChunkWriter::with_capacity(1, 0);
                        writer.push(
                            message.offset(),
                            message.timestamp(),
                            message.key(),
                            message.value(),
                            message.headers(),
                        );
                        let chunk = writer
                            .finish(name.topic.clone(), name.partition)
                            .expect("it has one record");
                        each(Record::new(chunk.into(), 0, 1));
                    }
                }
            }
        }
    }
    Ok(())
}
