//! The member's own side: the real engine, with each call of the sink written down.

use std::io::{BufWriter, Stdout, Write};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use weirline::{Builder, Failure, Handle, Record, Screen, Screening, State};
use weirline_cli::{Config, Exit, Sink};
use weirline_rules::Rules;

use super::journal::{Call, Entry, Pulse, Rejection};
use super::{Job, Order};
use crate::Result;
use crate::clock::{self, Nanos};
use crate::lab::BAD_HEADER;

const PULSE: Duration = Duration::from_millis(100);

struct Member {
    job: Job,
    sink: Sink,
    /// The modelled sink's room for calls.
    room: Option<Semaphore>,
    fault: Mutex<Order>,
    cpu_at_first_call: OnceLock<Nanos>,
    journal: Mutex<BufWriter<Stdout>>,
}

/// A call that is written down when it ends, also by being cancelled.
struct OpenCall<'a> {
    member: &'a Member,
    records: &'a [Record],
    began: Nanos,
    is_applied: bool,
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        let Self { member, records, began, is_applied } = *self;
        let (ended, partition) = (clock::now().max(began + 1), records[0].partition() as u32);
        let offsets = records.iter().map(|record| record.offset() as u32).collect();
        let call = Call { began, ended, is_applied, partition, offsets };
        member.write(&Entry::Call(call), member.job.is_drill);
    }
}

struct TimedRules(Rules, &'static Member);

impl Screen for TimedRules {
    fn screen(&self, record: &mut Record) -> std::result::Result<Screening, Failure> {
        let began = record.header(BAD_HEADER).map(|_| clock::now());
        let screened = self.0.screen(record);
        if let (Some(began), Err(_)) = (began, &screened) {
            let place = (record.partition() as usize, record.offset() as usize);
            self.1.write(&Entry::Rejection(Rejection { place, began, ended: clock::now() }), false);
        }
        screened
    }

    fn partner(&self, record: &Record) -> Option<String> {
        self.0.partner(record)
    }
}

impl Member {
    /// If the tool has gone, the end of the input stops the engine.
    fn write(&self, entry: &Entry, at_once: bool) {
        let mut journal = self.journal.lock();
        if entry.write(&mut *journal).is_ok() && at_once {
            let _ = journal.flush();
        }
    }

    /// Gives the engine the calls that the config's sink would have it make.
    fn prepare(&self, engine: Builder) -> std::result::Result<Builder, weirline::Error> {
        Ok(match (&self.sink, self.job.model) {
            (Sink::Http(_), _) | (Sink::Postgres(_) | Sink::Sqlite(_), None) => {
                self.sink.prepare(engine)?
            }
            (Sink::Sqlite(_) | Sink::Stdout(_), _) if self.job.is_drill => {
                engine.partition_concurrency(std::num::NonZeroUsize::MIN)
            }
            (Sink::Kafka(_), _) => engine.batch_max_records(1),
            _ => engine,
        })
    }

    async fn call(&'static self, records: Vec<Record>) -> std::result::Result<(), Failure> {
        self.cpu_at_first_call.get_or_init(clock::cpu_time);
        let mut call =
            OpenCall { member: self, records: &records, began: clock::now(), is_applied: false };
        if self.job.is_drill {
            self.misbehave(&records).await?;
        }
        call.is_applied = match (&self.job.model, &self.sink) {
            (Some(model), _) => {
                let _place = match &self.room {
                    Some(room) => Some(room.acquire().await),
                    None => None,
                };
                model.take(&records, self.job.seed).await?
            }
            (_, Sink::Http(sink)) => Box::pin(sink.write(&records)).await.map(|()| true)?,
            (_, Sink::Postgres(sink)) => Box::pin(sink.write(&records)).await.map(|_| true)?,
            (_, Sink::Sqlite(sink)) => {
                tokio::task::block_in_place(|| sink.write(&records)).map(|_| true)?
            }
            _ => return Err(Failure::fatal("this sink can only be modelled")),
        };
        Ok(())
    }

    /// Faults are played in front of the sink, so a real one comes to no harm.
    async fn misbehave(&self, records: &[Record]) -> std::result::Result<(), Failure> {
        let fault = *self.fault.lock();
        match fault {
            Order::Outage => return Err(Failure::unavailable("the drill's outage")),
            Order::Delay(delay) => tokio::time::sleep(delay).await,
            Order::Mend | Order::Stop => {}
        }
        match records.iter().any(|record| record.header(BAD_HEADER).is_some()) {
            true => Err(Failure::reject("the drill's poison")),
            false => Ok(()),
        }
    }

    /// Also evicts a record that has paused its partition, as an operator would.
    fn report(&self, engine: &Handle) {
        let status = engine.status();
        for it in &status.partitions {
            let Some(record) = &it.blocked_by else { continue };
            self.write(&Entry::Error(record.error.chars().take(500).collect()), false);
            if it.state == State::Paused {
                let _ = engine.evict(&it.topic, it.partition, record.offset);
            }
        }
        let pulse = Pulse {
            partitions: status.partitions.iter().filter(|it| !it.is_private).count(),
            rebalances: status.rebalances,
            cpu: self.cpu_at_first_call.get().map_or(0, |then| clock::cpu_time() - then),
            peak_bytes: weirline_testkit::memory_of(std::process::id(), "VmHWM"),
        };
        self.write(&Entry::Pulse(pulse), true);
    }
}

pub(crate) fn serve() -> Result {
    let mut first_line = String::new();
    std::io::stdin().read_line(&mut first_line)?;
    let job: Job = serde_json::from_str(&first_line)
        .map_err(|_| Exit::usage("the tool starts its members itself"))?;
    let Config { engine, sink, rules, .. } = job.settings.parse()?;
    let member = &*Box::leak(Box::new(Member {
        room: job
            .model
            .and_then(|model| model.capacity)
            .map(|calls| Semaphore::new(calls as usize)),
        job,
        sink,
        fault: Order::Mend.into(),
        cpu_at_first_call: OnceLock::new(),
        journal: BufWriter::with_capacity(64 << 10, std::io::stdout()).into(),
    }));
    let engine = rules.into_iter().fold(member.prepare(engine)?, |engine, rules| {
        rules.clone().apply_to(engine).screen(TimedRules(rules, member))
    });
    let handle = engine.handle();
    let (steered, watched) = (handle.clone(), handle.clone());
    std::thread::spawn(move || {
        let orders =
            std::io::stdin().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
        orders
            .take_while(|order| !matches!(order, Order::Stop))
            .for_each(|order| *member.fault.lock() = order);
        steered.stop();
    });
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(PULSE);
            member.report(&watched);
        }
    });
    let outcome = pollster::block_on(engine.run_batch(|records| member.call(records)));
    member.report(&handle);
    Ok(outcome?)
}
