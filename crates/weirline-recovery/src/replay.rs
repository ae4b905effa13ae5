//! Sends dead letters back to their group, and waits for what comes of them.

use std::time::{Duration, Instant};

use serde::Serialize;
use weirline::ReviewAction;
use weirline_rules::Trial;

use crate::actions::is_pending;
use crate::store::letters::{self, STEP};
use crate::{Act, Error, Progress, Recovery, Result, Selected, State};

const SHORTEST_REST: Duration = Duration::from_millis(50);
const LONGEST_REST: Duration = Duration::from_millis(250);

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
        (topic, class): (&str, &str),
        progress: &mut Progress,
    ) -> bool {
        let (class, why) = if !is_pending(id, state, chosen.reopens, progress) {
            return false;
        } else if self.is_follower(class) && !chosen.is_by_class {
            progress.left_alone.add(
                class,
                "they run by themselves when their keys are released",
                || id.to_string(),
            );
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
                        (it.record.topic(), &it.error_class),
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
                self.may_replay(
                    chosen,
                    (it.id, it.state, it.round),
                    (&it.origin.topic, &it.class),
                    progress,
                )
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
        open.make_contiguous().sort_unstable();
        let mut outcomes = Outcomes { replaying: open.len() as u64, ..Outcomes::default() };
        while !open.is_empty() {
            let ids = Vec::from_iter(open.drain(..open.len().min(STEP)));
            let (before, asked_at) = (open.len(), Instant::now());
            let others = self.store.read(|connection| letters::unresolved(connection, &ids))?;
            outcomes.resolved += (ids.len() - others.len()) as u64;
            for (id, state) in others {
                match state {
                    State::Replaying => open.push_back(id),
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
                // Asking keeps the store from the outcomes that are being waited for.
                std::thread::sleep((4 * asked_at.elapsed()).clamp(SHORTEST_REST, LONGEST_REST));
            }
        }
        Ok(outcomes)
    }
}
