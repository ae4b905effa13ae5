//! What a test asks of Kafka itself: topics, records and commits.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewPartitions, NewTopic, ResourceSpecifier,
    TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};

use super::broker::{Cluster, ClusterOptions};
use super::{unique, wait_for, wait_until};
use crate::Place;

const TIMEOUT: Duration = Duration::from_secs(5);

/// A record to produce.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// Where it goes.
    pub partition: i32,
    /// Its key.
    pub key: Option<Vec<u8>>,
    /// Its value.
    pub value: Option<Vec<u8>>,
    /// Its headers.
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Message {
    /// A record with a key and a value.
    pub fn new(partition: i32, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        let (key, value) = (Some(key.as_ref().into()), Some(value.as_ref().into()));
        Self { partition, key, value, headers: Vec::new() }
    }

    /// Adds a header.
    #[must_use]
    pub fn with_header(mut self, name: &str, value: Option<&[u8]>) -> Self {
        self.headers.push((name.into(), value.map(Vec::from)));
        self
    }
}

/// A record read back from a topic.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Its contents.
    pub message: Message,
    /// Its timestamp.
    pub timestamp: Option<i64>,
}

impl Stored {
    /// The text of the last header with this name.
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.message.headers.iter().rfind(|(found, _)| found == name)?;
        str::from_utf8(value.as_ref()?).ok()
    }

    /// Where a dead letter came from.
    pub fn origin(&self) -> Place {
        let part = |name| self.header(name).expect("a dead letter's origin");
        let number = |name| part(name).parse::<i64>().expect("a number");
        Place::new(
            part("x-original-topic"),
            number("x-original-partition") as i32,
            number("x-original-offset"),
        )
    }
}

/// A blocking client for a test's own dealings with a cluster.
#[derive(Clone)]
pub struct Kafka {
    brokers: String,
    admin: Arc<AdminClient<DefaultClientContext>>,
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(12 * TIMEOUT)).operation_timeout(Some(6 * TIMEOUT))
}

impl Kafka {
    /// The cluster that `WEIRLINE_TEST_BROKERS` names, or else one that all tests of this process
    /// share.
    pub fn shared() -> Self {
        static SHARED: LazyLock<(Kafka, Option<Cluster>)> = LazyLock::new(|| {
            if let Ok(brokers) = std::env::var("WEIRLINE_TEST_BROKERS") {
                return (Kafka::connect(&brokers), None);
            }
            let cluster = Cluster::start(ClusterOptions::default());
            (cluster.client(), Some(cluster))
        });
        SHARED.0.clone()
    }

    /// A client for the cluster at `brokers`.
    pub fn connect(brokers: &str) -> Self {
        let admin = Self::config(brokers, &[]).create().expect("an admin client");
        Self { brokers: brokers.into(), admin: Arc::new(admin) }
    }

    fn config(brokers: &str, properties: &[(&str, &str)]) -> ClientConfig {
        // Before librdkafka does, which would have OpenSSL torn down under its threads at exit.
        openssl_sys::init();
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", brokers).set("reconnect.backoff.max.ms", "500");
        config.set("allow.auto.create.topics", "false").set("message.max.bytes", "20000000");
        config.extend(properties.iter().map(|&(name, value)| (name.into(), value.into())));
        config
    }

    /// The bootstrap addresses.
    pub fn brokers(&self) -> &str {
        &self.brokers
    }

    /// How many brokers the cluster says that it has.
    pub fn brokers_up(&self) -> usize {
        let metadata = self.admin.inner().fetch_metadata(None, Duration::from_millis(500));
        metadata.map_or(0, |metadata| metadata.brokers().len())
    }

    /// Each partition's leader, and how many of its copies are in sync.
    pub fn leaders(&self, topic: &str) -> Vec<(i32, usize)> {
        let metadata =
            wait_for("metadata", || self.admin.inner().fetch_metadata(Some(topic), TIMEOUT).ok());
        let mut partitions: Vec<_> = metadata.topics()[0].partitions().iter().collect();
        partitions.sort_by_key(|partition| partition.id());
        partitions.iter().map(|partition| (partition.leader(), partition.isr().len())).collect()
    }

