//! A whole record as one line of JSON, from which its bytes can be told exactly.

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;
use weirline::Record;

use crate::spelling::{Headers, entry};

/// What a sink writes for a record.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    /// The value, byte for byte.
    Value,
    /// JSON with the record's id, position, attempt, key, headers and value.
    Envelope,
}

pub(crate) fn write(record: &Record, out: &mut Vec<u8>) {
    let start = out.len();
    serde_json::to_writer(&mut *out, &Envelope(record)).expect("writing to memory cannot fail");
    // In JSON a raw line break can only be white space, here that of an embedded value.
    for byte in &mut out[start..] {
        *byte = if matches!(*byte, b'\n' | b'\r') { b' ' } else { *byte };
    }
}

/// The value's own text, if it is JSON. Numbers are not read, so they are not rounded.
pub(crate) fn as_json(value: &[u8]) -> serde_json::Result<&RawValue> {
    serde_json::from_slice(value)
}

struct Envelope<'a>(&'a Record);

impl Serialize for Envelope<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let record = self.0;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("id", &record.id())?;
        map.serialize_entry("topic", record.topic())?;
        map.serialize_entry("partition", &record.partition())?;
        map.serialize_entry("offset", &record.offset())?;
        map.serialize_entry("timestamp", &record.timestamp())?;
        map.serialize_entry("attempt", &record.attempt())?;
        entry(&mut map, ["key", "key_base64"], record.key())?;
        map.serialize_entry("headers", &Headers(record))?;
        match record.value().map(as_json) {
            Some(Ok(json)) => map.serialize_entry("value", json)?,
            Some(Err(_)) => entry(&mut map, ["value_text", "value_base64"], record.value())?,
            None => {
                map.serialize_entry("value", &())?;
                map.serialize_entry("tombstone", &true)?;
            }
        }
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tail(record: weirline::RecordBuilder) -> String {
        let mut out = Vec::new();
        write(&record.build(), &mut out);
        String::from_utf8(out).unwrap().split_once(r#""headers":[],"#).unwrap().1.into()
    }

    #[test]
    fn a_tombstone_an_empty_value_and_null_stay_three_things() {
        assert_eq!(tail(Record::builder()), r#""value":null,"tombstone":true}"#);
        assert_eq!(tail(Record::builder().value("")), r#""value_text":""}"#);
        assert_eq!(tail(Record::builder().value("null")), r#""value":null}"#);
    }

    #[test]
    fn numbers_keep_their_spelling_and_the_envelope_is_one_line() {
        let value = "[123456789012345678.123456789,\n0.10, 1e400]";
        let expected = r#""value":[123456789012345678.123456789, 0.10, 1e400]}"#;
        assert_eq!(tail(Record::builder().value(value)), expected);
    }

    #[test]
    fn bytes_that_are_not_text_go_in_base64() {
        assert_eq!(tail(Record::builder().value(b"\"\xff\"")), r#""value_base64":"Iv8i"}"#);
    }
}
