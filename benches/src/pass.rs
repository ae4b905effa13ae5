//! One timed pass in a process of its own. It takes the arguments that `peers/peers` takes, and
//! prints the same JSON.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Message};
use serde_json::{Value, json};
use weirline::{Builder, Engine, Failure, Record};
use weirline_testkit::unique;

use crate::meter::{Meter, Reading, account, peak_rss_mib};
use crate::{http, latency, policies};

#[derive(Clone, Copy, ValueEnum)]
enum Command {
    Run,
    Latency,
    Idle,
    Post,
    /// A drain under `hold_key`, with no key held.
    Unheld,
    Held,
    /// Several members at once.
    Group,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Subject {
    Weirline,
    WeirlineBatch,
    WeirlineBlocking,
    WeirlineBlockingBatch,
    /// The client with no engine around it.
    Bare,
    /// The handler in plain tokio tasks, with no Kafka.
    Timers,
}

#[derive(Parser)]
pub(crate) struct Arguments {
    command: Command,
    pub(crate) subject: Subject,
    #[arg(long, default_value = "")]
    pub(crate) brokers: String,
    #[arg(long, default_value = "")]
    pub(crate) topic: String,
    #[arg(long, default_value = "")]
    pub(crate) url: String,
    #[arg(long, default_value_t = 0)]
    pub(crate) count: u64,
    #[arg(long, default_value_t = 0)]
    work_ms: u64,
    /// Each call computes for this long
    #[arg(long, default_value_t = 0)]
    compute_us: u64,
    /// How much less to ask of tokio's timer, which overshoots
    #[arg(long, default_value_t = 1000)]
    trim_us: u64,
    #[arg(long, default_value_t = 64)]
    pub(crate) concurrency: usize,
    #[arg(long, default_value_t = 20)]
    pub(crate) seconds: u64,
    /// 1% of the records fail once, and 0.1% are dead-lettered
    #[arg(long)]
    faults: bool,
    /// Also reports on the hottest key, and on when all but the 100 hottest are done
    #[arg(long)]
    skew: bool,
    /// One record in this many is rejected
    #[arg(long)]
    reject_one_in: Option<i64>,
    /// Seconds between scrapes of the metrics, or 0 for none
    #[arg(long, default_value_t = 1)]
    scrape_s: u64,
    /// Records in each post
    #[arg(long, default_value_t = 1)]
    pub(crate) batch: usize,
    #[arg(long, default_value_t = 1)]
    members: usize,
    /// A client property to try, as `name=value`
    #[arg(long)]
    property: Vec<String>,
}

/// Runs the pass that the command line describes.
pub fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = match (arguments.command, arguments.subject) {
        (Command::Run, Subject::Timers) => {
            tokio::runtime::Runtime::new()?.block_on(wait_bare(&arguments))
        }
        (Command::Run, Subject::Bare) => {
            let meter = Meter::new(arguments.count);
            arguments.poll_bare(meter, |_| {})?;
            meter.result()
        }
        (Command::Run, _) => runtime.block_on(run(&arguments))?,
        (Command::Latency, _) => latency::measure(&arguments, &runtime)?,
        (Command::Idle, _) => runtime.block_on(idle(&arguments))?,
        (Command::Held | Command::Unheld, _) => {
            let Arguments { brokers, topic, count, command, .. } = &arguments;
            runtime.block_on(policies::drain_past_holds(
                brokers,
                topic,
                *count,
                matches!(command, Command::Held),
            ))?
        }
        (Command::Group, _) => runtime.block_on(scale_out(&arguments))?,
        (Command::Post, _) => http::post_bare(&arguments)?,
    };
    println!("{result}");
    Ok(())
}

impl Arguments {
    fn sleep(&self) -> Duration {
        Duration::from_micros((self.work_ms * 1000).saturating_sub(self.trim_us))
    }

    pub(crate) fn engine(&self) -> Builder {
        self.member_of(&unique("bench"))
    }

