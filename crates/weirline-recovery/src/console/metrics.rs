//! How much waits for review, for Prometheus.

use axum::extract::State as Shared;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus::{Gauge, Opts, Registry, TextEncoder};
use weirline_admin::METRICS_TYPE;

use crate::store::database::values;
use crate::{Recovery, Result, now};

/// The reason for a failure stays in the log, as anyone may ask.
pub(super) async fn answer(Shared(recovery): Shared<Recovery>) -> impl IntoResponse {
    let page = tokio::task::spawn_blocking(move || exposition(&recovery).ok()).await.ok().flatten();
    page.map(|page| ([(CONTENT_TYPE, METRICS_TYPE)], page))
        .ok_or((StatusCode::SERVICE_UNAVAILABLE, "the review store does not answer\n"))
}

fn exposition(recovery: &Recovery) -> Result<String> {
    let pending = "WHERE consumer_group = $1 AND state = 'PENDING_REVIEW'";
    let ask = |query: String| {
        recovery.store.read(|connection| connection.query(&query, values![recovery.group()]))
    };
    let count =
        ask(format!("SELECT CAST(sum(letters) AS bigint) FROM dead_letter_counts {pending}"))?[0]
            .integer();
    let oldest =
        ask(format!("SELECT failed_at FROM dead_letters {pending} ORDER BY failed_at LIMIT 1"))?
            .pop();
    let age = oldest.map_or(0, |mut row| now() - row.time().as_millisecond()).max(0) as f64 / 1e3;
    let registry = Registry::new();
    for (name, help, value) in [
        ("weirline_recovery_pending_letters", "Dead letters that wait for review.", count as f64),
        ("weirline_recovery_oldest_pending_seconds", "Since the oldest of them first failed.", age),
    ] {
        let options = Opts::new(name, help).const_label("group", recovery.group());
        let gauge = Gauge::with_opts(
            options.const_label("owner", recovery.client.owner().unwrap_or_default()),
        )
        .expect("valid names");
        gauge.set(value);
        registry.register(Box::new(gauge)).expect("each is there once");
    }
    Ok(TextEncoder::new().encode_to_string(&registry.gather()).expect("each has a sample"))
}
