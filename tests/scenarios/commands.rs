//! The binary's commands, as a new user meets them.

use std::process::Stdio;

use weirline_testkit::{HttpServer, Message, Process, Request, wait_until};

use crate::rig::*;

#[test]
fn the_demo_plays_its_story_and_passes_its_checks() {
    let mut demo = Process::start(&mut weirline("demo"));
    assert_eq!(demo.wait(), Some(0), "{}", demo.stdout());
    assert_mentions(
        &demo.stdout(),
        &[
            "MalformedJson",
            "RetriesExhausted",
            "sink_down",
            " 0 lost",
            "AmbiguousTimestamp",
            "241 replayed, 241 resolved",
            "Every record is accounted for",
            "12097 rows",
            " 0 rebalances",
        ],
    );
}

#[test]
fn init_check_and_run_take_a_topic_to_standard_output() {
    let rig = Rig::new(2);
    rig.send(&rig.messages(50, 10, |n| format!("{{\n\"n\": {n}}}")));
    let run = |arguments: &str| {
        let mut process = Process::start(weirline(arguments).current_dir(rig.folder.path()));
        (process.wait(), process.stdout(), process.stderr())
    };
    assert_mentions(&run("run").2, &["there is no weirline.toml", "weirline init"]);
    let init = format!(
        "init --brokers {} --topic {} --group {}",
        rig.kafka.brokers(),
        rig.topic,
        rig.group
    );
    assert_eq!((run(&init).0, run(&init).0), (Some(0), Some(2)));

    let (code, report, _) = run("check");
    assert_eq!(code, Some(0));
    assert_mentions(
        &report,
        &["50 offsets to read in 2 partitions", "will be created", "starts at"],
    );
    assert_eq!(
        (rig.committed(), rig.kafka.leaders(&rig.dead_letter_topic)),
        (vec![-1, -1], vec![])
    );

    let (code, lines, _) = run("run --until-caught-up");
    let number = |line| {
        serde_json::from_str::<serde_json::Value>(line).unwrap()["value"]["n"].as_u64().unwrap()
    };
    assert_eq!(
        (code, lines.lines().map(number).sum::<u64>(), lines.lines().count()),
        (Some(0), 1225, 50)
    );
    assert_eq!(run("run --until-caught-up").1, "");
    let report: serde_json::Value = serde_json::from_str(&run("check --json").1).unwrap();
    assert_eq!((&report["ok"], &report["partitions"][1]["start"]), (&true.into(), &25.into()));
}

#[test]
fn check_reports_the_topic_the_dead_letter_topic_and_the_sink_together() {
    let mut rig = Rig::new(1);
    rig.kafka.create(&rig.dead_letter_topic, 1, &[("cleanup.policy", "compact")]);
    let real = rig.topic.clone();
    rig.topic = real.replace("payments", "paymnets");
    let settings = format!("sink.http.url = 'http://127.0.0.1:{}'", HttpServer::unused_port());

    let mut check = rig.binary("check", &settings);
    assert_eq!(check.wait(), Some(3));
    let suggestion = format!("Did you mean \"{real}\"");
    assert_mentions(
        &check.stdout(),
        &["does not exist", &suggestion, "is compacted", "cannot connect"],
    );
    assert_eq!(rig.binary("check --offline", &settings).wait(), Some(0));
    let mut run = rig.binary("run", &settings);
    assert_eq!(run.wait(), Some(1));
    assert_mentions(&run.stderr(), &[&rig.topic, "does not exist"]);
    rig.topic = real;
}

#[test]
fn brokers_that_cannot_be_reached_are_named_with_what_to_check() {
    let folder = tempfile::tempdir().unwrap();
    let address = format!("127.0.0.1:{}", HttpServer::unused_port());
    let start = |arguments: &str| Process::start(weirline(arguments).current_dir(folder.path()));
    start(&format!("init --brokers {address}")).wait();
    let (mut run, mut check) = (start("run"), start("check"));
    assert_eq!((run.wait(), check.wait()), (Some(1), Some(3)));
    assert_mentions(&run.stderr(), &[&address, "Connection refused", "Check the address"]);
}

#[test]
fn catching_up_fails_after_its_timeout_and_says_what_is_in_the_way() {
    let rig = Rig::new(1);
    rig.send_good(3, 1);
    let server = rig.serve(|_| async { 503 });
    let mut run = rig.binary(
        "run --until-caught-up --timeout 15s",
        &format!("sink.http.url = {:?}", server.url()),
    );
    assert_eq!(run.wait(), Some(1));
    assert_mentions(&run.stderr(), &["not caught up", "sink_down", "offset 0", "HTTP 503"]);
}

#[test]
fn the_stop_policy_exits_with_3() {
    let rig = Rig::new(1);
    rig.send(&[Message::new(0, "k", "good"), Message::new(0, "k", "bad")]);
    let server =
        rig.serve(|request: Request| async move { if request.body == "bad" { 400 } else { 200 } });
    let mut run = rig
        .binary("run", &format!("sink.http.url = {:?}\ndead_letter.policy = 'stop'", server.url()));
    assert_eq!((run.wait(), rig.committed()), (Some(3), vec![1]));
    assert_mentions(&run.stderr(), &["offset 1", "HTTP 400"]);
}

#[test]
fn a_second_signal_exits_at_once() {
    let rig = Rig::new(1);
    rig.send_good(1, 1);
    let calls = Counter::new();
    let server = rig.serve(move |_| {
        calls.add();
        std::future::pending::<u16>()
    });
    let settings = format!(
        "sink.http.url = {:?}\nprocessing = {{ timeout = '1h', shutdown_timeout = '1h' }}",
        server.url()
    );
    let mut run = rig.binary("run", &settings);
    wait_until("the call", || calls.get() == 1);
    run.signal("INT");
    wait_until("the stop to begin", || run.stderr().contains("stopping"));
    run.signal("TERM");
    assert_eq!(run.wait(), Some(1));
}

#[test]
fn records_are_not_committed_when_standard_output_has_no_reader() {
    let rig = Rig::new(1);
    rig.send_good(10, 1);
    let mut run = rig
        .command("run", "sink.stdout.body = 'value'")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    drop(run.stdout.take());
    assert_eq!((run.wait().unwrap().code(), rig.committed()), (Some(1), vec![0]));
}
