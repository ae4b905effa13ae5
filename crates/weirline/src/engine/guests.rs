//! Finds the private topics whose partitions this member reads beside its source partitions.
//!
//! A replay topic is made by the first replay, so the engine keeps looking for one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode;
use tokio::sync::Notify;

use super::assignment::Assignment;
use super::shared::Shared;
use crate::kafka::inspection::topic_error;
use crate::kafka::{Consumer, REQUEST_TIMEOUT, TopicPartition};
use crate::settings::Settings;

/// The brokers log each request that their ACLs refuse.
const AFTER_REFUSAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct PrivateTopics {
    /// How many partitions each is known to have.
    sizes: Mutex<BTreeMap<String, i32>>,
    /// How many retry topics are read: those of delays since removed too, which may hold records.
    pub(crate) stages: AtomicUsize,
    refused_at: Mutex<Option<Instant>>,
    /// Rings when a partition that is assigned lacks a guest that exists.
    pub(crate) unattached: Notify,
}

impl PrivateTopics {
    /// The private partitions that exist for a source partition.
    pub(crate) fn of(&self, settings: &Settings, source: &TopicPartition) -> Vec<TopicPartition> {
        let sizes = self.sizes.lock();
        let exists = |topic: &String| sizes.get(topic).is_some_and(|&size| source.partition < size);
        let topics = settings
            .private_topics(&source.topic, self.stages.load(Relaxed))
            .into_iter()
            .filter(exists);
        topics.map(|topic| TopicPartition { topic: topic.into(), ..*source }).collect()
    }

    /// Asks the brokers for the private topics that `sources` lack, and blocks.
    pub(crate) fn look_for(
        &self,
        settings: &Settings,
        consumer: &Consumer,
        sources: &[TopicPartition],
    ) {
        if self.refused_at.lock().is_some_and(|at| at.elapsed() < AFTER_REFUSAL) {
            return;
        }
        let mut highest = BTreeMap::<&str, i32>::new();
        for TopicPartition { topic, partition } in sources {
            highest
                .entry(topic)
                .and_modify(|most| *most = *partition.max(most))
                .or_insert(*partition);
        }
        for (source, highest) in highest {
            for topic in settings.private_topics(source, self.stages.load(Relaxed)) {
                if self.sizes.lock().get(&topic).is_some_and(|&size| highest < size) {
                    continue;
                }
                let Ok(found) = consumer.fetch_metadata(Some(&topic), REQUEST_TIMEOUT) else {
                    return;
                };
                if topic_error(&found) == Some(RDKafkaErrorCode::TopicAuthorizationFailed) {
                    *self.refused_at.lock() = Some(Instant::now());
                }
                let size =
                    found.topics().iter().map(|topic| topic.partitions().len()).sum::<usize>();
                self.sizes.lock().insert(topic, size as i32);
            }
        }
    }
}

/// The private partitions that exist and are not being read, each with its source's assignment.
pub(crate) fn unattached(shared: &Shared) -> BTreeMap<TopicPartition, Arc<Assignment>> {
    let (guests, hosts): (Vec<_>, Vec<_>) =
        shared.assignments().into_iter().partition(|assignment| assignment.is_guest());
    let mut wanted = BTreeMap::new();
    for host in hosts {
        let names = shared.private_topics.of(&shared.settings, &host.name);
        wanted.extend(names.into_iter().map(|name| (name, host.clone())));
    }
    guests.iter().for_each(|guest| drop(wanted.remove(&guest.name)));
    wanted
}
