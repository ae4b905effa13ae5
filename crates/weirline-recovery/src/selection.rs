//! Finding dead letters: a page at a time, or all that an action is to apply to.

use std::time::{Duration, Instant};

use jiff::{Span, SpanRelativeTo, Timestamp};
use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};
use weirline::ReviewAction;
use weirline_rules::{Moment, read_moment};

use crate::store::database::{Connection, Value, values};
use crate::store::letters::{self, BATCH_LETTERS};
use crate::store::{counts, events};
use crate::{Error, Letter, Recovery, Result, State, Step, time};

/// A search reads letters, so a page of one ends after this long, to be continued.
const SEARCH_TIME: Duration = Duration::from_millis(80);
const LONGEST_SEARCH: usize = 1000;

/// Which dead letters are meant. They must meet every condition that is set.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// These, if any are named.
    pub ids: Vec<i64>,
    /// Those in these states. With none, those that are pending, or any that `ids` names.
    pub states: Vec<State>,
    /// Those whose latest failure is of this sort.
    pub class: Option<String>,
    /// Those of this partner. An empty id stands for none.
    pub partner: Option<String>,
    /// Those that first failed at this time or later.
    pub since: Option<Timestamp>,
    /// Those with this text, in any case, in their value, correction, key, headers or error.
    pub search: Option<String>,
}

/// The letters that a [`Selection`] found, in the order of their records.
#[derive(Clone, Debug)]
pub struct Selected {
    pub(crate) ids: Vec<i64>,
    /// Letters that are discarded or on their way are replayed only if their state was asked for.
    pub(crate) reopens: Option<State>,
    /// So too those that only follow a held key, if their class was.
    pub(crate) is_by_class: bool,
}

impl Selected {
    /// Their ids.
    pub fn ids(&self) -> &[i64] {
        &self.ids
    }
}

/// Where a page ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Cursor(Timestamp, i64);

/// Some dead letters, the newest first.
#[derive(Debug)]
#[non_exhaustive]
pub struct Page {
    /// Fewer than were asked for, or none, if a search is to be continued.
    pub letters: Vec<Letter>,
    /// Where the next page starts, if there may be one.
    pub next: Option<Cursor>,
}

/// Reads a time such as `2027-01-02T09:00:00Z`, a day in UTC, or how long ago, such as `2h`.
pub fn parse_time(text: &str) -> Result<Timestamp, String> {
    let text = text.trim();
    let ago =
        text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    match (ago, read_moment(text)) {
        (Ok(ago), _) => Timestamp::now().checked_sub(ago.abs()).map_err(|error| error.to_string()),
        (_, Ok(Moment::Instant(instant))) => Ok(instant),
        (_, Ok(Moment::Local(day))) if !text.contains(':') => {
            jiff::tz::Offset::UTC.to_timestamp(day).map_err(|error| error.to_string())
        }
        _ => Err(
            "expected how long ago, such as 2h or 7d, a day such as 2027-01-02, or a time with \
                  its offset, such as 2027-01-02T09:00:00Z"
                .into(),
        ),
    }
}

impl Selection {
    pub(crate) fn states(&self) -> Vec<State> {
        let by_default = |state| state == State::PendingReview || !self.ids.is_empty();
        let is_meant = |state: &State| {
            self.states.contains(state) || (self.states.is_empty() && by_default(*state))
        };
        State::ALL.into_iter().filter(is_meant).collect()
    }

    pub(crate) fn covers(&self, class: &str, partner: &str) -> bool {
        self.class.as_ref().is_none_or(|it| it == class)
            && self.partner.as_ref().is_none_or(|it| it == partner)
    }

    /// The conditions on class and partner, whose values join `parameters`.
    pub(crate) fn causes(&self, partner: &str, parameters: &mut Vec<Value>) -> String {
        let mut conditions = String::new();
        for (column, value) in [("error_class", &self.class), (partner, &self.partner)] {
            if let Some(value) = value {
                parameters.push(value.into());
                conditions += &format!(" AND {column} = ${}", parameters.len());
            }
        }
        conditions
    }

