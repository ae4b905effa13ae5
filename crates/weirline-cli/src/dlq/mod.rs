//! `weirline dlq`

mod edit;
mod replay;
mod view;

use std::collections::BTreeSet;
use std::io::{BufWriter, IsTerminal};
use std::path::Path;

use clap::{Args, Subcommand, ValueEnum};
use indicatif::ProgressBar;
use jiff::Timestamp;
use weirline_recovery::{Act, Format, Recovery, Selected, Selection, State, parse_time};

use crate::config::Config;
use crate::exit::Exit;
use crate::terminal;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List dead letters, the newest first
    List(view::List),
    /// Group dead letters by error and partner, as `list --summary` does
    Summary(view::List),
    /// List the keys that the hold_key policy holds, and what waits behind each
    Holds(view::Held),
    /// Show one dead letter, with its history
    Show(view::Show),
    /// Correct the value that a replay sends; the original is kept
    Edit(edit::Options),
    /// Send dead letters back to the group that failed them
    Replay(replay::Replay),
    /// Give dead letters up; they stay in the store
    Discard(replay::Bulk),
    /// Write dead letters to standard output
    Export {
        #[command(flatten)]
        which: Which,
        /// JSON Lines has every byte; CSV is for a spreadsheet
        #[arg(long, value_enum, default_value = "jsonl")]
        format: ExportFormat,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum ExportFormat {
    #[value(alias = "json")]
    Jsonl,
    Csv,
}

#[derive(Args)]
#[command(next_help_heading = "Which dead letters")]
pub(crate) struct Which {
    /// These
    #[arg(value_name = "ID", value_delimiter = ',')]
    ids: Vec<i64>,
    /// Those of this sort of failure
    #[arg(long)]
    class: Option<String>,
    /// Those of this partner; "" for those with none
    #[arg(long)]
    partner: Option<String>,
    /// Those in these states: pending, replaying, resolved, superseded, discarded [default: pending]
    #[arg(long, value_delimiter = ',')]
    state: Vec<State>,
    /// Those that first failed since: 2h, 2027-01-02 or 2027-01-02T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Those with this text in their value, key, headers or error
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// All that are pending, to replay or discard; those in every state, to list or export
    #[arg(long)]
    all: bool,
}

impl Which {
    fn selection(&self) -> Selection {
        let (class, partner, search) =
            (self.class.clone(), self.partner.clone(), self.search.clone());
        Selection {
            ids: self.ids.clone(),
            states: self.state.clone(),
            class,
            partner,
            since: self.since,
            search,
        }
    }

    fn to_view(&self) -> Selection {
        let states =
            if self.all && self.state.is_empty() { State::ALL.into() } else { self.state.clone() };
        Selection { states, ..self.selection() }
    }

    fn select(&self, recovery: &Recovery, selection: &Selection) -> Result<Selected, Exit> {
        let chosen = recovery.select(selection)?;
        if chosen.ids().is_empty() {
            self.note_unknown_class(recovery)?;
        }
        Ok(chosen)
    }

    /// A class that is mistyped would otherwise look like one that is dealt with.
    fn note_unknown_class(&self, recovery: &Recovery) -> Result<(), Exit> {
        let Some(class) = &self.class else { return Ok(()) };
        let all =
            recovery.summary(&Selection { states: State::ALL.into(), ..Selection::default() })?;
        let known = BTreeSet::from_iter(all.groups.into_iter().map(|group| group.error_class));
        if all.more_groups == 0 && !known.contains(class) {
            eprintln!("note: no dead letter has the class {class:?}. The store has {known:?}");
        }
        Ok(())
    }

    /// An empty variable in a script must not mean everything.
    fn to_change(&self) -> Result<Selection, Exit> {
        let has_text = self.class.is_some()
            || self.partner.is_some()
            || self.search.as_ref().is_some_and(|text| !text.is_empty());
        match self.all
            || has_text
            || self.since.is_some()
            || !self.ids.is_empty()
            || !self.state.is_empty()
        {
            true => Ok(self.selection()),
            false => Err(Exit::usage(
                "say which: ids, --class, --partner, --state, --since, --search or --all",
            )),
        }
    }
}

#[derive(Args)]
struct Signature {
    /// Why, for the log
    #[arg(long)]
    reason: Option<String>,
    /// Who, for the log [default: the user's name]
    #[arg(long = "as", value_name = "NAME")]
    who: Option<String>,
}

impl Signature {
    fn act(&self) -> Act {
        let who = self.who.clone().or_else(|| whoami::username().ok()).unwrap_or("unknown".into());
        Act { why: self.reason.clone(), ..Act::by(who) }
    }
}

pub(crate) fn review(path: &Path, command: Command) -> Result<(), Exit> {
    let recovery = Config::load(path)?.recovery();
    let progress = ProgressBar::new_spinner();
    terminal::start_logging("warn", progress.clone());
    if !recovery.store().exists()? {
        return Err(Exit::failed(format!(
            "there is no review store yet ({:?}); `weirline recover` makes and fills it",
            recovery.store()
        )));
    }
    let outcome = match command {
        Command::List(list) if !list.summary => view::list(&recovery, &list),
        Command::List(list) | Command::Summary(list) => view::summary(&recovery, &list),
        Command::Holds(options) => view::holds(&recovery, &options),
        Command::Show(show) => view::show(&recovery, &show),
        Command::Edit(options) => edit::correct(&recovery, &options),
        Command::Replay(options) => replay::replay(&recovery, &options, &progress),
        Command::Discard(options) => replay::discard(&recovery, &options, &progress),
        Command::Export { which, format } => {
            let format =
                if matches!(format, ExportFormat::Csv) { Format::Csv } else { Format::Jsonl };
            let out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
            if format == Format::Csv && std::io::stdout().is_terminal() {
                return Err(Exit::usage(
                    "CSV can hold control characters, so send it to a file with >",
                ));
            }
            Ok(recovery.export(&which.select(&recovery, &which.to_view())?, format, out)?)
        }
    };
    progress.finish_and_clear();
    outcome
}
