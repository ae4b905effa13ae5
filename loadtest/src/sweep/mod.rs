//! `weirline-loadtest sweep`

mod advice;
mod capacity;
mod report;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_cli::Exit;

use self::capacity::Limit;
use crate::clock::{self, Nanos, SECOND};
use crate::history::{self, Check, Percentiles, Times};
use crate::lab::{self, Feed, Lab, Load, Settings, Subject, Trial};
use crate::{Result, duration, number_in};

const MOST_CELLS: usize = 400;
const BACKLOG_RECORDS: u64 = 1_500_000;
const BACKLOG_BYTES: u64 = 400 << 20;
const WARM_UP: Nanos = SECOND;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The batch sizes to try
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,50,500", value_parser = size)]
    batch: Vec<u32>,
    /// The concurrencies to try
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,16,256", value_parser = size)]
    concurrency: Vec<u32>,
    /// The records a second that you need. Each cell's latency is measured at this rate
    #[arg(long, value_parser = number_in(1.0..=1e7))]
    rate: Option<f64>,
    /// The p99 that you need at that rate, from a record's send until it is applied
    #[arg(long, value_name = "TIME", requires = "rate", value_parser = duration)]
    p99: Option<Duration>,
    /// How long each measurement lasts, and at least ten calls
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = duration)]
    duration: Duration,
    /// The backlog's size [default: what the fastest cell needs, up to 1,500,000 or 400 MiB]
    #[arg(long, value_name = "RECORDS", value_parser = clap::value_parser!(u64).range(1..))]
    backlog: Option<u64>,
    /// Which records keep their order [default: key, or the config's]
    #[arg(long, value_parser = ["key", "partition", "none"])]
    ordering: Option<String>,
    #[command(flatten)]
    lab: lab::Options,
    #[command(flatten)]
    subject: Subject,
}

fn size(text: &str) -> std::result::Result<u32, String> {
    let size = text.trim().parse().ok().filter(|size| (1..=1_000_000).contains(size));
    size.ok_or_else(|| "expected whole numbers from 1 to 1000000, such as 1,16,256".into())
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Cell {
    pub(crate) batch: u32,
    pub(crate) concurrency: u32,
    /// Its capacity, on a backlog.
    pub(crate) records_per_s: f64,
    /// As a share of that.
    pub(crate) noise: f64,
    limited_by: Limit,
    /// Of what the modelled sink allows.
    share_of_model: Option<f64>,
    mean_batch: f64,
    call_ms: Percentiles,
    /// At `--rate`, if its capacity is above that.
    pub(crate) latency_ms: Option<Percentiles>,
    /// The lag at `--rate`, by the second.
    #[serde(skip)]
    lag: Vec<(f64, f64)>,
    cpu_us_per_record: f64,
    cpu_cores: f64,
    memory_mib: Option<f64>,
    dead_letters: usize,
    check: Check,
}

#[derive(Serialize)]
struct Figures<'a> {
    rate: Option<f64>,
    p99_ms: Option<f64>,
    recommended: Option<&'a Cell>,
    cells: &'a [Cell],
}

pub(crate) fn run(mut options: Options) -> Result {
    for sizes in [&mut options.batch, &mut options.concurrency] {
        sizes.sort_unstable();
        sizes.dedup();
    }
    if options.batch.len() * options.concurrency.len() > MOST_CELLS {
        return Err(Exit::usage(format!("a sweep is limited to {MOST_CELLS} cells")));
    }
    Load::check_size(options.rate.unwrap_or(0.0) * (options.duration.as_secs_f64() + 1.0))?;
    Load::check_size(options.backlog.unwrap_or(0) as f64)?;
    let mut lab = Lab::of(&options.lab, &options.subject, options.subject.config.clone())?;
    adapt(&mut lab, &options);

    let grid = options
        .batch
        .iter()
        .flat_map(|&batch| options.concurrency.iter().map(move |&calls| (batch, calls)));
    let (grid, mut backlog) = (Vec::from_iter(grid), Feed::new(&lab, "5")?);
    lab.step("Filling the backlog".into());
    backlog.fill(options.backlog.unwrap_or_else(|| backlog_for(&lab, &options, &grid)))?;
    lab.setup
        .push(("Backlog", format!("{} records", crate::report::count(backlog.count as usize))));
    let mut cells = Vec::new();
    for &(batch, concurrency) in &grid {
        lab.step(format!(
            "Cell {} of {}: batch {batch}, concurrency {concurrency}",
            cells.len() + 1,
            grid.len()
        ));
        cells.push(measure(&lab, &options, &backlog, (batch, concurrency))?);
    }

    let p99_ms = options.p99.map(|p99| p99.as_secs_f64() * 1e3);
    let recommended = advice::cheapest(&cells, options.rate, p99_ms);
    advice::caveats(&cells).into_iter().for_each(|caveat| lab.note(caveat));
    let figures = Figures { rate: options.rate, p99_ms, recommended, cells: &cells };
    options.lab.output.publish(&lab, &report::of(&options, &figures), &figures)
}

