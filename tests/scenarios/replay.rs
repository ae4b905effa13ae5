//! A replay reaches the group that failed, in its key's lane, with the same bytes, and lands once.

use std::sync::Arc;

use parking_lot::Mutex;
use weirline::{Engine, Failure, Record};
use weirline_recovery::{Act, Selection};
use weirline_testkit::{Kafka, Message, Place, unique, wait_until};

use crate::rebalances::Protocol;
use crate::review_rig::*;
use crate::rig::*;
use crate::sql_rig::*;

const TABLE: &str = "CREATE TABLE t (n bigint)";
const ROWS: &str = "SELECT n FROM t ORDER BY n";

#[test]
fn it_reaches_only_the_group_that_failed_and_waits_its_turn_in_its_keys_lane() {
    let rig = Rig::new(5);
    // No partitioner would put the key here.
    rig.send_unchecked(&[
        Message::new(3, "key-0", "bad"),
        Message::new(3, "key-0", "slow"),
        Message::new(3, "other", "bad"),
    ]);
    let (is_slow, calls, seen_by_others) =
        (Switch::new(true), Arc::new(Mutex::new(Vec::new())), Counter::new());
    let log = calls.clone();
    let handler = move |record: Record| {
        let log = log.clone();
        async move {
            if is(&record, "slow") {
                is_slow.wait_while_on().await;
            }
            log.lock().push((record.partition(), record.offset(), record.replay().is_some()));
            if record.replay().is_some() { Ok(()) } else { reject_bad(record).await }
        }
    };
    let reviewer = Reviewer::start(&rig, &rig.engine());
    let running = Running::start(rig.engine(), |engine| engine.run(handler));
    let other = Engine::builder(rig.kafka.brokers(), unique("other")).topic(&rig.topic);
    let other = Running::start(other, |engine| {
        engine.run_blocking(move |_| {
            seen_by_others.add();
            Ok(())
        })
    });
    reviewer.wait_for_pending(2);
    calls.lock().clear();
    let outcomes = reviewer.replay_all();
    wait_until("the other key's replay", || !calls.lock().is_empty());
    is_slow.set(false);
    assert_eq!(outcomes().resolved, 2);
    assert_eq!(*calls.lock(), [(3, 2, true), (3, 1, false), (3, 0, true)]);
    other.until("its records", |status| status.applied == 3);
    assert_eq!((running.stop().rebalances, other.stop().applied, seen_by_others.get()), (0, 3, 3));
    assert_eq!(rig.kafka.ends(&rig.topic), [0, 0, 0, 3, 0]);
}

