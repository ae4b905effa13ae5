//! One clock for the tool and its members, and waits that Ctrl-C cuts short.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use weirline_cli::Exit;

use crate::Result;

pub(crate) type Nanos = u64;

pub(crate) const MILLISECOND: Nanos = 1_000_000;
pub(crate) const SECOND: Nanos = 1000 * MILLISECOND;
const GLANCE: Nanos = 50 * MILLISECOND;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos() as Nanos
}

pub(crate) fn seconds(nanos: Nanos) -> f64 {
    nanos as f64 / SECOND as f64
}

fn read(clock: ClockId) -> Nanos {
    nanos(clock_gettime(clock).try_into().expect("these clocks are not negative"))
}

/// Unlike an `Instant`, it means the same in another process.
pub(crate) fn now() -> Nanos {
    read(ClockId::Monotonic)
}

pub(crate) fn cpu_time() -> Nanos {
    read(ClockId::ProcessCPUTime)
}

/// Has the first signal end every wait, so that what was made is removed. A second exits at once.
pub(crate) fn catch_signals() -> std::io::Result<()> {
    [SIGINT, SIGTERM, SIGHUP].into_iter().try_for_each(|signal| {
        signal_hook::flag::register_conditional_shutdown(signal, 1, INTERRUPTED.clone())?;
        signal_hook::flag::register(signal, INTERRUPTED.clone()).map(drop)
    })
}

pub(crate) fn go_on() -> Result {
    if INTERRUPTED.load(Relaxed) { Err(Exit::failed("interrupted")) } else { Ok(()) }
}

pub(crate) fn sleep_until(then: Nanos) -> Result {
    while let left @ 1.. = then.saturating_sub(now()) {
        go_on()?;
        std::thread::sleep(Duration::from_nanos(left.min(GLANCE)));
    }
    go_on()
}

/// Says whether it came to hold in time.
pub(crate) fn wait_for(patience: Nanos, mut holds: impl FnMut() -> Result<bool>) -> Result<bool> {
    let until = now() + patience;
    while !holds()? {
        if now() >= until {
            return Ok(false);
        }
        sleep_until(until.min(now() + GLANCE))?;
    }
    Ok(true)
}
