//! The commit coordinator: the one actor that commits, with one request in flight at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use ractor::rpc::CallResult;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};
use weirline_core::{Checkpoint, PartitionId, Time};

use super::assignment::Assignment;
use super::blocking;
use super::shared::Shared;
use super::transaction::{Covered, Transactions};
use crate::Error;
use crate::kafka::offsets::{self, Commit};
use crate::kafka::transactions::Transactor;
use crate::kafka::{Consumer, inspection};
use crate::telemetry::Telemetry;
use crate::time::Throttle;

/// The brokers' default for `offset.metadata.max.bytes`.
const METADATA_LIMIT: usize = 4096;
/// How often the lease is looked at, and a failed commit tried again.
const TICK: Duration = Duration::from_millis(250);
/// How often everything is committed, changed or not.
const REFRESH: Duration = Duration::from_secs(600);

/// Commits what has changed, and answers whether the broker now has it all.
pub(crate) struct Flush(RpcReplyPort<bool>);

pub(crate) async fn flush(committer: &ActorRef<Flush>) -> bool {
    matches!(committer.call(Flush, None).await, Ok(CallResult::Success(true)))
}

/// Commits at the interval, and sooner if the lease needs it.
pub(crate) async fn keep_time(
    shared: Arc<Shared>,
    committer: ActorRef<Flush>,
) -> Result<(), Error> {
    let interval = shared.settings.commit_interval;
    let (mut due, is_full) = (shared.now() + interval, shared.pool.lock().stage.is_full.clone());
    loop {
        let wait = due.saturating_sub(shared.now()).min(TICK);
        let has_outputs = tokio::time::timeout(wait, is_full.notified()).await.is_ok();
        let now = shared.now();
        let is_awaited = shared.assignments().iter().any(|assignment| assignment.awaits_commit());
        if now >= due || has_outputs || is_awaited || shared.lease.lock().wants_renewal(now) {
            due = now + if flush(&committer).await { interval } else { interval.min(TICK) };
        }
    }
}

pub(crate) struct Committer {
    shared: Arc<Shared>,
    consumer: Arc<Consumer>,
    transactions: Option<Arc<Mutex<Transactions>>>,
    failures: Throttle,
}

pub(crate) struct Memory {
    confirmed: BTreeMap<PartitionId, Commit>,
    metadata_limit: usize,
    refreshed_at: Time,
}

