//! What the engine's threads and actors have in common, and the way from a decision to its effect.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crossbeam::utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;
use weirline_core::{Casualty, Effect, FailureKind, PartitionId, Scheduler, Time};

use super::assignment::Assignment;
use super::guests::PrivateTopics;
use super::lease::Lease;
use super::mailbox::Held;
use super::publisher::Publish;
use super::pulse::Pulse;
use super::releaser::Releases;
use super::retry_actor::RetryMessage;
use super::stage::Stage;
use crate::calls::board::Board;
use crate::calls::pool::Pool;
use crate::calls::roster::Summons;
use crate::calls::threads::Threads;
use crate::kafka::watch::Survey;
use crate::kafka::{TopicPartition, properties};
use crate::settings::Settings;
use crate::time::Throttle;
use crate::{Client, Error, Record};

pub(crate) struct Shared {
    pub(crate) settings: Settings,
    /// The poll loop never takes this lock, so nothing that a handler does can delay it.
    pub(crate) pool: CachePadded<Mutex<Pool>>,
    /// Taken after the pool, where both are needed.
    pub(crate) board: CachePadded<Mutex<Board>>,
    pub(crate) threads: Threads,
    pub(crate) lease: Mutex<Lease>,
    pub(crate) stop: CancellationToken,
    pub(crate) publisher: OnceLock<mpsc::UnboundedSender<Publish>>,
    /// Has the surveyor ask the brokers now.
    pub(crate) survey_now: Notify,
    /// Bytes in mailboxes, in the scheduler, and staged for a transaction.
    pub(crate) held: Arc<AtomicUsize>,
    pub(crate) skipped_by_sink: AtomicU64,
    pub(crate) rebalances: AtomicU64,
    /// The group has given this member its first assignment, if only an empty one.
    pub(crate) has_joined: AtomicBool,
    pub(crate) private_topics: PrivateTopics,
    /// For the private topics.
    pub(crate) client: Client,
    pub(crate) releases: Releases,
    /// Rings when an assignment has become void.
    pub(crate) voided: Notify,
    pub(crate) survey: Mutex<Arc<Survey>>,
    /// Of the poll loop, and of the engine's own thread.
    pub(crate) polls: Pulse,
    pub(crate) ticks: Pulse,
    outages: Throttle,
    /// The start of the present outage was logged.
    has_told_of_outage: AtomicBool,
    assignments: Mutex<BTreeMap<PartitionId, Arc<Assignment>>>,
    /// The partitions that an operator has paused.
    paused: Mutex<BTreeSet<TopicPartition>>,
    failure: Mutex<Option<Error>>,
    origin: Instant,
}

impl Shared {
    pub(crate) fn new(settings: Settings, threads: Threads, stop: CancellationToken) -> Self {
        let held = Arc::<AtomicUsize>::default();
        Self {
            pool: Mutex::new(Pool::new(settings.policy, Stage::new(settings.memory, held.clone())))
                .into(),
            board: Mutex::new(Board::new(settings.policy.concurrency)).into(),
            client: Client::new(settings.clone()),
            releases: Releases::default(),
            voided: Notify::new(),
            lease: Mutex::new(Lease::new(properties::session_timeout(&settings))),
            settings,
            threads,
            stop,
            publisher: OnceLock::new(),
            survey_now: Notify::new(),
            held,
            skipped_by_sink: AtomicU64::new(0),
            rebalances: AtomicU64::new(0),
            has_joined: AtomicBool::new(false),
            private_topics: PrivateTopics::default(),
            survey: Mutex::default(),
            polls: Pulse::default(),
            ticks: Pulse::default(),
            outages: Throttle::default(),
            has_told_of_outage: AtomicBool::new(false),
            assignments: Mutex::default(),
            paused: Mutex::default(),
            failure: Mutex::new(None),
            origin: Instant::now(),
        }
    }

    pub(crate) fn now(&self) -> Time {
        self.origin.elapsed()
    }

    /// Stops the engine. The first failure is the one reported.
    pub(crate) fn fail(&self, error: Error) {
        self.failure.lock().get_or_insert(error);
        self.stop.cancel();
    }

    pub(crate) fn take_failure(&self) -> Result<(), Error> {
        self.failure.lock().take().map_or(Ok(()), Err)
    }

