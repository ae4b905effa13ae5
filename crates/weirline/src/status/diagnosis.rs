//! Reads a status as a person on call would: whose fault is it, and what is to be done?

use std::fmt;
use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::{PartitionStatus, State, Status};
use crate::settings::Settings;

/// Time left before retention is worth a finding from here on.
const RETENTION_MARGIN: f64 = 6.0 * 3600.0;

/// Where a trouble lies.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Culprit {
    /// Whoever writes the topic.
    Producer,
    /// Kafka.
    Broker,
    /// This group, or its settings.
    Consumer,
    /// One record.
    Record,
    /// What the handler writes to.
    Sink,
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One thing that is wrong.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Whose fault it is.
    pub culprit: Culprit,
    /// What was seen.
    pub problem: String,
    /// What to do.
    pub advice: String,
}

fn finding(culprit: Culprit, problem: String, advice: impl Into<String>) -> Finding {
    Finding { culprit, problem, advice: advice.into() }
}

fn long(seconds: f64) -> String {
    format!("{:#}", SignedDuration::from_secs(seconds as i64))
}

fn name(partition: &PartitionStatus) -> String {
    format!("{}[{}]", partition.topic, partition.partition)
}

pub(super) fn findings(status: &Status, settings: &Settings) -> Vec<Finding> {
    // Long enough to be no hiccup, and short enough to be there when someone looks.
    let notice = settings.stall_after.as_secs_f64() / 6.0;
    let holdups = holdups(status, notice);
    let slowness =
        slowness(status, settings, notice).filter(|_| holdups.is_empty() && !status.brokers.lost);
    let (brokers, rest) =
        (brokers(status), [retention(status), slowness, silence(status, settings)]);
    brokers.into_iter().chain(holdups).chain(rest.into_iter().flatten()).collect()
}

fn brokers(Status { brokers, .. }: &Status) -> Option<Finding> {
    let which = Vec::from_iter(brokers.out_of_sync.iter().map(i32::to_string)).join(", ");
    let (problem, advice) = match (brokers.offline, brokers.under_replicated) {
        _ if brokers.lost => (
            "No broker answers".into(),
            "Check the cluster, and the network to it. Work resumes by itself.",
        ),
        (0, 0) => return None,
        (0, short) => (
            format!("Broker {which} is down or behind, so {short} partitions are short of a copy"),
            "Bring it back. Records flow meanwhile, but one more failure may stop them.",
        ),
        (offline, _) => (
            format!("{offline} partitions have no leader"),
            "Bring their brokers back. Their records wait meanwhile.",
        ),
    };
    Some(finding(Culprit::Broker, problem, advice))
}

/// What stops records outright. Of many partitions with one trouble, it names the first.
fn holdups(status: &Status, notice: f64) -> Vec<Finding> {
    let first_in = |state| status.partitions.iter().find(|it| it.state == state);
    let error_of = |it: &PartitionStatus| {
        it.blocked_by.as_ref().map_or_default(|by| format!(": {}", by.error))
    };
    if first_in(State::Stopped).is_some() {
        return vec![finding(
            Culprit::Consumer,
            "The group has no members".into(),
            "Start one, and see in its log why the last ended.",
        )];
    } else if let Some(down) = first_in(State::SinkDown) {
        let advice =
            "Mend the sink. Records wait, none is dead-lettered, and work resumes by itself.";
        return vec![finding(
            Culprit::Sink,
            format!("The sink takes no records{}", error_of(down)),
            advice,
        )];
    } else if let Some(rejecting) = first_in(State::Rejecting) {
        let advice = "If the records are bad, `weirline resume --allow N` permits N more dead letters. If the rules \
                      or the handler are, mend those.";
        return vec![finding(
            Culprit::Producer,
            format!("More records are rejected than applied{}", error_of(rejecting)),
            advice,
        )];
    }
    let stuck = |it: &PartitionStatus| {
        let by = it
            .blocked_by
            .as_ref()
            .filter(|by| by.seconds >= notice || it.state == State::Paused)?;
        let (topic, partition, offset) = (&it.topic, it.partition, by.offset);
        let problem = format!(
            "Offset {offset} has held {} back for {}: {}",
            name(it),
            long(by.seconds),
            by.error
        );
        let advice = format!(
            "To dead-letter it: weirline evict --topic {topic} --partition {partition} --offset {offset}"
        );
        Some(finding(Culprit::Record, problem, advice))
    };
    let mut found = Vec::from_iter(status.partitions.iter().filter_map(stuck).take(3));
    let unblocked =
        |state| status.partitions.iter().find(|it| it.state == state && it.blocked_by.is_none());
    found.extend(unblocked(State::Paused).map(|it| {
        finding(
            Culprit::Consumer,
            format!("An operator has paused {}", name(it)),
            "`weirline resume` ends that.",
        )
    }));
    found.extend(unblocked(State::Stalled).filter(|_| !status.brokers.lost && status.brokers.offline == 0).map(|it| {
        let advice = "Ask its member with `weirline status`, and read its log for failing fetches or commits.";
        finding(Culprit::Consumer, format!("{} has records to settle and does not move", name(it)), advice)
    }));
    found
}

