//! What a group did with the load: the checker's verdict, latencies, and lag over time.

use std::fmt;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use weirline_testkit::{Checker, Place, Verdict};

use crate::clock::{self, Nanos};
use crate::lab::{Sent, Sighting};
use crate::member::Call;

const LAG_POINTS: u64 = 360;

/// Which records have to keep their order.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lanes {
    Key,
    Partition,
    None,
}

impl Lanes {
    pub(crate) fn of(self, partition: usize, sent: &Sent) -> Option<u32> {
        match self {
            Self::Key => Some(sent.key),
            Self::Partition => Some(partition as u32),
            Self::None => None,
        }
    }
}

pub(crate) struct History {
    pub(crate) calls: Vec<Call>,
    pub(crate) dead_letters: Vec<Sighting>,
    /// By partition, after the group has stopped.
    pub(crate) commits: Vec<usize>,
    pub(crate) lanes: Lanes,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Check {
    /// Records that were checked.
    pub(crate) records: usize,
    /// Committed, and neither applied nor dead-lettered.
    pub(crate) lost: usize,
    pub(crate) out_of_order: usize,
    pub(crate) repeated: usize,
    /// The first few that are lost or out of order.
    pub(crate) examples: Vec<String>,
}

impl Check {
    pub(crate) fn is_safe(&self) -> bool {
        self.lost + self.out_of_order == 0
    }
}

impl std::iter::Sum for Check {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            records: sum.records + it.records,
            lost: sum.lost + it.lost,
            out_of_order: sum.out_of_order + it.out_of_order,
            repeated: sum.repeated + it.repeated,
            examples: sum.examples.into_iter().chain(it.examples).take(5).collect(),
        })
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [records, lost, out_of_order, repeated] =
            [self.records, self.lost, self.out_of_order, self.repeated]
                .map(|count| indicatif::HumanCount(count as u64));
        write!(
            f,
            "of {records} records, {lost} lost, {out_of_order} out of order, {repeated} repeated"
        )?;
        self.examples.first().map_or(Ok(()), |first| write!(f, "; the first is {first}"))
    }
}

/// What became of one record.
#[derive(Clone, Copy)]
pub(crate) struct Fate {
    pub(crate) due: Nanos,
    pub(crate) is_bad: bool,
    pub(crate) called: Option<Nanos>,
    pub(crate) applied: Option<Nanos>,
    /// When it was last applied, if that was not the first time.
    pub(crate) repeated: Option<Nanos>,
    pub(crate) dead_lettered: Option<Nanos>,
}

impl Fate {
    pub(crate) fn settled(&self) -> Option<Nanos> {
        self.applied.into_iter().chain(self.dead_lettered).min()
    }
}

impl History {
    /// Partitions share no order, so each has a checker of its own, which bounds the memory.
    pub(crate) fn check(&self, sent: &[Vec<Sent>]) -> Check {
        let mut calls = vec![Vec::new(); sent.len()];
        self.calls.iter().for_each(|call| calls[call.partition as usize].push(call));
        let (calls, threads) =
            (&calls, std::thread::available_parallelism().map_or(1, usize::from));
        let share = |first| {
            (first..sent.len())
                .step_by(threads)
                .map(|at| self.check_partition(at, &sent[at], &calls[at]))
                .sum::<Check>()
        };
        std::thread::scope(|scope| {
            let all = Vec::from_iter((0..threads).map(|first| scope.spawn(move || share(first))));
            all.into_iter().map(|thread| thread.join().expect("the checker does not panic")).sum()
        })
    }

    fn check_partition(&self, partition: usize, sent: &[Sent], calls: &[&Call]) -> Check {
        let (checker, first) = (Checker::default(), Place::new("partition", partition as i32, 0));
        let place = |offset: usize| Place { offset: offset as i64, ..first.clone() };
        let letters =
            self.dead_letters.iter().filter(|it| it.partition == partition).map(|it| it.offset);
        letters.clone().for_each(|offset| checker.dead_letter(place(offset)));
        // A run may stop before the end, and has then made no promise about what it has not come to.
        let called = calls.iter().flat_map(|call| &call.offsets).map(|&offset| offset as usize);
        let records =
            called.chain(letters).max().map_or(0, |last| last + 1).max(self.commits[partition]);
        for (offset, record) in sent.iter().enumerate().take(records) {
            let lane = self.lanes.of(partition, record).map(u32::to_be_bytes);
            checker.expect(place(offset), lane.as_ref().map(|lane| &lane[..]));
        }
        let mut steps = Vec::from_iter(
            calls
                .iter()
                .enumerate()
                .flat_map(|(at, call)| [(call.began, true, at), (call.ended, false, at)]),
        );
        steps.sort_unstable();
        let mut open = Vec::from_iter(calls.iter().map(|_| None));
        for (_, _, at) in steps {
            match open[at].take() {
                None => {
                    open[at] = Some(
                        checker
                            .begin(calls[at].offsets.iter().map(|&offset| place(offset as usize))),
                    )
                }
                Some(call) if calls[at].is_applied => call.applied(),
                Some(call) => drop(call),
            }
        }
        let Verdict { mut lost, reordered, overlapped, stale, unexpected, repeats } =
            checker.verdict();
        lost.retain(|place| (place.offset as usize) < self.commits[partition]);
        let misplaced = [reordered, overlapped, stale, unexpected].concat();
        Check {
            records,
            lost: lost.len(),
            out_of_order: misplaced.len(),
            repeated: repeats,
            examples: lost
                .iter()
                .chain(&misplaced)
                .take(5)
                .map(|place| format!("{place:?}"))
                .collect(),
        }
    }

