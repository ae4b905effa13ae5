//! The `[recovery]` section.

use std::path::Path;

use weirline_recovery::{Console, Store};

use super::Listen;
use super::document::Section;
use super::values::{number, text, texts};

const DEFAULT_FILE: &str = "weirline-review.db";

pub(crate) struct RecoveryConfig {
    pub(crate) store: Store,
    pub(crate) topics: Vec<String>,
    pub(crate) max_replays: Option<u32>,
    pub(crate) console: Listen,
}

pub(super) fn read(root: &Section<'_>, folder: &Path, sources: &[String]) -> RecoveryConfig {
    let section = root.section("recovery");
    let database = section.get("database", text).unwrap_or(DEFAULT_FILE.into());
    let store = match database.split_once("://") {
        Some(("postgres" | "postgresql", _)) => {
            Store::postgres(&database).map_err(|why| why.to_string())
        }
        None if !database.trim().is_empty() && !database.contains('=') => {
            Ok(Store::sqlite(folder.join(&database)))
        }
        _ => {
            Err("expected a URL that starts with postgres://, or the path of an SQLite file".into())
        }
    };
    let config = RecoveryConfig {
        store: store
            .map_err(|why| section.complain("database", &why))
            .unwrap_or_else(|()| Store::sqlite("")),
        topics: section.get("topics", texts).unwrap_or_default(),
        max_replays: section.get("max_replays", number),
        console: Listen::CONSOLE.read(root),
    };
    if let Some(source) = config.topics.iter().find(|topic| sources.contains(topic)) {
        section.complain(
            "topics",
            &format!("{source:?} is a source topic; name topics of dead letters"),
        );
    }
    if let (None, Err(why)) = (&config.console.token, Console::check(config.console.address, None))
    {
        section.complain("token", &why.to_string());
    }
    config
}
