//! Key lanes: for each key in hand, the record whose turn it is and those behind it.
//!
//! A lane is named by a 64-bit hash. Two keys that collide share a lane, which keeps both in order.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use crate::window::Slot;

pub(crate) type LaneId = std::num::NonZeroU64;

/// A lane with this many records waiting is that of a hot key.
const LONG: usize = 64;

/// Most lanes have none or one, which costs no allocation and keeps the map small.
#[derive(Default)]
struct Followers {
    next: Option<Slot>,
    #[expect(clippy::box_collection, reason = "a quarter of the size")]
    rest: Option<Box<VecDeque<Slot>>>,
}

struct Lane {
    head: Slot,
    followers: Followers,
}

#[derive(Default)]
pub(crate) struct Lanes {
    lanes: foldhash::HashMap<LaneId, Lane>,
    /// Records with no lane, each of which is always at the head.
    loose: usize,
    /// The lane that was the longest when it last grew by a [`LONG`] stretch.
    longest: Option<LaneId>,
}

impl Lanes {
    /// Adds a record, and returns the one just ahead of it.
    #[inline]
    pub(crate) fn join(&mut self, lane: Option<LaneId>, slot: Slot) -> Option<Slot> {
        let Some(id) = lane else {
            self.loose += 1;
            return None;
        };
        match self.lanes.entry(id) {
            Entry::Vacant(vacant) => {
                vacant.insert(Lane { head: slot, followers: Followers::default() });
                None
            }
            Entry::Occupied(occupied) => {
                let lane = occupied.into_mut();
                let Some(next) = lane.followers.next else {
                    lane.followers.next = Some(slot);
                    return Some(lane.head);
                };
                let rest = lane.followers.rest.get_or_insert_default();
                let ahead = *rest.back().unwrap_or(&next);
                rest.push_back(slot);
                let length = rest.len() + 1;
                if length.is_multiple_of(LONG)
                    && length > self.longest().map_or(0, |(_, most)| most)
                {
                    self.longest = Some(id);
                }
                Some(ahead)
            }
        }
    }

    /// Adds records just behind the head.
    pub(crate) fn cut_in(&mut self, lane: LaneId, slots: Vec<Slot>) {
        let mut all = VecDeque::from(slots);
        all.extend(self.followers(Some(lane)));
        let followers = Followers { next: all.pop_front(), rest: Some(all.into()) };
        self.lanes.get_mut(&lane).expect("it has a head").followers = followers;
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
        let Followers { next, rest } = &mut occupied.get_mut().followers;
        let next = std::mem::replace(next, rest.as_mut().and_then(|rest| rest.pop_front()));
        match next {
            Some(next) => occupied.get_mut().head = next,
            None => drop(occupied.remove()),
        }
        next
    }

    /// A long lane, with the number of records that wait in it.
    pub(crate) fn longest(&self) -> Option<(LaneId, usize)> {
        let waiting = self.lanes.get(&self.longest?)?.followers.rest.as_ref()?.len() + 1;
        self.longest.filter(|_| waiting >= LONG).map(|lane| (lane, waiting))
    }

    pub(crate) fn head(&self, lane: LaneId) -> Slot {
        self.lanes[&lane].head
    }

    pub(crate) fn is_head(&self, lane: Option<LaneId>, slot: Slot) -> bool {
        lane.is_none_or(|lane| self.lanes[&lane].head == slot)
    }

    pub(crate) fn followers(&self, lane: Option<LaneId>) -> impl Iterator<Item = Slot> {
        lane.into_iter().flat_map(|lane| {
            let Followers { next, rest } = &self.lanes[&lane].followers;
            next.iter().chain(rest.iter().flat_map(|rest| rest.iter())).copied()
        })
    }

    /// How many records are free of order constraints.
    pub(crate) fn heads(&self) -> usize {
        self.lanes.len() + self.loose
    }

    pub(crate) fn loose(&self) -> usize {
        self.loose
    }
}
