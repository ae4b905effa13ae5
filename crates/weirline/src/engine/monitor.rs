//! Looks at the brokers and the logs once a second, for the status.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use weirline_core::Time;

use super::assignment::Assignment;
use super::blocking;
use super::shared::Shared;
use crate::kafka::inspection::Inspector;
use crate::kafka::watch::{Place, Watch};
use crate::kafka::{Consumer, TopicPartition};
use crate::time::Throttle;
use crate::{Error, State, Status};

const INTERVAL: Duration = Duration::from_secs(1);
const RETENTION_INTERVAL: Duration = Duration::from_secs(600);

/// Also logs a stall as it begins.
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
