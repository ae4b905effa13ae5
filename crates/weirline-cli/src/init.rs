//! `weirline init`

use std::io::{ErrorKind, Write};
use std::path::Path;

use crate::config::Config;
use crate::exit::Exit;

const STARTER: &str = include_str!("starter.toml");

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Print what a locked-down site must create for an existing config, and write nothing
    #[arg(long, value_name = "WHAT")]
    print: Option<Print>,
    /// The brokers to write into it
    #[arg(long, default_value = "localhost:9092")]
    brokers: String,
    /// The topic to write into it
    #[arg(long, default_value = "payments")]
    topic: String,
    /// The consumer group to write into it
    #[arg(long, default_value = "weirline")]
    group: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Print {
    /// The tables of the ledger and the review store, and the grants
    Sql,
}

pub(crate) fn write(path: &Path, options: &Options) -> Result<(), Exit> {
    if let Some(Print::Sql) = options.print {
        let config = Config::load(path)?;
        let parts = [config.sink.setup_sql(), config.recovery.store.setup_sql()];
        let sql = parts.into_iter().flatten().reduce(|sink, store| sink + &store);
        let sql = sql.ok_or_else(|| Exit::usage("the config has no SQL sink"))?;
        return Ok(std::io::stdout().write_all(sql.as_bytes())?);
    }
    let mut values = [&options.brokers, &options.topic, &options.group].into_iter();
    let mut quoted = || values.next().map(|text| toml::Value::from(text.as_str()).to_string());
    let config: String = STARTER
        .split("\"?\"")
        .flat_map(|part| [part.into(), quoted().unwrap_or_default()])
        .collect();

    let shown = path.display();
    let written =
        std::fs::File::create_new(path).and_then(|mut file| file.write_all(config.as_bytes()));
    written.map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => {
            Exit::usage(format!("{shown} exists; remove it, or name another file with -c"))
        }
        _ => Exit::failed(format!("cannot write {shown}: {error}")),
    })?;
    eprintln!("Wrote {shown}. Edit it, then use `weirline check` and `weirline run`.");
    Ok(())
}
