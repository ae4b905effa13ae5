//! P7: what is done past a stuck record travels in the commit, and is not trusted blindly.

use weirline::Failure;
use weirline_testkit::{Cluster, ClusterOptions, Kafka, Place, Request, wait_until};

use crate::rig::*;

/// Runs until `applied` records are, with the others held back, and stops.
fn run_holding(rig: &Rig, held: fn(i64) -> bool, applied: u64) {
    let running = rig.start(
        rig.engine()
            .retry_attempts(u32::MAX)
            .retry_backoff(ms(600_000))
            .retry_max_backoff(ms(600_000))
            .retry_deadline(ms(600_000)),
        move |record| async move {
            if held(record.offset()) { Err(Failure::retry("held")) } else { Ok(()) }
        },
    );
    running
        .until("the other records", |status| status.applied >= applied && status.failed_calls > 0);
    assert_eq!(running.stop().applied, applied);
}

#[test]
fn restarts_repeat_nothing_that_was_done_behind_two_stuck_records() {
    let rig = Rig::new(1);
    rig.send_good(100, 100);
    run_holding(&rig, |offset| offset == 10 || offset == 60, 98);
    assert_eq!(rig.committed(), [10]);
    run_holding(&rig, |offset| offset == 60, 1);
    assert_eq!(rig.committed(), [60]);

    let running = rig.start(rig.engine(), reject_bad);
    rig.wait_for_commits(&[100]);
    rig.send_good(10, 10);
    rig.finish();
    assert_eq!(running.stop().applied, 11);
}

#[test]
fn a_crash_behind_a_stuck_record_repeats_nothing_that_was_committed() {
    let rig = Rig::new(1);
    rig.send_good(2000, 2000);
    let stuck = Switch::new(true);
    let server = rig.serve(move |request: Request| async move {
        if request.place().offset % 500 == 0 && stuck.is_on() { 503 } else { 200 }
    });
    let settings = format!(
        "sink.http.url = {:?}\nsource.properties.'session.timeout.ms' = 6000",
        server.url()
    );
    let mut first = rig.binary("run", &settings);
    // Four stretches of 499 records, each after one that is stuck.
    let expected = ":QB80AfNAHzQB8w:";
    wait_until("the metadata", || {
        let commit = rig.kafka.commits(&rig.onlooker, &rig.topic).remove(0);
        commit.is_some_and(|(offset, metadata)| offset == 0 && metadata.contains(expected))
    });
    first.signal("KILL");
    first.wait();

    stuck.set(false);
    let _second = rig.binary("run", &settings);
    rig.finish();
}

#[test]
fn metadata_that_is_foreign_later_or_cut_short_is_ignored_with_a_warning() {
    let rig = Rig::new(1);
    rig.send_good(100, 100);
    run_holding(&rig, |offset| offset == 40, 99);
    let (_, ours) = rig.kafka.commits(&rig.onlooker, &rig.topic).remove(0).unwrap();

    for metadata in ["AgAAAYzR\0é", &ours.replace("wl1", "wl2"), &ours[..ours.len() - 12], &ours] {
        Kafka::set_commit(&rig.onlooker, &Place::new(&rig.topic, 0, 40), metadata);
        let mut run = rig.binary("run --until-caught-up", "[sink.stdout]");
        assert_eq!(run.wait(), Some(0));
        let expected = if metadata == ours { (1, false) } else { (60, true) };
        assert_eq!(
            (run.stdout().lines().count(), run.stderr().contains("metadata is ignored")),
            expected
        );
        assert_mentions(run.stdout().lines().next().unwrap(), &[r#""offset":40,"#]);
    }
}

#[test]
fn the_prefix_commits_when_half_the_records_are_stuck_and_the_broker_allows_128_bytes() {
    let settings = vec!["offset.metadata.max.bytes=128".into()];
    let cluster = Cluster::start(ClusterOptions { settings, ..ClusterOptions::default() });
    let rig = Rig::on(cluster.client(), 1, &[]);
    let count = scaled(40_000, 200_000);
    rig.send_good(count, count);
    let is_stuck = |offset: i64| {
        offset == 1000 || (offset > 1000 && fastrand::Rng::with_seed(offset as u64).bool())
    };
    let free = (0..count as i64).filter(|&offset| !is_stuck(offset)).count();

    run_holding(&rig, is_stuck, free as u64);
    let (offset, metadata) = rig.kafka.commits(&rig.onlooker, &rig.topic).remove(0).unwrap();
    assert!(offset == 1000 && (100..=128).contains(&metadata.len()), "{offset} {metadata}");

    let running = rig.start(rig.engine(), reject_bad);
    rig.wait_until_drained();
    running.stop();
    let verdict = rig.verdict();
    assert!(verdict.is_safe() && verdict.repeats < free - 1100, "{verdict}");
}
