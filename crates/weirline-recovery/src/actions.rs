//! What a reviewer does: correct, replay and discard.

use std::time::{Duration, Instant};

use serde::Serialize;
use weirline::{Failure, Record, ReviewAction, ReviewEvent, Screen, Screening};
use weirline_rules::{Causes, LARGEST_INPUT, Trial};

use crate::store::letters::{self, BATCH_LETTERS, Standing};
use crate::store::merge;
use crate::{Error, Letter, Recovery, Result, Selected, State, now};

/// Letters in one transaction. Fewer would write the same pages of the indexes more often.
const STEP: usize = 10_000;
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

/// What a replay would do.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Preview {
    /// Which letters it would send.
    #[serde(flatten)]
    pub progress: Progress,
    /// What today's rules would do to those.
    pub rules: Trial,
}

/// Where some letters stand.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Outcomes {
    /// Those that have landed.
    pub resolved: u64,
    /// Those that the sink has a later version of.
    pub superseded: u64,
    /// Those that wait for a person.
    pub pending: u64,
    /// Those that were given up.
    pub discarded: u64,
    /// Those whose outcome is not known yet.
    pub replaying: u64,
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

    fn screen(&self, mut record: Record) -> Result<Screening, Failure> {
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
        for ids in chosen.ids.chunks(STEP) {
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

    fn change(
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

    /// Refuses a replay that cannot be made of any letter.
    pub fn permits_replay(&self, act: &Act) -> Result<()> {
        act.check()?;
        if self.client.dead_letter_topics().is_empty() {
            return Err(Error::Refused(
                "an engine whose dead-letter policy is \"stop\" takes no replays".into(),
            ));
        }
        match self.needs_force && !act.force {
            true => Err(Error::Refused(
                "the sink upserts with no version, so a replay could undo a later record; give it a \
                 version, or force the replay with --force"
                    .into(),
            )),
            false => Ok(()),
        }
    }

    fn may_replay(
        &self,
        chosen: &Selected,
        (id, state, round): (i64, State, u32),
        topic: &str,
        progress: &mut Progress,
    ) -> bool {
        let (class, why) = if !is_pending(id, state, chosen.reopens, progress) {
            return false;
        } else if !self.client.topics().iter().any(|source| source == topic) {
            ("OtherTopic", format!("the group does not read their topic, {topic}"))
        } else if round >= self.max_replays {
            (
                "TooManyReplays",
                format!("they have had the {} replays that max_replays allows", self.max_replays),
            )
        } else {
            return true;
        };
        progress.refused.add(class, &why, || id.to_string());
        false
    }

    /// Says what [`replay`](Self::replay) would do, and changes nothing.
    pub fn dry_run(
        &self,
        chosen: &Selected,
        mut watch: impl FnMut(&Preview) -> bool,
    ) -> Result<Preview> {
        self.load_rules()?;
        let mut preview = Preview::default();
        self.store.read(|connection| {
            letters::load(connection, self.group(), &chosen.ids, |mut batch| {
                let Preview { progress, rules } = &mut preview;
                batch.retain(|it| {
                    self.may_replay(
                        chosen,
                        (it.id, it.state, it.replay_count),
                        it.record.topic(),
                        progress,
                    )
                });
                for (letter, original) in batch.iter().zip(self.originals(&batch)?) {
                    let name = || letter.id.to_string();
                    progress.done += u64::from(original.is_ok());
                    match original {
                        Ok((record, _)) => rules.add(self.screen(record), name),
                        Err(unsent) => progress.refused.add(unsent.class, &unsent.why, name),
                    }
                }
                Ok(watch(&preview))
            })
        })?;
        Ok(preview)
    }

    /// Sends pending letters back to the group, and returns when the brokers have them. Letters
    /// that are resolved or on their way are left alone, so it is safe to repeat. `watch` is told of
    /// each step, and says whether to go on.
    pub fn replay(
        &self,
        chosen: &Selected,
        act: &Act,
        mut watch: impl FnMut(&Progress) -> bool,
    ) -> Result<Progress> {
        self.permits_replay(act)?;
        // With the brokers away, this fails before any letter is marked.
        self.client.create_topics()?;
        self.relay()?;
        let mut progress = Progress::default();
        // One step is sent while the next is marked.
        let (marked, to_send) = std::sync::mpsc::sync_channel(0);
        let unsent = std::thread::scope(|scope| {
            let sender = scope
                .spawn(|| to_send.into_iter().map(|()| self.relay()).collect::<Result<Vec<_>>>());
            let outcome =
                self.mark_for_replay(chosen, act, &mut progress, move |progress, is_new| {
                    (!is_new || marked.send(()).is_ok()) && watch(progress)
                });
            let unsent = sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            outcome.and(unsent)
        })?;
        let own = std::cell::LazyCell::new(|| foldhash::HashSet::from_iter(&chosen.ids));
        for unsent in unsent.into_iter().flatten().filter(|unsent| own.contains(&unsent.id)) {
            progress.done = progress.done.saturating_sub(1);
            progress.refused.add(unsent.class, &unsent.why, || unsent.id.to_string());
        }
        Ok(progress)
    }

    /// `go_on` is told whether more letters have been marked since it was last asked.
    fn mark_for_replay(
        &self,
        chosen: &Selected,
        act: &Act,
        progress: &mut Progress,
        mut go_on: impl FnMut(&Progress, bool) -> bool,
    ) -> Result<()> {
        let rate = act.rate.unwrap_or(f64::INFINITY);
        let mut due = Instant::now();
        for ids in chosen.ids.chunks(((rate / 20.0) as usize).clamp(1, STEP)) {
            while let Some(wait) = due.checked_duration_since(Instant::now()) {
                std::thread::sleep(wait.min(Duration::from_millis(100)));
                if !go_on(progress, false) {
                    return Ok(());
                }
            }
            let (started, before) = (Instant::now(), progress.done);
            self.change(ids, act, ReviewAction::Replayed, progress, |it, progress| {
                self.may_replay(chosen, (it.id, it.state, it.round), &it.origin.topic, progress)
            })?;
            // From this step's start, so that a stall earns no burst.
            due = started + Duration::from_secs_f64((progress.done - before) as f64 / rate);
            if !go_on(progress, true) {
                break;
            }
        }
        Ok(())
    }

    /// Waits until none of the letters is on its way, or `watch` says to stop. That takes a running
    /// engine, and a [running](Self::is_running) recovery group.
    pub fn wait(
        &self,
        chosen: &Selected,
        mut watch: impl FnMut(&Outcomes) -> bool,
    ) -> Result<Outcomes> {
        let mut open = std::collections::VecDeque::from(chosen.ids.clone());
        let mut outcomes = Outcomes { replaying: open.len() as u64, ..Outcomes::default() };
        while !open.is_empty() {
            let ids = Vec::from_iter(open.drain(..open.len().min(BATCH_LETTERS)));
            let before = open.len();
            for letter in
                self.store.read(|connection| letters::with_ids(connection, self.group(), &ids))?
            {
                match letter.state {
                    State::Replaying => open.push_back(letter.id),
                    State::Resolved => outcomes.resolved += 1,
                    State::Superseded => outcomes.superseded += 1,
                    State::PendingReview => outcomes.pending += 1,
                    State::Discarded => outcomes.discarded += 1,
                }
            }
            outcomes.replaying = open.len() as u64;
            if !watch(&outcomes) {
                break;
            }
            if open.len() > before {
                std::thread::sleep(Duration::from_millis(if before == 0 { 50 } else { 20 }));
            }
        }
        Ok(outcomes)
    }
}

fn is_pending(id: i64, state: State, reopens: Option<State>, progress: &mut Progress) -> bool {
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
