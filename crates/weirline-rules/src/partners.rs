//! Rules for single partners, from a file or URL that is read again in the background.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use serde::Deserialize;
use weirline::Handle;

use crate::field::Field;
use crate::{FieldRule, LARGEST_INPUT, Locator, RuleError};

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// Records wait for the first rules, so those are asked for again sooner.
const FIRST_RETRY: Duration = Duration::from_secs(1);

/// Where partner rules are kept: TOML with a `[PARTNER_ID.fields]` table for each partner.
#[derive(Clone)]
pub enum PartnerSource {
    /// In a file.
    File(PathBuf),
    /// At an HTTP or HTTPS URL.
    Url(String),
}

/// The settings of partner rules.
#[derive(Clone)]
pub struct Partners {
    /// Where a record names its partner. An unknown partner gets the common rules.
    pub id: Locator,
    /// Where the rules are.
    pub source: PartnerSource,
    /// How often they are read again.
    pub refresh: Duration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Partner {
    #[serde(default)]
    fields: BTreeMap<String, FieldRule>,
}

pub(crate) struct Loaded {
    text: String,
    pub(crate) fields: foldhash::HashMap<String, Vec<Field>>,
}

/// The last good rules, and what has gone wrong since.
pub(crate) struct PartnerRules {
    pub(crate) settings: Partners,
    pub(crate) loaded: ArcSwapOption<Loaded>,
    error: Mutex<Option<RuleError>>,
    asked_at: Mutex<Option<Instant>>,
}

impl PartnerRules {
    pub(crate) fn new(settings: Partners) -> Self {
        Self {
            settings,
            loaded: ArcSwapOption::empty(),
            error: Mutex::default(),
            asked_at: Mutex::default(),
        }
    }

    pub(crate) fn trouble(&self) -> Option<String> {
        let is_silent = self.asked_at.lock().is_some_and(|at| {
            at.elapsed() > self.settings.refresh.clamp(FIRST_RETRY, FETCH_TIMEOUT)
        });
        let error = self.error.lock().as_ref().map(RuleError::to_string);
        error.or(is_silent.then(|| "the source of the partner rules does not answer".into()))
    }

    /// Blocks.
    pub(crate) fn load(&self, common: &[Field]) -> Result<(), RuleError> {
        *self.asked_at.lock() = Some(Instant::now());
        let outcome = self.read().and_then(|text| self.adopt(text, common));
        let outcome =
            outcome.map_err(|why| RuleError(format!("the partner rules cannot be loaded: {why}")));
        *self.asked_at.lock() = None;
        *self.error.lock() = outcome.clone().err();
        outcome
    }

    fn read(&self) -> Result<String, String> {
        let reader: Box<dyn Read> = match &self.settings.source {
            PartnerSource::File(path) => {
                Box::new(std::fs::File::open(path).map_err(|e| format!("{}: {e}", path.display()))?)
            }
            PartnerSource::Url(url) => {
                let client =
                    reqwest::blocking::Client::builder().timeout(FETCH_TIMEOUT).no_proxy().build();
                let answer = client.and_then(|client| client.get(url).send()?.error_for_status());
                // The URL may hold a secret.
                Box::new(
                    answer.map_err(|error| {
                        weirline::Failure::retry(error.without_url()).to_string()
                    })?,
                )
            }
        };
        let mut text = String::new();
        match reader.take(LARGEST_INPUT as u64 + 1).read_to_string(&mut text) {
            Ok(size) if size > LARGEST_INPUT => {
                Err(format!("they are over the limit of {} MiB", LARGEST_INPUT >> 20))
            }
            read => read.map(|_| text).map_err(|error| error.to_string()),
        }
    }

    fn adopt(&self, text: String, common: &[Field]) -> Result<(), String> {
        let current = self.loaded.load_full();
        if current.as_ref().is_some_and(|current| current.text == text) {
            return Ok(());
        }
        if current.is_some() && text.trim().is_empty() {
            return Err("the source is empty, as it is while being rewritten; to have no rules, leave a comment in it".into());
        }
        let partners: BTreeMap<String, Partner> = toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(0, |span| {
                text.as_bytes()[..span.start].split(|&byte| byte == b'\n').count()
            });
            format!("line {line}: {}", error.message())
        })?;
        let mut fields = foldhash::HashMap::default();
        for (id, partner) in partners {
            let mut own = common.to_vec();
            for (path, rule) in partner.fields {
                let at = own.iter().position(|field| field.path == path);
                let field = Field::new(&path, rule.over(at.map(|at| &own[at].rule)));
                let field = field.map_err(|why| format!("{id}.fields.{path}: {why}"))?;
                match at {
                    Some(at) => own[at] = field,
                    None => own.push(field),
                }
            }
            fields.insert(id, own);
        }
        self.loaded.store(Some(Arc::new(Loaded { text, fields })));
        Ok(())
    }

    /// Keeps the rules fresh on a thread of their own, for as long as anything uses them.
    pub(crate) fn keep_fresh(rules: Weak<Self>, common: Vec<Field>, engine: Handle) {
        std::thread::spawn(move || {
            let (mut last_error, mut announced) = (None, Weak::new());
            while let Some(rules) = rules.upgrade().filter(|_| !engine.is_stopping()) {
                let outcome = rules.load(&common);
                // Whoever shares the rules may have been the first to load a change.
                let loaded = rules.loaded.load_full().as_ref().map_or(Weak::new(), Arc::downgrade);
                match &outcome {
                    Ok(()) if !loaded.ptr_eq(&announced) => {
                        announced = loaded;
                        tracing::info!("partner rules loaded");
                        engine.retry_rejected();
                    }
                    Err(error) if last_error.as_ref() != Some(error) => tracing::warn!("{error}"),
                    _ => {}
                }
                last_error = outcome.err();
                let refresh = rules.settings.refresh;
                let wait =
                    if rules.loaded.load().is_some() { refresh } else { refresh.min(FIRST_RETRY) };
                drop(rules);
                std::thread::sleep(wait);
            }
        });
    }
}
