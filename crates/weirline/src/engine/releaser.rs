//! Sends the followers of a held key back through the replay topic, when their turn has come.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use weirline_core::PartitionId;

use super::blocking;
use super::shared::Shared;
use crate::Error;
use crate::time::Throttle;

const AFTER_FAILURE: Duration = Duration::from_secs(1);

/// The copies that are asked for, by their offsets in each partition of the holds topic.
#[derive(Default)]
pub(crate) struct Releases {
    asked: Mutex<BTreeMap<PartitionId, Vec<i64>>>,
    bell: Notify,
}

impl Releases {
    pub(crate) fn ask(&self, id: PartitionId, kept_at: Vec<i64>) {
        self.asked.lock().entry(id).or_default().extend(kept_at);
        self.bell.notify_one();
    }
}

pub(crate) async fn serve(shared: Arc<Shared>) -> Result<(), Error> {
    let failures = Throttle::default();
    loop {
        shared.releases.bell.notified().await;
        let (asked, mut wait) =
            (std::mem::take(&mut *shared.releases.asked.lock()), Duration::ZERO);
        for (id, kept_at) in asked {
            let Some(assignment) = shared.assignment(id) else { continue };
            let (name, wanted) = (assignment.name.clone(), kept_at.clone());
            match blocking(&shared, move |shared| shared.client.release(&name, wanted)).await {
                Ok(true) => {}
                // A late write of an earlier owner has replaced a copy, so the holds are read anew.
                Ok(false) => shared.void([&assignment.source]),
                Err(error) => {
                    if failures.lets_through() {
                        tracing::warn!(
                            "held records of {} wait to be released: {error}",
                            assignment.name
                        );
                    }
                    shared.releases.ask(id, kept_at);
                    wait = AFTER_FAILURE;
                }
            }
        }
        tokio::time::sleep(wait).await;
    }
}
