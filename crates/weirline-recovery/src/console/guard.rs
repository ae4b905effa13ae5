//! Keeps other sites, and people without the token, out of the console.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};

use super::api::Refusal;

/// No script but the console's own runs, and none can turn text into markup.
const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub(super) struct Guard {
    /// Digests are compared, so that the time taken says nothing of the token.
    token: Option<[u8; 32]>,
    hosts: Vec<String>,
}

impl Guard {
    pub(super) fn new(token: Option<&str>, hosts: &[String]) -> Self {
        Self { token: token.map(|token| Sha256::digest(token).into()), hosts: hosts.into() }
    }

    /// A name that an attacker points at this address would make the console its own origin.
    fn knows(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().trim_matches(['[', ']']);
        let mut names = self.hosts.iter().map(String::as_str).chain(["localhost"]);
        name.parse::<IpAddr>().is_ok() || names.any(|known| known.eq_ignore_ascii_case(name))
    }

    fn check(&self, headers: &HeaderMap, is_data: bool) -> Result<(), Refusal> {
        let get = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let forbidden = |why: &str| Err(Refusal(StatusCode::FORBIDDEN, why.into()));
        let Some(host) = get("host").filter(|host| self.knows(host)) else {
            return forbidden(
                "the console does not answer under this host name; add it to recovery.hosts",
            );
        };
        let is_own = |origin: &str| {
            origin.split_once("://").is_some_and(|(_, from)| from.eq_ignore_ascii_case(host))
        };
        let is_from_elsewhere =
            get("sec-fetch-site").is_some_and(|site| !matches!(site, "same-origin" | "none"));
        if !get("origin").is_none_or(is_own) || (is_data && is_from_elsewhere) {
            return forbidden("the console takes no requests from other origins");
        }
        let given = get("authorization").and_then(|value| value.strip_prefix("Bearer "));
        match self.token.filter(|_| is_data) {
            Some(token) if given.map(|given| Sha256::digest(given).into()) != Some(token) => {
                Err(Refusal(StatusCode::UNAUTHORIZED, "this needs the console's token".into()))
            }
            _ => Ok(()),
        }
    }
}

pub(super) async fn admit(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Response {
    let is_asset = super::ASSETS.iter().any(|(path, ..)| *path == request.uri().path());
    let mut response = match guard.check(request.headers(), !is_asset) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
