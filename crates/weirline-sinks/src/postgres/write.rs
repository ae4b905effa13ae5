//! Writes a batch's changes in order, with as few statements as give the same result.

use std::collections::hash_map::Entry;
use std::fmt::Write;

use bytes::BytesMut;
use futures_util::future::join_all;
use tokio_postgres::{Client, Error, Statement};
use weirline::{Failure, Record};

use super::binary::{Parameter, put_with_length};
use super::catalog::Target;
use super::copy::CopyRows;
use super::search;
use crate::sql::cell::Cell;
use crate::sql::suspects::Suspects;
use crate::sql::table::{Change, Table};

const MOST_PARAMETERS: usize = 8000;
const MOST_ROWS: usize = 256;
/// Up to this many are first polled, and so sent, in their order.
const SENT_AT_ONCE: usize = 30;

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
        let error = match rows.send(client, table).await {
            Ok(written) => return Ok(written),
            Err(error) => error,
        };
        let mut suspects = Suspects::among(table, records, chosen);
        search::go_past(client, table, &error, &mut suspects).await;
        return Err(suspects.blame(failed(error)));
    }
    let changes = table.changes(records, chosen)?;
    // A statement for many changes would not say which of them the table took.
    let reports_each = records[0].replay().is_some() && !table.only_appends();
    let most =
        if reports_each { 1 } else { (MOST_PARAMETERS / table.columns.len()).clamp(1, MOST_ROWS) };
    let taken = execute(client, table, &changes, most).await.map_err(failed)?;
    Ok(match reports_each {
        true => {
            table.report(records, chosen, &Vec::from_iter(taken.iter().map(|&count| count > 0)))
        }
        false => taken.iter().sum(),
    })
}

/// Runs up to `most` changes in a statement, and gives how many of each one's the table took.
async fn execute(
    client: &Client,
    table: &Table,
    mut changes: &[Change<'_>],
    most: usize,
) -> Result<Vec<usize>, Error> {
    let (mut prepared, mut requests, mut taken) =
        (foldhash::HashMap::default(), Vec::new(), Vec::new());
    while let Some(first) = changes.first() {
        // Powers of two make for few different statements, each of which is prepared once.
        let count = 1 << together(table, &changes[..most.min(changes.len())]).ilog2();
        let (part, rest) = changes.split_at(count);
        let (values, parameters) = match first {
            Change::Write(_) => values(table, part),
            Change::Delete(key) => (String::new(), key_parameters(table, key)),
        };
        let statement = match prepared.entry(values) {
            Entry::Occupied(known) => Statement::clone(known.get()),
            Entry::Vacant(new) => {
                let sql = match first {
                    Change::Write(row) => table.insert(table.columns.iter(), new.key(), row),
                    Change::Delete(_) => table.delete(),
                };
                new.insert(client.prepare(&sql).await?).clone()
            }
        };
        requests.push(async move {
            let rows = client.execute_raw(&statement, parameters).await?;
            Ok(if matches!(first, Change::Delete(_)) { 1 } else { rows as usize })
        });
        changes = rest;
        if requests.len() == SENT_AT_ONCE || changes.is_empty() {
            // All are awaited, as those after a failure fail too, and may be seen first.
            for answer in join_all(requests.drain(..)).await {
                taken.push(answer?);
            }
        }
    }
    Ok(taken)
}

/// How many changes, at least one, one statement can take. An upsert cannot touch a row twice, and
/// replaces a serial column in all its rows or in none.
fn together(table: &Table, changes: &[Change<'_>]) -> usize {
    let Change::Write(first) = &changes[0] else { return 1 };
    let mut seen = foldhash::HashSet::default();
    let joins = |change: &&Change<'_>| {
        let Change::Write(row) = change else { return false };
        let mut key = BytesMut::new();
        table.keys().for_each(|(at, column)| put_with_length(&column.kind, &row[at], &mut key));
        let mut serials = table.columns.iter().enumerate().filter(|(_, column)| column.is_serial);
        seen.insert(key) && serials.all(|(at, _)| row[at].is_given() == first[at].is_given())
    };
    if table.upserts() { changes.iter().take_while(joins).count() } else { changes.len() }
}

/// The rest of a `VALUES` clause, and its parameters.
fn values<'a>(table: &'a Table, rows: &'a [Change<'a>]) -> (String, Vec<Parameter<'a>>) {
    let (mut values, mut parameters) = (String::new(), Vec::new());
    for Change::Write(row) | Change::Delete(row) in rows {
        values += if values.is_empty() { "(" } else { ",(" };
        for (column, cell) in table.columns.iter().zip(row) {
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

fn key_parameters<'a>(table: &'a Table, key: &'a [Cell<'a>]) -> Vec<Parameter<'a>> {
    table.keys().zip(key).map(|((_, column), cell)| Parameter(&column.kind, cell)).collect()
}
