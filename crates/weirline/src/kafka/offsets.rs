//! Blocking questions about offsets, and commits.

use std::time::Duration;

use rdkafka::consumer::{CommitMode, Consumer as _};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{Offset, TopicPartitionList};

use super::{Consumer, TopicPartition, raw};

/// The leader epoch of a position whose epoch is unknown.
pub(crate) const NO_EPOCH: i32 = -1;

/// A commit, as the broker stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Commit {
    pub(crate) offset: i64,
    /// That of the record before the offset. It lets the next owner notice a truncated log.
    pub(crate) leader_epoch: i32,
    pub(crate) metadata: Vec<u8>,
}

pub(crate) fn list<'a>(
    positions: impl IntoIterator<Item = (&'a TopicPartition, Offset, i32)>,
) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (index, (name, offset, leader_epoch)) in positions.into_iter().enumerate() {
        let mut element = list.add_partition(&name.topic, name.partition);
        element.set_offset(offset).expect("offsets are not negative");
        raw::set_leader_epoch(&mut list, index, leader_epoch);
    }
    list
}

pub(crate) fn list_at<'a>(
    names: impl IntoIterator<Item = &'a TopicPartition>,
    offset: Offset,
) -> TopicPartitionList {
    list(names.into_iter().map(|name| (name, offset, NO_EPOCH)))
}

/// Gives answers in the order of `names`, which the client does not keep.
fn in_order<T>(
    names: &[TopicPartition],
    answer: &TopicPartitionList,
    read: impl Fn(usize, Option<i64>) -> KafkaResult<T>,
) -> KafkaResult<Vec<T>> {
    let elements = answer.elements();
    let places: foldhash::HashMap<_, _> =
        elements.iter().map(TopicPartition::of).zip(0..).collect();
    let one = |name| {
        let place: usize = places[name];
        elements[place].error()?;
        read(place, elements[place].offset().to_raw().filter(|&offset| offset >= 0))
    };
    names.iter().map(one).collect()
}

/// Each partition's first offset (`Offset::Beginning`), or the one after its last (`Offset::End`).
pub(crate) fn bounds(
    consumer: &Consumer,
    names: &[TopicPartition],
    which: Offset,
    timeout: Duration,
) -> KafkaResult<Vec<i64>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    // The protocol asks for these two with special timestamps, which these offsets equal.
    let answer = consumer.offsets_for_times(list_at(names, which), timeout)?;
    let missing = RDKafkaErrorCode::OffsetNotAvailable;
    in_order(names, &answer, |_, at| at.ok_or(KafkaError::OffsetFetch(missing)))
}

/// For each partition and time, its first offset with that timestamp or a later one.
pub(crate) fn at_times(
    consumer: &Consumer,
    names: &[TopicPartition],
    times_ms: &[i64],
    timeout: Duration,
) -> KafkaResult<Vec<Option<i64>>> {
    let asked = names
        .iter()
        .zip(times_ms)
        .map(|(name, &time)| (name, Offset::Offset(time.max(0)), NO_EPOCH));
    in_order(names, &consumer.offsets_for_times(list(asked), timeout)?, |_, offset| Ok(offset))
}

pub(crate) fn committed(
    consumer: &Consumer,
    names: &[TopicPartition],
    timeout: Duration,
) -> KafkaResult<Vec<Option<Commit>>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let answer = consumer.committed_offsets(list_at(names, Offset::Invalid), timeout)?;
    in_order(names, &answer, |place, offset| {
        let (metadata, leader_epoch) = raw::commit_details(&answer, place);
        Ok(offset.map(|offset| Commit { offset, leader_epoch, metadata: metadata.into() }))
    })
}

/// Blocks until the broker answers, for as long as the client keeps trying.
pub(crate) fn commit(consumer: &Consumer, commits: &[(TopicPartition, Commit)]) -> KafkaResult<()> {
    consumer.commit(&commit_list(consumer, commits)?, CommitMode::Sync)
}

pub(crate) fn commit_list(
    consumer: &Consumer,
    commits: &[(TopicPartition, Commit)],
) -> KafkaResult<TopicPartitionList> {
    // Having lost its partitions, the client commits as a non-member, which an empty group allows.
    if consumer.assignment_lost() {
        return Err(KafkaError::ConsumerCommit(RDKafkaErrorCode::AssignmentLost));
    }
    let list =
        list(commits.iter().map(|(name, c)| (name, Offset::Offset(c.offset), c.leader_epoch)));
    for (mut element, (_, commit)) in list.elements().into_iter().zip(commits) {
        element.set_metadata(String::from_utf8_lossy(&commit.metadata));
    }
    Ok(list)
}
