//! Running counts, so that an overview costs the same however many letters there are.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::database::{Connection, values};
use super::letters::Standing;
use crate::{Error, Recovery, Result, Selection, State, now};

/// A minute, an hour and a day.
const SPANS: [i64; 3] = [60_000, 3_600_000, 86_400_000];
const MOST_BUCKETS: i64 = 400;
const MOST_GROUPS: usize = 500;

/// What one transaction adds to the counts.
#[derive(Default)]
pub(super) struct Changes<'a> {
    causes: foldhash::HashMap<(State, &'a str, &'a str), i64>,
    minutes: foldhash::HashMap<(State, i64, &'a str), i64>,
}

impl<'a> Changes<'a> {
    pub(super) fn add(&mut self, letter: &'a Standing, count: i64) {
        let Standing { state, class, partner, failed_at, .. } = letter;
        let (partner, minute) =
            (partner.as_deref().unwrap_or_default(), failed_at.as_millisecond() / SPANS[0]);
        *self.causes.entry((*state, class, partner)).or_default() += count;
        *self.minutes.entry((*state, minute, class)).or_default() += count;
    }

    pub(super) fn write(self, tx: &Connection, group: &str) -> Result<()> {
        let causes = self.causes.iter().map(|(&(state, class, partner), &count)| {
            values![group, state.name(), class, partner, count]
        });
        tx.for_each(
            "INSERT INTO dead_letter_counts AS old SELECT $1, $2, $3, $4, $5 {from} WHERE $5 <> 0 \
             ON CONFLICT (consumer_group, state, error_class, partner_id) \
             DO UPDATE SET letters = old.letters + excluded.letters",
            causes,
        )?;
        let mut times = BTreeMap::<_, i64>::new();
        for (&(state, minute, class), count) in &self.minutes {
            for span in SPANS {
                *times.entry((state, span, minute * SPANS[0] / span * span, class)).or_default() +=
                    count;
            }
        }
        let times = times.into_iter().map(|((state, span, start, class), count)| {
            values![group, state.name(), span, start, class, count]
        });
        let add = "INSERT INTO dead_letter_times AS old SELECT $1, $2, $3, $4, $5, $6 {from} WHERE $6 <> 0 \
                   ON CONFLICT (consumer_group, state, span_ms, starts_ms, error_class) \
                   DO UPDATE SET letters = old.letters + excluded.letters";
        tx.for_each(add, times).map(drop)
    }
}

/// The states of `selection` that have a letter of its class and partner. To find nothing in the
/// others would take a walk over their indexes.
pub(crate) fn states_of(
    connection: &Connection,
    group: &str,
    selection: &Selection,
) -> Result<Vec<State>> {
    let mut parameters = values![group];
    let conditions = selection.causes("partner_id", &mut parameters);
    let query = format!(
        "SELECT DISTINCT state FROM dead_letter_counts WHERE consumer_group = $1 AND letters > 0{conditions}"
    );
    let rows = connection.query(&query, parameters)?;
    let (found, meant) =
        (rows.into_iter().filter_map(|mut row| row.text().parse().ok()), selection.states());
    Ok(found.filter(|state| meant.contains(state)).collect())
}

/// Dead letters of one state, sort of failure and partner.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Group {
    /// Their state.
    pub state: State,
    /// Their sort of failure.
    pub error_class: String,
    /// Their partner, if they have one.
    pub partner_id: Option<String>,
    /// How many there are.
    pub count: i64,
    /// When the oldest first failed, if they are pending.
    pub oldest: Option<Timestamp>,
    /// That one's error.
    pub error_message: Option<String>,
}

/// A group's dead letters at a glance.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// How many there are in each state.
    pub states: BTreeMap<State, i64>,
    /// The 500 largest groups of the states asked for, the largest first.
    pub groups: Vec<Group>,
    /// How many groups there are beyond those.
    pub more_groups: usize,
}

