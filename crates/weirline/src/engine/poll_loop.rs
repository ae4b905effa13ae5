//! The poll loop, on a thread of its own. It waits for no handler, lock, commit or broker.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender};
use crossbeam::sync::{Parker, Unparker};
use rdkafka::Offset;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::KafkaResult;
use rdkafka::util::Timeout;
use tokio::sync::{mpsc, oneshot};
use weirline_core::{Intake, Time};

use super::assignment::Assignment;
use super::feed::{CHUNK_BYTES, Feed, Halt};
use super::fetch_wait::FetchWait;
use super::gaps::OutOfRange;
use super::partition_actor::PartitionMessage;
use super::shared::Shared;
use crate::Error;
use crate::kafka::context::{self, Rebalance};
use crate::kafka::raw::{self, Queue};
use crate::kafka::returns::Returns;
use crate::kafka::{Consumer, TopicPartition, inspection, offsets, properties};

/// How soon the loop looks again for room, when records are waiting for some.
const FULL_WAIT: Duration = Duration::from_millis(2);
/// That wait grows to this while no partition runs low, as each look costs a wake-up.
const LONGEST_FULL_WAIT: Duration = Duration::from_millis(16);
const PAUSED_WAIT: Duration = Duration::from_millis(10);
const IDLE_WAIT: Duration = Duration::from_millis(100);
/// A review of the budget visits every partition, so among very many it is not made for each record.
const REVIEW_GAP_PER_PARTITION: Duration = Duration::from_micros(2);
const UNPIN_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) enum Command {
    /// Answers [`Rebalance::Assign`].
    Assign(Vec<Arc<Assignment>>),
    /// Answers [`Rebalance::Revoke`]. The private partitions beside these go too.
    Unassign(Vec<TopicPartition>),
    /// Fetches these from their starts, outside a rebalance: new private partitions, or halted ones.
    Restart(Vec<Arc<Assignment>>),
    Close,
}

pub(crate) enum Event {
    Rebalance(Rebalance),
    OutOfRange(OutOfRange),
}

/// The engine's end of the poll loop.
pub(crate) struct PollLoop {
    commands: Sender<Command>,
    unparker: Unparker,
    closed: oneshot::Receiver<()>,
}

impl PollLoop {
    pub(crate) fn send(&self, command: Command) {
        // If the loop has ended, the engine is stopping with its error.
        let _ = self.commands.send(command);
        self.unparker.unpark();
    }

    /// Leaves the group, which may take as long as the brokers are away.
    pub(crate) async fn close(self) {
        self.send(Command::Close);
        let _ = self.closed.await;
    }
}

pub(crate) fn spawn(
    shared: Arc<Shared>,
    consumer: Arc<Consumer>,
    events: mpsc::UnboundedSender<Event>,
) -> Result<PollLoop, Error> {
    let (commands, inbox) = crossbeam::channel::unbounded();
    let (report_closed, closed) = oneshot::channel::<()>();
    let parker = Parker::new();
    let unparker = parker.unparker().clone();
    let thread = std::thread::Builder::new().name("weirline-poll".into()).spawn(move || {
        let _dropped_last = report_closed;
        let mut poller = Poller {
            intake: Intake::new(shared.settings.memory),
            feeds: Vec::new(),
            returns: Returns::new().into(),
            unanswered: VecDeque::new(),
            restarts: Vec::new(),
            polled_at: Time::ZERO,
            review_at: Time::ZERO,
            fetch_wait: FetchWait::new(shared.now()),
            shared,
            consumer,
            events,
            parker,
        };
        if let Err(error) = poller.run(&inbox) {
            poller.shared.fail(error);
            // The partitions stay with this member until the engine has made its last commit.
            while !matches!(inbox.recv(), Ok(Command::Close) | Err(_)) {}
        }
        poller.leave();
    });
    thread.map_err(Error::internal)?;
    Ok(PollLoop { commands, unparker, closed })
}

