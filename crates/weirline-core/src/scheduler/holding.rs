//! The `hold_key` policy: keeps a key's records behind its dead letters, and lets them go in order.
//!
//! A key's hold changes only as the record at the head of its lane is settled.

use std::sync::Arc;

use super::{Effect, PartitionId, Scheduler, Ticket};
use crate::evidence::Case;
use crate::holds::Verdict;
use crate::partition::{Slots, State};
use crate::window::Slot;
use crate::{
    Cause, Chunk, DeadLetterPolicy, Errand, FailureKind, Fault, HeldRecord, HoldReason, Time,
};

/// The class of a dead letter that has not failed, and only follows an earlier one of its key.
pub const HELD_KEY: &str = "HeldKey";

const FOLLOWS: (&str, &str) = (HELD_KEY, "it waits behind an earlier dead letter of its key");
const UNHELD: (&str, &str) = (
    "ReplayNeedsForce",
    "it does not hold its key, so later records may have run; force the replay to run it after them",
);

impl<C: Chunk> Scheduler<C> {
    /// Gives a new partition the holds that its earlier owners left, each with its key's hash.
    pub fn restore_holds(&mut self, id: PartitionId, mut held: Vec<(u64, HeldRecord)>) {
        if self.assigned(id).is_none() {
            return;
        }
        held.sort_unstable_by_key(|(_, record)| record.offset);
        let (holds, mut wanted) = (&mut self.partitions[id.index].holds, Vec::new());
        let held = held
            .iter()
            .filter_map(|&(hash, record)| Some((self.policy.ordering.lane(Some(hash))?, record)));
        held.clone().for_each(|(lane, record)| holds.insert(lane, record));
        held.for_each(|(lane, _)| drop(holds.review(lane, &mut wanted)));
        self.effects.extend((!wanted.is_empty()).then_some(Effect::Release(id, wanted)));
    }

    /// Settles a record whose hold and dead letter the broker has both acknowledged.
    pub fn hold_confirmed(&mut self, ticket: Ticket, held: HeldRecord, now: Time) {
        if self.is_in(ticket, State::Publishing) {
            self.update_hold(ticket.partition.index, ticket.slot, Change::Hold(held));
            self.dead_letter_confirmed(ticket, now);
        }
    }

    pub(super) fn host_of(&self, index: usize) -> usize {
        self.partitions[index].records.host.unwrap_or(index)
    }

    /// Whether a record is one that holds its key.
    pub(super) fn is_held(&self, index: usize, slot: Slot) -> bool {
        let (window, holds) =
            (&self.partitions[index].records.window, &self.partitions[self.host_of(index)].holds);
        holds.has_record(window[slot].lane, window.source_offset(slot))
    }

    /// Takes out of a new call the records that are not to run now. Says whether a held key is left.
    pub(super) fn divert(&mut self, index: usize, slots: &mut Slots) -> bool {
        let (mut shut, mut has_held_key) = (foldhash::HashSet::default(), false);
        slots.retain(|&slot| {
            let (verdict, records) =
                (self.verdict(index, slot), &mut self.partitions[index].records);
            let lane = records.window[slot].lane;
            let has_turn =
                !shut.contains(&lane) && (verdict == Verdict::Run || records.is_head(slot));
            if !has_turn || !matches!(verdict, Verdict::Run | Verdict::Wait | Verdict::Drop) {
                shut.extend(lane.map(Some));
            }
            if has_turn && matches!(verdict, Verdict::Run | Verdict::RunAlone) {
                has_held_key |= verdict == Verdict::RunAlone;
                return true;
            }
            records.window[slot].attempts -= 1;
            match has_turn {
                true => self.carry_out(verdict, index, slot),
                false => records.window[slot].state = State::Queued,
            }
            false
        });
        has_held_key
    }

    fn verdict(&self, index: usize, slot: Slot) -> Verdict {
        let window = &self.partitions[index].records.window;
        let comeback = window.comeback(slot);
        let strict = self.policy.dead_letter == DeadLetterPolicy::HoldKey
            && comeback.is_some_and(|it| !it.forced);
        let holds = &self.partitions[self.host_of(index)].holds;
        let is_full = || {
            self.partitions.iter().map(|(_, it)| it.holds.bytes()).sum::<usize>()
                >= self.policy.hold_memory
        };
        match holds.judge(
            window[slot].lane,
            window.source_offset(slot),
            comeback.map(|it| it.errand),
            strict,
        ) {
            Verdict::Follow if comeback.is_none() && !self.is_held(index, slot) && is_full() => {
                Verdict::Wait
            }
            verdict => verdict,
        }
    }

    fn carry_out(&mut self, verdict: Verdict, index: usize, slot: Slot) {
        let partition = &mut self.partitions[index];
        match verdict {
            Verdict::Run | Verdict::RunAlone => {}
            Verdict::Wait => partition.holds.add_waiting(partition.records.step_aside(slot), slot),
            Verdict::Lift => self.await_receipts(index, Slots::inline([slot])),
            Verdict::Drop => {
                self.update_hold(index, slot, Change::None);
                self.partitions[index].records.settle(slot);
            }
            Verdict::Follow | Verdict::Refuse => {
                let (class, why) = if verdict == Verdict::Follow { FOLLOWS } else { UNHELD };
                let fault = Fault {
                    class: Some(class.into()),
                    ..Fault::new(FailureKind::Reject, Cause::Answer, why)
                };
                partition.records.window[slot].case = Some(Case::new(Arc::new(fault)).into());
                let mut casualty = self.casualty(index, slot);
                casualty.hold = (verdict == Verdict::Follow).then_some(HoldReason::Follows);
                self.publish(self.ticket(index, slot), casualty);
            }
        }
    }

    /// For a record at the head of its lane, just before it is settled.
    pub(super) fn update_hold(&mut self, index: usize, slot: Slot, change: Change) {
        let window = &self.partitions[index].records.window;
        let Some(lane) = window[slot].lane else { return };
        let (offset, comeback, host) =
            (window.source_offset(slot), window.comeback(slot), self.host_of(index));
        let (host, mut wanted) = (&mut self.partitions[host], Vec::new());
        match change {
            Change::Hold(record) => host.holds.insert(lane, record),
            Change::Lift => host.holds.remove(lane, offset),
            Change::None => {}
        }
        if comeback.is_some_and(|it| it.errand == Errand::Release) {
            host.holds.has_come(lane, offset);
        }
        let waiting = host.holds.review(lane, &mut wanted);
        host.records.step_in(lane, waiting);
        self.effects.extend((!wanted.is_empty()).then_some(Effect::Release(host.id, wanted)));
    }
}

/// What a record that is being settled does to its key's hold.
#[derive(Clone, Copy)]
pub(super) enum Change {
    Hold(HeldRecord),
    Lift,
    None,
}
