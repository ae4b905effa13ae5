//! The record that a handler is given.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use serde::Deserialize;
use weirline_core::Errand;

use crate::chunk::{Chunk, ChunkWriter, Entry};
use crate::headers;
use crate::{Failure, Position, Replay, Tenure};

/// One Kafka record. It is owned and cheap to clone.
///
/// It shares a buffer with the records fetched beside it. To keep one for long after its call,
/// copy out what you need.
#[derive(Clone)]
pub struct Record {
    chunk: Arc<Chunk>,
    index: u32,
    attempt: u32,
    attachment: Option<Arc<dyn Any + Send + Sync>>,
}

/// A record header. Names and values are any bytes, and a name may repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    /// Its name.
    pub name: &'a [u8],
    /// Its value. A null value is `None`, which differs from an empty one.
    pub value: Option<&'a [u8]>,
}

impl Record {
    pub(crate) fn new(chunk: Arc<Chunk>, index: usize, attempt: u32) -> Self {
        Self { chunk, index: index as u32, attempt, attachment: None }
    }

    /// Makes a record for a unit test of a handler.
    ///
    /// ```
    /// let record = weirline::Record::builder().key("acct-7").value(r#"{"cents":250}"#).build();
    /// assert_eq!(record.json::<serde_json::Value>().unwrap()["cents"], 250);
    /// ```
    pub fn builder() -> RecordBuilder {
        RecordBuilder::default()
    }

    #[inline]
    fn entry(&self) -> &Entry {
        &self.chunk.entries[self.index as usize]
    }

    /// The topic that it came from.
    #[inline]
    pub fn topic(&self) -> &str {
        &self.chunk.topic
    }

    /// The partition that it came from.
    #[inline]
    pub fn partition(&self) -> i32 {
        self.chunk.partition
    }

    /// Its offset in the partition.
    #[inline]
    pub fn offset(&self) -> i64 {
        self.entry().offset
    }

    /// Its key. Records without one have no order.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        Some(&self.chunk.data[self.entry().key()?])
    }

    /// Its value, or `None` for a tombstone.
    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        Some(&self.chunk.data[self.entry().value()?])
    }

    pub(crate) fn key_bytes(&self) -> Option<Bytes> {
        Some(self.chunk.data.slice(self.entry().key()?))
    }

    /// Its value, as an owned handle on the same memory.
    pub fn value_bytes(&self) -> Option<Bytes> {
        Some(self.chunk.data.slice(self.entry().value()?))
    }

    /// Its Kafka timestamp, in milliseconds since 1970.
    pub fn timestamp(&self) -> Option<i64> {
        Some(self.entry().timestamp).filter(|&timestamp| timestamp >= 0)
    }

    /// Its headers, in order.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        self.chunk.headers(self.index as usize)
    }

    /// Its headers, as Kafka encodes them in a record. [`RecordBuilder::encoded_headers`] takes them.
    pub fn encoded_headers(&self) -> &[u8] {
        self.chunk.encoded_headers(self.index as usize)
    }

    /// The value of the last header with this name.
    pub fn header(&self, name: impl AsRef<[u8]>) -> Option<&[u8]> {
        self.headers().filter(|header| header.name == name.as_ref()).last()?.value
    }

    /// Which call this is for the record, from 1. A restart or rebalance forgets those since it was
    /// last read from a topic.
    #[inline]
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// An idempotency key, the same for every attempt and replay: `topic:partition:offset:timestamp`.
    ///
    /// The timestamp tells it from the record at the same offset of a topic made anew.
    pub fn id(&self) -> String {
        let Entry { offset, timestamp, .. } = self.entry();
        let (topic, mut digits) = (self.topic(), fmt::NumBuffer::new());
        let mut id = String::with_capacity(topic.len() + 32);
        id += topic;
        for number in [self.partition().into(), *offset, *timestamp] {
            id.extend([":", i64::format_into(number, &mut digits)]);
        }
        id
    }

    /// The value's JSON text: without a byte order mark or Schema Registry frame, and unchecked.
    ///
    /// # Errors
    ///
    /// A rejection of class `MalformedJson`, for a tombstone or a frame around something else.
    pub fn json_bytes(&self) -> Result<&[u8], Failure> {
        let why = match self.value() {
            None => "a tombstone has no JSON".into(),
            Some([0, a, b, c, d, framed @ ..]) => match framed.trim_ascii() {
                [b'{', .., b'}'] | [b'[', .., b']'] => return Ok(framed),
                _ => format!(
                    "the value has a Schema Registry frame (schema id {}) around Avro or Protobuf, \
                     and only JSON can be read",
                    u32::from_be_bytes([*a, *b, *c, *d])
                ),
            },
            Some([0xef, 0xbb, 0xbf, json @ ..] | json) => return Ok(json),
        };
        Err(Failure::reject(why).class("MalformedJson"))
    }

    /// Parses the value as JSON, also from behind a Schema Registry frame.
    ///
    /// # Errors
    ///
    /// A rejection of class `MalformedJson`, or `SchemaViolation` for JSON of another shape. Its
    /// message says where and what was expected, without quoting the value.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Failure> {
        serde_json::from_slice(self.json_bytes()?).map_err(|error| {
            let text = error.to_string();
            if !error.is_data() {
                return Failure::reject(text).class("MalformedJson");
            }
            let why = match text.rsplit_once(", expected ") {
                Some((_, expected)) => format!("expected {expected}"),
                None if text.starts_with("missing field") => text,
                None => format!("invalid value at line {} column {}", error.line(), error.column()),
            };
            Failure::reject(why).class("SchemaViolation")
        })
    }

    /// Replaces the value that the handler sees. A dead letter still holds the original.
    pub fn set_value(&mut self, value: &[u8]) {
        *self =
            Self::new(Arc::new(self.chunk.with_value(self.index as usize, value)), 0, self.attempt);
    }

    /// Hands what a [`Screen`](crate::Screen) has worked out on to the handler.
    pub fn attach<T: Any + Send + Sync>(&mut self, attachment: T) {
        self.attachment = Some(Arc::new(attachment));
    }

    /// What was given to [`attach`](Self::attach), if it is of this type.
    pub fn attachment<T: Any>(&self) -> Option<&T> {
        self.attachment.as_ref()?.downcast_ref()
    }

    /// This member's hold on the record's partition, if the engine runs
    /// [with a ledger](crate::Builder::ledger).
    pub fn tenure(&self) -> Option<&Tenure> {
        self.chunk.tenure.as_deref()
    }

    /// Set if it is a dead letter that is being run again. It then has its original position.
    pub fn replay(&self) -> Option<&Replay> {
        self.comeback()
            .filter(|it| it.origin.retry.is_none() && it.origin.errand != Errand::Discard)
    }

    /// Set if it has come back after its offset was settled: as a replay, or from a retry topic.
    pub fn comeback(&self) -> Option<&Replay> {
        self.chunk.replays.get(self.index as usize).map(|replay| &**replay)
    }

    /// Its offset in the topic that it was fetched from.
    pub(crate) fn fetched_at(&self) -> i64 {
        self.comeback().map_or(self.offset(), |comeback| comeback.carried_at)
    }

    /// A copy that keeps no other record in memory.
    pub(crate) fn detached(&self) -> Self {
        Self::new(Arc::new(self.chunk.extract(self.index as usize)), 0, self.attempt)
    }

    /// Where it came from.
    pub fn position(&self) -> Position {
        Position { topic: self.topic().into(), partition: self.partition(), offset: self.offset() }
    }
}

