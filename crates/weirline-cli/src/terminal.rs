//! Tables on standard output, and the logs and progress that share standard error.

use std::io::{IsTerminal, Write};
use std::sync::OnceLock;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use tracing_subscriber::EnvFilter;
use weirline_rules::{Cause, Causes};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    /// One object a line
    Json,
}

pub(crate) static LOG_FORMAT: OnceLock<LogFormat> = OnceLock::new();

pub(crate) fn logs_json() -> bool {
    LOG_FORMAT.get() == Some(&LogFormat::Json)
}

/// Logs to standard error, around `progress`. `RUST_LOG` overrides the `default` filter. Only the
/// first call counts.
pub(crate) fn start_logging(default: &str, progress: ProgressBar) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(default));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    let logs = logs.with_writer(move || Around(progress.clone()));
    let _ = match logs_json() {
        true => logs.json().flatten_event(true).try_init(),
        false => logs.with_ansi(has_colour()).try_init(),
    };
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
    let turns_text_around = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|c: char| c.is_control() || turns_text_around(c), " ")
}

/// Such as `5m` or `3d`.
pub(crate) fn roughly(seconds: i64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}

/// Cut to fit a table's cell.
pub(crate) fn shortened(message: &str) -> String {
    match message.char_indices().nth(70) {
        Some((at, _)) => format!("{}...", &message[..at]),
        None => message.into(),
    }
}

/// Prints a result. A reader that has gone does not change the exit code.
pub fn print(text: &str) -> std::io::Result<()> {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

pub(crate) fn print_json(value: &impl serde::Serialize) -> std::io::Result<()> {
    print(&serde_json::to_string_pretty(value)?)
}

/// A column whose name starts with `>` is aligned to the right.
pub fn table<'a>(
    header: impl AsRef<[&'a str]>,
    rows: impl IntoIterator<Item: IntoIterator<Item = String>>,
) -> String {
    let header = header.as_ref();
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header.iter().map(|name| name.trim_start_matches('>')));
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| printable(&cell))));
    for (column, _) in table.column_iter_mut().zip(header).filter(|(_, name)| name.starts_with('>'))
    {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.trim_fmt()
}

/// A table on a line of its own, or nothing if there are no causes.
pub(crate) fn causes(causes: &Causes, examples: &str) -> String {
    let row = |cause: &Cause| {
        [
            cause.count.to_string(),
            cause.class.clone(),
            cause.message.clone(),
            cause.examples.join(", "),
        ]
    };
    match causes.total() {
        0 => String::new(),
        _ => format!(
            "\n{}\n",
            table([">count", "class", "cause", examples], causes.by_count().into_iter().map(row))
        ),
    }
}

/// Turns `progress` into a bar for `total` things. It draws only on a terminal.
pub(crate) fn start_bar(progress: &ProgressBar, what: &'static str, total: usize) {
    let style =
        ProgressStyle::with_template("{prefix} {bar:30} {human_pos}/{human_len}, {eta} left {msg}");
    progress.reset();
    progress.set_style(style.expect("a valid template"));
    progress.set_prefix(what);
    progress.set_length(total as u64);
}
