//! How long calls take.

use std::time::Duration;

use hdrhistogram::Histogram;
use weirline_core::Time;

use crate::Latency;

const AN_HOUR_IN_MICROSECONDS: u64 = 3_600_000_000;
/// Percentiles are over the last one to two of these.
const PERIOD: Duration = Duration::from_secs(15);

pub(crate) struct Latencies {
    current: Histogram<u64>,
    previous: Histogram<u64>,
    turned_at: Time,
    /// The number and the total seconds of the calls before the current period.
    earlier: (u64, f64),
}

impl Latencies {
    pub(crate) fn new() -> Self {
        let new = || Histogram::new_with_max(AN_HOUR_IN_MICROSECONDS, 2).expect("valid bounds");
        Self { current: new(), previous: new(), turned_at: Time::ZERO, earlier: (0, 0.0) }
    }

    /// Counts calls that started together, and have ended now.
    pub(crate) fn add(&mut self, (started_at, calls): (Time, u64), now: Time) {
        if calls > 0 {
            let took = now.saturating_sub(started_at).as_micros() as u64;
            self.current.saturating_record_n(took, calls);
        }
    }

    fn totals(&self) -> (u64, f64) {
        let calls = self.current.len();
        (self.earlier.0 + calls, self.earlier.1 + self.current.mean() * calls as f64 / 1e6)
    }

    /// Starts a new period, if it is time.
    pub(crate) fn turn(&mut self, now: Time) {
        if now >= self.turned_at + PERIOD {
            (self.earlier, self.turned_at) = (self.totals(), now);
            std::mem::swap(&mut self.current, &mut self.previous);
            self.current.reset();
        }
    }

    pub(crate) fn summary(&self) -> Latency {
        let (recent, (calls, total_seconds)) =
            (self.current.clone() + &self.previous, self.totals());
        let [p50_us, p99_us, p999_us] =
            [0.5, 0.99, 0.999].map(|share| recent.value_at_quantile(share));
        Latency { p50_us, p99_us, p999_us, max_us: recent.max(), calls, total_seconds }
    }
}
