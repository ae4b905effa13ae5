//! The broker's answer to one record, from the client's thread to whoever waits for it.
//!
//! The wrapper's own future takes two large allocations, and copies each record that fails.

use std::future::poll_fn;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use futures_util::task::AtomicWaker;
use rdkafka::Message;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer,
};

use super::context::Context;
use super::producer::SendError;
use super::raw;
use crate::Output;

pub(crate) type Client = ThreadedProducer<Context>;

#[derive(Default)]
pub(crate) struct Delivery {
    /// A success gives the offset.
    report: OnceLock<Result<i64, Box<KafkaError>>>,
    waiter: AtomicWaker,
}

impl ProducerContext for Context {
    type DeliveryOpaque = Arc<Delivery>;

    fn delivery(&self, report: &DeliveryResult<'_>, delivery: Arc<Delivery>) {
        let report = report.as_ref().map(Message::offset).map_err(|(why, _)| why.clone().into());
        delivery.report.get_or_init(|| report);
        delivery.waiter.wake();
    }
}

impl Delivery {
    /// Hands a record to the client, which reports on each one that it takes.
    pub(crate) fn start(client: &Client, output: &Output) -> Result<Arc<Self>, SendError> {
        let delivery = Arc::<Self>::default();
        let record = BaseRecord {
            topic: &output.topic,
            partition: output.partition,
            key: output.key.as_deref(),
            payload: output.value.as_deref(),
            timestamp: output.timestamp,
            headers: (!output.headers.is_empty()).then(|| raw::owned_headers(output.headers())),
            delivery_opaque: delivery.clone(),
        };
        client.send(record).map(|()| delivery).map_err(|(why, _)| classify(client, why))
    }

    pub(crate) async fn stored_at(&self, client: &Client) -> Result<i64, SendError> {
        let report = poll_fn(|context| {
            if self.report.get().is_none() {
                self.waiter.register(context.waker());
            }
            self.report.get().map_or(Poll::Pending, Poll::Ready)
        });
        match report.await {
            &Ok(offset @ 0..) => Ok(offset),
            // The client takes a batch that was refused for stored once the next one is. That is
            // wrong if the broker had no record of this producer, as on its first write.
            Ok(_) => Err(SendError::Unconfirmed),
            Err(error) => Err(classify(client, (**error).clone())),
        }
    }
}

fn classify(client: &Client, error: KafkaError) -> SendError {
    use RDKafkaErrorCode::{
        InvalidRecord, InvalidTimestamp, MessageBatchTooLarge, MessageSizeTooLarge,
    };
    match (client.client().fatal_error(), error.rdkafka_error_code()) {
        (Some((_, why)), _) => SendError::Fatal(why),
        (_, Some(MessageSizeTooLarge | MessageBatchTooLarge)) => SendError::TooLarge,
        (_, Some(InvalidRecord | InvalidTimestamp)) => SendError::Invalid(error.into()),
        _ => SendError::Refused(error.into()),
    }
}
