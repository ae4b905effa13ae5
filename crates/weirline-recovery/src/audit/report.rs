//! What an audit found.

use bigdecimal::BigDecimal;
use serde::Serialize;
use weirline::Position;
use weirline_rules::Decimal;
use weirline_sinks::Books;

use super::spill::{Amount, Entry, Fate};

const MOST_FINDINGS: usize = 1000;

/// Some records or rows.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Line {
    /// How many.
    pub count: u64,
    total: BigDecimal,
}

fn exact(amount: Option<Amount>) -> BigDecimal {
    amount
        .map(|amount| BigDecimal::new(amount.units.into(), amount.scale.into()))
        .unwrap_or_default()
}

impl Line {
    pub(super) fn add(&mut self, amount: Option<Amount>) {
        self.count += 1;
        if amount.is_some() {
            self.total += exact(amount);
        }
    }

    /// Counts one whose amount went from `from` to `to`.
    pub(super) fn add_change(&mut self, from: Option<Amount>, to: Option<Amount>) {
        self.add(to);
        self.total -= exact(from);
    }
}

/// A record that is not accounted for.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// `missing`, `doubled` or `altered`.
    pub verdict: &'static str,
    /// Where the record is.
    #[serde(flatten)]
    pub at: Position,
    /// Its key, with its columns between bars.
    pub key: String,
    /// Its amount.
    pub amount: Option<String>,
    /// The rows that have its key.
    pub rows: usize,
}

/// Each source record is in one of the eight lines from `applied` to `altered`. Their amounts add
/// up to `source` plus `corrections`. The table's is `applied`, `doubled` and `altered`, plus
/// `alterations`, `surplus_rows` and `other_rows`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Audit {
    /// The columns that rows were matched by.
    pub key: Vec<String>,
    /// The records that were audited, as they were produced.
    pub source: Line,
    /// What replayed corrections changed in their amounts.
    pub corrections: Line,
    /// Records that have their row.
    pub applied: Line,
    /// Records that a rule passed over, or that a later one replaced.
    pub skipped: Line,
    /// Dead letters that wait for a person, or are on their way.
    pub pending: Line,
    /// Dead letters that a person gave up.
    pub discarded: Line,
    /// Records that the group has not come to yet.
    pub unread: Line,
    /// Records that are committed, and have neither a row nor a dead letter.
    pub missing: Line,
    /// Records that have more than one row.
    pub doubled: Line,
    /// Records whose row has another amount.
    pub altered: Line,
    /// The table's rows.
    pub table: Line,
    /// By how much the rows of altered records differ from them.
    pub alterations: Line,
    /// The rows of doubled records, beyond the first.
    pub surplus_rows: Line,
    /// Rows that no audited record explains, such as those of records that have expired.
    pub other_rows: Line,
    /// The first thousand of the missing, doubled and altered records.
    pub findings: Vec<Finding>,
    /// The most decimal places that an amount was written with.
    scale: i64,
}

impl Audit {
    pub(super) fn new(books: &Books) -> Self {
        Self { key: books.key_columns().into_iter().map(String::from).collect(), ..Self::default() }
    }

    /// Whether no record is missing, doubled or altered.
    pub fn is_clean(&self) -> bool {
        self.missing.count + self.doubled.count + self.altered.count == 0
    }

    /// The money in one of its lines, with as many decimal places as the records have.
    pub fn amount(&self, line: &Line) -> String {
        self.written(&line.total)
    }

    fn written(&self, number: &BigDecimal) -> String {
        number
            .with_scale(self.scale.max(number.normalized().fractional_digit_count()))
            .to_plain_string()
    }

    /// Its lines by name: the records' first, and then the rows'.
    pub fn lines(&self) -> [(&'static str, &Line); 14] {
        macro_rules! named {
            ($($name:ident)*) => { [$((stringify!($name), &self.$name)),*] };
        }
        named!(source corrections applied skipped pending discarded unread missing doubled altered
            table alterations surplus_rows other_rows)
    }

    pub(super) fn count_record(
        &mut self,
        produced: Option<Amount>,
        sent: Option<Amount>,
        written: Option<&Decimal>,
    ) {
        self.source.add(produced);
        if produced != sent {
            self.corrections.add_change(produced, sent);
        }
        self.scale = self
            .scale
            .max(written.filter(|_| sent.is_some()).map_or(0, Decimal::written_scale).min(38));
    }

    /// Counts a record that has no row, and needs none.
    pub(super) fn settle_rowless(&mut self, record: &Entry) {
        let line = match record.fate {
            Fate::Expected | Fate::Skipped => &mut self.skipped,
            Fate::Pending => &mut self.pending,
            Fate::Discarded => &mut self.discarded,
            Fate::Unread => &mut self.unread,
            Fate::Row | Fate::OutOfBounds => return,
        };
        line.add(record.amount);
    }

    pub(super) fn note(
        &mut self,
        verdict: &'static str,
        topics: &[String],
        key: &[u8],
        record: &Entry,
        rows: usize,
    ) {
        if self.findings.len() < MOST_FINDINGS {
            let (topic, key) =
                (topics[record.topic as usize].clone(), String::from_utf8_lossy(key).into());
            let at = Position { topic, partition: record.partition, offset: record.offset };
            let amount = record.amount.map(|amount| self.written(&exact(Some(amount))));
            self.findings.push(Finding { verdict, at, key, amount, rows });
        }
    }
}

/// Each line's count under its name, and its money as exact text under `amounts`.
impl Serialize for Audit {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("ok", &self.is_clean())?;
        map.serialize_entry("key", &self.key)?;
        self.lines().iter().try_for_each(|(name, line)| map.serialize_entry(name, &line.count))?;
        let amounts = self.lines().map(|(name, line)| (name, self.amount(line)));
        map.serialize_entry("amounts", &std::collections::BTreeMap::from(amounts))?;
        map.serialize_entry("findings", &self.findings)?;
        map.end()
    }
}
