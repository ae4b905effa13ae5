//! A config that can be changed, so that it points at nothing of the user's.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::{Table, Value};
use weirline_cli::{Config, Exit, expand};

use super::Cluster;
use crate::Result;

const PLAIN: &str = "kafka.brokers = 'none'\nsource = { topics = ['none'], group = 'none' }\n\
                     sink.stdout = {}";
const CLIENTS: [&str; 2] = ["kafka", "source"];

// No `Debug`: it may hold secrets.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Settings {
    table: Table,
    /// Its paths are relative to this.
    pub(super) folder: PathBuf,
}

/// `a.b = 1` and `"a.b" = 1` are the same property.
fn flattened(table: Table) -> Table {
    let entries = |(name, value)| match value {
        Value::Table(inner) => {
            flattened(inner).into_iter().map(|(rest, it)| (format!("{name}.{rest}"), it)).collect()
        }
        value => vec![(name, value)],
    };
    table.into_iter().flat_map(entries).collect()
}

impl Settings {
    pub(crate) fn plain() -> Self {
        Self::of("")
    }

    /// With the least that a config needs, and these sections.
    pub(crate) fn of(sections: &str) -> Self {
        let table = format!("{PLAIN}\n{sections}").parse().expect("the tool's own config");
        Self { table, folder: PathBuf::new() }
    }

    pub(super) fn load(path: &Path) -> Result<Self> {
        let source = Config::read(path)?;
        // Its mistakes are shown in its own lines.
        Config::from_source(&source, path)?;
        let folder = path.parent().unwrap_or(Path::new("")).into();
        let mut settings = Self { table: source.parse().map_err(Exit::usage)?, folder };
        for section in CLIENTS {
            if let Some(Value::Table(properties)) = settings.remove(&[section, "properties"]) {
                settings.set(&[section, "properties"], flattened(properties));
            }
        }
        settings.remove(&["validate", "quarantine_topic"]);
        Ok(settings)
    }

    pub(crate) fn parse(&self) -> Result<Config> {
        Config::from_source(&self.table.to_string(), &self.folder.join("the config under test"))
    }

    pub(crate) fn get(&self, path: &[&str]) -> Option<&Value> {
        path[1..].iter().try_fold(self.table.get(path[0])?, |value, name| value.get(name))
    }

    /// With its variables replaced.
    pub(crate) fn text(&self, path: &[&str]) -> Option<String> {
        match self.get(path)? {
            Value::String(text) => expand(text).ok(),
            other => Some(other.to_string()),
        }
    }

    pub(crate) fn set(&mut self, path: &[&str], value: impl Into<Value>) {
        let (last, sections) = path.split_last().expect("a setting's name");
        let section = sections.iter().fold(&mut self.table, |table, &name| {
            let inner = table.entry(name).or_insert(Table::new().into());
            inner.as_table_mut().expect("the config has been checked")
        });
        section.insert((*last).into(), value.into());
    }

    /// Sets text that is to be taken as it is.
    pub(crate) fn set_text(&mut self, path: &[&str], text: &str) {
        self.set(path, text.replace("${", "$${"));
    }

    pub(crate) fn remove(&mut self, path: &[&str]) -> Option<Value> {
        let (last, sections) = path.split_last()?;
        let mut sections = sections.iter();
        sections
            .try_fold(&mut self.table, |it, &name| it.get_mut(name)?.as_table_mut())?
            .remove(*last)
    }

    pub(super) fn client_properties(&self) -> Vec<(String, String)> {
        let all = self.get(&["kafka", "properties"]).and_then(Value::as_table);
        let with_value =
            |name: &String| Some((name.clone(), self.text(&["kafka", "properties", name])?));
        all.into_iter().flat_map(Table::keys).filter_map(with_value).collect()
    }

    pub(super) fn move_to(&mut self, cluster: &Cluster) {
        self.set_text(&["kafka", "brokers"], &cluster.brokers);
        if !cluster.is_embedded() {
            return;
        }
        for section in CLIENTS {
            if let Some(Value::Table(mut properties)) = self.remove(&[section, "properties"]) {
                let secures = |name: &str| {
                    ["security.", "ssl.", "sasl."].iter().any(|it| name.starts_with(it))
                };
                properties.retain(|name, _| !secures(name));
                self.set(&[section, "properties"], properties);
            }
        }
        let (name, wait) = cluster.fetch_wait();
        self.set(&["source", "properties", name], wait);
        // The embedded broker forgets the offsets of a transaction.
        self.remove(&["sink", "kafka", "delivery"]);
    }

    /// Under the classic one, the embedded broker holds up each join, and can rebalance for ever.
    pub(crate) fn use_consumer_protocol(&mut self) {
        for section in CLIENTS {
            for name in [
                "session.timeout.ms",
                "heartbeat.interval.ms",
                "group.protocol",
                "partition.assignment.strategy",
                "group.remote.assignor",
            ] {
                self.remove(&[section, "properties", name]);
            }
        }
        self.set(&["source", "properties", "group.protocol"], "consumer");
    }

    /// Static members need an id each.
    pub(super) fn for_member(mut self, number: usize) -> Self {
        for path in CLIENTS.map(|section| [section, "properties", "group.instance.id"]) {
            if self.get(&path).is_some() {
                self.set(&path, format!("member-{number}"));
            }
        }
        self
    }
}
