//! Times a pass from its first record to its last, and checks key order as it goes.
//!
//! This does for Rust what `Meter` and `Handler` do for the JVM peers, at the same small cost.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::sync::Notify;

/// There is room for a key for each record, within these bounds.
const KEYS: [u64; 2] = [100_000, 1_000_000];

#[derive(Clone, Copy)]
pub(crate) struct Reading {
    pub(crate) at: Instant,
    pub(crate) cpu: Duration,
}

impl Reading {
    pub(crate) fn now() -> Self {
        let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        Self { at: Instant::now(), cpu: cpu.try_into().expect("CPU time is not negative") }
    }
}

pub(crate) struct Meter {
    pub(crate) target: u64,
    done: crossbeam::utils::CachePadded<AtomicU64>,
    violations: AtomicU64,
    /// For each key: twice the offset plus one during a call, and plus two after it. That one
    /// word shows reordering, repeats and overlap.
    progress: Vec<AtomicU32>,
    first: OnceLock<Reading>,
    last: OnceLock<Reading>,
    pub(crate) finished: Notify,
}

/// The number at the start of `text`.
pub(crate) fn number(text: &[u8]) -> usize {
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0, |number, digit| number * 10 + usize::from(digit - b'0'))
}

pub(crate) fn account(key: Option<&[u8]>) -> usize {
    number(&key.unwrap_or_default()["acct-".len()..])
}

pub(crate) fn peak_rss_mib() -> usize {
    weirline_testkit::memory_of(std::process::id(), "VmHWM").expect("this process") >> 20
}

impl Meter {
    pub(crate) fn new(target: u64) -> &'static Self {
        Box::leak(Box::new(Self {
            target,
            done: AtomicU64::new(0).into(),
            violations: AtomicU64::new(0),
            progress: (0..target.clamp(KEYS[0], KEYS[1])).map(|_| AtomicU32::new(0)).collect(),
            first: OnceLock::new(),
            last: OnceLock::new(),
            finished: Notify::new(),
        }))
    }

    pub(crate) fn enter(&self, account: usize, offset: i64) {
        self.first.get_or_init(Reading::now);
        let (before, open) = (self.progress[account].load(Relaxed), offset as u32 * 2 + 1);
        self.progress[account].store(open, Relaxed);
        if before % 2 == 1 || before > open {
            self.violations.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn leave(&self, account: usize, offset: i64) {
        self.progress[account].store(offset as u32 * 2 + 2, Relaxed);
        if self.done.fetch_add(1, Relaxed) + 1 == self.target {
            self.last.get_or_init(Reading::now);
            self.finished.notify_one();
        }
    }

    /// Since the first record.
    pub(crate) fn elapsed(&self) -> Duration {
        self.first.get().map_or(Duration::ZERO, |first| first.at.elapsed())
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.last.get().is_some()
    }

    pub(crate) fn violations(&self) -> u64 {
        self.violations.load(Relaxed)
    }

    pub(crate) fn result(&self) -> Value {
        let (first, last) = (self.first.get().expect("a start"), self.last.get().expect("an end"));
        json!({
            "records_per_s": (self.target as f64 / (last.at - first.at).as_secs_f64()).round(),
            "cpu_ns_per_record": (last.cpu - first.cpu).as_nanos() as u64 / self.target,
            "peak_rss_mib": peak_rss_mib(),
            "order_violations": self.violations(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_catches_reordering_repeats_and_overlap() {
        let meter = Meter::new(100);
        let call = |offset| (meter.enter(1, offset), meter.leave(1, offset));
        let violations = [5, 6, 4, 4].map(|offset| (call(offset), meter.violations()).1);
        assert_eq!(violations, [0, 0, 1, 2]);
        meter.enter(1, 7);
        meter.enter(1, 8);
        assert_eq!(meter.violations(), 3);
    }
}
