//! Running the handler: long-lived workers that each make one call at a time, and the watchdog
//! that keeps their timeouts from outside.

pub(crate) mod handler;
pub(crate) mod pool;
pub(crate) mod threads;
mod tray;
pub(crate) mod watchdog;
pub(crate) mod worker;
