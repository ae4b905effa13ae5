//! A million dead letters through the review store and back, and an audit of ten million records.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use weirline_testkit::{Kafka, Postgres, Process, memory_of, unique, wait_for, wait_until};

use crate::sql::fresh_table;

pub(crate) const LETTERS: u64 = 1_000_000;
pub(crate) const AUDITED: u64 = 10_000_000;

struct Desk {
    binary: PathBuf,
    folder: TempDir,
    settings: String,
}

impl Desk {
    fn new(
        binary: &Path,
        kafka: &Kafka,
        (topic, group): (&str, &str),
        settings: &str,
    ) -> anyhow::Result<Self> {
        let settings = format!(
            "kafka.brokers = {:?}\nsource = {{ topics = [{topic:?}], group = {group:?} }}\n\
             recovery.listen = '127.0.0.1:0'\n{settings}",
            kafka.brokers()
        );
        Ok(Self { binary: binary.into(), folder: TempDir::new()?, settings })
    }

    fn command(&self, arguments: &str) -> anyhow::Result<Command> {
        let (config, mut command) =
            (self.folder.path().join(unique("config")), Command::new(&self.binary));
        std::fs::write(&config, &self.settings)?;
        command.args(arguments.split(' ')).arg("-c").arg(config);
        Ok(command)
    }

    /// Gives its output, and the seconds from its start to its exit.
    fn time(&self, arguments: &str) -> anyhow::Result<(String, f64)> {
        let (mut command, started) = (self.command(arguments)?, Instant::now());
        let output = command.output()?;
        ensure!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok((String::from_utf8(output.stdout)?, started.elapsed().as_secs_f64()))
    }
}

/// Every record is dead-lettered by a rule, which is then dropped. Replays go into PostgreSQL.
pub(crate) fn review(
    binary: &Path,
    kafka: &Kafka,
    topic: &str,
    postgres: &Postgres,
    store: &str,
) -> anyhow::Result<Value> {
    let (group, database) = (unique("bench"), unique("store").replace('-', "_"));
    postgres.sql("postgres", &format!("CREATE DATABASE {database}"));
    let store = if store == "postgres" { postgres.url(&database) } else { "review.db".into() };
    let settings = format!(
        "recovery.database = {store:?}\ndead_letter.burst = {LETTERS}\n\
         validate.partners = {{ field = 'partner_id', rules = 'partners.toml' }}\n{}",
        fresh_table(postgres)
    );
    let mut desk = Desk::new(binary, kafka, (topic, &group), &settings)?;
    std::fs::write(desk.folder.path().join("partners.toml"), "[p0.fields]")?;
    let mended = std::mem::take(&mut desk.settings);
    desk.settings = mended.replace("'EUR', ", "");
    let (_, rejecting) = desk.time("run --until-caught-up")?;
    desk.settings = mended;
    let (_, intake) = desk.time("recover --until-caught-up")?;

    let (run, recover) =
        (Process::start(&mut desk.command("run")?), Process::start(&mut desk.command("recover")?));
    wait_until("their partitions", || {
        [&run, &recover].iter().all(|it| it.stderr().contains("assigned"))
    });
    let url = wait_for("the console", || {
        Some(recover.stderr().split_once("console is at ")?.1.lines().next()?.to_owned())
    });
    let (page_ms, list_ms) = (slowest_page(&url)?, slowest_list(&desk)?);
    // The oldest fails again, so that later lists must pass a million that have changed state.
    std::fs::write(desk.folder.path().join("value"), "{}")?;
    desk.time(&format!("dlq edit 1 --value-file {}", desk.folder.path().join("value").display()))?;
    let (said, replay) = desk.time("dlq replay --all --yes --wait --json")?;
    ensure!(serde_json::from_str::<Value>(&said)?["outcomes"]["resolved"] == LETTERS - 1, "{said}");
    let rows = postgres.sql("postgres", "SELECT count(*) FROM bench_payments");
    ensure!(rows == (LETTERS - 1).to_string());
    let (page_ms, list_ms) = (page_ms.max(slowest_page(&url)?), list_ms.max(slowest_list(&desk)?));

    drop((run, recover));
    postgres.sql("postgres", &format!("DROP DATABASE {database} WITH (FORCE)"));
    ["dlq", "review", &format!("{topic}.replay")]
        .iter()
        .for_each(|name| kafka.delete(&format!("{group}.{name}")));
    let [rejected, intake, replay] =
        [rejecting, intake, replay].map(|seconds| (LETTERS as f64 / seconds).round());
    Ok(json!({
        "dead_letters_per_s": rejected, "intake_per_s": intake, "replay_per_s": replay,
        "slowest_page_ms": page_ms.round(), "slowest_list_ms": list_ms.round(),
    }))
}

