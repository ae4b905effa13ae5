//! The commands of the `weirline` binary. To embed the engine, use the `weirline` crate.
//!
//! What else is public here is shared with the load tester, and may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod audit;
mod check;
mod config;
mod control;
mod demo;
mod dlq;
mod exit;
mod init;
mod members;
#[cfg(feature = "otlp")]
mod otlp;
mod recover;
mod run;
mod sample;
mod sink;
mod status;
mod terminal;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

#[doc(hidden)]
pub use self::{
    config::{Config, expand, parse_duration},
    exit::Exit,
    sample::read_json_lines,
    sink::Sink,
    terminal::{print, table},
};

/// A Kafka consumer in which a bad record fails alone.
#[derive(Parser)]
#[command(name = "weirline", version, after_help = exit::CODES)]
struct Arguments {
    /// The config file
    #[arg(short, long, global = true, value_name = "FILE", default_value = "weirline.toml")]
    config: PathBuf,
    /// How logs are written
    #[arg(long, global = true, value_enum, default_value = "text", env = "WEIRLINE_LOG_FORMAT")]
    log_format: terminal::LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Play bad records, a hung call, an outage and a replay on an embedded broker, and check the outcome
    Demo(demo::Options),
    /// Write a starter config
    Init(init::Options),
    /// Report every problem in the config, brokers, topics and sink, and show where a run starts
    Check(check::Options),
    /// Consume until SIGINT or SIGTERM
    Run(run::Options),
    /// Show lag, rates and catch-up time, what is wrong, and whose fault that is
    Status(status::Options),
    /// Start no more calls for some partitions, or all
    Pause(control::Partitions),
    /// End a pause, try a record that has paused its partition again, or permit more dead letters
    Resume(control::Resume),
    /// Send a stuck record to the dead-letter topic
    Evict(control::Evict),
    /// Read dead letters into the review store, and serve the console
    Recover(recover::Options),
    /// Review, correct, replay, discard and export dead letters
    #[command(subcommand)]
    Dlq(dlq::Command),
    /// Account for every record of the topics in the SQL table or among the dead letters
    Audit(audit::Options),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

/// Runs the command on the process's command line.
pub fn main() -> ExitCode {
    let Arguments { config, log_format, command } = Arguments::parse();
    terminal::LOG_FORMAT.get_or_init(|| log_format);
    let outcome = match command {
        Command::Demo(options) => demo::play(&options),
        Command::Init(options) => init::write(&config, &options),
        Command::Check(options) => check::report(&config, &options),
        Command::Run(options) => run::consume(&config, &options),
        Command::Status(options) => status::show(&config, &options),
        Command::Pause(partitions) => control::pause(&config, partitions),
        Command::Resume(options) => control::resume(&config, options),
        Command::Evict(options) => control::evict(&config, options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "weirline", &mut script);
            terminal::print(&String::from_utf8_lossy(&script)).map_err(Into::into)
        }
        Command::Recover(options) => recover::serve(&config, &options),
        Command::Dlq(command) => dlq::review(&config, command),
        Command::Audit(options) => audit::report(&config, &options),
    };
    outcome.map_or_else(exit::Exit::report, |()| ExitCode::SUCCESS)
}
