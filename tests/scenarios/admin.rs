//! The admin port, the commands that use it, and the status from outside the group.

use std::thread::sleep;

use serde_json::{Value, json};
use weirline_testkit::{
    Cluster, ClusterOptions, HttpServer, Message, Request, wait_for, wait_until,
};

use crate::review_rig::Desk;
use crate::rig::*;

/// Gives the status once `holds` is true of it.
#[track_caller]
pub(crate) fn status_when(desk: &Desk<'_>, asked: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let read = || serde_json::from_str(&desk.stdout(&format!("status --json {asked}"))).ok();
    wait_for("a status", || {
        sleep(ms(200));
        read().filter(&holds)
    })
}

fn about(value: &Value, expected: f64) -> bool {
    value.as_f64().is_some_and(|found| (expected * 0.99..expected * 1.1).contains(&found))
}

#[test]
fn an_operator_pauses_resumes_evicts_and_permits_on_two_members_with_one_config() {
    let rig = Rig::on(weirline_testkit::Kafka::shared(), 2, &[("retention.ms", "36000000")]);
    let server = HttpServer::start(|request: Request| async move {
        match &*request.body {
            b"hangs" => std::future::pending().await,
            b"bad" => 422,
            _ => 200,
        }
    });
    let settings = format!(
        "sink.http.url = {:?}\nprocessing = {{ timeout = '1h', stall_after = '3s' }}\ndead_letter.burst = 0\nadmin.token = 'sesame'",
        server.url()
    );
    let desk = Desk { rig: &rig, settings };
    let members = [desk.start("run"), desk.start("run")];
    let urls = members.each_ref().map(address_in);
    let both = format!("--admin {} --admin {}", urls[0], urls[1]);
    let source = |all: &Value, number: i32| {
        let mut partitions =
            all.as_array().unwrap().iter().flat_map(|it| it["partitions"].as_array().unwrap());
        partitions.find(|it| it["partition"] == number).cloned().unwrap_or_default()
    };
    status_when(&desk, &both, |all| {
        (0..2).all(|at| all[at]["partitions"][0].is_object() && all[at]["members"] == 2)
    });
    assert_eq!(
        ["healthz", "readyz", "metrics", "status"]
            .map(|path| get(&format!("{}/{path}", urls[0])).unwrap().0),
        [200, 200, 200, 401]
    );

    assert_mentions(
        &desk.expect(0, &format!("pause --partition 1 {both}")),
        &[&format!("Paused {}[1].", rig.topic)],
    );
    status_when(&desk, &both, |all| source(all, 1)["paused"] == true);
    rig.send_aged(60, &vec![Message::new(1, "key", "good"); 10]);
    let paused =
        source(&status_when(&desk, &both, |all| about(&source(all, 1)["lag_seconds"], 3600.0)), 1);
    assert_eq!(
        [&paused["lag"], &paused["state"], &paused["catch_up_seconds"]],
        [&json!(10), &json!("paused"), &Value::Null]
    );
    status_when(&desk, &both, |all| about(&source(all, 1)["retention_left_seconds"], 32_000.0));
    desk.expect(0, &format!("resume {both}"));
    rig.wait_for_commits(&[0, 10]);

    rig.send_unchecked(&[Message::new(0, "key", "hangs"), Message::new(0, "key", "bad")]);
    let readiness = || urls.iter().map(|url| get(&format!("{url}/readyz")).unwrap()).max().unwrap();
    wait_until("a stall", || readiness().0 == 503);
    assert_mentions(&readiness().1, &["[0] has work and makes no progress"]);
    assert!(urls.iter().all(|url| get(&format!("{url}/healthz")).unwrap().0 == 200));
    assert_mentions(
        &desk.expect(1, &format!("evict --partition 0 --offset 9 {both}")),
        &["cannot evict offset 9"],
    );
    assert_mentions(
        &desk.expect(1, &format!("pause --partition 7 {both}")),
        &["not with these members"],
    );
    desk.expect(0, &format!("evict --partition 0 --offset 0 {both}"));
    status_when(&desk, &both, |all| source(all, 0)["state"] == "rejecting");
    desk.expect(0, &format!("resume --allow 1 {both}"));
    rig.wait_until_drained();
    assert_eq!(readiness().0, 200);

    let stranger = Rig::new(1);
    let other = Desk { rig: &stranger, settings: desk.settings.clone() };
    assert_mentions(&other.expect(1, &format!("pause {both}")), &["is a member of group"]);
    let mut watch = desk.start(&format!("status --watch {both}"));
    wait_until("two rounds", || watch.stdout().matches("as seen from").count() >= 4);
    drop(members);
    wait_until("its complaint", || watch.stderr().contains("no engine answers"));
    assert!(watch.exit_status().is_none());
}

