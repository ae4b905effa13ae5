//! The way of a bad record: a token, a dead letter, and only then its confirmation settles it.

use std::sync::Arc;

use super::{Effect, PartitionId, Scheduler};
use crate::partition::State;
use crate::window::Slot;
use crate::{Cause, Chunk, DeadLetterPolicy, FailureKind, HoldReason, Time};

/// Names a record whose dead letter is on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// The assignment that the record belongs to.
    pub partition: PartitionId,
    pub(super) slot: Slot,
    offset: i64,
}

/// A record that the engine has given up on, and why.
#[derive(Debug)]
pub struct Casualty<R> {
    /// The record, as of its last attempt.
    pub record: R,
    /// The sort of failure.
    pub class: Arc<str>,
    /// The last failure, in words.
    pub message: Arc<str>,
    /// An attempt was cut off, so the record may have been applied.
    pub outcome_unknown: bool,
    /// It failed validation.
    pub is_invalid: bool,
    /// It has only run out of retries, so it may yet succeed later.
    pub is_exhausted: bool,
    /// Set if it is to hold its key.
    pub hold: Option<HoldReason>,
}

/// Why a record cannot be evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EvictError {
    /// It is settled, not yet taken up, or in another member's partition.
    #[error("the engine is not working on that record; its status names those that block")]
    NotInHand,
    /// Its turn has not come, so it cannot be what is stuck.
    #[error("that record only waits behind an earlier one of its key; evict that one")]
    Queued,
    /// The stop policy has no dead-letter topic.
    #[error("the dead-letter policy is \"stop\", so there is no topic to evict it to")]
    NoDeadLetters,
}

impl<C: Chunk> Scheduler<C> {
    /// Settles a record whose dead letter the broker has acknowledged.
    pub fn dead_letter_confirmed(&mut self, ticket: Ticket, now: Time) {
        if self.settle_published(ticket, now) {
            self.totals.dead_lettered += 1;
            self.partitions[ticket.partition.index].dead_lettered += 1;
        }
    }

    /// Settles a record that the broker has acknowledged in a retry topic instead.
    pub fn retry_confirmed(&mut self, ticket: Ticket, now: Time) {
        self.totals.postponed += u64::from(self.settle_published(ticket, now));
    }

    fn settle_published(&mut self, ticket: Ticket, now: Time) -> bool {
        let is_awaited = self.is_in(ticket, State::Publishing);
        if is_awaited {
            self.change(ticket.partition, now, |partition| {
                partition.publishing -= 1;
                partition.progress_at = now;
                partition.records.settle(ticket.slot);
            });
        }
        is_awaited
    }

    /// Permits `count` more dead letters, beyond what successes have paid for.
    pub fn allow_dead_letters(&mut self, count: u64) {
        self.tokens = self.tokens.saturating_add(count);
        self.publish_parked();
    }

    /// Tries the bad records that wait for a token again, as after a change of the rules.
    pub fn retry_parked(&mut self, now: Time) {
        for ticket in std::mem::take(&mut self.parked) {
            if self.is_in(ticket, State::Parked) {
                self.change(ticket.partition, now, |partition| {
                    partition.parked -= 1;
                    partition.records.put_back(ticket.slot, None);
                });
            }
        }
    }

    /// Dead-letters a stuck record, free of charge. A running call is cut off first.
    pub fn evict(&mut self, id: PartitionId, offset: i64, now: Time) -> Result<(), EvictError> {
        if self.policy.dead_letter == DeadLetterPolicy::Stop {
            return Err(EvictError::NoDeadLetters);
        }
        let records = &self.assigned(id).ok_or(EvictError::NotInHand)?.records;
        let slot = records.window.slots().find(|&slot| records.window.offset(slot) == offset);
        let slot = slot.ok_or(EvictError::NotInHand)?;
        if matches!(records.window[slot].state, State::Queued | State::Aside)
            || !records.is_head(slot)
        {
            return Err(EvictError::Queued);
        }
        match records.window[slot].state {
            State::Publishing => {}
            State::Halted => return Err(EvictError::NotInHand),
            State::Running(place) => {
                self.partitions[id.index].records.window[slot].evicted = true;
                self.calls.cut_off(place);
            }
            state => {
                self.partitions[id.index].parked -= usize::from(state == State::Parked);
                self.publish_evicted(id.index, slot);
            }
        }
        self.reconsider(id.index, now);
        Ok(())
    }

