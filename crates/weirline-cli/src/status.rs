//! `weirline status`

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::HumanCount;
use weirline::{Finding, Flow, PartitionStatus, State, Status};

use crate::config::Config;
use crate::exit::Exit;
use crate::members::{self, Members};
use crate::run::counts;
use crate::terminal::{self, printable, shortened};

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
/// Of more, only the most troubled are listed.
const MOST_PARTITIONS: usize = 40;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Ask the brokers instead of a member, about the config's group or this one
    #[arg(long, value_name = "NAME", conflicts_with = "admin")]
    group: Option<Option<String>>,
    /// Keep it live, until Ctrl-C
    #[arg(long)]
    watch: bool,
    /// Print JSON: an object, or a list of them for several members
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    members: members::Options,
}

/// Where each status is from, and that status or why there is none.
type Answers = Vec<(String, Result<Status, String>)>;

pub(crate) fn show(path: &Path, options: &Options) -> Result<(), Exit> {
    let Some(group) = &options.group else {
        let members = Members::find(path, &options.members)?;
        return repeat(options, || {
            members.urls.iter().map(|url| (members::shown(url), members.status(url))).collect()
        });
    };
    let mut client = Config::load(path)?.engine.client();
    if let Some(group) = group {
        client =
            client.topics().iter().fold(client.engine(group), weirline::Builder::topic).client();
    }
    let mut watch = client.watch();
    repeat(options, || {
        vec![("the brokers".into(), watch.status().map_err(|error| error.to_string()))]
    })
}

fn repeat(options: &Options, mut ask: impl FnMut() -> Answers) -> Result<(), Exit> {
    loop {
        let answers = ask();
        let found = Vec::from_iter(
            answers.iter().filter_map(|(from, status)| Some((from, status.as_ref().ok()?))),
        );
        let failures =
            Vec::from_iter(answers.iter().filter_map(|(_, status)| status.as_ref().err().cloned()))
                .join("; ");
        let json = match &found[..] {
            [(_, only)] if answers.len() == 1 => serde_json::json!(only),
            all => all.iter().map(|(_, status)| serde_json::json!(status)).collect(),
        };
        let text = match options.json {
            true if options.watch => format!("{json}\n"),
            true => format!("{json:#}\n"),
            false => {
                Vec::from_iter(found.iter().map(|(from, status)| describe(from, status))).join("\n")
            }
        };
        let is_screen = options.watch && !options.json && std::io::stdout().is_terminal();
        if is_screen || !found.is_empty() {
            write!(std::io::stdout(), "{}{text}", if is_screen { CLEAR_SCREEN } else { "" })?;
        }
        match (options.watch, failures.is_empty()) {
            (false, true) => return Ok(()),
            (false, false) => return Err(Exit::failed(failures)),
            (true, _) => eprintln!("{}", printable(&failures)),
        }
        std::thread::sleep(REFRESH);
    }
}

fn time(seconds: f64) -> String {
    terminal::roughly(seconds as i64)
}

fn rate(per_second: f64) -> String {
    if per_second > 0.0 && per_second < 10.0 {
        format!("{per_second:.1}")
    } else {
        HumanCount(per_second.round() as u64).to_string()
    }
}

fn catch_up(flow: &Flow) -> String {
    flow.catch_up_seconds
        .map_or("never".into(), |seconds| if seconds > 0.0 { time(seconds) } else { "-".into() })
}

