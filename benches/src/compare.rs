//! Runs each workload for every contestant in turn, and holds the medians to the targets.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use clap::{Parser, ValueEnum};
use serde_json::Value;
use weirline_testkit::{Cluster, ClusterOptions, Kafka, Postgres, unique};

use crate::contestants::*;
use crate::results::Results;
use crate::{chart, http, policies, review, shapes, sql};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(crate) enum Workload {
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
    Metrics,
    Members,
    Size,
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
    /// Draw the README's chart into this file; it needs the drain, wide and postgres workloads
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Instead, time the shapes of data and use whose names contain this, or all of them
    #[arg(long, value_name = "NAME", num_args = 0..=1, default_missing_value = "")]
    shapes: Option<String>,
}

struct Bench {
    kafka: Kafka,
    postgres: OnceCell<Postgres>,
    arguments: Arguments,
}

/// Runs the workloads on the command line, and prints a table for each.
pub fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let options = ClusterOptions { fast: true, ..ClusterOptions::default() };
    let cluster = arguments.brokers.is_none().then(|| Cluster::start(options));
    let brokers = cluster.as_ref().map(Cluster::brokers).or(arguments.brokers.clone());
    let kafka = Kafka::connect(&brokers.unwrap_or_default());
    let bench = Bench { kafka, postgres: OnceCell::new(), arguments };
    if let Some(wanted) = &bench.arguments.shapes {
        return shapes::compare(&bench.kafka, bench.postgres(), wanted, bench.arguments.rounds);
    }
    let mut all = BTreeMap::new();
    let chosen = |workload: &&Workload| {
        bench.arguments.workloads.is_empty() || bench.arguments.workloads.contains(workload)
    };
    for &workload in Workload::value_variants().iter().filter(chosen) {
        let results = bench.measure(workload)?;
        println!("\n## {workload:?}\n\n{}\n", results.table());
        results.targets(workload).iter().for_each(|line| println!("- {line}"));
        all.insert(workload, results);
    }
    bench.arguments.chart.iter().try_for_each(|path| chart::draw(path, &all))
}

/// Beside this program, unless it is a whole path.
pub(crate) fn program(name: &str) -> PathBuf {
    std::env::current_exe().expect("this program's path").with_file_name("").join(name)
}

pub(crate) fn execute(name: &str, arguments: &str) -> anyhow::Result<Value> {
    let output =
        Command::new(program(name)).args(arguments.split(' ')).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{name} {arguments} failed");
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Counted by Valgrind, in all threads.
fn instructions(name: &str, arguments: &str) -> anyhow::Result<u64> {
    let (counts, mut valgrind) = (tempfile::NamedTempFile::new()?, Command::new("valgrind"));
    valgrind.args(["--tool=cachegrind", "--cache-sim=no", "--fair-sched=yes"]);
    valgrind.arg(format!("--cachegrind-out-file={}", counts.path().display()));
    let output = valgrind.arg(program(name)).args(arguments.split(' ')).output();
    ensure!(output.context("this needs valgrind")?.status.success(), "{name} {arguments} failed");
    let text = std::fs::read_to_string(counts)?;
    Ok(text.rsplit_once("summary:").context("no count")?.1.trim().parse()?)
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
            Workload::Metrics => &[SCRAPED, NOT_SCRAPED],
            Workload::Members => &MEMBERS,
            Workload::Size => &SIZES,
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
                    policies::copy(&self.kafka, [&self.filled(count)?, topic], "at_least_once")?;
                }
                execute(
                    name,
                    &format!(
                        "{subject} weirline --brokers {brokers} --topic {topic} --count {count}"
                    ),
                )
            }
            Workload::Transactions => {
                policies::forward(&self.kafka, (&self.filled(3_000_000)?, 3_000_000), subject)
            }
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
            Workload::Metrics => {
                let (count, topic) = (300_000, self.filled(1_000_000)?);
                let pass =
                    format!("run weirline --brokers {brokers} --topic {topic} --count {count}");
                let all = instructions(name, &format!("{pass} --scrape-s {subject}"))?;
                Ok(serde_json::json!({ "instructions_per_record": all / count }))
            }
            Workload::Members => {
                let topic = self.filled(1_000_000)?;
                let load = "--work-ms 10 --concurrency 100 --seconds 5";
                execute(
                    name,
                    &format!(
                        "group weirline --brokers {brokers} --topic {topic} {load} --members {subject}"
                    ),
                )
            }
            Workload::Size => {
                let topic = self.filled(subject.parse()?)?;
                execute(
                    name,
                    &format!("run weirline --brokers {brokers} --topic {topic} --count {subject}"),
                )
            }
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
