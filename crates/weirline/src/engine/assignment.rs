//! One partition, for as long as this member owns it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use ractor::ActorRef;
use tokio_util::sync::CancellationToken;
use weirline_core::{Checkpoint, PartitionId, PartitionReport, Time};

use super::mailbox::Mailbox;
use super::partition_actor::{PartitionActor, PartitionMessage};
use super::retry_actor::{RetryActor, RetryMessage};
use super::shared::Shared;
use super::starts::Starting;
use super::supervisor::{Supervisor, dismiss};
use crate::kafka::TopicPartition;
use crate::kafka::offsets::NO_EPOCH;
use crate::{Error, Tenure};

#[derive(Clone, Copy)]
pub(crate) struct Offsets {
    pub(crate) committed: i64,
    pub(crate) end: i64,
    /// When the commit last moved, or had nowhere to go.
    pub(crate) moved_at: Time,
}

pub(crate) struct Assignment {
    pub(crate) name: TopicPartition,
    /// The partition that its records belong to: another, if it is of a private topic.
    pub(crate) source: TopicPartition,
    /// The id of that one's topic.
    pub(crate) log: u32,
    pub(crate) id: PartitionId,
    pub(crate) start: i64,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) actor: ActorRef<PartitionMessage>,
    pub(crate) retries: ActorRef<RetryMessage>,
    pub(crate) offsets: Mutex<Offsets>,
    pub(crate) tenure: Option<Arc<Tenure>>,
    /// What its last transaction has committed.
    pub(crate) described: Mutex<Checkpoint>,
    /// Nothing more of it is committed, and it is about to start over.
    pub(crate) is_void: AtomicBool,
    pub(crate) paused_by_operator: AtomicBool,
    /// It is of a retry topic, whose next record is not due yet.
    pub(crate) awaits_delay: AtomicBool,
    pub(crate) paused_in_client: AtomicBool,
    /// Set once a drain has ended.
    pub(crate) drained: CancellationToken,
    /// Each leader epoch seen, by the first offset read in it.
    leader_epochs: Mutex<BTreeMap<i64, i32>>,
}

impl Assignment {
    /// With a `host`, its records run in that one's lanes.
    pub(crate) async fn begin(
        shared: &Arc<Shared>,
        supervisor: &Supervisor,
        starting: Starting,
        host: Option<&Self>,
    ) -> Result<Arc<Self>, Error> {
        let Starting { name, checkpoint, leader_epoch, end } = starting;
        let (start, described) = (checkpoint.offset, Mutex::new(checkpoint.clone()));
        let settings = &shared.settings;
        let new_tenure = || Tenure::new(&settings.group, &checkpoint).into();
        let (source, log, tenure) = match host {
            Some(host) => (host.name.clone(), host.log, host.tenure.clone()),
            None => {
                (name.clone(), checkpoint.lineage.log, settings.ledger.is_some().then(new_tenure))
            }
        };
        let id = shared.update(|scheduler, now| match host {
            Some(host) => scheduler.assign_guest(host.id, checkpoint, now),
            None => Some(scheduler.assign(checkpoint, now)),
        });
        let id = id.ok_or(Error::internal("a private partition has outlived its source"))?;
        let mailbox = Arc::new(Mailbox::new(shared.held.clone()));
        let actor = PartitionActor { shared: shared.clone(), id, mailbox: mailbox.clone() };
        let assignment = Arc::new(Self {
            name,
            source,
            log,
            id,
            start,
            mailbox,
            actor: supervisor.spawn(actor).await?,
            retries: supervisor.spawn(RetryActor { shared: shared.clone(), id }).await?,
            offsets: Mutex::new(Offsets { committed: start, end, moved_at: shared.now() }),
            tenure,
            described,
            is_void: AtomicBool::new(false),
            paused_by_operator: AtomicBool::new(false),
            awaits_delay: AtomicBool::new(false),
            paused_in_client: AtomicBool::new(false),
            drained: CancellationToken::new(),
            leader_epochs: Mutex::new(BTreeMap::from([(start - 1, leader_epoch)])),
        });
        shared.add_assignment(assignment.clone());
        Ok(assignment)
    }

    pub(crate) fn is_guest(&self) -> bool {
        self.name.topic != self.source.topic
    }

    /// The offset after the last record that is due.
    pub(crate) fn known_end(&self, report: &PartitionReport) -> i64 {
        let fetched_to = report.position + report.unsettled as i64;
        if self.awaits_delay.load(Relaxed) {
            fetched_to
        } else {
            fetched_to.max(self.offsets.lock().end)
        }
    }

    /// Drops whatever is unsettled, and cancels its calls.
    pub(crate) fn end(&self, shared: &Arc<Shared>) {
        shared.remove_assignment(self.id);
        dismiss(&self.actor);
        dismiss(&self.retries);
    }

    /// A ledger's first write must wait until the next owner is sure to find this one's commit.
    pub(crate) fn awaits_commit(&self) -> bool {
        self.tenure.as_ref().is_some_and(|tenure| !tenure.is_confirmed())
    }

    pub(crate) fn note_leader_epoch(&self, from_offset: i64, epoch: i32) {
        self.leader_epochs.lock().insert(from_offset, epoch);
    }

    /// The leader epoch of the last record read below `offset`.
    pub(crate) fn leader_epoch_before(&self, offset: i64) -> i32 {
        let epochs = self.leader_epochs.lock();
        epochs.range(..offset).next_back().map_or(NO_EPOCH, |(_, &epoch)| epoch)
    }
}
