//! `weirline-loadtest drill`

mod report;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde::Serialize;
use weirline_cli::Exit;
use weirline_recovery::Audit;

use crate::clock::{self, Nanos, SECOND};
use crate::history::{self, Check, Fate, Percentiles};
use crate::lab::{self, Feed, Lab, Payloads, Subject, Trial};
use crate::member::Order;
use crate::{Result, duration, number_in};

const MEMBERS: usize = 2;
/// Of the records, while they are poisoned.
const POISON_SHARE: f64 = 0.02;
const DELAY: Duration = Duration::from_secs(1);
/// A record is late if it takes longer than this, and than twice the longest without a fault.
const LATE: Nanos = SECOND / 2;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Records a second, throughout
    #[arg(long, default_value_t = 500.0, value_parser = number_in(1.0..=1e6))]
    rate: f64,
    /// How long the poison, the outage and the slowness each last
    #[arg(long, value_name = "TIME", default_value = "8s", value_parser = duration)]
    duration: Duration,
    /// The drill fails if a recovery takes longer than this
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    patience: Duration,
    #[command(flatten)]
    lab: lab::Options,
    #[command(flatten)]
    subject: Subject,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Fault {
    None,
    Poison,
    Outage,
    SlowSink,
    Sigkill,
    RollingRestart,
}

impl Fault {
    fn name(self) -> &'static str {
        match self {
            Self::None => "no fault",
            Self::Poison => "poison records",
            Self::Outage => "sink outage",
            Self::SlowSink => "slow sink",
            Self::Sigkill => "SIGKILL",
            Self::RollingRestart => "rolling restart",
        }
    }
}

/// When a fault began and ended, and when the next could begin.
struct Act {
    fault: Fault,
    times: [Nanos; 3],
    has_recovered: bool,
}

#[derive(Serialize)]
struct Phase {
    fault: Fault,
    /// In seconds from the start.
    from_s: f64,
    to_s: f64,
    /// From the fault's end until no record was late. There is none if that never came.
    recovery_s: Option<f64>,
    latency_ms: Percentiles,
    /// Records that the sink was given again after it had taken them.
    repeated: usize,
    dead_letters: usize,
    /// Those of them that were not poison.
    good_dead_letters: usize,
}

#[derive(Serialize)]
struct Figures {
    rate: f64,
    late_after_s: f64,
    phases: Vec<Phase>,
    check: Check,
    audit: Option<Audit>,
    lag: Vec<(f64, f64)>,
}

