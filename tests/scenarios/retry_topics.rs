//! Retry topics: long waits that hold up nothing, and survive the process.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use weirline::{Record, State};
use weirline_sinks::SqliteLedger;
use weirline_sinks::rusqlite::Connection;
use weirline_testkit::{Kafka, Message, Place, wait_until};

use crate::review_rig::*;
use crate::rig::*;
use crate::sql_rig::*;

fn retry_topic(rig: &Rig, stage: usize) -> String {
    format!("{}.{}.retry-{stage}", rig.group, rig.topic)
}

#[test]
fn a_record_waits_out_each_delay_through_restarts_and_keeps_its_origin_and_its_attempts() {
    let rig = Rig::new(2);
    let sent = [
        Message::new(1, "key", "fails").with_header("note", None),
        Message::new(1, "key", "good"),
        Message::new(1, "other", "bad"),
    ];
    rig.send_unchecked(&sent);
    let calls = Arc::new(Mutex::new(Vec::new()));
    let start = || {
        let calls = calls.clone();
        let handler = move |record: Record| {
            let fails = is(&record, "fails")
                .then(|| calls.lock().push((record.attempt(), SystemTime::now(), record.id())));
            // A panic is evidence by itself, so no other traffic is needed.
            async move {
                fails.map_or(reject_bad(record).await, |()| {
                    std::panic::resume_unwind(Box::new("no"))
                })
            }
        };
        let engine = rig
            .engine()
            .retry_attempts(2)
            .stall_after(ms(500))
            .retry_topic_delays([ms(4000), ms(1500)]);
        Running::start(engine, |engine| engine.run(handler))
    };
    let first = start();
    rig.wait_for_commits(&[0, 3]);
    let status = first.stop();
    assert_eq!((status.applied, status.dead_lettered, status.postponed > 0), (1, 1, true));

    let second = start();
    second.until("an idle wait", |status| {
        status.partitions.len() == 6 && status.state == State::Idle && status.lag == 0
    });
    second.until("its dead letter", |status| status.dead_lettered == 1);
    let calls = calls.lock();
    assert_eq!(Vec::from_iter(calls.iter().map(|call| call.0)), [1, 2, 3, 4, 5, 6]);
    let wait_after = |call: usize| calls[call + 1].1.duration_since(calls[call].1).unwrap();
    assert!(
        wait_after(1) >= ms(3999)
            && wait_after(3) >= ms(1499)
            && calls.iter().all(|call| call.2 == calls[0].2)
    );
    let letters = rig.kafka.read(&rig.dead_letter_topic);
    let letter =
        letters.iter().find(|letter| letter.origin() == Place::new(&rig.topic, 1, 0)).unwrap();
    assert_eq!(
        (letter.header("x-error-class"), letter.header("x-attempts")),
        (Some("RetriesExhausted"), Some("6"))
    );
    assert_eq!(
        (&letter.message.value, &letter.message.headers[0], letter.header("x-weirline-origin")),
        (&sent[0].value, &sent[0].headers[0], None)
    );
}

#[test]
fn the_commit_waits_for_the_hand_over_also_in_a_partition_that_was_added() {
    let rig = Rig::new(1);
    let engine = rig.engine().retry_attempts(1).retry_topic_delays([ms(10)]);
    let handler = |record: Record| async move {
        assert!(record.comeback().is_some() && record.replay().is_none());
        Ok(())
    };
    let running = rig.start(engine.property("topic.metadata.refresh.interval.ms", "500"), handler);
    running.until("its partitions", |status| status.partitions.len() == 2);
    rig.kafka.add_partitions(&rig.topic, 2);
    let place = Kafka::produce(&rig.kafka.producer(&[]), &rig.topic, &[Message::new(1, "key", "")]);
    rig.checker.expect(place[0].clone(), Some(b"key"));
    // Until the retry topic has been given that partition, it refuses the record.
    rig.wait_for_commits(&[0, 1]);
    assert_eq!(rig.kafka.ends(&retry_topic(&rig, 1)), [0, 1]);
    wait_until("the retry", || rig.checker.applied() == 1);
    assert!(rig.finish().is_empty());
}

#[test]
fn postponed_records_land_once_are_pending_to_an_audit_and_outlive_their_delay_in_the_config() {
    let rig = Rig::new(2);
    let database = Database::sqlite(&rig, "CREATE TABLE t (n bigint)");
    let Database::Sqlite(path) = &database else { unreachable!() };
    send_values(&rig, &numbers(0..200));
    let file = path.clone();
    let handler = move |record: Record| {
        let n = record.json::<serde_json::Value>()?["n"].as_i64().unwrap();
        if n % 10 == 3 {
            std::panic::resume_unwind(Box::new("not yet"));
        }
        let mut connection = Connection::open(&file).map_err(SqliteLedger::classify)?;
        let transaction = connection.transaction().map_err(SqliteLedger::classify)?;
        for _ in SqliteLedger::claim(&transaction, &[record])? {
            transaction.execute("INSERT INTO t VALUES (?)", [n]).map_err(SqliteLedger::classify)?;
        }
        transaction.commit().map_err(SqliteLedger::classify)
    };
    let engine =
        rig.engine().concurrency(1).retry_attempts(1).retry_topic_delays([ms(0), ms(8000)]);
    let running =
        Running::start(SqliteLedger::attach(engine, path), |engine| engine.run_blocking(handler));
    running.until("both hand-overs", |status| status.postponed == 40 && status.applied == 180);
    running.stop();
    let desk = Desk::new(&rig, &database, "", "");
    let audit = desk.json("audit --key n");
    assert_eq!([&audit["applied"], &audit["pending"], &audit["missing"]], [180, 20, 0]);

    // As after a crash between a hand-over and its commit.
    let copies = rig.kafka.read(&retry_topic(&rig, 2)).into_iter().map(|retry| retry.message);
    Kafka::produce(&rig.producer, &retry_topic(&rig, 2), &Vec::from_iter(copies));
    let mut killed = desk.start("run");
    wait_until("its partitions", || killed.stderr().contains("assigned"));
    killed.signal("KILL");
    desk.expect(0, "run --until-caught-up");
    assert_eq!(database.sql("SELECT count(*), count(DISTINCT n) FROM t"), "200|200");
    assert_eq!(desk.json("audit --key n")["applied"], 200);
}
