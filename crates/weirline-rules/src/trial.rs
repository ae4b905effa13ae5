//! What the rules would do to some records, grouped by cause.

use std::collections::BTreeMap;

use serde::Serialize;
use weirline::{Failure, Screening};

const EXAMPLES: usize = 3;
const MOST_CAUSES: usize = 1000;

/// Counts decisions of the rules, and groups the rejections by cause.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Trial {
    /// Records that would reach the handler.
    pub passed: u64,
    /// Records that the filter would pass over.
    pub skipped: u64,
    /// Records that would be rejected.
    pub rejected: u64,
    /// Why they would be.
    pub causes: Causes,
}

/// Records, grouped by what is wrong with them.
#[derive(Clone, Debug, Default)]
pub struct Causes(BTreeMap<(String, String), Cause>);

/// One thing that is wrong.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Cause {
    /// Its sort.
    pub class: String,
    /// It in words.
    pub message: String,
    /// How many records have it.
    pub count: u64,
    /// The first few of them.
    pub examples: Vec<String>,
}

impl Trial {
    /// Counts a decision. `name` says which record it was about.
    pub fn add(&mut self, decision: Result<Screening, Failure>, name: impl FnOnce() -> String) {
        match decision {
            Ok(Screening::Pass) => self.passed += 1,
            Ok(Screening::Skip) => self.skipped += 1,
            Err(failure) => {
                self.rejected += 1;
                // Where in its text a record breaks is no part of the cause.
                let message = failure.to_string();
                let cause = message.split(" at line ").next().unwrap_or_default();
                self.causes.add(failure.class_name().unwrap_or("Rejected"), cause, name);
            }
        }
    }

    /// Whether it has seen no record.
    pub fn is_empty(&self) -> bool {
        self.passed + self.skipped + self.rejected == 0
    }
}

impl Causes {
    /// Counts a record. Past a thousand causes, new ones of a class are counted together.
    pub fn add(&mut self, class: &str, message: &str, name: impl FnOnce() -> String) {
        let mut key = (class.to_owned(), message.to_owned());
        if self.0.len() >= MOST_CAUSES && !self.0.contains_key(&key) {
            key.1 = "other causes".into();
        }
        let cause = self.0.entry(key).or_insert_with_key(|(class, message)| Cause {
            class: class.clone(),
            message: message.clone(),
            count: 0,
            examples: Vec::new(),
        });
        cause.count += 1;
        cause.examples.extend((cause.examples.len() < EXAMPLES).then(name));
    }

    /// The commonest first.
    pub fn by_count(&self) -> Vec<&Cause> {
        let mut sorted: Vec<_> = self.0.values().collect();
        sorted.sort_by_key(|cause| std::cmp::Reverse(cause.count));
        sorted
    }

    /// How many records have been counted.
    pub fn total(&self) -> u64 {
        self.0.values().map(|cause| cause.count).sum()
    }
}

impl Serialize for Causes {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.by_count().serialize(to)
    }
}
