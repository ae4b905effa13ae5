//! Finds the rows of a COPY that break a constraint, which saves halving their batch.
//!
//! The server stops at the first. So the search goes on past it, in transactions that are rolled
//! back. It only names suspects: the engine dead-letters none that does not then fail alone.

use std::time::{Duration, Instant};

use tokio_postgres::{Client, Error};
use weirline::Record;

use super::copy::CopyRows;
use crate::sql::table::Table;

/// Suspects that are not found in this time are found when the rest of the batch is tried.
const LONGEST_SEARCH: Duration = Duration::from_secs(1);
const SHORTEST_STRETCH: usize = 32;

/// The place among a COPY's rows of the one that broke a constraint. A trigger's refusal has none,
/// as it may rest on other rows.
fn refused_row(error: &Error) -> Option<usize> {
    let error = error.as_db_error().filter(|it| it.code().code().starts_with("23"))?;
    let (_, line) = error.where_()?.strip_prefix("COPY ")?.rsplit_once(", line ")?;
    line.parse::<usize>().ok()?.checked_sub(1)
}

/// Gives positions in `records`, whose chosen ones have met `error`. The connection is left in a
/// transaction that must be rolled back.
pub(super) async fn find(
    client: &Client,
    table: &Table,
    records: &[Record],
    chosen: &[bool],
    error: &Error,
) -> Vec<usize> {
    let is_row = |&at: &usize| chosen[at] && records[at].value().is_some();
    let rows = Vec::from_iter((0..records.len()).filter(is_row));
    let mut search = Search { client, table, records, suspects: Vec::new() };
    if let Some(first) = refused_row(error).filter(|_| rows.len() > 1) {
        search.go_on_from(&rows, first).await;
    }
    search.suspects
}

struct Search<'a> {
    client: &'a Client,
    table: &'a Table,
    records: &'a [Record],
    suspects: Vec<usize>,
}

impl Search<'_> {
    /// Gives nothing if it has to end early.
    async fn go_on_from(&mut self, rows: &[usize], first: usize) -> Option<()> {
        let until = Instant::now() + LONGEST_SEARCH.min(self.table.options.timeout / 4);
        let (mut from, mut refused) = (0, Some(first));
        let mut stretch = 0;
        loop {
            let passed = refused.map_or(stretch, |at| at + 1);
            from += passed;
            if refused.is_some() {
                self.confirm(rows.get(..from)?).await?;
            }
            stretch = (2 * passed).max(SHORTEST_STRETCH).min(rows.len() - from);
            if stretch == 0 || Instant::now() > until {
                return Some(());
            }
            refused = self.try_rows(&rows[from..from + stretch]).await?;
        }
    }

    /// Names the last of `rows`, if it is refused after no others than those of its own key. A
    /// suspect runs ahead of other keys, and must not win a conflict that it would have lost.
    async fn confirm(&mut self, rows: &[usize]) -> Option<()> {
        let (&suspect, earlier) = rows.split_last()?;
        let key = self.records[suspect].key();
        let goes_first = |at: &usize| {
            key.is_some() && self.records[*at].key() == key && !self.suspects.contains(at)
        };
        let own = Vec::from_iter(earlier.iter().copied().filter(goes_first).chain([suspect]));
        (self.try_rows(&own).await? == Some(own.len() - 1)).then(|| self.suspects.push(suspect))
    }

    /// Gives the place of the first that is refused, if any is, or nothing for another error.
    async fn try_rows(&self, rows: &[usize]) -> Option<Option<usize>> {
        let records = Vec::from_iter(rows.iter().map(|&at| self.records[at].clone()));
        let copy = CopyRows::encode(self.table, &records, &vec![true; rows.len()]).ok()??;
        self.client.batch_execute("ROLLBACK; BEGIN").await.ok()?;
        match copy.send(self.client, self.table).await {
            Ok(_) => Some(None),
            Err(error) => refused_row(&error).map(Some),
        }
    }
}