    /// Defaults, except for concurrency.
    fn member_of(&self, group: &str) -> Builder {
        let engine = Engine::builder(&self.brokers, group);
        let properties = self.property.iter().filter_map(|property| property.split_once('='));
        let engine = properties.fold(engine, |engine, (name, value)| engine.property(name, value));
        let (handle, interval) = (engine.handle(), Duration::from_secs(self.scrape_s));
        std::thread::spawn(move || {
            while !interval.is_zero() && !handle.is_stopping() {
                std::thread::sleep(interval);
                std::hint::black_box(handle.metrics());
            }
        });
        engine.topic(&self.topic).concurrency(self.concurrency)
    }

    /// The wrapper's own poll loop, with its best settings.
    pub(crate) fn poll_bare(&self, meter: &Meter, observe: impl Fn(&[u8])) -> anyhow::Result<()> {
        let consumer: BaseConsumer = ClientConfig::new()
            .set("bootstrap.servers", &self.brokers)
            .set("group.id", unique("bench"))
            .set("auto.offset.reset", "earliest")
            .set("check.crcs", "true")
            .set("fetch.queue.backoff.ms", "1")
            .create()?;
        consumer.subscribe(&[&self.topic])?;
        while !meter.is_finished() {
            if let Some(message) = consumer.poll(Duration::from_millis(100)).transpose()? {
                observe(message.payload().unwrap_or_default());
                meter.enter(account(message.key()), message.offset());
                meter.leave(account(message.key()), message.offset());
            }
        }
        Ok(())
    }
}

/// The waits that were timed, and their sum in nanoseconds.
static WAITS: (AtomicU64, AtomicU64) = (AtomicU64::new(0), AtomicU64::new(0));

async fn wait(work: Duration, is_timed: bool) {
    let started = is_timed.then(Instant::now);
    tokio::time::sleep(work).await;
    if let Some(started) = started {
        WAITS.0.fetch_add(1, Relaxed);
        WAITS.1.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
    }
}

async fn handle(meter: &Meter, account: usize, offset: i64, work: Duration) {
    meter.enter(account, offset);
    if !work.is_zero() {
        wait(work, offset % 64 == 0).await;
    }
    meter.leave(account, offset);
}

async fn wait_bare(arguments: &Arguments) -> Value {
    let (meter, work) = (Meter::new(arguments.count), arguments.sleep());
    for account in 0..arguments.concurrency {
        tokio::spawn(async move {
            for offset in account as i64..i64::MAX {
                handle(meter, account, offset, work).await;
            }
        });
    }
    meter.finished.notified().await;
    result_with_waits(meter)
}

async fn run(arguments: &Arguments) -> anyhow::Result<Value> {
    let meter = Meter::new(arguments.count);
    let work = arguments.sleep();
    let engine = arguments.engine().shutdown_on(meter.finished.notified());
    let handle_at_once = |record: &Record| {
        meter.enter(account(record.key()), record.offset());
        meter.leave(account(record.key()), record.offset());
        Ok(())
    };
    match arguments.subject {
        Subject::WeirlineBatch => {
            engine
                .run_batch(move |batch| async move { batch.iter().try_for_each(handle_at_once) })
                .await?;
        }
        Subject::WeirlineBlocking => {
            engine.run_blocking(move |record| handle_at_once(&record)).await?
        }
        Subject::WeirlineBlockingBatch => {
            engine
                .run_blocking_batch(move |batch| batch.iter().try_for_each(handle_at_once))
                .await?
        }
        _ if let Some(one_in) = arguments.reject_one_in => {
            let handler = move |record: Record| async move {
                handle_at_once(&record)?;
                if record.offset() % one_in == 0 { Err(Failure::reject("poison")) } else { Ok(()) }
            };
            engine.run(handler).await?;
        }
        _ if arguments.faults => {
            let handler = move |record: Record| async move {
                let (account, offset) = (account(record.key()), record.offset());
                if record.attempt() == 1 {
                    meter.enter(account, offset);
                }
                wait(work, offset % 64 == 0).await;
                if offset % 100 == 7 && record.attempt() == 1 {
                    return Err(Failure::retry("once"));
                }
                meter.leave(account, offset);
                if offset % 1000 == 3 { Err(Failure::reject("poison")) } else { Ok(()) }
            };
            // Jitter takes a tenth off on average.
            engine.retry_backoff(Duration::from_millis(111)).run(handler).await?;
        }
        _ if let compute @ 1.. = arguments.compute_us => {
            let handler = move |record: Record| async move {
                let until = Instant::now() + Duration::from_micros(compute);
                while Instant::now() < until {}
                handle_at_once(&record)
            };
            engine.run(handler).await?;
        }
        _ if arguments.skew => return run_skewed(engine, meter, work).await,
        _ => {
            let handler = move |record: Record| async move {
                handle(meter, account(record.key()), record.offset(), work).await;
                Ok(())
            };
            engine.run(handler).await?;
        }
    }
    Ok(result_with_waits(meter))
}

