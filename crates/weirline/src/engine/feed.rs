//! Reads one partition's queue in the client, and posts it to the partition's actor in chunks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam::sync::Unparker;
use rdkafka::Offset;
use rdkafka::error::RDKafkaErrorCode;
use weirline_core::{Load, Time, Valve};

use super::assignment::Assignment;
use super::gaps::OutOfRange;
use super::mailbox::{BYTES_PER_RECORD, Mail};
use super::partition_actor::PartitionMessage;
use super::shared::Shared;
use crate::chunk::{Chunk, ChunkWriter};
use crate::headers;
use crate::kafka::offsets::NO_EPOCH;
use crate::kafka::properties::CLIENT_BYTES_PER_RECORD;
use crate::kafka::raw::{Message, Queue};
use crate::kafka::returns::Returns;
use crate::kafka::{Consumer, TopicPartition};
use crate::replay::Origin;
use crate::settings::FOREVER;
use crate::time::now_ms;
use crate::{Error, Replay};

/// Large enough to spread the cost of a hand-over, small enough to free memory in fine steps.
pub(super) const CHUNK_BYTES: usize = 512 << 10;
/// Each wait for a retry costs a fetch, so records that fall due close together share one.
const SHORTEST_WAIT: Duration = Duration::from_millis(200);
const STALE_PER_READ: usize = 1024;

/// Why a partition can be read no further.
pub(crate) enum Halt {
    OutOfRange(OutOfRange),
    Unreadable(Error),
}

pub(crate) struct Feed {
    pub(crate) assignment: Arc<Assignment>,
    pub(crate) valve: Valve,
    /// The lowest offset not yet posted.
    pub(crate) next: i64,
    pub(crate) halted: bool,
    /// The client has not been asked yet whether the log up to `next` is still the same.
    pub(crate) unverified: bool,
    /// The record at `next`, of a retry topic, is not due before this time. All that the client
    /// gives meanwhile is dropped, and fetched again after a seek.
    pub(crate) due_at: Option<Time>,
    pub(crate) unpinned_at: Time,
    queue: Queue,
    returns: Arc<Returns>,
    /// The queue may hold something.
    has_arrivals: Arc<AtomicBool>,
    /// The mean size in the last read.
    pub(crate) record_bytes: Option<usize>,
    leader_epoch: i32,
}

impl Feed {
    pub(crate) fn open(
        consumer: &Arc<Consumer>,
        assignment: Arc<Assignment>,
        poll_loop: Unparker,
        returns: Arc<Returns>,
    ) -> Result<Self, Error> {
        let has_arrivals = Arc::new(AtomicBool::new(true));
        let (flag, spent) = (has_arrivals.clone(), returns.clone());
        let on_arrival = Box::new(move || {
            flag.store(true, Ordering::Release);
            poll_loop.unpark();
            spent.collect();
        });
        let mut queue = Queue::split(consumer, &assignment.name, on_arrival).ok_or_else(|| {
            Error::Kafka(format!("the client has no queue for {}", assignment.name))
        })?;
        // The queue outlives an assignment, and an error left in it does not go stale by itself.
        while !queue.read(STALE_PER_READ).is_empty() {}
        Ok(Self {
            next: assignment.start,
            unverified: assignment.leader_epoch_before(assignment.start) != NO_EPOCH,
            assignment,
            valve: Valve::default(),
            halted: false,
            due_at: None,
            unpinned_at: Time::ZERO,
            queue,
            returns,
            has_arrivals,
            record_bytes: None,
            leader_epoch: NO_EPOCH,
        })
    }

    pub(crate) fn should_pause(&self) -> bool {
        self.valve.is_paused() || self.needs_seek() || self.assignment.awaits_commit()
    }

    fn needs_seek(&self) -> bool {
        self.unverified || self.due_at.is_some()
    }

