//! A record's JSON, checked once and indexed, with every value still in its own spelling.

use std::borrow::Cow;

use jiff::Timestamp;
use simdutf8::basic::from_utf8;
use weirline::{Failure, Record};

use crate::index::{Index, Member, Span, tag_of, unquoted};
use crate::timestamp::TimeRule;
use crate::{Decimal, LARGEST_INPUT, TimeError};

/// The JSON types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

/// A record's JSON.
#[derive(Clone)]
pub struct Document<'a> {
    text: &'a str,
    pub(crate) index: Cow<'a, Index>,
}

/// One JSON value, in its own spelling.
#[derive(Clone, Copy, Debug)]
pub struct Value<'a> {
    raw: &'a str,
    pub(crate) start: usize,
    /// It is known to be a string with no escapes.
    is_verbatim: bool,
    instant: Option<Timestamp>,
}

fn malformed(why: impl Into<String>) -> Failure {
    Failure::reject(why.into()).class("MalformedJson")
}

impl<'a> Document<'a> {
    /// The record's JSON, as the rules parsed it if they did.
    pub fn of(record: &'a Record) -> Result<Self, Failure> {
        let bytes = record.json_bytes()?;
        match (record.attachment(), from_utf8(bytes)) {
            (Some(index), Ok(text)) => Ok(Self { text, index: Cow::Borrowed(index) }),
            _ => Self::parse(bytes),
        }
    }

    /// Rejects, as `MalformedJson`, what is not JSON, has a name twice in one object, or is past
    /// the limits of size and nesting.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Failure> {
        if bytes.len() > LARGEST_INPUT {
            return Err(malformed(format!(
                "the value is over the limit of {} MiB",
                LARGEST_INPUT >> 20
            )));
        }
        let text = from_utf8(bytes).map_err(|_| malformed("the value is not UTF-8 text"))?;
        Ok(Self { text, index: Cow::Owned(Index::of(text).map_err(malformed)?) })
    }

    /// The whole of it.
    pub fn root(&self) -> Value<'a> {
        self.value_at(self.index.root, false)
    }

    /// The field with this name, or else the one that its dots lead to, as in `address.city`.
    #[inline(always)]
    pub fn get(&self, path: &str) -> Option<Value<'a>> {
        self.find(self.index.root.0, path).map(|it| self.value_at(it.value, it.is_verbatim))
    }

    /// As [`get`](Self::get), and quicker for many fields in about their own order. `place` starts
    /// at 0, and keeps where the next is looked for first.
    #[inline(always)]
    pub fn get_in_turn(&self, path: &str, place: &mut usize) -> Option<Value<'a>> {
        let found = match self.index.members.get(*place) {
            Some(next) if next.object == self.index.root.0 && next.is_named(self.text, path) => {
                *place += 1;
                next
            }
            _ => self.find_from(path, place)?,
        };
        Some(self.value_at(found.value, found.is_verbatim))
    }

    /// As [`get`](Self::get), but a field that is missing or null is a rejection.
    #[inline(always)]
    pub fn require(&self, path: &str) -> Result<Value<'a>, Failure> {
        let found = self.get(path).filter(|value| value.kind() != Kind::Null);
        found.ok_or_else(|| {
            Failure::reject(format!("{path}: is required, and is missing or null"))
                .class("MissingField")
        })
    }

    #[inline(always)]
    fn find(&self, object: u32, path: &str) -> Option<&Member> {
        self.member(object, path).or_else(|| self.find_nested(object, path))
    }

    fn find_nested(&self, object: u32, path: &str) -> Option<&Member> {
        let (first, rest) = path.split_once('.')?;
        self.find(self.member(object, first)?.value.0, rest)
    }

    #[inline(always)]
    fn member(&self, object: u32, name: &str) -> Option<&Member> {
        let members = &self.index.members[..];
        Some(&members[self.position(members, object, name)?])
    }

    fn find_from(&self, path: &str, place: &mut usize) -> Option<&Member> {
        let (members, root) = (&self.index.members[..], self.index.root.0);
        let (before, after) = members.split_at(members.len().min(*place));
        let ahead = self.position(after, root, path).map(|ahead| before.len() + ahead);
        let Some(found) = ahead.or_else(|| self.position(before, root, path)) else {
            return self.find_nested(root, path);
        };
        *place = found + 1;
        Some(&members[found])
    }

    #[inline(always)]
    fn position(&self, among: &[Member], object: u32, name: &str) -> Option<usize> {
        let tag = tag_of(name);
        (among.iter())
            .position(|it| it.tag == tag && it.object == object && it.is_named(self.text, name))
    }

    #[inline(always)]
    fn value_at(&self, span: Span, is_verbatim: bool) -> Value<'a> {
        let start = span.0 as usize;
        let instant =
            self.index.instants.iter().find(|(at, _)| *at == start).map(|&(_, instant)| instant);
        Value { raw: &self.text[span.range()], start, is_verbatim, instant }
    }

    pub(crate) fn text(&self) -> &'a str {
        self.text
    }
}

