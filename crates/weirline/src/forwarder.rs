//! Copies records to another topic.

use rdkafka::producer::FutureRecord;

use crate::kafka::inspection::{Inspector, topic_error};
use crate::kafka::producer::{Producer, SendError};
use crate::kafka::raw;
use crate::settings::Settings;
use crate::{Builder, Error, Failure, Record};

/// Copies records to a topic on the engine's cluster, with their keys, headers and timestamps.
/// A key goes to the partition that Java's producer would choose.
pub struct Forwarder {
    topic: String,
    settings: Settings,
    producer: Producer,
}

impl Forwarder {
    /// Uses the brokers and client properties of `engine`.
    pub fn new(engine: &Builder, topic: impl Into<String>) -> Result<Self, Error> {
        let (topic, settings) = (topic.into(), engine.settings.clone());
        if settings.topics.contains(&topic) {
            return Err(Error::Topic {
                topic,
                reason: "is also a source, so records would loop".into(),
            });
        }
        Ok(Self { producer: Producer::new(&settings)?, topic, settings })
    }

    /// Checks that the topic exists. It blocks for a few seconds at most.
    pub fn check(&self) -> Result<(), Error> {
        let inspector = Inspector::connect(&self.settings)?;
        let found =
            topic_error(&inspector.describe(&self.topic, std::time::Duration::from_secs(1))?);
        found.map_or(Ok(()), |code| Err(inspector.unreadable(&self.topic, code)))
    }

    /// Succeeds when every in-sync replica has the copy. A record that the topic can never take is
    /// rejected, and any other trouble is an outage.
    pub async fn forward(&self, record: &Record) -> Result<(), Failure> {
        let copy = || FutureRecord {
            topic: &self.topic,
            partition: None,
            key: record.key(),
            payload: record.value(),
            timestamp: record.timestamp(),
            headers: record.headers().next().map(|_| raw::owned_headers(record.headers())),
        };
        self.producer.send(copy).await.map_err(|error| match error {
            SendError::TooLarge | SendError::Invalid(_) => Failure::reject(error),
            SendError::Refused(_) | SendError::Unconfirmed => Failure::unavailable(error),
            SendError::Fatal(_) => Failure::fatal(error),
        })
    }
}
