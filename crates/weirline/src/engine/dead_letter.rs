//! What a dead letter holds. This is a stored format: see `docs/formats.md`.

use jiff::Timestamp;
use rdkafka::message::OwnedHeaders;
use weirline_core::Casualty;

use crate::kafka::raw;
use crate::settings::Settings;
use crate::{Header, Record};

const FORMAT_VERSION: &str = "1";
/// Put before a header of the record that has one of the names below, which so is neither lost
/// nor mistaken for the engine's.
const SHADOW_PREFIX: &[u8] = b"x-source-";
const OWN_HEADERS: [&str; 15] = [
    "x-error-class",
    "x-exception-message",
    "x-original-topic",
    "x-original-partition",
    "x-original-offset",
    "x-original-timestamp",
    "x-consumer-group",
    "x-handler-version",
    "x-failed-at",
    "x-attempts",
    "x-replay-count",
    "x-dead-letter-id",
    "x-dead-letter-version",
    "x-payload",
    "x-outcome",
];
/// The longest trace or partner id that a bare reference carries.
const LONGEST_ID: usize = 256;

/// How much of the record a dead letter carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Whole,
    /// The key and the headers.
    WithoutValue,
    PositionOnly,
}

impl Extent {
    pub(crate) fn smaller(self) -> Option<Self> {
        match self {
            Self::Whole => Some(Self::WithoutValue),
            Self::WithoutValue => Some(Self::PositionOnly),
            Self::PositionOnly => None,
        }
    }
}

pub(crate) struct DeadLetter {
    pub(crate) casualty: Casualty<Record>,
    pub(crate) failed_at: Timestamp,
    pub(crate) extent: Extent,
}

impl DeadLetter {
    pub(crate) fn key(&self) -> Option<&[u8]> {
        self.casualty.record.key().filter(|_| self.extent != Extent::PositionOnly)
    }

    pub(crate) fn value(&self) -> Option<&[u8]> {
        self.casualty.record.value().filter(|_| self.extent == Extent::Whole)
    }

    pub(crate) fn headers(&self, settings: &Settings) -> OwnedHeaders {
        let record = &self.casualty.record;
        let keeps_headers = self.extent != Extent::PositionOnly;
        let renamed = |header: Header<'_>| {
            let clashes = OWN_HEADERS.iter().any(|own| own.as_bytes() == header.name);
            [if clashes { SHADOW_PREFIX } else { b"" }, header.name].concat()
        };
        let names: Vec<_> = record.headers().filter(|_| keeps_headers).map(renamed).collect();
        let kept = names.iter().zip(record.headers()).map(|(name, h)| Header { name, ..h });

        let carried =
            |name| record.header(name).filter(|id| !keeps_headers && id.len() <= LONGEST_ID);
        let trace_id = match record.header("x-trace-id") {
            Some(_) => carried("x-trace-id"),
            None => record.header("traceparent").and_then(trace_id_of),
        };
        let named = settings.screen.as_ref().and_then(|screen| screen.partner(record));
        let named = named.as_deref().map(str::as_bytes).filter(|id| id.len() <= LONGEST_ID);
        let is_kept = |id: &&[u8]| keeps_headers && record.header("x-partner-id") == Some(id);
        let partner_id = named.or(carried("x-partner-id")).filter(|id| !is_kept(id));
        let own = self.own_values(settings);
        let own = OWN_HEADERS
            .into_iter()
            .zip(own.iter().map(|value| value.as_deref().map(str::as_bytes)));
        let added = own.chain([("x-partner-id", partner_id), ("x-trace-id", trace_id)]);
        let known = added.filter(|(_, value)| value.is_some());
        raw::owned_headers(
            kept.chain(known.map(|(name, value)| Header { name: name.as_bytes(), value })),
        )
    }

    /// In the order of `OWN_HEADERS`.
    fn own_values(&self, settings: &Settings) -> [Option<String>; OWN_HEADERS.len()] {
        let Casualty { record, class, message, outcome_unknown, .. } = &self.casualty;
        let replay_count = 0;
        [
            Some(class.to_string()),
            Some(message.to_string()),
            Some(record.topic().into()),
            Some(record.partition().to_string()),
            Some(record.offset().to_string()),
            record.timestamp().map(|timestamp| timestamp.to_string()),
            Some(settings.group.clone()),
            settings.handler_version.clone(),
            Some(format!("{:.3}", self.failed_at)),
            Some(record.attempt().to_string()),
            Some(replay_count.to_string()),
            Some(format!("{}:{}:{replay_count}", settings.group, record.id())),
            Some(FORMAT_VERSION.into()),
            (self.extent != Extent::Whole).then(|| "reference".into()),
            outcome_unknown.then(|| "unknown".into()),
        ]
    }
}

/// The second field of a W3C `traceparent`.
fn trace_id_of(traceparent: &[u8]) -> Option<&[u8]> {
    let id = traceparent.split(|&byte| byte == b'-').nth(1)?;
    (id.len() == 32 && id.iter().all(u8::is_ascii_hexdigit)).then_some(id)
}