    pub(crate) fn fates(&self, sent: &[Vec<Sent>]) -> Vec<Fate> {
        let unknown = |&Sent { due, is_bad, .. }: &Sent| Fate {
            due,
            is_bad,
            called: None,
            applied: None,
            repeated: None,
            dead_lettered: None,
        };
        let mut fates =
            Vec::from_iter(sent.iter().map(|all| Vec::from_iter(all.iter().map(unknown))));
        let note = |first: &mut Option<Nanos>, at: Nanos| {
            *first = Some(first.map_or(at, |first| first.min(at)))
        };
        for call in &self.calls {
            for &offset in &call.offsets {
                let fate = &mut fates[call.partition as usize][offset as usize];
                note(&mut fate.called, call.began);
                if call.is_applied {
                    fate.repeated =
                        fate.applied.map(|first| first.max(call.ended)).max(fate.repeated);
                    note(&mut fate.applied, call.ended);
                }
            }
        }
        for letter in &self.dead_letters {
            note(&mut fates[letter.partition][letter.offset].dead_lettered, letter.at);
        }
        fates.into_iter().flatten().collect()
    }
}

/// From when each good record was due until it was settled. One that never was counts until `end`.
pub(crate) fn latency<'a>(fates: impl Iterator<Item = &'a Fate>, end: Nanos) -> Percentiles {
    let waits =
        fates.filter(|it| !it.is_bad).map(|it| it.settled().unwrap_or(end).saturating_sub(it.due));
    Times::from_iter(waits).percentiles()
}

/// Seconds from `start`, each with the records that were due and not settled by then.
pub(crate) fn lag(fates: &[Fate], start: Nanos, end: Nanos) -> Vec<(f64, f64)> {
    let step = (end - start) / LAG_POINTS + 1;
    let mut changes = vec![0i64; LAG_POINTS as usize + 2];
    for fate in fates {
        let point =
            |at: Nanos| (at.saturating_sub(start).div_ceil(step)).min(LAG_POINTS + 1) as usize;
        changes[point(fate.due)] += 1;
        changes[point(fate.settled().unwrap_or(Nanos::MAX))] -= 1;
    }
    let points = changes.into_iter().zip(0..=LAG_POINTS).scan(0, |lag, (change, point)| {
        *lag += change;
        Some(((clock::seconds(point * step) * 100.0).round() / 100.0, *lag as f64))
    });
    points.collect()
}

pub(crate) struct Times(Histogram<u64>);

/// In milliseconds.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(crate) struct Percentiles {
    pub(crate) p50: f64,
    pub(crate) p99: f64,
    pub(crate) p999: f64,
    pub(crate) max: f64,
    pub(crate) samples: u64,
}

impl Default for Times {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are allowed"))
    }
}

impl Times {
    pub(crate) fn add(&mut self, time: Nanos) {
        self.0 += time;
    }

    pub(crate) fn percentiles(&self) -> Percentiles {
        let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0]
            .map(|share| (self.0.value_at_quantile(share) / 1000) as f64 / 1e3);
        Percentiles { p50, p99, p999, max, samples: self.0.len() }
    }
}

impl FromIterator<Nanos> for Times {
    fn from_iter<I: IntoIterator<Item = Nanos>>(all: I) -> Self {
        let mut times = Self::default();
        all.into_iter().for_each(|time| times.add(time));
        times
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn sent(keys: impl IntoIterator<Item = u32>) -> Vec<Vec<Sent>> {
        vec![
            keys.into_iter().map(|key| Sent { key, is_bad: false, due: 0, log_bytes: 0 }).collect(),
        ]
    }

    /// Each call is its offset, its beginning and its end.
    pub(crate) fn history(
        calls: impl IntoIterator<Item = (u32, Nanos, Nanos)>,
        commit: usize,
    ) -> History {
        let call = |(offset, began, ended)| Call {
            began,
            ended,
            is_applied: true,
            partition: 0,
            offsets: [offset].into_iter().collect(),
        };
        History {
            calls: calls.into_iter().map(call).collect(),
            dead_letters: Vec::new(),
            commits: vec![commit],
            lanes: Lanes::Key,
        }
    }

    #[test]
    fn a_run_that_stops_early_is_safe_and_a_commit_past_a_hole_or_a_passed_record_is_not() {
        let check = |calls: &[_], commit| {
            let found = history(calls.iter().copied(), commit).check(&sent([7, 8, 7, 8]));
            (found.lost, found.out_of_order, found.repeated)
        };
        assert_eq!(check(&[(0, 1, 2), (2, 2, 3)], 1), (0, 0, 0));
        assert_eq!(check(&[(0, 1, 2), (2, 2, 3)], 3), (1, 0, 0));
        assert_eq!(check(&[(0, 1, 2), (3, 2, 3)], 1), (0, 1, 0));
        assert_eq!(check(&[(0, 1, 4), (2, 3, 5)], 1), (0, 2, 0));
        assert_eq!(check(&[(0, 1, 2), (0, 3, 4)], 1), (0, 0, 1));
    }

    #[test]
    fn a_record_that_is_never_settled_counts_in_the_latency_and_the_lag() {
        let fates = history([(0, 0, clock::SECOND)], 1).fates(&sent([1, 2]));
        let (times, lag) =
            (latency(fates.iter(), 8 * clock::SECOND), lag(&fates, 0, 8 * clock::SECOND));
        assert_eq!([times.p50, times.max].map(|ms| (ms / 1e3).round()), [1.0, 8.0]);
        assert_eq!([lag[1].1, lag[lag.len() - 1].1], [2.0, 1.0]);
    }
}
