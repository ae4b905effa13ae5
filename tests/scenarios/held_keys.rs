//! `hold_key`: a key's records never pass its dead letter, and run in order once that is dealt with.

use std::sync::Arc;

use parking_lot::Mutex;
use weirline::{DeadLetterPolicy, Failure, Record, Status};
use weirline_testkit::{Browser, Kafka, Message, wait_until};

use crate::review_rig::*;
use crate::rig::*;
use crate::sql_rig::*;

const HOSTILE: &str = "<img src=x onerror=window.pwned=1>";

fn held_keys(status: &Status) -> usize {
    status.partitions.iter().map(|partition| partition.held_keys).sum()
}

#[test]
fn a_hold_outlives_a_kill_is_shown_and_ends_in_order_by_replay_or_discard() {
    let rig = Rig::new(1);
    // An upsert with no version shows the order, and takes a replay only if that is safe.
    let database = Database::sqlite(
        &rig,
        "CREATE TABLE t (k text PRIMARY KEY, n bigint); CREATE TABLE log (k text, n bigint);
         CREATE TRIGGER i AFTER INSERT ON t BEGIN INSERT INTO log VALUES (new.k, new.n); END;
         CREATE TRIGGER u AFTER UPDATE ON t BEGIN INSERT INTO log VALUES (new.k, new.n); END;
         CREATE TRIGGER d AFTER DELETE ON t BEGIN INSERT INTO log VALUES (old.k, 0); END",
    );
    let top = "dead_letter.policy = 'hold_key'\ndead_letter.burst = 3\nrecovery.listen = '127.0.0.1:0'\nbatch.max_records = 1";
    let desk = Desk::new(
        &rig,
        &database,
        top,
        &format!("mode = 'upsert'\ncolumns = {{ k = '$key' }}\n{STRICT}"),
    );
    let send = |key: &str, all: &[i64]| {
        rig.send_unchecked(&Vec::from_iter(
            numbers(all.to_vec()).iter().map(|n| Message::new(0, key, n)),
        ))
    };
    let log = |key: &str| {
        database
            .sql(&format!("SELECT n FROM log WHERE k = '{key}' ORDER BY rowid"))
            .replace('\n', " ")
    };
    send("a", &[1, -2, 3, -4, 5]);
    send(HOSTILE, &[-1, 2, 3]);
    let mut killed = desk.start("run");
    rig.wait_until_drained();
    killed.signal("KILL");
    rig.send_unchecked(&[Message { value: None, ..Message::new(0, "a", "") }]);
    send("a", &[6]);
    send("free", &[1, 2]);
    desk.catch_up();
    assert_eq!([log("a"), log(HOSTILE), log("free")], ["1", "", "1 2"]);

    let (holds, id) = (desk.json("dlq holds"), |offset| id_at(&database, offset));
    let (first, behind) = (&holds["holds"][0]["first"], &holds["holds"][0]["behind"]);
    assert_eq!(
        [&holds["keys"], &holds["waiting"], &first["offset"], &behind[4]["offset"]],
        [2, 7, 1, 9]
    );
    assert_eq!([&first["error_class"], &behind[0]["error_class"]], ["InvalidField", "HeldKey"]);
    assert_mentions(
        &desk.stdout("dlq holds"),
        &[&[2, 3, 4, 8, 9].map(id).join(","), "Held keys: 2, with 7 waiting"],
    );
    {
        let (recover, browser) = (desk.start("recover"), Browser::start());
        browser.open(&address_in(&recover));
        browser.wait_for("nav a:not([hidden])", "Held keys");
        browser.press("h");
        browser.wait_for("td", HOSTILE);
        browser.screenshot("holds");
        browser.press("j\n");
        browser.wait_for(".value .failing", "-2");
        assert!(browser.evaluate("window.pwned").is_null() && browser.errors().is_empty());
    }

    let value = rig.folder.path().join("follower");
    std::fs::write(&value, "{}").unwrap();
    assert_mentions(
        &desk.expect(2, &format!("dlq edit {} --value-file {}", id(2), value.display())),
        &["has not failed"],
    );
    desk.edit(id(1), r#"{"n":2}"#);
    desk.expect(0, &format!("dlq discard {},{} --yes", id(5), id(6)));
    assert_mentions(&desk.expect(0, "dlq replay --all --yes"), &["run by themselves"]);
    desk.catch_up();
    assert_eq!([log("a"), log(HOSTILE)], ["1 2 3", "3"]);
    let first = &desk.json("dlq holds")["holds"][0]["first"];
    assert_eq!((&first["offset"], &first["error_class"]), (&3.into(), &"InvalidField".into()));

    desk.expect(0, &format!("dlq discard {} --yes", id(3)));
    send(HOSTILE, &[4]);
    desk.catch_up();
    assert_eq!([log("a"), log(HOSTILE)], ["1 2 3 5 0 6", "3 4"]);
    assert_eq!(desk.json("dlq holds")["keys"], 0);
    assert_eq!(database.sql(STATES), "DISCARDED|3\nRESOLVED|6");
}

#[test]
fn a_busy_key_is_released_through_hand_overs_and_a_repeated_replay_does_not_undo_it() {
    let (rig, is_broken, passed) =
        (Rig::new(2), Switch::new(true), Arc::new(Mutex::new(Vec::new())));
    let engine = || rig.engine().dead_letter_policy(DeadLetterPolicy::HoldKey);
    let start = || {
        let passed = passed.clone();
        rig.start(engine(), move |record: Record| {
            passed
                .lock()
                .extend((record.partition() == 0 && !is_broken.is_on()).then(|| record.offset()));
            async move {
                if is(&record, "bad") && is_broken.is_on() {
                    Err(Failure::reject("not yet"))
                } else {
                    Ok(())
                }
            }
        })
    };
    let busy = |count| rig.send(&vec![Message::new(0, "busy", "good"); count]);
    rig.send(&[Message::new(0, "busy", "bad"), Message::new(1, "other", "good")]);
    busy(600);
    let first = start();
    rig.wait_until_drained();
    let second = start();
    first.stop();
    busy(10);
    second.partition(0, |it| it.held_records == 611);
    assert_eq!(rig.checker.applied(), 1);

    let reviewer = Reviewer::start(&rig, &engine());
    reviewer.wait_for_pending(611);
    is_broken.set(false);
    drop(reviewer.replay_all());
    wait_until("the release to begin", || busy(1).len() + rig.checker.applied() > 100);
    let third = start();
    second.stop();
    wait_until("the key's release", || {
        let (_, status) = (busy(5), third.handle.status());
        status.applied > 0 && held_keys(&status) == 0
    });
    rig.wait_until_drained();
    reviewer.wait_for_pending(0);

    // As when a command is killed after sending it.
    let replays = format!("{}.{}.replay", rig.group, rig.topic);
    Kafka::produce(&rig.producer, &replays, &[rig.kafka.read(&replays).remove(0).message]);
    let is_refusal = |letter: &weirline_testkit::Stored| {
        letter.header("x-error-class") == Some("ReplayNeedsForce")
    };
    wait_until("its refusal", || rig.kafka.read(&rig.dead_letter_topic).iter().any(is_refusal));
    let (verdict, status) = (rig.checker.verdict(), third.stop());
    assert!(verdict.is_perfect() && held_keys(&status) == 0, "{verdict}");
    assert_eq!(*passed.lock(), Vec::from_iter(0..rig.kafka.ends(&rig.topic)[0]));
}

#[test]
fn a_follower_that_fitted_its_topic_only_when_compressed_is_held_and_released() {
    let rig = Rig::new(1);
    let large = Message::new(0, "key", "x".repeat(3 << 20));
    Kafka::produce(
        &rig.kafka.producer(&[("compression.type", "gzip")]),
        &rig.topic,
        &[Message::new(0, "key", "bad"), large],
    );
    let engine = rig.engine().dead_letter_policy(DeadLetterPolicy::HoldKey);
    let (client, running) = (engine.client(), rig.start(engine, reject_bad));
    rig.wait_until_drained();
    client.discard(&[Record::builder().topic(&rig.topic).key("key").build()]).unwrap();
    running.until("the release", |status| status.applied == 1 && held_keys(status) == 0);
}