impl<'a> Value<'a> {
    /// Its JSON text.
    #[inline]
    pub fn raw(self) -> &'a str {
        self.raw
    }

    /// Its JSON type.
    #[inline]
    pub fn kind(self) -> Kind {
        match self.raw.as_bytes()[0] {
            b'n' => Kind::Null,
            b't' | b'f' => Kind::Boolean,
            b'"' => Kind::String,
            b'[' => Kind::Array,
            b'{' => Kind::Object,
            _ => Kind::Number,
        }
    }

    /// A string's contents, or the JSON text of anything else.
    #[inline(always)]
    pub fn text(self) -> Cow<'a, str> {
        match self.is_verbatim {
            true => self.raw[1..self.raw.len() - 1].into(),
            false if self.kind() == Kind::String => unquoted(self.raw),
            false => self.raw.into(),
        }
    }

    /// A number, or a string that spells one.
    pub fn decimal(self) -> Option<Decimal> {
        Decimal::parse(&self.text())
    }

    /// A whole number in any spelling, such as `1e2` or `"1.00"`.
    #[inline]
    pub fn integer(self) -> Option<i128> {
        self.raw.parse::<i64>().ok().map(i128::from).or_else(|| self.decimal()?.scaled(0))
    }

    /// A boolean, or a string that spells one.
    pub fn boolean(self) -> Option<bool> {
        self.text().parse().ok()
    }

    /// The instant that a rule made of it.
    #[inline]
    pub fn ruled_timestamp(self) -> Option<Timestamp> {
        self.instant
    }

    /// The instant that a rule made of it, or else the one that it spells.
    pub fn timestamp(self) -> Result<Timestamp, TimeError> {
        self.instant.map_or_else(|| TimeRule::default().instant(&self.text()), Ok)
    }

    /// An array's items.
    pub fn items(self) -> Option<Vec<Self>> {
        let items: Vec<&serde_json::value::RawValue> = serde_json::from_str(self.raw).ok()?;
        Some(
            items
                .into_iter()
                .map(|item| Self { raw: item.get(), start: 0, is_verbatim: false, instant: None })
                .collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEEPEST_NESTING;

    #[test]
    fn fields_are_found_by_name_or_path_in_their_own_spelling() {
        let text = r#" { "a.b" : 0.10, "a": {"b": 1, "c": {"d": "x\"y"}}, "\u00e9": [{"e": 1e400}, null] } "#;
        let document = Document::parse(text.as_bytes()).unwrap();
        let raw = |path| document.get(path).map(Value::raw);
        assert_eq!(
            [raw("a.b"), raw("é"), raw("é.e"), raw("d")],
            [Some("0.10"), Some(r#"[{"e": 1e400}, null]"#), None, None]
        );
        assert_eq!(document.get("a.c.d").unwrap().text(), "x\"y");
    }

    #[test]
    fn names_and_strings_read_as_another_parser_reads_them_with_any_escapes() {
        let pieces = ["", "a", "é", r"\\", r#"\""#, r"\n", r"\/", r"\u0061", r"\ud83d\ude00"];
        for written in pieces.iter().flat_map(|a| pieces.map(|b| format!(r#""{a}{b}""#))) {
            let meant: String = serde_json::from_str(&written).unwrap();
            let text = format!(r#"{{"first": {{ {written}: 1 }}, {written} : {written} }}"#);
            let document = Document::parse(text.as_bytes()).unwrap();
            assert_eq!(document.get(&meant).unwrap().text(), meant);
            for mut place in 0..4 {
                assert_eq!(document.get_in_turn(&meant, &mut place).unwrap().text(), meant);
            }
            let unread = &written[1..written.len() - 1];
            assert_eq!(document.get(unread).is_some(), unread == meant);
        }
    }

    #[test]
    fn what_two_readers_could_read_differently_is_malformed() {
        let many: String = (0..100).map(|n| format!(r#""n{n}":1,"#)).collect();
        let deep = "[".repeat(DEEPEST_NESTING + 1) + &"]".repeat(DEEPEST_NESTING + 1);
        let texts = [
            r#"{"a":1,"a":2}"#,
            r#"[{"a":1,"\u0061":2}]"#,
            &format!(r#"{{{many}"n7":2}}"#),
            r#""\ud800""#,
            "{} {}",
            "NaN",
            "",
            &deep,
        ];
        for bytes in texts.map(str::as_bytes).into_iter().chain([&b"\"\xff\""[..]]) {
            assert_eq!(Document::parse(bytes).err().unwrap().class_name(), Some("MalformedJson"));
        }
        assert!(Document::parse(&deep.as_bytes()[1..deep.len() - 1]).is_ok());
    }
}
