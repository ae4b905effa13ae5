//! Runs each workload for every contestant in turn, and holds the medians to the targets.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::ensure;
use clap::{Parser, ValueEnum};
use comfy_table::{Table, presets};
use serde_json::Value;
use weirline_testkit::{Cluster, ClusterOptions, Kafka, Postgres, unique};

use crate::{http, policies, review, sql};

const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers/peers");
const FIGURES: &[&str] = &[
    "decide_p99_us",
    "records_per_s",
    "cpu_ns_per_record",
    "p50_ms",
    "p99_ms",
    "cpu_percent",
    "mean_wait_ms",
    "peak_rss_mib",
    "hot_key_busy",
    "cold_keys_done_ms",
    "dead_letters_per_s",
    "intake_per_s",
    "replay_per_s",
    "slowest_page_ms",
    "slowest_list_ms",
];

/// A name, the program that runs it, and that program's name for it.
type Contestant = (&'static str, &'static str, &'static str);

const WEIRLINE: Contestant = ("Weirline", "pass", "weirline");
const MIMALLOC: Contestant = ("Weirline, mimalloc", "pass-mimalloc", "weirline");
const BATCH: Contestant = ("Weirline, batch handler", "pass", "weirline-batch");
const BLOCKING: Contestant = ("Weirline, blocking handler", "pass", "weirline-blocking");
const BARE: Contestant = ("bare rdkafka poll", "pass", "bare");
const TIMERS: Contestant = ("tokio tasks, no Kafka", "pass", "timers");
const JAVA: Contestant = ("bare Java loop", PEERS, "loop");
const SPRING: Contestant = ("Spring Kafka", PEERS, "spring");
const PARALLEL: Contestant = ("Parallel Consumer", PEERS, "parallel-consumer");
const BINARY: Contestant = ("weirline run", "weirline", "");
const IN_SQLITE: Contestant = ("review store in SQLite", "weirline", "sqlite");
const IN_POSTGRES: Contestant = ("review store in PostgreSQL", "weirline", "postgres");
const HOLDING: Contestant = ("100,000 keys held", "pass", "held");
const NOT_HOLDING: Contestant = ("no key held", "pass", "unheld");
const EXACTLY_ONCE: Contestant = ("exactly once", "weirline", "exactly_once");
const AT_LEAST_ONCE: Contestant = ("at least once", "weirline", "at_least_once");
const COPY: Contestant = ("bare binary COPY", PEERS, "copy");
const POSTER: Contestant = ("bare reqwest loop", "pass", "bare");

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Workload {
    Drain,
    Slow,
    Wide,
    Faults,
    Skew,
    Holds,
    Transactions,
    Latency,
    Idle,
    Http,
    Postgres,
    Isolation,
    Review,
    Audit,
}

/// Measures Weirline beside its peers and the bare client, on real Kafka.
#[derive(Parser)]
struct Arguments {
    /// The workloads to run [default: all]
    workloads: Vec<Workload>,
    /// How often each contestant runs
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Use this cluster, and keep the topics that are filled on it, instead of starting one
    #[arg(long)]
    brokers: Option<String>,
    /// Leave out the JVM peers
    #[arg(long)]
    no_peers: bool,
}

struct Bench {
    kafka: Kafka,
    postgres: OnceCell<Postgres>,
    arguments: Arguments,
}

/// Each contestant's results, round by round.
#[derive(Default)]
struct Results(BTreeMap<&'static str, Vec<Value>>);

/// Runs the workloads on the command line, and prints a table for each.
pub fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let options = ClusterOptions { fast: true, ..ClusterOptions::default() };
    let cluster = arguments.brokers.is_none().then(|| Cluster::start(options));
    let brokers = cluster.as_ref().map(Cluster::brokers).or(arguments.brokers.clone());
    let kafka = Kafka::connect(&brokers.unwrap_or_default());
    let bench = Bench { kafka, postgres: OnceCell::new(), arguments };
    let chosen = |workload: &&Workload| {
        bench.arguments.workloads.is_empty() || bench.arguments.workloads.contains(workload)
    };
    for &workload in Workload::value_variants().iter().filter(chosen) {
        let results = bench.measure(workload)?;
        println!("\n## {workload:?}\n\n{}\n", results.table());
        results.targets(workload).iter().for_each(|line| println!("- {line}"));
    }
    Ok(())
}

/// Beside this program, unless it is a whole path.
fn program(name: &str) -> PathBuf {
    std::env::current_exe().expect("this program's path").with_file_name("").join(name)
}

fn execute(name: &str, arguments: &str) -> anyhow::Result<Value> {
    let output =
        Command::new(program(name)).args(arguments.split(' ')).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{name} {arguments} failed");
    Ok(serde_json::from_slice(&output.stdout)?)
}

impl Bench {
    fn postgres(&self) -> &Postgres {
        self.postgres.get_or_init(|| {
            Postgres::start(&[
                "shared_buffers=1GB",
                "max_wal_size=8GB",
                "track_commit_timestamp=on",
            ])
        })
    }

    fn filled(&self, count: u64) -> anyhow::Result<String> {
        self.fill(&format!("bench-payments-{count}"), &format!("--count {count} --keys 100000"))
    }

    fn fill(&self, topic: &str, shape: &str) -> anyhow::Result<String> {
        if self.kafka.leaders(topic).is_empty() {
            execute(
                PEERS,
                &format!("fill --brokers {} --topic {topic} {shape}", self.kafka.brokers()),
            )?;
        }
        Ok(topic.into())
    }

    fn measure(&self, workload: Workload) -> anyhow::Result<Results> {
        let contestants: &[Contestant] = match workload {
            Workload::Drain => &[WEIRLINE, MIMALLOC, BATCH, BLOCKING, BARE, JAVA, SPRING, PARALLEL],
            Workload::Slow | Workload::Wide => &[WEIRLINE, MIMALLOC, TIMERS, PARALLEL],
            Workload::Faults | Workload::Skew => &[WEIRLINE, PARALLEL],
            Workload::Latency => &[JAVA, WEIRLINE, BARE],
            Workload::Holds => &[HOLDING, NOT_HOLDING],
            Workload::Transactions => &[EXACTLY_ONCE, AT_LEAST_ONCE],
            Workload::Idle => &[WEIRLINE],
            Workload::Http => &[BINARY, POSTER],
            Workload::Postgres => &[BINARY, SPRING, COPY],
            Workload::Isolation | Workload::Audit => &[BINARY],
            Workload::Review => &[IN_SQLITE, IN_POSTGRES],
        };
        let mut results = Results::default();
        for _ in 0..self.arguments.rounds {
            for &contestant in
                contestants.iter().filter(|c| c.1 != PEERS || !self.arguments.no_peers)
            {
                let result = self.pass(workload, contestant)?;
                eprintln!("{workload:?}, {}: {result}", contestant.0);
                ensure!(result["order_violations"].as_u64().unwrap_or(0) == 0, "order was broken");
                results.0.entry(contestant.0).or_default().push(result);
            }
        }
        Ok(results)
    }

    fn pass(&self, workload: Workload, (_, name, subject): Contestant) -> anyhow::Result<Value> {
        let brokers = self.kafka.brokers();
        let on = |command: &str, topic: &str, more: &str| {
            execute(
                name,
                format!("{command} {subject} --brokers {brokers} --topic {topic} {more}")
                    .trim_end(),
            )
        };
        let run = |count, work_ms, concurrency| {
            let faults = if workload == Workload::Faults { " --faults" } else { "" };
            let load =
                format!("--count {count} --work-ms {work_ms} --concurrency {concurrency}{faults}");
            // What tokio's timer overshoots by in plain tasks, at this concurrency.
            let trim_us = if concurrency > 1000 { 2000 } else { 1000 };
            let trim = if name == PEERS { String::new() } else { format!("--trim-us {trim_us}") };
            if name != PEERS {
                // As the peers' own warm-up does, this brings the topic into the page cache.
                execute(
                    "pass",
                    &format!(
                        "run weirline --brokers {brokers} --topic {} --count {count}",
                        self.filled(count)?
                    ),
                )?;
            }
            let mut result = on("run", &self.filled(count)?, &format!("{load} {trim}"))?;
            // A mean wait that came out short earns no credit.
            if let (Some(wait), Some(rate)) =
                (result["mean_wait_ms"].as_f64(), result["records_per_s"].as_f64())
            {
                result["records_per_s"] =
                    (rate * (wait / f64::from(work_ms)).min(1.0)).round().into();
            }
            Ok(result)
        };
        match workload {
            Workload::Drain => run(3_000_000, 0, 1000),
            Workload::Slow | Workload::Faults => run(1_000_000, 10, 1000),
            Workload::Skew => {
                let topic = self.fill("bench-skewed", "--count 100000 --keys 10000 --zipf 1")?;
                // tokio's timer takes the shortest wait to its next millisecond.
                let own = if name == PEERS { "" } else { "--skew --trim-us 999" };
                on("run", &topic, &format!("--count 100000 --work-ms 1 --concurrency 1000 {own}"))
            }
            Workload::Wide => run(3_000_000, 10, 10_000),
            Workload::Holds => {
                let (topic, count) = ("bench-strangers", 3_000_000);
                if self.kafka.leaders(topic).is_empty() {
                    policies::begin_with_strangers(&self.kafka, topic);
                    policies::copy(
                        &program("weirline"),
                        &self.kafka,
                        [&self.filled(count)?, topic],
                        "at_least_once",
                    )?;
                }
                execute(
                    name,
                    &format!(
                        "{subject} weirline --brokers {brokers} --topic {topic} --count {count}"
                    ),
                )
            }
            Workload::Transactions => policies::forward(
                &program(name),
                &self.kafka,
                (&self.filled(3_000_000)?, 3_000_000),
                subject,
            ),
            Workload::Latency => on("latency", &unique("bench-latency"), ""),
            Workload::Idle => on("idle", &self.filled(1_000_000)?, ""),
            Workload::Postgres if name == PEERS => {
                let database = self.postgres().url("postgres");
                on(
                    "sql",
                    &self.filled(1_000_000)?,
                    &format!("--count 1000000 --database {database}"),
                )
            }
            Workload::Postgres => {
                sql::land(&program(name), brokers, &self.filled(1_000_000)?, self.postgres())
            }
            Workload::Isolation => sql::isolate(&program(name), &self.kafka, self.postgres()),
            Workload::Review => review::review(
                &program(name),
                &self.kafka,
                &self.filled(review::LETTERS)?,
                self.postgres(),
                subject,
            ),
            Workload::Audit => review::audit(
                &program(name),
                &self.kafka,
                &self.filled(review::AUDITED)?,
                self.postgres(),
            ),
            Workload::Http => {
                let (count, topic) = (1_000_000, self.filled(1_000_000)?);
                http::serve(count, |url| match subject {
                    "" => http::post_through(&program(name), brokers, &topic, url),
                    _ => execute(name, &format!("post bare --url {url} --count {count}")).map(drop),
                })
            }
        }
    }
}

impl Results {
    fn sorted(&self, contestant: &str, figure: &str) -> Vec<f64> {
        let rounds = self.0.get(contestant).into_iter().flatten();
        let mut values: Vec<_> = rounds.filter_map(|result| result[figure].as_f64()).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    /// Not a number if the contestant did not run.
    fn median(&self, contestant: Contestant, figure: &str) -> f64 {
        let values = self.sorted(contestant.0, figure);
        values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
    }

    fn table(&self) -> Table {
        let is_measured =
            |figure: &&str| self.0.keys().any(|name| !self.sorted(name, figure).is_empty());
        let figures: Vec<_> = FIGURES.iter().copied().filter(is_measured).collect();
        let mut table = Table::new();
        table
            .load_style(presets::ASCII_MARKDOWN)
            .set_header([&["median (least to most)"], &figures[..]].concat());
        for name in self.0.keys() {
            let cell = |figure: &&str| match &self.sorted(name, figure)[..] {
                [] => String::new(),
                [only] => only.to_string(),
                all @ [least, .., most] => format!("{} ({least} to {most})", all[all.len() / 2]),
            };
            table.add_row(std::iter::once(name.to_string()).chain(figures.iter().map(cell)));
        }
        table
    }

    fn targets(&self, workload: Workload) -> Vec<String> {
        let ratio = |ours, theirs, figure| self.median(ours, figure) / self.median(theirs, figure);
        let (rate, cpu) = ("records_per_s", "cpu_ns_per_record");
        let verdict = |what: &str, value: f64, bound: &str, met: bool| {
            let met = if value.is_nan() {
                "not measured"
            } else if met {
                "met"
            } else {
                "MISSED"
            };
            format!("{what}: {value:.3}, target {bound}: {met}")
        };
        let at_least = |what, value, least: f64| {
            verdict(what, value, &format!("at least {least}"), value >= least)
        };
        let at_most = |what, value, most: f64| {
            verdict(what, value, &format!("at most {most}"), value <= most)
        };
        match workload {
            Workload::Drain => vec![
                at_least("times Parallel Consumer", ratio(WEIRLINE, PARALLEL, rate), 16.0),
                at_least("with mimalloc, times Spring", ratio(MIMALLOC, SPRING, rate), 1.0),
            ],
            Workload::Skew => vec![
                at_least(
                    "share of the time that the hottest key is in a call",
                    self.median(WEIRLINE, "hot_key_busy"),
                    0.95,
                ),
                at_most(
                    "ms until all but the 100 hottest keys are done",
                    self.median(WEIRLINE, "cold_keys_done_ms"),
                    1000.0,
                ),
            ],
            Workload::Slow | Workload::Faults => vec![
                at_least(
                    "share of the limit at the measured wait",
                    self.median(WEIRLINE, rate) * self.median(WEIRLINE, "mean_wait_ms").max(10.0)
                        / if workload == Workload::Faults { 0.99e6 } else { 1e6 },
                    0.96,
                ),
                at_least("Parallel Consumer's CPU over ours", ratio(PARALLEL, WEIRLINE, cpu), 9.0),
            ],
            Workload::Holds => vec![at_least(
                "share of the rate with no key held",
                ratio(HOLDING, NOT_HOLDING, rate),
                0.9,
            )],
            Workload::Transactions => {
                vec![at_least(
                    "share of the at-least-once rate",
                    ratio(EXACTLY_ONCE, AT_LEAST_ONCE, rate),
                    0.7,
                )]
            }
            Workload::Wide => {
                vec![at_least("times Parallel Consumer", ratio(WEIRLINE, PARALLEL, rate), 7.0)]
            }
            Workload::Latency => vec![
                at_most("p50 over the bare Java loop's", ratio(WEIRLINE, JAVA, "p50_ms"), 1.2),
                at_most("p99 over the bare Java loop's", ratio(WEIRLINE, JAVA, "p99_ms"), 1.2),
            ],
            Workload::Idle => {
                vec![at_most("percent of a core", self.median(WEIRLINE, "cpu_percent"), 1.0)]
            }
            Workload::Postgres => vec![at_least("times Spring", ratio(BINARY, SPRING, rate), 2.0)],
            Workload::Isolation => vec![
                at_most("p99 to decide, in µs", self.median(BINARY, "decide_p99_us"), 100.0),
                at_most(
                    "p99 from its send to its dead letter, in ms",
                    self.median(BINARY, "p99_ms"),
                    10.0,
                ),
            ],
            Workload::Review => {
                let both =
                    |figure| [IN_SQLITE, IN_POSTGRES].map(|store| self.median(store, figure));
                let least = |figure| both(figure).into_iter().fold(f64::INFINITY, f64::min);
                let most = |figure| both(figure).into_iter().fold(0.0, f64::max);
                vec![
                    at_least(
                        "intake a second, in the slower store",
                        least("intake_per_s"),
                        20_000.0,
                    ),
                    at_least(
                        "replays a second, in the slower store",
                        least("replay_per_s"),
                        20_000.0,
                    ),
                    at_most("the slowest page, in ms", most("slowest_page_ms"), 200.0),
                    at_most("the slowest list, in ms", most("slowest_list_ms"), 200.0),
                ]
            }
            Workload::Audit => {
                vec![at_most("MiB resident", self.median(BINARY, "peak_rss_mib"), 256.0)]
            }
            Workload::Http => {
                vec![at_least("share of the bare loop", ratio(BINARY, POSTER, rate), 0.9)]
            }
        }
    }
}
