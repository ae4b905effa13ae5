//! The demo's embedded broker, and its view of the topics from outside the engine.

use std::time::Duration;

use anyhow::Context;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{DefaultProducerContext, FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use weirline_testkit::{Checker, Place};

use super::payments::{Trouble, cents, payment};

pub(super) const TOPIC: &str = "payments";
pub(super) const DEAD_LETTERS: &str = "payments.dlq";
pub(super) const GROUP: &str = "settlement";
pub(super) const PARTITIONS: i32 = 12;
const ACCOUNTS: u64 = 600;
const WAIT: Duration = Duration::from_secs(10);

pub(super) struct Stage {
    pub(super) checker: Checker,
    pub(super) produced: u64,
    pub(super) troubles: u64,
    pub(super) cents: i64,
    /// Of payments that the demo never replays.
    pub(super) lost_cause_cents: i64,
    dead_letters_read: i64,
    producer: FutureProducer,
    onlooker: BaseConsumer,
    cluster: MockCluster<'static, DefaultProducerContext>,
}

impl Stage {
    pub(super) fn new() -> anyhow::Result<Self> {
        // Before librdkafka does, which would have OpenSSL torn down under its threads at exit.
        openssl_sys::init();
        let cluster = MockCluster::new(1)?;
        cluster.create_topic(TOPIC, PARTITIONS, 1)?;
        cluster.create_topic(DEAD_LETTERS, 1, 1)?;
        // The embedded broker creates no topic for a client.
        cluster.create_topic(&format!("{GROUP}.review"), 1, 1)?;
        cluster.create_topic(&format!("{GROUP}.{TOPIC}.replay"), PARTITIONS, 1)?;
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", cluster.bootstrap_servers());
        Ok(Self {
            checker: Checker::default(),
            produced: 0,
            troubles: 0,
            cents: 0,
            lost_cause_cents: 0,
            dead_letters_read: 0,
            producer: config.clone().set("enable.idempotence", "true").create()?,
            onlooker: config
                .set("group.id", GROUP)
                .set("enable.auto.commit", "false")
                .set("fetch.wait.max.ms", "10")
                .create()?,
            cluster,
        })
    }

    pub(super) fn brokers(&self) -> String {
        self.cluster.bootstrap_servers()
    }

    /// `troubles` gives the positions of the bad ones among these payments.
    pub(super) async fn produce(
        &mut self,
        count: usize,
        troubles: &[(usize, Trouble)],
    ) -> anyhow::Result<()> {
        let mut sent = Vec::new();
        for position in 0..count {
            let trouble =
                troubles.iter().find(|(at, _)| *at == position).map(|&(_, trouble)| trouble);
            let account = self.produced % ACCOUNTS;
            let (key, value) = (format!("acct-{account}"), payment(self.produced, trouble));
            let record = FutureRecord::to(TOPIC)
                .partition(account as i32 % PARTITIONS)
                .key(&key)
                .payload(&value);
            sent.push((self.producer.send_result(record).map_err(|(error, _)| error)?, key));
            self.cents += cents(self.produced);
            self.lost_cause_cents +=
                if trouble.is_some_and(Trouble::is_incurable) { cents(self.produced) } else { 0 };
            self.produced += 1;
        }
        self.troubles += troubles.len() as u64;
        for (delivery, key) in sent {
            let stored = delivery.await?.map_err(|(error, _)| error)?;
            self.checker
                .expect(Place::new(TOPIC, stored.partition, stored.offset), Some(key.as_bytes()));
        }
        Ok(())
    }

    /// Reads the dead-letter topic to its end, and describes each new letter.
    pub(super) fn new_dead_letters(&mut self) -> anyhow::Result<Vec<String>> {
        let (_, end) = self.onlooker.fetch_watermarks(DEAD_LETTERS, 0, WAIT)?;
        let mut from = TopicPartitionList::new();
        from.add_partition_offset(DEAD_LETTERS, 0, Offset::Offset(self.dead_letters_read))?;
        self.onlooker.assign(&from)?;
        let read = |_| {
            let letter = self.onlooker.poll(WAIT).context("a dead letter is missing")??;
            let header = |name| {
                let found =
                    letter.headers().and_then(|all| all.iter().find(|header| header.key == name));
                String::from_utf8_lossy(found.and_then(|header| header.value).unwrap_or_default())
            };
            let (partition, offset) = (header("x-original-partition"), header("x-original-offset"));
            self.checker.dead_letter(Place::new(TOPIC, partition.parse()?, offset.parse()?));
            let (class, attempts) = (header("x-error-class"), header("x-attempts"));
            let message = header("x-exception-message");
            Ok(format!("Dead letter {partition}/{offset}, attempt {attempts}, {class}: {message}."))
        };
        (std::mem::replace(&mut self.dead_letters_read, end)..end).map(read).collect()
    }

    /// The sum of the group's commits, as the broker has them.
    pub(super) fn committed(&self) -> Result<u64, KafkaError> {
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_range(TOPIC, 0, PARTITIONS - 1);
        let commits = self.onlooker.committed_offsets(partitions, WAIT)?;
        Ok(commits
            .elements()
            .iter()
            .filter_map(|commit| u64::try_from(commit.offset().to_raw()?).ok())
            .sum())
    }
}