struct Poller {
    shared: Arc<Shared>,
    consumer: Arc<Consumer>,
    events: mpsc::UnboundedSender<Event>,
    parker: Parker,
    intake: Intake,
    feeds: Vec<Feed>,
    returns: Arc<Returns>,
    /// For each rebalance that the client is waiting on, whether it is an assignment.
    unanswered: VecDeque<bool>,
    restarts: Vec<Arc<Assignment>>,
    polled_at: Time,
    review_at: Time,
    fetch_wait: FetchWait,
}

fn refused(error: rdkafka::error::KafkaError) -> Error {
    Error::Kafka(format!("the client refused a change to its partitions: {error}"))
}

impl Poller {
    fn run(&mut self, commands: &Receiver<Command>) -> Result<(), Error> {
        let unparker = self.parker.unparker().clone();
        let main_queue = Queue::main(&self.consumer, Box::new(move || unparker.unpark()))
            .ok_or(Error::internal("the client has no consumer queue"))?;
        let mut full_wait = FULL_WAIT;
        let tunes_fetch_wait = !properties::fixes_fetch_wait(&self.shared.settings);
        loop {
            let now = self.shared.now();
            if self.feeds.iter().any(Feed::runs_low) {
                full_wait = FULL_WAIT;
            }
            let has_read = self.read_feeds(now)?;
            if let Some(wait) = self.fetch_wait.review(now).filter(|_| tunes_fetch_wait) {
                raw::set_fetch_wait(&self.consumer, wait);
            }
            self.serve_client(&main_queue, now)?;
            loop {
                match commands.try_recv() {
                    Ok(Command::Assign(assignments)) => self.assign(assignments)?,
                    Ok(Command::Unassign(names)) => self.unassign(&names)?,
                    Ok(Command::Restart(assignments)) => self.restarts.extend(assignments),
                    Err(error) if error.is_empty() => break,
                    Ok(Command::Close) | Err(_) => return Ok(()),
                }
            }
            self.restart_halted()?;
            self.feeds.iter_mut().for_each(|feed| feed.wake_if_due(now));
            self.verify_starts();
            let is_reviewed = self.regulate_if_due(now)?;
            if !self.feeds.iter().any(Feed::has_arrivals) {
                let looks_soon = !is_reviewed || self.feeds.iter().any(Feed::should_pause);
                self.parker.park_timeout(if looks_soon { PAUSED_WAIT } else { IDLE_WAIT });
            } else if !has_read {
                self.parker.park_timeout(full_wait);
                full_wait = LONGEST_FULL_WAIT.min(full_wait + full_wait / 16);
            }
        }
    }

    /// Serves the client's own events. This is what keeps the member in its group.
    fn serve_client(&mut self, main_queue: &Queue, now: Time) -> Result<(), Error> {
        // A poll that returns nothing may have served one event of several.
        let due = usize::from(now >= self.polled_at + IDLE_WAIT);
        for _ in 0..main_queue.len().max(due) {
            self.polled_at = now;
            self.shared.polls.beat(now);
            self.returns.clear();
            match self.consumer.poll(Duration::ZERO) {
                Some(Ok(_)) => {
                    return Err(Error::internal("a record bypassed its partition's queue"));
                }
                Some(Err(error)) if inspection::is_refusal(&error) => {
                    return Err(inspection::group_refused(&self.shared.settings, &error));
                }
                _ => {}
            }
            if let Some((_, why)) = self.consumer.client().fatal_error() {
                return Err(Error::Kafka(format!("the Kafka client has failed for good: {why}")));
            }
            for rebalance in self.consumer.context().rebalances.lock().drain(..) {
                self.unanswered.push_back(matches!(rebalance, Rebalance::Assign(_)));
                // Nobody listens once the engine is stopping, and `leave` answers instead.
                let _ = self.events.send(Event::Rebalance(rebalance));
            }
            if main_queue.len() > 0 {
                self.parker.unparker().unpark();
            }
        }
        Ok(())
    }

