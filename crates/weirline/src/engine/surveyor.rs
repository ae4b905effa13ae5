//! Keeps an eye on the log from outside the fetches, which stand still while a partition is paused.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ractor::ActorRef;
use rdkafka::Offset;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode;
use tokio::time::{sleep, timeout};
use weirline_core::Time;

use super::assignment::Assignment;
use super::committer::{Flush, flush};
use super::shared::Shared;
use super::{blocking, guests};
use crate::kafka::{Consumer, REQUEST_TIMEOUT, TopicPartition, inspection, log_id, offsets};
use crate::{Error, PartitionStart, State, Status};

const INTERVAL: Duration = Duration::from_secs(1);
const TREND: Duration = Duration::from_secs(10);
/// A broker that has just started may not know every topic yet.
const MISSING_FOR: Duration = Duration::from_secs(5);

pub(crate) async fn survey(shared: Arc<Shared>, consumer: Arc<Consumer>) -> Result<(), Error> {
    let mut topics = Topics::default();
    let mut lags = VecDeque::new();
    let mut stalled = false;
    let mut surveyed_at = Time::ZERO;
    loop {
        let _ = timeout(INTERVAL, shared.survey_now.notified()).await;
        let assignments = shared.assignments();
        note_ends(&shared, &consumer, &assignments).await;
        let now = shared.now();
        if now < surveyed_at + INTERVAL {
            continue;
        }
        surveyed_at = now;
        let read = assignments.iter().map(|assignment| &*assignment.name.topic);
        for topic in BTreeSet::from_iter(shared.settings.topics.iter().map(|t| &**t).chain(read)) {
            topics.check(&consumer, topic, now).await?;
        }
        let sources =
            Vec::from_iter(assignments.iter().map(|assignment| assignment.source.clone()));
        let client = consumer.clone();
        blocking(&shared, move |shared| {
            shared.private_topics.look_for(&shared.settings, &client, &sources)
        })
        .await;
        if shared.settings.policy.rate_limit.is_some() {
            count_partitions(&shared, &consumer).await;
        }
        if !guests::unattached(&shared).is_empty() {
            shared.private_topics.unattached.notify_one();
        }

        let status = Status::of(&shared);
        lags.retain(|&(at, _, rebalances)| now <= at + TREND && rebalances == status.rebalances);
        lags.extend((!assignments.is_empty()).then_some((now, status.lag, status.rebalances)));
        *shared.lag_fall_per_second.lock() = match lags.front() {
            Some(&(then, lag, _)) if then < now => {
                (lag as f64 - status.lag as f64) / (now - then).as_secs_f64()
            }
            _ => 0.0,
        };
        let stuck =
            status.partitions.iter().find(|p| matches!(p.state, State::Stalled | State::Rejecting));
        if let (Some(stuck), false) = (stuck, stalled) {
            let at = stuck.blocked_by.as_ref().map_or(stuck.committed, |record| record.offset);
            tracing::warn!(
                "{}[{}] is {} at offset {at}",
                stuck.topic,
                stuck.partition,
                stuck.state
            );
        }
        stalled = stuck.is_some();
    }
}

/// Partitions that are added make this member's share of the rate smaller.
async fn count_partitions(shared: &Arc<Shared>, consumer: &Arc<Consumer>) {
    let topics = shared.settings.topics.clone();
    let count = move |consumer: &Consumer| {
        let size = |topic: &String| consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT).ok();
        let sizes = topics.iter().map(|topic| Some(inspection::partitions_in(&size(topic)?).len()));
        sizes.map(|size| size.filter(|&size| size > 0)).sum::<Option<usize>>()
    };
    if let Some(count) = blocking(consumer, count).await {
        shared.update(|scheduler, _| scheduler.set_group_partitions(count));
    }
}

async fn note_ends(shared: &Shared, consumer: &Arc<Consumer>, assignments: &[Arc<Assignment>]) {
    let names: Vec<_> = assignments.iter().map(|assignment| assignment.name.clone()).collect();
    let ends = blocking(consumer, move |c| offsets::bounds(c, &names, Offset::End, INTERVAL)).await;
    for (assignment, end) in assignments.iter().zip(ends.unwrap_or_default()) {
        let mut offsets = assignment.offsets.lock();
        if offsets.committed >= offsets.end {
            offsets.moved_at = shared.now();
        }
        offsets.end = end;
    }
}

/// Notices a topic that is deleted or made anew, whose old offsets mean nothing any more.
#[derive(Default)]
struct Topics {
    ids: BTreeMap<String, u32>,
    missing_since: BTreeMap<String, Time>,
}

impl Topics {
    async fn check(
        &mut self,
        consumer: &Arc<Consumer>,
        topic: &str,
        now: Time,
    ) -> Result<(), Error> {
        let name = topic.to_owned();
        let reason = match blocking(consumer, move |consumer| log_id(consumer, &name)).await {
            Ok(id) => {
                self.missing_since.remove(topic);
                if id == 0 || *self.ids.entry(topic.into()).or_insert(id) == id {
                    return Ok(());
                }
                "was deleted and made anew. The next run reads the new topic in full"
            }
            Err(error)
                if error.rdkafka_error_code()
                    == Some(RDKafkaErrorCode::UnknownTopicOrPartition) =>
            {
                if now < *self.missing_since.entry(topic.into()).or_insert(now) + MISSING_FOR {
                    return Ok(());
                }
                "was deleted while the engine was reading it"
            }
            Err(_) => return Ok(()),
        };
        Err(Error::Topic { topic: topic.into(), reason: reason.into() })
    }
}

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
        let waits_for_others = assignments.len() < plan.len() && now < asked_at + INTERVAL / 4;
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
