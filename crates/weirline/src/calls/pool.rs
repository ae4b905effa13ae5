//! The scheduler and its workers, under one lock.
//!
//! A worker ends one call and starts the next in a single turn, so a key's next record follows
//! without a message or a wake-up, and a call that blocks holds nothing but its own records.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use slab::Slab;
use weirline_core::{CallId, Cause, FailureKind, Fault, Policy, Scheduler, Time};

use super::handler::{Emitted, Records};
use super::latency::Latencies;
use crate::engine::mailbox::Held;
use crate::engine::stage::Stage;
use crate::settings::FOREVER;

/// How long a cancelled call has to end, before its thread is taken to be blocked.
const GRACE: Duration = Duration::from_millis(250);
/// With this many calls in flight, enough end together for a shared visit to pay.
const CROWD: usize = 256;
const LEAST_GIVEN_UP_CAP: usize = 256;

struct Worker {
    waker: Waker,
    cancel: Arc<AtomicBool>,
    call: Option<CallId>,
    cancelled_at: Option<Time>,
    /// It was woken for work, and has not come for it yet.
    summoned: bool,
    /// It is to end at its next turn.
    retired: bool,
}

/// What a worker needs to know itself.
pub(crate) struct Badge {
    pub(crate) key: usize,
    /// Set when its current call is to be dropped.
    pub(crate) cancel: Arc<AtomicBool>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Turn {
    Call,
    /// Let other tasks run before the next call.
    Yield,
    #[default]
    Idle,
    End,
}

/// What a worker brings to the pool, and takes away.
#[derive(Default)]
pub(crate) struct Visit {
    pub(crate) key: usize,
    pub(crate) outcome: Option<Result<usize, Box<Fault>>>,
    /// When the pool last served it, and so when its call began.
    pub(crate) served_at: Time,
    /// The pool's answer. A worker asks for no call by bringing [`Turn::Yield`].
    pub(crate) turn: Turn,
    pub(crate) batch: Records,
    pub(crate) emitted: Emitted,
    pub(crate) is_crowded: bool,
    /// The worker's address, and that of one whose call began just after its own.
    pub(crate) home: usize,
    pub(crate) follower: usize,
}

/// How to get one more worker going, once the lock is released.
pub(crate) enum Summons {
    Wake(Waker),
    Hire(Badge),
}

pub(crate) struct Pool {
    pub(crate) scheduler: Scheduler<Held>,
    pub(crate) stage: Stage,
    pub(crate) latency: Latencies,
    policy: Policy,
    workers: Slab<Worker>,
    /// The worker of each running call, by the call's index.
    callers: Vec<usize>,
    idle: Vec<usize>,
    summoned: usize,
    closed: bool,
}

impl Pool {
    pub(crate) fn new(policy: Policy, stage: Stage) -> Self {
        Self {
            stage,
            scheduler: Scheduler::new(policy, fastrand::u64(..)),
            latency: Latencies::new(),
            policy,
            workers: Slab::new(),
            callers: Vec::new(),
            idle: Vec::new(),
            summoned: 0,
            closed: false,
        }
    }

    /// Finds a worker for work that is ready, unless one is on its way: it will find the next.
    pub(crate) fn summon(&mut self, now: Time) -> Option<Summons> {
        (self.summoned == 0).then(|| self.summon_another(now))?
    }

    pub(crate) fn summon_another(&mut self, now: Time) -> Option<Summons> {
        if self.closed || !self.scheduler.has_work(now) || self.is_exhausted() {
            return None;
        }
        self.summoned += 1;
        if let Some(key) = self.idle.pop() {
            self.workers[key].summoned = true;
            return Some(Summons::Wake(self.workers[key].waker.clone()));
        }
        let cancel = Arc::<AtomicBool>::default();
        let key = self.workers.insert(Worker {
            waker: Waker::noop().clone(),
            cancel: cancel.clone(),
            call: None,
            cancelled_at: None,
            summoned: true,
            retired: false,
        });
        Some(Summons::Hire(Badge { key, cancel }))
    }

    /// Whether so many workers are blocked for good that no more are hired.
    pub(crate) fn is_exhausted(&self) -> bool {
        let concurrency = self.policy.concurrency;
        self.idle.is_empty()
            && self.workers.len() >= concurrency + concurrency.max(LEAST_GIVEN_UP_CAP)
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.scheduler.running() >= CROWD
    }

