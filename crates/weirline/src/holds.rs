//! The holds topic: a copy of each dead letter that holds its key. This is a stored format: see
//! `docs/formats.md`.
//!
//! It is compacted, and has a partition for each of the source's. A tombstone ends a hold.

use std::collections::BTreeMap;

use rdkafka::Offset;
use weirline_core::{Errand, HeldRecord, HoldReason};

use crate::kafka::{REQUEST_TIMEOUT, TopicPartition, offsets};
use crate::replay::{Holding, Origin};
use crate::settings::Settings;
use crate::{Client, Error, Output, Record, Replay};

/// Of copies that are sent back at a time.
const BATCH_BYTES: usize = 4 << 20;

/// A key whose records wait under the [`HoldKey`](crate::DeadLetterPolicy::HoldKey) policy.
#[derive(Clone)]
#[non_exhaustive]
pub struct HeldKey {
    /// Its source topic.
    pub topic: String,
    /// Its partition.
    pub partition: i32,
    /// The key.
    pub key: Vec<u8>,
    /// The letter that it waits for, and then those behind that one.
    pub letters: Vec<HeldLetter>,
}

/// A dead letter of a [`HeldKey`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HeldLetter {
    /// Its record's offset.
    pub offset: i64,
    /// Its record's timestamp, or -1.
    pub timestamp: i64,
    pub(crate) held: HeldRecord,
}

// Keys stay out of logs.
impl std::fmt::Debug for HeldKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "HeldKey({}[{}], {} letters)", self.topic, self.partition, self.letters.len())
    }
}

/// `log` is the id of the topic that the group reads now.
pub(crate) fn end_of(settings: &Settings, record: &Record, log: u32) -> Output {
    let key =
        [format!("{log:x}:{}:", record.offset()).as_bytes(), record.key().unwrap_or_default()]
            .concat();
    Output {
        partition: Some(record.partition()),
        ..Output::to(settings.holds_topic(record.topic())).key(key)
    }
}

pub(crate) fn start_of(
    settings: &Settings,
    record: &Record,
    log: u32,
    reason: HoldReason,
) -> Output {
    let topic_id = record.comeback().map_or(log, Replay::topic_id);
    let mut origin =
        Origin::new(&settings.group, record, topic_id, record.replay().map_or(0, Replay::round));
    origin.held = Some(Holding { reason, is_tombstone: record.value().is_none() });
    let Output { topic, key, .. } = end_of(settings, record, log);
    let copy = origin.carry(record, topic);
    Output { key, value: Some(copy.value.clone().unwrap_or_default()), ..copy }
}

/// The topic's id, the offset and the record's own key.
fn read_key(entry: &Record) -> Option<(u32, i64, &[u8])> {
    let mut parts = entry.key()?.splitn(3, |&byte| byte == b':');
    let log = u32::from_str_radix(str::from_utf8(parts.next()?).ok()?, 16).ok()?;
    Some((log, str::from_utf8(parts.next()?).ok()?.parse().ok()?, parts.next()?))
}

/// The held record as it was in `source`, unless the entry is a tombstone or not this group's.
fn read_entry(
    entry: &Record,
    source: &str,
    group: &str,
) -> Result<Option<(Record, Origin, HoldReason)>, Error> {
    let mut headers = Vec::from_iter(entry.headers());
    let origin = Origin::take_from(&mut headers).map_err(|later| Error::Topic {
        topic: entry.topic().into(),
        reason: format!("has a hold of format {later}, which needs a later release"),
    })?;
    let read = || {
        let mut origin = origin.filter(|origin| origin.group == group)?;
        let (Holding { reason, is_tombstone }, (_, _, key)) =
            (origin.held.take()?, read_key(entry)?);
        let record =
            Record::builder().topic(source).partition(entry.partition()).offset(origin.offset);
        let value = (!is_tombstone).then_some(entry.value()?);
        Some((
            record.timestamp(origin.timestamp).contents(Some(key), value, headers).build(),
            origin,
            reason,
        ))
    };
    Ok(read())
}

/// # Held keys
impl Client {
    /// Whether the engine's policy is [`HoldKey`](crate::DeadLetterPolicy::HoldKey).
    pub fn holds_keys(&self) -> bool {
        self.settings.holds_keys()
    }

    /// Every key that is held. This reads all the records that wait.
    pub fn held_keys(&self) -> Result<Vec<HeldKey>, Error> {
        let mut all = Vec::new();
        for source in self.topics() {
            let log = self.topic_id(source)?;
            for found in self.partitions(&self.settings.holds_topic(source))? {
                all.extend(self.read_holds(source, &found.name(), found.first..found.end, log)?);
            }
        }
        Ok(all)
    }

    /// Tells the engine that these records are given up, and so hold their keys no longer.
    pub fn discard(&self, records: &[Record]) -> Result<(), Error> {
        let bare = |it: &Record| {
            let record =
                Record::builder().topic(it.topic()).partition(it.partition()).offset(it.offset());
            Some(record.key(it.key()?).build())
        };
        let is_read =
            |record: &&Record| self.topics().iter().any(|source| source == record.topic());
        let mut bare = Vec::from_iter(records.iter().filter(is_read).filter_map(bare));
        // The first of a key would set off those behind it.
        bare.sort_by_key(|record| std::cmp::Reverse(record.offset()));
        self.send_errands(
            bare.iter().map(|it| (it, Origin::new(self.group(), it, 0, 0))),
            Errand::Discard,
        )
    }

