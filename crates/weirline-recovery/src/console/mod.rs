//! The web console: static files, and the JSON that they ask for.

mod api;
mod guard;
mod jobs;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

use self::guard::Guard;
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
pub struct Console {
    listener: TcpListener,
    guard: Guard,
}

impl Console {
    /// Takes the port. Off loopback it needs a `token`, which requests must then carry. It answers
    /// under `localhost`, any IP address, and the names in `hosts`.
    pub fn bind(address: SocketAddr, token: Option<&str>, hosts: &[String]) -> Result<Self> {
        Self::check(address, token)?;
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, guard: Guard::new(token, hosts) })
    }

    /// Refuses an address and token that would leave the console open to others.
    pub fn check(address: SocketAddr, token: Option<&str>) -> Result<()> {
        let why = match token {
            None if !address.ip().is_loopback() => {
                "the console shows payloads, so off loopback it needs a token"
            }
            Some(token)
                if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) =>
            {
                "a token must be letters, digits and punctuation, such as `openssl rand -hex 24` gives"
            }
            _ => return Ok(()),
        };
        Err(Error::Refused(why.into()))
    }

    /// Where it listens.
    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves until it is dropped, on the current tokio runtime.
    pub async fn serve(self, recovery: Recovery) -> Result<()> {
        let asset = |router: Router, &(path, kind, text): &(_, &'static str, &'static str)| {
            router.route(path, get(move || async move { ([(CONTENT_TYPE, kind)], text) }))
        };
        let router = (ASSETS.iter().fold(Router::new(), asset))
            .nest("/api", api::routes(recovery))
            // Room for the largest value, with every byte escaped in two.
            .layer(DefaultBodyLimit::max(2 * weirline_rules::LARGEST_INPUT))
            .layer(axum::middleware::from_fn_with_state(Arc::new(self.guard), guard::admit));
        Ok(axum::serve(tokio::net::TcpListener::from_std(self.listener)?, router).await?)
    }
}

impl std::fmt::Debug for Console {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Console").field("listener", &self.listener).finish_non_exhaustive()
    }
}