fn adapt(lab: &mut Lab, options: &Options) {
    if let Some(ordering) = &options.ordering {
        lab.settings.set(&["processing", "ordering"], &**ordering);
    }
    let ordering = lab.settings.text(&["processing", "ordering"]).unwrap_or("key".into());
    lab.setup.push(("Ordering", ordering));
    if lab.cluster.is_embedded() {
        lab.settings.use_consumer_protocol();
    }
    if lab.model.is_some() {
        lab.settings.set(&["sink"], toml::toml! { stdout = {} });
    }
    if lab.settings.remove(&["processing", "rate_limit"]).is_some() {
        lab.note("The config's rate limit is left out.");
    }
}

impl Options {
    fn length(&self, lab: &Lab, batch: u32) -> Nanos {
        clock::nanos(
            lab.model
                .map_or(Duration::ZERO, |model| model.call_time(batch) * 10)
                .max(self.duration),
        )
    }
}

fn backlog_for(lab: &Lab, options: &Options, grid: &[(u32, u32)]) -> u64 {
    let needed = |&(batch, calls): &(u32, u32)| {
        let rate =
            lab.model.and_then(|model| model.top_rate(batch, calls)).unwrap_or(f64::INFINITY);
        (rate * clock::seconds(options.length(lab, batch)) * 1.5) as u64
    };
    let most = BACKLOG_RECORDS.min(BACKLOG_BYTES / lab.payloads.mean_size().max(1) as u64);
    grid.iter().map(needed).max().unwrap_or(0).max(20_000).min(most)
}

fn started(lab: &Lab, settings: &Settings, feed: &Feed) -> Result<Trial> {
    let mut trial = Trial::new(lab, settings.clone(), feed, None)?;
    trial.start(0).map(|()| trial)
}

fn measure(
    lab: &Lab,
    options: &Options,
    backlog: &Feed,
    (batch, concurrency): (u32, u32),
) -> Result<Cell> {
    let (mut settings, length) = (lab.settings.clone(), options.length(lab, batch));
    settings.set(&["batch", "max_records"], batch);
    settings.set(&["processing", "concurrency"], concurrency);
    // It joins its group, and idles, while the other works.
    let live = options.rate.map(|rate| {
        let feed = Feed::new(lab, "0")?;
        Ok::<_, Exit>((rate, started(lab, &settings, &feed)?, feed))
    });
    let (live, mut trial) = (live.transpose()?, started(lab, &settings, backlog)?);
    trial.wait_for_the_group()?;
    let (began, own_cpu) = (clock::now(), clock::cpu_time());
    trial.wait_for(length.max(30 * SECOND), |it| Ok(it.settled() > 0))?;
    trial.wait_for(length, |it| Ok(it.settled() >= backlog.count))?;
    let own_cores = (clock::cpu_time() - own_cpu) as f64 / (clock::now() - began) as f64;
    trial.check_the_sink_takes_it()?;
    let history = trial.finish()?;

    let (pulse, applied) = (trial.members[0].pulse(), trial.journal.lock().applied.max(1) as f64);
    let flow = capacity::measure(&history, &backlog.sent);
    let cpu_us_per_record = pulse.cpu as f64 / 1e3 / applied;
    let cpu_cores = cpu_us_per_record * flow.overall_rate / 1e6;
    let top_rate = lab.model.and_then(|model| model.top_rate(batch, concurrency));
    let times = history.calls.iter().map(|call| call.ended - call.began);
    let mut cell = Cell {
        batch,
        concurrency,
        records_per_s: flow.rate,
        noise: flow.noise,
        limited_by: flow.limit(lab, (batch, concurrency), top_rate, [cpu_cores, own_cores]),
        share_of_model: top_rate.map(|top| flow.rate / top),
        mean_batch: flow.mean_batch,
        call_ms: Times::from_iter(times).percentiles(),
        latency_ms: None,
        lag: Vec::new(),
        cpu_us_per_record,
        cpu_cores,
        memory_mib: pulse.peak_bytes.map(|bytes| (bytes >> 20) as f64),
        dead_letters: history.dead_letters.len(),
        check: history.check(&backlog.sent),
    };
    drop((trial, history));
    if let Some((rate, trial, feed)) = live.filter(|(rate, ..)| *rate < cell.records_per_s) {
        measure_latency(lab, &mut cell, (trial, feed), rate, length)?;
    }
    Ok(cell)
}

fn measure_latency(
    lab: &Lab,
    cell: &mut Cell,
    (mut trial, mut feed): (Trial, Feed),
    rate: f64,
    length: Nanos,
) -> Result {
    trial.wait_for_the_group()?;
    let start = clock::now() + SECOND / 10;
    let schedule = lab.load.arrivals(|_| rate).take_while(|&at| at < WARM_UP + length);
    feed.play(schedule.map(|at| (start + at, false)), &trial.commits)?;
    trial.wait_for(length, |it| Ok(it.settled() >= feed.count))?;
    let (end, history) = (clock::now(), trial.finish()?);
    let fates = history.fates(&feed.sent);
    let latency = history::latency(fates.iter().filter(|it| it.due >= start + WARM_UP), end);
    if feed.was_the_bottleneck(&latency) {
        lab.note(format!(
            "The tool was itself the bottleneck at batch {}, concurrency {}: it sent 1% of the records \
             {} late, which counts in that latency.",
            cell.batch, cell.concurrency, crate::report::time(feed.lateness().p99)
        ));
    }
    (cell.latency_ms, cell.lag) =
        (Some(latency).filter(|it| it.samples > 0), history::lag(&fates, start, end));
    cell.check = [cell.check.clone(), history.check(&feed.sent)].into_iter().sum();
    Ok(())
}
