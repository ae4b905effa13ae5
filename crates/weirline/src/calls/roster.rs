//! Who works at the board.
//!
//! While steps are quick, one worker takes them all in long rounds: a second would only fight over
//! the locks. Otherwise each worker takes one call at a time, and first sends for another.

use std::time::Duration;

use tokio::sync::oneshot;

const QUICK_STEP: Duration = Duration::from_micros(2);
/// How far steps may run over in all, and still count as quick. A thread is often preempted for less.
const TOLERATED: Duration = Duration::from_millis(10);
const MOST_OVERRUN: Duration = Duration::from_millis(20);
/// Some fifty quick steps make up for this.
const UNPROVEN: Duration = Duration::from_micros(10_100);
/// The calls that start in one quick round.
const LONG_ROUND: usize = 64;
const LEAST_GIVEN_UP_CAP: usize = 256;

/// Workers are numbered in the order of their hiring.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Badge(u64);

/// How to get one more worker going, once the lock is released.
pub(crate) enum Summons {
    Wake(oneshot::Sender<()>),
    Hire(Badge),
}

pub(crate) struct Roster {
    hired: u64,
    retired_below: u64,
    /// Without the retired, which may be stranded on a runtime that is blocked.
    present: usize,
    most_present: usize,
    idle: Vec<(Badge, oneshot::Sender<()>)>,
    /// These come back by themselves.
    yielding: Vec<Badge>,
    /// The worker that will be at the board in a moment, so that no other need be summoned.
    expected: Option<Badge>,
    /// Since the last review.
    was_expected_anew: bool,
    has_moved: bool,
    overrun: Duration,
}

impl Roster {
    pub(super) fn new(concurrency: usize) -> Self {
        Self {
            hired: 0,
            retired_below: 0,
            present: 0,
            most_present: concurrency + concurrency.max(LEAST_GIVEN_UP_CAP),
            idle: Vec::new(),
            yielding: Vec::new(),
            expected: None,
            was_expected_anew: false,
            has_moved: false,
            overrun: UNPROVEN,
        }
    }

    #[inline]
    pub(super) fn is_quick(&self) -> bool {
        self.overrun < TOLERATED
    }

    pub(super) fn round_size(&self) -> usize {
        if self.is_quick() { LONG_ROUND } else { 1 }
    }

    pub(super) fn note_round(&mut self, steps: u32, took: Duration) {
        self.overrun = (self.overrun + took).saturating_sub(QUICK_STEP * steps).min(MOST_OVERRUN);
        self.has_moved = true;
    }

    /// After a lull, steps must prove to be quick again.
    pub(super) fn note_lull(&mut self) {
        self.overrun = self.overrun.max(UNPROVEN);
    }

    #[inline]
    pub(super) fn expects_worker(&self) -> bool {
        self.expected.is_some()
    }

    fn expect(&mut self, badge: Badge) {
        (self.expected, self.was_expected_anew) = (Some(badge), true);
    }

    pub(super) fn summon(&mut self) -> Option<Summons> {
        if let Some(badge) = self.yielding.pop() {
            self.expect(badge);
            return None;
        }
        if self.is_closed() || self.is_exhausted() {
            return None;
        }
        let (badge, wake) = self.idle.pop().unzip();
        let badge = badge.unwrap_or_else(|| self.hire());
        self.expect(badge);
        Some(wake.map_or(Summons::Hire(badge), Summons::Wake))
    }

    fn hire(&mut self) -> Badge {
        (self.present, self.hired) = (self.present + 1, self.hired + 1);
        Badge(self.hired - 1)
    }

    /// Says whether there is a round for this worker, or another one takes them all.
    pub(super) fn arrive(&mut self, badge: Badge) -> bool {
        self.yielding.retain(|&other| other != badge);
        let is_awaited = self.expected.is_none_or(|expected| expected == badge);
        if is_awaited {
            self.expect(badge);
        }
        is_awaited || !self.is_quick()
    }