fn describe(from: &str, status: &Status) -> String {
    let Status { group, state, flow, latency, .. } = status;
    let mut lines = vec![format!("{group}: {state}, as seen from {from}"), String::new()];
    for Finding { culprit, problem, advice, .. } in &status.findings {
        let culprit = culprit.to_string().to_uppercase();
        lines.extend([
            format!("{culprit:<10}{problem}"),
            format!("{:<10}{advice}", ""),
            String::new(),
        ]);
    }
    let mut line = |name: &str, text: Option<String>| {
        lines.extend(text.map(|text| format!("{name:<10}{text}")))
    };
    let outlook = match flow.catch_up_seconds {
        None => "at these rates it never catches up".into(),
        Some(0.0) => "it keeps up".into(),
        Some(seconds) => format!("it catches up in {}", time(seconds)),
    };
    line(
        "lag",
        Some(format!(
            "{} records, the oldest {} old; {outlook}",
            HumanCount(status.lag),
            time(flow.lag_seconds)
        )),
    );
    let last = flow
        .silent_seconds
        .map(|silent| format!("; the last arrived {} ago", time(silent)))
        .unwrap_or_default();
    line(
        "rates",
        Some(format!(
            "{}/s in, {}/s out{last}",
            rate(flow.arrivals_per_second),
            rate(flow.settled_per_second)
        )),
    );
    line(
        "retention",
        flow.retention_left_seconds
            .map(|left| format!("may delete unread records in {}", time(left))),
    );
    let is_member = status.concurrency > 0;
    let [p50, p99] = [latency.p50_us, latency.p99_us].map(Duration::from_micros);
    line(
        "sink",
        is_member.then(|| {
            format!(
                "{} of {} calls in flight, p50 {p50:.1?}, p99 {p99:.1?}",
                status.in_flight, status.concurrency
            )
        }),
    );
    line("records", is_member.then(|| counts(status)));
    line("members", status.members.map(|members| members.to_string()));
    line("rules", status.rules_error.clone());
    line("not ready", status.not_ready.clone());
    let owner = status.owner.as_deref().unwrap_or("nobody (set dead_letter.owner)");
    line(
        "dlq",
        status.dead_letter_topic.as_ref().map(|topic| format!("{topic}, owned by {owner}")),
    );

    let mut shown = Vec::from_iter(
        status
            .partitions
            .iter()
            .filter(|it| !it.is_private || it.state > State::Idle && it.lag > 0),
    );
    let total = shown.len();
    if total > MOST_PARTITIONS {
        shown.sort_by_key(|it| std::cmp::Reverse((it.blocked_by.is_some(), it.state, it.lag)));
        shown.truncate(MOST_PARTITIONS);
    }
    let header = [
        "partition",
        "state",
        ">committed",
        ">lag",
        ">age",
        ">in/s",
        ">out/s",
        ">catch-up",
        "held back by",
    ];
    let table = terminal::table(header, shown.into_iter().map(row));
    let more = (total > MOST_PARTITIONS)
        .then(|| format!("... and {} less troubled; --json has all\n", total - MOST_PARTITIONS));
    let lines: String = lines.iter().map(|line| printable(line) + "\n").collect();
    format!("{lines}\n{table}\n{}", more.unwrap_or_default())
}

fn row(partition: &PartitionStatus) -> [String; 9] {
    let PartitionStatus {
        topic, state, committed, lag, flow, blocked_by, hot_key, held_keys, ..
    } = partition;
    let blocker = blocked_by.as_ref().map(|by| {
        let next = by.next_attempt_seconds.map_or_default(|left| format!(", next in {left:.1}s"));
        format!("offset {}, attempt {}{next}: {}", by.offset, by.attempts, shortened(&by.error))
    });
    let hot = hot_key.as_ref().map(|hot| {
        format!("hot key {} with {} waiting", hot.key.as_deref().unwrap_or("(hidden)"), hot.waiting)
    });
    let held = (*held_keys > 0).then(|| format!("{held_keys} held keys"));
    [
        format!("{topic}[{}]", partition.partition),
        state.to_string(),
        committed.to_string(),
        HumanCount(*lag).to_string(),
        time(flow.lag_seconds),
        rate(flow.arrivals_per_second),
        rate(flow.settled_per_second),
        catch_up(flow),
        Vec::from_iter([blocker, hot, held].into_iter().flatten()).join("; "),
    ]
}