    /// Tells the scheduler something, and carries out what follows.
    pub(crate) fn update<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Scheduler<Held>, Time) -> T,
    ) -> T {
        let mut pool = self.pool.lock();
        let now = self.now();
        let result = change(&mut pool.scheduler, now);
        let has_work = pool.scheduler.has_work(now);
        self.release(pool);
        if has_work {
            let summons = self.board.lock().offer();
            self.summon(summons);
        }
        result
    }

    /// Unlocks the pool, and carries out what was decided under the lock.
    #[inline]
    pub(crate) fn release(&self, mut pool: MutexGuard<'_, Pool>) {
        let effects = pool.scheduler.take_effects();
        drop(pool);
        effects.into_iter().for_each(|effect| self.carry_out(effect));
    }

    /// Not to be called under the board's lock.
    #[inline]
    pub(crate) fn summon(self: &Arc<Self>, summons: Option<Summons>) {
        match summons {
            None => {}
            // It fails only once the worker's runtime has been shut down.
            Some(Summons::Wake(worker)) => _ = worker.send(()),
            Some(Summons::Hire(badge)) => {
                if let Err(error) = self.threads.hire(self.clone(), badge) {
                    self.fail(Error::Internal(format!("no thread for the handler: {error}")));
                }
            }
        }
    }

    /// A send fails only if the actor has ended, with its partition or with the engine.
    fn carry_out(&self, effect: Effect<Record>) {
        match effect {
            Effect::DeadLetter(ticket, casualty) => {
                if let Some(tenure) = casualty.record.tenure() {
                    tenure.note_dead_letter(casualty.record.offset());
                }
                self.publish(Publish::DeadLetter(ticket, casualty.into()));
            }
            Effect::Receipts(receipts, records) => {
                self.publish(Publish::Receipts(receipts, records))
            }
            Effect::Release(id, kept_at) => self.releases.ask(id, kept_at),
            Effect::WakeAt(id, at) => {
                let _ = self.assignment(id).map(|a| a.retries.cast(RetryMessage::WakeAt(at)));
            }
            Effect::Drained(id) => self.assignment(id).iter().for_each(|a| a.drained.cancel()),
            // A sink that flaps would flood the log.
            Effect::SinkDown(_) if !self.outages.lets_through() => {}
            Effect::SinkDown(fault) => {
                self.has_told_of_outage.store(true, Relaxed);
                // Any other failure's message may quote a payload.
                match fault.kind {
                    FailureKind::Unavailable => tracing::warn!(
                        "the sink is unavailable, so records wait: {}",
                        fault.message
                    ),
                    _ => tracing::warn!("every call is failing, so records wait"),
                }
            }
            Effect::SinkUp if self.has_told_of_outage.swap(false, Relaxed) => {
                tracing::info!("the sink is back")
            }
            Effect::SinkUp => {}
            Effect::Blocked(Casualty { record, class, .. }) => tracing::warn!(
                topic = record.topic(),
                partition = record.partition(),
                offset = record.offset(),
                class = &*class,
                "a bad record has paused its partition, until it is evicted or resumed"
            ),
            Effect::BadRecord(bad) => self.fail(Error::BadRecord {
                at: bad.record.position(),
                class: bad.class.to_string(),
                message: bad.message.to_string(),
            }),
            Effect::Fatal(last) => {
                self.fail(Error::Fatal {
                    at: last.record.position(),
                    message: last.message.to_string(),
                });
            }
        }
    }

    fn publish(&self, message: Publish) {
        let _ = self.publisher.get().map(|publisher| publisher.send(message));
    }

    /// Notes that the group knew this member at `at`.
    pub(crate) fn renew_lease(self: &Arc<Self>, at: Time) {
        let valid_until = self.lease.lock().renew(at);
        self.update(|scheduler, _| scheduler.set_member_until(valid_until));
    }

    pub(crate) fn assignment(&self, id: PartitionId) -> Option<Arc<Assignment>> {
        self.assignments.lock().get(&id).cloned()
    }

    pub(crate) fn assignments(&self) -> Vec<Arc<Assignment>> {
        self.assignments.lock().values().cloned().collect()
    }

    pub(crate) fn add_assignment(self: &Arc<Self>, assignment: Arc<Assignment>) {
        self.assignments.lock().insert(assignment.id, assignment.clone());
        let paused = self.paused.lock();
        self.apply_pause(&assignment, paused.contains(&assignment.source));
    }

    pub(crate) fn remove_assignment(self: &Arc<Self>, id: PartitionId) {
        self.assignments.lock().remove(&id);
        let mut pool = self.pool.lock();
        pool.scheduler.remove(id);
        let mut board = self.board.lock();
        pool.cancel_overdue(&mut board, self.now(), self.threads.can_cancel());
        let summons = board.offer();
        drop(board);
        self.release(pool);
        self.summon(summons);
    }

    /// Has source partitions, and all that share their lanes, start over from their last commits.
    pub(crate) fn void<'a>(&self, sources: impl IntoIterator<Item = &'a TopicPartition>) {
        let sources = BTreeSet::from_iter(sources);
        for member in self.assignments().iter().filter(|it| sources.contains(&it.source)) {
            member.is_void.store(true, Relaxed);
        }
        self.voided.notify_one();
    }

    pub(crate) fn has_void(&self) -> bool {
        self.assignments.lock().values().any(|assignment| assignment.is_void.load(Relaxed))
    }

    /// Pauses or resumes a source partition, and its replays with it.
    pub(crate) fn set_paused(self: &Arc<Self>, id: PartitionId, is_paused: bool) {
        let Some(assignment) = self.assignment(id) else { return };
        let mut paused = self.paused.lock();
        match is_paused {
            true => paused.insert(assignment.source.clone()),
            false => paused.remove(&assignment.source),
        };
        for member in self.assignments().iter().filter(|other| other.source == assignment.source) {
            self.apply_pause(member, is_paused);
        }
    }

    fn apply_pause(self: &Arc<Self>, assignment: &Assignment, is_paused: bool) {
        assignment.paused_by_operator.store(is_paused, Relaxed);
        self.update(|scheduler, now| scheduler.set_paused(assignment.id, is_paused, now));
    }
}
