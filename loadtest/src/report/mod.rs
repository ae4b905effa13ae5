//! A run's outcome, for the terminal, as `results.json` and as `report.html`.

mod html;
pub(crate) mod plots;

use std::path::PathBuf;

use indicatif::HumanCount;
use serde::Serialize;
use weirline_cli::Exit;

use crate::Result;
use crate::lab::Lab;

pub(crate) const FORMAT_VERSION: u32 = 1;
pub(crate) const RESULTS: &str = "results.json";

#[derive(clap::Args)]
pub(crate) struct Output {
    /// The folder for results.json and report.html
    #[arg(long, value_name = "DIR", default_value = "weirline-load")]
    out: PathBuf,
    /// Print the results as JSON instead of tables
    #[arg(long)]
    json: bool,
}

pub(crate) enum Block {
    /// A column whose name starts with `>` is aligned to the right.
    Table {
        header: Vec<&'static str>,
        rows: Vec<Vec<String>>,
    },
    Config(String),
    /// In SVG, which the terminal leaves out.
    Plot(String),
}

pub(crate) struct Section {
    pub(crate) title: &'static str,
    pub(crate) caption: String,
    pub(crate) block: Block,
}

impl Section {
    pub(crate) fn new(title: &'static str, caption: impl Into<String>, block: Block) -> Self {
        Self { title, caption: caption.into(), block }
    }
}

pub(crate) struct Report {
    pub(crate) command: &'static str,
    /// The answer, in a sentence or two.
    pub(crate) verdict: String,
    pub(crate) has_passed: bool,
    pub(crate) sections: Vec<Section>,
}

#[derive(Serialize)]
struct Results<'a, T> {
    format: u32,
    command: &'a str,
    finished_at: String,
    passed: bool,
    verdict: &'a str,
    setup: serde_json::Map<String, serde_json::Value>,
    notes: &'a [String],
    #[serde(flatten)]
    figures: T,
}

impl Output {
    /// So that a folder which cannot be written is found before the run.
    pub(crate) fn prepare(&self) -> Result {
        let writable =
            std::fs::create_dir_all(&self.out).and_then(|()| tempfile::tempfile_in(&self.out));
        writable
            .map(drop)
            .map_err(|why| Exit::usage(format!("cannot write to {}: {why}", self.out.display())))
    }

    pub(crate) fn publish(&self, lab: &Lab, report: &Report, figures: impl Serialize) -> Result {
        lab.progress.finish_and_clear();
        let (notes, now) = (lab.notes.borrow(), jiff::Timestamp::now());
        let results = Results {
            format: FORMAT_VERSION,
            command: report.command,
            finished_at: format!("{now:.0}"),
            passed: report.has_passed,
            verdict: &report.verdict,
            setup: lab
                .setup
                .iter()
                .map(|(name, value)| (name.to_lowercase(), value.as_str().into()))
                .collect(),
            notes: &notes,
            figures,
        };
        let (json, page) = (
            serde_json::to_string_pretty(&results).map_err(Exit::failed)?,
            self.out.join("report.html"),
        );
        std::fs::write(self.out.join(RESULTS), &json)?;
        std::fs::write(&page, html::page(report, &lab.setup, &notes, now))?;
        weirline_cli::print(&if self.json { json } else { report.text() })?;
        eprintln!("\nThe report is {}", page.display());
        report.has_passed.ok_or_else(|| Exit::check_failed(&report.verdict))
    }
}

impl Report {
    fn text(&self) -> String {
        let text_of = |section: &Section| match &section.block {
            Block::Table { header, rows } => {
                Some(weirline_cli::table(header, rows.iter().cloned()))
            }
            _ => None,
        };
        let config = self.sections.iter().filter_map(|section| match &section.block {
            Block::Config(lines) => Some(lines.clone()),
            _ => None,
        });
        let parts =
            self.sections.iter().filter_map(text_of).chain([self.verdict.clone()]).chain(config);
        parts.map(|part| format!("\n{part}\n")).collect()
    }
}

/// To three digits, as no more of them would repeat.
pub(crate) fn rounded(number: f64) -> String {
    let digits = number.abs().log10().floor() as i32 + 1;
    match digits {
        _ if number == 0.0 => "0".into(),
        ..3 => format!("{number:.*}", (3 - digits).min(3) as usize),
        _ => {
            let unit = 10f64.powi(digits - 3);
            HumanCount(((number / unit).round() * unit) as u64).to_string()
        }
    }
}

pub(crate) fn count(count: usize) -> String {
    HumanCount(count as u64).to_string()
}

pub(crate) fn time(milliseconds: f64) -> String {
    match milliseconds {
        ..0.1 => format!("{:.0} µs", milliseconds * 1e3),
        ..999.5 => format!("{} ms", rounded(milliseconds)),
        _ => format!("{} s", rounded(milliseconds / 1e3)),
    }
}
