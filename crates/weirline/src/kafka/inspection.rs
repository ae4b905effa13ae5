//! Looks at the brokers, topics and group without changing anything.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::admin::AdminClient;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::metadata::{Metadata, MetadataTopic};
use serde::Serialize;

use super::context::Context;
use super::needs::Purpose;
use super::offsets;
use super::{Consumer, REQUEST_TIMEOUT, TopicPartition, properties};
use crate::error::suggestion;
use crate::settings::Settings;
use crate::tenure::ReadLedger;
use crate::{Error, Failure, OnGap, Start};

/// A topic that was just created takes a moment to reach every broker.
const NEW_TOPIC_WAIT: Duration = Duration::from_secs(1);
/// Leaders may be changing, and a new cluster makes its offsets topic when it is first asked.
const OFFSETS_WAIT: Duration = Duration::from_secs(14);

/// A round trip to brokers in another region takes longer.
const NEAR: Duration = Duration::from_millis(10);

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
    /// The dead-letter and quarantine topics that the policy needs, as far as they are usable.
    pub dead_letter_topics: Vec<DeadLetterTopic>,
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

pub(crate) struct Inspector {
    pub(crate) settings: Settings,
    /// It never joins the group.
    pub(crate) consumer: Consumer,
    pub(crate) admin: AdminClient<Context>,
}

impl Inspector {
    pub(crate) fn connect(settings: &Settings) -> Result<Self, Error> {
        let consumer = Context::connect(settings, properties::onlooker(settings), None)?;
        let admin = Context::connect(settings, properties::admin(settings), None)?;
        let inspector = Self { settings: settings.clone(), consumer, admin };
        inspector.authorize().map(|()| inspector)
    }

    pub(crate) fn authorize(&self) -> Result<(), Error> {
        Context::authorize(self.consumer.client())
            .and_then(|()| Context::authorize(self.admin.inner()))
    }

