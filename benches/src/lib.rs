//! Side-by-side benchmarks. `docs/performance.md` has the method and the results.

pub mod compare;
mod http;
mod latency;
mod meter;
pub mod pass;
mod policies;
mod review;
mod sql;

use std::process::Command;

use weirline_testkit::Process;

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
