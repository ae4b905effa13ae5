//! Bulk actions in the background. One is carried out on exactly the letters that it previewed.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Act, Error, Outcomes, Preview, Progress, Recovery, Result, Selected, Selection};

const MOST_JOBS: usize = 16;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Replay,
    Discard,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    #[default]
    Previewing,
    Ready,
    Running,
    /// All is sent, and outcomes are coming in.
    Waiting,
    Done,
}

#[derive(Default, Serialize)]
pub(super) struct Report {
    phase: Phase,
    total: Option<usize>,
    preview: Preview,
    progress: Progress,
    outcomes: Outcomes,
    error: Option<String>,
}

pub(super) struct Job {
    kind: Kind,
    made_at: Instant,
    chosen: OnceLock<Selected>,
    is_stopped: AtomicBool,
    pub(super) report: Mutex<Report>,
}

#[derive(Default)]
pub(super) struct Jobs(Mutex<BTreeMap<u32, Arc<Job>>>);

impl Jobs {
    pub(super) fn get(&self, id: u32) -> Result<Arc<Job>> {
        let job = self.0.lock().get(&id).cloned();
        job.ok_or_else(|| Error::Refused("this preview has expired; open it again".into()))
    }

    pub(super) fn preview(
        &self,
        recovery: &Recovery,
        kind: Kind,
        selection: Selection,
    ) -> Result<u32> {
        let mut jobs = self.0.lock();
        if jobs.len() >= MOST_JOBS {
            let can_go =
                |job: &Job| !matches!(job.report.lock().phase, Phase::Running | Phase::Previewing);
            let oldest =
                jobs.iter().filter(|(_, job)| can_go(job)).min_by_key(|(_, job)| job.made_at);
            let id = *oldest
                .ok_or_else(|| Error::Refused(format!("{MOST_JOBS} actions are running already")))?
                .0;
            jobs.remove(&id).inspect(|job| job.stop());
        }
        let (chosen, is_stopped, report) = Default::default();
        let job = Arc::new(Job { kind, made_at: Instant::now(), chosen, is_stopped, report });
        // Not counted, so that a page left open over a restart cannot start another's job.
        let id = foldhash::quality::RandomState::default().hash_one(job.made_at) as u32;
        jobs.insert(id, job.clone());
        job.spawn(recovery, Phase::Ready, move |job, recovery| {
            let chosen = recovery.select(&selection)?;
            let chosen = job.chosen.get_or_init(|| chosen);
            job.report.lock().total = Some(chosen.ids.len());
            match kind {
                Kind::Replay => recovery
                    .dry_run(chosen, |so_far| job.tell(|it| it.preview = so_far.clone()))
                    .map(drop),
                Kind::Discard => Ok(()),
            }
        })?;
        Ok(id)
    }
}

impl Job {
    fn spawn(
        self: Arc<Self>,
        recovery: &Recovery,
        then: Phase,
        work: impl FnOnce(&Self, &Recovery) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let recovery = recovery.clone();
        std::thread::Builder::new().name("weirline-console".into()).spawn(move || {
            let error = work(&self, &recovery).err().map(|error| error.to_string());
            let mut report = self.report.lock();
            report.phase =
                if error.is_some() || self.is_stopped.load(Relaxed) { Phase::Done } else { then };
            report.error = error;
        })?;
        Ok(())
    }

    /// Changes the report, and says whether to go on.
    fn tell(&self, change: impl FnOnce(&mut Report)) -> bool {
        change(&mut self.report.lock());
        !self.is_stopped.load(Relaxed)
    }

    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    pub(super) fn start(self: Arc<Self>, recovery: &Recovery, act: Act) -> Result<()> {
        match self.kind {
            Kind::Replay => recovery.permits_replay(&act)?,
            Kind::Discard => act.check()?,
        }
        match &mut self.report.lock().phase {
            phase @ Phase::Ready if !self.is_stopped.load(Relaxed) => *phase = Phase::Running,
            _ => {
                return Err(Error::Refused(
                    "this action has been started or stopped already".into(),
                ));
            }
        }
        self.spawn(recovery, Phase::Done, move |job, recovery| {
            let chosen = job.chosen.get().expect("it was previewed");
            let watch = |so_far: &Progress| job.tell(|report| report.progress = so_far.clone());
            if job.kind == Kind::Discard {
                return recovery.discard(chosen, &act, watch).map(drop);
            }
            watch(&recovery.replay(chosen, &act, watch)?);
            if job.tell(|report| report.phase = Phase::Waiting) {
                recovery.wait(chosen, |so_far| job.tell(|report| report.outcomes = *so_far))?;
            }
            Ok(())
        })
    }
}
