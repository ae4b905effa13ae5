//! Publishes dead letters, holds, retries and the receipts of replays, and settles a record only
//! when the broker confirms.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, try_join_all};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use weirline_core::{Casualty, HeldRecord, HoldReason, PartitionId, Receipts, Ticket};

use super::blocking;
use super::shared::Shared;
use super::stage::Staged;
use crate::dead_letter::{self, Draft, Extent};
use crate::kafka::producer::{Producer, SendError};
use crate::replay::{Origin, Postponement};
use crate::time::{Throttle, now_ms};
use crate::{Error, Output, Payload, Record, Replay, ReviewEvent, holds, review};

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Bounds how long the scheduler's lock is held.
const SETTLED_AT_ONCE: usize = 256;

pub(crate) enum Publish {
    DeadLetter(Ticket, Box<Casualty<Record>>),
    Receipts(Receipts, Vec<Record>),
}

/// What the broker has acknowledged.
enum Confirmed {
    DeadLetter(Ticket),
    Hold(Ticket, HeldRecord),
    Retry(Ticket),
    Receipts(Box<Receipts>),
}

/// There is nothing to settle if the partition has left.
type Delivered = Result<Option<Confirmed>, Error>;

pub(crate) struct Publisher {
    shared: Arc<Shared>,
    producer: Arc<Producer>,
    /// The same one, unless keys are held.
    hold_producer: Arc<Producer>,
    refusals: Throttle,
    deliveries: Throttle,
}

// The steps that few letters take are boxed, to keep each letter's future cheap to allocate.
impl Publisher {
    pub(crate) fn new(shared: &Arc<Shared>) -> Result<Self, Error> {
        let settings = &shared.settings;
        let producer = Arc::new(Producer::new(settings, "dead_letters")?);
        let own = settings.holds_keys().then(|| Producer::for_private_topics(settings, "holds"));
        Ok(Self {
            shared: shared.clone(),
            hold_producer: own.transpose()?.map_or(producer.clone(), Arc::new),
            producer,
            refusals: Throttle::default(),
            deliveries: Throttle::default(),
        })
    }

    /// The scheduler bounds what is in `inbox`, and on its way.
    pub(crate) async fn serve(
        self,
        mut inbox: mpsc::UnboundedReceiver<Publish>,
    ) -> Result<(), Error> {
        let deliver = |errand| match errand {
            Publish::DeadLetter(ticket, casualty) => {
                Either::Left(self.deliver_letter(ticket, casualty))
            }
            Publish::Receipts(receipts, records) => {
                Either::Right(Box::pin(self.deliver_receipts(receipts, records)))
            }
        };
        let errands = stream::poll_fn(|context| inbox.poll_recv(context));
        let (mut delivered, mut together) =
            (errands.map(deliver).buffer_unordered(usize::MAX), Vec::new());
        while let Some(first) = delivered.try_next().await? {
            together.extend(first);
            while together.len() < SETTLED_AT_ONCE
                && let Some(Some(next)) = delivered.next().now_or_never()
            {
                together.extend(next?);
            }
            self.settle(together.drain(..));
        }
        Ok(())
    }

    fn settle(&self, confirmed: impl Iterator<Item = Confirmed>) {
        self.shared.update(|scheduler, now| {
            confirmed.for_each(|confirmed| match confirmed {
                Confirmed::DeadLetter(ticket) => scheduler.dead_letter_confirmed(ticket, now),
                Confirmed::Hold(ticket, held) => scheduler.hold_confirmed(ticket, held, now),
                Confirmed::Retry(ticket) => scheduler.retry_confirmed(ticket, now),
                Confirmed::Receipts(receipts) => scheduler.receipts_confirmed(*receipts, now),
            })
        });
    }

    /// In a transaction the output is only staged, and has no offset yet.
    async fn send(
        &self,
        owner: PartitionId,
        record: &Record,
        output: &Output,
    ) -> Result<i64, SendError> {
        if !self.shared.settings.transacts {
            return self.producer.send(output).await;
        }
        self.shared.settings.refusals.check(record, output)?;
        self.shared.pool.lock().stage.add(owner, Staged::new(record, output.clone()));
        Ok(-1)
    }

    /// Tries until the broker has it. Gives nothing if the partition has left.
    async fn insist<T, F: Future<Output = Result<T, SendError>>>(
        &self,
        partition: PartitionId,
        topic: &str,
        what: impl Fn() -> String,
        send: impl Fn() -> F,
    ) -> Result<Option<T>, Error> {
        let mut wait = FIRST_WAIT;
        while self.shared.assignment(partition).is_some() {
            let pause = match send().await {
                Ok(sent) => return Ok(Some(sent)),
                Err(error @ SendError::Fatal(_)) => return Err(Error::Kafka(error.to_string())),
                Err(error) => Box::pin(self.pause_after(error, topic, what(), wait)),
            };
            pause.await;
            wait = LONGEST_WAIT.min(wait * 2);
        }
        Ok(None)
    }

    async fn pause_after(&self, refusal: SendError, topic: &str, what: String, wait: Duration) {
        if self.refusals.lets_through() {
            tracing::warn!("\"{topic}\" does not take {what}, so the commit waits: {refusal}");
            // The topic may have been given more partitions.
            for producer in [&self.producer, &self.hold_producer] {
                let topic = topic.to_owned();
                blocking(producer, move |producer| producer.refresh(&topic)).await;
            }
        }
        tokio::time::sleep(wait).await;
        self.shared.settings.telemetry.repeated_sends.fetch_add(1, Relaxed);
    }

