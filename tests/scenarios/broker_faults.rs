//! P10, and commits, with the broker gone, frozen or refusing.

use std::thread::sleep;
use std::time::Instant;

use rdkafka::mocking::MockCluster;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use weirline::{Engine, State};
use weirline_testkit::{Cluster, ClusterOptions, Kafka, Message, Process, wait_until};

use crate::rig::*;

/// The client's own timeouts are 45 s and more, so a loaded machine can be given plenty.
const DEADLINE_AND_SLACK: std::time::Duration = ms(3000 + 15_000);

#[track_caller]
fn assert_stops_in_time(process: &mut Process) {
    let asked = Instant::now();
    process.signal("TERM");
    assert_eq!(process.wait(), Some(0));
    assert!(asked.elapsed() < DEADLINE_AND_SLACK, "{:?}", asked.elapsed());
}

#[test]
fn sigterm_keeps_its_deadline_with_the_broker_frozen_or_gone() {
    let mut cluster = Cluster::start(ClusterOptions::default());
    let rig = Rig::on(cluster.client(), 2, &[]);
    let held = Switch::new(true);
    let calls = Counter::new();
    let server = rig.serve(move |request: weirline_testkit::Request| async move {
        calls.add();
        held.wait_while_on().await;
        if request.place().offset % 2 == 0 { 200 } else { 422 }
    });
    let settings = format!(
        "sink.http.url = {:?}\nprocessing.shutdown_timeout = '3s'\nsource.properties.'session.timeout.ms' = 10000",
        server.url()
    );
    rig.send_good(10, 10);
    for signal in ["STOP", "KILL"] {
        held.set(true);
        let before = calls.get();
        let mut working = rig.binary("run", &settings);
        wait_until("calls in flight", || calls.get() >= before + 10);
        cluster.signal(0, signal);
        let mut starting = rig.binary("run", &settings);
        held.set(false);
        sleep(ms(1500));
        assert_stops_in_time(&mut working);
        assert_mentions(&working.stderr(), &["the last commit failed"]);
        // It has either given up on the brokers by now, or stops when asked.
        starting.signal("TERM");
        starting.wait();
        cluster.signal(0, "CONT");
        if signal == "STOP" {
            rig.send_good(10, 10);
        }
    }
}

#[test]
fn sigterm_during_the_first_join_keeps_its_deadline() {
    let settings = vec!["group.initial.rebalance.delay.ms=200000".into()];
    let cluster = Cluster::start(ClusterOptions { settings, ..ClusterOptions::default() });
    let rig = Rig::on(cluster.client(), 1, &[]);
    let mut run = rig.binary("run", "processing.shutdown_timeout = '3s'\n[sink.stdout]");
    wait_until("its start", || run.stderr().contains("has no commit"));
    sleep(ms(2000));
    assert_stops_in_time(&mut run);
}

#[test]
fn the_last_commit_is_repeated_until_the_broker_is_back_and_a_member_cut_off_starts_no_calls() {
    let mut cluster = Cluster::start(ClusterOptions { proxied: true, ..ClusterOptions::default() });
    let rig = Rig::on(cluster.client(), 1, &[]);
    rig.send_good(10, 10);
    let held = Switch::new(true);
    let handler = move |_| async move {
        held.wait_while_on().await;
        Ok(())
    };
    let running = rig.start(rig.engine().stall_after(ms(1000)).timeout(ms(600_000)), handler);
    running.until("ten calls", |status| status.in_flight == 10);
    rig.wait_for_commits(&[0]);
    cluster.kill(0);
    held.set(false);
    running.until("the commit to be stuck", |status| {
        status.applied == 10 && status.state == State::Stalled
    });
    cluster.launch(0);
    rig.wait_until_drained();
    assert!(rig.verdict().is_safe());
    running.stop();

    // This protocol has no local session timeout, and the classic one ends the assignment itself.
    held.set(true);
    rig.send_good(10, 1);
    let engine = rig
        .engine()
        .property("group.protocol", "consumer")
        .property("max.poll.interval.ms", "6000");
    let running = rig.start(engine.timeout(ms(600_000)), handler);
    running.until("a call", |status| status.in_flight == 1);
    cluster.proxy(0).refuse(true);
    sleep(ms(5000));
    held.set(false);
    sleep(ms(1000));
    assert_eq!(running.handle.status().applied, 1);
    cluster.proxy(0).refuse(false);
    rig.wait_until_drained();
    running.stop();
}