/// When the letters of one state first failed.
#[derive(Serialize)]
pub(crate) struct Timeline {
    span_ms: i64,
    /// Each with its start, its sort of failure and its count.
    buckets: Vec<(i64, String, i64)>,
}

impl Recovery {
    /// Counts the letters in every state, and groups those of `selection`, which can go by state,
    /// class and partner.
    pub fn summary(&self, selection: &Selection) -> Result<Summary> {
        if !selection.ids.is_empty() || selection.since.is_some() || selection.search.is_some() {
            return Err(Error::Refused(
                "a summary can be narrowed by state, class and partner alone".into(),
            ));
        }
        let states = selection.states();
        self.store.read(|connection| {
            let query = "SELECT state, error_class, partner_id, letters FROM dead_letter_counts \
                         WHERE consumer_group = $1 AND letters > 0";
            let mut summary = Summary { states: State::ALL.map(|state| (state, 0)).into(), ..Summary::default() };
            let mut causes = Vec::new();
            for mut row in connection.query(query, values![self.group()])? {
                let Ok(state) = row.text().parse::<State>() else { continue };
                let cause = (state, row.text(), row.text(), row.integer());
                *summary.states.entry(state).or_default() += cause.3;
                let is_meant = states.contains(&state) && selection.covers(&cause.1, &cause.2);
                causes.extend(is_meant.then_some(cause));
            }
            causes.sort_by_key(|cause| std::cmp::Reverse(cause.3));
            summary.more_groups = causes.len().saturating_sub(MOST_GROUPS);
            // The range, where an equality would do, keeps PostgreSQL to the index by cause.
            let oldest = format!(
                "SELECT $4 AS place, failed_at, error_message FROM dead_letters {} WHERE state = 'PENDING_REVIEW' AND \
                 coalesce(partner_id, '') = $1 AND error_class = $2 AND consumer_group BETWEEN $3 AND $3 \
                 ORDER BY consumer_group, failed_at LIMIT 1",
                connection.choose("INDEXED BY dead_letters_by_cause", "")
            );
            causes.truncate(MOST_GROUPS);
            let pending = causes.iter().zip(0i64..).filter(|(cause, _)| cause.0 == State::PendingReview);
            let asked = pending.map(|((_, class, partner, _), place)| values![partner, class, self.group(), place]);
            let rows = connection.for_each(&oldest, asked)?;
            for (state, error_class, partner, count) in causes {
                let (partner_id, (oldest, error_message)) = ((!partner.is_empty()).then_some(partner), Default::default());
                summary.groups.push(Group { state, error_class, partner_id, count, oldest, error_message });
            }
            for mut row in rows {
                let group = &mut summary.groups[row.integer() as usize];
                (group.oldest, group.error_message) = (Some(row.time()), row.maybe_text());
            }
            Ok(summary)
        })
    }

    /// In the finest steps that cover the time since the oldest.
    pub(crate) fn timeline(&self, state: State) -> Result<Timeline> {
        let query = "SELECT starts_ms, error_class, letters FROM dead_letter_times WHERE consumer_group = $1 \
                     AND state = $2 AND span_ms = $3 AND starts_ms >= $4 AND letters > 0 ORDER BY starts_ms";
        let mut timeline = Timeline { span_ms: 0, buckets: Vec::new() };
        for span_ms in SPANS.into_iter().rev() {
            let from = timeline.buckets.first().map_or(0, |bucket| bucket.0);
            if timeline.span_ms > 0 && now() - from > span_ms * MOST_BUCKETS {
                break;
            }
            let asked = values![self.group(), state.name(), span_ms, from];
            let rows = self.store.read(|connection| connection.query(query, asked))?;
            let buckets =
                rows.into_iter().map(|mut row| (row.integer(), row.text(), row.integer()));
            timeline = Timeline { span_ms, buckets: buckets.collect() };
        }
        Ok(timeline)
    }
}