    /// Ends a worker's call, and starts its next one if there is any.
    pub(crate) fn serve(&mut self, visit: &mut Visit, now: Time) {
        let took = now.saturating_sub(std::mem::replace(&mut visit.served_at, now));
        if let Some(outcome) = visit.outcome.take() {
            if let Some(emitted) = &mut visit.emitted {
                let counts = self.workers[visit.key].call.filter(|_| outcome.is_ok());
                let owner = counts.map(|call| self.scheduler.owner_of(call));
                emitted
                    .drain(..)
                    .zip(owner.iter().cycle())
                    .for_each(|(output, &owner)| self.stage.add(owner, output));
            }
            self.finish(visit.key, outcome, took, now);
        }
        visit.is_crowded = self.is_crowded();
        let worker = &mut self.workers[visit.key];
        visit.turn = if worker.retired {
            Turn::End
        } else if visit.turn == Turn::Yield {
            Turn::Yield
        } else if let Some(call) = self.scheduler.start_call(now, &mut visit.batch) {
            worker.call = Some(call);
            if self.callers.len() <= call.index() {
                self.callers.resize(call.index() + 1, 0);
            }
            self.callers[call.index()] = visit.key;
            Turn::Call
        } else {
            self.idle.push(visit.key);
            Turn::Idle
        };
    }

    pub(crate) fn serve_all(&mut self, visits: &mut [Visit], now: Time) {
        let calls = visits.iter().filter_map(|visit| self.workers[visit.key].call);
        calls.clone().for_each(|call| _ = std::hint::black_box(call));
        self.scheduler.warm(calls);
        visits.iter_mut().for_each(|visit| self.serve(visit, now));
    }

    #[inline]
    fn finish(&mut self, key: usize, outcome: Result<usize, Box<Fault>>, took: Time, now: Time) {
        let worker = &mut self.workers[key];
        if worker.cancelled_at.take().is_some() {
            worker.cancel.store(false, Relaxed);
        }
        // There is none if the worker was given up, and its call counted as timed out.
        if let Some(call) = worker.call.take() {
            self.scheduler.finish_call(call, outcome, now);
            self.latency.add(took);
        }
    }

    /// Whether an idle worker has been called for. A wake-up may also be a stale one of a handler.
    pub(crate) fn report_for_work(&mut self, key: usize, waker: &Waker) -> bool {
        let worker = &mut self.workers[key];
        let summoned = std::mem::take(&mut worker.summoned);
        if summoned {
            self.summoned -= 1;
            worker.waker.clone_from(waker);
        }
        summoned || worker.retired
    }

    pub(crate) fn leave(&mut self, key: usize, now: Time) {
        let died = Fault::new(FailureKind::Retry, Cause::Panic, "the handler's worker died");
        self.finish(key, Err(died.into()), Time::ZERO, now);
        self.summoned -= usize::from(self.workers.remove(key).summoned);
    }

    pub(crate) fn timeout_fault(policy: &Policy) -> Box<Fault> {
        let message = match policy.timeout {
            FOREVER => "the call was cut off with no answer".into(),
            timeout => format!("the call was cut off with no answer (timeout {timeout:?})"),
        };
        Fault::new(FailureKind::Retry, Cause::Timeout, message).into()
    }

    /// Cancels overdue calls, and gives up the workers that do not heed that. Returns those to wake.
    pub(crate) fn cancel_overdue(&mut self, now: Time, can_cancel: bool) -> Vec<Waker> {
        let mut cancelled = Vec::new();
        for call in self.scheduler.overdue(now) {
            let worker = &mut self.workers[self.callers[call.index()]];
            worker.cancel.store(true, Relaxed);
            cancelled.push(worker.waker.clone());
            if now >= *worker.cancelled_at.get_or_insert(now) + GRACE || !can_cancel {
                (worker.call, worker.retired) = (None, true);
                self.scheduler.finish_call(call, Err(Self::timeout_fault(&self.policy)), now);
            }
        }
        cancelled
    }

    /// Has every present worker end at its next turn. Returns those to wake.
    pub(crate) fn retire_all(&mut self) -> Vec<Waker> {
        for (_, worker) in &mut self.workers {
            (worker.retired, worker.summoned) = (true, false);
        }
        self.summoned = 0;
        self.idle.drain(..).map(|key| self.workers[key].waker.clone()).collect()
    }

    pub(crate) fn close(&mut self) -> Vec<Waker> {
        self.closed = true;
        self.retire_all()
    }
}
