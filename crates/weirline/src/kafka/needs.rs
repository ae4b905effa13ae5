//! What an engine and its recovery group need of a cluster: their topics, and their rights.

use std::collections::BTreeMap;

use crate::settings::Settings;
use crate::{Client, Error};

/// What one of Weirline's own topics is for. A private one names its source.
#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    DeadLetters,
    Review,
    /// Replays, or retries.
    Comebacks(&'a str),
    Holds(&'a str),
}

/// A topic that Weirline creates if it is missing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OwnTopic {
    /// Its name.
    pub name: String,
    /// How many partitions it gets.
    pub partitions: usize,
    /// Its replication factor.
    pub replicas: usize,
    /// Its settings.
    pub config: BTreeMap<&'static str, String>,
}

/// What an ACL is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resource {
    /// A topic.
    Topic(String),
    /// A consumer group.
    Group(String),
    /// Every transactional id that starts with this.
    TransactionalIds(String),
}

/// Rights that are needed. Each of `Read`, `Write` and `Alter` implies `Describe`.
#[derive(Clone, Debug)]
pub struct Grant {
    /// On what.
    pub resource: Resource,
    /// As Kafka names them.
    pub operations: &'static [&'static str],
}

impl Settings {
    /// The private topics of a source that a policy writes to, and so needs from the start.
    pub(crate) fn policy_topics<'a>(&self, source: &'a str) -> Vec<(String, Purpose<'a>)> {
        let retries = (1..=self.topic_delays.len())
            .map(|stage| (self.retry_topic(source, stage), Purpose::Comebacks(source)));
        retries
            .chain(self.holds_keys().then(|| (self.holds_topic(source), Purpose::Holds(source))))
            .collect()
    }

    fn own_topics(&self) -> Vec<(String, Purpose<'_>)> {
        let mut all = Vec::from_iter(
            self.dead_letter_topics()
                .into_iter()
                .map(|(name, _)| (name.clone(), Purpose::DeadLetters)),
        );
        all.extend(self.uses_dead_letters().then(|| (self.review_topic(), Purpose::Review)));
        for source in self.topics.iter().filter(|_| self.uses_dead_letters()) {
            all.push((self.replay_topic(source), Purpose::Comebacks(source)));
            all.extend(self.policy_topics(source));
        }
        all
    }

    pub(crate) fn transactional_id_prefix(&self) -> String {
        format!("weirline-{}-", self.group)
    }
}

/// # Setting up
impl Client {
    /// The topics that the engine and its recovery create, as they would for today's sources.
    pub fn own_topics(&self) -> Result<Vec<OwnTopic>, Error> {
        self.topics().iter().try_for_each(|source| self.partitions(source).map(drop))?;
        let inspector = self.inspector()?;
        self.settings
            .own_topics()
            .into_iter()
            .map(|(name, purpose)| inspector.plan(&name, purpose))
            .collect()
    }

    /// The rights that the engine and this client need, apart from those of the handler. `Create`
    /// and `Alter` are only for topics that are missing, or have too few partitions.
    pub fn grants(&self) -> Vec<Grant> {
        let (settings, grant) =
            (&self.settings, |resource, operations| Grant { resource, operations });
        let sources = settings
            .topics
            .iter()
            .map(|name| grant(Resource::Topic(name.clone()), &["Read", "DescribeConfigs"][..]));
        let own = settings.own_topics().into_iter().map(|(name, purpose)| match purpose {
            Purpose::DeadLetters | Purpose::Review => {
                grant(Resource::Topic(name), &["Read", "Write", "DescribeConfigs", "Create"])
            }
            _ => grant(
                Resource::Topic(name),
                &["Read", "Write", "DescribeConfigs", "Create", "Alter"],
            ),
        });
        let ids = settings.transacts.then(|| {
            grant(Resource::TransactionalIds(settings.transactional_id_prefix()), &["Write"])
        });
        [grant(Resource::Group(settings.group.clone()), &["Read"])]
            .into_iter()
            .chain(sources)
            .chain(own)
            .chain(ids)
            .collect()
    }
}
