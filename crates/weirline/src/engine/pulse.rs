//! Signs of life of one of the engine's own loops.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use weirline_core::Time;

/// The longest gap is remembered for this long at least.
const MEMORY: Duration = Duration::from_secs(30);

/// Only its loop writes it. Times are in microseconds.
#[derive(Default)]
pub(crate) struct Pulse {
    /// 0 until the loop has started.
    beat_at: AtomicU64,
    longest_gap: AtomicU64,
    longest_at: AtomicU64,
}

impl Pulse {
    pub(crate) fn beat(&self, now: Time) {
        let (gap, now) = (self.silence(now).as_micros() as u64, now.as_micros() as u64);
        self.beat_at.store(now, Relaxed);
        if gap >= self.longest_gap.load(Relaxed)
            || now > self.longest_at.load(Relaxed) + MEMORY.as_micros() as u64
        {
            self.longest_gap.store(gap, Relaxed);
            self.longest_at.store(now, Relaxed);
        }
    }

    pub(crate) fn has_started(&self) -> bool {
        self.beat_at.load(Relaxed) > 0
    }

    pub(crate) fn silence(&self, now: Time) -> Duration {
        let beat_at = Some(self.beat_at.load(Relaxed)).filter(|&at| at > 0);
        beat_at.map_or(Duration::ZERO, |at| now.saturating_sub(Duration::from_micros(at)))
    }

    pub(crate) fn longest_gap(&self, now: Time) -> Duration {
        Duration::from_micros(self.longest_gap.load(Relaxed)).max(self.silence(now))
    }
}
