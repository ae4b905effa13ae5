//! The promises about one member, restated from the manual with no code of the scheduler's.

use std::collections::BTreeMap;

use weirline_core::{Casualty, Cause, FailureKind, Fault, Policy, Time};

use crate::log::Id;

/// What has happened to a record in this assignment. Steps are numbered as the oracle hears them.
#[derive(Default)]
struct History {
    first_failed: Option<u64>,
    has_evidence: bool,
    /// Failures alone, each right after a success of another record.
    strikes: u32,
    last: Option<(FailureKind, usize)>,
    timed_out: bool,
    not_before: Time,
}

/// What the oracle knew when a call started.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    step: u64,
    newest_success: u64,
}

pub(crate) struct Oracle {
    policy: Policy,
    steps: u64,
    /// The step at which the newest call that has succeeded started.
    newest_success: u64,
    failures_since_success: u32,
    in_debt: bool,
    tokens: u64,
    /// Records that were named in a batch, which successes may pay for past the bucket's brim.
    named: u64,
    paid_ahead: u64,
    /// The burst, allowances and successes, less the dead letters.
    balance: u64,
    histories: BTreeMap<Id, History>,
}

impl Oracle {
    pub(crate) fn new(policy: Policy) -> Self {
        let histories = BTreeMap::new();
        Self {
            policy,
            steps: 0,
            newest_success: 0,
            failures_since_success: 0,
            in_debt: false,
            tokens: policy.burst,
            named: 0,
            paid_ahead: 0,
            balance: policy.burst,
            histories,
        }
    }

    pub(crate) fn forget(&mut self, partition: usize) {
        self.histories.retain(|id, _| id.partition != partition);
    }

    /// An operator gives a record a new budget.
    pub(crate) fn renew(&mut self, id: Id) {
        let timed_out = self.histories[&id].timed_out;
        self.histories.insert(id, History { timed_out, ..History::default() });
    }

    pub(crate) fn allow(&mut self, count: u64) {
        self.tokens += count;
        self.balance += count;
    }

    pub(crate) fn suspect(&mut self, count: usize) {
        self.named += count as u64;
    }

    pub(crate) fn call_starts(&mut self, records: &[Id], now: Time) -> Start {
        assert!(records.len() <= self.policy.batch_records, "a batch is too large");
        for history in records.iter().filter_map(|id| self.histories.get(id)) {
            assert!(now >= history.not_before, "a delay that the sink asked for was not kept");
            assert!(
                history.strikes <= self.policy.retry.attempts,
                "a bad record is tried for ever"
            );
        }
        self.steps += 1;
        Start { step: self.steps, newest_success: self.newest_success }
    }

    pub(crate) fn call_succeeds(&mut self, start: Start, records: &[Id]) {
        self.newest_success = self.newest_success.max(start.step);
        (self.in_debt, self.failures_since_success) = (false, 0);
        let (applied, ahead) = (records.len() as u64, self.named.min(records.len() as u64));
        self.tokens = self.tokens.max(self.policy.burst.min(self.tokens + applied));
        (self.named, self.paid_ahead) = (self.named - ahead, self.paid_ahead + ahead);
        self.balance += applied;
    }

    pub(crate) fn call_fails(&mut self, start: Start, records: &[Id], fault: &Fault, now: Time) {
        self.failures_since_success += 1;
        self.suspect(fault.culprits.len());
        for (position, id) in records.iter().enumerate() {
            let history = self.histories.entry(*id).or_default();
            history.last = Some((fault.kind, records.len()));
            history.timed_out |= fault.cause == Cause::Timeout;
            history.not_before = now + fault.delay;
            let is_suspect = fault.culprits.is_empty() || fault.culprits.contains(&position);
            if fault.kind == FailureKind::Retry && is_suspect {
                let sink_worked =
                    start.newest_success > *history.first_failed.get_or_insert(self.steps);
                let is_alone = records.len() == 1;
                history.has_evidence |= is_alone && (sink_worked || fault.cause == Cause::Panic);
                history.strikes +=
                    u32::from(is_alone && sink_worked && self.failures_since_success == 1);
            }
        }
    }

    /// Checks that the scheduler had the right to give up on a record, and names the grounds.
    pub(crate) fn gives_up(&mut self, casualty: &Casualty<Id>, is_paid_for: bool) -> &'static str {
        let history = self.histories.entry(casualty.record).or_default();
        assert_eq!(casualty.outcome_unknown, history.timed_out, "a timeout is misreported");
        if &*casualty.class == "Evicted" {
            // Those that shared its call need not wait with it.
            self.histories.values_mut().for_each(|history| history.not_before = Time::ZERO);
            return "eviction";
        }
        if is_paid_for {
            let purse = if self.tokens > 0 { &mut self.tokens } else { &mut self.paid_ahead };
            for account in [purse, &mut self.balance] {
                *account = account.checked_sub(1).expect("a dead letter was not paid for");
            }
        }
        match history.last {
            Some((FailureKind::Reject, 1)) => "rejection",
            Some((FailureKind::Retry, 1)) if history.has_evidence => "conviction",
            Some((FailureKind::Retry, 1)) => "credit",
            last => panic!("{:?} was given up after {last:?}", casualty.record),
        }
    }

    /// Checks a record that has just left the retries, with `others` lanes there to try.
    pub(crate) fn stops_retrying(&mut self, id: Id, others: usize) {
        if !self.histories[&id].has_evidence {
            assert_eq!(others, 0, "{id:?} was given up without evidence, with more to try");
            assert!(!std::mem::replace(&mut self.in_debt, true), "a second record went on credit");
        }
    }
}
