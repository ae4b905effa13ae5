//! What the scheduler knows, for status.

use std::sync::Arc;
use std::time::Duration;

use super::{Assigned, PartitionId, Scheduler};
use crate::partition::State;
use crate::{Chunk, Time};

/// A first attempt that has run for this long is named as blocking its partition.
const SLOW_CALL: Duration = Duration::from_secs(1);

/// Counts since the scheduler was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Records that the handler applied.
    pub applied: u64,
    /// Records that were settled without reaching it.
    pub skipped: u64,
    /// Dead letters that the broker confirmed.
    pub dead_lettered: u64,
    /// Hand-overs to a retry topic that the broker confirmed.
    pub postponed: u64,
    /// Calls that failed, for any reason.
    pub failed_calls: u64,
    /// Calls for records that had failed before.
    pub retries: u64,
    /// When a record was last applied.
    pub applied_at: Option<Time>,
}

/// The record that holds a partition's commit back.
#[derive(Clone, Debug)]
pub struct Blocker {
    /// Its offset.
    pub offset: i64,
    /// Its last failure, or that its first call has not returned.
    pub error: Arc<str>,
    /// Calls that it has been part of.
    pub attempts: u32,
    /// When it is tried next, if it is backing off.
    pub due: Option<Time>,
}

/// One partition at a moment.
#[derive(Clone, Debug)]
pub struct PartitionReport {
    /// Every record below this offset is settled.
    pub position: i64,
    /// Records fetched and not settled.
    pub unsettled: usize,
    /// Calls in flight.
    pub running: usize,
    /// Records waiting for their next attempt.
    pub backing_off: usize,
    /// Bad records waiting for a dead-letter token.
    pub parked: usize,
    /// Keys that are held.
    pub held_keys: usize,
    /// The dead letters that hold them.
    pub held_records: usize,
    /// Held keys whose records are being released.
    pub releasing: usize,
    /// Records applied in this assignment.
    pub applied: u64,
    /// Records dead-lettered in this assignment.
    pub dead_lettered: u64,
    /// An operator holds it.
    pub paused: bool,
    /// A bad record has stopped it.
    pub stopped: bool,
    /// Its records are waiting for the sink to come back.
    pub sink_down: bool,
    /// When a record was last settled, or arrived to find none in hand.
    pub progress_at: Time,
    /// The oldest unsettled record, if it is in trouble.
    pub blocker: Option<Blocker>,
}

impl<C: Chunk> Scheduler<C> {
    /// Counts since the scheduler was made.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Calls in flight.
    pub fn running(&self) -> usize {
        self.turns.running()
    }

    /// How many calls may be in flight at the moment.
    pub fn concurrency(&self) -> usize {
        self.turns.limit()
    }

    /// A record of the key that has the most waiting in a partition, and their number, if that is
    /// large.
    pub fn hot_key(&self, id: PartitionId) -> Option<(C::Record, usize)> {
        let records = &self.assigned(id)?.records;
        records.hot_key().map(|(slot, waiting)| (records.window.record(slot, 0), waiting))
    }

    /// A partition's oldest record that is fetched and not settled.
    pub fn oldest(&self, id: PartitionId) -> Option<C::Record> {
        self.assigned(id)?.records.window.oldest_record()
    }

    /// Describes a partition, if it is still assigned.
    pub fn report(&self, id: PartitionId, now: Time) -> Option<PartitionReport> {
        let partition = self.assigned(id)?;
        let window = &partition.records.window;
        let failing = partition.breaker.is_refusing() || self.judge.sees_outage();
        Some(PartitionReport {
            position: window.safe_prefix(),
            unsettled: window.unsettled(),
            running: partition.seat.running,
            backing_off: partition.records.backing_off(),
            parked: partition.parked,
            held_keys: partition.holds.keys(),
            held_records: partition.holds.records,
            releasing: partition.holds.releasing,
            applied: partition.applied,
            dead_lettered: partition.dead_lettered,
            paused: partition.paused,
            stopped: partition.records.first_blocking().is_some(),
            sink_down: failing && window.unsettled() > 0,
            progress_at: partition.progress_at,
            blocker: self.blocker(partition, now),
        })
    }

    fn blocker(&self, partition: &Assigned<C>, now: Time) -> Option<Blocker> {
        let window = &partition.records.window;
        // The oldest may be queued behind a record of its guest or host, which that one reports.
        let has_turn = |&slot: &_| window[slot].state != State::Queued;
        let slot = partition.records.first_blocking().or_else(|| window.slots().find(has_turn))?;
        let task = &window[slot];
        let error = match (&task.case, task.state) {
            (Some(case), State::Publishing) => {
                format!("its dead letter is not confirmed yet: {}", case.fault.message).into()
            }
            (_, State::Aside) => "it waits until its key is released".into(),
            (Some(case), _) => case.fault.message.clone(),
            (None, State::Running(place)) => {
                let waited =
                    now.checked_sub(self.calls.started_at(place)).filter(|&w| w >= SLOW_CALL)?;
                format!("no answer after {}s", waited.as_secs()).into()
            }
            (None, _) => return None,
        };
        let due =
            task.case.as_ref().filter(|_| matches!(task.state, State::Waiting | State::Ready));
        let due = due.map(|case| case.due.max(partition.breaker.next_probe().unwrap_or_default()));
        Some(Blocker { offset: window.offset(slot), error, attempts: task.attempts, due })
    }
}