/// Keys are numbered by their heat. The hottest one's waits are all timed, as they are the limit.
async fn run_skewed(
    engine: Builder,
    meter: &'static Meter,
    work: Duration,
) -> anyhow::Result<Value> {
    static COLD_DONE_US: AtomicU64 = AtomicU64::new(0);
    let handler = move |record: Record| async move {
        let account = account(record.key());
        meter.enter(account, record.offset());
        wait(work, account == 0).await;
        meter.leave(account, record.offset());
        if account >= 100 {
            COLD_DONE_US.fetch_max(meter.elapsed().as_micros() as u64, Relaxed);
        }
        Ok(())
    };
    engine.run(handler).await?;
    let mut result = result_with_waits(meter);
    let seconds = meter.target as f64 / result["records_per_s"].as_f64().unwrap_or(f64::NAN);
    result["hot_key_busy"] = json!((WAITS.1.load(Relaxed) as f64 / 1e6 / seconds).round() / 1e3);
    result["cold_keys_done_ms"] = json!(COLD_DONE_US.load(Relaxed) / 1000);
    Ok(result)
}

fn result_with_waits(meter: &Meter) -> Value {
    let mut result = meter.result();
    if let Some(mean) = WAITS.1.load(Relaxed).checked_div(WAITS.0.load(Relaxed)) {
        result["mean_wait_ms"] = json!((mean / 1000) as f64 / 1e3);
    }
    result
}

async fn idle(arguments: &Arguments) -> anyhow::Result<Value> {
    let engine = arguments.engine().start(weirline::Start::Latest);
    let handle = engine.handle();
    let running = tokio::spawn(engine.run(|_| async { Ok(()) }));
    while handle.status().partitions.is_empty() && !running.is_finished() {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let from = Reading::now();
    tokio::time::sleep(Duration::from_secs(arguments.seconds)).await;
    let to = Reading::now();
    handle.stop();
    running.await??;
    let share = (to.cpu - from.cpu).div_duration_f64(to.at - from.at);
    Ok(json!({ "cpu_percent": (share * 1e4).round() / 100.0, "peak_rss_mib": peak_rss_mib() }))
}

/// The rate of a whole group, once each member has its share.
async fn scale_out(arguments: &Arguments) -> anyhow::Result<Value> {
    let (group, work, meter) = (unique("bench"), arguments.sleep(), Meter::new(u64::MAX));
    let (mut handles, mut members) = (Vec::new(), tokio::task::JoinSet::new());
    for engine in (0..arguments.members).map(|_| arguments.member_of(&group)) {
        handles.push(engine.handle());
        members.spawn(engine.run(move |record: Record| async move {
            handle(meter, account(record.key()), record.offset(), work).await;
            Ok(())
        }));
    }
    let all = || handles.iter().map(weirline::Handle::status);
    while all().any(|status| status.applied == 0)
        && members.try_join_next().transpose()?.transpose()?.is_none()
    {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    let applied = || all().map(|status| status.applied).sum::<u64>();
    let (before, started) = (applied(), Instant::now());
    tokio::time::sleep(Duration::from_secs(arguments.seconds)).await;
    let rate = (applied() - before) as f64 / started.elapsed().as_secs_f64();
    handles.iter().for_each(weirline::Handle::stop);
    members.join_all().await.into_iter().collect::<Result<(), _>>()?;
    Ok(json!({ "records_per_s": rate.round(), "order_violations": meter.violations() }))
}
