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

/// What a partition's actors and its state in the client take, as measured.
const BYTES_PER_PARTITION: usize = 22 << 10;

/// What one partition holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// Bytes in its mailbox and in the scheduler.
    pub held: usize,
    /// Bytes left unread in the client's queue.
    pub queued: usize,
    /// About the size of one record there.
    pub record: usize,
    /// Chunks that the scheduler has not looked through yet.
    pub unopened: u64,
    /// Chunks that it has looked through, ever.
    pub opened: u64,
    /// The broker has records that have not been read.
    pub has_backlog: bool,
    /// It is not to be fetched, whatever room there is.
    pub paused_by_operator: bool,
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
    budget: usize,
    partitions: usize,
    resumed_at: Time,
}

impl Intake {
    /// A budget of `memory` bytes, the client's prefetch included.
    pub fn new(memory: usize) -> Self {
        Self { budget: memory, partitions: 0, resumed_at: Time::ZERO }
    }

    /// What the partitions' own upkeep leaves of the budget.
    fn memory(&self) -> usize {
        self.budget - (self.partitions * BYTES_PER_PARTITION).min(self.budget / 2)
    }

    fn free(&self, total_held: usize) -> usize {
        (self.memory() / 2).saturating_sub(total_held)
    }

    fn fair_holding(&self, load: &Load, total_held: usize) -> usize {
        // Reading ahead is a convenience. With nothing left to look through, it is the only way on.
        self.free(total_held) / if load.unopened > 0 { 12 } else { 1 }
    }

    /// How many bytes a partition may read now. Any allowance is good for one record.
    pub fn allowance(&self, load: &Load, total_held: usize) -> usize {
        let fair = self.fair_holding(load, total_held);
        // Topping up as soon as there is any room would make every chunk tiny.
        let worth_reading = |room: &usize| load.unopened == 0 || *room >= fair / 8;
        // What is read is no longer free, so only a part of the difference is to be had.
        let room = fair.checked_sub(load.held).filter(worth_reading).unwrap_or(0) / 2;
        room.max(self.ration(load, total_held))
    }

    /// How many bytes a partition may take along before a pause discards the client's queue.
    pub fn salvage(&self, load: &Load, total_held: usize) -> usize {
        let room = (self.free(total_held) * 2).saturating_sub(load.held) / 3;
        room.max(self.ration(load, total_held))
    }

    /// What keeps a partition moving when stuck ones hold the whole pool: a share of a reserve.
    fn ration(&self, load: &Load, total_held: usize) -> usize {
        let reserve = (self.memory() / 8 * 5).saturating_sub(total_held).min(self.memory() / 8);
        reserve.div_ceil(self.partitions.max(4)).saturating_sub(load.held)
    }

