//! Reads and writes an engine's topics from outside its group.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::kafka::inspection::{Inspector, partitions_in, topic_error};
use crate::kafka::needs::Purpose;
use crate::kafka::producer::Producer;
use crate::kafka::reader::Reader;
use crate::kafka::{REQUEST_TIMEOUT, TopicPartition, log_id, offsets};
use crate::replay::Origin;
use crate::settings::Settings;
use crate::{
    Builder, Engine, Error, PartitionStart, Position, Record, ReviewEvent, Start, Tombstones,
};

/// Records that lie closer together than this are fetched in one read.
const WORTH_A_SEEK: i64 = 5000;

/// A record to run again, in the group of a [`Client`].
#[derive(Clone, Debug)]
pub struct ReplayRequest {
    /// The record, at its original position.
    pub record: Record,
    /// The [id](Client::topic_id) that its topic had when it held the record.
    pub topic_id: u32,
    /// Which replay of the record this is, from 1.
    pub round: u32,
    /// See [`Replay::is_forced`](crate::Replay::is_forced).
    pub forced: bool,
}

/// An engine's topics and commits, from outside its group. [`Builder::client`] makes one, and
/// `weirline-recovery` is built on it. Every request blocks.
pub struct Client {
    pub(crate) settings: Settings,
    inspector: OnceLock<Inspector>,
    producer: OnceLock<Producer>,
    reader: Mutex<Option<Reader>>,
    /// The own topics that are known to exist, each with a partition that it is known to have.
    provided: Mutex<BTreeMap<String, i32>>,
}

fn get_or_make<T>(
    cell: &OnceLock<T>,
    make: impl FnOnce() -> Result<T, Error>,
) -> Result<&T, Error> {
    cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
}

/// # Names
impl Client {
    pub(crate) fn new(settings: Settings) -> Self {
        let (inspector, producer, reader, provided) = Default::default();
        Self { settings, inspector, producer, reader, provided }
    }

    /// The engine's group.
    pub fn group(&self) -> &str {
        &self.settings.group
    }

    /// Its source topics.
    pub fn topics(&self) -> &[String] {
        &self.settings.topics
    }

    /// Its dead-letter and quarantine topics. There are none under the stop policy.
    pub fn dead_letter_topics(&self) -> Vec<String> {
        self.settings.dead_letter_topics().into_iter().map(|(topic, _)| topic.clone()).collect()
    }

    /// What it does with records whose value is null.
    pub fn tombstones(&self) -> Tombstones {
        self.settings.tombstones
    }

    /// Whether it has retry topics, through which a key's records can pass each other.
    pub fn uses_retry_topics(&self) -> bool {
        !self.settings.topic_delays.is_empty()
    }

    /// Who looks after its dead letters.
    pub fn owner(&self) -> Option<&str> {
        self.settings.owner.as_deref()
    }

    /// The topic that holds its [review events](ReviewEvent).
    pub fn review_topic(&self) -> String {
        self.settings.review_topic()
    }

    /// Sets up an engine of another group, with the same brokers and client properties.
    pub fn engine(&self, group: impl Into<String>) -> Builder {
        let mut engine = Engine::builder(&self.settings.brokers, group);
        engine.settings.properties = self.settings.properties.clone();
        engine.settings.consumer_properties = self.settings.consumer_properties.clone();
        engine.settings.tokens = self.settings.tokens.clone();
        // Several processes may be given the same config.
        engine.settings.properties.remove("group.instance.id");
        engine.settings.consumer_properties.remove("group.instance.id");
        engine
    }
}

/// # Reading
impl Client {
    pub(crate) fn inspector(&self) -> Result<&Inspector, Error> {
        let inspector = get_or_make(&self.inspector, || Inspector::connect(&self.settings))?;
        inspector.authorize().map(|()| inspector)
    }

    /// A topic's partitions, with the group's commits. There are none if it does not exist.
    pub fn partitions(&self, topic: &str) -> Result<Vec<PartitionStart>, Error> {
        let inspector = self.inspector()?;
        let metadata = inspector.describe(topic, Duration::ZERO)?;
        let is_source = self.settings.topics.iter().any(|source| source == topic);
        match topic_error(&metadata) {
            Some(rdkafka::error::RDKafkaErrorCode::UnknownTopicOrPartition) if !is_source => {
                Ok(Vec::new())
            }
            Some(code) => Err(inspector.unreadable(topic, code)),
            None => inspector.starts(&partitions_in(&metadata), Start::Earliest),
        }
    }

