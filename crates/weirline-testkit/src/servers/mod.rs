//! Real servers on loopback, and ways to break them.

pub(crate) mod broker;
pub(crate) mod browser;
pub(crate) mod client;
pub(crate) mod http;
pub(crate) mod java;
pub(crate) mod postgres;
pub(crate) mod process;
pub(crate) mod proxy;

use std::net::TcpListener;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Far more than any wait needs, so that a slow machine fails no test.
const PATIENCE: Duration = Duration::from_secs(120);

/// Runs the servers that live in this process.
static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().expect("a runtime for test servers"));

/// A name that no other test uses, also on a cluster that is kept between runs.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:010x}", fastrand::u64(..1 << 40))
}

/// Waits until `check` gives a value, and panics if that takes two minutes.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until `check` holds, and panics if that takes two minutes.
#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

/// A port below those that outgoing connections take, so that it stays free while a server restarts.
pub(crate) fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..28_000).into());
    let ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Relaxed));
    ports
        .take(1000)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("a free port")
}
