//! Keeps time for the calls from the engine's own thread, where no handler can get in the way.

use std::sync::Arc;
use std::time::Duration;

use weirline_core::Time;

use super::threads::Health;
use crate::Error;
use crate::engine::shared::Shared;

const BUSY_TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_millis(100);

pub(crate) async fn watch(shared: Arc<Shared>) -> Result<(), Error> {
    let mut able_at = shared.now();
    loop {
        let busy = tick(&shared, &mut able_at)?;
        tokio::time::sleep(if busy { BUSY_TICK } else { IDLE_TICK }).await;
    }
}

/// Says whether there is work. `able_at` is when a call could last have been started.
fn tick(shared: &Arc<Shared>, able_at: &mut Time) -> Result<bool, Error> {
    let now = shared.now();
    shared.ticks.beat(now);
    let lease = shared.lease.lock().tick(now);
    if lease.was_frozen {
        shared.threads.thaw();
    }
    let mut pool = shared.pool.lock();
    pool.scheduler.set_member_until(lease.valid_until);
    let mut board = shared.board.lock();
    let has_moved = board.roster.review();
    if !board.roster.is_quick() {
        pool.recall(&mut board, now);
    }
    pool.cancel_overdue(&mut board, now, shared.threads.can_cancel());
    board.has_offer |= pool.scheduler.has_work(now);
    let running = pool.scheduler.running() > 0;
    let busy = running || board.needs_worker();
    if !busy {
        board.roster.note_lull();
    }
    let (exhausted, summons) = (!running && board.roster.is_exhausted(), board.summons());
    let lone_worker_among = (has_moved && board.roster.is_quick()).then(|| board.roster.present());
    drop(board);
    shared.release(pool);
    shared.threads.review_spares(lone_worker_among);
    shared.summon(summons);

    let health = if busy && !has_moved { shared.threads.probe(now) } else { Ok(Health::Fine) };
    match health.map_err(Error::internal)? {
        Health::Fine if !exhausted => *able_at = now,
        Health::Replaced => {
            tracing::warn!(
                "async handlers have blocked all their threads, so more were started; use \
                 run_blocking for a handler that blocks"
            );
            shared.board.lock().roster.retire_all();
        }
        _ if now >= *able_at + shared.settings.stall_after => {
            return Err(Error::internal(
                "calls that never return hold every thread that may be started; give the \
                 handler's own requests a timeout",
            ));
        }
        _ => {}
    }
    Ok(busy)
}
