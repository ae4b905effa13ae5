//! `weirline-loadtest compare`

use std::collections::BTreeMap;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use weirline_cli::Exit;

use crate::Result;
use crate::report::{FORMAT_VERSION, RESULTS, rounded};
use crate::sweep::Cell;

const LARGEST_FILE: u64 = 16 << 20;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The first run's folder, or its results.json
    a: PathBuf,
    /// The second's
    b: PathBuf,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
struct Run {
    command: String,
    setup: BTreeMap<String, String>,
    #[serde(default)]
    cells: Vec<Cell>,
    #[serde(flatten)]
    rest: Value,
}

#[derive(Serialize)]
struct Difference {
    figure: String,
    a: Option<f64>,
    b: Option<f64>,
    /// Known only of a sweep's rates.
    within_noise: Option<bool>,
}

fn read(path: &Path) -> Result<Run> {
    let path = if path.is_dir() { path.join(RESULTS) } else { path.into() };
    let unusable =
        |why: &dyn std::fmt::Display| Exit::usage(format!("cannot use {}: {why}", path.display()));
    let file = std::fs::File::open(&path).map_err(|why| unusable(&why))?;
    let not_results =
        |why| unusable(&format!("it is not as a run wrote it, or is over 16 MiB ({why})"));
    let json: Value =
        serde_json::from_reader(BufReader::new(std::io::Read::take(file, LARGEST_FILE)))
            .map_err(not_results)?;
    match json["format"].as_u64().filter(|&format| format > FORMAT_VERSION.into()) {
        Some(later) => Err(unusable(&format!("its format {later} needs a later release"))),
        None => serde_json::from_value(json).map_err(not_results),
    }
}

/// The numbers of a settlement or a drill, each by its path.
fn numbers(path: &str, value: &Value) -> Vec<(String, f64)> {
    let within = |name: &str, inner| numbers(format!("{path} {name}").trim_start(), inner);
    let is_figure =
        |name: &str| !["format", "samples", "p999", "from_s", "to_s", "amounts"].contains(&name);
    match value {
        Value::Number(number) => {
            Vec::from_iter(number.as_f64().map(|number| (path.into(), number)))
        }
        Value::Object(all) => all
            .iter()
            .filter(|(name, _)| is_figure(name))
            .flat_map(|(name, inner)| within(name, inner))
            .collect(),
        Value::Array(all) => all
            .iter()
            .filter_map(|phase| Some(numbers(phase["fault"].as_str()?, phase)))
            .flatten()
            .collect(),
        _ => Vec::new(),
    }
}

impl Run {
    fn figures(&self) -> Vec<(String, f64, Option<&Cell>)> {
        if self.cells.is_empty() {
            return numbers("", &self.rest)
                .into_iter()
                .map(|(name, number)| (name, number, None))
                .collect();
        }
        let name = |cell: &Cell, figure| {
            format!("batch {}, concurrency {}: {figure}", cell.batch, cell.concurrency)
        };
        let rates =
            self.cells.iter().map(|cell| (name(cell, "records/s"), cell.records_per_s, Some(cell)));
        rates
            .chain(
                self.cells
                    .iter()
                    .filter_map(|cell| Some((name(cell, "p99 in ms"), cell.latency_ms?.p99, None))),
            )
            .collect()
    }
}

pub(crate) fn run(options: &Options) -> Result {
    let (a, b) = (read(&options.a)?, read(&options.b)?);
    if a.command != b.command {
        return Err(Exit::usage(format!(
            "one run is a {}, and the other a {}",
            a.command, b.command
        )));
    }
    let (mut differences, mut others) = (Vec::new(), b.figures());
    for (figure, number, cell) in a.figures() {
        let other =
            others.iter().position(|(name, ..)| *name == figure).map(|at| others.remove(at));
        let within_noise =
            cell.zip(other.as_ref().and_then(|other| other.2)).map(|(a, b)| a.is_level_with(b));
        differences.push(Difference {
            figure,
            a: Some(number),
            b: other.map(|other| other.1),
            within_noise,
        });
    }
    differences.extend(others.into_iter().map(|(figure, b, _)| Difference {
        figure,
        a: None,
        b: Some(b),
        within_noise: None,
    }));
    let changed = a.setup.iter().filter_map(|(name, was)| {
        Some([name, was, b.setup.get(name).filter(|now| *now != was)?].map(String::clone))
    });
    let changed = Vec::from_iter(changed);
    if options.json {
        return Ok(weirline_cli::print(&format!(
            "{:#}",
            serde_json::json!({ "setup": changed, "figures": differences })
        ))?);
    }
    let row = |Difference { figure, a, b, within_noise }: Difference| {
        let change = a
            .zip(b)
            .filter(|&(a, _)| a != 0.0)
            .map(|(a, b)| format!("{:+.1}%", (b / a - 1.0) * 100.0));
        let [a, b] = [a, b].map(|number| {
            number.map_or(
                "-".into(),
                |it| if it.fract() == 0.0 { it.to_string() } else { rounded(it) },
            )
        });
        [
            figure,
            a,
            b,
            change.unwrap_or_default(),
            if within_noise == Some(true) { "less than the noise" } else { "" }.into(),
        ]
    };
    let setup = (!changed.is_empty())
        .then(|| weirline_cli::table(["what differs", "A", "B"], changed) + "\n\n");
    let is_telling = |it: &Difference| it.a != Some(0.0) || it.b != Some(0.0);
    let figures = weirline_cli::table(
        ["figure", ">A", ">B", ">change", ""],
        differences.into_iter().filter(is_telling).map(row),
    );
    Ok(weirline_cli::print(&(setup.unwrap_or_default() + &figures))?)
}
