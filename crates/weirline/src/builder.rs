//! Setting up an engine, and running it with a handler.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use crate::calls::handler::{Batch, BlockingBatch, BlockingSingle, Emitting, Handler, Single};
use crate::kafka::inspection::{self, Inspection};
use crate::oauth::Tokens;
use crate::settings::{FOREVER, Settings};
use crate::{
    Client, DeadLetterPolicy, Error, Failure, Handle, LedgerPosition, OAuthToken, OnGap, Ordering,
    Output, Payload, Position, Problem, Record, ResumeFrom, Screen, Start, Tombstones, engine,
};

/// The consumer engine. Start with [`Engine::builder`].
#[derive(Debug)]
pub enum Engine {}

impl Engine {
    /// Sets up a member of `group`. `brokers` is a comma-separated list of `host:port`.
    pub fn builder(brokers: impl Into<String>, group: impl Into<String>) -> Builder {
        Builder {
            settings: Settings::new(brokers.into(), group.into()),
            shutdown: Box::pin(std::future::pending()),
            handle: Handle::new(),
        }
    }
}

/// An engine's settings. One of the `run` methods starts it.
#[must_use]
pub struct Builder {
    pub(crate) settings: Settings,
    shutdown: Pin<Box<dyn Future<Output = ()> + Send>>,
    handle: Handle,
}

/// # Source
impl Builder {
    /// Adds a topic to read.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        let topic = topic.into();
        if !self.settings.topics.contains(&topic) {
            self.settings.topics.push(topic);
        }
        self
    }

    /// Passes a librdkafka setting to every client. One that would break a promise, such as auto
    /// commit, is refused.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.properties.insert(name.into(), value.into());
        self
    }

    /// Passes a librdkafka setting to the consumer alone.
    pub fn consumer_property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.consumer_properties.insert(name.into(), value.into());
        self
    }

    /// Signs in with SASL OAUTHBEARER; set `security.protocol` too. `fetch` may block. It is called
    /// at the start, and again when its last token is half used up.
    pub fn oauth(
        mut self,
        fetch: impl Fn() -> Result<OAuthToken, Failure> + Send + Sync + 'static,
    ) -> Self {
        self.settings.tokens = Some(Tokens::new(Box::new(fetch)).into());
        self.property("sasl.mechanism", "OAUTHBEARER")
    }

    /// Where a group with no commit begins. The default is the earliest record.
    pub fn start(mut self, start: Start) -> Self {
        self.settings.start = start;
        self
    }

    /// What happens to records with a null value. By default the handler gets them.
    pub fn tombstones(mut self, tombstones: Tombstones) -> Self {
        self.settings.tombstones = tombstones;
        self
    }

    /// What happens when records are gone from the log. By default the engine stops.
    pub fn on_gap(mut self, on_gap: OnGap) -> Self {
        self.settings.on_gap = on_gap;
        self
    }
}

/// # Processing
impl Builder {
    /// Which records keep their order. The default is those of one key.
    pub fn ordering(mut self, ordering: Ordering) -> Self {
        self.settings.policy.ordering = ordering;
        self
    }

    /// The most calls in flight, over all partitions. The default is 64. The top rate is this
    /// times the batch size, divided by the time that a call takes.
    pub fn concurrency(mut self, calls: usize) -> Self {
        (self.settings.policy.concurrency, self.settings.policy.tunes_concurrency) = (calls, false);
        self
    }

    /// Finds how many calls the sink can take, up to `most`, and follows it. A sink shows its limit
    /// by answering more slowly, or with [`Failure::unavailable`].
    pub fn auto_concurrency(mut self, most: usize) -> Self {
        (self.settings.policy.concurrency, self.settings.policy.tunes_concurrency) = (most, true);
        self
    }

    /// The most calls in flight for one partition. By default there is no such limit.
    pub fn partition_concurrency(mut self, calls: std::num::NonZeroUsize) -> Self {
        self.settings.policy.partition_concurrency = calls.get();
        self
    }

