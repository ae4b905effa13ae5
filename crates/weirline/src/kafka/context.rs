//! What the Kafka client calls back: rebalances, errors, logs, statistics and OAuth.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{Consumer as _, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientConfig, ClientContext, TopicPartitionList};

use super::{Consumer, TopicPartition, raw};
use crate::Error;
use crate::oauth::Tokens;
use crate::settings::Settings;
use crate::telemetry::Telemetry;
use crate::time::Throttle;

/// The role of the client that the poll loop serves.
pub(crate) const CONSUMER: &str = "consumer";
const STATISTICS_MS: &str = "5000";

/// A change that the group asks for. The client waits until it is carried out.
#[derive(Debug)]
pub(crate) enum Rebalance {
    Assign(Vec<TopicPartition>),
    Revoke(Vec<TopicPartition>),
}

pub(crate) struct Context {
    /// Answered later from the poll loop, which so never waits for a drain or a commit.
    pub(crate) rebalances: Mutex<Vec<Rebalance>>,
    /// The engine has ended, so rebalances are answered on the spot.
    pub(crate) closing: AtomicBool,
    pub(crate) last_error: Mutex<Option<(Option<RDKafkaErrorCode>, String)>>,
    /// Its name in the metrics. A client without one keeps its errors for a message, and logs none.
    role: Option<&'static str>,
    telemetry: Arc<Telemetry>,
    tokens: Option<Arc<Tokens>>,
    throttle: Throttle,
}

impl Context {
    /// Blocks for an OAuth token, if one is needed.
    pub(crate) fn connect<C: FromClientConfigAndContext<Self>>(
        settings: &Settings,
        mut config: ClientConfig,
        role: Option<&'static str>,
    ) -> Result<C, Error> {
        // If librdkafka is the first to use OpenSSL, that frees its locks at exit, and a client's
        // thread that still runs crashes the process. Even a plain connection uses it.
        openssl_sys::init();
        settings.tokens.as_deref().map(Tokens::fresh).transpose()?;
        config.set("statistics.interval.ms", if role.is_some() { STATISTICS_MS } else { "0" });
        let (rebalances, closing, last_error, throttle) = Default::default();
        let (telemetry, tokens) = (settings.telemetry.clone(), settings.tokens.clone());
        let context = Self { rebalances, closing, last_error, role, telemetry, tokens, throttle };
        config.create_with_context(context).map_err(|error| {
            let why =
                if let KafkaError::ClientCreation(why) = error { why } else { error.to_string() };
            Error::Kafka(format!("the client properties do not work: {why}"))
        })
    }

    /// Gives a client that nobody polls the OAuth token, which others ask for by themselves.
    pub(crate) fn authorize(client: &Client<Self>) -> Result<(), Error> {
        let Some(tokens) = &client.context().tokens else { return Ok(()) };
        let refused = |why| Error::Kafka(format!("the OAuth token cannot be used: {why}"));
        raw::set_token(client, &tokens.fresh()?).map_err(refused)
    }

    fn warn(&self, text: &str) {
        if self.role.is_some() && self.throttle.lets_through() {
            tracing::warn!("Kafka client: {text}");
        }
    }
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn generate_oauth_token(
        &self,
        _: Option<&str>,
    ) -> Result<rdkafka::client::OAuthToken, Box<dyn std::error::Error>> {
        let tokens = self.tokens.as_ref().ok_or("OAUTHBEARER needs a token from Builder::oauth")?;
        let token = if self.role == Some(CONSUMER) {
            tokens.latest().ok_or("there is no token")?
        } else {
            tokens.fresh()?
        };
        let lifetime_ms = token.expires_at_ms();
        Ok(rdkafka::client::OAuthToken {
            token: token.token,
            principal_name: token.principal,
            lifetime_ms,
        })
    }

    fn stats_raw(&self, json: &[u8]) {
        self.telemetry.statistics.lock().extend(self.role.map(|role| (role, json.into())));
    }

    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        // Consumer properties reach the producer too, and the engine reports failed commits and sends
        // itself.
        let expected = matches!(facility, "CONFWARN" | "COMMITFAIL" | "GETPID");
        if level as i32 <= RDKafkaLogLevel::Warning as i32 && !expected {
            self.warn(text);
        } else {
            tracing::debug!(facility, "Kafka client: {text}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        // This one follows each failed connection, and would hide its cause.
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.last_error.lock() = Some((error.rdkafka_error_code(), reason.into()));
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
