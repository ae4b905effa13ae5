//! How long a fetch may wait at the broker for records to arrive.
//!
//! A partition whose queue is full is left out of the next fetch, and only one is under way to each
//! broker. If the others are idle, that one waits its full time while the busy partition runs dry.
//! So the wait is short in a flood, and long only where fetching is all that the engine does.

use std::time::Duration;

use weirline_core::Time;

pub(crate) const USUAL: Duration = Duration::from_millis(50);
const IN_FLOOD: Duration = Duration::from_millis(1);
/// Requests for offsets queue behind a fetch, and so does a partition that is resumed.
const IN_LULL: Duration = Duration::from_millis(100);
const WINDOW: Duration = Duration::from_millis(200);
/// At this many bytes in a window, a partition's queue may not last through the usual wait.
const FLOOD: usize = 2 << 20;
const LULL: Duration = Duration::from_secs(3);

pub(super) struct FetchWait {
    wait: Duration,
    window_end: Time,
    read_in_window: usize,
    read_at: Time,
    flood_until: Time,
}

impl FetchWait {
    pub(super) fn new(now: Time) -> Self {
        Self { wait: USUAL, window_end: now, read_in_window: 0, read_at: now, flood_until: now }
    }

    pub(super) fn note_read(&mut self, bytes: usize, now: Time) {
        if now >= self.window_end {
            (self.window_end, self.read_in_window) = (now + WINDOW, 0);
        }
        (self.read_in_window, self.read_at) = (self.read_in_window + bytes, now);
        if self.read_in_window >= FLOOD {
            self.flood_until = self.window_end + WINDOW;
        }
    }

    /// Gives the wait if it is to change.
    pub(super) fn review(&mut self, now: Time) -> Option<Duration> {
        let wait = match now {
            _ if now < self.flood_until => IN_FLOOD,
            _ if now < self.read_at + LULL => USUAL,
            _ => IN_LULL,
        };
        (std::mem::replace(&mut self.wait, wait) != wait).then_some(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_short_from_the_start_of_a_flood_and_long_after_a_lull() {
        let mut wait = FetchWait::new(Time::ZERO);
        let steps = [
            (10, 1, None),
            (20, 1, Some(IN_FLOOD)),
            (300, 1, None),
            (500, 1, Some(USUAL)),
            (3500, 0, Some(IN_LULL)),
            (9000, 1, Some(USUAL)),
        ];
        for (ms, mib, change) in steps {
            let now = Time::from_millis(ms);
            (0..mib).for_each(|_| wait.note_read(1 << 20, now));
            assert_eq!(wait.review(now), change, "at {ms} ms");
        }
    }
}
