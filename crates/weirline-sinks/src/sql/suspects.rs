//! What the sinks share in naming a batch's bad records, each of which then comes back alone.

use std::time::{Duration, Instant};

use weirline::{Failure, Record};

use super::table::Table;

/// For this long after a table was last seen, a misfit is rejected without another look.
const FRESH: Duration = Duration::from_millis(200);
/// What a search does not find in this time is found when the rest of the batch is tried.
const LONGEST_SEARCH: Duration = Duration::from_secs(1);

/// Saves a transaction for a misfit that its batch has just named.
pub(crate) fn reject_misfit(
    table: &Table,
    seen_at: Instant,
    records: &[Record],
) -> Result<(), Failure> {
    let is_back = matches!(records, [one] if one.attempt() > 1 && one.comeback().is_none());
    if is_back && seen_at.elapsed() < FRESH {
        table.changes(records, &[true]).map(drop)
    } else {
        Ok(())
    }
}

/// The records of a batch that the database is found to refuse.
pub(crate) struct Suspects<'a> {
    pub(crate) records: &'a [Record],
    /// For each of the batch's changes, the position of its record.
    pub(crate) positions: Vec<usize>,
    /// In rising order, and counted in changes.
    named: Vec<usize>,
    until: Instant,
}

impl<'a> Suspects<'a> {
    pub(crate) fn among(table: &Table, records: &'a [Record], chosen: &[bool]) -> Self {
        let makes_change = |&at: &usize| chosen[at] && table.is_changed_by(&records[at]);
        Self {
            records,
            positions: (0..records.len()).filter(makes_change).collect(),
            named: Vec::new(),
            until: Instant::now() + LONGEST_SEARCH.min(table.options.timeout / 4),
        }
    }

    pub(crate) fn is_out_of_time(&self) -> bool {
        Instant::now() > self.until
    }

    /// A change, after those that will run before it. It is to be named only if it is refused so
    /// too: a suspect runs ahead of other keys, and must not win a conflict that it would have lost.
    pub(crate) fn lane_of(&self, change: usize) -> Vec<usize> {
        let key_of = |change: usize| self.records[self.positions[change]].key();
        let key = key_of(change);
        let goes_first = |at: &usize| {
            key.is_some() && key_of(*at) == key && self.named.binary_search(at).is_err()
        };
        (0..change).filter(goes_first).chain([change]).collect()
    }

    pub(crate) fn name(&mut self, change: usize) {
        self.named.push(change);
    }

    pub(crate) fn blame(self, failure: Failure) -> Failure {
        failure.blame(self.named.iter().map(|&change| self.positions[change]))
    }
}
