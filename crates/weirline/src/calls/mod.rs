//! Running the handler: long-lived workers that each make one call at a time, and the watchdog
//! that keeps their timeouts from outside.

pub(crate) mod handler;
mod latency;
pub(crate) mod pool;
pub(crate) mod threads;
#[cfg(feature = "opentelemetry")]
pub(crate) mod traces;
mod tray;
pub(crate) mod watchdog;
pub(crate) mod worker;
