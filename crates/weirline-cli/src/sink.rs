//! The sink that a config names.

use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use weirline::{Builder, Failure, Grant};
use weirline_sinks::{
    Books, HttpSink, KafkaSink, PostgresSink, SqlOptions, SqliteSink, StdoutSink,
};

/// A config's `[sink.*]`.
#[allow(missing_docs)]
pub enum Sink {
    Http(HttpSink),
    Postgres(Box<PostgresSink>),
    Sqlite(Box<SqliteSink>),
    Kafka(KafkaSink),
    Stdout(StdoutSink),
}

impl Sink {
    pub(crate) fn with_its_defaults(&self, engine: Builder) -> Builder {
        match self {
            Self::Postgres(sink) => sink.suit(engine),
            Self::Sqlite(sink) => sink.suit(engine),
            Self::Kafka(sink) => sink.suit(engine),
            Self::Stdout(sink) => sink.suit(engine),
            Self::Http(_) => engine,
        }
    }

    /// The ceiling for `concurrency = "auto"`. Each call to PostgreSQL takes a connection.
    pub(crate) fn most_concurrency(&self) -> usize {
        match self {
            Self::Postgres(_) => 32,
            Self::Kafka(_) => KafkaSink::CONCURRENCY,
            _ => 1024,
        }
    }

    pub(crate) async fn run(self, engine: Builder) -> Result<(), weirline::Error> {
        match self {
            Self::Http(sink) => sink.run(engine).await,
            Self::Postgres(sink) => sink.run(engine).await,
            Self::Sqlite(sink) => sink.run(engine).await,
            Self::Kafka(sink) => sink.run(engine).await,
            Self::Stdout(sink) => sink.run(engine).await,
        }
    }

    /// Sets `engine` up for a batch handler that calls the sink's `write`, with its ledger if it
    /// keeps one.
    pub fn prepare(&self, engine: Builder) -> Result<Builder, weirline::Error> {
        match self {
            Self::Http(sink) => Ok(sink.prepare(engine)),
            Self::Postgres(sink) => sink.prepare(engine),
            Self::Sqlite(sink) => sink.prepare(engine),
            Self::Kafka(_) | Self::Stdout(_) => Ok(engine),
        }
    }

    /// Says what it is, or all that is wrong with it, without writing to it.
    pub(crate) fn probe(&self, engine: &Builder) -> Result<String, Vec<String>> {
        let ready = || "its table, columns and rights are as they should be".into();
        match self {
            Self::Http(sink) => connect_to(sink).map_err(|why| vec![why]),
            Self::Postgres(sink) => Some(sink.check())
                .filter(|problems| !problems.is_empty())
                .map_or_else(|| Ok(ready()), Err),
            Self::Sqlite(sink) => {
                sink.check().map(|()| ready()).map_err(|why| vec![why.to_string()])
            }
            Self::Kafka(sink) => sink
                .check(engine)
                .map(|()| "its topic exists".into())
                .map_err(|why| vec![why.to_string()]),
            Self::Stdout(_) => Ok("standard output".into()),
        }
    }

    pub(crate) fn sql_options(&self) -> Option<&SqlOptions> {
        match self {
            Self::Postgres(sink) => Some(sink.options()),
            Self::Sqlite(sink) => Some(sink.options()),
            _ => None,
        }
    }

    /// An SQL sink's table, for an audit.
    pub fn books(&self, key: &[String], sum: Option<&str>) -> Option<Result<Books, Failure>> {
        match self {
            Self::Postgres(sink) => Some(sink.books(key, sum)),
            Self::Sqlite(sink) => Some(sink.books(key, sum)),
            _ => None,
        }
    }

    pub(crate) fn grant(&self) -> Option<Grant> {
        if let Self::Kafka(sink) = self { Some(sink.grant()) } else { None }
    }

    pub(crate) fn setup_sql(&self) -> Option<String> {
        match self {
            Self::Postgres(sink) => Some(sink.setup_sql()),
            Self::Sqlite(sink) => Some(sink.setup_sql().into()),
            _ => None,
        }
    }
}

fn connect_to(sink: &HttpSink) -> Result<String, String> {
    let address = sink.address();
    let connect = |to| TcpStream::connect_timeout(&to, Duration::from_secs(3));
    let connected = address.to_socket_addrs().and_then(|all| {
        let no_address = Err(std::io::ErrorKind::AddrNotAvailable.into());
        all.fold(no_address, |so_far, to| so_far.or_else(|_| connect(to)))
    });
    match connected {
        Ok(_) => Ok(format!("{address} accepts connections; nothing was posted")),
        Err(error) => Err(format!(
            "cannot connect to {address}: {error}. Check sink.http.url, and that the service is up"
        )),
    }
}
