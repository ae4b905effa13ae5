//! Readies the cluster for a run: makes what is missing, and fixes where a new group starts.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use weirline_core::{Checkpoint, FailureKind, Lineage};

use super::context::Throttle;
use super::inspection::Inspector;
use super::log_id;
use super::offsets::{self, Commit, NO_EPOCH};
use crate::settings::Settings;
use crate::tenure::ReadLedger;
use crate::{Error, LedgerPosition, PartitionStart, ResumeFrom, Start};

/// Blocks, and says where the run starts.
pub(crate) fn prepare(
    settings: &Settings,
    stop: &CancellationToken,
) -> Result<Vec<PartitionStart>, Error> {
    let inspector = Inspector::connect(settings)?;
    let mut found = inspector.inspect(false);
    if let Some(error) = found.errors.first() {
        return Err(error.clone());
    }
    for topic in &found.dead_letter_topics {
        match topic.retention_ms {
            _ if !topic.exists => inspector.create_dead_letter_topic(&topic.name, &found, false)?,
            Some(ms) => tracing::warn!(
                "dead-letter topic \"{}\" deletes records after {} hours; set its retention.ms to -1 \
                 to keep them",
                topic.name,
                ms / 3_600_000
            ),
            None => {}
        }
    }
    if let Some(ledger) = &settings.ledger
        && found.partitions.iter().any(|partition| partition.committed.is_none())
    {
        let positions = read_ledger(ledger, &settings.group, stop)?;
        resume_from_ledger(&inspector, &positions, &mut found.partitions)?;
    }
    let new: Vec<_> =
        found.partitions.iter().filter(|partition| partition.committed.is_none()).collect();
    if !new.is_empty() {
        let skipped: i64 = new.iter().map(|partition| partition.start - partition.first).sum();
        tracing::info!(
            "group \"{}\" has no commit for {} partitions, being new or having let it expire; it \
             starts {skipped} offsets past their oldest records",
            settings.group,
            new.len()
        );
        if settings.start == Start::Latest {
            mark_start(&inspector, &new);
        }
    }
    Ok(found.partitions)
}

fn commit_of(checkpoint: &Checkpoint) -> Commit {
    Commit {
        offset: checkpoint.offset,
        leader_epoch: NO_EPOCH,
        metadata: checkpoint.metadata(128).into(),
    }
}

/// Commits "latest" for every partition before joining, so that neither a crash nor a member that
/// starts later moves it. The broker refuses this if the group has members already.
fn mark_start(inspector: &Inspector<'_>, new: &[&PartitionStart]) {
    let commits: Vec<_> =
        new.iter().map(|new| (new.name(), commit_of(&Checkpoint::at(new.start)))).collect();
    if let Err(error) = offsets::commit(&inspector.consumer, &commits) {
        tracing::debug!("the start will be committed on assignment: {error}");
    }
}

fn read_ledger(
    ledger: &ReadLedger,
    group: &str,
    stop: &CancellationToken,
) -> Result<Vec<LedgerPosition>, Error> {
    let failures = Throttle::default();
    loop {
        match ledger(group) {
            Err(failure) if failure.kind() == FailureKind::Unavailable && !stop.is_cancelled() => {
                if failures.lets_through() {
                    tracing::warn!("the sink is unavailable, so the start waits: {failure}");
                }
                std::thread::sleep(Duration::from_millis(500));
            }
            read => return read.map_err(|failure| Error::Sink(failure.to_string())),
        }
    }
}

fn resume_from_ledger(
    inspector: &Inspector<'_>,
    positions: &[LedgerPosition],
    partitions: &mut [PartitionStart],
) -> Result<(), Error> {
    let mut commits = Vec::new();
    for partition in partitions.iter_mut().filter(|partition| partition.committed.is_none()) {
        let is_its = |known: &&LedgerPosition| {
            (&known.topic, known.partition) == (&partition.topic, partition.partition)
        };
        if !positions.iter().any(|known| is_its(&known)) {
            continue;
        }
        let log = log_id(&inspector.consumer, &partition.topic)
            .map_err(|error| inspector.unreachable(&error))?;
        let Some(&LedgerPosition { run, owner, floor, .. }) =
            positions.iter().filter(is_its).find(|known| known.log == log)
        else {
            continue;
        };
        // Another member may have started, committed and written since the commits were read.
        let latest =
            offsets::committed(&inspector.consumer, &[partition.name()], super::REQUEST_TIMEOUT);
        partition.committed = latest
            .map_err(|error| inspector.unreachable(&error))?
            .remove(0)
            .map(|commit| commit.offset);
        match inspector.settings.resume_from {
            _ if partition.committed.is_some() => {}
            None => return Err(Error::NoCommit(partition.name().at(floor))),
            Some(ResumeFrom::Start) => {}
            Some(ResumeFrom::Ledger) => {
                let checkpoint =
                    Checkpoint { lineage: Lineage { log, run, owner }, ..Checkpoint::at(floor) };
                commits.push((partition.name(), commit_of(&checkpoint)));
                (partition.committed, partition.start) = (Some(floor), floor);
            }
        }
    }
    if commits.is_empty() {
        return Ok(());
    }
    offsets::commit(&inspector.consumer, &commits).map_err(|error| {
        Error::Kafka(format!(
            "cannot commit the ledger's position: {error}. Stop the group's other members first"
        ))
    })
}
