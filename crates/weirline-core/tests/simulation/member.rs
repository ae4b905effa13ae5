//! One process: the real scheduler, driven as the library drives it.

use std::collections::{BTreeMap, BTreeSet};

use weirline_core::{
    CallId, Cause, Checkpoint, DeadLetterPolicy, Effect, FailureKind, Fault, PartitionId, Policy,
    Scheduler, Ticket, Time,
};
use weirline_testkit::Call;

use crate::log::{Fetched, Id, Nature, Record};
use crate::oracle::{Oracle, Start};
use crate::world::{Event, Task, World, ms};

pub(crate) struct Owned {
    pub(crate) id: PartitionId,
    start: Checkpoint,
    next_fetch: usize,
    /// Settled by this assignment, as far as it knows.
    settled: BTreeSet<usize>,
    /// Those of them whose outputs it has committed.
    sent: BTreeSet<usize>,
    /// Given up on, and not settled yet.
    pub(crate) condemned: BTreeSet<usize>,
    /// Those of them that have stopped the partition.
    pub(crate) blocking: BTreeSet<usize>,
    unconfirmed: usize,
    pub(crate) paused: bool,
    pub(crate) draining: bool,
    drained: bool,
}

struct InFlight {
    id: CallId,
    owner: PartitionId,
    records: Vec<Id>,
    start: Start,
    deadline: Time,
    watched: Call,
}

pub(crate) struct Member {
    pub(crate) scheduler: Scheduler<Fetched>,
    pub(crate) oracle: Oracle,
    pub(crate) owned: BTreeMap<usize, Owned>,
    calls: Vec<InFlight>,
    /// Started, and left waiting behind a call that blocks its thread.
    unbegun: Vec<CallId>,
    /// Counts this member's restarts, so that events of an earlier life are dropped.
    pub(crate) life: u32,
    /// Set while it is cut off from the group.
    pub(crate) lease_ends: Option<Time>,
    pub(crate) stopping: bool,
}

impl Member {
    pub(crate) fn new(policy: Policy, seed: u64, life: u32) -> Self {
        Self {
            scheduler: Scheduler::new(policy, seed),
            oracle: Oracle::new(policy),
            owned: BTreeMap::new(),
            calls: Vec::new(),
            unbegun: Vec::new(),
            life,
            lease_ends: None,
            stopping: false,
        }
    }

    fn partition_of(&self, id: PartitionId) -> Option<usize> {
        self.owned.iter().find(|(_, owned)| owned.id == id).map(|(&partition, _)| partition)
    }

    pub(crate) fn is_at_rest(&self) -> bool {
        self.calls.is_empty() && self.unbegun.is_empty()
    }
}

fn covers(checkpoint: &Checkpoint, offset: i64) -> bool {
    offset < checkpoint.offset || checkpoint.done.iter().any(|done| done.contains(&offset))
}

impl World {
    pub(crate) fn perform(&mut self, who: usize, task: Task) {
        let now = self.now;
        match task {
            Task::Fetch(id) => self.fetch(who, id),
            Task::Answer(call, outcome) => self.finish(who, call, outcome),
            Task::Watchdog => {}
            Task::Wake(id) => self.members[who].scheduler.wake(id, now),
            Task::Publish(ticket, record) => self.publish(who, ticket, record),
            Task::Confirm(ticket, record) => {
                let member = &mut self.members[who];
                if let Some(partition) = member.partition_of(ticket.partition) {
                    let owned = member.owned.get_mut(&partition).expect("just found");
                    owned.settled.insert(record.index);
                    owned.condemned.remove(&record.index);
                    owned.unconfirmed -= 1;
                }
                // To the scheduler a retry topic differs only in what it counts.
                if self.rng.u8(..4) == 0 {
                    self.tally.count("postponed");
                    return member.scheduler.retry_confirmed(ticket, now);
                }
                member.scheduler.dead_letter_confirmed(ticket, now);
            }
            Task::ConfirmReceipts(receipts, records) => {
                let member = &mut self.members[who];
                if let Some(partition) = member.partition_of(receipts.partition) {
                    let owned = member.owned.get_mut(&partition).expect("just found");
                    owned.settled.extend(records.iter().map(|id| id.index));
                    owned.unconfirmed -= 1;
                    records
                        .iter()
                        .for_each(|id| self.log[partition].records[id.index].settled = true);
                }
                member.scheduler.receipts_confirmed(receipts, now);
            }
            Task::Commit(id) => {
                if let Some(partition) = self.members[who].partition_of(id) {
                    self.commit(who, partition);
                    self.members[who].scheduler.unpin(id, now);
                    self.later(who, 20..400, Task::Commit(id));
                }
            }
            Task::Release(id) => {
                if let Some(partition) = self.members[who].partition_of(id) {
                    self.family(partition).into_iter().for_each(|each| self.commit(who, each));
                    self.drop_partition(who, partition);
                }
            }
        }
    }

