//! The demo's payments, and the handler that books them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use tempfile::TempDir;
use weirline::{Failure, Record};
use weirline_rules::{
    Document, FieldRule, FieldType, Locator, PartnerSource, Partners, RuleError, Rules,
};
use weirline_sinks::SqliteLedger;
use weirline_sinks::rusqlite::{self, Connection, TransactionBehavior};
use weirline_testkit::{Checker, Place};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trouble {
    CutShort,
    AmbiguousDate,
    Crash,
    Hang,
    NegativeAmount,
}

impl Trouble {
    pub(super) fn is_incurable(self) -> bool {
        self != Self::AmbiguousDate
    }
}

/// The partner whose dates can be read in two ways, until its rules say how.
pub(super) const BAD_PARTNER: &str = "euro-pay";
pub(super) const ITS_RULES: &str =
    r#"occurred_at = { type = "timestamp", formats = ["%d/%m/%Y %H:%M"], zone = "Europe/Berlin" }"#;

pub(super) fn payment(id: u64, trouble: Option<Trouble>) -> String {
    let is = |kind| trouble == Some(kind);
    let mut json = serde_json::json!({
        "id": id,
        "cents": if is(Trouble::NegativeAmount) { -cents(id) } else { cents(id) },
        "instalments": if is(Trouble::Crash) { 0 } else { 1 },
        "partner": match trouble {
            Some(Trouble::Hang) => "slow-bank",
            Some(Trouble::AmbiguousDate) => BAD_PARTNER,
            Some(Trouble::NegativeAmount) => "card-net",
            _ => "house-bank",
        },
        "occurred_at": if is(Trouble::AmbiguousDate) { "03/04/2026 11:30" } else { "2026-04-03T09:30:00Z" },
    })
    .to_string();
    json.truncate(if is(Trouble::CutShort) { 20 } else { json.len() });
    json
}

pub(super) fn cents(id: u64) -> i64 {
    100 + id as i64 * 37 % 50_000
}

pub(super) fn rules(partners: &Path) -> Result<Rules, RuleError> {
    let (id, source) = (Locator::Field("partner".into()), PartnerSource::File(partners.into()));
    let positive = FieldRule { min: Some("1".into()), ..FieldRule::of(FieldType::Integer) };
    Rules::default()
        .partners(Partners { id, source, refresh: Duration::from_millis(100) })
        .field("cents", &positive)?
        .field("occurred_at", &FieldRule::of(FieldType::Timestamp))
}

#[derive(Deserialize)]
struct Payment {
    id: i64,
    cents: i64,
    instalments: i64,
    partner: String,
}

/// A table of payments in a temporary SQLite file.
pub(super) struct Books {
    checker: Checker,
    /// A call that waits for this lock can be cancelled, and holds no thread.
    writer: tokio::sync::Mutex<Connection>,
    /// Another program's connection, which causes the outage.
    other: Mutex<Connection>,
    pub(super) path: PathBuf,
    pub(super) folder: TempDir,
}

impl Books {
    pub(super) fn new(checker: Checker) -> anyhow::Result<Arc<Self>> {
        // The crash that the demo stages shows in its dead letter.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if panic.location().is_none_or(|at| at.file() != file!()) {
                report(panic);
            }
        }));
        let folder = TempDir::with_prefix("weirline-demo-")?;
        let path = folder.path().join("books.db");
        let (writer, other) = (Connection::open(&path)?, Connection::open(&path)?);
        writer.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA busy_timeout = 0;
             CREATE TABLE payments (id INTEGER, cents INTEGER, first_instalment INTEGER, occurred_at TEXT)",
        )?;
        Ok(Arc::new(Self { checker, writer: writer.into(), other: other.into(), path, folder }))
    }

    pub(super) fn set_locked(&self, locked: bool) -> rusqlite::Result<()> {
        self.other.lock().execute_batch(if locked { "BEGIN IMMEDIATE" } else { "ROLLBACK" })
    }

    /// The rows, and the sum of their cents.
    pub(super) fn totals(&self) -> rusqlite::Result<(i64, i64)> {
        self.other
            .lock()
            .query_row("SELECT count(*), sum(cents) FROM payments", [], |row| row.try_into())
    }

    pub(super) async fn book(self: Arc<Self>, record: Record) -> Result<(), Failure> {
        // A replay has left its key's order, and the audit is what checks it.
        let place = Place::new(record.topic(), record.partition(), record.offset());
        let call = self.checker.begin(record.replay().is_none().then_some(place));
        let payment: Payment = record.json()?;
        let occurred_at =
            Document::of(&record)?.require("occurred_at")?.timestamp().map_err(Failure::reject)?;
        let first_instalment = payment.cents / payment.instalments;
        // The partner's API.
        tokio::time::sleep(if payment.partner == "slow-bank" {
            Duration::MAX
        } else {
            Duration::from_millis(2)
        })
        .await;

        let mut writer = self.writer.lock().await;
        let transaction = writer
            .transaction_with_behavior(TransactionBehavior::Immediate)
            .map_err(SqliteLedger::classify)?;
        for _ in SqliteLedger::claim(&transaction, &[record])? {
            let row = (payment.id, payment.cents, first_instalment, occurred_at.to_string());
            transaction
                .execute("INSERT INTO payments VALUES (?, ?, ?, ?)", row)
                .map_err(SqliteLedger::classify)?;
        }
        transaction.commit().map(|()| call.applied()).map_err(SqliteLedger::classify)
    }
}
