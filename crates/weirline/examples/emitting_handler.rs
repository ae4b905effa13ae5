//! Writes a receipt for each payment, exactly once: `cargo run --example emitting_handler`.

use std::time::Duration;

use weirline::{Engine, Output, Record};

#[derive(serde::Deserialize)]
struct Payment {
    account: String,
    cents: u64,
}

#[tokio::main]
async fn main() -> Result<(), weirline::Error> {
    Engine::builder("localhost:9092", "receipts")
        .topic("payments")
        .commit_interval(Duration::from_millis(100))
        .run_emitting(|record: Record| async move {
            let Payment { account, cents } = record.json()?;
            let receipt = serde_json::json!({ "payment": record.id(), "cents": cents });
            Ok([Output::to("receipts").key(account).value(receipt.to_string())])
        })
        .await
}
