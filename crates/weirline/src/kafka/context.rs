//! What the Kafka client calls back: rebalances, errors and logs.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{Consumer as _, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, TopicPartitionList};

use super::{Consumer, TopicPartition};

/// Lets one log line through every so often, so that an outage does not flood the log.
#[derive(Default)]
pub(crate) struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub(crate) fn lets_through(&self) -> bool {
        let mut last = self.0.lock();
        let due = last.is_none_or(|at| at.elapsed() >= Duration::from_secs(10));
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}

/// A change that the group asks for. The client waits until it is carried out.
#[derive(Debug)]
pub(crate) enum Rebalance {
    Assign(Vec<TopicPartition>),
    Revoke(Vec<TopicPartition>),
}

#[derive(Default)]
pub(crate) struct Context {
    /// Answered later from the poll loop, which so never waits for a drain or a commit.
    pub(crate) rebalances: Mutex<Vec<Rebalance>>,
    /// The engine has ended, so rebalances are answered on the spot.
    pub(crate) closing: AtomicBool,
    /// Errors are kept for a message instead of logged.
    pub(crate) quiet: bool,
    pub(crate) last_error: Mutex<Option<String>>,
    throttle: Throttle,
}

impl Context {
    pub(crate) fn quiet() -> Self {
        Self { quiet: true, ..Self::default() }
    }

    fn warn(&self, text: &str) {
        if !self.quiet && self.throttle.lets_through() {
            tracing::warn!("Kafka client: {text}");
        }
    }
}

impl ClientContext for Context {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        // Consumer properties reach the producer too, and the engine reports failed commits itself.
        let expected = matches!(facility, "CONFWARN" | "COMMITFAIL");
        if level as i32 <= RDKafkaLogLevel::Warning as i32 && !expected {
            self.warn(text);
        } else {
            tracing::debug!(facility, "Kafka client: {text}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        // This one follows each failed connection, and would hide its cause.
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.last_error.lock() = Some(reason.into());
        }
        self.warn(reason);
    }
}

impl ConsumerContext for Context {
    fn rebalance(&self, consumer: &Consumer, code: RDKafkaRespErr, list: &mut TopicPartitionList) {
        let names = list.elements().iter().map(TopicPartition::of).collect();
        let rebalance = match code {
            RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS => Rebalance::Assign(names),
            _ => Rebalance::Revoke(names),
        };
        if self.closing.load(Relaxed) {
            decline(consumer, matches!(rebalance, Rebalance::Assign(_)));
        } else {
            self.rebalances.lock().push(rebalance);
        }
    }
}

pub(crate) fn is_incremental(consumer: &Consumer) -> bool {
    matches!(consumer.rebalance_protocol(), RebalanceProtocol::Cooperative)
}

pub(crate) fn assign(consumer: &Consumer, list: &TopicPartitionList) -> KafkaResult<()> {
    if is_incremental(consumer) { consumer.incremental_assign(list) } else { consumer.assign(list) }
}

pub(crate) fn unassign(consumer: &Consumer, list: &TopicPartitionList) -> KafkaResult<()> {
    if is_incremental(consumer) { consumer.incremental_unassign(list) } else { consumer.unassign() }
}

/// Answers a rebalance of a consumer that is closing, without reading anything.
pub(crate) fn decline(consumer: &Consumer, is_assignment: bool) {
    let answered = match is_assignment {
        true => assign(consumer, &TopicPartitionList::new()),
        false => consumer.assignment().and_then(|held| unassign(consumer, &held)),
    };
    if let Err(error) = answered {
        tracing::debug!("answering a rebalance while closing: {error}");
    }
}
