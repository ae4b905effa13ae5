//! Which cell to take, and which figures not to trust.

use super::Cell;
use super::capacity::Limit;

impl Cell {
    /// Whether their capacities differ by less than the noise.
    pub(crate) fn is_level_with(&self, other: &Self) -> bool {
        let noise = (self.noise * self.records_per_s).hypot(other.noise * other.records_per_s);
        (self.records_per_s - other.records_per_s).abs() <= noise
    }

    pub(super) fn name(&self) -> String {
        format!("{} × {}", self.batch, self.concurrency)
    }
}

pub(super) fn fastest(cells: &[Cell]) -> &Cell {
    cells
        .iter()
        .max_by(|a, b| a.records_per_s.total_cmp(&b.records_per_s))
        .expect("a grid has a cell")
}

/// The one with the fewest calls in flight, and then the smallest batch, that meets the needs.
/// With no rate, the need is to be as fast as any.
pub(super) fn cheapest(cells: &[Cell], rate: Option<f64>, p99_ms: Option<f64>) -> Option<&Cell> {
    let will_do = |cell: &&Cell| match rate {
        None => cell.is_level_with(fastest(cells)),
        Some(rate) => {
            let is_quick =
                cell.latency_ms.is_some_and(|latency| p99_ms.is_none_or(|p99| latency.p99 <= p99));
            is_quick && cell.records_per_s * (1.0 - cell.noise) > rate
        }
    };
    cells.iter().filter(will_do).min_by_key(|cell| (cell.concurrency, cell.batch))
}

pub(super) fn caveats(cells: &[Cell]) -> Vec<String> {
    let names = |cells: Vec<&Cell>| Vec::from_iter(cells.into_iter().map(Cell::name)).join(", ");
    let mut caveats = Vec::new();
    for (limit, why) in [
        (
            Limit::Backlog,
            "the backlog ran out within half a second; use a larger --backlog, on real brokers",
        ),
        (Limit::Tool, "it took much of the CPU; use real brokers, on another machine"),
    ] {
        let which = names(cells.iter().filter(|cell| cell.limited_by == limit).collect());
        caveats.extend((!which.is_empty()).then(|| {
            format!("The tool was itself the bottleneck at batch × concurrency {which}: {why}.")
        }));
    }
    let mut by_rate = Vec::from_iter(cells);
    by_rate.sort_by(|a, b| b.records_per_s.total_cmp(&a.records_per_s));
    while let Some(&first) = by_rate.first() {
        let level = by_rate.iter().take_while(|cell| cell.is_level_with(first)).count().max(1);
        let which = names(by_rate.drain(..level).collect());
        caveats.extend((level > 1).then(|| {
            format!("At batch × concurrency {which}, the rates differ by less than the noise.")
        }));
    }
    caveats
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::Percentiles;

    fn cell(batch: u32, concurrency: u32, records_per_s: f64, p99: f64) -> Cell {
        Cell {
            batch,
            concurrency,
            records_per_s,
            noise: 0.05,
            limited_by: Limit::Sink,
            share_of_model: None,
            mean_batch: 0.0,
            call_ms: Percentiles::default(),
            latency_ms: Some(Percentiles { p99, ..Percentiles::default() }),
            lag: Vec::new(),
            cpu_us_per_record: 0.0,
            cpu_cores: 0.0,
            memory_mib: None,
            dead_letters: 0,
            check: Default::default(),
        }
    }

    #[test]
    fn the_cheapest_cell_that_meets_the_needs_is_chosen_and_ties_are_named() {
        let cells = [
            cell(1, 16, 1600.0, 12.0),
            cell(50, 1, 5000.0, 130.0),
            cell(50, 16, 78e3, 11.0),
            cell(500, 16, 80e3, 11.0),
        ];
        let chosen = |rate, p99| cheapest(&cells, rate, p99).map_or("none".into(), Cell::name);
        let needs = [
            (None, None),
            (Some(1e3), None),
            (Some(1e3), Some(20.0)),
            (Some(1590.0), Some(20.0)),
            (Some(1e3), Some(5.0)),
        ];
        assert_eq!(
            needs.map(|(rate, p99)| chosen(rate, p99)),
            ["50 × 16", "50 × 1", "1 × 16", "50 × 16", "none"]
        );
        assert_eq!(
            caveats(&cells),
            ["At batch × concurrency 500 × 16, 50 × 16, the rates differ by less than the noise."]
        );
    }
}
