//! Reconciles the source topics with the SQL table and the dead letters.
//!
//! Records and rows are spread over temporary files by their keys, and each file is then matched
//! in memory. The commits are read first, so that all below them must be in what is read after.

mod matching;
mod report;
mod spill;

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use weirline::{Failure, PartitionStart, Record, Screen, Screening, Tombstones};
use weirline_sinks::{Books, Mode};

pub use self::report::{Audit, Finding, Line};
use self::spill::{Amount, Entry, Fate, Spill};
use crate::store::letters::{self, BATCH_LETTERS, Origin, Standing};
use crate::{Error, Recovery, Result, State, foreign};

/// What an audit covers, by the records' Kafka timestamps.
#[derive(Clone, Copy, Debug, Default)]
pub struct AuditOptions {
    /// Records from this time on.
    pub since: Option<Timestamp>,
    /// Records before this time.
    pub until: Option<Timestamp>,
}

/// The offsets of records in retry topics, and of dead letters that the store does not have yet.
type Unstored = BTreeMap<(String, i32), Vec<i64>>;

struct Auditor<'a, F> {
    recovery: &'a Recovery,
    books: &'a Books,
    options: AuditOptions,
    has_store: bool,
    unstored: Unstored,
    spill: Spill,
    audit: Audit,
    progress: F,
}

impl Recovery {
    /// Accounts for each record in the source topics, and changes nothing. It is exact also while
    /// the engine runs. `progress` is told how many records and rows have been read.
    pub fn audit(
        &self,
        books: &Books,
        options: AuditOptions,
        progress: impl FnMut(u64),
    ) -> Result<Audit> {
        self.load_rules()?;
        let partitions = self.source_partitions()?;
        let has_store = self.store.exists()?;
        let records = partitions.iter().map(|partition| partition.end - partition.first).sum();
        let mut auditor = Auditor {
            recovery: self,
            books,
            options,
            has_store,
            unstored: self.unstored(has_store)?,
            spill: Spill::new(records)?,
            audit: Audit::new(books),
            progress,
        };
        for partition in &partitions {
            let since =
                options.since.map(|since| self.client.offset_at(partition, since.as_millisecond()));
            auditor.read_records(partition, since.transpose()?.unwrap_or(partition.first))?;
        }
        books.rows(|posting| auditor.take_row(&posting).map_err(Failure::fatal))?;
        // Records that came meanwhile may have their rows in the snapshot.
        for mut now in self.source_partitions()? {
            let then = partitions
                .iter()
                .find(|then| (&then.topic, then.partition) == (&now.topic, now.partition));
            now.committed = None;
            auditor.read_records(&now, then.map_or(0, |then| then.end).max(now.first))?;
        }
        let Auditor { spill, mut audit, .. } = auditor;
        matching::reconcile(spill, books, self.client.topics(), &mut audit)?;
        Ok(audit)
    }

