//! Running the handler: workers that advance calls from a shared board, and the watchdog that keeps
//! their timeouts from outside.

pub(crate) mod board;
pub(crate) mod handler;
mod latency;
pub(crate) mod pool;
pub(crate) mod roster;
pub(crate) mod seat;
mod spares;
pub(crate) mod threads;
#[cfg(feature = "opentelemetry")]
pub(crate) mod traces;
pub(crate) mod watchdog;
mod worker;
