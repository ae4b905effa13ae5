//! Follows the brokers and the logs over time, for the status from inside a group or outside it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::consumer::Consumer as _;

use super::{Consumer, TopicPartition, offsets, raw};
use crate::settings::Settings;
use crate::time::now_ms;

/// Rates are taken over this long.
const TREND: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(2);
const MEMBERS_INTERVAL: Duration = Duration::from_secs(5);
/// They bring a record's age to within 0.3%.
const HALVINGS: usize = 13;

/// Where a group stands in one partition.
pub(crate) struct Place {
    pub(crate) name: TopicPartition,
    /// Every record below it is settled.
    pub(crate) position: i64,
    pub(crate) end: i64,
    /// The timestamp of the record at `position`, if it is at hand.
    pub(crate) timestamp: Option<i64>,
}

/// A partition's copies.
#[derive(Clone, Copy, Default)]
pub(crate) struct Copies {
    pub(crate) has_leader: bool,
    pub(crate) all: usize,
    pub(crate) in_sync: usize,
}

/// What is known of one partition's records. Times are in milliseconds since 1970.
#[derive(Clone, Copy, Default)]
pub(crate) struct Flow {
    pub(crate) arrivals_per_second: f64,
    pub(crate) settled_per_second: f64,
    /// All that had arrived a survey ago is settled.
    pub(crate) keeps_up: bool,
    pub(crate) oldest_unsettled_at: Option<i64>,
    pub(crate) newest_at: Option<i64>,
    /// For how long its position has been seen to stand still.
    pub(crate) still_for: Duration,
}

/// What the brokers last said.
#[derive(Clone, Default)]
pub(crate) struct Survey {
    pub(crate) answered_at: Option<Instant>,
    /// Every partition of the topics in use.
    pub(crate) copies: BTreeMap<TopicPartition, Copies>,
    /// Brokers that have a copy which is not in sync.
    pub(crate) lagging_brokers: BTreeSet<i32>,
    pub(crate) flows: BTreeMap<TopicPartition, Flow>,
    pub(crate) members: Option<usize>,
    pub(crate) retention: BTreeMap<String, Duration>,
}

impl Survey {
    /// One partition without a leader fails a request for all, so those are left out.
    pub(crate) fn bounds(
        &self,
        consumer: &Consumer,
        mut names: Vec<TopicPartition>,
        which: Offset,
    ) -> BTreeMap<TopicPartition, i64> {
        names.retain(|name| self.has_leader(name));
        let found = offsets::bounds(consumer, &names, which, PATIENCE / 2).unwrap_or_default();
        names.into_iter().zip(found).collect()
    }

    pub(crate) fn has_leader(&self, name: &TopicPartition) -> bool {
        self.copies.get(name).is_none_or(|copies| copies.has_leader)
    }
}

#[derive(Default)]
struct Trend {
    /// Each with its position and end.
    samples: VecDeque<(Instant, i64, i64)>,
    flow: Flow,
    /// The offsets whose timestamps have been searched for: the position, and the newest.
    searched: [Option<i64>; 2],
}

#[derive(Default)]
pub(crate) struct Watch {
    pub(crate) survey: Survey,
    trends: BTreeMap<TopicPartition, Trend>,
    counted_at: Option<Instant>,
    coordinator: i32,
}

