//! Pausing single partitions, and starving none.

use std::thread::sleep;

use weirline::{Failure, State};
use weirline_testkit::{Cluster, ClusterOptions, Message, Process, Request, wait_until};

use crate::rig::*;

#[test]
fn a_partition_whose_sink_is_full_is_paused_in_the_client_while_the_others_flow() {
    let rig = Rig::new(3);
    rig.send(&rig.messages(3000, 300, |_| "x".repeat(500)));
    let full = Switch::new(true);
    let server = rig.serve(move |request: Request| async move {
        if request.place().partition == 0 {
            full.wait_while_on().await;
        }
        200
    });
    let settings = format!(
        "sink.http.url = {:?}\nprocessing = {{ memory = '1MiB', timeout = '10m' }}\nsource.properties.debug = 'topic'",
        server.url()
    );
    // The client's own log is the witness.
    let run = Process::start(rig.command("run", &settings).env("RUST_LOG", "weirline=debug"));
    let last_word = || {
        let (log, partition) = (run.stderr(), format!("{} [0]: at offset", rig.topic));
        log.rfind(&format!("Pause {partition}")).cmp(&log.rfind(&format!("Resuming {partition}")))
    };

    wait_until("the pause", || last_word().is_gt());
    rig.wait_for_commits(&[0, 1000, 1000]);
    rig.send(&[Message::new(1, "late", "good"), Message::new(2, "late", "good")]);
    rig.wait_for_commits(&[0, 1001, 1001]);
    assert!(last_word().is_gt());

    full.set(false);
    assert!(rig.finish().is_empty());
    wait_until("the resume", || last_word().is_lt());
}

#[test]
fn partitions_that_are_paused_revoked_and_assigned_again_all_drain() {
    let rig = Rig::new(6);
    rig.send(&rig.messages(6000, 600, |_| "x".repeat(300)));
    let down = Switch::new(true);
    let handler = move |_| async move {
        if down.is_on() { Err(Failure::unavailable("full")) } else { Ok(()) }
    };
    let all_paused = |count| {
        move |status: &weirline::Status| {
            status.partitions.iter().filter(|p| p.paused).count() == count
        }
    };
    let first = rig.start(rig.engine().memory(1 << 20), handler);
    first.until("six pauses", all_paused(6));

    let second = rig.start(rig.engine().memory(1 << 20), handler);
    second.until("three pauses", all_paused(3));
    second.stop();
    first.until("its partitions back", |status| status.partitions.len() == 6);
    down.set(false);
    assert!(rig.finish().is_empty());
    first.stop();
}

#[test]
fn each_of_500_partitions_advances_on_a_tiny_budget() {
    let rig = Rig::new(500);
    let each = scaled(60, 400);
    rig.send(&rig.messages(500 * each, 5000, |_| "x".repeat(500)));
    let running = rig.start(rig.engine().memory(2 << 20), |_| async {
        tokio::time::sleep(ms(5)).await;
        Ok(())
    });

    let all_moved = |status: &weirline::Status| {
        status.partitions.iter().filter(|p| p.applied > 0).count() == 500
    };
    let status = running.until("every partition to move", all_moved);
    assert!(status.memory_bytes < 2 << 20, "{} bytes held", status.memory_bytes);
    assert!(rig.finish().is_empty());
    running.stop();
}

#[test]
fn single_records_that_trickle_into_32_partitions_need_no_others_to_push_them() {
    let rig = Rig::new(32);
    let running = rig.start(rig.engine().memory(256 << 10), reject_bad);
    for partition in (0..32).chain(0..32) {
        let sent = rig.send(&[Message::new(partition, "k", "good")]);
        wait_until("the record", || rig.checker.is_settled(&sent[0]));
    }
    rig.finish();
    running.stop();
}

#[test]
fn four_keys_finish_first_when_a_fifth_always_fails() {
    let rig = Rig::new(1);
    rig.send(&rig.messages(500, 5, |n| if n % 5 == 0 { "bad" } else { "good" }.into()));
    let failing = Switch::new(true);
    let engine = rig.engine().concurrency(2).retry_attempts(100_000);
    let running = rig.start(engine, move |record| async move {
        if is(&record, "bad") && failing.is_on() { Err(Failure::retry("no")) } else { Ok(()) }
    });

    assert_eq!(running.until("four keys", |status| status.applied == 400).dead_lettered, 0);
    failing.set(false);
    assert!(rig.finish().is_empty());
    running.stop();
}

#[test]
fn a_sink_that_is_down_for_six_poll_intervals_causes_no_rebalance_and_is_probed_gently() {
    let rig = Rig::new(4);
    rig.send_good(20_000, 20_000);
    let down = Switch::new(true);
    let engine =
        rig.engine().property("max.poll.interval.ms", "6000").retry_max_backoff(ms(10_000));
    let running = rig.start(engine, move |_| async move {
        if down.is_on() { Err(Failure::unavailable("down")) } else { Ok(()) }
    });

    running.until("the outage", |status| status.state == State::SinkDown);
    sleep(ms(36_000));
    let status = running.handle.status();
    assert!(status.failed_calls < 400, "{} calls", status.failed_calls);
    assert_eq!(status.lag, 20_000);
    down.set(false);
    assert!(rig.finish().is_empty());
    assert_eq!(running.stop().rebalances, 0);
}

#[test]
fn a_slow_sink_fetches_its_backlog_about_once() {
    let cluster = Cluster::start(ClusterOptions { proxied: true, ..ClusterOptions::default() });
    let rig = Rig::on(cluster.client(), 4, &[]);
    let (megabytes, memory) = scaled((60, 16 << 20), (500, 128 << 20));
    for _ in 0..megabytes / 20 {
        rig.send(&rig.messages(4000, 400, |_| "x".repeat(5000)));
    }
    let fetched_before = cluster.proxy(0).bytes_answered();
    let running = rig.start(rig.engine().memory(memory).concurrency(8), |_| async {
        tokio::time::sleep(ms(10)).await;
        Ok(())
    });

    running.until("the backlog", |status| {
        let ahead = (cluster.proxy(0).bytes_answered() - fetched_before)
            .saturating_sub(status.applied * 5500);
        assert!(status.memory_bytes <= memory && ahead <= 2 * memory as u64, "{ahead} bytes ahead");
        status.applied == megabytes * 200
    });
    let fetched = cluster.proxy(0).bytes_answered() - fetched_before;
    assert!(fetched < megabytes * 1_250_000, "{fetched} bytes fetched");
    rig.finish();
    running.stop();
}
