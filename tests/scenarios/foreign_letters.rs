//! Dead letters that real Spring Kafka and real Kafka Connect have written.

use std::path::Path;

use serde_json::json;
use weirline_testkit::{Kafka, Message, Place, Process, java_program, wait_until};

use crate::review_rig::*;
use crate::rig::*;
use crate::sql_rig::*;

pub(crate) const LIBRARIES: [&str; 3] = [
    "org.apache.kafka:kafka-clients:4.4.0",
    "org.apache.kafka:connect-runtime:4.4.0",
    "org.springframework.kafka:spring-kafka:4.2.1",
];

#[test]
fn a_team_brings_its_piles_from_spring_and_connect_and_replays_them_into_the_group_that_took_over()
{
    let mut rig = Rig::new(2);
    let piles = ["dlt", "errors"].map(|name| format!("{}-{name}", rig.topic));
    piles.iter().for_each(|pile| rig.kafka.create(pile, 1, &[]));
    let bad = Message::new(1, "acct-7", "{n: 7").with_header("x-partner-id", Some(b"acme"));
    rig.send_unchecked(&[Message::new(1, "acct-1", r#"{"n":1}"#), bad]);
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("foreign/Piles.java");
    let mut java = java_program(&source, &LIBRARIES, rig.folder.path());
    let mut frameworks = Process::start(
        java.args([rig.kafka.brokers(), &rig.topic]).arg(rig.folder.path().join("offsets")),
    );
    wait_until("their dead letters", || {
        assert!(frameworks.exit_status().is_none());
        piles.iter().all(|pile| rig.kafka.ends(pile) == [1])
    });
    drop(frameworks);
    Kafka::produce(&rig.producer, &piles[1], &[Message::new(0, "", "with no headers")]);

    for (pile, class) in piles.iter().zip(["UncheckedIOException", "DataException"]) {
        let database = Database::postgres("CREATE TABLE t (n bigint)");
        rig.change_group();
        let desk = Desk::new(&rig, &database, &format!("recovery.topics = [{pile:?}]"), "");
        // The group takes over where the old consumer stopped.
        Kafka::set_commit(&rig.onlooker, &Place::new(&rig.topic, 1, 2), "");
        desk.catch_up();
        let letter = desk.json("dlq show 1");
        let fields = [
            "error_class",
            "original_topic",
            "original_partition",
            "original_offset",
            "key",
            "payload",
            "partner_id",
            "headers",
        ];
        let headers = json!([{ "name": "x-partner-id", "value": "acme" }]);
        assert_eq!(
            json!(fields.map(|name| &letter[name])),
            json!([class, rig.topic, 1, 1, "acct-7", "{n: 7", "acme", headers])
        );
        assert_eq!(letter["original_timestamp"].as_i64(), rig.kafka.read(&rig.topic)[1].timestamp);
        assert_ne!(letter["error_message"], "");

        desk.edit(1, r#"{"n":7}"#);
        desk.expect(0, "dlq replay 1 --yes");
        desk.catch_up();
        assert_eq!(
            (&*database.sql("SELECT n FROM t"), &desk.json("dlq show 1")["state"]),
            ("7", &json!("RESOLVED"))
        );
        if class == "DataException" {
            assert_eq!(desk.json("dlq show 2")["error_class"], "UnknownOrigin");
            assert_mentions(&desk.expect(1, "dlq replay 2 --yes"), &["does not read their topic"]);
        }
    }
}
