//! A worker: a task or thread that goes to and fro between the scheduler and the board.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;
use tokio::sync::oneshot;
use tokio::task::coop::has_budget_remaining;
use weirline_core::{CallId, Time};

use super::board::{Board, Job, Unbegun};
use super::roster::Badge;
use super::seat::{Bell, Joiner, Outcome};
use super::spares;
use crate::engine::shared::Shared;
use crate::{Error, Record};

/// How long a worker may keep its thread from other tasks.
const TIME_SLICE: Duration = Duration::from_micros(500);

enum Pause {
    Yield,
    Rest(oneshot::Receiver<()>),
    End,
}

pub(super) struct Worker {
    pub(super) shared: Arc<Shared>,
    pub(super) badge: Badge,
    pub(super) joiner: Joiner,
}

/// What a worker carries to and fro. It is kept for its room.
#[derive(Default)]
struct Tray {
    ended: Vec<(CallId, Outcome)>,
    started: Unbegun,
    batch: Vec<Record>,
}

impl Worker {
    pub(super) async fn work(self) {
        let mut tray = Tray::default();
        loop {
            match self.make_rounds(&mut tray) {
                Pause::Yield => {
                    spares::note_worker();
                    tokio::task::yield_now().await;
                }
                Pause::Rest(summons) => {
                    let Ok(()) = summons.await else { return };
                }
                Pause::End => return,
            }
        }
    }

    fn make_rounds(&self, tray: &mut Tray) -> Pause {
        let mut now = self.shared.now();
        let (slice_end, mut board) = (now + TIME_SLICE, self.shared.board.lock());
        while !board.roster.is_retired(self.badge) {
            if !board.roster.arrive(self.badge) {
                return Pause::Rest(board.roster.rest(self.badge));
            }
            let is_tired = now > slice_end || !has_budget_remaining();
            let size = if is_tired { 0 } else { board.roster.round_size() };
            let wanted = size.saturating_sub(board.unbegun.calls.len());
            if !board.ended.is_empty() || (board.has_offer && wanted > 0) {
                self.visit_scheduler(&mut board, tray, wanted, now);
                now = self.shared.now();
            }
            if board.roster.is_retired(self.badge) {
                break;
            } else if !board.needs_worker() {
                return Pause::Rest(board.roster.rest(self.badge));
            } else if is_tired {
                board.roster.note_yield(self.badge);
                return Pause::Yield;
            }
            // As many again as have begun, so that calls which have waited get their turn.
            let steps = (0..2 * size).take_while(|_| self.take_step(&mut board, &mut tray.batch));
            let steps = steps.count();
            let began = std::mem::replace(&mut now, self.shared.now());
            board.roster.note_round(steps as u32, now - began);
        }
        let summons = board.summons();
        drop(board);
        self.shared.summon(summons);
        Pause::End
    }

    fn visit_scheduler(
        &self,
        board: &mut MutexGuard<'_, Board>,
        tray: &mut Tray,
        wanted: usize,
        now: Time,
    ) {
        std::mem::swap(&mut board.ended, &mut tray.ended);
        board.has_offer = false;
        let has_more = MutexGuard::unlocked(board, || {
            let mut pool = self.shared.pool.lock();
            pool.finish(&mut tray.ended, now);
            pool.start(wanted, &mut tray.started, now);
            let has_more = pool.scheduler.has_work(now);
            self.shared.release(pool);
            has_more
        });
        board.has_offer |= has_more;
        board.unbegun.append(&mut tray.started);
    }

    /// Says whether there was one to take.
    #[inline]
    fn take_step(&self, board: &mut MutexGuard<'_, Board>, batch: &mut Vec<Record>) -> bool {
        if board.roster.is_retired(self.badge) || !has_budget_remaining() {
            return false;
        }
        let Some(Job { place, seat, step }) = board.take(batch) else { return false };
        if !board.roster.is_quick() {
            board.roster.excuse(self.badge);
        }
        if let Some(summons) = board.summons() {
            MutexGuard::unlocked(board, || self.shared.summon(Some(summons)));
        }
        let new_seat = || (self.joiner)(Bell { shared: self.shared.clone(), place });
        let mut seat = seat.unwrap_or_else(new_seat);
        let outcome = MutexGuard::unlocked(board, || seat.as_mut().advance(step, batch));
        board.put_back(place, seat, outcome);
        true
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let mut board = self.shared.board.lock();
        board.roster.leave(self.badge);
        let seats = board.roster.is_closed().then(|| board.clear());
        drop((board, seats));
        if std::thread::panicking() {
            self.shared.fail(Error::internal("a worker panicked outside its handler"));
        }
    }
}
