//! The report as one page, with no script and nothing fetched.

use jiff::Timestamp;
use maud::{DOCTYPE, Html, html};

use super::{Block, Report};

pub(super) fn page(
    report: &Report,
    setup: &[(&str, String)],
    notes: &[String],
    at: Timestamp,
) -> String {
    let title = format!("Weirline load test: {}", report.command);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (Html::from_already_escaped_const(include_str!("style.css"))) }
            }
            body {
                header {
                    h1 { (title) }
                    time { (at.strftime("%Y-%m-%d %H:%M UTC")) }
                }
                p.verdict.failed[!report.has_passed] { (report.verdict) }
                @for section in &report.sections {
                    section {
                        h2 { (section.title) }
                        p.caption { (section.caption) }
                        (block(&section.block))
                    }
                }
                section {
                    h2 { "What was run" }
                    dl { @for (name, value) in setup { dt { (name) } dd { (value) } } }
                    ul { @for note in notes { li { (note) } } }
                }
            }
        }
    };
    page.into_string()
}

fn block(block: &Block) -> Html {
    match block {
        Block::Config(lines) => html! { pre { (lines) } },
        Block::Plot(svg) => html! { figure { (Html::from_already_escaped(svg.clone())) } },
        Block::Table { header, rows } => html! {
            figure {
                table {
                    tr { @for name in header { th.number[name.starts_with('>')] { (name.trim_start_matches('>')) } } }
                    @for row in rows {
                        tr { @for (cell, name) in row.iter().zip(header) { td.number[name.starts_with('>')] { (cell) } } }
                    }
                }
            }
        },
    }
}
