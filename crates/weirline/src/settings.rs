//! The engine's settings, their defaults and their limits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use weirline_core::{DeadLetterPolicy, Ordering, Policy};

use crate::engine::stage::Refusals;
use crate::kafka::properties;
use crate::oauth::Tokens;
use crate::telemetry::Telemetry;
use crate::tenure::{ReadBookmarks, ReadLedger};
use crate::{Problem, ResumeFrom, Screen};

const MOST_CONCURRENCY: usize = 1_000_000;
const MOST_DELAYS: usize = 16;
const LEAST_RATE: f64 = 0.01;
const LEAST_MEMORY: usize = 64 << 10;
/// Longer durations are cut to this, which keeps clock arithmetic from overflowing.
pub(crate) const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// Where a group with no commit begins.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// At the oldest record kept.
    #[default]
    Earliest,
    /// At the first record produced after its first start.
    Latest,
}

/// What happens to a record whose value is null.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Tombstones {
    /// The handler gets it.
    #[default]
    Deliver,
    /// It is counted as skipped, and committed.
    Skip,
    /// It is a bad record.
    Reject,
}

/// What happens when records are gone from the log.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum OnGap {
    /// The engine stops, and names the lost range.
    #[default]
    Stop,
    /// It logs the lost range, and goes on with what is left.
    Continue,
}

/// What a dead letter carries.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Payload {
    /// The record's key, value and headers, byte for byte.
    #[default]
    Copy,
    /// Only the record's position and the failure, for sensitive data.
    Reference,
}

// No `Debug`: properties hold secrets.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) brokers: String,
    pub(crate) group: String,
    pub(crate) topics: Vec<String>,
    pub(crate) properties: BTreeMap<String, String>,
    pub(crate) consumer_properties: BTreeMap<String, String>,
    pub(crate) start: Start,
    pub(crate) tombstones: Tombstones,
    pub(crate) on_gap: OnGap,
    pub(crate) policy: Policy,
    pub(crate) memory: usize,
    pub(crate) stall_after: Duration,
    pub(crate) commit_interval: Duration,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) topic_delays: Vec<Duration>,
    pub(crate) dead_letter_topic: String,
    pub(crate) payload: Payload,
    pub(crate) handler_version: Option<String>,
    pub(crate) owner: Option<String>,
    pub(crate) transacts: bool,
    /// Shared by the handler and the committer.
    pub(crate) refusals: Arc<Refusals>,
    /// Shared by the engine and every client made from these settings.
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) tokens: Option<Arc<Tokens>>,
    #[cfg(feature = "opentelemetry")]
    pub(crate) traces: bool,
    pub(crate) until_caught_up: bool,
    pub(crate) screen: Option<Arc<dyn Screen>>,
    pub(crate) quarantine_topic: Option<String>,
    pub(crate) ledger: Option<ReadLedger>,
    pub(crate) resume_from: Option<ResumeFrom>,
    pub(crate) bookmarks: Option<ReadBookmarks>,
}

impl Settings {
    pub(crate) fn new(brokers: String, group: String) -> Self {
        Self {
            brokers,
            dead_letter_topic: format!("{group}.dlq"),
            group,
            topics: Vec::new(),
            properties: BTreeMap::new(),
            consumer_properties: BTreeMap::new(),
            start: Start::default(),
            tombstones: Tombstones::default(),
            on_gap: OnGap::default(),
            policy: Policy::default(),
            memory: 128 << 20,
            stall_after: Duration::from_secs(60),
            commit_interval: Duration::from_millis(500),
            shutdown_timeout: Duration::from_secs(20),
            topic_delays: Vec::new(),
            payload: Payload::default(),
            handler_version: None,
            owner: None,
            transacts: false,
            refusals: Arc::default(),
            telemetry: Arc::default(),
            tokens: None,
            #[cfg(feature = "opentelemetry")]
            traces: false,
            until_caught_up: false,
            screen: None,
            quarantine_topic: None,
            ledger: None,
            resume_from: None,
            bookmarks: None,
        }
    }

    pub(crate) fn uses_dead_letters(&self) -> bool {
        self.policy.dead_letter != DeadLetterPolicy::Stop
    }

    /// The topics that bad records go to, each with the setting that names it.
    pub(crate) fn dead_letter_topics(&self) -> Vec<(&String, &'static str)> {
        let quarantine =
            self.quarantine_topic.iter().filter(|topic| **topic != self.dead_letter_topic);
        let quarantine = quarantine.map(|topic| (topic, "validate.quarantine_topic"));
        let all = [(&self.dead_letter_topic, "dead_letter.topic")].into_iter().chain(quarantine);
        all.filter(|_| self.uses_dead_letters()).collect()
    }

    /// Where replays of records of `source` go.
    pub(crate) fn replay_topic(&self, source: &str) -> String {
        own_topic(&format!("{}.{source}", self.group), "replay")
    }

