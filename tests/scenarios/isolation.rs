//! P3 and P4: a bad record fails alone, and polling never stops.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::thread::sleep;

use weirline::{DeadLetterPolicy, Error, Failure, Record};
use weirline_testkit::{Message, wait_until};

use crate::rig::*;

#[test]
fn a_call_that_hangs_past_max_poll_interval_fails_alone_with_no_rebalance() {
    let rig = Rig::new(1);
    let hung = rig.send(&[Message::new(0, "stuck", "hang"), Message::new(0, "stuck", "good")]);
    rig.send_good(200, 20);
    let engine =
        rig.engine().property("max.poll.interval.ms", "6000").timeout(ms(8000)).retry_attempts(2);
    let running = rig.start(engine, |record| async move {
        if is(&record, "hang") { hang().await } else { Ok(()) }
    });

    let status = running.until("the other keys", |status| status.applied == 200);
    assert_eq!((status.dead_lettered, rig.checker.is_settled(&hung[1])), (0, false));
    assert!(rig.committed()[0] <= 0);
    assert_eq!(running.partition(0, |p| p.blocked_by.is_some()).blocked_by.unwrap().offset, 0);
    rig.keep_busy_until("its dead letter", || running.handle.status().dead_lettered == 1);

    let letters = rig.finish();
    assert_eq!(origins(&letters), hung[..1]);
    assert_eq!(letters[0].header("x-error-class"), Some("RetriesExhausted"));
    assert_eq!(letters[0].header("x-outcome"), Some("unknown"));
    assert_eq!(running.stop().rebalances, 0);
}

#[test]
fn a_panic_is_evidence_by_itself() {
    let rig = Rig::new(1);
    let bad = rig.send(&rig.messages(3, 3, |_| "boom".into()));
    let running =
        rig.start(rig.engine(), |record| async move { panic!("offset {}", record.offset()) });

    let letters = rig.finish();
    assert_eq!(origins(&letters), bad);
    assert_eq!(letters[0].header("x-attempts"), Some("3"));
    assert_mentions(letters[0].header("x-exception-message").unwrap(), &["panicked: offset"]);
    running.stop();
}

#[test]
fn async_handlers_that_block_every_thread_hold_up_no_other_record() {
    let rig = Rig::new(2);
    let cores = std::thread::available_parallelism().unwrap().get();
    let blockers: Vec<_> =
        (0..=cores).map(|n| Message::new(0, format!("block-{n}"), "block")).collect();
    rig.send(&blockers);
    rig.send_good(500, 50);
    let blocking = Switch::new(true);
    let engine = rig.engine().timeout(ms(600_000)).concurrency(4 * cores + 16);
    let running = rig.start(engine, move |record| async move {
        while is(&record, "block") && blocking.is_on() {
            sleep(ms(10));
        }
        Ok(())
    });

    rig.wait_for_commits(&[0, 250]);
    running.until("the other keys", |status| status.applied == 500);
    blocking.set(false);
    assert!(rig.finish().is_empty());
    assert_eq!(running.stop().rebalances, 0);
}

/// While calls are quick, one worker starts many at once. One that blocks must not keep the others.
#[test]
fn calls_that_block_among_quick_ones_cost_no_other_record_an_attempt() {
    for is_async in [true, false] {
        let rig = Rig::new(1);
        let word = |n| if n > 20_000 && n % 5000 == 7 { "block" } else { "good" };
        rig.send(&rig.messages(40_000, 40_000, |n| word(n).into()));
        let (checker, blocking) = (rig.checker.clone(), Switch::new(true));
        let handler = move |record: Record| {
            while is(&record, "block") && blocking.is_on() {
                sleep(ms(10));
            }
            checker.begin([place(&record)]).applied();
            if record.attempt() == 1 { Ok(()) } else { Err(Failure::fatal("a second attempt")) }
        };
        let running = Running::start(rig.engine().timeout(ms(600_000)), async move |engine| {
            if !is_async {
                return engine.run_blocking(handler).await;
            }
            let handler = Arc::new(handler);
            let sometimes_later = move |record: Record| {
                let handler = handler.clone();
                async move {
                    let mut waits = record.offset() % 3 == 0;
                    poll_fn(|context| {
                        context.waker().wake_by_ref();
                        if std::mem::take(&mut waits) { Poll::Pending } else { Poll::Ready(()) }
                    })
                    .await;
                    handler(record)
                }
            };
            engine.run(sometimes_later).await
        });

        let status = running.until("all but the four", |status| status.applied == 39_996);
        assert_eq!((status.in_flight, status.failed_calls), (4, 0));
        blocking.set(false);
        assert!(rig.finish().is_empty());
        running.stop();
    }
}

