//! Makes each commit a transaction, with the outputs of the records that it is the first to cover.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use weirline_core::{Checkpoint, PartitionId};

use super::assignment::Assignment;
use super::shared::Shared;
use super::stage::{self, Staged};
use crate::kafka::offsets::{self, Commit};
use crate::kafka::transactions::{Failed, Transactor};
use crate::kafka::{Consumer, TopicPartition};
use crate::time::Throttle;

pub(crate) struct Transactions {
    shared: Arc<Shared>,
    transactor: Transactor,
    /// Outputs whose records no commit has had room to describe yet.
    waiting: Vec<Staged>,
    failures: Throttle,
}

/// What a commit says of each partition in it.
pub(crate) type Covered = BTreeMap<PartitionId, (Arc<Assignment>, Checkpoint)>;

impl Transactions {
    pub(crate) fn new(shared: &Arc<Shared>, transactor: Transactor) -> Self {
        Self {
            shared: shared.clone(),
            transactor,
            waiting: Vec::new(),
            failures: Throttle::default(),
        }
    }

    /// Blocks. `covered` must have been taken before, so that its records' outputs are all staged.
    pub(crate) fn commit(
        &mut self,
        consumer: &Consumer,
        commits: &[(TopicPartition, Commit)],
        covered: &Covered,
    ) -> KafkaResult<()> {
        let (shared, mut staged) = (&self.shared, std::mem::take(&mut self.waiting));
        staged.append(&mut { shared.pool.lock().stage.take() });
        let is_covered = |it: &Staged| {
            covered.get(&it.owner).is_some_and(|(_, commit)| commit.covers(it.fetched_at))
        };
        let (mut waiting, owners) =
            (Vec::from_iter(staged.extract_if(.., |it| !is_covered(it))), shared.assignments());
        let is_orphan =
            |it: &mut Staged| owners.binary_search_by_key(&it.owner, |owner| owner.id).is_err();
        stage::free(&shared.held, waiting.extract_if(.., is_orphan).collect());
        self.waiting = waiting;
        if staged.is_empty() {
            return offsets::commit(consumer, commits);
        }

        let fenced_commit = || {
            // In this order: a member that has lost its partitions rejoins only after ending them.
            let group = consumer.group_metadata();
            let group = group.filter(|_| covered.keys().all(|&id| shared.assignment(id).is_some()));
            let lost = KafkaError::ConsumerCommit(RDKafkaErrorCode::AssignmentLost);
            Ok((offsets::commit_list(consumer, commits)?, group.ok_or(lost)?))
        };
        let outcome = self
            .transactor
            .transact(&Vec::from_iter(staged.iter().map(|it| &it.output)), fenced_commit);
        let source = |it: &Staged| &covered[&it.owner].0.source;
        match &outcome {
            Ok(()) => shared.settings.refusals.forget(staged.iter().map(|it| (source(it), it))),
            Err(Failed { error, refusal, unfit }) => {
                for (place, why) in unfit {
                    shared.settings.refusals.note(
                        source(&staged[*place]),
                        &staged[*place],
                        why.clone(),
                    );
                }
                if self.failures.lets_through() {
                    let why = refusal.clone().unwrap_or_else(|| error.to_string());
                    tracing::warn!(
                        "a transaction failed, so the work since the last commit is done again: {why}"
                    );
                }
                shared.void(covered.values().map(|(assignment, _)| &assignment.source));
            }
        }
        stage::free(&shared.held, staged);
        outcome.map_err(|failed| *failed.error)
    }
}
