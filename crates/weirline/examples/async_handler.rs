//! One async call for each record.
//!
//! `cargo run --example async_handler -- localhost:9092 payments`

use serde::Deserialize;
use weirline::{Engine, Failure, Record};

#[derive(Deserialize)]
struct Payment {
    amount: String,
}

#[tokio::main]
async fn main() -> Result<(), weirline::Error> {
    let argument =
        |position, default: &str| std::env::args().nth(position).unwrap_or(default.into());
    Engine::builder(argument(1, "localhost:9092"), "example-async")
        .topic(argument(2, "payments"))
        .concurrency(256)
        .until_caught_up()
        .run(|record: Record| async move {
            let payment: Payment = record.json()?;
            if payment.amount.starts_with('-') {
                return Err(Failure::reject("the amount is negative").class("NegativeAmount"));
            }
            // Give the id to the other side, so that a call that is repeated charges once.
            println!("charging {} under {}", payment.amount, record.id());
            Ok(())
        })
        .await
}
