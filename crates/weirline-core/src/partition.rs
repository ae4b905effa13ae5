//! Moves one partition's records between their states, keeping each lane in order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use crate::evidence::Case;
use crate::lanes::{LaneId, Lanes};
use crate::window::{Slot, Window};
use crate::{Checkpoint, Chunk, Ordering, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Behind another record of its lane, which may be a host's or a guest's.
    Queued,
    /// At the head of its lane, waiting for a slot.
    Ready,
    /// In the call at this place.
    Running(u32),
    /// Backing off, until the time in its case.
    Waiting,
    /// Out of its lane, until its key is released or held anew.
    Aside,
    /// To be dead-lettered when there is a token.
    Parked,
    /// Its dead letter, or a guest's receipt, is not confirmed yet.
    Publishing,
    /// It has stopped its partition, until an operator acts.
    Blocking,
    /// It made the engine stop.
    Halted,
}

pub(crate) struct Task {
    pub(crate) lane: Option<LaneId>,
    pub(crate) state: State,
    pub(crate) attempts: u32,
    /// An operator wants it out of the way when its call has ended.
    pub(crate) evicted: bool,
    /// A success has paid for its dead letter, should it come to one.
    pub(crate) is_paid_for: bool,
    /// The largest batch that it may be part of.
    pub(crate) batch_limit: u32,
    pub(crate) case: Option<Box<Case>>,
}

impl Task {
    pub(crate) fn case(&mut self) -> &mut Case {
        self.case.as_mut().expect("a failed record has a case")
    }
}

/// Where a call looks for records, in order of preference.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Retries,
    Suspects,
    Ready,
    Unopened,
}

/// The records of a call.
pub(crate) type Slots = smallvec::SmallVec<Slot, 4>;

type OldestFirst = BinaryHeap<Reverse<(i64, Slot)>>;

pub(crate) struct Partition<C> {
    pub(crate) window: Window<C, Task>,
    ordering: Ordering,
    lanes: Lanes,
    ready: OldestFirst,
    /// Ready to run alone. Among the others, each would cut a batch short.
    suspects: OldestFirst,
    retries: OldestFirst,
    waiting: BTreeSet<(Time, Slot)>,
    /// Set when the partition is being given up: no record from this offset on starts.
    start_below: Option<i64>,
    /// The records that have stopped the partition, by their offsets. Only earlier ones start.
    blocking: BTreeMap<i64, Slot>,
    /// The partition whose lanes this one's records run in, if it is a guest.
    pub(crate) host: Option<usize>,
    /// Lanes whose turn goes to another partition, with that one's index.
    pub(crate) passes: Vec<(usize, LaneId)>,
}

impl<C: Chunk> Partition<C> {
    pub(crate) fn new(ordering: Ordering, start: Checkpoint) -> Self {
        Self {
            window: Window::new(start),
            ordering,
            lanes: Lanes::default(),
            ready: OldestFirst::new(),
            suspects: OldestFirst::new(),
            retries: OldestFirst::new(),
            waiting: BTreeSet::new(),
            start_below: None,
            blocking: BTreeMap::new(),
            host: None,
            passes: Vec::new(),
        }
    }

    pub(crate) fn close_at(&mut self, offset: i64) {
        self.start_below = Some(self.start_below.map_or(offset, |below| below.min(offset)));
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.start_below.is_some()
    }

    fn may_start(&self, offset: i64) -> bool {
        self.start_below.is_none_or(|below| offset < below)
            && self.blocking.first_key_value().is_none_or(|(&first, _)| offset < first)
    }

    fn may_open(&self) -> bool {
        !self.is_closing() && self.blocking.is_empty()
    }

    pub(crate) fn block_at(&mut self, slot: Slot) {
        self.window[slot].state = State::Blocking;
        self.blocking.insert(self.window.offset(slot), slot);
    }

    pub(crate) fn first_blocking(&self) -> Option<Slot> {
        self.blocking.values().next().copied()
    }

    /// Gives the records that have stopped the partition a new budget.
    pub(crate) fn unblock(&mut self) {
        for slot in std::mem::take(&mut self.blocking).into_values() {
            self.window[slot].case().renew();
            self.make_ready(slot);
        }
    }

    /// The record at the front of a hot key's lane, and how many wait in it.
    pub(crate) fn hot_key(&self) -> Option<(Slot, usize)> {
        let (lane, waiting) = self.lanes.longest().filter(|_| self.ordering == Ordering::Key)?;
        let mut slots = [self.lanes.head(lane)].into_iter().chain(self.lanes.followers(Some(lane)));
        Some((slots.find(|slot| slot.guest().is_none())?, waiting))
    }

    fn first_of(&self, heap: &OldestFirst) -> Option<Slot> {
        let Reverse((offset, slot)) = *heap.peek()?;
        self.may_start(offset).then_some(slot)
    }

