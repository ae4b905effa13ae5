//! P7 in SQL: each record lands once.

use std::thread::sleep;

use weirline::{Failure, Record};
use weirline_sinks::{PostgresLedger, tokio_postgres};
use weirline_testkit::{Kafka, Place, Postgres, Proxy, wait_until};

use crate::rig::*;
use crate::sql_rig::*;

const TABLE: &str = "CREATE TABLE t (n bigint)";
const COUNTS: &str = "SELECT count(*), count(DISTINCT n) FROM t";

#[test]
fn records_land_once_through_kills_rebalances_restarts_and_connections_cut_at_commit() {
    let (kills, records) = scaled((4, 100_000), (20, 1_000_000));
    let (rig, server) = (Rig::new(6), Postgres::start(&[]));
    // The sleep keeps transactions open for long enough to be hit.
    server.sql("postgres", "CREATE TABLE t (n bigint, landed bigserial);
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM pg_sleep(0.03); RETURN NULL; END$$;
        CREATE TRIGGER slow AFTER INSERT ON t EXECUTE FUNCTION slow()");
    let proxy = Proxy::start(server.port());
    let settings = format!(
        "source.properties.'session.timeout.ms' = 6000\nbatch.max_records = 100\nprocessing.timeout = '5s'\n\
         sink.postgres = {{ url = 'postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable', table = 't' }}",
        proxy.port()
    );
    let mut members = [(); 2].map(|()| rig.binary("run", &settings));
    for round in 0..kills {
        proxy.cut_at_commit(5);
        send_numbers(&rig, round * records / kills..(round + 1) * records / kills);
        wait_until("commits to be cut", || proxy.commits_to_cut() == 0);
        match round % 4 {
            1 => (server.crash(), server.launch()).0,
            3 => {
                // One that is frozen while it first contacts the brokers gives up on them.
                wait_until("its partitions", || members[0].stderr().contains("assigned"));
                members[0].signal("STOP");
                sleep(ms(8000));
                members[0].signal("CONT");
            }
            _ => {}
        }
        assert!(members.iter_mut().all(|member| member.exit_status().is_none()), "a member exited");
        members[round % 2].signal("KILL");
        members[round % 2] = rig.binary("run", &settings);
    }
    rig.wait_until_drained();
    assert_eq!(
        (server.sql("postgres", COUNTS), dead(&rig)),
        (format!("{records}|{records}"), vec![])
    );
    let out_of_order = "SELECT count(*) FROM (SELECT n < lag(n) OVER (PARTITION BY n % 1000 ORDER BY landed) AS wrong FROM t) AS rows WHERE wrong";
    assert_eq!(server.sql("postgres", out_of_order), "0");
}

#[test]
fn a_commit_that_was_lost_repeats_nothing_and_a_rewind_repeats_everything() {
    Database::each(1, TABLE, |rig, database| {
        database.catch_up(rig, "");
        send_numbers(rig, 0..50);
        database.catch_up(rig, "");
        let (_, metadata) = rig.kafka.commits(&rig.onlooker, &rig.topic).remove(0).unwrap();
        send_numbers(rig, 50..100);
        database.catch_up(rig, "");

        // As if the last run had crashed before any commit but its first.
        let (_, last) = rig.kafka.commits(&rig.onlooker, &rig.topic).remove(0).unwrap();
        assert_ne!(metadata, last);
        Kafka::set_commit(&rig.onlooker, &Place::new(&rig.topic, 0, 50), &metadata);
        assert_mentions(&database.catch_up(rig, ""), &["0 applied, 0 dead-lettered, 50 skipped"]);
        assert_eq!(database.sql(COUNTS), "100|100");

        Kafka::set_commit(&rig.onlooker, &Place::new(&rig.topic, 0, 70), "");
        database.catch_up(rig, "");
        assert_eq!(database.sql(COUNTS), "130|100");
    });
}

#[test]
fn a_topic_made_anew_lands_in_full() {
    Database::each(1, TABLE, |rig, database| {
        send_numbers(rig, 0..50);
        database.catch_up(rig, "");
        rig.kafka.delete(&rig.topic);
        rig.kafka.create(&rig.topic, 1, &[]);
        Kafka::produce(
            &rig.kafka.producer(&[]),
            &rig.topic,
            &rig.messages(30, 1, |n| format!(r#"{{"n":{}}}"#, n + 50)),
        );
        database.catch_up(rig, "");
        assert_eq!(database.sql(COUNTS), "80|80");
    });
}

#[test]
fn a_ledger_with_no_commit_stops_until_it_is_told_where_to_resume() {
    Database::each(1, TABLE, |rig, database| {
        send_numbers(rig, 0..50);
        database.catch_up(rig, "");
        send_numbers(rig, 50..60);
        for (from, expected) in [("ledger", "60|60"), ("start", "120|60")] {
            assert_eq!(rig.binary("check", &database.sink()).wait(), Some(0));
            rig.kafka.delete_group(&rig.group);
            let mut check = rig.binary("check", &database.sink());
            assert_eq!(check.wait(), Some(3));
            assert_mentions(&check.stdout(), &["--resume-from ledger"]);
            for _ in 0..2 {
                let mut run = rig.binary("run --until-caught-up", &database.sink());
                assert_eq!(run.wait(), Some(1));
                assert_mentions(&run.stderr(), &["--resume-from ledger", "--resume-from start"]);
            }
            assert_eq!(
                rig.binary(
                    &format!("run --until-caught-up --resume-from {from}"),
                    &database.sink()
                )
                .wait(),
                Some(0)
            );
            assert_eq!(database.sql(COUNTS), expected);
        }
    });
}

#[test]
fn at_least_once_makes_no_ledger() {
    let (rig, database) = (Rig::new(1), Database::postgres(TABLE));
    send_numbers(&rig, 0..50);
    database.catch_up(&rig, "delivery = 'at_least_once'");
    assert_eq!(database.sql("SELECT count(*), to_regclass('weirline_ledger') FROM t"), "50|");
}

#[test]
fn a_handlers_own_transaction_applies_each_record_once_and_an_old_owner_is_fenced() {
    let (rig, database) =
        (Rig::new(1), Database::postgres("CREATE TABLE t AS SELECT 0::bigint AS total"));
    let Database::Postgres(name) = &database else { unreachable!() };
    let url = SERVER.url(name);
    async fn add(url: String, records: Vec<Record>) -> Result<(), Failure> {
        let (mut client, driver) = tokio_postgres::connect(&url, tokio_postgres::NoTls)
            .await
            .map_err(PostgresLedger::classify)?;
        tokio::spawn(driver);
        let transaction = client.transaction().await.map_err(PostgresLedger::classify)?;
        let new = PostgresLedger::claim(&transaction, &records).await?.len() as i64;
        transaction
            .execute("UPDATE t SET total = total + $1", &[&new])
            .await
            .map_err(PostgresLedger::classify)?;
        transaction.commit().await.map_err(PostgresLedger::classify)
    }
    let (kept, batches) = std::sync::mpsc::channel();
    for round in 0..2 {
        send_numbers(&rig, round * 50..round * 50 + 50);
        let engine =
            PostgresLedger::attach(rig.engine().until_caught_up().batch_max_records(10), &url)
                .unwrap();
        let (url, kept) = (url.clone(), kept.clone());
        // Each first attempt commits, and then reports a failure.
        let handler = move |records: Vec<Record>| {
            kept.send(records.clone()).unwrap();
            let (is_first, added) = (records[0].attempt() == 1, add(url.clone(), records));
            async move {
                added.await.and(if is_first {
                    Err(Failure::unavailable("no answer"))
                } else {
                    Ok(())
                })
            }
        };
        Running::start(engine, |engine| engine.run_batch(handler)).outcome().unwrap();
    }
    assert_eq!(database.sql("SELECT total FROM t"), "100");
    let late = tokio::runtime::Runtime::new().unwrap().block_on(add(url, batches.recv().unwrap()));
    assert_mentions(&late.unwrap_err().to_string(), &["a later owner"]);
}
