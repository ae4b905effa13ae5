//! Ends a run that is to stop when it has caught up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ractor::ActorRef;
use tokio::time::sleep;
use weirline_core::Time;

use super::assignment::Assignment;
use super::blocking;
use super::committer::{Flush, flush};
use super::shared::Shared;
use crate::kafka::{Consumer, REQUEST_TIMEOUT, TopicPartition, offsets};
use crate::{Error, PartitionStart};

/// How often the brokers are asked about other members' partitions.
const ASK_INTERVAL: Duration = Duration::from_millis(250);

/// Stops the engine when the group, with any other members, has committed the ends in `plan`.
pub(crate) async fn stop_when_caught_up(
    shared: Arc<Shared>,
    consumer: Arc<Consumer>,
    committer: ActorRef<Flush>,
    plan: Arc<Vec<PartitionStart>>,
) -> Result<(), Error> {
    let behind = plan.iter().filter(|partition| partition.start != partition.end);
    let ends: BTreeMap<TopicPartition, i64> = behind.map(|p| (p.name(), p.end)).collect();
    let mut asked_at = Time::ZERO;
    loop {
        sleep(Duration::from_millis(20)).await;
        let has_joined = shared.has_joined.load(Relaxed);
        let (assignments, now) = (shared.assignments(), shared.now());
        let is_done = |a: &Arc<Assignment>| {
            let report = shared.pool.lock().scheduler.report(a.id, now);
            report.is_some_and(|it| {
                it.releasing == 0 && ends.get(&a.name).is_none_or(|&end| it.position >= end)
            })
        };
        let waits_for_others = assignments.len() < plan.len() && now < asked_at + ASK_INTERVAL;
        // Until it has joined, a bookmark may yet move the commits back, or a hold need releasing.
        let may_rewind = shared.settings.bookmarks.is_some() && !ends.is_empty();
        if (!has_joined && (may_rewind || shared.settings.holds_keys()))
            || waits_for_others
            || !assignments.iter().all(is_done)
            || !flush(&committer).await
        {
            continue;
        }
        asked_at = now;
        let names: Vec<_> = ends.keys().cloned().collect();
        let commits =
            blocking(&consumer, move |c| offsets::committed(c, &names, REQUEST_TIMEOUT)).await;
        let reached = |(commit, &end): (&Option<offsets::Commit>, &i64)| {
            commit.as_ref().is_some_and(|c| c.offset >= end)
        };
        if commits.is_ok_and(|commits| commits.iter().zip(ends.values()).all(reached)) {
            shared.stop.cancel();
            return Ok(());
        }
    }
}
