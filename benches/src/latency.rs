//! Times each record from its intended send to the start of its call, at 500 a second.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, ThreadedProducer};
use serde_json::{Value, json};
use weirline_testkit::Kafka;

use crate::meter::{Meter, account, number, peak_rss_mib};
use crate::pass::{Arguments, Subject};

const RATE: usize = 500;
const WARM_UP: usize = 3 * RATE;

pub(crate) fn measure(
    arguments: &Arguments,
    runtime: &tokio::runtime::Runtime,
) -> anyhow::Result<Value> {
    let kafka = Kafka::connect(&arguments.brokers);
    kafka.create(&arguments.topic, 12, &[]);
    let count = WARM_UP + RATE * arguments.seconds as usize;
    let meter = Meter::new(count as u64);
    let started: &[OnceLock<Instant>] = Vec::leak(vec![OnceLock::new(); count]);
    let observe =
        move |value: &[u8]| _ = started[number(&value[r#"{"id":"#.len()..])].set(Instant::now());

    let intended = std::thread::scope(|scope| {
        let producer = scope.spawn(|| produce(arguments, started));
        match arguments.subject {
            Subject::Bare => arguments.poll_bare(meter, observe)?,
            _ => {
                runtime.block_on(arguments.engine().shutdown_on(meter.finished.notified()).run(
                    move |record| async move {
                        observe(record.value().unwrap_or_default());
                        meter.enter(account(record.key()), record.offset());
                        meter.leave(account(record.key()), record.offset());
                        Ok(())
                    },
                ))?
            }
        }
        producer.join().expect("the producer does not panic")
    })?;
    kafka.delete(&arguments.topic);

    let mut micros = Histogram::<u64>::new(3)?;
    for (started, intended) in started.iter().zip(intended).skip(WARM_UP) {
        micros.record((*started.wait() - intended).as_micros() as u64)?;
    }
    let millis = |quantile| micros.value_at_quantile(quantile) as f64 / 1e3;
    Ok(json!({
        "p50_ms": millis(0.5),
        "p99_ms": millis(0.99),
        "order_violations": meter.violations(),
        "peak_rss_mib": peak_rss_mib(),
    }))
}

/// Keeps to a schedule fixed in advance, so a stall counts against every record that it delays.
fn produce(arguments: &Arguments, started: &[OnceLock<Instant>]) -> anyhow::Result<Vec<Instant>> {
    let producer: ThreadedProducer<DefaultProducerContext> = rdkafka::ClientConfig::new()
        .set("bootstrap.servers", &arguments.brokers)
        .set("enable.idempotence", "true")
        .set("linger.ms", "0")
        .create()?;
    let mut intended = Vec::new();
    let mut from = Instant::now();
    for id in 0..started.len() {
        let (key, value) = (
            format!("acct-{}", id * 7919 % 10_000),
            format!(r#"{{"id":{id},"note":"{:180}"}}"#, ""),
        );
        let due = from + Duration::from_secs(id as u64) / RATE as u32;
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        producer
            .send(BaseRecord::to(&arguments.topic).key(&key).payload(&value))
            .map_err(|(error, _)| error)?;
        intended.push(due);
        if id == 0 {
            from = *started[0].wait();
        }
    }
    started[started.len() - 1].wait();
    Ok(intended)
}
