//! Sends the load to a topic of its own, and keeps what it has sent.

use std::fmt;
use std::sync::OnceLock;
use std::time::Duration;

use fastrand::Rng;
use indicatif::HumanCount;
use rdkafka::ClientContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, Message, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use weirline_cli::Exit;

use super::trial::Commits;
use super::{Lab, MOST_LEAD, Payloads};
use crate::clock::{self, Nanos, SECOND};
use crate::history::{Percentiles, Times};
use crate::{Result, number_in};

/// Marks a record that is meant to fail.
pub(crate) const BAD_HEADER: &str = "x-weirline-load-bad";
/// What the log spends on a record in a large batch, and on one that is sent alone.
const OVERHEAD: [u64; 2] = [12, 100];
/// Every record is checked, which takes about 150 bytes of memory.
const MOST_RECORDS: u64 = 20_000_000;

#[derive(Clone, clap::Args)]
pub(crate) struct Load {
    /// The topic's partitions
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub(crate) partitions: u32,
    /// How many different keys there are
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    pub(crate) keys: u32,
    /// The exponent of a Zipf distribution over the keys: 0 is even, and 1 is steep
    #[arg(long, default_value_t = 0.0, value_parser = number_in(0.0..=4.0))]
    skew: f64,
    /// The same seed gives the same keys, arrivals and errors
    #[arg(long, default_value_t = 1)]
    pub(crate) seed: u64,
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { partitions, keys, skew, seed } = *self;
        write!(
            f,
            "{partitions} partitions, {} keys, skew {skew}, seed {seed}",
            HumanCount(keys.into())
        )
    }
}

impl Load {
    /// Random arrivals, as from many independent payers. `rate` gives theirs at a time from the start.
    pub(crate) fn arrivals<R: Fn(Nanos) -> f64>(
        &self,
        rate: R,
    ) -> impl Iterator<Item = Nanos> + use<R> {
        let mut rng = Rng::with_seed(!self.seed);
        std::iter::successors(Some(0), move |&at| {
            Some(at + (-(1.0 - rng.f64()).ln() / rate(at) * SECOND as f64) as Nanos)
        })
    }

    pub(crate) fn check_size(records: f64) -> Result {
        let limit = HumanCount(MOST_RECORDS);
        let why = || {
            Exit::usage(format!("a run is limited to {limit} records; lower its rate or length"))
        };
        (records <= MOST_RECORDS as f64).ok_or_else(why)
    }
}

/// A record that was sent. Its offset is its place among its partition's.
#[derive(Clone, Copy)]
pub(crate) struct Sent {
    pub(crate) key: u32,
    pub(crate) is_bad: bool,
    /// When it was meant to be sent.
    pub(crate) due: Nanos,
    /// The size of its partition's log, with it.
    pub(crate) log_bytes: u64,
}

/// Keeps the first delivery that went wrong.
#[derive(Default)]
struct Deliveries(OnceLock<String>);

impl ClientContext for Deliveries {}

impl ProducerContext for Deliveries {
    /// The offset that it should get.
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, offset: usize) {
        let _ = match result {
            Ok(stored) if stored.offset() == offset as i64 => return,
            Ok(stored) => self.0.set(format!("record {offset} got offset {}", stored.offset())),
            Err((why, _)) => self.0.set(why.to_string()),
        };
    }
}

pub(crate) struct Feed {
    pub(crate) topic: String,
    /// By partition.
    pub(crate) sent: Vec<Vec<Sent>>,
    pub(crate) count: u64,
    /// Good values, and bad ones.
    pub(crate) payloads: [Payloads; 2],
    producer: ThreadedProducer<Deliveries>,
    /// The running sum of the keys' weights.
    weights: Vec<f64>,
    rng: Rng,
    value: Vec<u8>,
    is_embedded: bool,
    lateness: Times,
}

impl Feed {
    /// A `linger` fills batches, and delays records.
    pub(crate) fn new(lab: &Lab, linger: &str) -> Result<Self> {
        let (topic, load) = (lab.cluster.new_name(), &lab.load);
        lab.cluster.create(&topic, load.partitions)?;
        let config = lab.cluster.client(&[
            ("enable.idempotence", "true"),
            ("linger.ms", linger),
            ("message.timeout.ms", "30000"),
            ("queue.buffering.max.kbytes", "65536"),
            ("batch.size", "262144"),
        ]);
        let weights = (1..=load.keys).scan(0.0, |sum, rank| {
            *sum += f64::from(rank).powf(-load.skew);
            Some(*sum)
        });
        let producer: ThreadedProducer<_> =
            config.create_with_context(Deliveries::default()).map_err(Exit::failed)?;
        // Otherwise the first records wait a second for this.
        producer
            .client()
            .fetch_metadata(Some(&topic), super::cluster::TIMEOUT)
            .map_err(Exit::failed)?;
        Ok(Self {
            topic,
            sent: vec![Vec::new(); load.partitions as usize],
            count: 0,
            payloads: [lab.payloads.clone(), lab.payloads.clone()],
            producer,
            weights: weights.collect(),
            rng: Rng::with_seed(load.seed),
            value: Vec::new(),
            is_embedded: lab.cluster.is_embedded(),
            lateness: Times::default(),
        })
    }

