//! Starting and ending calls to the handler.

use std::hint::black_box;

use super::{Assigned, Effect, PartitionId, Scheduler};
use crate::evidence::Mark;
use crate::pace::Pace;
use crate::partition::{Slots, Source};
use crate::window::Slot;
use crate::{Cause, Chunk, DeadLetterPolicy, FailureKind, Fault, Time};

/// One call to the handler. It must be finished exactly once; a second answer is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    index: usize,
    number: u64,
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
    has_held_key: bool,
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
    fn running(&self, id: CallId) -> Option<&Call> {
        Some(&self.places[id.index]).filter(|it| it.mark.call == id.number && !it.slots.is_empty())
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
    /// Whether [`Self::start_calls`] is worth trying.
    pub fn has_work(&self, now: Time) -> bool {
        self.may_start_calls(now) && self.turns.has_next()
    }

    #[inline]
    fn may_start_calls(&self, now: Time) -> bool {
        now < self.member_until && self.pace.as_ref().is_none_or(|pace| now >= pace.until)
    }

    /// Starts up to `most` calls, each on some [records](Self::records).
    pub fn start_calls(&mut self, mut most: usize, now: Time, mut started: impl FnMut(CallId)) {
        while most > 0
            && self.may_start_calls(now)
            && let Some((index, line)) = self.turns.next()
        {
            let turn = self.turns.take_turn(&mut self.partitions[index].seat, line);
            for _ in 0..turn.min(most) {
                let partition = &self.partitions[index];
                let may_start = self.may_start_calls(now)
                    && partition.wants_call()
                    && partition.has_room(&self.policy)
                    && partition.held_until(&self.policy).is_none_or(|until| until <= now);
                let Some(call) = may_start.then(|| self.start_in(index, now)).flatten() else {
                    break;
                };
                started(call);
                most -= 1;
            }
            self.reconsider(index, now);
        }
    }

    #[inline]
    fn start_in(&mut self, index: usize, now: Time) -> Option<CallId> {
        if let Some(host) = self.partitions[index].records.host {
            self.open_guest(index, host);
        }
        let partition = &mut self.partitions[index];
        let is_probe = partition.breaker.next_probe().is_some();
        // Records that keep failing prove nothing as probes, and may not fill every slot.
        let retries_yield = partition.retries_yield_until.is_some();
        partition.retries_yield_until.take_if(|until| *until <= now);
        let sources = if is_probe || retries_yield || self.calls.retries > self.turns.limit() / 2 {
            [Source::Suspects, Source::Ready, Source::Unopened, Source::Retries]
        } else {
            [Source::Retries, Source::Suspects, Source::Ready, Source::Unopened]
        };
        let place = self.calls.free_place();
        let call = &mut self.calls.places[place];
        call.mark = self.judge.call_starts();
        let largest = self.pace.as_ref().map_or(usize::MAX, Pace::largest_batch);
        let limit = self.policy.batch_records.min(largest);
        partition.records.fill(place as u32, sources, limit, &mut call.slots);
        let Assigned { records: own, holds, .. } = &*partition;
        let meets_hold =
            holds.keys() > 0 && call.slots.iter().any(|&slot| holds.has(own.window[slot].lane));
        call.has_held_key = false;
        if meets_hold || own.host.is_some() {
            let mut slots = std::mem::take(&mut call.slots);
            self.calls.places[place].has_held_key = self.divert(index, &mut slots);
            self.calls.places[place].slots = slots;
        }
        let (partition, call) = (&mut self.partitions[index], &mut self.calls.places[place]);
        call.is_retry = partition.records.has_failed(*call.slots.first()?);
        (call.partition, call.started_at) = (partition.id, now);
        call.cut_off = false;

        self.pace.iter_mut().for_each(|pace| pace.charge(call.slots.len(), now));
        self.calls.free.pop();
        self.calls.retries += usize::from(call.is_retry);
        self.turns.call_started(&mut partition.seat);
        if is_probe {
            partition.breaker.probing(now, &self.policy.retry, &mut self.rng);
        }
        Some(CallId { index: place, number: call.mark.call })
    }

    /// The records of a call that has just started: all of one partition, and in offset order.
    #[inline]
    pub fn records(&self, call: CallId) -> impl ExactSizeIterator<Item = C::Record> {
        let call = &self.calls.places[call.index];
        let window = &self.partitions[call.partition.index].records.window;
        call.slots.iter().map(|&slot| window.record(slot, window[slot].attempts))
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
        heads.for_each(|(records, slot)| records.warm(slot));
    }

    /// Ends a call, and gives its assignment and its start, unless it had ended already. A success
    /// tells how many of its records were skipped rather than applied. A batch that failed is taken
    /// to have applied none.
    pub fn finish_call(
        &mut self,
        id: CallId,
        outcome: Result<usize, Box<Fault>>,
        now: Time,
    ) -> Option<(PartitionId, Time)> {
        let &Call { partition, started_at, is_retry, .. } = self.calls.running(id)?;
        self.totals.retries += u64::from(is_retry);
        if self.pace.is_some() || self.tuner.is_some() {
            self.regulate(id.index, &outcome, now);
        }
        self.end_call(id, now, |this| match outcome {
            Ok(skipped) => this.call_succeeded(id.index, skipped, now),
            Err(fault) => {
                let call = std::mem::take(&mut this.calls.places[id.index]);
                this.call_failed(&call, *fault, now);
            }
        });
        Some((partition, started_at))
    }

    /// Ends a call that the handler was never given. It counts as no attempt.
    pub fn take_back(&mut self, id: CallId, now: Time) {
        self.end_call(id, now, |this| {
            let call = std::mem::take(&mut this.calls.places[id.index]);
            this.refund(call.partition.index, &call.slots);
            this.partitions[call.partition.index].breaker.refund(now);
            if !this.put_back_if_evicted(&call) {
                this.put_back(&call, None);
            }
        });
    }

    /// Takes records out of a call before the handler is given it: the `suspects`, which are then
    /// tried alone, and those that would wait for them. It counts as no attempt of theirs.
    ///
    /// Positions are in rising order. Gives those that were taken out, or changes nothing if the
    /// call cannot go on without them.
    pub fn leave_out(&mut self, id: CallId, suspects: &[usize], now: Time) -> Option<Vec<usize>> {
        let call = self.calls.running(id).filter(|call| !call.cut_off)?;
        let (index, window) =
            (call.partition.index, &self.assigned(call.partition)?.records.window);
        let stops_all = matches!(
            self.policy.dead_letter,
            DeadLetterPolicy::PausePartition | DeadLetterPolicy::Stop
        );
        let (mut shut, mut named) = (foldhash::HashSet::default(), suspects.iter().peekable());
        let (mut positions, mut left_out, mut kept) = (Vec::new(), Vec::new(), Slots::new());
        for (position, &slot) in call.slots.iter().enumerate() {
            let (lane, is_suspect) = (window[slot].lane, named.next_if_eq(&&position).is_some());
            shut.extend(lane.filter(|_| is_suspect));
            let waits = lane.is_some_and(|lane| shut.contains(&lane))
                || (stops_all && !left_out.is_empty());
            if is_suspect || waits {
                positions.push(position);
                left_out.push(slot);
            } else {
                kept.push(slot);
            }
        }
        if kept.is_empty() {
            return None;
        }
        let all = std::mem::replace(&mut self.calls.places[id.index].slots, kept);
        suspects.iter().for_each(|&position| self.suspect(index, all[position]));
        let records = &mut self.partitions[index].records;
        left_out.iter().for_each(|&slot| records.put_back(slot, None));
        self.refund(index, &left_out);
        self.reconsider(index, now);
        Some(positions)
    }

    /// Undoes what starting a call charged to records that the handler was not given.
    fn refund(&mut self, index: usize, slots: &[Slot]) {
        let window = &mut self.partitions[index].records.window;
        slots.iter().for_each(|&slot| window[slot].attempts -= 1);
        self.pace.iter_mut().for_each(|pace| pace.refund(slots.len()));
    }

    /// Frees a call's slot. `decide` deals with its records, if they are still this member's.
    #[inline]
    fn end_call(&mut self, id: CallId, now: Time, decide: impl FnOnce(&mut Self)) {
        let Some(&Call { partition: owner, is_retry, .. }) = self.calls.running(id) else { return };
        self.calls.retries -= usize::from(is_retry);
        let partition = self.partitions.get_mut(owner.index).filter(|found| found.id == owner);
        let still_assigned = partition.is_some();
        self.turns.call_ended(partition.map(|partition| &mut partition.seat));
        if still_assigned {
            decide(self);
            self.reconsider(owner.index, now);
        }
        self.calls.places[id.index].slots.clear();
        self.calls.free.push(id.index);
    }

    /// Tells the rate limit and the search for the sink's limit how a call has ended.
    fn regulate(&mut self, place: usize, outcome: &Result<usize, Box<Fault>>, now: Time) {
        let (call, running) = (&self.calls.places[place], self.turns.running());
        let unsent = match outcome {
            Ok(skipped) => *skipped,
            Err(fault) if fault.cause == Cause::Screened => call.slots.len(),
            Err(_) => 0,
        };
        self.pace.iter_mut().for_each(|pace| pace.refund(unsent));
        let Some(tuner) = self.tuner.as_mut().filter(|_| unsent < call.slots.len()) else { return };
        match outcome {
            Ok(_) => tuner.succeeded(call.started_at, running, now),
            Err(fault)
                if fault.kind == FailureKind::Unavailable || fault.cause == Cause::Timeout =>
            {
                tuner.overloaded(running - 1, now);
            }
            Err(_) => {}
        }
        self.turns.set_limit(tuner.limit);
    }

    #[inline]
    fn call_succeeded(&mut self, place: usize, skipped: usize, now: Time) {
        let call = &self.calls.places[place];
        let index = call.partition.index;
        let partition = &mut self.partitions[index];
        if partition.records.host.is_some() || call.has_held_key {
            self.await_receipts(index, call.slots.clone());
        } else {
            for some in call.slots.chunks(64) {
                // As in `warm`: a batch's lanes have left the cache while it ran.
                if some.len() > 1 {
                    some.iter().for_each(|&slot| partition.records.warm(slot));
                }
                some.iter().for_each(|&slot| partition.records.settle(slot));
            }
            partition.records.shrink(self.spare_slots);
        }
        let (partition, call) = (&mut self.partitions[index], &self.calls.places[place]);
        let applied = (call.slots.len() - skipped) as u64;
        partition.applied += applied;
        partition.progress_at = now;
        self.totals.applied += applied;
        self.totals.skipped += skipped as u64;
        if applied == 0 {
            // The sink was not asked, so this says nothing about it.
            return partition.breaker.refund(now);
        }

        self.totals.applied_at = Some(now);
        let partition_is_back = partition.breaker.succeeded();
        if self.judge.call_succeeded(call.mark) || (partition_is_back && self.sink_down) {
            self.end_outage(now);
        } else if partition_is_back {
            partition.records.forgive();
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
