//! `weirline demo`: bad records, a hung call, an outage and a replay, on an embedded broker.

/// Unlike `println!`, it goes on if its reader has gone.
macro_rules! say {
    ($($text:tt)*) => { drop(crate::terminal::print(&format!($($text)*))) };
}

mod payments;
mod review;
mod stage;

use std::time::Duration;

use indicatif::ProgressBar;
use weirline::{Engine, Handle, State, Status};
use weirline_recovery::{Audit, Recovery, Store};
use weirline_sinks::SqliteLedger;

use self::payments::{Books, Trouble};
use self::review::Desk;
use self::stage::{DEAD_LETTERS, GROUP, PARTITIONS, Stage, TOPIC};
use crate::exit::Exit;
use crate::terminal;

const PAYMENTS_PER_ACT: usize = 3000;
const TIMEOUT: Duration = Duration::from_millis(700);
/// The calls queue for one SQLite writer, and on a busy machine a longer queue would time out.
const CONCURRENCY: usize = 16;
const ATTEMPTS: u32 = 3;
const OUTAGE: Duration = Duration::from_secs(3);

const BAD_FILE: usize = 240;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Afterwards, keep everything running and serve the console, until Ctrl-C
    #[arg(long)]
    keep: bool,
}

pub(crate) fn play(options: &Options) -> Result<(), Exit> {
    terminal::start_logging("error", ProgressBar::hidden());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let wrong = runtime
        .block_on(tell_story(options.keep))
        .map_err(|error| Exit::failed(format!("{error:#}")))?;
    match wrong {
        0 => Ok(()),
        _ => Err(Exit::check_failed(format!("{wrong} of the checks failed"))),
    }
}

/// Gives the number of checks that failed.
async fn tell_story(keep: bool) -> anyhow::Result<usize> {
    let mut stage = Stage::new()?;
    let books = Books::new(stage.checker.clone())?;
    let engine = Engine::builder(stage.brokers(), GROUP)
        .topic(TOPIC)
        // The embedded broker holds up a first join under the classic protocol for 3 s.
        .consumer_property("group.protocol", "consumer")
        .concurrency(CONCURRENCY)
        .timeout(TIMEOUT)
        .retry_attempts(ATTEMPTS)
        .retry_deadline(OUTAGE * 2 / 3)
        .dead_letter_topic(DEAD_LETTERS);
    let partner_rules = books.folder.path().join("partners.toml");
    std::fs::write(&partner_rules, "[house-bank.fields]\n")?;
    let rules = payments::rules(&partner_rules)?;
    let store = Store::sqlite(books.folder.path().join("review.db"));
    let recovery = Recovery::new(&engine, store).rules(rules.clone());
    let (intake, desk) = (
        recovery.engine(),
        Desk { recovery: recovery.clone(), partner_rules, books: books.path.clone() },
    );
    let (intake_handle, recovering) = (intake.handle(), recovery.clone());
    let recovering = tokio::spawn(async move { recovering.run(intake).await });
    let engine = SqliteLedger::attach(rules.apply_to(engine), &books.path);
    let engine_handle = engine.handle();
    let sink = books.clone();
    let running = tokio::spawn(engine.run(move |record| sink.clone().book(record)));
    let watch = Watch(engine_handle.clone());
    say!(
        "Payments flow over {PARTITIONS} partitions of an embedded broker, through rules, into SQLite."
    );

    bad_records(&mut stage, &watch).await?;
    hung_call(&mut stage, &watch).await?;
    outage(&mut stage, &watch, &books).await?;
    let audit = bad_partner(&mut stage, &watch, desk).await?;
    let status = watch.until(|status| status.lag == 0).await?;
    let wrong = verify(&stage, &books, &status, &audit)?;
    if keep {
        explore(&mut stage, recovery).await?;
    }
    engine_handle.stop();
    intake_handle.stop();
    running.await??;
    recovering.await??;
    Ok(wrong)
}

async fn bad_partner(stage: &mut Stage, watch: &Watch, desk: Desk) -> anyhow::Result<Audit> {
    say!(
        "\n4. A bad partner. {BAD_FILE} more of its payments have dates that can be read in two ways."
    );
    let troubles = Vec::from_iter((0..BAD_FILE).map(|n| (n * 11, Trouble::AmbiguousDate)));
    stage.produce(PAYMENTS_PER_ACT, &troubles).await?;
    watch.until_settled(stage.produced).await?;
    let letters = stage.troubles;
    stage.new_dead_letters()?;
    tokio::task::spawn_blocking(move || desk.review(letters)).await?
}

async fn explore(stage: &mut Stage, recovery: Recovery) -> anyhow::Result<()> {
    let kinds = [Trouble::NegativeAmount, Trouble::NegativeAmount, Trouble::CutShort];
    stage.produce(500, &Vec::from_iter((0..36).map(|n| (n * 13, kinds[n % 3])))).await?;
    let console = crate::config::Listen::CONSOLE.bind(weirline_recovery::Console::bind)?;
    say!("\nMore payments have failed, for you to correct and replay. Ctrl-C ends the demo.");
    say!("The console is at http://{}", console.address()?);
    tokio::select! {
        outcome = console.serve(recovery) => Ok(outcome?),
        signal = tokio::signal::ctrl_c() => Ok(signal?),
    }
}