#[test]
fn a_revoke_keeps_its_deadline_when_the_broker_freezes_in_the_middle_of_it() {
    let mut cluster = Cluster::start(ClusterOptions::default());
    let rig = Rig::on(cluster.client(), 2, &[]);
    rig.send_good(2000, 2);
    let held = Switch::new(true);
    let calls = Counter::new();
    let server = rig.serve(move |_| async move {
        calls.add();
        held.wait_while_on().await;
        200
    });
    let settings = format!(
        "sink.http.url = {:?}\nprocessing = {{ shutdown_timeout = '6s', timeout = '1h' }}",
        server.url()
    );
    let first = Process::start(rig.command("run", &settings).env("RUST_LOG", "weirline=debug"));
    wait_until("two calls", || calls.get() == 2);
    let _second = rig.binary("run", &settings);
    wait_until("the revoke", || first.stderr().contains("handing over"));

    cluster.signal(0, "STOP");
    let frozen = Instant::now();
    wait_until("its end", || first.stderr().contains("handed over"));
    assert!(frozen.elapsed() < DEADLINE_AND_SLACK);
    cluster.signal(0, "CONT");
    held.set(false);
    rig.wait_until_drained();
    assert!(rig.verdict().is_safe(), "{}", rig.verdict());
}

/// A real broker cannot be made to give these errors on cue.
#[test]
fn commits_and_dead_letters_that_the_broker_refuses_are_tried_again() {
    use RDKafkaRespErr::*;
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("payments", 1, 1).unwrap();
    cluster.create_topic("g.dlq", 1, 1).unwrap();
    let kafka = Kafka::connect(&cluster.bootstrap_servers());
    Kafka::produce(
        &kafka.producer(&[]),
        "payments",
        &[Message::new(0, "a", "bad"), Message::new(0, "a", "good")],
    );
    let commit_errors = [
        RD_KAFKA_RESP_ERR_REBALANCE_IN_PROGRESS,
        RD_KAFKA_RESP_ERR_NOT_COORDINATOR,
        RD_KAFKA_RESP_ERR_UNKNOWN,
    ];
    cluster.request_errors(RDKafkaApiKey::OffsetCommit, &commit_errors.repeat(3));
    let produce_errors = [
        RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS,
        RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED,
        RD_KAFKA_RESP_ERR_INVALID_RECORD,
    ];
    cluster.request_errors(RDKafkaApiKey::Produce, &produce_errors.repeat(2));

    let engine = Engine::builder(kafka.brokers(), "g")
        .topic("payments")
        .property("group.protocol", "consumer");
    Running::start(engine.until_caught_up(), |engine| engine.run(reject_bad)).outcome().unwrap();
    assert_eq!(kafka.commits(&kafka.consumer("g"), "payments")[0].as_ref().unwrap().0, 2);
    assert_eq!(kafka.read("g.dlq").len(), 1);
}

/// A broker that knows nothing of a producer yet takes its second batch after refusing its first.
#[test]
fn a_dead_letter_is_not_taken_for_stored_because_a_later_one_was() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("payments", 1, 1).unwrap();
    cluster.create_topic("g.dlq", 1, 1).unwrap();
    let kafka = Kafka::connect(&cluster.bootstrap_servers());
    let bad = ["a", "b", "c"].map(|key| Message::new(0, key, "bad"));
    Kafka::produce(&kafka.producer(&[]), "payments", &bad);
    cluster.broker_round_trip_time(1, ms(100)).unwrap();
    let refusal = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS;
    cluster.request_errors(RDKafkaApiKey::Produce, &[refusal]);

    let engine = Engine::builder(kafka.brokers(), "g").topic("payments").until_caught_up();
    let engine = engine.property("batch.num.messages", "1");
    Running::start(engine, |engine| engine.run(reject_bad)).outcome().unwrap();
    let stored = origins(&kafka.read("g.dlq"));
    assert_eq!(Vec::from_iter(stored.iter().map(|origin| origin.offset)), [0, 1, 2]);
}