    /// Whether a call might find a record. Unopened ones may all turn out to be queued.
    #[inline]
    pub(crate) fn has_candidates(&self) -> bool {
        (self.window.unopened() > 0 && self.may_open())
            || self.first_of(&self.ready).is_some()
            || self.first_of(&self.suspects).is_some()
            || self.first_of(&self.retries).is_some()
    }

    pub(crate) fn candidates(&self) -> usize {
        self.window.unopened() + self.ready.len() + self.suspects.len() + self.retries.len()
    }

    /// Records that could be tried without waiting for another.
    pub(crate) fn independent(&self) -> usize {
        // A guest's lanes are counted by its host.
        let lanes = if self.host.is_some() { self.lanes.loose() } else { self.lanes.heads() };
        lanes + self.window.unopened()
    }

    /// Marks up to `limit` records as running in `call`, and lists them in offset order.
    #[inline]
    pub(crate) fn fill(
        &mut self,
        call: u32,
        sources: [Source; 4],
        mut limit: usize,
        batch: &mut Slots,
    ) {
        for source in sources {
            while batch.len() < limit {
                let next = match source {
                    Source::Unopened if self.host.is_some() => None,
                    // What is left of a failed batch would fail again with each new bad record.
                    Source::Unopened if batch.first().is_some_and(|&it| self.has_failed(it)) => {
                        None
                    }
                    Source::Unopened => self.open_next(call),
                    _ => self.pop(source, batch.len()),
                };
                let Some(slot) = next else { break };
                Self::enlist(&mut self.window[slot], call, &mut limit);
                batch.push(slot);
                if source == Source::Unopened || batch.len() == limit {
                    continue;
                }
                for follower in self.lanes.followers(self.window[slot].lane) {
                    if follower.guest().is_some()
                        || batch.len() >= limit.min(self.window[follower].batch_limit as usize)
                        || !self.may_start(self.window.offset(follower))
                    {
                        break;
                    }
                    Self::enlist(&mut self.window[follower], call, &mut limit);
                    batch.push(follower);
                }
            }
        }
        batch.sort_unstable_by_key(|&slot| self.window.offset(slot));
    }

    #[inline]
    pub(crate) fn has_failed(&self, slot: Slot) -> bool {
        self.window[slot].case.is_some()
    }

    fn enlist(task: &mut Task, call: u32, limit: &mut usize) {
        task.state = State::Running(call);
        task.attempts = task.attempts.saturating_add(1);
        *limit = (task.batch_limit as usize).min(*limit);
    }

    #[inline]
    fn queue(&mut self, source: Source) -> &mut OldestFirst {
        match source {
            Source::Retries => &mut self.retries,
            Source::Suspects => &mut self.suspects,
            Source::Ready | Source::Unopened => &mut self.ready,
        }
    }

    #[inline]
    fn pop(&mut self, source: Source, batch_size: usize) -> Option<Slot> {
        let Reverse((offset, slot)) = *self.queue(source).peek()?;
        if !self.may_start(offset) || self.window[slot].batch_limit as usize <= batch_size {
            return None;
        }
        self.queue(source).pop();
        Some(slot)
    }

    /// Opens the next record into its lane, and gives it with the one ahead of it.
    #[inline]
    fn open(&mut self) -> Option<(Slot, Option<Slot>)> {
        if !self.may_open() {
            return None;
        }
        let slot = self.window.open(|key_hash| Task {
            lane: self.ordering.lane(key_hash),
            state: State::Queued,
            attempts: 0,
            evicted: false,
            is_paid_for: false,
            batch_limit: u32::MAX,
            case: None,
        })?;
        Some((slot, self.lanes.join(self.window[slot].lane, slot)))
    }

    /// Opens records until one can run: it heads its lane, or follows one in the same call.
    #[inline]
    fn open_next(&mut self, call: u32) -> Option<Slot> {
        loop {
            let (slot, ahead) = self.open()?;
            let shares_call = |ahead: Slot| {
                ahead.guest().is_none() && self.window[ahead].state == State::Running(call)
            };
            if ahead.is_none_or(shares_call) {
                return Some(slot);
            }
        }
    }

    /// Opens a guest's records until `wanted` can run. Each of its lanes queues in the host's, and
    /// keeps the turn until it is empty.
    pub(crate) fn open_as_guest(&mut self, index: usize, host: &mut Self, wanted: usize) {
        let mut runnable = self.ready.len();
        while runnable < wanted
            && let Some((slot, ahead)) = self.open()
        {
            let lane = self.window[slot].lane;
            if ahead.is_some() {
                let head = self.lanes.head(lane.expect("it has one ahead"));
                runnable += usize::from(self.window[head].state == State::Ready);
            } else if lane.is_none() || host.lanes.join(lane, Slot::of_guest(index)).is_none() {
                self.make_ready(slot);
                runnable += 1;
            }
        }
    }

