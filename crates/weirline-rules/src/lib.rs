//! Validates JSON records before a Weirline handler sees them, and reads their values exactly.
//!
//! ```no_run
//! use weirline::{Engine, Record};
//! use weirline_rules::{Document, FieldRule, FieldType, Rules};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let rules = Rules::default()
//!     .field("amount", &FieldRule { scale: Some(2), ..FieldRule::of(FieldType::Decimal) })?
//!     .field("occurred_at", &FieldRule::of(FieldType::Timestamp))?;
//! let engine = Engine::builder("localhost:9092", "billing").topic("payments");
//! rules
//!     .apply_to(engine)
//!     .run(|record: Record| async move {
//!         let payment = Document::of(&record)?; // parsed already, by the rules
//!         let amount = payment.require("amount")?.decimal();
//!         println!("{amount:?} at {:?}", payment.require("occurred_at")?.timestamp());
//!         Ok(())
//!     })
//!     .await?;
//! # Ok(()) }
//! ```

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod decimal;
mod document;
mod field;
mod index;
mod partners;
mod rules;
mod schema;
mod timestamp;
mod trial;

pub use decimal::Decimal;
pub use document::{Document, Kind, Value};
pub use field::{FieldRule, FieldType, Literal};
pub use partners::{PartnerSource, Partners};
pub use rules::{Locator, Rules};
pub use timestamp::{Epoch, Moment, TimeError, read_moment};
pub use trial::{Cause, Causes, Trial};

/// Why a rule, a schema or a file of partner rules cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RuleError(String);

/// The largest value that is parsed, and the largest schema or file of partner rules.
pub const LARGEST_INPUT: usize = 16 << 20;
/// How deep arrays and objects may nest.
const DEEPEST_NESTING: usize = 100;
