//! A snapshot of an engine, in all and by partition.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use weirline_core::{PartitionReport, Time};

use crate::Payload;
use crate::engine::assignment::Assignment;
use crate::engine::shared::Shared;

/// What a partition is doing. An engine is in the most troubled state of any of its partitions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// There is nothing to do.
    #[default]
    Idle,
    /// Records are being handled.
    Flowing,
    /// Fetching is paused until the sink has made room.
    Backpressure,
    /// An operator holds it, or a bad record has stopped it.
    Paused,
    /// It has had work, and no progress, for `stall_after`.
    Stalled,
    /// Records wait for the sink to come back.
    SinkDown,
    /// Bad records wait, because there have been too many for the successes to pay for.
    Rejecting,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// An engine at one moment.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The most troubled state of any partition.
    pub state: State,
    /// Records that the handler applied.
    pub applied: u64,
    /// Dead letters that the broker confirmed.
    pub dead_lettered: u64,
    /// Hand-overs to a retry topic that the broker confirmed.
    pub postponed: u64,
    /// Records passed over by a rule.
    pub skipped: u64,
    /// Calls that failed, for any reason.
    pub failed_calls: u64,
    /// Times that the group changed this member's partitions, after it first joined.
    pub rebalances: u64,
    /// Offsets between the commits and the ends of the partitions.
    pub lag: u64,
    /// How long until there is no lag, at the last ten seconds' rates. `None` if it is not falling.
    pub catch_up_seconds: Option<f64>,
    /// Calls in flight.
    pub in_flight: usize,
    /// How many there may be, which changes if it is found automatically.
    pub concurrency: usize,
    /// Bytes of records that the engine holds, without the client's prefetch.
    pub memory_bytes: usize,
    /// How long calls have taken.
    pub latency: Latency,
    /// Who looks after the dead letters.
    pub owner: Option<String>,
    /// Why the rules may be out of date.
    pub rules_error: Option<String>,
    /// The partitions assigned to this member, by topic and number.
    pub partitions: Vec<PartitionStatus>,
}

/// Percentiles of the time that a call takes, since the start, in microseconds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// The median.
    pub p50_us: u64,
    /// The 99th percentile.
    pub p99_us: u64,
    /// The longest.
    pub max_us: u64,
}

/// One partition at one moment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// Its topic.
    pub topic: String,
    /// Its number.
    pub partition: i32,
    /// The commit that the broker last confirmed, or where the partition started.
    pub committed: i64,
    /// Offsets between the commit and the end of the partition.
    pub lag: u64,
    /// Fetching is paused in the Kafka client.
    pub paused: bool,
    /// What it is doing.
    pub state: State,
    /// The record that holds the commit back, if it is in trouble.
    pub blocked_by: Option<BlockedBy>,
    /// Records applied since it was assigned.
    pub applied: u64,
    /// Records dead-lettered since it was assigned.
    pub dead_lettered: u64,
    /// Calls in flight.
    pub in_flight: usize,
    /// Records waiting for their next attempt.
    pub retrying: usize,
    /// Keys whose records follow a dead letter.
    pub held_keys: usize,
    /// The dead letters of those keys.
    pub held_records: usize,
    /// The key with the most records waiting their turn, if there are 64 or more.
    pub hot_key: Option<HotKey>,
}

/// A key whose records arrive faster than they can be run one after another.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct HotKey {
    /// Its first 100 bytes, escaped. It is left out if dead letters are references.
    pub key: Option<String>,
    /// The offset of its oldest record in hand.
    pub offset: i64,
    /// Its records that wait in memory.
    pub waiting: usize,
}

/// The record that holds a partition's commit back.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BlockedBy {
    /// Its offset.
    pub offset: i64,
    /// Its last failure, or that its first call has not returned.
    pub error: String,
    /// Calls that it has been part of.
    pub attempts: u32,
}

