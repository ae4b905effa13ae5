//! What a dead letter holds, and a way out for anything that the source accepted.

use std::sync::mpsc;

use weirline::{Engine, Error, Failure, Payload, Record, Tombstones};
use weirline_testkit::{Kafka, Message, unique};

use crate::rig::*;

async fn reject_all(_: Record) -> Result<(), Failure> {
    Err(Failure::reject("no such account").class("UnknownAccount"))
}

#[test]
fn a_dead_letter_keeps_the_record_and_says_who_failed_where_and_why() {
    let rig = Rig::new(2);
    let original = Message::new(1, b"\xff\x00key", b"\x00\xfe\xffjunk")
        .with_header("twice", Some(b"1"))
        .with_header("null", None)
        .with_header("twice", Some(b""))
        .with_header("x-partner-id", Some(b"p7"))
        .with_header(
            "traceparent",
            Some(b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
        );
    rig.send(&[original.clone().with_header("x-original-offset", Some(b"999"))]);
    let running = rig.start(rig.engine().handler_version("2027.1"), reject_all);

    let letter = &rig.finish()[0];
    running.stop();
    assert_eq!((&letter.message.key, &letter.message.value), (&original.key, &original.value));
    assert_eq!(letter.message.headers[..5], original.headers);
    let produced_at = rig.kafka.read(&rig.topic)[0].timestamp.unwrap();
    let id = format!("{}:{}:1:0:{produced_at}:0", rig.group, rig.topic);
    for (name, value) in [
        ("x-error-class", "UnknownAccount"),
        ("x-exception-message", "no such account"),
        ("x-original-topic", &rig.topic),
        ("x-original-partition", "1"),
        ("x-original-offset", "0"),
        ("x-original-timestamp", &produced_at.to_string()),
        ("x-partner-id", "p7"),
        ("x-trace-id", "0af7651916cd43dd8448eb211c80319c"),
        ("x-consumer-group", &rig.group),
        ("x-handler-version", "2027.1"),
        ("x-attempts", "1"),
        ("x-replay-count", "0"),
        ("x-dead-letter-id", &id),
        ("x-dead-letter-version", "1"),
        ("x-source-x-original-offset", "999"),
    ] {
        assert_eq!(letter.header(name), Some(value), "{name}");
        assert_eq!(
            letter.message.headers.iter().filter(|(found, _)| found == name).count(),
            1,
            "{name}"
        );
    }
    assert!(
        letter.header("x-failed-at").unwrap().ends_with('Z')
            && letter.timestamp >= Some(produced_at)
    );
    assert_eq!((letter.header("x-payload"), letter.header("x-outcome")), (None, None));
    assert_eq!(rig.kafka.setting(&rig.dead_letter_topic, "retention.ms").as_deref(), Some("-1"));
}

#[test]
fn a_reference_carries_nothing_of_the_record_but_its_position() {
    let rig = Rig::new(1);
    rig.send(&[Message::new(0, "secret", "secret").with_header("card", Some(b"secret"))]);
    let running = rig.start(rig.engine().dead_letter_payload(Payload::Reference), reject_all);

    let letter = &rig.finish()[0];
    assert_eq!((&letter.message.key, &letter.message.value), (&None, &None));
    assert_eq!((letter.header("x-payload"), letter.header("card")), (Some("reference"), None));
    running.stop();
}

#[test]
fn a_record_that_its_headers_push_over_the_limit_becomes_a_reference_and_its_neighbours_do_not() {
    let limit = [("max.message.bytes", "20000")];
    let rig = Rig::on(Kafka::shared(), 12, &limit);
    rig.kafka.create(&rig.dead_letter_topic, 1, &limit);
    rig.send(&[Message::new(0, "value", vec![7; 19_850])]);
    rig.send(&[Message::new(1, "", "").with_header("header", Some(&[7; 19_850]))]);
    for partition in 2..12 {
        rig.send(&[Message::new(partition, "fits", vec![7; 15_000])]);
    }
    let running = rig.start(rig.engine(), reject_all);

    let letters = rig.finish();
    assert_eq!(letters.len(), 12);
    for letter in letters {
        let (key, size) =
            (letter.message.key.as_deref(), letter.message.value.as_ref().map(Vec::len));
        let expected = match letter.origin().partition {
            0 => (Some(&b"value"[..]), None, Some("reference")),
            1 => (None, None, Some("reference")),
            _ => (Some(&b"fits"[..]), Some(15_000), None),
        };
        assert_eq!((key, size, letter.header("x-payload")), expected);
    }
    running.stop();
}

#[test]
fn a_topic_that_the_engine_creates_has_room_for_the_sources_largest_record() {
    let rig = Rig::on(Kafka::shared(), 1, &[("max.message.bytes", "3000000")]);
    rig.send(&[Message::new(0, "k", vec![7; 2_999_850])]);
    let running = rig.start(rig.engine(), reject_all);
    assert_eq!(rig.finish()[0].message.value.as_ref().map(Vec::len), Some(2_999_850));
    running.stop();
}

#[test]
fn a_topic_that_is_compacted_or_cannot_be_created_is_refused_at_the_start() {
    let rig = Rig::new(1);
    rig.send_good(1, 1);
    let refusal = |topic: &str| match rig
        .start(rig.engine().dead_letter_topic(topic), reject_all)
        .outcome()
    {
        Err(error @ Error::DeadLetterTopic { .. }) => error.to_string(),
        other => panic!("{other:?}"),
    };
    rig.kafka.create(&rig.dead_letter_topic, 1, &[("cleanup.policy", "compact,delete")]);
    assert_mentions(&refusal(&rig.dead_letter_topic), &[&rig.dead_letter_topic, "is compacted"]);
    // Kafka refuses a name that differs from another only in '.' and '_'.
    assert_mentions(&refusal(&rig.dead_letter_topic.replace('.', "_")), &["cannot be created"]);
    assert_eq!(rig.committed(), [-1]);
}

#[test]
fn header_names_of_any_bytes_reach_the_handler_and_the_dead_letter_unchanged() {
    let rig = Rig::new(1);
    let names: [&[u8]; 4] = [b"\xff\xfe", b"a\0b", b"", b"a\0c"];
    let mut headers = rdkafka::message::OwnedHeaders::new();
    for name in names {
        #[allow(unsafe_code)]
        // SAFETY: the wrapper takes only a `str`, and does nothing with it but copy its bytes.
        let key = unsafe { str::from_utf8_unchecked(name) };
        headers = headers.insert(rdkafka::message::Header { key, value: None::<&str> });
    }
    let record = rdkafka::producer::FutureRecord::<(), ()>::to(&rig.topic).headers(headers);
    pollster::block_on(rig.producer.send_result(record).unwrap()).unwrap().unwrap();

    // The wrapper cannot read such names, so the engine reads its own dead letter.
    for (topic, group) in
        [(&rig.topic, rig.group.clone()), (&rig.dead_letter_topic, unique("reader"))]
    {
        let (seen, records) = mpsc::channel();
        let engine = Engine::builder(rig.kafka.brokers(), group).topic(topic).until_caught_up();
        let handler = move |record: Record| {
            seen.send(record.clone()).unwrap();
            reject_all(record)
        };
        Running::start(engine, |engine| engine.run(handler)).outcome().unwrap();
        let record = records.recv().unwrap();
        let found: Vec<_> =
            record.headers().take(4).map(|header| (header.name, header.value)).collect();
        assert_eq!(found, names.map(|name| (name, None)));
    }
}

#[test]
fn a_tombstone_an_empty_value_and_json_null_are_three_things() {
    let values = [None, Some(&b""[..]), Some(b"null")];
    for (policy, delivered, skipped, dead) in [
        (Tombstones::Deliver, &values[..], 0, 0),
        (Tombstones::Skip, &values[1..], 1, 0),
        (Tombstones::Reject, &values[1..], 0, 1),
    ] {
        let rig = Rig::new(1);
        rig.send_unchecked(
            &values.map(|value| Message { value: value.map(Vec::from), ..Message::default() }),
        );
        let (seen, records) = mpsc::channel();
        let handler = move |batch: Vec<Record>| {
            batch.into_iter().try_for_each(|record| seen.send(record)).map_err(Failure::fatal)
        };
        let engine = rig.engine().tombstones(policy).ordering(weirline::Ordering::Partition);
        let running = Running::start(engine, |engine| engine.run_blocking_batch(handler));

        rig.wait_until_drained();
        let (status, records) = (running.stop(), Vec::from_iter(records.try_iter()));
        assert_eq!(Vec::from_iter(records.iter().map(Record::value)), delivered);
        assert!(records.iter().all(|record| record.key().is_none()));
        assert_eq!((status.skipped, status.dead_lettered), (skipped, dead));
        assert!(
            rig.dead_letters().iter().all(
                |letter| letter.message.value.is_none() && letter.header("x-payload").is_none()
            )
        );
    }
}

#[test]
fn a_record_that_makes_a_screen_panic_wherever_it_is_read_fails_alone() {
    struct Brittle;
    impl weirline::Screen for Brittle {
        fn screen(
            &self,
            record: &mut weirline::Record,
        ) -> Result<weirline::Screening, weirline::Failure> {
            self.partner(record);
            Ok(weirline::Screening::Pass)
        }

        fn partner(&self, record: &weirline::Record) -> Option<String> {
            assert!(!is(record, "bad"));
            None
        }
    }
    let rig = Rig::new(1);
    let nested = "x-source-".repeat(7000) + "x-attempts";
    rig.send(&[
        Message::new(0, "key", "bad").with_header(&nested, None),
        Message::new(0, "key", "good"),
    ]);
    let _running = rig.start(rig.engine().screen(Brittle), reject_bad);
    assert_eq!(rig.finish().len(), 1);
}
