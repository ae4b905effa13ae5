//! The demo's payments, and the handler that books them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde::Deserialize;
use weirline::{Failure, Record};
use weirline_testkit::{Checker, Place};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trouble {
    CutShort,
    AmbiguousDate,
    Crash,
    Hang,
}

pub(super) fn payment(id: u64, trouble: Option<Trouble>) -> String {
    let is = |kind| trouble == Some(kind);
    let mut json = serde_json::json!({
        "id": id,
        "cents": 100 + id * 37 % 50_000,
        "instalments": if is(Trouble::Crash) { 0 } else { 1 },
        "partner": if is(Trouble::Hang) { "slow-bank" } else { "house-bank" },
        "occurred_at": if is(Trouble::AmbiguousDate) { "03/04/2026" } else { "2026-04-03T09:30:00Z" },
    })
    .to_string();
    json.truncate(if is(Trouble::CutShort) { 20 } else { json.len() });
    json
}

#[derive(Deserialize)]
struct Payment {
    cents: u64,
    instalments: u64,
    partner: String,
    occurred_at: String,
}

#[derive(Clone)]
pub(super) struct Ledger {
    checker: Checker,
    down: Arc<AtomicBool>,
}

impl Ledger {
    pub(super) fn new(checker: Checker) -> Self {
        // The crash that the demo stages shows in its dead letter.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if panic.location().is_none_or(|at| at.file() != file!()) {
                report(panic);
            }
        }));
        Self { checker, down: Arc::default() }
    }

    pub(super) fn set_down(&self, down: bool) {
        self.down.store(down, Relaxed);
    }

    pub(super) async fn book(self, record: Record) -> Result<(), Failure> {
        let call =
            self.checker.begin([Place::new(record.topic(), record.partition(), record.offset())]);
        let payment: Payment = record.json()?;
        if payment.occurred_at.parse::<jiff::Timestamp>().is_err() {
            return Err(
                Failure::reject("occurred_at is not one instant").class("AmbiguousTimestamp")
            );
        }
        std::hint::black_box(payment.cents / payment.instalments);
        if payment.partner == "slow-bank" {
            std::future::pending::<()>().await;
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
        if self.down.load(Relaxed) {
            return Err(Failure::unavailable("the ledger refuses connections"));
        }
        call.applied();
        Ok(())
    }
}
