//! The rate that a cell can keep up, and what limits it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::clock::{self, Nanos, SECOND};
use crate::history::{History, Lanes};
use crate::lab::{Lab, Sent};
use crate::member::Call;

/// The shares of the work between which the rate is taken, after the warm-up and before the tail.
const STEADY: [f64; 2] = [0.15, 0.9];
const SLICES: u64 = 5;
const LEAST_NOISE: f64 = 0.01;
/// Something that is in use this much of the time is the limit.
const BUSY: f64 = 0.85;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Limit {
    Sink,
    Cpu,
    /// One key's records, or one partition's under that ordering, run one call after another.
    Order,
    /// Too few records may run at once to fill the calls.
    Keys,
    Fetching,
    /// The backlog ran out too soon.
    Backlog,
    /// The tool took the CPU that the engine needed.
    Tool,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sink => "the sink",
            Self::Cpu => "CPU",
            Self::Order => "order",
            Self::Keys => "too few keys",
            Self::Fetching => "fetching",
            Self::Backlog => "the backlog",
            Self::Tool => "this tool",
        })
    }
}

#[derive(Default)]
pub(super) struct Flow {
    pub(super) rate: f64,
    /// Twice the standard error of the slices' rates, as a share.
    pub(super) noise: f64,
    /// From the first call to the last.
    pub(super) overall_rate: f64,
    pub(super) mean_batch: f64,
    calls_in_flight: f64,
    is_bound_by_order: bool,
    /// The backlog was used up within this long.
    drained_in: Option<Nanos>,
}

/// The mean over a window of `weight` spread evenly over each call, so that calls which end in
/// waves count the same wherever the window's edges fall.
fn mean(calls: &[&Call], [from, to]: [Nanos; 2], weight: impl Fn(&Call) -> f64) -> f64 {
    let share = |call: &&Call| {
        let inside = call.ended.min(to).saturating_sub(call.began.max(from));
        weight(call) * inside as f64 / (call.ended - call.began) as f64
    };
    calls.iter().map(share).sum::<f64>() / clock::seconds(to - from)
}

pub(super) fn measure(history: &History, sent: &[Vec<Sent>]) -> Flow {
    let (all, records) = (Vec::from_iter(&history.calls), |call: &Call| call.offsets.len() as f64);
    let mut applied = Vec::from_iter(history.calls.iter().filter(|call| call.is_applied));
    applied.sort_by_key(|call| call.ended);
    let (Some(first), Some(last)) = (all.iter().map(|call| call.began).min(), applied.last())
    else {
        return Flow::default();
    };
    let (total, whole) =
        (applied.iter().map(|call| records(call)).sum::<f64>(), [first, last.ended]);
    let reached = |share: f64| {
        let mut done = 0.0;
        applied
            .iter()
            .find(|call| (done += records(call), done >= share * total).1)
            .unwrap_or(last)
            .ended
    };
    let [from, to] = Some(STEADY.map(reached))
        .filter(|[from, to]| to - from > (whole[1] - first) / 10 + SLICES)
        .unwrap_or(whole);
    let step = ((to - from) / SLICES).max(1);
    let slices = Vec::from_iter(
        (0..SLICES).map(|at| mean(&applied, [from + at * step, from + (at + 1) * step], records)),
    );
    let rate = slices.iter().sum::<f64>() / SLICES as f64;
    let variance =
        slices.iter().map(|slice| (slice - rate).powi(2)).sum::<f64>() / (SLICES - 1) as f64;
    let by_order =
        rate_of_the_busiest_lane(history, sent, whole).filter(|&by_order| by_order < rate * 1.1);
    let backlog: usize = sent.iter().map(Vec::len).sum();
    Flow {
        rate: by_order.map_or(rate, |by_order| by_order.min(rate)),
        noise: (2.0 * (variance / SLICES as f64).sqrt() / rate).max(LEAST_NOISE),
        overall_rate: mean(&applied, whole, records),
        mean_batch: total / applied.len() as f64,
        calls_in_flight: mean(&all, [from, to], |call| clock::seconds(call.ended - call.began)),
        is_bound_by_order: by_order.is_some(),
        drained_in: (total >= backlog as f64).then_some(whole[1] - first),
    }
}

