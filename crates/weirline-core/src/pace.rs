//! Keeps one member to its share of the group's rate limit.

use std::time::Duration;

use crate::Time;

/// Time that went unused is kept for this long, so that late timers cost no rate.
const SLACK: Duration = Duration::from_millis(25);

pub(crate) struct Pace {
    /// Records a second, for the group.
    limit: f64,
    /// This member's, from the partitions that it owns.
    share: f64,
    /// No call starts before this time.
    pub(crate) until: Time,
}

impl Pace {
    pub(crate) fn new(limit: f64) -> Self {
        Self { limit, share: limit, until: Time::ZERO }
    }

    pub(crate) fn set_share(&mut self, owned: usize, total: usize) {
        self.share = self.limit * owned.max(1) as f64 / total.max(owned).max(1) as f64;
    }

    /// A larger batch would be a burst.
    pub(crate) fn largest_batch(&self) -> usize {
        ((self.share * SLACK.as_secs_f64()) as usize).max(1)
    }

    fn time_for(&self, records: usize) -> Duration {
        Duration::from_secs_f64(records as f64 / self.share)
    }

    pub(crate) fn charge(&mut self, records: usize, now: Time) {
        self.until = self.until.max(now.saturating_sub(SLACK)) + self.time_for(records);
    }

    /// For records that never reached the sink.
    pub(crate) fn refund(&mut self, records: usize) {
        self.until = self.until.saturating_sub(self.time_for(records));
    }
}
