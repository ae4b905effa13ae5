//! Rules at the edge: bad records are set aside with a reason, and deciding takes no remote call.

use std::thread::sleep;

use weirline::{Record, State};
use weirline_rules::{Document, FieldRule, FieldType, Locator, PartnerSource, Partners, Rules};
use weirline_testkit::{Answer, HttpServer, Message, wait_until};

use crate::rig::*;
use crate::sql_rig::*;

const GERMAN: &str =
    "[berlin.fields]\nat = { formats = ['%d/%m/%Y %H:%M'], zone = 'Europe/Berlin' }";

#[test]
fn an_unknown_size_is_set_aside_and_the_other_two_sum_to_300() {
    for rules in ["[validate.fields]\nsize_bytes = { type = 'integer', min = 0 }", ""] {
        Database::each(1, "CREATE TABLE t (size_bytes bigint)", |rig, database| {
            send_values(
                rig,
                &["100", r#""unknown""#, "200"].map(|size| format!(r#"{{"size_bytes":{size}}}"#)),
            );
            database.catch_up(rig, rules);
            assert_eq!(database.sql("SELECT count(*), sum(size_bytes) FROM t"), "2|300");
            assert_eq!((dead(rig), rig.committed()), (vec![(1, "InvalidField".into())], vec![3]));
        });
    }
}

#[test]
fn an_ambiguous_timestamp_is_isolated_while_the_source_of_the_partner_rules_hangs() {
    let (rig, database) =
        (Rig::new(1), Database::postgres("CREATE TABLE t (at timestamptz, partner text)"));
    let requests = Counter::new();
    let source = HttpServer::start(move |_| async move {
        if requests.add() > 1 {
            std::future::pending::<()>().await;
        }
        Answer { status: 200, headers: Vec::new(), body: GERMAN.into() }
    });
    let rules = format!(
        "[validate]\nfields.at.type = 'timestamp'\npartners = {{ field = 'partner', rules = {:?}, refresh = '100ms' }}",
        source.url()
    );
    let _run = rig.binary("run", &(database.sink() + &rules));
    wait_until("a refresh to hang", || requests.get() == 2);

    let payment = |partner: &str, at: &str| format!(r#"{{"partner":"{partner}","at":"{at}"}}"#);
    send_values(
        &rig,
        &[
            payment("other", "03/04/2026 11:30"),
            payment("berlin", "03/04/2026 11:30"),
            payment("other", "2026-04-03T09:30:00Z"),
        ],
    );
    rig.wait_for_commits(&[3]);
    assert_eq!(database.sql("SELECT at, count(*) FROM t GROUP BY at"), "2026-04-03 09:30:00+00|2");
    let letter = &rig.dead_letters()[0];
    assert_eq!(
        (letter.header("x-error-class"), letter.header("x-partner-id")),
        (Some("AmbiguousTimestamp"), Some("other"))
    );
}

#[test]
fn records_wait_for_the_first_rules_keep_the_last_good_ones_and_are_released_by_new_ones() {
    let rig = Rig::new(1);
    let path = rig.folder.path().join("partners.toml");
    let partners = Partners {
        id: Locator::Header("x-partner-id".into()),
        source: PartnerSource::File(path.clone()),
        refresh: ms(50),
    };
    let rules = Rules::default()
        .field("at", &FieldRule::of(FieldType::Timestamp))
        .unwrap()
        .partners(partners);
    let running =
        rig.start(rules.apply_to(rig.engine().dead_letter_burst(0)), |record: Record| async move {
            assert_eq!(
                Document::of(&record)?.require("at")?.timestamp().unwrap().to_string(),
                "2026-04-03T09:30:00Z"
            );
            Ok(())
        });
    let send = || {
        rig.send(&[Message::new(0, "k", r#"{"at":"03/04/2026 11:30"}"#)
            .with_header("x-partner-id", Some(b"berlin"))])
    };
    send();
    running.until("the wait", |status| {
        status.state == State::SinkDown && status.rules_error.is_some()
    });

    std::fs::write(&path, "# nobody yet").unwrap();
    running.until("the rejection", |status| {
        status.state == State::Rejecting && status.rules_error.is_none()
    });
    std::fs::write(&path, format!("\u{feff}{}", GERMAN.replace('\n', "\r\n"))).unwrap();
    rig.wait_until_drained();
    for (text, trouble) in [
        (Some("[berlin.fields]\nat = { zone = 'Mars' }"), "Mars"),
        (Some("[berlin"), "line 1"),
        (Some(""), "empty"),
        (None, "No such file"),
    ] {
        text.map_or_else(|| std::fs::remove_file(&path), |text| std::fs::write(&path, text))
            .unwrap();
        running.until("the trouble", |status| {
            status.rules_error.as_ref().is_some_and(|why| why.contains(trouble))
        });
        send();
        rig.wait_until_drained();
    }
    assert!(rig.finish().is_empty());
    running.stop();
}

#[test]
fn skips_are_counted_invalid_records_go_to_quarantine_and_the_sink_gets_the_normalized_record() {
    let rig = Rig::new(1);
    let (quarantine, deep) = (format!("{}.quarantine", rig.group), "[".repeat(100_000));
    std::fs::write(rig.folder.path().join("schema.json"), "\u{feff}{\"required\": [\"id\"]}")
        .unwrap();
    send_values(
        &rig,
        &[
            r#"{"op":"d"}"#,
            r#"{"op":"c","n":1}"#,
            "\0\0\0\0\x01{\"op\":\"c\",\"id\":1,\"n\":1e2}",
            r#"{"op":"c","id":"refused","n":1}"#,
            &deep,
        ],
    );
    let (seen, bodies) = std::sync::mpsc::channel();
    let server = HttpServer::start(move |request: weirline_testkit::Request| {
        let body = String::from_utf8(request.body.into()).unwrap();
        let status =
            if body.contains("refused") { 422 } else { seen.send(body).map_or(500, |()| 200) };
        async move { status }
    });
    let settings = format!(
        "sink.http.url = {:?}\nbatch.max_records = 10\nfilter = {{ field = 'op', in = ['c', 'u'] }}\n\
         [validate]\nschema = 'schema.json'\nquarantine_topic = '{quarantine}'\noutput = 'normalized'\nfields.n.type = 'integer'",
        server.url()
    );
    let mut sample = rig.binary("check --sample-topic 4", &settings);
    assert_eq!((sample.wait(), rig.committed()), (Some(3), vec![-1]));
    assert_mentions(
        &sample.stdout(),
        &[
            "2 would pass, 0 would be skipped, 2 would be rejected",
            "offset 1",
            "deeper than the limit",
        ],
    );

    let mut run = rig.binary("run --until-caught-up", &settings);
    assert_eq!(run.wait(), Some(0));
    assert_mentions(&run.stderr(), &["1 applied, 3 dead-lettered, 1 skipped"]);
    assert_eq!(Vec::from_iter(bodies.try_iter()), [r#"[{"op":"c","id":1,"n":100}]"#]);
    assert_eq!(
        Vec::from_iter(origins(&rig.kafka.read(&quarantine)).iter().map(|place| place.offset)),
        [1, 4]
    );
    assert_eq!(dead(&rig), [(3, "Rejected".into())]);
}

#[test]
fn skipped_records_are_no_evidence_that_the_sink_works() {
    let rig = Rig::new(1);
    rig.send(&rig.messages(3, 3, |_| r#"{"op":"c"}"#.into()));
    let engine = Rules::default()
        .filter(Locator::Field("op".into()), vec!["c".into()])
        .apply_to(rig.engine());
    let running = rig.start(engine, |_| async { Err(weirline::Failure::retry("down")) });
    for _ in 0..20 {
        rig.send_unchecked(&[Message::new(0, "other", r#"{"op":"d"}"#)]);
        sleep(ms(100));
    }
    assert_eq!(running.until("the skips", |status| status.skipped == 20).dead_lettered, 0);
}

#[test]
fn a_sample_file_shows_what_would_be_rejected_by_cause() {
    let rig = Rig::new(1);
    let path = rig.folder.path().join("sample.jsonl");
    let check = |text: &str| {
        std::fs::write(&path, text).unwrap();
        let mut check = rig.binary(
            &format!("check --json --sample {}", path.display()),
            "validate.fields.a.b = { type = 'integer' }\n[sink.stdout]",
        );
        (check.wait(), serde_json::from_str::<serde_json::Value>(&check.stdout()).unwrap_or_default()["sample"].take(), check.stderr())
    };
    let (code, sample, _) = check(
        "\u{feff}{\"a\":{\"b\":1}}\r\n\r\n{\"a\":{\"b\":\"x\"}}\r\n{\"a\":{\"b\":1.5}}\r\n{}",
    );
    assert_eq!((code, &sample["passed"], &sample["rejected"]), (Some(3), &1.into(), &3.into()));
    let expected = r#"{"class":"InvalidField","count":2,"examples":["line 3","line 4"],"message":"a.b: breaks the rule type: expected an integer"}"#;
    assert_eq!(sample["causes"][0], serde_json::from_str::<serde_json::Value>(expected).unwrap());
    assert_eq!(check("{\"a\":{\"b\":1}}\n").0, Some(0));
    assert_mentions(&check("[\n{}\n]").2, &["one record on each line"]);
}
