//! `weirline init`

use std::io::{ErrorKind, Write};
use std::path::Path;

use weirline::{Grant, OwnTopic, Resource};

use crate::config::{Config, REFERENCE};
use crate::exit::Exit;

const STARTER: &str = include_str!("starter.toml");

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Print the reference, or what a locked-down site must create for a config, and write nothing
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
    /// Commands that create Weirline's own topics; this asks the brokers about the sources
    Topics,
    /// Commands that grant its ACLs
    Acls,
    /// Every setting, with its default
    Reference,
}

const TOOL_OPTIONS: &str = r#"--bootstrap-server "$BROKERS" ${CONFIG:+--command-config "$CONFIG"}"#;

/// With `=`, a name that starts with a hyphen is no option.
fn option(name: &str, value: &str) -> String {
    format!(" --{name}={}", shlex::try_quote(value).expect("the config refuses a NUL in a name"))
}

fn topics(config: &Config) -> Result<String, Exit> {
    let command = |OwnTopic { name, partitions, replicas, config, .. }: OwnTopic| {
        let config: String = config
            .iter()
            .map(|(name, value)| option("config", &format!("{name}={value}")))
            .collect();
        let topic = option("topic", &name);
        format!(
            "kafka-topics.sh {TOOL_OPTIONS} --create --if-not-exists{topic} --partitions={partitions} --replication-factor={replicas}{config}\n"
        )
    };
    let commands: String = config.engine.client().own_topics()?.into_iter().map(command).collect();
    Ok(format!(
        "# Set BROKERS, and CONFIG to a file of client properties if the cluster needs one.\n{commands}"
    ))
}

fn acls(config: &Config) -> String {
    let command = |Grant { resource, operations }| {
        let resource = match resource {
            Resource::Topic(name) => option("topic", &name),
            Resource::Group(name) => option("group", &name),
            Resource::TransactionalIds(start) => {
                option("transactional-id", &start) + " --resource-pattern-type=prefixed"
            }
        };
        let operations: String = operations.iter().map(|name| option("operation", name)).collect();
        format!(
            "kafka-acls.sh {TOOL_OPTIONS} --add --allow-principal \"$PRINCIPAL\"{resource}{operations}\n"
        )
    };
    let grants = config
        .engine
        .client()
        .grants()
        .into_iter()
        .chain(config.sink.grant())
        .chain(config.recovery().grants());
    let commands: String = grants.map(command).collect();
    format!(
        "# Set BROKERS, PRINCIPAL (such as User:billing), and CONFIG to a file of client properties.\n\
         # Create and Alter can be left out if the topics of `init --print topics` exist.\n{commands}"
    )
}

pub(crate) fn write(path: &Path, options: &Options) -> Result<(), Exit> {
    if let Some(what) = options.print {
        let text = match what {
            Print::Reference => REFERENCE.into(),
            Print::Sql => {
                let config = Config::load(path)?;
                let parts = [config.sink.setup_sql(), config.recovery.store.setup_sql()];
                let sql = parts.into_iter().flatten().reduce(|sink, store| sink + &store);
                sql.ok_or_else(|| Exit::usage("the config has no SQL sink"))?
            }
            Print::Topics => topics(&Config::load(path)?)?,
            Print::Acls => acls(&Config::load(path)?),
        };
        return Ok(std::io::stdout().write_all(text.as_bytes())?);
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
