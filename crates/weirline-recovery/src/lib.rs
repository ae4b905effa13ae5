//! The way of a Weirline dead letter from "what failed" to "it landed once": a store to review
//! them in, correction, replay, a web console and an audit.
//!
//! A running engine needs no set-up to take replays. Describe it here with the same builder.
//!
//! ```no_run
//! use weirline::Engine;
//! use weirline_recovery::{Act, Recovery, Selection, Store};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let engine = Engine::builder("localhost:9092", "billing").topic("payments");
//! let recovery = Recovery::new(&engine, Store::sqlite("review.db"));
//! recovery.run(recovery.engine().until_caught_up()).await?; // topics into the store
//!
//! let chosen = recovery.select(&Selection { partner: Some("acme".into()), ..Selection::default() })?;
//! let act = Act { why: Some("their dates are fixed".into()), ..Act::by("ops") };
//! let sent = recovery.replay(&chosen, &act, |_| true)?;
//! println!("{} are on their way", sent.done);
//! # Ok(()) }
//! ```
//!
//! Except for [`Recovery::run`] and [`Console::serve`], every method blocks.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod actions;
mod audit;
mod console;
mod export;
mod foreign;
mod holds;
mod intake;
mod letter;
mod relay;
mod replay;
mod selection;
mod store;

use std::sync::Arc;

use weirline::{Builder, Client, Failure, Grant, Resource};
use weirline_rules::Rules;

pub use actions::{Act, Progress};
pub use audit::{Audit, AuditOptions, Finding, Line};
pub use console::Console;
pub use export::{Format, Shown};
pub use holds::{Hold, Holds, Waiter};
pub use letter::{Letter, State, Step};
pub use replay::{Outcomes, Preview};
pub use selection::{Cursor, Page, Selected, Selection, parse_time};
pub use store::{Group, Store, Summary};

/// Why something could not be done.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request makes no sense, or is not allowed.
    #[error("{0}")]
    Refused(String),
    /// No dead letter of the group has this id.
    #[error("there is no dead letter {0}")]
    Unknown(i64),
    /// The review store cannot be used at the moment.
    #[error("the review store: {0}")]
    Store(String),
    /// Kafka, or the engine that reads it, failed.
    #[error(transparent)]
    Kafka(#[from] weirline::Error),
    /// The sink, the rules or a record cannot be read.
    #[error(transparent)]
    Unreadable(#[from] Failure),
    /// A file or socket failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

type Result<T, E = Error> = std::result::Result<T, E>;

/// One consumer group's dead letters. It is cheap to clone.
#[derive(Clone)]
#[must_use]
pub struct Recovery {
    client: Arc<Client>,
    store: Store,
    rules: Rules,
    more_topics: Vec<String>,
    max_replays: u32,
    needs_force: bool,
}

impl Recovery {
    /// For the group, topics and brokers of `engine`. Nothing is opened until it is needed.
    pub fn new(engine: &Builder, store: Store) -> Self {
        Self {
            client: engine.client().into(),
            store,
            rules: Rules::default(),
            more_topics: Vec::new(),
            max_replays: 10,
            needs_force: false,
        }
    }

    /// The rules that dry runs, corrections and audits go by. They should be the engine's.
    pub fn rules(self, rules: Rules) -> Self {
        Self { rules, ..self }
    }

    /// Also reads this topic of dead letters, such as one that Spring Kafka or Kafka Connect fills.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.more_topics.push(topic.into());
        self
    }

    /// How often one record may be replayed. The default is 10.
    pub fn max_replays(self, max_replays: u32) -> Self {
        Self { max_replays, ..self }
    }

    /// Refuses replays that are not [forced](Act::force), as they could undo later records. That
    /// cannot happen to a key that is held.
    pub fn needs_force(self, needs_force: bool) -> Self {
        Self { needs_force: needs_force && !self.client.holds_keys(), ..self }
    }

    /// The group whose dead letters these are.
    pub fn group(&self) -> &str {
        self.client.group()
    }

    /// The rights that it needs beyond [those of the engine](Client::grants).
    pub fn grants(&self) -> Vec<Grant> {
        let group =
            (!self.dead_letter_topics().is_empty()).then(|| Resource::Group(self.recovery_group()));
        let resources =
            group.into_iter().chain(self.more_topics.iter().cloned().map(Resource::Topic));
        resources.map(|resource| Grant { resource, operations: &["Read"] }).collect()
    }

    fn recovery_group(&self) -> String {
        format!("{}.recovery", self.group())
    }

    /// Where they are kept.
    pub fn store(&self) -> &Store {
        &self.store
    }

    fn dead_letter_topics(&self) -> Vec<String> {
        let mut topics = [self.client.dead_letter_topics(), self.more_topics.clone()].concat();
        topics.sort();
        topics.dedup();
        topics
    }
}

impl std::fmt::Debug for Recovery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recovery")
            .field("group", &self.group())
            .field("max_replays", &self.max_replays)
            .finish_non_exhaustive()
    }
}

fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// The moment so many milliseconds after 1970, within the years that both databases take.
fn time(milliseconds: i64) -> jiff::Timestamp {
    const YEAR_9999: i64 = 253_370_764_800_000;
    jiff::Timestamp::from_millisecond(milliseconds.clamp(0, YEAR_9999)).expect("it is in range")
}