    /// Ends the wait for a record that is due by now.
    pub(crate) fn wake_if_due(&mut self, now: Time) {
        if self.due_at.take_if(|due_at| *due_at <= now).is_some() {
            self.unverified = true;
            self.assignment.offsets.lock().moved_at = now;
            self.assignment.awaits_delay.store(false, Ordering::Relaxed);
        }
    }

    pub(crate) fn position(&self) -> (&TopicPartition, Offset, i32) {
        let assignment = &self.assignment;
        (&assignment.name, Offset::Offset(self.next), assignment.leader_epoch_before(self.next))
    }

    pub(crate) fn has_arrivals(&self) -> bool {
        !self.halted && self.has_arrivals.load(Ordering::Acquire)
    }

    /// Whether the scheduler is down to its last chunk, with more to be had.
    pub(crate) fn runs_low(&self) -> bool {
        self.has_arrivals() && self.assignment.mailbox.gauge.unopened() <= 1
    }

    /// Without what the client has queued, which takes a lock to find out.
    pub(crate) fn load(&self) -> Load {
        let gauge = &self.assignment.mailbox.gauge;
        Load {
            held: gauge.held.load(Ordering::Relaxed),
            queued: 0,
            record: 0,
            unopened: gauge.unopened(),
            opened: gauge.opened.load(Ordering::Relaxed),
            has_backlog: self.assignment.offsets.lock().end > self.next,
            paused_by_operator: self.assignment.paused_by_operator.load(Ordering::Relaxed),
        }
    }

    /// `guess` is the size of its records if none has been read yet.
    pub(crate) fn whole_load(&self, guess: usize) -> Load {
        let count = if self.has_arrivals() { self.queue.len() } else { 0 };
        let record = self.record_bytes.unwrap_or(guess) + CLIENT_BYTES_PER_RECORD;
        Load { queued: count * record, record, ..self.load() }
    }

    /// Reads one chunk of about `allowance` bytes at most, if it can, and gives its size.
    pub(crate) fn read(
        &mut self,
        shared: &Shared,
        allowance: usize,
        now: Time,
    ) -> Result<Option<usize>, Halt> {
        let mailbox = &self.assignment.mailbox;
        if allowance == 0 || mailbox.queue.is_full() {
            return Ok(None);
        }
        let fit = |bytes| allowance.min(CHUNK_BYTES) / (bytes + BYTES_PER_RECORD);
        let most = self.record_bytes.map_or(0, fit).max(1);
        self.has_arrivals.store(false, Ordering::SeqCst);
        let is_stale = self.needs_seek();
        let most = if is_stale { STALE_PER_READ } else { most };
        let messages = self.queue.read(most);
        if messages.len() == most {
            self.has_arrivals.store(true, Ordering::Relaxed);
        }
        if is_stale {
            return Ok(Some(0));
        }

        let size = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
        let records = messages.iter().filter(|message| message.error().is_none());
        let bytes = records
            .map(|message| size(message.key()) + size(message.value()) + message.headers().len())
            .sum();
        let mut copy = Copy {
            shared,
            assignment: &self.assignment,
            writer: ChunkWriter::with_capacity(messages.len(), bytes),
            is_guest: self.assignment.is_guest(),
            replays: Vec::new(),
            wait: None,
            next: self.next,
            leader_epoch: &mut self.leader_epoch,
        };
        let outcome = messages.iter().try_for_each(|message| copy.take(message));
        self.returns.hand_back(messages);
        let Copy { writer, replays, next, wait, .. } = copy;
        if let Some(wait) = wait {
            self.due_at = Some(now + wait.max(SHORTEST_WAIT));
            self.assignment.awaits_delay.store(true, Ordering::Relaxed);
        }

        if next > self.next {
            self.next = next;
            self.valve.was_read(now);
            let name = &self.assignment.source;
            let chunk = writer.finish(name.topic.clone(), name.partition).map(|chunk| {
                self.record_bytes = Some(chunk.data.len() / chunk.entries.len());
                mailbox.hold(Chunk { tenure: self.assignment.tenure.clone(), replays, ..chunk })
            });
            let posted = mailbox.queue.push(Mail { chunk, fetched_to: next });
            assert!(posted.is_ok(), "only the poll loop fills a mailbox");
            // It fails only if the partition is being handed over.
            let _ = self.assignment.actor.cast(PartitionMessage::Collect);
        }
        self.halted = outcome.is_err();
        outcome.map(|()| Some(bytes))
    }
}

