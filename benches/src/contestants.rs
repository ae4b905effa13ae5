//! Who takes part.

pub(crate) const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers/peers");

/// A name, the program that runs it, and that program's name for it.
pub(crate) type Contestant = (&'static str, &'static str, &'static str);

pub(crate) const WEIRLINE: Contestant = ("Weirline", "pass", "weirline");
pub(crate) const MIMALLOC: Contestant = ("Weirline, mimalloc", "pass-mimalloc", "weirline");
pub(crate) const BATCH: Contestant = ("Weirline, batch handler", "pass", "weirline-batch");
pub(crate) const BLOCKING: Contestant = ("Weirline, blocking handler", "pass", "weirline-blocking");
pub(crate) const BARE: Contestant = ("bare rdkafka poll", "pass", "bare");
pub(crate) const TIMERS: Contestant = ("tokio tasks, no Kafka", "pass", "timers");
pub(crate) const JAVA: Contestant = ("bare Java loop", PEERS, "loop");
pub(crate) const SPRING: Contestant = ("Spring Kafka", PEERS, "spring");
pub(crate) const PARALLEL: Contestant = ("Parallel Consumer", PEERS, "parallel-consumer");
pub(crate) const BINARY: Contestant = ("weirline run", "weirline", "");
pub(crate) const IN_SQLITE: Contestant = ("review store in SQLite", "weirline", "sqlite");
pub(crate) const IN_POSTGRES: Contestant = ("review store in PostgreSQL", "weirline", "postgres");
pub(crate) const HOLDING: Contestant = ("100,000 keys held", "pass", "held");
pub(crate) const NOT_HOLDING: Contestant = ("no key held", "pass", "unheld");
pub(crate) const EXACTLY_ONCE: Contestant = ("exactly once", "weirline", "exactly_once");
pub(crate) const AT_LEAST_ONCE: Contestant = ("at least once", "weirline", "at_least_once");
pub(crate) const COPY: Contestant = ("bare binary COPY", PEERS, "copy");
pub(crate) const POSTER: Contestant = ("bare reqwest loop", "pass", "bare");
pub(crate) const SCRAPED: Contestant = ("scraped every second", "pass", "1");
pub(crate) const NOT_SCRAPED: Contestant = ("never scraped", "pass", "0");
pub(crate) const MEMBERS: [Contestant; 3] =
    [("1 member", "pass", "1"), ("2 members", "pass", "2"), ("4 members", "pass", "4")];
pub(crate) const SIZES: [Contestant; 2] =
    [("1 million", "pass", "1000000"), ("10 million", "pass", "10000000")];
