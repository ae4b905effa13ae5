//! P8 in SQL: values are exact or rejected, and a batch equals its rows one by one.

use weirline_testkit::{Message, Stored};

use crate::rig::*;
use crate::sql_rig::*;

/// A column's type, a JSON value, and what it reads back as, or `None` if it must be rejected.
type Case = (&'static str, &'static str, Option<&'static str>);

fn check_cases(rig: &Rig, cases: &[Case], create: impl Fn(&str) -> Database, options: &str) {
    let columns: String =
        cases.iter().enumerate().map(|(n, (kind, ..))| format!(", c{n} {kind}")).collect();
    let database = create(&format!("CREATE TABLE t (id bigint PRIMARY KEY{columns})"));
    send_values(
        rig,
        &Vec::from_iter(
            cases
                .iter()
                .enumerate()
                .map(|(n, (_, json, _))| format!(r#"{{"id":{n},"c{n}":{json}}}"#)),
        ),
    );
    database.catch_up(rig, options);

    let query = Vec::from_iter(
        (0..cases.len()).map(|n| format!("(SELECT '=' || c{n} FROM t WHERE id = {n})")),
    )
    .join(",");
    let (stored, rejected) = (database.sql(&format!("SELECT {query}")), dead_offsets(rig));
    for ((n, case), stored) in cases.iter().enumerate().zip(stored.split('|')) {
        assert_eq!(
            (stored.strip_prefix('='), rejected.contains(&(n as i64))),
            (case.2, case.2.is_none()),
            "{case:?}"
        );
    }
}

#[test]
fn postgres_stores_each_value_exactly_or_rejects_it() {
    let cases: &[Case] = &[
        ("numeric", "123456789012345678.123456789", Some("123456789012345678.123456789")),
        ("numeric", "0.10", Some("0.10")),
        ("numeric", "-0.000012", Some("-0.000012")),
        ("numeric", "0", Some("0")),
        ("numeric", "1e21", Some("1000000000000000000000")),
        ("numeric(18,2)", r#""1.500""#, Some("1.50")),
        ("numeric(18,2)", "1.005", None),
        ("numeric(18,2)", "1e400", None),
        ("numeric(5,-2)", "150", None),
        ("numeric", r#""NaN""#, None),
        ("cents", "1.239", None),
        ("cents", "-1", None),
        ("cents", "2.5", Some("2.50")),
        ("smallint", "1e2", Some("100")),
        ("smallint", "32768", None),
        ("integer", r#""1.00""#, Some("1")),
        ("integer", "1.5", None),
        ("bigint", "-9223372036854775808", Some("-9223372036854775808")),
        ("bigint", "9223372036854775808", None),
        ("float8", "0.10", Some("0.1")),
        ("float8", "123456789012345678.123456789", None),
        ("real", "16777217", None),
        ("real", "0.1", Some("0.1")),
        ("text", r#""'; DROP TABLE t; --\t\u00e9""#, Some("'; DROP TABLE t; --\té")),
        ("text", "0.10", Some("0.10")),
        ("text", r#""a\u0000b""#, None),
        ("varchar(3)", r#""ééé""#, Some("ééé")),
        ("varchar(3)", r#""abc ""#, None),
        ("boolean", "true", Some("true")),
        ("boolean", r#""maybe""#, None),
        (
            "uuid",
            r#""67E55044-10B1-426F-9247-BB680E5FE0C8""#,
            Some("67e55044-10b1-426f-9247-bb680e5fe0c8"),
        ),
        ("date", r#""1969-04-03""#, Some("1969-04-03")),
        ("date", r#""2026-04-03T09:30:00Z""#, None),
        ("time", r#""09:30:00.25""#, Some("09:30:00.25")),
        ("time", r#""09:30:00+02:00""#, None),
        (
            "timestamptz",
            r#""2026-04-03T11:30:00.123456+02:00""#,
            Some("2026-04-03 09:30:00.123456+00"),
        ),
        ("timestamptz", r#""1969-12-31T23:59:59.5Z""#, Some("1969-12-31 23:59:59.5+00")),
        ("timestamptz", r#""2026-04-03T09:30:00.1234567Z""#, None),
        ("timestamptz(0)", r#""2026-04-03T09:30:00.5Z""#, None),
        ("timestamptz", r#""2026-04-03T09:30:00""#, None),
        ("timestamptz", r#""03/04/2026""#, None),
        ("timestamp", r#""2026-04-03T11:30:00+02:00""#, Some("2026-04-03 09:30:00")),
        ("timestamp", r#""2026-04-03 11:30""#, Some("2026-04-03 11:30:00")),
        ("json", "[0.10,  1e400]", Some("[0.10,  1e400]")),
        ("mood", r#""calm""#, Some("calm")),
        ("mood", r#""cross""#, None),
        ("inet", r#""::1""#, None),
    ];
    let create = |table: &str| {
        Database::postgres(&format!(
            "CREATE DOMAIN cents AS numeric(10,2) CHECK (VALUE >= 0); CREATE TYPE mood AS ENUM ('calm'); {table}"
        ))
    };
    // One goes by COPY, and the other by INSERT.
    for options in ["", "mode = 'upsert'"] {
        check_cases(&Rig::new(1), cases, create, options);
    }
}

#[test]
fn postgres_stores_arrays_bytes_and_jsonb() {
    let rig = Rig::new(1);
    let database = Database::postgres(
        "CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE t (a numeric(4,2)[], b mood[], c bytea, d jsonb)",
    );
    let good = [
        r#"{"a":[[1.5,null],[2,"3"]],"b":[],"c":"/wA=","d":{"n":[123456789012345678.123456789,0.10]}}"#,
        r#"{"b":["calm"],"c":"\\xff"}"#,
    ];
    send_values(
        &rig,
        &[
            good[0],
            good[1],
            r#"{"a":[1.555]}"#,
            r#"{"a":[[1],[2,3]]}"#,
            r#"{"d":"\u0000"}"#,
            r#"{"d":1e400}"#,
        ],
    );
    database.catch_up(&rig, "");
    let expected = "{{1.50,NULL},{2.00,3.00}}|{}|\\xff00|{\"n\": [123456789012345678.123456789, 0.10]}\n|{calm}|\\xff|";
    assert_eq!(database.sql("SELECT * FROM t WHERE c IS NOT NULL ORDER BY a"), expected);
    assert_eq!(
        (database.sql("SELECT count(*) FROM t WHERE d = '1e400'"), dead_offsets(&rig)),
        ("1".into(), vec![2, 3, 4])
    );
}

#[test]
fn sqlite_stores_each_value_exactly_or_rejects_it() {
    let cases: &[Case] = &[
        ("TEXT", "123456789012345678.123456789", Some("123456789012345678.123456789")),
        ("TEXT", "0.10", Some("0.10")),
        ("TEXT", "1e400", Some("1e400")),
        ("NUMERIC", "123456789012345678.123456789", None),
        ("NUMERIC", "1e400", None),
        ("DECIMAL(18,2)", r#""0.10""#, Some("0.1")),
        ("NUMERIC", r#""unknown""#, None),
        ("STRING", r#""01234""#, None),
        ("STRING", r#""1234""#, Some("1234")),
        ("REAL", "9007199254740993", None),
        ("INTEGER", "1e2", Some("100")),
        ("INTEGER", r#""unknown""#, None),
        ("INTEGER", "1.5", None),
        ("BOOLEAN", "true", Some("1")),
        ("JSON", "[0.10, 1e400]", Some("[0.10, 1e400]")),
        ("JSON", "123456789012345678.123456789", None),
        ("", "1e400", Some("1e400")),
        ("DATETIME", r#""2026-04-03T11:30:00+02:00""#, Some("2026-04-03T09:30:00Z")),
        ("DATETIME", r#""2026-04-03T11:30:00""#, None),
    ];
    let rig = Rig::new(1);
    check_cases(&rig, cases, |table| Database::sqlite(&rig, table), "");
}

#[test]
fn three_of_500_rows_break_a_constraint_one_of_them_deferred() {
    let setup = "CREATE TABLE parents (id bigint PRIMARY KEY); INSERT INTO parents VALUES (1);
                 CREATE TABLE t (id bigint PRIMARY KEY, n bigint CHECK (n >= 0),
                                 parent bigint REFERENCES parents DEFERRABLE INITIALLY DEFERRED)";
    Database::each(1, setup, |rig, database| {
        let row = |n| {
            format!(
                r#"{{"id":{},"n":{},"parent":{}}}"#,
                if n == 100 { 3 } else { n },
                if n == 250 { -1 } else { n as i64 },
                if n == 499 { 2 } else { 1 }
            )
        };
        rig.send_unchecked(&rig.messages(500, 1, row));
        database.catch_up(rig, "[batch]\nmax_wait = '200ms'");
        assert_eq!(
            (database.sql("SELECT count(*), sum(n) FROM t"), dead_offsets(rig)),
            ("497|123901".into(), vec![100, 250, 499])
        );
        // They outlive the pruning that the next batch does.
        rig.send_unchecked(&[Message::new(0, "k", row(500))]);
        database.catch_up(rig, "");
        assert_eq!(
            database.sql("SELECT from_offset, to_offset FROM weirline_unapplied ORDER BY 1"),
            "100|101\n250|251\n499|500"
        );
        assert_eq!(
            database.sql("SELECT floor_offset, applied FROM weirline_ledger"),
            "500|500..501"
        );
    });
}

#[test]
fn many_refused_rows_of_a_batch_are_named_and_the_first_of_two_twins_stays() {
    let create = "CREATE TABLE t (id bigint PRIMARY KEY, n bigint CHECK (n >= 0))";
    Database::each(1, create, |rig, database| {
        // Two in a row share a key. The bad ones are twins, break the check, or fit no column.
        let message = |n: i64| {
            let (id, number) = match n % 60 {
                11 => (n - 1, n.to_string()),
                31 => (n, "-1".into()),
                51 => (n, "1.5".into()),
                _ => (n, n.to_string()),
            };
            Message::new(0, (n / 2).to_string(), format!(r#"{{"id":{id},"n":{number}}}"#))
        };
        rig.send_unchecked(&Vec::from_iter((0..1200).map(message)));
        let settings = "[batch]\nmax_wait = '200ms'\n[processing]\nconcurrency = 1";
        database.catch_up(rig, settings);
        let mut bad = Vec::from_iter((11..1200).step_by(20));
        assert_eq!(dead_offsets(rig), bad);
        assert_eq!(database.sql("SELECT count(*) FROM t WHERE id = n"), "1140");
        // Halving would take more attempts.
        let was_named = |letter: &Stored| {
            letter.header("x-error-class") == Some("Rejected")
                && letter.header("x-attempts") == Some("3")
        };
        assert!(rig.kafka.read(&rig.dead_letter_topic).iter().any(was_named));

        let twin_of_another_key =
            |n: i64| Message::new(0, n.to_string(), format!(r#"{{"id":{},"n":{n}}}"#, n.min(1208)));
        rig.send_unchecked(&Vec::from_iter((1200..1210).map(twin_of_another_key)));
        database.catch_up(rig, settings);
        bad.push(1209);
        assert_eq!(dead_offsets(rig), bad);
    });
}

#[test]
fn a_refusal_that_rolls_sqlite_back_applies_no_row_twice() {
    let rig = Rig::new(1);
    let database =
        Database::sqlite(&rig, "CREATE TABLE t (n bigint NOT NULL ON CONFLICT ROLLBACK)");
    send_values(&rig, &["1", "null", "2", "null", "3"].map(|n| format!(r#"{{"n":{n}}}"#)));
    database.catch_up(&rig, "[batch]\nmax_wait = '200ms'");
    assert_eq!(
        (database.sql("SELECT n FROM t"), dead_offsets(&rig)),
        ("1\n2\n3".into(), vec![1, 3])
    );
}

#[test]
fn the_last_version_wins_an_older_one_is_skipped_and_a_tombstone_deletes() {
    Database::each(
        1,
        "CREATE TABLE t (id text PRIMARY KEY, revision bigint, note text DEFAULT 'none')",
        |rig, database| {
            let version = |id: &str, revision| {
                Message::new(
                    0,
                    id,
                    format!(r#"{{"id":"{id}","revision":{revision},"note":"r{revision}"}}"#),
                )
            };
            let tombstone = |key: &str| Message { value: None, ..Message::new(0, key, "") };
            let mut messages = Vec::from_iter((1..=10).map(|revision| version("a", revision)));
            messages.extend([
                version("b", 1),
                tombstone("b"),
                version("b", 2),
                version("a", 4),
                version("c", 1),
                tombstone(r#"{"id":"c"}"#),
            ]);
            messages.extend([
                version("d", 1),
                Message::new(0, "d", r#"{"id":"d","revision":2}"#),
                Message::new(0, "d", r#"{"id":"d"}"#),
            ]);
            rig.send_unchecked(&messages);
            let log = database.catch_up(
                rig,
                "mode = 'upsert'\nversion = 'revision'\n[processing]\nordering = 'partition'",
            );
            assert_eq!(database.sql("SELECT * FROM t ORDER BY id"), "a|10|r10\nb|2|r2\nd|2|none");
            assert_mentions(&log, &["17 applied, 1 dead-lettered, 1 skipped"]);
        },
    );
}

#[test]
fn columns_take_paths_and_positions_and_a_conflict_can_be_skipped() {
    let setup = r#"CREATE TABLE t (id bigint PRIMARY KEY, city text, at_offset bigint, k text, "Odd ""name" text DEFAULT 'default')"#;
    Database::each(1, setup, |rig, database| {
        send_values(
            rig,
            &[
                r#"{"id":1,"address":{"city":"Ulm"},"other":1}"#,
                r#"{"id":1}"#,
                r#"{"id":2,"Odd \"name":null}"#,
                r#"{"ID":3}"#,
                "null",
            ],
        );
        rig.send_unchecked(&[Message { value: None, ..Message::new(0, "1", "") }]);
        let log = database.catch_up(rig, "on_conflict = 'skip'\ncolumns = { city = 'address.city', at_offset = '$offset', k = '$key' }");
        assert_eq!(
            database.sql("SELECT * FROM t ORDER BY id"),
            "1|Ulm|0|key-0|default\n2||2|key-2|"
        );
        assert_mentions(&log, &["2 applied, 2 dead-lettered, 2 skipped"]);
    });
}

#[test]
fn batches_of_10000_wide_rows_that_touch_the_same_rows_at_once_all_land() {
    let columns: String = (0..11).map(|n| format!(", c{n} bigint")).collect();
    Database::each(
        4,
        &format!("CREATE TABLE t (id bigint PRIMARY KEY{columns})"),
        |rig, database| {
            // Each partition has every row, and half of them in the opposite order, which deadlocks.
            let row = |n: usize| {
                format!(
                    r#"{{"id":{},"c0":{},"c10":7}}"#,
                    if n.is_multiple_of(2) { n / 4 } else { 9999 - n / 4 },
                    n % 4
                )
            };
            rig.send_unchecked(&rig.messages(40_000, 40_000, row));
            database.catch_up(
                rig,
                "mode = 'upsert'\nversion = 'c0'\n[batch]\nmax_records = 10000\nmax_wait = '1s'",
            );
            assert_eq!(
                (database.sql("SELECT count(*), min(c0), sum(c10) FROM t"), dead(rig)),
                ("10000|3|70000".into(), vec![])
            );
        },
    );
}

#[test]
fn a_time_is_a_version_whatever_its_fraction_and_a_framed_key_deletes_its_row() {
    for kind in ["timestamptz", "text"] {
        let table = format!("CREATE TABLE t (id text PRIMARY KEY, at {kind}, n bigint)");
        Database::each(1, &table, |rig, database| {
            let row = |(id, second, n)| {
                Message::new(
                    0,
                    id,
                    format!(r#"{{"id":"{id}","at":"2026-04-03T09:30:{second}Z","n":{n}}}"#),
                )
            };
            let rows = [
                ("a", "00", 1),
                ("a", "00.5", 2),
                ("b", "00.123", 2),
                ("b", "00.12", 1),
                ("c", "00", 1),
            ];
            rig.send_unchecked(&rows.map(row));
            rig.send_unchecked(&[Message {
                value: None,
                ..Message::new(0, b"\0\0\0\0\x07{\"id\":\"c\"}", "")
            }]);
            database.catch_up(rig, "mode = 'upsert'\nversion = 'at'");
            assert_eq!(database.sql("SELECT id, n FROM t ORDER BY id"), "a|2\nb|2", "{kind}");
        });
    }
}

#[test]
fn an_upsert_replaces_a_serial_column_only_if_the_record_gives_it() {
    let (rig, database) =
        (Rig::new(1), Database::postgres("CREATE TABLE t (id text PRIMARY KEY, n serial)"));
    let rows =
        [r#"{"id":"a","n":5}"#, r#"{"id":"b","n":7}"#, r#"{"id":"a","n":6}"#, r#"{"id":"b"}"#];
    rig.send_unchecked(&rows.map(|row| Message::new(0, "key", row)));
    database.catch_up(&rig, "mode = 'upsert'");
    assert_eq!(database.sql("SELECT * FROM t ORDER BY id"), "a|6\nb|7");
}