    pub(crate) fn assign(&mut self, who: usize, partition: usize) {
        let is_guest = self.is_guest(partition);
        let (log, member) = (&self.log[partition], &mut self.members[who]);
        let start =
            Checkpoint::from_commit(log.commit.0, log.commit.1.as_bytes()).expect("our own");
        self.tally.count_if("skipped by metadata", !start.done.is_empty());
        let id = if is_guest {
            let host = member.owned[&0].id;
            member.scheduler.assign_guest(host, start.clone(), self.now).expect("it has a host")
        } else {
            member.scheduler.assign(start.clone(), self.now)
        };
        let (next_fetch, settled, condemned) =
            (log.index_from(start.offset), BTreeSet::new(), BTreeSet::new());
        let owned = Owned {
            id,
            start,
            next_fetch,
            settled,
            condemned,
            blocking: BTreeSet::new(),
            sent: BTreeSet::new(),
            unconfirmed: 0,
            paused: false,
            draining: false,
            drained: false,
        };
        member.owned.insert(partition, owned);
        self.later(who, 0..20, Task::Fetch(id));
        self.later(who, 20..400, Task::Commit(id));
    }

    pub(crate) fn hand_over(&mut self, who: usize, partition: usize) {
        for partition in self.family(partition) {
            let member = &mut self.members[who];
            let owned = member.owned.get_mut(&partition).expect("it is owned");
            if !std::mem::replace(&mut owned.draining, true) {
                let id = owned.id;
                member.scheduler.drain(id, self.now);
                self.later(who, 0..1500, Task::Release(id));
            }
        }
    }

    pub(crate) fn drop_partition(&mut self, who: usize, partition: usize) {
        for partition in self.family(partition) {
            let member = &mut self.members[who];
            let Some(owned) = member.owned.remove(&partition) else { return };
            member.scheduler.remove(owned.id);
            member.oracle.forget(partition);
            if member.lease_ends.is_none() {
                self.schedule(0..50, Event::Assign(partition));
            }
        }
    }

    fn fetch(&mut self, who: usize, id: PartitionId) {
        let member = &mut self.members[who];
        let Some(partition) = member.partition_of(id) else { return };
        let (log, owned) =
            (&self.log[partition], member.owned.get_mut(&partition).expect("just found"));
        let indices = owned.next_fetch..log.produced.min(owned.next_fetch + self.rng.usize(1..40));
        let record = |index: usize| {
            (Id { partition, index }, log.records[index].offset, log.records[index].key)
        };
        let records: Vec<_> = indices.map(record).collect();
        owned.next_fetch += records.len();
        let pause = if records.is_empty() { 50..150 } else { 0..20 };
        if !records.is_empty() {
            member.scheduler.admit(id, Fetched { records, memory: self.memory.clone() }, self.now);
        }
        if owned.next_fetch == log.records.len() {
            return member.scheduler.skip_to(id, log.end, self.now);
        }
        self.later(who, pause, Task::Fetch(id));
    }

    fn commit(&mut self, who: usize, partition: usize) {
        let member = &self.members[who];
        let (log, owned) = (&mut self.log[partition], &member.owned[&partition]);
        let checkpoint = member.scheduler.checkpoint(owned.id).expect("it is assigned");
        let last =
            checkpoint.done.iter().chain(&owned.start.done).map(|done| done.end).max().unwrap_or(0);
        let first = log.index_from(owned.start.offset.max(log.commit.0.min(checkpoint.offset)));
        let end = owned.next_fetch.max(log.index_from(last));
        for (index, record) in log.records[..end].iter().enumerate().skip(first) {
            let offset = record.offset;
            let is_done = owned.settled.contains(&index) || covers(&owned.start, offset);
            assert_eq!(
                covers(&checkpoint, offset),
                is_done,
                "{checkpoint:?} is wrong about {offset}"
            );
        }
        if member.lease_ends.is_some() || self.now < self.weather.commits_fail_until {
            return self.tally.count("failed commit");
        }
        match self.transacts {
            true => self.transact(who, partition, &checkpoint),
            false => log.commit = (checkpoint.offset, checkpoint.metadata(self.metadata_limit)),
        }
    }

