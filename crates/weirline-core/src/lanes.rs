//! Key lanes: for each key in hand, the record whose turn it is and those behind it.
//!
//! A lane is named by a 64-bit hash. Two keys that collide share a lane, which keeps both in order.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use crate::window::Slot;

pub(crate) type LaneId = std::num::NonZeroU64;

struct Lane {
    head: Slot,
    #[expect(clippy::box_collection, reason = "most lanes have none, and the map stays small")]
    followers: Option<Box<VecDeque<Slot>>>,
}

#[derive(Default)]
pub(crate) struct Lanes {
    lanes: foldhash::HashMap<LaneId, Lane>,
    /// Records with no lane, each of which is always at the head.
    loose: usize,
}

impl Lanes {
    /// Adds a record, and returns the one just ahead of it.
    #[inline]
    pub(crate) fn join(&mut self, lane: Option<LaneId>, slot: Slot) -> Option<Slot> {
        let Some(lane) = lane else {
            self.loose += 1;
            return None;
        };
        match self.lanes.entry(lane) {
            Entry::Vacant(vacant) => {
                vacant.insert(Lane { head: slot, followers: None });
                None
            }
            Entry::Occupied(occupied) => {
                let lane = occupied.into_mut();
                let followers = lane.followers.get_or_insert_default();
                let ahead = *followers.back().unwrap_or(&lane.head);
                followers.push_back(slot);
                Some(ahead)
            }
        }
    }

    /// Removes the head, and returns the record whose turn it is now.
    #[inline]
    pub(crate) fn leave(&mut self, lane: Option<LaneId>) -> Option<Slot> {
        let Some(lane) = lane else {
            self.loose -= 1;
            return None;
        };
        let Entry::Occupied(mut occupied) = self.lanes.entry(lane) else {
            unreachable!("a record left a lane that it had not joined");
        };
        let next =
            occupied.get_mut().followers.as_mut().and_then(|followers| followers.pop_front());
        match next {
            Some(next) => occupied.get_mut().head = next,
            None => drop(occupied.remove()),
        }
        next
    }

    pub(crate) fn is_head(&self, lane: Option<LaneId>, slot: Slot) -> bool {
        lane.is_none_or(|lane| self.lanes[&lane].head == slot)
    }

    pub(crate) fn followers(&self, lane: Option<LaneId>) -> impl Iterator<Item = Slot> {
        lane.and_then(|lane| self.lanes[&lane].followers.as_deref()).into_iter().flatten().copied()
    }

    /// How many records are free of order constraints.
    pub(crate) fn heads(&self) -> usize {
        self.lanes.len() + self.loose
    }
}
