//! What transactions and held keys cost.

use anyhow::ensure;
use serde_json::{Value, json};
use weirline::{DeadLetterPolicy, Engine, Failure, Record};
use weirline_testkit::{Kafka, Message, unique};

use crate::meter::{Meter, account};
use crate::time_binary;

const HELD_KEYS: usize = 100_000;

/// Copies a topic with the Kafka sink, and gives the seconds that it took.
pub(crate) fn copy(kafka: &Kafka, [from, to]: [&str; 2], delivery: &str) -> anyhow::Result<f64> {
    let settings = format!("sink.kafka = {{ topic = {to:?}, delivery = {delivery:?} }}");
    time_binary(kafka.brokers(), from, &settings)
}

pub(crate) fn forward(
    kafka: &Kafka,
    (topic, count): (&str, u64),
    delivery: &str,
) -> anyhow::Result<Value> {
    let target = unique("bench-copy");
    kafka.create(&target, 12, &[]);
    let seconds = copy(kafka, [topic, &target], delivery)?;
    ensure!(kafka.ends(&target).iter().sum::<i64>() as u64 >= count, "not all were copied");
    kafka.delete(&target);
    Ok(json!({ "records_per_s": (count as f64 / seconds).round() }))
}

/// Makes `topic`, whose first records have keys of their own, for a pass to reject or not.
pub(crate) fn begin_with_strangers(kafka: &Kafka, topic: &str) {
    kafka.create(topic, 12, &[]);
    let stranger = |n: usize| Message::new(n as i32 % 12, format!("held-{n}"), "{}");
    Kafka::produce(&kafka.producer(&[]), topic, &Vec::from_iter((0..HELD_KEYS).map(stranger)));
}

/// One run holds the strangers' keys, if it `rejects` them, and stops before the payments. The next
/// loads the holds, and is timed over the payments.
pub(crate) async fn drain_past_holds(
    brokers: &str,
    topic: &str,
    count: u64,
    rejects: bool,
) -> anyhow::Result<Value> {
    let (group, meter) = (unique("bench"), Meter::new(count));
    let engine = || {
        let engine = Engine::builder(brokers, &group).topic(topic).concurrency(1000);
        engine.dead_letter_policy(DeadLetterPolicy::HoldKey).dead_letter_burst(HELD_KEYS as u64)
    };
    let first = engine();
    let handle = first.handle();
    let running = tokio::spawn(first.run(move |record: Record| async move {
        match record.key().is_some_and(|key| key.starts_with(b"held-")) {
            true if rejects => Err(Failure::reject("a stranger")),
            true => Ok(()),
            false => Err(Failure::unavailable("not in this run")),
        }
    }));
    let settled = |status: weirline::Status| status.applied + status.dead_lettered;
    while settled(handle.status()) < HELD_KEYS as u64 && !running.is_finished() {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    handle.stop();
    running.await??;

    let second = engine().shutdown_on(meter.finished.notified());
    let handle = second.handle();
    let held_keys = std::sync::Arc::new(std::sync::OnceLock::new());
    let counted = held_keys.clone();
    second
        .run(move |record: Record| {
            counted.get_or_init(|| {
                handle.status().partitions.iter().map(|it| it.held_keys).sum::<usize>()
            });
            meter.enter(account(record.key()), record.offset());
            meter.leave(account(record.key()), record.offset());
            std::future::ready(Ok(()))
        })
        .await?;
    ensure!(
        held_keys.get() == Some(&if rejects { HELD_KEYS } else { 0 }),
        "{held_keys:?} keys were held"
    );
    Ok(meter.result())
}
