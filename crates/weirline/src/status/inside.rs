//! The status of a running engine.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use weirline_core::{PartitionReport, Time};

use super::{BlockedBy, Brokers, HotKey, PartitionStatus, State, Status};
use crate::Payload;
use crate::engine::assignment::Assignment;
use crate::engine::shared::Shared;
use crate::kafka::watch::Survey;

const LOST_AFTER: Duration = Duration::from_secs(10);
const LONGEST_KEY: usize = 100;

impl Status {
    pub(crate) fn of(shared: &Shared) -> Self {
        let (settings, assignments, survey) =
            (&shared.settings, shared.assignments(), shared.survey.lock().clone());
        let pool = shared.pool.lock();
        let (now, scheduler) = (shared.now(), &pool.scheduler);
        let reports = assignments
            .iter()
            .filter_map(|it| Some((it, scheduler.report(it.id, now)?, scheduler.hot_key(it.id))));
        let (reports, totals, latency) =
            (Vec::from_iter(reports), scheduler.totals(), pool.latency.summary());
        let (in_flight, concurrency) = (scheduler.running(), scheduler.concurrency());
        drop(pool);

        let (mut partitions, mut stalled) = (Vec::new(), None);
        for (assignment, report, hot_key) in reports {
            let (mut status, is_stalled) =
                PartitionStatus::of(shared, assignment, report, &survey, now);
            status.hot_key = hot_key.map(|(record, waiting)| {
                let key = record.key().filter(|_| settings.payload == Payload::Copy);
                let key =
                    key.map(|key| key[..key.len().min(LONGEST_KEY)].escape_ascii().to_string());
                HotKey { key, offset: record.offset(), waiting }
            });
            stalled = stalled.or(is_stalled.then(|| {
                format!("{} has work and makes no progress ({})", assignment.name, status.state)
            }));
            partitions.push(status);
        }
        let lost = survey.answered_at.is_some_and(|at| at.elapsed() >= LOST_AFTER);
        let not_ready = match () {
            () if shared.stop.is_cancelled() => Some("it is stopping".into()),
            () if !shared.polls.has_started() => Some("it is starting".into()),
            () if lost => Some("no broker answers".into()),
            () => stalled,
        };
        let skipped_by_sink = shared.skipped_by_sink.load(Relaxed);
        let status = Self {
            not_ready,
            applied: totals.applied.saturating_sub(skipped_by_sink),
            dead_lettered: totals.dead_lettered,
            postponed: totals.postponed,
            skipped: totals.skipped + skipped_by_sink,
            failed_calls: totals.failed_calls,
            retries: totals.retries,
            rebalances: shared.rebalances.load(Relaxed),
            brokers: Brokers { lost, ..Brokers::default() },
            poll_gap_seconds: shared.polls.longest_gap(now).as_secs_f64(),
            since_applied_seconds: totals.applied_at.map(|at| now.saturating_sub(at).as_secs_f64()),
            in_flight,
            concurrency,
            memory_bytes: shared.held.load(Relaxed),
            latency,
            rules_error: settings.screen.as_ref().and_then(|screen| screen.trouble()),
            partitions,
            ..Self::default()
        };
        status.completed(settings, &survey)
    }
}

impl PartitionStatus {
    /// Also says whether it has stalled, which a more telling state may hide.
    fn of(
        shared: &Shared,
        assignment: &Assignment,
        report: PartitionReport,
        survey: &Survey,
        now: Time,
    ) -> (Self, bool) {
        let (offsets, paused) =
            (*assignment.offsets.lock(), assignment.paused_in_client.load(Relaxed));
        let surveyed = Self::surveyed(
            &assignment.name,
            offsets.committed,
            assignment.known_end(&report),
            survey,
        );
        // Lag alone counts as work, so a partition that cannot be fetched or committed stalls too.
        let has_work = report.unsettled > 0 || surveyed.lag > 0;
        let is_stalled = has_work
            && !report.paused
            && now >= report.progress_at.max(offsets.moved_at) + shared.settings.stall_after;
        let state = match () {
            () if report.paused || report.stopped => State::Paused,
            () if report.parked > 0 => State::Rejecting,
            () if report.sink_down => State::SinkDown,
            () if !has_work => State::Idle,
            () if is_stalled => State::Stalled,
            () if paused => State::Backpressure,
            () => State::Flowing,
        };
        let blocked_by = report.blocker.map(|blocker| BlockedBy {
            offset: blocker.offset,
            error: blocker.error.to_string(),
            attempts: blocker.attempts,
            seconds: now.saturating_sub(offsets.moved_at).as_secs_f64(),
            next_attempt_seconds: blocker.due.map(|due| due.saturating_sub(now).as_secs_f64()),
        });
        let status = Self {
            is_private: assignment.is_guest(),
            paused,
            state,
            blocked_by,
            applied: report.applied,
            dead_lettered: report.dead_lettered,
            in_flight: report.running,
            retrying: report.backing_off,
            held_keys: report.held_keys,
            held_records: report.held_records,
            ..surveyed
        };
        (status, is_stalled)
    }
}
