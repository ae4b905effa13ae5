//! Lands records in a table of an SQLite file.

mod ledger;
mod write;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};
use weirline::{Builder, Error, Failure, FailureKind, Record};

pub use self::ledger::SqliteLedger;
use self::ledger::{claim, record};
use crate::sql::books::Books;
use crate::sql::cell::Type;
use crate::sql::ledger::CREATE;
use crate::sql::suspects::{Suspects, reject_misfit};
use crate::sql::table::{Change, Column, Table};
use crate::sql::{Delivery, SqlOptions, quoted};

/// How long another writer is waited for, before it counts as an outage.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

/// Lands records in a table of an SQLite file, which it puts in WAL mode.
pub struct SqliteSink {
    path: PathBuf,
    options: SqlOptions,
    connection: Mutex<Option<Connection>>,
    known: Mutex<Option<Known>>,
}

/// The table, as it was last seen.
#[derive(Clone)]
struct Known {
    table: Arc<Table>,
    schema_version: i64,
    seen_at: Instant,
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

impl SqliteSink {
    /// A sink into a file and a table that exist.
    pub fn new(path: impl Into<PathBuf>, options: SqlOptions) -> Self {
        Self { path: path.into(), options, connection: Mutex::default(), known: Mutex::default() }
    }

    /// Its options.
    pub fn options(&self) -> &SqlOptions {
        &self.options
    }

    /// The tables that the sink creates, as SQL.
    pub fn setup_sql(&self) -> &'static str {
        if self.options.delivery == Delivery::ExactlyOnce { CREATE } else { "" }
    }

    /// Checks the file, the table and its columns, and changes nothing.
    pub fn check(&self) -> Result<(), Failure> {
        let connection = connect(&self.path)?;
        if connection.is_readonly(rusqlite::MAIN_DB).map_err(broken)? {
            return Err(Failure::unavailable(format!("{} cannot be written", self.path.display())));
        }
        self.describe(&connection, None).map(drop)
    }

    /// Reads the table beside its records, by the fields `key`, with the money in the field `sum`.
    pub fn books(&self, key: &[String], sum: Option<&str>) -> Result<Books, Failure> {
        let connection = Mutex::new(connect(&self.path)?);
        let table = self.describe(&connection.lock(), None)?;
        Books::new(table, key, sum, move |name, columns, visit| {
            let as_bytes =
                columns.iter().map(|column| format!("CAST({} AS BLOB)", quoted(&column.name)));
            let query = format!("SELECT {} FROM {name}", Vec::from_iter(as_bytes).join(", "));
            let connection = connection.lock();
            let mut query = connection.prepare(&query).map_err(broken)?;
            let mut rows = query.query([]).map_err(broken)?;
            while let Some(row) = rows.next().map_err(broken)? {
                let cell = |at| row.get_ref_unwrap(at).as_blob().ok();
                visit(&Vec::from_iter((0..columns.len()).map(cell)))?;
            }
            Ok(())
        })
    }

    /// Gives `engine` the settings that suit this sink, which later ones override.
    pub fn suit(&self, engine: Builder) -> Builder {
        // One call reads its JSON while the other writes.
        engine.concurrency(2).batch_max_records(SqlOptions::BATCH_RECORDS)
    }

    /// Runs `engine` into this sink. Batches take turns at the file.
    pub async fn run(self, engine: Builder) -> Result<(), Error> {
        let engine = self.prepare(engine)?;
        let handle = engine.handle();
        let write = move |records: Vec<Record>| {
            self.write(&records)
                .map(|written| handle.count_skipped(records.len().saturating_sub(written) as u64))
        };
        engine.run_blocking_batch(write).await
    }

    /// Sets `engine` up for a blocking batch handler of your own that calls [`write`](Self::write).
    pub fn prepare(&self, mut engine: Builder) -> Result<Builder, Error> {
        self.options.permits(&engine)?;
        if self.options.delivery == Delivery::ExactlyOnce {
            engine = SqliteLedger::attach(engine, &self.path);
        }
        // A call waits for nothing but the disk, and for another writer a bounded time.
        Ok(engine.partition_concurrency(NonZeroUsize::MIN).timeout(Duration::MAX))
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
    pub fn write(&self, records: &[Record]) -> Result<usize, Failure> {
        let (known, mut ahead) = (self.known.lock().clone(), None);
        if let Some(Known { table, schema_version, seen_at }) = known {
            reject_misfit(&table, seen_at, records)?;
            let changes = table.changes(records, &vec![true; records.len()]);
            ahead = changes.ok().map(|changes| (schema_version, changes));
        }
        let kept = &mut *self.connection.lock();
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => {
                let connection = connect(&self.path)?;
                let settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON";
                connection.execute_batch(settings).map(|()| connection).map_err(broken)?
            }
        };
        let written = self.write_with(&mut connection, records, ahead.as_ref());
        if written.as_ref().err().is_none_or(|failure| failure.kind() == FailureKind::Reject) {
            *kept = Some(connection);
        }
        written
    }

    /// `ahead` has the changes of all records, for the table at that schema version.
    fn write_with(
        &self,
        connection: &mut Connection,
        records: &[Record],
        ahead: Option<&(i64, Vec<Change<'_>>)>,
    ) -> Result<usize, Failure> {
        let transaction =
            connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(broken)?;
        let version = transaction
            .pragma_query_value(None, "schema_version", |row| row.get(0))
            .map_err(broken)?;
        let table = match self.known.lock().clone() {
            Some(known) if known.schema_version == version => known.table,
            earlier => self.describe(&transaction, earlier.as_ref().map(|it| &*it.table))?.into(),
        };
        *self.known.lock() =
            Some(Known { table: table.clone(), schema_version: version, seen_at: Instant::now() });
        let entry = match self.options.delivery {
            Delivery::ExactlyOnce => Some(claim(&transaction, records)?),
            Delivery::AtLeastOnce => None,
        };
        let is_new = entry.as_ref().map_or_else(|| vec![true; records.len()], |e| e.is_new.clone());
        let failed = |error| classify(&error, self.options.quote_errors);
        let changes =
            match ahead.filter(|(made_at, _)| *made_at == version && !is_new.contains(&false)) {
                Some((_, changes)) => changes,
                None => &table.changes(records, &is_new)?,
            };
        let taken = match write::apply(&transaction, &table, changes).map_err(failed) {
            Err(failure) if failure.kind() == FailureKind::Reject && changes.len() > 1 => {
                drop(transaction);
                let mut suspects = Suspects::among(&table, records, &is_new);
                write::search(connection, &table, changes, &mut suspects);
                return Err(suspects.blame(failure));
            }
            taken => taken?,
        };
        let written = table.report(records, &is_new, &taken);
        entry.into_iter().try_for_each(|entry| record(&transaction, entry))?;
        transaction.commit().map(|()| written).map_err(failed)
    }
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
