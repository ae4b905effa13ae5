//! `weirline-loadtest settlement`

mod report;
mod serial;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde::Serialize;
use weirline_cli::Exit;
use weirline_recovery::Audit;
use weirline_testkit::{Answer, HttpServer};

use self::serial::SerialGroup;
use crate::clock::{self, Nanos, SECOND};
use crate::history::{self, Check, Fate, History, Percentiles, Times};
use crate::lab::{self, Feed, Lab, Load, MOST_LEAD, Payloads, Settings, Sighting, Tap, Trial};
use crate::{Result, duration};

const RATE_OF_A_PARTITION: f64 = 25.0;
/// Records a second in all, for up to twelve partitions.
const BURST: [f64; 2] = [350.0, 500.0];
/// The window has this many stretches, and each fourth is a burst.
const STRETCHES: u64 = 24;
const BAD_SHARE: f64 = 0.01;
const MEMBERS: usize = 3;
/// Kafka's default `max.poll.interval.ms` is a sixth of a full window.
const POLLS_A_WINDOW: u32 = 6;
const SHORTEST_SESSION: Duration = Duration::from_secs(6);
const WARM_UP: Nanos = 2 * SECOND;

const COLUMNS: &str =
    "id bigint PRIMARY KEY, account text NOT NULL, cents bigint NOT NULL, currency text NOT NULL,
                       partner_id text NOT NULL, occurred_at timestamptz NOT NULL, note text";
const CONFIG: &str = "
    [validate.fields]
    id = { type = 'integer', min = 0 }
    cents = { type = 'integer', min = 1 }
    currency = { type = 'string', in = ['EUR', 'USD'] }
    occurred_at = { type = 'timestamp' }
    [validate.partners]
    field = 'partner_id'
    refresh = '2s'";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How long the window lasts; a full one is 30m
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    duration: Duration,
    /// Play this many events in that time, such as a day's 2500000 [default: 25 a second on each partition, and bursts]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    events: Option<u64>,
    /// Land the payments in this real PostgreSQL, in a schema of their own [default: a temporary SQLite file]
    #[arg(long, value_name = "URL")]
    postgres: Option<String>,
    #[command(flatten)]
    lab: lab::Options,
}

/// How one consumer group fared.
#[derive(Serialize)]
struct Outcome {
    /// Times that a member's partitions were taken or changed.
    rebalances: usize,
    /// Of good records, from their send until they were applied.
    latency_ms: Percentiles,
    /// The same, until their call began.
    to_the_call_ms: Percentiles,
    /// Of bad records, from their send until they were set aside.
    isolation_ms: Percentiles,
    peak_lag: f64,
    unsettled: usize,
    check: Check,
    /// In seconds from the start.
    rebalanced_at: Vec<f64>,
    lag: Vec<(f64, f64)>,
}

#[derive(Serialize)]
struct Figures {
    records: u64,
    bad_records: usize,
    seconds: f64,
    max_poll_interval_s: f64,
    api_hung_s: [f64; 2],
    engine: Outcome,
    serial: Option<Outcome>,
    /// From a record's send until a client that does nothing else had it.
    bare_client_ms: Percentiles,
    /// What the rules took to reject a record.
    decision_ms: Percentiles,
    /// From when they took it until a reader had its dead letter, which is after its confirmation.
    dead_letter_ms: Percentiles,
    audit: Audit,
}

/// The window's plan, in time from its start.
struct Window {
    length: Nanos,
    /// Of each stretch.
    rates: Vec<f64>,
    api_hangs: [Nanos; 2],
    max_poll: Duration,
}

impl Window {
    fn new(options: &Options) -> Result<Self> {
        let (load, length) = (&options.lab.load, clock::nanos(options.duration));
        if length < 10 * SECOND {
            return Err(Exit::usage("--duration must be at least 10s"));
        }
        let (partitions, mut rng) =
            (f64::from(load.partitions), fastrand::Rng::with_seed(load.seed));
        let rate = |stretch| match stretch % 4 {
            2 => (BURST[0] + rng.f64() * (BURST[1] - BURST[0])) * (partitions / 12.0).max(1.0),
            _ => RATE_OF_A_PARTITION * partitions,
        };
        let mut rates = Vec::from_iter((0..STRETCHES).map(rate));
        let natural = rates.iter().sum::<f64>() * clock::seconds(length / STRETCHES);
        let events = options.events.map_or(natural, |events| events as f64);
        Load::check_size(events)?;
        rates.iter_mut().for_each(|rate| *rate *= events / natural);
        let max_poll =
            (options.duration / POLLS_A_WINDOW).clamp(SHORTEST_SESSION, Duration::from_secs(300));
        Ok(Self { length, rates, api_hangs: [length / 4, length * 3 / 4], max_poll })
    }

