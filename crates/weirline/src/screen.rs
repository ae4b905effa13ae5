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

    /// The same, in the batch that remains once some records have been left out.
    fn without(&self, left_out: &[usize]) -> Self {
        let moved = |&position| Some(position - left_out.binary_search(&position).err()?);
        Self(self.0.iter().filter_map(moved).collect())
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

/// Leaves in `batch` the records for the handler, or none on a failure. `leave_out` is
/// [`Scheduler::leave_out`](weirline_core::Scheduler::leave_out) for this call.
#[inline]
pub(crate) fn apply(
    settings: &Settings,
    batch: &mut Vec<Record>,
    leave_out: impl FnOnce(&[usize]) -> Option<Vec<usize>>,
) -> Result<Skipped, Box<Fault>> {
    if settings.screen.is_none() && settings.tombstones == Tombstones::Deliver {
        return Ok(Skipped::default());
    }
    let (skipped, failed) = apply_to_each(settings, batch);
    let Some(fault) = failed else { return Ok(skipped) };
    let may_go_on = fault.kind == FailureKind::Reject && !batch.is_empty();
    let Some(left_out) = may_go_on.then(|| leave_out(&fault.culprits)).flatten() else {
        batch.clear();
        return Err(fault);
    };
    let mut passed = (0..).filter(|at| !is_among(at, &skipped.0) && !is_among(at, &fault.culprits));
    batch.retain(|_| !is_among(&passed.next().expect("it has no end"), &left_out));
    Ok(skipped.without(&left_out))
}

fn is_among(position: &usize, positions: &[usize]) -> bool {
    positions.binary_search(position).is_ok()
}

/// Keeps the records that pass. The first failure names all those that failed.
fn apply_to_each(settings: &Settings, batch: &mut Vec<Record>) -> (Skipped, Option<Box<Fault>>) {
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
    (Skipped(skipped.into()), failed)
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

    struct ByValue;

    impl Screen for ByValue {
        fn screen(&self, record: &mut Record) -> Result<Screening, Failure> {
            match record.value() {
                Some(b"b") => Err(Failure::reject("bad")),
                Some(b"s") => Ok(Screening::Skip),
                _ => Ok(Screening::Pass),
            }
        }
    }

    #[test]
    fn a_batch_goes_on_without_the_records_that_the_scheduler_leaves_out() {
        let mut settings = Settings::new("brokers".into(), "group".into());
        settings.screen = Some(std::sync::Arc::new(ByValue));
        let record = |(value, offset)| Record::builder().value([value]).offset(offset).build();
        let mut batch = Vec::from_iter("sgbgsgsbg".bytes().zip(0..).map(record));
        let leave_out = |suspects: &[usize]| (suspects == [2, 7]).then(|| vec![2, 4, 5, 7]);
        let skipped = apply(&settings, &mut batch, leave_out).unwrap();
        assert_eq!(Vec::from_iter(batch.iter().map(Record::offset)), [1, 3, 8]);
        assert_eq!(*skipped.0, [0, 3]);
    }
}
