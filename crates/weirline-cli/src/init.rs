//! `weirline init`

use std::io::{ErrorKind, Write};
use std::path::Path;

use crate::exit::Exit;

const STARTER: &str = include_str!("starter.toml");

#[derive(clap::Args)]
pub(crate) struct Options {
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

pub(crate) fn write(path: &Path, options: &Options) -> Result<(), Exit> {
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
