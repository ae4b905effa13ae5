//! Dead letters as JSON and CSV, from which their bytes can be told exactly.

use std::io::Write;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};
use weirline_sinks::spelling::{Headers, entry};

use crate::store::letters;
use crate::{Letter, Recovery, Result, Selected};

const COLUMNS: [&str; 17] = [
    "id",
    "state",
    "error_class",
    "error_message",
    "partner_id",
    "trace_id",
    "failed_at",
    "original_topic",
    "original_partition",
    "original_offset",
    "replay_count",
    "key",
    "key_base64",
    "payload",
    "payload_base64",
    "correction",
    "correction_base64",
];

/// How letters are exported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// A line of JSON for each, as [`Shown`] has it.
    #[default]
    Jsonl,
    /// For a spreadsheet, without headers. Text that it would take for a formula, a number or a
    /// date starts with an apostrophe.
    Csv,
}

/// A letter as JSON, with the names of the store's columns. Bytes that are not UTF-8 go in Base64,
/// under the name plus `_base64`.
#[derive(Clone, Copy, Debug)]
pub struct Shown<'a> {
    letter: &'a Letter,
    is_whole: bool,
}

impl Letter {
    /// All of it.
    pub fn whole(&self) -> Shown<'_> {
        Shown { letter: self, is_whole: true }
    }

    /// All but its key, headers and values.
    pub fn brief(&self) -> Shown<'_> {
        Shown { letter: self, is_whole: false }
    }
}

impl Serialize for Shown<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (letter, record) = (self.letter, &self.letter.record);
        let mut map = serializer.serialize_map(None)?;
        macro_rules! fields {
            ($($name:ident)*) => { $(map.serialize_entry(stringify!($name), &letter.$name)?;)* };
        }
        fields!(id state error_class error_message partner_id trace_id failed_at);
        map.serialize_entry("original_topic", record.topic())?;
        map.serialize_entry("original_partition", &record.partition())?;
        map.serialize_entry("original_offset", &record.offset())?;
        map.serialize_entry("original_timestamp", &record.timestamp())?;
        fields!(replay_count attempts outcome_unknown handler_version is_reference);
        map.serialize_entry("is_corrected", &letter.correction.is_some())?;
        if self.is_whole {
            entry(&mut map, ["key", "key_base64"], record.key())?;
            map.serialize_entry("headers", &Headers(record))?;
            entry(&mut map, ["payload", "payload_base64"], record.value())?;
            entry(&mut map, ["correction", "correction_base64"], letter.correction.as_deref())?;
        }
        map.end()
    }
}

/// A spreadsheet keeps a cell as it is if it starts with a bracket, or with a word that is no month.
fn as_text(text: &str) -> String {
    let word = text.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default().to_lowercase();
    let months =
        "january february march april may june july august september october november december";
    let is_date = word.len() >= 3 && months.split(' ').any(|month| month.starts_with(&word));
    let is_plain = text.is_empty()
        || text.starts_with(['{', '['])
        || !(word.is_empty() || is_date || matches!(&*word, "true" | "false"));
    if is_plain { text.into() } else { format!("'{text}") }
}

fn csv_row(letter: &Letter) -> Vec<String> {
    let text = |text: &Option<String>| as_text(text.as_deref().unwrap_or_default());
    let bytes = |bytes: Option<&[u8]>| match str::from_utf8(bytes.unwrap_or_default()) {
        Ok(text) if !text.contains('\0') => [as_text(text), String::new()],
        _ => [String::new(), as_text(&STANDARD.encode(bytes.unwrap_or_default()))],
    };
    let record = &letter.record;
    let facts = [
        letter.id.to_string(),
        letter.state.to_string(),
        as_text(&letter.error_class),
        as_text(&letter.error_message),
        text(&letter.partner_id),
        text(&letter.trace_id),
        letter.failed_at.to_string(),
        as_text(record.topic()),
        record.partition().to_string(),
        record.offset().to_string(),
        letter.replay_count.to_string(),
    ];
    let contents = [record.key(), record.value(), letter.correction.as_deref()].map(bytes);
    facts.into_iter().chain(contents.into_iter().flatten()).collect()
}

impl Recovery {
    /// Writes letters to `out`, which should be buffered.
    pub fn export(&self, chosen: &Selected, format: Format, mut out: impl Write) -> Result<()> {
        let each = |write: &mut dyn FnMut(&Letter) -> std::io::Result<()>| {
            self.store.read(|connection| {
                letters::load(connection, self.group(), &chosen.ids, |batch| {
                    Ok(batch.iter().try_for_each(&mut *write).map(|()| true)?)
                })
            })
        };
        if format == Format::Jsonl {
            each(&mut |letter| {
                serde_json::to_writer(&mut out, &letter.whole())
                    .map_err(Into::into)
                    .and_then(|()| out.write_all(b"\n"))
            })?;
            return Ok(out.flush()?);
        }
        // Quoted throughout, so that a program that splits at semicolons or tabs starts no cell.
        let mut csv =
            csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(out);
        csv.write_record(COLUMNS).map_err(std::io::Error::from)?;
        each(&mut |letter| Ok(csv.write_record(csv_row(letter))?))?;
        Ok(csv.flush()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_a_spreadsheet_would_change_is_marked_and_other_text_is_not() {
        for text in [
            "=1+1", "+1", "-2", "@SUM(A1)", "\t=1", " =1", "007", "1e5", "03/04", "MAR1", "true",
            "'x", "＝1",
        ] {
            assert_eq!(as_text(text), format!("'{text}"));
        }
        for text in ["", "acme", "acct-7", "market", r#"{"a":1}"#, "amount: expected =1"] {
            assert_eq!(as_text(text), text);
        }
    }
}
