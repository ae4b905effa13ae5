//! The clock, the queue of events, and one run from start to end.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use weirline_core::{
    CallId, DeadLetterPolicy, Fault, Ordering, PartitionId, Policy, Receipts, RetryPolicy, Ticket,
    Time,
};
use weirline_testkit::{Checker, Place};

use crate::faults::Weather;
use crate::log::{Id, Partition};
use crate::member::Member;

/// Far longer than any run needs once its faults have ended.
const TIME_TO_DRAIN: Time = Time::from_secs(3600);

pub(crate) const fn ms(count: u64) -> Time {
    Time::from_millis(count)
}

#[derive(Debug)]
pub(crate) enum Task {
    Fetch(PartitionId),
    Answer(CallId, Result<(), Fault>),
    Watchdog,
    Wake(PartitionId),
    Publish(Ticket, Id),
    Confirm(Ticket, Id),
    ConfirmReceipts(Receipts, Vec<Id>),
    Commit(PartitionId),
    Release(PartitionId),
}

#[derive(Debug)]
pub(crate) enum Event {
    /// For a member, in one of its lives.
    Member(usize, u32, Task),
    Produce(usize),
    Assign(usize),
    Reconnect(usize),
    Strike,
    Operate,
}

/// How often each thing of note happened.
#[derive(Debug, Default)]
pub(crate) struct Tally(pub(crate) BTreeMap<&'static str, u64>);

impl Tally {
    pub(crate) fn count(&mut self, name: &'static str) {
        *self.0.entry(name).or_default() += 1;
    }

    pub(crate) fn count_if(&mut self, name: &'static str, happened: bool) {
        happened.then(|| self.count(name));
    }

    pub(crate) fn add(&mut self, other: Self) {
        other.0.into_iter().for_each(|(name, count)| *self.0.entry(name).or_default() += count);
    }
}

pub(crate) struct World {
    /// Some calls never reach the handler, and some lose records on the way.
    pub(crate) takes_back: bool,
    pub(crate) rng: Rng,
    pub(crate) now: Time,
    pub(crate) policy: Policy,
    pub(crate) metadata_limit: usize,
    /// Each commit is a transaction, with the outputs of the records that it is the first to cover.
    pub(crate) transacts: bool,
    pub(crate) log: Vec<Partition>,
    /// The last so many partitions are guests of the first.
    guests: usize,
    pub(crate) members: Vec<Member>,
    pub(crate) weather: Weather,
    /// No fault starts from this time on.
    pub(crate) calm_from: Time,
    pub(crate) evicted: BTreeSet<Id>,
    pub(crate) memory: Rc<()>,
    pub(crate) checker: Checker,
    pub(crate) tally: Tally,
    topic: Arc<str>,
    events: BTreeMap<(Time, u64), Event>,
    scheduled: u64,
    prints: bool,
}

fn any_policy(rng: &mut Rng) -> Policy {
    let mut pick = |choices: &[u64]| choices[rng.usize(..choices.len())];
    Policy {
        ordering: [Ordering::Key, Ordering::Partition, Ordering::None]
            [pick(&[0, 0, 0, 1, 2]) as usize],
        concurrency: pick(&[1, 2, 8, 64]) as usize,
        tunes_concurrency: pick(&[0, 0, 0, 1]) == 1,
        partition_concurrency: pick(&[1, 1000, 1000, 1000]) as usize,
        rate_limit: Some(pick(&[0, 0, 0, 0, 200, 5000]) as f64).filter(|&rate| rate > 0.0),
        timeout: ms(pick(&[25, 100, 1000])),
        batch_records: pick(&[1, 1, 4, 50]) as usize,
        batch_wait: ms(pick(&[0, 0, 40])),
        retry: RetryPolicy {
            attempts: pick(&[1, 2, 5]) as u32,
            deadline: ms(pick(&[0, 300, 60_000])),
            backoff: ms(pick(&[5, 20, 100])),
            max_backoff: ms(pick(&[200, 1000])),
        },
        dead_letter: [
            DeadLetterPolicy::Continue,
            DeadLetterPolicy::Stop,
            DeadLetterPolicy::PausePartition,
        ][pick(&[0, 0, 0, 0, 0, 0, 0, 1, 2]) as usize],
        burst: pick(&[0, 2, 1000, 1000]),
        ..Policy::default()
    }
}

impl World {
    pub(crate) fn new(seed: u64, prints: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let policy = any_policy(&mut rng);
        let (partitions, records) = (rng.usize(1..=5), rng.usize(200..500));
        let mut world = Self {
            takes_back: seed.is_multiple_of(2),
            log: (0..partitions)
                .map(|_| Partition::new(&mut rng, records.div_ceil(partitions), policy.ordering))
                .collect(),
            guests: match policy.dead_letter {
                DeadLetterPolicy::Stop => 0,
                _ => rng.usize(..partitions.min(3)),
            },
            members: (0..rng.usize(2..=3)).map(|_| Member::new(policy, rng.u64(..), 0)).collect(),
            metadata_limit: [0, 30, 52, 4096, 4096][rng.usize(..5)],
            transacts: rng.u8(..4) == 0,
            calm_from: ms(rng.u64(300..5000)),
            now: Time::ZERO,
            weather: Weather::default(),
            evicted: BTreeSet::new(),
            memory: Rc::default(),
            checker: Checker::default(),
            tally: Tally::default(),
            topic: "simulated".into(),
            events: BTreeMap::new(),
            scheduled: 0,
            policy,
            prints,
            rng,
        };
        for partition in 0..partitions {
            world.schedule(0..50, Event::Assign(partition));
            world.schedule(0..50, Event::Produce(partition));
            for (index, record) in world.log[partition].records.iter().enumerate() {
                let lane = record.lane.map(u64::to_be_bytes);
                world.checker.expect(
                    world.place(Id { partition, index }),
                    lane.as_ref().map(|lane| &lane[..]),
                );
            }
        }
        for _ in 0..world.rng.usize(4..14) {
            world.schedule(0..world.calm_from.as_millis() as u64, Event::Strike);
        }
        world.at(world.calm_from, Event::Operate);
        world
    }

    pub(crate) fn is_guest(&self, partition: usize) -> bool {
        partition >= self.log.len() - self.guests
    }

    /// The partitions that come and go with this one, the host first.
    pub(crate) fn family(&self, partition: usize) -> Vec<usize> {
        match partition == 0 || self.is_guest(partition) {
            true => (0..self.log.len()).filter(|&p| p == 0 || self.is_guest(p)).collect(),
            false => vec![partition],
        }
    }

    pub(crate) fn place(&self, id: Id) -> Place {
        let offset = self.log[id.partition].records[id.index].offset;
        Place { topic: self.topic.clone(), partition: id.partition as i32, offset }
    }

    pub(crate) fn at(&mut self, time: Time, event: Event) {
        self.scheduled += 1;
        self.events.insert((time, self.scheduled), event);
    }

    pub(crate) fn schedule(&mut self, after_ms: Range<u64>, event: Event) {
        let time = self.now + ms(self.rng.u64(after_ms));
        self.at(time, event);
    }

    pub(crate) fn later(&mut self, who: usize, after_ms: Range<u64>, task: Task) {
        self.schedule(after_ms, Event::Member(who, self.members[who].life, task));
    }

    pub(crate) fn run(mut self) -> Tally {
        if self.prints {
            println!("{:?}", self.policy);
        }
        while !self.has_drained() {
            let ((time, _), event) = self.events.pop_first().expect("the operator is always due");
            assert!(time < self.calm_from + TIME_TO_DRAIN, "it does not drain");
            if self.prints {
                println!("{time:?} {event:?}");
            }
            self.now = time;
            self.step(event);
        }
        let verdict = self.checker.verdict();
        assert!(verdict.is_safe(), "{verdict}");
        let mut records = self.log.iter().flat_map(|log| &log.records);
        assert!(!self.transacts || records.all(|record| record.has_output), "an output was lost");
        assert_eq!(Rc::strong_count(&self.memory), 1, "memory has leaked");
        self.tally.0.insert("steps", self.scheduled);
        self.tally.0.insert("records", self.log.iter().map(|log| log.records.len() as u64).sum());
        self.tally
    }

    fn has_drained(&self) -> bool {
        let is_current = |member: &Member| member.lease_ends.is_none() && member.is_at_rest();
        self.now >= self.calm_from
            && self.log.iter().all(|log| log.commit.0 == log.end)
            && self.members.iter().all(is_current)
    }

    fn step(&mut self, event: Event) {
        match event {
            Event::Member(who, life, task) if life == self.members[who].life => {
                self.perform(who, task);
                self.settle_down(who);
            }
            Event::Member(..) => {}
            Event::Produce(partition) => {
                let log = &mut self.log[partition];
                log.produced = log.records.len().min(log.produced + self.rng.usize(1..20));
                if log.produced < log.records.len() {
                    self.schedule(0..400, Event::Produce(partition));
                }
            }
            Event::Assign(partition) if self.is_guest(partition) => {}
            Event::Assign(partition) => {
                let who = self.rng.usize(..self.members.len());
                let member = &self.members[who];
                if member.lease_ends.is_none() && member.stopping && member.owned.is_empty() {
                    self.restart(who);
                }
                if self.members[who].lease_ends.is_some() || self.members[who].stopping {
                    return self.schedule(1..50, Event::Assign(partition));
                }
                self.family(partition).into_iter().for_each(|each| self.assign(who, each));
            }
            Event::Reconnect(who) => self.reconnect(who),
            Event::Strike => self.strike(),
            Event::Operate => {
                self.operate();
                self.schedule(500..2000, Event::Operate);
            }
        }
    }
}
