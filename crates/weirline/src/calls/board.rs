//! The calls in flight, and what each needs next.
//!
//! A worker takes one call off the board for one step, and leaves all else here. So a call that
//! blocks its thread holds nothing that another worker could not take over.

use std::collections::VecDeque;

use weirline_core::CallId;

use super::roster::{Roster, Summons};
use super::seat::{self, Outcome, Seat, Step};
use crate::Record;
use crate::kafka::raw;

/// Memory takes about as long to answer as this many steps take.
const LEAD: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Vacant,
    /// A worker has its seat.
    Taken,
    TakenAndWoken,
    Waiting,
    /// It is in the queue.
    Woken,
}

/// Kept apart from the seat, so that thousands fit in the cache.
#[derive(Clone, Copy)]
struct Mark {
    state: State,
    next_step: Step,
}

struct Place {
    call: CallId,
    seat: Option<Seat>,
}

/// Calls that the scheduler has started, and that the handler has not been given yet.
#[derive(Default)]
pub(super) struct Unbegun {
    /// Each with the number of its records.
    pub(super) calls: VecDeque<(CallId, usize)>,
    pub(super) records: VecDeque<Record>,
}

impl Unbegun {
    /// Takes all out of `later`.
    pub(super) fn append(&mut self, later: &mut Self) {
        if self.calls.is_empty() {
            return std::mem::swap(self, later);
        }
        self.calls.append(&mut later.calls);
        self.records.append(&mut later.records);
    }
}

/// One step of one call. There is no seat if the place is new.
pub(super) struct Job {
    pub(super) place: usize,
    pub(super) seat: Option<Seat>,
    pub(super) step: Step,
}

pub(crate) struct Board {
    pub(crate) roster: Roster,
    pub(super) unbegun: Unbegun,
    /// Ended, and not known to the scheduler yet.
    pub(super) ended: Vec<(CallId, Outcome)>,
    /// The scheduler may have a call to start.
    pub(super) has_offer: bool,
    places: Vec<Place>,
    marks: Vec<Mark>,
    vacant: Vec<usize>,
    woken: VecDeque<usize>,
}

impl Board {
    pub(crate) fn new(concurrency: usize) -> Self {
        let (unbegun, ended, has_offer, places, marks, vacant, woken) = Default::default();
        Self {
            roster: Roster::new(concurrency),
            unbegun,
            ended,
            has_offer,
            places,
            marks,
            vacant,
            woken,
        }
    }

    pub(super) fn call_at(&self, place: usize) -> CallId {
        self.places[place].call
    }

    pub(super) fn needs_worker(&self) -> bool {
        self.has_offer
            || !(self.unbegun.calls.is_empty() && self.woken.is_empty() && self.ended.is_empty())
    }

    /// Finds a worker if one is needed, and none is expected.
    #[inline]
    pub(super) fn summons(&mut self) -> Option<Summons> {
        (!self.roster.expects_worker() && self.needs_worker()).then(|| self.roster.summon())?
    }

    /// Notes that the scheduler has a call to start.
    pub(crate) fn offer(&mut self) -> Option<Summons> {
        self.has_offer = true;
        self.summons()
    }

    /// A wake-up may be a stale one, of an earlier call in this place. That costs only a step.
    #[inline]
    pub(super) fn wake(&mut self, place: usize) -> Option<Summons> {
        self.mark_woken(place);
        self.summons()
    }

    #[inline]
    fn mark_woken(&mut self, place: usize) {
        let state = &mut self.marks[place].state;
        match state {
            State::Taken => *state = State::TakenAndWoken,
            State::Waiting => {
                *state = State::Woken;
                self.woken.push_back(place);
                raw::prefetch(std::ptr::from_ref(&self.places[place].seat).addr());
            }
            State::Vacant | State::TakenAndWoken | State::Woken => {}
        }
    }

    /// New calls go first, as their timeouts are running. Their records are put in `batch`.
    #[inline]
    pub(super) fn take(&mut self, batch: &mut Vec<Record>) -> Option<Job> {
        let Some((call, count)) = self.unbegun.calls.pop_front() else { return self.take_woken() };
        match count {
            1 => batch.extend(self.unbegun.records.pop_front()),
            _ => batch.extend(self.unbegun.records.drain(..count)),
        }
        let mark = Mark { state: State::Taken, next_step: Step::Resume };
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.places.push(Place { call, seat: None });
            self.marks.push(mark);
            self.places.len() - 1
        });
        (self.places[place].call, self.marks[place]) = (call, mark);
        Some(Job { place, seat: self.places[place].seat.take(), step: Step::Begin })
    }

    #[inline]
    fn take_woken(&mut self) -> Option<Job> {
        if let Some(soon) = self.woken.get(LEAD).and_then(|&soon| self.places[soon].seat.as_ref()) {
            seat::prefetch(soon);
        }
        let place = self.woken.pop_front()?;
        self.marks[place].state = State::Taken;
        Some(Job { place, seat: self.places[place].seat.take(), step: self.marks[place].next_step })
    }

    #[inline]
    pub(super) fn put_back(&mut self, place: usize, seat: Seat, outcome: Option<Outcome>) {
        self.places[place].seat = Some(seat);
        let next = if outcome.is_some() { State::Vacant } else { State::Waiting };
        let before = std::mem::replace(&mut self.marks[place].state, next);
        if let Some(outcome) = outcome {
            self.ended.push((self.places[place].call, outcome));
            self.vacant.push(place);
        } else if before == State::TakenAndWoken {
            self.mark_woken(place);
        }
    }

    /// Wakes each call for which `verdict` gives a last step. That is told whether the call is still
    /// in the step in which it was last woken.
    pub(super) fn cancel(&mut self, mut verdict: impl FnMut(CallId, bool) -> Option<Step>) {
        for place in 0..self.places.len() {
            let state = self.marks[place].state;
            if state != State::Vacant
                && let Some(step) = verdict(self.places[place].call, state == State::TakenAndWoken)
            {
                self.marks[place].next_step = step;
                self.mark_woken(place);
            }
        }
    }

    /// For the end of the run. They are to be dropped outside the lock, which their wakers take.
    pub(super) fn clear(&mut self) -> Vec<Seat> {
        self.unbegun = Unbegun::default();
        self.places.iter_mut().filter_map(|place| place.seat.take()).collect()
    }
}