#[test]
fn a_blocking_call_that_never_returns_times_out_from_outside() {
    let rig = Rig::new(1);
    let stuck = rig.send(&[Message::new(0, "stuck", "block")]);
    let (checker, blocking) = (rig.checker.clone(), Switch::new(true));
    let handler = move |record: Record| {
        while is(&record, "block") && blocking.is_on() {
            sleep(ms(10));
        }
        checker.begin([place(&record)]).applied();
        Ok(())
    };
    let running = Running::start(rig.engine().concurrency(1).timeout(ms(1500)), |engine| {
        engine.run_blocking(handler)
    });

    rig.keep_busy_until("its dead letter", || running.handle.status().dead_lettered == 1);
    assert_eq!(origins(&rig.finish()), stuck);
    running.stop();
    blocking.set(false);
}

#[test]
fn the_stop_policy_commits_up_to_the_bad_record() {
    let rig = Rig::new(1);
    rig.send(&rig.messages(100, 4, |n| if n == 61 { "bad" } else { "good" }.into()));
    let running =
        rig.start(rig.engine().dead_letter_policy(DeadLetterPolicy::Stop), |record| async move {
            tokio::time::sleep(ms(record.offset() as u64 % 4 * 3)).await;
            reject_bad(record).await
        });

    let Err(Error::BadRecord { at, class, .. }) = running.outcome() else {
        panic!("it did not stop")
    };
    assert_eq!((at.offset, class.as_str(), rig.committed()), (61, "Rejected", vec![61]));
    assert!(rig.kafka.leaders(&rig.dead_letter_topic).is_empty());
}

#[test]
fn a_fatal_failure_commits_the_safe_prefix_and_gives_its_cause() {
    let rig = Rig::new(1);
    rig.send_good(20, 1);
    let running = rig.start(rig.engine(), |record| async move {
        if record.offset() == 7 { Err(Failure::fatal("disk on fire")) } else { Ok(()) }
    });

    assert_mentions(&running.outcome().unwrap_err().to_string(), &["disk on fire", "offset 7"]);
    assert_eq!((rig.committed(), rig.dead_letters().len()), (vec![7], 0));
}

#[test]
fn evicting_a_hung_record_cancels_its_call_and_frees_its_key() {
    let rig = Rig::new(1);
    let places = rig.send(&[Message::new(0, "k", "hang"), Message::new(0, "k", "good")]);
    let engine = rig.engine().timeout(ms(600_000)).dead_letter_burst(0);
    let running = rig.start(engine, |record| async move {
        if is(&record, "hang") { hang().await } else { Ok(()) }
    });
    running.partition(0, |p| p.blocked_by.is_some());

    assert!(running.handle.evict(&rig.topic, 0, 1).is_err());
    assert!(running.handle.evict(&rig.topic, 5, 0).is_err());
    running.handle.evict(&rig.topic, 0, 0).unwrap();
    let letters = rig.finish();
    assert_eq!(origins(&letters), places[..1]);
    assert_eq!(letters[0].header("x-error-class"), Some("Evicted"));
    wait_until("its slot", || running.handle.status().in_flight == 0);
    running.stop();
}
