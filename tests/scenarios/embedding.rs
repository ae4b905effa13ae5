//! The library as an application uses it: orderings, limits, several topics and the handle.

use std::sync::Arc;
use std::thread::sleep;

use weirline::{Engine, Error, Ordering, State};
use weirline_testkit::{Kafka, Message, wait_until};

use crate::rig::*;

#[test]
fn each_ordering_runs_as_many_calls_at_once_as_it_may() {
    for (ordering, limit, expected) in [
        (Ordering::Key, 100, 10),
        (Ordering::Key, 4, 4),
        (Ordering::Partition, 100, 2),
        (Ordering::None, 30, 30),
    ] {
        let rig = Rig::new(2);
        let messages = rig.messages(200, 10, |_| "good".into());
        for (place, message) in rig.send_unchecked(&messages).into_iter().zip(&messages) {
            let lane = [message.key.as_deref(), Some(&b"all"[..]), None][ordering as usize];
            rig.checker.expect(place, lane);
        }
        let held = Switch::new(true);
        let running =
            rig.start(rig.engine().ordering(ordering).concurrency(limit), move |_| async move {
                held.wait_while_on().await;
                tokio::task::yield_now().await;
                Ok(())
            });

        running.until("the calls", |status| status.in_flight >= expected);
        sleep(ms(300));
        assert_eq!(running.handle.status().in_flight, expected, "{ordering:?}");
        held.set(false);
        rig.finish();
        running.stop();
    }
}

#[test]
fn thousands_of_calls_at_once_keep_key_order_through_retries() {
    let rig = Rig::new(4);
    rig.send_good(30_000, 3000);
    let running =
        rig.start(rig.engine().concurrency(2000).retry_attempts(10), |record| async move {
            tokio::time::sleep(ms(20 + record.offset() as u64 % 7)).await;
            let fails = record.offset() % 50 == 0 && record.attempt() == 1;
            if fails { Err(weirline::Failure::retry("once")) } else { Ok(()) }
        });
    assert!(rig.finish().is_empty());
    let status = running.stop();
    assert_eq!((status.failed_calls, status.memory_bytes), (600, 0));
    assert!(status.latency.p50_us >= 20_000);
}

#[test]
fn several_topics_run_until_caught_up() {
    let (rig, other) = (Rig::new(2), Rig::new(3));
    rig.send_good(100, 10);
    let messages = other.messages(90, 9, |n| if n == 50 { "bad" } else { "good" }.into());
    for (place, message) in
        Kafka::produce(&rig.producer, &other.topic, &messages).into_iter().zip(&messages)
    {
        rig.checker.expect(place, message.key.as_deref());
    }

    rig.start(rig.engine().topic(&other.topic).until_caught_up(), reject_bad).outcome().unwrap();
    assert_eq!(rig.committed(), [50, 50]);
    assert!(
        rig.kafka
            .commits(&rig.onlooker, &other.topic)
            .into_iter()
            .all(|commit| commit.unwrap().0 == 30)
    );
    assert_eq!(*rig.finish()[0].origin().topic, other.topic);
}

#[test]
fn a_paused_partition_waits_with_its_lag_in_view_while_the_other_flows() {
    let rig = Rig::new(2);
    let running = rig.start(rig.engine().dead_letter_owner("payments-oncall"), reject_bad);
    running.until("its partitions", |status| status.partitions.len() == 2);
    running.handle.pause(&rig.topic, 0).unwrap();
    running.partition(0, |p| p.paused && p.state == State::Paused);

    rig.send_good(100, 10);
    rig.wait_for_commits(&[0, 50]);
    assert_eq!(running.partition(0, |p| p.lag == 50).applied, 0);
    running.handle.resume(&rig.topic, 0).unwrap();
    rig.finish();
    let status = running.until("idleness", |status| status.state == State::Idle && status.lag == 0);
    assert_eq!((status.applied, status.owner.as_deref()), (100, Some("payments-oncall")));
    running.stop();
}

#[test]
fn it_stops_on_its_signal_or_when_dropped_and_lets_go_of_the_handler() {
    let rig = Rig::new(1);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for by_signal in [true, false] {
        rig.send(&[Message::new(0, "k", "good")]);
        let (signal, signalled) = tokio::sync::oneshot::channel::<()>();
        let engine = rig.engine().commit_interval(ms(600_000)).shutdown_on(signalled);
        let (handle, state) = (engine.handle(), Arc::new(()));
        let captured = state.clone();
        let task = runtime.spawn(engine.run(move |record| {
            let _ = &captured;
            reject_bad(record)
        }));
        wait_until("the record", || handle.status().applied == 1);

        if by_signal {
            signal.send(()).unwrap();
            runtime.block_on(task).unwrap().unwrap();
        } else {
            task.abort();
        }
        rig.wait_until_drained();
        wait_until("the handler to be dropped", || Arc::strong_count(&state) == 1);
    }
}

#[test]
fn every_wrong_setting_is_reported_before_any_connection() {
    let engine = Engine::builder("", "g")
        .concurrency(0)
        .property("enable.auto.commit", "true")
        .property("sasl.pasword", "hunter2");
    let Err(error @ Error::Settings(_)) = pollster::block_on(engine.run(reject_bad)) else {
        panic!("it ran")
    };
    let text = format!("{error:?}");
    assert_mentions(
        &text,
        &["kafka.brokers", "source.topics", "concurrency", "auto commit", "\"sasl.password\""],
    );
    assert!(!text.contains("hunter2"));
}
