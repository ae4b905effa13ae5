//! Takes on and hands over partitions, one change at a time, while the poll loop keeps polling.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ractor::ActorRef;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::KafkaResult;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, timeout_at};

use super::assignment::Assignment;
use super::committer::{Flush, flush};
use super::poll_loop::{Command, Event, PollLoop};
use super::shared::Shared;
use super::starts::{self, Starting};
use super::supervisor::Supervisor;
use super::{blocking, gaps, guests};
use crate::chunk::key_hash;
use crate::kafka::context::Rebalance;
use crate::kafka::preparation::Bookmarks;
use crate::kafka::{Consumer, TopicPartition, inspection, properties};
use crate::time::Throttle;
use crate::{Error, OnGap, PartitionStart};

/// The part of a hand-over's time that is kept for its commit.
const COMMIT_TIME: Duration = Duration::from_secs(2);
/// A commit that the group refuses in mid-rebalance may never pass until this member rejoins.
const COMMIT_TRIES: u32 = 50;
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_millis(100);

pub(crate) struct Membership<'a> {
    pub(crate) shared: &'a Arc<Shared>,
    pub(crate) consumer: Arc<Consumer>,
    pub(crate) supervisor: Supervisor,
    pub(crate) committer: ActorRef<Flush>,
    pub(crate) poll_loop: &'a PollLoop,
    pub(crate) planned: Arc<Vec<PartitionStart>>,
}

