//! Shares the concurrency limit between partitions.
//!
//! Partitions below an equal share go first. The others take turns with what is left, except for
//! a few slots kept for partitions with no call running, so that one whose calls hang cannot shut
//! the others out.

use std::collections::VecDeque;

/// Where one partition stands.
#[derive(Default)]
pub(crate) struct Seat {
    pub(crate) running: usize,
    in_line: [bool; 2],
}

const BELOW_SHARE: usize = 0;
const ABOVE_SHARE: usize = 1;

pub(crate) struct Turns {
    limit: usize,
    running: usize,
    partitions: usize,
    busy_partitions: usize,
    share: usize,
    lines: [VecDeque<usize>; 2],
}

impl Turns {
    pub(crate) fn new(limit: usize) -> Self {
        let lines = Default::default();
        Self { limit, running: 0, partitions: 0, busy_partitions: 0, share: limit, lines }
    }

    pub(crate) fn add_partition(&mut self) {
        self.partitions += 1;
        self.set_limit(self.limit);
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// Calls beyond a lower limit run to their ends.
    pub(crate) fn set_limit(&mut self, limit: usize) {
        (self.limit, self.share) = (limit, limit.div_ceil(self.partitions.max(1)));
    }

    /// Its running calls keep their slots until they end.
    pub(crate) fn remove_partition(&mut self, index: usize, seat: &Seat) {
        self.partitions -= 1;
        self.busy_partitions -= usize::from(seat.running > 0);
        self.set_limit(self.limit);
        self.lines.iter_mut().for_each(|line| line.retain(|&waiting| waiting != index));
    }

    #[inline]
    pub(crate) fn enqueue(&mut self, index: usize, seat: &mut Seat) {
        let line = if seat.running < self.share { BELOW_SHARE } else { ABOVE_SHARE };
        if !std::mem::replace(&mut seat.in_line[line], true) {
            self.lines[line].push_back(index);
        }
    }

    #[inline]
    fn open_line(&self) -> Option<usize> {
        let free = self.limit.saturating_sub(self.running);
        let kept = (self.partitions - self.busy_partitions)
            .min(self.limit.div_ceil(16))
            .min(self.limit - 1);
        if free > 0 && !self.lines[BELOW_SHARE].is_empty() {
            Some(BELOW_SHARE)
        } else {
            (free > kept && !self.lines[ABOVE_SHARE].is_empty()).then_some(ABOVE_SHARE)
        }
    }

    pub(crate) fn has_next(&self) -> bool {
        self.open_line().is_some()
    }

    /// The next partition in line, which is to [take its turn](Self::take_turn).
    #[inline]
    pub(crate) fn next(&mut self) -> Option<(usize, usize)> {
        let line = self.open_line()?;
        Some((self.lines[line].pop_front()?, line))
    }

    /// Gives how many calls it may start in a row.
    #[inline]
    pub(crate) fn take_turn(&self, seat: &mut Seat, line: usize) -> usize {
        seat.in_line[line] = false;
        match line {
            BELOW_SHARE => self.share.saturating_sub(seat.running).min(self.limit - self.running),
            _ => 1,
        }
    }

    #[inline]
    pub(crate) fn call_started(&mut self, seat: &mut Seat) {
        self.running += 1;
        self.busy_partitions += usize::from(seat.running == 0);
        seat.running += 1;
    }

    /// There is no seat if the partition was removed while the call ran.
    #[inline]
    pub(crate) fn call_ended(&mut self, seat: Option<&mut Seat>) {
        self.running -= 1;
        if let Some(seat) = seat {
            seat.running -= 1;
            self.busy_partitions -= usize::from(seat.running == 0);
        }
    }

    pub(crate) fn running(&self) -> usize {
        self.running
    }
}
