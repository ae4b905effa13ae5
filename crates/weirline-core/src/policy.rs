//! The settings that shape the scheduler's decisions.

use std::time::Duration;

use serde::Deserialize;

use crate::lanes::LaneId;

/// Which records must not run at the same time.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Ordering {
    /// Records of one key in one partition run in offset order. Keyless records have no order.
    #[default]
    Key,
    /// All records of a partition run in offset order.
    Partition,
    /// Any records may run at the same time.
    None,
}

impl Ordering {
    pub(crate) fn lane(self, key_hash: Option<u64>) -> Option<LaneId> {
        match self {
            Self::Key => key_hash.map(|hash| LaneId::new(hash).unwrap_or(LaneId::MIN)),
            Self::Partition => Some(LaneId::MIN),
            Self::None => None,
        }
    }
}

/// What happens to a record that cannot succeed.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum DeadLetterPolicy {
    /// It goes to the dead-letter topic, and later records of its key go on.
    #[default]
    Continue,
    /// It goes to the dead-letter topic, and later records of its key follow it. They run, in
    /// order, once it has been replayed or discarded.
    HoldKey,
    /// Its partition stops, with the record uncommitted, until an operator evicts it or resumes.
    PausePartition,
    /// The engine stops with the record uncommitted.
    Stop,
}

/// How long a failing record is tried.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    /// Failed attempts that a record may use up, once there is evidence against it.
    pub attempts: u32,
    /// How long it may keep failing, once there is evidence against it.
    pub deadline: Duration,
    /// The wait after the first failure. It doubles with each one after.
    pub backoff: Duration,
    /// The longest wait.
    pub max_backoff: Duration,
}

impl RetryPolicy {
    /// The wait after `failures` failures, less up to a fifth so that retries spread out.
    pub(crate) fn wait_after(&self, failures: u32, rng: &mut fastrand::Rng) -> Duration {
        let factor = 2u32.saturating_pow(failures.saturating_sub(1));
        let full = self.backoff.saturating_mul(factor).min(self.max_backoff);
        full - full.mul_f64(rng.f64() / 5.0)
    }
}

/// Everything the scheduler needs to know about the user's settings.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Which records keep their order.
    pub ordering: Ordering,
    /// Calls in flight, over all partitions.
    pub concurrency: usize,
    /// Whether that is only a ceiling, under which the sink's own limit is looked for.
    pub tunes_concurrency: bool,
    /// Calls in flight for one partition.
    pub partition_concurrency: usize,
    /// Records a second that the whole group may give the handler.
    pub rate_limit: Option<f64>,
    /// The longest a call may take.
    pub timeout: Duration,
    /// The most records in one call.
    pub batch_records: usize,
    /// How long a partition may gather records before it runs a batch that is not full.
    pub batch_wait: Duration,
    /// How long a failing record is tried.
    pub retry: RetryPolicy,
    /// What happens to a record that cannot succeed.
    pub dead_letter: DeadLetterPolicy,
    /// Dead letters that may be published before successes have to pay for more.
    pub burst: u64,
    /// Bytes for keeping track of held records. Beyond them, records of held keys wait in memory.
    pub hold_memory: usize,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            ordering: Ordering::default(),
            concurrency: 64,
            tunes_concurrency: false,
            partition_concurrency: usize::MAX,
            rate_limit: None,
            timeout: Duration::from_secs(30),
            batch_records: 500,
            batch_wait: Duration::ZERO,
            retry: RetryPolicy {
                attempts: 10,
                deadline: Duration::from_secs(120),
                backoff: Duration::from_millis(100),
                max_backoff: Duration::from_secs(10),
            },
            dead_letter: DeadLetterPolicy::default(),
            burst: 1000,
            hold_memory: 32 << 20,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_cap_and_jitter_only_shortens_them() {
        let retry = Policy::default().retry;
        let mut rng = fastrand::Rng::with_seed(1);
        for (failures, full_ms) in [(1, 100), (2, 200), (7, 6400), (8, 10_000), (u32::MAX, 10_000)]
        {
            let full = Duration::from_millis(full_ms);
            let waits: Vec<_> = (0..100).map(|_| retry.wait_after(failures, &mut rng)).collect();
            assert!(waits.iter().all(|wait| (full * 4 / 5..=full).contains(wait)));
            assert!(waits.iter().any(|wait| *wait != waits[0]));
        }
    }
}
