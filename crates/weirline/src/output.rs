//! A record on its way to a topic.

use std::sync::Arc;

use bytes::Bytes;

use crate::headers;
use crate::{Header, Record};

/// A record to write to a topic on the engine's cluster. A key goes to the partition that Java's
/// producer would choose.
///
/// ```
/// let output = weirline::Output::to("receipts").key("acct-7").value(r#"{"paid":true}"#);
/// assert_eq!(output.value.as_deref(), Some(&br#"{"paid":true}"#[..]));
/// ```
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Output {
    /// Where it goes.
    pub topic: Arc<str>,
    /// Its partition, if the key is not to decide.
    pub partition: Option<i32>,
    /// Its key.
    pub key: Option<Bytes>,
    /// Its value, or `None` for a tombstone.
    pub value: Option<Bytes>,
    /// In milliseconds since 1970, if it is not to be the time of sending.
    pub timestamp: Option<i64>,
    /// As Kafka encodes them.
    pub(crate) headers: Vec<u8>,
}

impl Output {
    /// A record with no key, value or headers.
    pub fn to(topic: impl Into<Arc<str>>) -> Self {
        let (partition, key, value, timestamp, headers) = Default::default();
        Self { topic: topic.into(), partition, key, value, timestamp, headers }
    }

    /// A record with the key, value, headers and timestamp of `record`.
    pub fn copy_of(record: &Record, topic: impl Into<Arc<str>>) -> Self {
        let headers = record.headers().next().map(|_| record.encoded_headers().into());
        Self {
            key: record.key_bytes(),
            value: record.value_bytes(),
            timestamp: record.timestamp(),
            headers: headers.unwrap_or_default(),
            ..Self::to(topic)
        }
    }

    /// Sets the key.
    pub fn key(self, key: impl Into<Vec<u8>>) -> Self {
        Self { key: Some(key.into().into()), ..self }
    }

    /// Sets the value.
    pub fn value(self, value: impl Into<Vec<u8>>) -> Self {
        Self { value: Some(value.into().into()), ..self }
    }

    /// Adds a header.
    pub fn header(self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        Self { headers: headers::add(&self.headers, name.as_ref(), value.as_ref()), ..self }
    }

    /// Its headers, in order.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        headers::decode(&self.headers)
    }

    pub(crate) fn size(&self) -> usize {
        [&self.key, &self.value].into_iter().flatten().map(Bytes::len).sum::<usize>()
            + self.headers.len()
    }
}

// Keys and payloads stay out of logs.
impl std::fmt::Debug for Output {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Output({}, {} bytes)", self.topic, self.size())
    }
}
