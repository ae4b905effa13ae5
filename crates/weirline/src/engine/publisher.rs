//! The actor that publishes dead letters, and settles a record only when the broker confirms.

use std::sync::Arc;
use std::time::Duration;

use ractor::{Actor, ActorProcessingErr, ActorRef};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use tokio::sync::RwLock;
use weirline_core::{Casualty, Ticket};

use super::dead_letter::{DeadLetter, Extent};
use super::shared::Shared;
use super::supervisor::Supervisor;
use crate::kafka::context::{Context, Throttle};
use crate::kafka::properties;
use crate::{Error, Payload, Record};

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// The producer copies each letter, so this bounds what is held twice.
const MOST_IN_FLIGHT: u32 = 1024;

pub(crate) struct Publish(pub(crate) Ticket, pub(crate) Casualty<Record>);

pub(crate) struct Publisher {
    supervisor: Supervisor,
    courier: Arc<Courier>,
}

struct Courier {
    shared: Arc<Shared>,
    producer: FutureProducer<Context>,
    /// Shared by letters in flight. One that must travel alone takes it for itself.
    road: RwLock<()>,
    refusals: Throttle,
    deliveries: Throttle,
}

impl Publisher {
    pub(crate) fn new(shared: &Arc<Shared>, supervisor: &Supervisor) -> Result<Self, Error> {
        let producer =
            properties::producer(&shared.settings).create_with_context(Context::default());
        let courier = Courier {
            shared: shared.clone(),
            producer: producer
                .map_err(|e| Error::Kafka(format!("the producer cannot start: {e}")))?,
            road: RwLock::with_max_readers((), MOST_IN_FLIGHT),
            refusals: Throttle::default(),
            deliveries: Throttle::default(),
        };
        Ok(Self { supervisor: supervisor.clone(), courier: Arc::new(courier) })
    }
}

impl Actor for Publisher {
    type Msg = Publish;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Publish>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<Publish>,
        Publish(ticket, casualty): Publish,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let extent = match self.courier.shared.settings.payload {
            Payload::Copy => Extent::Whole,
            Payload::Reference => Extent::PositionOnly,
        };
        let letter = DeadLetter { casualty, failed_at: jiff::Timestamp::now(), extent };
        self.supervisor.watch(self.courier.clone().deliver(ticket, letter));
        Ok(())
    }
}

impl Courier {
    /// Tries until the broker has the letter, or the partition has left this member.
    async fn deliver(self: Arc<Self>, ticket: Ticket, mut letter: DeadLetter) -> Result<(), Error> {
        let topic = &self.shared.settings.dead_letter_topic;
        let at = letter.casualty.record.position();
        let extent = letter.extent;
        let (mut wait, mut alone) = (FIRST_WAIT, false);
        while self.shared.pool.lock().scheduler.awaits(ticket) {
            let Err(error) = self.send(&letter, alone).await else {
                self.shared.update(|scheduler, now| scheduler.dead_letter_confirmed(ticket, now));
                if self.deliveries.lets_through() {
                    let class = &letter.casualty.class;
                    tracing::warn!("{at} went to \"{topic}\" as {class} (one in 10 s is logged)");
                }
                break;
            };
            if let Some((_, why)) = self.producer.client().fatal_error() {
                return Err(Error::Kafka(format!("the dead-letter producer has failed: {why}")));
            }
            if is_too_large(&error) {
                // The limit is on whole batches, so a neighbour may have been the cause.
                if !std::mem::replace(&mut alone, true) {
                    continue;
                }
                if let Some(smaller) = letter.extent.smaller() {
                    letter.extent = smaller;
                    continue;
                }
            }
            if self.refusals.lets_through() {
                tracing::warn!("\"{topic}\" does not take {at}, so the commit waits: {error}");
            }
            (letter.extent, alone) = (extent, false);
            tokio::time::sleep(wait).await;
            wait = LONGEST_WAIT.min(wait * 2);
        }
        Ok(())
    }

    async fn send(&self, letter: &DeadLetter, alone: bool) -> Result<(), KafkaError> {
        let _shared = if alone { None } else { Some(self.road.read().await) };
        let _alone = if alone { Some(self.road.write().await) } else { None };
        let record = FutureRecord {
            topic: &self.shared.settings.dead_letter_topic,
            partition: None,
            key: letter.key(),
            payload: letter.value(),
            timestamp: Some(letter.failed_at.as_millisecond()),
            headers: Some(letter.headers(&self.shared.settings)),
        };
        self.producer.send(record, Duration::ZERO).await.map(drop).map_err(|(error, _)| error)
    }
}

fn is_too_large(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{MessageBatchTooLarge, MessageSizeTooLarge};
    matches!(error.rdkafka_error_code(), Some(MessageSizeTooLarge | MessageBatchTooLarge))
}