    fn transact(&mut self, who: usize, partition: usize, checkpoint: &Checkpoint) {
        let log = &mut self.log[partition];
        let owned = self.members[who].owned.get_mut(&partition).expect("it is owned");
        let read = |(offset, metadata): &(i64, String)| {
            Checkpoint::from_commit(*offset, metadata.as_bytes()).expect("our own")
        };
        let Some(part) = checkpoint.within(&read(&log.commit), self.metadata_limit) else { return };
        log.commit = (part.offset, part.metadata(self.metadata_limit));
        for &index in &owned.settled {
            let record = &mut log.records[index];
            if part.covers(record.offset) && owned.sent.insert(index) {
                assert!(!std::mem::replace(&mut record.has_output, true), "an output was doubled");
                assert!(
                    log.records[index].ahead.is_none_or(|ahead| log.records[ahead].has_output),
                    "an output passed another"
                );
            }
        }
        let stored = read(&log.commit);
        let is_described = |record: &Record| record.has_output == covers(&stored, record.offset);
        assert!(log.records.iter().all(is_described), "a commit does not describe its outputs");
        self.tally.count_if("output held back", owned.sent.len() < owned.settled.len());
    }

    fn publish(&mut self, who: usize, ticket: Ticket, record: Id) {
        if self.members[who].partition_of(ticket.partition).is_none() {
            return;
        }
        let is_shaky = self.now < self.weather.acks_lost_until;
        if !is_shaky || self.rng.bool() {
            self.log[record.partition].records[record.index].settled = true;
            self.checker.dead_letter(self.place(record));
            if !is_shaky || self.rng.bool() {
                return self.later(
                    who,
                    if is_shaky { 0..3000 } else { 0..10 },
                    Task::Confirm(ticket, record),
                );
            }
            self.tally.count("lost ack");
        }
        self.later(who, 10..500, Task::Publish(ticket, record));
    }

    /// Does all that the scheduler asks for, then checks that it is still safe.
    pub(crate) fn settle_down(&mut self, who: usize) {
        for call in std::mem::take(&mut self.members[who].unbegun) {
            self.tally.count("taken back");
            self.members[who].scheduler.take_back(call, self.now);
        }
        for call in self.members[who].scheduler.overdue(self.now) {
            self.carry_out_effects(who);
            self.tally.count("timeout");
            self.finish(who, call, Err(Fault::new(FailureKind::Retry, Cause::Timeout, "cut off")));
        }
        self.carry_out_effects(who);
        while self.members[who].scheduler.has_work(self.now) {
            let (most, mut calls) = (self.rng.usize(1..5), Vec::new());
            self.members[who].scheduler.start_calls(most, self.now, |call| calls.push(call));
            for call in calls {
                if self.takes_back && self.rng.u8(..) < 8 {
                    self.members[who].unbegun.push(call);
                    self.later(who, 1..20, Task::Watchdog);
                } else {
                    self.start(who, call);
                }
            }
            self.carry_out_effects(who);
        }
        let member = &self.members[who];
        let running = member.calls.len() + member.unbegun.len();
        assert!(running <= self.policy.concurrency, "too many calls");
        assert_eq!(member.scheduler.running(), running, "a slot has leaked");
        for call in &member.calls {
            assert!(call.deadline > self.now, "a call has outlived its timeout");
            assert!(member.partition_of(call.owner).is_some(), "a call has outlived its partition");
        }
        for (&partition, owned) in &member.owned {
            let report = member.scheduler.report(owned.id, self.now).expect("it is assigned");
            assert!(report.position <= self.log[partition].safe_offset(), "the prefix is not safe");
            assert!(report.running <= self.policy.partition_concurrency, "too many in a partition");
            self.tally.count_if("parked", report.parked > 0);
        }
    }

