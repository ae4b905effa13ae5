//! The status, and what the Kafka clients count, in Prometheus' text format.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prometheus::TextEncoder;
use prometheus::proto::{
    Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType, Quantile, Summary,
};
use rdkafka::Statistics;
use rdkafka::statistics::Window;

use super::{PartitionStatus, Status};
use crate::engine::shared::Shared;
use crate::kafka::context::CONSUMER;
use crate::kafka::watch::Copies;
use crate::time::now_ms;

type Labels = Vec<(&'static str, String)>;

struct Page<'a> {
    status: &'a Status,
    families: Vec<MetricFamily>,
}

impl Page<'_> {
    fn metric(&self, labels: Labels) -> Metric {
        let common = [
            ("group", self.status.group.clone()),
            ("owner", self.status.owner.clone().unwrap_or_default()),
        ];
        let pair = |(name, value): (&str, String)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value);
            pair
        };
        Metric::from_label(common.into_iter().chain(labels).map(pair).collect())
    }

    fn family(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        let mut family = MetricFamily::default();
        family.set_name(format!("weirline_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics);
        self.families.extend((!family.get_metric().is_empty()).then_some(family));
    }

    /// A name that ends in `_total` is a counter's.
    fn add(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) {
        let sample = |(labels, value)| {
            let (mut metric, mut counter, mut gauge) =
                (self.metric(labels), Counter::default(), Gauge::default());
            counter.set_value(value);
            gauge.set_value(value);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            metric
        };
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        self.family(name, help, kind, samples.into_iter().map(sample).collect());
    }

    fn one(&mut self, name: &str, help: &str, value: impl Into<Option<f64>>) {
        self.add(name, help, value.into().map(|value| (Vec::new(), value)));
    }

    fn each<V: Into<Option<f64>>>(
        &mut self,
        name: &str,
        help: &str,
        value: impl Fn(&PartitionStatus) -> V,
    ) {
        self.add(
            name,
            help,
            self.status.partitions.iter().filter_map(|it| Some((place(it), value(it).into()?))),
        );
    }
}

fn place(partition: &PartitionStatus) -> Labels {
    vec![("topic", partition.topic.clone()), ("partition", partition.partition.to_string())]
}

fn count(counter: &AtomicU64) -> f64 {
    counter.load(Relaxed) as f64
}

fn p99_seconds(window: &Option<Window>) -> Option<f64> {
    window.as_ref().filter(|window| window.cnt > 0).map(|window| window.p99 as f64 / 1e6)
}

pub(crate) fn exposition(shared: &Shared) -> String {
    let (status, reports) =
        (Status::of(shared), shared.settings.telemetry.statistics.lock().clone());
    let parsed = reports
        .into_iter()
        .filter_map(|(role, json)| Some((role, serde_json::from_slice(&json).ok()?)));
    let (clients, mut page) =
        (Vec::from_iter(parsed), Page { status: &status, families: Vec::new() });
    producers(&mut page, shared, &clients);
    brokers(&mut page, shared, &clients);
    consumer(&mut page, shared);
    sink(&mut page);
    TextEncoder::new()
        .encode_to_string(&page.families)
        .expect("every family has a name and a sample")
}

fn producers(page: &mut Page<'_>, shared: &Shared, clients: &[(&str, Statistics)]) {
    let (settings, own) = (&shared.settings, clients.iter().filter(|(role, _)| *role != CONSUMER));
    page.each(
        "producer_records_per_second",
        "Offsets added to the log, over the last 10 s.",
        |it| (!it.is_private).then_some(it.flow.arrivals_per_second),
    );
    page.each("producer_silence_seconds", "Time since the last record arrived.", |it| {
        it.flow.silent_seconds.filter(|_| !it.is_private)
    });
    page.one(
        "producer_errors_total",
        "Records that Weirline's own producers failed to store.",
        count(&settings.telemetry.failed_sends),
    );
    let by_client: u64 = own
        .clone()
        .flat_map(|(_, client)| client.brokers.values())
        .map(|broker| broker.txretries)
        .sum();
    page.one(
        "producer_retries_total",
        "Sends and requests that they repeated.",
        count(&settings.telemetry.repeated_sends) + by_client as f64,
    );
    let worst = |figure: fn(&Statistics) -> Vec<f64>| {
        own.clone().map(move |(role, client)| {
            (vec![("client", role.to_string())], figure(client).into_iter().fold(0.0, f64::max))
        })
    };
    let bytes =
        worst(|client| client.topics.values().map(|topic| topic.batchsize.avg as f64).collect());
    page.add("producer_batch_bytes", "The mean size of their batches, over the last 5 s.", bytes);
    let latency = worst(|client| {
        let stages =
            client.brokers.values().map(|it| [&it.int_latency, &it.outbuf_latency, &it.rtt]);
        stages.map(|stages| stages.into_iter().filter_map(p99_seconds).sum()).collect()
    });
    page.add(
        "producer_latency_seconds",
        "The p99 of their queueing plus that of the round trip, at the slowest broker.",
        latency,
    );
}

fn brokers(page: &mut Page<'_>, shared: &Shared, clients: &[(&str, Statistics)]) {
    page.one(
        "broker_reachable",
        "1 unless no broker has answered for 10 s.",
        f64::from(!page.status.brokers.lost),
    );
    page.each("broker_in_sync_replicas", "Copies that are in sync.", |it| {
        it.in_sync_replicas.map(|copies| copies as f64)
    });
    let survey = shared.survey.lock().clone();
    let by_topic = |counts: fn(&Copies) -> bool| {
        let mut topics = BTreeMap::<&str, f64>::new();
        survey.copies.iter().for_each(|(name, copies)| {
            *topics.entry(&name.topic).or_default() += f64::from(counts(copies))
        });
        topics.into_iter().map(|(topic, count)| (vec![("topic", topic.into())], count))
    };
    page.add(
        "broker_under_replicated_partitions",
        "Partitions with a copy that is not in sync.",
        by_topic(|it| it.in_sync < it.all),
    );
    page.add(
        "broker_offline_partitions",
        "Partitions with no leader.",
        by_topic(|it| !it.has_leader),
    );
    let known = clients.iter().flat_map(|(role, client)| {
        let learned = client.brokers.values().filter(|broker| broker.source == "learned");
        learned.map(move |broker| {
            (vec![("client", role.to_string()), ("broker", broker.nodeid.to_string())], broker)
        })
    });
    let errors = known
        .clone()
        .map(|(labels, it)| (labels, (it.txerrs + it.rxerrs + it.req_timeouts) as f64));
    page.add(
        "broker_request_errors_total",
        "Requests that could not be sent, read or answered in time.",
        errors,
    );
    let trips = known.filter_map(|(labels, broker)| Some((labels, p99_seconds(&broker.rtt)?)));
    page.add(
        "broker_round_trip_seconds",
        "The p99 of a request. A consumer's includes waiting for records.",
        trips,
    );
}

fn consumer(page: &mut Page<'_>, shared: &Shared) {
    let (status, telemetry) = (page.status, &shared.settings.telemetry);
    page.one("consumer_ready", "1 if it is ready.", f64::from(status.not_ready.is_none()));
    let states = status
        .partitions
        .iter()
        .map(|it| ([place(it), vec![("state", it.state.to_string())]].concat(), 1.0));
    page.add("consumer_state", "1, with the partition's state as a label.", states);
    page.each("consumer_lag_records", "Offsets between the commit and the end.", |it| {
        it.lag as f64
    });
    page.each("consumer_lag_seconds", "The age of the oldest record that is not settled.", |it| {
        it.flow.lag_seconds
    });
    page.each("consumer_blocked_seconds", "How long one record has held the commit back.", |it| {
        it.blocked_by.as_ref().map_or(0.0, |by| by.seconds)
    });
    page.each("consumer_paused", "1 if fetching is paused.", |it| f64::from(it.paused));
    let (flow, sum) = (status.flow, |of: fn(&PartitionStatus) -> usize| {
        status.partitions.iter().map(of).sum::<usize>() as f64
    });
    page.one(
        "consumer_catch_up_seconds",
        "Time until there is no lag: +Inf if never.",
        flow.catch_up_seconds.unwrap_or(f64::INFINITY),
    );
    page.one(
        "consumer_retention_left_seconds",
        "Time until retention may delete an unsettled record: +Inf if none is at risk.",
        flow.retention_left_seconds.unwrap_or(f64::INFINITY),
    );
    page.one(
        "consumer_commits_total",
        "Commits that the broker confirmed.",
        count(&telemetry.commits),
    );
    page.one(
        "consumer_commit_errors_total",
        "Commits and transactions that failed.",
        count(&telemetry.failed_commits),
    );
    page.one("consumer_rebalances_total", "Rebalances since it joined.", status.rebalances as f64);
    page.one(
        "consumer_members",
        "Members of the group.",
        status.members.map(|members| members as f64),
    );
    page.one(
        "consumer_poll_gap_seconds",
        "The longest time between polls in the last 30 s.",
        status.poll_gap_seconds,
    );
    page.one(
        "consumer_pauses_total",
        "Times that a partition was paused for want of room, for standing still, or by an operator.",
        count(&telemetry.pauses),
    );
    page.one(
        "consumer_memory_bytes",
        "Bytes of records held, without the client's prefetch.",
        status.memory_bytes as f64,
    );
    page.one(
        "consumer_memory_limit_bytes",
        "The budget, with the client's prefetch.",
        shared.settings.memory as f64,
    );
    page.one(
        "consumer_retries_total",
        "Calls for records that had failed before.",
        status.retries as f64,
    );
    page.one("consumer_retrying_records", "Records that are backing off.", sum(|it| it.retrying));
    page.one(
        "consumer_postponed_total",
        "Records handed to a retry topic.",
        status.postponed as f64,
    );
    page.one(
        "consumer_held_keys",
        "Keys that are held behind a dead letter.",
        sum(|it| it.held_keys),
    );
    page.one("consumer_skipped_total", "Records passed over by a rule.", status.skipped as f64);
    page.one(
        "consumer_dead_lettered_total",
        "Dead letters of every class.",
        status.dead_lettered as f64,
    );
    let causes = telemetry.dead_letters.lock().clone().into_iter();
    let causes = causes.map(|([class, partner], count)| {
        (vec![("class", class), ("partner", partner)], count as f64)
    });
    page.add(
        "consumer_dead_letters_total",
        "Dead letters by their first 500 pairs of class and partner.",
        causes,
    );
}

fn sink(page: &mut Page<'_>) {
    let Status {
        in_flight,
        concurrency,
        applied,
        failed_calls,
        since_applied_seconds,
        latency,
        ..
    } = *page.status;
    page.one("sink_in_flight", "Calls in flight.", in_flight as f64);
    page.one("sink_concurrency", "How many there may be.", concurrency as f64);
    page.one("sink_applied_total", "Records applied.", applied as f64);
    page.one("sink_errors_total", "Calls that failed, for any reason.", failed_calls as f64);
    let applied_at = since_applied_seconds.map(|since| now_ms() as f64 / 1e3 - since);
    page.one("sink_last_applied_timestamp_seconds", "When a record was last applied.", applied_at);
    let quantile = |(share, microseconds): (f64, u64)| {
        let mut quantile = Quantile::default();
        quantile.set_quantile(share);
        quantile.set_value(microseconds as f64 / 1e6);
        quantile
    };
    let (mut metric, mut summary) = (page.metric(Vec::new()), Summary::default());
    summary.set_quantile(
        [(0.5, latency.p50_us), (0.99, latency.p99_us), (0.999, latency.p999_us)]
            .map(quantile)
            .into(),
    );
    summary.set_sample_count(latency.calls);
    summary.set_sample_sum(latency.total_seconds);
    metric.set_summary(summary);
    page.family(
        "sink_latency_seconds",
        "How long calls take, over the last 15 to 30 s.",
        MetricType::SUMMARY,
        vec![metric],
    );
}
