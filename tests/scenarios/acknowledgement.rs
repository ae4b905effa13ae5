//! P1: only a confirmed effect, a confirmed dead letter or an explicit skip settles an offset.

use std::thread::sleep;

use weirline_testkit::{Message, Request, wait_until};

use crate::rig::*;

#[test]
fn the_commit_waits_at_a_bad_record_until_the_broker_confirms_its_dead_letter() {
    let rig = Rig::new(1);
    // Not even a reference fits.
    rig.kafka.create(&rig.dead_letter_topic, 1, &[("max.message.bytes", "70")]);
    rig.send(&rig.messages(13, 13, |n| if n == 11 { "bad" } else { "good" }.into()));
    let twelve_runs = Switch::new(true);
    let running = rig.start(rig.engine().timeout(ms(600_000)), move |record| async move {
        if record.offset() == 12 {
            twelve_runs.wait_while_on().await;
        }
        reject_bad(record).await
    });

    rig.wait_for_commits(&[11]);
    sleep(ms(2000));
    assert_eq!((rig.committed(), rig.dead_letters().len()), (vec![11], 0));
    assert_mentions(
        &running.partition(0, |p| p.blocked_by.is_some()).blocked_by.unwrap().error,
        &["not confirmed"],
    );

    rig.kafka.configure(&rig.dead_letter_topic, &[]);
    rig.wait_for_commits(&[12]);
    twelve_runs.set(false);
    assert_eq!(rig.finish().len(), 1);
    running.stop();
}

#[test]
fn a_skip_and_a_dead_letter_behind_a_hung_record_do_not_move_the_commit() {
    let rig = Rig::new(1);
    rig.send(&[Message::new(0, "a", "good"), Message::new(0, "b", "hang")]);
    rig.send_unchecked(&[Message { value: None, ..Message::new(0, "c", "") }]);
    rig.send(&[Message::new(0, "d", "bad")]);
    let hanging = Switch::new(true);
    let server = rig.serve(move |request: Request| async move {
        if request.body == "hang" {
            hanging.wait_while_on().await;
        }
        if request.body == "bad" { 422 } else { 200 }
    });
    let settings = format!(
        "sink.http.url = {:?}\nsource.tombstones = 'skip'\nprocessing.timeout = '10m'\n\
         source.properties = {{ session.timeout.ms = 6000 }}",
        server.url()
    );
    let mut first = rig.binary("run", &settings);
    wait_until("the dead letter", || rig.dead_letters().len() == 1);
    rig.wait_for_commits(&[1]);
    sleep(ms(1500));
    first.signal("KILL");
    first.wait();
    assert_eq!(rig.committed(), [1]);

    let mut second = rig.binary("run --until-caught-up", &settings);
    sleep(ms(500));
    hanging.set(false);
    assert_eq!((second.wait(), rig.committed()), (Some(0), vec![4]));
    assert!(rig.verdict().is_safe(), "{}", rig.verdict());
}

#[test]
fn work_cancelled_by_sigterm_is_neither_committed_nor_dead_lettered() {
    let rig = Rig::new(1);
    rig.send(&rig.messages(10, 10, |n| if n == 4 { "hang" } else { "good" }.into()));
    let hanging = Switch::new(true);
    let server = rig.serve(move |request: Request| async move {
        if request.body == "hang" {
            hanging.wait_while_on().await;
        }
        200
    });
    let settings = format!(
        "sink.http.url = {:?}\nretry.attempts = 1\nprocessing.shutdown_timeout = '4s'",
        server.url()
    );
    let mut first = rig.binary("run", &settings);
    wait_until("the other records", || rig.checker.applied() == 9);
    first.signal("TERM");
    assert_eq!((first.wait(), rig.committed(), rig.dead_letters().len()), (Some(0), vec![4], 0));

    hanging.set(false);
    let _second = rig.binary("run", &settings);
    assert!(rig.finish().is_empty());
}

#[test]
fn work_cancelled_by_a_revoke_is_neither_committed_nor_dead_lettered() {
    let rig = Rig::new(2);
    rig.send_good(20, 20);
    let engine = || rig.engine().retry_attempts(1).shutdown_timeout(ms(4000)).timeout(ms(600_000));
    let first = rig.start(engine(), |record| async move {
        if record.offset() == 3 { hang().await } else { Ok(()) }
    });
    first.until("the other records", |status| status.applied == 18);

    let second = rig.start(engine(), reject_bad);
    second.until("the cancelled record", |status| status.applied == 1);
    let kept = first.until("the hand-over", |status| status.in_flight == 1).partitions[0].partition;
    assert_eq!(rig.committed()[kept as usize], 3);
    first.stop();
    assert!(rig.finish().is_empty());
    second.stop();
}
