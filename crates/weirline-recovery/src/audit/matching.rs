//! Decides, for the records and rows of one key, what became of each.

use smallvec::SmallVec;
use weirline_sinks::{Books, Mode, OnConflict};

use super::Audit;
use super::spill::{self, Amount, Entry, Fate, Spill};
use crate::{Error, Result};

/// One file's worth, far above what keys that tell records apart lead to.
const MOST_IN_MEMORY: usize = 1_000_000;

#[derive(Default)]
struct Bundle {
    records: SmallVec<Entry, 1>,
    rows: SmallVec<(Option<Amount>, Option<i128>), 1>,
}

struct Judge<'a> {
    audit: &'a mut Audit,
    topics: &'a [String],
    skips_conflicts: bool,
}

/// Which of two upserts a row should hold. A tombstone has no version, and goes by its place.
fn replaces(later: &Entry, earlier: &Entry) -> bool {
    let is_beside = (later.topic, later.partition) == (earlier.topic, earlier.partition);
    let by_place = if is_beside {
        later.offset > earlier.offset
    } else {
        later.timestamp >= earlier.timestamp
    };
    match later.version.zip(earlier.version) {
        Some((new, old)) if new != old => new > old,
        _ => by_place,
    }
}

pub(super) fn reconcile(
    spill: Spill,
    books: &Books,
    topics: &[String],
    audit: &mut Audit,
) -> Result<()> {
    let upserts = books.options().mode == Mode::Upsert;
    let columns = audit.key.join(", ");
    let mut judge =
        Judge { audit, topics, skips_conflicts: books.options().on_conflict == OnConflict::Skip };
    let (mut keyed, mut keyless) = (0u64, 0u64);
    for file in spill.into_files() {
        let (file, mut bundles, mut held) =
            (file?, foldhash::HashMap::<Box<[u8]>, Bundle>::default(), 0);
        let mut hold = || {
            held += 1;
            (held <= MOST_IN_MEMORY).ok_or_else(|| {
                Error::Refused(format!(
                    "too many records have the same {columns}; match by a field that tells them apart, or audit a shorter time"
                ))
            })
        };
        spill::read(&file, |key, entry| {
            if entry.fate == Fate::Row {
                return Ok(());
            }
            *(if key.is_empty() { &mut keyless } else { &mut keyed }) += 1;
            let records = &mut bundles.entry(key.into()).or_default().records;
            // Of a key's upserts that have all landed, only the one that stands is kept, in front.
            match records.first_mut().filter(|first| upserts && first.fate == Fate::Expected) {
                Some(first) if entry.fate == Fate::Expected => {
                    let replaced = if replaces(&entry, first) {
                        std::mem::replace(first, entry)
                    } else {
                        entry
                    };
                    judge.audit.settle_rowless(&replaced);
                    return Ok(());
                }
                None if upserts && entry.fate == Fate::Expected => records.insert(0, entry),
                _ => records.push(entry),
            }
            hold()
        })?;
        spill::read(&file, |key, entry| match bundles.get_mut(key) {
            _ if entry.fate != Fate::Row => Ok(()),
            Some(bundle) => hold().map(|()| bundle.rows.push((entry.amount, entry.version))),
            None => {
                judge.audit.other_rows.add(entry.amount);
                Ok(())
            }
        })?;
        for (key, bundle) in bundles {
            if upserts { judge.upserts(&key, &bundle) } else { judge.inserts(&key, bundle) }
        }
    }
    if keyed == 0 && keyless > 0 {
        return Err(Error::Refused(format!(
            "no record has a value for {columns}; match by a field that they have"
        )));
    }
    audit.findings.sort_by(|a, b| a.at.cmp(&b.at));
    Ok(())
}

