//! A port that keeps other sites, and people without the token, out.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use sha2::{Digest, Sha256};

/// No script but the port's own runs, and none can turn text into markup.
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

/// An answer that says, in JSON, why a request is not carried out.
#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(serde_json::json!({ "error": self.1 }))).into_response()
    }
}

/// Who may ask for a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Anyone who can reach the port, such as a probe or a scraper.
    Open,
    /// A browser that has come by one of the port's own names.
    Page,
    /// One with the token. If none is set, one on this machine.
    Data,
}

/// A listening socket, and who may use it. The admin endpoints and the console each have one.
pub struct Port {
    listener: TcpListener,
    guard: Guard,
}

struct Guard {
    /// The config's section, for messages.
    section: &'static str,
    is_loopback: bool,
    /// Digests are compared, so that the time taken says nothing of the token.
    token: Option<[u8; 32]>,
    hosts: Vec<String>,
}

impl Port {
    /// Takes the port. It answers under `localhost`, any IP address, and the names in `hosts`.
    pub fn bind(
        section: &'static str,
        address: SocketAddr,
        token: Option<&str>,
        hosts: &[String],
    ) -> io::Result<Self> {
        token.map_or(Ok(()), Self::check_token).map_err(io::Error::other)?;
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let token = token.map(|token| Sha256::digest(token).into());
        Ok(Self {
            listener,
            guard: Guard {
                section,
                is_loopback: address.ip().is_loopback(),
                token,
                hosts: hosts.into(),
            },
        })
    }

    /// Refuses a token that no request could carry.
    pub fn check_token(token: &str) -> Result<(), &'static str> {
        let is_usable = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        is_usable.ok_or(
            "a token must be letters, digits and punctuation, such as `openssl rand -hex 24` gives",
        )
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until it is dropped, on the current tokio runtime.
    pub async fn serve(self, router: Router, access: fn(&str) -> Access) -> io::Result<()> {
        let router = router
            .layer(axum::middleware::from_fn_with_state((Arc::new(self.guard), access), admit));
        axum::serve(tokio::net::TcpListener::from_std(self.listener)?, router).await
    }
}

impl std::fmt::Debug for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Port").field("listener", &self.listener).finish_non_exhaustive()
    }
}

impl Guard {
    /// A name that an attacker points at this address would make the port its own origin.
    fn knows(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().trim_matches(['[', ']']);
        let mut names = self.hosts.iter().map(String::as_str).chain(["localhost"]);
        name.parse::<IpAddr>().is_ok() || names.any(|known| known.eq_ignore_ascii_case(name))
    }

    fn check(&self, headers: &HeaderMap, access: Access) -> Result<(), Refusal> {
        if access == Access::Open && !self.is_loopback {
            return Ok(());
        }
        let (section, get) =
            (self.section, |name| headers.get(name).map(|value| value.to_str().unwrap_or("?")));
        let forbidden = |why: String| Err(Refusal(StatusCode::FORBIDDEN, why));
        let Some(host) = get("host").filter(|host| self.knows(host)) else {
            return forbidden(format!(
                "it does not answer under this host name; add that to {section}.hosts"
            ));
        };
        let is_own = |origin: &str| {
            origin.split_once("://").is_some_and(|(_, from)| from.eq_ignore_ascii_case(host))
        };
        let is_from_elsewhere =
            get("sec-fetch-site").is_some_and(|site| !matches!(site, "same-origin" | "none"));
        if !get("origin").is_none_or(is_own) || (access == Access::Data && is_from_elsewhere) {
            return forbidden("it takes no requests from other origins".into());
        }
        let given = get("authorization").and_then(|value| value.strip_prefix("Bearer "));
        let is_allowed = self.token.map_or(self.is_loopback, |token| {
            given.map(|given| Sha256::digest(given).into()) == Some(token)
        });
        match access {
            Access::Data if !is_allowed => {
                Err(Refusal(StatusCode::UNAUTHORIZED, format!("this needs {section}.token")))
            }
            _ => Ok(()),
        }
    }
}

type Rules = (Arc<Guard>, fn(&str) -> Access);

async fn admit(State((guard, access)): State<Rules>, request: Request, next: Next) -> Response {
    let mut response = match guard.check(request.headers(), access(request.uri().path())) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn off_loopback_only_probes_and_metrics_answer_without_the_token() {
        let answer = |token: Option<&str>, given: &str, host: &str, access| {
            let guard = Guard {
                section: "admin",
                is_loopback: false,
                token: token.map(|it| Sha256::digest(it).into()),
                hosts: Vec::new(),
            };
            let headers = [("host", host), ("authorization", &format!("Bearer {given}"))]
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            guard
                .check(&HeaderMap::from_iter(headers), access)
                .map_or_else(|refusal| refusal.0.as_u16(), |()| 200)
        };
        assert_eq!(
            [None, Some("sesame")].map(|token| answer(token, "", "pod.example", Access::Open)),
            [200, 200]
        );
        assert_eq!(
            [None, Some("sesame")].map(|token| answer(token, "", "10.0.0.7", Access::Data)),
            [401, 401]
        );
        assert_eq!(
            ["10.0.0.7", "pod.example"].map(|host| answer(
                Some("sesame"),
                "sesame",
                host,
                Access::Data
            )),
            [200, 403]
        );
    }
}
