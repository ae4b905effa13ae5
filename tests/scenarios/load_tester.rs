//! `weirline-loadtest`, as someone who has not read its code would use it.

use std::path::Path;
use std::process::Command;

use rdkafka::consumer::Consumer;
use serde_json::Value;
use tempfile::TempDir;
use weirline_testkit::{HttpServer, Kafka, Process, Request, wait_until};

use crate::rig::*;
use crate::sql_rig::{Database, SERVER};

const SMALL: &str = "--partitions 4 --duration 1s";

pub(crate) fn start(folder: &Path, arguments: &str) -> Process {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirline-loadtest-under-test"));
    Process::start(command.args(arguments.split_whitespace()).current_dir(folder))
}

/// Gives all that it printed.
#[track_caller]
fn expect(code: i32, folder: &Path, arguments: &str) -> String {
    let mut process = start(folder, arguments);
    let (found, said) = (process.wait(), process.stdout() + &process.stderr());
    assert_eq!(found, Some(code), "{arguments}: {said}");
    said
}

fn results(folder: &Path, out: &str) -> Value {
    serde_json::from_slice(&std::fs::read(folder.join(out).join("results.json")).unwrap()).unwrap()
}

/// A config whose own brokers, topic and group do not exist.
fn write_config(folder: &Path, rest: &str) {
    let source = "kafka.brokers = '127.0.0.1:1'\nsource.topics = ['live']\nsource.group = 'live'";
    std::fs::write(folder.join("weirline.toml"), format!("{source}\n{rest}")).unwrap();
}

#[test]
fn a_sweep_recommends_settings_that_a_config_takes_and_fails_on_a_sink_that_loses_records() {
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    let grid = format!("sweep --batch 1,20 --concurrency 1,2 --sink-latency 20ms {SMALL}");
    let said =
        expect(0, folder, &format!("{grid} --rate 120 --p99 1h --sink-error-rate 0.02 --out a"));
    assert_mentions(&said, &["embedded broker", "Use batch 20 and concurrency"]);
    let found = results(folder, "a");
    for cell in found["cells"].as_array().unwrap() {
        let [batch, calls, rate] =
            ["batch", "concurrency", "records_per_s"].map(|it| cell[it].as_f64().unwrap());
        assert!(rate > 0.0 && rate <= batch * calls * 50.5, "{cell}");
        assert_eq!(cell["latency_ms"]["p50"].as_f64().is_some_and(|p50| p50 >= 20.0), rate > 120.0);
        assert!(cell["memory_mib"].is_f64() && cell["check"]["records"].as_u64() > Some(0));
    }
    let pasted = &said[said.find("[processing]").unwrap()..];
    write_config(
        folder,
        &format!("sink.stdout = {{}}\n{}", Vec::from_iter(pasted.lines().take(5)).join("\n")),
    );
    assert!(weirline("check --offline").current_dir(folder).output().unwrap().status.success());
    let page = std::fs::read_to_string(folder.join("a/report.html")).unwrap();
    assert_eq!(
        (page.matches("<svg").count(), page.contains("<script"), page.contains("src=")),
        (3, false, false)
    );

    let lossy = format!("sweep --batch 20 --concurrency 2 --sink-loss-rate 0.3 {SMALL} --out b");
    assert_mentions(&expect(3, folder, &lossy), &["The check failed"]);
    assert_ne!(results(folder, "b")["cells"][0]["check"]["lost"], 0);
    assert_mentions(
        &expect(0, folder, "compare a b/results.json"),
        &["batch 20, concurrency 2: records/s", "loss rate"],
    );
    assert_mentions(&expect(0, folder, "compare a a"), &["+0.0%  less than the noise"]);
    assert_mentions(&expect(2, folder, "compare a weirline.toml"), &["weirline.toml"]);
}