#[test]
fn from_outside_a_group_that_has_stopped_or_stalled_is_told_from_one_that_is_behind() {
    let (rig, is_stuck) = (Rig::new(1), Switch::new(true));
    rig.send_aged(120, &rig.messages(5000, 100, |n| if n == 0 { "stuck" } else { "good" }.into()));
    let desk = Desk { rig: &rig, settings: "[sink.stdout]".into() };
    let stopped = desk.json("status --group");
    assert_eq!(
        [&stopped["state"], &stopped["lag"], &stopped["findings"][0]["culprit"]],
        [&json!("stopped"), &json!(5000), &json!("consumer")]
    );
    assert!(
        about(&stopped["lag_seconds"], 7200.0) && about(&stopped["silent_seconds"], 7200.0),
        "{stopped}"
    );

    let engine = rig
        .engine()
        .timeout(ms(600_000))
        .rate_limit(40.0)
        .consumer_property("group.protocol", "consumer");
    let _running = rig.start(engine, move |record| async move {
        if is(&record, "stuck") {
            is_stuck.wait_while_on().await;
        }
        Ok(())
    });
    let stalled = status_when(&desk, "--group", |status| status["state"] == "stalled");
    assert_eq!([&stalled["members"], &stalled["partitions"][0]["blocked_by"]["offset"]], [1, 0]);
    is_stuck.set(false);
    let behind = status_when(&desk, &format!("--group {}", rig.group), |status| {
        status["catch_up_seconds"].is_f64()
    });
    assert_eq!(behind["state"], "flowing");
    let [lag, arrivals, settled] = ["lag", "arrivals_per_second", "settled_per_second"]
        .map(|name| behind[name].as_f64().unwrap());
    assert!(arrivals == 0.0 && about(&behind["catch_up_seconds"], lag / settled));
}

#[test]
fn with_the_brokers_lost_it_is_alive_and_not_ready_and_its_json_log_does_not_flood() {
    let mut cluster = Cluster::start(ClusterOptions::default());
    let (rig, calls) = (Rig::on(cluster.client(), 4, &[]), Counter::new());
    // It flaps, which is the worst for a log.
    let server = HttpServer::start(move |_| async move {
        if calls.add().is_multiple_of(12) { 200 } else { 503 }
    });
    let settings = format!(
        "sink.http.url = {:?}\nretry = {{ backoff = '1ms', max_backoff = '2ms' }}",
        server.url()
    );
    rig.send_unchecked(&rig.messages(20_000, 500, |_| "secret payload".into()));
    let (started, run) =
        (std::time::Instant::now(), rig.binary("run --log-format json", &settings));
    wait_until("many failures", || calls.get() > 3000);
    cluster.kill(0);
    let url = address_in(&run);
    wait_until("the loss", || {
        get(&format!("{url}/readyz")) == Some((503, "no broker answers\n".into()))
    });
    assert_eq!(get(&format!("{url}/healthz")).unwrap().0, 200);
    let lines = Vec::from_iter(
        run.stderr().lines().map(|line| serde_json::from_str::<Value>(line).expect(line)),
    );
    assert!(
        lines
            .iter()
            .any(|line| line["level"] == "WARN"
                && line["message"].as_str().unwrap().contains("sink"))
    );
    assert!(
        lines.len() as u64 <= 10 + started.elapsed().as_secs() / 2
            && !run.stderr().contains("secret"),
        "{}",
        run.stderr()
    );

    let mut refused = rig.binary("run --log-format json", "processing.memory = 1\n[sink.stdout]");
    assert_eq!(refused.wait(), Some(2));
    assert_eq!(serde_json::from_str::<Value>(&refused.stderr()).unwrap()["exit_code"], 2);
}

#[test]
fn completions_name_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let script = weirline(&format!("completions {shell}")).output().unwrap().stdout;
        assert_mentions(str::from_utf8(&script).unwrap(), &["evict", "until-caught-up"]);
    }
}
