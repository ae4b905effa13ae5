//! Shares the memory budget between partitions, and decides when to pause and resume them.
//!
//! Half the budget is a pool for records that the engine holds; the rest is for the client's
//! prefetch. A partition may hold a multiple of what is still free in the pool. So a few busy
//! partitions get deep buffers, many get shallow ones, and stuck ones always leave some over.

use std::time::Duration;

use crate::Time;

/// A pause can discard prefetched data, so a partition must stand still for this long first.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// The time between rounds of resumes, in which the last round's fetches show up.
const RESUME_ROUND: Duration = Duration::from_millis(50);

/// What one partition holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// Bytes in its mailbox and in the scheduler.
    pub held: usize,
    /// Bytes left unread in the client's queue.
    pub queued: usize,
    /// Chunks that the scheduler has not looked through yet.
    pub unopened: u64,
    /// Chunks that it has looked through, ever.
    pub opened: u64,
    /// An operator holds it.
    pub on_hold: bool,
}

/// The flow of one partition.
#[derive(Debug, Default)]
pub struct Valve {
    paused: bool,
    opened: u64,
    /// When it last moved, or had no reason to.
    moved_at: Time,
    read_at: Time,
    /// What it had queued when it was paused: a guess at what resuming it brings in.
    appetite: usize,
}

impl Valve {
    /// Whether the partition should be paused in the client.
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// Notes that records were read, which sends the partition to the back of the line.
    pub fn was_read(&mut self, now: Time) {
        self.read_at = now;
    }
}

/// The memory budget of one engine.
#[derive(Debug)]
pub struct Intake {
    memory: usize,
    resumed_at: Time,
}

impl Intake {
    /// A budget of `memory` bytes, the client's prefetch included.
    pub fn new(memory: usize) -> Self {
        Self { memory, resumed_at: Time::ZERO }
    }

    fn free(&self, total_held: usize) -> usize {
        (self.memory / 2).saturating_sub(total_held)
    }

    fn fair_holding(&self, load: &Load, total_held: usize) -> usize {
        // Reading ahead is a convenience. With nothing left to look through, it is the only way on.
        self.free(total_held) / if load.unopened > 0 { 12 } else { 1 }
    }

    /// How many bytes a partition may read now. Any allowance is good for one record.
    pub fn allowance(&self, load: &Load, total_held: usize) -> usize {
        let at_least = usize::from(load.held == 0 && total_held < self.memory / 4 * 3);
        let fair = self.fair_holding(load, total_held);
        // Topping up as soon as there is any room would make every chunk tiny.
        let worth_reading = |room: &usize| load.unopened == 0 || *room >= fair / 8;
        fair.checked_sub(load.held).filter(worth_reading).unwrap_or(0).max(at_least)
    }

    /// How many bytes a partition may take along before a pause discards the client's queue.
    pub fn salvage(&self, load: &Load, total_held: usize) -> usize {
        (self.free(total_held) * 2).saturating_sub(load.held)
    }

    /// Opens and shuts the valves.
    pub fn review(&mut self, partitions: &mut [(&mut Valve, Load)], now: Time) {
        let total_held = partitions.iter().map(|(_, load)| load.held).sum();
        let total_queued: usize = partitions.iter().map(|(_, load)| load.queued).sum();
        let over_budget = total_held + total_queued > self.memory / 8 * 7;
        let mut resumable = Vec::new();
        for (valve, load) in partitions {
            let moved = valve.opened != load.opened;
            if valve.paused {
                let low_water = self.fair_holding(load, total_held) / 2;
                if !load.on_hold && (moved || load.unopened == 0) && load.held <= low_water {
                    resumable.push(valve);
                }
                continue;
            }
            if moved || (load.unopened == 0 && load.queued == 0) {
                (valve.opened, valve.moved_at) = (load.opened, now);
            }
            let stands_still = now >= valve.moved_at + PAUSE_AFTER;
            if load.on_hold || stands_still || (over_budget && load.queued > 0) {
                (valve.paused, valve.appetite) = (true, load.queued);
            }
        }
        let has_room = total_held + total_queued < self.memory / 4 * 3;
        if has_room && !resumable.is_empty() && now >= self.resumed_at + RESUME_ROUND {
            self.resumed_at = now;
            // When not all fit, those that have gone unread the longest go first.
            resumable.sort_by_key(|valve| valve.read_at);
            let mut room = self.free(total_held) / 2;
            for valve in resumable {
                (valve.paused, valve.moved_at) = (false, now);
                match room.checked_sub(valve.appetite) {
                    Some(left) => room = left,
                    None => break,
                }
            }
        }
    }
}
