//! The engine's central state machine: what runs next, and what may be committed.

mod calls;
mod dead_letters;
mod failures;
mod guests;
mod holding;
mod report;

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

pub use calls::CallId;
pub use dead_letters::{Casualty, EvictError, Ticket};
pub use guests::Receipts;
pub use holding::HELD_KEY;
pub use report::{Blocker, PartitionReport, Totals};

use crate::breaker::Breaker;
use crate::evidence::Judge;
use crate::holds::Holds;
use crate::pace::Pace;
use crate::partition::Partition;
use crate::tuner::Tuner;
use crate::turns::{Seat, Turns};
use crate::{Checkpoint, Chunk, Fault, Policy, Time};

/// Over all partitions.
const SPARE_SLOTS: usize = 100_000;
/// Each dead letter on its way takes memory outside the budget.
const MOST_PUBLISHING: usize = 512;

/// One assignment of a partition. Events that carry the id of an ended assignment are dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PartitionId {
    epoch: u64,
    index: usize,
}

/// Something that the driver must do.
#[derive(Debug)]
pub enum Effect<R> {
    /// Publish a dead letter, then call [`Scheduler::dead_letter_confirmed`]. If it is to
    /// [hold](Casualty::hold) its key, store that first, and call [`Scheduler::hold_confirmed`].
    DeadLetter(Ticket, Casualty<R>),
    /// Publish that a guest's records have run, or that held ones are held no longer, then call
    /// [`Scheduler::receipts_confirmed`].
    Receipts(Receipts, Vec<R>),
    /// Have the held records that are [kept at](crate::HeldRecord::kept_at) these places come back
    /// through a guest, in order, as [releases](crate::Errand::Release).
    Release(PartitionId, Vec<i64>),
    /// Call [`Scheduler::wake`] at this time. It replaces the partition's earlier request.
    WakeAt(PartitionId, Time),
    /// A draining partition has nothing in flight any more.
    Drained(PartitionId),
    /// The sink has gone down, with this failure.
    SinkDown(Arc<Fault>),
    /// The sink is back.
    SinkUp,
    /// A bad record has stopped its partition.
    Blocked(Casualty<R>),
    /// Stop: a record is bad, and the policy is to stop.
    BadRecord(Casualty<R>),
    /// Stop: the handler cannot go on.
    Fatal(Casualty<R>),
}

/// A partition, and its standing with the scheduler.
struct Assigned<C> {
    id: PartitionId,
    records: Partition<C>,
    holds: Holds,
    seat: Seat,
    breaker: Breaker,
    paused: bool,
    draining: bool,
    /// A batch that is not full waits until this time.
    gather_until: Option<Time>,
    /// After a failed retry, other records go first: once, and for as long as it took.
    retries_yield_until: Option<Time>,
    wake_at: Option<Time>,
    progress_at: Time,
    parked: usize,
    publishing: usize,
    /// Calls whose receipts are not confirmed yet.
    receipts: usize,
    applied: u64,
    dead_lettered: u64,
}

/// Decides for all partitions of one group member.
///
/// After any call that takes `&mut self`, the driver carries out [`Self::take_effects`], and
/// calls [`Self::start_calls`] while [`Self::has_work`].
pub struct Scheduler<C: Chunk> {
    policy: Policy,
    partitions: Slab<Assigned<C>>,
    epochs: u64,
    /// How many records' worth of bookkeeping a partition may keep when it has none open.
    spare_slots: usize,
    turns: Turns,
    tuner: Option<Tuner>,
    pace: Option<Pace>,
    /// How many source partitions the group has.
    group_partitions: usize,
    calls: calls::Calls,
    judge: Judge,
    tokens: u64,
    parked: VecDeque<Ticket>,
    /// Records that were named in a batch, and that no success has paid for yet.
    suspects: VecDeque<Ticket>,
    sink_down: bool,
    member_until: Time,
    totals: Totals,
    rng: fastrand::Rng,
    effects: Vec<Effect<C::Record>>,
}

