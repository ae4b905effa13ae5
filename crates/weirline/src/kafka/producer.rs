//! A producer that tells a record which can never be stored from a broker that is not storing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use rdkafka::error::KafkaError;
use rdkafka::producer::Producer as _;
use tokio::sync::RwLock;

use super::context::Context;
use super::delivery::{Client, Delivery};
use super::properties;
use crate::settings::Settings;
use crate::telemetry::Telemetry;
use crate::{Error, Output, ReviewEvent, review};

/// The client copies each record, so this bounds what is held twice.
pub(crate) const MOST_IN_FLIGHT: u32 = 8192;

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum SendError {
    #[error("the record is larger than the topic allows")]
    TooLarge,
    #[error("the topic does not accept the record: {0}")]
    Invalid(Box<KafkaError>),
    #[error("{0}")]
    Refused(Box<KafkaError>),
    #[error("the broker has not confirmed the record")]
    Unconfirmed,
    #[error("the Kafka producer has failed for good: {0}")]
    Fatal(String),
}

impl SendError {
    /// Whether the record, or one in its batch, is to blame.
    pub(crate) fn is_unfit(&self) -> bool {
        matches!(self, Self::TooLarge | Self::Invalid(_))
    }
}

pub(crate) struct Producer {
    client: Client,
    telemetry: Arc<Telemetry>,
    /// Shared by records in flight. One that must travel alone takes it for itself.
    road: RwLock<()>,
}

impl Producer {
    pub(crate) fn new(settings: &Settings, role: &'static str) -> Result<Self, Error> {
        Self::connect(settings, properties::producer(settings), role)
    }

    /// A held record has to be copied whole, and may have fitted its source only when compressed.
    pub(crate) fn for_private_topics(
        settings: &Settings,
        role: &'static str,
    ) -> Result<Self, Error> {
        let mut config = properties::producer(settings);
        if settings.holds_keys() {
            config.remove("compression.codec").set("compression.type", "zstd");
        }
        Self::connect(settings, config, role)
    }

    fn connect(
        settings: &Settings,
        config: rdkafka::ClientConfig,
        role: &'static str,
    ) -> Result<Self, Error> {
        let client = Context::connect(settings, config, Some(role))?;
        Ok(Self {
            client,
            telemetry: settings.telemetry.clone(),
            road: RwLock::with_max_readers((), MOST_IN_FLIGHT),
        })
    }

    /// Has the client learn a topic's partitions now, where it would take minutes. It blocks.
    pub(crate) fn refresh(&self, topic: &str) {
        // If this fails, so does the next send, with its own message.
        let _ = self.client.client().fetch_metadata(Some(topic), super::REQUEST_TIMEOUT);
    }

    /// Waits for the broker's acknowledgement, and gives the offset.
    pub(crate) async fn send(&self, output: &Output) -> Result<i64, SendError> {
        let with_others = match self.road.try_read() {
            Ok(with_others) => with_others,
            Err(_) => Box::pin(self.road.read()).await,
        };
        match self.send_once(output).await {
            // The broker refuses whole batches, so a neighbour may have been the cause.
            Err(SendError::TooLarge | SendError::Invalid(_) | SendError::Unconfirmed) => {}
            sent => return sent,
        }
        drop(with_others);
        self.telemetry.repeated_sends.fetch_add(1, Relaxed);
        let _alone = Box::pin(self.road.write()).await;
        self.send_once(output).await
    }

    pub(crate) async fn send_events(
        &self,
        topic: &str,
        events: &[ReviewEvent],
    ) -> Result<(), SendError> {
        let send = async |output: Output| match self.send(&output).await {
            // A correction this large cannot be replayed either, and must not hold up the rest.
            Err(SendError::TooLarge) => self.send(&Output { value: None, ..output }).await,
            sent => sent,
        };
        let sent = join_all(review::announcements(topic, events).into_iter().map(send)).await;
        sent.into_iter().try_for_each(|sent| sent.map(drop))
    }

    async fn send_once(&self, output: &Output) -> Result<i64, SendError> {
        let sent = async { Delivery::start(&self.client, output)?.stored_at(&self.client).await };
        sent.await.inspect_err(|_| _ = self.telemetry.failed_sends.fetch_add(1, Relaxed))
    }
}
