//! The Kafka sink keeps keys, headers and key order, and partitions as Java does.

use weirline_testkit::{Message, unique};

use crate::rig::*;
use crate::sql_rig::dead_offsets;

#[test]
fn records_are_copied_in_key_order_and_one_that_is_too_large_fails_alone() {
    ["at_least_once", "exactly_once"].into_iter().for_each(copy);
}

fn copy(delivery: &str) {
    let (rig, target) = (Rig::new(1), unique("clean"));
    let settings = format!("sink.kafka = {{ topic = '{target}', delivery = '{delivery}' }}");
    assert_eq!(rig.binary("run", &settings).wait(), Some(1));
    rig.kafka.create(&target, 10, &[("max.message.bytes", "10000")]);

    // Java's own tests give these keys the murmur2 hashes -973932308, -790332482 and 479470107.
    let keys = [("21", 0), ("foobar", 6), ("abc", 7)];
    let one = |n: usize| {
        Message::new(0, keys[n % 3].0, format!("[{n}, 0.10, 1e400]"))
            .with_header("h", None)
            .with_header("h", Some(b"\xff"))
    };
    let mut messages = Vec::from_iter((0..300).map(one));
    messages[100].value = Some(vec![0; 20_000]);
    messages[200].value = None;
    rig.send_unchecked(&messages);
    assert_eq!(rig.binary("run --until-caught-up", &settings).wait(), Some(0));

    messages.remove(100);
    let copies = rig.kafka.read(&target);
    for (key, partition) in keys {
        let has_key = |message: &Message| message.key.as_deref() == Some(key.as_bytes());
        let expected = messages
            .iter()
            .filter(|message| has_key(message))
            .map(|message| Message { partition, ..message.clone() });
        assert_eq!(
            Vec::from_iter(copies.iter().map(|copy| copy.message.clone()).filter(has_key)),
            Vec::from_iter(expected)
        );
    }
    assert_eq!(dead_offsets(&rig), [100]);
}
