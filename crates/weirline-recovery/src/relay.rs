//! Sends the outbox to Kafka: each action to the review topic, and each replay to its group.
//!
//! An action is in the store before anything is sent, and leaves the outbox only once the brokers
//! have it. So a kill at any point sends it again, by the next command or the recovery group.

use std::collections::BTreeMap;

use weirline::{Record, ReplayRequest, ReviewAction, ReviewEvent};

use crate::store::database::Connection;
use crate::store::events::{self, Posted};
use crate::store::letters::{self, Standing};
use crate::store::merge;
use crate::{Letter, Recovery, Result, State, now};

/// A letter that cannot be replayed, with the sort of failure and its words.
pub(crate) struct Unsent {
    pub(crate) id: i64,
    pub(crate) class: &'static str,
    pub(crate) why: String,
}

/// The record to run, and the id of the topic that held it.
pub(crate) type Original = Result<(Record, u32), Unsent>;

impl Recovery {
    /// Empties the outbox. Gives the replays that could not be sent, which are pending again.
    pub(crate) fn relay(&self) -> Result<Vec<Unsent>> {
        let (group, mut unsent) = (self.group(), Vec::new());
        if !self.store.read(|connection| events::has_posted(connection, group))? {
            return Ok(unsent);
        }
        self.store.as_sole_sender(|connection| {
            while let Some(posted) = events::next_posted(connection, group)? {
                self.client.announce(&posted.events)?;
                if posted.events.iter().any(|event| event.action == ReviewAction::Discarded) {
                    self.lift_holds(connection, &posted.letter_ids)?;
                }
                let failed = self.send_replays(connection, &posted)?;
                self.store.write(|tx| {
                    events::mark_sent(tx, &posted).and_then(|()| self.fail(tx, &failed))
                })?;
                unsent.extend(failed);
            }
            Ok(unsent)
        })
    }

    fn fail(&self, tx: &Connection, unsent: &[Unsent]) -> Result<()> {
        let ids = Vec::from_iter(unsent.iter().map(|it| it.id));
        let (standings, at) = (letters::with_ids(tx, self.group(), &ids)?, now());
        let failure = |(letter, Unsent { class, why, .. }): (&Standing, &Unsent)| {
            let mut event =
                ReviewEvent::new(letter.origin.record_id(), ReviewAction::Failed, letter.round, at);
            (event.class, event.why) = (Some((*class).into()), Some(why.clone()));
            event
        };
        let failures = Vec::from_iter(standings.iter().zip(unsent).map(failure));
        merge::act(tx, self.group(), standings, &failures)
    }

    fn send_replays(&self, connection: &Connection, posted: &Posted) -> Result<Vec<Unsent>> {
        let mut unsent = Vec::new();
        if posted.events.iter().any(|event| event.action != ReviewAction::Replayed) {
            return Ok(unsent);
        }
        let asked = foldhash::HashMap::from_iter(posted.letter_ids.iter().zip(&posted.events));
        letters::load(connection, self.group(), &posted.letter_ids, |mut batch| {
            // One that was sent just before a kill may have its outcome already.
            batch.retain(|it| {
                it.state == State::Replaying && it.replay_count == asked[&it.id].round
            });
            let (mut ids, mut requests) = (Vec::new(), Vec::new());
            for (letter, original) in batch.iter().zip(self.originals(&batch)?) {
                let event = asked[&letter.id];
                match original {
                    Ok((record, topic_id)) => {
                        ids.push(letter.id);
                        requests.push(ReplayRequest {
                            record,
                            topic_id,
                            round: event.round,
                            forced: event.forced,
                        });
                    }
                    Err(reason) => unsent.push(reason),
                }
            }
            let unfit = self.client.replay(&requests)?.into_iter();
            unsent.extend(unfit.map(|(place, why)| Unsent {
                id: ids[place],
                class: "Rejected",
                why,
            }));
            Ok(true)
        })?;
        Ok(unsent)
    }

    /// What a replay of each letter would send. It fetches references from their topics.
    pub(crate) fn originals(&self, letters: &[Letter]) -> Result<Vec<Original>> {
        // Another framework's letter does not say whether its topic has been made anew since.
        let unsure =
            Vec::from_iter(letters.iter().filter(|it| it.is_reference || it.topic_id.is_none()));
        let fetched = self.client.fetch(unsure.iter().map(|letter| letter.record.position()))?;
        let mut topics = BTreeMap::new();
        for topic in unsure.iter().map(|letter| letter.record.topic()) {
            if !topics.contains_key(topic) {
                topics
                    .insert(topic, (self.client.topic_id(topic)?, self.client.partitions(topic)?));
            }
        }
        let one = |letter: &Letter| {
            let (stored, at) = (&letter.record, letter.record.position());
            let unsent = |class, why: &str| Unsent { id: letter.id, class, why: why.into() };
            if let (false, Some(topic_id)) = (letter.is_reference, letter.topic_id) {
                return Ok((letter.corrected(stored.clone()), topic_id));
            }
            let (topic_id, partitions) = &topics[stored.topic()];
            let partition = partitions.iter().find(|partition| partition.partition == at.partition);
            let partition = partition
                .ok_or_else(|| unsent("Expired", "its topic has no such partition any more"))?;
            let is_same = |found: &Record| {
                stored.timestamp().is_none_or(|then| found.timestamp() == Some(then))
            };
            let found = fetched.get(&at);
            if letter.is_reference {
                let found =
                    found.filter(|found| is_same(found) && letter.topic_id == Some(*topic_id));
                let expired = || {
                    unsent(
                        "Expired",
                        "the dead letter is a reference, and its topic no longer has the record",
                    )
                };
                return Ok((letter.corrected(found.ok_or_else(expired)?.clone()), *topic_id));
            }
            // The ledger must not take it for the record that has its offset now.
            let is_of_this_topic = at.offset < partition.end && found.is_none_or(is_same);
            Ok((
                letter.corrected(stored.clone()),
                if is_of_this_topic { *topic_id } else { !topic_id },
            ))
        };
        Ok(letters.iter().map(one).collect())
    }
}