impl Status {
    pub(crate) fn of(shared: &Shared) -> Self {
        let assignments = shared.assignments();
        let pool = shared.pool.lock();
        let now = shared.now();
        let report = |assignment: &Assignment| pool.scheduler.report(assignment.id, now);
        let hot_key = |assignment: &Assignment| {
            let (record, waiting) = pool.scheduler.hot_key(assignment.id)?;
            let key = record.key().filter(|_| shared.settings.payload == Payload::Copy);
            let key = key.map(|key| key[..key.len().min(100)].escape_ascii().to_string());
            Some(HotKey { key, offset: record.offset(), waiting })
        };
        let mut partitions: Vec<_> = (assignments.iter())
            .filter_map(|a| {
                Some(PartitionStatus {
                    hot_key: hot_key(a),
                    ..PartitionStatus::of(shared, a, report(a)?, now)
                })
            })
            .collect();
        partitions.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        let skipped_by_sink = shared.skipped_by_sink.load(Relaxed);
        let totals = pool.scheduler.totals();
        let lag = partitions.iter().map(|partition| partition.lag).sum();
        let gain = *shared.lag_fall_per_second.lock();
        Self {
            state: partitions.iter().map(|partition| partition.state).max().unwrap_or_default(),
            applied: totals.applied.saturating_sub(skipped_by_sink),
            dead_lettered: totals.dead_lettered,
            postponed: totals.postponed,
            concurrency: pool.scheduler.concurrency(),
            skipped: totals.skipped + skipped_by_sink,
            failed_calls: totals.failed_calls,
            rebalances: shared.rebalances.load(Relaxed),
            lag,
            catch_up_seconds: (lag == 0).then_some(0.0).or((gain > 0.0).then(|| lag as f64 / gain)),
            in_flight: pool.scheduler.running(),
            memory_bytes: shared.held.load(Relaxed),
            latency: Latency {
                p50_us: pool.latency.value_at_quantile(0.5),
                p99_us: pool.latency.value_at_quantile(0.99),
                max_us: pool.latency.max(),
            },
            rules_error: shared.settings.screen.as_ref().and_then(|screen| screen.trouble()),
            owner: shared.settings.owner.clone(),
            partitions,
        }
    }
}

impl PartitionStatus {
    fn of(shared: &Shared, assignment: &Assignment, report: PartitionReport, now: Time) -> Self {
        let offsets = *assignment.offsets.lock();
        let paused = assignment.paused_in_client.load(Relaxed);
        let end = offsets.end.max(report.position + report.unsettled as i64);
        // What is not due yet is not late.
        let end = if assignment.awaits_delay.load(Relaxed) {
            report.position + report.unsettled as i64
        } else {
            end
        };
        let lag = (end - offsets.committed).max(0) as u64;
        // Lag alone counts as work, so a partition that cannot be fetched or committed stalls too.
        let has_work = report.unsettled > 0 || lag > 0;
        let moved_at = report.progress_at.max(offsets.moved_at);
        let state = match () {
            () if report.paused => State::Paused,
            () if report.parked > 0 => State::Rejecting,
            () if report.sink_down => State::SinkDown,
            () if !has_work => State::Idle,
            () if now >= moved_at + shared.settings.stall_after => State::Stalled,
            () if paused => State::Backpressure,
            () => State::Flowing,
        };
        Self {
            topic: assignment.name.topic.to_string(),
            partition: assignment.name.partition,
            committed: offsets.committed,
            lag,
            paused,
            state,
            blocked_by: report.blocker.map(|blocker| BlockedBy {
                offset: blocker.offset,
                error: blocker.error.to_string(),
                attempts: blocker.attempts,
            }),
            applied: report.applied,
            dead_lettered: report.dead_lettered,
            in_flight: report.running,
            retrying: report.backing_off,
            held_keys: report.held_keys,
            held_records: report.held_records,
            hot_key: None,
        }
    }
}
