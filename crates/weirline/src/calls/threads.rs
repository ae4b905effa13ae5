//! Where workers run: a thread each for a blocking handler, a runtime of their own for an async one.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use weirline_core::Time;

use super::handler::Handler;
use super::pool::Badge;
use super::worker::Worker;
use crate::engine::shared::Shared;

/// A runtime that has not run a trivial task for this long has all its threads blocked.
const STARVED_AFTER: Duration = Duration::from_secs(1);
/// With hundreds of calls in flight, moving them between cores costs more than running them. So a
/// thread that is awake gets this long to deal with a burst before the next one helps.
const HEAD_START: Duration = Duration::from_micros(200);
const MOST_RUNTIMES: usize = 32;

/// Starts a worker on the runtime, or without one on a thread of its own.
type Start = Box<dyn Fn(Worker, Option<&Runtime>) -> io::Result<()> + Send + Sync>;

/// A runtime, and the last trivial task that it was given.
struct Watched {
    runtime: Runtime,
    probe: Option<(JoinHandle<()>, Time)>,
}

impl Watched {
    fn start(is_crowded: &Arc<AtomicBool>) -> io::Result<Self> {
        let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().max(2));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(threads).thread_name("weirline-handler").enable_all();
        let awake = Arc::new(AtomicUsize::new(threads));
        let (parking, is_crowded) = (awake.clone(), is_crowded.clone());
        runtime.on_thread_park(move || _ = parking.fetch_sub(1, Relaxed)).on_thread_unpark(
            move || {
                if is_crowded.load(Relaxed) && awake.load(Relaxed) > 0 {
                    std::thread::sleep(HEAD_START);
                }
                awake.fetch_add(1, Relaxed);
            },
        );
        Ok(Self { runtime: runtime.build()?, probe: None })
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
    start: Start,
    /// The first is the one in use. There is none for a blocking handler.
    runtimes: Vec<Watched>,
}

pub(crate) struct Threads {
    blocking: bool,
    pub(super) is_crowded: Arc<AtomicBool>,
    /// Taken at the end, so that a handle that outlives the run does not keep the handler.
    crew: Mutex<Option<Crew>>,
}

impl Threads {
    pub(crate) fn new<H: Handler>(handler: Arc<H>) -> io::Result<Self> {
        let start: Start = Box::new(move |worker, runtime| {
            let work = worker.work(handler.clone());
            match runtime {
                Some(runtime) => drop(runtime.spawn(work)),
                None => {
                    let thread = std::thread::Builder::new().name("weirline-handler".into());
                    thread.spawn(|| pollster::block_on(work))?;
                }
            }
            Ok(())
        });
        let is_crowded = Arc::default();
        let runtimes = if H::BLOCKS { Vec::new() } else { vec![Watched::start(&is_crowded)?] };
        Ok(Self {
            blocking: H::BLOCKS,
            is_crowded,
            crew: Mutex::new(Some(Crew { start, runtimes })),
        })
    }

    pub(crate) fn can_cancel(&self) -> bool {
        !self.blocking
    }

    pub(crate) fn hire(&self, shared: Arc<Shared>, badge: Badge) -> io::Result<()> {
        let worker = Worker::new(shared, badge);
        let crew = self.crew.lock();
        let Some(Crew { start, runtimes }) = &*crew else { return Ok(()) };
        start(worker, runtimes.first().map(|watched| &watched.runtime))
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
                    None if runtimes.len() < MOST_RUNTIMES => {
                        runtimes.insert(0, Watched::start(&self.is_crowded)?)
                    }
                    None => return Ok(Health::Starved),
                }
                return Ok(Health::Replaced);
            }
            Some(_) => {}
        }
        Ok(Health::Fine)
    }

    /// Forgets the probe in flight: the whole process stood still, not the runtime.
    pub(crate) fn thaw(&self) {
        if let Some(watched) = self.crew.lock().as_mut().and_then(|crew| crew.runtimes.first_mut())
        {
            watched.probe = None;
        }
    }

    /// Drops the handler and its tasks, without waiting long for threads that are blocked.
    pub(crate) fn close(&self) {
        let crew = self.crew.lock().take();
        for watched in crew.into_iter().flat_map(|crew| crew.runtimes) {
            watched.runtime.shutdown_background();
        }
    }
}
