//! `weirline audit`

use std::path::Path;

use indicatif::{HumanCount, ProgressBar};
use jiff::Timestamp;
use weirline::FailureKind;
use weirline_recovery::{Audit, AuditOptions, Finding, parse_time};

use crate::config::Config;
use crate::exit::Exit;
use crate::terminal;

const FINDINGS_SHOWN: usize = 50;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The fields that match a record to its row [default: its Kafka position if the table keeps
    /// that, or else the primary key]
    #[arg(long, value_name = "FIELD", value_delimiter = ',')]
    key: Vec<String>,
    /// The field that holds the money, to total and to compare with each row
    #[arg(long, value_name = "FIELD")]
    sum: Option<String>,
    /// Records from this time on: 2h, 2027-01-02 or 2027-01-02T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Records before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub(crate) fn report(path: &Path, options: &Options) -> Result<(), Exit> {
    let Options { key, sum, since, until, json } = options;
    if since.zip(*until).is_some_and(|(since, until)| since >= until) {
        return Err(Exit::usage("--since must be earlier than --until"));
    }
    let config = Config::load(path)?;
    let books = config.sink.books(key, sum.as_deref());
    let books =
        books.ok_or_else(|| Exit::usage("an audit needs [sink.postgres] or [sink.sqlite]"))?;
    let books = books.map_err(|why| match why.kind() {
        FailureKind::Fatal => Exit::usage(format!("{why} (see --key and --sum)")),
        _ => Exit::failed(why),
    })?;
    let progress = ProgressBar::new_spinner();
    let show = |read| progress.set_message(format!("{} records and rows read", HumanCount(read)));
    let audit =
        config.recovery().audit(&books, AuditOptions { since: *since, until: *until }, show);
    progress.finish_and_clear();
    let audit = audit?;
    if *json {
        terminal::print_json(&audit)?;
    } else {
        terminal::print(&text(&audit, sum.as_deref()))?;
    }
    let [missing, doubled, altered] =
        [&audit.missing, &audit.doubled, &audit.altered].map(|line| line.count);
    match audit.is_clean() {
        true => Ok(()),
        false => Err(Exit::check_failed(format!(
            "{missing} missing, {doubled} doubled, {altered} altered"
        ))),
    }
}

pub(crate) fn text(audit: &Audit, sum: Option<&str>) -> String {
    let always =
        ["source", "applied", "skipped", "pending", "discarded", "missing", "doubled", "table"];
    let lines =
        audit.lines().into_iter().filter(|(name, line)| line.count > 0 || always.contains(name));
    let rows = lines.map(|(name, line)| {
        let indent = if matches!(name, "source" | "corrections" | "table") { "" } else { "  " };
        let amount = sum.map_or_default(|_| audit.amount(line));
        [format!("{indent}{}", name.replace('_', " ")), HumanCount(line.count).to_string(), amount]
    });
    let matched = format!("matched by {}", audit.key.join(", "));
    let mut text =
        terminal::table([&matched, ">count", &format!(">{}", sum.unwrap_or_default())], rows);
    if audit.is_clean() {
        return text + "\n\nEvery record is accounted for.";
    }
    let row = |Finding { verdict, at, key, amount, rows, .. }: &Finding| {
        [
            verdict.to_string(),
            at.to_string(),
            key.clone(),
            amount.clone().unwrap_or_default(),
            rows.to_string(),
        ]
    };
    let shown = audit.findings.iter().take(FINDINGS_SHOWN).map(row);
    text += &format!(
        "\n\n{}",
        terminal::table(["verdict", "record", "key", ">amount", ">rows"], shown)
    );
    if audit.findings.len() > FINDINGS_SHOWN {
        text += "\n... and more; --json names up to 1,000";
    }
    text
}
