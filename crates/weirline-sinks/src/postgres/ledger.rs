//! The ledger's statements, on PostgreSQL.

use futures_util::future::try_join_all;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row, Transaction};
use weirline::{Builder, Error, Failure, Record};

use super::broken;
use super::connection::PostgresServer;
use crate::sql::ledger::{self, Claim, Entry, Parameter};

/// Lets your own handler apply each record once, in its own PostgreSQL transaction.
///
/// ```no_run
/// use weirline::{Engine, Failure, Record};
/// use weirline_sinks::PostgresLedger;
/// # async fn connection() -> weirline_sinks::tokio_postgres::Client { unreachable!() }
///
/// # async fn example(url: &str) -> Result<(), weirline::Error> {
/// let engine = Engine::builder("localhost:9092", "balances").topic("payments");
/// PostgresLedger::attach(engine, url)?
///     .run_batch(|records: Vec<Record>| async move {
///         let mut client = connection().await;
///         let transaction = client.transaction().await.map_err(PostgresLedger::classify)?;
///         for record in PostgresLedger::claim(&transaction, &records).await? {
///             let cents: i64 = record.json()?;
///             let add = "UPDATE totals SET cents = cents + $1";
///             transaction.execute(add, &[&cents]).await.map_err(PostgresLedger::classify)?;
///         }
///         transaction.commit().await.map_err(PostgresLedger::classify)
///     })
///     .await
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct PostgresLedger;

impl PostgresLedger {
    /// Tells `engine` of the ledger in this database.
    pub fn attach(engine: Builder, url: &str) -> Result<Builder, Error> {
        Ok(attach(engine, PostgresServer::parse(url).map_err(Error::Sink)?))
    }

    /// Gives those of one call's records that have not been applied, and notes them as applied
    /// when `transaction` commits. Until it ends, other claims on the partition wait.
    pub async fn claim(
        transaction: &Transaction<'_>,
        records: &[Record],
    ) -> Result<Vec<Record>, Failure> {
        create(transaction.client()).await?;
        let entry = claim(transaction.client(), records).await?;
        let new = ledger::only_new(records, &entry.is_new);
        record(transaction.client(), entry).await.map(|()| new)
    }

    /// Rejects the record for bad data or a broken constraint, and makes it wait for anything else.
    pub fn classify(error: tokio_postgres::Error) -> Failure {
        super::classify(&error, true)
    }
}

pub(super) fn attach(engine: Builder, server: PostgresServer) -> Builder {
    engine.ledger(move |group| {
        server.ask(async |client| {
            if !exists(client).await? {
                return Ok(Vec::new());
            }
            let rows = client.query(ledger::READ_GROUP, &[&group]).await.map_err(broken)?;
            Ok(rows.iter().map(|row| ledger::position(row.get(0), numbers(row, 1))).collect())
        })
    })
}

fn numbers(row: &Row, first: usize) -> [i64; 5] {
    std::array::from_fn(|index| row.get(first + index))
}

pub(super) async fn exists(client: &Client) -> Result<bool, Failure> {
    let query = "SELECT to_regclass('weirline_ledger') IS NOT NULL AND to_regclass('weirline_unapplied') IS NOT NULL";
    Ok(client.query_typed(query, &[]).await.map_err(broken)?[0].get(0))
}

/// Asks first, as a role that may create nothing is refused even `IF NOT EXISTS`.
pub(super) async fn create(client: &Client) -> Result<(), Failure> {
    if exists(client).await? {
        return Ok(());
    }
    let create =
        format!("SELECT pg_advisory_xact_lock(hashtext('weirline_ledger')); {}", ledger::CREATE);
    let advice = |error| {
        Failure::unavailable(format!(
            "cannot create the ledger: {}. `weirline init --print sql` shows how",
            broken(error)
        ))
    };
    client.batch_execute(&create).await.map_err(advice)
}

async fn query(client: &Client, sql: &str, parameters: &[Parameter]) -> Result<Vec<Row>, Failure> {
    fn typed(parameter: &Parameter) -> (&(dyn ToSql + Sync), Type) {
        match parameter {
            Parameter::Number(number) => (number, Type::INT8),
            Parameter::Text(text) => (text, Type::TEXT),
        }
    }
    client.query_typed(sql, &parameters.iter().map(typed).collect::<Vec<_>>()).await.map_err(broken)
}

pub(super) async fn claim<'a>(
    client: &Client,
    records: &'a [Record],
) -> Result<Entry<'a>, Failure> {
    let claim = Claim::new(records)?;
    let (read, key) = (format!("{} FOR UPDATE", ledger::READ), claim.key());
    let row = loop {
        match query(client, &read, &key).await?.pop() {
            Some(row) => break row,
            None => query(client, ledger::OPEN, &key).await?,
        };
    };
    let stored = match claim.unapplied_query() {
        Some((sql, parameters)) => query(client, &sql, &parameters).await?,
        None => Vec::new(),
    };
    let stored = stored.iter().map(|range| range.get(0)..range.get(1)).collect();
    claim.open((numbers(&row, 0), row.get(5)), stored)
}

pub(super) async fn record(client: &Client, entry: Entry<'_>) -> Result<(), Failure> {
    // A few at a time go out together, in the order in which they are first polled.
    for group in entry.statements().chunks(16) {
        try_join_all(group.iter().map(|(sql, parameters)| query(client, sql, parameters))).await?;
    }
    Ok(())
}