    /// Removes the head of a lane for good, and gives the next record its turn.
    #[inline]
    pub(crate) fn settle(&mut self, slot: Slot) {
        let task = self.window.settle(slot);
        self.leave(task.lane);
    }

    #[inline]
    fn leave(&mut self, lane: Option<LaneId>) {
        match self.lanes.leave(lane) {
            Some(next) => match next.guest() {
                Some(guest) => self.passes.extend(lane.map(|lane| (guest, lane))),
                None if self.window[next].state == State::Queued => self.make_ready(next),
                None => {}
            },
            None if self.host.is_some() => self.passes.extend(self.host.zip(lane)),
            None => {}
        }
    }

    /// Has the head of a lane leave it unsettled, so that the releases behind it can pass.
    pub(crate) fn step_aside(&mut self, slot: Slot) -> LaneId {
        self.window[slot].state = State::Aside;
        self.leave(self.window[slot].lane);
        self.window[slot].lane.expect("only a key is held")
    }

    /// Gives records that stepped aside the next turns in their lane.
    pub(crate) fn step_in(&mut self, lane: LaneId, slots: Vec<Slot>) {
        if !slots.is_empty() {
            slots.iter().for_each(|&slot| self.window[slot].state = State::Queued);
            self.lanes.cut_in(lane, slots);
        }
    }

    /// Takes the turn in a lane: a guest from its host, or a host back from a guest.
    pub(crate) fn take_turn(&mut self, lane: LaneId) {
        match self.host {
            Some(_) => self.make_ready(self.lanes.head(lane)),
            None => self.leave(Some(lane)),
        }
    }

    fn make_ready(&mut self, slot: Slot) {
        let runs_alone = self.window[slot].batch_limit == 1;
        self.enqueue(slot, if runs_alone { Source::Suspects } else { Source::Ready });
    }

    #[inline]
    fn enqueue(&mut self, slot: Slot, source: Source) {
        self.window[slot].state = State::Ready;
        let offset = self.window.offset(slot);
        self.queue(source).push(Reverse((offset, slot)));
    }

    pub(crate) fn shrink(&mut self, keep: usize) {
        if self.lanes.heads() == 0 && self.window.shrink(keep) {
            (self.lanes, self.ready, self.suspects, self.retries) = Default::default();
        }
    }

    /// Takes a record out of a failed call, to run again at `due` or else as soon as it can.
    pub(crate) fn put_back(&mut self, slot: Slot, due: Option<Time>) {
        self.window[slot].state = match due {
            _ if !self.lanes.is_head(self.window[slot].lane, slot) => State::Queued,
            Some(due) => {
                self.waiting.insert((due, slot));
                self.window[slot].case().due = due;
                State::Waiting
            }
            None => return self.make_ready(slot),
        };
    }

    /// Takes a record that is ready or backing off out of the running.
    pub(crate) fn withdraw(&mut self, slot: Slot) {
        if self.window[slot].state == State::Waiting {
            self.waiting.remove(&(self.window[slot].case().due, slot));
        }
        self.blocking.remove(&self.window.offset(slot));
        for queue in [&mut self.ready, &mut self.suspects, &mut self.retries] {
            queue.retain(|Reverse((_, other))| *other != slot);
        }
    }

    pub(crate) fn is_head(&self, slot: Slot) -> bool {
        self.lanes.is_head(self.window[slot].lane, slot)
    }

    /// Reads what settling a record will change.
    #[inline]
    pub(crate) fn warm(&self, slot: Slot) {
        std::hint::black_box((self.is_head(slot), self.window.neighbours(slot)));
    }

    pub(crate) fn next_due(&self) -> Option<Time> {
        self.waiting.first().map(|&(due, _)| due)
    }

    pub(crate) fn backing_off(&self) -> usize {
        self.waiting.len()
    }

    pub(crate) fn release_due(&mut self, now: Time) {
        while self.next_due().is_some_and(|due| due <= now) {
            let (_, slot) = self.waiting.pop_first().expect("one is due");
            self.enqueue(slot, Source::Retries);
        }
    }

    /// The sink is back: ends the waits and the splitting that its outage caused.
    pub(crate) fn forgive(&mut self) {
        for slot in self.window.slots().collect::<Vec<_>>() {
            let task = &mut self.window[slot];
            let Some(case) = task.case.as_mut().filter(|case| !case.has_evidence()) else {
                continue;
            };
            case.waits = 0;
            let (due, told_to_wait) = (case.due, !case.fault.delay.is_zero());
            task.batch_limit = u32::MAX;
            if task.state == State::Waiting && !told_to_wait {
                self.waiting.remove(&(due, slot));
                self.enqueue(slot, Source::Retries);
            }
        }
    }
}
