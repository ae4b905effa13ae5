//! Lands records in a table of an SQLite file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::types::{Assign, Null};
use rusqlite::{
    Connection, ErrorCode, OpenFlags, ToSql, Transaction, TransactionBehavior, params_from_iter,
};
use weirline::{Builder, Error, Failure, LedgerPosition, Record};

use crate::sql::cell::{Cell, Type};
use crate::sql::ledger::{self, Claim, Parameter};
use crate::sql::table::{Change, Column, Table};
use crate::sql::{Delivery, SqlOptions, quoted};

/// How long another writer is waited for, before it counts as an outage.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

/// Lands records in a table of an SQLite file, which it puts in WAL mode.
pub struct SqliteSink {
    path: PathBuf,
    options: SqlOptions,
    open: Mutex<Open>,
}

#[derive(Default)]
struct Open {
    connection: Option<Connection>,
    /// With the schema version that it was read at.
    table: Option<(i64, Table)>,
}

/// Lets your own blocking handler apply each record once, in its own SQLite transaction.
#[derive(Clone, Copy, Debug)]
pub struct SqliteLedger;

impl SqliteLedger {
    /// Tells `engine` of the ledger in this file, and creates its tables at the start if need be.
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
        Ok(ledger::only_new(records, &claim(transaction, records)?))
    }

    /// Rejects the record for a broken constraint, and makes it wait for anything else.
    pub fn classify(error: rusqlite::Error) -> Failure {
        classify(&error, true)
    }
}

fn broken(error: rusqlite::Error) -> Failure {
    Failure::unavailable(format!("SQLite: {error}"))
}

fn classify(error: &rusqlite::Error, quotes: bool) -> Failure {
    use ErrorCode::{ConstraintViolation, TooBig, TypeMismatch};
    match error.sqlite_error() {
        Some(cause) if matches!(cause.code, ConstraintViolation | TooBig | TypeMismatch) => {
            Failure::reject(if quotes {
                format!("SQLite: {error}")
            } else {
                format!("SQLite: {cause}")
            })
        }
        _ => Failure::unavailable(format!("SQLite: {error}")),
    }
}

fn connect(path: &Path) -> Result<Connection, Failure> {
    let connection = Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    );
    let connection = connection.map_err(|_| {
        Failure::unavailable(format!("cannot open {}; create it, with its table", path.display()))
    })?;
    connection.busy_timeout(BUSY_TIMEOUT).map_err(broken)?;
    Ok(connection)
}

fn positions(connection: &Connection, group: &str) -> rusqlite::Result<Vec<LedgerPosition>> {
    connection.execute_batch(ledger::CREATE)?;
    let position = |row: &rusqlite::Row<'_>| {
        Ok(ledger::position(
            row.get(0)?,
            [row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?, row.get(5)?],
        ))
    };
    connection.prepare(ledger::READ_GROUP)?.query_map([group], position)?.collect()
}

fn claim(connection: &Connection, records: &[Record]) -> Result<Vec<bool>, Failure> {
    let claim = Claim::new(records)?;
    // SQLite numbers `$1` by where it first stands, and `?1` by its digit.
    let prepare = |sql: &str| connection.prepare_cached(&sql.replace('$', "?"));
    let execute =
        |sql, parameters: &[Parameter]| prepare(sql)?.execute(params_from_iter(parameters));
    if prepare(ledger::OPEN).is_err() {
        connection.execute_batch(ledger::CREATE).map_err(broken)?;
    }
    execute(ledger::OPEN, &claim.key()).map_err(broken)?;
    let read = |row: &rusqlite::Row<'_>| {
        Ok(([row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?], row.get(5)?))
    };
    let row = prepare(ledger::READ)
        .and_then(|mut query| query.query_row(params_from_iter(claim.key()), read));
    let (is_new, statements) = claim.settle(row.map_err(broken)?)?;
    statements
        .iter()
        .try_for_each(|(sql, parameters)| execute(sql, parameters).map(drop))
        .map_err(broken)?;
    Ok(is_new)
}

