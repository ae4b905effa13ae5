//! Finds the rows of a COPY that break a constraint, which saves halving their batch.
//!
//! The server stops at the first, so the search goes on past it, in transactions that are rolled
//! back. It only names suspects: the engine dead-letters none that does not then fail alone.

use tokio_postgres::{Client, Error};

use super::copy::CopyRows;
use crate::sql::suspects::Suspects;
use crate::sql::table::Table;

const SHORTEST_STRETCH: usize = 32;

/// The place among a COPY's rows of the one that broke a constraint. A trigger's refusal has none,
/// as it may rest on rows that were rolled back.
fn refused_row(error: &Error) -> Option<usize> {
    let error = error.as_db_error().filter(|it| it.code().code().starts_with("23"))?;
    let (_, line) = error.where_()?.strip_prefix("COPY ")?.rsplit_once(", line ")?;
    line.parse::<usize>().ok()?.checked_sub(1)
}

/// Names the row that met `error`, and later ones, for as long as that works. The connection is left
/// in a transaction that must be rolled back.
pub(super) async fn go_past(
    client: &Client,
    table: &Table,
    error: &Error,
    suspects: &mut Suspects<'_>,
) -> Option<()> {
    let all = suspects.positions.len();
    let (mut tried, mut refused) = (0..all, Some(refused_row(error).filter(|_| all > 1)?));
    loop {
        let passed = refused.map_or(tried.len(), |at| at + 1).min(tried.len());
        let next = tried.start + passed;
        if refused.is_some() {
            let lane = suspects.lane_of(next - 1);
            let is_confirmed =
                try_rows(client, table, suspects, &lane).await? == Some(lane.len() - 1);
            is_confirmed.then(|| suspects.name(next - 1))?;
        }
        tried = next..all.min(next + SHORTEST_STRETCH.max(2 * passed));
        if tried.is_empty() || suspects.is_out_of_time() {
            return Some(());
        }
        refused = try_rows(client, table, suspects, &Vec::from_iter(tried.clone())).await?;
    }
}

/// Gives the place of the first that is refused, if any is, or nothing for another error.
async fn try_rows(
    client: &Client,
    table: &Table,
    Suspects { records, positions, .. }: &Suspects<'_>,
    rows: &[usize],
) -> Option<Option<usize>> {
    let records = Vec::from_iter(rows.iter().map(|&row| records[positions[row]].clone()));
    let copy = CopyRows::encode(table, &records, &vec![true; rows.len()]).ok()??;
    client.batch_execute("ROLLBACK; BEGIN").await.ok()?;
    match copy.send(client, table).await {
        Ok(_) => Some(None),
        Err(error) => refused_row(&error).map(Some),
    }
}
