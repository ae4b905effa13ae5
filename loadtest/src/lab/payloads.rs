//! The values that are sent: made-up payments, or the lines of a sample.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use serde_json::value::RawValue;
use serde_json::{Value, json};
use weirline::{Record, Screen};
use weirline_cli::Exit;
use weirline_rules::Rules;

use super::{LARGEST_RECORD, Settings};
use crate::Result;

const MOST_LINES: usize = 10_000;
const MOST_BYTES: usize = 64 << 20;
const WHEN: &str = "2026-04-03T09:30:00Z";
/// Running numbers start here, so that a record's size stays about the same.
const FIRST_NUMBER: u64 = 1_000_000;

#[derive(Clone)]
enum Piece {
    Text(Vec<u8>),
    Number,
    QuotedNumber,
    Uuid,
}

/// Values that are used in turn, each with places for a running number.
#[derive(Clone)]
pub(crate) struct Payloads(Vec<Vec<Piece>>);

pub(super) fn read(path: &Path) -> Result<Vec<Vec<u8>>> {
    let (mut lines, mut bytes) = (Vec::new(), 0);
    weirline_cli::read_json_lines(path, |number, line| {
        if line.len() as u64 > LARGEST_RECORD {
            return Err(Exit::usage(format!("line {number} of the sample is over 900 KiB")));
        }
        bytes += line.len();
        lines.push(line.to_vec());
        Ok(lines.len() < MOST_LINES && bytes < MOST_BYTES)
    })?;
    let empty = || Exit::usage(format!("{} holds no records", path.display()));
    Some(lines).filter(|lines| !lines.is_empty()).ok_or_else(empty)
}

/// A payment with the fields that the config's rules ask for, padded to about `size`.
pub(super) fn payment(settings: &Settings, size: usize) -> Vec<u8> {
    let mut payment = json!({ "id": FIRST_NUMBER, "account": "acct-7", "amount": "12.50",
        "currency": "EUR", "partner_id": "house-bank", "occurred_at": WHEN, "note": "" });
    match settings.get(&["validate", "fields"]).and_then(toml::Value::as_table) {
        Some(fields) => suit(&mut payment, fields),
        None if payment.to_string().len() > size => {
            payment = json!({ "id": FIRST_NUMBER, "note": "" })
        }
        None => {}
    }
    if payment["note"] == "" {
        payment["note"] = "x".repeat(size.saturating_sub(payment.to_string().len())).into();
    }
    payment.to_string().into()
}

fn suit(object: &mut Value, fields: &toml::Table) {
    for (path, rule) in fields.iter().filter_map(|(path, rule)| Some((path, rule.as_table()?))) {
        let field = path.split('.').fold(&mut *object, |value, name| {
            if !value.is_object() {
                *value = json!({});
            }
            &mut value[name]
        });
        if rule.values().all(toml::Value::is_table) {
            suit(field, rule);
            continue;
        }
        let first = |name| rule.get(name).and_then(|list| list.get(0));
        let given = first("in").or(rule.get("min").filter(|_| path != "id")).or(rule.get("max"));
        let format = first("formats").and_then(toml::Value::as_str);
        *field = match (given, rule.get("type").and_then(toml::Value::as_str)) {
            (Some(toml::Value::Datetime(time)), _) => time.to_string().into(),
            (Some(value), _) => json!(value),
            (_, Some("string")) if field.is_string() => continue,
            (_, Some("string")) => FIRST_NUMBER.to_string().into(),
            (_, Some("boolean")) => true.into(),
            (_, Some("object")) if field.is_object() => continue,
            (_, Some("object")) => json!({}),
            (_, Some("array")) => json!([]),
            (_, Some("timestamp")) => {
                let when = WHEN.parse::<jiff::Timestamp>().expect("a timestamp");
                format
                    .and_then(|format| jiff::fmt::strtime::format(format, when).ok())
                    .unwrap_or(WHEN.into())
                    .into()
            }
            _ => 1.into(),
        };
    }
}