pub(crate) fn run(options: &Options) -> Result {
    let config = options.subject.config.clone().unwrap_or(PathBuf::from("weirline.toml"));
    let mut lab = Lab::of(&options.lab, &options.subject, Some(config))?;
    let mut faults = vec![
        Fault::None,
        Fault::Poison,
        Fault::Outage,
        Fault::SlowSink,
        Fault::Sigkill,
        Fault::RollingRestart,
    ];
    if lab.settings.text(&["dead_letter", "policy"]).as_deref() == Some("stop") {
        lab.note("No poison is sent, as the policy \"stop\" would end the run by design.");
        faults.retain(|&fault| fault != Fault::Poison);
    }
    if lab.cluster.is_embedded() {
        lab.note("There the group uses the consumer protocol, with a session of 30 s, and records wait up to 50 ms to be sent.");
        lab.settings.use_consumer_protocol();
    }
    // The embedded broker answers a fetch with one batch, so a backlog of tiny ones may never clear.
    let mut feed = Feed::new(&lab, if lab.cluster.is_embedded() { "50" } else { "0" })?;
    feed.payloads[1] = Payloads::new(&[r#"{"id":"cut sho"#], &[]);
    let mut trial = Trial::new(&lab, lab.settings.clone(), &feed, None)?;
    trial.job.is_drill = true;
    lab.step("Starting the group".into());
    (0..MEMBERS).try_for_each(|member| trial.start(member))?;
    trial.wait_for_the_group()?;

    let (is_poisoned, is_over, start) =
        (AtomicBool::new(false), AtomicBool::new(false), clock::now());
    let mut rng = fastrand::Rng::with_seed(lab.load.seed + 1);
    let arrivals = lab.load.arrivals(|_| options.rate).take_while(|_| !is_over.load(Relaxed));
    let schedule =
        arrivals.map(|at| (start + at, rng.f64() < POISON_SHARE && is_poisoned.load(Relaxed)));
    let (commits, topic) = (trial.commits.clone(), &mut feed);
    let acts = std::thread::scope(|scope| {
        let feeding = scope.spawn(move || topic.play(schedule, &commits));
        let mut director =
            Director { lab: &lab, options, trial: &mut trial, is_poisoned: &is_poisoned };
        let mut acts = Vec::<Act>::new();
        let played = faults.into_iter().try_for_each(|fault| {
            let goes_on = !feeding.is_finished() && acts.last().is_none_or(|act| act.has_recovered);
            goes_on.then(|| director.play(fault)).transpose().map(|act| acts.extend(act))
        });
        is_over.store(true, Relaxed);
        feeding.join().expect("the feed does not panic").and(played).map(|()| acts)
    })?;
    let (ends, has_recovered) = (feed.ends(), acts.iter().all(|act| act.has_recovered));
    trial.wait_for(if has_recovered { clock::nanos(options.patience) } else { 0 }, |it| {
        it.commits.reach(&ends)
    })?;

    lab.step("Checking".into());
    let (end, history) = (clock::now(), trial.finish()?);
    let fates = history.fates(&feed.sent);
    let calm = history::latency(
        fates.iter().filter(|it| {
            (start + SECOND..acts.first().map_or(end, |act| act.times[1])).contains(&it.due)
        }),
        end,
    );
    if feed.was_the_bottleneck(&history::latency(fates.iter(), end)) {
        lab.note("The tool was itself the bottleneck: it sent records late, which counts in the latencies.");
    }
    let late = LATE.max((calm.max * 2e6) as Nanos);
    let figures = Figures {
        rate: options.rate,
        late_after_s: clock::seconds(late),
        phases: acts.iter().map(|act| act.judge(&fates, late, [start, end])).collect(),
        check: history.check(&feed.sent),
        audit: trial.audit(&options.subject.unique, None)?,
        lag: history::lag(&fates, start, end),
    };
    options.lab.output.publish(&lab, &report::of(&figures), &figures)
}

struct Director<'a> {
    lab: &'a Lab,
    options: &'a Options,
    trial: &'a mut Trial,
    is_poisoned: &'a AtomicBool,
}

impl Director<'_> {
    fn play(&mut self, fault: Fault) -> Result<Act> {
        self.lab.step(format!("Playing: {}", fault.name()));
        let began = clock::now();
        match fault {
            Fault::None => self.last(Order::Mend, 3 * SECOND)?,
            Fault::Outage => self.last(Order::Outage, clock::nanos(self.options.duration))?,
            Fault::SlowSink => {
                self.last(Order::Delay(DELAY), clock::nanos(self.options.duration))?
            }
            Fault::Poison => {
                self.is_poisoned.store(true, Relaxed);
                self.last(Order::Mend, clock::nanos(self.options.duration))?;
                self.is_poisoned.store(false, Relaxed);
            }
            Fault::Sigkill => {
                self.trial.members[0].kill();
                self.trial.start(0)?;
            }
            Fault::RollingRestart => {
                for member in 0..MEMBERS {
                    self.trial.members[member].stop()?;
                    self.trial.start(member)?;
                    self.trial.wait_for_the_group()?;
                }
            }
        }
        let (ended, has_recovered) = (clock::now(), self.recover(fault)?);
        Ok(Act { fault, times: [began, ended, clock::now()], has_recovered })
    }

    fn last(&mut self, order: Order, length: Nanos) -> Result {
        self.trial.tell(order);
        self.trial.wait_for(length, |_| Ok(false))?;
        self.trial.tell(Order::Mend);
        Ok(())
    }

    /// Waits until the group commits what has been sent about as fast as its settings allow.
    fn recover(&mut self, fault: Fault) -> Result<bool> {
        let interval = self.lab.settings.text(&["processing", "commit_interval"]);
        let prompt =
            2 * SECOND + interval.and_then(|text| duration(&text).ok()).map_or(0, clock::nanos);
        let patience = clock::nanos(self.options.patience);
        let until =
            clock::now() + if fault == Fault::None { patience.min(10 * prompt) } else { patience };
        loop {
            let ends = self.trial.commits.ends()?;
            if self.trial.wait_for(prompt, |it| it.commits.reach(&ends))? {
                self.trial.wait_for_the_group()?;
                return self.last(Order::Mend, SECOND).map(|()| true);
            } else if clock::now() < until {
                continue;
            } else if fault != Fault::None {
                return Ok(false);
            }
            self.trial.check_the_sink_takes_it()?;
            let rate = self.options.rate;
            return Err(Exit::check_failed(format!(
                "with no fault, the config does not keep up with {rate} records a second; lower --rate, or find settings with `sweep`"
            )));
        }
    }
}

impl Act {
    fn judge(&self, fates: &[Fate], late: Nanos, [start, end]: [Nanos; 2]) -> Phase {
        let [began, ended, next] = self.times;
        // One that was on its way when the next fault struck says nothing of this one.
        let is_own = |it: &&Fate| {
            (began..next).contains(&it.due) && (!self.has_recovered || it.settled() < Some(next))
        };
        let own = || fates.iter().filter(is_own);
        let settled = own().filter(|it| !it.is_bad).map(|it| (it.due, it.settled().unwrap_or(end)));
        let last_late =
            settled.filter(|(due, at)| at.saturating_sub(*due) > late).map(|(_, at)| at).max();
        let letters = || own().filter(|it| it.dead_lettered.is_some());
        Phase {
            fault: self.fault,
            from_s: clock::seconds(began - start),
            to_s: clock::seconds(ended - start),
            recovery_s: self
                .has_recovered
                .then(|| clock::seconds(last_late.unwrap_or(0).saturating_sub(ended))),
            latency_ms: history::latency(own(), end),
            repeated: fates
                .iter()
                .filter(|it| it.repeated.is_some_and(|at| (began..next).contains(&at)))
                .count(),
            dead_letters: letters().count(),
            good_dead_letters: letters().filter(|it| !it.is_bad).count(),
        }
    }
}