    /// The most records a second that the whole group gives the handler, retries and replays
    /// included. Each member takes a share by the partitions that it owns. By default there is none.
    pub fn rate_limit(mut self, records_per_second: f64) -> Self {
        self.settings.policy.rate_limit = Some(records_per_second);
        self
    }

    /// How long one call may take before it is cancelled and counts as a failure. The default is
    /// 30 s. A cancelled call's write may still land.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.policy.timeout = timeout.min(FOREVER);
        self
    }

    /// The bytes of records held, the client's prefetch included. The default is 128 MiB. More
    /// lets other keys flow for longer past a stuck one.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.settings.memory = bytes;
        self
    }

    /// How long a partition with work may go without progress before it is reported as stalled.
    /// The default is 60 s.
    pub fn stall_after(mut self, duration: Duration) -> Self {
        self.settings.stall_after = duration.min(FOREVER);
        self
    }

    /// How often progress is committed, which bounds what a crash repeats. The default is 500 ms.
    pub fn commit_interval(mut self, interval: Duration) -> Self {
        self.settings.commit_interval = interval.min(FOREVER);
        self
    }

    /// Makes each commit a Kafka transaction, with the outputs, dead letters and retries of its
    /// records. Readers see them once it has committed, so the commit interval is their delay.
    pub fn transactions(mut self) -> Self {
        self.settings.transacts = true;
        self
    }

    /// How long a stop or a revoke may take. The default is 20 s. Calls that have not ended near
    /// the end of it are cancelled, and run again by the next owner.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.settings.shutdown_timeout = timeout.min(FOREVER);
        self
    }

    /// The most records in one call of a batch handler. The default is 500.
    pub fn batch_max_records(mut self, records: usize) -> Self {
        self.settings.policy.batch_records = records;
        self
    }

    /// How long a partition may gather records before it runs a batch that is not full. The
    /// default is 0: a batch is whatever is ready. Waiting trades latency for fewer calls.
    pub fn batch_max_wait(mut self, wait: Duration) -> Self {
        self.settings.policy.batch_wait = wait.min(FOREVER);
        self
    }
}

/// # Retries and dead letters
///
/// A record's attempts and deadline start to run once there is evidence against it: it failed,
/// a later call succeeded, and it failed again. So an outage of the sink dead-letters nothing.
impl Builder {
    /// The failed attempts after which a record is dead-lettered. The default is 10.
    pub fn retry_attempts(mut self, attempts: u32) -> Self {
        self.settings.policy.retry.attempts = attempts;
        self
    }

    /// How long a record may keep failing, and keep its key waiting. The default is 2 minutes.
    pub fn retry_deadline(mut self, deadline: Duration) -> Self {
        self.settings.policy.retry.deadline = deadline.min(FOREVER);
        self
    }

    /// The wait after a first failure, which doubles with each one after. The default is 100 ms.
    /// Jitter takes up to a fifth off each wait.
    pub fn retry_backoff(mut self, backoff: Duration) -> Self {
        self.settings.policy.retry.backoff = backoff.min(FOREVER);
        self
    }

    /// The longest wait between attempts. The default is 10 s.
    pub fn retry_max_backoff(mut self, backoff: Duration) -> Self {
        self.settings.policy.retry.max_backoff = backoff.min(FOREVER);
        self
    }

    /// Sends a record that has run out of retries through a retry topic for each of these delays,
    /// with a new budget after each, before it is dead-lettered. Later records of its key pass it.
    pub fn retry_topic_delays(mut self, delays: impl IntoIterator<Item = Duration>) -> Self {
        self.settings.topic_delays = delays.into_iter().map(|delay| delay.min(FOREVER)).collect();
        self
    }

    /// Where bad records go. The default is `<group>.dlq`. It is created if it is missing.
    pub fn dead_letter_topic(mut self, topic: impl Into<String>) -> Self {
        self.settings.dead_letter_topic = topic.into();
        self
    }

