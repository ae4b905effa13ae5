//! How a command fails: a message and an exit code.

use std::fmt::Display;
use std::process::ExitCode;

use crate::terminal::{self, printable};

pub(crate) const CODES: &str = "Exit codes: 0 done, 1 failed while running, 2 bad usage or config, \
                                3 a check failed or the stop policy met a bad record.";

/// Why a command has failed.
#[derive(Debug)]
pub struct Exit {
    code: u8,
    text: String,
}

impl Exit {
    fn new(code: u8, message: impl Display) -> Self {
        Self { code, text: format!("error: {}", printable(&message.to_string())) }
    }

    /// Exit code 1.
    pub fn failed(message: impl Display) -> Self {
        Self::new(1, message)
    }

    /// Exit code 2.
    pub fn usage(message: impl Display) -> Self {
        Self::new(2, message)
    }

    /// `report` is ready to print.
    pub(crate) fn bad_config(report: String) -> Self {
        Self { code: 2, text: report }
    }

    /// Exit code 3.
    pub fn check_failed(message: impl Display) -> Self {
        Self::new(3, message)
    }

    /// Prints the message.
    pub fn report(self) -> ExitCode {
        if self.code != 0 && terminal::logs_json() {
            terminal::start_logging("error", indicatif::ProgressBar::hidden());
            tracing::error!(exit_code = self.code, "{}", self.text.trim_start_matches("error: "));
        } else if self.code != 0 {
            eprintln!("{}", self.text);
        }
        self.code.into()
    }
}

impl From<weirline::Error> for Exit {
    fn from(error: weirline::Error) -> Self {
        match error {
            weirline::Error::Settings(_) => Self::usage(error),
            weirline::Error::BadRecord { .. } => Self::check_failed(error),
            _ => Self::failed(error),
        }
    }
}

impl From<std::io::Error> for Exit {
    fn from(error: std::io::Error) -> Self {
        // A reader such as `head` has all that it wants.
        Self::new((error.kind() != std::io::ErrorKind::BrokenPipe).into(), error)
    }
}

impl From<weirline_recovery::Error> for Exit {
    fn from(error: weirline_recovery::Error) -> Self {
        use weirline_recovery::Error::{Io, Kafka, Refused, Unknown};
        match error {
            Kafka(error) => error.into(),
            Io(error) => error.into(),
            Refused(_) | Unknown(_) => Self::usage(error),
            _ => Self::failed(error),
        }
    }
}
