//! The log, or the group's position, changes underneath the engine.

use std::assert_matches;
use std::thread::sleep;

use rdkafka::producer::Producer;
use weirline::{Error, Failure, OnGap, Start, State};
use weirline_testkit::{Cluster, ClusterOptions, Kafka, Message, Place, wait_until};

use crate::rig::*;

/// Gives the offsets that a run to the end handled.
fn catch_up(engine: weirline::Builder) -> Result<Vec<i64>, Error> {
    let (seen, offsets) = std::sync::mpsc::channel();
    let handler =
        move |record: weirline::Record| seen.send(record.offset()).map_err(Failure::fatal);
    Running::start(engine.until_caught_up().concurrency(1), |engine| engine.run_blocking(handler))
        .outcome()?;
    Ok(offsets.try_iter().collect())
}

fn offsets(range: std::ops::Range<i64>) -> Vec<i64> {
    range.collect()
}

#[test]
fn transaction_markers_and_aborted_records_at_the_end_leave_no_lag_and_no_stall() {
    let rig = Rig::new(1);
    let running = rig.start(rig.engine().stall_after(ms(3000)), reject_bad);
    let (producer, patience) =
        (rig.kafka.producer(&[("transactional.id", &rig.group)]), ms(60_000));
    producer.init_transactions(patience).unwrap();
    for commits in [true, false] {
        producer.begin_transaction().unwrap();
        let places = Kafka::produce(&producer, &rig.topic, &rig.messages(5, 1, |_| "good".into()));
        if commits {
            places.into_iter().for_each(|place| rig.checker.expect(place, Some(b"key-0")));
            producer.commit_transaction(patience).unwrap();
        } else {
            producer.abort_transaction(patience).unwrap();
        }
        rig.wait_for_commits(&[if commits { 6 } else { 12 }]);
    }
    sleep(ms(4000));
    let status = running.handle.status();
    assert_eq!((status.state, status.lag, status.applied), (State::Idle, 0, 5));
    rig.finish();
    running.stop();
}

#[test]
fn the_commit_passes_compaction_holes_and_a_pending_record_that_was_compacted_away() {
    let config =
        [("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")];
    let rig = Rig::on(Kafka::shared(), 1, &config);
    rig.send_unchecked(&[
        Message::new(0, "kept", "good"),
        Message::new(0, "replaced", "stuck"),
        Message::new(0, "done", "good"),
    ]);
    let running = rig.start(rig.engine(), |record| async move {
        if is(&record, "stuck") { Err(Failure::unavailable("not now")) } else { Ok(()) }
    });
    running.until("the other two", |status| status.applied == 2);
    running.stop();
    assert_eq!(rig.committed(), [1]);

    wait_until("compaction", || {
        rig.send_unchecked(&[Message::new(0, "replaced", "good")]);
        rig.kafka
            .read(&rig.topic)
            .iter()
            .all(|stored| stored.message.value.as_deref() != Some(b"stuck"))
    });
    let handled = catch_up(rig.engine()).unwrap();
    assert!(handled[0] > 2 && rig.committed() == rig.kafka.ends(&rig.topic), "{handled:?}");
}

#[test]
fn an_operators_rewind_or_advance_is_obeyed_in_full() {
    let rig = Rig::new(1);
    rig.send_good(100, 100);
    let running = rig.start(rig.engine(), |record| async move {
        if record.offset() == 50 { Err(Failure::unavailable("not now")) } else { Ok(()) }
    });
    running.until("the others", |status| status.applied == 99);
    running.stop();
    let (_, metadata) = rig.kafka.commits(&rig.onlooker, &rig.topic).remove(0).unwrap();

    // Some tools keep the metadata, and some clear it.
    for (offset, metadata) in [(20, &*metadata), (80, &metadata), (50, "")] {
        Kafka::set_commit(&rig.onlooker, &Place::new(&rig.topic, 0, offset), metadata);
        assert_eq!(catch_up(rig.engine()).unwrap(), offsets(offset..100));
    }
}

