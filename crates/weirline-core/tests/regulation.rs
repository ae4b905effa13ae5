//! The search for a sink's limit, and the rate limit, in simulated time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::ops::Range;

use weirline_core::{
    CallId, Cause, Checkpoint, Chunk, Effect, FailureKind, Fault, PartitionId, Policy, Scheduler,
    Time,
};

const PARTITIONS: usize = 12;

/// Records with keys of their own.
struct Backlog(Range<i64>);

impl Chunk for Backlog {
    type Record = i64;

    fn count(&self) -> usize {
        (self.0.end - self.0.start) as usize
    }

    fn offset(&self, index: usize) -> i64 {
        self.0.start + index as i64
    }

    fn key_hash(&self, _: usize) -> Option<u64> {
        None
    }

    fn record(&self, index: usize, _: u32) -> i64 {
        self.offset(index)
    }

    fn extract(&self, index: usize) -> Self {
        Self(self.offset(index)..self.offset(index) + 1)
    }
}

enum Event {
    Wake(PartitionId),
    Served(CallId),
    Refused(CallId),
}

/// One member with an endless backlog, and a sink that serves `capacity` calls at once.
struct Run {
    scheduler: Scheduler<Backlog>,
    now: Time,
    times: BinaryHeap<Reverse<(Time, u64)>>,
    events: BTreeMap<u64, Event>,
    scheduled: u64,
    rng: fastrand::Rng,
    capacity: usize,
    latency: Time,
    queue: Option<VecDeque<CallId>>,
    serving: usize,
}

#[derive(Debug, Default)]
struct Counts {
    records: usize,
    served: usize,
    refused: usize,
    most_in_flight: usize,
}

impl Run {
    fn new(policy: Policy, capacity: usize, latency_ms: u64, queues: bool) -> Self {
        let mut run = Self {
            scheduler: Scheduler::new(policy, 1),
            now: Time::ZERO,
            times: BinaryHeap::new(),
            events: BTreeMap::new(),
            scheduled: 0,
            rng: fastrand::Rng::with_seed(1),
            capacity,
            latency: Time::from_millis(latency_ms),
            queue: queues.then(VecDeque::new),
            serving: 0,
        };
        run.scheduler.set_group_partitions(PARTITIONS);
        run
    }

    fn assign(&mut self, count: usize) -> Vec<PartitionId> {
        let ids =
            Vec::from_iter((0..count).map(|_| self.scheduler.assign(Checkpoint::at(0), self.now)));
        ids.iter().for_each(|&id| self.scheduler.admit(id, Backlog(0..1 << 30), self.now));
        ids
    }

    fn at(&mut self, time: Time, event: Event) {
        self.scheduled += 1;
        self.times.push(Reverse((time, self.scheduled)));
        self.events.insert(self.scheduled, event);
    }

    /// Each call takes from half to one and a half times the latency.
    fn serve(&mut self, call: CallId) {
        self.serving += 1;
        let takes = self.latency.mul_f64(0.5 + self.rng.f64());
        self.at(self.now + takes, Event::Served(call));
    }

    fn play(&mut self, seconds: u64) -> Counts {
        let (end, mut counts) = (self.now + Time::from_secs(seconds), Counts::default());
        loop {
            let mut calls = Vec::new();
            self.scheduler.start_calls(usize::MAX, self.now, |call| calls.push(call));
            for call in calls {
                counts.records += self.scheduler.records(call).len();
                match &mut self.queue {
                    _ if self.serving < self.capacity => self.serve(call),
                    Some(queue) => queue.push_back(call),
                    None => self.at(self.now + Time::from_millis(1), Event::Refused(call)),
                }
            }
            counts.most_in_flight = counts.most_in_flight.max(self.scheduler.running());
            for effect in self.scheduler.take_effects() {
                if let Effect::WakeAt(id, at) = effect {
                    // Timers are late.
                    self.at(at.max(self.now) + Time::from_millis(2), Event::Wake(id));
                }
            }
            let Some(&Reverse((time, number))) = self.times.peek().filter(|next| next.0.0 < end)
            else {
                self.now = end;
                return counts;
            };
            (self.now, _) = (time, self.times.pop());
            match self.events.remove(&number).unwrap() {
                Event::Wake(id) => self.scheduler.wake(id, time),
                Event::Refused(call) => {
                    counts.refused += 1;
                    let full = Fault::new(FailureKind::Unavailable, Cause::Answer, "full");
                    self.scheduler.finish_call(call, Err(full.into()), time);
                }
                Event::Served(call) => {
                    (counts.served, self.serving) = (counts.served + 1, self.serving - 1);
                    self.scheduler.finish_call(call, Ok(0), time);
                    while self.serving < self.capacity
                        && let Some(next) = self.queue.as_mut().and_then(VecDeque::pop_front)
                    {
                        self.serve(next);
                    }
                }
            }
        }
    }

