//! Watching and steering a running engine.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use weirline_core::{EvictError, PartitionId};

use crate::Status;
use crate::engine::shared::Shared;

const DEAD_AFTER: Duration = Duration::from_secs(30);

/// Watches and steers an engine, from any thread. It is cheap to clone.
///
/// ```no_run
/// # async fn example() -> Result<(), weirline::Error> {
/// let engine = weirline::Engine::builder("localhost:9092", "billing").topic("payments");
/// let handle = engine.handle();
/// let running = tokio::spawn(engine.run(|_record| async { Ok(()) }));
///
/// for partition in handle.status().partitions {
///     println!("{} {}: {:?}", partition.topic, partition.partition, partition.blocked_by);
/// }
/// handle.stop();
/// running.await.unwrap()
/// # }
/// ```
#[derive(Clone)]
pub struct Handle {
    pub(crate) shared: Arc<OnceLock<Arc<Shared>>>,
    pub(crate) stop: CancellationToken,
}

/// Why the engine cannot do what a [`Handle`] asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ControlError {
    /// Another member has the partition, or the engine is not running.
    #[error("{topic}[{partition}] is not assigned to this engine")]
    NotAssigned {
        /// The topic asked for.
        topic: String,
        /// The partition asked for.
        partition: i32,
    },
    /// The record is not one that can be evicted.
    #[error("cannot evict offset {offset}: {reason}")]
    NotEvictable {
        /// The offset asked for.
        offset: i64,
        /// Why not.
        reason: String,
    },
}

impl Handle {
    pub(crate) fn new() -> Self {
        Self { shared: Arc::default(), stop: CancellationToken::new() }
    }

    /// The engine's state, in all and by partition. After the run, its final counts.
    pub fn status(&self) -> Status {
        let starting = || Status { not_ready: Some("it is starting".into()), ..Status::default() };
        self.shared.get().map_or_else(starting, |shared| Status::of(shared))
    }

    /// Its metrics, in Prometheus' text format. They are worked out only when asked for.
    pub fn metrics(&self) -> String {
        self.shared.get().map_or_default(|shared| crate::status::exposition(shared))
    }

    /// Whether the engine's own loops run, or have yet to start. An outage of the sink or the brokers
    /// does not change that, as a restart would not help.
    pub fn is_alive(&self) -> bool {
        self.shared.get().is_none_or(|shared| {
            [&shared.polls, &shared.ticks].iter().all(|it| it.silence(shared.now()) < DEAD_AFTER)
        })
    }

    /// Starts a graceful stop.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// Whether the engine has been asked to stop, or has ended.
    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Starts no more calls for a partition, and stops fetching it. That lasts until
    /// [`resume`](Self::resume), also if the partition leaves this engine and comes back.
    pub fn pause(&self, topic: &str, partition: i32) -> Result<(), ControlError> {
        let (shared, id) = self.find(topic, partition)?;
        shared.set_paused(id, true);
        Ok(())
    }

    /// Ends a [`pause`](Self::pause), and tries a bad record that has stopped the partition again.
    pub fn resume(&self, topic: &str, partition: i32) -> Result<(), ControlError> {
        let (shared, id) = self.find(topic, partition)?;
        shared.set_paused(id, false);
        shared.settings.refusals.forget_all();
        shared.update(|scheduler, now| scheduler.unblock(id, now));
        Ok(())
    }

    /// Permits `count` more dead letters, which releases records of a `rejecting` engine.
    pub fn allow_dead_letters(&self, count: u64) {
        if let Some(shared) = self.shared.get() {
            shared.update(|scheduler, _| scheduler.allow_dead_letters(count));
        }
    }

    /// Tries the records that a `rejecting` engine holds back again, as after a change of rules.
    pub fn retry_rejected(&self) {
        if let Some(shared) = self.shared.get() {
            shared.update(|scheduler, now| scheduler.retry_parked(now));
        }
    }

    /// Has `count` records of a call that is succeeding counted as skipped instead of applied.
    pub fn count_skipped(&self, count: u64) {
        if let Some(shared) = self.shared.get() {
            shared.skipped_by_sink.fetch_add(count, std::sync::atomic::Ordering::Relaxed);
        }
    }

    /// Sends a stuck record to the dead-letter topic, as `Evicted`. A running call is cancelled.
    /// [`BlockedBy`](crate::BlockedBy) gives the offset.
    pub fn evict(&self, topic: &str, partition: i32, offset: i64) -> Result<(), ControlError> {
        let (shared, id) = self.find(topic, partition)?;
        let refused =
            |why: EvictError| ControlError::NotEvictable { offset, reason: why.to_string() };
        shared.update(|scheduler, now| scheduler.evict(id, offset, now)).map_err(refused)
    }

    fn find(
        &self,
        topic: &str,
        partition: i32,
    ) -> Result<(&Arc<Shared>, PartitionId), ControlError> {
        let found = self.shared.get().and_then(|shared| {
            let mut assignments = shared.assignments().into_iter();
            let wanted =
                assignments.find(|a| (&*a.name.topic, a.name.partition) == (topic, partition));
            Some((shared, wanted?.id))
        });
        found.ok_or_else(|| ControlError::NotAssigned { topic: topic.into(), partition })
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
