//! `weirline dlq replay` and `discard`

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar};
use serde_json::json;
use weirline::Handle;
use weirline_recovery::{Act, Outcomes, Progress, Recovery, Selected};

use super::{Signature, Which};
use crate::config::parse_duration;
use crate::exit::Exit;
use crate::{sample, terminal};

const IDLE_HINT_AFTER: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub(crate) struct Bulk {
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    signature: Signature,
    #[command(flatten)]
    which: Which,
}

#[derive(clap::Args)]
pub(crate) struct Replay {
    /// Say what today's rules would do to them, and change nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    /// Send no more than this many a second
    #[arg(long, value_name = "N")]
    rate: Option<f64>,
    /// Wait for their outcomes, which takes a running engine
    #[arg(long)]
    wait: bool,
    /// Fail if that takes longer than this, such as 5m
    #[arg(long, requires = "wait", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Replay into an upsert that has no version, although that may undo later records
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    bulk: Bulk,
}

fn letters(count: u64) -> String {
    format!("{} dead letter{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

impl Bulk {
    fn confirm(&self, verb: &str, recovery: &Recovery, chosen: &Selected) -> Result<(), Exit> {
        if self.yes || chosen.ids().is_empty() {
            return Ok(());
        }
        eprint!(
            "{verb} {} of group {:?}? [y/N] ",
            letters(chosen.ids().len() as u64),
            recovery.group()
        );
        match std::io::stdin()
            .lines()
            .next()
            .transpose()?
            .map(|line| line.trim().to_lowercase())
            .as_deref()
        {
            Some("y" | "yes") => Ok(()),
            Some(_) => Err(Exit::failed("nothing was done")),
            None => {
                eprintln!();
                Err(Exit::usage("there was no answer, so nothing was done; --yes does not ask"))
            }
        }
    }
}

fn account(verb: &str, Progress { done, left_alone, refused, .. }: &Progress) -> String {
    let mut text = format!("{verb} {}.\n", letters(*done));
    for (causes, heading) in [(left_alone, "Left alone"), (refused, "Refused")] {
        text.extend(
            (causes.total() > 0)
                .then(|| format!("\n{heading}:{}", terminal::causes(causes, "ids"))),
        );
    }
    text
}

fn advance(bar: &ProgressBar) -> impl Fn(&Progress) -> bool {
    |progress| {
        bar.set_position(progress.position());
        true
    }
}

pub(super) fn discard(recovery: &Recovery, options: &Bulk, bar: &ProgressBar) -> Result<(), Exit> {
    let chosen = options.which.select(recovery, &options.which.to_change()?)?;
    options.confirm("Discard", recovery, &chosen)?;
    terminal::start_bar(bar, "discarding", chosen.ids().len());
    let progress = recovery.discard(&chosen, &options.signature.act(), advance(bar))?;
    bar.finish_and_clear();
    Ok(if options.json {
        terminal::print_json(&progress)
    } else {
        terminal::print(&account("Discarded", &progress))
    }?)
}

pub(super) fn replay(recovery: &Recovery, options: &Replay, bar: &ProgressBar) -> Result<(), Exit> {
    let Replay { bulk, rate, force, .. } = options;
    let chosen = bulk.which.select(recovery, &bulk.which.to_change()?)?;
    let act = Act { force: *force, rate: *rate, ..bulk.signature.act() };
    if options.dry_run {
        return dry_run(recovery, &chosen, &act, bulk.json, bar);
    }
    recovery.permits_replay(&act)?;
    bulk.confirm("Replay", recovery, &chosen)?;
    terminal::start_bar(bar, "sending", chosen.ids().len());
    let progress = recovery.replay(&chosen, &act, advance(bar))?;
    let outcomes =
        options.wait.then(|| wait(recovery, &chosen, options.timeout, bar)).transpose()?;
    bar.finish_and_clear();

    if bulk.json {
        let mut report = json!(progress);
        report["outcomes"] = json!(outcomes);
        terminal::print_json(&report)?;
    } else {
        let after = match outcomes {
            Some(Outcomes { resolved, superseded, pending, .. }) => {
                format!(
                    "Now {resolved} are resolved, {superseded} superseded and {pending} pending review."
                )
            }
            None if progress.done > 0 => {
                "The engine runs them; `weirline dlq summary` shows how far it is.".into()
            }
            None => String::new(),
        };
        terminal::print(&format!("{}\n{after}", account("Sent", &progress)))?;
    }
    match (progress.refused.total(), outcomes.map_or(0, |outcomes| outcomes.replaying)) {
        (0, 0) => Ok(()),
        (0, open) => Err(Exit::failed(format!(
            "{} had no outcome in time, and will still be run",
            letters(open)
        ))),
        (refused, _) => Err(Exit::failed(format!("{} could not be replayed", letters(refused)))),
    }
}

fn dry_run(
    recovery: &Recovery,
    chosen: &Selected,
    act: &Act,
    json: bool,
    bar: &ProgressBar,
) -> Result<(), Exit> {
    terminal::start_bar(bar, "checking", chosen.ids().len());
    let preview = recovery.dry_run(chosen, |so_far| advance(bar)(&so_far.progress))?;
    bar.finish_and_clear();
    if let Err(why) = recovery.permits_replay(act) {
        eprintln!("note: {why}");
    }
    if json {
        return Ok(terminal::print_json(&preview)?);
    }
    let mut text = account("A replay would send", &preview.progress);
    if !preview.rules.is_empty() {
        let causes = terminal::causes(&preview.rules.causes, "ids");
        text += &format!("\nUnder today's rules, {}.{causes}", sample::summary(&preview.rules));
    }
    Ok(terminal::print(&text)?)
}

/// A recovery group of this command's own, for when no other brings the outcomes to the store.
struct StandIn(Handle, JoinHandle<Result<(), weirline_recovery::Error>>);

impl StandIn {
    fn start(recovery: &Recovery) -> Self {
        let (recovery, engine) = (recovery.clone(), recovery.engine());
        let run = move |engine| {
            tokio::runtime::Builder::new_current_thread().build()?.block_on(recovery.run(engine))
        };
        Self(engine.handle(), std::thread::spawn(move || run(engine)))
    }
}

fn wait(
    recovery: &Recovery,
    chosen: &Selected,
    timeout: Option<Duration>,
    bar: &ProgressBar,
) -> Result<Outcomes, Exit> {
    terminal::start_bar(bar, "waiting", chosen.ids().len());
    let (started, mut stand_in, mut has_hinted) = (Instant::now(), None::<StandIn>, false);
    let outcomes = recovery.wait(chosen, |outcomes| {
        let known = chosen.ids().len() as u64 - outcomes.replaying;
        bar.set_position(known);
        if outcomes.replaying > 0 && stand_in.is_none() && recovery.is_running().is_ok_and(|is| !is)
        {
            stand_in = Some(StandIn::start(recovery));
        }
        if known == 0
            && started.elapsed() > IDLE_HINT_AFTER
            && !std::mem::replace(&mut has_hinted, true)
        {
            tracing::warn!("no outcome yet; is `weirline run` running for this group?");
        }
        let has_failed = stand_in.as_ref().is_some_and(|StandIn(_, thread)| thread.is_finished());
        !has_failed && timeout.is_none_or(|timeout| started.elapsed() < timeout)
    });
    if let Some(StandIn(handle, thread)) = stand_in {
        handle.stop();
        thread.join().map_err(|_| Exit::failed("the recovery group panicked"))??;
    }
    Ok(outcomes?)
}
