//! The recovery group and its store, and looking at what they hold.

use serde_json::{Value, json};
use weirline_testkit::{Kafka, Message, Postgres, wait_until};

use crate::review_rig::*;
use crate::rig::*;
use crate::sql_rig::*;

const TABLE: &str = "CREATE TABLE t (n bigint)";

#[test]
fn each_failure_is_stored_once_from_both_topics_with_any_bytes_by_replicas_that_start_together() {
    Database::each(3, "CREATE TABLE t (n bigint CHECK (n <> 7))", |rig, database| {
        let rules = format!("[validate]\nquarantine_topic = '{}.quarantine'\n{STRICT}", rig.group);
        let desk = Desk::new(rig, database, "", &rules);
        let junk = Message::new(0, b"\xff\0", b"\0\xff\xfe junk")
            .with_header("x-partner-id", Some(b"nul\0"));
        rig.send_unchecked(&[junk
            .with_header("null", None)
            .with_header("x-source-x-attempts", Some(b"\x80"))]);
        send_values(rig, &numbers(-20..20));
        desk.expect(0, "run --until-caught-up");
        let copies =
            rig.kafka.read(&rig.dead_letter_topic).into_iter().map(|letter| letter.message);
        Kafka::produce(&rig.producer, &rig.dead_letter_topic, &Vec::from_iter(copies));
        let another_groups =
            desk.rig.kafka.read(&rig.dead_letter_topic).into_iter().map(|mut letter| {
                let is_changed =
                    |name: &str| name == "x-consumer-group" || name == "x-original-offset";
                letter
                    .message
                    .headers
                    .iter_mut()
                    .filter(|(name, _)| is_changed(name))
                    .for_each(|it| it.1 = Some("99".into()));
                letter.message
            });
        Kafka::produce(&rig.producer, &rig.dead_letter_topic, &Vec::from_iter(another_groups));

        let mut replicas = [(); 4].map(|()| desk.start("recover --until-caught-up"));
        assert_eq!(replicas.each_mut().map(|replica| replica.wait()), [Some(0); 4]);
        assert_eq!(database.sql(STATES), "PENDING_REVIEW|22");
        assert_eq!(database.sql("SELECT count(*) FROM dead_letter_migrations"), "1");

        let id = database.sql("SELECT id FROM dead_letters WHERE error_class = 'MalformedJson'");
        let shown = desk.json(&format!("dlq show {id}"));
        assert_eq!(
            (&shown["key_base64"], &shown["payload_base64"]),
            (&json!("/wA="), &json!("AP/+IGp1bms="))
        );
        let headers = json!([
            { "name": "x-partner-id", "value": "nul\0" },
            { "name": "null", "value": null },
            { "name": "x-source-x-attempts", "value_base64": "gA==" },
        ]);
        assert_eq!(shown["headers"], headers);
        let groups = desk.json("dlq list --summary")["groups"].take();
        let counts = Vec::from_iter(
            groups
                .as_array()
                .unwrap()
                .iter()
                .map(|it| (it["error_class"].as_str().unwrap(), &it["count"])),
        );
        assert_eq!(counts[0], ("InvalidField", &json!(20)));
        assert_eq!(counts.len(), 3);
    });
}

fn everything(desk: &Desk<'_>) -> Vec<Value> {
    let whole = |line: &str| {
        let mut letter =
            desk.json(&format!("dlq show {}", serde_json::from_str::<Value>(line).unwrap()["id"]));
        letter["id"].take();
        letter
    };
    desk.stdout("dlq export --all").lines().map(whole).collect()
}

