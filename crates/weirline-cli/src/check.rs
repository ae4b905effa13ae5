//! `weirline check`

use std::io::Write;
use std::path::Path;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;
use weirline::{DeadLetterTopic, Error, Inspection, PartitionStart};

use crate::config::Config;
use crate::exit::Exit;
use crate::terminal::printable;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Check the config alone, with no connections
    #[arg(long)]
    offline: bool,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    subject: &'static str,
    message: String,
}

#[derive(Default, Serialize)]
struct Report {
    ok: bool,
    findings: Vec<Finding>,
    partitions: Vec<PartitionStart>,
}

pub(crate) fn report(path: &Path, options: &Options) -> Result<(), Exit> {
    let config = Config::load(path)?;
    let mut report = Report::default();
    report.add(Level::Ok, "config", path.display().to_string());
    if !options.offline {
        report.add_cluster(config.engine.inspect());
        match config.sink.probe() {
            Ok(message) => report.add(Level::Ok, "sink", message),
            Err(message) => report.add(Level::Error, "sink", message),
        }
    }
    let errors = report.findings.iter().filter(|finding| finding.level == Level::Error).count();
    report.ok = errors == 0;
    let text = match options.json {
        true => serde_json::to_string_pretty(&report).map_err(Exit::failed)?,
        false => report.text(),
    };
    writeln!(std::io::stdout(), "{}", text.trim_end())?;
    match errors {
        0 => Ok(()),
        1 => Err(Exit::check_failed("the check found 1 problem")),
        _ => Err(Exit::check_failed(format!("the check found {errors} problems"))),
    }
}

impl Report {
    fn add(&mut self, level: Level, subject: &'static str, message: String) {
        self.findings.push(Finding { level, subject, message });
    }

    fn add_cluster(&mut self, found: Inspection) {
        if found.brokers > 0 {
            self.add(Level::Ok, "brokers", format!("{} in the cluster", found.brokers));
        }
        if !found.partitions.is_empty() {
            let (count, lag) =
                (found.partitions.len(), found.partitions.iter().map(lag).sum::<i64>());
            self.add(Level::Ok, "source", format!("{lag} offsets to read in {count} partitions"));
        }
        for error in found.errors {
            let subject = match error {
                Error::Topic { .. } | Error::Gap { .. } => "source",
                Error::DeadLetterTopic { .. } => "dead letters",
                _ => "brokers",
            };
            self.add(Level::Error, subject, error.to_string());
        }
        if let Some(DeadLetterTopic { name, exists, retention_ms, .. }) = found.dead_letter_topic {
            let (level, state) = match retention_ms {
                _ if !exists => (Level::Ok, "will be created".into()),
                None => (Level::Ok, "exists".into()),
                Some(ms) => (
                    Level::Warning,
                    format!(
                        "deletes them after {} hours; set its retention.ms to -1",
                        ms / 3_600_000
                    ),
                ),
            };
            self.add(level, "dead letters", format!("topic \"{name}\" {state}"));
        }
        self.partitions = found.partitions;
    }

    fn text(&self) -> String {
        let line = |Finding { level, subject, message }: &Finding| {
            let mark = ["ok", "warning", "error"][*level as usize];
            format!("{mark:<8}{subject:<14}{}\n", printable(message))
        };
        let findings: String = self.findings.iter().map(line).collect();
        if self.partitions.is_empty() {
            return findings;
        }
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        table.set_header(["topic", "partition", "committed", "starts at", "end", "lag"]);
        for found in &self.partitions {
            let committed = found.committed.map_or("-".into(), |offset| offset.to_string());
            let [start, end, lag] = [found.start, found.end, lag(found)].map(|n| n.to_string());
            table.add_row([
                found.topic.clone(),
                found.partition.to_string(),
                committed,
                start,
                end,
                lag,
            ]);
        }
        table
            .column_iter_mut()
            .skip(1)
            .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        format!("{findings}\n{}", table.trim_fmt())
    }
}

fn lag(partition: &PartitionStart) -> i64 {
    (partition.end - partition.start).max(0)
}
