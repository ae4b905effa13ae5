//! Ready-made handlers for the Weirline engine. Each uses only its public API.
//!
//! ```no_run
//! use weirline::Engine;
//! use weirline_sinks::{HttpOptions, HttpSink};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let sink = HttpSink::new(HttpOptions::new("http://localhost:8080/events"))?;
//! sink.run(Engine::builder("localhost:9092", "billing").topic("payments")).await?;
//! # Ok(()) }
//! ```

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod envelope;
mod http;
mod kafka;
mod postgres;
pub mod spelling;
mod sql;
mod sqlite;
mod stdout;

pub use envelope::Body;
pub use http::{HttpError, HttpOptions, HttpSink};
pub use kafka::KafkaSink;
pub use postgres::{PostgresConnection, PostgresLedger, PostgresServer, PostgresSink};
pub use sql::books::{Books, Posting};
pub use sql::{Delivery, Mode, OnConflict, SqlOptions};
pub use sqlite::{SqliteLedger, SqliteSink};
pub use stdout::StdoutSink;
pub use {rusqlite, tokio_postgres};