    /// Reads one chunk from each partition that has records and room.
    fn read_feeds(&mut self, now: Time) -> Result<bool, Error> {
        let mut has_read = false;
        for index in 0..self.feeds.len() {
            let feed = &self.feeds[index];
            if feed.has_arrivals() {
                let allowance = match feed.valve.is_paused() {
                    // Only stale messages are left, which any read frees.
                    true => 1,
                    false => self.intake.allowance(&feed.load(), self.shared.held.load(Relaxed)),
                };
                let bytes = self.read(index, allowance, now)?;
                has_read |= bytes.is_some();
                // In the time that a large record takes to copy, the client fetches another.
                if bytes > Some(CHUNK_BYTES) {
                    self.regulate_if_due(self.shared.now())?;
                }
            }
        }
        Ok(has_read)
    }

    fn read(&mut self, index: usize, allowance: usize, now: Time) -> Result<Option<usize>, Error> {
        match self.feeds[index].read(&self.shared, allowance, now) {
            Ok(bytes) => Ok(bytes.inspect(|&bytes| self.fetch_wait.note_read(bytes, now))),
            Err(Halt::Unreadable(error)) => Err(error),
            Err(Halt::OutOfRange(found)) => {
                let _ = self.events.send(Event::OutOfRange(found));
                Ok(None)
            }
        }
    }

    fn regulate_if_due(&mut self, now: Time) -> Result<bool, Error> {
        if now < self.review_at {
            return Ok(false);
        }
        self.review_at = now + REVIEW_GAP_PER_PARTITION * self.feeds.len() as u32;
        self.regulate(now).map(|()| true)
    }

    /// Pauses and resumes partitions in the client, as the memory budget decides.
    fn regulate(&mut self, now: Time) -> Result<(), Error> {
        let largest_records =
            self.feeds.iter().filter_map(|feed| feed.record_bytes).max().unwrap_or(0);
        let mut valves = Vec::with_capacity(self.feeds.len());
        for feed in &mut self.feeds {
            let load = feed.whole_load(largest_records);
            let is_starved = load.queued > 0 && load.unopened == 0;
            let interval = if is_starved { PAUSED_WAIT } else { UNPIN_INTERVAL };
            if load.held > 0 && now >= feed.unpinned_at + interval {
                feed.unpinned_at = now;
                let _ = feed.assignment.actor.cast(PartitionMessage::Unpin);
            }
            valves.push((&mut feed.valve, load));
        }
        self.intake.review(&mut valves, now);

        let changed = |paused: bool| {
            let differs = |feed: &Feed| feed.assignment.paused_in_client.load(Relaxed) != paused;
            let wanted = |feed: &Feed| feed.should_pause() == paused && differs(feed);
            (0..self.feeds.len()).filter(|&index| wanted(&self.feeds[index])).collect::<Vec<_>>()
        };
        let (to_pause, to_resume) = (changed(true), changed(false));
        let (to_pause, at_once): (Vec<_>, Vec<_>) =
            to_pause.into_iter().partition(|&index| self.feeds[index].has_arrivals());
        self.set_paused(&at_once, true).map_err(refused)?;
        for &index in &to_pause {
            while self.feeds[index].has_arrivals() {
                let room =
                    self.intake.salvage(&self.feeds[index].load(), self.shared.held.load(Relaxed));
                if self.read(index, room, now)?.is_none() {
                    break;
                }
            }
        }
        self.set_paused(&to_pause, true).and(self.set_paused(&to_resume, false)).map_err(refused)
    }

    fn set_paused(&self, indices: &[usize], paused: bool) -> KafkaResult<()> {
        if indices.is_empty() {
            return Ok(());
        }
        let assignments = || indices.iter().map(|&index| &self.feeds[index].assignment);
        let list = offsets::list_at(assignments().map(|a| &a.name), Offset::Invalid);
        if paused {
            self.consumer.pause(&list)?;
            let for_room = indices.iter().filter(|&&index| self.feeds[index].valve.is_paused());
            self.shared.settings.telemetry.pauses.fetch_add(for_room.count() as u64, Relaxed);
        } else {
            self.consumer.resume(&list)?;
            // A resume does not wake the client's broker threads, but any request does.
            self.shared.survey_now.notify_one();
        }
        assignments().for_each(|assignment| assignment.paused_in_client.store(paused, Relaxed));
        Ok(())
    }

