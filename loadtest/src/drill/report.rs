//! What a drill tells its reader.

use super::{Fault, Figures, Phase};
use crate::report::plots::{self, Mark, Series};
use crate::report::{Block, Report, Section, count, rounded, time};

pub(super) fn of(figures: &Figures) -> Report {
    let Figures { phases, check, audit, .. } = figures;
    let faults = || phases.iter().filter(|phase| phase.fault != Fault::None);
    let recovery = |phase: &&Phase| phase.recovery_s.unwrap_or(f64::INFINITY);
    let slowest = faults().max_by(|a, b| recovery(a).total_cmp(&recovery(b)));
    let has_passed = check.is_safe()
        && faults().all(|it| it.recovery_s.is_some())
        && audit.iter().all(|it| it.is_clean());
    let books = audit.iter().map(|it| {
        format!(
            " The table has {} rows missing and {} doubled.",
            count(it.missing.count as usize),
            count(it.doubled.count as usize)
        )
    });
    let recovered = slowest.iter().map(|phase| match phase.recovery_s {
        Some(seconds) => {
            format!(" The slowest recovery took {seconds:.1} s, after the {}.", phase.fault.name())
        }
        None => format!(" It did not recover from the {}.", phase.fault.name()),
    });
    let outcome = if has_passed { "passed" } else { "failed" };
    let verdict = format!("The config {outcome} the drill: {check}.")
        + &String::from_iter(books.chain(recovered));

    let marks = Vec::from_iter(faults().map(|it| Mark {
        name: it.fault.name(),
        from: it.from_s,
        to: it.to_s,
    }));
    let lag = Series {
        name: "Weirline, two members".into(),
        points: figures.lag.clone(),
        labels: Vec::new(),
    };
    let row = |phase: &Phase| {
        vec![
            phase.fault.name().into(),
            format!("{:.1} s", phase.to_s - phase.from_s),
            phase.recovery_s.map_or("never".into(), |seconds| format!("{seconds:.1} s")),
            time(phase.latency_ms.p99),
            time(phase.latency_ms.max),
            count(phase.repeated),
            count(phase.dead_letters),
            count(phase.good_dead_letters),
        ]
    };
    let header = vec![
        "fault",
        ">lasted",
        ">recovery",
        ">p99",
        ">longest wait",
        ">repeated",
        ">dead letters",
        ">not poison",
    ];
    let caption = format!(
        "Recovery counts from a fault's end until no record takes over {}. After SIGKILL the group first waits for \
         session.timeout.ms. A repeat is a record given to the sink again, which an SQL sink's ledger passes over.",
        time(figures.late_after_s * 1e3)
    );
    let story = format!(
        "{} records arrive a second throughout. The slow sink takes a second longer for each call.",
        rounded(figures.rate)
    );
    let sections = vec![
        Section::new("Lag over time", story, plots::lag(&[lag], &marks)),
        Section::new(
            "Each fault",
            caption,
            Block::Table { header, rows: phases.iter().map(row).collect() },
        ),
    ];
    Report { command: "drill", verdict, has_passed, sections }
}