    pub(crate) fn inspect(&self, dry_run: bool) -> Inspection {
        let mut found = Inspection::default();
        let mut names = Vec::new();
        for topic in &self.settings.topics {
            let metadata = match self.describe(topic, NEW_TOPIC_WAIT) {
                Ok(metadata) => metadata,
                Err(error) => return Inspection { errors: vec![error], ..found },
            };
            found.brokers = metadata.brokers().len();
            found.errors.extend(topic_error(&metadata).map(|code| self.unreadable(topic, code)));
            names.extend(partitions_in(&metadata));
        }
        names.sort();
        match self.starts(&names, self.settings.start) {
            Ok(partitions) => found.partitions = partitions,
            Err(error) => found.errors.push(error),
        }
        // A run waits for a sink that is down.
        if dry_run {
            let down = |failure: Failure| Error::Sink(failure.to_string());
            let ask = |ledger: &ReadLedger| ledger(&self.settings.group).map_err(down);
            found.errors.extend(self.resume(&mut found.partitions, ask).err());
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
        for (name, _) in self.settings.dead_letter_topics() {
            let usable =
                self.dead_letter_topic(name).and_then(|topic| match topic.exists || !dry_run {
                    true => Ok(topic),
                    false => self.create(name, Purpose::DeadLetters, true).map(|()| topic),
                });
            match usable {
                Ok(topic) => found.dead_letter_topics.push(topic),
                Err(error) => found.errors.push(error),
            }
        }
        found
    }

    pub(crate) fn describe(&self, topic: &str, patience: Duration) -> Result<Metadata, Error> {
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

    /// Times a small request to a partition's leader, a few times, as the broker may only be busy.
    pub(crate) fn is_distant(&self, name: TopicPartition) -> bool {
        let names = [name];
        (0..5).all(|_| {
            let asked_at = Instant::now();
            offsets::bounds(&self.consumer, &names, Offset::End, REQUEST_TIMEOUT).is_ok()
                && asked_at.elapsed() > NEAR
        })
    }

    /// Polls for a moment, which has the client hand over its complaints. Only they show
    /// that the group is closed to it.
    fn hear_complaints(&self) -> Result<(), Error> {
        let until = Instant::now() + Duration::from_millis(100);
        while Instant::now() < until {
            self.consumer.poll(Duration::from_millis(10));
        }
        match *self.consumer.context().last_error.lock() {
            Some((Some(code @ RDKafkaErrorCode::GroupAuthorizationFailed), _)) => {
                Err(group_refused(&self.settings, &KafkaError::Global(code)))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn unreachable(&self, error: &KafkaError) -> Error {
        if let Err(refused) = self.hear_complaints() {
            return refused;
        }
        let brokers = self.settings.brokers.clone();
        let (code, cause) = self
            .consumer
            .context()
            .last_error
            .lock()
            .take()
            .unwrap_or_else(|| (None, format!("no answer in {REQUEST_TIMEOUT:?} ({error})")));
        let check = match code {
            Some(RDKafkaErrorCode::Authentication) if self.settings.tokens.is_some() => {
                "the OAuth token"
            }
            Some(RDKafkaErrorCode::Authentication) => {
                "sasl.username, sasl.password and sasl.mechanism"
            }
            _ if cause.contains("certificate verify failed") => {
                "that ssl.ca.location holds the CA of the brokers' certificates, and that those name these hosts"
            }
            _ if cause.contains("alert") => {
                "the client's certificate: ssl.certificate.location and ssl.key.location"
            }
            _ => return Error::Unreachable { brokers, cause },
        };
        Error::Kafka(format!("cannot sign in to Kafka at {brokers}: {cause}. Check {check}"))
    }

    pub(crate) fn unreadable(&self, topic: &str, code: RDKafkaErrorCode) -> Error {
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
            RDKafkaErrorCode::TopicAuthorizationFailed => {
                "is closed to this client by its ACLs; `weirline init --print acls` lists those needed".into()
            }
            code => format!("cannot be read: {code}. Check the topic and this client's ACLs"),
        };
        Error::Topic { topic: topic.into(), reason }
    }

    /// `start` is where a topic with no commit begins.
    pub(crate) fn starts(
        &self,
        names: &[TopicPartition],
        start: Start,
    ) -> Result<Vec<PartitionStart>, Error> {
        let open_transaction =
            self.settings.transacts.then(|| properties::transaction_timeout(&self.settings));
        let (started, patience) =
            (Instant::now(), OFFSETS_WAIT + open_transaction.unwrap_or_default());
        let (commits, firsts, ends) = loop {
            let bounds = |which| offsets::bounds(&self.consumer, names, which, REQUEST_TIMEOUT);
            let answers = bounds(Offset::Beginning).and_then(|firsts| {
                let commits = offsets::committed(&self.consumer, names, REQUEST_TIMEOUT)?;
                Ok((commits, firsts, bounds(Offset::End)?))
            });
            match answers {
                Ok(answers) => break answers,
                Err(error) if is_refusal(&error) => {
                    return Err(group_refused(&self.settings, &error));
                }
                Err(error) if started.elapsed() >= patience => return Err(self.unreachable(&error)),
                Err(_) => self.hear_complaints()?,
            }
        };
        let begun: BTreeSet<_> = names
            .iter()
            .zip(&commits)
            .filter(|(_, c)| c.is_some())
            .map(|(n, _)| &n.topic)
            .collect();
        let locate = |(index, name): (usize, &TopicPartition)| {
            let (first, end) = (firsts[index], ends[index]);
            let committed = commits[index].as_ref().map(|commit| commit.offset);
            // A partition added to a topic that the group already reads is read in full.
            let skips = start == Start::Latest && !begun.contains(&name.topic);
            let start = committed.unwrap_or(if skips { end } else { first });
            let (topic, partition) = (name.topic.to_string(), name.partition);
            PartitionStart { topic, partition, committed, first, start, end }
        };
        Ok(names.iter().enumerate().map(locate).collect())
    }
}

pub(crate) fn partitions_in(metadata: &Metadata) -> Vec<TopicPartition> {
    let named = |topic: &MetadataTopic| {
        let (name, count) = (Arc::<str>::from(topic.name()), topic.partitions().len() as i32);
        (0..count).map(move |partition| TopicPartition { topic: name.clone(), partition })
    };
    metadata.topics().iter().flat_map(named).collect()
}

pub(crate) fn topic_error(metadata: &Metadata) -> Option<RDKafkaErrorCode> {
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
