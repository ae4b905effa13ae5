//! Finds out what happened when a partition's next offset is not in its log.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rdkafka::Offset;

use super::assignment::Assignment;
use super::blocking;
use super::shared::Shared;
use crate::Error;
use crate::kafka::{Consumer, REQUEST_TIMEOUT, offsets};

/// The client has stopped fetching a partition.
pub(crate) struct OutOfRange {
    pub(crate) assignment: Arc<Assignment>,
    /// The offset that the engine needs next.
    pub(crate) wanted: i64,
    /// The client's words.
    pub(crate) reason: String,
}

pub(crate) struct Gap {
    pub(crate) assignment: Arc<Assignment>,
    pub(crate) resume_at: i64,
    /// None if nothing is missing after all.
    pub(crate) error: Option<Error>,
}

/// Waits until the records in hand are settled, as memory may have the only copies left.
pub(crate) async fn measure(
    shared: Arc<Shared>,
    consumer: Arc<Consumer>,
    found: OutOfRange,
) -> Gap {
    let OutOfRange { assignment, wanted, reason } = found;
    let name = assignment.name.clone();
    let first = loop {
        if shared.assignment(assignment.id).is_none() {
            return Gap { assignment, resume_at: wanted, error: None };
        }
        if assignment.mailbox.gauge.held.load(Relaxed) == 0 {
            let names = [name.clone()];
            let ask =
                move |c: &Consumer| offsets::bounds(c, &names, Offset::Beginning, REQUEST_TIMEOUT);
            if let Ok(firsts) = blocking(&consumer, ask).await {
                break firsts[0];
            }
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    };
    if wanted < first {
        // What the previous owner finished before it was deleted is not lost.
        let checkpoint = shared.pool.lock().scheduler.checkpoint(assignment.id);
        let done = checkpoint.iter().flat_map(|checkpoint| &checkpoint.done);
        let from =
            done.fold(wanted, |from, done| if done.contains(&from) { done.end } else { from });
        let (topic, partition) = (name.topic.to_string(), name.partition);
        let error = (from < first).then_some(Error::Gap { topic, partition, lost: from..first });
        return Gap { assignment, resume_at: first, error };
    }
    // Without the point where the logs part, only the beginning is sure to skip nothing.
    let resume_at = parting_offset(&reason).map_or(first, |offset| offset.clamp(first, wanted));
    Gap { assignment, resume_at, error: Some(Error::Truncated { at: name.at(wanted), resume_at }) }
}

/// The client gives this offset only in its message.
fn parting_offset(reason: &str) -> Option<i64> {
    let (_, rest) = reason.split_once("truncation detected")?.1.split_once("end offset is ")?;
    rest.split(' ').next()?.parse().ok()
}
