//! `weirline recover`

use std::net::SocketAddr;
use std::path::Path;

use weirline_recovery::{Console, Error};

use crate::config::{Config, DEFAULT_LISTEN};
use crate::exit::Exit;
use crate::run::{self, Until};

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    until: Until,
}

pub(crate) fn serve(path: &Path, Options { until }: &Options) -> Result<(), Exit> {
    let config = Config::load(path)?;
    let (recovery, progress) = (config.recovery(), run::start_logging());
    let settings = &config.recovery;
    let open = || open_console(settings.listen, settings.token.as_deref(), &settings.hosts);
    let console = (!until.until_caught_up).then(open).transpose()?;
    tracing::info!("the review store is {:?}", recovery.store());
    if let Some(console) = &console {
        tracing::info!("the console is at http://{}", console.address()?);
    }
    until.run(recovery.engine(), &progress, async |engine| {
        let outcome = match console {
            None => recovery.run(engine).await,
            Some(console) => tokio::select! {
                outcome = recovery.run(engine) => outcome,
                outcome = console.serve(recovery.clone()) => outcome,
            },
        };
        Ok(outcome?)
    })
}

/// If the default port is taken, as by another replica, any free one will do.
pub(crate) fn open_console(
    listen: Option<SocketAddr>,
    token: Option<&str>,
    hosts: &[String],
) -> Result<Console, Error> {
    let address = listen.unwrap_or(DEFAULT_LISTEN);
    let bound = match Console::bind(address, token, hosts) {
        Err(Error::Io(_)) if listen.is_none() => {
            Console::bind((address.ip(), 0).into(), token, hosts)
        }
        bound => bound,
    };
    bound.map_err(|why| {
        std::io::Error::other(format!(
            "the console cannot listen on {address}: {why}; set recovery.listen"
        ))
        .into()
    })
}