    /// Creates a topic with a copy on each broker, up to three, and waits until it can be used.
    pub fn create(&self, topic: &str, partitions: i32, config: &[(&str, &str)]) {
        let copies = TopicReplication::Fixed(self.brokers_up().clamp(1, 3) as i32);
        self.create_with(topic, partitions, copies, config);
    }

    /// Creates a topic of one partition on these brokers, led by the first.
    pub fn create_on(&self, topic: &str, brokers: &[i32], config: &[(&str, &str)]) {
        self.create_with(topic, 1, TopicReplication::Variable(&[brokers]), config);
    }

    fn create_with(
        &self,
        topic: &str,
        partitions: i32,
        copies: TopicReplication<'_>,
        config: &[(&str, &str)],
    ) {
        let new = NewTopic { config: config.into(), ..NewTopic::new(topic, partitions, copies) };
        let created = pollster::block_on(self.admin.create_topics([&new], &options()));
        created.expect("an answer").remove(0).expect("a new topic");
        self.wait_for_partitions(topic, partitions);
    }

    fn wait_for_partitions(&self, topic: &str, partitions: i32) {
        wait_until("the partitions", || self.leaders(topic).len() == partitions as usize);
        self.ends(topic);
    }

    /// Raises a topic's partition count.
    pub fn add_partitions(&self, topic: &str, total: i32) {
        let more = NewPartitions::new(topic, total as usize);
        let added = pollster::block_on(self.admin.create_partitions([&more], &options()));
        added.expect("an answer").remove(0).expect("more partitions");
        self.wait_for_partitions(topic, total);
    }

    /// Deletes a topic, if it exists.
    pub fn delete(&self, topic: &str) {
        pollster::block_on(self.admin.delete_topics(&[topic], &options())).expect("an answer");
        wait_until("the topic to go", || self.leaders(topic).is_empty());
    }

    /// Deletes a group that has no members, and so its commits.
    pub fn delete_group(&self, group: &str) {
        let delete = || pollster::block_on(self.admin.delete_groups(&[group], &options()));
        wait_until("an empty group", || matches!(delete().as_deref(), Ok([Ok(_)])));
    }

    /// Replaces a topic's settings.
    pub fn configure(&self, topic: &str, config: &[(&str, &str)]) {
        let specifier = ResourceSpecifier::Topic(topic);
        let change = AlterConfig { specifier, entries: config.iter().copied().collect() };
        let changed = pollster::block_on(self.admin.alter_configs([&change], &options()));
        changed.expect("an answer").remove(0).expect("new settings");
    }

    /// One of a topic's settings.
    pub fn setting(&self, topic: &str, name: &str) -> Option<String> {
        let topic = ResourceSpecifier::Topic(topic);
        let described = pollster::block_on(self.admin.describe_configs([&topic], &options()));
        described.ok()?.remove(0).ok()?.get(name)?.value.clone()
    }

    /// Deletes a partition's records below `offset`, as retention does.
    pub fn delete_records(&self, topic: &str, partition: i32, offset: i64) {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(topic, partition, Offset::Offset(offset)).expect("an offset");
        pollster::block_on(self.admin.delete_records(&list, &options())).expect("deleted records");
    }

    /// An idempotent producer with more settings.
    pub fn producer(&self, properties: &[(&str, &str)]) -> FutureProducer {
        let defaults = [("enable.idempotence", "true"), ("linger.ms", "2")];
        Self::config(&self.brokers, &[&defaults, properties].concat()).create().expect("a producer")
    }

    /// Produces records in order, and gives their places.
    pub fn produce(producer: &FutureProducer, topic: &str, messages: &[Message]) -> Vec<Place> {
        Self::produce_as_of(producer, topic, messages, None)
    }

