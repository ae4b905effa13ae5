//! Lands records in a PostgreSQL table.

mod binary;
mod books;
mod catalog;
mod connection;
mod copy;
mod ledger;
mod search;
mod write;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_postgres::error::SqlState;
use weirline::{Builder, Error, Failure, FailureKind, Record};

use self::catalog::Target;
pub use self::connection::{PostgresConnection, PostgresServer};
pub use self::ledger::PostgresLedger;
use crate::sql::suspects::reject_misfit;
use crate::sql::{Delivery, SqlOptions};

/// Deadlocks and serialisation failures in a row, after which the sink counts as overloaded.
const CONFLICTS: u32 = 5;
/// Batches that touch the same rows would deadlock again and again, at a second each. So after a
/// conflict they take turns for this long, with those of other members too.
const TURNS: Duration = Duration::from_secs(10);
/// Enough connections to keep a small server busy while some wait for its disk.
const CONCURRENCY: usize = 6;
const CONFLICT: &str = "Conflict";

/// Lands records in a PostgreSQL table, in batches that give the same result as their rows one by
/// one. An outage, a failover or a missing grant makes records wait.
pub struct PostgresSink {
    server: PostgresServer,
    options: SqlOptions,
    idle: Mutex<Vec<PostgresConnection>>,
    /// With when it was last seen.
    target: Mutex<Option<(Arc<Target>, Instant)>>,
    conflict_at: Mutex<Option<Instant>>,
}

/// What a database error means: a bad record, a passing conflict, or a broken sink.
fn classify(error: &tokio_postgres::Error, quotes: bool) -> Failure {
    let Some(cause) = error.as_db_error() else {
        let source = std::error::Error::source(error).map(|source| format!(": {source}"));
        return Failure::unavailable(format!("PostgreSQL: {error}{}", source.unwrap_or_default()));
    };
    let code = cause.code().code();
    // Bad data, a broken constraint, a trigger's refusal, or a value past a limit of the server's.
    let is_about_data = ["22", "23", "44", "P0", "54"].contains(&&code[..2]) || code == "21000";
    // A sequence, or the server's transaction ids, running out is in those classes too.
    let has_run_out =
        code == "2200H" || cause.routine().is_some_and(|name| name.starts_with("GetNew"));
    let is_the_record = is_about_data && !has_run_out;
    let message = match quotes || !is_the_record {
        true => format!("PostgreSQL: {} ({code})", cause.message()),
        false => format!("PostgreSQL: error {code} {}", cause.constraint().unwrap_or_default()),
    };
    match cause.code() {
        _ if is_the_record => Failure::reject(message),
        &SqlState::T_R_DEADLOCK_DETECTED | &SqlState::T_R_SERIALIZATION_FAILURE => {
            Failure::unavailable(message).class(CONFLICT)
        }
        _ => Failure::unavailable(message),
    }
}

/// For a statement that no record's contents can fail.
fn broken(error: tokio_postgres::Error) -> Failure {
    let failure = classify(&error, true);
    if failure.kind() == FailureKind::Reject {
        Failure::unavailable(failure.to_string())
    } else {
        failure
    }
}

impl PostgresSink {
    /// Makes the sink, without connecting. `url` is as for `psql`.
    pub fn new(url: &str, options: SqlOptions) -> Result<Self, Error> {
        Ok(Self {
            server: PostgresServer::parse(url).map_err(Error::Sink)?,
            options,
            idle: Mutex::default(),
            target: Mutex::default(),
            conflict_at: Mutex::default(),
        })
    }

    /// Its options.
    pub fn options(&self) -> &SqlOptions {
        &self.options
    }

    /// The tables and grants that the sink needs, as SQL for a site that lets it create nothing.
    pub fn setup_sql(&self) -> String {
        const SEQUENCES: &str =
            "-- A serial column also needs USAGE on its sequence, which `weirline check` names.\n";
        let role = self.server.role();
        let rights = catalog::rights(&self.options).join(", ");
        let grant = format!(
            "GRANT {rights} ON {} TO {role};\n{SEQUENCES}",
            catalog::quoted_name(&self.options.table)
        );
        match self.options.delivery {
            Delivery::AtLeastOnce => grant,
            Delivery::ExactlyOnce => format!(
                "{}GRANT SELECT, INSERT, UPDATE, DELETE ON weirline_ledger, weirline_unapplied TO {role};\n{grant}",
                crate::sql::ledger::CREATE
            ),
        }
    }

    /// Every problem with the server, the table, its columns and the grants. It changes nothing,
    /// and blocks for a few seconds at most.
    pub fn check(&self) -> Vec<String> {
        let found = self.server.ask(async |client| catalog::problems(client, &self.options).await);
        found.unwrap_or_else(|failure| vec![failure.to_string()])
    }

    /// Gives `engine` the settings that suit this sink, which later ones override.
    pub fn suit(&self, engine: Builder) -> Builder {
        engine.concurrency(CONCURRENCY).batch_max_records(SqlOptions::BATCH_RECORDS)
    }

