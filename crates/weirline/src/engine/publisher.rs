//! The actor that publishes dead letters, holds, retries and the receipts of replays, and settles a record only
//! when the broker confirms.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join_all;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use weirline_core::{Casualty, HeldRecord, PartitionId, Receipts, Ticket};

use super::blocking;
use super::shared::Shared;
use super::stage::Staged;
use super::supervisor::Supervisor;
use crate::dead_letter::{self, Draft, Extent};
use crate::kafka::producer::{Producer, SendError};
use crate::replay::{Origin, Postponement};
use crate::time::{Throttle, now_ms};
use crate::{Error, Output, Payload, Record, Replay, ReviewEvent, holds, review};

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
    producer: Arc<Producer>,
    /// The same one, unless keys are held.
    hold_producer: Arc<Producer>,
    refusals: Throttle,
    deliveries: Throttle,
}

impl Publisher {
    pub(crate) fn new(shared: &Arc<Shared>, supervisor: &Supervisor) -> Result<Self, Error> {
        let settings = &shared.settings;
        let producer = Arc::new(Producer::new(settings, "dead_letters")?);
        let own = settings.holds_keys().then(|| Producer::for_private_topics(settings, "holds"));
        let courier = Courier {
            shared: shared.clone(),
            hold_producer: own.transpose()?.map_or(producer.clone(), Arc::new),
            producer,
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
    /// In a transaction the output is only staged, and has no offset yet.
    async fn send(
        &self,
        owner: PartitionId,
        record: &Record,
        output: Output,
    ) -> Result<i64, SendError> {
        if !self.shared.settings.transacts {
            return self.producer.send(&output).await;
        }
        self.shared.settings.refusals.check(record, &output)?;
        self.shared.pool.lock().stage.add(owner, Staged::new(record, output));
        Ok(-1)
    }

    /// Tries until the broker has it. Gives nothing if the partition has left.
    async fn insist<T, F: Future<Output = Result<T, SendError>>>(
        &self,
        partition: PartitionId,
        topic: &str,
        what: impl std::fmt::Display,
        send: impl Fn() -> F,
    ) -> Result<Option<T>, Error> {
        let mut wait = FIRST_WAIT;
        while self.shared.assignment(partition).is_some() {
            match send().await {
                Ok(sent) => return Ok(Some(sent)),
                Err(error @ SendError::Fatal(_)) => return Err(Error::Kafka(error.to_string())),
                Err(error) if self.refusals.lets_through() => {
                    tracing::warn!(
                        "\"{topic}\" does not take {what}, so the commit waits: {error}"
                    );
                    // The topic may have been given more partitions.
                    for producer in [&self.producer, &self.hold_producer] {
                        let topic = topic.to_owned();
                        blocking(producer, move |producer| producer.refresh(&topic)).await;
                    }
                }
                Err(_) => {}
            }
            tokio::time::sleep(wait).await;
            self.shared.settings.telemetry.repeated_sends.fetch_add(1, Relaxed);
            wait = LONGEST_WAIT.min(wait * 2);
        }
        Ok(None)
    }

    async fn deliver_letter(
        self: Arc<Self>,
        ticket: Ticket,
        mut casualty: Casualty<Record>,
    ) -> Result<(), Error> {
        let (settings, owner) = (&self.shared.settings, ticket.partition);
        let Some(assignment) = self.shared.assignment(owner) else { return Ok(()) };
        let topic_id = casualty.record.comeback().map_or(assignment.log, Replay::topic_id);
        let earlier = casualty.record.comeback().and_then(|comeback| comeback.origin.retry);
        casualty.outcome_unknown |= earlier.is_some_and(|retry| retry.outcome_unknown);
        let stage = earlier.map_or(1, |retry| retry.stage.saturating_add(1));
        let may_wait = casualty.is_exhausted && casualty.record.replay().is_none();
        if may_wait && self.postpone(ticket, &casualty, topic_id, stage).await? {
            return Ok(());
        }

        // The hold goes first. If it alone is stored, the record is read again and finds it.
        let (record, at, mut held) = (&casualty.record, casualty.record.position(), None);
        if let Some(reason) = casualty.hold {
            let hold = holds::start_of(settings, record, assignment.log, reason);
            let kept_at =
                self.insist(owner, &hold.topic, &at, || self.hold_producer.send(&hold)).await?;
            held = kept_at.map(|kept_at| HeldRecord { offset: record.offset(), kept_at, reason });
        }
        let quarantine = settings.quarantine_topic.as_ref().filter(|_| casualty.is_invalid);
        let topic = quarantine.unwrap_or(&settings.dead_letter_topic);
        let letter = Draft::new(casualty, topic_id, settings);
        if self
            .insist(owner, topic, &at, || self.send_letter(owner, topic, &letter))
            .await?
            .is_some()
        {
            self.shared.update(|scheduler, now| match held {
                Some(held) => scheduler.hold_confirmed(ticket, held, now),
                None => scheduler.dead_letter_confirmed(ticket, now),
            });
            let Casualty { record, class, .. } = &letter.casualty;
            settings.telemetry.count_dead_letter(class, &letter.partner().unwrap_or_default());
            if self.deliveries.lets_through() {
                let trace_id = dead_letter::trace_id(record);
                let (partition, offset, class) = (at.partition, at.offset, &**class);
                tracing::warn!(
                    topic = at.topic,
                    partition,
                    offset,
                    class,
                    trace_id,
                    "a record went to \"{topic}\" (one in 10 s is logged)"
                );
            }
        }
        Ok(())
    }

    /// Hands a record to the retry topic of this stage, unless there is none that can take it.
    async fn postpone(
        &self,
        ticket: Ticket,
        casualty: &Casualty<Record>,
        topic_id: u32,
        stage: usize,
    ) -> Result<bool, Error> {
        let (settings, record) = (&self.shared.settings, &casualty.record);
        let Some(delay) = settings.topic_delays.get(stage - 1) else { return Ok(false) };
        let due_at = now_ms() + delay.as_millis() as i64;
        let (attempts, outcome_unknown) = (record.attempt(), casualty.outcome_unknown);
        let mut origin = Origin::new(&settings.group, record, topic_id, 0);
        origin.retry = Some(Postponement { stage, due_at, attempts, outcome_unknown });
        let copy = origin.carry(record, settings.retry_topic(record.topic(), stage));
        let send = || async {
            let sent = self.send(ticket.partition, record, copy.clone()).await;
            sent.map(|_| true).or_else(|why| if why.is_unfit() { Ok(false) } else { Err(why) })
        };
        let has_fitted =
            self.insist(ticket.partition, &copy.topic, record.position(), send).await?;
        if has_fitted == Some(true) {
            self.shared.update(|scheduler, now| scheduler.retry_confirmed(ticket, now));
        }
        Ok(has_fitted != Some(false))
    }

    /// Sends as much of the record as the topic has room for.
    async fn send_letter(
        &self,
        owner: PartitionId,
        topic: &str,
        letter: &Draft,
    ) -> Result<i64, SendError> {
        let settings = &self.shared.settings;
        let mut extent = match settings.payload {
            Payload::Copy => Extent::Whole,
            Payload::Reference => Extent::PositionOnly,
        };
        loop {
            let sent =
                self.send(owner, &letter.casualty.record, letter.to(topic, settings, extent)).await;
            match (sent, extent.smaller()) {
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
        let (settings, owner) = (&self.shared.settings, receipts.partition);
        let Some(assignment) = self.shared.assignment(owner) else { return Ok(()) };
        let was_letter = |&(at, record): &(usize, &Record)| match record.comeback() {
            Some(_) => record.replay().is_some(),
            None => receipts.lifted.contains(&at),
        };
        let letters =
            Vec::from_iter(records.iter().enumerate().filter(was_letter).map(|(_, record)| record));
        let (topic, now) = (settings.review_topic(), now_ms());
        // A transaction may cover only some of them.
        for together in letters.chunks(if settings.transacts { 1 } else { usize::MAX }) {
            let mut events =
                Vec::from_iter(together.iter().map(|it| ReviewEvent::receipt(it, now)));
            events.sort_by_key(|event| (event.action as u8, event.why.is_some()));
            let outputs = review::announcements(&topic, &events);
            let send =
                || try_join_all(outputs.iter().map(|it| self.send(owner, together[0], it.clone())));
            self.insist(owner, &topic, "the outcome of a replay", send).await?;
        }
        let ends = Vec::from_iter(
            receipts.lifted.iter().map(|&at| holds::end_of(settings, &records[at], assignment.log)),
        );
        if let Some(first) = ends.first() {
            let send = || try_join_all(ends.iter().map(|end| self.hold_producer.send(end)));
            self.insist(owner, &first.topic, "the end of a hold", send).await?;
        }
        // The scheduler drops it if the partition has left, which is when one of those gave up.
        self.shared.update(|scheduler, now| scheduler.receipts_confirmed(receipts, now));
        Ok(())
    }
}
