//! The librdkafka settings of each client: the engine's tuning, then the user's, then those that
//! its promises rest on.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;

use crate::Problem;
use crate::engine::fetch_wait;
use crate::error::suggestion;
use crate::settings::Settings;

/// What the client spends on each queued record, beyond its bytes.
pub(crate) const CLIENT_BYTES_PER_RECORD: usize = 400;

const FETCH_WAIT: &str = "fetch.wait.max.ms";
const DEFAULT_SESSION: Duration = Duration::from_secs(45);
const DEFAULT_MAX_POLL: Duration = Duration::from_secs(300);

/// Properties that users cannot change: the name, the values that do no harm, and why.
const RESERVED: &[(&str, &[&str], &str)] = &[
    ("enable.auto.commit", &["false"], "auto commit would commit records that are not settled"),
    ("auto.commit.enable", &["false"], "auto commit would commit records that are not settled"),
    ("enable.auto.offset.store", &["false"], "the engine decides which offsets are safe"),
    ("auto.offset.reset", &["error"], "it would hide lost records; use `start` and `on_gap`"),
    ("enable.partition.eof", &["true"], "the engine needs it to commit past transaction markers"),
    ("group.id", &[], "set the group itself instead"),
    ("bootstrap.servers", &[], "set the brokers themselves instead"),
    ("metadata.broker.list", &[], "set the brokers themselves instead"),
    ("acks", &["all", "-1"], "a dead letter counts only once every replica has it"),
    (
        "request.required.acks",
        &["all", "-1"],
        "a dead letter counts only once every replica has it",
    ),
    ("delivery.report.only.error", &["false"], "a dead letter counts only once it is confirmed"),
    ("transactional.id", &[], "each member has its own, from the group and group.instance.id"),
];

/// Offered as corrections.
const COMMON: &[&str] = &[
    "check.crcs",
    "client.id",
    "client.rack",
    "compression.type",
    "fetch.max.bytes",
    "fetch.min.bytes",
    "fetch.wait.max.ms",
    "group.instance.id",
    "group.protocol",
    "group.remote.assignor",
    "heartbeat.interval.ms",
    "isolation.level",
    "linger.ms",
    "max.partition.fetch.bytes",
    "max.poll.interval.ms",
    "message.max.bytes",
    "partition.assignment.strategy",
    "sasl.mechanism",
    "sasl.password",
    "sasl.username",
    "security.protocol",
    "session.timeout.ms",
    "socket.timeout.ms",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
    "ssl.key.password",
];

/// librdkafka applies a config in no fixed order, so a default must not meet its own alias.
const ALIASES: &[(&str, &str)] = &[
    ("max.partition.fetch.bytes", "fetch.message.max.bytes"),
    ("linger.ms", "queue.buffering.max.ms"),
    ("message.timeout.ms", "delivery.timeout.ms"),
];

pub(crate) fn problems(settings: &Settings) -> Vec<Problem> {
    let mut problems = Vec::new();
    let sections = [("kafka", &settings.properties), ("source", &settings.consumer_properties)];
    for (section, properties) in sections {
        for (name, value) in properties {
            if let Some(message) = fault_of(name, value).or_else(|| conflict(settings, name)) {
                let setting = [section, "properties", name].map(String::from).into();
                problems.push(Problem { setting, message });
            }
        }
    }
    problems
}

fn fault_of(name: &str, value: &str) -> Option<String> {
    let bare_name = name.trim_prefix("topic.");
    if let Some((_, harmless, why)) = RESERVED.iter().find(|(reserved, ..)| *reserved == bare_name)
    {
        return (!harmless.contains(&value)).then(|| format!("cannot be set: {why}"));
    }
    // The wrapper's own message quotes the value, which may be a secret.
    match ClientConfig::new().set(name, value).create_native_config().err()? {
        KafkaError::ClientConfig(_, why, ..) if why.starts_with("No such") => Some(format!(
            "librdkafka has no such property.{}",
            suggestion(name, COMMON.iter().copied())
        )),
        KafkaError::ClientConfig(_, why, ..) => Some(why.trim().into()),
        _ => Some("it holds a NUL character".into()),
    }
}

