//! The scheduler, and what must change together with it, under one lock.

use std::time::Duration;

use weirline_core::{CallId, Policy, Scheduler, Time};

use super::board::{Board, Unbegun};
use super::latency::Latencies;
use super::seat::{Outcome, Step, timeout_fault};
use crate::engine::mailbox::Held;
use crate::engine::stage::Stage;

/// How long a cancelled call may still answer, and how long one step of it may take before its
/// thread is taken to be blocked.
const GRACE: Duration = Duration::from_millis(250);
/// With this many calls in flight, each has left the cache by the time that it ends.
const CROWD: usize = 256;

pub(crate) struct Pool {
    pub(crate) scheduler: Scheduler<Held>,
    pub(crate) stage: Stage,
    pub(crate) latency: Latencies,
    policy: Policy,
    cancelled: foldhash::HashMap<CallId, Cancelled>,
}

/// Neither is the call's deadline: after a freeze, one that is long overdue still gets its grace.
#[derive(Clone, Copy)]
struct Cancelled {
    at: Time,
    moved_at: Time,
}

impl Pool {
    pub(crate) fn new(policy: Policy, stage: Stage) -> Self {
        Self {
            stage,
            scheduler: Scheduler::new(policy, fastrand::u64(..)),
            latency: Latencies::new(),
            policy,
            cancelled: Default::default(),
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

    /// Cancels overdue calls, and gives up those that block their thread. One that only waits for a
    /// worker keeps its lanes until it has been dropped, so that no retry runs beside it.
    pub(crate) fn cancel_overdue(&mut self, board: &mut Board, now: Time, can_cancel: bool) {
        let (overdue, before) = (self.scheduler.overdue(now), std::mem::take(&mut self.cancelled));
        if overdue.is_empty() {
            return;
        }
        self.recall(board, now);
        let just_now = Cancelled { at: now, moved_at: now };
        let known = |call| (call, before.get(&call).copied().unwrap_or(just_now));
        self.cancelled = overdue.into_iter().map(known).collect();
        let grace = if can_cancel { GRACE } else { Duration::ZERO };
        board.cancel(|call, is_in_same_step| {
            let cancelled = self.cancelled.get_mut(&call)?;
            if !is_in_same_step {
                cancelled.moved_at = now;
            }
            if now >= cancelled.moved_at + grace {
                self.scheduler.finish_call(call, Err(timeout_fault(&self.policy)), now);
            }
            Some(if now < cancelled.at + grace { Step::CutOff } else { Step::Drop })
        });
    }
}

#[cfg(test)]
mod tests {
    use std::pin::Pin;

    use weirline_core::Checkpoint;

    use super::super::seat::Advance;
    use super::*;
    use crate::Record;
    use crate::chunk::ChunkWriter;
    use crate::engine::mailbox::Mailbox;
    use crate::settings::Settings;

    struct Waiting;

    impl Advance for Waiting {
        fn advance(self: Pin<&mut Self>, _: Step, _: &mut Vec<Record>) -> Option<Outcome> {
            None
        }
    }

    #[test]
    fn a_call_is_given_up_for_a_long_step_and_not_for_a_long_wait_for_one() {
        let policy = Settings::new("brokers".into(), "group".into()).policy;
        let (mut pool, mut board) =
            (Pool::new(policy, Stage::new(0, Default::default())), Board::new(1));
        let mut writer = ChunkWriter::with_capacity(1, 0);
        writer.push(0, 0, None, None, &[]);
        let chunk = Mailbox::new(Default::default()).hold(writer.finish("t".into(), 0).unwrap());
        let partition = pool.scheduler.assign(Checkpoint::default(), Time::ZERO);
        pool.scheduler.admit(partition, chunk, Time::ZERO);
        pool.start(1, &mut board.unbegun, Time::ZERO);
        let place = board.take(&mut Vec::new()).unwrap().place;
        board.put_back(place, Box::pin(Waiting), None);

        let mut running_after = |board: &mut Board, graces| {
            pool.cancel_overdue(board, policy.timeout + GRACE * graces, true);
            pool.scheduler.running()
        };
        assert_eq!([0, 1, 2].map(|graces| running_after(&mut board, graces)), [1; 3]);
        assert!(board.take(&mut Vec::new()).unwrap().step == Step::Drop);
        assert_eq!([3, 4].map(|graces| running_after(&mut board, graces)), [1, 0]);
    }
}
