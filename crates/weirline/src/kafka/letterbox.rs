//! Checks and creates the topics that Weirline writes to.

use std::time::{Duration, Instant};

use rdkafka::admin::{
    AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication, TopicResult,
};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};

use super::inspection::{DeadLetterTopic, Inspector, partitions_in, topic_error};
use super::{REQUEST_TIMEOUT, broker_for};
use crate::{Error, Payload};

const FOR_EVER: Keeping<'_> = Keeping { policy: "delete", retention_ms: "-1" };
const COMPACTED: Keeping<'_> = Keeping { policy: "compact", ..FOR_EVER };
/// Compaction spares the newest segment, and each assignment reads all that is left.
const COMPACTED_SEGMENT_BYTES: &str = "33554432";
const HEADER_ROOM: u64 = 64 << 10;
const MOST_DEAD_LETTER_PARTITIONS: usize = 12;

/// How long a topic keeps its records.
#[derive(Clone, Copy, PartialEq)]
struct Keeping<'a> {
    policy: &'a str,
    retention_ms: &'a str,
}

impl Inspector {
    /// Nothing, if the broker does not say: reading configs needs a right of its own.
    fn config(&self, topic: &str, name: &[&str]) -> Vec<Option<String>> {
        let broker = self.describe(topic, Duration::ZERO).ok().map(|found| broker_for(&found));
        let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT)).broker_id(broker);
        let topic = ResourceSpecifier::Topic(topic);
        let request = self.admin.describe_configs([&topic], &options);
        let config = pollster::block_on(request).ok().and_then(|mut all| all.pop()?.ok());
        name.iter().map(|name| config.as_ref()?.get(name)?.value.clone()).collect()
    }

    pub(crate) fn dead_letter_topic(&self, name: &str) -> Result<DeadLetterTopic, Error> {
        match topic_error(&self.describe(name, Duration::ZERO)?) {
            None | Some(RDKafkaErrorCode::LeaderNotAvailable) => {}
            Some(RDKafkaErrorCode::UnknownTopicOrPartition) => {
                return Ok(DeadLetterTopic {
                    name: name.into(),
                    exists: false,
                    retention_ms: None,
                });
            }
            Some(code) => return Err(unusable(name, format!("cannot be used: {code}"))),
        }
        let config = self.config(name, &["cleanup.policy", "retention.ms"]);
        if config[0].as_ref().is_some_and(|policy| policy.contains("compact")) {
            return Err(unusable(
                name,
                "is compacted, so it would drop dead letters that share a key. Set its \
                 cleanup.policy to delete, or name another topic"
                    .into(),
            ));
        }
        let retention_ms = config[1].as_ref().and_then(|ms| ms.parse().ok());
        Ok(DeadLetterTopic { name: name.into(), exists: true, retention_ms })
    }

    /// How many partitions a topic has: none if it does not exist.
    fn size_of(&self, topic: &str) -> Result<usize, Error> {
        Ok(partitions_in(&self.describe(topic, Duration::ZERO)?).len())
    }

    pub(crate) fn create_dead_letter_topic(&self, name: &str, dry_run: bool) -> Result<(), Error> {
        let sizes = self.settings.topics.iter().map(|topic| self.size_of(topic));
        let partitions = sizes.sum::<Result<usize, _>>()?.clamp(1, MOST_DEAD_LETTER_PARTITIONS);
        self.create(name, partitions, FOR_EVER, dry_run)
    }

    pub(crate) fn provide_review_topic(&self) -> Result<(), Error> {
        self.provide(&self.settings.review_topic(), 1, FOR_EVER)
    }

    /// It has a partition for each of the source's. Values that dead letters leave out pass through
    /// it, so then it keeps them no longer than the source does.
    pub(crate) fn provide_private_topic(&self, name: &str, source: &str) -> Result<(), Error> {
        let is_sensitive = self.settings.payload == Payload::Reference;
        let retention =
            is_sensitive.then(|| self.config(source, &["retention.ms"]).pop()?).flatten();
        let keeping = retention
            .as_deref()
            .map_or(FOR_EVER, |retention_ms| Keeping { retention_ms, ..FOR_EVER });
        self.provide(name, self.size_of(source)?.max(1), keeping)
    }

    pub(crate) fn provide_holds_topic(&self, source: &str) -> Result<(), Error> {
        let name = self.settings.holds_topic(source);
        self.provide(&name, self.size_of(source)?.max(1), COMPACTED)?;
        match &self.config(&name, &["cleanup.policy"])[0] {
            Some(policy) if policy != COMPACTED.policy => Err(unusable(
                &name,
                "could forget a held key. Set its cleanup.policy to compact".into(),
            )),
            _ => Ok(()),
        }
    }

    /// How many retry topics `source` has, whatever the settings ask for now.
    pub(crate) fn retry_stages(&self, source: &str) -> Result<usize, Error> {
        let mut stages = 0;
        while self.size_of(&self.settings.retry_topic(source, stages + 1))? > 0 {
            stages += 1;
        }
        Ok(stages)
    }

    /// Creates or widens a topic, if need be, and waits until it can be used.
    fn provide(&self, name: &str, partitions: usize, keeping: Keeping<'_>) -> Result<(), Error> {
        match self.size_of(name)? {
            0 => self.create(name, partitions, keeping, false)?,
            size if size < partitions => {
                let more = NewPartitions::new(name, partitions);
                let added = pollster::block_on(self.admin.create_partitions([&more], &options()));
                refusal(added, RDKafkaErrorCode::InvalidPartitions).map_err(|cause| {
                    unusable(
                        name,
                        format!("needs {partitions} partitions, and has {size}: {cause}"),
                    )
                })?;
            }
            _ if keeping == COMPACTED => {}
            _ => return self.dead_letter_topic(name).map(drop),
        }
        let started = Instant::now();
        while self.size_of(name)? < partitions && started.elapsed() < REQUEST_TIMEOUT {
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// With the sources' replication, and room for their largest record.
    fn create(
        &self,
        name: &str,
        partitions: usize,
        keeping: Keeping<'_>,
        dry_run: bool,
    ) -> Result<(), Error> {
        let Keeping { policy, retention_ms } = keeping;
        let (mut replicas, mut largest) = (1, None::<u64>);
        for source in &self.settings.topics {
            let metadata = self.describe(source, Duration::ZERO)?;
            let partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            replicas =
                partitions.map(|partition| partition.replicas().len()).fold(replicas, usize::max);
            let limit = self.config(source, &["max.message.bytes"]).pop().flatten();
            largest = largest.max(limit.and_then(|bytes| bytes.parse().ok()));
        }
        let size = largest.map(|bytes| (bytes + HEADER_ROOM).min(i32::MAX as u64).to_string());
        let mut topic =
            NewTopic::new(name, partitions as i32, TopicReplication::Fixed(replicas as i32))
                .set("cleanup.policy", policy)
                .set("retention.ms", retention_ms)
                .set("retention.bytes", "-1");
        topic.config.extend(size.as_deref().map(|size| ("max.message.bytes", size)));
        topic
            .config
            .extend((keeping == COMPACTED).then_some(("segment.bytes", COMPACTED_SEGMENT_BYTES)));
        let options = options().validate_only(dry_run);
        let created = pollster::block_on(self.admin.create_topics([&topic], &options));
        refusal(created, RDKafkaErrorCode::TopicAlreadyExists).map_err(|cause| {
            let advice = format!(
                "does not exist, and cannot be created: {cause}. Create it, with {partitions} \
                 partitions, cleanup.policy={policy} and retention.ms={retention_ms}, or let this \
                 client do so"
            );
            unusable(name, advice)
        })
    }
}

fn options() -> AdminOptions {
    let options = AdminOptions::new().request_timeout(Some(2 * REQUEST_TIMEOUT));
    options.operation_timeout(Some(REQUEST_TIMEOUT))
}

/// `done_already` is the answer if another client was quicker.
fn refusal(
    answer: KafkaResult<Vec<TopicResult>>,
    done_already: RDKafkaErrorCode,
) -> Result<(), String> {
    match answer.as_deref() {
        Ok([Err((_, code))]) if *code != done_already => Err(code.to_string()),
        Ok([_]) => Ok(()),
        Ok(_) => Err("the broker gave no answer".into()),
        Err(error) => Err(error.to_string()),
    }
}

fn unusable(topic: &str, reason: String) -> Error {
    Error::DeadLetterTopic { topic: topic.into(), reason }
}
