//! The commands of the `weirline` binary. To embed the engine, use the `weirline` crate.

mod check;
mod config;
mod demo;
mod exit;
mod init;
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
    /// Play bad records, a hung call and an outage on an embedded broker, and check the outcome
    Demo,
    /// Write a starter config
    Init(init::Options),
    /// Report every problem in the config, brokers, topics and sink, and show where a run starts
    Check(check::Options),
    /// Consume until SIGINT or SIGTERM
    Run(run::Options),
}

/// Runs the command on the process's command line.
pub fn main() -> ExitCode {
    let Arguments { config, command } = Arguments::parse();
    let outcome = match command {
        Command::Demo => demo::play(),
        Command::Init(options) => init::write(&config, &options),
        Command::Check(options) => check::report(&config, &options),
        Command::Run(options) => run::consume(&config, &options),
    };
    outcome.map_or_else(exit::Exit::report, |()| ExitCode::SUCCESS)
}
