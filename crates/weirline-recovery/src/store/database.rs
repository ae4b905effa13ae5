//! One way of asking SQLite and PostgreSQL. Statements use `$1`, and SQL that both know.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use tokio_postgres::types::{ToSql, Type};
use weirline_sinks::rusqlite::types::{Assign, ValueRef};
use weirline_sinks::rusqlite::{self, OpenFlags, params_from_iter};
use weirline_sinks::{PostgresConnection, PostgresLedger, PostgresServer};

use crate::{Error, Result};

/// Longer than a sender holds its lock while it waits for Kafka.
const PATIENCE: Duration = Duration::from_secs(90);
/// Every statement is written for an index, and a table that has just grown has no statistics.
const POSTGRES_SETTINGS: &str = "SET enable_seqscan = off; SET enable_bitmapscan = off; \
    SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_sort = off; SET jit = off";
const SQLITE_SETTINGS: &str = "PRAGMA synchronous = FULL; PRAGMA cache_size = -32000; \
    PRAGMA wal_autocheckpoint = 20000";

/// Drives the sockets of PostgreSQL's connections, whose callers block.
static SOCKETS: LazyLock<std::io::Result<tokio::runtime::Runtime>> = LazyLock::new(|| {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(1).thread_name("weirline-store").enable_all().build()
});

/// Nulls have a type, as PostgreSQL needs one.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    Integer(Option<i64>),
    Text(Option<CompactString>),
    Bytes(Option<Vec<u8>>),
    Time(Timestamp),
}

macro_rules! value_from {
    ($($type:ty => |$it:ident| $value:expr,)*) => {
        $(impl From<$type> for Value { fn from($it: $type) -> Self { $value } })*
    };
}

value_from! {
    i64 => |number| Self::Integer(Some(number)),
    i32 => |number| Self::Integer(Some(number.into())),
    u32 => |number| Self::Integer(Some(number.into())),
    bool => |flag| Self::Integer(Some(flag.into())),
    Option<i64> => |number| Self::Integer(number),
    &str => |text| Some(text).into(),
    &String => |text| Some(&**text).into(),
    &CompactString => |text| Some(&**text).into(),
    Option<&str> => |text| Self::Text(text.map(storable)),
    Option<&[u8]> => |bytes| Self::Bytes(bytes.map(Vec::from)),
    Timestamp => |time| Self::Time(time),
}

/// PostgreSQL's text cannot hold a NUL.
pub(super) fn storable(text: &str) -> CompactString {
    if text.contains('\0') { text.replace('\0', "\u{fffd}").into() } else { text.into() }
}

macro_rules! values {
    ($($value:expr),* $(,)?) => { vec![$($crate::store::database::Value::from($value)),*] };
}
pub(crate) use values;

/// A row, whose columns are taken from left to right. The tables' types decide what each holds.
pub(crate) struct Row(std::vec::IntoIter<Value>);

impl Row {
    pub(crate) fn maybe_integer(&mut self) -> Option<i64> {
        if let Some(Value::Integer(number)) = self.0.next() { number } else { None }
    }

    pub(crate) fn integer(&mut self) -> i64 {
        self.maybe_integer().unwrap_or_default()
    }

    /// A text that is mostly short enough to need no allocation.
    pub(crate) fn maybe_name(&mut self) -> Option<CompactString> {
        if let Some(Value::Text(text)) = self.0.next() { text } else { None }
    }

    pub(crate) fn name(&mut self) -> CompactString {
        self.maybe_name().unwrap_or_default()
    }

    pub(crate) fn maybe_text(&mut self) -> Option<String> {
        self.maybe_name().map(String::from)
    }

    pub(crate) fn text(&mut self) -> String {
        self.maybe_text().unwrap_or_default()
    }

    pub(crate) fn bytes(&mut self) -> Option<Vec<u8>> {
        if let Some(Value::Bytes(bytes)) = self.0.next() { bytes } else { None }
    }

    pub(crate) fn time(&mut self) -> Timestamp {
        match self.0.next() {
            Some(Value::Time(time)) => time,
            Some(Value::Text(Some(text))) => text.parse().unwrap_or_default(),
            _ => Timestamp::default(),
        }
    }
}

#[derive(Clone)]
pub(super) enum Location {
    Sqlite(PathBuf),
    Postgres(Box<PostgresServer>),
}