/// Blocks until `check` gives something.
fn wait_for<T>(
    what: &str,
    mut check: impl FnMut() -> anyhow::Result<Option<T>>,
) -> anyhow::Result<T> {
    for _ in 0..600 {
        if let Some(found) = check()? {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    anyhow::bail!("gave up waiting for {what}")
}

async fn bad_records(stage: &mut Stage, watch: &Watch) -> anyhow::Result<()> {
    say!(
        "\n1. Bad records. Of {PAYMENTS_PER_ACT} payments, one is cut short, one has an ambiguous date,"
    );
    say!("   and one crashes the handler.");
    let troubles =
        [(500, Trouble::CutShort), (1200, Trouble::AmbiguousDate), (1900, Trouble::Crash)];
    stage.produce(PAYMENTS_PER_ACT, &troubles).await?;
    let status = watch.until_settled(stage.produced).await?;
    stage.new_dead_letters()?.iter().for_each(|letter| say!("   -> {letter}"));
    say!("   -> The other {} were applied.", status.applied);
    Ok(())
}

async fn hung_call(stage: &mut Stage, watch: &Watch) -> anyhow::Result<()> {
    say!("\n2. A hung call. One payment makes the handler wait for ever on a partner's API.");
    let before = watch.0.status();
    stage.produce(PAYMENTS_PER_ACT, &[(10, Trouble::Hang)]).await?;
    let is_blocked = |status: &Status| status.partitions.iter().any(|p| p.blocked_by.is_some());
    let status = watch.until(is_blocked).await?;
    for (partition, earlier) in status.partitions.iter().zip(&before.partitions) {
        if let Some(record) = &partition.blocked_by {
            say!(
                "   -> Partition {} is held at offset {}: {}.",
                partition.partition,
                record.offset,
                record.error
            );
            say!(
                "   -> Its other accounts go on: {} payments applied meanwhile.",
                partition.applied - earlier.applied
            );
        }
    }
    // Calls that succeed show that the fault is in the record, not in the database.
    stage.produce(100, &[]).await?;
    watch.until_settled(stage.produced).await?;
    stage.new_dead_letters()?.iter().for_each(|letter| say!("   -> {letter}"));
    Ok(())
}

async fn outage(stage: &mut Stage, watch: &Watch, books: &Books) -> anyhow::Result<()> {
    say!("\n3. An outage. The database is locked for {OUTAGE:?}, longer than the retry deadline.");
    let before = watch.0.status();
    books.set_locked(true)?;
    stage.produce(PAYMENTS_PER_ACT, &[]).await?;
    tokio::time::sleep(OUTAGE).await;
    let status = watch.until(|status| status.state == State::SinkDown).await?;
    let paused = status.partitions.iter().filter(|partition| partition.paused).count();
    let calls = status.failed_calls - before.failed_calls;
    say!(
        "   -> State {}: {} payments wait, {paused} partitions are paused, {calls} calls were tried.",
        status.state,
        status.lag
    );
    books.set_locked(false)?;
    let status = watch.until_settled(stage.produced).await?;
    let (applied, dead) =
        (status.applied - before.applied, status.dead_lettered - before.dead_lettered);
    say!("   -> It is back: {applied} applied, {dead} dead-lettered.");
    Ok(())
}

fn verify(stage: &Stage, books: &Books, status: &Status, audit: &Audit) -> anyhow::Result<usize> {
    let verdict = stage.checker.verdict();
    let (produced, committed) = (stage.produced, stage.committed()?);
    let misplaced = verdict.reordered.len() + verdict.overlapped.len() + verdict.stale.len();
    let (rows, cents) = books.totals()?;
    let good_cents = stage.cents - stage.lost_cause_cents;
    let checks = [
        (
            rows as u64 == produced - audit.pending.count && cents == good_cents,
            format!("{rows} rows hold {cents} of {good_cents} cents"),
        ),
        (
            audit.is_clean() && audit.source.count == produced,
            format!(
                "{} audited, {} missing, {} doubled",
                audit.source.count, audit.missing.count, audit.doubled.count
            ),
        ),
        (
            verdict.lost.is_empty(),
            format!(
                "{produced} produced, {} applied, {} pending review, {} lost",
                status.applied,
                audit.pending.count,
                verdict.lost.len()
            ),
        ),
        (misplaced == 0, format!("{misplaced} out of order within an account")),
        (
            verdict.repeats == 0 && verdict.unexpected.is_empty(),
            format!("{} repeated", verdict.repeats),
        ),
        (
            status.dead_lettered == stage.troubles,
            format!("{} were bad, {} set aside", stage.troubles, status.dead_lettered),
        ),
        (committed == produced, format!("{committed} of {produced} offsets committed")),
        (status.rebalances == 0, format!("{} rebalances", status.rebalances)),
    ];
    say!("\nChecks");
    for (passed, text) in &checks {
        say!("   {:<7}{text}", if *passed { "ok" } else { "FAILED" });
    }
    Ok(checks.iter().filter(|(passed, _)| !passed).count())
}

struct Watch(Handle);

impl Watch {
    async fn until(&self, holds: impl Fn(&Status) -> bool) -> anyhow::Result<Status> {
        for _ in 0..1500 {
            let status = self.0.status();
            if holds(&status) {
                return Ok(status);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        anyhow::bail!("the engine is stuck: {:?}", self.0.status())
    }

    async fn until_settled(&self, records: u64) -> anyhow::Result<Status> {
        self.until(|status| status.applied + status.dead_lettered >= records).await
    }
}
