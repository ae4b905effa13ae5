//! Keeps an eye on the log from outside the fetches, which stand still while a partition is paused.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ractor::ActorRef;
use rdkafka::Offset;
use rdkafka::error::RDKafkaErrorCode;
use tokio::time::{sleep, timeout};
use weirline_core::Time;

use super::assignment::Assignment;
use super::committer::{Flush, flush};
use super::shared::Shared;
use super::{blocking, guests};
use crate::kafka::context::Throttle;
use crate::kafka::inspection::Inspector;
use crate::kafka::watch::{Place, Watch};
use crate::kafka::{Consumer, REQUEST_TIMEOUT, TopicPartition, log_id, offsets};
use crate::{Error, PartitionStart, State, Status};

const INTERVAL: Duration = Duration::from_secs(1);
const RETENTION_INTERVAL: Duration = Duration::from_secs(600);
/// A broker that has just started may not know every topic yet.
const MISSING_FOR: Duration = Duration::from_secs(5);

/// Keeps the partitions' ends, and looks for topics that have come or gone.
pub(crate) async fn survey(shared: Arc<Shared>, consumer: Arc<Consumer>) -> Result<(), Error> {
    let (mut topics, mut surveyed_at) = (Topics::default(), Time::ZERO);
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
        if !guests::unattached(&shared).is_empty() {
            shared.private_topics.unattached.notify_one();
        }
    }
}

/// Keeps what the status tells of the brokers and the logs, and logs a stall as it begins.
pub(crate) async fn watch(shared: Arc<Shared>, consumer: Arc<Consumer>) -> Result<(), Error> {
    let (mut watch, mut retention_due, mut was_stuck) = (Watch::default(), Time::ZERO, false);
    let stalls = Throttle::default();
    loop {
        sleep(INTERVAL).await;
        let (client, reads_retention) = (consumer.clone(), shared.now() >= retention_due);
        if reads_retention {
            retention_due = shared.now() + RETENTION_INTERVAL;
        }
        watch = blocking(&shared, move |shared| {
            look(shared, &client, &mut watch);
            if let Some(Ok(inspector)) =
                reads_retention.then(|| Inspector::connect(&shared.settings))
            {
                watch.survey.retention = inspector.retention();
            }
            watch
        })
        .await;
        let is_source = |name: &&TopicPartition| {
            shared.settings.topics.iter().any(|topic| **topic == *name.topic)
        };
        let sources = watch.survey.copies.keys().filter(is_source).count();
        shared.update(|scheduler, _| scheduler.set_group_partitions(sources));
        *shared.survey.lock() = watch.survey.clone().into();
        shared.pool.lock().latency.turn(shared.now());

        let status = Status::of(&shared);
        let stuck =
            status.partitions.iter().find(|p| matches!(p.state, State::Stalled | State::Rejecting));
        if let Some(stuck) = stuck.filter(|_| !was_stuck && stalls.lets_through()) {
            let offset = stuck.blocked_by.as_ref().map_or(stuck.committed, |record| record.offset);
            tracing::warn!(
                topic = stuck.topic,
                partition = stuck.partition,
                offset,
                "a partition is {}",
                stuck.state
            );
        }
        was_stuck = stuck.is_some();
    }
}

fn look(shared: &Shared, consumer: &Consumer, watch: &mut Watch) {
    let (settings, assignments) = (&shared.settings, shared.assignments());
    let read = assignments.iter().map(|assignment| &*assignment.name.topic);
    let written = settings.dead_letter_topics().into_iter().map(|(topic, _)| topic);
    let topics = BTreeSet::from_iter(
        settings.topics.iter().chain(written).map(|topic| &**topic).chain(read),
    );
    watch.look_at_brokers(consumer, settings, topics);
    let place = |assignment: &Arc<Assignment>| {
        let scheduler = &shared.pool.lock().scheduler;
        let report = scheduler.report(assignment.id, shared.now())?;
        // A replay has the timestamp of its original.
        let oldest = scheduler.oldest(assignment.id).filter(|_| !assignment.is_guest());
        let (position, end) = (report.position, assignment.known_end(&report));
        Some(Place {
            name: assignment.name.clone(),
            position,
            end,
            timestamp: oldest.and_then(|it| it.timestamp()),
        })
    };
    watch.follow(consumer, &Vec::from_iter(assignments.iter().filter_map(place)));
}

/// Keeps the OAuth token fresh for the poll loop, which cannot wait for one.
pub(crate) async fn renew_tokens(shared: Arc<Shared>) -> Result<(), Error> {
    let failures = Throttle::default();
    while let Some(tokens) = &shared.settings.tokens {
        if let Err(error) = blocking(tokens, |tokens| tokens.fresh()).await
            && failures.lets_through()
        {
            tracing::warn!("{error}");
        }
        sleep(INTERVAL / 2).await;
    }
    Ok(())
}

async fn note_ends(shared: &Shared, consumer: &Arc<Consumer>, assignments: &[Arc<Assignment>]) {
    let (names, survey) =
        (assignments.iter().map(|it| it.name.clone()).collect(), shared.survey.lock().clone());
    let ends =
        blocking(consumer, move |consumer| survey.bounds(consumer, names, Offset::End)).await;
    for assignment in assignments {
        let (Some(&end), mut offsets) = (ends.get(&assignment.name), assignment.offsets.lock())
        else {
            continue;
        };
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
