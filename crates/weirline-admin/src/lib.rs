//! Probes, metrics, status and control of a Weirline engine, over HTTP.
//!
//! ```no_run
//! use weirline::Engine;
//! use weirline_admin::Port;
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let engine = Engine::builder("localhost:9092", "billing").topic("payments");
//! let port = Port::bind("admin", "127.0.0.1:9464".parse()?, None, &[])?;
//! tokio::spawn(weirline_admin::serve(port, engine.handle()));
//! engine.run(|_record| async { Ok(()) }).await?;
//! # Ok(()) }
//! ```

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod control;
mod port;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{get, post};
use axum::{Json, Router};
use weirline::Handle;

pub use control::{Action, Order};
pub use port::{Access, Port, Refusal};

/// The content type of Prometheus' text format.
pub const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Serves `/healthz`, `/readyz`, `/metrics`, `/status` and `/control`, until it is dropped.
pub async fn serve(port: Port, engine: Handle) -> std::io::Result<()> {
    let probe = |trouble: Option<String>| match trouble {
        None => (StatusCode::OK, "ok\n".into()),
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
    };
    let router = Router::new()
        .route(
            "/healthz",
            get(async move |State(it): State<Handle>| {
                probe((!it.is_alive()).then(|| "its loops have stopped".into()))
            }),
        )
        .route("/readyz", get(async move |State(it): State<Handle>| probe(it.status().not_ready)))
        .route(
            "/metrics",
            get(async |State(it): State<Handle>| ([(CONTENT_TYPE, METRICS_TYPE)], it.metrics())),
        )
        .route("/status", get(async |State(it): State<Handle>| Json(it.status())))
        // It takes JSON, which no page of another origin can send without asking first.
        .route(
            "/control",
            post(async |State(it): State<Handle>, Json(order): Json<Order>| {
                order.carry_out(&it).map(Json)
            }),
        );
    let access = |path: &str| {
        if matches!(path, "/healthz" | "/readyz" | "/metrics") {
            Access::Open
        } else {
            Access::Data
        }
    };
    port.serve(router.with_state(engine), access).await
}