    /// The same, with this timestamp if there is one.
    pub fn produce_as_of(
        producer: &FutureProducer,
        topic: &str,
        messages: &[Message],
        timestamp: Option<i64>,
    ) -> Vec<Place> {
        let send = |message: &Message| loop {
            let add = |all: OwnedHeaders, (key, value): &(String, _)| {
                all.insert(Header { key, value: Option::<Vec<u8>>::as_ref(value) })
            };
            let record = FutureRecord {
                topic,
                partition: Some(message.partition),
                key: message.key.as_ref(),
                payload: message.value.as_ref(),
                timestamp,
                headers: (!message.headers.is_empty())
                    .then(|| message.headers.iter().fold(OwnedHeaders::new(), add)),
            };
            match producer.send_result(record) {
                Ok(delivery) => return delivery,
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), _)) => {
                    std::thread::sleep(Duration::from_millis(5));
                }
                Err((error, _)) => panic!("cannot produce: {error}"),
            }
        };
        let topic: Arc<str> = topic.into();
        let place = |delivery| {
            let stored: Result<
                Result<rdkafka::producer::future_producer::Delivery, (KafkaError, _)>,
                _,
            > = pollster::block_on(delivery);
            let stored =
                stored.expect("a report").map_err(|(error, _)| error).expect("a stored record");
            Place { topic: topic.clone(), partition: stored.partition, offset: stored.offset }
        };
        messages.iter().map(send).collect::<Vec<_>>().into_iter().map(place).collect()
    }

    /// A consumer of `group` that has not joined it.
    pub fn consumer(&self, group: &str) -> BaseConsumer {
        let properties = [
            ("group.id", group),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("fetch.wait.max.ms", "10"),
        ];
        Self::config(&self.brokers, &properties).create().expect("a consumer")
    }

    /// The topic's partitions, each at `offset`.
    pub fn partitions(&self, topic: &str, offset: Offset) -> TopicPartitionList {
        let mut list = TopicPartitionList::new();
        list.add_partition_range(topic, 0, self.leaders(topic).len() as i32 - 1);
        list.set_all_offsets(offset).expect("an offset");
        list
    }

    /// Each partition's end.
    pub fn ends(&self, topic: &str) -> Vec<i64> {
        let end = |partition| {
            let ask = || self.admin.inner().fetch_watermarks(topic, partition, TIMEOUT).ok();
            wait_for("a partition's end", ask).1
        };
        (0..self.leaders(topic).len() as i32).map(end).collect()
    }

    /// Everything in a topic. Nothing, if it does not exist.
    pub fn read(&self, topic: &str) -> Vec<Stored> {
        let mut unfinished: Vec<_> = (0..self.leaders(topic).len() as i32).collect();
        if unfinished.is_empty() {
            return Vec::new();
        }
        let consumer = self.consumer(&unique("reader"));
        consumer.assign(&self.partitions(topic, Offset::Beginning)).expect("an assignment");
        let mut all = Vec::new();
        while !unfinished.is_empty() {
            match wait_for("the topic's end", || consumer.poll(TIMEOUT)) {
                Err(KafkaError::PartitionEOF(partition)) => unfinished.retain(|&p| p != partition),
                Err(_) => {}
                Ok(found) => {
                    let headers = found.headers().into_iter().flat_map(Headers::iter);
                    let message = Message {
                        partition: found.partition(),
                        key: found.key().map(Vec::from),
                        value: found.payload().map(Vec::from),
                        headers: headers.map(|h| (h.key.into(), h.value.map(Vec::from))).collect(),
                    };
                    all.push(Stored { message, timestamp: found.timestamp().to_millis() });
                }
            }
        }
        all
    }

    /// Each partition's commit and its metadata, as `consumer`'s group has them.
    pub fn commits(&self, consumer: &BaseConsumer, topic: &str) -> Vec<Option<(i64, String)>> {
        let ask =
            || consumer.committed_offsets(self.partitions(topic, Offset::Invalid), TIMEOUT).ok();
        let list = wait_for("the commits", ask);
        let commit =
            |element: &rdkafka::topic_partition_list::TopicPartitionListElem<'_>| match element
                .offset()
            {
                Offset::Offset(offset) => Some((offset, element.metadata().into())),
                _ => None,
            };
        list.elements().iter().map(commit).collect()
    }

    /// Sets the position of `consumer`'s group, as an operator does while it has no members.
    pub fn set_commit(consumer: &BaseConsumer, place: &Place, metadata: &str) {
        let mut list = TopicPartitionList::new();
        let mut element = list.add_partition(&place.topic, place.partition);
        element.set_offset(Offset::Offset(place.offset)).expect("an offset");
        element.set_metadata(metadata);
        wait_until("an empty group", || consumer.commit(&list, CommitMode::Sync).is_ok());
    }
}