fn conflict(settings: &Settings, name: &str) -> Option<String> {
    if name == "isolation.level" && settings.transacts {
        let is_safe = consumer_property(settings, name) == Some("read_committed");
        return (!is_safe).then(|| "exactly-once delivery needs read_committed".into());
    }
    let is_oauth = |name| {
        settings.properties.get(name).is_some_and(|it| it.eq_ignore_ascii_case("OAUTHBEARER"))
    };
    if name.starts_with("sasl.mechanism") && is_oauth(name) && settings.tokens.is_none() {
        return Some(
            "OAUTHBEARER needs the library, where Builder::oauth supplies the tokens".into(),
        );
    }
    let classic_only =
        ["session.timeout.ms", "heartbeat.interval.ms", "partition.assignment.strategy"];
    if !is_classic(settings) {
        let why = "with group.protocol = \"consumer\" the broker sets this; remove it";
        return classic_only.contains(&name).then(|| why.into());
    }
    (name == "session.timeout.ms" && session_timeout(settings) > max_poll_interval(settings))
        .then(|| "must not be longer than max.poll.interval.ms".into())
}

fn consumer_property<'a>(settings: &'a Settings, name: &str) -> Option<&'a str> {
    settings.consumer_properties.get(name).or(settings.properties.get(name)).map(String::as_str)
}

fn milliseconds(settings: &Settings, name: &str) -> Option<Duration> {
    Some(Duration::from_millis(consumer_property(settings, name)?.parse().ok()?))
}

fn is_classic(settings: &Settings) -> bool {
    consumer_property(settings, "group.protocol")
        .is_none_or(|p| !p.eq_ignore_ascii_case("consumer"))
}

pub(crate) fn fixes_fetch_wait(settings: &Settings) -> bool {
    consumer_property(settings, FETCH_WAIT).is_some()
}

pub(crate) fn max_poll_interval(settings: &Settings) -> Duration {
    milliseconds(settings, "max.poll.interval.ms").unwrap_or(DEFAULT_MAX_POLL)
}

/// Under the consumer protocol the broker sets it, to no less than this unless told otherwise.
pub(crate) fn session_timeout(settings: &Settings) -> Duration {
    let default = DEFAULT_SESSION.min(max_poll_interval(settings));
    milliseconds(settings, "session.timeout.ms").unwrap_or(default)
}

fn client(
    settings: &Settings,
    defaults: &[(&str, String)],
    own: &BTreeMap<String, String>,
) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("client.id", "weirline").set("allow.auto.create.topics", "false");
    config.set("reconnect.backoff.max.ms", "2000").set("socket.keepalive.enable", "true");
    for (name, value) in defaults {
        config.set(*name, value);
    }
    for (name, value) in settings.properties.iter().chain(own) {
        if let Some((default, _)) = ALIASES.iter().find(|(_, alias)| alias == name) {
            config.remove(default);
        }
        config.set(name, value);
    }
    let debugs = config.get("debug").is_some();
    config.set_log_level(if debugs { RDKafkaLogLevel::Debug } else { RDKafkaLogLevel::Warning });
    config.set("bootstrap.servers", &settings.brokers);
    config
}

/// What a consumer reads from. One member may get all of it.
#[derive(Clone, Copy)]
pub(crate) struct Reach {
    pub(crate) partitions: usize,
    pub(crate) brokers: usize,
    pub(crate) is_distant: bool,
}