impl<C: Chunk> Scheduler<C> {
    /// A scheduler with no partitions. `seed` drives the jitter.
    pub fn new(policy: Policy, seed: u64) -> Self {
        let tuner = policy.tunes_concurrency.then(|| Tuner::new(policy.concurrency));
        Self {
            policy,
            partitions: Slab::new(),
            epochs: 0,
            spare_slots: 0,
            turns: Turns::new(tuner.as_ref().map_or(policy.concurrency, |tuner| tuner.limit)),
            tuner,
            pace: policy.rate_limit.map(Pace::new),
            group_partitions: 0,
            calls: calls::Calls::default(),
            judge: Judge::default(),
            tokens: policy.burst,
            parked: VecDeque::new(),
            suspects: VecDeque::new(),
            sink_down: false,
            member_until: Time::MAX,
            totals: Totals::default(),
            rng: fastrand::Rng::with_seed(seed),
            effects: Vec::new(),
        }
    }

    /// Takes on a partition from its last commit.
    pub fn assign(&mut self, start: Checkpoint, now: Time) -> PartitionId {
        self.epochs += 1;
        self.turns.add_partition();
        self.spare_slots = SPARE_SLOTS / (self.partitions.len() + 1);
        let vacant = self.partitions.vacant_entry();
        let id = PartitionId { epoch: self.epochs, index: vacant.key() };
        vacant.insert(Assigned {
            id,
            records: Partition::new(self.policy.ordering, start),
            holds: Holds::default(),
            seat: Seat::default(),
            breaker: Breaker::default(),
            paused: false,
            draining: false,
            gather_until: None,
            retries_yield_until: None,
            wake_at: None,
            progress_at: now,
            parked: 0,
            publishing: 0,
            receipts: 0,
            applied: 0,
            dead_lettered: 0,
        });
        self.share_rate();
        id
    }

    /// Says how many source partitions the whole group has, for this member's share of the rate.
    /// A topic cannot lose any, so a lower count is ignored.
    pub fn set_group_partitions(&mut self, count: usize) {
        self.group_partitions = count.max(self.group_partitions);
        self.share_rate();
    }

    fn share_rate(&mut self) {
        if let Some(pace) = &mut self.pace {
            let owned = self.partitions.iter().filter(|(_, it)| it.records.host.is_none()).count();
            pace.set_share(owned, self.group_partitions);
        }
    }

    /// Adds fetched records, all of which come after those added before.
    pub fn admit(&mut self, id: PartitionId, chunk: C, now: Time) {
        let batch_wait = self.policy.batch_wait;
        self.change(id, now, |partition| {
            if partition.records.window.unsettled() == 0 {
                partition.progress_at = now;
            }
            if !batch_wait.is_zero() && !partition.records.has_candidates() {
                partition.gather_until = Some(now + batch_wait);
            }
            partition.records.window.admit(chunk);
        });
    }

    /// Notes that no record below `offset` is still to come, so that the commit can pass holes.
    pub fn skip_to(&mut self, id: PartitionId, offset: i64, now: Time) {
        self.change(id, now, |partition| partition.records.window.skip_to(offset));
    }

    /// Ends the waits that are over.
    pub fn wake(&mut self, id: PartitionId, now: Time) {
        self.change(id, now, |partition| {
            partition.wake_at = None;
            partition.records.release_due(now);
        });
    }

    /// Frees chunks that only a few slow records keep alive.
    pub fn unpin(&mut self, id: PartitionId, now: Time) {
        self.change(id, now, |partition| partition.records.window.unpin());
    }

    /// Tries the bad records that have stopped a partition again.
    pub fn unblock(&mut self, id: PartitionId, now: Time) {
        self.change(id, now, |partition| partition.records.unblock());
    }

    /// Holds or releases a partition. Calls that are running go on.
    pub fn set_paused(&mut self, id: PartitionId, paused: bool, now: Time) {
        self.change(id, now, |partition| (partition.paused, partition.progress_at) = (paused, now));
    }

