//! Writes a batch's changes in order, with as few statements as give the same result.

use std::fmt::Write;

use bytes::BytesMut;
use futures_util::future::try_join_all;
use tokio_postgres::{Client, Error};
use weirline::{Failure, Record};

use super::binary::{Parameter, put_with_length};
use super::catalog::Target;
use super::copy::CopyRows;
use crate::sql::cell::Cell;
use crate::sql::table::{Change, Table};

const MOST_PARAMETERS: usize = 8000;

type Row<'a> = &'a [Cell<'a>];

/// Gives how many of the chosen records were not skipped.
pub(super) async fn apply(
    client: &Client,
    target: &Target,
    records: &[Record],
    chosen: &[bool],
    failed: impl Fn(Error) -> Failure,
) -> Result<usize, Failure> {
    let table = &target.table;
    if target.takes_copy
        && table.only_appends()
        && let Some(rows) = CopyRows::encode(table, records, chosen)?
    {
        return rows.send(client, table).await.map_err(failed);
    }
    let changes = table.changes(records, chosen)?;
    if records[0].replay().is_some() && !table.only_appends() {
        let changed = one_by_one(client, table, &changes).await.map_err(failed)?;
        return Ok(table.report(records, chosen, &changed));
    }
    let mut written = 0;
    for run in changes.chunk_by(|a, b| std::mem::discriminant(a) == std::mem::discriminant(b)) {
        let rows: Vec<Row<'_>> =
            run.iter().map(|(Change::Write(cells) | Change::Delete(cells))| &cells[..]).collect();
        let outcome = match run[0] {
            Change::Delete(_) => delete(client, table, &rows).await,
            Change::Write(_) => insert(client, table, &rows).await,
        };
        written += outcome.map_err(&failed)?;
    }
    Ok(written)
}

async fn insert(client: &Client, table: &Table, mut rows: &[Row<'_>]) -> Result<usize, Error> {
    let mut written = 0;
    let mut prepared = foldhash::HashMap::default();
    while !rows.is_empty() {
        // Powers of two make for few different statements, each of which is prepared once.
        let fitting = distinct_prefix(
            table,
            &rows[..rows.len().min((MOST_PARAMETERS / table.columns.len()).clamp(1, 256))],
        );
        let (part, rest) = rows.split_at(1 << fitting.ilog2());
        let (values, parameters) = values(table, part);
        if !prepared.contains_key(&values) {
            prepared.insert(
                values.clone(),
                client.prepare(&table.insert(table.columns.iter(), &values, part[0])).await?,
            );
        }
        written += client.execute_raw(&prepared[&values], parameters).await? as usize;
        rows = rest;
    }
    Ok(written)
}

/// The rest of a `VALUES` clause, and its parameters.
fn values<'a>(table: &'a Table, rows: &[Row<'a>]) -> (String, Vec<Parameter<'a>>) {
    let (mut values, mut parameters) = (String::new(), Vec::new());
    for row in rows {
        values += if values.is_empty() { "(" } else { ",(" };
        for (column, cell) in table.columns.iter().zip(*row) {
            parameters.extend(cell.is_given().then_some(Parameter(&column.kind, cell)));
            if cell.is_given() {
                write!(values, "${},", parameters.len()).expect("a string takes it")
            } else {
                values += "DEFAULT,"
            }
        }
        values.replace_range(values.len() - 1.., ")");
    }
    (values, parameters)
}

/// Says of each change whether the table took it, which a statement for many would not.
async fn one_by_one(
    client: &Client,
    table: &Table,
    changes: &[Change<'_>],
) -> Result<Vec<bool>, Error> {
    let (mut prepared, mut changed) = (foldhash::HashMap::default(), Vec::new());
    // A few at a time go out together, in the order in which they are first polled.
    for group in changes.chunks(30) {
        let mut requests = Vec::new();
        for change in group {
            let (values, parameters) = match change {
                Change::Write(row) => values(table, &[row]),
                Change::Delete(key) => (String::new(), key_parameters(table, key)),
            };
            let is_delete = values.is_empty();
            if !prepared.contains_key(&values) {
                let sql = match change {
                    Change::Write(row) => table.insert(table.columns.iter(), &values, row),
                    Change::Delete(_) => table.delete(),
                };
                prepared.insert(values.clone(), client.prepare(&sql).await?);
            }
            let statement = prepared[&values].clone();
            requests.push(async move {
                Ok::<_, Error>(client.execute_raw(&statement, parameters).await? > 0 || is_delete)
            });
        }
        changed.extend(try_join_all(requests).await?);
    }
    Ok(changed)
}

fn key_parameters<'a>(table: &'a Table, key: Row<'a>) -> Vec<Parameter<'a>> {
    table.keys().zip(key).map(|((_, column), cell)| Parameter(&column.kind, cell)).collect()
}

/// How many rows, at least one, one upsert can take: it cannot touch a row twice, and replaces a
/// serial column in all its rows or in none.
fn distinct_prefix(table: &Table, rows: &[Row<'_>]) -> usize {
    let mut seen = foldhash::HashSet::default();
    let is_new = |row: &&Row<'_>| {
        let mut key = BytesMut::new();
        table.keys().for_each(|(at, column)| put_with_length(&column.kind, &row[at], &mut key));
        let mut serials = table.columns.iter().enumerate().filter(|(_, column)| column.is_serial);
        seen.insert(key) && serials.all(|(at, _)| row[at].is_given() == rows[0][at].is_given())
    };
    if table.upserts() { rows.iter().take_while(is_new).count() } else { rows.len() }
}

async fn delete(client: &Client, table: &Table, keys: &[Row<'_>]) -> Result<usize, Error> {
    let statement = client.prepare(&table.delete()).await?;
    let one = |key| client.execute_raw(&statement, key_parameters(table, key));
    // Deletes in a row can be sent together, as their order among themselves changes nothing.
    Ok(try_join_all(keys.iter().copied().map(one)).await?.len())
}
