//! Keeps time for the calls from the engine's own thread, where no handler can get in the way.

use std::sync::Arc;
use std::task::Waker;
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
    let cancelled = pool.cancel_overdue(now, shared.threads.can_cancel());
    let (running, is_crowded) = (pool.scheduler.running() > 0, pool.is_crowded());
    let busy = running || pool.scheduler.has_work(now);
    let exhausted = !running && pool.is_exhausted();
    // The worker that was summoned may be stuck behind a call that blocks its thread.
    let summons = pool.summon_another(now);
    shared.release(pool, summons);
    cancelled.into_iter().for_each(Waker::wake);

    shared.threads.set_head_start(is_crowded, now);
    let health = if busy { shared.threads.probe(now) } else { Ok(Health::Fine) };
    match health.map_err(Error::internal)? {
        Health::Fine if !exhausted => *able_at = now,
        Health::Replaced => {
            tracing::warn!(
                "async handlers have blocked all their threads, so more were started; use \
                 run_blocking for a handler that blocks"
            );
            let idle = shared.pool.lock().retire_all();
            idle.into_iter().for_each(Waker::wake);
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
