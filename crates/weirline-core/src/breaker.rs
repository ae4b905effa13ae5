//! Slows a partition down to single probes while the sink says that it is unavailable.

use std::time::Duration;

use crate::{RetryPolicy, Time};

/// Calls in a row, each refused for the first time, that mean the sink rather than a few keys.
const REFUSALS_TO_TRIP: u32 = 5;
/// Bounds how long a sink that is back goes unnoticed.
const LONGEST_PROBE_GAP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Breaker {
    refusals: u32,
    probes: u32,
    /// Set while the breaker is open.
    next_probe: Option<Time>,
    /// The sink refused a call, and none has succeeded since.
    refusing: bool,
}

impl Breaker {
    pub(crate) fn next_probe(&self) -> Option<Time> {
        self.next_probe
    }

    /// Whether it has been open for long enough to be an outage rather than a hiccup.
    pub(crate) fn is_probing(&self) -> bool {
        self.probes > 1
    }

    pub(crate) fn is_refusing(&self) -> bool {
        self.refusing
    }

    pub(crate) fn refused(&mut self, first_time: bool, not_before: Time) {
        self.refusing = true;
        self.refusals += u32::from(first_time);
        if self.refusals >= REFUSALS_TO_TRIP {
            self.next_probe = self.next_probe.max(Some(not_before));
        }
    }

    /// Spaces the next probe from this one's start, so that a hung probe does not stop probing.
    pub(crate) fn probing(&mut self, now: Time, retry: &RetryPolicy, rng: &mut fastrand::Rng) {
        self.probes = self.probes.saturating_add(1);
        self.next_probe = Some(now + Self::gap(self.probes + 1, retry, rng));
    }

    pub(crate) fn gap(probes: u32, retry: &RetryPolicy, rng: &mut fastrand::Rng) -> Duration {
        let max_backoff = retry.max_backoff.min(LONGEST_PROBE_GAP);
        RetryPolicy { max_backoff, ..*retry }.wait_after(probes, rng)
    }

    /// A call was spent on a bad record, which says nothing about the sink.
    pub(crate) fn refund(&mut self, now: Time) {
        self.next_probe = self.next_probe.map(|_| now);
    }

    /// Closes the breaker, and says whether that ends an outage.
    pub(crate) fn succeeded(&mut self) -> bool {
        self.refusing && std::mem::take(self).is_probing()
    }
}