    fn carry_out_effects(&mut self, who: usize) {
        for effect in self.members[who].scheduler.take_effects() {
            let is_free = matches!(&effect, Effect::DeadLetter(_, bad) if self.is_guest(bad.record.partition));
            let member = &mut self.members[who];
            match effect {
                Effect::Receipts(receipts, records) => {
                    let owned = member.owned.get_mut(&records[0].partition).expect("it is owned");
                    owned.unconfirmed += 1;
                    self.tally.count("receipt");
                    let wait =
                        if self.now < self.weather.acks_lost_until { 0..3000 } else { 0..10 };
                    self.later(who, wait, Task::ConfirmReceipts(receipts, records));
                }
                Effect::DeadLetter(ticket, casualty) => {
                    let owned =
                        member.owned.get_mut(&casualty.record.partition).expect("it is owned");
                    owned.condemned.insert(casualty.record.index);
                    owned.blocking.remove(&casualty.record.index);
                    owned.unconfirmed += 1;
                    let may_pass = self.policy.dead_letter == DeadLetterPolicy::Continue || is_free;
                    assert!(may_pass || &*casualty.class == "Evicted", "a bad record was passed");
                    self.tally.count(member.oracle.gives_up(&casualty, !is_free));
                    self.later(who, 0..10, Task::Publish(ticket, casualty.record));
                }
                Effect::Blocked(casualty) => {
                    let owned =
                        member.owned.get_mut(&casualty.record.partition).expect("it is owned");
                    owned.blocking.insert(casualty.record.index);
                    member.oracle.gives_up(&casualty, false);
                    self.tally.count("blocked");
                }
                Effect::WakeAt(id, at) => {
                    let wait = at.saturating_sub(self.now).as_millis() as u64;
                    self.later(who, wait.max(1)..wait + 3, Task::Wake(id));
                }
                Effect::Drained(id) => {
                    assert!(
                        member.calls.iter().all(|call| call.owner != id),
                        "drained with calls running"
                    );
                    let partition = member.partition_of(id).expect("it is owned");
                    let owned = member.owned.get_mut(&partition).expect("just found");
                    assert_eq!(owned.unconfirmed, 0, "drained with a dead letter unconfirmed");
                    owned.drained = true;
                    let owned = &self.members[who].owned;
                    if self.family(partition).iter().all(|each| owned[each].drained) {
                        self.later(who, 0..5, Task::Release(id));
                    }
                }
                Effect::BadRecord(casualty) | Effect::Fatal(casualty) => {
                    // Someone mends the handler, and starts the process again.
                    self.log[casualty.record.partition].records[casualty.record.index].nature =
                        Nature::Good;
                    self.stop(who);
                    self.carry_out_effects(who);
                }
                Effect::Release(..) => unreachable!("no key is held"),
                Effect::SinkDown(_) | Effect::SinkUp => {}
            }
        }
    }

    /// Gives the records that reach the handler. Rules can change, so a good one may be suspected.
    fn screen(&mut self, who: usize, id: CallId) -> Vec<Id> {
        let Member { scheduler, oracle, .. } = &mut self.members[who];
        let mut records = Vec::from_iter(scheduler.records(id));
        if self.takes_back && self.rng.bool() {
            let is_suspect = |&at: &usize| {
                let Id { partition, index } = records[at];
                self.log[partition].records[index].nature == Nature::Rejected
                    || self.rng.u8(..20) == 0
            };
            let suspects = Vec::from_iter((0..records.len()).filter(is_suspect));
            let left_out = scheduler.leave_out(id, &suspects, self.now).unwrap_or_default();
            oracle.suspect(suspects.len().min(left_out.len()));
            self.tally.count_if("left out behind a suspect", left_out.len() > suspects.len());
            left_out.into_iter().rev().for_each(|at| _ = records.remove(at));
        }
        records
    }