    fn send_errands<'a>(
        &self,
        records: impl Iterator<Item = (&'a Record, Origin)>,
        errand: Errand,
    ) -> Result<(), Error> {
        let with_errand = |(record, mut origin): (_, Origin)| {
            origin.errand = errand;
            (record, origin)
        };
        match self.send_back(records.map(with_errand))?.pop() {
            Some((_, why)) => {
                Err(Error::Kafka(format!("the replay topic does not take a held record: {why}")))
            }
            None => Ok(()),
        }
    }

    /// The holds of a partition that has just been assigned.
    pub(crate) fn load_holds(
        &self,
        source: &TopicPartition,
        log: u32,
    ) -> Result<Vec<HeldKey>, Error> {
        let name = self.holds_of(source);
        let inspector = self.inspector()?;
        let bound = |which| {
            let found = offsets::bounds(
                &inspector.consumer,
                std::slice::from_ref(&name),
                which,
                REQUEST_TIMEOUT,
            );
            found.map(|found| found[0]).map_err(|error| inspector.unreachable(&error))
        };
        self.read_holds(&source.topic, &name, bound(Offset::Beginning)?..bound(Offset::End)?, log)
    }

    fn holds_of(&self, source: &TopicPartition) -> TopicPartition {
        TopicPartition { topic: self.settings.holds_topic(&source.topic).into(), ..*source }
    }

    fn read_holds(
        &self,
        source: &str,
        name: &TopicPartition,
        offsets: std::ops::Range<i64>,
        log: u32,
    ) -> Result<Vec<HeldKey>, Error> {
        let mut keys = foldhash::HashMap::<Vec<u8>, BTreeMap<i64, HeldLetter>>::default();
        self.read_from(name, offsets, |entry| {
            let Some((_, offset, key)) = read_key(&entry).filter(|&(of, ..)| of == log) else {
                return Ok(());
            };
            if let Some((_, Origin { timestamp, .. }, reason)) =
                read_entry(&entry, source, self.group())?
            {
                let held = HeldRecord { offset, kept_at: entry.offset(), reason };
                keys.entry(key.into())
                    .or_default()
                    .insert(offset, HeldLetter { offset, timestamp, held });
            } else if let Some(letters) = keys.get_mut(key).filter(|_| entry.value().is_none()) {
                letters.remove(&offset);
                if letters.is_empty() {
                    keys.remove(key);
                }
            }
            Ok::<_, Error>(())
        })?;
        let held = |(key, letters): (_, BTreeMap<_, _>)| HeldKey {
            topic: source.into(),
            partition: name.partition,
            key,
            letters: letters.into_values().collect(),
        };
        Ok(keys.into_iter().map(held).collect())
    }

    /// Sends the copies at these offsets of the holds topic back, and says whether it found all.
    pub(crate) fn release(
        &self,
        source: &TopicPartition,
        mut kept_at: Vec<i64>,
    ) -> Result<bool, Error> {
        kept_at.sort_unstable();
        kept_at.dedup();
        let (mut batch, mut bytes, mut found) = (Vec::new(), 0, 0);
        let send = |batch: Vec<(Record, Origin)>| {
            let (records, origins): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            self.send_errands(records.iter().zip(origins), Errand::Release)
        };
        self.read_at(&self.holds_of(source), &kept_at, |entry| {
            if let Some((record, mut origin, _)) = read_entry(&entry, &source.topic, self.group())?
            {
                origin.round += 1;
                (bytes, found) = (bytes + Output::copy_of(&entry, "").size(), found + 1);
                batch.push((record, origin));
            }
            match bytes >= BATCH_BYTES {
                true => send(std::mem::take(&mut batch)).map(|()| bytes = 0),
                false => Ok(()),
            }
        })?;
        send(batch).map(|()| found == kept_at.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_sample_of_version_1_is_read_and_written() {
        let json = r#"{"version":1,"group":"g","offset":7,"timestamp":9,"topic_id":171,"round":0,"forced":false,"errand":"replay","held":{"reason":"follows","is_tombstone":true}}"#;
        let entry = Record::builder()
            .key("ab:7:a:b")
            .value("")
            .header("h", "v")
            .header("x-weirline-origin", json);
        let (record, _, reason) = read_entry(&entry.clone().build(), "t", "g").unwrap().unwrap();
        assert_eq!(
            (record.id().as_str(), record.key(), record.value()),
            ("t:0:7:9", Some(&b"a:b"[..]), None)
        );
        let written = start_of(&Settings::new(String::new(), "g".into()), &record, 0xab, reason);
        assert_eq!(
            written,
            Output { partition: Some(0), ..Output::copy_of(&entry.build(), "g.t.holds") }
        );
    }
}
