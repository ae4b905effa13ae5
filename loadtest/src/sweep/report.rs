//! What a sweep tells its reader.

use super::{Cell, Figures, Options, advice};
use crate::history::Check;
use crate::report::plots::{self, Series};
use crate::report::{Block, Report, Section, rounded, time};

pub(super) fn of(options: &Options, figures: &Figures<'_>) -> Report {
    let Figures { rate, recommended, cells, .. } = *figures;
    let check: Check = cells.iter().map(|cell| cell.check.clone()).sum();
    let recommended = recommended.filter(|_| check.is_safe());
    let config = recommended.map(|cell| {
        let lines = format!(
            "[processing]\nconcurrency = {}\n\n[batch]\nmax_records = {}",
            cell.concurrency, cell.batch
        );
        Section::new(
            "Settings to paste",
            "The fewest calls in flight that will do, and then the smallest batch.",
            Block::Config(lines),
        )
    });
    let at = |batch, calls| {
        let cell = cells
            .iter()
            .find(|it| (it.batch, it.concurrency) == (batch, calls))
            .expect("the grid is whole");
        (cell.records_per_s, format!("limited by {}", cell.limited_by))
    };
    let chosen = recommended.map(|cell| (cell.batch, cell.concurrency));
    let heat_map = plots::heat_map(&options.batch, &options.concurrency, at, chosen);
    let lag = recommended.zip(rate).map(|(cell, rate)| {
        let series = Series {
            name: format!("batch × concurrency {}", cell.name()),
            points: cell.lag.clone(),
            labels: Vec::new(),
        };
        let caption = format!(
            "With those settings, at {} records a second. A line that stays level keeps up.",
            rounded(rate)
        );
        Section::new("Lag over time", caption, plots::lag(&[series], &[]))
    });
    let sections = [
        config,
        Some(Section::new(
            "Capacity",
            "Records a second, on a backlog. The recommended cell is framed.",
            heat_map,
        )),
        scatter(options, figures),
        lag,
        Some(table(figures, &check)),
    ];
    let verdict =
        if check.is_safe() { verdict(figures) } else { format!("The check failed: {check}.") };
    Report {
        command: "sweep",
        verdict,
        has_passed: check.is_safe(),
        sections: sections.into_iter().flatten().collect(),
    }
}

fn verdict(&Figures { rate, p99_ms, recommended, cells }: &Figures<'_>) -> String {
    let named = |cell: &Cell| format!("batch {} and concurrency {}", cell.batch, cell.concurrency);
    let fastest = advice::fastest(cells);
    let quickest = cells
        .iter()
        .filter_map(|cell| Some((cell, cell.latency_ms?.p99)))
        .min_by(|a, b| a.1.total_cmp(&b.1));
    let advice = match (recommended, rate) {
        (Some(cell), Some(rate)) => format!(
            "Use {}. At {} records a second its p99 is {}, and it can take {} times that rate.",
            named(cell),
            rounded(rate),
            time(cell.latency_ms.unwrap_or_default().p99),
            rounded(cell.records_per_s / rate)
        ),
        (Some(cell), None) => format!(
            "For the top rate, use {}: {} records a second. Give --rate and --p99 to find the cheapest that will do.",
            named(cell),
            rounded(cell.records_per_s)
        ),
        (None, _) => match quickest.zip(p99_ms).filter(|((_, found), needed)| found > needed) {
            Some(((cell, found), needed)) => format!(
                "No cell has a p99 of {} at that rate. The best is {}, with {}.",
                time(needed),
                time(found),
                named(cell)
            ),
            None => format!(
                "No cell is safely above that rate. The best is {} records a second, with {}, limited by {}.",
                rounded(fastest.records_per_s),
                named(fastest),
                fastest.limited_by
            ),
        },
    };
    format!("{advice} No record was lost or out of order.")
}

fn scatter(options: &Options, figures: &Figures<'_>) -> Option<Section> {
    let p99 = |cell: &Cell| {
        if figures.rate.is_some() {
            cell.latency_ms.map(|it| it.p99)
        } else {
            Some(cell.call_ms.p99)
        }
    };
    let series = |&batch: &u32| {
        let row = figures.cells.iter().filter(|cell| cell.batch == batch);
        let point = |cell: &Cell| {
            Some((
                (cell.records_per_s.max(0.001), p99(cell)?.max(0.001)),
                cell.concurrency.to_string(),
            ))
        };
        let (points, labels) = row.filter_map(point).unzip();
        Series { name: format!("batch {batch}"), points, labels }
    };
    let series =
        Vec::from_iter(options.batch.iter().map(series).filter(|it| !it.points.is_empty()));
    let of = figures.rate.map_or("of one call on the backlog".into(), |rate| {
        format!(
            "from send to applied at {} a second, for the cells that can take that",
            rounded(rate)
        )
    });
    let caption = format!(
        "Capacity, and the p99 {of}. Each point has its concurrency. Lower and to the right is better."
    );
    (!series.is_empty()).then(|| {
        Section::new("Throughput against p99", caption, plots::scatter(&series, "p99 in ms"))
    })
}

fn table(figures: &Figures<'_>, check: &Check) -> Section {
    let times = if figures.rate.is_some() { [">p50", ">p99"] } else { [">call p50", ">call p99"] };
    let header = [
        &[">batch", ">concurrency", ">records/s", ">noise", ">of model", "limited by"][..],
        &times,
        &[">cores", ">MiB"],
    ]
    .concat();
    let row = |cell: &Cell| {
        let times = if figures.rate.is_some() { cell.latency_ms } else { Some(cell.call_ms) };
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        vec![
            cell.batch.to_string(),
            cell.concurrency.to_string(),
            rounded(cell.records_per_s),
            format!("±{:.0}%", cell.noise * 100.0),
            or_dash(cell.share_of_model.map(|share| format!("{:.0}%", share * 100.0))),
            cell.limited_by.to_string(),
            or_dash(times.map(|it| time(it.p50))),
            or_dash(times.map(|it| time(it.p99))),
            format!("{:.2}", cell.cpu_cores),
            or_dash(cell.memory_mib.map(|mib| mib.to_string())),
        ]
    };
    let caption = format!(
        "The model allows batch × concurrency ÷ the time of a call. Cores and memory are the engine's, on the backlog. The check: {check}."
    );
    Section::new(
        "Every cell",
        caption,
        Block::Table { header, rows: figures.cells.iter().map(row).collect() },
    )
}
