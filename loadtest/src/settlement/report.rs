//! What a settlement window tells its reader.

use super::{Figures, Outcome};
use crate::report::plots::{self, Mark, Series};
use crate::report::{Block, Report, Section, count, time};

pub(super) fn of(figures: &Figures) -> Report {
    let Figures { engine, serial, audit, api_hung_s: [from, to], .. } = figures;
    let has_passed =
        engine.check.is_safe() && engine.rebalances + engine.unsettled == 0 && audit.is_clean();
    let verdict = match has_passed {
        true => format!(
            "Weirline took {} payments through the incident with no rebalance, no loss and a clean audit, at a p99 of {}.",
            count(figures.records as usize),
            time(engine.latency_ms.p99)
        ),
        false => format!(
            "Weirline did not hold: {} rebalances, {} records unsettled, an audit that is {}, and {}.",
            engine.rebalances,
            count(engine.unsettled),
            if audit.is_clean() { "clean" } else { "not clean" },
            engine.check
        ),
    };
    let beside = serial.iter().map(|serial| {
        format!(
            " The serial consumer rebalanced {} times, and its p99 was {}.",
            serial.rebalances,
            time(serial.latency_ms.p99)
        )
    });
    let series = |name: &str, outcome: &Outcome| Series {
        name: name.into(),
        points: outcome.lag.clone(),
        labels: Vec::new(),
    };
    let both = Vec::from_iter(
        [series("Weirline", engine)]
            .into_iter()
            .chain(serial.iter().map(|it| series("serial consumer", it))),
    );
    let hang = || Mark { name: "the partner API hangs", from: *from, to: *to };
    let rebalances = |it: &Outcome| {
        Vec::from_iter(it.rebalanced_at.iter().map(|&at| Mark { name: "", from: at, to: at }))
    };
    let marks = |it: &Outcome| Vec::from_iter([hang()].into_iter().chain(rebalances(it)));
    let story = format!(
        "One partner's {} payments have an ambiguous timestamp. The serial consumer asks that partner's API about each, and so misses \
         its max.poll.interval.ms of {:.0} s. Each further red line is one of its rebalances.",
        count(figures.bad_records),
        figures.max_poll_interval_s
    );
    let sections = [
        serial
            .as_ref()
            .map(|serial| Section::new("Lag over time", story, plots::lag(&both, &marks(serial)))),
        Some(Section::new(
            "Weirline's lag alone",
            "It decides by its rules, and reads the API in the background.",
            plots::lag(&both[..1], &marks(engine)),
        )),
        Some(side_by_side(figures)),
        Some(books(figures)),
    ];
    let verdict = verdict + &String::from_iter(beside);
    Report {
        command: "settlement",
        verdict,
        has_passed,
        sections: sections.into_iter().flatten().collect(),
    }
}

fn side_by_side(figures: &Figures) -> Section {
    let row = |name: &str, figure: fn(&Outcome) -> String, bare: Option<f64>| {
        let others = [figures.serial.as_ref().map(figure), bare.map(time)]
            .map(|it| it.unwrap_or("-".into()));
        [[name.into(), figure(&figures.engine)], others].concat()
    };
    let own = |name: &str, figure| vec![name.into(), time(figure), "-".into(), "-".into()];
    let bare = figures.bare_client_ms;
    let rows = vec![
        row("Rebalances", |it| count(it.rebalances), None),
        row("Most records waiting", |it| count(it.peak_lag as usize), None),
        row("Until applied, p50", |it| time(it.latency_ms.p50), None),
        row("Until applied, p99", |it| time(it.latency_ms.p99), None),
        row("Until applied, longest", |it| time(it.latency_ms.max), None),
        row("Until its call begins, p50", |it| time(it.to_the_call_ms.p50), Some(bare.p50)),
        row("Until its call begins, p99", |it| time(it.to_the_call_ms.p99), Some(bare.p99)),
        row("Until a bad record is set aside, p99", |it| time(it.isolation_ms.p99), None),
        own("From taking it to deciding so, p99", figures.decision_ms.p99),
        own("From taking it to its dead letter, p99", figures.dead_letter_ms.p99),
        row("Unsettled at the end", |it| count(it.unsettled), None),
        row("Lost", |it| count(it.check.lost), None),
        row("Out of order", |it| count(it.check.out_of_order), None),
        row("Repeated", |it| count(it.check.repeated), None),
    ];
    let caption = "Each group has three members. Times count from when a record was meant to be sent. The serial consumer's sink is \
                   modelled, at 1 ms a payment. The bare client only reads.";
    Section::new(
        "Side by side",
        caption,
        Block::Table { header: vec!["", ">Weirline", ">serial consumer", ">bare client"], rows },
    )
}

fn books(Figures { audit, .. }: &Figures) -> Section {
    let always = ["source", "applied", "pending", "missing", "doubled", "table"];
    let lines =
        audit.lines().into_iter().filter(|(name, line)| line.count > 0 || always.contains(name));
    let rows = lines
        .map(|(name, line)| {
            vec![name.replace('_', " "), count(line.count as usize), audit.amount(line)]
        })
        .collect();
    let caption =
        "The topic against the table and the dead letters. Pending payments wait for review.";
    Section::new("Audit", caption, Block::Table { header: vec!["audit", ">count", ">cents"], rows })
}
