//! The review store: a view of the dead-letter and review topics, and an outbox for the latter.

pub(crate) mod counts;
pub(crate) mod database;
pub(crate) mod events;
pub(crate) mod letters;
pub(crate) mod merge;
mod migrations;

use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use weirline_sinks::PostgresServer;

pub use self::counts::{Group, Summary};
use self::database::{Connection, Location};
use self::migrations::MIGRATIONS;
use crate::{Error, Result};

const MOST_IDLE: usize = 4;

/// Where dead letters are kept for review. Its tables are made, or migrated, at first use. Several
/// groups and processes may share it. It is cheap to clone.
#[derive(Clone)]
pub struct Store(Arc<Pool>);

struct Pool {
    location: Location,
    idle: Mutex<Vec<Connection>>,
    is_migrated: AtomicBool,
    /// Takes turns more fairly than the database's own lock.
    writing: Mutex<()>,
}

impl Store {
    /// In an SQLite file, which is created for its owner's eyes only.
    pub fn sqlite(path: impl Into<PathBuf>) -> Self {
        Self::at(Location::Sqlite(path.into()))
    }

    /// In the default schema of a PostgreSQL database. `url` is as for `psql`.
    pub fn postgres(url: &str) -> Result<Self> {
        Ok(Self::at(Location::Postgres(PostgresServer::parse(url).map_err(Error::Refused)?.into())))
    }

    fn at(location: Location) -> Self {
        let (idle, is_migrated, writing) = Default::default();
        Self(Arc::new(Pool { location, idle, is_migrated, writing }))
    }

    /// Its tables as SQL, for a PostgreSQL site that lets it create nothing.
    pub fn setup_sql(&self) -> Option<String> {
        let Location::Postgres(server) = &self.0.location else { return None };
        let script = migrations::script(MIGRATIONS, 0);
        let tables = script
            .lines()
            .filter_map(|line| line.strip_prefix("CREATE TABLE ")?.strip_suffix(" ("));
        let (tables, role) = (Vec::from_iter(tables).join(", "), server.role());
        Some(format!("{script}GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {role};\n"))
    }

    /// Whether it has its tables. This changes nothing.
    pub fn exists(&self) -> Result<bool> {
        if matches!(&self.0.location, Location::Sqlite(path) if !path.exists()) {
            return Ok(false);
        }
        Ok(migrations::version(&Connection::open(&self.0.location)?, MIGRATIONS)? > 0)
    }

    fn connect(&self) -> Result<Connection> {
        if self.0.is_migrated.load(Relaxed) {
            return Connection::open(&self.0.location);
        }
        if let Location::Sqlite(path) = &self.0.location {
            let mut file = std::fs::File::options();
            match file.write(true).create_new(true).mode(0o600).open(path) {
                Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => {
                    return Err(Error::Refused(format!(
                        "cannot create {}: {error}",
                        path.display()
                    )));
                }
                _ => {}
            }
        }
        let connection = Connection::open(&self.0.location)?;
        if migrations::version(&connection, MIGRATIONS)? < MIGRATIONS.len() {
            // SQLite refuses this at once, instead of waiting, if another process is at it too.
            let set_journal = || connection.run(connection.choose("PRAGMA journal_mode = WAL", ""));
            (0..1000).find_map(|_| set_journal().ok()).map_or_else(set_journal, Ok)?;
            Self::transact(&connection, |tx| migrations::migrate(tx, MIGRATIONS))?;
        }
        self.0.is_migrated.store(true, Relaxed);
        Ok(connection)
    }

    /// A connection whose work has failed is closed, which rolls it back.
    pub(crate) fn read<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let idle = std::iter::from_fn(|| self.0.idle.lock().pop()).find(|idle| !idle.is_closed());
        let connection = idle.map_or_else(|| self.connect(), Ok)?;
        let outcome = work(&connection)?;
        let mut idle = self.0.idle.lock();
        if idle.len() < MOST_IDLE {
            idle.push(connection);
        }
        Ok(outcome)
    }

    /// Runs `work` in a transaction. Writers take turns, so what one reads stays true.
    pub(crate) fn write<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let _turn = self.0.writing.lock();
        self.read(|connection| Self::transact(connection, work))
    }

    /// Runs `work` while no other process or thread does, so that nothing is sent twice. Writers go
    /// on meanwhile. The lock ends with its file or connection, also after a kill.
    pub(crate) fn as_sole_sender<T>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T>,
    ) -> Result<T> {
        let Location::Sqlite(path) = &self.0.location else {
            return self.read(|connection| {
                connection.run("SELECT pg_advisory_lock(hashtext('dead_letter_outbox'))")?;
                let outcome = work(connection)?;
                connection.run("SELECT pg_advisory_unlock_all()").map(|()| outcome)
            });
        };
        let lock = std::fs::File::create(path.with_added_extension("lock"))?;
        lock.lock()?;
        self.read(work)
    }

    fn transact<T>(
        connection: &Connection,
        work: impl FnOnce(&Connection) -> Result<T>,
    ) -> Result<T> {
        connection.run(connection.choose(
            "BEGIN IMMEDIATE",
            "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(hashtext('dead_letters'))",
        ))?;
        let outcome = work(connection)?;
        connection.run("COMMIT").map(|()| outcome)
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0.location {
            Location::Sqlite(path) => write!(f, "{}", path.display()),
            Location::Postgres(_) => f.write_str("PostgreSQL"),
        }
    }
}

/// The id after the highest in a table.
fn next_id(tx: &Connection, table: &str) -> Result<i64> {
    Ok(tx.query(&format!("SELECT max(id) FROM {table}"), Vec::new())?[0].integer() + 1)
}
