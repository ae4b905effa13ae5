//! Partitions that a sink's ledger knows, and that Kafka has no commit for.

use std::collections::BTreeMap;

use super::inspection::Inspector;
use super::{REQUEST_TIMEOUT, log_id, offsets};
use crate::tenure::ReadLedger;
use crate::{Error, LedgerPosition, PartitionStart, ResumeFrom};

impl Inspector {
    /// Moves their starts as the settings say, or fails if those do not. Gives the ones that go on
    /// from the ledger, which `ask` reads.
    pub(crate) fn resume<'a>(
        &self,
        partitions: &'a mut [PartitionStart],
        ask: impl FnOnce(&ReadLedger) -> Result<Vec<LedgerPosition>, Error>,
    ) -> Result<Vec<(&'a PartitionStart, LedgerPosition)>, Error> {
        let uncommitted = Vec::from_iter(partitions.iter_mut().filter(|it| it.committed.is_none()));
        let Some(ledger) = self.settings.ledger.as_ref().filter(|_| !uncommitted.is_empty()) else {
            return Ok(Vec::new());
        };
        let mut positions = BTreeMap::new();
        let (unreachable, mut logs) = (|error| self.unreachable(&error), BTreeMap::new());
        for position in ask(ledger)? {
            let Some(topic) = self.settings.topics.iter().find(|&it| *it == position.topic) else {
                continue;
            };
            if !logs.contains_key(topic) {
                logs.insert(topic, log_id(&self.consumer, topic).map_err(unreachable)?);
            }
            if position.log == logs[topic] {
                positions.insert((position.topic.clone(), position.partition), position);
            }
        }
        let known = uncommitted.into_iter().filter_map(|partition| {
            let position = positions.remove(&(partition.topic.clone(), partition.partition))?;
            Some((partition, position))
        });
        let known = Vec::from_iter(known);

        // Another member may have started, committed and written since the commits were read.
        let names = Vec::from_iter(known.iter().map(|(partition, _)| partition.name()));
        let commits =
            offsets::committed(&self.consumer, &names, REQUEST_TIMEOUT).map_err(unreachable)?;
        let mut resumed = Vec::new();
        for ((partition, position), commit) in known.into_iter().zip(commits) {
            match (commit, self.settings.resume_from) {
                (Some(commit), _) => partition.committed = Some(commit.offset),
                (None, None) => return Err(Error::NoCommit(partition.name().at(position.floor))),
                (None, Some(ResumeFrom::Start)) => {}
                (None, Some(ResumeFrom::Ledger)) => {
                    (partition.committed, partition.start) = (Some(position.floor), position.floor);
                    resumed.push((&*partition, position));
                }
            }
        }
        Ok(resumed)
    }
}
