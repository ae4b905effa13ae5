//! What a dead letter holds. This is a stored format: see `docs/formats.md`.

use std::fmt::NumBuffer;
use std::panic::{AssertUnwindSafe, catch_unwind};

use jiff::Timestamp;
use weirline_core::Casualty;

use crate::headers::HeaderWriter;
use crate::settings::Settings;
use crate::{Failure, Header, Output, Record, Replay};

const FORMAT_VERSION: u32 = 1;
/// Put before a header of the record that has one of the names below, which so is neither lost
/// nor mistaken for the engine's.
const SHADOW_PREFIX: &[u8] = b"x-source-";
const OWN_HEADERS: [&str; 16] = [
    "x-error-class",
    "x-exception-message",
    "x-original-topic",
    "x-original-partition",
    "x-original-offset",
    "x-original-timestamp",
    "x-original-topic-id",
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
const ROOM_FOR_HEADERS: usize = 768;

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

/// A dead letter on its way to the topic.
pub(crate) struct Draft<'a> {
    pub(crate) casualty: &'a Casualty<Record>,
    topic_id: u32,
    failed_at: Timestamp,
    /// As the screen names it.
    partner: Option<String>,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(casualty: &'a Casualty<Record>, topic_id: u32, settings: &Settings) -> Self {
        // The record may be here because it makes the screen panic.
        let ask = AssertUnwindSafe(|| settings.screen.as_ref()?.partner(&casualty.record));
        let partner = catch_unwind(ask).ok().flatten();
        Self { casualty, topic_id, failed_at: Timestamp::now(), partner }
    }

    pub(crate) fn to(&self, topic: &str, settings: &Settings, extent: Extent) -> Output {
        Output {
            key: self.casualty.record.key_bytes().filter(|_| extent != Extent::PositionOnly),
            value: self.casualty.record.value_bytes().filter(|_| extent == Extent::Whole),
            timestamp: Some(self.failed_at.as_millisecond()),
            headers: self.headers(settings, extent),
            ..Output::to(topic)
        }
    }

    pub(crate) fn partner(&self) -> Option<String> {
        self.partner.clone().or_else(|| self.casualty.record.header("x-partner-id").map(text))
    }

    fn headers(&self, settings: &Settings, extent: Extent) -> Vec<u8> {
        let record = &self.casualty.record;
        let keeps_headers = extent != Extent::PositionOnly;
        let mut headers = HeaderWriter::with_capacity(ROOM_FOR_HEADERS);
        for Header { name, value } in record.headers().filter(|_| keeps_headers) {
            match clashes(name) {
                true => headers.push(&[SHADOW_PREFIX, name].concat(), value),
                false => headers.push(name, value),
            }
        }
        self.add_own(settings, extent, &mut headers);

        let carried =
            |name| record.header(name).filter(|id| !keeps_headers && id.len() <= LONGEST_ID);
        let trace_id = match record.header("x-trace-id") {
            Some(_) => carried("x-trace-id"),
            None => record.header("traceparent").and_then(trace_id_of),
        };
        let named = self.partner.as_deref().map(str::as_bytes).filter(|id| id.len() <= LONGEST_ID);
        let is_kept = |id: &&[u8]| keeps_headers && record.header("x-partner-id") == Some(id);
        let partner_id = named.or(carried("x-partner-id")).filter(|id| !is_kept(id));
        for (name, id) in [("x-partner-id", partner_id), ("x-trace-id", trace_id)] {
            if id.is_some() {
                headers.push(name.as_bytes(), id);
            }
        }
        headers.finish()
    }

    fn add_own(&self, settings: &Settings, extent: Extent, headers: &mut HeaderWriter) {
        let Casualty { record, class, message, outcome_unknown, .. } = self.casualty;
        let [partition, offset, timestamp, attempts, replays, version] =
            &mut std::array::from_fn(|_| NumBuffer::<i64>::new());
        let replay_count = i64::from(record.replay().map_or(0, Replay::round)).format_into(replays);
        let id = [&settings.group, ":", &record.id(), ":", replay_count].concat();
        let (topic_id, failed_at) =
            (format!("{:x}", self.topic_id), format!("{:.3}", self.failed_at));
        let values: [Option<&str>; OWN_HEADERS.len()] = [
            Some(class),
            Some(message),
            Some(record.topic()),
            Some(i64::from(record.partition()).format_into(partition)),
            Some(record.offset().format_into(offset)),
            record.timestamp().map(|at| at.format_into(timestamp)),
            Some(&topic_id),
            Some(&settings.group),
            settings.handler_version.as_deref(),
            Some(&failed_at),
            Some(i64::from(record.attempt()).format_into(attempts)),
            Some(replay_count),
            Some(&id),
            Some(i64::from(FORMAT_VERSION).format_into(version)),
            (extent != Extent::Whole).then_some("reference"),
            outcome_unknown.then_some("unknown"),
        ];
        for (name, value) in OWN_HEADERS.iter().zip(values) {
            if let Some(value) = value {
                headers.push(name.as_bytes(), Some(value.as_bytes()));
            }
        }
    }
}

