//! The commands of the `weirline-loadtest` binary. `docs/tuning.md` is its manual.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod clock;
mod compare;
mod drill;
mod history;
mod lab;
mod member;
mod report;
mod settlement;
mod sweep;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use weirline_cli::Exit;

type Result<T = ()> = std::result::Result<T, Exit>;

/// Which settings do you need, and will they hold? This drives the real engine to find out.
#[derive(Parser)]
#[command(name = "weirline-loadtest", version, after_help = CODES, args_override_self = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const CODES: &str = "Exit codes: 0 done, 1 failed or interrupted, 2 bad usage or config, \
                     3 a record was lost or out of order, or another check failed.";

#[derive(Subcommand)]
enum Command {
    /// Measure a grid of batch sizes and concurrencies, and recommend one
    Sweep(sweep::Options),
    /// Play a settlement window with a bad partner and a hung API, beside a plain serial consumer
    Settlement(settlement::Options),
    /// Run a config through poison records, an outage, a slow sink, SIGKILL and restarts
    Drill(drill::Options),
    /// Show the difference between two runs
    Compare(compare::Options),
    #[command(hide = true)]
    Member,
}

/// Runs the command on the process's command line.
pub fn main() -> ExitCode {
    // Before librdkafka does, which would have OpenSSL torn down under its threads at exit.
    openssl_sys::init();
    let outcome = match Arguments::parse().command {
        Command::Sweep(options) => sweep::run(options),
        Command::Settlement(options) => settlement::run(&options),
        Command::Drill(options) => drill::run(&options),
        Command::Compare(options) => compare::run(&options),
        Command::Member => member::serve(),
    };
    outcome.map_or_else(Exit::report, |()| ExitCode::SUCCESS)
}

/// Reads a number that must lie in a range, which NaN does not.
fn number_in(
    range: std::ops::RangeInclusive<f64>,
) -> impl Fn(&str) -> std::result::Result<f64, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

/// Reads a duration of at most a day.
fn duration(text: &str) -> std::result::Result<std::time::Duration, String> {
    let duration = weirline_cli::parse_duration(text)?;
    (duration.as_secs() <= 86_400).then_some(duration).ok_or_else(|| "at most 24h".into())
}