fn slowest_list(desk: &Desk) -> anyhow::Result<f64> {
    let lists = [
        "list",
        "list --json",
        "summary",
        "list --all",
        "list --partner p7 --class InvalidField",
        "list --all --partner nobody",
        "list --all --class None",
        "show 500000",
    ];
    lists.iter().try_fold(0f64, |slowest, list| {
        let ms = desk.time(&format!("dlq {list}"))?.1 * 1e3;
        eprintln!("  dlq {list}: {ms:.0} ms");
        Ok(slowest.max(ms))
    })
}

fn slowest_page(url: &str) -> anyhow::Result<f64> {
    let client = reqwest::blocking::Client::builder().no_proxy().build()?;
    let any = ["PENDING_REVIEW", "REPLAYING", "RESOLVED", "SUPERSEDED", "DISCARDED"];
    let pages = [
        ("letters", json!({})),
        ("overview", Value::Null),
        ("overview?state=RESOLVED", Value::Null),
        ("letters/500000", Value::Null),
        ("letters", json!({ "states": any, "class": "MissingField" })),
        ("letters", json!({ "states": any, "class": "InvalidField", "partner": "p7" })),
        ("letters", json!({ "states": any, "partner": "nobody" })),
        ("letters", json!({ "states": any, "search": "in no letter" })),
    ];
    pages.iter().try_fold(0f64, |slowest, (path, selection)| {
        let (url, body) =
            (format!("{url}/api/{path}"), json!({ "selection": selection }).to_string());
        let post = || client.post(&url).header("content-type", "application/json").body(body);
        let (request, started) =
            (if selection.is_null() { client.get(&url) } else { post() }, Instant::now());
        request.send()?.error_for_status()?.bytes()?;
        let ms = started.elapsed().as_secs_f64() * 1e3;
        eprintln!("  {path} {selection}: {ms:.0} ms");
        Ok(slowest.max(ms))
    })
}

pub(crate) fn audit(
    binary: &Path,
    kafka: &Kafka,
    topic: &str,
    postgres: &Postgres,
) -> anyhow::Result<Value> {
    let desk = Desk::new(binary, kafka, (topic, &unique("bench")), &fresh_table(postgres))?;
    desk.time("run --until-caught-up")?;
    postgres.sql("postgres", "DELETE FROM bench_payments WHERE id = 7654321");
    let (mut audit, started) =
        (Process::start(&mut desk.command("audit --sum amount --json")?), Instant::now());
    let mut peak = 0;
    while audit.exit_status().is_none() {
        peak = memory_of(audit.id(), "VmHWM").unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(20));
    }
    let seconds = started.elapsed().as_secs_f64();
    let found: Value = serde_json::from_str(&audit.stdout()).with_context(|| audit.stderr())?;
    ensure!(found["applied"] == AUDITED - 1 && found["findings"][0]["key"] == "7654321", "{found}");
    Ok(json!({ "records_per_s": (AUDITED as f64 / seconds).round(), "peak_rss_mib": peak >> 20 }))
}
