//! `hold_key`, where the log grows by what the member does: one partition, its replay topic and its
//! holds, through crashes, with a reviewer who replays and discards.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use weirline_core::{
    CallId, Casualty, Cause, Checkpoint, Chunk, Comeback, DeadLetterPolicy, Effect, Errand,
    FailureKind, Fault, HeldRecord, HoldReason, PartitionId, Policy, Receipts, Scheduler, Ticket,
    Time,
};

use crate::world::{Tally, ms};

const SOURCE: usize = 0;
const REPLAYS: usize = 1;
/// Until this step faults strike. Records arrive for as long as any key is held, and a while longer.
const CALM_FROM: usize = 3000;

/// A record of either topic, at its offset there.
#[derive(Clone, Copy, Debug)]
struct Item {
    at: i64,
    key: u64,
    comeback: Option<Comeback>,
}

impl Item {
    fn offset(&self) -> usize {
        self.comeback.map_or(self.at, |comeback| comeback.offset) as usize
    }
}

struct Items(Vec<Item>);

impl Chunk for Items {
    type Record = Item;

    fn count(&self) -> usize {
        self.0.len()
    }

    fn offset(&self, index: usize) -> i64 {
        self.0[index].at
    }

    fn key_hash(&self, index: usize) -> Option<u64> {
        Some(self.0[index].key)
    }

    fn record(&self, index: usize, _: u32) -> Item {
        self.0[index]
    }

    fn comeback(&self, index: usize) -> Option<Comeback> {
        self.0[index].comeback
    }

    fn extract(&self, index: usize) -> Self {
        Self(vec![self.0[index]])
    }
}

/// What the member has begun, and a crash forgets.
enum Job {
    Call(CallId, Vec<Item>),
    Keep(Ticket, Casualty<Item>),
    Confirm(Ticket, Option<HeldRecord>),
    Lift(Receipts, Vec<Item>),
    ConfirmReceipts(Receipts),
    Release(Vec<i64>),
}

struct Run {
    rng: Rng,
    policy: Policy,
    keys: u64,
    logs: [Vec<Item>; 2],
    commits: [Checkpoint; 2],
    /// The holds topic, by source offset. A record is kept at its own offset.
    held: BTreeMap<usize, HeldRecord>,
    bad: BTreeSet<usize>,
    applied: BTreeSet<usize>,
    discarded: BTreeSet<usize>,
    scheduler: Scheduler<Items>,
    /// Each topic's assignment, and its next offset to fetch.
    owned: [(PartitionId, usize); 2],
    jobs: Vec<Job>,
    tally: Tally,
}

pub(crate) fn run(seed: u64) -> Tally {
    let mut rng = Rng::with_seed(seed);
    let policy = Policy {
        dead_letter: DeadLetterPolicy::HoldKey,
        concurrency: [1, 8][rng.usize(..2)],
        batch_records: [1, 20][rng.usize(..2)],
        hold_memory: [500, 1 << 20, 1 << 20][rng.usize(..3)],
        ..Policy::default()
    };
    let (logs, commits, held, bad, applied, discarded, owned, jobs, tally) = Default::default();
    let (keys, scheduler) = ([1, 3, 10][rng.usize(..3)], Scheduler::new(policy, seed));
    let mut run = Run {
        rng,
        policy,
        keys,
        logs,
        commits,
        held,
        bad,
        applied,
        discarded,
        scheduler,
        owned,
        jobs,
        tally,
    };
    run.restart();
    for step in 0.. {
        assert!(step < 100 * CALM_FROM, "it does not drain: {:?}", run.held);
        let is_calm = step >= CALM_FROM;
        let goes_on = !is_calm || !run.held.is_empty();
        if !goes_on && (0..2).all(|topic| run.commits[topic].offset == run.logs[topic].len() as i64)
        {
            break;
        }
        match run.rng.u16(..1000) {
            ..100 if goes_on => run.produce(is_calm),
            100..200 => run.fetch(SOURCE),
            // Replays take long enough to come back for more records to arrive meanwhile.
            200..215 => run.fetch(REPLAYS),
            215..235 => run.commit(),
            235..245 => run.review(),
            245..248 if !is_calm => run.restart(),
            _ => run.go_on(),
        }
        run.settle_down();
    }
    let is_done = |offset| run.applied.contains(&offset) || run.discarded.contains(&offset);
    assert!((0..run.logs[SOURCE].len()).all(is_done), "a record was lost");
    run.tally
}

impl Run {
    fn append(&mut self, topic: usize, key: u64, comeback: Option<Comeback>) {
        let at = self.logs[topic].len() as i64;
        self.logs[topic].push(Item { at, key, comeback });
    }

    fn produce(&mut self, is_calm: bool) {
        self.bad.extend((!is_calm && self.rng.u8(..25) == 0).then_some(self.logs[SOURCE].len()));
        let key = self.rng.u64(1..=self.keys);
        self.append(SOURCE, key, None);
    }

    fn send_back(&mut self, offset: usize, errand: Errand) {
        let comeback = Comeback { offset: offset as i64, errand, forced: false };
        self.append(REPLAYS, self.logs[SOURCE][offset].key, Some(comeback));
    }

    /// Replays or discards a held record, mostly one that has failed, and at times twice.
    fn review(&mut self) {
        let takes_any = self.rng.u8(..8) == 0;
        let held = self.held.iter().filter(|(_, it)| takes_any || it.reason == HoldReason::Failed);
        let Some(offset) = self.rng.choice(Vec::from_iter(held.map(|(&offset, _)| offset))) else {
            return;
        };
        let errand = if self.rng.u8(..4) == 0 { Errand::Discard } else { Errand::Replay };
        self.discarded.extend((errand == Errand::Discard).then_some(offset));
        if self.rng.bool() {
            self.bad.remove(&offset);
        }
        (0..self.rng.u8(1..3)).for_each(|_| self.send_back(offset, errand));
    }

