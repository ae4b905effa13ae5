//! P5 in SQL: a broken sink dead-letters nothing and heals by itself, and `check` sees it coming.

use std::thread::sleep;

use weirline_sinks::rusqlite::Connection;
use weirline_testkit::{Postgres, Process, unique, wait_until};

use crate::rig::*;
use crate::sql_rig::*;

const QUICK_BUDGET: &str = "[retry]\nattempts = 2\ndeadline = '100ms'\nmax_backoff = '200ms'\n";

/// How it begins, and how it ends.
type Outage<'a> = (&'a dyn Fn(), &'a dyn Fn());

/// Sends a record during each outage. One alone would go on credit, were the error misread.
fn survives(rig: &Rig, settings: &str, outages: &[Outage<'_>]) {
    let _run = rig.binary("run", &format!("{settings}{QUICK_BUDGET}"));
    send_numbers(rig, 0..1);
    rig.wait_until_drained();
    for (n, (begin, end)) in (1..).zip(outages) {
        begin();
        send_numbers(rig, n..n + 1);
        sleep(ms(2000));
        assert_eq!(rig.committed(), [n as i64], "outage {n}");
        end();
        rig.wait_until_drained();
    }
    assert_eq!(dead(rig), []);
}

#[test]
fn postgres_outages_make_records_wait() {
    let (rig, server) = (Rig::new(1), Postgres::start(&[]));
    let sql = |sql: &'static str| {
        let server = &server;
        move || drop(server.sql("postgres", sql))
    };
    sql("CREATE TABLE t (n bigint); CREATE ROLE app LOGIN; GRANT INSERT ON t TO app; GRANT CREATE ON SCHEMA public TO app;
         CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE disk_full; END$$")();
    let become_standby = || {
        server.crash();
        std::fs::write(server.certificate().with_file_name("data/standby.signal"), "").unwrap();
        server.launch();
    };
    let settings = format!(
        "[processing]\ntimeout = '1s'\n[sink.postgres]\nurl = 'postgres://app@127.0.0.1:{}/postgres'\ntable = 't'\n",
        server.port()
    );
    let outages: [Outage<'_>; 6] = [
        (&sql("ALTER TABLE t RENAME n TO m"), &sql("ALTER TABLE t RENAME m TO n")),
        (&sql("ALTER TABLE t RENAME TO u"), &sql("ALTER TABLE u RENAME TO t")),
        (&sql("REVOKE INSERT ON t FROM app"), &sql("GRANT INSERT ON t TO app")),
        (
            &sql("CREATE TRIGGER full_disk BEFORE INSERT ON t EXECUTE FUNCTION no_room()"),
            &sql("DROP TRIGGER full_disk ON t"),
        ),
        (&|| server.crash(), &|| server.launch()),
        // The same bytes would be another number in the new type.
        (&become_standby, &|| {
            (sql("SELECT pg_promote()")(), sql("ALTER TABLE t ALTER n TYPE float8")()).0
        }),
    ];
    survives(&rig, &settings, &outages);
    assert_eq!(server.sql("postgres", "SELECT count(*), sum(n) FROM t"), "7|21");
}

#[test]
fn sqlite_outages_make_records_wait() {
    let rig = Rig::new(1);
    let database = Database::sqlite(&rig, "CREATE TABLE t (n bigint, other text)");
    let Database::Sqlite(path) = &database else { unreachable!() };
    let other = Connection::open(path).unwrap();
    let sql = |sql: &'static str| {
        let other = &other;
        move || other.execute_batch(sql).unwrap()
    };
    let unlock = || (sleep(ms(scaled(3000, 30_000))), sql("ROLLBACK")()).0;
    let outages: [Outage<'_>; 2] = [
        (&sql("BEGIN IMMEDIATE"), &unlock),
        (&sql("ALTER TABLE t RENAME n TO m"), &sql("ALTER TABLE t RENAME m TO n")),
    ];
    survives(&rig, &database.sink(), &outages);
    assert_eq!(database.sql("SELECT count(*), sum(n) FROM t"), "3|3");
}

fn failing_check(rig: &Rig, settings: &str) -> String {
    let mut check = rig.binary("check", settings);
    assert_eq!(check.wait(), Some(3));
    check.stdout()
}

#[test]
fn check_finds_a_missing_table_column_or_grant_and_the_printed_sql_is_enough() {
    Database::each(1, "CREATE TABLE t (n bigint)", |rig, database| {
        assert_mentions(
            &failing_check(rig, &database.sink().replace("'t'", "'nowhere'")),
            &["no table \"nowhere\""],
        );
        assert_mentions(
            &failing_check(rig, &(database.sink() + "mode = 'upsert'\ncolumns.city = '$key'")),
            &["no column \"city\"", "primary key"],
        );
    });
    let (rig, role) = (Rig::new(1), unique("role"));
    let database = Database::postgres(&format!(
        "CREATE TABLE t (n bigint); CREATE ROLE \"{role}\" LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC"
    ));
    let settings = database.sink().replace("postgres@", &format!("{role}@"));
    assert_mentions(&failing_check(&rig, &settings), &["lacks INSERT on t", "init --print sql"]);

    let mut print = rig.binary("init --print sql", &settings);
    assert_eq!(print.wait(), Some(0));
    database.sql(&print.stdout());
    send_numbers(&rig, 0..10);
    assert_eq!(
        ["check", "run --until-caught-up"].map(|command| rig.binary(command, &settings).wait()),
        [Some(0); 2]
    );
    assert_eq!(database.sql("SELECT count(*) FROM t"), "10");
}

#[test]
fn tls_is_used_and_verified_as_the_url_says() {
    let rig = Rig::new(1);
    let database = Database::postgres("CREATE TABLE t (n bigint)");
    let with = |options: &str| database.sink().replace("sslmode=disable", options);
    let trusted = with(&format!(
        "sslmode=verify-full&sslrootcert={}&application_name={}",
        SERVER.certificate().display(),
        rig.group
    ));
    assert_mentions(
        &failing_check(&rig, &with("sslmode=verify-full")),
        &["certificate verify failed"],
    );
    assert_mentions(
        &failing_check(&rig, &trusted.replace("127.0.0.1", "localhost")),
        &["mismatch"],
    );

    send_numbers(&rig, 0..10);
    let _run: Process = rig.binary("run", &trusted);
    wait_until("the rows", || database.sql("SELECT count(*) FROM t") == "10");
    let query = format!(
        "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = '{}'",
        rig.group
    );
    assert_eq!(database.sql(&query), "t");
}
