//! One blocking call for each record, in a program with no async runtime of its own.
//!
//! `cargo run --example blocking_handler -- localhost:9092 payments`

use std::io::Write;

use weirline::{Engine, Failure, Record};

fn main() -> Result<(), weirline::Error> {
    let argument =
        |position, default: &str| std::env::args().nth(position).unwrap_or(default.into());
    let run = Engine::builder(argument(1, "localhost:9092"), "example-blocking")
        .topic(argument(2, "payments"))
        .concurrency(8)
        .until_caught_up()
        .run_blocking(|record: Record| {
            let size = record.value().map_or(0, <[u8]>::len);
            // A write that fails is not this record's fault, so it waits.
            writeln!(std::io::stdout(), "{}: {size} bytes", record.id())
                .map_err(Failure::unavailable)
        });
    pollster::block_on(run)
}