/// Whether a name is one of the engine's, behind any number of prefixes.
fn clashes(mut name: &[u8]) -> bool {
    while let Some(rest) = name.strip_prefix(SHADOW_PREFIX) {
        name = rest;
    }
    OWN_HEADERS.iter().any(|own| own.as_bytes() == name)
}

/// A dead letter, read back from its topic.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The record that failed, at its original position. A reference has no value, and may have no
    /// key or headers.
    pub record: Record,
    /// Whether the value was left out.
    pub is_reference: bool,
    /// [`Client::topic_id`](crate::Client::topic_id) of the record's topic, if it is known.
    pub topic_id: Option<u32>,
    /// The consumer group that failed, if it is known.
    pub group: Option<String>,
    /// The sort of failure.
    pub class: String,
    /// The cause, in words.
    pub message: String,
    /// Who sent the record.
    pub partner: Option<String>,
    /// The trace that the record belongs to.
    pub trace_id: Option<String>,
    /// The version of the handler that failed.
    pub handler_version: Option<String>,
    /// When it failed, in milliseconds since 1970.
    pub failed_at: i64,
    /// Calls that it was part of.
    pub attempts: u32,
    /// The replay that failed, or 0 for the record's first failure.
    pub round: u32,
    /// Whether a call was cut off, and may have landed.
    pub outcome_unknown: bool,
}

impl DeadLetter {
    /// A dead letter for `record`, of which no more is known than its class and message. `letter`
    /// is what the dead-letter topic holds.
    pub fn new(letter: &Record, record: Record, class: String, message: String) -> Self {
        let trace_id = letter.header("x-trace-id");
        Self {
            record,
            is_reference: false,
            topic_id: None,
            group: None,
            class,
            message,
            partner: letter.header("x-partner-id").map(text),
            trace_id: trace_id.or_else(|| trace_id_of(letter.header("traceparent")?)).map(text),
            handler_version: None,
            failed_at: letter.timestamp().unwrap_or(0),
            attempts: 0,
            round: 0,
            outcome_unknown: false,
        }
    }

    /// Reads what the engine has written to a dead-letter topic, or nothing if another wrote it.
    ///
    /// # Errors
    ///
    /// A fatal failure, for a letter that a later release wrote in a later format.
    pub fn read(letter: &Record) -> Result<Option<Self>, Failure> {
        let version = letter.header("x-dead-letter-version").map(text);
        match version.and_then(|version| version.parse::<u32>().ok()) {
            Some(FORMAT_VERSION) => Ok(Self::read_version_1(letter)),
            Some(later @ 2..) => Err(Failure::fatal(format!(
                "it is a dead letter of format {later}, which needs a later release of Weirline"
            ))),
            _ => Ok(None),
        }
    }

    fn read_version_1(letter: &Record) -> Option<Self> {
        let headers: Vec<_> = letter.headers().collect();
        let own_from = headers.iter().position(|header| header.name == b"x-error-class")?;
        let (theirs, own) = headers.split_at(own_from);
        let get = |name: &str| {
            let found = own.iter().find(|header| header.name == name.as_bytes())?;
            str::from_utf8(found.value?).ok()
        };
        let number = |name| get(name)?.parse::<i64>().ok().filter(|&number| number >= 0);
        let restored = theirs.iter().map(|&header| match header.name.strip_prefix(SHADOW_PREFIX) {
            Some(name) if clashes(name) => Header { name, ..header },
            _ => header,
        });
        let record = Record::builder()
            .topic(get("x-original-topic")?)
            .partition(number("x-original-partition")?.try_into().ok()?)
            .offset(number("x-original-offset")?)
            .timestamp(number("x-original-timestamp").unwrap_or(-1))
            .contents(letter.key(), letter.value(), restored)
            .build();
        let (class, message) = (get("x-error-class")?, get("x-exception-message")?);
        Some(Self {
            is_reference: get("x-payload") == Some("reference"),
            topic_id: get("x-original-topic-id").and_then(|id| u32::from_str_radix(id, 16).ok()),
            group: Some(get("x-consumer-group")?.into()),
            handler_version: get("x-handler-version").map(String::from),
            failed_at: get("x-failed-at")?.parse::<Timestamp>().ok()?.as_millisecond(),
            attempts: number("x-attempts")?.try_into().ok()?,
            round: number("x-replay-count")?.try_into().ok()?,
            outcome_unknown: get("x-outcome") == Some("unknown"),
            ..Self::new(letter, record, class.into(), message.into())
        })
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub(crate) fn trace_id(record: &Record) -> Option<&str> {
    str::from_utf8(trace_id_of(record.header("traceparent")?)?).ok()
}

/// The second field of a W3C `traceparent`.
fn trace_id_of(traceparent: &[u8]) -> Option<&[u8]> {
    let id = traceparent.split(|&byte| byte == b'-').nth(1)?;
    (id.len() == 32 && id.iter().all(u8::is_ascii_hexdigit)).then_some(id)
}