    pub(crate) fn holds_keys(&self) -> bool {
        self.policy.dead_letter == DeadLetterPolicy::HoldKey
    }

    /// Where the dead letters that hold keys of `source` are kept track of.
    pub(crate) fn holds_topic(&self, source: &str) -> String {
        own_topic(&format!("{}.{source}", self.group), "holds")
    }

    /// Where the outcomes of replays, and the actions of reviewers, go.
    pub(crate) fn review_topic(&self) -> String {
        own_topic(&self.group, "review")
    }

    /// Where records of `source` wait for the delay with this number, from 1.
    pub(crate) fn retry_topic(&self, source: &str, stage: usize) -> String {
        own_topic(&format!("{}.{source}", self.group), &format!("retry-{stage}"))
    }

    /// The topics whose partitions are read beside those of `source`, with so many retry topics.
    pub(crate) fn private_topics(&self, source: &str, stages: usize) -> Vec<String> {
        let retries = (1..=stages).map(|stage| self.retry_topic(source, stage));
        retries.chain([self.replay_topic(source)]).filter(|_| self.uses_dead_letters()).collect()
    }

    pub(crate) fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut require = |holds: bool, setting: &str, message: &str| {
            if !holds {
                let setting = setting.split('.').map(String::from).collect();
                problems.push(Problem { setting, message: message.into() });
            }
        };
        let named = |text: &str| !text.trim().is_empty() && !text.contains('\0');
        require(named(&self.brokers), "kafka.brokers", "give an address such as localhost:9092");
        require(named(&self.group), "source.group", "give the consumer group's name");
        require(!self.topics.is_empty(), "source.topics", "name at least one topic");
        for topic in &self.topics {
            require(is_topic_name(topic), "source.topics", &not_a_topic_name(topic));
        }
        for (topic, setting) in self.dead_letter_topics().into_iter().filter(|_| named(&self.group))
        {
            require(is_topic_name(topic), setting, &not_a_topic_name(topic));
            let loops = "it is also a source topic, so dead letters would loop; name another";
            require(!self.topics.contains(topic), setting, loops);
        }
        let policy = &self.policy;
        require(
            (1..=MOST_CONCURRENCY).contains(&policy.concurrency),
            "processing.concurrency",
            &format!("must be from 1 to {MOST_CONCURRENCY}"),
        );
        let is_a_rate = |rate: f64| (LEAST_RATE..f64::INFINITY).contains(&rate);
        require(
            policy.rate_limit.is_none_or(is_a_rate),
            "processing.rate_limit",
            "must be at least 0.01",
        );
        require(
            self.topic_delays.is_empty() || policy.dead_letter == DeadLetterPolicy::Continue,
            "retry.topic_delays",
            "retry topics let later records pass a failing one, which this dead-letter policy forbids",
        );
        let delays = "retry.topic_delays";
        require(
            self.topic_delays.len() <= MOST_DELAYS,
            delays,
            &format!("at most {MOST_DELAYS} are allowed"),
        );
        let conflicts = [
            (
                policy.ordering != Ordering::Key,
                "a key is held in its lane, which needs ordering = \"key\"",
            ),
            (
                self.payload == Payload::Reference,
                "held records are copied to a topic, which payload = \"reference\" forbids",
            ),
            (
                self.transacts,
                "a hold must be stored before its key's next record is looked at, which a transaction puts off",
            ),
        ];
        for (conflicts, why) in conflicts {
            require(!(conflicts && self.holds_keys()), "dead_letter.policy", why);
        }
        require(self.memory >= LEAST_MEMORY, "processing.memory", "must be at least 64KiB");
        require(policy.batch_records > 0, "batch.max_records", "must be at least 1");
        require(policy.retry.attempts > 0, "retry.attempts", "must be at least 1");
        for (duration, setting) in [
            (policy.timeout, "processing.timeout"),
            (self.stall_after, "processing.stall_after"),
            (self.commit_interval, "processing.commit_interval"),
        ] {
            require(!duration.is_zero(), setting, "must be longer than 0");
        }
        problems.extend(properties::problems(self));
        problems
    }
}

/// A group's name can be longer than a topic's, and hold any characters.
fn own_topic(owner: &str, purpose: &str) -> String {
    let plain = format!("{owner}.{purpose}");
    if is_topic_name(&plain) {
        return plain;
    }
    let legible: String = owner.chars().filter(|&c| is_legal(c)).take(200).collect();
    format!("{legible}-{:08x}.{purpose}", crc32fast::hash(owner.as_bytes()))
}

fn is_legal(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}

fn is_topic_name(name: &str) -> bool {
    (1..=249).contains(&name.len()) && name.chars().all(is_legal) && name != "." && name != ".."
}

fn not_a_topic_name(name: &str) -> String {
    format!("{name:?} is not a topic name; use 1 to 249 letters, digits, '.', '_' or '-'")
}
