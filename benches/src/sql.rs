//! The workloads that go through rules into PostgreSQL, exactly once.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;
use hdrhistogram::Histogram;
use rdkafka::consumer::Consumer;
use rdkafka::producer::FutureRecord;
use rdkafka::{Message, Offset};
use serde_json::{Value, json};
use weirline::{Record, Screen};
use weirline_rules::{FieldRule, FieldType, Rules};
use weirline_testkit::{Kafka, Postgres, unique, wait_until};

use crate::meter::number;
use crate::start_binary;

/// The peers' table, and field rules on most of it.
pub(crate) fn fresh_table(postgres: &Postgres) -> String {
    postgres.sql(
        "postgres",
        "DROP TABLE IF EXISTS bench_payments; CREATE TABLE bench_payments (id bigint PRIMARY KEY,
         account text NOT NULL, seq bigint NOT NULL, amount numeric(18,2) NOT NULL, currency text NOT NULL,
         partner_id text NOT NULL, occurred_at timestamptz NOT NULL, note text)",
    );
    format!(
        "sink.postgres = {{ url = {:?}, table = 'bench_payments' }}\n[validate.fields]\n\
         id = {{ type = 'integer', min = 0 }}\naccount = {{ type = 'string' }}\n\
         amount = {{ type = 'decimal', min = 0, scale = 2 }}\n\
         currency = {{ type = 'string', in = ['EUR', 'USD'] }}\noccurred_at = {{ type = 'timestamp' }}",
        postgres.url("postgres")
    )
}

/// Timed from its first connection, which its first record causes, to its last commit.
pub(crate) fn land(
    binary: &Path,
    brokers: &str,
    topic: &str,
    postgres: &Postgres,
) -> anyhow::Result<Value> {
    let settings = fresh_table(postgres);
    let (mut run, _config) =
        start_binary(binary, "--until-caught-up", brokers, (topic, &unique("bench")), &settings)?;
    wait_until("its partitions", || run.stderr().contains("assigned"));
    std::thread::sleep(Duration::from_secs(1));
    let connections =
        "SELECT min(backend_start) FROM pg_stat_activity WHERE application_name = 'weirline'";
    let first_record_at = postgres.sql("postgres", connections);
    ensure!(run.wait() == Some(0), "{}", run.stderr());
    let query = format!(
        "SELECT count(*), sum(hashtext(t::text)),
         round(count(*) / extract(epoch FROM max(pg_xact_commit_timestamp(xmin)) - '{first_record_at}')) FROM bench_payments t"
    );
    let found = postgres.sql("postgres", &query);
    let [rows, checksum, rate] = found.split('|').collect::<Vec<_>>()[..] else {
        anyhow::bail!("no result")
    };
    Ok(
        json!({ "rows": rows.parse::<u64>()?, "checksum": checksum, "records_per_s": rate.parse::<f64>()? }),
    )
}

const RATE: u32 = 500;
const RECORDS: u32 = 20 * RATE;
const ONE_BAD_IN: u32 = 10;

fn payment(id: u32) -> String {
    let occurred_at =
        if id.is_multiple_of(ONE_BAD_IN) { "03/04/2026" } else { "2026-04-03T09:30:00Z" };
    format!(
        r#"{{"id":{id},"account":"a","seq":0,"amount":"1.50","currency":"EUR","partner_id":"p1","occurred_at":"{occurred_at}"}}"#
    )
}

/// Times a bad record from its intended send until a reader has its dead letter, which is more
/// than from taking it to the confirmation. The decision alone is timed on the same rules here.
pub(crate) fn isolate(binary: &Path, kafka: &Kafka, postgres: &Postgres) -> anyhow::Result<Value> {
    let (topic, group) = (unique("bench-isolation"), unique("bench"));
    kafka.create(&topic, 12, &[]);
    let (run, _config) =
        start_binary(binary, "", kafka.brokers(), (&topic, &group), &fresh_table(postgres))?;
    wait_until("its partitions", || run.stderr().contains("assigned"));
    let (reader, dead_letters) = (kafka.consumer(&unique("reader")), format!("{group}.dlq"));
    reader.assign(&kafka.partitions(&dead_letters, Offset::Beginning))?;
    let producer = kafka.producer(&[("linger.ms", "0")]);
    let rules = Rules::default().field("occurred_at", &FieldRule::of(FieldType::Timestamp))?;

    let from = Instant::now() + Duration::from_secs(2);
    let due = |id: u32| from + Duration::from_secs(id.into()) / RATE;
    let (mut whole, mut decision) = (Histogram::<u64>::new(3)?, Histogram::<u64>::new(3)?);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for id in 0..RECORDS {
                let (key, value) = (id.to_string(), payment(id));
                std::thread::sleep(due(id).saturating_duration_since(Instant::now()));
                drop(producer.send_result(FutureRecord::to(&topic).key(&key).payload(&value)));
                let (mut record, started) =
                    (Record::builder().value(value).build(), Instant::now());
                if rules.screen(&mut record).is_err() {
                    decision += started.elapsed().as_nanos() as u64;
                }
            }
        });
        let letters = reader.iter().filter_map(Result::ok).take((RECORDS / ONE_BAD_IN) as usize);
        // The first two seconds warm up.
        for id in letters
            .map(|letter| number(letter.key().unwrap_or_default()) as u32)
            .filter(|&id| id >= 2 * RATE)
        {
            whole += due(id).elapsed().as_micros() as u64;
        }
    });
    drop(run);
    [topic, dead_letters].iter().for_each(|topic| kafka.delete(topic));
    let thousandths =
        |times: &Histogram<u64>, quantile| times.value_at_quantile(quantile) as f64 / 1e3;
    Ok(
        json!({ "p50_ms": thousandths(&whole, 0.5), "p99_ms": thousandths(&whole, 0.99), "decide_p99_us": thousandths(&decision, 0.99) }),
    )
}
