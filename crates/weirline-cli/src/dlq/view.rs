//! `weirline dlq list`, `summary`, `holds` and `show`

use std::io::Write;

use indicatif::HumanCount;
use jiff::Timestamp;
use weirline_recovery::{Group, Hold, Letter, Recovery, State, Step, Waiter};

use super::Which;
use crate::exit::Exit;
use crate::terminal::{self, printable, shortened};

const SHOWN_BEHIND: usize = 5;

#[derive(clap::Args)]
pub(crate) struct List {
    /// Group them by error and partner
    #[arg(long)]
    pub(super) summary: bool,
    /// List no more than this many [default: 50, or 1000 with --json]
    #[arg(long, value_name = "N")]
    limit: Option<std::num::NonZeroUsize>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    which: Which,
}

#[derive(clap::Args)]
pub(crate) struct Held {
    /// List no more than this many keys, those with the most waiting first
    #[arg(long, value_name = "N", default_value_t = 50)]
    limit: usize,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct Show {
    id: i64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write only its value, or its correction if it has one, byte for byte
    #[arg(long, conflicts_with = "json")]
    value: bool,
}

fn age(since: Timestamp) -> String {
    terminal::roughly(Timestamp::now().duration_since(since).as_secs().max(0))
}

fn note_if_stale(recovery: &Recovery) -> Result<(), Exit> {
    if !recovery.is_running()? {
        eprintln!(
            "note: `weirline recover` is not running, so newer dead letters and outcomes may be missing"
        );
    }
    Ok(())
}

pub(super) fn list(recovery: &Recovery, options: &List) -> Result<(), Exit> {
    let limit = options.limit.map_or(if options.json { 1000 } else { 50 }, usize::from);
    let (selection, mut after) = (options.which.to_view(), None);
    let (mut objects, mut rows) = (Vec::new(), Vec::new());
    let row = |letter: &Letter| {
        let Letter { id, state, error_class, error_message, partner_id, failed_at, record, .. } =
            letter;
        let (partner, at) =
            (partner_id.clone().unwrap_or("-".into()), record.position().to_string());
        [
            id.to_string(),
            state.to_string(),
            age(*failed_at),
            error_class.clone(),
            partner,
            at,
            shortened(error_message),
        ]
    };
    while rows.len() < limit {
        let page = recovery.page(&selection, after, limit - rows.len())?;
        rows.extend(page.letters.iter().map(row));
        objects.extend(
            page.letters
                .iter()
                .filter(|_| options.json)
                .map(|letter| serde_json::json!(letter.brief())),
        );
        after = page.next;
        if after.is_none() {
            break;
        }
    }
    let is_empty = rows.is_empty();
    if options.json {
        terminal::print_json(&objects)?;
    } else if is_empty {
        eprintln!("No dead letters match.");
    } else {
        terminal::print(&terminal::table(
            [">id", "state", ">age", "class", "partner", "record", "error"],
            rows,
        ))?;
    }
    if is_empty {
        options.which.note_unknown_class(recovery)?;
    }
    if after.is_some() {
        eprintln!("note: these are the newest {limit}; --limit lists more, and `dlq export` all");
    }
    note_if_stale(recovery)
}

pub(super) fn summary(recovery: &Recovery, options: &List) -> Result<(), Exit> {
    let summary = recovery.summary(&options.which.to_view())?;
    if summary.groups.is_empty() {
        options.which.note_unknown_class(recovery)?;
    }
    if options.json {
        terminal::print_json(&summary)?;
        return note_if_stale(recovery);
    }
    let row =
        |Group { state, error_class, partner_id, count, oldest, error_message, .. }: &Group| {
            let (count, partner) =
                (HumanCount(*count as u64).to_string(), partner_id.clone().unwrap_or("-".into()));
            [
                count,
                state.to_string(),
                error_class.clone(),
                partner,
                oldest.map_or_default(age),
                shortened(error_message.as_deref().unwrap_or_default()),
            ]
        };
    let shown = options.limit.map_or(50, usize::from).min(summary.groups.len());
    let header = [">count", "state", "class", "partner", ">oldest", "its error"];
    let mut text = terminal::table(header, summary.groups[..shown].iter().map(row));
    if let more @ 1.. = summary.groups.len() - shown + summary.more_groups {
        text += &format!("\n... and {more} smaller groups");
    }
    let count = |(state, &count): (&State, &i64)| format!("{} {state}", HumanCount(count as u64));
    terminal::print(&format!(
        "{text}\n\nIn all: {}",
        Vec::from_iter(summary.states.iter().map(count)).join(", ")
    ))?;
    note_if_stale(recovery)
}

pub(super) fn holds(recovery: &Recovery, options: &Held) -> Result<(), Exit> {
    let found = recovery.holds(options.limit)?;
    let name =
        |it: &Waiter| it.id.map_or_else(|| format!("(offset {})", it.offset), |id| id.to_string());
    let row = |Hold { topic, partition, key, first, waiting, behind, .. }: &Hold| {
        let more = (*waiting > SHOWN_BEHIND).then(|| "...".into());
        [
            shortened(key),
            format!("{topic}[{partition}]"),
            name(first),
            first.state.map_or_default(|state| state.to_string()),
            first.error_class.clone().unwrap_or_default(),
            first.failed_at.map_or_default(age),
            HumanCount(*waiting as u64).to_string(),
            Vec::from_iter(behind.iter().take(SHOWN_BEHIND).map(name).chain(more)).join(","),
        ]
    };
    if options.json {
        terminal::print_json(&found)?;
    } else if found.keys == 0 {
        eprintln!("No key is held.");
    } else {
        let header =
            ["key", "partition", ">waits for", "state", "class", ">age", ">waiting", "behind it"];
        let [keys, waiting] = [found.keys, found.waiting].map(|count| HumanCount(count as u64));
        let table = terminal::table(header, found.holds.iter().map(row));
        terminal::print(&format!("{table}\n\nHeld keys: {keys}, with {waiting} waiting"))?;
    }
    note_if_stale(recovery)
}

/// Text as it is, but for what would act on the terminal. Other bytes are escaped.
fn legible(bytes: Option<&[u8]>) -> String {
    match bytes.map(|bytes| (bytes, str::from_utf8(bytes))) {
        None => "(null)".into(),
        Some(([], _)) => "(empty)".into(),
        Some((_, Ok(text)))
            if text.lines().all(|line| printable(line) == line.replace('\t', " ")) =>
        {
            Vec::from_iter(text.lines()).join(&format!("\n{:12}", ""))
        }
        Some((bytes, _)) => format!("({} bytes, escaped) {}", bytes.len(), bytes.escape_ascii()),
    }
}

pub(super) fn show(recovery: &Recovery, options: &Show) -> Result<(), Exit> {
    let (letter, history) = recovery.letter(options.id)?;
    let (record, correction) = (&letter.record, letter.correction.as_deref());
    if options.value {
        let none = || Exit::failed("it has no value here, being a tombstone or a reference");
        return Ok(std::io::stdout().write_all(correction.or(record.value()).ok_or_else(none)?)?);
    }
    if options.json {
        let mut json = serde_json::json!(letter.whole());
        json["history"] = serde_json::json!(history);
        return Ok(terminal::print_json(&json)?);
    }
    let mut text = String::new();
    let mut line = |name: &str, value: Option<String>| {
        text.extend(value.map(|value| format!("{name:<12}{value}\n")))
    };
    line("id", Some(letter.id.to_string()));
    line("state", Some(letter.state.to_string()));
    line("error", Some(printable(&format!("{}: {}", letter.error_class, letter.error_message))));
    line(
        "warning",
        letter.outcome_unknown.then(|| "a call was cut off, so it may have landed".into()),
    );
    line("record", Some(printable(&record.position().to_string())));
    line("failed at", Some(format!("{} ({} ago)", letter.failed_at, age(letter.failed_at))));
    line("replays", Some(letter.replay_count.to_string()));
    for (name, value) in [
        ("partner", &letter.partner_id),
        ("trace", &letter.trace_id),
        ("handler", &letter.handler_version),
    ] {
        line(name, value.as_deref().map(printable));
    }
    line("key", (!letter.is_reference || record.key().is_some()).then(|| legible(record.key())));
    for header in record.headers() {
        line("header", Some(format!("{}: {}", legible(Some(header.name)), legible(header.value))));
    }
    let reference = || "(a reference: a replay fetches it from its topic)".into();
    line("value", Some(if letter.is_reference { reference() } else { legible(record.value()) }));
    line("correction", correction.map(|value| legible(Some(value))));
    let step = |Step { at, action, who, why, class, forced, .. }: &Step| {
        let what = format!("{action:?}{}", if *forced { " by force" } else { "" }).to_lowercase();
        let why = Vec::from_iter([class, why].into_iter().flatten().map(String::as_str)).join(": ");
        [format!("{at:.0}"), what, who.clone().unwrap_or_default(), why]
    };
    let history = terminal::table(["when", "what", "who", "why"], history.iter().map(step));
    Ok(terminal::print(&format!("{text}\n{history}"))?)
}