    fn rate_at(&self, at: Nanos) -> f64 {
        self.rates[(at / (self.length / STRETCHES)).min(STRETCHES - 1) as usize]
    }

    fn outcome(
        &self,
        history: &History,
        feed: &Feed,
        rebalances: &[Nanos],
        [start, end]: [Nanos; 2],
    ) -> Outcome {
        let fates = history.fates(&feed.sent);
        let warm = || fates.iter().filter(|it| it.due >= start + WARM_UP);
        let until = |is_bad, then: fn(&Fate) -> Option<Nanos>| {
            let waits = warm()
                .filter(|it| it.is_bad == is_bad)
                .map(|it| then(it).unwrap_or(end).saturating_sub(it.due));
            Times::from_iter(waits).percentiles()
        };
        let during = rebalances.iter().filter(|at| (start..end).contains(at));
        let (rebalanced_at, lag) = (
            Vec::from_iter(during.map(|at| clock::seconds(at - start))),
            history::lag(&fates, start, end),
        );
        Outcome {
            rebalances: rebalanced_at.len(),
            latency_ms: history::latency(warm(), end),
            to_the_call_ms: until(false, |it| it.called),
            isolation_ms: until(true, Fate::settled),
            peak_lag: lag.iter().fold(0.0, |peak, point| point.1.max(peak)),
            unsettled: fates.iter().filter(|it| it.settled().is_none()).count(),
            check: history.check(&feed.sent),
            rebalanced_at,
            lag,
        }
    }
}

fn payments(partner: &str, occurred_at: &str) -> Payloads {
    let payment = |n: u64| {
        format!(
            r#"{{"id":0,"account":"acct-{n}","cents":{},"currency":"EUR","partner_id":"{partner}","occurred_at":"{occurred_at}","note":"{:72}"}}"#,
            100 + n * 7919 % 50_000,
            ""
        )
    };
    Payloads::new(&Vec::from_iter((0..997).map(payment)), &["id".into()])
}

