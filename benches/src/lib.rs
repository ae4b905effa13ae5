//! Side-by-side benchmarks. `docs/performance.md` has the method and the results.

pub mod compare;
mod http;
mod latency;
mod meter;
pub mod pass;