#[test]
fn a_store_that_is_lost_or_restored_is_rebuilt_from_the_topics_with_states_corrections_and_history()
{
    Database::each(1, TABLE, |rig, database| {
        let desk = Desk::new(rig, database, "", STRICT);
        send_values(rig, &numbers(-4..1));
        desk.catch_up();
        desk.edit(id_at(database, 0), r#"{"n":40}"#);
        desk.edit(id_at(database, 1), r#"{"n":-30}"#);
        desk.expect(
            0,
            &format!("dlq discard {} --yes --as auditor --reason test-payment", id_at(database, 2)),
        );
        desk.expect(0, &format!("dlq replay {} {} --yes", id_at(database, 0), id_at(database, 1)));
        desk.catch_up();
        assert_eq!(database.sql(STATES), "DISCARDED|1\nPENDING_REVIEW|2\nRESOLVED|1");
        let before = everything(&desk);
        let steps = Vec::from_iter(
            before[1]["history"]
                .as_array()
                .unwrap()
                .iter()
                .map(|step| step["action"].as_str().unwrap()),
        );
        assert_eq!(steps, ["failed", "edited", "replayed", "failed"]);
        assert_eq!(
            (&before[1]["payload"], &before[1]["correction"]),
            (&json!(r#"{"n":-3}"#), &json!(r#"{"n":-30}"#))
        );
        assert_eq!(
            (&before[2]["history"][1]["who"], &before[2]["history"][1]["why"]),
            (&json!("auditor"), &json!("test-payment"))
        );

        let tables = [
            "s",
            "_actions",
            "_counts",
            "_times",
            "_bookmarks",
            "_early_actions",
            "_outbox",
            "_intakes",
            "_migrations",
        ];
        for (statement, tables) in [("DELETE FROM", &tables[..5]), ("DROP TABLE", &tables[..])] {
            tables
                .iter()
                .for_each(|table| drop(database.sql(&format!("{statement} dead_letter{table}"))));
            desk.expect(0, "recover --until-caught-up");
            assert_eq!(everything(&desk), before);
        }
    });
}

#[test]
fn a_store_that_is_down_holds_up_only_the_recovery_group_and_one_that_loses_letters_stops_it() {
    let (rig, server) = (Rig::new(1), Postgres::start(&[]));
    server.sql("postgres", "CREATE ROLE clerk LOGIN");
    let url = server.url("postgres").replace("postgres@", "clerk@");
    let settings = format!("recovery.database = {url:?}\n[sink.stdout]\n{STRICT}");
    let desk = Desk { rig: &rig, settings };
    // The role may create nothing, so the printed tables and grants must be all that it needs.
    server.sql("postgres", &desk.stdout("init --print sql"));
    let (mut run, mut recover) = (desk.start("run"), desk.start("recover"));
    let stored = |count: &str| {
        wait_until("the letters", || {
            server.sql("postgres", "SELECT count(*) FROM dead_letters") == count
        })
    };
    send_values(&rig, &numbers(-5..5));
    stored("5");
    server.crash();
    send_values(&rig, &numbers(-5..5));
    rig.wait_until_drained();
    server.launch();
    stored("10");

    server.sql("postgres", "DELETE FROM dead_letter_bookmarks");
    send_values(&rig, &numbers([-1]));
    assert_eq!((recover.wait(), run.exit_status()), (Some(1), None));
    assert_mentions(&recover.stderr(), &["has lost letters", "rebuild"]);
}

#[test]
fn letters_are_found_by_each_filter_and_shown_and_exported_as_text() {
    Database::each(1, TABLE, |rig, database| {
        let desk = Desk::new(rig, database, "", STRICT);
        assert_mentions(&desk.expect(1, "dlq list"), &["no review store yet", "weirline recover"]);
        let from = |partner: &str, value: &str| {
            Message::new(0, "007", value).with_header("x-partner-id", Some(partner.as_bytes()))
        };
        let mut messages = Vec::from_iter(numbers(-120..0).iter().map(|value| from("acme", value)));
        messages.extend([
            from("=cmd|'/c calc'", "\x1b[2J@SUM(A1)"),
            from("o'hara", r#"{"note":"100% Größe"}"#),
        ]);
        rig.send_unchecked(&messages);
        desk.catch_up();

        let count =
            |filter: &str| desk.json(&format!("dlq list {filter}")).as_array().unwrap().len();
        for (filter, expected) in [
            ("", 122),
            ("--limit 7", 7),
            ("--partner acme --class InvalidField", 120),
            ("--partner o'hara", 1),
            ("--class MalformedJson", 1),
            ("--search GRÖß", 1),
            ("--search %", 1),
            ("--since 1h", 122),
            ("--since 2999-01-01", 0),
            ("--state resolved", 0),
            ("1 2 3 --all", 3),
        ] {
            assert_eq!(count(filter), expected, "{filter}");
        }
        for command in ["list", "list --json", "summary", "discard --yes"] {
            let said = desk.expect(0, &format!("dlq {command} --class InvalidFeild"));
            assert_mentions(&said, &["no dead letter has the class", "\"InvalidField\""]);
        }
        let id = id_at(database, 120);
        let text = desk.expect(0, "dlq list")
            + &desk.expect(0, &format!("dlq show {id}"))
            + &desk.expect(0, "dlq summary");
        assert_mentions(&text, &["the newest 50", "\\x1b[2J@SUM(A1)", "122 PENDING_REVIEW"]);
        assert!(!text.contains('\x1b'));
        assert_eq!(desk.stdout(&format!("dlq show {id} --value")), "\x1b[2J@SUM(A1)");
        let csv = desk.stdout(&format!("dlq export {id} --format csv"));
        assert_mentions(&csv, &[r#","'=cmd|'/c calc'","#, r#","'007","#, ",\"'\x1b[2J@SUM(A1)\","]);

        assert_mentions(&desk.expect(2, "dlq show 999"), &["no dead letter 999"]);
        assert_mentions(&desk.expect(2, "dlq discard --yes"), &["say which"]);
        assert_mentions(
            &desk.expect(2, "dlq discard --all"),
            &["Discard 122 dead letters", "--yes"],
        );
        assert_eq!(database.sql(STATES), "PENDING_REVIEW|122");
    });
}
