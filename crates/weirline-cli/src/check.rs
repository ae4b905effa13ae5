//! `weirline check`

use std::path::{Path, PathBuf};

use serde::Serialize;
use weirline::{DeadLetterTopic, Error, Inspection, PartitionStart};
use weirline_rules::Trial;

use crate::config::Config;
use crate::exit::Exit;
use crate::sample;
use crate::terminal::{self, printable};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Check the config alone, with no connections
    #[arg(long)]
    offline: bool,
    /// Run the rules on this file of JSON Lines, and make no connection to Kafka or the sink
    #[arg(long, value_name = "FILE", conflicts_with = "sample_topic")]
    sample: Option<PathBuf>,
    /// Run the rules on the last N records of the topics
    #[arg(long, value_name = "N", conflicts_with = "offline")]
    sample_topic: Option<usize>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    sample: Option<Trial>,
}

pub(crate) fn report(path: &Path, options: &Options) -> Result<(), Exit> {
    let config = Config::load(path)?;
    let mut report = Report::default();
    report.add(Level::Ok, "config", path.display().to_string());
    let is_sample = options.sample.is_some() || options.sample_topic.is_some();
    let may_load = !options.offline || is_sample || !config.has_remote_rules;
    let loaded = config.rules.iter().filter(|_| may_load).try_for_each(|rules| rules.load());
    match loaded {
        Err(error) => report.add(Level::Error, "rules", error.to_string()),
        Ok(()) if is_sample => {
            let rules = config.rules.clone().unwrap_or_default();
            let sample = match &options.sample {
                Some(file) => sample::of_file(&rules, file)?,
                None => sample::of_topics(
                    &rules,
                    &config.engine,
                    options.sample_topic.unwrap_or_default(),
                )?,
            };
            let level = match sample.rejected {
                0 if sample.is_empty() => Level::Warning,
                0 => Level::Ok,
                _ => Level::Error,
            };
            report.add(level, "sample", sample::summary(&sample));
            report.sample = Some(sample);
        }
        Ok(()) => {}
    }
    if !options.offline && !is_sample {
        let sink = config.sink.probe(&config.engine);
        let engine = if sink.is_ok() { config.sink.prepare(config.engine)? } else { config.engine };
        report.add_cluster(engine.inspect());
        match sink {
            Ok(message) => report.add(Level::Ok, "sink", message),
            Err(problems) => {
                problems.into_iter().for_each(|why| report.add(Level::Error, "sink", why))
            }
        }
    }
    let errors = report.findings.iter().filter(|finding| finding.level == Level::Error).count();
    report.ok = errors == 0;
    if options.json { terminal::print_json(&report) } else { terminal::print(&report.text()) }?;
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
                Error::NoCommit(_) | Error::Sink(_) => "ledger",
                _ => "brokers",
            };
            self.add(Level::Error, subject, error.to_string());
        }
        for DeadLetterTopic { name, exists, retention_ms, .. } in found.dead_letter_topics {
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
            return findings
                + &self
                    .sample
                    .as_ref()
                    .map(|trial| terminal::causes(&trial.causes, "first seen"))
                    .unwrap_or_default();
        }
        let row = |found: &PartitionStart| {
            let committed = found.committed.map_or("-".into(), |offset| offset.to_string());
            let [start, end, lag] = [found.start, found.end, lag(found)].map(|n| n.to_string());
            [found.topic.clone(), found.partition.to_string(), committed, start, end, lag]
        };
        let header = ["topic", ">partition", ">committed", ">starts at", ">end", ">lag"];
        format!("{findings}\n{}", terminal::table(header, self.partitions.iter().map(row)))
    }
}

fn lag(partition: &PartitionStart) -> i64 {
    (partition.end - partition.start).max(0)
}
