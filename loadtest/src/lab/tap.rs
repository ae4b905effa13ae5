//! A bare client that notes when it sees each record of a topic.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset, TopicPartitionList};
use weirline_cli::Exit;

use super::Cluster;
use super::cluster::TIMEOUT;
use crate::Result;
use crate::clock::{self, Nanos, SECOND};

/// A record of the load, or its dead letter.
#[derive(Clone, Copy)]
pub(crate) struct Sighting {
    pub(crate) partition: usize,
    pub(crate) offset: usize,
    pub(crate) at: Nanos,
}

#[derive(Default)]
struct Shared {
    sightings: Mutex<Vec<Sighting>>,
    first_error: Mutex<Option<String>>,
    is_done: AtomicBool,
}

pub(crate) struct Tap {
    consumer: Arc<BaseConsumer>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

fn header<'a>(message: &'a BorrowedMessage<'_>, name: &str) -> Option<&'a str> {
    let found = message.headers()?.iter().filter(|header| header.key == name).last();
    str::from_utf8(found?.value?).ok()
}

impl Shared {
    fn note(&self, message: &BorrowedMessage<'_>) {
        let (at, number) = (clock::now(), |name| header(message, name)?.parse().ok());
        let partition = number("x-original-partition").unwrap_or(message.partition() as usize);
        let offset = number("x-original-offset").unwrap_or(message.offset() as usize);
        self.sightings.lock().push(Sighting { partition, offset, at });
        let mut first = self.first_error.lock();
        *first = first.take().or_else(|| header(message, "x-exception-message").map(String::from));
    }
}

impl Tap {
    pub(crate) fn start(cluster: &Cluster, topic: &str, partitions: u32) -> Result<Self> {
        // It never joins or commits, so the group does not come to exist.
        let config = cluster.client(&[
            ("group.id", &cluster.new_name()),
            ("enable.auto.commit", "false"),
            ("fetch.queue.backoff.ms", "1"),
        ]);
        let consumer = Arc::new(config.create::<BaseConsumer>().map_err(Exit::failed)?);
        let mut all = TopicPartitionList::new();
        all.add_partition_range(topic, 0, partitions as i32 - 1);
        all.set_all_offsets(Offset::Offset(0))
            .and_then(|()| consumer.assign(&all))
            .map_err(Exit::failed)?;
        let shared = Arc::<Shared>::default();
        let (reader, notes) = (consumer.clone(), shared.clone());
        let thread = std::thread::spawn(move || {
            while !notes.is_done.load(Relaxed) {
                if let Some(Ok(message)) = reader.poll(Duration::from_millis(50)) {
                    notes.note(&message);
                }
            }
        });
        Ok(Self { consumer, shared, thread: Some(thread) })
    }

    pub(super) fn count(&self) -> usize {
        self.shared.sightings.lock().len()
    }

    /// Why the first dead letter failed.
    pub(super) fn first_error(&self) -> Option<String> {
        self.shared.first_error.lock().clone()
    }

    /// Reads to the topic's end.
    pub(crate) fn finish(&self) -> Result<Vec<Sighting>> {
        let is_at_the_end = || {
            self.consumer.position()?.elements().iter().try_fold(true, |all, it| {
                let (_, end) =
                    self.consumer.fetch_watermarks(it.topic(), it.partition(), TIMEOUT)?;
                Ok(all && it.offset().to_raw().unwrap_or(0).max(0) >= end)
            })
        };
        let read = || is_at_the_end().map_err(|why: rdkafka::error::KafkaError| Exit::failed(why));
        if !clock::wait_for(90 * SECOND, read)? {
            return Err(Exit::failed("a topic could not be read to its end"));
        }
        self.shared.is_done.store(true, Relaxed);
        // Its position moves just before it notes the record.
        clock::wait_for(SECOND, || Ok(self.thread.as_ref().is_none_or(JoinHandle::is_finished)))?;
        Ok(std::mem::take(&mut self.shared.sightings.lock()))
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.shared.is_done.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}