impl SqliteSink {
    /// A sink into a file and a table that exist.
    pub fn new(path: impl Into<PathBuf>, options: SqlOptions) -> Self {
        Self { path: path.into(), options, open: Mutex::default() }
    }

    /// The tables that the sink creates, as SQL.
    pub fn setup_sql(&self) -> &'static str {
        if self.options.delivery == Delivery::ExactlyOnce { ledger::CREATE } else { "" }
    }

    /// Checks the file, the table and its columns, and changes nothing.
    pub fn check(&self) -> Result<(), Failure> {
        let connection = connect(&self.path)?;
        if connection.is_readonly(rusqlite::MAIN_DB).map_err(broken)? {
            return Err(Failure::unavailable(format!("{} cannot be written", self.path.display())));
        }
        self.describe(&connection, None).map(drop)
    }

    /// Runs `engine` into this sink, one batch at a time.
    pub async fn run(self, mut engine: Builder) -> Result<(), Error> {
        if self.options.delivery == Delivery::ExactlyOnce {
            engine = SqliteLedger::attach(engine, &self.path);
        }
        let handle = engine.handle();
        let write = move |records: Vec<Record>| {
            self.write(&records)
                .map(|written| handle.count_skipped(records.len().saturating_sub(written) as u64))
        };
        // A call waits for nothing but the disk, and for another writer a bounded time.
        engine.concurrency(1).timeout(Duration::MAX).run_blocking_batch(write).await
    }

    fn describe(&self, connection: &Connection, earlier: Option<&Table>) -> Result<Table, Failure> {
        let query = "SELECT name, upper(type), dflt_value IS NOT NULL, pk, max(pk) OVER () FROM pragma_table_xinfo(?1) WHERE hidden = 0";
        let column = |row: &rusqlite::Row<'_>| {
            let (declared, place_in_key): (String, i64) = (row.get(1)?, row.get(3)?);
            let is_row_id =
                declared == "INTEGER" && place_in_key == 1 && row.get::<_, i64>(4)? == 1;
            Ok(Column {
                name: row.get(0)?,
                kind: type_of(&declared),
                has_default: row.get(2)? || is_row_id,
                is_serial: is_row_id,
                is_key: place_in_key > 0,
            })
        };
        let columns = connection.prepare(query).and_then(|mut query| {
            query.query_map([&self.options.table], column)?.collect::<Result<Vec<_>, _>>()
        });
        match (columns.map_err(broken)?, quoted(&self.options.table)) {
            (columns, name) if columns.is_empty() => Err(Failure::unavailable(format!(
                "{} has no table {name}; create it",
                self.path.display()
            ))),
            (columns, name) => Table::new(name, columns, &self.options, earlier),
        }
    }

    /// Gives how many records changed the table.
    fn write(&self, records: &[Record]) -> Result<usize, Failure> {
        let Open { connection: kept, table } = &mut *self.open.lock();
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => {
                let connection = connect(&self.path)?;
                let settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON";
                connection.execute_batch(settings).map(|()| connection).map_err(broken)?
            }
        };
        let written = self.write_with(&mut connection, table, records);
        if written
            .as_ref()
            .err()
            .is_none_or(|failure| failure.kind() == weirline::FailureKind::Reject)
        {
            *kept = Some(connection);
        }
        written
    }

    fn write_with(
        &self,
        connection: &mut Connection,
        known: &mut Option<(i64, Table)>,
        records: &[Record],
    ) -> Result<usize, Failure> {
        let transaction =
            connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(broken)?;
        let version = transaction
            .pragma_query_value(None, "schema_version", |row| row.get(0))
            .map_err(broken)?;
        if known.as_ref().is_none_or(|(read_at, _)| *read_at != version) {
            *known = Some((
                version,
                self.describe(&transaction, known.as_ref().map(|(_, table)| table))?,
            ));
        }
        let (_, table) = known.as_ref().expect("it was just read");
        let is_new = match self.options.delivery {
            Delivery::ExactlyOnce => claim(&transaction, records)?,
            Delivery::AtLeastOnce => vec![true; records.len()],
        };
        let written = apply(&transaction, table, &table.changes(records, &is_new)?);
        written
            .and_then(|written| transaction.commit().map(|()| written))
            .map_err(|error| classify(&error, self.options.quote_errors))
    }
}

