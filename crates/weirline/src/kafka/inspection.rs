//! Looks at the brokers, topics and group before a run, and makes what is missing.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::metadata::Metadata;
use serde::Serialize;

use super::context::Context;
use super::offsets::{self, Commit, NO_EPOCH};
use super::{Consumer, REQUEST_TIMEOUT, TopicPartition, broker_for, properties};
use crate::error::suggestion;
use crate::settings::Settings;
use crate::{Error, OnGap, Start};

/// A topic that was just created takes a moment to reach every broker.
const NEW_TOPIC_WAIT: Duration = Duration::from_secs(1);
/// Leaders may be changing, and a new cluster makes its offsets topic when it is first asked.
const OFFSETS_WAIT: Duration = Duration::from_secs(14);
const HEADER_ROOM: u64 = 64 << 10;
const MOST_DEAD_LETTER_PARTITIONS: usize = 12;

/// What [`Builder::inspect`](crate::Builder::inspect) found.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Inspection {
    /// Everything that would keep a run from starting.
    pub errors: Vec<Error>,
    /// How many brokers the cluster has. 0 if it was not reached.
    pub brokers: usize,
    /// Where a run would start.
    pub partitions: Vec<PartitionStart>,
    /// The dead-letter topic, if the policy needs one and it is usable.
    pub dead_letter_topic: Option<DeadLetterTopic>,
    /// The most copies that any source partition has.
    replicas: usize,
}

/// Where a run would start in one partition.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PartitionStart {
    /// Its topic.
    pub topic: String,
    /// Its number.
    pub partition: i32,
    /// The group's commit.
    pub committed: Option<i64>,
    /// The oldest offset kept.
    pub first: i64,
    /// The first offset that a run would read.
    pub start: i64,
    /// The offset after the last record.
    pub end: i64,
}

impl PartitionStart {
    pub(crate) fn name(&self) -> TopicPartition {
        TopicPartition { topic: self.topic.as_str().into(), partition: self.partition }
    }
}

/// The state of the dead-letter topic.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeadLetterTopic {
    /// Its name.
    pub name: String,
    /// If not, a run creates it.
    pub exists: bool,
    /// How long it keeps dead letters, if not for ever.
    pub retention_ms: Option<u64>,
}

/// Changes nothing.
pub(crate) fn inspect(settings: &Settings) -> Inspection {
    let problems = settings.problems();
    let inspector = match problems.is_empty() {
        true => Inspector::connect(settings),
        false => Err(Error::Settings(problems)),
    };
    match inspector {
        Ok(inspector) => inspector.inspect(true),
        Err(error) => Inspection { errors: vec![error], ..Inspection::default() },
    }
}

/// Readies the cluster for a run, and says where it starts.
pub(crate) fn prepare(settings: &Settings) -> Result<Vec<PartitionStart>, Error> {
    let inspector = Inspector::connect(settings)?;
    let found = inspector.inspect(false);
    if let Some(error) = found.errors.first() {
        return Err(error.clone());
    }
    match &found.dead_letter_topic {
        Some(DeadLetterTopic { exists: false, .. }) => {
            inspector.create_dead_letter_topic(&found, false)?
        }
        Some(DeadLetterTopic { name, retention_ms: Some(ms), .. }) => tracing::warn!(
            "dead-letter topic \"{name}\" deletes records after {} hours; set its retention.ms to \
             -1 to keep them",
            ms / 3_600_000
        ),
        _ => {}
    }
    let new = || found.partitions.iter().filter(|partition| partition.committed.is_none());
    if new().next().is_some() {
        let skipped: i64 = new().map(|partition| partition.start - partition.first).sum();
        tracing::info!(
            "group \"{}\" has no commit for {} partitions, being new or having let it expire; it \
             starts {skipped} offsets past their oldest records",
            settings.group,
            new().count()
        );
    }
    if settings.start == Start::Latest {
        inspector.mark_start(&found.partitions);
    }
    Ok(found.partitions)
}

struct Inspector<'a> {
    settings: &'a Settings,
    /// It never joins the group.
    consumer: Consumer,
    admin: AdminClient<Context>,
}

impl<'a> Inspector<'a> {
    fn connect(settings: &'a Settings) -> Result<Self, Error> {
        let refused = |error| Error::Kafka(format!("the client properties do not work: {error}"));
        let mut config = properties::consumer(settings, 1);
        config.remove("group.instance.id");
        let consumer = config.create_with_context(Context::quiet()).map_err(refused)?;
        let admin = properties::admin(settings).create_with_context(Context::quiet());
        Ok(Self { settings, consumer, admin: admin.map_err(refused)? })
    }

