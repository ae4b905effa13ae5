//! The actor that publishes dead letters and the receipts of replays, and settles a record only
//! when the broker confirms.

use std::sync::Arc;
use std::time::Duration;

use ractor::{Actor, ActorProcessingErr, ActorRef};
use rdkafka::producer::FutureRecord;
use weirline_core::{Casualty, PartitionId, Receipts, Ticket};

use super::shared::Shared;
use super::supervisor::Supervisor;
use crate::dead_letter::{Draft, Extent};
use crate::kafka::context::Throttle;
use crate::kafka::producer::{Producer, SendError};
use crate::{Error, Payload, Record, Replay, ReviewEvent};

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub(crate) enum Publish {
    DeadLetter(Ticket, Casualty<Record>),
    Receipts(Receipts, Vec<Record>),
}

pub(crate) struct Publisher {
    supervisor: Supervisor,
    courier: Arc<Courier>,
}

struct Courier {
    shared: Arc<Shared>,
    producer: Producer,
    refusals: Throttle,
    deliveries: Throttle,
}

impl Publisher {
    pub(crate) fn new(shared: &Arc<Shared>, supervisor: &Supervisor) -> Result<Self, Error> {
        let courier = Courier {
            shared: shared.clone(),
            producer: Producer::new(&shared.settings)?,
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
        message: Publish,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let courier = self.courier.clone();
        match message {
            Publish::DeadLetter(ticket, casualty) => {
                self.supervisor.watch(courier.deliver_letter(ticket, casualty))
            }
            Publish::Receipts(receipts, records) => {
                self.supervisor.watch(courier.deliver_receipts(receipts, records))
            }
        };
        Ok(())
    }
}

impl Courier {
    /// Tries until the broker has it, and says whether it has: not if the partition has left.
    async fn insist<F: Future<Output = Result<(), SendError>>>(
        &self,
        partition: PartitionId,
        topic: &str,
        what: impl std::fmt::Display,
        send: impl Fn() -> F,
    ) -> Result<bool, Error> {
        let mut wait = FIRST_WAIT;
        while self.shared.assignment(partition).is_some() {
            match send().await {
                Ok(()) => return Ok(true),
                Err(error @ SendError::Fatal(_)) => return Err(Error::Kafka(error.to_string())),
                Err(error) if self.refusals.lets_through() => {
                    tracing::warn!(
                        "\"{topic}\" does not take {what}, so the commit waits: {error}"
                    );
                }
                Err(_) => {}
            }
            tokio::time::sleep(wait).await;
            wait = LONGEST_WAIT.min(wait * 2);
        }
        Ok(false)
    }

    async fn deliver_letter(
        self: Arc<Self>,
        ticket: Ticket,
        casualty: Casualty<Record>,
    ) -> Result<(), Error> {
        let settings = &self.shared.settings;
        let Some(assignment) = self.shared.assignment(ticket.partition) else { return Ok(()) };
        let quarantine = settings.quarantine_topic.as_ref().filter(|_| casualty.is_invalid);
        let topic = quarantine.unwrap_or(&settings.dead_letter_topic);
        let topic_id = casualty.record.replay().map_or(assignment.log, Replay::topic_id);
        let letter = Draft { casualty, topic_id, failed_at: jiff::Timestamp::now() };
        let at = letter.casualty.record.position();
        if self.insist(ticket.partition, topic, &at, || self.send_letter(topic, &letter)).await? {
            self.shared.update(|scheduler, now| scheduler.dead_letter_confirmed(ticket, now));
            if self.deliveries.lets_through() {
                let class = &letter.casualty.class;
                tracing::warn!("{at} went to \"{topic}\" as {class} (one in 10 s is logged)");
            }
        }
        Ok(())
    }

    /// Sends as much of the record as the topic has room for.
    async fn send_letter(&self, topic: &str, letter: &Draft) -> Result<(), SendError> {
        let settings = &self.shared.settings;
        let mut extent = match settings.payload {
            Payload::Copy => Extent::Whole,
            Payload::Reference => Extent::PositionOnly,
        };
        loop {
            let record = || FutureRecord {
                topic,
                partition: None,
                key: letter.key(extent),
                payload: letter.value(extent),
                timestamp: Some(letter.failed_at.as_millisecond()),
                headers: Some(letter.headers(settings, extent)),
            };
            match (self.producer.send(record).await, extent.smaller()) {
                (Err(SendError::TooLarge), Some(smaller)) => extent = smaller,
                (sent, _) => return sent,
            }
        }
    }

    async fn deliver_receipts(
        self: Arc<Self>,
        receipts: Receipts,
        records: Vec<Record>,
    ) -> Result<(), Error> {
        let topic = self.shared.settings.review_topic();
        let now = jiff::Timestamp::now().as_millisecond();
        let mut events =
            Vec::from_iter(records.iter().filter_map(|it| ReviewEvent::receipt(it, now)));
        events.sort_by_key(|event| (event.action as u8, event.why.is_some()));
        let send = || self.producer.send_events(&topic, &events);
        if self.insist(receipts.partition, &topic, "the outcome of a replay", send).await? {
            self.shared.update(|scheduler, now| scheduler.receipts_confirmed(receipts, now));
        }
        Ok(())
    }
}