#[test]
fn records_deleted_before_they_were_read_stop_the_engine_unless_it_is_told_to_go_on() {
    for protocol in [
        ("partition.assignment.strategy", "range"),
        ("client.id", "default"),
        ("group.protocol", "consumer"),
    ] {
        let rig = Rig::new(2);
        let engine = || rig.engine().consumer_property(protocol.0, protocol.1);
        rig.send_good(20, 2);
        catch_up(engine()).unwrap();
        rig.send_good(60, 2);
        rig.kafka.delete_records(&rig.topic, 0, 25);

        for _ in 0..2 {
            let error = catch_up(engine()).unwrap_err();
            assert!(
                matches!(&error, Error::Gap { partition: 0, lost, .. } if *lost == (10..25)),
                "{error}"
            );
        }
        let mut check = rig.binary("check", "[sink.stdout]");
        assert_eq!(check.wait(), Some(3));
        assert_mentions(&check.stdout(), &["offsets 10 to 24 were deleted"]);

        let left = 40 - rig.committed()[1] as usize;
        assert_eq!(catch_up(engine().on_gap(OnGap::Continue)).unwrap().len(), 15 + left);
        assert_eq!(rig.committed(), [40, 40]);
    }
}

#[test]
fn records_that_only_memory_still_holds_are_handled_before_a_gap_stops_the_engine() {
    let rig = Rig::new(1);
    rig.send_good(10, 10);
    let down = Switch::new(true);
    let running = rig.start(rig.engine(), move |_| async move {
        if down.is_on() { Err(Failure::unavailable("down")) } else { Ok(()) }
    });
    running.until("the outage", |status| status.failed_calls > 0);
    running.handle.pause(&rig.topic, 0).unwrap();
    running.partition(0, |p| p.paused);
    rig.send_unchecked(&rig.messages(10, 10, |_| "good".into()));
    rig.kafka.delete_records(&rig.topic, 0, 15);
    running.handle.resume(&rig.topic, 0).unwrap();
    sleep(ms(1000));

    down.set(false);
    assert_matches!(running.outcome(), Err(Error::Gap { lost, .. }) if lost == (10..15));
    assert!(rig.verdict().is_perfect() && rig.committed() == [10]);
}

#[test]
fn latest_is_fixed_at_the_first_start_even_if_that_run_crashes_before_any_commit_is_due() {
    let rig = Rig::new(2);
    rig.send_unchecked(&rig.messages(10, 2, |_| "old".into()));
    let settings = "source.start = 'latest'\nsource.properties.'session.timeout.ms' = 6000\n\
                    processing.commit_interval = '1h'\nsink.stdout.body = 'value'";
    let mut first = rig.binary("run", settings);
    wait_until("its partitions", || first.stderr().contains("assigned"));
    first.signal("KILL");
    first.wait();

    rig.kafka.add_partitions(&rig.topic, 3);
    Kafka::produce(
        &rig.kafka.producer(&[]),
        &rig.topic,
        &[0, 1, 2].map(|partition| Message::new(partition, "k", "new")),
    );
    let mut second = rig.binary("run --until-caught-up", settings);
    assert_eq!((second.wait(), second.stdout()), (Some(0), "new\n".repeat(3)));
}

#[test]
fn a_partition_added_while_running_is_read_in_full() {
    let rig = Rig::new(1);
    let running = rig.start(rig.engine().start(Start::Latest), reject_bad);
    running.until("its partition", |status| status.partitions.len() == 1);
    rig.kafka.add_partitions(&rig.topic, 2);
    Kafka::produce(&rig.kafka.producer(&[]), &rig.topic, &[Message::new(1, "k", "good")]);
    rig.wait_for_commits(&[0, 1]);
    assert_eq!(running.stop().applied, 1);
}

