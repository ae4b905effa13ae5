//! Ready-made handlers for the Weirline engine. Each uses only its public API.
//!
//! ```no_run
//! use weirline::Engine;
//! use weirline_sinks::{HttpOptions, HttpSink};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let sink = HttpSink::new(HttpOptions::new("http://localhost:8080/events"))?;
//! sink.run(Engine::builder("localhost:9092", "billing").topic("payments")).await?;
//! # Ok(()) }
//! ```

mod envelope;
mod http;
mod stdout;

pub use envelope::Body;
pub use http::{HttpError, HttpOptions, HttpSink};
pub use stdout::StdoutSink;
