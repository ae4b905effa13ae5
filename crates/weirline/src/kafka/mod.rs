//! Everything that talks to the Kafka client.

pub(crate) mod context;
mod delivery;
pub(crate) mod inspection;
pub(crate) mod letterbox;
pub(crate) mod needs;
pub(crate) mod offsets;
pub(crate) mod preparation;
pub(crate) mod producer;
pub(crate) mod properties;
#[allow(unsafe_code)]
pub(crate) mod raw;
pub(crate) mod reader;
mod resumption;
pub(crate) mod returns;
pub(crate) mod transactions;
pub(crate) mod watch;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, KafkaResult};

pub(crate) type Consumer = rdkafka::consumer::BaseConsumer<context::Context>;

/// How long a request that someone is waiting for may take.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// A broker to ask about the topic in `metadata`. Left to itself the client would wait for the
/// controller, which librdkafka's mock cluster does not have.
pub(crate) fn broker_for(metadata: &rdkafka::metadata::Metadata) -> i32 {
    let partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
    let leaders = partitions.map(|partition| partition.leader());
    let others = metadata.brokers().iter().map(|broker| broker.id());
    leaders.chain(others).find(|&id| id >= 0).unwrap_or(0)
}

/// What tells a topic from one made anew under the same name. 0 if the broker has no topic ids.
pub(crate) fn log_id(consumer: &Consumer, topic: &str) -> KafkaResult<u32> {
    let metadata = consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT)?;
    let id = raw::topic_id(consumer, topic, broker_for(&metadata), REQUEST_TIMEOUT);
    Ok(id.map_err(KafkaError::MetadataFetch)? as u32)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TopicPartition {
    pub(crate) topic: Arc<str>,
    pub(crate) partition: i32,
}

impl TopicPartition {
    pub(crate) fn of(element: &rdkafka::topic_partition_list::TopicPartitionListElem<'_>) -> Self {
        Self { topic: element.topic().into(), partition: element.partition() }
    }

    pub(crate) fn at(&self, offset: i64) -> crate::Position {
        crate::Position { topic: self.topic.to_string(), partition: self.partition, offset }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.topic, self.partition)
    }
}
