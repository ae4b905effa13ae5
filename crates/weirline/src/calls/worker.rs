//! A worker: a task or thread that makes one call after another.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use weirline_core::{Cause, FailureKind, Fault, Time};

use super::handler::Handler;
use super::pool::{Badge, Pool, Turn, Visit};
use super::tray;
use crate::engine::shared::Shared;
use crate::failure::capped;
use crate::{Error, screen};

/// For calls this short, a second worker would only fight over the lock.
const QUICK_CALL: Duration = Duration::from_micros(2);
const QUICK_STREAK: u32 = 4;
/// How long a worker whose calls never wait may keep its thread from other tasks.
const TIME_SLICE: Duration = Duration::from_micros(500);
/// About what a worker's task holds beside the worker and the handler's future.
const OWN_FRAMES: usize = 192;

pub(super) struct Worker {
    shared: Arc<Shared>,
    badge: Badge,
    visit: Visit,
    /// When it last had to wait, or `None` if it has just done so.
    awake_since: Option<Time>,
    quick_calls: u32,
}

impl Worker {
    pub(super) fn new(shared: Arc<Shared>, badge: Badge) -> Self {
        let visit = Visit { key: badge.key, ..Visit::default() };
        Self { shared, badge, visit, awake_since: None, quick_calls: 0 }
    }

    #[expect(clippy::manual_async_fn, reason = "an async fn would hold the worker twice")]
    pub(super) fn work<H: Handler>(mut self, handler: Arc<H>) -> impl Future<Output = ()> {
        async move { self.keep_working(&*handler).await }
    }

    async fn keep_working<H: Handler>(&mut self, handler: &H) {
        self.visit.home = std::ptr::from_mut(self).addr();
        loop {
            match self.visit.turn {
                Turn::Call => self.visit.outcome = Some(self.call(handler).await),
                Turn::Yield => {
                    tokio::task::yield_now().await;
                    (self.visit.turn, self.awake_since) = (Turn::Call, None);
                }
                Turn::Idle => {
                    let (pool, key) = (&self.shared.pool, self.badge.key);
                    let is_called = |context: &mut Context<'_>| {
                        pool.lock().report_for_work(key, context.waker())
                    };
                    poll_fn(
                        |context| if is_called(context) { Poll::Ready(()) } else { Poll::Pending },
                    )
                    .await;
                    (self.quick_calls, self.awake_since) = (0, None);
                }
                Turn::End => return,
            }
            let has_waited = self.visit.outcome.is_some() && self.awake_since.is_none();
            if has_waited && self.visit.is_crowded {
                tray::visit_with_others(&self.shared, &mut self.visit).await;
                self.awake_since = Some(self.visit.served_at);
            } else {
                self.visit_alone();
            }
        }
    }

    #[inline]
    fn note_time(&mut self, now: Time) {
        if self.visit.outcome.is_some() {
            self.quick_calls = match now < self.visit.served_at + QUICK_CALL {
                true => (self.quick_calls + 1).min(2 * QUICK_STREAK),
                false => self.quick_calls.saturating_sub(QUICK_STREAK),
            };
        }
        if now > *self.awake_since.get_or_insert(now) + TIME_SLICE {
            self.visit.turn = Turn::Yield;
        }
    }

    #[inline]
    fn visit_alone(&mut self) {
        let now = self.shared.now();
        self.note_time(now);
        let mut pool = self.shared.pool.lock();
        pool.serve(&mut self.visit, now);
        // Work that is ready is left for this worker, in the hope that its call is quick again.
        let works_alone = self.quick_calls >= QUICK_STREAK && self.visit.turn != Turn::End;
        let summons = if works_alone { None } else { pool.summon(now) };
        self.shared.release(pool, summons);
    }

    /// A success gives how many records were skipped.
    async fn call<H: Handler>(&mut self, handler: &H) -> Result<usize, Box<Fault>> {
        let skipped = screen::apply(&self.shared.settings, &mut self.visit.batch)?;
        if self.visit.batch.is_empty() {
            return Ok(skipped.len());
        }
        // Made on the first poll, the handler's future is made in place and under the same guard.
        let mut call =
            pin!(async { handler.call(&mut self.visit.batch, &mut self.visit.emitted).await });
        let mut is_first_poll = true;
        poll_fn(|context| {
            if !is_first_poll {
                let bytes = size_of::<Self>() + OWN_FRAMES + size_of_val(&*call);
                tray::prefetch(std::mem::take(&mut self.visit.follower), bytes);
            }
            match catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(context))) {
                Ok(Poll::Ready(answer)) => return Poll::Ready(skipped.account_for(answer)),
                Err(panic) => return Poll::Ready(Err(panic_fault(&*panic).into())),
                Ok(Poll::Pending) => self.awake_since = None,
            }
            // A cancellation wakes the task, so the first poll need not touch the flag.
            if !std::mem::take(&mut is_first_poll) && self.badge.cancel.load(Relaxed) {
                return Poll::Ready(Err(Pool::timeout_fault(&self.shared.settings.policy)));
            }
            if std::mem::take(&mut self.quick_calls) >= QUICK_STREAK {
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

pub(crate) fn panic_fault(panic: &(dyn Any + Send)) -> Fault {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Fault::new(FailureKind::Retry, Cause::Panic, capped(&format!("the handler panicked: {text}")))
}
