//! The decisions of the Weirline engine, as state machines that are handed events and the time.
//!
//! Nothing here does I/O, reads a clock or starts a thread, so a seeded simulation can drive
//! the same code as production. Applications depend on the `weirline` crate instead.
//!
//! - [`Scheduler`] decides which record runs next, what a failure means and what may be committed.
//! - [`Intake`] decides which partitions may be read, paused or resumed under the memory budget.
//! - [`Checkpoint`] is a commit, and the format of its metadata.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod breaker;
mod checkpoint;
mod evidence;
mod fault;
mod holds;
mod intake;
mod lanes;
mod pace;
mod partition;
mod policy;
mod scheduler;
mod tuner;
mod turns;
mod window;

pub use checkpoint::{Checkpoint, Lineage, MetadataError};
pub use fault::{Cause, FailureKind, Fault};
pub use holds::{Comeback, Errand, HeldRecord, HoldReason};
pub use intake::{Intake, Load, Valve};
pub use policy::{DeadLetterPolicy, Ordering, Policy, RetryPolicy};
pub use scheduler::{
    Blocker, CallId, Casualty, Effect, EvictError, HELD_KEY, PartitionId, PartitionReport,
    Receipts, Scheduler, Ticket, Totals,
};
pub use window::Chunk;

/// A moment, as the time since the driver's own origin. It never moves backwards.
pub type Time = std::time::Duration;
