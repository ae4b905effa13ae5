//! A record's headers as Kafka encodes them: their number, then each name and value behind its length.

use integer_encoding::VarInt;

use crate::Header;

#[inline]
fn take_number(rest: &mut &[u8]) -> Option<i32> {
    let (number, width) = match rest {
        // Most take one byte, which holds twice the number.
        [byte @ ..0x80, ..] if byte % 2 == 0 => (i32::from(byte / 2), 1),
        _ => i32::decode_var(rest)?,
    };
    rest.split_off(..width).map(|_| number)
}

#[inline]
fn digits_of(number: i32) -> impl Iterator<Item = u8> {
    let mut digits = [0; 5];
    let width = number.encode_var(&mut digits);
    digits.into_iter().take(width)
}

/// A negative length stands for null.
#[inline]
fn take_bytes<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    usize::try_from(take_number(rest)?).map_or(Some(None), |len| rest.split_off(..len).map(Some))
}

pub(crate) fn decode(mut rest: &[u8]) -> impl Iterator<Item = Header<'_>> {
    let count = take_number(&mut rest).unwrap_or(0);
    (0..count).map_while(move |_| {
        Some(Header { name: take_bytes(&mut rest)??, value: take_bytes(&mut rest)? })
    })
}

pub(crate) fn encode<'a>(headers: impl IntoIterator<Item = Header<'a>>) -> Vec<u8> {
    HeaderWriter::with_capacity(256).finish_with(headers)
}

/// Encoded headers, with one more at their end.
pub(crate) fn add(encoded: &[u8], name: &[u8], value: &[u8]) -> Vec<u8> {
    // The memory budget counts an output's bytes, and not the room that it has to spare.
    HeaderWriter::with_capacity(encoded.len() + name.len() + value.len() + 8)
        .finish_with(decode(encoded).chain([Header { name, value: Some(value) }]))
}

pub(crate) struct HeaderWriter {
    /// Its first byte keeps a place for the count.
    encoded: Vec<u8>,
    count: i32,
}

impl HeaderWriter {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        let mut encoded = Vec::with_capacity(bytes);
        encoded.push(0);
        Self { encoded, count: 0 }
    }

    pub(crate) fn push(&mut self, name: &[u8], value: Option<&[u8]>) {
        self.put(Some(name));
        self.put(value);
        self.count += 1;
    }

    #[inline(always)]
    fn put(&mut self, bytes: Option<&[u8]>) {
        match bytes.map_or(-1, |bytes| bytes.len() as i32) {
            short @ 0..64 => self.encoded.push(short as u8 * 2),
            length => self.encoded.extend(digits_of(length)),
        }
        self.encoded.extend_from_slice(bytes.unwrap_or_default());
    }

    fn finish_with<'a>(mut self, headers: impl IntoIterator<Item = Header<'a>>) -> Vec<u8> {
        headers.into_iter().for_each(|Header { name, value }| self.push(name, value));
        self.finish()
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        self.encoded.splice(..1, digits_of(self.count));
        self.encoded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_and_counts_on_both_sides_of_one_byte_are_read_back() {
        let text = [b'x'; 130];
        for size in [0, 1, 63, 64, 65, 127, 128, 130] {
            let value = |at: usize| (!at.is_multiple_of(3)).then_some(&text[..at]);
            let headers = Vec::from_iter(
                (0..size).map(|at| Header { name: &text[..size], value: value(at) }),
            );
            assert_eq!(Vec::from_iter(decode(&encode(headers.clone()))), headers);
        }
    }

    #[test]
    fn the_bytes_are_kafkas() {
        let headers =
            [Header { name: b"a", value: None }, Header { name: b"", value: Some(b"bc") }];
        assert_eq!(encode(headers), b"\x04\x02a\x01\x00\x04bc");
        assert_eq!(encode([Header { name: &[b'x'; 64], value: None }])[..3], [2, 0x80, 1]);
    }
}
