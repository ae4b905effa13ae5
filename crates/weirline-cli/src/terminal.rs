//! Standard error, which logs and the progress line share.

use std::io::{IsTerminal, Write};

use indicatif::ProgressBar;
use tracing_subscriber::EnvFilter;

/// Logs to standard error, around `progress`. `RUST_LOG` overrides the `default` filter.
pub(crate) fn start_logging(default: &str, progress: ProgressBar) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(default));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(has_colour())
        .with_writer(move || Around(progress.clone()))
        .init();
}

pub(crate) fn has_colour() -> bool {
    std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()
}

struct Around(ProgressBar);

impl Write for Around {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.0.suspend(|| std::io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Keeps text from a sink or a record from acting on the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