    fn source_partitions(&self) -> Result<Vec<PartitionStart>> {
        let each = self.client.topics().iter().map(|topic| self.client.partitions(topic));
        Ok(each.collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn unstored(&self, has_store: bool) -> Result<Unstored> {
        let mut unstored = Unstored::new();
        self.client.postponed(|at| {
            unstored.entry((at.topic, at.partition)).or_default().push(at.offset)
        })?;
        let bookmarks = if has_store { self.bookmarks()? } else { Vec::new() };
        for topic in self.dead_letter_topics() {
            for partition in self.client.partitions(&topic)? {
                let bookmark = bookmarks
                    .iter()
                    .find(|at| at.topic == topic && at.partition == partition.partition);
                let from = bookmark.map_or(0, |at| at.offset).max(partition.first);
                self.client.read(&partition, from..partition.end, |record| {
                    let letter = foreign::read(&record)?;
                    if letter.group.is_none_or(|group| group == self.group()) {
                        let at = letter.record.position();
                        unstored.entry((at.topic, at.partition)).or_default().push(at.offset);
                    }
                    Ok::<_, Error>(())
                })?;
            }
        }
        unstored.values_mut().for_each(|offsets| offsets.sort_unstable());
        Ok(unstored)
    }
}

/// One partition's stored letters, read alongside its records.
struct Letters {
    ahead: VecDeque<Standing>,
    /// Where the next batch starts, if there is one.
    next: Option<Origin>,
}

impl Letters {
    fn of(&mut self, recovery: &Recovery, record: &Record) -> Result<Option<Standing>> {
        loop {
            match (self.ahead.pop_front_if(|it| it.origin.offset <= record.offset()), &self.next) {
                (Some(it), _)
                    if it.origin.offset == record.offset()
                        && [-1, record.timestamp().unwrap_or(-1)]
                            .contains(&it.origin.timestamp) =>
                {
                    return Ok(Some(it));
                }
                (Some(_), _) => {}
                (None, Some(from)) if self.ahead.is_empty() => {
                    let batch = recovery.store.read(|connection| {
                        letters::from_offset(connection, recovery.group(), from)
                    })?;
                    let last = batch.get(BATCH_LETTERS - 1).map(|last| last.origin.clone());
                    self.next = last
                        .map(|last| Origin { timestamp: last.timestamp.saturating_add(1), ..last });
                    self.ahead = batch.into();
                }
                (None, _) => return Ok(None),
            }
        }
    }
}

impl<F: FnMut(u64)> Auditor<'_, F> {
    fn read_records(&mut self, partition: &PartitionStart, from: i64) -> Result<()> {
        let (recovery, topic) = (self.recovery, partition.topic.clone());
        let topic_number =
            recovery.client.topics().iter().position(|source| *source == topic).unwrap_or(0);
        let unstored =
            self.unstored.remove(&(topic.clone(), partition.partition)).unwrap_or_default();
        let first = Origin {
            topic: topic.into(),
            partition: partition.partition,
            offset: from,
            timestamp: -1,
        };
        let mut letters = Letters { ahead: VecDeque::new(), next: self.has_store.then_some(first) };
        let [since, until] =
            [self.options.since, self.options.until].map(|at| at.map(Timestamp::as_millisecond));
        recovery.client.read(partition, from..partition.end, |record| {
            let timestamp = record.timestamp().unwrap_or(-1);
            let letter = letters.of(recovery, &record)?;
            let fate = match letter.as_ref().map(|letter| letter.state) {
                _ if since.is_some_and(|since| timestamp < since) => Fate::OutOfBounds,
                _ if until.is_some_and(|until| timestamp >= until) => Fate::OutOfBounds,
                Some(State::Resolved) if partition.committed.is_some() => Fate::Expected,
                Some(State::Superseded) => Fate::Skipped,
                Some(State::Discarded) => Fate::Discarded,
                Some(_) => Fate::Pending,
                None if unstored.binary_search(&record.offset()).is_ok() => Fate::Pending,
                None if partition.committed.is_none_or(|commit| record.offset() >= commit) => {
                    Fate::Unread
                }
                None => Fate::Expected,
            };
            let (partition, offset) = (partition.partition, record.offset());
            let place = Entry {
                fate,
                topic: topic_number as u32,
                partition,
                offset,
                timestamp,
                ..Entry::default()
            };
            self.take_record(record, letter, place)
        })
    }

    fn take_record(
        &mut self,
        mut record: Record,
        letter: Option<Standing>,
        mut entry: Entry,
    ) -> Result<()> {
        let mut produced = None;
        if let Some(letter) =
            letter.filter(|it| it.round > 0 && it.history.corrected_at().is_some())
        {
            produced = Some(Amount::of(self.books.posting(&record).amount.as_ref()));
            record = self.recovery.letter(letter.id)?.0.corrected(record);
        }
        // Today's rules may reject what landed under yesterday's, so only a skip counts.
        let is_filtered = matches!(self.recovery.rules.screen(&mut record), Ok(Screening::Skip));
        let deletes = self.books.options().mode == Mode::Upsert
            && self.recovery.client.tombstones() == Tombstones::Deliver;
        entry.is_tombstone = record.value().is_none();
        if entry.fate == Fate::Expected && (is_filtered || (entry.is_tombstone && !deletes)) {
            entry.fate = Fate::Skipped;
        }
        let posting = self.books.posting(&record);
        (entry.amount, entry.version) = (Amount::of(posting.amount.as_ref()), posting.version);
        if entry.fate != Fate::OutOfBounds {
            self.audit.count_record(
                produced.unwrap_or(entry.amount),
                entry.amount,
                posting.amount.as_ref(),
            );
        }
        self.tick();
        match posting.key.is_empty() && entry.fate != Fate::Expected {
            true => self.audit.settle_rowless(&entry),
            false => self.spill.add(&posting.key, &entry)?,
        }
        Ok(())
    }

    fn take_row(&mut self, posting: &weirline_sinks::Posting) -> Result<()> {
        let amount = Amount::of(posting.amount.as_ref());
        self.audit.table.add(amount);
        self.tick();
        self.spill
            .add(&posting.key, &Entry { amount, version: posting.version, ..Entry::default() })
    }

    fn tick(&mut self) {
        let read = self.audit.source.count + self.audit.table.count;
        if read.is_multiple_of(10_000) {
            (self.progress)(read);
        }
    }
}
