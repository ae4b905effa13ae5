//! How a call failed.

use std::sync::Arc;
use std::time::Duration;

/// What a failure means, and so what the engine does about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FailureKind {
    /// This record can never succeed. It is dead-lettered at once.
    Reject,
    /// This attempt failed for an unclear reason. The record is tried again within its budget.
    Retry,
    /// The sink is down, overloaded or misconfigured. The record waits, however long it takes.
    Unavailable,
    /// The process cannot go on. The engine commits what is safe and stops.
    Fatal,
}

/// How a failed call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The handler returned the failure.
    Answer,
    /// The call was cut off, so its write may have landed.
    Timeout,
    /// The handler panicked.
    Panic,
    /// The record failed validation, and never reached the handler.
    Screened,
}

/// A failed call, reduced to what the scheduler decides on and a dead letter reports.
#[derive(Clone, Debug)]
pub struct Fault {
    /// What the failure means.
    pub kind: FailureKind,
    /// How the call ended.
    pub cause: Cause,
    /// The handler's own name for this sort of failure.
    pub class: Option<Arc<str>>,
    /// The cause, in words.
    pub message: Arc<str>,
    /// The least time to wait before the next attempt.
    pub delay: Duration,
    /// Positions in the batch of the records at fault, when the handler knows them.
    pub culprits: Vec<usize>,
}

impl Fault {
    /// A fault with no class, delay or culprits.
    pub fn new(kind: FailureKind, cause: Cause, message: impl Into<Arc<str>>) -> Self {
        Self {
            kind,
            cause,
            class: None,
            message: message.into(),
            delay: Duration::ZERO,
            culprits: Vec::new(),
        }
    }

    pub(crate) fn class_or_default(&self) -> Arc<str> {
        self.class.clone().unwrap_or_else(|| match self.kind {
            FailureKind::Retry => "RetriesExhausted".into(),
            _ => "Rejected".into(),
        })
    }
}
