//! The status of a group as the brokers show it, with no engine running.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::Offset;
use weirline_core::Checkpoint;

use super::{BlockedBy, PartitionStatus, State, Status};
use crate::kafka::inspection::{self, topic_error};
use crate::kafka::watch::{Place, Watch};
use crate::kafka::{REQUEST_TIMEOUT, TopicPartition, offsets};
use crate::{Client, Error};

const INTERVAL: Duration = Duration::from_secs(1);
const TRIES: usize = 5;
/// Longer than Java's consumers go between commits.
const STILL_FOR: Duration = Duration::from_secs(6);

/// Follows a group from outside. [`Client::watch`] makes one.
pub struct GroupWatch<'a> {
    client: &'a Client,
    watch: Watch,
    looks: usize,
    /// As the brokers last gave them.
    ends: BTreeMap<TopicPartition, i64>,
}

impl Client {
    /// Follows the group by its commits alone, whatever client its members are.
    pub fn watch(&self) -> GroupWatch<'_> {
        GroupWatch { client: self, watch: Watch::default(), looks: 0, ends: BTreeMap::new() }
    }
}

impl GroupWatch<'_> {
    /// The lag, rates and states. Counts that only a member knows are 0. The first call blocks for
    /// 2 to 8 s, to tell a group that is moving from one that has stalled.
    pub fn status(&mut self) -> Result<Status, Error> {
        loop {
            let status = self.look()?;
            self.looks += 1;
            let is_unclear = |still: Duration| {
                !still.is_zero() && still < STILL_FOR && status.members != Some(0)
            };
            let needs_longer =
                self.watch.survey.flows.values().any(|flow| is_unclear(flow.still_for));
            if self.looks > 2 && (!needs_longer || self.looks > 8) {
                return Ok(status);
            }
            std::thread::sleep(INTERVAL);
        }
    }

    fn look(&mut self) -> Result<Status, Error> {
        let (settings, inspector, watch) =
            (&self.client.settings, self.client.inspector()?, &mut self.watch);
        let mut names = Vec::new();
        for topic in &settings.topics {
            let found = inspector.describe(topic, Duration::ZERO)?;
            topic_error(&found).map_or(Ok(()), |code| Err(inspector.unreadable(topic, code)))?;
            names.extend(inspection::partitions_in(&found));
        }
        if self.looks == 0 {
            watch.survey.retention = inspector.retention();
        }
        let consumer = &inspector.consumer;
        watch.look_at_brokers(consumer, settings, settings.topics.iter().map(|topic| &**topic));
        let commits = offsets::committed(consumer, &names, REQUEST_TIMEOUT).map_err(|error| {
            match inspection::is_refusal(&error) {
                true => inspection::group_refused(settings, &error),
                false => inspector.unreachable(&error),
            }
        })?;
        let ends = &mut self.ends;
        let is_known = (0..TRIES).any(|_| {
            ends.extend(watch.survey.bounds(consumer, names.clone(), Offset::End));
            names.iter().all(|name| ends.contains_key(name) || !watch.survey.has_leader(name))
        });
        if !is_known {
            return Err(Error::Kafka("the brokers do not say where the partitions end".into()));
        }
        let uncommitted = names.iter().zip(&commits).filter(|(_, commit)| commit.is_none());
        let firsts = watch.survey.bounds(
            consumer,
            uncommitted.map(|(name, _)| name.clone()).collect(),
            Offset::Beginning,
        );
        let place = |(name, commit): (&TopicPartition, &Option<offsets::Commit>)| {
            let position =
                commit.as_ref().map(|it| it.offset).or(firsts.get(name).copied()).unwrap_or(0);
            Place {
                name: name.clone(),
                position,
                end: ends.get(name).copied().unwrap_or(position),
                timestamp: None,
            }
        };
        let places = Vec::from_iter(names.iter().zip(&commits).map(place));
        watch.follow(consumer, &places);

        let survey = &watch.survey;
        let describe = |(place, commit): (&Place, &Option<offsets::Commit>)| {
            let mut status =
                PartitionStatus::surveyed(&place.name, place.position, place.end, survey);
            let still = survey.flows[&place.name].still_for;
            status.state = match () {
                () if survey.members == Some(0) => State::Stopped,
                () if status.lag == 0 => State::Idle,
                () if still >= STILL_FOR
                    && status.flow.lag_seconds >= settings.stall_after.as_secs_f64() =>
                {
                    State::Stalled
                }
                () => State::Flowing,
            };
            let read = |it: &offsets::Commit| Checkpoint::from_commit(it.offset, &it.metadata).ok();
            let has_passed =
                commit.as_ref().and_then(read).is_some_and(|commit| !commit.done.is_empty());
            status.blocked_by = (has_passed && status.state == State::Stalled).then(|| BlockedBy {
                offset: place.position,
                error: "later records are done, and this one is not".into(),
                attempts: 0,
                seconds: status.flow.lag_seconds,
                next_attempt_seconds: None,
            });
            status
        };
        let partitions = places.iter().zip(&commits).map(describe).collect();
        Ok(Status { partitions, ..Status::default() }.completed(settings, survey))
    }
}

impl std::fmt::Debug for GroupWatch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GroupWatch").field("group", &self.client.group()).finish_non_exhaustive()
    }
}
