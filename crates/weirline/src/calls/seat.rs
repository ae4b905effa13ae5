//! A seat: room for the future of one call after another, which any worker can advance.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::task::{ArcWake, waker_ref};
use weirline_core::{Cause, FailureKind, Fault, Policy};

use super::handler::{Answer, Handler, Outputs};
use crate::Record;
use crate::engine::shared::Shared;
use crate::failure::capped;
use crate::kafka::raw::{self, CACHE_LINE};
use crate::screen::{self, Skipped};
use crate::settings::FOREVER;

const MOST_PREFETCHED: usize = 16 * CACHE_LINE;

pub(super) enum Outcome {
    /// With how many records were skipped.
    Done(usize),
    Emitted(Outputs),
    Failed(Box<Fault>),
}

/// What a worker is to do with a seat.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    Begin,
    Resume,
    /// Take the answer if it has come, and otherwise drop the call.
    CutOff,
    /// Its records may be running again by now, here or at another member, so it gets no further.
    Drop,
}

pub(super) type Seat = Pin<Box<dyn Advance>>;

/// Hides the type of the handler's future, with no allocation for each call.
pub(super) trait Advance: Send {
    /// Gives nothing while the call waits. [`Step::Begin`] takes its records out of `batch`.
    fn advance(self: Pin<&mut Self>, step: Step, batch: &mut Vec<Record>) -> Option<Outcome>;
}

/// Makes the seats for one handler.
pub(super) type Joiner = Arc<dyn Fn(Bell) -> Seat + Send + Sync>;

pub(super) fn joiner<H: Handler>(handler: Arc<H>) -> Joiner {
    Arc::new(move |bell| {
        let handler = handler.clone();
        let begin = move |batch: &mut Vec<Record>| handler.call(batch);
        Box::pin(Typed { bell: Arc::new(bell), begin, skipped: Skipped::default(), call: None })
    })
}

/// The waker of a seat's calls.
pub(super) struct Bell {
    pub(super) shared: Arc<Shared>,
    pub(super) place: usize,
}

impl Bell {
    #[cold]
    fn leave_out(&self, suspects: &[usize]) -> Option<Vec<usize>> {
        let call = self.shared.board.lock().call_at(self.place);
        self.shared.update(|scheduler, now| scheduler.leave_out(call, suspects, now))
    }
}

impl ArcWake for Bell {
    fn wake_by_ref(bell: &Arc<Self>) {
        let summons = bell.shared.board.lock().wake(bell.place);
        bell.shared.summon(summons);
    }
}

pin_project_lite::pin_project! {
    struct Typed<B, F> {
        bell: Arc<Bell>,
        begin: B,
        skipped: Skipped,
        #[pin]
        call: Option<F>,
    }
}

impl<B, F> Advance for Typed<B, F>
where
    B: Fn(&mut Vec<Record>) -> F + Send,
    F: Future<Output = Answer> + Send,
{
    fn advance(mut self: Pin<&mut Self>, step: Step, batch: &mut Vec<Record>) -> Option<Outcome> {
        let stepped = catch_unwind(AssertUnwindSafe(|| self.as_mut().take_step(step, batch)));
        let outcome = stepped.unwrap_or_else(|panic| {
            batch.clear();
            Some(Outcome::Failed(panic_fault(&*panic).into()))
        })?;
        // A panic in a destructor changes nothing about what the call has done.
        let _ = catch_unwind(AssertUnwindSafe(|| self.project().call.set(None)));
        Some(outcome)
    }
}

impl<B: Fn(&mut Vec<Record>) -> F, F: Future<Output = Answer>> Typed<B, F> {
    #[inline]
    fn take_step(self: Pin<&mut Self>, step: Step, batch: &mut Vec<Record>) -> Option<Outcome> {
        let mut this = self.project();
        let timed_out = || Outcome::Failed(timeout_fault(&this.bell.shared.settings.policy));
        match step {
            Step::Begin => {
                let leave_out = |suspects: &[usize]| this.bell.leave_out(suspects);
                *this.skipped = match screen::apply(&this.bell.shared.settings, batch, leave_out) {
                    Ok(skipped) if batch.is_empty() => return Some(Outcome::Done(skipped.len())),
                    Ok(skipped) => skipped,
                    Err(fault) => return Some(Outcome::Failed(fault)),
                };
                this.call.set(Some((this.begin)(batch)));
            }
            Step::Resume | Step::CutOff => {}
            Step::Drop => return Some(timed_out()),
        }
        let call = this.call.as_pin_mut().expect("a call has begun");
        match call.poll(&mut Context::from_waker(&waker_ref(this.bell))) {
            Poll::Ready(Ok(None)) => Some(Outcome::Done(this.skipped.len())),
            Poll::Ready(Ok(Some(outputs))) => Some(Outcome::Emitted(outputs)),
            Poll::Ready(Err(failure)) => Some(Outcome::Failed(this.skipped.account_for(failure))),
            Poll::Pending => (step == Step::CutOff).then(timed_out),
        }
    }
}

/// A call that has waited has left the cache.
#[inline]
pub(super) fn prefetch(seat: &Seat) {
    let start = std::ptr::from_ref(&**seat).addr();
    let end = start + size_of_val(&**seat).min(MOST_PREFETCHED);
    (start & !(CACHE_LINE - 1)..end).step_by(CACHE_LINE).for_each(raw::prefetch);
}

pub(super) fn timeout_fault(policy: &Policy) -> Box<Fault> {
    let message = match policy.timeout {
        FOREVER => "the call was cut off with no answer".into(),
        timeout => format!("the call was cut off with no answer (timeout {timeout:?})"),
    };
    Fault::new(FailureKind::Retry, Cause::Timeout, message).into()
}

pub(crate) fn panic_fault(panic: &(dyn Any + Send)) -> Fault {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Fault::new(FailureKind::Retry, Cause::Panic, capped(&format!("the handler panicked: {text}")))
}
