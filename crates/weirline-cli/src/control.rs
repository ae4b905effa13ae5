//! `weirline pause`, `resume` and `evict`

use std::path::Path;

use weirline_admin::{Action, Order};

use crate::exit::Exit;
use crate::members::{self, Members};
use crate::terminal::{self, printable};

#[derive(clap::Args)]
pub(crate) struct Partitions {
    /// This topic's partitions alone
    #[arg(long)]
    topic: Option<String>,
    /// These partitions alone, such as 3 or 3,4
    #[arg(long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    #[command(flatten)]
    members: members::Options,
}

#[derive(clap::Args)]
pub(crate) struct Resume {
    /// Permit each member this many more dead letters, and leave pauses as they are
    #[arg(long, value_name = "N", conflicts_with_all = ["topic", "partition"])]
    allow: Option<u64>,
    #[command(flatten)]
    which: Partitions,
}

#[derive(clap::Args)]
pub(crate) struct Evict {
    /// The record's offset, as `weirline status` shows it
    #[arg(long, value_name = "N", requires = "partition")]
    offset: i64,
    #[command(flatten)]
    which: Partitions,
}

pub(crate) fn pause(path: &Path, which: Partitions) -> Result<(), Exit> {
    tell(path, which, Action::Pause, "Paused")
}

pub(crate) fn resume(path: &Path, Resume { allow, which }: Resume) -> Result<(), Exit> {
    match allow {
        Some(count) => tell(
            path,
            which,
            Action::Allow(count),
            &format!("Permitted {count} more dead letters for"),
        ),
        None => tell(path, which, Action::Resume, "Resumed"),
    }
}

pub(crate) fn evict(path: &Path, Evict { offset, which }: Evict) -> Result<(), Exit> {
    if which.partition.len() > 1 {
        return Err(Exit::usage("an offset belongs to one partition"));
    }
    tell(path, which, Action::Evict(offset), &format!("Evicted offset {offset} of"))
}

/// Tells every member, also if one does not answer.
fn tell(path: &Path, which: Partitions, action: Action, done: &str) -> Result<(), Exit> {
    let members = Members::find(path, &which.members)?;
    let order =
        Order { group: String::new(), action, topic: which.topic, partitions: which.partition };
    let (mut reached, mut failures) = (Vec::new(), Vec::new());
    for url in &members.urls {
        match members.order(url, &order) {
            Ok(partitions) => reached.extend(partitions),
            Err(why) => failures.push(why),
        }
    }
    if !reached.is_empty() {
        terminal::print(&printable(&format!("{done} {}.", reached.join(", "))))?;
    }
    let is_missed =
        |number: &i32| !reached.iter().any(|name| name.ends_with(&format!("[{number}]")));
    if failures.is_empty() && (reached.is_empty() || order.partitions.iter().any(is_missed)) {
        failures.push(
            "a partition that was meant is not with these members; name its own with --admin"
                .into(),
        );
    }
    if failures.is_empty() { Ok(()) } else { Err(Exit::failed(failures.join("; "))) }
}