    /// Starts no new work in a partition. [`Effect::Drained`] follows when none is in flight.
    pub fn drain(&mut self, id: PartitionId, now: Time) {
        self.change(id, now, |partition| {
            // One that met a bad record under the stop policy still finishes what came before it.
            if !partition.records.is_closing() {
                partition.records.close_at(i64::MIN);
            }
            partition.draining = true;
        });
    }

    /// Forgets a partition, with all that share its lanes. Their running calls become
    /// [overdue](Self::overdue).
    pub fn remove(&mut self, id: PartitionId) {
        for id in self.family(id) {
            let partition = self.partitions.remove(id.index);
            self.turns.remove_partition(id.index, &partition.seat);
            self.calls.cut_off_all_of(id);
        }
        self.share_rate();
        // Its timer may have been the one that ends the wait for the rate limit.
        if let Some((pace, (_, other))) = self.pace.as_ref().zip(self.partitions.iter().next()) {
            self.effects
                .push(Effect::WakeAt(other.id, pace.until.min(other.wake_at.unwrap_or(Time::MAX))));
        }
    }

    /// Starts no call from `until` on, when the group may have given the partitions to another.
    pub fn set_member_until(&mut self, until: Time) {
        self.member_until = until;
    }

    /// What may be committed for a partition.
    pub fn checkpoint(&self, id: PartitionId) -> Option<Checkpoint> {
        Some(self.assigned(id)?.records.window.checkpoint())
    }

    /// What the driver must do, in order.
    pub fn take_effects(&mut self) -> Vec<Effect<C::Record>> {
        std::mem::take(&mut self.effects)
    }

    fn assigned(&self, id: PartitionId) -> Option<&Assigned<C>> {
        self.partitions.get(id.index).filter(|partition| partition.id == id)
    }

    fn change(&mut self, id: PartitionId, now: Time, change: impl FnOnce(&mut Assigned<C>)) {
        if self.assigned(id).is_some() {
            change(&mut self.partitions[id.index]);
            self.reconsider(id.index, now);
        }
    }

    /// Puts a partition that has changed in line for a slot, on a timer, or out of its drain.
    fn reconsider(&mut self, index: usize, now: Time) {
        if !self.partitions[index].records.passes.is_empty() {
            self.pass_turns(index, now);
        }
        let partition = &mut self.partitions[index];
        let mut wake_at = partition.records.next_due();
        if let Some(pace) = self.pace.as_ref().filter(|pace| pace.until > now) {
            wake_at = Some(wake_at.map_or(pace.until, |due| due.min(pace.until)));
        }
        let wants_call = partition.wants_call();
        if wants_call && partition.has_room(&self.policy) {
            match partition.held_until(&self.policy).filter(|&until| until > now) {
                Some(until) => wake_at = Some(wake_at.map_or(until, |due| due.min(until))),
                None => self.turns.enqueue(index, &mut partition.seat),
            }
        }
        if let Some(at) = wake_at.filter(|&at| partition.wake_at.is_none_or(|set| at < set)) {
            partition.wake_at = Some(at);
            self.effects.push(Effect::WakeAt(partition.id, at));
        }
        let in_flight = || partition.seat.running + partition.publishing + partition.receipts;
        if partition.draining && !wants_call && in_flight() == 0 {
            partition.draining = false;
            partition.records.close_at(i64::MIN);
            // A dead letter published after the last commit would be published again.
            self.parked.retain(|ticket| ticket.partition != partition.id);
            self.effects.push(Effect::Drained(partition.id));
        }
    }
}

impl<C: Chunk> Assigned<C> {
    #[inline]
    fn wants_call(&self) -> bool {
        !self.paused && self.publishing < MOST_PUBLISHING && self.records.has_candidates()
    }

    #[inline]
    fn has_room(&self, policy: &Policy) -> bool {
        self.seat.running < policy.partition_concurrency
    }

    /// The time before which no call starts: the next probe, or the end of gathering a batch.
    #[inline]
    fn held_until(&self, policy: &Policy) -> Option<Time> {
        let gathering = |_: &Time| self.records.candidates() < policy.batch_records;
        self.breaker.next_probe().max(self.gather_until.filter(gathering))
    }
}