fn slowness(status: &Status, settings: &Settings, notice: f64) -> Option<Finding> {
    let Status { flow, in_flight, concurrency, latency, .. } = status;
    if flow.lag_seconds < notice || flow.catch_up_seconds.is_some_and(|left| left < notice) {
        return None;
    }
    let outlook = flow
        .catch_up_seconds
        .map_or("never catches up".into(), |left| format!("catches up in {}", long(left)));
    let (arrivals, settled) = (flow.arrivals_per_second, flow.settled_per_second);
    let behind = format!(
        "It is {} behind, and with {arrivals:.0} a second in and {settled:.0} out it {outlook}",
        long(flow.lag_seconds)
    );
    let call = Duration::from_micros(latency.p50_us);
    let hot = status.partitions.iter().find_map(|it| Some((it, it.hot_key.as_ref()?)));
    let (culprit, cause, advice) = match (settings.policy.rate_limit, hot) {
        // From outside, nothing is known of the calls.
        _ if *concurrency == 0 => {
            (Culprit::Consumer, String::new(), "`weirline status` on a member says why.")
        }
        _ if in_flight * 4 >= concurrency * 3 => (
            Culprit::Sink,
            format!(": a call takes {call:.0?}, and {in_flight} of {concurrency} are in flight"),
            "Speed the sink up. If it has room, raise processing.concurrency or batch.max_records, or add members.",
        ),
        (Some(limit), _) => (
            Culprit::Consumer,
            format!(": the group is limited to {limit} a second"),
            "Raise processing.rate_limit.",
        ),
        (_, Some((at, key))) => (
            Culprit::Producer,
            format!(
                ": the key of {} offset {} has {} records waiting their turn",
                name(at),
                key.offset,
                key.waiting
            ),
            "One key's records run one at a time. Spread them over more keys, or use batches.",
        ),
        _ => (
            Culprit::Consumer,
            ": the sink is not kept busy".into(),
            "Add members, or give this one more CPU.",
        ),
    };
    Some(finding(culprit, behind + &cause, advice))
}

fn retention(Status { flow, .. }: &Status) -> Option<Finding> {
    let left = flow
        .retention_left_seconds
        .filter(|&left| left < RETENTION_MARGIN.min(flow.lag_seconds * 3.0))?;
    let problem = format!("Retention may delete unread records in {}", long(left));
    Some(finding(
        Culprit::Consumer,
        problem,
        "Raise the topic's retention.ms now, and then deal with the lag.",
    ))
}

fn silence(status: &Status, settings: &Settings) -> Option<Finding> {
    let silent = status
        .flow
        .silent_seconds
        .filter(|&silent| silent >= settings.stall_after.as_secs_f64())?;
    let is_clear = status.lag == 0 && !status.brokers.lost && status.brokers.offline == 0;
    let problem = format!("No record has arrived for {}, and all are settled", long(silent));
    is_clear
        .then(|| finding(Culprit::Producer, problem, "If records are due, look at the producer."))
}