#[test]
fn only_the_flag_reaches_a_real_sink_and_then_a_copy_of_its_table() {
    let (rig, posts) = (Rig::new(1), Counter::new());
    let (folder, cell) = (
        rig.folder.path(),
        format!("sweep -c weirline.toml --batch 10 --concurrency 1 --backlog 300 {SMALL}"),
    );
    let server = HttpServer::start(move |_: Request| std::future::ready((posts.add(), 200).1));
    write_config(folder, &format!("sink.http.url = {:?}", server.url()));
    assert_mentions(&expect(0, folder, &cell), &["A model stands in"]);
    assert_eq!(posts.get(), 0);
    expect(0, folder, &format!("{cell} --real-sink"));
    assert_ne!(posts.get(), 0);

    let postgres = Database::postgres("CREATE TABLE t (n serial, reference text PRIMARY KEY)");
    let sqlite = Database::sqlite(&rig, "CREATE TABLE t (reference text PRIMARY KEY NOT NULL)");
    std::fs::write(folder.join("sample"), "\u{feff}{\"reference\":\"a\"}\r\n\r\n").unwrap();
    for database in [&postgres, &sqlite] {
        write_config(folder, &database.sink());
        let real = format!("{cell} --real-sink --sample sample");
        assert_mentions(&expect(1, folder, &real), &["rejects most records", "--unique"]);
        expect(0, folder, &format!("{real} --unique reference"));
        assert_eq!(database.sql("SELECT count(*) FROM t"), "0");
    }
    let traces = "SELECT (SELECT count(*) FROM pg_tables WHERE schemaname || tablename LIKE '%weirline%'), nextval('t_n_seq')";
    assert_eq!(postgres.sql(traces), "0|1");
    assert!(
        folder.read_dir().unwrap().all(|it| !it
            .unwrap()
            .file_name()
            .to_string_lossy()
            .starts_with("weirline-load-"))
    );
}

/// Its topics and groups on the cluster.
fn leftovers(kafka: &Kafka) -> Vec<String> {
    let onlooker = kafka.consumer("onlooker");
    let (topics, groups) = (
        onlooker.fetch_metadata(None, ms(30_000)).unwrap(),
        onlooker.fetch_group_list(None, ms(30_000)).unwrap(),
    );
    let names = topics
        .topics()
        .iter()
        .map(|it| it.name())
        .chain(groups.groups().iter().map(|it| it.name()));
    names.filter(|name| name.starts_with("weirline-load-")).map(String::from).collect()
}

#[test]
fn on_real_servers_the_window_and_a_drill_hold_and_nothing_is_left_even_after_ctrl_c() {
    let (kafka, folder) = (Kafka::shared(), TempDir::new().unwrap());
    let database = Database::postgres("CREATE TABLE t (id bigint, amount numeric)");
    let (Database::Postgres(name), folder) = (&database, folder.path()) else { unreachable!() };
    let window =
        format!("settlement --brokers {} --postgres {} --out w", kafka.brokers(), SERVER.url(name));
    let schemas =
        || database.sql("SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'weirline%'");

    let mut cut_short = start(folder, &window);
    wait_until("the window", || cut_short.stderr().contains("% of the window"));
    assert!(!leftovers(&kafka).is_empty() && schemas() == "1");
    cut_short.signal("INT");
    assert_eq!(cut_short.wait(), Some(1));
    wait_until("its things to go", || leftovers(&kafka).is_empty() && schemas() == "0");

    expect(0, folder, &format!("{window} --duration {}", scaled("24s", "90s")));
    let Value::Object(found) = results(folder, "w") else { panic!() };
    assert_eq!(
        [
            &found["engine"]["rebalances"],
            &found["engine"]["check"]["lost"],
            &found["audit"]["missing"]
        ],
        [0, 0, 0]
    );
    assert!(found["bad_records"] != 0 && found["audit"]["pending"] == found["bad_records"]);
    assert_ne!(found["serial"]["rebalances"], 0);

    let rules = "[validate.fields]\namount = { type = 'decimal', min = 1, scale = 2 }";
    write_config(
        folder,
        &format!("source.properties.session.timeout.ms = 6000\n{}{rules}", database.sink()),
    );
    expect(
        0,
        folder,
        &format!("drill --brokers {} --real-sink --duration 2s --out d", kafka.brokers()),
    );
    let found = results(folder, "d");
    let phases = found["phases"].as_array().unwrap();
    assert!(
        phases.len() == 6
            && phases.iter().all(|it| it["recovery_s"].is_f64() && it["good_dead_letters"] == 0)
    );
    assert!(
        phases[1]["dead_letters"] != 0
            && found["audit"]["doubled"] == 0
            && found["audit"]["applied"] != 0
    );
    assert_mentions(&expect(2, folder, "compare w d"), &["settlement", "drill"]);
    wait_until("its things to go", || leftovers(&kafka).is_empty() && schemas() == "0");
}

#[test]
fn on_the_embedded_broker_the_producer_waits_rather_than_lose_records() {
    let folder = TempDir::new().unwrap();
    let load = "--partitions 2 --record-size 50KB --rate 100 --duration 4s --sink-latency 1ms";
    write_config(folder.path(), "sink.stdout = {}");
    expect(0, folder.path(), &format!("drill {load} --out d"));
    let found = results(folder.path(), "d");
    assert!(
        found["check"]["records"].as_u64() > Some(500) && found["check"]["lost"] == 0,
        "{}",
        found["check"]
    );
}
