//! Weirline's promises, as scenarios on real Apache Kafka.
//!
//! Tests wait for conditions and assert no timings, beyond deadlines that the engine promises.
//! With `WEIRLINE_TEST_FULL` set, the long scenarios run at full length.

mod acknowledgement;
mod backpressure;
mod batches;
mod commands;
mod config_errors;
mod dead_letters;
mod embedding;
mod http_sink;
mod isolation;
mod outages;
mod rig;
