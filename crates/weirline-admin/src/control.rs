//! What an operator can tell a member to do.

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use weirline::{Handle, PartitionStatus};

use crate::Refusal;

/// The body of a request to `/control`. The answer lists the partitions that it was done to.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    /// The group that is meant. A member of another refuses.
    pub group: String,
    /// What to do.
    pub action: Action,
    /// To this topic's partitions alone.
    pub topic: Option<String>,
    /// To these alone, if any are named.
    #[serde(default)]
    pub partitions: Vec<i32>,
}

/// One of the things that [`Handle`] does.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// [`Handle::pause`]
    Pause,
    /// [`Handle::resume`]
    Resume,
    /// [`Handle::allow_dead_letters`], for the member as a whole.
    Allow(u64),
    /// [`Handle::evict`], of this offset of one partition.
    Evict(i64),
}

impl Order {
    pub(crate) fn carry_out(&self, engine: &Handle) -> Result<Vec<String>, Refusal> {
        let (mut status, refuse) =
            (engine.status(), |why: String| Refusal(StatusCode::CONFLICT, why));
        if status.group != self.group {
            return Err(refuse(format!(
                "it is a member of group {:?}, and not of {:?}",
                status.group, self.group
            )));
        }
        // A private partition is meant only if its topic is named.
        status.partitions.retain(|it| {
            self.topic.as_ref().map_or(!it.is_private, |topic| *topic == it.topic)
                && (self.partitions.is_empty() || self.partitions.contains(&it.partition))
        });
        match self.action {
            Action::Allow(count) => engine.allow_dead_letters(count),
            Action::Evict(_) if status.partitions.len() > 1 => {
                return Err(refuse("several partitions match; name one, and its topic".into()));
            }
            _ => {}
        }
        tracing::info!(action = ?self.action, topic = self.topic, partitions = ?self.partitions, "an operator acts");
        let act = |PartitionStatus { topic, partition, .. }: PartitionStatus| {
            let done = match self.action {
                Action::Pause => engine.pause(&topic, partition),
                Action::Resume => engine.resume(&topic, partition),
                Action::Evict(offset) => engine.evict(&topic, partition, offset),
                Action::Allow(_) => Ok(()),
            };
            done.map(|()| format!("{topic}[{partition}]")).map_err(|why| refuse(why.to_string()))
        };
        status.partitions.into_iter().map(act).collect()
    }
}