pub(crate) fn consumer(settings: &Settings, reach: Reach) -> ClientConfig {
    let Reach { partitions, brokers, is_distant } = reach;
    // A partition's own queue. It has room for more than one fetch even among very many, because
    // the client leaves a partition whose queue is full out of its next long poll.
    let memory = settings.memory.min(1 << 30);
    let queue = (memory / 8 * 3 / partitions.max(1)).clamp(memory / 32, memory / 8);
    let size = |name| consumer_property(settings, name).and_then(|bytes| bytes.parse().ok());
    // One fetch is on its way to each broker at a time. So they share an allowance, and a long way
    // takes more of a partition.
    let of_partition = queue / if is_distant { 4 } else { 8 };
    let tuned = (memory / 24 / brokers.max(1)).max(of_partition).clamp(16 << 10, 16 << 20);
    let tuned = tuned.max(size("message.max.bytes").unwrap_or(0));
    let fetch = size("fetch.max.bytes").unwrap_or(tuned).max(1 << 10);
    let mut defaults = vec![
        ("check.crcs", "true".into()),
        ("queued.min.messages", (queue / CLIENT_BYTES_PER_RECORD).max(1).to_string()),
        ("queued.max.messages.kbytes", (queue / 4 / 1024).max(1).to_string()),
        ("max.partition.fetch.bytes", of_partition.clamp(1 << 10, fetch).to_string()),
        ("fetch.max.bytes", fetch.to_string()),
        // The client wants it no larger than a fetch. It limits requests, not fetched records.
        ("message.max.bytes", fetch.min(1_000_000).to_string()),
        // The client wakes this often for each full queue. Many deep ones last longer.
        ("fetch.queue.backoff.ms", (memory / (12 << 20)).min(partitions).clamp(2, 10).to_string()),
        (FETCH_WAIT, fetch_wait::USUAL.as_millis().to_string()),
        ("topic.metadata.refresh.interval.ms", "10000".into()),
    ];
    if is_classic(settings) {
        let session = session_timeout(settings).as_millis();
        defaults.extend([
            ("group.protocol", "classic".into()),
            ("partition.assignment.strategy", "cooperative-sticky".into()),
            ("session.timeout.ms", session.to_string()),
            ("heartbeat.interval.ms", (session / 3).clamp(1, 1000).to_string()),
        ]);
    }
    let mut config = client(settings, &defaults, &settings.consumer_properties);
    config.set("group.id", &settings.group).set("auto.offset.reset", "error");
    config.set("enable.auto.commit", "false").set("enable.auto.offset.store", "false");
    config.set("enable.partition.eof", "true");
    config
}

/// A consumer that never joins the group.
pub(crate) fn onlooker(settings: &Settings) -> ClientConfig {
    let mut config = consumer(settings, Reach { partitions: 1, brokers: 3, is_distant: false });
    config.remove("group.instance.id");
    config
}

pub(crate) fn producer(settings: &Settings) -> ClientConfig {
    producer_with(settings, &[("linger.ms", "0")])
}

fn producer_with(settings: &Settings, own_defaults: &[(&str, &str)]) -> ClientConfig {
    let defaults = [
        ("enable.idempotence", "true"),
        ("message.timeout.ms", "30000"),
        // The topic's own limit decides what fits.
        ("message.max.bytes", "1000000000"),
        ("partitioner", "murmur2_random"),
    ];
    let defaults = defaults.iter().chain(own_defaults).map(|&(name, value)| (name, value.into()));
    let mut config = client(settings, &Vec::from_iter(defaults), &BTreeMap::new());
    config.set("acks", "all");
    config
}

/// What a member that has died leaves open ends before the group has given its partitions away.
pub(crate) fn transaction_timeout(settings: &Settings) -> Duration {
    let set = settings.properties.get("transaction.timeout.ms").and_then(|ms| ms.parse().ok());
    let default =
        (session_timeout(settings) * 2 / 3).clamp(Duration::from_secs(2), Duration::from_secs(60));
    set.map_or(default, Duration::from_millis)
}

pub(crate) fn transactional_producer(settings: &Settings) -> ClientConfig {
    let random = || format!("{:016x}", fastrand::u64(..));
    let member = consumer_property(settings, "group.instance.id").map_or_else(random, String::from);
    // A client that has started over from the bootstrap list waits for a coordinator that it has
    // retired. This one is replaced after each failure, so it need not start over.
    let defaults = [("linger.ms", "2"), ("metadata.recovery.strategy", "none")];
    let mut config = producer_with(settings, &defaults);
    config.set("transactional.id", settings.transactional_id_prefix() + &member);
    config.set("transaction.timeout.ms", transaction_timeout(settings).as_millis().to_string());
    // The client then takes the transaction's, which is the most that it allows.
    config.remove("message.timeout.ms").remove("delivery.timeout.ms");
    config
}

pub(crate) fn admin(settings: &Settings) -> ClientConfig {
    client(settings, &[], &BTreeMap::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_to_ten_brokers_put_no_more_bytes_on_their_way_than_one() {
        let settings = Settings::new("brokers".into(), "group".into());
        let on_their_way = |brokers| {
            let config = consumer(&settings, Reach { partitions: 100, brokers, is_distant: false });
            brokers * config.get("fetch.max.bytes").unwrap().parse::<usize>().unwrap()
        };
        assert!([3, 10].into_iter().all(|brokers| on_their_way(brokers) <= on_their_way(1)));
    }
}
