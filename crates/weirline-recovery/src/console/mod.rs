//! The web console: static files, and the JSON that they ask for.

mod api;
mod jobs;
mod metrics;

use std::net::SocketAddr;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use weirline_admin::{Access, Port};

use crate::{Error, Recovery, Result};

const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! assets {
    ($($path:literal => $file:literal as $kind:expr,)*) => {
        [$(($path, $kind, include_str!(concat!("../../assets/", $file)))),*]
    };
}

const ASSETS: &[(&str, &str, &str)] = &assets! {
    "/" => "index.html" as "text/html; charset=utf-8",
    "/icon.svg" => "icon.svg" as "image/svg+xml",
    "/style.css" => "style.css" as "text/css; charset=utf-8",
    "/main.js" => "main.js" as JAVASCRIPT,
    "/api.js" => "api.js" as JAVASCRIPT,
    "/dom.js" => "dom.js" as JAVASCRIPT,
    "/overview.js" => "overview.js" as JAVASCRIPT,
    "/plot.js" => "plot.js" as JAVASCRIPT,
    "/list.js" => "list.js" as JAVASCRIPT,
    "/holds.js" => "holds.js" as JAVASCRIPT,
    "/letter.js" => "letter.js" as JAVASCRIPT,
    "/editor.js" => "editor.js" as JAVASCRIPT,
    "/value.js" => "value.js" as JAVASCRIPT,
    "/bulk.js" => "bulk.js" as JAVASCRIPT,
};

/// A web console for a group's dead letters, on a port of its own.
#[derive(Debug)]
pub struct Console(Port);

impl Console {
    /// Takes the port. Off loopback it needs a `token`, which requests must then carry. It answers
    /// under `localhost`, any IP address, and the names in `hosts`.
    pub fn bind(address: SocketAddr, token: Option<&str>, hosts: &[String]) -> Result<Self> {
        Self::check(address, token)?;
        Ok(Self(Port::bind("recovery", address, token, hosts)?))
    }

    /// Refuses an address and token that would leave the console open to others.
    pub fn check(address: SocketAddr, token: Option<&str>) -> Result<()> {
        let needs_none = address.ip().is_loopback().then_some(());
        let without =
            needs_none.ok_or("the console shows payloads, so off loopback it needs a token");
        token.map_or(without, Port::check_token).map_err(|why| Error::Refused(why.into()))
    }

    /// Where it listens.
    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.0.address()?)
    }

    /// Serves until it is dropped, on the current tokio runtime.
    pub async fn serve(self, recovery: Recovery) -> Result<()> {
        let asset = |router: Router, &(path, kind, text): &(_, &'static str, &'static str)| {
            router.route(path, get(move || async move { ([(CONTENT_TYPE, kind)], text) }))
        };
        let router = (ASSETS.iter().fold(Router::new(), asset))
            .route("/healthz", get(async || "ok\n"))
            .route("/metrics", get(metrics::answer).with_state(recovery.clone()))
            .nest("/api", api::routes(recovery))
            // Room for the largest value, with every byte escaped in two.
            .layer(DefaultBodyLimit::max(2 * weirline_rules::LARGEST_INPUT));
        let access = |asked: &str| match asked {
            "/healthz" | "/metrics" => Access::Open,
            _ if ASSETS.iter().any(|(path, ..)| *path == asked) => Access::Page,
            _ => Access::Data,
        };
        Ok(self.0.serve(router, access).await?)
    }
}
