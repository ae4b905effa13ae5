//! Where workers run: a thread each for a blocking handler, a runtime of their own for an async one.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use weirline_core::Time;

use super::handler::Handler;
use super::roster::Badge;
use super::seat::{self, Joiner};
use super::spares::{self, Spares};
use super::worker::Worker;
use crate::engine::shared::Shared;

/// A runtime that has not run a trivial task for this long has all its threads blocked.
const STARVED_AFTER: Duration = Duration::from_secs(1);
const MOST_RUNTIMES: usize = 32;

/// A runtime, and the last trivial task that it was given.
struct Watched {
    runtime: Runtime,
    probe: Option<(JoinHandle<()>, Time)>,
    spares: Spares,
}

impl Watched {
    fn start() -> io::Result<Self> {
        let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().max(2));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(threads).thread_name("weirline-handler").enable_all();
        runtime.on_thread_park(spares::note_park);
        Ok(Self { runtime: runtime.build()?, probe: None, spares: Spares::default() })
    }

    fn unanswered_since(&self) -> Option<Time> {
        self.probe.as_ref().filter(|(task, _)| !task.is_finished()).map(|(_, at)| *at)
    }
}

pub(crate) enum Health {
    Fine,
    /// New workers run on another runtime from now on.
    Replaced,
    Starved,
}

struct Crew {
    joiner: Joiner,
    /// The first is the one in use. There is none for a blocking handler.
    runtimes: Vec<Watched>,
}

pub(crate) struct Threads {
    blocking: bool,
    /// Taken at the end, so that a handle that outlives the run does not keep the handler.
    crew: Mutex<Option<Crew>>,
}

impl Threads {
    pub(crate) fn new<H: Handler>(handler: Arc<H>) -> io::Result<Self> {
        let joiner = seat::joiner(handler);
        let runtimes = if H::BLOCKS { Vec::new() } else { vec![Watched::start()?] };
        Ok(Self { blocking: H::BLOCKS, crew: Mutex::new(Some(Crew { joiner, runtimes })) })
    }

    pub(crate) fn can_cancel(&self) -> bool {
        !self.blocking
    }

    pub(crate) fn hire(&self, shared: Arc<Shared>, badge: Badge) -> io::Result<()> {
        let crew = self.crew.lock();
        let Some(Crew { joiner, runtimes }) = &*crew else { return Ok(()) };
        let work = Worker { shared, badge, joiner: joiner.clone() }.work();
        match runtimes.first() {
            Some(watched) => drop(watched.runtime.spawn(work)),
            None => {
                let thread = std::thread::Builder::new().name("weirline-handler".into());
                thread.spawn(|| pollster::block_on(work))?;
            }
        }
        Ok(())
    }

    /// Checks that the runtime still runs tasks. The probe also wakes a parked thread, which then
    /// takes over the timers and the queue of one that is blocked.
    pub(crate) fn probe(&self, now: Time) -> io::Result<Health> {
        let mut crew = self.crew.lock();
        let Some(Crew { runtimes, .. }) = crew.as_mut().filter(|_| !self.blocking) else {
            return Ok(Health::Fine);
        };
        match runtimes[0].unanswered_since() {
            None => runtimes[0].probe = Some((runtimes[0].runtime.spawn(async {}), now)),
            Some(asked_at) if now >= asked_at + STARVED_AFTER => {
                match runtimes.iter().position(|watched| watched.unanswered_since().is_none()) {
                    Some(recovered) => runtimes.swap(0, recovered),
                    None if runtimes.len() < MOST_RUNTIMES => runtimes.insert(0, Watched::start()?),
                    None => return Ok(Health::Starved),
                }
                return Ok(Health::Replaced);
            }
            Some(_) => {}
        }
        Ok(Health::Fine)
    }

    /// `workers` is how many there are, if one of them does all the work.
    pub(crate) fn review_spares(&self, workers: Option<usize>) {
        self.with_runtime(|watched| watched.spares.review(&watched.runtime, workers));
    }

    /// Forgets the probe in flight: the whole process stood still, not the runtime.
    pub(crate) fn thaw(&self) {
        self.with_runtime(|watched| watched.probe = None);
    }

    fn with_runtime(&self, change: impl FnOnce(&mut Watched)) {
        self.crew.lock().as_mut().and_then(|crew| crew.runtimes.first_mut()).map(change);
    }

    /// Drops the handler and its tasks, without waiting long for threads that are blocked.
    pub(crate) fn close(&self) {
        let crew = self.crew.lock().take();
        for watched in crew.into_iter().flat_map(|crew| crew.runtimes) {
            watched.runtime.shutdown_background();
        }
    }
}