    /// What tells a topic from one made anew under the same name. 0 if the brokers have no ids.
    pub fn topic_id(&self, topic: &str) -> Result<u32, Error> {
        let inspector = self.inspector()?;
        log_id(&inspector.consumer, topic).map_err(|error| inspector.unreachable(&error))
    }

    /// A partition's first offset whose timestamp is `milliseconds` or later, or else its end.
    pub fn offset_at(&self, partition: &PartitionStart, milliseconds: i64) -> Result<i64, Error> {
        let inspector = self.inspector()?;
        let found = offsets::at_times(
            &inspector.consumer,
            &[partition.name()],
            &[milliseconds],
            REQUEST_TIMEOUT,
        );
        Ok(found.map_err(|error| inspector.unreachable(&error))?[0].unwrap_or(partition.end))
    }

    /// Gives each record of a partition in `offsets`, which must not start below its first.
    /// `each` must not read with this client.
    pub fn read<E: From<Error>>(
        &self,
        partition: &PartitionStart,
        offsets: Range<i64>,
        each: impl FnMut(Record) -> Result<(), E>,
    ) -> Result<(), E> {
        self.read_from(&partition.name(), offsets, each)
    }

    pub(crate) fn read_from<E: From<Error>>(
        &self,
        name: &TopicPartition,
        offsets: Range<i64>,
        each: impl FnMut(Record) -> Result<(), E>,
    ) -> Result<(), E> {
        if offsets.is_empty() {
            return Ok(());
        }
        let mut reader = self.reader.lock();
        let reader = match &mut *reader {
            Some(reader) => reader,
            none => none.insert(Reader::new(&self.settings)?),
        };
        reader.read(name, offsets, each)
    }

    /// Gives the records at `offsets`, which must be in order.
    pub(crate) fn read_at(
        &self,
        name: &TopicPartition,
        offsets: &[i64],
        mut each: impl FnMut(Record) -> Result<(), Error>,
    ) -> Result<(), Error> {
        offsets.chunk_by(|a, b| b - a < WORTH_A_SEEK).try_for_each(|near| {
            self.read_from(name, near[0]..near[near.len() - 1] + 1, |record| {
                near.binary_search(&record.offset()).map_or(Ok(()), |_| each(record))
            })
        })
    }

