//! An HTTP endpoint whose answers a test scripts.

use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{AppendHeaders, IntoResponse};
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::{RUNTIME, free_port};
use crate::Place;

/// A request that reached the endpoint.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its method.
    pub method: Method,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body.
    pub body: Bytes,
}

impl Request {
    /// A header's text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The record that its idempotency key names.
    pub fn place(&self) -> Place {
        let id: Vec<_> = self.header("idempotency-key").expect("a key").split(':').collect();
        Place::new(id[0], id[1].parse().expect("a partition"), id[2].parse().expect("an offset"))
    }
}

/// What the endpoint answers.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    /// The status code.
    pub status: u16,
    /// The headers.
    pub headers: Vec<(&'static str, String)>,
    /// The body.
    pub body: String,
}

impl From<u16> for Answer {
    fn from(status: u16) -> Self {
        Self { status, ..Self::default() }
    }
}

/// Serves on a loopback port until it is dropped. A call is cancelled if its client goes away.
pub struct HttpServer {
    port: u16,
    serving: JoinHandle<()>,
}

impl HttpServer {
    /// A port for [`Self::start_on`], on which nothing listens yet.
    pub fn unused_port() -> u16 {
        free_port()
    }

    /// Serves on a free port.
    pub fn start<F, Fut>(answer: F) -> Self
    where
        F: Fn(Request) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output: Into<Answer>> + Send,
    {
        Self::start_on(free_port(), answer)
    }

    /// Serves on `port`.
    pub fn start_on<F, Fut>(port: u16, answer: F) -> Self
    where
        F: Fn(Request) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output: Into<Answer>> + Send,
    {
        let handle = move |method, headers, body| async move {
            let Answer { status, headers, body } =
                answer(Request { method, headers, body }).await.into();
            (StatusCode::from_u16(status).expect("a status"), AppendHeaders(headers), body)
                .into_response()
        };
        let app = axum::Router::new().fallback(handle).layer(DefaultBodyLimit::disable());
        let listener =
            RUNTIME.block_on(TcpListener::bind(("127.0.0.1", port))).expect("a free port");
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        let serving =
            RUNTIME.spawn(async { axum::serve(listener, app).await.expect("it serves for ever") });
        Self { port, serving }
    }

    /// Where to post.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/events", self.port)
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        self.serving.abort();
    }
}