    fn start(&mut self, who: usize, id: CallId) {
        let records = self.screen(who, id);
        let partition = records[0].partition;
        let (member, log) = (&self.members[who], &self.log[partition].records);
        let owned = &member.owned[&partition];
        assert!(member.lease_ends.is_none_or(|end| self.now < end), "a call started with no lease");
        assert!(!owned.paused && !owned.drained, "a call started in a partition that is held");
        assert!(!owned.draining || member.stopping, "a call started during a hand-over");
        let is_before = |bad: &usize| records.iter().all(|id| id.index < *bad);
        assert!(
            owned.blocking.iter().all(is_before),
            "a call passed the record that stopped its partition"
        );
        assert!(records.is_sorted() && records.iter().all(|id| id.partition == partition));
        let family = self.family(partition);
        let others = member.calls.iter().flat_map(|call| &call.records);
        for other in others.filter(|id| id.partition != partition && family.contains(&id.partition))
        {
            let lane = self.log[other.partition].records[other.index].lane;
            let overlaps = lane.is_some() && records.iter().any(|id| log[id.index].lane == lane);
            assert!(!overlaps, "{records:?} started beside {other:?}, in one lane");
        }
        for &Id { index, .. } in &records {
            let is_done = |index: usize| {
                owned.settled.contains(&index) || covers(&owned.start, log[index].offset)
            };
            assert!(
                !is_done(index) && !owned.condemned.contains(&index),
                "{index} is repeated for no reason"
            );
            let has_turn =
                |ahead| is_done(ahead) || records.contains(&Id { partition, index: ahead });
            assert!(log[index].ahead.is_none_or(has_turn), "{index} started out of turn");
            self.tally.count_if("repeat", log[index].settled);
        }
        let (owner, deadline) = (owned.id, self.now + self.policy.timeout);
        let watched = self.checker.begin(records.iter().map(|&record| self.place(record)));
        if let Some(outcome) = self.answer(&records) {
            self.later(who, 0..30, Task::Answer(id, outcome));
        }
        self.at(deadline, Event::Member(who, self.members[who].life, Task::Watchdog));
        let member = &mut self.members[who];
        let start = member.oracle.call_starts(&records, self.now);
        member.calls.push(InFlight { id, owner, records, start, deadline, watched });
    }

    fn finish(&mut self, who: usize, id: CallId, outcome: Result<(), Fault>) {
        let member = &mut self.members[who];
        let call = member
            .calls
            .iter()
            .position(|call| call.id == id)
            .map(|at| member.calls.swap_remove(at));
        let partition = call.as_ref().and_then(|call| member.partition_of(call.owner));
        let backing_off = |member: &Member, call: &InFlight| {
            member.scheduler.report(call.owner, ms(0)).map(|r| r.backing_off)
        };
        let (Some(call), Some(partition)) = (call, partition) else {
            // A late answer, which the scheduler must drop.
            member.scheduler.finish_call(id, outcome.map(|()| 0).map_err(Box::new), self.now);
            return;
        };
        let needs_receipt = self.is_guest(partition);
        let member = &mut self.members[who];
        let before = backing_off(member, &call);
        member.scheduler.finish_call(id, outcome.clone().map(|()| 0).map_err(Box::new), self.now);
        let Err(fault) = outcome else {
            member.oracle.call_succeeds(call.start, &call.records);
            let owned = member.owned.get_mut(&partition).expect("it is owned");
            for &Id { index, .. } in call.records.iter().filter(|_| !needs_receipt) {
                owned.settled.insert(index);
                self.log[partition].records[index].settled = true;
            }
            return call.watched.applied();
        };
        member.oracle.call_fails(call.start, &call.records, &fault, self.now);
        let is_given_up = fault.kind == FailureKind::Reject || backing_off(member, &call) == before;
        if let (&[record], true) = (&call.records[..], is_given_up) {
            member.owned.get_mut(&partition).expect("it is owned").condemned.insert(record.index);
            if fault.kind == FailureKind::Retry && !self.evicted.contains(&record) {
                let others = self.lanes_to_try(who, record);
                self.members[who].oracle.stops_retrying(record, others);
            }
        }
    }

    /// Lanes, other than that of `own`, with a record that has been fetched, has its turn, and has
    /// not been given up on.
    fn lanes_to_try(&self, who: usize, own: Id) -> usize {
        let owned = &self.members[who].owned;
        let heads = |&partition: &usize| {
            let (log, owned) = (&self.log[partition].records, &owned[&partition]);
            let is_done = move |index: usize| {
                owned.settled.contains(&index) || covers(&owned.start, log[index].offset)
            };
            (0..owned.next_fetch)
                .filter(move |&index| !is_done(index) && log[index].ahead.is_none_or(is_done))
                .map(move |index| (Id { partition, index }, owned.condemned.contains(&index)))
        };
        let lane = |id: Id| {
            let lane = self.log[id.partition].records[id.index].lane;
            lane.map(|lane| (self.family(id.partition)[0], lane)).ok_or(id)
        };
        let mut lanes = BTreeMap::from([(lane(own), true)]);
        for (id, is_shut) in owned.keys().flat_map(heads) {
            *lanes.entry(lane(id)).or_default() |= is_shut;
        }
        lanes.values().filter(|is_shut| !**is_shut).count()
    }
}