/// One read on its way into a chunk.
struct Copy<'a> {
    shared: &'a Shared,
    assignment: &'a Arc<Assignment>,
    writer: ChunkWriter,
    is_guest: bool,
    replays: Vec<Arc<Replay>>,
    /// How long until the record at `next` is due. Nothing is taken once this is set.
    wait: Option<Duration>,
    next: i64,
    leader_epoch: &'a mut i32,
}

impl Copy<'_> {
    fn take(&mut self, message: &Message) -> Result<(), Halt> {
        if self.wait.is_some() {
            return Ok(());
        }
        if let Some(code) = message.error() {
            return self.take_error(code, message);
        }
        // The client repeats a record when it pauses itself for a rebalance in mid-read.
        let offset = message.offset();
        if offset < self.next {
            return Ok(());
        }
        if message.leader_epoch() != *self.leader_epoch {
            *self.leader_epoch = message.leader_epoch();
            self.assignment.note_leader_epoch(offset, *self.leader_epoch);
        }
        if self.is_guest {
            self.take_replay(message)?;
        } else {
            let (key, value) = (message.key(), message.value());
            self.writer.push(offset, message.timestamp(), key, value, message.headers());
        }
        self.next = offset + i64::from(self.wait.is_none());
        Ok(())
    }

    /// Puts a record of a private topic back as it was in its source.
    fn take_replay(&mut self, message: &Message) -> Result<(), Halt> {
        let at = || self.assignment.name.at(message.offset());
        let mut headers = Vec::from_iter(headers::decode(message.headers()));
        let origin = Origin::take_from(&mut headers).map_err(|later| {
            let error = format!("{} is of format {later}, which needs a later release", at());
            Halt::Unreadable(Error::Kafka(error))
        })?;
        let Some(origin) = origin.filter(|origin| origin.group == self.shared.settings.group)
        else {
            tracing::debug!("{} is no replay of this group's, and is passed over", at());
            return Ok(());
        };
        let left = origin.retry.map(|retry| retry.due_at.saturating_sub(now_ms()));
        if let Some(left @ 1..) = left {
            self.wait = Some(Duration::from_millis(left as u64).min(FOREVER));
            return Ok(());
        }
        let (key, value) = (message.key(), message.value());
        self.writer.push(origin.offset, origin.timestamp, key, value, &headers::encode(headers));
        let is_in_order = self.shared.settings.holds_keys() && key.is_some();
        self.replays.push(Replay::new(origin, message.offset(), is_in_order).into());
        Ok(())
    }

    #[cold]
    fn take_error(&mut self, code: RDKafkaErrorCode, message: &Message) -> Result<(), Halt> {
        use RDKafkaErrorCode::*;
        let reason = || String::from_utf8_lossy(message.value().unwrap_or_default()).into_owned();
        match code {
            // Passes transaction markers and compacted tails, which no record would.
            PartitionEOF => self.next = self.next.max(message.offset()),
            AutoOffsetReset => {
                let (assignment, wanted) = (self.assignment.clone(), self.next);
                return Err(Halt::OutOfRange(OutOfRange { assignment, wanted, reason: reason() }));
            }
            // The client would skip the batch, or fetch it for ever.
            BadMessage
            | BadCompression
            | NotImplemented
            | InvalidMessage
            | TopicAuthorizationFailed => {
                let (at, reason) = (self.assignment.name.at(self.next), reason());
                let error = format!("cannot read {at}, and will not skip it: {reason}");
                return Err(Halt::Unreadable(Error::Kafka(error)));
            }
            _ => tracing::debug!("{} will be fetched again: {}", self.assignment.name, reason()),
        }
        Ok(())
    }
}
