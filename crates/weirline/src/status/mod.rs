//! A snapshot of an engine, in all and by partition.

mod diagnosis;
mod inside;
mod metrics;
mod outside;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::diagnosis::{Culprit, Finding};
pub(crate) use self::metrics::exposition;
pub use self::outside::GroupWatch;
use crate::kafka::TopicPartition;
use crate::kafka::watch::Survey;
use crate::settings::Settings;
use crate::time::now_ms;

/// What a partition is doing. An engine is in the most troubled state of any of its partitions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// There is nothing to do.
    #[default]
    Idle,
    /// Records are being handled.
    Flowing,
    /// Fetching is paused until the sink has made room.
    Backpressure,
    /// An operator holds it, or a bad record has stopped it.
    Paused,
    /// It has had work, and no progress, for `stall_after`.
    Stalled,
    /// Records wait for the sink to come back.
    SinkDown,
    /// Bad records wait, because there have been too many for the successes to pay for.
    Rejecting,
    /// Seen from outside: the group has no members.
    Stopped,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// An engine at one moment.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The consumer group.
    pub group: String,
    /// What is wrong, whose fault it is and what to do, the most urgent first.
    pub findings: Vec<Finding>,
    /// Why it is not ready: it is starting or stopping, the brokers are lost, or a partition with
    /// work has made no progress for `stall_after`.
    pub not_ready: Option<String>,
    /// The most troubled state of any partition.
    pub state: State,
    /// Records that the handler applied.
    pub applied: u64,
    /// Dead letters that the broker confirmed.
    pub dead_lettered: u64,
    /// Hand-overs to a retry topic that the broker confirmed.
    pub postponed: u64,
    /// Records passed over by a rule.
    pub skipped: u64,
    /// Calls that failed, for any reason.
    pub failed_calls: u64,
    /// Times that the group changed this member's partitions, after it first joined.
    pub rebalances: u64,
    /// Offsets between the commits and the ends of the partitions.
    pub lag: u64,
    /// Rates, and the lag in time.
    #[serde(flatten)]
    pub flow: Flow,
    /// How many members the group has, if the brokers say.
    pub members: Option<usize>,
    /// The brokers' health.
    pub brokers: Brokers,
    /// The longest time between two polls in the last half minute.
    pub poll_gap_seconds: f64,
    /// Since a record was last applied, if any has been.
    pub since_applied_seconds: Option<f64>,
    /// Calls for records that had failed before.
    pub retries: u64,
    /// Calls in flight.
    pub in_flight: usize,
    /// How many there may be, which changes if it is found automatically.
    pub concurrency: usize,
    /// Bytes of records that the engine holds, without the client's prefetch.
    pub memory_bytes: usize,
    /// How long calls have taken.
    pub latency: Latency,
    /// Where bad records go.
    pub dead_letter_topic: Option<String>,
    /// Who looks after the dead letters.
    pub owner: Option<String>,
    /// Why the rules may be out of date.
    pub rules_error: Option<String>,
    /// The partitions assigned to this member, by topic and number.
    pub partitions: Vec<PartitionStatus>,
}

/// Percentiles of the time that a call takes, in microseconds, over the last 15 to 30 s.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// The median.
    pub p50_us: u64,
    /// The 99th percentile.
    pub p99_us: u64,
    /// The 99.9th.
    pub p999_us: u64,
    /// The longest.
    pub max_us: u64,
    /// Calls since the start.
    pub calls: u64,
    /// What those took together.
    pub total_seconds: f64,
}

/// One partition at one moment.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// Its topic.
    pub topic: String,
    /// Its number.
    pub partition: i32,
    /// It is of a replay or retry topic, and is read beside a source's.
    pub is_private: bool,
    /// The commit that the broker last confirmed, or where the partition started.
    pub committed: i64,
    /// Offsets between the commit and the end of the partition.
    pub lag: u64,
    /// Rates, and the lag in time.
    #[serde(flatten)]
    pub flow: Flow,
    /// How many of its copies are in sync, if the brokers have said.
    pub in_sync_replicas: Option<usize>,
    /// Fetching is paused in the Kafka client.
    pub paused: bool,
    /// What it is doing.
    pub state: State,
    /// The record that holds the commit back, if it is in trouble.
    pub blocked_by: Option<BlockedBy>,
    /// Records applied since it was assigned.
    pub applied: u64,
    /// Records dead-lettered since it was assigned.
    pub dead_lettered: u64,
    /// Calls in flight.
    pub in_flight: usize,
    /// Records waiting for their next attempt.
    pub retrying: usize,
    /// Keys whose records follow a dead letter.
    pub held_keys: usize,
    /// The dead letters of those keys.
    pub held_records: usize,
    /// The key with the most records waiting their turn, if there are 64 or more.
    pub hot_key: Option<HotKey>,
}

/// A key whose records arrive faster than they can be run one after another.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct HotKey {
    /// Its first 100 bytes, escaped. It is left out if dead letters are references.
    pub key: Option<String>,
    /// The offset of its oldest record in hand.
    pub offset: i64,
    /// Its records that wait in memory.
    pub waiting: usize,
}