fn pieces(line: &[u8], unique: &[String]) -> Vec<Piece> {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(line).unwrap_or_default();
    let mut values = Vec::from_iter(
        fields.iter().filter(|(name, _)| unique.contains(name)).map(|(_, value)| value.get()),
    );
    values.sort_by_key(|value| value.as_ptr());
    let (mut pieces, mut from) = (Vec::new(), 0);
    for value in values {
        let at = value.as_ptr().addr() - line.as_ptr().addr();
        let number = match value.starts_with('"') {
            true if value.len() == 38 && value.matches('-').count() == 4 => Piece::Uuid,
            true => Piece::QuotedNumber,
            false => Piece::Number,
        };
        pieces.extend([Piece::Text(line[from..at].into()), number]);
        from = at + value.len();
    }
    pieces.push(Piece::Text(line[from..].into()));
    pieces
}

fn fill(pieces: &[Piece], number: u64, value: &mut Vec<u8>) {
    let number = FIRST_NUMBER + number;
    value.clear();
    for piece in pieces {
        let written = match piece {
            Piece::Text(text) => value.write_all(text),
            Piece::Number => write!(value, "{number}"),
            Piece::QuotedNumber => write!(value, "\"{number}\""),
            Piece::Uuid => write!(value, "\"00000000-0000-4000-8000-{number:012}\""),
        };
        written.expect("a vector takes all");
    }
}

fn example(pieces: &[Piece]) -> Vec<u8> {
    let mut value = Vec::new();
    fill(pieces, 0, &mut value);
    value
}

impl Payloads {
    pub(crate) fn new(lines: &[impl AsRef<[u8]>], unique: &[String]) -> Self {
        Self(lines.iter().map(|line| pieces(line.as_ref(), unique)).collect())
    }

    /// Leaves out those that the rules reject, and gives their number.
    pub(super) fn keep_valid(&mut self, rules: Option<&Rules>) -> Result<usize> {
        let Some(rules) = rules else { return Ok(0) };
        rules.load().map_err(Exit::failed)?;
        let (before, mut reason) = (self.0.len(), String::new());
        self.0.retain(|pieces| {
            let screened = rules.screen(&mut Record::builder().value(example(pieces)).build());
            screened.map_err(|why| reason = why.to_string()).is_ok()
        });
        match self.0.len() {
            0 => Err(Exit::usage(format!(
                "the config's rules reject every record ({reason}). Give --sample FILE with records \
                 that pass, and name with --unique a field that may be a running number"
            ))),
            left => Ok(before - left),
        }
    }

    pub(crate) fn mean_size(&self) -> usize {
        self.0.iter().map(|pieces| example(pieces).len()).sum::<usize>() / self.0.len()
    }

    pub(super) fn write(&self, number: u64, value: &mut Vec<u8>) {
        fill(&self.0[number as usize % self.0.len()], number, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_unique_fields_change_and_keep_their_form() {
        let line =
            r#"{ "ref":"9f1c2d3e-0000-4abc-8def-123456789abc", "id": 5,"n":{"id":1.10},"no":"a" }"#;
        let mut value = Vec::new();
        Payloads::new(&[line], &["id", "ref", "no"].map(String::from)).write(7, &mut value);
        let expected = r#"{ "ref":"00000000-0000-4000-8000-000001000007", "id": 1000007,"n":{"id":1.10},"no":"1000007" }"#;
        assert_eq!(str::from_utf8(&value).unwrap(), expected);
    }

    #[test]
    fn a_made_up_payment_passes_field_rules_and_a_pattern_is_named() {
        let check = |fields: &str| {
            let mut settings = Settings::plain();
            settings.set(&["validate", "fields"], fields.parse::<toml::Table>().unwrap());
            let mut payloads = Payloads::new(&[payment(&settings, 300)], &["id".into()]);
            let kept = payloads.keep_valid(settings.parse().unwrap().rules.as_ref());
            kept.map(|_| payloads.mean_size()).map_err(|why| format!("{why:?}"))
        };
        let fields = "id.type = 'string'\namount = { type = 'decimal', min = '0.01', scale = 2 }\n\
                      'a.b'.type = 'boolean'\na.c = { type = 'integer', max = -3 }\nop.in = ['c']\n\
                      at = { type = 'timestamp', formats = ['%d/%m/%Y %H:%M'], zone = 'UTC' }";
        assert_eq!(check(fields), Ok(300));
        assert!(check("iban = { type = 'string', pattern = '^DE' }").unwrap_err().contains("iban"));
    }
}
