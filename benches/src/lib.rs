//! Side-by-side benchmarks. `docs/performance.md` has the method and the results.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod chart;
pub mod compare;
mod contestants;
mod http;
mod latency;
mod meter;
pub mod pass;
mod policies;
mod results;
mod review;
mod shapes;
mod sql;
mod targets;

use std::process::Command;
use std::time::{Duration, Instant};

use weirline_testkit::{Process, unique, wait_until};

/// Starts `weirline run`. Its config lasts for as long as the file is kept.
fn start_binary(
    binary: &std::path::Path,
    flags: &str,
    brokers: &str,
    (topic, group): (&str, &str),
    settings: &str,
) -> anyhow::Result<(Process, tempfile::NamedTempFile)> {
    let config = tempfile::NamedTempFile::new()?;
    std::fs::write(
        &config,
        format!(
            "kafka.brokers = {brokers:?}\nsource = {{ topics = [{topic:?}], group = {group:?} }}\n{settings}"
        ),
    )?;
    let mut command = Command::new(binary);
    command.arg("run").args(flags.split_whitespace()).arg("-c").arg(config.path());
    Ok((Process::start(&mut command), config))
}

/// Runs the binary to the topic's end, and gives the seconds from its first output to its last, or
/// if it has none, from its assignment to its exit.
fn time_binary(brokers: &str, topic: &str, settings: &str) -> anyhow::Result<f64> {
    let (binary, group) = (compare::program("weirline"), unique("bench"));
    let (mut run, _config) =
        start_binary(&binary, "--until-caught-up", brokers, (topic, &group), settings)?;
    wait_until("its partitions", || {
        run.exit_status().is_some() || run.stderr().contains("assigned")
    });
    let (started, mut size, mut grew_at) = (Instant::now(), 0, Vec::new());
    while run.exit_status().is_none() {
        grew_at.extend((std::mem::replace(&mut size, run.stdout_size()) < size).then(Instant::now));
        std::thread::sleep(Duration::from_millis(5));
    }
    anyhow::ensure!(run.wait() == Some(0), "{}", run.stderr());
    let output = grew_at.first().zip(grew_at.last()).map(|(first, last)| *last - *first);
    Ok(output.unwrap_or(started.elapsed()).as_secs_f64())
}
