//! Writes a batch's changes in order, with as few statements as give the same result.

use std::fmt::Write;
use std::pin::pin;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::SinkExt;
use futures_util::future::try_join_all;
use tokio_postgres::{Client, Error};

use super::binary::{Parameter, put_with_length};
use super::catalog::Target;
use crate::sql::cell::Cell;
use crate::sql::table::{Change, Table};

const COPY_SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
/// The server starts on one piece while the next is encoded.
const COPY_PIECE: usize = 128 << 10;
const MOST_PARAMETERS: usize = 8000;

type Row<'a> = &'a [Cell<'a>];

fn is_given(cell: &Cell<'_>) -> bool {
    !matches!(cell, Cell::Default)
}

/// Gives how many of the changes were not skipped.
pub(super) async fn apply(
    client: &Client,
    target: &Target,
    changes: &[Change<'_>],
) -> Result<usize, Error> {
    let (table, mut written) = (&target.table, 0);
    for run in changes.chunk_by(|a, b| std::mem::discriminant(a) == std::mem::discriminant(b)) {
        let rows: Vec<Row<'_>> =
            run.iter().map(|(Change::Write(cells) | Change::Delete(cells))| &cells[..]).collect();
        let is_uniform =
            || rows.iter().all(|row| row.iter().map(is_given).eq(rows[0].iter().map(is_given)));
        written += match run[0] {
            Change::Delete(_) => delete(client, table, &rows).await?,
            _ if target.takes_copy && table.only_appends() && is_uniform() => {
                copy(client, table, &rows).await?
            }
            _ => insert(client, table, &rows).await?,
        };
    }
    Ok(written)
}

async fn copy(client: &Client, table: &Table, rows: &[Row<'_>]) -> Result<usize, Error> {
    let given = || {
        table
            .columns
            .iter()
            .zip(rows[0])
            .filter(|(_, cell)| is_given(cell))
            .map(|(column, _)| column)
    };
    let statement =
        format!("COPY {} ({}) FROM STDIN (FORMAT binary)", table.name, Table::names(given()));
    let mut stream = pin!(client.copy_in::<_, Bytes>(&statement).await?);
    let (mut piece, width) = (BytesMut::from(COPY_SIGNATURE), given().count() as i16);
    for row in rows {
        piece.put_i16(width);
        for (column, cell) in table.columns.iter().zip(*row).filter(|(_, cell)| is_given(cell)) {
            put_with_length(&column.kind, cell, &mut piece);
        }
        if piece.len() >= COPY_PIECE {
            stream
                .send(
                    std::mem::replace(&mut piece, BytesMut::with_capacity(COPY_PIECE + 1024))
                        .freeze(),
                )
                .await?;
        }
    }
    piece.put_i16(-1);
    stream.send(piece.freeze()).await?;
    Ok(stream.finish().await? as usize)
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
        let (mut values, mut parameters) = (String::new(), Vec::new());
        for row in part {
            values += if values.is_empty() { "(" } else { ",(" };
            for (column, cell) in table.columns.iter().zip(*row) {
                parameters.extend(is_given(cell).then_some(Parameter(&column.kind, cell)));
                if is_given(cell) {
                    write!(values, "${},", parameters.len()).expect("a string takes it")
                } else {
                    values += "DEFAULT,"
                }
            }
            values.replace_range(values.len() - 1.., ")");
        }
        if !prepared.contains_key(&values) {
            prepared.insert(
                values.clone(),
                client.prepare(&table.insert(table.columns.iter(), &values)).await?,
            );
        }
        written += client.execute_raw(&prepared[&values], parameters).await? as usize;
        rows = rest;
    }
    Ok(written)
}

/// How many rows, at least one, come before a key repeats: one upsert cannot touch a row twice.
fn distinct_prefix(table: &Table, rows: &[Row<'_>]) -> usize {
    let mut seen = foldhash::HashSet::default();
    let is_new = |row: &&Row<'_>| {
        let mut key = BytesMut::new();
        table.keys().for_each(|(at, column)| put_with_length(&column.kind, &row[at], &mut key));
        seen.insert(key)
    };
    if table.upserts() { rows.iter().take_while(is_new).count() } else { rows.len() }
}

async fn delete(client: &Client, table: &Table, keys: &[Row<'_>]) -> Result<usize, Error> {
    let statement = client.prepare(&table.delete()).await?;
    let one = |key| {
        let parameters: Vec<_> = table
            .keys()
            .zip(key)
            .map(|((_, column), cell)| Parameter(&column.kind, cell))
            .collect();
        client.execute_raw(&statement, parameters)
    };
    // Deletes in a row can be sent together, as their order among themselves changes nothing.
    Ok(try_join_all(keys.iter().copied().map(one)).await?.len())
}
