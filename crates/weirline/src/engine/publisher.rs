//! The actor that publishes dead letters, and settles a record only when the broker confirms.

use std::sync::Arc;
use std::time::Duration;

use ractor::{Actor, ActorProcessingErr, ActorRef};
use rdkafka::producer::FutureRecord;
use weirline_core::{Casualty, Ticket};

use super::dead_letter::{DeadLetter, Extent};
use super::shared::Shared;
use super::supervisor::Supervisor;
use crate::kafka::context::Throttle;
use crate::kafka::producer::{Producer, SendError};
use crate::{Error, Payload, Record};

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Publish(pub(crate) Ticket, pub(crate) Casualty<Record>);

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
        let settings = &self.shared.settings;
        let quarantine = settings.quarantine_topic.as_ref().filter(|_| letter.casualty.is_invalid);
        let topic = quarantine.unwrap_or(&settings.dead_letter_topic);
        let at = letter.casualty.record.position();
        let extent = letter.extent;
        let mut wait = FIRST_WAIT;
        while self.shared.pool.lock().scheduler.awaits(ticket) {
            let record = || FutureRecord {
                topic,
                partition: None,
                key: letter.key(),
                payload: letter.value(),
                timestamp: Some(letter.failed_at.as_millisecond()),
                headers: Some(letter.headers(settings)),
            };
            let Err(error) = self.producer.send(record).await else {
                self.shared.update(|scheduler, now| scheduler.dead_letter_confirmed(ticket, now));
                if self.deliveries.lets_through() {
                    let class = &letter.casualty.class;
                    tracing::warn!("{at} went to \"{topic}\" as {class} (one in 10 s is logged)");
                }
                break;
            };
            match (&error, letter.extent.smaller()) {
                (SendError::Fatal(_), _) => return Err(Error::Kafka(error.to_string())),
                (SendError::TooLarge, Some(smaller)) => {
                    letter.extent = smaller;
                    continue;
                }
                _ => {}
            }
            if self.refusals.lets_through() {
                tracing::warn!("\"{topic}\" does not take {at}, so the commit waits: {error}");
            }
            letter.extent = extent;
            tokio::time::sleep(wait).await;
            wait = LONGEST_WAIT.min(wait * 2);
        }
        Ok(())
    }
}
