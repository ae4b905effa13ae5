//! Where workers run: a thread each for a blocking handler, a runtime of their own for an async one.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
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
const HEAD_START_US: u64 = 200;
/// While one thread has time to spare, waking another is pure cost.
const LONG_HEAD_START_US: u64 = 5000;
const MOST_RUNTIMES: usize = 32;

/// Starts a worker on the runtime, or without one on a thread of its own.
type Start = Box<dyn Fn(Worker, Option<&Runtime>) -> io::Result<()> + Send + Sync>;

/// A runtime, and the last trivial task that it was given.
struct Watched {
    runtime: Runtime,
    probe: Option<(JoinHandle<()>, Time)>,
    head_start_us: Arc<AtomicU64>,
    /// How long its threads had worked in all, and when that was.
    worked: (Duration, Time),
}

impl Watched {
    fn start() -> io::Result<Self> {
        let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().max(2));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(threads).thread_name("weirline-handler").enable_all();
        let (awake, head_start_us) =
            (Arc::new(AtomicUsize::new(threads)), Arc::<AtomicU64>::default());
        let (parking, wait_us) = (awake.clone(), head_start_us.clone());
        runtime.on_thread_park(move || _ = parking.fetch_sub(1, Relaxed)).on_thread_unpark(
            move || {
                if awake.load(Relaxed) > 0 {
                    std::thread::sleep(Duration::from_micros(wait_us.load(Relaxed)));
                }
                awake.fetch_add(1, Relaxed);
            },
        );
        Ok(Self {
            runtime: runtime.build()?,
            probe: None,
            head_start_us,
            worked: Default::default(),
        })
    }

    fn set_head_start(&mut self, is_crowded: bool, now: Time) {
        let metrics = self.runtime.metrics();
        let worked = (0..metrics.num_workers())
            .map(|thread| metrics.worker_total_busy_duration(thread))
            .sum();
        let (before, then) = std::mem::replace(&mut self.worked, (worked, now));
        let has_time_to_spare = worked - before < (now - then) / 2;
        let wait = if has_time_to_spare { LONG_HEAD_START_US } else { HEAD_START_US };
        self.head_start_us.store(if is_crowded { wait } else { 0 }, Relaxed);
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
        let runtimes = if H::BLOCKS { Vec::new() } else { vec![Watched::start()?] };
        Ok(Self { blocking: H::BLOCKS, crew: Mutex::new(Some(Crew { start, runtimes })) })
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
                    None if runtimes.len() < MOST_RUNTIMES => runtimes.insert(0, Watched::start()?),
                    None => return Ok(Health::Starved),
                }
                return Ok(Health::Replaced);
            }
            Some(_) => {}
        }
        Ok(Health::Fine)
    }

    pub(crate) fn set_head_start(&self, is_crowded: bool, now: Time) {
        self.with_runtime(|watched| watched.set_head_start(is_crowded, now));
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