    /// Gives the position of each record that the group has yet to take from a retry topic. One that
    /// moves on meanwhile is still given, or is by then applied or dead-lettered.
    pub fn postponed(&self, mut each: impl FnMut(Position)) -> Result<(), Error> {
        for source in self.topics() {
            for stage in 1..=self.inspector()?.retry_stages(source)? {
                for waiting in self.partitions(&self.settings.retry_topic(source, stage))? {
                    self.read(&waiting, waiting.start.max(waiting.first)..waiting.end, |record| {
                        if let Ok(Some(origin)) = Origin::take_from(&mut record.headers().collect())
                        {
                            each(Position {
                                topic: source.clone(),
                                partition: waiting.partition,
                                offset: origin.offset,
                            });
                        }
                        Ok::<_, Error>(())
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Those of the records at `positions` that the topics still have.
    pub fn fetch(
        &self,
        positions: impl IntoIterator<Item = Position>,
    ) -> Result<BTreeMap<Position, Record>, Error> {
        let mut wanted = BTreeMap::<String, BTreeMap<i32, Vec<i64>>>::new();
        for Position { topic, partition, offset } in positions {
            wanted.entry(topic).or_default().entry(partition).or_default().push(offset);
        }
        let mut found = BTreeMap::new();
        for (topic, mut partitions) in wanted {
            for partition in self.partitions(&topic)? {
                let mut offsets = partitions.remove(&partition.partition).unwrap_or_default();
                offsets.retain(|offset| (partition.first..partition.end).contains(offset));
                offsets.sort_unstable();
                self.read_at(&partition.name(), &offsets, |record| {
                    found.insert(record.position(), record.detached());
                    Ok(())
                })?;
            }
        }
        Ok(found)
    }
}

/// # Writing
///
/// Each creates the topics that it needs, and returns when the brokers have confirmed everything.
impl Client {
    fn producer(&self) -> Result<&Producer, Error> {
        get_or_make(&self.producer, || Producer::for_private_topics(&self.settings, "replays"))
    }

    fn provide(&self, topic: &str, partition: i32, purpose: Purpose<'_>) -> Result<(), Error> {
        let mut provided = self.provided.lock();
        if provided.get(topic).is_none_or(|&known| known < partition) {
            self.inspector()?.provide(topic, purpose)?;
            self.producer.get().iter().for_each(|producer| producer.refresh(topic));
            provided.insert(topic.into(), partition);
        }
        Ok(())
    }

    /// Creates the dead-letter, quarantine and review topics that are missing.
    pub fn create_topics(&self) -> Result<(), Error> {
        self.dead_letter_topics()
            .iter()
            .try_for_each(|topic| self.provide(topic, 0, Purpose::DeadLetters))?;
        self.provide(&self.review_topic(), 0, Purpose::Review)
    }

    /// Adds events to the review topic.
    pub fn announce(&self, events: &[ReviewEvent]) -> Result<(), Error> {
        let (topic, producer) = (self.review_topic(), self.producer()?);
        self.provide(&topic, 0, Purpose::Review)?;
        let refused = |error| Error::Kafka(format!("\"{topic}\" does not take an event: {error}"));
        pollster::block_on(producer.send_events(&topic, events)).map_err(refused)
    }

    /// Hands records to the members that own their partitions, in order. Gives those that the
    /// replay topic can never take, by their places in `requests`, each with the reason.
    pub fn replay(&self, requests: &[ReplayRequest]) -> Result<Vec<(usize, String)>, Error> {
        self.send_back(requests.iter().map(|ReplayRequest { record, topic_id, round, forced }| {
            let mut origin = Origin::new(self.group(), record, *topic_id, *round);
            origin.forced = *forced;
            (record, origin)
        }))
    }

    /// Provides the private topics that the policies write to for a source partition.
    pub(crate) fn provide_for(
        &self,
        TopicPartition { topic: source, partition }: &TopicPartition,
    ) -> Result<(), Error> {
        for (topic, purpose) in self.settings.policy_topics(source) {
            self.provide(&topic, *partition, purpose)?;
        }
        if self.holds_keys() {
            self.provide_way_back(source, *partition)?;
        }
        Ok(())
    }

    /// Provides what a partition needs before anything can come back to it.
    fn provide_way_back(&self, source: &str, partition: i32) -> Result<Arc<str>, Error> {
        // The engine finds a replay topic by itself, and then needs this one for its receipts.
        self.provide(&self.review_topic(), 0, Purpose::Review)?;
        let topic = self.settings.replay_topic(source);
        self.provide(&topic, partition, Purpose::Comebacks(source))?;
        Ok(topic.into())
    }

    pub(crate) fn send_back<'a>(
        &self,
        records: impl Iterator<Item = (&'a Record, Origin)>,
    ) -> Result<Vec<(usize, String)>, Error> {
        let (producer, mut topics) = (self.producer()?, BTreeMap::<_, Arc<str>>::new());
        let [mut firsts, mut rest] = [Vec::new(), Vec::new()];
        for (place, (record, origin)) in records.enumerate() {
            let (topic, wave) = match topics.entry((record.topic(), record.partition())) {
                // Until it has stored one batch of a producer, a broker takes them in any order.
                Entry::Vacant(new) => (
                    new.insert(self.provide_way_back(record.topic(), record.partition())?),
                    &mut firsts,
                ),
                Entry::Occupied(known) => (known.into_mut(), &mut rest),
            };
            let output = origin.carry(record, topic.clone());
            wave.push(async move { (place, producer.send(&output).await) });
        }
        let mut unfit = Vec::new();
        for (place, sent) in
            [firsts, rest].into_iter().flat_map(|wave| pollster::block_on(join_all(wave)))
        {
            match sent {
                Ok(_) => {}
                Err(why) if why.is_unfit() => unfit.push((place, why.to_string())),
                Err(why) => {
                    return Err(Error::Kafka(format!("the replay topic takes nothing: {why}")));
                }
            }
        }
        Ok(unfit)
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").field("group", &self.group()).finish_non_exhaustive()
    }
}
