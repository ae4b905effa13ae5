//! The recovery group, which reads the dead-letter and review topics into the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use parking_lot::Mutex;
use weirline::{
    Builder, DeadLetterPolicy, Failure, OnGap, Ordering, Position, Record, ReviewEvent,
};

use crate::store::database::{Connection, values};
use crate::store::letters::{self, Origin};
use crate::store::{events, merge};
use crate::{Error, Recovery, Result, foreign, now};

/// In one transaction.
const MOST_EVENTS: usize = 20_000;
const PULSE: Duration = Duration::from_secs(2);
/// With no pulse for this long, nothing is taken to be filling the store.
const SILENCE_MS: i64 = 7000;

/// The next offset that this process has stored of each partition.
type Stored = Mutex<BTreeMap<(String, i32), i64>>;

fn to_failure(error: Error) -> Failure {
    match error {
        Error::Unreadable(failure) => failure,
        Error::Store(_) => Failure::unavailable(error),
        _ => Failure::fatal(error),
    }
}

impl Recovery {
    /// The engine of the recovery group, `<group>.recovery`. Say when it is to stop, and give it to
    /// [`run`](Self::run).
    pub fn engine(&self) -> Builder {
        let engine = self.client.engine(self.recovery_group());
        let topics = self.dead_letter_topics().into_iter().chain([self.client.review_topic()]);
        let recovery = self.clone();
        topics
            .fold(engine, Builder::topic)
            .ordering(Ordering::Partition)
            .dead_letter_policy(DeadLetterPolicy::Stop)
            .on_gap(OnGap::Continue)
            .memory(64 << 20)
            .concurrency(2)
            .batch_max_records(5000)
            .timeout(Duration::MAX)
            .bookmarks(move || recovery.bookmarks().map_err(to_failure))
    }

    /// Fills the store from the topics until `engine` stops, and sends on what reviewers have left
    /// unsent. It creates the topics that are missing.
    pub async fn run(&self, engine: Builder) -> Result<()> {
        let (ready, prepared) = tokio::sync::oneshot::channel();
        let (running, ended) = channel::<()>();
        let recovery = self.clone();
        let tender =
            std::thread::Builder::new().name("weirline-recovery".into()).spawn(move || {
                let outcome = recovery.client.create_topics();
                if outcome.is_ok() & ready.send(outcome).is_ok() {
                    recovery.tend(&ended);
                }
            })?;
        prepared.await.map_err(std::io::Error::other)??;

        let (recovery, stored) = (self.clone(), Arc::<Stored>::default());
        let take =
            move |records: Vec<Record>| recovery.take_in(&records, &stored).map_err(to_failure);
        let outcome = engine.run_blocking_batch(take).await;
        drop(running);
        let (done, has_ended) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || done.send(tender.join().is_ok()));
        has_ended.await.map_err(std::io::Error::other)?;
        Ok(outcome?)
    }

    /// Whether a process is filling the store, so that outcomes of replays will reach it.
    pub fn is_running(&self) -> Result<bool> {
        let query = "SELECT seen_ms FROM dead_letter_intakes WHERE consumer_group = $1";
        let mut seen =
            self.store.read(|connection| connection.query(query, values![self.group()]))?;
        Ok(seen.pop().is_some_and(|mut row| now() - row.integer() < SILENCE_MS))
    }

    fn tend(&self, ended: &Receiver<()>) {
        let pulse = |at: i64| {
            let upsert = "INSERT INTO dead_letter_intakes VALUES ($1, $2) \
                          ON CONFLICT (consumer_group) DO UPDATE SET seen_ms = excluded.seen_ms";
            self.store.write(|tx| tx.query(upsert, values![self.group(), at])).map(drop)
        };
        let mut was_well = true;
        loop {
            let outcome = pulse(now()).and_then(|()| self.relay());
            let outcome = outcome.and_then(|_| self.store.read(letters::sweep));
            if let (Err(error), true) = (&outcome, was_well) {
                tracing::warn!("reviewers' actions may wait to be sent: {error}");
            }
            was_well = outcome.is_ok();
            if ended.recv_timeout(PULSE) != Err(RecvTimeoutError::Timeout) {
                return drop(was_well.then(|| pulse(0)));
            }
        }
    }

    pub(crate) fn bookmarks(&self) -> Result<Vec<Position>> {
        let query = "SELECT topic, kafka_partition, next_offset FROM dead_letter_bookmarks WHERE consumer_group = $1";
        let rows = self.store.read(|connection| connection.query(query, values![self.group()]))?;
        let read = |mut row: crate::store::database::Row| Position {
            topic: row.text(),
            partition: row.integer() as i32,
            offset: row.integer(),
        };
        Ok(rows.into_iter().map(read).collect())
    }

    fn take_in(&self, records: &[Record], stored: &Stored) -> Result<()> {
        let (mut letters, mut events) = (Vec::new(), Vec::new());
        let last = records[records.len() - 1].position();
        if last.topic == self.client.review_topic() {
            for record in records {
                events.extend(self.news_in(record)?);
                if events.len() >= MOST_EVENTS {
                    self.store.write(|tx| {
                        merge::receive(tx, self.group(), &[], std::mem::take(&mut events))
                    })?;
                }
            }
        } else {
            letters = records.iter().map(foreign::read).collect::<Result<_, _>>()?;
            // Groups can share a dead-letter topic, and each looks after its own.
            letters
                .retain(|letter| letter.group.as_deref().is_none_or(|group| group == self.group()));
        }
        let partition = (last.topic.clone(), last.partition);
        let expected =
            stored.lock().get(&partition).copied().filter(|&next| next <= records[0].offset());
        self.store.write(|tx| {
            self.move_bookmark(tx, &last, expected.unwrap_or(0))?;
            merge::receive(tx, self.group(), &letters, events)
        })?;
        stored.lock().insert(partition, last.offset + 1);
        Ok(())
    }

    /// A record's events enter the store together, so one of them tells whether it has them all.
    /// It has, if a reviewer made them in this store.
    fn news_in(&self, record: &Record) -> Result<Vec<ReviewEvent>> {
        let events = ReviewEvent::read(record)?;
        let Some(first) = events.first().filter(|first| first.who.is_some() && events.len() > 1)
        else {
            return Ok(events);
        };
        let origin = Origin::parse(&first.record);
        let known = self.store.read(|connection| letters::at(connection, self.group(), &origin))?;
        let logged =
            known.iter().map(|letter| self.store.read(|connection| events::of(connection, letter)));
        let has_them = logged.collect::<Result<Vec<_>>>()?.concat().contains(first);
        Ok(if has_them { Vec::new() } else { events })
    }

    fn move_bookmark(&self, tx: &Connection, last: &Position, expected: i64) -> Result<()> {
        let key = values![self.group(), &last.topic, last.partition];
        let query = "SELECT next_offset FROM dead_letter_bookmarks \
                     WHERE consumer_group = $1 AND topic = $2 AND kafka_partition = $3";
        let found = tx.query(query, key.clone())?.pop().map_or(0, |mut row| row.integer());
        if found < expected {
            let why = "the review store has lost letters that it had; start again to rebuild it";
            return Err(Error::Refused(why.into()));
        }
        let upsert = "INSERT INTO dead_letter_bookmarks VALUES ($1, $2, $3, $4) ON CONFLICT \
                      (consumer_group, topic, kafka_partition) DO UPDATE SET next_offset = excluded.next_offset";
        tx.query(upsert, [key, values![found.max(last.offset + 1)]].concat()).map(drop)
    }
}