    async fn deliver_letter(
        &self,
        ticket: Ticket,
        mut casualty: Box<Casualty<Record>>,
    ) -> Delivered {
        let (settings, owner) = (&self.shared.settings, ticket.partition);
        let Some(log) = self.shared.assignment(owner).map(|it| it.log) else { return Ok(None) };
        let topic_id = casualty.record.comeback().map_or(log, Replay::topic_id);
        let earlier = casualty.record.comeback().and_then(|comeback| comeback.origin.retry);
        casualty.outcome_unknown |= earlier.is_some_and(|retry| retry.outcome_unknown);
        let stage = earlier.map_or(1, |retry| retry.stage.saturating_add(1));
        let may_wait = casualty.is_exhausted && casualty.record.replay().is_none();
        if may_wait {
            match Box::pin(self.postpone(owner, &casualty, topic_id, stage)).await? {
                Some(true) => return Ok(Some(Confirmed::Retry(ticket))),
                Some(false) => {}
                None => return Ok(None),
            }
        }

        // The hold goes first. If it alone is stored, the record is read again and finds it.
        let held = match casualty.hold {
            Some(reason) => Box::pin(self.hold(owner, &casualty.record, log, reason)).await?,
            None => None,
        };
        let quarantine = settings.quarantine_topic.as_ref().filter(|_| casualty.is_invalid);
        let topic = quarantine.unwrap_or(&settings.dead_letter_topic);
        let letter = Draft::new(&casualty, topic_id, settings);
        let at = || letter.casualty.record.position().to_string();
        let send = || self.send_letter(owner, topic, &letter);
        Ok(self.insist(owner, topic, at, send).await?.map(|_| {
            self.report(&letter, topic);
            held.map_or(Confirmed::DeadLetter(ticket), |held| Confirmed::Hold(ticket, held))
        }))
    }

    async fn hold(
        &self,
        owner: PartitionId,
        record: &Record,
        log: u32,
        reason: HoldReason,
    ) -> Result<Option<HeldRecord>, Error> {
        let hold = holds::start_of(&self.shared.settings, record, log, reason);
        let at = || record.position().to_string();
        let kept_at =
            self.insist(owner, &hold.topic, at, || self.hold_producer.send(&hold)).await?;
        Ok(kept_at.map(|kept_at| HeldRecord { offset: record.offset(), kept_at, reason }))
    }

    fn report(&self, letter: &Draft<'_>, topic: &str) {
        let Casualty { record, class, .. } = letter.casualty;
        let telemetry = &self.shared.settings.telemetry;
        telemetry.count_dead_letter(class, &letter.partner().unwrap_or_default());
        if self.deliveries.lets_through() {
            tracing::warn!(
                topic = record.topic(),
                partition = record.partition(),
                offset = record.offset(),
                class = &**class,
                trace_id = dead_letter::trace_id(record),
                "a record went to \"{topic}\" (one in 10 s is logged)"
            );
        }
    }

    /// Hands a record to the retry topic of this stage, and says whether there is one that took it.
    async fn postpone(
        &self,
        owner: PartitionId,
        casualty: &Casualty<Record>,
        topic_id: u32,
        stage: usize,
    ) -> Result<Option<bool>, Error> {
        let (settings, record) = (&self.shared.settings, &casualty.record);
        let Some(delay) = settings.topic_delays.get(stage - 1) else { return Ok(Some(false)) };
        let due_at = now_ms() + delay.as_millis() as i64;
        let (attempts, outcome_unknown) = (record.attempt(), casualty.outcome_unknown);
        let mut origin = Origin::new(&settings.group, record, topic_id, 0);
        origin.retry = Some(Postponement { stage, due_at, attempts, outcome_unknown });
        let copy = origin.carry(record, settings.retry_topic(record.topic(), stage));
        let send = || async {
            let sent = self.send(owner, record, &copy).await;
            sent.map(|_| true).or_else(|why| if why.is_unfit() { Ok(false) } else { Err(why) })
        };
        let at = || record.position().to_string();
        self.insist(owner, &copy.topic, at, send).await
    }

    /// Sends as much of the record as the topic has room for.
    async fn send_letter(
        &self,
        owner: PartitionId,
        topic: &str,
        letter: &Draft<'_>,
    ) -> Result<i64, SendError> {
        let settings = &self.shared.settings;
        let mut extent = match settings.payload {
            Payload::Copy => Extent::Whole,
            Payload::Reference => Extent::PositionOnly,
        };
        loop {
            let output = letter.to(topic, settings, extent);
            match (self.send(owner, &letter.casualty.record, &output).await, extent.smaller()) {
                (Err(SendError::TooLarge), Some(smaller)) => extent = smaller,
                (sent, _) => return sent,
            }
        }
    }

    async fn deliver_receipts(&self, receipts: Receipts, records: Vec<Record>) -> Delivered {
        let (settings, owner) = (&self.shared.settings, receipts.partition);
        let Some(assignment) = self.shared.assignment(owner) else { return Ok(None) };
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
            let send = || try_join_all(outputs.iter().map(|it| self.send(owner, together[0], it)));
            self.insist(owner, &topic, || "the outcome of a replay".into(), send).await?;
        }
        let ends = Vec::from_iter(
            receipts.lifted.iter().map(|&at| holds::end_of(settings, &records[at], assignment.log)),
        );
        if let Some(first) = ends.first() {
            let send = || try_join_all(ends.iter().map(|end| self.hold_producer.send(end)));
            self.insist(owner, &first.topic, || "the end of a hold".into(), send).await?;
        }
        // The scheduler drops it if the partition has left, which is when one of those gave up.
        Ok(Some(Confirmed::Receipts(receipts.into())))
    }
}