/// Every request blocks. What the brokers do not answer stays as it was.
impl Watch {
    pub(crate) fn look_at_brokers<'a>(
        &mut self,
        consumer: &Consumer,
        settings: &Settings,
        topics: impl IntoIterator<Item = &'a str>,
    ) {
        let (mut copies, mut lagging, mut brokers) = (BTreeMap::new(), BTreeSet::new(), Vec::new());
        for topic in topics {
            let Ok(found) = consumer.fetch_metadata(Some(topic), PATIENCE) else { return };
            let topic: std::sync::Arc<str> = topic.into();
            brokers = found.brokers().iter().map(|broker| broker.id()).collect();
            for it in found.topics().iter().flat_map(|topic| topic.partitions()) {
                lagging.extend(it.replicas().iter().filter(|broker| !it.isr().contains(broker)));
                let found = Copies {
                    has_leader: it.leader() >= 0,
                    all: it.replicas().len(),
                    in_sync: it.isr().len(),
                };
                copies.insert(TopicPartition { topic: topic.clone(), partition: it.id() }, found);
            }
        }
        let survey = &mut self.survey;
        (survey.answered_at, survey.copies, survey.lagging_brokers) =
            (Some(Instant::now()), copies, lagging);
        if self.counted_at.is_none_or(|at| at.elapsed() >= MEMBERS_INTERVAL) {
            self.counted_at = Some(Instant::now());
            self.survey.members = self.count_members(consumer, &settings.group, brokers);
        }
    }

    /// Tries the brokers in turn. Left to find the coordinator itself, librdkafka aborts the process
    /// if that takes longer than the request may.
    fn count_members(
        &mut self,
        consumer: &Consumer,
        group: &str,
        mut brokers: Vec<i32>,
    ) -> Option<usize> {
        brokers.sort_by_key(|&broker| broker != self.coordinator);
        brokers.into_iter().find_map(|broker| {
            let members = raw::members(consumer, group, broker, PATIENCE).ok()?;
            self.coordinator = broker;
            Some(members)
        })
    }

    pub(crate) fn follow(&mut self, consumer: &Consumer, places: &[Place]) {
        let (now, mut before) = (Instant::now(), std::mem::take(&mut self.trends));
        for place in places {
            let mut trend = before.remove(&place.name).unwrap_or_default();
            trend.add(place, now);
            self.trends.insert(place.name.clone(), trend);
        }
        self.search(consumer, places, 0, |place, flow| {
            (!flow.keeps_up && flow.oldest_unsettled_at.is_none()).then_some(place.position)
        });
        self.search(consumer, places, 1, |place, flow| {
            flow.newest_at.is_none().then_some(place.end - 1)
        });
        self.survey.flows =
            self.trends.iter().map(|(name, trend)| (name.clone(), trend.flow)).collect();
    }

    fn search(
        &mut self,
        consumer: &Consumer,
        places: &[Place],
        which: usize,
        wanted: impl Fn(&Place, &Flow) -> Option<i64>,
    ) {
        let asked = |place: &Place| {
            let trend = &self.trends[&place.name];
            let offset = wanted(place, &trend.flow)
                .filter(|&offset| offset >= 0 && trend.searched[which] != Some(offset));
            Some((place.name.clone(), offset.filter(|_| self.survey.has_leader(&place.name))?))
        };
        let (names, offsets): (Vec<_>, Vec<_>) = places.iter().filter_map(asked).unzip();
        for ((name, offset), found) in names
            .iter()
            .zip(&offsets)
            .zip(timestamps(consumer, &names, &offsets).unwrap_or_default())
        {
            let Trend { flow, searched, .. } =
                self.trends.get_mut(name).expect("it was just added");
            searched[which] = Some(*offset);
            *[&mut flow.oldest_unsettled_at, &mut flow.newest_at][which] = found;
        }
    }
}

impl Trend {
    fn add(&mut self, &Place { position, end, timestamp, .. }: &Place, now: Instant) {
        let flow = &mut self.flow;
        flow.keeps_up = position >= end;
        if let Some(&(then, old_position, old_end)) = self.samples.back() {
            flow.keeps_up |= position >= old_end;
            flow.newest_at = (end > old_end).then(now_ms).or(flow.newest_at);
            let is_still = position == old_position && !flow.keeps_up;
            flow.still_for = if is_still { flow.still_for + (now - then) } else { Duration::ZERO };
            flow.oldest_unsettled_at.take_if(|_| position != old_position);
        }
        flow.oldest_unsettled_at =
            timestamp.or(flow.oldest_unsettled_at).filter(|_| position < end);
        self.samples.push_back((now, position, end));
        while self.samples.len() > 2
            && self.samples.pop_front_if(|(then, ..)| now > *then + TREND).is_some()
        {}
        let (then, old_position, old_end) = self.samples[0];
        let rate = |gain: i64| {
            if then < now { gain.max(0) as f64 / (now - then).as_secs_f64() } else { 0.0 }
        };
        (flow.arrivals_per_second, flow.settled_per_second) =
            (rate(end - old_end), rate(position - old_position));
    }
}

/// The timestamps of the records at `offsets`, found by halving. That takes a few small requests for
/// all partitions, no fetch and no right to read.
fn timestamps(
    consumer: &Consumer,
    names: &[TopicPartition],
    offsets: &[i64],
) -> Option<Vec<Option<i64>>> {
    let now = now_ms();
    let at = |log_of_age: f64| now - log_of_age.exp() as i64;
    let mut searches = vec![(100f64.ln(), (now as f64).ln(), None); names.len()];
    for _ in (0..HALVINGS).filter(|_| !names.is_empty()) {
        let times = Vec::from_iter(searches.iter().map(|(young, old, _)| at((young + old) / 2.0)));
        let firsts = offsets::at_times(consumer, names, &times, PATIENCE).ok()?;
        for (((young, old, found), first), offset) in searches.iter_mut().zip(firsts).zip(offsets) {
            let middle = (*young + *old) / 2.0;
            match first.is_some_and(|first| first <= *offset) {
                true => (*old, *found) = (middle, Some(at(middle))),
                false => *young = middle,
            }
        }
    }
    Some(searches.into_iter().map(|(.., found)| found).collect())
}
