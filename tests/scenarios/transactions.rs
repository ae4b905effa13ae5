//! Kafka transactions: a `read_committed` reader sees each output and dead letter once.

use rdkafka::producer::Producer;
use weirline::{Failure, Output, Record};
use weirline_testkit::{Cluster, ClusterOptions, Message, Place, Stored, unique, wait_until};

use crate::review_rig::Reviewer;
use crate::rig::*;

fn target(rig: &Rig, config: &[(&str, &str)]) -> &'static str {
    let topic = unique("clean").leak();
    rig.kafka.create(topic, 3, config);
    topic
}

fn naming(record: &Record, topic: &str) -> Output {
    Output::copy_of(record, topic)
        .header("from", format!("{} {}", record.partition(), record.offset()))
}

fn named(rig: &Rig, output: &Stored) -> Place {
    let (partition, offset) = output.header("from").unwrap().split_once(' ').unwrap();
    Place::new(&rig.topic, partition.parse().unwrap(), offset.parse().unwrap())
}

/// Checks that each record is in `topic` or among the dead letters once, and each key in order.
#[track_caller]
pub(crate) fn expect_each_once(
    rig: &Rig,
    topic: &str,
    place: impl Fn(&Stored) -> Place,
) -> Vec<Stored> {
    rig.wait_until_drained();
    // A reader stops at a transaction that a killed member has left open.
    let sent = rig.kafka.ends(&rig.topic).iter().sum::<i64>() as usize;
    wait_until("all outputs", || {
        rig.kafka.read(topic).len() + rig.kafka.read(&rig.dead_letter_topic).len() >= sent
    });
    rig.kafka.read(topic).iter().for_each(|output| rig.checker.begin([place(output)]).applied());
    rig.finish()
}

#[test]
fn a_transaction_holds_only_what_its_commit_describes_and_survives_being_fenced() {
    let settings = vec!["offset.metadata.max.bytes=128".into()];
    let cluster = Cluster::start(ClusterOptions { settings, ..ClusterOptions::default() });
    let rig = Rig::on(cluster.client(), 1, &[]);
    let (topic, is_stuck) = (target(&rig, &[]), Switch::new(true));
    let value = |n| {
        if n % 10 == 3 {
            "stuck"
        } else if n % 97 == 0 {
            "bad"
        } else {
            "good"
        }
        .into()
    };
    rig.send(&rig.messages(3000, 1000, value));
    let handler = move |record: Record| async move {
        if is(&record, "stuck") {
            is_stuck.wait_while_on().await;
        }
        reject_bad(record.clone()).await.map(|()| [naming(&record, topic)])
    };
    let start = || {
        let engine = rig.engine().concurrency(200).timeout(ms(600_000)).shutdown_timeout(ms(2000));
        Running::start(engine.consumer_property("group.instance.id", "one"), |engine| {
            engine.run_emitting(handler)
        })
    };
    let first = start();
    wait_until("outputs past a stuck record", || rig.kafka.read(topic).len() > 50);
    first.until("all other keys", |status| status.applied > 2600 && status.in_flight == 100);
    first.stop();
    assert!(rig.committed() == [3] && rig.kafka.read(topic).len() < 1000);

    let second = start();
    second.until("the stuck records", |status| status.in_flight == 100);
    let rival = rig.kafka.producer(&[("transactional.id", &format!("weirline-{}-one", rig.group))]);
    rival.init_transactions(ms(60_000)).unwrap();
    is_stuck.set(false);
    assert_eq!(expect_each_once(&rig, topic, |output| named(&rig, output)).len(), 28);
    assert!(second.stop().applied > 3000, "the fenced transaction's work is done again");
}

#[test]
fn a_records_outputs_land_together_or_it_is_rejected_and_can_be_replayed() {
    let rig = Rig::new(2);
    let (topic, small) = (target(&rig, &[]), target(&rig, &[("max.message.bytes", "2000")]));
    let value = |n| if n % 400 == 7 { "x".repeat(3000) } else { "good".into() };
    rig.send(&rig.messages(1000, 50, value));
    let handler = move |record: Record| async move {
        let copy = naming(&record, small);
        Ok::<_, Failure>([
            naming(&record, topic),
            if record.replay().is_some() { copy.value("cut") } else { copy },
        ])
    };
    let _running = Running::start(rig.engine(), |engine| engine.run_emitting(handler));
    let letters = expect_each_once(&rig, topic, |output| named(&rig, output));
    assert_eq!((letters.len(), rig.kafka.read(small).len()), (3, 997));
    assert_mentions(
        letters[0].header("x-exception-message").unwrap(),
        &["larger than the topic allows"],
    );

    let reviewer = Reviewer::start(&rig, &rig.engine());
    reviewer.wait_for_pending(3);
    assert_eq!(reviewer.replay_all()().resolved, 3);
    wait_until("the replays", || {
        [topic, small].iter().all(|topic| rig.kafka.read(topic).len() == 1000)
    });
}

#[test]
fn a_retry_is_handed_over_in_the_transaction_and_a_letter_too_large_becomes_a_reference() {
    let rig = Rig::new(1);
    let topic = target(&rig, &[]);
    rig.kafka.create(&rig.dead_letter_topic, 1, &[("max.message.bytes", "2000")]);
    let large = Message::new(0, "large", "x".repeat(3000));
    rig.send(&[Message::new(0, "late", "late"), large, Message::new(0, "key", "good")]);
    let handler = move |record: Record| async move {
        match record.key() {
            Some(b"large") => Err(Failure::reject("it is bad")),
            Some(b"late") if record.comeback().is_none() => {
                std::panic::resume_unwind(Box::new("not yet"))
            }
            _ => Ok([naming(&record, topic)]),
        }
    };
    let engine = rig.engine().retry_attempts(1).retry_topic_delays([ms(100)]);
    let _running = Running::start(engine, |engine| engine.run_emitting(handler));
    let letters = expect_each_once(&rig, topic, |output| named(&rig, output));
    assert_eq!(letters[0].header("x-payload"), Some("reference"));
    assert_eq!(rig.kafka.read(&format!("{}.{}.retry-1", rig.group, rig.topic)).len(), 1);
}

#[test]
fn transactions_go_on_after_every_connection_is_cut_again_and_again() {
    let cluster = Cluster::start(ClusterOptions { proxied: true, ..ClusterOptions::default() });
    // Starting over from the bootstrap list is what makes the client's own wait endless.
    let runs = ["none", "rebootstrap", "rebootstrap"].map(|strategy| {
        let rig = Rig::on(cluster.client(), 2, &[]);
        let topic = target(&rig, &[]);
        rig.send_good(2000, 100);
        let engine =
            rig.engine().rate_limit(200.0).property("metadata.recovery.strategy", strategy);
        let engine = engine.property("transaction.timeout.ms", "4000");
        let handler = move |record: Record| async move { Ok([naming(&record, topic)]) };
        let running = Running::start(engine, |engine| engine.run_emitting(handler));
        wait_until("a transaction", || rig.committed().iter().any(|&offset| offset > 0));
        (rig, topic, running)
    });
    for _ in 0..8 {
        cluster.proxy(0).cut();
        std::thread::sleep(ms(1300));
    }
    for (rig, topic, _running) in &runs {
        assert!(expect_each_once(rig, topic, |output| named(rig, output)).is_empty());
    }
}