    /// The record keeps its lane shut meanwhile: after a crash it might yet succeed.
    pub(super) fn give_up(&mut self, index: usize, slot: Slot) {
        let ticket = self.ticket(index, slot);
        let partition = &mut self.partitions[index];
        match self.policy.dead_letter {
            // A guest's record has been paid for once.
            _ if partition.records.host.is_some() => {
                self.publish(ticket, self.casualty(index, slot));
            }
            DeadLetterPolicy::Continue | DeadLetterPolicy::HoldKey
                if partition.records.window[slot].is_paid_for =>
            {
                self.publish(ticket, self.casualty(index, slot));
            }
            DeadLetterPolicy::Continue | DeadLetterPolicy::HoldKey => {
                partition.records.window[slot].state = State::Parked;
                partition.parked += 1;
                self.parked.push_back(ticket);
                self.publish_parked();
            }
            DeadLetterPolicy::PausePartition => {
                partition.records.block_at(slot);
                self.effects.push(Effect::Blocked(self.casualty(index, slot)));
            }
            DeadLetterPolicy::Stop => {
                partition.records.window[slot].state = State::Halted;
                partition.records.close_at(ticket.offset);
                self.effects.push(Effect::BadRecord(self.casualty(index, slot)));
            }
        }
    }

    /// Has a record of a batch tried alone. A large batch can hold more bad records than the bucket
    /// has tokens, so its successes pay for them ahead, as they would have one by one.
    pub(super) fn suspect(&mut self, index: usize, slot: Slot) {
        self.partitions[index].records.window[slot].batch_limit = 1;
        while self.suspects.front().is_some_and(|&oldest| !self.may_need_token(oldest)) {
            self.suspects.pop_front();
        }
        if self.policy.burst > 0 {
            self.suspects.push_back(self.ticket(index, slot));
        }
    }

    fn may_need_token(&self, ticket: Ticket) -> bool {
        self.state_of(ticket).is_some_and(|state| state != State::Publishing)
    }

    pub(super) fn earn_tokens(&mut self, mut applied: u64) {
        while applied > 0
            && let Some(ticket) = self.suspects.pop_front()
        {
            if !self.may_need_token(ticket) {
                continue;
            }
            applied -= 1;
            if self.is_in(ticket, State::Parked) {
                self.tokens += 1;
                self.publish_parked();
            } else {
                self.partitions[ticket.partition.index].records.window[ticket.slot].is_paid_for =
                    true;
            }
        }
        // An operator's allowance may have filled the bucket past its brim.
        self.tokens += applied.min(self.policy.burst.saturating_sub(self.tokens));
        if !self.parked.is_empty() {
            self.publish_parked();
        }
    }

    fn publish_parked(&mut self) {
        while self.tokens > 0
            && let Some(ticket) = self.parked.pop_front()
        {
            if self.is_in(ticket, State::Parked) {
                self.tokens -= 1;
                self.partitions[ticket.partition.index].parked -= 1;
                self.publish(ticket, self.casualty(ticket.partition.index, ticket.slot));
            }
        }
    }

    pub(super) fn publish_evicted(&mut self, index: usize, slot: Slot) {
        self.partitions[index].records.withdraw(slot);
        let mut casualty = self.casualty(index, slot);
        (casualty.class, casualty.is_exhausted) = ("Evicted".into(), false);
        casualty.message = format!("evicted by an operator; {}", casualty.message).into();
        self.publish(self.ticket(index, slot), casualty);
    }

    pub(super) fn publish(&mut self, ticket: Ticket, casualty: Casualty<C::Record>) {
        let partition = &mut self.partitions[ticket.partition.index];
        partition.records.window[ticket.slot].state = State::Publishing;
        partition.publishing += 1;
        self.effects.push(Effect::DeadLetter(ticket, casualty));
    }

    pub(super) fn casualty(&self, index: usize, slot: Slot) -> Casualty<C::Record> {
        let window = &self.partitions[index].records.window;
        let case = window[slot].case.as_ref();
        let holds =
            self.policy.dead_letter == DeadLetterPolicy::HoldKey && window[slot].lane.is_some();
        Casualty {
            hold: holds.then_some(HoldReason::Failed),
            record: window.record(slot, window[slot].attempts),
            class: case.map_or_else(Arc::default, |case| case.fault.class_or_default()),
            message: case.map_or_else(|| "it had not failed".into(), |c| c.fault.message.clone()),
            is_exhausted: case.is_some_and(|case| case.fault.kind == FailureKind::Retry),
            is_invalid: case.is_some_and(|case| case.fault.cause == Cause::Screened),
            outcome_unknown: case.is_some_and(|case| case.outcome_unknown),
        }
    }

    pub(super) fn ticket(&self, index: usize, slot: Slot) -> Ticket {
        let partition = &self.partitions[index];
        Ticket { partition: partition.id, slot, offset: partition.records.window.offset(slot) }
    }

    pub(super) fn is_in(&self, ticket: Ticket, state: State) -> bool {
        self.state_of(ticket) == Some(state)
    }

    fn state_of(&self, ticket: Ticket) -> Option<State> {
        let window = &self.assigned(ticket.partition)?.records.window;
        window.holds(ticket.slot, ticket.offset).then(|| window[ticket.slot].state)
    }
}
