//! Held keys: what each waits for, and what waits behind that.

use std::cmp::Reverse;

use jiff::Timestamp;
use serde::Serialize;
use weirline::{HELD_KEY, HeldKey, HeldLetter};

use crate::store::database::Connection;
use crate::store::letters::{self, Origin};
use crate::{Recovery, Result, State};

const MOST_WAITERS: usize = 20;
const LONGEST_KEY: usize = 100;

/// The keys that the `hold_key` policy holds.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Holds {
    /// How many there are.
    pub keys: usize,
    /// How many records wait behind their first letters.
    pub waiting: usize,
    /// Those with the most waiting.
    pub holds: Vec<Hold>,
}

/// One held key.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Hold {
    /// Its topic.
    pub topic: String,
    /// Its partition.
    pub partition: i32,
    /// The start of the key, as text.
    pub key: String,
    /// The letter to replay or discard.
    pub first: Waiter,
    /// How many wait behind that one.
    pub waiting: usize,
    /// The first 20 of them, in order.
    pub behind: Vec<Waiter>,
}

/// A dead letter of a held key. All but its offset is missing until the store has it.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Waiter {
    /// Its record's offset.
    pub offset: i64,
    /// What commands take.
    pub id: Option<i64>,
    /// Where it stands.
    pub state: Option<State>,
    /// The sort of its latest failure.
    pub error_class: Option<String>,
    /// That failure, in words.
    pub error_message: Option<String>,
    /// When it first failed.
    pub failed_at: Option<Timestamp>,
}

impl Recovery {
    /// The `limit` held keys with the most waiting. It reads them from Kafka, where the engine
    /// keeps them.
    pub fn holds(&self, limit: usize) -> Result<Holds> {
        let mut all = self.client.held_keys()?;
        let (keys, waiting) = (all.len(), all.iter().map(|held| held.letters.len() - 1).sum());
        all.sort_unstable_by_key(|held| {
            (Reverse(held.letters.len()), held.letters[0].offset, held.partition)
        });
        let holds = all.into_iter().take(limit).map(|held| self.describe(held));
        Ok(Holds { keys, waiting, holds: holds.collect::<Result<_>>()? })
    }

    fn describe(&self, HeldKey { topic, partition, key, letters, .. }: HeldKey) -> Result<Hold> {
        let origin = |&HeldLetter { offset, timestamp, .. }| Origin {
            topic: topic.as_str().into(),
            partition,
            offset,
            timestamp,
        };
        let origins = Vec::from_iter(letters.iter().take(1 + MOST_WAITERS).map(origin));
        let known =
            self.store.read(|connection| letters::at(connection, self.group(), &origins))?;
        let mut waiters =
            origins.iter().map(|origin| match known.iter().find(|it| it.origin == *origin) {
                None => Waiter { offset: origin.offset, ..Waiter::default() },
                Some(letter) => Waiter {
                    offset: origin.offset,
                    id: Some(letter.id),
                    state: Some(letter.state),
                    error_class: Some(letter.class.to_string()),
                    error_message: Some(letter.message.clone()),
                    failed_at: Some(letter.failed_at),
                },
            });
        let (first, key) = (waiters.next().unwrap_or_default(), &key[..key.len().min(LONGEST_KEY)]);
        let (key, waiting) = (String::from_utf8_lossy(key).into(), letters.len() - 1);
        Ok(Hold { behind: waiters.collect(), topic, partition, key, first, waiting })
    }

    /// Whether a letter of this class is one that the engine runs by itself when its turn comes.
    pub(crate) fn is_follower(&self, class: &str) -> bool {
        class == HELD_KEY && self.client.holds_keys()
    }

    /// Tells the engine that those of these letters that are closed hold their keys no longer.
    pub(crate) fn lift_holds(&self, connection: &Connection, ids: &[i64]) -> Result<()> {
        if !self.client.holds_keys() {
            return Ok(());
        }
        // The last first, as the first of a key sets off those behind it.
        letters::load(
            connection,
            self.group(),
            &Vec::from_iter(ids.iter().rev().copied()),
            |mut batch| {
                batch.retain(|letter| {
                    !matches!(letter.state, State::PendingReview | State::Replaying)
                });
                let originals = self.originals(&batch)?.into_iter().zip(batch);
                let records = originals
                    .map(|(found, letter)| found.map_or(letter.record, |(record, _)| record));
                Ok(self.client.discard(&Vec::from_iter(records)).map(|()| true)?)
            },
        )
    }
}