#[test]
fn junk_that_is_replayed_fifty_times_keeps_its_bytes_its_origin_and_its_size() {
    let rig = Rig::new(2);
    let junk = Message::new(1, b"\0\xff", Vec::from_iter((0..=255).cycle().take(3000)))
        .with_header("twice", None)
        .with_header("twice", Some(b""))
        .with_header("x-replay-count", Some(b"\xfe"))
        .with_header("x-weirline-origin", Some(br#"{"version":1,"offset":5}"#))
        .with_header(
            "traceparent",
            Some(b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
        );
    rig.send_unchecked(&[junk]);
    let seen = Arc::new(Mutex::new(Vec::<Record>::new()));
    let log = seen.clone();
    let reject = move |record: Record| {
        let round = record.replay().map_or(0, |replay| replay.round());
        log.lock().push(record);
        Err(Failure::reject(format!("round {round:02}")))
    };
    let reviewer = Reviewer::start(&rig, &rig.engine());
    // Replays that fail again take no tokens.
    let _running =
        Running::start(rig.engine().dead_letter_burst(1), |engine| engine.run_blocking(reject));
    reviewer.wait_for_pending(1);
    (0..50).for_each(|_| assert_eq!(reviewer.replay_all()().pending, 1));

    let seen = seen.lock();
    let parts = |it: &Record| {
        (it.id(), it.key().map(Vec::from), it.value().map(Vec::from), it.encoded_headers().to_vec())
    };
    assert!(seen.len() == 51 && seen.iter().all(|record| parts(record) == parts(&seen[0])));
    let (letter, history) = reviewer.recovery.letter(1).unwrap();
    assert_eq!((letter.replay_count, &*letter.error_message, history.len()), (50, "round 50", 101));
    assert_eq!(parts(&letter.record), parts(&seen[0]));

    let letters = rig.kafka.read(&rig.dead_letter_topic);
    let size = |message: &Message| {
        message
            .headers
            .iter()
            .map(|(name, value)| name.len() + value.as_ref().map_or(0, Vec::len))
            .sum::<usize>()
    };
    // The count has a digit more, in two headers.
    assert_eq!(size(&letters[50].message), size(&letters[0].message) + 2);
    assert_eq!(
        (letters[50].origin(), letters[50].header("x-replay-count")),
        (Place::new(&rig.topic, 1, 0), Some("50"))
    );
}

#[test]
fn it_lands_once_however_often_it_is_asked_for_or_delivered() {
    Database::each(1, TABLE, |rig, database| {
        let (strict, mended) =
            (Desk::new(rig, database, "", STRICT), Desk::new(rig, database, "", ""));
        send_values(rig, &numbers([-1, 1, -2, -3, 2]));
        strict.catch_up();
        // The ledger's floor passes the dead letters.
        send_values(rig, &numbers([3]));
        strict.catch_up();
        let (_, before_the_crash) = rig.kafka.commits(&rig.onlooker, &rig.topic).remove(0).unwrap();
        send_values(rig, &numbers([-4]));
        strict.catch_up();
        // This one is dead-lettered, delivered again as after a crash, and applied.
        Kafka::set_commit(&rig.onlooker, &Place::new(&rig.topic, 0, 6), &before_the_crash);
        mended.catch_up();

        assert_mentions(
            &strict.expect(0, "dlq replay --all --dry-run"),
            &["0 would pass", "4 would be rejected", "at least 0"],
        );
        assert_mentions(&mended.expect(0, "dlq replay --all --dry-run"), &["4 would pass"]);
        assert_eq!(database.sql(STATES), "PENDING_REVIEW|4");
        assert_mentions(&mended.expect(0, "dlq replay 1 2 3 4 --yes"), &["Sent 4 dead letters"]);
        assert_mentions(
            &mended.expect(0, "dlq replay 1 2 3 4 --yes"),
            &["Sent 0 dead letters", "on their way"],
        );
        let replays = format!("{}.{}.replay", rig.group, rig.topic);
        for _ in 0..2 {
            let copies = rig.kafka.read(&replays).into_iter().map(|replay| replay.message);
            Kafka::produce(&rig.producer, &replays, &Vec::from_iter(copies));
            mended.catch_up();
        }
        assert_mentions(
            &mended.expect(0, "dlq replay 1 2 3 4 --yes --wait"),
            &["resolved already", "4 are resolved"],
        );
        assert_eq!(
            (&*database.sql(ROWS), &*database.sql(STATES)),
            ("-4\n-3\n-2\n-1\n1\n2\n3", "RESOLVED|4")
        );
        assert_mentions(
            &mended.expect(0, &format!("dlq show {}", id_at(database, 6))),
            &["the sink had it already"],
        );
    });
}

#[test]
fn a_correction_is_what_lands_and_replays_are_capped_and_waited_for() {
    Database::each(2, TABLE, |rig, database| {
        let desk = Desk::new(rig, database, "recovery.max_replays = 2", STRICT);
        rig.send_unchecked(&[
            Message::new(1, "a", "\0\0\0\0\x07{\"n\":-1}"),
            Message::new(1, "b", r#"{"n":-2}"#),
        ]);
        desk.catch_up();
        let (first, second, _run) = (id_at(database, 0), id_at(database, 1), desk.start("run"));
        assert_mentions(
            &desk.edit(&second, r#"{"n":"two"}"#),
            &["still reject", "expected an integer"],
        );
        assert_mentions(&desk.edit(&first, "\u{feff}{\"n\":10}\r\n"), &["passes the rules"]);
        assert_eq!(desk.stdout(&format!("dlq show {first} --value")), "\0\0\0\0\x07{\"n\":10}");

        // No recovery group is running, so the command stands in for one.
        assert_mentions(
            &desk.expect(0, "dlq replay --all --yes --wait"),
            &["1 are resolved", "1 pending"],
        );
        assert_eq!(database.sql(ROWS), "10");
        assert_mentions(
            &desk.expect(0, &format!("dlq show {second}")),
            &["expected an integer", "expected at least 0", "editor", "typo"],
        );
        desk.expect(0, "dlq replay --all --yes --wait");
        assert_mentions(
            &desk.expect(1, "dlq replay --all --yes"),
            &["TooManyReplays", "max_replays"],
        );
        let file = rig.folder.path().join("value");
        assert_mentions(
            &desk.expect(2, &format!("dlq edit {first} --value-file {}", file.display())),
            &["is RESOLVED"],
        );
    });
}

#[test]
fn an_outdated_upsert_is_superseded_and_one_with_no_guard_needs_force() {
    let table = "CREATE TABLE t (id bigint PRIMARY KEY, v bigint, n bigint)";
    Database::each(1, table, |rig, database| {
        let rows = [(1, 1, -1), (1, 2, 5), (2, 1, 6), (2, 2, -2)];
        send_values(rig, &rows.map(|(id, v, n)| format!(r#"{{"id":{id},"v":{v},"n":{n}}}"#)));
        let guard = "mode = 'upsert'\nversion = 'v'\n";
        Desk::new(rig, database, "", &format!("{guard}{STRICT}")).catch_up();
        let (guarded, unguarded) =
            (Desk::new(rig, database, "", guard), Desk::new(rig, database, "", "mode = 'upsert'"));
        assert_mentions(&unguarded.expect(2, "dlq replay --all --yes"), &["--force"]);
        // The sink refuses it too, whatever the reviewer's config says.
        guarded.expect(0, "dlq replay --all --yes");
        unguarded.catch_up();
        assert_eq!(
            database.sql("SELECT DISTINCT state, error_class FROM dead_letters"),
            "PENDING_REVIEW|ReplayNeedsForce"
        );

        guarded.expect(0, "dlq replay --all --yes");
        guarded.catch_up();
        assert_eq!(
            database.sql("SELECT state FROM dead_letters ORDER BY original_offset"),
            "SUPERSEDED\nRESOLVED"
        );
        assert_eq!(database.sql("SELECT id, v, n FROM t ORDER BY id"), "1|2|5\n2|2|-2");
        guarded.expect(0, "audit --sum n");

        send_values(rig, &[r#"{"id":1,"v":0,"n":-9}"#]);
        Desk::new(rig, database, "", &format!("{guard}{STRICT}")).catch_up();
        unguarded.expect(0, "dlq replay --all --yes --force");
        unguarded.catch_up();
        assert_eq!(database.sql("SELECT n FROM t WHERE id = 1"), "-9");
    });
}

#[test]
fn a_reference_is_fetched_from_its_topic_or_reported_as_expired() {
    let (rig, database) =
        (Rig::on(Kafka::shared(), 1, &[("retention.ms", "86400000")]), Database::postgres(TABLE));
    let reference = "dead_letter.payload = 'reference'";
    send_values(&rig, &numbers([-1, -2, 1, -3]));
    Desk::new(&rig, &database, reference, STRICT).catch_up();
    rig.kafka.delete_records(&rig.topic, 0, 1);
    let desk = Desk::new(&rig, &database, reference, "");
    assert_mentions(&desk.expect(0, "dlq replay --all --dry-run"), &["would send 2", "Expired"]);
    assert_mentions(
        &desk.expect(1, "dlq replay --all --yes"),
        &["Sent 2", "Expired", "no longer has the record"],
    );
    desk.catch_up();
    assert_eq!(database.sql(ROWS), "-3\n-2\n1");
    let letters = "SELECT state, error_class, payload FROM dead_letters ORDER BY original_offset";
    assert_eq!(
        database.sql(letters),
        "PENDING_REVIEW|Expired|\nRESOLVED|InvalidField|\nRESOLVED|InvalidField|"
    );
    let retention =
        rig.kafka.setting(&format!("{}.{}.replay", rig.group, rig.topic), "retention.ms");
    assert_eq!(retention.as_deref(), Some("86400000"));
}

#[test]
fn a_letter_from_before_its_topic_was_made_anew_is_not_taken_for_the_record_at_its_offset() {
    Database::each(1, TABLE, |rig, database| {
        let desk = Desk::new(rig, database, "", "");
        send_values(rig, &numbers([-1, 1, -2]));
        Desk::new(rig, database, "", STRICT).catch_up();
        rig.kafka.delete(&rig.topic);
        rig.kafka.create(&rig.topic, 1, &[]);
        let send = |n| {
            Kafka::produce(
                &rig.kafka.producer(&[]),
                &rig.topic,
                &[Message::new(0, "k", &numbers([n])[0])],
            )
        };
        send(10);
        desk.catch_up();
        desk.expect(0, "dlq replay --all --yes");
        desk.catch_up();
        send(11);
        send(12);
        desk.catch_up();
        assert_eq!(database.sql(ROWS), "-2\n-1\n1\n10\n11\n12");
    });
}

#[test]
fn replays_follow_their_partitions_through_hand_overs_and_into_added_partitions() {
    for protocol in [Protocol::Eager, Protocol::Cooperative, Protocol::Consumer] {
        let rig = Rig::new(4);
        let (replayed, is_slow) = (Arc::new(Mutex::new(Vec::new())), Switch::new(true));
        let member = |number| {
            let replayed = replayed.clone();
            let handler = move |record: Record| {
                let replayed = replayed.clone();
                async move {
                    record.replay().ok_or_else(|| Failure::reject("at first"))?;
                    tokio::time::sleep(ms(if is_slow.is_on() { 1000 } else { 0 })).await;
                    replayed.lock().push(place(&record));
                    Ok(())
                }
            };
            let engine =
                protocol.engine(&rig, number).property("topic.metadata.refresh.interval.ms", "500");
            Running::start(engine, |engine| engine.run(handler))
        };
        let mut places = rig.send_unchecked(&rig.messages(800, 8, |n| n.to_string()));
        let (first, reviewer) = (member(0), Reviewer::start(&rig, &rig.engine()));
        reviewer.wait_for_pending(800);
        let outcomes = reviewer.replay_all();
        for _ in 0..2 {
            first.until("every partition", |status| {
                status.partitions.len() == 8 && status.applied > 0
            });
            let second = member(1);
            second.until("replays of its own", |status| status.applied > 0);
            second.stop();
        }
        is_slow.set(false);
        assert_eq!(outcomes().resolved, 800);

        rig.kafka.add_partitions(&rig.topic, 5);
        places.extend(Kafka::produce(
            &rig.kafka.producer(&[]),
            &rig.topic,
            &[Message::new(4, "new", "")],
        ));
        reviewer.wait_for_pending(1);
        assert_eq!(reviewer.replay_all()().resolved, 1);
        first.stop();
        // Each ran once, and those of a key in their original order.
        let by_key = |place: &Place| (place.partition, place.offset % 2);
        replayed.lock().sort_by_key(by_key);
        places.sort_by_key(by_key);
        assert_eq!(*replayed.lock(), places);
        assert!(reviewer.recovery.select(&Selection::default()).unwrap().ids().is_empty());
    }
}

#[test]
fn a_replay_with_a_rate_waits_between_letters_and_can_be_stopped() {
    let rig = Rig::new(1);
    rig.send_unchecked(&rig.messages(3, 3, |_| "bad".into()));
    let (_running, reviewer) =
        (rig.start(rig.engine(), reject_bad), Reviewer::start(&rig, &rig.engine()));
    reviewer.wait_for_pending(3);
    let (chosen, looks) =
        (reviewer.recovery.select(&Selection::default()).unwrap(), Counter::new());
    // The second is due after 100 s.
    let act = Act { rate: Some(0.01), ..Act::by("test") };
    assert_eq!(reviewer.recovery.replay(&chosen, &act, |_| looks.add() < 5).unwrap().done, 1);
    assert_eq!(rig.kafka.ends(&format!("{}.{}.replay", rig.group, rig.topic)), [1]);
}