    /// Plays 15 s, and checks the last five of them against the sink's capacity.
    fn expect_it_to_follow(&mut self, case: &str) {
        let (first, last) = (self.play(10), self.play(5));
        let used = last.served as f64 / (5.0 * self.capacity as f64 / self.latency.as_secs_f64());
        let refused = (first.refused + last.refused) as f64 / (first.records + last.records) as f64;
        let crowding = last.most_in_flight as f64 / self.capacity as f64;
        println!(
            "{case}: {:.0}% used, {:.1}% refused, {crowding:.1} x in flight",
            used * 100.0,
            refused * 100.0
        );
        assert!(
            used >= 0.8 && refused < 0.1 && last.most_in_flight <= 3 * self.capacity + 3,
            "{case}"
        );
    }
}

fn tuning() -> Policy {
    Policy { concurrency: 1024, tunes_concurrency: true, batch_records: 1, ..Policy::default() }
}

#[test]
fn a_hidden_limit_is_found_within_15_s_and_followed_when_it_doubles_and_halves() {
    for (capacity, latency_ms) in
        [5, 40, 400].into_iter().flat_map(|calls| [(calls, 20), (calls, 100)])
    {
        for queues in [true, false] {
            let mut run = Run::new(tuning(), capacity, latency_ms, queues);
            run.assign(PARTITIONS);
            for now in [capacity, capacity * 2, capacity, capacity / 2] {
                run.capacity = now;
                run.expect_it_to_follow(&format!(
                    "{capacity} then {now} calls of {latency_ms} ms, queues: {queues}"
                ));
            }
        }
    }
}

#[test]
fn a_sink_that_only_becomes_slower_or_is_away_for_a_while_is_used_in_full_again() {
    for queues in [true, false] {
        let mut run = Run::new(tuning(), 40, 10, queues);
        run.assign(PARTITIONS);
        run.play(15);
        run.latency *= 5;
        run.expect_it_to_follow("five times slower");
    }
    let mut run = Run::new(tuning(), 0, 20, false);
    run.assign(PARTITIONS);
    run.play(60);
    run.capacity = 400;
    run.expect_it_to_follow("after an outage");
}

#[test]
fn a_member_keeps_to_its_share_of_the_rate_with_batches_and_retries() {
    for (rate, batch_records, capacity) in
        [(24.0, 1, 64), (600.0, 500, 64), (600.0, 1, 4), (60_000.0, 500, 64)]
    {
        let policy = Policy { rate_limit: Some(rate), batch_records, ..Policy::default() };
        let mut run = Run::new(policy, capacity, 5, false);
        let mut owned = run.assign(PARTITIONS);
        for left in [12, 6, 3] {
            owned.drain(..owned.len() - left).for_each(|id| run.scheduler.remove(id));
            let share =
                run.play(10).records as f64 / (10.0 * rate * left as f64 / PARTITIONS as f64);
            println!("{rate} a second, {left} partitions: {:.1}%", share * 100.0);
            assert!((0.95..=1.05).contains(&share), "{share} of {rate}, with {left} partitions");
        }
    }
}
