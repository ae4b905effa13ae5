//! The report's plots, in SVG.

use plotters::coord::Shift;
use plotters::coord::ranged1d::ValueFormatter;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Block, rounded};

const WIDTH: u32 = 900;
const INK: RGBColor = RGBColor(28, 39, 51);
const GRID: RGBColor = RGBColor(226, 231, 236);
const FAULT: RGBColor = RGBColor(180, 35, 24);
const SERIES: [RGBColor; 6] = [
    RGBColor(15, 118, 110),
    RGBColor(217, 119, 6),
    RGBColor(67, 56, 202),
    RGBColor(190, 24, 93),
    RGBColor(77, 124, 15),
    RGBColor(86, 99, 115),
];

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

pub(crate) struct Series {
    pub(crate) name: String,
    pub(crate) points: Vec<(f64, f64)>,
    /// One for each point, or none.
    pub(crate) labels: Vec<String>,
}

/// A fault, in seconds from the start. One that takes no time is a line.
pub(crate) struct Mark {
    pub(crate) name: &'static str,
    pub(crate) from: f64,
    pub(crate) to: f64,
}

fn svg(height: u32, draw: impl FnOnce(&DrawingArea<SVGBackend<'_>, Shift>) -> Drawn) -> Block {
    let mut text = String::new();
    draw(&SVGBackend::with_string(&mut text, (WIDTH, height)).into_drawing_area())
        .expect("a string takes all");
    Block::Plot(text)
}

fn font(size: u32, colour: RGBColor, across: HPos, down: VPos) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&colour).pos(Pos::new(across, down))
}