// Keys and payloads stay out of logs.
impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Record({}, attempt {})", self.position(), self.attempt)
    }
}

/// Makes a [`Record`] for a test: by default a keyless tombstone at `test[0]` offset 0.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RecordBuilder {
    topic: Option<String>,
    partition: i32,
    offset: i64,
    timestamp: Option<i64>,
    attempt: u32,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    /// Encoded.
    headers: Vec<u8>,
}

impl RecordBuilder {
    /// Sets the topic.
    pub fn topic(self, topic: impl Into<String>) -> Self {
        Self { topic: Some(topic.into()), ..self }
    }

    /// Sets the partition.
    pub fn partition(self, partition: i32) -> Self {
        Self { partition, ..self }
    }

    /// Sets the offset.
    pub fn offset(self, offset: i64) -> Self {
        Self { offset, ..self }
    }

    /// Sets the timestamp, in milliseconds since 1970.
    pub fn timestamp(self, timestamp: i64) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    /// Sets the attempt, from 1.
    pub fn attempt(self, attempt: u32) -> Self {
        Self { attempt, ..self }
    }

    /// Sets the key.
    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        Self { key: Some(key.as_ref().into()), ..self }
    }

    /// Sets the value.
    pub fn value(self, value: impl AsRef<[u8]>) -> Self {
        Self { value: Some(value.as_ref().into()), ..self }
    }

    /// Adds a header.
    pub fn header(self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        Self { headers: headers::add(&self.headers, name.as_ref(), value.as_ref()), ..self }
    }

    /// Sets the key, the value and all headers, any of which may be null.
    pub fn contents<'a>(
        self,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl IntoIterator<Item = Header<'a>>,
    ) -> Self {
        let headers = headers::encode(headers);
        Self { key: key.map(Vec::from), value: value.map(Vec::from), headers, ..self }
    }

    /// Sets all headers, from what [`Record::encoded_headers`] gave.
    pub fn encoded_headers(self, headers: impl Into<Vec<u8>>) -> Self {
        Self { headers: headers.into(), ..self }
    }

    /// Makes the record.
    pub fn build(self) -> Record {
        let mut writer = ChunkWriter::with_capacity(1, 0);
        let timestamp = self.timestamp.unwrap_or(-1);
        let (key, value) = (self.key.as_deref(), self.value.as_deref());
        writer.push(self.offset, timestamp, key, value, &self.headers);
        let topic = self.topic.as_deref().unwrap_or("test");
        let chunk = writer.finish(topic.into(), self.partition).expect("it has one record");
        Record::new(Arc::new(chunk), 0, self.attempt.max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Deserialize)]
    struct Payment {
        #[serde(rename = "cents")]
        _cents: u64,
    }

    fn rejection(value: &str) -> (String, String) {
        let failure = Record::builder().value(value).build().json::<Payment>().unwrap_err();
        (failure.class_name().unwrap().into(), failure.to_string())
    }

    #[test]
    fn a_json_rejection_says_what_was_expected_without_quoting_the_payload() {
        assert_eq!(rejection("{oops").0, "MalformedJson");
        assert_eq!(rejection("{}").1, "missing field `cents` at line 1 column 2");
        assert_eq!(
            rejection(r#"{"cents":"4111, expected 1111"}"#),
            ("SchemaViolation".into(), "expected u64 at line 1 column 30".into())
        );
    }

    #[test]
    fn the_id_differs_for_the_same_offset_of_a_topic_made_anew() {
        let at = |timestamp| Record::builder().offset(7).timestamp(timestamp);
        assert_eq!(at(1).build().id(), at(1).attempt(5).build().id());
        assert_ne!(at(1).build().id(), at(2).build().id());
    }
}
