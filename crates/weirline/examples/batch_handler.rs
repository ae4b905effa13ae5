//! One async call for each batch, which names its bad records.
//!
//! `cargo run --example batch_handler -- localhost:9092 payments`

use std::time::Duration;

use weirline::{Engine, Record};

#[tokio::main]
async fn main() -> Result<(), weirline::Error> {
    let argument =
        |position, default: &str| std::env::args().nth(position).unwrap_or(default.into());
    Engine::builder(argument(1, "localhost:9092"), "example-batch")
        .topic(argument(2, "payments"))
        .batch_max_records(200)
        .batch_max_wait(Duration::from_millis(20))
        .until_caught_up()
        .run_batch(|batch: Vec<Record>| async move {
            // Apply all of a batch or none of it: after a failure, its records come again.
            let mut rows: Vec<serde_json::Value> = Vec::new();
            for (position, record) in batch.iter().enumerate() {
                rows.push(record.json().map_err(|failure| failure.blame([position]))?);
            }
            println!("storing {} rows of partition {}", rows.len(), batch[0].partition());
            Ok(())
        })
        .await
}
