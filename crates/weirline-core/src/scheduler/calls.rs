//! Starting and ending calls to the handler.

use std::hint::black_box;

use super::{Effect, PartitionId, Scheduler};
use crate::evidence::Mark;
use crate::partition::{Slots, Source};
use crate::{Chunk, Fault, Time};

/// One call to the handler. It must be finished exactly once; a second answer is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallId {
    index: usize,
    number: u64,
}

impl CallId {
    /// A number below the concurrency limit that no other running call has.
    pub fn index(self) -> usize {
        self.index
    }
}

#[derive(Default)]
pub(super) struct Call {
    pub(super) partition: PartitionId,
    /// Empty when no call is using this place.
    pub(super) slots: Slots,
    pub(super) mark: Mark,
    pub(super) started_at: Time,
    cut_off: bool,
    pub(super) is_retry: bool,
}

/// The running calls. Places are reused, so that a call allocates nothing.
#[derive(Default)]
pub(super) struct Calls {
    places: Vec<Call>,
    free: Vec<usize>,
    retries: usize,
    /// No running call is overdue before this time.
    check_at: Time,
}

impl Calls {
    pub(super) fn started_at(&self, place: u32) -> Time {
        self.places[place as usize].started_at
    }

    pub(super) fn cut_off(&mut self, place: u32) {
        (self.places[place as usize].cut_off, self.check_at) = (true, Time::ZERO);
    }

    pub(super) fn cut_off_all_of(&mut self, partition: PartitionId) {
        self.places.iter_mut().for_each(|call| call.cut_off |= call.partition == partition);
        self.check_at = Time::ZERO;
    }

    #[inline]
    fn free_place(&mut self) -> usize {
        if self.free.is_empty() {
            self.free.push(self.places.len());
            self.places.push(Call::default());
        }
        self.free[self.free.len() - 1]
    }
}

impl<C: Chunk> Scheduler<C> {
    /// Whether [`Self::start_call`] is worth trying.
    pub fn has_work(&self, now: Time) -> bool {
        now < self.member_until && self.turns.has_next()
    }

    /// Starts a call, and appends its records, all of one partition and in offset order.
    pub fn start_call(
        &mut self,
        now: Time,
        records: &mut impl Extend<C::Record>,
    ) -> Option<CallId> {
        if now >= self.member_until {
            return None;
        }
        loop {
            let (index, line) = self.turns.next()?;
            let partition = &mut self.partitions[index];
            let may_start = self.turns.confirm(&mut partition.seat, line)
                && partition.wants_call()
                && partition.held_until(&self.policy).is_none_or(|until| until <= now);
            let call = may_start.then(|| self.start_in(index, now, records)).flatten();
            self.reconsider(index, now);
            if call.is_some() {
                return call;
            }
        }
    }

    fn start_in(
        &mut self,
        index: usize,
        now: Time,
        records: &mut impl Extend<C::Record>,
    ) -> Option<CallId> {
        if let Some(host) = self.partitions[index].records.host {
            self.open_guest(index, host);
        }
        let partition = &mut self.partitions[index];
        let is_probe = partition.breaker.next_probe().is_some();
        // Records that keep failing prove nothing as probes, and may not fill every slot.
        let retries_yield = partition.retries_yield_until.is_some();
        partition.retries_yield_until.take_if(|until| *until <= now);
        let sources =
            if is_probe || retries_yield || self.calls.retries > self.policy.concurrency / 2 {
                [Source::Ready, Source::Unopened, Source::Retries]
            } else {
                [Source::Retries, Source::Ready, Source::Unopened]
            };
        let place = self.calls.free_place();
        let call = &mut self.calls.places[place];
        call.mark = self.judge.call_starts();
        partition.records.fill(place as u32, sources, self.policy.batch_records, &mut call.slots);
        let window = &partition.records.window;
        call.is_retry = window[*call.slots.first()?].case.is_some();
        (call.partition, call.started_at) = (partition.id, now);
        call.cut_off = false;
        records.extend(call.slots.iter().map(|&slot| window.record(slot, window[slot].attempts)));

        self.calls.free.pop();
        self.calls.retries += usize::from(call.is_retry);
        self.turns.call_started(&mut partition.seat);
        if is_probe {
            partition.breaker.probing(now, &self.policy.retry, &mut self.rng);
        }
        Some(CallId { index: place, number: call.mark.call })
    }

