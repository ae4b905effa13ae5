//! What a reviewer does: correct and discard, and the steps that a replay shares with them.

use serde::Serialize;
use weirline::{Failure, Record, ReviewAction, ReviewEvent, Screen, Screening};
use weirline_rules::{Causes, LARGEST_INPUT};

use crate::store::letters::{self, STEP, Standing};
use crate::store::merge;
use crate::{Error, Letter, Recovery, Result, Selected, State, now};

const LONGEST_WHO: usize = 200;
const LONGEST_WHY: usize = 2000;

/// Who acts and why, for the log, and how a replay is to run.
#[derive(Clone, Debug, Default)]
pub struct Act {
    /// The person's name.
    pub who: String,
    /// The reason.
    pub why: Option<String>,
    /// Replays even if that may undo a later record.
    pub force: bool,
    /// The most replays to send in a second.
    pub rate: Option<f64>,
}

impl Act {
    /// With no reason, force or rate.
    pub fn by(who: impl Into<String>) -> Self {
        Self { who: who.into(), ..Self::default() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let refuse = |why: String| Err(Error::Refused(why));
        if self.who.trim().is_empty() || self.who.len() > LONGEST_WHO {
            refuse(format!("say who acts, in up to {LONGEST_WHO} bytes"))
        } else if self.why.as_ref().is_some_and(|why| why.len() > LONGEST_WHY) {
            refuse(format!("a reason can have {LONGEST_WHY} bytes at most"))
        } else if self.rate.is_some_and(|rate| rate.is_nan() || rate < 0.01) {
            refuse("the rate must be at least 0.01 a second".into())
        } else {
            Ok(())
        }
    }

    fn event(&self, letter: &Standing, action: ReviewAction, at: i64) -> ReviewEvent {
        let is_replay = action == ReviewAction::Replayed;
        let mut event = ReviewEvent::new(
            letter.origin.record_id(),
            action,
            letter.round + u32::from(is_replay),
            at,
        );
        event.who = Some(self.who.clone());
        event.why = self.why.clone().filter(|why| !why.trim().is_empty());
        event.forced = self.force && is_replay;
        event
    }
}

/// How far a replay or a discard has come.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// Letters that it was done to.
    pub done: u64,
    /// Letters that needed nothing, such as those that are resolved already.
    pub left_alone: Causes,
    /// Letters that it could not be done to.
    pub refused: Causes,
}

impl Progress {
    /// How many letters it has dealt with, in any way.
    pub fn position(&self) -> u64 {
        self.done + self.left_alone.total() + self.refused.total()
    }
}

impl Recovery {
    /// What today's rules say of a letter, with this value or else as a replay would send it.
    pub fn check(
        &self,
        letter: &Letter,
        value: Option<&[u8]>,
    ) -> Result<Result<Screening, Failure>> {
        self.load_rules()?;
        let mut record = letter.corrected(letter.record.clone());
        value.into_iter().for_each(|value| record.set_value(value));
        Ok(self.screen(record))
    }

    pub(crate) fn load_rules(&self) -> Result<()> {
        Ok(self.rules.load().map_err(Failure::unavailable)?)
    }

    pub(crate) fn screen(&self, mut record: Record) -> Result<Screening, Failure> {
        self.rules.screen(&mut record)
    }

    /// Sets the value that a replay sends. The original is kept.
    pub fn edit(&self, id: i64, value: &[u8], act: &Act) -> Result<()> {
        act.check()?;
        if value.len() > LARGEST_INPUT {
            return Err(Error::Refused(format!(
                "a value can have {} MiB at most",
                LARGEST_INPUT >> 20
            )));
        }
        self.store.write(|tx| {
            let letter =
                letters::with_ids(tx, self.group(), &[id])?.pop().ok_or(Error::Unknown(id))?;
            if !matches!(letter.state, State::PendingReview | State::Discarded) {
                return Err(Error::Refused(format!(
                    "dead letter {id} is {}, so it cannot be edited",
                    letter.state
                )));
            }
            if self.is_follower(&letter.class) {
                return Err(Error::Refused(format!(
                    "dead letter {id} has not failed, and runs as it is when its key is released"
                )));
            }
            // The latest edit counts, whatever the clock of the one before said.
            let at = now().max(letter.history.corrected_at().map_or(0, |at| at + 1));
            let mut event = act.event(&letter, ReviewAction::Edited, at);
            event.value = Some(value.into());
            merge::act(tx, self.group(), vec![letter], &[event])
        })?;
        self.relay_or_leave();
        Ok(())
    }

    /// Gives pending letters up. They stay in the store, and can still be replayed. `watch` is told
    /// of each step, and says whether to go on.
    pub fn discard(
        &self,
        chosen: &Selected,
        act: &Act,
        mut watch: impl FnMut(&Progress) -> bool,
    ) -> Result<Progress> {
        act.check()?;
        let mut progress = Progress::default();
        // The last first, as the first letter of a held key sets off those behind it.
        for ids in chosen.ids.rchunks(STEP) {
            // One that is closed can hold its key again, by failing after a rewind.
            self.store.read(|connection| self.lift_holds(connection, ids))?;
            self.change(ids, act, ReviewAction::Discarded, &mut progress, |letter, progress| {
                is_pending(letter.id, letter.state, None, progress)
            })?;
            if !watch(&progress) {
                break;
            }
        }
        self.relay_or_leave();
        Ok(progress)
    }

    /// The store has the action, which is what counts. Kafka's copy is for a rebuild.
    fn relay_or_leave(&self) {
        if let Err(error) = self.relay() {
            tracing::warn!(
                "the review topic will get this later, from the recovery group: {error}"
            );
        }
    }

    pub(crate) fn change(
        &self,
        ids: &[i64],
        act: &Act,
        action: ReviewAction,
        progress: &mut Progress,
        applies: impl Fn(&Standing, &mut Progress) -> bool,
    ) -> Result<()> {
        self.store.write(|tx| {
            let mut standings = letters::with_ids(tx, self.group(), ids)?;
            standings.retain(|letter| applies(letter, progress));
            progress.done += standings.len() as u64;
            let at = now();
            let events =
                Vec::from_iter(standings.iter().map(|letter| act.event(letter, action, at)));
            merge::act(tx, self.group(), standings, &events)
        })
    }
}

pub(crate) fn is_pending(
    id: i64,
    state: State,
    reopens: Option<State>,
    progress: &mut Progress,
) -> bool {
    let why = match state {
        State::PendingReview => return true,
        State::Replaying | State::Discarded if reopens == Some(state) => return true,
        State::Replaying => "they are on their way",
        State::Resolved => "they are resolved already",
        State::Superseded => "they are superseded",
        State::Discarded => "they are discarded",
    };
    progress.left_alone.add(state.name(), why, || id.to_string());
    false
}
