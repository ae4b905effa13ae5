//! P5: telling a bad record from a dead sink, and from a bad release.

use std::thread::sleep;

use weirline::{Failure, State};
use weirline_testkit::Message;

use crate::rig::*;

/// Case 1. The outage lasts for many deadlines, and begins in mid-flow.
fn outage_dead_letters_nothing<Fut>(fail: fn() -> Fut)
where
    Fut: Future<Output = Result<(), Failure>> + Send + 'static,
{
    let rig = Rig::new(4);
    let down = Switch::new(false);
    let engine = rig.engine().retry_deadline(ms(300)).timeout(ms(1000));
    let running =
        rig.start(engine, move |_| async move { if down.is_on() { fail().await } else { Ok(()) } });
    rig.send_good(400, 100);
    rig.wait_until_drained();

    down.set(true);
    rig.send_good(2000, 100);
    running.until("the outage to show", |status| status.state == State::SinkDown);
    sleep(ms(scaled(5000, 60_000)));
    assert_eq!(rig.committed(), [100; 4]);
    down.set(false);
    assert!(rig.finish().is_empty());
    running.stop();
}

#[test]
fn a_sink_that_refuses_everything_dead_letters_nothing() {
    outage_dead_letters_nothing(|| async { Err(Failure::unavailable("refused")) });
}

#[test]
fn a_sink_that_errors_on_everything_dead_letters_nothing() {
    outage_dead_letters_nothing(|| async { Err(Failure::retry("oops")) });
}

#[test]
fn a_sink_that_hangs_on_everything_dead_letters_nothing() {
    outage_dead_letters_nothing(hang);
}

async fn retry_bad(record: weirline::Record) -> Result<(), Failure> {
    if is(&record, "bad") { Err(Failure::retry("it keeps failing")) } else { Ok(()) }
}

/// Case 2.
#[test]
fn records_that_keep_failing_while_others_succeed_run_out_of_attempts_or_time() {
    for (attempts, deadline) in [(4, 600_000), (100_000, 500)] {
        let rig = Rig::new(1);
        let bad = rig.send(&[Message::new(0, "a", "bad"), Message::new(0, "b", "bad")]);
        let running = rig
            .start(rig.engine().retry_attempts(attempts).retry_deadline(ms(deadline)), retry_bad);

        rig.keep_busy_until("their dead letters", || running.handle.status().dead_lettered == 2);
        let letters = rig.finish();
        assert_eq!(origins(&letters), bad);
        let made: u32 = letters[0].header("x-attempts").unwrap().parse().unwrap();
        assert!(made >= attempts.min(4) - 1, "{made} attempts");
        running.stop();
    }
}

/// Case 3.
#[test]
fn with_nothing_else_to_try_one_record_goes_on_credit_and_the_next_stalls_in_plain_sight() {
    let rig = Rig::new(1);
    let bad = rig.send(&[Message::new(0, "a", "bad"), Message::new(0, "a", "bad")]);
    let running = rig.start(rig.engine().stall_after(ms(1000)), retry_bad);

    let has_stalled = |p: &weirline::PartitionStatus| {
        p.blocked_by.as_ref().is_some_and(|by| by.offset == 1 && by.attempts > 10)
    };
    let stalled = running.partition(0, |p| p.state == State::Stalled && has_stalled(p));
    assert_eq!(
        (stalled.dead_lettered, stalled.blocked_by.unwrap().error.as_str()),
        (1, "it keeps failing")
    );
    assert_eq!(rig.dead_letters()[0].header("x-attempts"), Some("3"));
    rig.wait_for_commits(&[1]);

    running.handle.evict(&rig.topic, 0, 1).unwrap();
    assert_eq!(origins(&rig.finish()), bad);
    running.stop();
}

/// Case 4.
#[test]
fn it_drains_when_bad_records_have_blocked_every_lane_one_by_one() {
    let rig = Rig::new(1);
    let lanes = 6;
    let engine = rig.engine().retry_attempts(100_000).retry_deadline(ms(3000));
    let running = rig.start(engine, retry_bad);
    let mut bad = Vec::new();
    for lane in 0..lanes {
        let retrying = running.partition(0, |_| true).retrying;
        bad.extend(rig.send(&[Message::new(0, format!("key-{lane}"), "bad")]));
        running.partition(0, |p| p.retrying > retrying || p.dead_lettered > 0);
        rig.send_good(lanes, lanes);
    }

    assert_eq!(origins(&rig.finish()), bad);
    running.stop();
}

#[test]
fn a_release_that_rejects_everything_halts_at_the_burst_until_an_operator_allows_more() {
    let rig = Rig::new(3);
    rig.send(&rig.messages(300, 60, |_| "bad".into()));
    let running = rig.start(rig.engine().dead_letter_burst(20), reject_bad);

    running
        .until("the halt", |status| status.state == State::Rejecting && status.dead_lettered == 20);
    sleep(ms(1000));
    assert_eq!(rig.dead_letters().len(), 20);
    assert!(rig.committed().iter().sum::<i64>() <= 20);

    rig.send(&[Message::new(0, "valid", "good")]);
    running.until("a success to pay for one more", |status| {
        (status.applied, status.dead_lettered) == (1, 21)
    });
    running.handle.allow_dead_letters(279);
    assert_eq!(rig.finish().len(), 300);
    running.stop();
}

#[test]
fn one_partners_bad_file_passes_through_as_other_records_pay_for_it() {
    let rig = Rig::new(2);
    let file: Vec<_> =
        (0..200).map(|n| Message::new(n % 2, format!("partner-{n}"), "bad")).collect();
    let mut bad = rig.send(&file);
    let running = rig.start(rig.engine().dead_letter_burst(20), reject_bad);
    running.until("the burst to be spent", |status| status.failed_calls == 200);
    rig.send_good(200, 50);

    bad.sort();
    assert_eq!(origins(&rig.finish()), bad);
    running.stop();
}