    /// Reads what finishing these calls will read, a step at a time for all of them, so that the
    /// processor waits for their cache misses together instead of one after another.
    pub fn warm(&self, calls: impl Iterator<Item = CallId> + Clone) {
        let heads = calls.filter_map(|id| {
            let call = &self.calls.places[id.index];
            Some((&self.assigned(call.partition)?.records, *call.slots.first()?))
        });
        heads.clone().for_each(|(_, slot)| _ = black_box(slot));
        heads.clone().for_each(|(records, slot)| _ = black_box(records.window.offset(slot)));
        heads.for_each(|(records, slot)| _ = black_box(records.is_head(slot)));
    }

    /// Ends a call. A success gives how many of its records were skipped rather than applied. A
    /// batch that failed is taken to have applied none.
    pub fn finish_call(&mut self, id: CallId, outcome: Result<usize, Box<Fault>>, now: Time) {
        let call = &mut self.calls.places[id.index];
        if call.mark.call != id.number || call.slots.is_empty() {
            return;
        }
        self.calls.retries -= usize::from(call.is_retry);
        let owner = call.partition;
        let partition = self.partitions.get_mut(owner.index).filter(|found| found.id == owner);
        let still_assigned = partition.is_some();
        self.turns.call_ended(partition.map(|partition| &mut partition.seat));
        if still_assigned {
            match outcome {
                Ok(skipped) => self.call_succeeded(id.index, skipped, now),
                Err(fault) => {
                    let call = std::mem::take(&mut self.calls.places[id.index]);
                    self.call_failed(&call, *fault, now);
                }
            }
            self.reconsider(owner.index, now);
        }
        self.calls.places[id.index].slots.clear();
        self.calls.free.push(id.index);
    }

    fn call_succeeded(&mut self, place: usize, skipped: usize, now: Time) {
        let call = &self.calls.places[place];
        let partition = &mut self.partitions[call.partition.index];
        if partition.records.host.is_some() {
            self.effects.push(partition.await_receipts(&call.slots));
        } else {
            for some in call.slots.chunks(64) {
                // As in `warm`: a batch's lanes have left the cache while it ran.
                if some.len() > 1 {
                    some.iter().for_each(|&slot| _ = black_box(partition.records.is_head(slot)));
                }
                some.iter().for_each(|&slot| partition.records.settle(slot));
            }
            partition.records.shrink(self.spare_slots);
        }
        let applied = (call.slots.len() - skipped) as u64;
        partition.applied += applied;
        partition.progress_at = now;
        self.totals.applied += applied;
        self.totals.skipped += skipped as u64;
        if applied == 0 {
            // The sink was not asked, so this says nothing about it.
            return partition.breaker.refund(now);
        }

        let partition_is_back = partition.breaker.succeeded();
        if self.judge.call_succeeded(call.mark) | partition_is_back {
            self.end_outage(now);
        }
        self.earn_tokens(applied);
    }

    fn end_outage(&mut self, now: Time) {
        if std::mem::take(&mut self.sink_down) {
            self.effects.push(Effect::SinkUp);
        }
        for index in self.partitions.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            let partition = &mut self.partitions[index];
            if partition.breaker.next_probe().is_none() {
                partition.records.forgive();
            }
            self.reconsider(index, now);
        }
    }

    /// The calls to cancel: timed out, evicted, or of a partition that is gone. Each stays
    /// listed until it is finished.
    pub fn overdue(&mut self, now: Time) -> Vec<CallId> {
        if now < self.calls.check_at {
            return Vec::new();
        }
        let mut overdue = Vec::new();
        self.calls.check_at = now + self.policy.timeout;
        for (index, call) in self.calls.places.iter().enumerate() {
            if call.slots.is_empty() {
                continue;
            }
            let deadline = if call.cut_off { now } else { call.started_at + self.policy.timeout };
            self.calls.check_at = self.calls.check_at.min(deadline);
            if deadline <= now {
                overdue.push(CallId { index, number: call.mark.call });
            }
        }
        overdue
    }
}
