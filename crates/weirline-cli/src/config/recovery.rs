//! The `[recovery]` section.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use weirline_recovery::{Console, Store};

use super::document::Section;
use super::values::{address, number, text, texts};

const DEFAULT_FILE: &str = "weirline-review.db";
pub(crate) const DEFAULT_LISTEN: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9465);

pub(crate) struct RecoveryConfig {
    pub(crate) store: Store,
    pub(crate) topics: Vec<String>,
    pub(crate) max_replays: Option<u32>,
    pub(crate) listen: Option<SocketAddr>,
    pub(crate) token: Option<String>,
    pub(crate) hosts: Vec<String>,
}

pub(super) fn read(section: &Section<'_>, folder: &Path, sources: &[String]) -> RecoveryConfig {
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
        listen: section.get("listen", address),
        token: section.get("token", text),
        hosts: section.get("hosts", texts).unwrap_or_default(),
    };
    if let Some(source) = config.topics.iter().find(|topic| sources.contains(topic)) {
        section.complain(
            "topics",
            &format!("{source:?} is a source topic; name topics of dead letters"),
        );
    }
    if config.hosts.iter().any(|host| host.contains([':', '/'])) {
        section.complain(
            "hosts",
            r#"expected names with no scheme or port, such as ["dlq.example.com"]"#,
        );
    }
    if let Err(why) =
        Console::check(config.listen.unwrap_or(DEFAULT_LISTEN), config.token.as_deref())
    {
        section.complain("token", &why.to_string());
    }
    config
}
