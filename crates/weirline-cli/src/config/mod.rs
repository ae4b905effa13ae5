//! The config file: what it may say, and the engine and sink that follow from it.

mod document;
mod listen;
mod recovery;
mod reference;
mod report;
mod rules;
mod sinks;
mod values;

use std::io::Read;
use std::path::Path;

use toml::de::DeTable;
use weirline::{Builder, Engine};
use weirline_recovery::Recovery;
use weirline_rules::Rules;
use weirline_sinks::SqlOptions;

use self::document::{Document, Section};
pub(crate) use self::listen::Listen;
use self::recovery::RecoveryConfig;
pub(crate) use self::reference::REFERENCE;
use self::report::Mistake;
use self::values::{bytes, choice, duration, durations, number, number_or_auto, rate, text, texts};
pub use self::values::{expand, parse_duration};
use crate::exit::Exit;
use crate::sink::Sink;

const LARGEST_FILE: usize = 1 << 20;

/// A config file that has been read and checked.
pub struct Config {
    /// With every setting but the rules.
    pub engine: Builder,
    /// Where records go.
    pub sink: Sink,
    /// Its filter and validation.
    pub rules: Option<Rules>,
    pub(crate) has_remote_rules: bool,
    pub(crate) recovery: RecoveryConfig,
    pub(crate) admin: Listen,
}

impl Config {
    pub(crate) fn load(path: &Path) -> Result<Self, Exit> {
        Self::from_source(&Self::read(path)?, path)
    }

    /// The file's text.
    pub fn read(path: &Path) -> Result<String, Exit> {
        read_text(path, LARGEST_FILE).map_err(|why| match path.exists() {
            true => Exit::usage(why),
            false => Exit::usage(format!(
                "there is no {}; `weirline init` writes one, and -c names another",
                path.display()
            )),
        })
    }

    /// Reads `source` as if it were the file at `path`.
    pub fn from_source(source: &str, path: &Path) -> Result<Self, Exit> {
        Self::parse(source, path.parent().unwrap_or(Path::new("")))
            .map_err(|mistakes| Exit::bad_config(report::render(path, source, mistakes)))
    }

    /// Its review store, replays and audit.
    pub fn recovery(&self) -> Recovery {
        let recovery = Recovery::new(&self.engine, self.recovery.store.clone())
            .rules(self.rules.clone().unwrap_or_default())
            .needs_force(self.sink.sql_options().is_some_and(SqlOptions::replay_needs_force));
        let recovery = self.recovery.max_replays.into_iter().fold(recovery, Recovery::max_replays);
        self.recovery.topics.iter().fold(recovery, Recovery::topic)
    }

    /// Paths in it are relative to `folder`.
    fn parse(source: &str, folder: &Path) -> Result<Self, Vec<Mistake>> {
        let (table, syntax_errors) = DeTable::parse_recoverable(source);
        let document = Document::new(table.get_ref());
        let config = Self::read_all(&document, folder);
        let mistakes = report::with_syntax_errors(source, &syntax_errors, document.finish());
        config.filter(|_| mistakes.is_empty()).ok_or(mistakes)
    }

    /// Leaves the mistakes in the document.
    fn read_all<'a>(document: &'a Document<'a>, folder: &Path) -> Option<Self> {
        let root = document.root();
        let sink = sinks::read(&root, folder);
        let engine = engine(&root, sink.as_ref());
        let (rules, has_remote_rules) = rules::read(&root, folder);
        let recovery = recovery::read(&root, folder, engine.client().topics());
        let admin = Listen::ADMIN.read(&root);
        for problem in engine.problems() {
            document.complain_about(&problem.setting, &problem.message);
        }
        sink.map(|sink| Self { engine, sink, rules, has_remote_rules, recovery, admin })
    }
}

