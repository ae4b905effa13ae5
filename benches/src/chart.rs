//! The README's chart.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, ensure};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::compare::Workload;
use crate::contestants::*;
use crate::results::Results;

const OURS: RGBColor = RGBColor(15, 118, 110);
const THEIRS: RGBColor = RGBColor(160, 171, 184);
const INK: RGBColor = RGBColor(28, 39, 51);
const LINE: i32 = 26;
const BARS: std::ops::Range<i32> = 250..690;

/// Each with its name in the chart.
type Bars = &'static [(Contestant, &'static str)];

const PANELS: [(Workload, &str, Bars); 3] = [
    (
        Workload::Drain,
        "A handler that returns at once",
        &[
            (WEIRLINE, "Weirline"),
            (PARALLEL, "Parallel Consumer"),
            (SPRING, "Spring Kafka, no key concurrency"),
        ],
    ),
    (
        Workload::Wide,
        "10 ms a record, 10,000 at once",
        &[(WEIRLINE, "Weirline"), (PARALLEL, "Parallel Consumer")],
    ),
    (
        Workload::Postgres,
        "Into PostgreSQL",
        &[(BINARY, "Weirline, validated, exactly once"), (SPRING, "Spring Kafka, at least once")],
    ),
];

pub(crate) fn draw(path: &Path, all: &BTreeMap<Workload, Results>) -> anyhow::Result<()> {
    let (mut svg, mut y) = (String::new(), 0);
    let area = SVGBackend::with_string(&mut svg, (800, 340)).into_drawing_area();
    let font = |style, across| {
        ("sans-serif", 17, style).into_font().color(&INK).pos(Pos::new(across, VPos::Center))
    };
    area.fill(&WHITE)?;
    for (workload, title, contestants) in PANELS {
        let results =
            all.get(&workload).with_context(|| format!("the chart needs {workload:?}"))?;
        let rate = |contestant| results.median(contestant, "records_per_s");
        let top = contestants.iter().map(|&(contestant, _)| rate(contestant)).fold(0.0, f64::max);
        y += LINE;
        area.draw_text(
            &format!("{title}: records a second"),
            &font(FontStyle::Bold, HPos::Left),
            (BARS.start, y),
        )?;
        for (place, &(contestant, name)) in contestants.iter().enumerate() {
            ensure!(rate(contestant).is_finite(), "the chart needs the peers");
            y += LINE;
            let end = BARS.start + (rate(contestant) / top * BARS.len() as f64) as i32;
            let colour = if place == 0 { OURS } else { THEIRS };
            area.draw(&Rectangle::new([(BARS.start, y - 10), (end, y + 10)], colour.filled()))?;
            area.draw_text(name, &font(FontStyle::Normal, HPos::Right), (BARS.start - 10, y))?;
            let unit = 10f64.powi(rate(contestant).log10() as i32 - 2);
            let shown = indicatif::HumanCount(((rate(contestant) / unit).round() * unit) as u64);
            area.draw_text(&shown.to_string(), &font(FontStyle::Normal, HPos::Left), (end + 8, y))?;
        }
        y += LINE * 3 / 4;
    }
    drop(area);
    Ok(std::fs::write(path, svg)?)
}
