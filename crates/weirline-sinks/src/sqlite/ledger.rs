//! The ledger in an SQLite file.

use std::path::PathBuf;

use rusqlite::types::Assign;
use rusqlite::{CachedStatement, Connection, ToSql, Transaction, params_from_iter};
use weirline::{Builder, Failure, LedgerPosition, Record};

use super::{broken, classify, connect};
use crate::sql::ledger::{self, Claim, Entry, Parameter};

/// Lets your own blocking handler apply each record once, in its own SQLite transaction.
#[derive(Clone, Copy, Debug)]
pub struct SqliteLedger;

impl SqliteLedger {
    /// Tells `engine` of the ledger in this file. The first claim creates its tables.
    pub fn attach(engine: Builder, path: impl Into<PathBuf>) -> Builder {
        let path = path.into();
        engine.ledger(move |group| {
            positions(&connect(&path)?, group).map_err(|error| classify(&error, true))
        })
    }

    /// Gives those of one call's records that have not been applied, and notes them as applied
    /// when `transaction` commits. Begin it as immediate.
    pub fn claim(
        transaction: &Transaction<'_>,
        records: &[Record],
    ) -> Result<Vec<Record>, Failure> {
        let entry = claim(transaction, records)?;
        let new = ledger::only_new(records, &entry.is_new);
        record(transaction, entry).map(|()| new)
    }

    /// Rejects the record for a broken constraint, and makes it wait for anything else.
    pub fn classify(error: rusqlite::Error) -> Failure {
        classify(&error, true)
    }
}

fn positions(connection: &Connection, group: &str) -> rusqlite::Result<Vec<LedgerPosition>> {
    if !connection.table_exists(None, "weirline_ledger")? {
        return Ok(Vec::new());
    }
    let position = |row: &rusqlite::Row<'_>| {
        Ok(ledger::position(
            row.get(0)?,
            [row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?, row.get(5)?],
        ))
    };
    connection.prepare(ledger::READ_GROUP)?.query_map([group], position)?.collect()
}

/// SQLite numbers `$1` by where it first stands, and `?1` by its digit.
fn prepare<'a>(connection: &'a Connection, sql: &str) -> rusqlite::Result<CachedStatement<'a>> {
    connection.prepare_cached(&sql.replace('$', "?"))
}

pub(super) fn claim<'a>(
    connection: &Connection,
    records: &'a [Record],
) -> Result<Entry<'a>, Failure> {
    let claim = Claim::new(records)?;
    let read = || {
        if !connection.table_exists(None, "weirline_ledger")? {
            connection.execute_batch(ledger::CREATE)?;
        }
        prepare(connection, ledger::OPEN)?.execute(params_from_iter(claim.key()))?;
        let row =
            prepare(connection, ledger::READ)?.query_row(params_from_iter(claim.key()), |row| {
                Ok(([row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?], row.get(5)?))
            })?;
        let Some((sql, parameters)) = claim.unapplied_query() else { return Ok((row, Vec::new())) };
        let mut query = prepare(connection, &sql)?;
        let stored =
            query.query_map(params_from_iter(parameters), |row| Ok(row.get(0)?..row.get(1)?));
        Ok((row, stored?.collect::<Result<_, _>>()?))
    };
    let (row, stored) = read().map_err(broken)?;
    claim.open(row, stored)
}

pub(super) fn record(connection: &Connection, entry: Entry<'_>) -> Result<(), Failure> {
    let execute = |(sql, parameters): ledger::Statement| {
        prepare(connection, &sql)?.execute(params_from_iter(parameters)).map(drop)
    };
    entry.statements().into_iter().try_for_each(execute).map_err(broken)
}

impl ToSql for Parameter {
    fn to_sql(&self, to: Assign<'_>) -> rusqlite::Result<()> {
        match self {
            Self::Number(number) => number.to_sql(to),
            Self::Text(text) => text.to_sql(to),
        }
    }
}
