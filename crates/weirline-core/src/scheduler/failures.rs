//! What follows from a failed call: a wait, a smaller batch, a dead letter or a stop.

use std::sync::Arc;

use super::calls::Call;
use super::{Assigned, Effect, Scheduler};
use crate::breaker::Breaker;
use crate::evidence::Case;
use crate::partition::State;
use crate::{Cause, Chunk, FailureKind, Fault, Time};

impl<C: Chunk> Scheduler<C> {
    pub(super) fn call_failed(&mut self, call: &Call, fault: Fault, now: Time) {
        let fault = Arc::new(fault);
        let index = call.partition.index;
        self.totals.failed_calls += 1;
        if call.is_retry {
            self.partitions[index].retries_yield_until =
                Some(now + now.saturating_sub(call.started_at));
        }
        for &slot in &call.slots {
            let case = &mut self.partitions[index].records.window[slot].case;
            let case = case.get_or_insert_with(|| Box::new(Case::new(fault.clone())));
            case.fault = fault.clone();
            case.outcome_unknown |= fault.cause == Cause::Timeout;
        }
        if self.put_back_if_evicted(call) {
            return;
        }
        match (fault.kind, &call.slots[..]) {
            (FailureKind::Unavailable, _) => self.wait_for_sink(call, &fault, now),
            (FailureKind::Fatal, _) => self.halt(call),
            (FailureKind::Reject, &[slot]) => {
                self.partitions[index].breaker.refund(now);
                self.give_up(index, slot);
            }
            (FailureKind::Retry, &[_]) => self.retry_or_give_up(call, &fault, now),
            (FailureKind::Reject | FailureKind::Retry, _) => self.split(call, &fault, now),
        }
        let breaker_open = self.partitions[index].breaker.is_probing();
        let is_outage = breaker_open || self.judge.sees_outage();
        if is_outage && fault.kind != FailureKind::Reject && !self.sink_down {
            self.sink_down = true;
            self.effects.push(Effect::SinkDown(fault));
        }
    }

    /// If an operator has evicted any of a call's records, publishes those and frees the rest.
    pub(super) fn put_back_if_evicted(&mut self, call: &Call) -> bool {
        let index = call.partition.index;
        let window = &self.partitions[index].records.window;
        let evicted: Vec<_> = call.slots.iter().filter(|&&slot| window[slot].evicted).collect();
        if !evicted.is_empty() {
            self.put_back(call, None);
            evicted.iter().for_each(|&&slot| self.publish_evicted(index, slot));
        }
        !evicted.is_empty()
    }

    pub(super) fn put_back(&mut self, call: &Call, due: Option<Time>) {
        for &slot in &call.slots {
            self.partitions[call.partition.index].records.put_back(slot, due);
        }
    }

    /// One time for the whole call, so that a batch comes back as a batch.
    fn next_attempt_at(&mut self, call: &Call, fault: &Fault, now: Time) -> Time {
        let window = &mut self.partitions[call.partition.index].records.window;
        let mut fewest_waits = u32::MAX;
        for &slot in &call.slots {
            let case = window[slot].case();
            case.waits = case.waits.saturating_add(1);
            fewest_waits = fewest_waits.min(case.waits);
        }
        now + self.policy.retry.wait_after(fewest_waits, &mut self.rng).max(fault.delay)
    }

    fn wait_for_sink(&mut self, call: &Call, fault: &Fault, now: Time) {
        let partition = &mut self.partitions[call.partition.index];
        let mut first_time = false;
        for &slot in &call.slots {
            let case = partition.records.window[slot].case();
            first_time |= !case.refused;
            case.excuse();
        }
        let gap = Breaker::gap(1, &self.policy.retry, &mut self.rng);
        partition.breaker.refused(first_time, now + gap.max(fault.delay));
        let due = self.next_attempt_at(call, fault, now);
        self.put_back(call, Some(due));
    }

    fn retry_or_give_up(&mut self, call: &Call, fault: &Fault, now: Time) {
        let (index, slot) = (call.partition.index, call.slots[0]);
        let case = self.partitions[index].records.window[slot].case();
        let alone = !case.has_evidence() && self.has_one_thing_to_try();
        let case = self.partitions[index].records.window[slot].case();
        if self.judge.convicts(case, call.mark, now, &self.policy.retry, alone) {
            return self.give_up(index, slot);
        }
        // The last attempt is made at the deadline, not a whole backoff after it.
        let deadline = case.deadline(&self.policy.retry).filter(|&deadline| deadline > now);
        let latest = deadline.map_or(Time::MAX, |deadline| deadline.max(now + fault.delay));
        let due = self.next_attempt_at(call, fault, now).min(latest);
        self.put_back(call, Some(due));
    }

    fn has_one_thing_to_try(&self) -> bool {
        let sum = |count: fn(&Assigned<C>) -> usize| {
            self.partitions.iter().map(|(_, partition)| count(partition)).sum::<usize>()
        };
        sum(|partition| partition.records.independent())
            <= 1 + sum(|partition| partition.parked + partition.publishing)
    }

    /// Narrows a failed batch down to the records at fault. Only one that fails alone is judged.
    fn split(&mut self, call: &Call, fault: &Fault, now: Time) {
        let mut named = false;
        for &slot in fault.culprits.iter().filter_map(|&position| call.slots.get(position)) {
            self.suspect(call.partition.index, slot);
            named = true;
        }
        let window = &mut self.partitions[call.partition.index].records.window;
        let mut may_be_the_sink = fault.kind == FailureKind::Retry && fault.cause != Cause::Panic;
        for &slot in &call.slots {
            if named && window[slot].batch_limit > 1 {
                continue;
            }
            window[slot].batch_limit = if named { 1 } else { call.slots.len().div_ceil(2) as u32 };
            if fault.kind == FailureKind::Retry {
                let is_first = slot == call.slots[0];
                may_be_the_sink &= !self.judge.suspect(window[slot].case(), call.mark, is_first);
            }
        }
        let waits = may_be_the_sink || !fault.delay.is_zero();
        let due = waits.then(|| self.next_attempt_at(call, fault, now));
        self.put_back(call, due);
    }

    fn halt(&mut self, call: &Call) {
        let index = call.partition.index;
        for &slot in &call.slots {
            self.partitions[index].records.window[slot].state = State::Halted;
        }
        for (_, partition) in &mut self.partitions {
            partition.records.close_at(i64::MIN);
        }
        self.effects.push(Effect::Fatal(self.casualty(index, call.slots[0])));
    }
}