    fn inspect(&self, dry_run: bool) -> Inspection {
        let mut found = Inspection::default();
        let mut names = Vec::new();
        for topic in &self.settings.topics {
            let metadata = match self.describe(topic, NEW_TOPIC_WAIT) {
                Ok(metadata) => metadata,
                Err(error) => return Inspection { errors: vec![error], ..found },
            };
            found.brokers = metadata.brokers().len();
            found.errors.extend(topic_error(&metadata).map(|code| self.unreadable(topic, code)));
            for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
                found.replicas = found.replicas.max(partition.replicas().len());
                names.push(TopicPartition {
                    topic: topic.as_str().into(),
                    partition: partition.id(),
                });
            }
        }
        names.sort();
        match self.starts(&names) {
            Ok(partitions) => found.partitions = partitions,
            Err(error) => found.errors.push(error),
        }
        // A run finds these when it gets there, knowing what the commit's metadata says is done.
        if dry_run && self.settings.on_gap == OnGap::Stop {
            let behind = found.partitions.iter().filter(|found| found.start < found.first);
            found.errors.extend(behind.map(|found| Error::Gap {
                topic: found.topic.clone(),
                partition: found.partition,
                lost: found.start..found.first,
            }));
        }
        if self.settings.uses_dead_letters() {
            let usable =
                self.dead_letter_topic().and_then(|topic| match topic.exists || !dry_run {
                    true => Ok(topic),
                    false => self.create_dead_letter_topic(&found, true).map(|()| topic),
                });
            match usable {
                Ok(topic) => found.dead_letter_topic = Some(topic),
                Err(error) => found.errors.push(error),
            }
        }
        found
    }

    fn describe(&self, topic: &str, patience: Duration) -> Result<Metadata, Error> {
        let started = Instant::now();
        loop {
            let metadata = self.consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT);
            let metadata = metadata.map_err(|error| self.unreachable(&error))?;
            if topic_error(&metadata).is_none() || started.elapsed() >= patience {
                return Ok(metadata);
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn unreachable(&self, error: &KafkaError) -> Error {
        // The client hands over its complaints when it is polled.
        let until = Instant::now() + Duration::from_millis(100);
        while Instant::now() < until {
            self.consumer.poll(Duration::from_millis(10));
        }
        let cause = self.consumer.context().last_error.lock().take();
        Error::Unreachable {
            brokers: self.settings.brokers.clone(),
            cause: cause.unwrap_or_else(|| format!("no answer in {REQUEST_TIMEOUT:?} ({error})")),
        }
    }

    fn unreadable(&self, topic: &str, code: RDKafkaErrorCode) -> Error {
        let reason = match code {
            RDKafkaErrorCode::UnknownTopicOrPartition => {
                let all = self.consumer.fetch_metadata(None, REQUEST_TIMEOUT);
                let names = all.iter().flat_map(|all| all.topics()).map(|topic| topic.name());
                format!(
                    "does not exist at {}. Check its name and the brokers, or create it.{}",
                    self.settings.brokers,
                    suggestion(topic, names)
                )
            }
            code => format!("cannot be read: {code}. Check the topic and this client's ACLs"),
        };
        Error::Topic { topic: topic.into(), reason }
    }

    fn starts(&self, names: &[TopicPartition]) -> Result<Vec<PartitionStart>, Error> {
        let started = Instant::now();
        let (commits, firsts, ends) = loop {
            let bounds = |which| offsets::bounds(&self.consumer, names, which, REQUEST_TIMEOUT);
            let answers = bounds(Offset::Beginning).and_then(|firsts| {
                let commits = offsets::committed(&self.consumer, names, REQUEST_TIMEOUT)?;
                Ok((commits, firsts, bounds(Offset::End)?))
            });
            match answers {
                Ok(answers) => break answers,
                Err(error) if is_refusal(&error) => {
                    return Err(group_refused(self.settings, &error));
                }
                Err(error) if started.elapsed() >= OFFSETS_WAIT => {
                    return Err(self.unreachable(&error));
                }
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        };
        let begun: BTreeSet<_> = names
            .iter()
            .zip(&commits)
            .filter(|(_, c)| c.is_some())
            .map(|(n, _)| &n.topic)
            .collect();
        let start = |(index, name): (usize, &TopicPartition)| {
            let (first, end) = (firsts[index], ends[index]);
            let committed = commits[index].as_ref().map(|commit| commit.offset);
            // A partition added to a topic that the group already reads is read in full.
            let skips = self.settings.start == Start::Latest && !begun.contains(&name.topic);
            let start = committed.unwrap_or(if skips { end } else { first });
            let (topic, partition) = (name.topic.to_string(), name.partition);
            PartitionStart { topic, partition, committed, first, start, end }
        };
        Ok(names.iter().enumerate().map(start).collect())
    }

    /// Commits "latest" for every partition before joining, so that neither a crash nor a member
    /// that starts later moves it. The broker refuses this if the group has members already.
    fn mark_start(&self, partitions: &[PartitionStart]) {
        let new = partitions.iter().filter(|partition| partition.committed.is_none());
        let at = |offset| Commit { offset, leader_epoch: NO_EPOCH, metadata: Vec::new() };
        let commits: Vec<_> =
            new.map(|partition| (partition.name(), at(partition.start))).collect();
        if !commits.is_empty()
            && let Err(error) = offsets::commit(&self.consumer, &commits)
        {
            tracing::debug!("the start will be committed on assignment: {error}");
        }
    }

    /// Nothing, if the broker does not say: reading configs needs a right of its own.
    fn config(&self, topic: &str, name: &[&str]) -> Vec<Option<String>> {
        let broker = self.describe(topic, Duration::ZERO).ok().map(|found| broker_for(&found));
        let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT)).broker_id(broker);
        let topic = ResourceSpecifier::Topic(topic);
        let request = self.admin.describe_configs([&topic], &options);
        let config = pollster::block_on(request).ok().and_then(|mut all| all.pop()?.ok());
        name.iter().map(|name| config.as_ref()?.get(name)?.value.clone()).collect()
    }

    fn dead_letter_topic(&self) -> Result<DeadLetterTopic, Error> {
        let name = self.settings.dead_letter_topic.clone();
        match topic_error(&self.describe(&name, Duration::ZERO)?) {
            None | Some(RDKafkaErrorCode::LeaderNotAvailable) => {}
            Some(RDKafkaErrorCode::UnknownTopicOrPartition) => {
                return Ok(DeadLetterTopic { name, exists: false, retention_ms: None });
            }
            Some(code) => return Err(self.unusable(format!("cannot be used: {code}"))),
        }
        let config = self.config(&name, &["cleanup.policy", "retention.ms"]);
        if config[0].as_ref().is_some_and(|policy| policy.contains("compact")) {
            return Err(self.unusable(
                "is compacted, so it would drop dead letters that share a key. Set its \
                 cleanup.policy to delete, or name another topic"
                    .into(),
            ));
        }
        let retention_ms = config[1].as_ref().and_then(|ms| ms.parse().ok());
        Ok(DeadLetterTopic { name, exists: true, retention_ms })
    }

    fn create_dead_letter_topic(&self, source: &Inspection, dry_run: bool) -> Result<(), Error> {
        let limit =
            |topic: &String| self.config(topic, &["max.message.bytes"]).pop()??.parse().ok();
        let largest: Option<u64> = self.settings.topics.iter().filter_map(limit).max();
        let size = largest.map(|bytes| (bytes + HEADER_ROOM).min(i32::MAX as u64).to_string());
        let name = &self.settings.dead_letter_topic;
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
        Err(self.unusable(format!(
            "does not exist, and cannot be created: {cause}. Create it, with cleanup.policy=delete \
             and retention.ms=-1, or let this client do so"
        )))
    }

    fn unusable(&self, reason: String) -> Error {
        Error::DeadLetterTopic { topic: self.settings.dead_letter_topic.clone(), reason }
    }
}

fn topic_error(metadata: &Metadata) -> Option<RDKafkaErrorCode> {
    Some(metadata.topics().first()?.error()?.into())
}

/// Whether trying again cannot help.
pub(crate) fn is_refusal(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::*;
    matches!(
        error.rdkafka_error_code(),
        Some(
            GroupAuthorizationFailed
                | TopicAuthorizationFailed
                | InvalidGroupId
                | InvalidSessionTimeout
                | InconsistentGroupProtocol
                | GroupMaxSizeReached
                | FencedInstanceId
        )
    )
}

pub(crate) fn group_refused(settings: &Settings, error: &KafkaError) -> Error {
    Error::Kafka(format!(
        "the brokers refuse this member of group \"{}\": {error}. Check its ACLs, and that its \
         consumer properties suit the brokers and the group's other members",
        settings.group
    ))
}
