//! What the passes of one workload gave.

use std::collections::BTreeMap;

use comfy_table::{Table, presets};
use serde_json::Value;

use crate::contestants::Contestant;

const FIGURES: &[&str] = &[
    "decide_p99_us",
    "records_per_s",
    "cpu_ns_per_record",
    "p50_ms",
    "p99_ms",
    "cpu_percent",
    "mean_wait_ms",
    "peak_rss_mib",
    "hot_key_busy",
    "cold_keys_done_ms",
    "dead_letters_per_s",
    "instructions_per_record",
    "intake_per_s",
    "replay_per_s",
    "slowest_page_ms",
    "slowest_list_ms",
];

/// Each contestant's results, round by round.
#[derive(Default)]
pub(crate) struct Results(pub(crate) BTreeMap<&'static str, Vec<Value>>);

impl Results {
    fn sorted(&self, contestant: &str, figure: &str) -> Vec<f64> {
        let rounds = self.0.get(contestant).into_iter().flatten();
        let mut values: Vec<_> = rounds.filter_map(|result| result[figure].as_f64()).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    /// Not a number if the contestant did not run.
    pub(crate) fn median(&self, contestant: Contestant, figure: &str) -> f64 {
        let values = self.sorted(contestant.0, figure);
        values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
    }

    pub(crate) fn table(&self) -> Table {
        let is_measured =
            |figure: &&str| self.0.keys().any(|name| !self.sorted(name, figure).is_empty());
        let figures: Vec<_> = FIGURES.iter().copied().filter(is_measured).collect();
        let mut table = Table::new();
        table
            .load_style(presets::ASCII_MARKDOWN)
            .set_header([&["median (least to most)"], &figures[..]].concat());
        for name in self.0.keys() {
            let cell = |figure: &&str| match &self.sorted(name, figure)[..] {
                [] => String::new(),
                [only] => only.to_string(),
                all @ [least, .., most] => format!("{} ({least} to {most})", all[all.len() / 2]),
            };
            table.add_row(std::iter::once(name.to_string()).chain(figures.iter().map(cell)));
        }
        table
    }
}