impl Membership<'_> {
    pub(crate) async fn follow(&self, mut events: UnboundedReceiver<Event>) -> Result<(), Error> {
        let mut gaps = tokio::task::JoinSet::new();
        loop {
            let event = tokio::select! {
                event = events.recv() => event.ok_or(Error::internal("the poll loop has ended"))?,
                Some(gap) = gaps.join_next() => {
                    self.pass_gap(gap.map_err(Error::internal)?).await?;
                    continue;
                }
                () = self.shared.voided.notified() => {
                    self.start_over().await?;
                    continue;
                }
                () = self.shared.private_topics.unattached.notified() => {
                    let guests = self.attach_guests().await?;
                    self.poll_loop.send(Command::Restart(guests));
                    continue;
                }
            };
            match event {
                Event::Rebalance(Rebalance::Assign(names)) => {
                    // Every rebalance ends with an assignment, if only an empty one.
                    let has_joined = &self.shared.has_joined;
                    self.shared.rebalances.fetch_add(has_joined.load(Relaxed).into(), Relaxed);
                    self.take_on(names).await?;
                    has_joined.store(true, Relaxed);
                }
                Event::Rebalance(Rebalance::Revoke(names)) => self.hand_over(names).await,
                Event::OutOfRange(found) => {
                    gaps.spawn(gaps::measure(self.shared.clone(), self.consumer.clone(), found));
                }
            }
        }
    }

    async fn take_on(&self, names: Vec<TopicPartition>) -> Result<(), Error> {
        let joined_at = self.shared.now();
        let mut assignments = Vec::new();
        for starting in self.resolve(names).await? {
            assignments.push(self.begin(starting, None).await?);
        }
        if !assignments.is_empty() {
            tracing::info!("assigned {}", describe(&assignments));
            self.shared.renew_lease(joined_at);
        }
        if assignments.iter().any(|assignment| assignment.awaits_commit()) {
            let committer = self.committer.clone();
            tokio::spawn(async move { flush(&committer).await });
        }
        assignments.extend(self.attach_guests().await?);
        self.poll_loop.send(Command::Assign(assignments));
        self.shared.survey_now.notify_one();
        Ok(())
    }

    async fn resolve(&self, names: Vec<TopicPartition>) -> Result<Vec<Starting>, Error> {
        let planned = self.planned.clone();
        let mut starts =
            self.insist(move |consumer| starts::resolve(consumer, &names, &planned)).await?;
        let read = |shared: &Shared| Bookmarks::read(&shared.settings, &shared.stop);
        if let Some(bookmarks) = blocking(self.shared, read).await? {
            starts.iter_mut().for_each(|start| start.rewind_to(bookmarks.of(&start.name)));
        }
        Ok(starts)
    }

    async fn begin(
        &self,
        starting: Starting,
        host: Option<&Assignment>,
    ) -> Result<Arc<Assignment>, Error> {
        let assignment = Assignment::begin(self.shared, &self.supervisor, starting, host).await?;
        if host.is_none() {
            self.furnish(&assignment).await?;
        }
        Ok(assignment)
    }

    /// Provides a partition's private topics and loads its holds, before any of it is fetched.
    async fn furnish(&self, assignment: &Assignment) -> Result<(), Error> {
        let failures = Throttle::default();
        let keys = loop {
            let (name, log) = (assignment.name.clone(), assignment.log);
            let load = move |Shared { client, .. }: &Shared| {
                client.provide_for(&name)?;
                client.holds_keys().then(|| client.load_holds(&name, log)).transpose()
            };
            match blocking(self.shared, load).await {
                Ok(keys) => break keys.unwrap_or_default(),
                Err(error @ (Error::Topic { .. } | Error::DeadLetterTopic { .. })) => {
                    return Err(error);
                }
                Err(error) if failures.lets_through() => {
                    tracing::warn!("{} waits for its private topics: {error}", assignment.name);
                }
                Err(_) => {}
            }
            sleep(PAUSE_BETWEEN_TRIES).await;
        };
        let held = keys
            .iter()
            .flat_map(|it| it.letters.iter().map(|letter| (key_hash(&it.key), letter.held)));
        let held = held.collect();
        self.shared.update(|scheduler, _| scheduler.restore_holds(assignment.id, held));
        Ok(())
    }

    /// Begins the void partitions anew, from what the brokers have.
    async fn start_over(&self) -> Result<(), Error> {
        let mut void = self.shared.assignments();
        let sources = BTreeSet::from_iter(
            void.iter().filter(|a| a.is_void.load(Relaxed)).map(|a| a.source.clone()),
        );
        void.retain(|assignment| sources.contains(&assignment.source));
        self.release(&void, Instant::now() + self.shared.settings.shutdown_timeout).await;
        sleep(PAUSE_BETWEEN_TRIES).await;
        let mut new = Vec::new();
        for starting in self.resolve(sources.into_iter().collect()).await? {
            new.push(self.begin(starting, None).await?);
        }
        new.extend(self.attach_guests().await?);
        self.poll_loop.send(Command::Restart(new));
        Ok(())
    }

    /// Takes on the private partitions that the assigned ones lack. If the brokers cannot say where
    /// they start, the source goes on without them until the surveyor rings again.
    async fn attach_guests(&self) -> Result<Vec<Arc<Assignment>>, Error> {
        let hosts = guests::unattached(self.shared);
        let (names, planned) = (Vec::from_iter(hosts.keys().cloned()), self.planned.clone());
        let resolve = move |consumer: &Consumer| starts::resolve(consumer, &names, &planned);
        let mut guests = Vec::new();
        for starting in blocking(&self.consumer, resolve).await.unwrap_or_default() {
            let host = &hosts[&starting.name];
            guests.push(self.begin(starting, Some(host)).await?);
        }
        Ok(guests)
    }

    /// Asks until the brokers answer.
    async fn insist<T: Send + 'static>(
        &self,
        ask: impl Fn(&Consumer) -> KafkaResult<T> + Clone + Send + 'static,
    ) -> Result<T, Error> {
        let failures = Throttle::default();
        loop {
            match blocking(&self.consumer, ask.clone()).await {
                Ok(answer) => return Ok(answer),
                Err(error) if inspection::is_refusal(&error) => {
                    return Err(inspection::group_refused(&self.shared.settings, &error));
                }
                Err(error) if failures.lets_through() => {
                    tracing::warn!("cannot tell yet where the assigned partitions start: {error}");
                }
                Err(_) => {}
            }
            sleep(PAUSE_BETWEEN_TRIES).await;
        }
    }

    async fn hand_over(&self, names: Vec<TopicPartition>) {
        let mut leaving = self.shared.assignments();
        leaving.retain(|assignment| names.contains(&assignment.source));
        if self.consumer.assignment_lost() {
            tracing::warn!(
                "lost {}; its next owner repeats the work since the last commit",
                describe(&leaving)
            );
            leaving.iter().for_each(|assignment| assignment.end(self.shared));
        } else {
            // The group waits for this member for one `max.poll.interval.ms`.
            let patience = properties::max_poll_interval(&self.shared.settings) / 2;
            let deadline = Instant::now() + self.shared.settings.shutdown_timeout.min(patience);
            tracing::debug!("handing over {}", describe(&leaving));
            self.release(&leaving, deadline).await;
            tracing::info!("handed over {}", describe(&leaving));
        }
        self.poll_loop.send(Command::Unassign(names));
    }

    /// Starts no new work, lets what is in flight end, commits, and drops the rest.
    pub(crate) async fn release(&self, leaving: &[Arc<Assignment>], deadline: Instant) {
        if leaving.is_empty() {
            return;
        }
        self.shared
            .update(|scheduler, now| leaving.iter().for_each(|a| scheduler.drain(a.id, now)));
        let commit_time = COMMIT_TIME.min((deadline - Instant::now()) / 4);
        let drained = futures_util::future::join_all(leaving.iter().map(|a| a.drained.cancelled()));
        if timeout_at(deadline - commit_time, drained).await.is_err() {
            tracing::warn!("calls or dead letters did not end in time, and will be run again");
        }
        let committed = timeout_at(deadline, async {
            for _ in 0..COMMIT_TRIES {
                // The broker would take the commit of a member that has rejoined since.
                if self.consumer.assignment_lost() {
                    break;
                }
                if flush(&self.committer).await {
                    return true;
                }
                sleep(PAUSE_BETWEEN_TRIES).await;
            }
            false
        });
        if committed.await != Ok(true) {
            tracing::warn!(
                "the last commit failed, so the work since the one before will be repeated"
            );
        }
        leaving.iter().for_each(|assignment| assignment.end(self.shared));
    }

    async fn pass_gap(&self, gap: gaps::Gap) -> Result<(), Error> {
        let old = &gap.assignment;
        let Some(then) = self.shared.pool.lock().scheduler.checkpoint(old.id) else {
            return Ok(());
        };
        // The outputs of what was read before the gap must not be left behind with it.
        if self.shared.settings.transacts
            && (!flush(&self.committer).await || old.is_void.load(Relaxed))
        {
            self.shared.void([&old.source]);
            return Ok(());
        }
        let stops = self.shared.settings.on_gap == OnGap::Stop;
        match &gap.error {
            Some(error @ Error::Gap { .. }) if stops => return Err(error.clone()),
            Some(Error::Gap { lost, .. }) => tracing::warn!(
                "{}: offsets {} to {} were deleted before they were read",
                old.name,
                lost.start,
                lost.end - 1
            ),
            Some(error) if !stops => tracing::warn!("{error}"),
            _ => {}
        }
        // Partitions that share lanes end together.
        let mut family = self.shared.assignments();
        family.retain(|other| other.source == old.source && other.id != old.id);
        self.release(&family, Instant::now() + self.shared.settings.shutdown_timeout).await;
        old.end(self.shared);
        let afresh = Starting::afresh(old.name.clone(), gap.resume_at, then.lineage.log);
        let mut new = Vec::new();
        if old.is_guest() {
            let source = self.resolve(vec![old.source.clone()]).await?.remove(0);
            new.push(self.begin(source, None).await?);
        }
        new.push(self.begin(afresh, new.first().map(|host| &**host)).await?);
        new.extend(self.attach_guests().await?);
        match gap.error {
            // The stop commits the new start. Were the old commit left, a log that has grown
            // past it again would be resumed there, skipping records.
            Some(error) if stops => return Err(error),
            _ => self.poll_loop.send(Command::Restart(new)),
        }
        Ok(())
    }
}

/// Such as `payments[0, 1, 2]`.
fn describe(assignments: &[Arc<Assignment>]) -> String {
    let mut topics = BTreeMap::<&str, Vec<i32>>::new();
    for assignment in assignments.iter().filter(|assignment| !assignment.is_guest()) {
        topics.entry(&assignment.name.topic).or_default().push(assignment.name.partition);
    }
    let one = |(topic, mut partitions): (&str, Vec<i32>)| {
        partitions.sort_unstable();
        match partitions.len() {
            ..=24 => format!("{topic}{partitions:?}"),
            count => format!("{count} partitions of {topic}"),
        }
    };
    topics.into_iter().map(one).collect::<Vec<_>>().join(", ")
}
