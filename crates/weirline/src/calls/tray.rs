//! Lets workers whose calls end together visit the pool together.
//!
//! With hundreds of calls in flight, a visit is mostly cache misses, and the pool's own state
//! moves between cores with each one. So a worker leaves its visit on its thread's tray and goes to
//! the back of the run queue. The first to come back serves the whole tray under one lock.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;

use super::pool::Visit;
use crate::engine::shared::Shared;
use crate::kafka::raw;

/// Bounds how long the pool's lock is held.
const TRAY_SIZE: usize = 128;
/// Memory takes about as long to answer as this many calls take to end.
const LEAD: usize = 2;
const CACHE_LINE: usize = 64;
const MOST_PREFETCHED: usize = 16 * CACHE_LINE;

struct Tray {
    visits: Vec<Visit>,
    served: bool,
}

thread_local! {
    /// A handler thread works for one engine only.
    static OPEN_TRAY: RefCell<Option<Arc<Mutex<Tray>>>> = const { RefCell::new(None) };
}

pub(super) async fn visit_with_others(shared: &Arc<Shared>, visit: &mut Visit) {
    let (tray, place) = leave_on_tray(std::mem::take(visit));
    // tokio's own yield would wait until the thread has nothing else to do.
    let mut has_queued = false;
    poll_fn(|context| match std::mem::replace(&mut has_queued, true) {
        true => Poll::Ready(()),
        false => {
            context.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await;

    let mut tray = tray.lock();
    if !std::mem::replace(&mut tray.served, true) {
        let mut pool = shared.pool.lock();
        let now = shared.now();
        pool.serve_all(&mut tray.visits, now);
        let summons = pool.summon(now);
        shared.release(pool, summons);
    }
    std::mem::swap(visit, &mut tray.visits[place]);
    visit.follower = tray.visits.get(place + LEAD).map_or(0, |follower| follower.home);
}

/// Calls that began together mostly end together and in order, long after their tasks have left the
/// cache. So each one that is woken starts to fetch a later one's `bytes`.
#[inline]
pub(super) fn prefetch(follower: usize, bytes: usize) {
    if follower != 0 {
        (follower..follower + bytes.min(MOST_PREFETCHED))
            .step_by(CACHE_LINE)
            .for_each(raw::prefetch);
    }
}

fn leave_on_tray(visit: Visit) -> (Arc<Mutex<Tray>>, usize) {
    OPEN_TRAY.with_borrow_mut(|open| {
        loop {
            let new = || {
                Arc::new(Mutex::new(Tray { visits: Vec::with_capacity(TRAY_SIZE), served: false }))
            };
            let shared = open.get_or_insert_with(new).clone();
            let mut tray = shared.lock();
            let place = tray.visits.len();
            if !tray.served && place < TRAY_SIZE {
                tray.visits.push(visit);
                drop(tray);
                return (shared, place);
            }
            *open = None;
        }
    })
}
