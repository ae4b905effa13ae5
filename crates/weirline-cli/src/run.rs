//! `weirline run`

use std::path::Path;
use std::pin::pin;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar};
use tokio::signal::unix::{SignalKind, signal};
use weirline::{Builder, Handle, ResumeFrom, Status};
use weirline_admin::Port;

use crate::config::{Config, parse_duration};
use crate::exit::Exit;
use crate::terminal::{self, printable};

const REFRESH: Duration = Duration::from_millis(250);

/// When an engine stops by itself.
#[derive(clap::Args)]
pub(crate) struct Until {
    /// Exit when all that was in the topics at the start is settled and committed
    #[arg(long)]
    pub(crate) until_caught_up: bool,
    /// Fail if catching up takes longer than this, such as 5m
    #[arg(long, requires = "until_caught_up", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    until: Until,
    /// Where to go on when an SQL sink's ledger knows a partition and Kafka has no commit for it
    #[arg(long, value_name = "WHERE")]
    resume_from: Option<Resume>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Resume {
    /// Where the ledger stands, applying nothing twice
    Ledger,
    /// Where a new group would, applying everything again
    Start,
}

pub(crate) fn consume(path: &Path, options: &Options) -> Result<(), Exit> {
    let Config { mut engine, sink, rules, admin, .. } = Config::load(path)?;
    let progress = start_logging();
    engine = match options.resume_from {
        Some(Resume::Ledger) => engine.resume_from(ResumeFrom::Ledger),
        Some(Resume::Start) => engine.resume_from(ResumeFrom::Start),
        None => engine,
    };
    engine = rules.into_iter().fold(engine, |engine, rules| rules.apply_to(engine));
    #[cfg(feature = "otlp")]
    let (engine, _exporter) = crate::otlp::export(engine)?;
    let port = admin.bind(|address, token, hosts| Port::bind("admin", address, token, hosts))?;
    tracing::info!("the admin port is at http://{}", port.address()?);
    options.until.run(engine, &progress, async |engine| {
        tokio::spawn(weirline_admin::serve(port, engine.handle()));
        Ok(sink.run(engine).await?)
    })
}

/// Gives the progress line, which draws only on a terminal.
pub(crate) fn start_logging() -> ProgressBar {
    let progress = ProgressBar::new_spinner();
    terminal::start_logging("warn,weirline=info", progress.clone());
    progress
}

impl Until {
    /// Runs an engine to its end, or to a signal.
    pub(crate) fn run(
        &self,
        engine: Builder,
        progress: &ProgressBar,
        run: impl AsyncFnOnce(Builder) -> Result<(), Exit>,
    ) -> Result<(), Exit> {
        let engine = if self.until_caught_up { engine.until_caught_up() } else { engine };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(supervise(engine.handle(), run(engine), self, progress));
        // A page of the console may be waiting for its database.
        runtime.shutdown_background();
        progress.finish_and_clear();
        outcome
    }
}

async fn supervise(
    handle: Handle,
    running: impl Future<Output = Result<(), Exit>>,
    options: &Until,
    progress: &ProgressBar,
) -> Result<(), Exit> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut running = pin!(running);
    let mut deadline = pin!(tokio::time::sleep(options.timeout.unwrap_or(Duration::MAX)));
    let mut refresh = tokio::time::interval(REFRESH);
    let (started, mut stopping, mut cut_short) = (Instant::now(), false, None);
    let mut last = (Instant::now(), 0);
    loop {
        tokio::select! {
            outcome = &mut running => break outcome?,
            _ = async { tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} } } => {
                if std::mem::replace(&mut stopping, true) {
                    return Err(Exit::failed("stopped at once; work since the last commit will be repeated"));
                }
                tracing::info!("stopping; a second signal exits at once");
                handle.stop();
            }
            () = &mut deadline, if cut_short.is_none() && !stopping => {
                cut_short = Some(why_behind(&handle.status()));
                handle.stop();
            }
            _ = refresh.tick(), if !progress.is_hidden() => {
                let status = handle.status();
                let rate = (status.applied - last.1) as f64 / last.0.elapsed().as_secs_f64();
                last = (Instant::now(), status.applied);
                progress.set_message(progress_line(&status, rate));
            }
        }
    }
    tracing::info!("stopped after {:.1?}: {}", started.elapsed(), counts(&handle.status()));
    cut_short.map_or(Ok(()), |why| Err(Exit::failed(format!("not caught up in time: {why}"))))
}

pub(crate) fn counts(status: &Status) -> String {
    let [applied, dead, skipped] =
        [status.applied, status.dead_lettered, status.skipped].map(HumanCount);
    format!("{applied} applied, {dead} dead-lettered, {skipped} skipped")
}

fn progress_line(status: &Status, rate: f64) -> String {
    if status.partitions.is_empty() {
        return "waiting for partitions".into();
    }
    let (lag, rate) = (HumanCount(status.lag), HumanCount(rate as u64));
    let left =
        status.flow.catch_up_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let left =
        left.filter(|left| !left.is_zero()).map(|left| format!(" ({:#})", HumanDuration(left)));
    format!("{}: {rate}/s, lag {lag}{}, {}", status.state, left.unwrap_or_default(), counts(status))
}

fn why_behind(status: &Status) -> String {
    let blocked = status
        .partitions
        .iter()
        .find_map(|partition| Some((partition, partition.blocked_by.as_ref()?)));
    let cause = match blocked {
        Some((at, record)) => {
            format!(
                "; {}[{}] waits at offset {}: {}",
                at.topic,
                at.partition,
                record.offset,
                printable(&record.error)
            )
        }
        None if status.partitions.is_empty() => {
            "; the group has given this member no partitions".into()
        }
        None => String::new(),
    };
    format!("{} with a lag of {}{cause}", status.state, HumanCount(status.lag))
}
