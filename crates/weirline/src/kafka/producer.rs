//! A producer that tells a record which can never be stored from a broker that is not storing.

use std::time::Duration;

use futures_util::future::join_all;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer as _};
use tokio::sync::RwLock;

use super::context::Context;
use super::{TopicPartition, properties, raw};
use crate::replay::Origin;
use crate::settings::Settings;
use crate::{Error, Header, Record, ReviewEvent, review};

/// The client copies each record, so this bounds what is held twice.
const MOST_IN_FLIGHT: u32 = 8192;

#[derive(Debug, thiserror::Error)]
pub(crate) enum SendError {
    #[error("the record is larger than the topic allows")]
    TooLarge,
    #[error("the topic does not accept the record: {0}")]
    Invalid(KafkaError),
    #[error("{0}")]
    Refused(KafkaError),
    #[error("the broker has not confirmed the record")]
    Unconfirmed,
    #[error("the Kafka producer has failed for good: {0}")]
    Fatal(String),
}

pub(crate) struct Producer {
    client: FutureProducer<Context>,
    /// Shared by records in flight. One that must travel alone takes it for itself.
    road: RwLock<()>,
}

impl Producer {
    pub(crate) fn new(settings: &Settings) -> Result<Self, Error> {
        let client = properties::producer(settings).create_with_context(Context::default());
        let client =
            client.map_err(|error| Error::Kafka(format!("the producer cannot start: {error}")))?;
        Ok(Self { client, road: RwLock::with_max_readers((), MOST_IN_FLIGHT) })
    }

    /// Has the client learn a topic's partitions now, where it would take minutes. It blocks.
    pub(crate) fn refresh(&self, topic: &str) {
        // If this fails, so does the next send, with its own message.
        let _ = self.client.client().fetch_metadata(Some(topic), super::REQUEST_TIMEOUT);
    }

    /// Waits for the broker's acknowledgement.
    pub(crate) async fn send<'a>(
        &self,
        record: impl Fn() -> FutureRecord<'a, [u8], [u8]>,
    ) -> Result<(), SendError> {
        let with_others = self.road.read().await;
        let sent = self.send_once(record()).await;
        drop(with_others);
        match sent {
            // The broker refuses whole batches, so a neighbour may have been the cause.
            Err(SendError::TooLarge | SendError::Invalid(_) | SendError::Unconfirmed) => {
                let _alone = self.road.write().await;
                self.send_once(record()).await
            }
            sent => sent,
        }
    }

    pub(crate) async fn send_events(
        &self,
        topic: &str,
        events: &[ReviewEvent],
    ) -> Result<(), SendError> {
        let send = async |(json, value): (Vec<u8>, Option<&[u8]>)| {
            let header = Header { name: review::HEADER, value: Some(&json) };
            let record = |payload| FutureRecord {
                payload,
                headers: Some(raw::owned_headers([header].into_iter())),
                ..FutureRecord::to(topic)
            };
            match self.send(|| record(value)).await {
                // A correction this large cannot be replayed either, and must not hold up the rest.
                Err(SendError::TooLarge) => self.send(|| record(None)).await,
                sent => sent,
            }
        };
        let mut sent = Vec::new();
        for announcement in review::announcements(events) {
            sent.push(send(announcement));
        }
        join_all(sent).await.into_iter().collect()
    }

    /// Sends a copy of `record` to a partition of a private topic.
    pub(crate) async fn send_private(
        &self,
        to: &TopicPartition,
        record: &Record,
        origin: &Origin,
    ) -> Result<(), SendError> {
        self.send(|| FutureRecord {
            partition: Some(to.partition),
            key: record.key(),
            payload: record.value(),
            headers: Some(origin.added_to(record)),
            ..FutureRecord::to(&to.topic)
        })
        .await
    }

    async fn send_once(&self, record: FutureRecord<'_, [u8], [u8]>) -> Result<(), SendError> {
        use RDKafkaErrorCode::{
            InvalidRecord, InvalidTimestamp, MessageBatchTooLarge, MessageSizeTooLarge,
        };
        let error = match self.client.send(record, Duration::ZERO).await {
            Ok(delivery) if delivery.offset >= 0 => return Ok(()),
            // The client takes a batch that was refused for stored once the next one is. That is
            // wrong if the broker had no record of this producer, as on its first write.
            Ok(_) => return Err(SendError::Unconfirmed),
            Err((error, _)) => error,
        };
        Err(match (self.client.client().fatal_error(), error.rdkafka_error_code()) {
            (Some((_, why)), _) => SendError::Fatal(why),
            (_, Some(MessageSizeTooLarge | MessageBatchTooLarge)) => SendError::TooLarge,
            (_, Some(InvalidRecord | InvalidTimestamp)) => SendError::Invalid(error),
            _ => SendError::Refused(error),
        })
    }
}
