//! Topics of many shapes.

use std::fmt::Write;
use std::time::{Duration, Instant};

use anyhow::ensure;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use weirline_testkit::{Kafka, unique};

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Data {
    pub(super) records: u64,
    /// A payment is padded to this. Below its own size there is only an id.
    pub(super) bytes: usize,
    pub(super) more_fields: usize,
    pub(super) headers: usize,
    pub(super) partitions: u64,
    pub(super) keys: u64,
    pub(super) producer: &'static [(&'static str, &'static str)],
}

pub(super) const USUAL: Data = Data {
    records: 1_000_000,
    bytes: 200,
    more_fields: 0,
    headers: 0,
    partitions: 12,
    keys: 100_000,
    producer: &[],
};

impl Data {
    fn value(&self, id: u64, key: u64, value: &mut String) -> std::fmt::Result {
        value.clear();
        write!(value, r#"{{"id":{id}"#)?;
        if self.bytes >= USUAL.bytes {
            let (cents, partner, second) = (id * 7919 % 1_000_000, id % 20, id % 60);
            write!(
                value,
                r#","account":"acct-{key}","seq":{id},"amount":"{}.{:02}","currency":"EUR","#,
                cents / 100,
                cents % 100
            )?;
            write!(
                value,
                r#""partner_id":"p{partner}","occurred_at":"2026-04-03T09:30:{second:02}Z""#
            )?;
        }
        (0..self.more_fields as u64)
            .try_for_each(|field| write!(value, r#","f{field}":{}"#, id * field % 99_991))?;
        *value += r#","note":""#;
        value.extend(std::iter::repeat_n('x', self.bytes.saturating_sub(value.len() + 2)));
        value.write_str(r#""}"#)
    }

    /// The seconds that a file takes for as many bytes as the values have.
    pub(super) fn write_to_file(&self) -> std::io::Result<f64> {
        let (mut file, started) = (tempfile::tempfile()?, Instant::now());
        let piece = vec![b'x'; self.bytes.max(64 << 10)];
        for _ in 0..self.records as usize * self.bytes / piece.len() {
            std::io::Write::write_all(&mut file, &piece)?;
        }
        Ok(started.elapsed().as_secs_f64())
    }

    /// Fills a new topic, and also gives the bare producer's rate.
    pub(super) fn fill(&self, kafka: &Kafka) -> anyhow::Result<(String, f64)> {
        let topic = unique("bench-shape");
        kafka.create(&topic, self.partitions as i32, &[]);
        let mut config = rdkafka::ClientConfig::new();
        config
            .set("bootstrap.servers", kafka.brokers())
            .set("enable.idempotence", "true")
            .set("linger.ms", "20");
        config.extend(self.producer.iter().map(|&(name, value)| (name.into(), value.into())));
        let producer: ThreadedProducer<DefaultProducerContext> = config.create()?;
        producer.client().fetch_metadata(Some(&topic), Duration::from_secs(10))?;
        let names = Vec::from_iter((0..self.headers).map(|n| format!("x-header-{n}")));
        let (mut value, started) = (String::new(), Instant::now());
        for id in 0..self.records {
            // The multiplier is prime, so as many keys as records are all distinct.
            let number = id * 611_953 % self.keys;
            self.value(id, number, &mut value)?;
            let key = format!("acct-{number}");
            let mut record = BaseRecord::to(&topic)
                .partition((number % self.partitions) as i32)
                .key(&key)
                .payload(&value);
            let add = |all: OwnedHeaders, name: &String| {
                all.insert(Header { key: name, value: Some("0123456789abcdef") })
            };
            record.headers =
                (self.headers > 0).then(|| names.iter().fold(OwnedHeaders::new(), add));
            while let Err((_, again)) = producer.send(record) {
                ensure!(started.elapsed().as_secs() < 600, "the topic takes no records");
                std::thread::sleep(Duration::from_millis(1));
                record = again;
            }
        }
        producer.flush(Duration::from_secs(120))?;
        let rate = self.records as f64 / started.elapsed().as_secs_f64();
        ensure!(
            kafka.ends(&topic).iter().sum::<i64>() as u64 == self.records,
            "not all were stored"
        );
        Ok((topic, rate))
    }
}
