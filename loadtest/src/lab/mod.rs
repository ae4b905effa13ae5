//! What every command sets up: brokers, a load, a config and a sink, all of its own.

mod cluster;
mod feed;
mod payloads;
mod scratch;
mod settings;
mod tap;
mod trial;

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use indicatif::ProgressBar;
use weirline_cli::{Exit, Sink};

pub(crate) use self::cluster::{Cluster, MOST_LEAD};
pub(crate) use self::feed::{BAD_HEADER, Feed, Load, Sent};
pub(crate) use self::payloads::Payloads;
pub(crate) use self::settings::Settings;
pub(crate) use self::tap::{Sighting, Tap};
pub(crate) use self::trial::{Commits, Trial};
use crate::member::Model;
use crate::report::Output;
use crate::{Result, clock};

const LARGEST_RECORD: u64 = 900 << 10;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Options {
    /// The cluster to make topics on, as host:port [default: an embedded broker]
    #[arg(long)]
    brokers: Option<String>,
    #[command(flatten)]
    pub(crate) output: Output,
    #[command(flatten, next_help_heading = "Load")]
    pub(crate) load: Load,
}

/// What is under test, where the user chooses that.
#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Subject {
    /// The size of the payments that it makes up
    #[arg(long, value_name = "BYTES", default_value = "200", value_parser = record_size)]
    record_size: usize,
    /// JSON Lines to send instead; the first 10,000 are used in turn
    #[arg(long, value_name = "FILE", conflicts_with = "record_size")]
    sample: Option<PathBuf>,
    /// Top-level fields that get a running number, so that no row repeats a key
    #[arg(long, value_name = "FIELD", value_delimiter = ',', default_value = "id")]
    pub(crate) unique: Vec<String>,
    /// A config whose rules and settings to use. Its brokers, topics and group are not touched
    #[arg(short, long, value_name = "FILE", help_heading = "Sink")]
    pub(crate) config: Option<PathBuf>,
    /// Send the load to the config's HTTP endpoint, or to a copy of its SQL table
    #[arg(long, help_heading = "Sink", conflicts_with = "Model")]
    pub(crate) real_sink: bool,
    #[command(flatten, next_help_heading = "Modelled sink")]
    model: Model,
}

fn record_size(text: &str) -> std::result::Result<usize, String> {
    let size = text.parse::<ByteSize>().ok().filter(|it| (1..=LARGEST_RECORD).contains(&it.0));
    size.map(|it| it.0 as usize).ok_or_else(|| "expected a size up to 900KiB, such as 200".into())
}

pub(crate) struct Lab {
    pub(crate) settings: Settings,
    /// What stands in for the config's sink, if anything does.
    pub(crate) model: Option<Model>,
    pub(crate) load: Load,
    pub(crate) payloads: Payloads,
    pub(crate) progress: ProgressBar,
    /// What was run, for the report.
    pub(crate) setup: Vec<(&'static str, String)>,
    pub(crate) notes: RefCell<Vec<String>>,
    pub(crate) cluster: Cluster,
}

impl Lab {
    /// Sets up what a user has asked for.
    pub(crate) fn of(
        options: &Options,
        subject: &Subject,
        config: Option<PathBuf>,
    ) -> Result<Self> {
        if subject.real_sink && config.is_none() {
            return Err(Exit::usage("--real-sink needs the config that names the sink: -c FILE"));
        }
        let mut settings = config.as_deref().map_or(Ok(Settings::plain()), Settings::load)?;
        let had_filter = settings.remove(&["filter"]).is_some();
        let parsed = settings.parse()?;
        let sink = match (&parsed.sink, subject.real_sink) {
            (_, false) => subject.model.to_string(),
            (Sink::Http(sink), _) => format!("HTTP at {}", sink.address()),
            (Sink::Postgres(_), _) => "PostgreSQL, in a copy of the table".into(),
            (Sink::Sqlite(_), _) => "SQLite, in a copy of the table".into(),
            _ => return Err(Exit::usage("--real-sink takes PostgreSQL, SQLite or HTTP")),
        };
        let lines = match &subject.sample {
            Some(path) => payloads::read(path)?,
            None => vec![payloads::payment(&settings, subject.record_size)],
        };
        let mut payloads = Payloads::new(&lines, &subject.unique);
        let left_out = payloads.keep_valid(parsed.rules.as_ref())?;
        let model = (!subject.real_sink).then_some(subject.model);

        let mut lab = Self::new(options, settings, payloads, (model, sink))?;
        lab.setup.extend(config.iter().map(|path| ("Config", path.display().to_string())));
        if config.is_some() && model.is_some() {
            lab.note("A model stands in for the config's sink. --real-sink uses the sink itself.");
        }
        if had_filter {
            lab.note("The config's filter is left out, so every record is handled.");
        }
        if left_out > 0 {
            lab.note(format!("{left_out} lines of the sample break the rules, and are left out."));
        }
        Ok(lab)
    }

    pub(crate) fn new(
        options: &Options,
        mut settings: Settings,
        payloads: Payloads,
        (model, sink): (Option<Model>, String),
    ) -> Result<Self> {
        options.output.prepare()?;
        clock::catch_signals()?;
        let cluster = match &options.brokers {
            Some(brokers) => Cluster::connect(brokers, &settings.client_properties())?,
            None => Cluster::embedded()?,
        };
        settings.move_to(&cluster);
        let cores = std::thread::available_parallelism()?;
        let load = options.load.clone();
        let setup = vec![
            ("Brokers", options.brokers.clone().unwrap_or("embedded".into())),
            ("Sink", sink),
            ("Load", format!("{load}, records of about {} bytes", payloads.mean_size())),
            ("Machine", format!("{cores} cores; Weirline {}", env!("CARGO_PKG_VERSION"))),
        ];
        let (progress, notes) = (ProgressBar::new_spinner(), RefCell::default());
        progress.enable_steady_tick(Duration::from_millis(250));
        let lab = Self { settings, model, load, payloads, progress, setup, notes, cluster };
        if lab.cluster.is_embedded() {
            lab.note(
                "This ran on the embedded broker, which keeps 5 MiB a partition in memory and \
                 rebalances in its own way. --brokers names a real cluster.",
            );
        }
        if cfg!(debug_assertions) {
            lab.note("This is a debug build, which is many times slower than a release.");
        }
        Ok(lab)
    }

    /// Says it now, and again in the report.
    pub(crate) fn note(&self, text: impl Into<String>) {
        let text = text.into();
        self.progress.suspend(|| eprintln!("{text}"));
        self.notes.borrow_mut().push(text);
    }

    /// Off a terminal, each step is a line.
    pub(crate) fn step(&self, text: String) {
        if self.progress.is_hidden() {
            eprintln!("{text}");
        }
        self.progress.set_message(text);
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
    }
}
