//! Public names that no other scenario spells out.

use serde_json::{Value, json};
use weirline_testkit::{HttpServer, Kafka, Message, Place, Request, wait_for};

use crate::admin::status_when;
use crate::review_rig::Desk;
use crate::rig::*;
use crate::sql_rig::Database;

#[test]
fn headers_choose_and_name_partners_and_a_records_position_fills_columns() {
    let rig = Rig::new(1);
    let database = Database::sqlite(&rig, "CREATE TABLE t (at datetime, topic text, sent bigint)");
    std::fs::write(rig.folder.path().join("partners.toml"), "[old.fields]\nat = { epoch = 'ms' }")
        .unwrap();
    let top = "source.on_gap = 'continue'\nsource.tombstones = 'reject'\ndead_letter.handler_version = '2027.1'\n\
               filter = { header = 'op', in = ['c'] }\nvalidate.output = 'original'\nvalidate.fields.at.type = 'timestamp'\n\
               validate.partners = { header = 'from', rules = 'partners.toml' }";
    let sink = "mode = 'insert'\non_conflict = 'reject'\ncolumns = { topic = '$topic', sent = '$timestamp' }";
    let desk = Desk::new(&rig, &database, top, sink);
    let from = |partner: &str, op: &str| {
        let message = Message::new(0, "key", r#"{"at":1775208600000}"#)
            .with_header("from", Some(partner.as_bytes()));
        message.with_header("op", Some(op.as_bytes())).with_header("x-trace-id", Some(b"t1"))
    };
    let short = Message { value: Some(vec![0, 0, 0, 7]), ..from("new", "c") };
    rig.send_unchecked(&[
        from("old", "c"),
        from("old", "c"),
        from("old", "d"),
        from("new", "c"),
        Message { value: None, ..from("old", "c") },
        short,
    ]);
    rig.kafka.delete_records(&rig.topic, 0, 1);
    Kafka::set_commit(&rig.onlooker, &Place::new(&rig.topic, 0, 0), "");
    desk.catch_up();

    let sent = rig.kafka.read(&rig.topic)[0].timestamp.unwrap();
    assert_eq!(
        database.sql("SELECT * FROM t"),
        format!("2026-04-03T09:30:00Z|{}|{sent}", rig.topic)
    );
    assert!(
        rig.dead_letters()
            .iter()
            .all(|letter| letter.header("x-handler-version") == Some("2027.1"))
    );
    let stored = "SELECT original_topic, partner_id, trace_id, error_message LIKE 'at:%', failed_at > '2026' FROM dead_letters ORDER BY original_offset";
    assert_eq!(database.sql(stored).lines().next().unwrap(), format!("{}|new|t1|1|1", rig.topic));
    desk.edit(crate::review_rig::id_at(&database, 5), r#"{"at":"2026-04-03T09:30:00Z"}"#);
    assert_mentions(&desk.expect(0, "dlq replay --all --rate 1000 --yes"), &["3"]);
}

#[test]
fn the_status_has_its_documented_fields_through_an_outage_and_backpressure() {
    let (rig, is_down) = (Rig::new(1), Switch::new(true));
    let server = HttpServer::start(move |_: Request| async move {
        if is_down.is_on() { 500 } else { std::future::pending().await }
    });
    let settings = format!(
        "sink.http = {{ url = {:?}, unavailable = [500] }}\nprocessing = {{ memory = '1MiB', timeout = '1h', concurrency = 2 }}\nretry.max_backoff = '200ms'",
        server.url()
    );
    let desk = Desk { rig: &rig, settings };
    rig.send_unchecked(&rig.messages(20_000, 20_000, |_| "x".repeat(100)));
    let run = desk.start("run");
    let url = address_in(&run);
    let down = status_when(&desk, &format!("--admin {url}"), |status| {
        status["state"] == "sink_down"
            && status["partitions"][0]["blocked_by"]["attempts"].as_u64() > Some(0)
    });
    let partition = &down["partitions"][0];
    assert_eq!(
        [&down["applied"], &down["dead_lettered"], &down["rebalances"], &partition["committed"]],
        [0; 4]
    );
    assert_eq!(
        [&partition["topic"], &partition["blocked_by"]["error"]],
        [&json!(rig.topic), &json!("HTTP 500 Internal Server Error")]
    );

    drop(run);
    is_down.set(false);
    let mut other = Rig::new(1);
    other.topic.clone_from(&rig.topic);
    let run = other.binary("run", &desk.settings);
    wait_for("backpressure", || {
        let status: Value =
            serde_json::from_str(&get(&format!("{}/status", address_in(&run)))?.1).ok()?;
        (status["state"] == "backpressure").then_some(())
    });
}

#[test]
fn a_library_reads_timestamps_and_metrics() {
    let rig = Rig::new(1);
    rig.send_aged(60, &[Message::new(0, "key", "good")]);
    let sent = rig.kafka.read(&rig.topic)[0].timestamp;
    let running = rig.start(rig.engine(), move |record| async move {
        if record.timestamp() == sent {
            Ok(())
        } else {
            Err(weirline::Failure::fatal("another time"))
        }
    });
    running.until("the record", |status| status.applied == 1);
    assert_mentions(
        &running.handle.metrics(),
        &[&format!("weirline_sink_applied_total{{group=\"{}\",owner=\"\"}} 1\n", rig.group)],
    );
}
