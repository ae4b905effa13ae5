//! Finds how many calls the sink can take, from its refusals and its latency.
//!
//! A sink that refuses the excess has just shown its limit: the calls that it still has. One that
//! queues it answers more slowly in proportion. Between such signs the limit rises, in steps that
//! start small and double.

use std::time::Duration;

use crate::Time;

const FIRST_LIMIT: usize = 4;
/// Latency this many times the unloaded one is a queue, which is then cut back to the second.
const QUEUED: f64 = 1.5;
const WANTED: f64 = 1.25;
const FEWEST_SAMPLES: usize = 32;
/// With a slow sink, a round this long needs only one sample for each call.
const LONG_ROUND: Duration = Duration::from_millis(500);
/// Rounds at the same limit after a refusal, which keep refusals rare.
const REST: u32 = 2;

/// The calls that started since the limit was last reviewed.
#[derive(Default)]
struct Round {
    began_at: Time,
    samples: usize,
    total: Duration,
    most_running: usize,
}

pub(crate) struct Tuner {
    pub(crate) limit: usize,
    most: usize,
    /// The share of the limit that the next rise adds.
    step: f64,
    resting: u32,
    round: Round,
    /// The lowest mean latency, in seconds.
    unloaded: f64,
    /// The limit and the latency before the present series of cuts.
    before_cuts: Option<(usize, f64)>,
}

impl Tuner {
    pub(crate) fn new(most: usize) -> Self {
        let (limit, unloaded) = (FIRST_LIMIT.min(most), f64::INFINITY);
        Self {
            limit,
            most,
            step: 1.0,
            resting: 0,
            round: Round::default(),
            unloaded,
            before_cuts: None,
        }
    }

    /// The sink refused a call, or let it time out, and still has `running`.
    pub(crate) fn overloaded(&mut self, running: usize, now: Time) {
        self.limit = self.limit.min(running).max(1);
        (self.step, self.resting, self.before_cuts) = (1.0 / 16.0, REST, None);
        self.round = Round { began_at: now, ..Round::default() };
    }

    /// `running` includes the call that has succeeded.
    pub(crate) fn succeeded(&mut self, started_at: Time, running: usize, now: Time) {
        let round = &mut self.round;
        if started_at < round.began_at {
            return;
        }
        round.samples += 1;
        round.total += now.saturating_sub(started_at);
        round.most_running = round.most_running.max(running);
        let is_long = now >= round.began_at + LONG_ROUND && round.samples >= self.limit;
        if is_long || round.samples >= FEWEST_SAMPLES.max(2 * self.limit) {
            let round = std::mem::replace(round, Round { began_at: now, ..Round::default() });
            self.review(round.total.as_secs_f64() / round.samples as f64, round.most_running);
        }
    }

    fn review(&mut self, latency: f64, most_running: usize) {
        self.unloaded = self.unloaded.min(latency);
        // A few slots may be kept for idle partitions.
        if most_running + self.limit.div_ceil(8) < self.limit {
            return;
        }
        if latency <= self.unloaded * QUEUED {
            self.before_cuts = None;
            if let Some(left) = self.resting.checked_sub(1) {
                return self.resting = left;
            }
            self.limit =
                (self.limit + (self.limit as f64 * self.step).ceil() as usize).min(self.most);
            return self.step = (self.step * 2.0).min(1.0);
        }
        let (limit_then, latency_then) = *self.before_cuts.get_or_insert((self.limit, latency));
        if self.limit <= (limit_then / 2).max(1) && latency > latency_then * 0.75 {
            // Half the calls are no quicker, so it is no queue of ours: the sink has become slower.
            (self.unloaded, self.step, self.before_cuts) = (latency, 1.0, None);
        } else {
            let share = (self.unloaded * WANTED / latency).max(0.5);
            (self.limit, self.step) = (((self.limit as f64 * share) as usize).max(1), 1.0 / 16.0);
        }
    }
}
