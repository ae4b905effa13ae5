//! Works out where newly assigned partitions start.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdkafka::Offset;
use rdkafka::error::KafkaResult;
use weirline_core::{Checkpoint, Lineage};

use crate::PartitionStart;
use crate::kafka::offsets::{self, Commit, NO_EPOCH};
use crate::kafka::{Consumer, REQUEST_TIMEOUT, TopicPartition, log_id};

pub(crate) struct Starting {
    pub(crate) name: TopicPartition,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) leader_epoch: i32,
    pub(crate) end: i64,
}

impl Starting {
    /// A start that no commit of this engine led to, and so the beginning of a new run.
    pub(crate) fn afresh(name: TopicPartition, offset: i64, log: u32) -> Self {
        let lineage = Lineage { log, run: fastrand::u64(1..), owner: 0 };
        let checkpoint = Checkpoint { lineage, ..Checkpoint::at(offset) };
        Self { name, checkpoint, leader_epoch: NO_EPOCH, end: offset }
    }

    pub(crate) fn rewind_to(&mut self, offset: i64) {
        if offset < self.checkpoint.offset {
            let afresh = Self::afresh(self.name.clone(), offset, self.checkpoint.lineage.log);
            *self = Self { end: self.end, ..afresh };
        }
    }
}

/// Blocks on the brokers. `planned` is where the run set out to start.
pub(crate) fn resolve(
    consumer: &Consumer,
    names: &[TopicPartition],
    planned: &[PartitionStart],
) -> KafkaResult<Vec<Starting>> {
    let commits = offsets::committed(consumer, names, REQUEST_TIMEOUT)?;
    let mut logs = BTreeMap::<Arc<str>, u32>::new();
    for name in names {
        if !logs.contains_key(&name.topic) {
            logs.insert(name.topic.clone(), log_id(consumer, &name.topic)?);
        }
    }
    let resume = |(name, commit): (&TopicPartition, Option<Commit>)| {
        resume(name, commit?, logs[&name.topic])
    };
    let resumed: Vec<_> = names.iter().zip(commits).map(resume).collect();

    // A partition with a commit needs no leader to be assigned, so one that is offline holds up
    // no other.
    let new: Vec<_> =
        names.iter().zip(&resumed).filter(|(_, r)| r.is_none()).map(|(n, _)| n.clone()).collect();
    let firsts = offsets::bounds(consumer, &new, Offset::Beginning, REQUEST_TIMEOUT)?;
    let planned: BTreeMap<_, _> = planned.iter().map(|plan| (plan.name(), plan)).collect();
    let begin = |(name, first): (TopicPartition, i64)| {
        let skipped_to =
            planned.get(&name).filter(|plan| plan.committed.is_none()).map(|plan| plan.start);
        let log = logs[&name.topic];
        Starting::afresh(name, skipped_to.unwrap_or(0).max(first), log)
    };
    let mut starts: Vec<_> =
        resumed.into_iter().flatten().chain(new.into_iter().zip(firsts).map(begin)).collect();
    for start in &mut starts {
        start.end = planned.get(&start.name).map_or(start.end, |plan| plan.end);
    }
    Ok(starts)
}

/// Nothing, if the commit was made on an earlier topic of the same name.
fn resume(name: &TopicPartition, commit: Commit, log: u32) -> Option<Starting> {
    let mut starting = Starting::afresh(name.clone(), commit.offset, log);
    match Checkpoint::from_commit(commit.offset, &commit.metadata) {
        Ok(Checkpoint { lineage: Lineage { log: then, .. }, .. })
            if then != log && then != 0 && log != 0 =>
        {
            tracing::warn!("{name} was made anew since its last commit, so it is read in full");
            return None;
        }
        Ok(checkpoint) if checkpoint.lineage.run != 0 => {
            starting.checkpoint = checkpoint;
            starting.checkpoint.lineage.owner = starting.checkpoint.lineage.owner.saturating_add(1);
        }
        Ok(_) => {}
        Err(why) => tracing::warn!(
            "{name} starts at offset {}, and its commit's metadata is ignored: {why}",
            commit.offset
        ),
    }
    Some(Starting { leader_epoch: commit.leader_epoch, ..starting })
}
