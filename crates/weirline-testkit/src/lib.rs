//! What Weirline's tests, simulation and benchmarks share: one [`Checker`] for loss, order,
//! overlap and repeats, and real servers on loopback with ways to break them.
//!
//! Helpers panic when something that a test needs is missing, with a message that says what.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod checker;
#[cfg(feature = "servers")]
mod servers;

pub use checker::{Call, Checker, Place, Verdict};
#[cfg(feature = "servers")]
pub use servers::{
    broker::{Cluster, ClusterOptions},
    browser::Browser,
    client::{Kafka, Message, Stored},
    http::{Answer, HttpServer, Request},
    java::java_program,
    postgres::Postgres,
    process::{Process, memory_of},
    proxy::Proxy,
    unique, wait_for, wait_until,
};