    /// Runs `engine` into this sink.
    pub async fn run(self, engine: Builder) -> Result<(), Error> {
        let engine = self.prepare(engine)?;
        let (sink, handle) = (Arc::new(self), engine.handle());
        let write = move |records: Vec<Record>| {
            let (sink, handle) = (sink.clone(), handle.clone());
            async move {
                let written = sink.write(&records).await?;
                handle.count_skipped(records.len().saturating_sub(written) as u64);
                Ok(())
            }
        };
        engine.run_batch(write).await
    }

    /// Sets `engine` up for a batch handler of your own that calls [`write`](Self::write).
    pub fn prepare(&self, mut engine: Builder) -> Result<Builder, Error> {
        self.options.permits(&engine)?;
        if self.options.delivery == Delivery::ExactlyOnce {
            engine = ledger::attach(engine, self.server.clone());
        }
        Ok(engine.timeout(Duration::MAX))
    }

    /// Lands one call's records, and gives how many of them changed the table.
    pub async fn write(&self, records: &[Record]) -> Result<usize, Failure> {
        let known = self.target.lock().clone();
        known.map_or(Ok(()), |(known, seen_at)| reject_misfit(&known.table, seen_at, records))?;
        let timeout = self.options.timeout;
        let late = |_| Failure::unavailable(format!("PostgreSQL gave no answer in {timeout:?}"));
        tokio::time::timeout(timeout, self.connect_and_write(records)).await.map_err(late)?
    }

    /// A connection is used again only if its transaction is known to have ended.
    async fn connect_and_write(&self, records: &[Record]) -> Result<usize, Failure> {
        let idle = std::iter::from_fn(|| self.idle.lock().pop())
            .find(|connection| !connection.client.is_closed());
        let connection = match idle {
            Some(connection) => connection,
            None => self.server.connect(self.options.timeout).await?,
        };
        let mut conflicts = 0;
        loop {
            let written = self.transact(&connection, records).await;
            if let Err(failure) = &written {
                let is_conflict = failure.class_name() == Some(CONFLICT);
                if failure.kind() != FailureKind::Reject && !is_conflict {
                    return written;
                }
                connection.client.batch_execute("ROLLBACK").await.map_err(broken)?;
                if is_conflict && conflicts < CONFLICTS {
                    conflicts += 1;
                    *self.conflict_at.lock() = Some(Instant::now());
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(..10 << conflicts)))
                        .await;
                    continue;
                }
            }
            self.idle.lock().push(connection);
            return written;
        }
    }

    async fn transact(
        &self,
        connection: &PostgresConnection,
        records: &[Record],
    ) -> Result<usize, Failure> {
        let client = &connection.client;
        let target = self.begin(client).await?;
        let entry = match self.options.delivery {
            Delivery::ExactlyOnce => Some(ledger::claim(client, records).await?),
            Delivery::AtLeastOnce => None,
        };
        let is_new = entry.as_ref().map_or_else(|| vec![true; records.len()], |e| e.is_new.clone());
        let failed = |error| classify(&error, self.options.quote_errors);
        let written = write::apply(client, &target, records, &is_new, failed).await?;
        if let Some(entry) = entry {
            ledger::record(client, entry).await?;
        }
        client.batch_execute("COMMIT").await.map_err(failed)?;
        Ok(written)
    }

    /// Begins a transaction in which the table cannot change, and gives the table as it is. Binary
    /// data for a column whose type has changed could be stored as another value.
    async fn begin(&self, client: &tokio_postgres::Client) -> Result<Arc<Target>, Failure> {
        let known = self.target.lock().clone().map(|(target, _)| target);
        if known.is_none() && self.options.delivery == Delivery::ExactlyOnce {
            ledger::create(client).await?;
        }
        let name = match &known {
            Some(known) => known.table.name.clone(),
            None => catalog::find(client, &self.options.table).await?,
        };
        let takes_turns = self.conflict_at.lock().is_some_and(|at| at.elapsed() < TURNS);
        let lock =
            if takes_turns { "pg_advisory_xact_lock" } else { "pg_advisory_xact_lock_shared" };
        let key = crc32fast::hash(name.as_bytes()) >> 1;
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT {lock}(hashtext('weirline'), {key}); \
             LOCK TABLE ONLY {name} IN ROW EXCLUSIVE MODE"
        );
        let (_, shape) =
            tokio::try_join!(client.batch_execute(&begin), catalog::shape(client, &name))
                .map_err(broken)?;
        let target = match known {
            Some(known) if known.shape == shape => known,
            _ => {
                let earlier = known.as_ref().map(|known| &known.table);
                Arc::new(catalog::describe(client, name, &self.options, earlier).await?)
            }
        };
        *self.target.lock() = Some((target.clone(), Instant::now()));
        Ok(target)
    }
}