    /// Opens and shuts the valves.
    pub fn review(&mut self, partitions: &mut [(&mut Valve, Load)], now: Time) {
        self.partitions = partitions.len();
        let largest_queue = partitions.iter().map(|(_, load)| load.queued).max().unwrap_or(0);
        let total_held = partitions.iter().map(|(_, load)| load.held).sum();
        let total_queued: usize = partitions.iter().map(|(_, load)| load.queued).sum();
        // Large records overshoot: one in the pool, one in the last fetch and one on its way.
        let to_come = partitions.iter().map(|(_, load)| 3 * load.record.min(load.queued)).max();
        // An allocator keeps each thread's peak, so the client may not borrow the pool's half.
        let over_budget = total_queued + to_come.unwrap_or(0) > self.memory() / 2
            || total_held + total_queued > self.memory();
        let mut resumable = Vec::new();
        for (valve, load) in partitions {
            let moved = valve.opened != load.opened;
            if valve.paused {
                let low_water = self
                    .fair_holding(load, total_held)
                    .max(self.ration(&Load::default(), total_held))
                    / 2;
                if !load.paused_by_operator
                    && (moved || load.unopened == 0)
                    && load.held < low_water
                {
                    resumable.push(valve);
                }
                continue;
            }
            if moved || (load.unopened == 0 && load.queued == 0) {
                (valve.opened, valve.moved_at) = (load.opened, now);
            }
            let stands_still = now >= valve.moved_at + PAUSE_AFTER;
            // The client fetches faster than pauses could follow one arrival at a time.
            let overflows = over_budget && (load.queued > 0 || load.has_backlog);
            if load.paused_by_operator || stands_still || overflows {
                let expected =
                    if overflows && load.queued == 0 { largest_queue } else { load.queued };
                (valve.paused, valve.appetite) = (true, expected);
            }
        }
        let has_room = total_held + total_queued < self.memory() / 4 * 3;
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

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn review<const N: usize>(
        intake: &mut Intake,
        valves: &mut [Valve; N],
        loads: [Load; N],
        ms: u64,
    ) -> [bool; N] {
        intake.review(&mut Vec::from_iter(valves.iter_mut().zip(loads)), Time::from_millis(ms));
        valves.each_ref().map(Valve::is_paused)
    }

    #[test]
    fn a_partition_is_paused_once_it_stands_still_and_resumed_only_when_it_has_moved_and_is_low() {
        let (mut intake, mut valves) = (Intake::new(128 * MIB), [Valve::default()]);
        let full = Load { held: 5 * MIB, queued: MIB, unopened: 9, opened: 1, ..Load::default() };
        let steps = [
            (0, full, false),
            (900, full, false),
            (1000, full, true),
            (2000, Load { held: MIB, ..full }, true),
            (3000, Load { held: 4 * MIB, opened: 2, ..full }, true),
            (4000, Load { held: MIB, opened: 9, ..full }, false),
        ];
        for (ms, load, paused) in steps {
            assert_eq!(review(&mut intake, &mut valves, [load], ms), [paused], "at {ms} ms");
        }
    }

    #[test]
    fn over_budget_the_partitions_with_a_backlog_take_turns_and_idle_ones_keep_fetching() {
        let (mut intake, mut valves) = (Intake::new(16 * MIB), <[Valve; 3]>::default());
        let (idle, behind) = (Load::default(), Load { has_backlog: true, ..Load::default() });
        valves[0].was_read(Time::from_millis(1));
        let flooded = Load { queued: 10 * MIB, ..behind };
        assert_eq!(
            review(&mut intake, &mut valves, [flooded, behind, idle], 10),
            [true, true, false]
        );
        assert_eq!(
            review(&mut intake, &mut valves, [behind, behind, idle], 100),
            [true, false, false]
        );
        assert_eq!(review(&mut intake, &mut valves, [behind, behind, idle], 200), [false; 3]);
    }

    #[test]
    fn large_records_pause_a_partition_while_there_is_room_for_those_still_to_come() {
        let pauses = |queued, record| {
            let load = Load { queued, record, has_backlog: true, ..Load::default() };
            review(&mut Intake::new(128 * MIB), &mut [Valve::default()], [load], 0) == [true]
        };
        assert!(pauses(50 * MIB, 10 * MIB));
        assert!(!pauses(50 * MIB, 1000) && !pauses(0, 100 * MIB));
    }

    #[test]
    fn an_empty_partition_stays_paused_while_nothing_that_it_fetched_could_be_read() {
        let mut intake = Intake::new(128 * MIB);
        let mut valves = [true; 2].map(|paused| Valve { paused, ..Valve::default() });
        for (ms, held, paused) in [(100, 85 * MIB, true), (200, 75 * MIB, false)] {
            let loads = [Load { held, unopened: 1, ..Load::default() }, Load::default()];
            assert_eq!(review(&mut intake, &mut valves, loads, ms), [true, paused]);
        }
    }

    #[test]
    fn stuck_partitions_leave_room_for_the_next() {
        let (mut intake, mut total) = (Intake::new(128 * MIB), 0);
        review(
            &mut intake,
            &mut std::array::from_fn(|_| Valve::default()),
            [Load::default(); 1000],
            0,
        );
        for _ in 0..1000 {
            let mut load = Load::default();
            while let allowed @ 1.. = intake.allowance(&load, total) {
                let read = allowed.clamp(1000, MIB / 2);
                (load.held, total) = (load.held + read, total + read);
            }
            assert!(load.held > 2000);
        }
        assert!(total <= 80 * MIB);
    }
}
