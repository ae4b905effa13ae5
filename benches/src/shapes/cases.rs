//! What is timed.

use super::data::{Data, USUAL};

#[derive(Clone, Copy)]
pub(super) enum Way {
    /// `pass` with these arguments.
    Library(&'static str),
    /// The same, from a broker whose answers take 20 ms.
    Distant,
    /// The same, with one record in five rejected.
    Rejecting,
    /// The binary with these settings, writing values to a file.
    Binary(&'static str),
    Http,
    Kafka(&'static str),
    /// With more options of the sink, and any tables after it.
    Postgres(&'static str),
    /// Into a table that refuses one row in a hundred.
    PickyPostgres,
    Sqlite,
}

use Way::*;

const ASYNC: Way = Library("weirline");
const FIELDS: &str = "[validate.fields]
    id = { type = 'integer', min = 0 }
    account = { type = 'string' }
    amount = { type = 'decimal', min = 0, scale = 2 }
    currency = { type = 'string', in = ['EUR', 'USD'] }
    occurred_at = { type = 'timestamp' }";
const PARTNERS: &str = "validate.fields.occurred_at.type = 'timestamp'
    validate.partners = { field = 'partner_id', rules = 'FOLDER/partners.toml' }";
const NORMALIZED: &str = "validate.output = 'normalized'
    validate.fields = { amount = { type = 'decimal', scale = 2 }, occurred_at.type = 'timestamp' }";
const ONE_BAD_IN_100: &str = "[validate.fields]\namount = { type = 'decimal', max = 9900 }";
pub(super) const FILES: [(&str, &str); 2] = [
    ("partners.toml", "[p7.fields]\noccurred_at = { zone = 'Europe/Berlin' }"),
    (
        "schema.json",
        r#"{"type":"object","required":["id","amount"],"properties":{"id":{"type":"integer"},
            "amount":{"type":"string"},"currency":{"enum":["EUR","USD"]}}}"#,
    ),
];

const LONG: Data = Data { records: 3_000_000, ..USUAL };
const LARGE: Data = Data { records: 2000, bytes: 500_000, ..USUAL };
const ONE_KEY: Data = Data { keys: 1, ..USUAL };
const MANY_PARTITIONS: Data = Data { partitions: 1000, ..USUAL };

const fn produced(producer: &'static [(&'static str, &'static str)]) -> Data {
    Data { producer, ..USUAL }
}

/// Those on the same data stand together, and share a topic.
pub(super) const CASES: &[(&str, Data, Way)] = &[
    ("async handler", LONG, ASYNC),
    ("batch handler", LONG, Library("weirline-batch")),
    ("blocking handler", LONG, Library("weirline-blocking")),
    ("blocking batch handler", LONG, Library("weirline-blocking-batch")),
    ("stdout: values", LONG, Binary("")),
    ("stdout: envelopes", LONG, Binary("sink.stdout.body = 'envelope'")),
    ("ordering: partition", LONG, Binary("processing.ordering = 'partition'")),
    ("ordering: none", LONG, Binary("processing.ordering = 'none'")),
    ("policy: hold_key", LONG, Binary("dead_letter.policy = 'hold_key'")),
    ("policy: pause_partition", LONG, Binary("dead_letter.policy = 'pause_partition'")),
    ("policy: stop", LONG, Binary("dead_letter.policy = 'stop'")),
    ("policy: retry topics", LONG, Binary("retry.topic_delays = ['30s', '5m']")),
    ("policy: a rate limit out of reach", LONG, Binary("processing.rate_limit = 1e9")),
    ("rules: filter", LONG, Binary("filter = { field = 'partner_id', in = ['p1', 'p2'] }")),
    ("rules: five fields", LONG, Binary(FIELDS)),
    ("rules: 1% break one", LONG, Binary(ONE_BAD_IN_100)),
    (
        "rules: pattern",
        LONG,
        Binary("validate.fields.account = { type = 'string', pattern = '^acct-[0-9]+$' }"),
    ),
    ("rules: partners", LONG, Binary(PARTNERS)),
    ("rules: normalized", LONG, Binary(NORMALIZED)),
    ("rules: JSON Schema", LONG, Binary("validate.schema = 'FOLDER/schema.json'")),
    ("20% bad records", USUAL, Rejecting),
    ("HTTP: batches of 100", USUAL, Http),
    ("Kafka: at least once", USUAL, Kafka("at_least_once")),
    ("Kafka: exactly once", USUAL, Kafka("exactly_once")),
    ("SQLite", USUAL, Sqlite),
    ("PostgreSQL: upserts", USUAL, Postgres("mode = 'upsert'")),
    ("PostgreSQL: 1% break a rule", USUAL, Postgres(ONE_BAD_IN_100)),
    ("PostgreSQL: 1% break a constraint", USUAL, PickyPostgres),
    ("PostgreSQL: 60 columns", Data { records: 300_000, more_fields: 52, ..USUAL }, Postgres("")),
    ("50-byte records", Data { bytes: 50, ..LONG }, ASYNC),
    ("500 KB records", LARGE, ASYNC),
    ("500 KB records, binary", LARGE, Binary("")),
    ("20 headers", Data { headers: 20, ..USUAL }, ASYNC),
    ("1 partition", Data { partitions: 1, ..USUAL }, ASYNC),
    ("1,000 partitions", MANY_PARTITIONS, ASYNC),
    ("1,000 partitions, binary", MANY_PARTITIONS, Binary("")),
    ("one key", ONE_KEY, ASYNC),
    ("one key, binary", ONE_KEY, Binary("")),
    ("all keys distinct", Data { keys: USUAL.records, ..USUAL }, ASYNC),
    ("codec: gzip", produced(&[("compression.type", "gzip")]), ASYNC),
    ("codec: snappy", produced(&[("compression.type", "snappy")]), ASYNC),
    ("codec: lz4", produced(&[("compression.type", "lz4")]), ASYNC),
    ("codec: zstd", produced(&[("compression.type", "zstd")]), ASYNC),
    (
        "producer batches of one",
        Data { records: 200_000, ..produced(&[("batch.num.messages", "1")]) },
        ASYNC,
    ),
    ("a broker 20 ms away", USUAL, Distant),
];