    /// Makes the next record's value, and gives the record and its partition.
    fn draw(&mut self, due: Nanos, is_bad: bool, overhead: u64) -> (Sent, usize) {
        let mark = self.rng.f64() * self.weights[self.weights.len() - 1];
        let key = self.weights.partition_point(|&sum| sum < mark);
        let partition = key % self.sent.len();
        self.payloads[usize::from(is_bad)].write(self.count, &mut self.value);
        let before = self.sent[partition].last().map_or(0, |last| last.log_bytes);
        let size = self.value.len() + "acct-".len() + key.max(1).ilog10() as usize + 1;
        (
            Sent { key: key as u32, is_bad, due, log_bytes: before + size as u64 + overhead },
            partition,
        )
    }

    fn send(&mut self, sent: Sent, partition: usize) -> Result {
        let (key, offset) = (format!("acct-{}", sent.key), self.sent[partition].len());
        let record = BaseRecord::with_opaque_to(&self.topic, offset).partition(partition as i32);
        let mut record = record.key(&key).payload(&self.value);
        record.headers = sent
            .is_bad
            .then(|| OwnedHeaders::new().insert(Header { key: BAD_HEADER, value: Some("") }));
        loop {
            record = match self.producer.send(record) {
                Ok(()) => break,
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), record)) => record,
                Err((why, _)) => return Err(Exit::failed(format!("cannot send the load: {why}"))),
            };
            clock::sleep_until(clock::now() + clock::MILLISECOND)?;
        }
        self.sent[partition].push(sent);
        self.count += 1;
        clock::go_on()
    }

    fn flush(&self) -> Result {
        let flushed = self.producer.flush(Duration::from_secs(35)).map_err(|why| why.to_string());
        let outcome = self.producer.context().0.get().cloned().map_or(flushed, Err);
        outcome.map_err(|why| Exit::failed(format!("the brokers did not take the load: {why}")))
    }

    /// Sends a backlog of `records`, or of as many as the embedded broker keeps.
    pub(crate) fn fill(&mut self, records: u64) -> Result {
        while self.count < records {
            let (sent, partition) = self.draw(0, false, OVERHEAD[0]);
            if self.is_embedded && sent.log_bytes > MOST_LEAD {
                break;
            }
            self.send(sent, partition)?;
        }
        self.flush()
    }

    /// Sends each record when it is due, however the consumer fares. Only the embedded broker's
    /// limit holds it back, to stay near `commits`, and that wait counts against the records.
    pub(crate) fn play(
        &mut self,
        schedule: impl Iterator<Item = (Nanos, bool)>,
        commits: &Commits,
    ) -> Result {
        let mut floors = vec![0; self.sent.len()];
        for (due, is_bad) in schedule {
            Load::check_size(self.count as f64)?;
            let (sent, partition) = self.draw(due, is_bad, OVERHEAD[1]);
            let has_room = || {
                if self.is_embedded && sent.log_bytes > floors[partition] + MOST_LEAD {
                    let last = commits.read()?[partition].checked_sub(1);
                    floors[partition] = last.map_or(0, |last| self.sent[partition][last].log_bytes);
                }
                Ok(!self.is_embedded || sent.log_bytes <= floors[partition] + MOST_LEAD)
            };
            if !clock::wait_for(180 * SECOND, has_room)? {
                return Err(Exit::failed("the embedded broker is full, and nothing is committed"));
            }
            clock::sleep_until(due)?;
            self.send(sent, partition)?;
            self.lateness.add(clock::now() - due);
        }
        self.flush()
    }

    pub(crate) fn ends(&self) -> Vec<usize> {
        self.sent.iter().map(Vec::len).collect()
    }

    /// How long after they were due the records were sent.
    pub(crate) fn lateness(&self) -> Percentiles {
        self.lateness.percentiles()
    }

    /// Whether late sends account for much of this latency.
    pub(crate) fn was_the_bottleneck(&self, latency: &Percentiles) -> bool {
        self.lateness().p99 > (latency.p99 / 4.0).max(2.0)
    }
}