    fn pattern(&self) -> Result<Option<Regex>> {
        let Some(text) = self.search.as_deref().filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let pattern = RegexBuilder::new(&regex::escape(text)).case_insensitive(true).build().ok();
        let pattern = pattern.filter(|_| text.len() <= LONGEST_SEARCH).map(Some);
        pattern.ok_or_else(|| {
            Error::Refused(format!("a search can have {LONGEST_SEARCH} bytes at most"))
        })
    }

    /// The next letters that meet all but the search, each with its record's offset.
    fn candidates(
        &self,
        connection: &Connection,
        (group, states): (&str, &[State]),
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<Vec<(Cursor, i64)>> {
        let mut found = match self.ids.is_empty() {
            true => self.by_index(connection, (group, states), after, limit)?,
            false => self.by_id(connection, group)?,
        };
        found.retain(|(at, _)| after.is_none_or(|after| *at < after));
        found.sort_unstable_by(|a, b| b.cmp(a));
        found.dedup();
        found.truncate(limit);
        Ok(found)
    }

    fn by_id(&self, connection: &Connection, group: &str) -> Result<Vec<(Cursor, i64)>> {
        let (mut found, states) = (letters::with_ids(connection, group, &self.ids)?, self.states());
        let known = foldhash::HashSet::from_iter(found.iter().map(|letter| letter.id));
        if let Some(&unknown) = self.ids.iter().find(|id| !known.contains(id)) {
            return Err(Error::Unknown(unknown));
        }
        found.retain(|letter| {
            states.contains(&letter.state)
                && self.covers(&letter.class, letter.partner.as_deref().unwrap_or_default())
                && self.since.is_none_or(|since| letter.failed_at >= since)
        });
        Ok(found
            .iter()
            .map(|letter| (Cursor(letter.failed_at, letter.id), letter.origin.offset))
            .collect())
    }

    fn by_index(
        &self,
        connection: &Connection,
        (group, states): (&str, &[State]),
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<Vec<(Cursor, i64)>> {
        let Cursor(before, below) = after.unwrap_or(Cursor(time(i64::MAX), i64::MAX));
        let mut parameters =
            values![group, before, below, self.since.unwrap_or_default().max(time(0))];
        let conditions = self.causes("coalesce(partner_id, '')", &mut parameters);
        let mut found = Vec::new();
        for &state in states {
            let is_one_cause =
                self.class.is_some() && self.partner.is_some() && state == State::PendingReview;
            let index = if is_one_cause { "by_cause".into() } else { state.name().to_lowercase() };
            let query = format!(
                "SELECT failed_at, id, original_offset FROM dead_letters {} WHERE consumer_group = $1 \
                 AND (failed_at, id) < ($2, $3) AND failed_at >= $4{conditions} AND state = '{state}' \
                 ORDER BY failed_at DESC, id DESC LIMIT {limit}",
                connection.choose(format!("INDEXED BY dead_letters_{index}"), String::new()),
            );
            let rows = connection.query(&query, parameters.clone())?;
            found.extend(
                rows.into_iter().map(|mut row| (Cursor(row.time(), row.integer()), row.integer())),
            );
        }
        Ok(found)
    }
}

fn mentions(letter: &Letter, pattern: &Regex) -> bool {
    let Letter { record, correction, error_message, trace_id, partner_id, .. } = letter;
    let texts = [Some(error_message), trace_id.as_ref(), partner_id.as_ref()]
        .map(|text| text.map(String::as_bytes));
    let parts =
        [record.value(), correction.as_deref(), record.key(), Some(record.encoded_headers())];
    parts.into_iter().chain(texts).flatten().any(|part| pattern.is_match(part))
}

impl Recovery {
    /// Up to `limit` letters, the newest first. A page of large letters is cut short.
    pub fn page(&self, selection: &Selection, after: Option<Cursor>, limit: usize) -> Result<Page> {
        let (pattern, started) = (selection.pattern()?, Instant::now());
        let limit = limit.clamp(1, BATCH_LETTERS);
        let step = if pattern.is_some() { BATCH_LETTERS } else { limit + 1 };
        let mut page = Page { letters: Vec::new(), next: after };
        self.store.read(|connection| {
            let states = counts::states_of(connection, self.group(), selection)?;
            loop {
                let candidates =
                    selection.candidates(connection, (self.group(), &states), page.next, step)?;
                let ids = Vec::from_iter(candidates.iter().map(|(Cursor(_, id), _)| *id));
                let mut seen = 0;
                letters::load(connection, self.group(), &ids, |batch| {
                    for letter in batch {
                        if page.letters.len() < limit {
                            (seen, page.next) =
                                (seen + 1, Some(Cursor(letter.failed_at, letter.id)));
                            let is_wanted =
                                pattern.as_ref().is_none_or(|pattern| mentions(&letter, pattern));
                            page.letters.extend(is_wanted.then_some(letter));
                        }
                    }
                    Ok(false)
                })?;
                page.next.take_if(|_| seen == ids.len() && seen < step);
                if page.next.is_none() || seen < step || started.elapsed() >= SEARCH_TIME {
                    return Ok(());
                }
            }
        })?;
        Ok(page)
    }

    /// Every letter that `selection` means at this moment.
    pub fn select(&self, selection: &Selection) -> Result<Selected> {
        let (pattern, mut after, mut chosen) = (selection.pattern()?, None, Vec::new());
        let step = selection.ids.len().max(20_000);
        self.store.read(|connection| {
            let states = counts::states_of(connection, self.group(), selection)?;
            loop {
                let candidates =
                    selection.candidates(connection, (self.group(), &states), after, step)?;
                let Some(&(last, _)) = candidates.last() else { return Ok(()) };
                after = Some(last);
                let places = candidates.into_iter().map(|(Cursor(_, id), offset)| (offset, id));
                let Some(pattern) = &pattern else {
                    chosen.extend(places);
                    continue;
                };
                letters::load(
                    connection,
                    self.group(),
                    &Vec::from_iter(places.map(|(_, id)| id)),
                    |batch| {
                        let found = batch.iter().filter(|letter| mentions(letter, pattern));
                        chosen.extend(found.map(|letter| (letter.record.offset(), letter.id)));
                        Ok(true)
                    },
                )?;
            }
        })?;
        // This keeps each key's order, and gives all partitions work at once.
        chosen.sort_unstable();
        chosen.dedup();
        let reopens = if let [state] = selection.states[..] { Some(state) } else { None };
        Ok(Selected {
            ids: chosen.into_iter().map(|(_, id)| id).collect(),
            reopens,
            is_by_class: selection.class.is_some(),
        })
    }

    /// One letter, and its history from its first failure on.
    pub fn letter(&self, id: i64) -> Result<(Letter, Vec<Step>)> {
        self.store.read(|connection| {
            let (standing, letter) = letters::one(connection, self.group(), id)?;
            let mut events = events::of(connection, &standing)?;
            events.extend((standing.error_round == 0).then(|| standing.failure()));
            // Clocks differ, and the stages of a round do not.
            let stage = |action| match action {
                ReviewAction::Replayed => 0,
                ReviewAction::Failed | ReviewAction::Resolved | ReviewAction::Superseded => 1,
                ReviewAction::Edited | ReviewAction::Discarded => 2,
            };
            events.sort_by_key(|event| (event.round, stage(event.action), event.at));
            let steps = events.into_iter().map(|event| Step {
                at: time(event.at),
                action: event.action,
                round: event.round,
                who: event.who,
                why: event.why,
                class: event.class,
                forced: event.forced,
            });
            Ok((letter, steps.collect()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_people_type_it_and_a_local_one_is_refused() {
        let day: Timestamp = "2027-01-02T00:00:00Z".parse().unwrap();
        for text in ["2027-01-02", " 2027-01-02 01:00:00+01:00", "2027-01-02T00:00Z"] {
            assert_eq!(parse_time(text), Ok(day), "{text}");
        }
        assert_eq!(parse_time("2d").unwrap().duration_until(Timestamp::now()).as_hours(), 48);
        for text in ["2027-01-02 09:00", "01/02/2027", "5", ""] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
