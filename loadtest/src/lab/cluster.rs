//! The brokers, and the topics and groups that are made on them and removed at the end.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::error::RDKafkaErrorCode::{self, GroupIdNotFound, UnknownTopicOrPartition};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use weirline_cli::Exit;

use crate::Result;
use crate::clock::{self, SECOND};

/// The embedded broker silently drops a partition's oldest records past 5 MiB.
pub(crate) const MOST_LEAD: u64 = 4800 << 10;
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
/// So that what a killed run leaves behind does not take room for long.
const RETENTION: (&str, &str) = ("retention.ms", "172800000");

pub(crate) struct Cluster {
    pub(crate) brokers: String,
    config: ClientConfig,
    /// Starts the name of all that this run makes.
    prefix: String,
    names: Cell<usize>,
    topics: RefCell<Vec<String>>,
    groups: RefCell<Vec<String>>,
    admin: AdminClient<DefaultClientContext>,
    embedded: Option<MockCluster<'static, DefaultProducerContext>>,
}

impl Cluster {
    pub(super) fn embedded() -> Result<Self> {
        let broker = MockCluster::new(1).map_err(Exit::failed)?;
        let mut cluster = Self::connect(&broker.bootstrap_servers(), &[])?;
        cluster.embedded = Some(broker);
        Ok(cluster)
    }

    pub(super) fn connect(brokers: &str, properties: &[(String, String)]) -> Result<Self> {
        let mut config = ClientConfig::from_iter(properties.iter().cloned());
        config.set("bootstrap.servers", brokers).set("client.id", "weirline-loadtest");
        config.remove("group.instance.id");
        let admin: AdminClient<_> = config.create().map_err(Exit::usage)?;
        admin.inner().fetch_metadata(None, TIMEOUT).map_err(|_| {
            Exit::failed(format!(
                "cannot reach Kafka at {brokers}. Check the address, and the TLS and SASL \
                 properties under [kafka] in the config"
            ))
        })?;
        let (prefix, (names, topics, groups)) =
            (weirline_testkit::unique("weirline-load"), Default::default());
        let brokers = brokers.into();
        Ok(Self { brokers, config, prefix, names, topics, groups, admin, embedded: None })
    }

    pub(crate) fn is_embedded(&self) -> bool {
        self.embedded.is_some()
    }

    pub(crate) fn client(&self, properties: &[(&str, &str)]) -> ClientConfig {
        let mut config = self.config.clone();
        let all = properties.iter().copied().chain([self.fetch_wait()]);
        config.extend(all.map(|(name, value)| (name.into(), value.into())));
        config
    }

    /// The embedded broker lets a fetch wait its full time, even if records arrive meanwhile.
    pub(super) fn fetch_wait(&self) -> (&'static str, &'static str) {
        ("fetch.wait.max.ms", if self.is_embedded() { "2" } else { "50" })
    }

    pub(super) fn new_name(&self) -> String {
        format!("{}-{}", self.prefix, self.names.replace(self.names.get() + 1))
    }

    pub(crate) fn new_group(&self) -> String {
        let group = self.new_name();
        self.groups.borrow_mut().push(group.clone());
        group
    }

    /// Has a topic that an engine creates removed at the end.
    pub(super) fn adopt(&self, topic: &str) {
        self.topics.borrow_mut().push(topic.into());
    }

    pub(super) fn create(&self, topic: &str, partitions: u32) -> Result {
        self.adopt(topic);
        if let Some(broker) = &self.embedded {
            return broker.create_topic(topic, partitions as i32, 1).map_err(Exit::failed);
        }
        let new = NewTopic::new(topic, partitions as i32, TopicReplication::Fixed(-1));
        let new = new.set(RETENTION.0, RETENTION.1);
        let created = pollster::block_on(self.admin.create_topics([&new], &options()));
        created.map_err(Exit::failed)?.remove(0).map_err(|(_, why)| {
            Exit::failed(format!(
                "cannot create {topic}: {why}. It needs all rights on topics and groups that \
                 start with weirline-load-"
            ))
        })?;
        for partition in 0..partitions as i32 {
            let (client, ends) = (self.admin.inner(), || {
                self.admin.inner().fetch_watermarks(topic, partition, TIMEOUT)
            });
            // The client would remember for half a minute that the topic is unknown.
            let answers = || {
                ends().inspect_err(|_| drop(client.fetch_metadata(Some(topic), TIMEOUT))).is_ok()
            };
            if !clock::wait_for(30 * SECOND, || Ok(answers()))? {
                return Err(Exit::failed(format!("{topic}[{partition}] has no leader")));
            }
        }
        Ok(())
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(3 * TIMEOUT)).operation_timeout(Some(2 * TIMEOUT))
}

/// Deletes them, for a few seconds if need be, and gives those that are still there.
fn remove<F, E>(mut names: Vec<String>, delete: impl Fn(Vec<String>) -> F) -> Vec<String>
where
    F: Future<Output = std::result::Result<Vec<Deletion>, E>>,
{
    let started = Instant::now();
    while !names.is_empty() && started.elapsed() < TIMEOUT {
        if let Ok(results) = pollster::block_on(delete(names.clone())) {
            let failures = results.into_iter().filter_map(Deletion::err);
            let remains = |why| !matches!(why, UnknownTopicOrPartition | GroupIdNotFound);
            names = failures.filter_map(|(name, why)| remains(why).then_some(name)).collect();
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    names
}

type Deletion = std::result::Result<String, (String, RDKafkaErrorCode)>;

fn borrowed(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.is_embedded() {
            return;
        }
        let topics = remove(self.topics.take(), async |names| {
            self.admin.delete_topics(&borrowed(&names), &options()).await
        });
        let groups = remove(self.groups.take(), async |names| {
            self.admin.delete_groups(&borrowed(&names), &options()).await
        });
        if !groups.is_empty() {
            eprintln!("The brokers remove these groups once their sessions end: {groups:?}");
        }
        if !topics.is_empty() {
            eprintln!("These topics could not be removed: {topics:?}");
        }
    }
}
