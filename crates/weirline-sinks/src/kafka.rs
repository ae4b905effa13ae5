//! Copies records to another Kafka topic.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use weirline::{Builder, Error, Forwarder, Grant, Output, Resource};

use crate::Delivery;

/// Copies records to a topic on the same cluster, keeping their keys, headers and key order.
#[derive(Clone, Debug)]
pub struct KafkaSink {
    topic: String,
    delivery: Delivery,
}

impl KafkaSink {
    /// A concurrency that keeps the producer's batches full. Each key has one record in flight.
    pub const CONCURRENCY: usize = 2000;

    /// A sink into `topic`, which must exist. It delivers at least once.
    pub fn new(topic: impl Into<String>) -> Self {
        Self { topic: topic.into(), delivery: Delivery::AtLeastOnce }
    }

    /// Exactly once means in transactions, for readers that are `read_committed`.
    #[must_use]
    pub fn delivery(self, delivery: Delivery) -> Self {
        Self { delivery, ..self }
    }

    /// Gives `engine` the settings that suit this sink, which later ones override.
    pub fn suit(&self, engine: Builder) -> Builder {
        match self.delivery {
            Delivery::AtLeastOnce => engine.concurrency(Self::CONCURRENCY),
            Delivery::ExactlyOnce => {
                engine.transactions().commit_interval(Duration::from_millis(100))
            }
        }
    }

    /// The right that it needs beyond the engine's.
    pub fn grant(&self) -> Grant {
        Grant { resource: Resource::Topic(self.topic.clone()), operations: &["Write"] }
    }

    /// Checks the topic. It blocks for a few seconds at most.
    pub fn check(&self, engine: &Builder) -> Result<(), Error> {
        Forwarder::new(engine, &self.topic)?.check()
    }

    /// Runs `engine` into this sink. The producer's own timeout replaces the engine's, as a broker
    /// that does not answer is an outage.
    pub async fn run(self, engine: Builder) -> Result<(), Error> {
        let forwarder = Arc::new(Forwarder::new(&engine, &self.topic)?);
        let checking = forwarder.clone();
        tokio::task::spawn_blocking(move || checking.check())
            .await
            .map_err(|error| Error::Sink(error.to_string()))??;
        if self.delivery == Delivery::ExactlyOnce {
            drop(forwarder);
            let topic = Arc::<str>::from(self.topic);
            return engine
                .run_emitting(move |record| ready(Ok([Output::copy_of(&record, topic.clone())])))
                .await;
        }
        let forward = move |record| {
            let forwarder = forwarder.clone();
            async move { forwarder.forward(&record).await }
        };
        engine.timeout(Duration::MAX).run(forward).await
    }
}
