//! Taking a group over from real Spring Kafka while records arrive, and handing it back.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use weirline::Record;
use weirline_testkit::{Process, java_program, wait_until};

use crate::foreign_letters::LIBRARIES;
use crate::rig::*;

#[test]
fn spring_hands_over_and_takes_back_one_after_the_other_or_side_by_side() {
    let (rig, handled) = (Rig::new(4), Arc::new(Mutex::new(Vec::new())));
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("foreign/Incumbent.java");
    let mut java = java_program(&source, &LIBRARIES, rig.folder.path());
    java.args([rig.kafka.brokers(), &rig.topic, &rig.group]);
    let ours = |assignor| {
        let (engine, handled) = (
            rig.engine().consumer_property("partition.assignment.strategy", assignor),
            handled.clone(),
        );
        rig.start(engine, move |record: Record| {
            handled.lock().push(format!("{} {}", record.partition(), record.offset()));
            async { Ok(()) }
        })
    };
    let send_until = |what, done: &dyn Fn() -> bool| {
        wait_until(what, || !rig.send_good(20, 20).is_empty() && done());
        rig.send_good(200, 20);
    };
    let lines = |spring: &Process| spring.stdout().lines().count();
    let stop = |mut spring: Process| {
        spring.signal("TERM");
        spring.wait();
        handled.lock().extend(spring.stdout().lines().map(String::from));
    };

    let spring = Process::start(&mut java);
    send_until("Spring", &|| lines(&spring) > 100);
    stop(spring);
    let alone = ours("cooperative-sticky");
    send_until("the take-over", &|| alone.handle.status().applied > 100);
    alone.stop();
    let spring = Process::start(&mut java);
    send_until("the hand-back", &|| lines(&spring) > 100);

    let beside = ours("range");
    send_until("its share", &|| beside.handle.status().applied > 100);
    assert_eq!(beside.handle.status().partitions.len(), 2);
    stop(spring);
    send_until("the whole topic", &|| beside.handle.status().partitions.len() == 4);
    let spring = Process::start(&mut java);
    send_until("Spring's share", &|| lines(&spring) > 100);
    beside.stop();
    rig.wait_until_drained();
    stop(spring);

    let mut counts = BTreeMap::<_, u32>::new();
    handled.lock().drain(..).for_each(|place| *counts.entry(place).or_default() += 1);
    let sent: i64 = rig.kafka.ends(&rig.topic).iter().sum();
    // Side by side, delivery is at least once.
    assert_eq!(counts.len() as i64, sent, "the most repeats: {:?}", counts.values().max());
}
