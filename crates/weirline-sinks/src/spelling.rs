//! Any bytes in JSON, so that they can be told exactly: as text if they are, or else in Base64.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use weirline::{Header, Record};

/// Writes text or null under the first name, and other bytes under the second.
pub fn entry<M: SerializeMap>(
    map: &mut M,
    [text_name, base64_name]: [&str; 2],
    bytes: Option<&[u8]>,
) -> Result<(), M::Error> {
    match bytes.map(str::from_utf8).transpose() {
        Ok(text) => map.serialize_entry(text_name, &text),
        Err(_) => map.serialize_entry(base64_name, &bytes.map(|bytes| STANDARD.encode(bytes))),
    }
}

/// A record's headers, as an array of objects with a name and a value.
#[derive(Clone, Copy, Debug)]
pub struct Headers<'a>(pub &'a Record);

struct OneHeader<'a>(Header<'a>);

impl Serialize for Headers<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.headers().map(OneHeader))
    }
}

impl Serialize for OneHeader<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        entry(&mut map, ["name", "name_base64"], Some(self.0.name))?;
        entry(&mut map, ["value", "value_base64"], self.0.value)?;
        map.end()
    }
}
