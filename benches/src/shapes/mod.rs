//! Inputs and uses that nothing was tuned to, each against the slower of the bare client and the
//! bare sink on the same data.

mod cases;
mod data;
mod tables;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tempfile::TempDir;
use weirline_testkit::{Cluster, ClusterOptions, HttpServer, Kafka, Postgres, unique};

use self::cases::{CASES, FILES, Way};
use self::data::Data;
use crate::compare::execute;
use crate::{policies, time_binary};

const DISTANCE: Duration = Duration::from_millis(20);
const DEAD_LETTER_HEADERS: usize = 13;
const LEAST_SHARE: f64 = 0.5;

/// A filled topic, which is deleted when it is dropped.
struct Topic {
    kafka: Kafka,
    data: Data,
    name: String,
    producer_rate: f64,
}

impl Topic {
    fn filled(kafka: &Kafka, data: Data) -> anyhow::Result<Self> {
        let (name, producer_rate) = data.fill(kafka)?;
        Ok(Self { kafka: kafka.clone(), data, name, producer_rate })
    }

    fn pass(&self, subject: &str) -> anyhow::Result<f64> {
        let (brokers, Self { name, data, .. }) = (self.kafka.brokers(), self);
        let result = execute(
            "pass",
            &format!("run {subject} --brokers {brokers} --topic {name} --count {}", data.records),
        )?;
        ensure!(result["order_violations"] == 0, "order was broken");
        result["records_per_s"].as_f64().context("no rate")
    }

    /// Weirline's rate, and the limit.
    fn time(&self, way: Way, postgres: &Postgres, folder: &TempDir) -> anyhow::Result<[f64; 2]> {
        let (brokers, topic, client) = (self.kafka.brokers(), &*self.name, self.pass("bare")?);
        let rate = |seconds: f64| self.data.records as f64 / seconds;
        let [ours, sink] = match way {
            Way::Library(subject) => [self.pass(subject)?, client],
            Way::Distant => [self.pass("weirline")?, client],
            Way::Rejecting => {
                let letters = Data {
                    records: self.data.records / 5,
                    headers: DEAD_LETTER_HEADERS,
                    ..self.data
                };
                let bare = Self::filled(&self.kafka, letters)?.producer_rate;
                [self.pass("weirline --reject-one-in 5")?, 5.0 * bare]
            }
            Way::Binary(settings) => {
                let sink =
                    if settings.starts_with("sink") { "" } else { "sink.stdout.body = 'value'\n" };
                let settings = settings.replace("FOLDER", &folder.path().to_string_lossy());
                // The first to write pays for fresh memory, which in a virtual machine is dear.
                let bare = self.data.write_to_file().and_then(|_| self.data.write_to_file())?;
                [time_binary(brokers, topic, &format!("{sink}{settings}"))?, bare].map(rate)
            }
            Way::Http => {
                let arrivals = Arc::new(Mutex::new(Vec::new()));
                let noted = arrivals.clone();
                let server = HttpServer::start(move |_| {
                    noted.lock().push(Instant::now());
                    async { 204 }
                });
                let first_to_last = || {
                    let all = std::mem::take(&mut *arrivals.lock());
                    rate((all[all.len() - 1] - all[0]).as_secs_f64())
                };
                let settings =
                    format!("sink.http.url = {:?}\nbatch.max_records = 100", server.url());
                let (url, posts) = (server.url(), self.data.records / 100);
                let bare = format!("post bare --url {url} --count {posts} --batch 100");
                let bare = execute("pass", &bare).map(|_| first_to_last())?;
                [time_binary(brokers, topic, &settings).map(|_| first_to_last())?, bare]
            }
            Way::Kafka(delivery) => {
                let target =
                    Self { name: unique("bench-copy"), kafka: self.kafka.clone(), ..*self };
                self.kafka.create(&target.name, 12, &[]);
                [
                    rate(policies::copy(&self.kafka, [topic, &target.name], delivery)?),
                    self.producer_rate,
                ]
            }
            Way::Postgres(options) => {
                tables::postgres(brokers, topic, &self.data, postgres, (options, ""))?.map(rate)
            }
            Way::PickyPostgres => {
                let picky = ("", ", CHECK (amount <= 9900)");
                tables::postgres(brokers, topic, &self.data, postgres, picky)?.map(rate)
            }
            Way::Sqlite => tables::sqlite(brokers, topic, folder.path())?.map(rate),
        };
        Ok([ours, sink.min(client)])
    }
}

impl Drop for Topic {
    fn drop(&mut self) {
        self.kafka.delete(&self.name);
    }
}

pub(crate) fn compare(
    kafka: &Kafka,
    postgres: &Postgres,
    wanted: &str,
    rounds: usize,
) -> anyhow::Result<()> {
    let folder = TempDir::new()?;
    FILES.iter().try_for_each(|(name, text)| std::fs::write(folder.path().join(name), text))?;
    println!("| Shape | Records a second | Limit | Share (least to most) |\n|---|--:|--:|--:|");
    let cases = Vec::from_iter(
        CASES.iter().filter(|(name, ..)| wanted.split('|').any(|part| name.contains(part))),
    );
    let is_distant = |way: Way| matches!(way, Way::Distant);
    for alike in cases.chunk_by(|a, b| a.1 == b.1 && !is_distant(b.2)) {
        let far = is_distant(alike[0].2).then(|| {
            Cluster::start(ClusterOptions {
                proxied: true,
                fast: true,
                ..ClusterOptions::default()
            })
        });
        let topic =
            Topic::filled(&far.as_ref().map_or(kafka.clone(), Cluster::client), alike[0].1)?;
        far.iter().for_each(|cluster| cluster.proxy(0).delay(DISTANCE));
        for &&(name, _, way) in alike {
            let times = (0..rounds)
                .map(|_| topic.time(way, postgres, &folder))
                .collect::<Result<Vec<_>, _>>()?;
            let spread = |figure: fn(&[f64; 2]) -> f64| {
                let mut all = Vec::from_iter(times.iter().map(figure));
                all.sort_by(f64::total_cmp);
                [all[0], all[rounds / 2], all[rounds - 1]]
            };
            let (ours, limit, [least, share, most]) =
                (spread(|it| it[0])[1], spread(|it| it[1])[1], spread(|it| it[0] / it[1]));
            let verdict = if share < LEAST_SHARE { " UNDER HALF" } else { "" };
            println!(
                "| {name} | {ours:.0} | {limit:.0} | {share:.2} ({least:.2} to {most:.2}){verdict} |"
            );
        }
    }
    Ok(())
}