    fn restart(&mut self) {
        (self.scheduler, self.jobs) = (Scheduler::new(self.policy, self.rng.u64(..)), Vec::new());
        let host = self.scheduler.assign(self.commits[SOURCE].clone(), Time::ZERO);
        let held =
            self.held.iter().map(|(&offset, &record)| (self.logs[SOURCE][offset].key, record));
        self.scheduler.restore_holds(host, held.collect());
        let guest =
            self.scheduler.assign_guest(host, self.commits[REPLAYS].clone(), Time::ZERO).unwrap();
        self.owned = [(host, SOURCE), (guest, REPLAYS)]
            .map(|(id, topic)| (id, self.commits[topic].offset as usize));
        self.tally.count_if("crash with a hold", !self.held.is_empty());
    }

    fn fetch(&mut self, topic: usize) {
        let (id, next) = &mut self.owned[topic];
        let items =
            Vec::from_iter(self.logs[topic][*next..].iter().copied().take(self.rng.usize(1..200)));
        *next += items.len();
        if !items.is_empty() {
            self.scheduler.admit(*id, Items(items), Time::ZERO);
        }
    }

    fn commit(&mut self) {
        let topic = self.rng.usize(..2);
        self.commits[topic] = self.scheduler.checkpoint(self.owned[topic].0).unwrap();
        if self.rng.u8(..4) == 0 {
            self.commits[topic].done.clear();
        }
    }

    fn go_on(&mut self) {
        if self.jobs.is_empty() {
            return;
        }
        match self.jobs.swap_remove(self.rng.usize(..self.jobs.len())) {
            Job::Call(id, items) => self.answer(id, &items),
            Job::Keep(ticket, Casualty { record, hold, .. }) => {
                let offset = record.offset() as i64;
                let held = hold.map(|reason| HeldRecord { offset, kept_at: offset, reason });
                self.held.extend(held.map(|held| (record.offset(), held)));
                self.jobs.push(Job::Confirm(ticket, held));
            }
            Job::Confirm(ticket, Some(held)) => {
                self.scheduler.hold_confirmed(ticket, held, Time::ZERO)
            }
            Job::Confirm(ticket, None) => self.scheduler.dead_letter_confirmed(ticket, Time::ZERO),
            Job::Lift(receipts, items) => {
                receipts.lifted.iter().for_each(|&at| _ = self.held.remove(&items[at].offset()));
                self.jobs.push(Job::ConfirmReceipts(receipts));
            }
            Job::ConfirmReceipts(receipts) => {
                self.scheduler.receipts_confirmed(receipts, Time::ZERO)
            }
            Job::Release(kept) => {
                kept.into_iter().for_each(|at| self.send_back(at as usize, Errand::Release))
            }
        }
    }

    fn answer(&mut self, id: CallId, items: &[Item]) {
        if items.iter().any(|item| self.bad.contains(&item.offset())) {
            let fault = Fault::new(FailureKind::Reject, Cause::Answer, "simulated");
            self.scheduler.finish_call(id, Err(fault.into()), Time::ZERO);
            return;
        }
        for item in items {
            let earlier = self.logs[SOURCE][..item.offset()].iter().filter(|it| it.key == item.key);
            let mut earlier = earlier.map(Item::offset);
            let passed = earlier
                .find(|offset| !self.applied.contains(offset) && !self.discarded.contains(offset));
            assert_eq!(passed, None, "{item:?} has passed a record of its key");
            let is_held = self.held.contains_key(&item.offset());
            assert!(
                item.comeback.is_none() || is_held,
                "{item:?} was repeated after its key went on"
            );
            self.applied.insert(item.offset());
            self.tally
                .count_if("release", item.comeback.is_some_and(|it| it.errand == Errand::Release));
        }
        self.scheduler.finish_call(id, Ok(0), Time::ZERO);
    }

    fn settle_down(&mut self) {
        let mut calls = Vec::new();
        self.scheduler.start_calls(usize::MAX, Time::ZERO, |call| calls.push(call));
        for id in calls {
            let mut items = Vec::from_iter(self.scheduler.records(id));
            let suspects = Vec::from_iter((0..items.len()).filter(|_| self.rng.u8(..20) == 0));
            let left_out = self.scheduler.leave_out(id, &suspects, Time::ZERO).unwrap_or_default();
            left_out.into_iter().rev().for_each(|at| _ = items.remove(at));
            let is_beside = |job: &Job| matches!(job, Job::Call(_, others) if others.iter().any(|other| items.iter().any(|it: &Item| it.key == other.key)));
            assert!(!self.jobs.iter().any(is_beside), "{items:?} started beside a call of its key");
            self.jobs.push(Job::Call(id, items));
        }
        for effect in self.scheduler.take_effects() {
            self.jobs.push(match effect {
                Effect::DeadLetter(ticket, casualty) => Job::Keep(ticket, casualty),
                Effect::Receipts(receipts, items) => Job::Lift(receipts, items),
                Effect::Release(_, kept) => Job::Release(kept),
                other => unreachable!("{other:?}"),
            });
        }
        let blocker = self.scheduler.report(self.owned[SOURCE].0, ms(0)).unwrap().blocker;
        self.tally.count_if(
            "wait for a release",
            blocker.is_some_and(|it| it.error.contains("released")),
        );
    }
}