fn read_text(path: &Path, limit: usize) -> Result<String, String> {
    let (shown, mut text) = (path.display(), Vec::new());
    match std::fs::File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut text))
    {
        Err(error) => Err(format!("cannot read {shown}: {error}")),
        Ok(size) if size > limit => {
            Err(format!("{shown} is over the limit of {} MiB", limit >> 20))
        }
        Ok(_) => String::from_utf8(text).map_err(|error| {
            let line = error.as_bytes()[..error.utf8_error().valid_up_to()]
                .split(|&byte| byte == b'\n')
                .count();
            format!("{shown} is not UTF-8 text (line {line}); save it as UTF-8")
        }),
    }
}

fn engine(root: &Section<'_>, sink: Option<&Sink>) -> Builder {
    let (kafka, source) = (root.section("kafka"), root.section("source"));
    let brokers =
        kafka.require("brokers", texts, r#""localhost:9092""#).unwrap_or_default().join(",");
    let group = source.require("group", text, r#""billing""#).unwrap_or_default();
    let topics = source.require("topics", texts, r#"["payments"]"#).unwrap_or_default();
    let mut engine = topics.into_iter().fold(Engine::builder(brokers, group), Builder::topic);
    engine = sink.into_iter().fold(engine, |engine, sink| sink.with_its_defaults(engine));
    for (name, value) in kafka.pairs("properties") {
        engine = engine.property(name, value);
    }
    for (name, value) in source.pairs("properties") {
        engine = engine.consumer_property(name, value);
    }
    engine = source.apply(engine, "start", choice, Builder::start);
    engine = source.apply(engine, "tombstones", choice, Builder::tombstones);
    engine = source.apply(engine, "on_gap", choice, Builder::on_gap);

    let processing = root.section("processing");
    engine = processing.apply(engine, "ordering", choice, Builder::ordering);
    engine = match processing.get("concurrency", number_or_auto) {
        Some(Some(calls)) => engine.concurrency(calls),
        Some(None) => engine.auto_concurrency(sink.map_or(1, Sink::most_concurrency)),
        None => engine,
    };
    engine = processing.apply(engine, "rate_limit", rate, Builder::rate_limit);
    engine = processing.apply(engine, "timeout", duration, Builder::timeout);
    engine = processing.apply(engine, "memory", bytes, Builder::memory);
    engine = processing.apply(engine, "stall_after", duration, Builder::stall_after);
    engine = processing.apply(engine, "commit_interval", duration, Builder::commit_interval);
    engine = processing.apply(engine, "shutdown_timeout", duration, Builder::shutdown_timeout);

    let batch = root.section("batch");
    engine = batch.apply(engine, "max_records", number, Builder::batch_max_records);
    engine = batch.apply(engine, "max_wait", duration, Builder::batch_max_wait);

    let retry = root.section("retry");
    engine = retry.apply(engine, "topic_delays", durations, Builder::retry_topic_delays);
    if let Some(Err(why)) = sink.and_then(Sink::sql_options).map(|options| options.permits(&engine))
    {
        retry.complain("topic_delays", &why.to_string());
    }
    engine = retry.apply(engine, "attempts", number, Builder::retry_attempts);
    engine = retry.apply(engine, "deadline", duration, Builder::retry_deadline);
    engine = retry.apply(engine, "backoff", duration, Builder::retry_backoff);
    engine = retry.apply(engine, "max_backoff", duration, Builder::retry_max_backoff);

    engine =
        root.section("validate").apply(engine, "quarantine_topic", text, Builder::quarantine_topic);
    let dead_letter = root.section("dead_letter");
    engine = dead_letter.apply(engine, "topic", text, Builder::dead_letter_topic);
    engine = dead_letter.apply(engine, "policy", choice, Builder::dead_letter_policy);
    engine = dead_letter.apply(engine, "burst", number, Builder::dead_letter_burst);
    engine = dead_letter.apply(engine, "payload", choice, Builder::dead_letter_payload);
    engine = dead_letter.apply(engine, "handler_version", text, Builder::handler_version);
    dead_letter.apply(engine, "owner", text, Builder::dead_letter_owner)
}
