//! Readies the cluster for a run: makes what is missing, and fixes where a new group starts.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use weirline_core::{Checkpoint, FailureKind, Lineage};

use super::TopicPartition;
use super::inspection::Inspector;
use super::needs::Purpose;
use super::offsets::{self, Commit, NO_EPOCH};
use super::properties::Reach;
use crate::engine::guests::PrivateTopics;
use crate::settings::Settings;
use crate::time::Throttle;
use crate::{Client, Error, Failure, LedgerPosition, PartitionStart, Position, Start};

/// What a run sets out from.
pub(crate) struct Plan {
    pub(crate) partitions: Vec<PartitionStart>,
    pub(crate) reach: Reach,
}

/// Blocks.
pub(crate) fn prepare(
    client: &Client,
    private_topics: &PrivateTopics,
    stop: &CancellationToken,
) -> Result<Plan, Error> {
    let settings = &client.settings;
    let inspector = Inspector::connect(settings)?;
    let mut found = inspector.inspect(false);
    if let Some(error) = found.errors.first() {
        return Err(error.clone());
    }
    for topic in &found.dead_letter_topics {
        match topic.retention_ms {
            _ if !topic.exists => inspector.provide(&topic.name, Purpose::DeadLetters)?,
            Some(ms) => tracing::warn!(
                "dead-letter topic \"{}\" deletes records after {} hours; set its retention.ms to -1 \
                 to keep them",
                topic.name,
                ms / 3_600_000
            ),
            None => {}
        }
    }
    let resumed = inspector
        .resume(&mut found.partitions, |ledger| ask_sink(|| ledger(&settings.group), stop))?;
    commit_ledger(&inspector, &resumed)?;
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
    if let Some(bookmarks) = Bookmarks::read(settings, stop)? {
        for partition in &mut found.partitions {
            partition.start =
                partition.start.min(bookmarks.of(&partition.name()).max(partition.first));
        }
    }

    found
        .partitions
        .iter()
        .rev()
        .try_for_each(|partition| client.provide_for(&partition.name()))?;
    for source in &settings.topics {
        let stages = inspector.retry_stages(source)?.max(settings.topic_delays.len());
        private_topics.stages.fetch_max(stages, std::sync::atomic::Ordering::Relaxed);
    }
    let sources: Vec<_> = found.partitions.iter().map(PartitionStart::name).collect();
    private_topics.look_for(settings, &inspector.consumer, &sources);
    let guests: Vec<_> =
        sources.iter().flat_map(|name| private_topics.of(settings, name)).collect();
    found.partitions.extend(inspector.starts(&guests, Start::Earliest)?);
    let is_distant = sources.into_iter().next().is_some_and(|name| inspector.is_distant(name));
    let reach = Reach { partitions: found.partitions.len(), brokers: found.brokers, is_distant };
    Ok(Plan { partitions: found.partitions, reach })
}

/// How far a sink says that it has come.
pub(crate) struct Bookmarks(BTreeMap<TopicPartition, i64>);

impl Bookmarks {
    /// Blocks, and gives nothing if the sink keeps none.
    pub(crate) fn read(
        settings: &Settings,
        stop: &CancellationToken,
    ) -> Result<Option<Self>, Error> {
        let Some(read) = &settings.bookmarks else { return Ok(None) };
        let named = |at: Position| {
            (TopicPartition { topic: at.topic.into(), partition: at.partition }, at.offset)
        };
        Ok(Some(Self(ask_sink(&**read, stop)?.into_iter().map(named).collect())))
    }

    pub(crate) fn of(&self, name: &TopicPartition) -> i64 {
        self.0.get(name).copied().unwrap_or(0)
    }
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
fn mark_start(inspector: &Inspector, new: &[&PartitionStart]) {
    let commits: Vec<_> =
        new.iter().map(|new| (new.name(), commit_of(&Checkpoint::at(new.start)))).collect();
    if let Err(error) = offsets::commit(&inspector.consumer, &commits) {
        tracing::debug!("the start will be committed on assignment: {error}");
    }
}

fn ask_sink<T>(ask: impl Fn() -> Result<T, Failure>, stop: &CancellationToken) -> Result<T, Error> {
    let failures = Throttle::default();
    loop {
        match ask() {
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

fn commit_ledger(
    inspector: &Inspector,
    resumed: &[(&PartitionStart, LedgerPosition)],
) -> Result<(), Error> {
    let commit = |(partition, position): &(&PartitionStart, LedgerPosition)| {
        let &LedgerPosition { log, run, owner, floor, .. } = position;
        let lineage = Lineage { log, run, owner };
        (partition.name(), commit_of(&Checkpoint { lineage, ..Checkpoint::at(floor) }))
    };
    let commits = Vec::from_iter(resumed.iter().map(commit));
    if commits.is_empty() {
        return Ok(());
    }
    offsets::commit(&inspector.consumer, &commits).map_err(|error| {
        Error::Kafka(format!(
            "cannot commit the ledger's position: {error}. Stop the group's other members first"
        ))
    })
}