    /// What happens to a record that cannot succeed. By default it is dead-lettered.
    pub fn dead_letter_policy(mut self, policy: DeadLetterPolicy) -> Self {
        self.settings.policy.dead_letter = policy;
        self
    }

    /// How many more dead letters than successes there may be. The default is 1,000. Past it bad
    /// records wait, so that a bad release cannot empty the topic into the dead-letter topic.
    pub fn dead_letter_burst(mut self, burst: u64) -> Self {
        self.settings.policy.burst = burst;
        self
    }

    /// What a dead letter carries. The default is a copy of the record.
    pub fn dead_letter_payload(mut self, payload: Payload) -> Self {
        self.settings.payload = payload;
        self
    }

    /// Who looks after the dead letters, as shown in the status.
    pub fn dead_letter_owner(mut self, owner: impl Into<String>) -> Self {
        self.settings.owner = Some(owner.into());
        self
    }

    /// The handler's version, for the `x-handler-version` header of dead letters.
    pub fn handler_version(mut self, version: impl Into<String>) -> Self {
        self.settings.handler_version = Some(version.into());
        self
    }
}

/// # Validation and ledgers
///
/// `weirline-rules` and `weirline-sinks` are built on these.
impl Builder {
    /// Has every record pass `screen` just before each call of the handler.
    pub fn screen(mut self, screen: impl Screen) -> Self {
        self.settings.screen = Some(Arc::new(screen));
        self
    }

    /// Where records that the screen rejects go. The default is the dead-letter topic.
    pub fn quarantine_topic(mut self, topic: impl Into<String>) -> Self {
        self.settings.quarantine_topic = Some(topic.into());
        self
    }

    /// Declares that the sink keeps a ledger. Records then have a [`Tenure`](crate::Tenure), and a
    /// partition starts only once the broker has confirmed a commit of it.
    ///
    /// `positions` reads the ledger of a group, and may block. It is called at the start if the
    /// group lacks a commit, and again for as long as it fails with `unavailable`.
    pub fn ledger(
        mut self,
        positions: impl Fn(&str) -> Result<Vec<LedgerPosition>, Failure> + Send + Sync + 'static,
    ) -> Self {
        self.settings.ledger = Some(Arc::new(positions));
        self
    }

    /// Where to go on in a partition that the ledger knows and Kafka has no commit for. Without
    /// this, the engine stops with [`Error::NoCommit`].
    pub fn resume_from(mut self, from: ResumeFrom) -> Self {
        self.settings.resume_from = Some(from);
        self
    }

    /// Has a commit count only as far as the sink says that it has come, so that a sink which has
    /// lost its data is given it again. It suits a sink that takes partitions in order.
    ///
    /// `bookmarks` gives the next offset that the sink needs of each partition that it knows. It is
    /// called on each assignment, may block, and is called again while it fails with `unavailable`.
    pub fn bookmarks(
        mut self,
        bookmarks: impl Fn() -> Result<Vec<Position>, Failure> + Send + Sync + 'static,
    ) -> Self {
        self.settings.bookmarks = Some(Arc::new(bookmarks));
        self
    }
}

/// # Running
///
/// Each `run` method returns `Ok` after a graceful stop, with or without dead letters. Dropping
/// its future starts a graceful stop in the background.
///
/// Async handlers run on a tokio runtime that the engine owns, so that one that blocks its thread
/// stalls neither your application nor the engine. Tasks that a handler spawns end with the run.
impl Builder {
    /// Stops gracefully when `signal` completes.
    pub fn shutdown_on(mut self, signal: impl Future + Send + 'static) -> Self {
        self.shutdown = Box::pin(async move { drop(signal.await) });
        self
    }

    /// Stops when all that was in the topics at the start is settled and committed.
    pub fn until_caught_up(mut self) -> Self {
        self.settings.until_caught_up = true;
        self
    }

    /// Makes a span of each call with OpenTelemetry's global tracer and propagator. It is a child of
    /// its record's `traceparent`, or in a batch is linked to each, and is current during the call.
    #[cfg(feature = "opentelemetry")]
    pub fn traces(mut self) -> Self {
        self.settings.traces = true;
        self
    }

