//! A worker: a task or thread that makes one call after another.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::time::Duration;

use weirline_core::{Cause, FailureKind, Fault, Time};

use super::handler::Handler;
use super::pool::{Badge, Pool};
use crate::engine::shared::Shared;
use crate::failure::capped;
use crate::{Error, Failure, Record, Tombstones};

/// For calls this short, a second worker would only fight over the lock.
const QUICK_CALL: Duration = Duration::from_micros(2);
const QUICK_STREAK: u32 = 4;
/// How long a worker whose calls never wait may keep its thread from other tasks.
const TIME_SLICE: Duration = Duration::from_micros(500);

pub(super) struct Worker {
    shared: Arc<Shared>,
    badge: Badge,
    batch: Vec<Record>,
    outcome: Option<Result<(), Fault>>,
    started_at: Time,
    /// When it last had to wait, or `None` if it has just done so.
    awake_since: Option<Time>,
    quick_calls: u32,
    /// Work is ready, and is left for this worker in the hope that its call is quick again.
    owes_summons: bool,
    idle: bool,
}

enum Turn {
    Call,
    Yield,
    End,
}

impl Worker {
    pub(super) fn new(shared: Arc<Shared>, badge: Badge) -> Self {
        Self {
            shared,
            badge,
            batch: Vec::new(),
            outcome: None,
            started_at: Time::ZERO,
            awake_since: None,
            quick_calls: 0,
            owes_summons: false,
            idle: false,
        }
    }

    pub(super) async fn work<H: Handler>(mut self, handler: Arc<H>) {
        loop {
            match poll_fn(|context| self.take_turn(context.waker())).await {
                Turn::Call => self.outcome = Some(self.call(&*handler).await),
                Turn::Yield => tokio::task::yield_now().await,
                Turn::End => return,
            }
        }
    }

    fn take_turn(&mut self, waker: &Waker) -> Poll<Turn> {
        let (key, now) = (self.badge.key, self.shared.now());
        let mut pool = self.shared.pool.lock();
        if self.idle && !pool.is_called(key) {
            return Poll::Pending;
        }
        if let Some(outcome) = self.outcome.take() {
            let took = now - self.started_at;
            self.quick_calls = match took < QUICK_CALL {
                true => (self.quick_calls + 1).min(2 * QUICK_STREAK),
                false => self.quick_calls.saturating_sub(QUICK_STREAK),
            };
            pool.finish(key, outcome, took, now);
        }
        let turn = if !pool.arrive(key, waker) {
            Poll::Ready(Turn::End)
        } else if now > *self.awake_since.get_or_insert(now) + TIME_SLICE {
            Poll::Ready(Turn::Yield)
        } else if pool.start(key, now, &mut self.batch) {
            Poll::Ready(Turn::Call)
        } else {
            self.quick_calls = 0;
            Poll::Pending
        };
        (self.started_at, self.idle) = (now, turn.is_pending());
        if !matches!(turn, Poll::Ready(Turn::Call)) {
            self.awake_since = None;
        }
        let is_quick = self.quick_calls >= QUICK_STREAK && !matches!(turn, Poll::Ready(Turn::End));
        self.owes_summons = is_quick;
        let summons = if is_quick { None } else { pool.summon(now) };
        self.shared.release(pool, summons);
        turn
    }

    async fn call<H: Handler>(&mut self, handler: &H) -> Result<(), Fault> {
        if self.shared.settings.tombstones == Tombstones::Reject {
            reject_tombstones(&mut self.batch)?;
        }
        let mut call = pin!(handler.call(&mut self.batch));
        poll_fn(|context| {
            match catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(context))) {
                Ok(Poll::Ready(answer)) => return Poll::Ready(answer.map_err(Failure::into_fault)),
                Err(panic) => return Poll::Ready(Err(panic_fault(&*panic))),
                Ok(Poll::Pending) => self.awake_since = None,
            }
            if self.badge.cancel.load(Relaxed) {
                return Poll::Ready(Err(Pool::timeout_fault(&self.shared.settings.policy)));
            }
            if std::mem::take(&mut self.owes_summons) {
                self.shared.update(|_, _| {});
            }
            Poll::Pending
        })
        .await
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let mut pool = self.shared.pool.lock();
        pool.leave(self.badge.key, self.shared.now());
        self.shared.release(pool, None);
        if std::thread::panicking() {
            self.shared.fail(Error::internal("a worker panicked outside its handler"));
        }
    }
}

fn reject_tombstones(batch: &mut Vec<Record>) -> Result<(), Fault> {
    let tombstones: Vec<_> = (0..batch.len()).filter(|&at| batch[at].value().is_none()).collect();
    if tombstones.is_empty() {
        return Ok(());
    }
    batch.clear();
    Err(Failure::reject("the record is a tombstone").blame(tombstones).into_fault())
}

fn panic_fault(panic: &(dyn Any + Send)) -> Fault {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Fault::new(FailureKind::Retry, Cause::Panic, capped(&format!("the handler panicked: {text}")))
}
