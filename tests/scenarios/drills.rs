//! Four troubles, each told by `status` and by the alerts of a real Prometheus, which also answers
//! every query of the dashboard.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;
use weirline_testkit::{
    Cluster, ClusterOptions, HttpServer, Message, Process, Request, wait_for, wait_until,
};

use crate::admin::status_when;
use crate::review_rig::Desk;
use crate::rig::*;

const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/prometheus/alerts.yml");
const DASHBOARD: &str = include_str!("../../deploy/grafana/dashboard.json");
const RUNBOOK: &str = include_str!("../../docs/runbook.md");
const MANUAL: &str = include_str!("../../docs/monitoring.md");
const HOSTILE: &str = "a\"} 1\n\\";

struct Prometheus {
    url: String,
    _process: Process,
}

impl Prometheus {
    fn start(rig: &Rig, urls: &[String]) -> Self {
        let (folder, address) =
            (rig.folder.path(), format!("127.0.0.1:{}", HttpServer::unused_port()));
        let targets = Vec::from_iter(urls.iter().map(|url| url.trim_start_matches("http://")));
        let config = format!(
            "global: {{ scrape_interval: 1s, evaluation_interval: 1s }}\nrule_files: [{ALERTS:?}]\n\
             scrape_configs: [{{ job_name: weirline, static_configs: [{{ targets: {targets:?} }}] }}]"
        );
        std::fs::write(folder.join("prometheus.yml"), config).unwrap();
        let mut command = Command::new("prometheus");
        command.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address",
            &address,
        ]);
        Self {
            _process: Process::start(command.current_dir(folder)),
            url: format!("http://{address}"),
        }
    }

    fn query(&self, expression: &str) -> Option<Vec<Value>> {
        let url = reqwest::Url::parse_with_params(
            &format!("{}/api/v1/query", self.url),
            [("query", expression)],
        );
        let (code, answer) = get(url.unwrap().as_str()).filter(|(code, _)| *code != 503)?;
        assert_eq!(code, 200, "{expression}: {answer}");
        serde_json::from_str::<Value>(&answer).unwrap()["data"]["result"].as_array().cloned()
    }

    /// Waits until it alone is pending or firing, with the owner.
    #[track_caller]
    fn expect_alert(&self, name: &str) {
        wait_until(name, || {
            let alerts = self
                .query(r#"ALERTS{owner="payments-oncall",severity!="info"}"#)
                .unwrap_or_default();
            BTreeSet::from_iter(
                alerts.iter().map(|alert| alert["metric"]["alertname"].as_str().unwrap()),
            ) == [name].into()
        });
    }
}

#[test]
fn each_drill_is_diagnosed_from_the_status_and_the_alerts() {
    let settings = ["broker.session.timeout.ms=4000", "broker.heartbeat.interval.ms=500"]
        .map(String::from)
        .into();
    let mut cluster =
        Cluster::start(ClusterOptions { brokers: 3, settings, ..ClusterOptions::default() });
    let (rig, is_slow) = (Rig::on(cluster.client(), 3, &[]), Switch::new(true));
    let server = HttpServer::start(move |request: Request| async move {
        match &*request.body {
            b"hangs" => std::future::pending().await,
            b"bad" => return 422,
            b"slow" if is_slow.is_on() => tokio::time::sleep(ms(800)).await,
            _ => {}
        }
        200
    });
    let settings = format!(
        "sink.http.url = {:?}\nprocessing = {{ concurrency = 4, timeout = '1h' }}\ndead_letter.owner = 'payments-oncall'",
        server.url()
    );
    let desk = Desk { rig: &rig, settings };
    let bad = Message::new(0, "key", "bad").with_header("x-partner-id", Some(HOSTILE.as_bytes()));
    rig.send_aged(
        60,
        &[
            bad,
            Message::new(0, "key", "good"),
            Message::new(1, "key", "good"),
            Message::new(2, "key", "good"),
        ],
    );
    let running = [desk.start("run"), desk.start("recover")];
    let urls = running.each_ref().map(address_in);
    let (prometheus, member) = (Prometheus::start(&rig, &urls), format!("--admin {}", urls[0]));
    let diagnose = |culprit: &str, alert: &str, words: &[&str]| {
        let is_clear = |all: &Vec<Value>| all.len() == 1 && all[0]["culprit"] == culprit;
        status_when(&desk, &member, |status| is_clear(status["findings"].as_array().unwrap()));
        prometheus.expect_alert(alert);
        let shown = desk.stdout(&format!("status {member}"));
        println!("{shown}");
        assert_mentions(&shown, &[words, &[&culprit.to_uppercase(), "payments-oncall"]].concat());
        shown
    };

    diagnose("producer", "WeirlineProducerSilent", &["No record has arrived for"]);

    rig.send_unchecked(&[Message::new(1, "key", "hangs"), Message::new(1, "other", "good")]);
    let shown = diagnose("record", "WeirlineRecordStuck", &["Offset 1 has held"]);
    let advised = shown.split_once("weirline ").unwrap().1.lines().next().unwrap();
    desk.expect(0, &format!("{advised} {member}"));

    rig.send_aged(10, &rig.messages(15_000, 3000, |_| "slow".into()));
    diagnose("sink", "WeirlineSinkSlow", &["4 of 4 are in flight", "raise processing.concurrency"]);
    is_slow.set(false);
    rig.wait_until_drained();

    cluster.kill(2);
    rig.send_unchecked(&[Message::new(0, "key", "good")]);
    diagnose("broker", "WeirlineUnderReplicated", &["Broker 2 is down"]);

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|panel| panel["targets"].as_array());
    for target in panels.flatten() {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$group", &rig.group)
            .replace("$__rate_interval", "1m");
        wait_until(&query, || !prometheus.query(&query).unwrap().is_empty());
    }
    let letters =
        prometheus.query("weirline_consumer_dead_letters_total{class='Rejected'}").unwrap();
    assert_eq!(letters[0]["metric"]["partner"], HOSTILE);
    wait_until("the reviews", || {
        prometheus.query("weirline_recovery_pending_letters == 2").unwrap().len() == 1
    });
    for url in &urls {
        let page = wait_for("metrics", || get(&format!("{url}/metrics"))).1;
        let mut lint = Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        lint.stdin.take().unwrap().write_all(page.as_bytes()).unwrap();
        assert!(lint.wait().unwrap().success());
        for name in
            page.lines().filter_map(|line| line.strip_prefix("# TYPE weirline_")?.split(' ').next())
        {
            assert_mentions(MANUAL, &[&format!("`{}`", name.split_once('_').unwrap().1)]);
        }
    }
}

#[test]
fn every_alert_links_to_its_entry_in_the_runbook() {
    let alerts = std::fs::read_to_string(ALERTS).unwrap();
    for rule in alerts.split("- alert: ").skip(1) {
        let name = rule.lines().next().unwrap();
        assert_mentions(
            rule,
            &[&format!("runbook_url: docs/runbook.md#{}\n", name.to_lowercase()), "$labels.owner"],
        );
        assert_mentions(RUNBOOK, &[&format!("\n## {name}\n")]);
    }
}