fn plain(number: &f64) -> String {
    let text = rounded(*number);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

/// On a logarithmic axis, more labels than 1, 2 and 5 would run into each other.
fn sparse(number: &f64) -> String {
    let is_kept = format!("{number:.0e}").starts_with(['1', '2', '5']);
    if is_kept { plain(number) } else { String::new() }
}

/// Rows of batch sizes and columns of concurrencies. `cell` gives a rate, and a line to go under it.
pub(crate) fn heat_map(
    batches: &[u32],
    concurrencies: &[u32],
    cell: impl Fn(u32, u32) -> (f64, String),
    chosen: Option<(u32, u32)>,
) -> Block {
    let rates =
        batches.iter().flat_map(|&batch| concurrencies.iter().map(move |&calls| (batch, calls)));
    let (least, most) = bounds(rates.map(|(batch, calls)| cell(batch, calls).0.max(1.0).ln()));
    let (left, top, height) = (110, 30, 64);
    let width = (WIDTH as i32 - left - 2) / concurrencies.len() as i32;
    svg(top as u32 + 2 + (height as usize * batches.len()) as u32, |area| {
        let centred = |size, colour| font(size, colour, HPos::Center, VPos::Center);
        for (calls, x) in concurrencies.iter().zip((left..).step_by(width as usize)) {
            let name = if width > 140 { "concurrency " } else { "× " };
            area.draw_text(&format!("{name}{calls}"), &centred(17, INK), (x + width / 2, top / 2))?;
            for (batch, y) in batches.iter().zip((top..).step_by(height as usize)) {
                if x == left {
                    area.draw_text(
                        &format!("batch {batch}"),
                        &font(17, INK, HPos::Right, VPos::Center),
                        (left - 12, y + height / 2),
                    )?;
                }
                let (rate, remark) = cell(*batch, *calls);
                let heat = (rate.max(1.0).ln() - least) / (most - least).max(f64::EPSILON);
                let (corners, ink) = (
                    [(x + 2, y + 2), (x + width - 2, y + height - 2)],
                    if heat > 0.68 { WHITE } else { INK },
                );
                if chosen == Some((*batch, *calls)) {
                    let frame = [(x - 2, y - 2), (x + width + 2, y + height + 2)];
                    area.draw(&Rectangle::new(frame, SERIES[1].filled()))?;
                    area.draw(&Rectangle::new(corners, WHITE.filled()))?;
                }
                area.draw(&Rectangle::new(corners, SERIES[0].mix(0.08 + 0.92 * heat).filled()))?;
                area.draw_text(
                    &rounded(rate),
                    &centred(if width > 90 { 23 } else { 15 }, ink),
                    (x + width / 2, y + 24),
                )?;
                area.draw_text(
                    if width > 140 { &remark } else { "" },
                    &centred(15, ink),
                    (x + width / 2, y + 46),
                )?;
            }
        }
        Ok(())
    })
}

fn bounds(all: impl Iterator<Item = f64>) -> (f64, f64) {
    all.fold((f64::MAX, f64::MIN), |(least, most), it| (least.min(it), most.max(it)))
}

/// Rates against times, both on logarithmic axes.
pub(crate) fn scatter(series: &[Series], times: &str) -> Block {
    let points = || series.iter().flat_map(|series| &series.points);
    let range = |(least, most): (f64, f64), room: f64| {
        (least.clamp(1e-3, 1e9) / room..most.max(1e-3) * room).log_scale()
    };
    let (across, up) =
        (range(bounds(points().map(|it| it.0)), 2.5), range(bounds(points().map(|it| it.1)), 1.6));
    svg(400, |area| draw(area, (across, up), sparse, ["records a second", times], series, &[]))
}

pub(crate) fn lag(series: &[Series], marks: &[Mark]) -> Block {
    let points = || series.iter().flat_map(|series| &series.points);
    let (end, peak) = (bounds(points().map(|it| it.0)).1, bounds(points().map(|it| it.1)).1);
    let axes = (0.0..end.max(1.0), 0.0..peak.max(10.0) * 1.2);
    svg(360, |area| draw(area, axes, plain, ["seconds", "records waiting"], series, marks))
}

fn draw<A>(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    axes: (A, A),
    label: fn(&f64) -> String,
    names: [&str; 2],
    all: &[Series],
    marks: &[Mark],
) -> Drawn
where
    A: plotters::coord::ranged1d::AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    let mut builder = ChartBuilder::on(area);
    builder.margin(12).margin_top(34).x_label_area_size(44).y_label_area_size(78);
    let mut chart = builder.build_cartesian_2d(axes.0, axes.1)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(GRID)
        .axis_style(GRID)
        .label_style(("sans-serif", 15).into_font().color(&SERIES[5]))
        .x_label_formatter(&label)
        .y_label_formatter(&label)
        .x_desc(names[0])
        .y_desc(names[1])
        .draw()?;
    let top = chart.y_range().end;
    for (Mark { name, from, to }, row) in marks.iter().zip([0, 16].into_iter().cycle()) {
        chart
            .draw_series([Rectangle::new([(*from, 0.0), (*to, top)], FAULT.mix(0.08).filled())])?;
        chart.draw_series([PathElement::new([(*from, 0.0), (*from, top)], FAULT.mix(0.6))])?;
        let is_at_the_edge = *from > chart.x_range().end * 0.88;
        let (gap, across) = if is_at_the_edge { (-4, HPos::Right) } else { (4, HPos::Left) };
        let label = Text::new(*name, (gap, 4 + row), font(15, FAULT, across, VPos::Top));
        chart.draw_series([EmptyElement::at((*from, top)) + label])?;
    }
    let mut legend_at = 90;
    for (Series { name, points, labels }, colour) in all.iter().zip(SERIES.into_iter().cycle()) {
        chart.draw_series(LineSeries::new(points.iter().copied(), colour.stroke_width(2)))?;
        chart.draw_series(points.iter().zip(labels).map(|(point, label)| {
            let label =
                Text::new(label.clone(), (0, -8), font(15, colour, HPos::Center, VPos::Bottom));
            EmptyElement::at(*point) + Circle::new((0, 0), 5, colour.filled()) + label
        }))?;
        area.draw(&Rectangle::new([(legend_at, 10), (legend_at + 16, 14)], colour.filled()))?;
        area.draw_text(name, &font(16, INK, HPos::Left, VPos::Center), (legend_at + 22, 12))?;
        legend_at += 44 + 7 * name.len() as i32;
    }
    Ok(())
}