pub(crate) enum Connection {
    Sqlite(rusqlite::Connection),
    Postgres(PostgresConnection),
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::Store(format!("SQLite: {error}"))
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Store(PostgresLedger::classify(error).to_string())
    }
}

impl Connection {
    pub(super) fn open(location: &Location) -> Result<Self> {
        let (connection, settings) = match location {
            Location::Sqlite(path) => (Self::Sqlite(open_sqlite(path)?), SQLITE_SETTINGS),
            Location::Postgres(server) => {
                let sockets = SOCKETS.as_ref().map_err(|error| Error::Store(error.to_string()))?;
                let server = server.clone();
                let connecting = sockets.spawn(async move { server.connect(PATIENCE).await });
                let connected = pollster::block_on(connecting).map_err(std::io::Error::from)?;
                let connection = connected.map_err(|why| Error::Store(why.to_string()))?;
                (Self::Postgres(connection), POSTGRES_SETTINGS)
            }
        };
        connection.run(settings).map(|()| connection)
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self, Self::Postgres(connection) if connection.client.is_closed())
    }

    /// The one of two that this database understands.
    pub(crate) fn choose<T>(&self, sqlite: T, postgres: T) -> T {
        if matches!(self, Self::Sqlite(_)) { sqlite } else { postgres }
    }

    /// Runs statements that have no parameters.
    pub(super) fn run(&self, sql: &str) -> Result<()> {
        match self {
            Self::Sqlite(connection) => Ok(connection.execute_batch(sql)?),
            Self::Postgres(connection) => wait_for(connection.client.batch_execute(sql)),
        }
    }

    pub(crate) fn query(&self, sql: &str, parameters: Vec<Value>) -> Result<Vec<Row>> {
        match self {
            Self::Sqlite(connection) => on_sqlite(connection, sql, [parameters]),
            Self::Postgres(connection) => {
                let typed = parameters.iter().map(|value| match value {
                    Value::Integer(number) => (Box::new(number) as Parameter<'_>, Type::INT8),
                    Value::Text(text) => (Box::new(text.as_deref()) as _, Type::TEXT),
                    Value::Bytes(bytes) => (Box::new(bytes) as _, Type::BYTEA),
                    Value::Time(time) => (Box::new(time) as _, Type::TIMESTAMPTZ),
                });
                on_postgres(connection, sql, typed.collect())
            }
        }
    }

    /// Runs a statement once for each of `rows`, in one request to PostgreSQL. One that writes
    /// has `{from}` where a `FROM` clause would stand, and must not touch a row twice.
    pub(crate) fn for_each(
        &self,
        sql: &str,
        rows: impl IntoIterator<Item = Vec<Value>>,
    ) -> Result<Vec<Row>> {
        match self {
            Self::Sqlite(connection) => for_each_on_sqlite(connection, sql, rows),
            Self::Postgres(connection) => for_each_on_postgres(connection, sql, rows),
        }
    }
}

fn for_each_on_sqlite(
    connection: &rusqlite::Connection,
    sql: &str,
    rows: impl IntoIterator<Item = Vec<Value>>,
) -> Result<Vec<Row>> {
    // Outside a transaction, each row would lock and unlock the file.
    let own = connection.is_autocommit().then(|| connection.unchecked_transaction()).transpose()?;
    let found = on_sqlite(connection, &sql.replace("{from}", ""), rows)?;
    own.map(rusqlite::Transaction::commit).transpose()?;
    Ok(found)
}

fn for_each_on_postgres(
    connection: &PostgresConnection,
    sql: &str,
    rows: impl IntoIterator<Item = Vec<Value>>,
) -> Result<Vec<Row>> {
    let mut columns = Vec::<Vec<Value>>::new();
    for row in rows {
        columns.resize_with(row.len(), Vec::new);
        columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
    }
    if columns.is_empty() {
        return Ok(Vec::new());
    }
    let list =
        |prefix| Vec::from_iter((1..=columns.len()).map(|n| format!("{prefix}{n}"))).join(", ");
    let (from, sql) = (
        format!("FROM unnest({}) AS given({})", list("$"), list("c")),
        sql.replace('$', "given.c"),
    );
    let sql = match sql.contains("{from}") {
        true if sql.starts_with("DELETE") => {
            sql.replace("{from}", &from.replacen("FROM", "USING", 1))
        }
        true => sql.replace("{from}", &from),
        false => format!(
            "SELECT found.* {from}, LATERAL (SELECT * FROM ({sql}) AS one OFFSET 0) AS found"
        ),
    };
    on_postgres(connection, &sql, columns.iter().map(|column| array(column)).collect())
}