/// On a backlog, other keys race ahead of a hot one, and that cannot last. So if the largest lane
/// was always in a call, this gives the rate of the whole load at which it would just keep up.
fn rate_of_the_busiest_lane(
    history: &History,
    sent: &[Vec<Sent>],
    whole: [Nanos; 2],
) -> Option<f64> {
    let (mut sizes, lanes) = (BTreeMap::<u32, usize>::new(), history.lanes);
    for (partition, all) in sent.iter().enumerate().filter(|_| lanes != Lanes::None) {
        all.iter()
            .filter_map(|it| lanes.of(partition, it))
            .for_each(|lane| *sizes.entry(lane).or_default() += 1);
    }
    let (&lane, &size) = sizes.iter().max_by_key(|(_, size)| **size)?;
    let own = |call: &Call| {
        let (partition, offsets) = (call.partition as usize, call.offsets.iter());
        offsets
            .filter(|&&offset| lanes.of(partition, &sent[partition][offset as usize]) == Some(lane))
            .count() as f64
    };
    let calls = Vec::from_iter(history.calls.iter().filter(|call| own(call) > 0.0));
    let is_busy = mean(&calls, whole, |call| clock::seconds(call.ended - call.began)) >= BUSY;
    let rate = mean(&calls, whole, |call| own(call) * f64::from(call.is_applied));
    is_busy.then(|| rate * sizes.values().sum::<usize>() as f64 / size as f64)
}

impl Flow {
    /// `cores` are those that the engine and the tool kept busy.
    pub(super) fn limit(
        &self,
        lab: &Lab,
        (batch, concurrency): (u32, u32),
        top_rate: Option<f64>,
        cores: [f64; 2],
    ) -> Limit {
        let (batch, concurrency) = (f64::from(batch), f64::from(concurrency));
        let machine = std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64);
        // The scheduler and the poll loop each take one core at most.
        let lacks_cpu = cores[0] + cores[1] >= (machine * 0.6).min(2.0);
        let calls_are_full =
            self.calls_in_flight >= BUSY * concurrency && self.mean_batch >= BUSY * batch;
        match () {
            () if top_rate.is_some_and(|top| self.rate >= BUSY * top) => Limit::Sink,
            () if self.drained_in.is_some_and(|time| time < SECOND / 2) => Limit::Backlog,
            () if self.is_bound_by_order => Limit::Order,
            () if lacks_cpu && cores[1] > cores[0] / 2.0 => Limit::Tool,
            () if lacks_cpu => Limit::Cpu,
            () if calls_are_full => Limit::Sink,
            () if batch * concurrency * 4.0 > f64::from(lab.load.keys) => Limit::Keys,
            () if self.calls_in_flight >= BUSY * concurrency
                || top_rate.is_none() && lab.model.is_none() =>
            {
                Limit::Sink
            }
            () => Limit::Fetching,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::MILLISECOND;
    use crate::history::tests::{history, sent};

    const CALL: Nanos = 10 * MILLISECOND;

    #[test]
    fn a_few_waves_of_calls_give_their_true_rate() {
        let calls =
            (0..700).map(|n| (n, Nanos::from(n / 100) * CALL, Nanos::from(n / 100 + 1) * CALL));
        let flow = measure(&history(calls, 0), &sent(0..5000));
        assert_eq!(
            (flow.rate.round(), flow.calls_in_flight.round(), flow.noise),
            (10_000.0, 100.0, LEAST_NOISE)
        );
        assert!(!flow.is_bound_by_order);
    }

    #[test]
    fn a_key_with_half_the_load_limits_it_to_twice_its_own_rate() {
        let hot = (0..100).map(|n| (2 * n, Nanos::from(n) * CALL, Nanos::from(n + 1) * CALL));
        let cold = (0..5000)
            .map(|n| (2 * n + 1, Nanos::from(n / 50) * CALL, Nanos::from(n / 50 + 1) * CALL));
        let flow = measure(&history(hot.chain(cold), 0), &sent((0..10_000).map(|n| n % 2 * n)));
        assert_eq!((flow.rate.round(), flow.is_bound_by_order), (200.0, true));
    }
}
