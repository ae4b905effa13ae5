//! The step before the handler, which passes, skips or rejects each record.

use std::panic::{AssertUnwindSafe, catch_unwind};

use weirline_core::{Cause, FailureKind, Fault};

use crate::calls::seat::panic_fault;
use crate::settings::Settings;
use crate::{Failure, Record, ReplayOutcome, Tombstones};

/// Decides on each record before the handler sees it. `weirline-rules` has one.
pub trait Screen: Send + Sync + 'static {
    /// Decides at once, with no remote call. It may [attach](Record::attach) what it has parsed.
    fn screen(&self, record: &mut Record) -> Result<Screening, Failure>;

    /// Who sent a record, for its dead letter's `x-partner-id`.
    fn partner(&self, _record: &Record) -> Option<String> {
        None
    }

    /// What is wrong with the screen itself, for the status.
    fn trouble(&self) -> Option<String> {
        None
    }
}

/// What a [`Screen`] says of a record that is not bad.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Screening {
    /// The handler gets it.
    Pass,
    /// It is counted as skipped, and committed.
    Skip,
}

/// The positions of the records that were taken out of a batch, in rising order.
#[derive(Default)]
pub(crate) struct Skipped(Box<[usize]>);

impl Skipped {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Turns the handler's failure on the rest into one of the whole batch.
    pub(crate) fn account_for(&self, failure: Failure) -> Box<Fault> {
        let mut fault = failure.into_fault();
        for position in &mut fault.culprits {
            self.0.iter().for_each(|&skipped| {
                *position = position.saturating_add(usize::from(skipped <= *position))
            });
        }
        fault
    }
}

/// Leaves in `batch` the records for the handler. On a failure, which names them, it leaves none.
#[inline]
pub(crate) fn apply(settings: &Settings, batch: &mut Vec<Record>) -> Result<Skipped, Box<Fault>> {
    if settings.screen.is_none() && settings.tombstones == Tombstones::Deliver {
        return Ok(Skipped::default());
    }
    apply_to_each(settings, batch)
}

fn apply_to_each(settings: &Settings, batch: &mut Vec<Record>) -> Result<Skipped, Box<Fault>> {
    let (mut skipped, mut failed) = (Vec::new(), None::<Box<Fault>>);
    let mut positions = 0..;
    batch.retain_mut(|record| {
        let position = positions.next().expect("it has no end");
        let decision = decide(settings, record);
        if let Some(replay) = record.replay() {
            let is_skipped = matches!(decision, Ok(Screening::Skip));
            replay.report(if is_skipped { ReplayOutcome::Skipped } else { ReplayOutcome::Applied });
        }
        match decision {
            Ok(Screening::Pass) => return true,
            Ok(Screening::Skip) => skipped.push(position),
            Err(fault) => failed.get_or_insert(fault).culprits.push(position),
        }
        false
    });
    failed.inspect(|_| batch.clear()).map_or(Ok(Skipped(skipped.into())), Err)
}

fn decide(settings: &Settings, record: &mut Record) -> Result<Screening, Box<Fault>> {
    match (settings.tombstones, record.value()) {
        (Tombstones::Reject, None) => {
            return Err(Failure::reject("the record is a tombstone").into_fault());
        }
        (Tombstones::Skip, None) => return Ok(Screening::Skip),
        _ => {}
    }
    let Some(screen) = &settings.screen else { return Ok(Screening::Pass) };
    let decision = catch_unwind(AssertUnwindSafe(|| screen.screen(record)));
    decision.map_err(|panic| panic_fault(&*panic))?.map_err(|failure| {
        let mut fault = failure.into_fault();
        if fault.kind == FailureKind::Reject {
            fault.cause = Cause::Screened;
        }
        fault
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_that_the_handler_blames_are_moved_past_the_skipped_records() {
        let blamed = Failure::reject("bad").blame([0, 1, 2]);
        assert_eq!(Skipped([0, 1, 3].into()).account_for(blamed).culprits, [2, 4, 5]);
    }
}
