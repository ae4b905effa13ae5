//! Checks and creates the topics that dead letters go to.

use std::time::Duration;

use rdkafka::admin::{AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::RDKafkaErrorCode;

use super::inspection::{DeadLetterTopic, Inspection, Inspector, topic_error};
use super::{REQUEST_TIMEOUT, broker_for};
use crate::Error;

const HEADER_ROOM: u64 = 64 << 10;
const MOST_DEAD_LETTER_PARTITIONS: usize = 12;

impl Inspector<'_> {
    /// Nothing, if the broker does not say: reading configs needs a right of its own.
    fn config(&self, topic: &str, name: &[&str]) -> Vec<Option<String>> {
        let broker = self.describe(topic, Duration::ZERO).ok().map(|found| broker_for(&found));
        let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT)).broker_id(broker);
        let topic = ResourceSpecifier::Topic(topic);
        let request = self.admin.describe_configs([&topic], &options);
        let config = pollster::block_on(request).ok().and_then(|mut all| all.pop()?.ok());
        name.iter().map(|name| config.as_ref()?.get(name)?.value.clone()).collect()
    }

    pub(super) fn dead_letter_topic(&self, name: &str) -> Result<DeadLetterTopic, Error> {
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

    pub(super) fn create_dead_letter_topic(
        &self,
        name: &str,
        source: &Inspection,
        dry_run: bool,
    ) -> Result<(), Error> {
        let limit =
            |topic: &String| self.config(topic, &["max.message.bytes"]).pop()??.parse().ok();
        let largest: Option<u64> = self.settings.topics.iter().filter_map(limit).max();
        let size = largest.map(|bytes| (bytes + HEADER_ROOM).min(i32::MAX as u64).to_string());
        let partitions = source.partitions.len().clamp(1, MOST_DEAD_LETTER_PARTITIONS) as i32;
        let replicas = TopicReplication::Fixed(source.replicas.max(1) as i32);
        let mut topic = NewTopic::new(name, partitions, replicas)
            .set("cleanup.policy", "delete")
            .set("retention.ms", "-1")
            .set("retention.bytes", "-1");
        topic.config.extend(size.as_deref().map(|size| ("max.message.bytes", size)));
        let options = AdminOptions::new().request_timeout(Some(2 * REQUEST_TIMEOUT));
        let options = options.operation_timeout(Some(REQUEST_TIMEOUT)).validate_only(dry_run);
        let cause =
            match pollster::block_on(self.admin.create_topics([&topic], &options)).as_deref() {
                Ok([Ok(_) | Err((_, RDKafkaErrorCode::TopicAlreadyExists))]) => return Ok(()),
                Ok([Err((_, code))]) => code.to_string(),
                Ok(_) => "the broker gave no answer".into(),
                Err(error) => error.to_string(),
            };
        Err(unusable(
            name,
            format!(
                "does not exist, and cannot be created: {cause}. Create it, with cleanup.policy=delete \
             and retention.ms=-1, or let this client do so"
            ),
        ))
    }
}

fn unusable(topic: &str, reason: String) -> Error {
    Error::DeadLetterTopic { topic: topic.into(), reason }
}
