//! Keeps a runtime's spare threads out of the way of a worker that is its only task.
//!
//! A spare thread takes over the timers. The worker then waits for their lock, and finds its calls
//! in another core's cache.

use std::cell::Cell;

use crossbeam::channel::{self, Receiver, Sender};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

thread_local! {
    /// A worker that has yielded here could not be taken over if this thread blocked.
    static MAY_HOLD_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn note_worker() {
    MAY_HOLD_WORKER.set(true);
}

pub(super) fn note_park() {
    MAY_HOLD_WORKER.set(false);
}

#[derive(Default)]
pub(super) struct Spares {
    /// Each blocks one thread until the gate is dropped.
    sitters: Vec<JoinHandle<()>>,
    gate: Option<(Sender<()>, Receiver<()>)>,
}

impl Spares {
    /// `own_tasks` is how many the engine has on the runtime, or nothing if it needs all threads.
    pub(super) fn review(&mut self, runtime: &Runtime, own_tasks: Option<usize>) {
        self.sitters.retain(|sitter| !sitter.is_finished());
        let metrics = runtime.metrics();
        if own_tasks.is_none_or(|own| metrics.num_alive_tasks() > own + self.sitters.len()) {
            self.gate = None;
            return;
        }
        let (_, gate) = self.gate.get_or_insert_with(|| channel::bounded(0));
        self.sitters.resize_with(metrics.num_workers() - 1, || {
            let gate = gate.clone();
            runtime.spawn(async move {
                if !MAY_HOLD_WORKER.get() {
                    let _ = gate.recv();
                }
            })
        });
    }
}
