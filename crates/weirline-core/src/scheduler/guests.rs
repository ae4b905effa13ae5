//! Guests: partitions of private topics, whose records run in the lanes of a source partition.
//!
//! A guest has offsets and a commit of its own. A record of its that has run is settled only once
//! a receipt for it is confirmed, and keeps its lane until then.

use super::holding::Change;
use super::{Assigned, Effect, PartitionId, Scheduler};
use crate::partition::{Slots, State};
use crate::{Checkpoint, Chunk, Time};

/// Names the records of a call, whose receipts are on their way.
#[derive(Debug)]
pub struct Receipts {
    /// The assignment that the records belong to.
    pub partition: PartitionId,
    /// The positions of those that hold their keys, and are to do so no longer.
    pub lifted: Vec<usize>,
    slots: Slots,
}

impl<C: Chunk> Scheduler<C> {
    /// Takes on a partition whose records never run beside those of the same key in `host`.
    pub fn assign_guest(
        &mut self,
        host: PartitionId,
        start: Checkpoint,
        now: Time,
    ) -> Option<PartitionId> {
        self.assigned(host)?;
        let id = self.assign(start, now);
        self.partitions[id.index].records.host = Some(host.index);
        self.share_rate();
        Some(id)
    }

    pub(super) fn await_receipts(&mut self, index: usize, slots: Slots) {
        let lifted = (0..slots.len()).filter(|&at| self.is_held(index, slots[at])).collect();
        let partition = &mut self.partitions[index];
        partition.receipts += 1;
        let window = &mut partition.records.window;
        slots.iter().for_each(|&slot| window[slot].state = State::Publishing);
        let records =
            slots.iter().map(|&slot| window.record(slot, window[slot].attempts)).collect();
        self.effects
            .push(Effect::Receipts(Receipts { partition: partition.id, lifted, slots }, records));
    }

    /// Settles records whose receipts the broker has acknowledged.
    pub fn receipts_confirmed(&mut self, receipts: Receipts, now: Time) {
        if self.assigned(receipts.partition).is_some() {
            for &at in &receipts.lifted {
                self.update_hold(receipts.partition.index, receipts.slots[at], Change::Lift);
            }
        }
        let spare_slots = self.spare_slots;
        self.change(receipts.partition, now, |partition| {
            partition.receipts -= 1;
            receipts.slots.iter().for_each(|&slot| partition.records.settle(slot));
            partition.records.shrink(spare_slots);
        });
    }

    /// A partition that is assigned, and all that share its lanes.
    pub(super) fn family(&self, id: PartitionId) -> Vec<PartitionId> {
        let host_of = |member: &Assigned<C>| member.records.host.unwrap_or(member.id.index);
        let host = self.assigned(id).map(host_of);
        let all = self.partitions.iter().map(|(_, partition)| partition);
        all.filter(|member| Some(host_of(member)) == host).map(|member| member.id).collect()
    }

    #[cold]
    pub(super) fn open_guest(&mut self, index: usize, host: usize) {
        let (guest, host) = self.partitions.get2_mut(index, host).expect("they leave together");
        guest.records.open_as_guest(index, &mut host.records, self.policy.batch_records);
    }

    #[cold]
    pub(super) fn pass_turns(&mut self, index: usize, now: Time) {
        for (to, lane) in std::mem::take(&mut self.partitions[index].records.passes) {
            self.partitions[to].records.take_turn(lane);
            self.reconsider(to, now);
        }
    }
}
