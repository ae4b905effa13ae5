//! Judges a history of calls for loss, order, overlap and repeats.

use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

/// Where a record is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    /// Its topic.
    pub topic: Arc<str>,
    /// Its partition.
    pub partition: i32,
    /// Its offset.
    pub offset: i64,
}

impl Place {
    /// The place with these coordinates.
    pub fn new(topic: &str, partition: i32, offset: i64) -> Self {
        Self { topic: topic.into(), partition, offset }
    }
}

impl fmt::Debug for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]@{}", self.topic, self.partition, self.offset)
    }
}

/// What went wrong in a history. Each list names the records concerned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// Neither applied nor dead-lettered.
    pub lost: Vec<Place>,
    /// Started before the record ahead of it was applied, or before that one's last attempt if it
    /// was dead-lettered.
    pub reordered: Vec<Place>,
    /// Started while another call had a record of its key.
    pub overlapped: Vec<Place>,
    /// Applied again, and last, after later records of its key: the sink is left with old state.
    pub stale: Vec<Place>,
    /// Handled, and never expected.
    pub unexpected: Vec<Place>,
    /// Applications and dead letters beyond the first of each record.
    pub repeats: usize,
}

impl Verdict {
    /// Whether nothing is wrong but repeats.
    pub fn is_safe(&self) -> bool {
        *self == Self { repeats: self.repeats, ..Self::default() }
    }

    /// Whether nothing is wrong at all.
    pub fn is_perfect(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, places) in [
            ("lost", &self.lost),
            ("out of order", &self.reordered),
            ("overlapping", &self.overlapped),
            ("stale", &self.stale),
            ("unexpected", &self.unexpected),
        ] {
            write!(f, "{} {what}", places.len())?;
            if !places.is_empty() {
                write!(f, " {:?}", &places[..places.len().min(5)])?;
            }
            f.write_str(", ")?;
        }
        write!(f, "{} repeated", self.repeats)
    }
}

/// Steps are numbered from 1, in the order in which the checker hears of them.
#[derive(Default)]
struct Tally {
    key: Option<Vec<u8>>,
    expected: bool,
    /// The steps at which each of its calls began and ended.
    calls: Vec<(u64, u64)>,
    /// The steps at which it was applied.
    applied: Vec<u64>,
    dead_letters: usize,
}

#[derive(Default)]
struct History {
    steps: u64,
    records: HashMap<Place, Tally>,
    applied: usize,
}

/// Collects what was produced and what was done with it, in any order and from any thread.
#[derive(Clone, Default)]
pub struct Checker(Arc<Mutex<History>>);

/// A call in flight. Dropping it ends it without effect.
#[must_use]
pub struct Call {
    checker: Checker,
    places: Vec<Place>,
    began: u64,
    applied: bool,
}

impl Checker {
    /// Notes a record that must be handled, in order with the others of `key` in its partition.
    pub fn expect(&self, place: Place, key: Option<&[u8]>) {
        let mut history = self.0.lock();
        let tally = history.records.entry(place).or_default();
        (tally.key, tally.expected) = (key.map(Vec::from), true);
    }

    /// Notes the start of a call, on one record or a batch.
    pub fn begin(&self, places: impl IntoIterator<Item = Place>) -> Call {
        let mut history = self.0.lock();
        history.steps += 1;
        let places = places.into_iter().collect();
        Call { checker: self.clone(), places, began: history.steps, applied: false }
    }

    /// Notes a copy of a record in the dead-letter topic. When it got there does not matter.
    pub fn dead_letter(&self, place: Place) {
        self.0.lock().records.entry(place).or_default().dead_letters += 1;
    }

    /// How many different records have been applied.
    pub fn applied(&self) -> usize {
        self.0.lock().applied
    }

    /// Whether a record has been applied or dead-lettered.
    pub fn is_settled(&self, place: &Place) -> bool {
        self.0.lock().records.get(place).is_some_and(|tally| tally.outcomes() > 0)
    }

    /// Judges the calls that have ended.
    pub fn verdict(&self) -> Verdict {
        let history = self.0.lock();
        let mut records: Vec<_> = history.records.iter().collect();
        records.sort_unstable_by_key(|(place, tally)| {
            (&place.topic, place.partition, &tally.key, place.offset)
        });
        let mut verdict = Verdict::default();
        for &(place, tally) in &records {
            verdict.repeats += tally.outcomes().saturating_sub(1);
            verdict.lost.extend((tally.expected && tally.outcomes() == 0).then(|| place.clone()));
            verdict.unexpected.extend((!tally.expected).then(|| place.clone()));
        }
        let same_lane = |(a, x): &(&Place, &Tally), (b, y): &(&Place, &Tally)| {
            (&a.topic, a.partition, &x.key) == (&b.topic, b.partition, &y.key) && x.key.is_some()
        };
        records.chunk_by(same_lane).for_each(|lane| judge_lane(lane, &mut verdict));
        verdict
    }
}

