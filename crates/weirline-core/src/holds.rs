//! One partition's held keys: for each, its dead letters that are still to be dealt with.
//!
//! The rule is that a record may run only if no earlier one of its key is held.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::lanes::LaneId;
use crate::window::Slot;

/// A key's followers that are asked for at a time.
const RELEASE_STEP: usize = 256;
const BYTES_PER_KEY: usize = 128;
const BYTES_PER_RECORD: usize = 32;

/// Why a record has come back through a private topic.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Errand {
    /// To be run again.
    #[default]
    Replay,
    /// To be run if it is still held, and its turn has come.
    Release,
    /// Only to say that it was given up, and so holds its key no longer.
    Discard,
}

/// What a guest's record stands for.
#[derive(Clone, Copy, Debug)]
pub struct Comeback {
    /// Its offset in its source.
    pub offset: i64,
    /// What it has come for.
    pub errand: Errand,
    /// It may run although later records of its key may have.
    pub forced: bool,
}

/// Why a record is held.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HoldReason {
    /// It has failed, and waits for a person.
    Failed,
    /// It came after one that is held, and runs by itself when its turn comes.
    Follows,
}

/// A dead letter that holds its key.
#[derive(Clone, Copy, Debug)]
pub struct HeldRecord {
    /// Its offset in its source.
    pub offset: i64,
    /// Where the driver keeps its copy.
    pub kept_at: i64,
    /// Why it is held.
    pub reason: HoldReason,
}

/// What is to be done with a record whose turn in its lane has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Run,
    /// Its key is held, so what comes of it decides on the next record.
    RunAlone,
    /// It is dead-lettered, and held.
    Follow,
    /// It waits in memory. Were it to follow, a busy key would never be released.
    Wait,
    /// It is dead-lettered and not held, as later records of its key may have run.
    Refuse,
    /// It is taken off the hold without a call.
    Lift,
    Drop,
}

struct Hold {
    /// In offset order, and never empty.
    records: VecDeque<HeldRecord>,
    waiting: Vec<Slot>,
    /// The last follower that was asked for, until it has come.
    asked_to: Option<i64>,
}

impl Hold {
    fn find(&self, offset: i64) -> Result<usize, usize> {
        self.records.binary_search_by_key(&offset, |record| record.offset)
    }

    fn is_being_released(&self) -> bool {
        self.records.front().is_some_and(|first| first.reason == HoldReason::Follows)
    }
}

#[derive(Default)]
pub(crate) struct Holds {
    keys: foldhash::HashMap<LaneId, Hold>,
    pub(crate) records: usize,
    /// Keys for which followers have been asked.
    pub(crate) releasing: usize,
}

impl Holds {
    #[inline]
    pub(crate) fn keys(&self) -> usize {
        self.keys.len()
    }

    #[inline]
    pub(crate) fn has(&self, lane: Option<LaneId>) -> bool {
        lane.is_some_and(|lane| self.keys.contains_key(&lane))
    }

    pub(crate) fn has_record(&self, lane: Option<LaneId>, offset: i64) -> bool {
        lane.and_then(|lane| self.keys.get(&lane)).is_some_and(|hold| hold.find(offset).is_ok())
    }

    pub(crate) fn bytes(&self) -> usize {
        self.keys.len() * BYTES_PER_KEY + self.records * BYTES_PER_RECORD
    }

    /// `errand` is set for a guest's record. Only if it is `strict` must that be held to run.
    pub(crate) fn judge(
        &self,
        lane: Option<LaneId>,
        offset: i64,
        errand: Option<Errand>,
        strict: bool,
    ) -> Verdict {
        let hold = lane.and_then(|lane| self.keys.get(&lane));
        let place = hold.and_then(|hold| hold.find(offset).ok());
        match (errand, hold) {
            (Some(Errand::Discard), _) if place.is_some() => Verdict::Lift,
            (Some(Errand::Release), Some(hold)) if place == Some(0) && hold.is_being_released() => {
                Verdict::RunAlone
            }
            (Some(Errand::Discard | Errand::Release), _) => Verdict::Drop,
            (Some(Errand::Replay), _) if strict && lane.is_some() && place.is_none() => {
                Verdict::Refuse
            }
            (_, None) => Verdict::Run,
            (_, Some(hold)) if offset <= hold.records[0].offset => Verdict::RunAlone,
            (None, Some(hold)) if !hold.waiting.is_empty() => Verdict::Wait,
            (None, Some(hold))
                if hold.is_being_released() && hold.find(offset) == Err(hold.records.len()) =>
            {
                Verdict::Wait
            }
            _ => Verdict::Follow,
        }
    }

    pub(crate) fn add_waiting(&mut self, lane: LaneId, slot: Slot) {
        self.keys.get_mut(&lane).expect("only a held key waits").waiting.push(slot);
    }

    pub(crate) fn insert(&mut self, lane: LaneId, record: HeldRecord) {
        let new =
            || Hold { records: VecDeque::with_capacity(1), waiting: Vec::new(), asked_to: None };
        let hold = self.keys.entry(lane).or_insert_with(new);
        match hold.find(record.offset) {
            Ok(place) => hold.records[place] = record,
            Err(place) => {
                hold.records.insert(place, record);
                self.records += 1;
            }
        }
    }

    /// Call [`Self::review`] next.
    pub(crate) fn remove(&mut self, lane: LaneId, offset: i64) {
        if let Some(hold) = self.keys.get_mut(&lane)
            && let Ok(place) = hold.find(offset)
        {
            hold.records.remove(place);
            self.records -= 1;
        }
    }

    /// Notes that a follower that was asked for has come, whatever became of it.
    pub(crate) fn has_come(&mut self, lane: LaneId, offset: i64) {
        let last =
            self.keys.get_mut(&lane).and_then(|hold| hold.asked_to.take_if(|last| *last == offset));
        self.releasing -= usize::from(last.is_some());
    }

    /// Adds to `wanted` where the followers to ask for are kept. Gives the records that waited in
    /// memory and are to be judged again.
    pub(crate) fn review(&mut self, lane: LaneId, wanted: &mut Vec<i64>) -> Vec<Slot> {
        let Some(hold) = self.keys.get_mut(&lane) else { return Vec::new() };
        if !hold.is_being_released() {
            let waiting = std::mem::take(&mut hold.waiting);
            if hold.records.is_empty() {
                self.releasing -= usize::from(hold.asked_to.is_some());
                self.keys.remove(&lane);
            }
            return waiting;
        }
        if hold.asked_to.is_none() {
            let followers = hold.records.iter().take_while(|it| it.reason == HoldReason::Follows);
            for follower in followers.take(RELEASE_STEP) {
                wanted.push(follower.kept_at);
                hold.asked_to = Some(follower.offset);
            }
            self.releasing += 1;
        }
        Vec::new()
    }
}
