//! A Kafka consumer engine in which a bad record fails alone.
//!
//! You write a handler. The engine runs it on many keys at once, in strict order for each key,
//! retries what fails, sets aside what cannot succeed, and commits only what is safe.
//!
//! ```no_run
//! use weirline::{Engine, Failure, Record};
//! # #[derive(serde::Deserialize)] struct Payment {}
//! # async fn charge(_: String, _: Payment) -> std::io::Result<()> { Ok(()) }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), weirline::Error> {
//!     Engine::builder("localhost:9092", "billing") // brokers, group
//!         .topic("payments")
//!         .concurrency(256)
//!         .run(|record: Record| async move {
//!             let payment: Payment = record.json()?; // bad JSON is a rejection
//!             charge(record.id(), payment).await.map_err(Failure::retry)
//!         })
//!         .await
//! }
//! ```
//!
//! [`Builder`] has the settings and the handler forms, [`Failure`] tells the engine what a failure
//! means, and [`Handle`] watches and steers a running engine.
//!
//! The engine installs no signal handler or log subscriber, and opens no port. It logs through
//! [`tracing`], without keys or payloads.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod builder;
mod calls;
mod chunk;
mod client;
mod dead_letter;
mod engine;
mod error;
mod failure;
mod forwarder;
mod handle;
mod headers;
mod holds;
mod kafka;
mod oauth;
mod output;
mod record;
mod replay;
mod review;
mod screen;
mod settings;
mod status;
mod telemetry;
mod tenure;
mod time;

// It is a dependency only to pin librdkafka's release.
use rdkafka_sys as _;

pub use builder::{Builder, Engine};
pub use client::{Client, ReplayRequest};
pub use dead_letter::DeadLetter;
pub use error::{Error, Position, Problem};
pub use failure::Failure;
pub use forwarder::Forwarder;
pub use handle::{ControlError, Handle};
pub use holds::{HeldKey, HeldLetter};
pub use kafka::inspection::{DeadLetterTopic, Inspection, PartitionStart};
pub use kafka::needs::{Grant, OwnTopic, Resource};
pub use oauth::OAuthToken;
pub use output::Output;
pub use record::{Header, Record, RecordBuilder};
pub use replay::{Replay, ReplayOutcome};
pub use review::{ReviewAction, ReviewEvent};
pub use screen::{Screen, Screening};
pub use settings::{OnGap, Payload, Start, Tombstones};
pub use status::{
    BlockedBy, Brokers, Culprit, Finding, Flow, GroupWatch, HotKey, Latency, PartitionStatus,
    State, Status,
};
pub use tenure::{LedgerPosition, ResumeFrom, Tenure};
pub use weirline_core::{DeadLetterPolicy, FailureKind, HELD_KEY, Ordering};
