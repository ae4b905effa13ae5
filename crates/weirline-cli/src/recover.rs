//! `weirline recover`

use std::path::Path;

use weirline_recovery::Console;

use crate::config::Config;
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
    let open = || config.recovery.console.bind(Console::bind);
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