impl Judge<'_> {
    fn missing(&mut self, key: &[u8], record: &Entry, rows: usize) {
        self.audit.missing.add(record.amount);
        self.audit.note("missing", self.topics, key, record, rows);
    }

    /// Counts a record that has a row of its own, with this amount.
    fn landed(&mut self, key: &[u8], record: &Entry, amount: Option<Amount>, rows: usize) {
        if record.fate == Fate::OutOfBounds {
            self.audit.other_rows.add(amount);
        } else if record.amount == amount || record.amount.is_none() {
            // A record with no amount leaves it to the column's default.
            self.audit.applied.add(record.amount);
            (record.amount != amount).then(|| self.audit.alterations.add_change(None, amount));
        } else {
            self.audit.altered.add(record.amount);
            self.audit.alterations.add_change(record.amount, amount);
            self.audit.note("altered", self.topics, key, record, rows);
        }
    }

    /// Each record that must have landed needs a row of its own. Others may have one.
    fn inserts(&mut self, key: &[u8], Bundle { mut records, rows }: Bundle) {
        if let ([record], &[(amount, _)]) = (&records[..], &rows[..]) {
            return self.landed(key, record, amount, 1);
        }
        records.sort_by_key(|record| record.fate != Fate::Expected);
        let mut free = foldhash::HashMap::<Option<Amount>, usize>::default();
        rows.iter().for_each(|(amount, _)| *free.entry(*amount).or_default() += 1);
        let mut take = |amount| {
            free.get_mut(&amount).filter(|left| **left > 0).map(|left| *left -= 1).is_some()
        };
        let mut matches =
            Vec::from_iter(records.iter().map(|it| take(it.amount).then_some(it.amount)));
        let mut left = Vec::from_iter(
            free.iter().flat_map(|(&amount, &count)| std::iter::repeat_n(amount, count)),
        );
        for (_, matched) in
            records.iter().zip(&mut matches).filter(|(it, _)| it.fate == Fate::Expected)
        {
            *matched = matched.or_else(|| left.pop());
        }

        // The first record with the amount of a surplus row takes the blame, or else the first.
        let is_audited =
            |at: &usize| matches[*at].is_some() && records[*at].fate != Fate::OutOfBounds;
        let landed = || (0..records.len()).filter(is_audited);
        let doubled = landed().find(|&at| left.first() == matches[at].as_ref()).or(landed().next());
        let doubled = doubled.filter(|_| !left.is_empty());
        let line = if doubled.is_some() {
            &mut self.audit.surplus_rows
        } else {
            &mut self.audit.other_rows
        };
        left.iter().for_each(|&amount| line.add(amount));

        for (at, (record, matched)) in records.iter().zip(&matches).enumerate() {
            match *matched {
                Some(amount) if doubled == Some(at) => {
                    self.audit.doubled.add(record.amount);
                    (record.amount != amount)
                        .then(|| self.audit.alterations.add_change(record.amount, amount));
                    self.audit.note("doubled", self.topics, key, record, rows.len());
                }
                Some(amount) => self.landed(key, record, amount, rows.len()),
                None if record.fate != Fate::Expected => self.audit.settle_rowless(record),
                None if self.skips_conflicts && !rows.is_empty() => {
                    self.audit.settle_rowless(record)
                }
                None => self.missing(key, record, rows.len()),
            }
        }
    }

    /// The row must be that of the record that stands, or of one that may have landed since.
    fn upserts(&mut self, key: &[u8], Bundle { records, rows }: &Bundle) {
        let standing = records.first().filter(|first| first.fate == Fate::Expected);
        let explains = |record: &Entry| match rows.first() {
            None => record.is_tombstone,
            Some(&(amount, version)) => {
                !record.is_tombstone
                    && version == record.version
                    && (record.amount.is_none() || amount == record.amount)
            }
        };
        let is_later = |record: &Entry| standing.is_some_and(|standing| replaces(record, standing));
        let may_stand = |record: &Entry| {
            record.fate == Fate::Expected || is_later(record) || record.fate == Fate::OutOfBounds
        };
        let source = records.iter().position(|record| may_stand(record) && explains(record));
        for (at, record) in records.iter().enumerate() {
            match (source, rows.first()) {
                (Some(source), row) if source == at => {
                    self.landed(key, record, row.and_then(|row| row.0), rows.len())
                }
                _ if source.is_some() || record.fate != Fate::Expected => {
                    self.audit.settle_rowless(record)
                }
                (_, Some(&(amount, version)))
                    if !record.is_tombstone && version >= record.version =>
                {
                    return self.against_other_row(key, records, amount, version > record.version);
                }
                _ => self.missing(key, record, rows.len()),
            }
        }
        rows.iter().filter(|_| source.is_none()).for_each(|row| self.audit.other_rows.add(row.0));
    }

    /// The row is not behind the record that stands, and is not what any record says.
    fn against_other_row(
        &mut self,
        key: &[u8],
        records: &[Entry],
        amount: Option<Amount>,
        is_newer: bool,
    ) {
        if is_newer {
            self.audit.other_rows.add(amount);
        } else {
            self.landed(key, &records[0], amount, 1);
        }
        records[usize::from(!is_newer)..]
            .iter()
            .for_each(|record| self.audit.settle_rowless(record));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cents(units: i128) -> Option<Amount> {
        Some(Amount { units, scale: 2 })
    }

    /// The lines that are not empty, after checking that both sides add up.
    fn verdict(upserts: bool, records: &[(Fate, i128)], rows: &[i128]) -> String {
        let mut audit = Audit::default();
        let record = |(&(fate, units), offset)| Entry {
            fate,
            offset,
            amount: cents(units),
            ..Entry::default()
        };
        let records = records.iter().zip(0..).map(record).collect();
        let bundle =
            Bundle { records, rows: rows.iter().map(|&units| (cents(units), None)).collect() };
        let mut judge = Judge { audit: &mut audit, topics: &["t".into()], skips_conflicts: false };
        if upserts {
            judge.upserts(b"k", &bundle)
        } else {
            judge.inserts(b"k", bundle)
        }
        let money = |line| audit.amount(line).parse::<f64>().unwrap() * 100.0;
        let Audit { applied, doubled, altered, alterations, surplus_rows, other_rows, .. } = &audit;
        let explained: f64 = [applied, doubled, altered, alterations, surplus_rows, other_rows]
            .map(money)
            .iter()
            .sum();
        assert_eq!(explained.round() as i128, rows.iter().sum::<i128>());
        let lines = audit.lines().into_iter().filter(|(_, line)| line.count > 0);
        Vec::from_iter(lines.map(|(name, line)| format!("{name} {}", audit.amount(line))))
            .join(", ")
    }

    #[test]
    fn inserts_are_matched_to_rows_by_amount() {
        use Fate::*;
        for (records, rows, expected) in [
            (&[(Expected, 150)][..], &[150][..], "applied 1.5"),
            (&[(Expected, 150)], &[], "missing 1.5"),
            (&[(Expected, 150)], &[150, 150], "doubled 1.5, surplus_rows 1.5"),
            (&[(Expected, 150)], &[151], "altered 1.5, alterations 0.01"),
            (&[(Expected, 100), (Expected, 200)], &[200], "applied 2, missing 1"),
            (
                &[(Expected, 100), (Expected, 200)],
                &[200, 100, 200],
                "applied 1, doubled 2, surplus_rows 2",
            ),
            (&[(Pending, 100), (Expected, 100)], &[100], "applied 1, pending 1"),
            (&[(Pending, 100)], &[100], "applied 1"),
            (&[(Expected, 100), (OutOfBounds, 100)], &[100, 100], "applied 1, other_rows 1"),
            (&[(Unread, 100), (Discarded, 200)], &[], "discarded 2, unread 1"),
        ] {
            assert_eq!(verdict(false, records, rows), expected, "{records:?} {rows:?}");
        }
    }

    #[test]
    fn an_upserts_row_is_that_of_the_last_record_or_of_a_later_one() {
        use Fate::*;
        for (records, rows, expected) in [
            (&[(Expected, 100), (Unread, 200)][..], &[100][..], "applied 1, unread 2"),
            (&[(Expected, 100), (Unread, 200)], &[200], "applied 2, skipped 1"),
            (&[(Expected, 100), (Pending, 200)], &[300], "pending 2, altered 1, alterations 2"),
            (&[(Expected, 100)], &[], "missing 1"),
            (&[(Pending, 100)], &[500], "pending 1, other_rows 5"),
        ] {
            assert_eq!(verdict(true, records, rows), expected, "{records:?} {rows:?}");
        }
    }
}
