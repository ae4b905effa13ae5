//! Checks and creates the topics that Weirline writes to.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::admin::{
    AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication, TopicResult,
};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};

use super::inspection::{DeadLetterTopic, Inspector, partitions_in, topic_error};
use super::needs::{OwnTopic, Purpose};
use super::{REQUEST_TIMEOUT, broker_for};
use crate::{Error, Payload};

const HEADER_ROOM: u64 = 64 << 10;
const MOST_DEAD_LETTER_PARTITIONS: usize = 12;
/// Compaction spares the newest segment, and each assignment reads all that is left.
const HOLDS_SEGMENT_BYTES: &str = "33554432";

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
            Some(code) => {
                return Err(unusable(
                    name,
                    format!(
                        "cannot be used: {code}. Check this client's ACLs against `weirline init --print acls`"
                    ),
                ));
            }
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

    /// How long the source topics keep records, where that has a limit and the brokers say.
    pub(crate) fn retention(&self) -> BTreeMap<String, Duration> {
        let of = |topic: &String| {
            let [policy, ms] =
                <[_; 2]>::try_from(self.config(topic, &["cleanup.policy", "retention.ms"])).ok()?;
            policy?
                .contains("delete")
                .then_some((topic.clone(), Duration::from_millis(ms?.parse().ok()?)))
        };
        self.settings.topics.iter().filter_map(of).collect()
    }

    /// How many partitions a topic has: none if it does not exist.
    fn size_of(&self, topic: &str) -> Result<usize, Error> {
        Ok(partitions_in(&self.describe(topic, Duration::ZERO)?).len())
    }

    /// How many retry topics `source` has, whatever the settings ask for now.
    pub(crate) fn retry_stages(&self, source: &str) -> Result<usize, Error> {
        let mut stages = 0;
        while self.size_of(&self.settings.retry_topic(source, stages + 1))? > 0 {
            stages += 1;
        }
        Ok(stages)
    }

    /// How a topic is to be made: with the sources' replication, and room for their largest record.
    pub(crate) fn plan(&self, name: &str, purpose: Purpose<'_>) -> Result<OwnTopic, Error> {
        let (mut replicas, mut largest, mut all_partitions) = (1, None::<u64>, 0);
        for source in &self.settings.topics {
            let metadata = self.describe(source, Duration::ZERO)?;
            for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
                (replicas, all_partitions) =
                    (partition.replicas().len().max(replicas), all_partitions + 1);
            }
            let limit = self.config(source, &["max.message.bytes"]).pop().flatten();
            largest = largest.max(limit.and_then(|bytes| bytes.parse().ok()));
        }
        let mut config = BTreeMap::from(
            [("cleanup.policy", "delete"), ("retention.ms", "-1"), ("retention.bytes", "-1")]
                .map(|(name, value)| (name, value.to_owned())),
        );
        config.extend(largest.map(|bytes| {
            ("max.message.bytes", (bytes + HEADER_ROOM).min(i32::MAX as u64).to_string())
        }));
        match purpose {
            Purpose::Holds(_) => config.extend([
                ("cleanup.policy", "compact".into()),
                ("segment.bytes", HOLDS_SEGMENT_BYTES.into()),
            ]),
            // Values that dead letters leave out pass through it.
            Purpose::Comebacks(source) if self.settings.payload == Payload::Reference => {
                config.extend(
                    self.config(source, &["retention.ms"])
                        .pop()
                        .flatten()
                        .map(|ms| ("retention.ms", ms)),
                );
            }
            _ => {}
        }
        let partitions = match purpose {
            Purpose::DeadLetters => all_partitions.clamp(1, MOST_DEAD_LETTER_PARTITIONS),
            _ => self.least_partitions(purpose)?,
        };
        Ok(OwnTopic { name: name.into(), partitions, replicas, config })
    }

    fn least_partitions(&self, purpose: Purpose<'_>) -> Result<usize, Error> {
        match purpose {
            Purpose::DeadLetters | Purpose::Review => Ok(1),
            Purpose::Comebacks(source) | Purpose::Holds(source) => Ok(self.size_of(source)?.max(1)),
        }
    }

    /// Creates or widens a topic, if need be, and waits until it can be used.
    pub(crate) fn provide(&self, name: &str, purpose: Purpose<'_>) -> Result<(), Error> {
        let partitions = self.least_partitions(purpose)?;
        match self.size_of(name)? {
            0 => self.create(name, purpose, false)?,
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
            _ if !matches!(purpose, Purpose::Holds(_)) => {
                return self.dead_letter_topic(name).map(drop);
            }
            _ if self.config(name, &["cleanup.policy"])[0]
                .as_ref()
                .is_none_or(|it| it == "compact") => {}
            _ => {
                return Err(unusable(
                    name,
                    "could forget a held key. Set its cleanup.policy to compact".into(),
                ));
            }
        }
        let started = Instant::now();
        while self.size_of(name)? < partitions && started.elapsed() < REQUEST_TIMEOUT {
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    pub(crate) fn create(
        &self,
        name: &str,
        purpose: Purpose<'_>,
        dry_run: bool,
    ) -> Result<(), Error> {
        let OwnTopic { partitions, replicas, config, .. } = self.plan(name, purpose)?;
        let mut topic =
            NewTopic::new(name, partitions as i32, TopicReplication::Fixed(replicas as i32));
        topic.config.extend(config.iter().map(|(name, value)| (*name, &**value)));
        let created = pollster::block_on(
            self.admin.create_topics([&topic], &options().validate_only(dry_run)),
        );
        refusal(created, RDKafkaErrorCode::TopicAlreadyExists).map_err(|cause| {
            let advice = format!(
                "does not exist, and cannot be created: {cause}. Let this client create it, or do as \
                 `weirline init --print topics` says: {partitions} partitions, cleanup.policy={} and retention.ms={}",
                config["cleanup.policy"], config["retention.ms"]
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