impl Tally {
    fn outcomes(&self) -> usize {
        self.applied.len() + self.dead_letters
    }

    /// Whether the next record of its key could begin at `step`.
    fn lets_pass(&self, step: u64) -> bool {
        let same_call = self.calls.iter().any(|&(began, _)| began == step);
        let applied = self.applied.first().is_some_and(|&at| at < step);
        // One with a second outcome was delivered again, so its later calls prove nothing.
        let tried_later = self.outcomes() == 1 && self.calls.iter().any(|&(began, _)| began > step);
        same_call || applied || (self.dead_letters > 0 && !tried_later)
    }
}

fn judge_lane(lane: &[(&Place, &Tally)], verdict: &mut Verdict) {
    for pair in lane.windows(2) {
        let ((_, ahead), (place, tally)) = (pair[0], pair[1]);
        if tally.calls.iter().any(|&(began, _)| !ahead.lets_pass(began)) {
            verdict.reordered.push(place.clone());
        }
    }
    let calls =
        lane.iter().flat_map(|(place, tally)| tally.calls.iter().map(move |call| (*call, *place)));
    let mut calls: Vec<_> = calls.collect();
    calls.sort_unstable();
    calls.dedup_by_key(|(call, _)| *call);
    let mut busy_until = 0;
    for ((began, ended), place) in calls {
        verdict.overlapped.extend((began < busy_until).then(|| place.clone()));
        busy_until = busy_until.max(ended);
    }
    let applied = || lane.iter().filter(|(_, tally)| !tally.applied.is_empty());
    if let Some((last, tally)) = applied().max_by_key(|(_, tally)| tally.applied.last())
        && tally.outcomes() > 1
        && applied().any(|(place, later)| place.offset > last.offset && later.dead_letters == 0)
    {
        verdict.stale.push((*last).clone());
    }
}

impl Call {
    /// Ends the call with all its records applied.
    pub fn applied(mut self) {
        self.applied = true;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let history = &mut *self.checker.0.lock();
        history.steps += 1;
        for place in self.places.drain(..) {
            let tally = history.records.entry(place).or_default();
            tally.calls.push((self.began, history.steps));
            if self.applied {
                history.applied += usize::from(tally.applied.is_empty());
                tally.applied.push(history.steps);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: i64) -> Place {
        Place::new("t", 0, offset)
    }

    /// Offsets 0 to 2 share a key. `2` applies a record, `2!` fails it, and `2x` dead-letters it.
    fn judge(story: &str) -> Verdict {
        let checker = Checker::default();
        (0..3).for_each(|offset| checker.expect(at(offset), Some(b"k")));
        for step in story.split(' ') {
            let places =
                step.chars().filter_map(|c| c.to_digit(10)).map(|offset| at(offset.into()));
            match step.chars().last() {
                Some('!') => drop(checker.begin(places)),
                Some('x') => places.for_each(|place| checker.dead_letter(place)),
                _ => checker.begin(places).applied(),
            }
        }
        checker.verdict()
    }

    #[test]
    fn retries_batches_and_dead_letters_in_order_are_perfect() {
        for story in ["0 1 2", "0! 0 1! 1! 1 2", "012", "012! 01! 0 1! 2 1x", "1 2 0x"] {
            assert!(judge(story).is_perfect(), "{story}: {}", judge(story));
        }
    }

    #[test]
    fn it_catches_loss() {
        assert_eq!(judge("0 1 2!"), Verdict { lost: vec![at(2)], ..Verdict::default() });
    }

    #[test]
    fn it_catches_reordering() {
        for story in ["0 2 1", "0 1! 2 1", "0 2! 1 2", "0 1! 2 1! 1x"] {
            assert_eq!(
                judge(story),
                Verdict { reordered: vec![at(2)], ..Verdict::default() },
                "{story}"
            );
        }
    }

    #[test]
    fn it_catches_overlap() {
        let checker = Checker::default();
        checker.expect(at(0), Some(b"k"));
        let hung = checker.begin([at(0)]);
        checker.begin([at(0)]).applied();
        drop(hung);
        assert_eq!(checker.verdict(), Verdict { overlapped: vec![at(0)], ..Verdict::default() });
    }

    #[test]
    fn it_counts_repeats_and_catches_one_that_leaves_old_state() {
        assert_eq!(judge("0 1 2 1 2"), Verdict { repeats: 2, ..Verdict::default() });
        assert_eq!(judge("0 1! 1x 2 1! 1x 2"), Verdict { repeats: 2, ..Verdict::default() });
        assert_eq!(
            judge("0 1 2 1"),
            Verdict { repeats: 1, stale: vec![at(1)], ..Verdict::default() }
        );
    }

    #[test]
    fn it_catches_a_record_that_was_never_produced() {
        assert_eq!(judge("0 1 2 7").unexpected, [at(7)]);
    }
}
