//! The audit accounts for every record, and finds those that the table has wrong.

use serde_json::{Value, json};
use weirline_testkit::Message;

use crate::review_rig::*;
use crate::rig::*;
use crate::sql_rig::*;

const RULES: &str =
    "[filter]\nfield = 'op'\nin = ['c']\n[validate.fields]\namount = { type = 'decimal', min = 0 }";

fn payment(id: usize, op: &str, amount: &str) -> String {
    format!(r#"{{"id":"p{id}","op":"{op}","amount":{amount}}}"#)
}

/// The lines that are not empty, each with its count and money.
fn lines(audit: &Value) -> String {
    let names = "source corrections applied skipped pending discarded unread missing doubled altered table other_rows";
    let line =
        |name: &str| format!("{name} {} {}", audit[name], audit["amounts"][name].as_str().unwrap());
    Vec::from_iter(names.split(' ').filter(|name| audit[name] != 0).map(line)).join(", ")
}

#[test]
fn it_accounts_for_each_record_exactly_and_names_a_deleted_a_doubled_and_an_altered_row() {
    Database::each(2, "CREATE TABLE t (id text, amount text)", |rig, database| {
        let desk = Desk::new(rig, database, "", RULES);
        let mut values = Vec::from_iter((0..100).map(|id| payment(id, "c", "0.10")));
        values.extend([
            payment(100, "c", "123456789012345678.01"),
            payment(101, "d", "7"),
            "{broken".into(),
        ]);
        values.extend([payment(103, "c", "-1"), payment(104, "c", "-2"), payment(105, "c", "-4")]);
        send_values(rig, &values);
        desk.expect(0, "run --until-caught-up");
        let audit = || desk.json("audit --key id --sum amount");

        // Before there is a store, the dead-letter topic is read instead.
        assert_eq!(
            lines(&audit()),
            "source 106 123456789012345688.01, applied 101 123456789012345688.01, skipped 1 7.00, \
             pending 4 -7.00, table 101 123456789012345688.01"
        );
        assert_mentions(&desk.expect(1, "dlq list"), &["no review store"]);

        desk.catch_up();
        let id_of = |text: &str| desk.json(&format!("dlq list --search {text}"))[0]["id"].clone();
        desk.edit(id_of("p103"), payment(103, "c", "1"));
        desk.expect(0, "dlq replay --search p103 --yes");
        desk.expect(0, "dlq discard --search p104 --yes");
        desk.catch_up();
        send_values(rig, &[payment(106, "c", "8")]);
        assert_mentions(
            &desk.expect(0, "audit --key id --sum amount"),
            &["Every record is accounted for"],
        );

        for damage in [
            "DELETE FROM t WHERE id = 'p4'",
            "INSERT INTO t VALUES ('p7', '0.1'), ('stranger', '5')",
            "UPDATE t SET amount = '0.11' WHERE id = 'p8'",
        ] {
            database.sql(damage);
        }
        let (commits, found) = (rig.committed(), audit());
        assert_eq!(
            lines(&found),
            "source 107 123456789012345696.01, corrections 1 2.00, applied 99 123456789012345688.71, \
             skipped 1 7.00, pending 2 -4.00, discarded 1 -2.00, unread 1 8.00, missing 1 0.10, \
             doubled 1 0.10, altered 1 0.10, table 103 123456789012345694.02, other_rows 1 5.00"
        );
        let named = |it: &Value| {
            json!([it["verdict"], it["key"], it["partition"], it["offset"], it["rows"]])
        };
        assert_eq!(
            json!(Vec::from_iter(found["findings"].as_array().unwrap().iter().map(named))),
            json!([
                ["missing", "p4", 0, 2, 0],
                ["altered", "p8", 0, 4, 1],
                ["doubled", "p7", 1, 3, 2]
            ])
        );
        let text = desk.expect(3, "audit --key id");
        assert_mentions(&text, &["1 missing, 1 doubled", &format!("{}[0] offset 2", rig.topic)]);
        assert_eq!((rig.committed(), &*database.sql("SELECT count(*) FROM t")), (commits, "103"));

        assert_eq!(desk.json("audit --key id --since 2999-01-01")["source"], 0);
        assert_eq!(desk.json("audit --key id --until 2020-01-01")["other_rows"], 103);
        assert_eq!(desk.json("audit --key id --since 1h")["source"], 107);
        assert_mentions(&desk.expect(2, "audit"), &["no primary key", "--key"]);
        assert_mentions(&desk.expect(2, "audit --key di"), &["no column", r#""id", "amount""#]);
    });
}

#[test]
fn keys_are_matched_by_their_values_and_an_upsert_by_its_last_record() {
    let table = "CREATE TABLE t (id uuid, at timestamptz, n numeric(9, 2), amount numeric, PRIMARY KEY (id, at, n))";
    let (rig, database) = (Rig::new(1), Database::postgres(table));
    let desk = Desk::new(&rig, &database, "", "mode = 'upsert'");
    let key = |n| {
        format!(
            r#"{{"id":"A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11","at":"2026-04-03T11:30:00.5+02:00","n":{n}e1"#
        )
    };
    let upsert = |n: u8, amount: u8| {
        Message::new(0, key(n) + "}", format!(r#"{},"amount":{amount}}}"#, key(n)))
    };
    rig.send_unchecked(&[
        upsert(1, 10),
        upsert(1, 11),
        upsert(2, 20),
        Message { value: None, ..upsert(2, 0) },
        upsert(3, 30),
    ]);
    desk.catch_up();
    assert_eq!(
        lines(&desk.json("audit --sum amount")),
        "source 5 71, applied 3 41, skipped 2 30, table 2 41"
    );
    database.sql("UPDATE t SET amount = 10 WHERE n = 10; UPDATE t SET n = 20 WHERE n = 30");
    let verdicts = desk.json("audit --sum amount")["findings"].take();
    let verdicts = Vec::from_iter(
        verdicts.as_array().unwrap().iter().map(|it| format!("{} {}", it["verdict"], it["offset"])),
    );
    assert_eq!(verdicts, [r#""altered" 1"#, r#""missing" 3"#, r#""missing" 4"#]);
}

#[test]
fn it_raises_no_false_alarm_while_the_engine_runs() {
    let (rig, database) =
        (Rig::new(4), Database::postgres("CREATE TABLE t (n bigint, p int, o bigint)"));
    let desk = Desk::new(
        &rig,
        &database,
        "",
        &format!("columns = {{ p = '$partition', o = '$offset' }}\n{STRICT}"),
    );
    let (_run, is_sending) = (desk.start("run"), Switch::new(true));
    std::thread::scope(|scope| {
        let (producer, topic) = (&rig.producer, &rig.topic);
        scope.spawn(move || {
            for _ in (0..2000).take_while(|_| is_sending.is_on()) {
                let one = |(n, value): (i32, String)| Message::new(n % 4, n.to_string(), value);
                weirline_testkit::Kafka::produce(
                    producer,
                    topic,
                    &Vec::from_iter((0..).zip(numbers(-1..20)).map(one)),
                );
                std::thread::sleep(ms(10));
            }
        });
        weirline_testkit::wait_until("rows", || database.sql("SELECT count(*) > 0 FROM t") == "t");
        let audits = [(); 5].map(|()| desk.json("audit --sum n"));
        is_sending.set(false);
        for audit in audits {
            assert_eq!(
                (&audit["ok"], &audit["other_rows"], &audit["key"]),
                (&json!(true), &json!(0), &json!(["p", "o"])),
                "{audit}"
            );
        }
    });
}
