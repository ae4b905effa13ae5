//! The commands of the `weirline` binary. To embed the engine, use the `weirline` crate.

mod audit;
mod check;
mod config;
mod demo;
mod dlq;
mod exit;
mod init;
mod recover;
mod run;
mod sample;
mod sink;
mod terminal;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A Kafka consumer in which a bad record fails alone.
#[derive(Parser)]
#[command(name = "weirline", version, after_help = exit::CODES)]
struct Arguments {
    /// The config file
    #[arg(short, long, global = true, value_name = "FILE", default_value = "weirline.toml")]
    config: PathBuf,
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
    /// Read dead letters into the review store, and serve the console
    Recover(recover::Options),
    /// Review, correct, replay, discard and export dead letters
    #[command(subcommand)]
    Dlq(dlq::Command),
    /// Account for every record of the topics in the SQL table or among the dead letters
    Audit(audit::Options),
}

/// Runs the command on the process's command line.
pub fn main() -> ExitCode {
    let Arguments { config, command } = Arguments::parse();
    let outcome = match command {
        Command::Demo(options) => demo::play(&options),
        Command::Init(options) => init::write(&config, &options),
        Command::Check(options) => check::report(&config, &options),
        Command::Run(options) => run::consume(&config, &options),
        Command::Recover(options) => recover::serve(&config, &options),
        Command::Dlq(command) => dlq::review(&config, command),
        Command::Audit(options) => audit::report(&config, &options),
    };
    outcome.map_or_else(exit::Exit::report, |()| ExitCode::SUCCESS)
}