impl Committer {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        consumer: &Arc<Consumer>,
        transactor: Option<Transactor>,
    ) -> Self {
        let transactions = transactor.map(|it| Mutex::new(Transactions::new(shared, it)).into());
        Self {
            shared: shared.clone(),
            consumer: consumer.clone(),
            transactions,
            failures: Throttle::default(),
        }
    }

    fn checkpoint(&self, assignment: &Assignment, limit: usize) -> Option<Checkpoint> {
        let whole = self.shared.pool.lock().scheduler.checkpoint(assignment.id);
        let whole = whole.filter(|_| !assignment.is_void.load(Relaxed))?;
        match self.transactions {
            Some(_) => whole.within(&assignment.described.lock(), limit),
            None => Some(whole),
        }
    }

    async fn commit(&self, memory: &mut Memory) -> KafkaResult<()> {
        let sent_at = self.shared.now();
        let must_prove_membership = self.shared.lease.lock().wants_renewal(sent_at);
        // The brokers let the commit of a topic that the group has not subscribed to expire.
        if sent_at >= memory.refreshed_at + REFRESH {
            memory.refreshed_at = sent_at;
            memory.confirmed.clear();
        }
        let (mut changed, mut covered) = (Vec::new(), Covered::new());
        for assignment in self.shared.assignments() {
            let Some(checkpoint) = self.checkpoint(&assignment, memory.metadata_limit) else {
                continue;
            };
            let commit = Commit {
                offset: checkpoint.offset,
                leader_epoch: assignment.leader_epoch_before(checkpoint.offset),
                metadata: checkpoint.metadata(memory.metadata_limit).into(),
            };
            let is_new = memory.confirmed.get(&assignment.id) != Some(&commit);
            if is_new || (must_prove_membership && changed.is_empty()) {
                covered.insert(assignment.id, (assignment.clone(), checkpoint));
                changed.push((assignment, commit));
            }
        }
        memory.confirmed.retain(|&id, _| self.shared.assignment(id).is_some());
        if changed.is_empty() {
            return Ok(());
        }
        let request: Vec<_> =
            changed.iter().map(|(a, commit)| (a.name.clone(), commit.clone())).collect();
        let transactions = self.transactions.clone();
        let send = move |consumer: &Consumer| match transactions {
            None => offsets::commit(consumer, &request),
            Some(transactions) => {
                transactions.lock().commit(consumer, &request, &covered).map(|()| {
                    covered
                        .into_values()
                        .for_each(|(assignment, commit)| *assignment.described.lock() = commit);
                })
            }
        };
        let answer = blocking(&self.consumer, send).await;
        let Telemetry { commits, failed_commits, .. } = &*self.shared.settings.telemetry;
        if answer.is_ok() { commits } else { failed_commits }.fetch_add(1, Relaxed);
        if let Err(error) = &answer {
            if error.rdkafka_error_code() == Some(RDKafkaErrorCode::OffsetMetadataTooLarge) {
                let longest = changed.iter().map(|(_, commit)| commit.metadata.len()).max();
                memory.metadata_limit = longest.unwrap_or(0).next_power_of_two() / 2;
            }
            // Some of it may have been stored.
            memory.confirmed.clear();
            return answer;
        }
        self.shared.renew_lease(sent_at);
        for (assignment, commit) in changed {
            match assignment.tenure.as_ref().filter(|_| !assignment.is_guest()) {
                Some(_) if commit.metadata.is_empty() => self.shared.fail(Error::Kafka(
                    "exactly-once delivery needs 128 bytes of commit metadata; raise the brokers' \
                     offset.metadata.max.bytes"
                        .into(),
                )),
                Some(tenure) => tenure.confirm(commit.offset),
                None => {}
            }
            let mut offsets = assignment.offsets.lock();
            if offsets.committed != commit.offset {
                (offsets.committed, offsets.moved_at) = (commit.offset, sent_at);
            }
            memory.confirmed.insert(assignment.id, commit);
        }
        Ok(())
    }
}

impl Actor for Committer {
    type Msg = Flush;
    type State = Memory;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Flush>, (): ()) -> Result<Memory, ActorProcessingErr> {
        Ok(Memory {
            confirmed: BTreeMap::new(),
            metadata_limit: METADATA_LIMIT,
            refreshed_at: Time::ZERO,
        })
    }

    async fn handle(
        &self,
        _: ActorRef<Flush>,
        Flush(reply): Flush,
        memory: &mut Memory,
    ) -> Result<(), ActorProcessingErr> {
        let answer = loop {
            let limit = memory.metadata_limit;
            let answer = self.commit(memory).await;
            if memory.metadata_limit >= limit {
                break answer;
            }
        };
        use RDKafkaErrorCode::{IllegalGeneration, RebalanceInProgress, StaleMemberEpoch};
        match answer.as_ref().map_err(|error| (error, error.rdkafka_error_code())) {
            Ok(()) | Err((_, Some(RebalanceInProgress | IllegalGeneration | StaleMemberEpoch))) => {
            }
            Err((error, _)) if inspection::is_refusal(error) => {
                self.shared.fail(inspection::group_refused(&self.shared.settings, error));
            }
            Err((error, _)) if !self.shared.has_void() && self.failures.lets_through() => {
                tracing::warn!("a commit failed, and will be tried again: {error}");
            }
            Err(_) => {}
        }
        // The caller may have reached its deadline and gone.
        let _ = reply.send(answer.is_ok());
        Ok(())
    }
}
