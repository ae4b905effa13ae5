//! The scheduler, and what must change together with it, under one lock.

use std::time::Duration;

use weirline_core::{CallId, Policy, Scheduler, Time};

use super::board::{Board, Unbegun};
use super::latency::Latencies;
use super::seat::{Outcome, Step, timeout_fault};
use crate::engine::mailbox::Held;
use crate::engine::stage::Stage;

/// How long a cancelled call has to end, before its thread is taken to be blocked.
const GRACE: Duration = Duration::from_millis(250);
/// With this many calls in flight, each has left the cache by the time that it ends.
const CROWD: usize = 256;

pub(crate) struct Pool {
    pub(crate) scheduler: Scheduler<Held>,
    pub(crate) stage: Stage,
    pub(crate) latency: Latencies,
    policy: Policy,
    /// Not their deadlines: after a freeze, calls that are long overdue still get their grace.
    cancelled_at: foldhash::HashMap<CallId, Time>,
}

impl Pool {
    pub(crate) fn new(policy: Policy, stage: Stage) -> Self {
        Self {
            stage,
            scheduler: Scheduler::new(policy, fastrand::u64(..)),
            latency: Latencies::new(),
            policy,
            cancelled_at: Default::default(),
        }
    }

    /// `started` must be empty.
    pub(super) fn start(&mut self, most: usize, started: &mut Unbegun, now: Time) {
        self.scheduler.start_calls(most, now, |call| started.calls.push_back((call, 0)));
        for (call, count) in &mut started.calls {
            let records = self.scheduler.records(*call);
            *count = records.len();
            records.for_each(|record| started.records.push_back(record));
        }
    }

    /// Takes all out of `ended`.
    pub(super) fn finish(&mut self, ended: &mut Vec<(CallId, Outcome)>, now: Time) {
        if ended.len() > 1 && self.scheduler.running() >= CROWD {
            self.scheduler.warm(ended.iter().map(|(call, _)| *call));
        }
        let mut alike = (now, 0);
        for (call, outcome) in ended.drain(..) {
            let (outcome, outputs) = match outcome {
                Outcome::Done(skipped) => (Ok(skipped), None),
                Outcome::Emitted(outputs) => (Ok(0), Some(outputs)),
                Outcome::Failed(fault) => (Err(fault), None),
            };
            // It is unknown if it was given up, and counted as timed out.
            let Some((owner, started_at)) = self.scheduler.finish_call(call, outcome, now) else {
                continue;
            };
            if let Some(mut outputs) = outputs {
                outputs.drain(..).for_each(|output| self.stage.add(owner, output));
            }
            if started_at != alike.0 {
                self.latency.add(std::mem::replace(&mut alike, (started_at, 0)), now);
            }
            alike.1 += 1;
        }
        self.latency.add(alike, now);
    }

    /// Brings the scheduler up to date without a worker, as those may be blocked.
    pub(super) fn recall(&mut self, board: &mut Board, now: Time) {
        self.finish(&mut board.ended, now);
        for (call, _) in std::mem::take(&mut board.unbegun).calls {
            self.scheduler.take_back(call, now);
        }
    }

    /// Cancels overdue calls, and gives up those that do not heed that.
    pub(crate) fn cancel_overdue(&mut self, board: &mut Board, now: Time, can_cancel: bool) {
        let (overdue, before) =
            (self.scheduler.overdue(now), std::mem::take(&mut self.cancelled_at));
        if overdue.is_empty() {
            return;
        }
        self.recall(board, now);
        let since = |call| (call, before.get(&call).copied().unwrap_or(now));
        self.cancelled_at = overdue.into_iter().map(since).collect();
        board.cancel(|call| {
            if now < *self.cancelled_at.get(&call)? + GRACE && can_cancel {
                return Some(Step::CutOff);
            }
            self.scheduler.finish_call(call, Err(timeout_fault(&self.policy)), now);
            Some(Step::Drop)
        });
    }
}
