//! Tells a bad record from a dead sink.
//!
//! A record's retry budget starts to run once there is evidence against it: it failed, a call
//! that started after that failure succeeded, and it failed again.

use std::sync::Arc;

use crate::{Cause, Fault, RetryPolicy, Time};

/// Calls that must fail on new records, with no success since they started, for it to be an
/// outage. Budgets stand still during one, so that a flapping sink convicts nobody.
const OUTAGE_CALLS: u32 = 16;

/// What the judge knew when a call started.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mark {
    /// Calls are numbered from 1 in the order of their starts.
    pub(crate) call: u64,
    newest_success: u64,
}

/// Failed attempts, and since when.
#[derive(Clone, Copy, Default)]
struct Budget {
    used: u32,
    since: Option<Time>,
}

impl Budget {
    fn spend(&mut self, now: Time, retry: &RetryPolicy) -> bool {
        self.used = self.used.saturating_add(1);
        let since = *self.since.get_or_insert(now);
        self.used >= retry.attempts || now >= since + retry.deadline
    }
}

/// The history of a record that has failed.
pub(crate) struct Case {
    pub(crate) fault: Arc<Fault>,
    /// An attempt was cut off, so the record may have been applied.
    pub(crate) outcome_unknown: bool,
    /// Failures that were followed by a wait.
    pub(crate) waits: u32,
    pub(crate) refused: bool,
    /// When its present wait ends.
    pub(crate) due: Time,
    /// The number of the last call started before the first unexplained failure.
    suspect_since: Option<u64>,
    from_first_failure: Budget,
    from_evidence: Option<Budget>,
}

impl Case {
    pub(crate) fn new(fault: Arc<Fault>) -> Self {
        Self {
            fault,
            outcome_unknown: false,
            waits: 0,
            refused: false,
            due: Time::ZERO,
            suspect_since: None,
            from_first_failure: Budget::default(),
            from_evidence: None,
        }
    }

    /// The sink owned up to the failure, so the time until the next unexplained one is not counted.
    pub(crate) fn excuse(&mut self) {
        self.refused = true;
        self.from_first_failure.since = None;
        if let Some(budget) = &mut self.from_evidence {
            budget.since = None;
        }
    }

    /// Forgets all but what is known of its outcome.
    pub(crate) fn renew(&mut self) {
        *self = Self { outcome_unknown: self.outcome_unknown, ..Self::new(self.fault.clone()) };
    }

    pub(crate) fn has_evidence(&self) -> bool {
        self.from_evidence.is_some()
    }

    /// When its time runs out, if it is running.
    pub(crate) fn deadline(&self, retry: &RetryPolicy) -> Option<Time> {
        Some(self.from_evidence.unwrap_or(self.from_first_failure).since? + retry.deadline)
    }
}

#[derive(Default)]
pub(crate) struct Judge {
    calls: u64,
    newest_success: u64,
    /// Calls that failed on new records, with no success since they started.
    unexplained: u32,
    /// A record was dead-lettered without evidence, and nothing has succeeded since.
    in_debt: bool,
}

impl Judge {
    pub(crate) fn call_starts(&mut self) -> Mark {
        self.calls += 1;
        Mark { call: self.calls, newest_success: self.newest_success }
    }

    /// Says whether this success ends an outage.
    pub(crate) fn call_succeeded(&mut self, mark: Mark) -> bool {
        let outage = self.sees_outage();
        self.newest_success = self.newest_success.max(mark.call);
        (self.unexplained, self.in_debt) = (0, false);
        outage
    }

    pub(crate) fn sees_outage(&self) -> bool {
        self.unexplained >= OUTAGE_CALLS
    }

    /// Notes an unexplained failure, and says whether the sink had worked since the first one.
    /// Only the record that `leads` its call counts toward an outage: one bad record fails a batch.
    pub(crate) fn suspect(&mut self, case: &mut Case, mark: Mark, leads: bool) -> bool {
        if leads && case.suspect_since.is_none() && mark.newest_success == self.newest_success {
            self.unexplained = self.unexplained.saturating_add(1);
        }
        mark.newest_success > *case.suspect_since.get_or_insert(self.calls)
    }

    /// Weighs the failure of a record that ran by itself, and says whether it is out of budget.
    /// `alone` says that there is nothing else to try.
    pub(crate) fn convicts(
        &mut self,
        case: &mut Case,
        mark: Mark,
        now: Time,
        retry: &RetryPolicy,
        alone: bool,
    ) -> bool {
        let panicked = case.fault.cause == Cause::Panic;
        if self.suspect(case, mark, true) || panicked {
            // The failure that the success followed counts too, but not a whole outage's worth.
            let used = case.from_first_failure.used.min(1);
            case.from_evidence.get_or_insert(Budget { used, since: None });
        }
        let spent_on_credit = case.from_first_failure.spend(now, retry);
        match &mut case.from_evidence {
            Some(budget) if self.sees_outage() && !panicked => {
                budget.since = None;
                false
            }
            Some(budget) => budget.spend(now, retry),
            None => {
                // After a success, the next attempt gives real evidence or clears the record.
                let untested = case.suspect_since >= Some(self.newest_success);
                let on_credit = spent_on_credit && alone && untested && !self.in_debt;
                self.in_debt |= on_credit;
                on_credit
            }
        }
    }
}
