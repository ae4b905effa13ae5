//! How long this member may assume that its partitions are still its own.
//!
//! The client learns that the group has moved on only when a broker tells it. So calls start only
//! while a recent commit proves membership, and not after the process has stood still.

use std::time::Duration;

use weirline_core::Time;

/// A gap this long between ticks means that the process was frozen.
const FREEZE: Duration = Duration::from_secs(2);

pub(crate) struct Lease {
    /// Short enough of the session timeout for calls in flight to end first.
    length: Duration,
    proved_at: Option<Time>,
    ticked_at: Time,
    thawed_at: Time,
}

pub(crate) struct Tick {
    pub(crate) valid_until: Time,
    pub(crate) was_frozen: bool,
}

impl Lease {
    pub(crate) fn new(session_timeout: Duration) -> Self {
        let length = session_timeout * 2 / 3;
        Self { length, proved_at: None, ticked_at: Time::ZERO, thawed_at: Time::ZERO }
    }

    pub(crate) fn tick(&mut self, now: Time) -> Tick {
        let was_frozen = now > self.ticked_at + FREEZE;
        if was_frozen {
            (self.proved_at, self.thawed_at) = (None, now);
        }
        self.ticked_at = now;
        Tick { valid_until: self.valid_until(), was_frozen }
    }

    /// `at` is when the request that proved membership was sent.
    pub(crate) fn renew(&mut self, at: Time) -> Time {
        if at >= self.thawed_at {
            self.proved_at = self.proved_at.max(Some(at));
        }
        self.valid_until()
    }

    pub(crate) fn wants_renewal(&self, now: Time) -> bool {
        self.proved_at.is_none_or(|at| now >= at + self.length / 4)
    }

    fn valid_until(&self) -> Time {
        self.proved_at.map_or(Time::ZERO, |at| (at + self.length).min(self.ticked_at + FREEZE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn seconds(count: u64) -> Time {
        Time::from_secs(count)
    }

    #[test]
    fn it_runs_out_before_the_session_when_no_commit_is_confirmed() {
        let mut lease = Lease::new(seconds(9));
        lease.renew(seconds(0));
        let ends: Vec<_> = (1..9).map(|now| lease.tick(seconds(now)).valid_until).collect();
        assert_eq!(ends.into_iter().max(), Some(seconds(6)));
    }

    #[test]
    fn after_a_freeze_only_a_commit_sent_since_renews_it() {
        let mut lease = Lease::new(seconds(45));
        assert_eq!(lease.renew(seconds(0)), FREEZE);
        assert_eq!(lease.tick(seconds(10)).valid_until, Time::ZERO);
        assert_eq!(lease.renew(seconds(1)), Time::ZERO);
        assert!(lease.renew(seconds(10)) > seconds(10));
    }
}
