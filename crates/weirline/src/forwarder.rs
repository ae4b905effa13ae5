//! Copies records to another topic.

use std::sync::Arc;

use crate::kafka::inspection::{Inspector, topic_error};
use crate::kafka::producer::{Producer, SendError};
use crate::settings::Settings;
use crate::{Builder, Error, Failure, Output, Record};

/// Copies records to a topic on the engine's cluster, with their keys, headers and timestamps.
/// A key goes to the partition that Java's producer would choose.
pub struct Forwarder {
    topic: Arc<str>,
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
        Ok(Self { producer: Producer::new(&settings, "sink")?, topic: topic.into(), settings })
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
        let copy = Output::copy_of(record, self.topic.clone());
        self.producer.send(&copy).await.map(drop).map_err(|error| match error {
            SendError::TooLarge | SendError::Invalid(_) => Failure::reject(error),
            SendError::Refused(_) | SendError::Unconfirmed => Failure::unavailable(error),
            SendError::Fatal(_) => Failure::fatal(error),
        })
    }
}