    fn assign(&mut self, assignments: Vec<Arc<Assignment>>) -> Result<(), Error> {
        self.unanswered.pop_front();
        self.start_fetching(assignments)
    }

    /// Under the eager protocol, this restarts every partition that is assigned already.
    fn start_fetching(&mut self, assignments: Vec<Arc<Assignment>>) -> Result<(), Error> {
        let first_new = self.feeds.len();
        for assignment in assignments {
            self.feeds.push(Feed::open(
                &self.consumer,
                assignment,
                self.parker.unparker().clone(),
                self.returns.clone(),
            )?);
        }
        // The client's pause outlives an assignment, so it is set either way.
        let (held, others): (Vec<_>, Vec<_>) =
            (first_new..self.feeds.len()).partition(|&index| self.feeds[index].should_pause());
        self.set_paused(&held, true).and(self.set_paused(&others, false)).map_err(refused)?;
        let first = if context::is_incremental(&self.consumer) { first_new } else { 0 };
        let list = offsets::list(self.feeds[first..].iter().map(Feed::position));
        context::assign(&self.consumer, &list).map_err(refused)
    }

    /// The client checks a leader epoch for truncation on a seek, and not on an assignment. A seek
    /// fails until it has started the partition, so this is tried on each turn until it works.
    fn verify_starts(&mut self) {
        let unverified = self.feeds.iter().filter(|feed| feed.unverified);
        if unverified.clone().next().is_none() {
            return;
        }
        let list = offsets::list(unverified.map(Feed::position));
        let Ok(answer) = self.consumer.seek_partitions(list, Timeout::Never) else { return };
        let sought = answer.elements().into_iter().filter(|element| element.error().is_ok());
        let sought: BTreeSet<_> = sought.map(|element| TopicPartition::of(&element)).collect();
        for feed in &mut self.feeds {
            feed.unverified &= !sought.contains(&feed.assignment.name);
        }
    }

    fn unassign(&mut self, names: &[TopicPartition]) -> Result<(), Error> {
        self.unanswered.pop_front();
        self.restarts.retain(|assignment| !names.contains(&assignment.source));
        self.stop_fetching(|assignment| names.contains(&assignment.source))
    }

    fn stop_fetching(&mut self, leaves: impl Fn(&Assignment) -> bool) -> Result<(), Error> {
        let leaving = self.feeds.iter().map(|feed| &*feed.assignment).filter(|a| leaves(a));
        let list = offsets::list_at(leaving.map(|assignment| &assignment.name), Offset::Invalid);
        context::unassign(&self.consumer, &list).map_err(refused)?;
        self.feeds.retain(|feed| !leaves(&feed.assignment));
        Ok(())
    }

    /// Only assigning anew restarts a halted partition, and during a rebalance the client would
    /// take that for the answer that it is waiting for.
    fn restart_halted(&mut self) -> Result<(), Error> {
        if self.restarts.is_empty() || !self.unanswered.is_empty() {
            return Ok(());
        }
        let shared = self.shared.clone();
        let mut restarts = std::mem::take(&mut self.restarts);
        let has_ended = |assignment: &Assignment| shared.assignment(assignment.id).is_none();
        restarts.retain(|assignment| !has_ended(assignment));
        let sources: BTreeSet<_> = restarts.iter().map(|new| &new.source).collect();
        let is_replaced = |old: &Assignment| sources.contains(&old.source) && has_ended(old);
        if self.feeds.iter().any(|feed| is_replaced(&feed.assignment)) {
            self.stop_fetching(is_replaced)?;
        }
        self.start_fetching(restarts)
    }

    fn leave(mut self) {
        self.feeds.clear();
        self.returns.clear();
        self.consumer.context().closing.store(true, Relaxed);
        for &is_assignment in &self.unanswered {
            context::decline(&self.consumer, is_assignment);
        }
        // The last owner closes the consumer, and that should be the thread that is waited for.
        let mut consumer = self.consumer;
        while let Err(shared) = Arc::try_unwrap(consumer) {
            consumer = shared;
            std::thread::sleep(FULL_WAIT);
        }
    }
}