    /// Notes that a worker may be away for long.
    #[inline]
    pub(super) fn excuse(&mut self, badge: Badge) {
        self.expected.take_if(|expected| *expected == badge);
    }

    pub(super) fn note_yield(&mut self, badge: Badge) {
        self.yielding.extend((self.expected != Some(badge)).then_some(badge));
    }

    /// The worker is to end if the answer is an error.
    pub(super) fn rest(&mut self, badge: Badge) -> oneshot::Receiver<()> {
        let (wake, woken) = oneshot::channel();
        self.excuse(badge);
        self.idle.push((badge, wake));
        woken
    }

    pub(super) fn leave(&mut self, badge: Badge) {
        self.excuse(badge);
        self.present -= usize::from(!self.is_retired(badge));
    }

    /// Stops waiting for a worker that has not come since the last review: a call blocks its thread.
    /// Says whether any worker has ended a round.
    pub(super) fn review(&mut self) -> bool {
        if !std::mem::take(&mut self.was_expected_anew) && self.expected.take().is_some() {
            self.overrun = MOST_OVERRUN;
        }
        std::mem::take(&mut self.has_moved)
    }

    pub(super) fn present(&self) -> usize {
        self.present
    }

    /// Whether so many workers are blocked for good that no more are hired.
    pub(super) fn is_exhausted(&self) -> bool {
        self.idle.is_empty() && self.present >= self.most_present
    }

    #[inline]
    pub(super) fn is_retired(&self, badge: Badge) -> bool {
        badge.0 < self.retired_below
    }

    /// Has every present worker end after its step.
    pub(super) fn retire_all(&mut self) {
        (self.retired_below, self.expected) = (self.retired_below.max(self.hired), None);
        (self.present, self.idle, self.yielding) = Default::default();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.retired_below == u64::MAX
    }

    /// Ends all work. Gives the badge of one last worker, which clears the board.
    pub(crate) fn close(&mut self) -> Badge {
        self.retired_below = u64::MAX;
        self.retire_all();
        self.hire()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hire(roster: &mut Roster) -> Badge {
        let Some(Summons::Hire(badge)) = roster.summon() else { panic!("nobody was hired") };
        badge
    }

    #[test]
    fn a_preemption_leaves_steps_quick_but_one_long_step_in_a_hundred_does_not() {
        let mut roster = Roster::new(64);
        roster.note_round(100_000, Duration::from_millis(10));
        roster.note_round(64, Duration::from_millis(4));
        assert!(roster.is_quick());
        for round in 0..100 {
            roster.note_round(1, Duration::from_millis(5));
            roster.note_round(99, Duration::ZERO);
            assert!(round < 2 || !roster.is_quick());
        }
    }

    #[test]
    fn workers_that_take_turns_on_a_thread_hire_no_more() {
        let mut roster = Roster::new(64);
        let pair = [hire(&mut roster), hire(&mut roster)];
        roster.note_yield(pair[0]);
        for badge in pair.into_iter().cycle().skip(1).take(9) {
            assert!(roster.arrive(badge));
            roster.excuse(badge);
            assert!(roster.summon().is_none());
            roster.note_yield(badge);
        }
        assert_eq!(roster.present(), 2);
    }

    #[test]
    fn workers_that_are_stranded_and_retired_leave_room_for_new_ones() {
        let mut roster = Roster::new(64);
        assert_eq!(std::iter::from_fn(|| roster.summon()).count(), 64 + 256);
        roster.retire_all();
        hire(&mut roster);
    }

    #[test]
    fn a_quick_worker_works_alone_until_it_has_missed_a_review() {
        let mut roster = Roster::new(64);
        let (other, quick) = (hire(&mut roster), hire(&mut roster));
        roster.note_round(1000, Duration::ZERO);
        assert!(roster.arrive(quick) && !roster.arrive(other));
        roster.review();
        assert!(roster.expects_worker());
        roster.review();
        assert!(!roster.expects_worker() && roster.round_size() == 1 && roster.arrive(other));
    }
}
