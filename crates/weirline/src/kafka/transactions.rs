//! Writes records and a commit in one transaction. Every call blocks.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

use rdkafka::consumer::ConsumerGroupMetadata;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::Producer as _;
use rdkafka::{ClientConfig, TopicPartitionList};

use super::context::Context;
use super::delivery::{Client, Delivery};
use super::producer::{MOST_IN_FLIGHT, SendError};
use super::properties;
use crate::settings::Settings;
use crate::{Error, Output};

const ROLE: &str = "transactions";
/// How long after its timeout the client may still report that.
const LATE_ANSWER: Duration = Duration::from_secs(1);

/// A transaction that has not committed, or may not have.
pub(crate) struct Failed {
    pub(crate) error: Box<KafkaError>,
    /// Which topic did not store an output, and why, if that was the cause.
    pub(crate) refusal: Option<String>,
    /// The outputs that their topics can never take, by their places.
    pub(crate) unfit: Vec<(usize, SendError)>,
}

pub(crate) struct Transactor {
    settings: Settings,
    config: ClientConfig,
    timeout: Duration,
    client: Option<Client>,
}

impl Transactor {
    pub(crate) fn connect(settings: &Settings) -> Result<Self, Error> {
        let (config, timeout) = (
            properties::transactional_producer(settings),
            properties::transaction_timeout(settings),
        );
        let client: Client = Context::connect(settings, config.clone(), Some(ROLE))?;
        // A new cluster makes its transaction log when it is first asked.
        client.init_transactions(timeout.max(6 * super::REQUEST_TIMEOUT)).map_err(|error| {
            Error::Kafka(format!(
                "the brokers allow no transaction: {error}. Check the ACLs for transactional ids that start with \
                 \"{}\", and that transaction.state.log.replication.factor suits the cluster",
                settings.transactional_id_prefix()
            ))
        })?;
        Ok(Self { settings: settings.clone(), config, timeout, client: Some(client) })
    }

    /// A new producer with the same id fences the old one off, and ends what that has left open.
    fn client(&mut self) -> KafkaResult<Client> {
        if let Some(client) = &self.client {
            return Ok(client.clone());
        }
        let client = Context::connect(&self.settings, self.config.clone(), Some(ROLE));
        let client: Client =
            client.map_err(|error| KafkaError::ClientCreation(error.to_string()))?;
        client.init_transactions(self.timeout)?;
        Ok(self.client.insert(client).clone())
    }

    /// A client that has had a record refused fails its next transaction too, so it is replaced.
    fn abort(&mut self) {
        if self.client.take().is_some_and(|client| client.abort_transaction(self.timeout).is_err())
        {
            // If this fails, the brokers end the transaction at its timeout.
            let _ = self.client();
        }
    }

    /// `commit` is asked once the outputs are stored.
    pub(crate) fn transact(
        &mut self,
        outputs: &[&Output],
        commit: impl FnOnce() -> KafkaResult<(TopicPartitionList, ConsumerGroupMetadata)>,
    ) -> Result<(), Failed> {
        let (timeout, mut suspects, mut refusal) = (self.timeout, Vec::new(), None);
        let outcome = self.client().and_then(|client| {
            client.begin_transaction()?;
            let failures = send(&client, outputs);
            self.settings.telemetry.failed_sends.fetch_add(failures.len() as u64, Relaxed);
            suspects
                .extend(failures.iter().filter(|(_, why)| why.is_unfit()).map(|&(place, _)| place));
            if let Some((place, why)) = failures.iter().min_by_key(|(_, why)| !why.is_unfit()) {
                refusal =
                    Some(format!("\"{}\" does not take an output: {why}", outputs[*place].topic));
                return Err(KafkaError::Canceled);
            }
            let (offsets, group) = commit()?;
            send_offsets(&client, offsets, group, timeout)?;
            client.commit_transaction(timeout)
        });
        outcome.map_err(|error| {
            self.abort();
            Failed {
                error: error.into(),
                refusal,
                unfit: self.single_out(outputs, &suspects).unwrap_or_default(),
            }
        })
    }

    /// The broker refuses whole batches, so each suspect is tried alone, in transactions that abort.
    fn single_out(
        &mut self,
        outputs: &[&Output],
        suspects: &[usize],
    ) -> KafkaResult<Vec<(usize, SendError)>> {
        let (mut unfit, mut left) = (Vec::new(), suspects.iter().peekable());
        while left.peek().is_some() {
            let client = self.client()?;
            client.begin_transaction()?;
            let failure =
                left.find_map(|&place| Some((place, send(&client, &[outputs[place]]).pop()?.1)));
            self.abort();
            match failure {
                Some((_, why)) if !why.is_unfit() => return Ok(unfit),
                failure => unfit.extend(failure),
            }
        }
        if unfit.is_empty() && !suspects.is_empty() {
            // Each fits, so the topic takes less at once than a batch holds.
            let together: usize = suspects.iter().map(|&place| outputs[place].size()).sum();
            let before = self
                .config
                .get("batch.size")
                .and_then(|size| size.parse().ok())
                .unwrap_or(1_000_000);
            self.config.set("batch.size", (together.min(before) / 2).max(1).to_string());
        }
        Ok(unfit)
    }
}

/// The client can wait for the group's coordinator for ever, whatever its timeout. A call that is
/// left behind commits nothing, and the next producer fences it off.
fn send_offsets(
    client: &Client,
    offsets: TopicPartitionList,
    group: ConsumerGroupMetadata,
    timeout: Duration,
) -> KafkaResult<()> {
    let (client, (report, outcome)) = (client.clone(), mpsc::channel());
    let send = move || report.send(client.send_offsets_to_transaction(&offsets, &group, timeout));
    let is_sent = std::thread::Builder::new().name("weirline-kafka".into()).spawn(send).is_ok();
    let answer = is_sent.then(|| outcome.recv_timeout(timeout + LATE_ANSWER).ok()).flatten();
    answer.unwrap_or(Err(KafkaError::ConsumerCommit(RDKafkaErrorCode::OperationTimedOut)))
}

/// Gives those that were not stored. It sends no more once one has failed.
fn send(client: &Client, outputs: &[&Output]) -> Vec<(usize, SendError)> {
    let (mut unsent, mut in_flight, mut failures) =
        (outputs.iter().enumerate(), VecDeque::new(), Vec::new());
    loop {
        while failures.is_empty()
            && in_flight.len() < 4 * MOST_IN_FLIGHT as usize
            && let Some((place, output)) = unsent.next()
        {
            match Delivery::start(client, output) {
                Ok(delivery) => in_flight.push_back((place, delivery)),
                Err(why) => failures.push((place, why)),
            }
        }
        let Some((place, delivery)) = in_flight.pop_front() else { return failures };
        failures
            .extend(pollster::block_on(delivery.stored_at(client)).err().map(|why| (place, why)));
    }
}
