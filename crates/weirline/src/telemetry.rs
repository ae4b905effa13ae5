//! What the engine and its Kafka clients count for the metrics.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

/// Classes and partners are users' text, so the labels that they make are bounded.
const MOST_CAUSES: usize = 500;
const LONGEST_LABEL: usize = 64;
const OTHER: &str = "(other)";

#[derive(Default)]
pub(crate) struct Telemetry {
    /// Each client's last report, by its role. It is parsed only when someone asks.
    pub(crate) statistics: Mutex<BTreeMap<&'static str, Vec<u8>>>,
    pub(crate) failed_sends: AtomicU64,
    pub(crate) repeated_sends: AtomicU64,
    pub(crate) commits: AtomicU64,
    pub(crate) failed_commits: AtomicU64,
    pub(crate) pauses: AtomicU64,
    /// By class and partner.
    pub(crate) dead_letters: Mutex<BTreeMap<[String; 2], u64>>,
}

impl Telemetry {
    pub(crate) fn count_dead_letter(&self, class: &str, partner: &str) {
        let mut counts = self.dead_letters.lock();
        let cause =
            [class, partner].map(|text| text[..text.floor_char_boundary(LONGEST_LABEL)].into());
        let has_room = counts.len() < MOST_CAUSES || counts.contains_key(&cause);
        *counts.entry(if has_room { cause } else { [OTHER; 2].map(String::from) }).or_default() +=
            1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_partners_makes_a_bounded_number_of_labels_and_all_are_counted() {
        let telemetry = Telemetry::default();
        (0..10_000).for_each(|n| {
            telemetry.count_dead_letter("Rejected", &format!("{n}{}", "é".repeat(99)))
        });
        let counts = telemetry.dead_letters.lock();
        assert_eq!((counts.len(), counts.values().sum::<u64>()), (MOST_CAUSES + 1, 10_000));
        assert!(counts.keys().all(|[_, partner]| partner.len() <= LONGEST_LABEL));
    }
}