/// It has partners' settings, and gives no answer while `hangs` is set.
fn partner_api(hangs: Arc<AtomicBool>) -> HttpServer {
    HttpServer::start(move |_| {
        let hangs = hangs.clone();
        async move {
            while hangs.load(Relaxed) {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Answer { body: "[house-bank.fields]\n".into(), ..200.into() }
        }
    })
}

fn set_up(options: &Options, window: &Window, api: &HttpServer) -> Result<Lab> {
    let mut settings = Settings::of(CONFIG);
    settings.set(&["validate", "partners", "rules"], api.url());
    let (sink, name) = match &options.postgres {
        Some(url) => {
            (toml::toml! { postgres = { url = (url.as_str()), table = "payments" } }, "PostgreSQL")
        }
        None => {
            let path = std::env::temp_dir().join("payments.db").display().to_string();
            (toml::toml! { sqlite = { path = path, table = "payments" } }, "SQLite")
        }
    };
    settings.set(&["sink"], sink);
    settings
        .set(&["source", "properties", "max.poll.interval.ms"], window.max_poll.as_millis() as i64);
    let good = payments("house-bank", "2026-04-03T09:30:00Z");
    Lab::new(
        &options.lab,
        settings,
        good,
        (None, format!("{name}, exactly once, with field rules")),
    )
}

pub(crate) fn run(options: &Options) -> Result {
    let (window, api_hangs) = (Window::new(options)?, Arc::<AtomicBool>::default());
    let api = partner_api(api_hangs.clone());
    let lab = set_up(options, &window, &api)?;
    let mut feed = Feed::new(&lab, "0")?;
    feed.payloads[1] = payments("euro-pay", "03/04/2026 11:30");

    lab.step("Starting the groups".into());
    let mut settings = lab.settings.clone();
    if lab.cluster.is_embedded() {
        settings.use_consumer_protocol();
    }
    let mut engine = Trial::new(&lab, settings, &feed, Some(COLUMNS))?;
    (0..MEMBERS).try_for_each(|member| engine.start(member))?;
    let serial = serial_group(&lab, &window, &feed, &api)?;
    let bare = Tap::start(&lab.cluster, &feed.topic, lab.load.partitions)?;
    engine.wait_for_the_group()?;
    serial.iter().try_for_each(|serial| serial.wait_until_formed(lab.load.partitions))?;

    let start = clock::now() + SECOND;
    let (mut rng, mut shown) = (fastrand::Rng::with_seed(lab.load.seed + 1), Nanos::MAX);
    let arrivals = lab.load.arrivals(|at| window.rate_at(at)).enumerate();
    let in_window = |&(n, at): &(usize, Nanos)| {
        options.events.map_or(at < window.length, |events| (n as u64) < events)
    };
    let schedule = arrivals.take_while(in_window).map(|(_, at)| {
        let hangs = (window.api_hangs[0]..window.api_hangs[1]).contains(&at);
        api_hangs.store(hangs, Relaxed);
        if std::mem::replace(&mut shown, at * 20 / window.length) != shown {
            let api = if hangs { "hangs" } else { "answers" };
            lab.step(format!("{}% of the window: the partner API {api}", shown * 5));
        }
        (start + at, rng.f64() < BAD_SHARE)
    });
    feed.play(schedule, &engine.commits)?;
    api_hangs.store(false, Relaxed);
    let ends = feed.ends();
    engine.wait_for(window.length.max(60 * SECOND), |it| {
        Ok(it.settled() >= feed.count || it.commits.reach(&ends)?)
    })?;
    clock::wait_for(window.length / 10, || {
        Ok(serial.as_ref().is_none_or(|it| it.settled() >= feed.count))
    })?;
    let span = [start, clock::now()];

    lab.step("Checking and auditing".into());
    let serial = serial.map(SerialGroup::finish).transpose()?;
    let history = engine.finish()?;
    let seen = bare.finish()?.into_iter().map(|it| (feed.sent[it.partition][it.offset].due, it.at));
    let journal = engine.journal.lock();
    let taken = BTreeMap::from_iter(journal.rejections.iter().rev().map(|it| (it.place, it.began)));
    let since_taken =
        |it: &Sighting| Some(it.at.saturating_sub(*taken.get(&(it.partition, it.offset))?));
    let figures = Figures {
        records: feed.count,
        bad_records: feed.sent.iter().flatten().filter(|it| it.is_bad).count(),
        seconds: clock::seconds(window.length),
        max_poll_interval_s: window.max_poll.as_secs_f64(),
        api_hung_s: window.api_hangs.map(clock::seconds),
        engine: window.outcome(&history, &feed, &journal.rebalances, span),
        serial: serial
            .map(|(history, rebalances)| window.outcome(&history, &feed, &rebalances, span)),
        bare_client_ms: Times::from_iter(
            seen.filter(|&(due, _)| due >= start + WARM_UP).map(|(due, at)| at - due),
        )
        .percentiles(),
        decision_ms: Times::from_iter(journal.rejections.iter().map(|it| it.ended - it.began))
            .percentiles(),
        dead_letter_ms: Times::from_iter(history.dead_letters.iter().filter_map(since_taken))
            .percentiles(),
        audit: engine.audit(&[], Some("cents"))?.expect("the sink is SQL"),
    };
    if lab.cluster.is_embedded() && figures.serial.as_ref().is_some_and(|it| it.unsettled > 0) {
        lab.note("The embedded broker's slow rebalances keep the serial consumer down for longer than Kafka would.");
    }
    if feed.was_the_bottleneck(&figures.engine.latency_ms) {
        let late = crate::report::time(feed.lateness().p99);
        lab.note(format!("The tool was itself the bottleneck: it sent 1% of the records {late} late, which counts in the latencies."));
    }
    options.lab.output.publish(&lab, &report::of(&figures), &figures)
}

fn serial_group(
    lab: &Lab,
    window: &Window,
    feed: &Feed,
    api: &HttpServer,
) -> Result<Option<SerialGroup>> {
    let records = window.rates.iter().sum::<f64>() * clock::seconds(window.length / STRETCHES);
    let bytes = records / f64::from(lab.load.partitions) * (lab.payloads.mean_size() + 100) as f64;
    if lab.cluster.is_embedded() && bytes > MOST_LEAD as f64 {
        lab.note("The serial consumer is left out, as the embedded broker would drop its backlog.");
        return Ok(None);
    }
    SerialGroup::start(&lab.cluster, feed, window.max_poll, &api.url()).map(Some)
}
