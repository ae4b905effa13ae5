//! Keeps an eye on the log from outside the fetches, which stand still while a partition is paused.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::Offset;
use rdkafka::error::RDKafkaErrorCode;
use tokio::time::timeout;
use weirline_core::Time;

use super::assignment::Assignment;
use super::shared::Shared;
use super::{blocking, guests};
use crate::Error;
use crate::kafka::{Consumer, log_id};

const INTERVAL: Duration = Duration::from_secs(1);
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