    /// A handle to watch and steer the engine once it runs.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Everything that is wrong with the settings, found without a connection.
    pub fn problems(&self) -> Vec<Problem> {
        self.settings.problems()
    }

    /// Looks at the brokers, topics and group, and changes nothing. It blocks for a few seconds
    /// at most when there is no answer.
    pub fn inspect(&self) -> Inspection {
        inspection::inspect(&self.settings)
    }

    /// A client for this engine's topics, outside its group. It connects when it is first used.
    pub fn client(&self) -> Client {
        Client::new(self.settings.clone())
    }

    /// Runs an async handler on each record.
    pub async fn run<F, Fut>(self, handler: F) -> Result<(), Error>
    where
        F: Fn(Record) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send,
    {
        self.launch(Single(handler)).await
    }

    /// Runs an async handler on batches. A batch holds records of one partition, in offset order,
    /// and may hold several of one key.
    ///
    /// A handler that fails must leave none of its batch applied, or be idempotent: the records
    /// are run again in smaller batches, until the bad ones stand alone.
    pub async fn run_batch<F, Fut>(self, handler: F) -> Result<(), Error>
    where
        F: Fn(Vec<Record>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send,
    {
        self.launch(Batch(handler)).await
    }

    /// Runs a blocking handler on each record, with one thread for each call in flight.
    ///
    /// A call that times out cannot be stopped, so its thread is given up and replaced. With 256
    /// given up (or `concurrency`, if that is more), none is replaced until one returns.
    pub async fn run_blocking<F>(self, handler: F) -> Result<(), Error>
    where
        F: Fn(Record) -> Result<(), Failure> + Send + Sync + 'static,
    {
        self.launch(BlockingSingle(handler)).await
    }

    /// Runs a blocking handler on batches, as [`run_batch`](Self::run_batch) and
    /// [`run_blocking`](Self::run_blocking) describe.
    pub async fn run_blocking_batch<F>(self, handler: F) -> Result<(), Error>
    where
        F: Fn(Vec<Record>) -> Result<(), Failure> + Send + Sync + 'static,
    {
        self.launch(BlockingBatch(handler)).await
    }

    /// Runs an async handler that gives records to write, in [transactions](Self::transactions).
    ///
    /// A `read_committed` reader sees each record's outputs once, and each key's in order. The
    /// handler itself runs again for all since the last commit if a transaction fails. A record is
    /// rejected if a topic can never take one of its outputs.
    pub async fn run_emitting<F, Fut, I>(self, handler: F) -> Result<(), Error>
    where
        F: Fn(Record) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<I, Failure>> + Send,
        I: IntoIterator<Item = Output>,
    {
        let refusals = self.settings.refusals.clone();
        self.transactions().launch(Emitting(handler, refusals)).await
    }

    async fn launch<H: Handler>(mut self, handler: H) -> Result<(), Error> {
        let problems = self.problems();
        if !problems.is_empty() {
            return Err(Error::Settings(problems));
        }
        self.settings.policy.hold_memory = self.settings.memory / 4;
        if !H::TAKES_BATCHES {
            self.settings.policy.batch_records = 1;
        }
        #[cfg(feature = "opentelemetry")]
        if self.settings.traces {
            let traced = crate::calls::traces::Traced::new(handler, &self.settings.group);
            return engine::run(self.settings, Arc::new(traced), self.handle, self.shutdown).await;
        }
        engine::run(self.settings, Arc::new(handler), self.handle, self.shutdown).await
    }
}

// Client properties are left out, as they hold secrets.
impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut shown = f.debug_struct("Builder");
        macro_rules! show {
            ($($name:ident)*) => { $(shown.field(stringify!($name), &self.settings.$name);)* };
        }
        show!(group topics start tombstones on_gap policy memory stall_after commit_interval);
        show!(shutdown_timeout topic_delays dead_letter_topic payload transacts);
        shown.finish_non_exhaustive()
    }
}