#[test]
fn a_topic_that_is_deleted_stops_the_engine_and_one_made_anew_is_read_in_full() {
    for is_made_anew in [false, true] {
        let rig = Rig::new(1);
        rig.send_good(10, 1);
        let running = rig.start(rig.engine(), reject_bad);
        rig.finish();
        let (_, old_metadata) = rig.kafka.commits(&rig.onlooker, &rig.topic).remove(0).unwrap();
        rig.kafka.delete(&rig.topic);
        if is_made_anew {
            rig.kafka.create(&rig.topic, 1, &[]);
        }
        assert_mentions(&running.outcome().unwrap_err().to_string(), &[&rig.topic]);
        if is_made_anew {
            Kafka::produce(
                &rig.kafka.producer(&[]),
                &rig.topic,
                &rig.messages(30, 1, |_| "good".into()),
            );
            // As when a commit for the old topic arrives late.
            Kafka::set_commit(&rig.onlooker, &Place::new(&rig.topic, 0, 10), &old_metadata);
            assert_eq!(catch_up(rig.engine()).unwrap(), offsets(0..30));
        }
    }
}

#[test]
fn a_commit_outlives_the_brokers_retention_while_the_group_idles_and_starts_anew_once_it_has_expired()
 {
    let settings = ["offsets.retention.minutes=1", "offsets.retention.check.interval.ms=500"]
        .map(String::from)
        .into();
    let cluster = Cluster::start(ClusterOptions { settings, ..ClusterOptions::default() });
    let (idle, gone) = (Rig::on(cluster.client(), 1, &[]), Rig::on(cluster.client(), 1, &[]));
    idle.send_good(10, 1);
    gone.send_good(10, 1);
    let running = idle.start(idle.engine(), reject_bad);
    idle.finish();
    catch_up(gone.engine()).unwrap();

    sleep(ms(30_000));
    gone.wait_for_commits(&[-1]);
    running.stop();
    assert_eq!(catch_up(idle.engine()).unwrap(), offsets(0..0));
    assert_eq!(catch_up(gone.engine()).unwrap(), offsets(0..10));
}

#[test]
fn a_truncated_log_is_noticed_running_or_stopped_even_when_it_has_grown_back() {
    let settings = [
        "broker.session.timeout.ms=4000",
        "broker.heartbeat.interval.ms=500",
        "unclean.leader.election.interval.ms=500",
    ];
    let mut cluster = Cluster::start(ClusterOptions {
        brokers: 3,
        settings: settings.map(String::from).into(),
        ..ClusterOptions::default()
    });
    let rigs = [(); 2].map(|()| {
        let rig = Rig::on(cluster.client(), 1, &[]);
        rig.kafka.delete(&rig.topic);
        rig.kafka.create_on(&rig.topic, &[0, 1], &[("unclean.leader.election.enable", "true")]);
        rig.send_good(10, 1);
        rig
    });
    let [running, stopped] = &rigs;
    let engine = running.start(running.engine().on_gap(OnGap::Continue), reject_bad);
    catch_up(stopped.engine()).unwrap();

    cluster.kill(1);
    rigs.iter().for_each(|rig| drop(rig.send_good(10, 1)));
    running.wait_for_commits(&[20]);
    assert_eq!(catch_up(stopped.engine()).unwrap(), offsets(10..20));
    engine.handle.pause(&running.topic, 0).unwrap();
    cluster.kill(0);
    cluster.launch(1);
    for rig in &rigs {
        wait_until("an unclean election", || rig.kafka.leaders(&rig.topic)[0].0 == 1);
        Kafka::produce(
            &rig.kafka.producer(&[]),
            &rig.topic,
            &rig.messages(30, 1, |_| "good".into()),
        );
    }

    engine.handle.resume(&running.topic, 0).unwrap();
    running.wait_for_commits(&[40]);
    assert_eq!(engine.stop().applied, 50);
    assert_matches!(catch_up(stopped.engine()), Err(Error::Truncated { resume_at: 10, .. }));
    assert_eq!(catch_up(stopped.engine()).unwrap(), offsets(10..40));
}