/// The record that holds a partition's commit back.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct BlockedBy {
    /// Its offset.
    pub offset: i64,
    /// Its last failure, or that its first call has not returned.
    pub error: String,
    /// Calls that it has been part of.
    pub attempts: u32,
    /// For how long the commit has not moved.
    pub seconds: f64,
    /// Until it is tried again, if it is backing off.
    pub next_attempt_seconds: Option<f64>,
}

/// The brokers, as far as the topics in use show.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Brokers {
    /// None has answered for 10 s.
    pub lost: bool,
    /// The ids of those that have a copy which is not in sync.
    pub out_of_sync: Vec<i32>,
    /// Partitions with fewer copies in sync than they should have.
    pub under_replicated: usize,
    /// Partitions with no leader.
    pub offline: usize,
}

/// How records move through a partition, or through all. Rates are over the last 10 s.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Flow {
    /// The age of the oldest record that is not settled, by its timestamp.
    pub lag_seconds: f64,
    /// Offsets that are added to the log.
    pub arrivals_per_second: f64,
    /// Offsets that are settled.
    pub settled_per_second: f64,
    /// The lag over the difference of those rates. `None` if the lag is not falling.
    pub catch_up_seconds: Option<f64>,
    /// Since the last record arrived, if any has.
    pub silent_seconds: Option<f64>,
    /// Until the topic's `retention.ms` lets a record that is not settled be deleted.
    pub retention_left_seconds: Option<f64>,
}

fn since(milliseconds: i64) -> f64 {
    (now_ms() - milliseconds).max(0) as f64 / 1e3
}

fn least(all: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    all.flatten().reduce(f64::min)
}

impl Flow {
    fn with_catch_up(self, lag: u64, keeps_up: bool) -> Self {
        let gain = self.settled_per_second - self.arrivals_per_second;
        Self {
            catch_up_seconds: keeps_up.then_some(0.0).or((gain > 0.0).then(|| lag as f64 / gain)),
            ..self
        }
    }
}

impl PartitionStatus {
    /// All that the brokers alone can tell.
    fn surveyed(name: &TopicPartition, committed: i64, end: i64, survey: &Survey) -> Self {
        let (seen, lag) =
            (survey.flows.get(name).copied().unwrap_or_default(), (end - committed).max(0) as u64);
        let age = seen.oldest_unsettled_at.filter(|_| lag > 0).map(since);
        let retention = survey.retention.get(&*name.topic).zip(age);
        let flow = Flow {
            // A producer may give a new record an old timestamp.
            lag_seconds: age.unwrap_or(0.0).min(if seen.keeps_up { 1.0 } else { f64::INFINITY }),
            arrivals_per_second: seen.arrivals_per_second,
            settled_per_second: seen.settled_per_second,
            catch_up_seconds: None,
            silent_seconds: seen.newest_at.map(since),
            retention_left_seconds: retention
                .map(|(kept, age)| (kept.as_secs_f64() - age).max(0.0)),
        };
        let (topic, partition) = (name.topic.to_string(), name.partition);
        let in_sync_replicas = survey.copies.get(name).map(|copies| copies.in_sync);
        let flow = flow.with_catch_up(lag, lag == 0 || seen.keeps_up);
        Self { topic, partition, committed, lag, flow, in_sync_replicas, ..Self::default() }
    }
}

impl Status {
    /// Fills in what follows from its partitions and the survey.
    fn completed(mut self, settings: &Settings, survey: &Survey) -> Self {
        self.partitions.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        let (all, copies) = (self.partitions.iter(), survey.copies.values());
        let (flows, lag) = (all.clone().map(|it| it.flow), all.clone().map(|it| it.lag).sum());
        let sources = all.clone().filter(|it| !it.is_private);
        let flow = Flow {
            lag_seconds: flows.clone().map(|it| it.lag_seconds).fold(0.0, f64::max),
            arrivals_per_second: flows.clone().fold(0.0, |sum, it| sum + it.arrivals_per_second),
            settled_per_second: flows.clone().fold(0.0, |sum, it| sum + it.settled_per_second),
            catch_up_seconds: None,
            silent_seconds: least(sources.map(|it| it.flow.silent_seconds)),
            retention_left_seconds: least(flows.clone().map(|it| it.retention_left_seconds)),
        };
        let mut status = Self {
            group: settings.group.clone(),
            state: all.map(|it| it.state).max().unwrap_or_default(),
            flow: flow.with_catch_up(lag, flows.clone().all(|it| it.catch_up_seconds == Some(0.0))),
            lag,
            members: survey.members,
            brokers: Brokers {
                out_of_sync: survey.lagging_brokers.iter().copied().collect(),
                under_replicated: copies.clone().filter(|it| it.in_sync < it.all).count(),
                offline: copies.filter(|it| !it.has_leader).count(),
                ..self.brokers
            },
            dead_letter_topic: settings
                .uses_dead_letters()
                .then(|| settings.dead_letter_topic.clone()),
            owner: settings.owner.clone(),
            ..self
        };
        status.findings = diagnosis::findings(&status, settings);
        status
    }
}