fn open_sqlite(path: &Path) -> Result<rusqlite::Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut connection = rusqlite::Connection::open_with_flags(path, flags)?;
    // SQLite's own waits grow so long that a busy writer would shut the others out.
    connection.busy_handler(Some(|tries: i32| {
        std::thread::sleep(Duration::from_millis(1));
        u128::from(tries.unsigned_abs()) < PATIENCE.as_millis()
    }))?;
    connection.set_prepared_statement_cache_capacity(64);
    Ok(connection)
}

impl rusqlite::ToSql for Value {
    fn to_sql(&self, to: Assign<'_>) -> rusqlite::Result<()> {
        match self {
            Self::Integer(number) => rusqlite::ToSql::to_sql(number, to),
            Self::Text(text) => rusqlite::ToSql::to_sql(&text.as_deref(), to),
            Self::Bytes(bytes) => rusqlite::ToSql::to_sql(bytes, to),
            // All of one length, so that they sort as text.
            Self::Time(time) => rusqlite::ToSql::to_sql(&format!("{time:.3}"), to),
        }
    }
}

fn on_sqlite(
    connection: &rusqlite::Connection,
    sql: &str,
    runs: impl IntoIterator<Item = Vec<Value>>,
) -> Result<Vec<Row>> {
    let mut statement = connection.prepare_cached(&sql.replace('$', "?"))?;
    let (columns, mut found) = (statement.column_count(), Vec::new());
    for parameters in runs {
        let mut rows = statement.query(params_from_iter(&parameters))?;
        while let Some(row) = rows.next()? {
            let value = |at| match row.get_ref_unwrap(at) {
                ValueRef::Text(text) => Value::Text(Some(String::from_utf8_lossy(text).into())),
                ValueRef::Blob(bytes) => Value::Bytes(Some(bytes.into())),
                other => Value::Integer(other.as_i64().ok()),
            };
            found.push(Row(Vec::from_iter((0..columns).map(value)).into_iter()));
        }
    }
    Ok(found)
}

type Parameter<'a> = Box<dyn ToSql + Sync + 'a>;

fn array<'a>(column: &'a [Value]) -> (Parameter<'a>, Type) {
    macro_rules! of {
        ($variant:ident, $item:expr, $type:ident) => {{
            let item =
                |value: &'a Value| if let Value::$variant(it) = value { $item(it) } else { None };
            (Box::new(Vec::from_iter(column.iter().map(item))) as Parameter<'a>, Type::$type)
        }};
    }
    match column[0] {
        Value::Integer(_) => of!(Integer, Option::as_ref, INT8_ARRAY),
        Value::Text(_) => of!(Text, Option::as_deref, TEXT_ARRAY),
        Value::Bytes(_) => of!(Bytes, Option::as_deref, BYTEA_ARRAY),
        Value::Time(_) => of!(Time, Some, TIMESTAMPTZ_ARRAY),
    }
}

/// A server that has vanished closes no socket.
fn wait_for<T>(request: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
    let _timers = SOCKETS.as_ref().map(|sockets| sockets.enter());
    let answer =
        pollster::block_on(tokio::task::unconstrained(tokio::time::timeout(2 * PATIENCE, request)));
    Ok(answer.map_err(|_| Error::Store("PostgreSQL does not answer".into()))??)
}

fn on_postgres(
    connection: &PostgresConnection,
    sql: &str,
    parameters: Vec<(Parameter<'_>, Type)>,
) -> Result<Vec<Row>> {
    let parameters =
        Vec::from_iter(parameters.iter().map(|(value, kind)| (&**value, kind.clone())));
    let read = |row: tokio_postgres::Row| {
        let value = |at: usize| {
            Ok(match *row.columns()[at].type_() {
                Type::INT8 => Value::Integer(row.try_get(at)?),
                Type::BYTEA => Value::Bytes(row.try_get(at)?),
                Type::TIMESTAMPTZ => Value::Time(row.try_get(at)?),
                _ => Value::Text(row.try_get::<_, Option<&str>>(at)?.map(CompactString::from)),
            })
        };
        Ok(Row((0..row.len()).map(value).collect::<Result<Vec<_>>>()?.into_iter()))
    };
    wait_for(connection.client.query_typed(sql, &parameters))?.into_iter().map(read).collect()
}