fn apply(
    connection: &Connection,
    table: &Table,
    changes: &[Change<'_>],
) -> rusqlite::Result<usize> {
    let is_given = |cell: &&Cell<'_>| !matches!(cell, Cell::Default);
    let has_same_statement = |a: &Change<'_>, b: &Change<'_>| match (a, b) {
        (Change::Write(a), Change::Write(b)) => {
            a.iter().zip(b).all(|(a, b)| is_given(&a) == is_given(&b))
        }
        (a, b) => matches!((a, b), (Change::Delete(_), Change::Delete(_))),
    };
    let mut written = 0;
    for run in changes.chunk_by(has_same_statement) {
        let sql = match &run[0] {
            Change::Delete(_) => table.delete(),
            Change::Write(cells) => {
                let given = || {
                    table
                        .columns
                        .iter()
                        .zip(cells)
                        .filter(|(_, cell)| is_given(cell))
                        .map(|(column, _)| column)
                };
                table.insert(given(), &format!("({})", vec!["?"; given().count()].join(", ")))
            }
        };
        let mut statement = connection.prepare_cached(&sql)?;
        for change @ (Change::Write(cells) | Change::Delete(cells)) in run {
            let changed = statement.execute(params_from_iter(cells.iter().filter(is_given)))?;
            written += usize::from(changed > 0 || matches!(change, Change::Delete(_)));
        }
    }
    Ok(written)
}

/// SQLite's own rules of affinity come first, as they decide what it does to a value.
fn type_of(declared: &str) -> Type {
    let says = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    match declared {
        _ if says(&["INT"]) => Type::Integer { bits: 64 },
        _ if says(&["CHAR", "CLOB", "TEXT"]) => Type::Text(None),
        _ if says(&["BLOB"]) => Type::Bytes,
        "" | "ANY" => Type::Any,
        _ if says(&["REAL", "FLOA", "DOUB"]) => Type::Float8,
        _ if says(&["BOOL"]) => Type::Boolean,
        _ if says(&["TIMESTAMP", "DATETIME"]) => Type::Instant(9),
        "DATE" => Type::Date,
        "TIME" => Type::Time(9),
        "UUID" => Type::Uuid,
        _ if says(&["JSON"]) => Type::NumberishJson,
        _ if says(&["NUM", "DEC", "MONEY"]) => Type::Numberish { needs_number: true },
        _ => Type::Numberish { needs_number: false },
    }
}

impl ToSql for Cell<'_> {
    fn to_sql(&self, to: Assign<'_>) -> rusqlite::Result<()> {
        match self {
            Self::Null => Null.to_sql(to),
            Self::Boolean(flag) => flag.to_sql(to),
            Self::Integer(number) => number.to_sql(to),
            Self::Float(number) => number.to_sql(to),
            Self::Text(text) => (**text).to_sql(to),
            Self::Bytes(bytes) => (**bytes).to_sql(to),
            Self::Uuid(id) => id.to_string().to_sql(to),
            Self::Date(date) => date.to_string().to_sql(to),
            Self::Time(time) => time.to_string().to_sql(to),
            Self::Instant(instant) => instant.to_string().to_sql(to),
            Self::Default | Self::Numeric(_) | Self::Local(_) | Self::Array(_) => {
                unreachable!("no SQLite column gives one")
            }
        }
    }
}

impl ToSql for Parameter {
    fn to_sql(&self, to: Assign<'_>) -> rusqlite::Result<()> {
        match self {
            Self::Number(number) => number.to_sql(to),
            Self::Text(text) => text.to_sql(to),
        }
    }
}
