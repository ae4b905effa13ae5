//! What each workload has to reach.

use crate::compare::Workload;
use crate::contestants::*;
use crate::results::Results;

impl Results {
    /// A line for each, with its verdict.
    pub(crate) fn targets(&self, workload: Workload) -> Vec<String> {
        let ratio = |ours, theirs, figure| self.median(ours, figure) / self.median(theirs, figure);
        let (rate, cpu) = ("records_per_s", "cpu_ns_per_record");
        let verdict = |what: &str, value: f64, bound: &str, met: bool| {
            let met = if value.is_nan() {
                "not measured"
            } else if met {
                "met"
            } else {
                "MISSED"
            };
            format!("{what}: {value:.3}, target {bound}: {met}")
        };
        let at_least = |what, value, least: f64| {
            verdict(what, value, &format!("at least {least}"), value >= least)
        };
        let at_most = |what, value, most: f64| {
            verdict(what, value, &format!("at most {most}"), value <= most)
        };
        match workload {
            Workload::Drain => vec![
                at_least("times Parallel Consumer", ratio(WEIRLINE, PARALLEL, rate), 16.0),
                at_least("with mimalloc, times Spring", ratio(MIMALLOC, SPRING, rate), 1.0),
            ],
            Workload::Skew => vec![
                at_least(
                    "share of the time that the hottest key is in a call",
                    self.median(WEIRLINE, "hot_key_busy"),
                    0.95,
                ),
                at_most(
                    "ms until all but the 100 hottest keys are done",
                    self.median(WEIRLINE, "cold_keys_done_ms"),
                    1000.0,
                ),
            ],
            Workload::Slow | Workload::Faults => vec![
                at_least(
                    "share of the limit at the measured wait",
                    self.median(WEIRLINE, rate) * self.median(WEIRLINE, "mean_wait_ms").max(10.0)
                        / if workload == Workload::Faults { 0.99e6 } else { 1e6 },
                    0.96,
                ),
                at_least("Parallel Consumer's CPU over ours", ratio(PARALLEL, WEIRLINE, cpu), 9.0),
            ],
            Workload::Holds => vec![at_least(
                "share of the rate with no key held",
                ratio(HOLDING, NOT_HOLDING, rate),
                0.9,
            )],
            Workload::Transactions => {
                vec![at_least(
                    "share of the at-least-once rate",
                    ratio(EXACTLY_ONCE, AT_LEAST_ONCE, rate),
                    0.7,
                )]
            }
            Workload::Wide => {
                vec![at_least("times Parallel Consumer", ratio(WEIRLINE, PARALLEL, rate), 7.0)]
            }
            Workload::Latency => vec![
                at_most("p50 over the bare Java loop's", ratio(WEIRLINE, JAVA, "p50_ms"), 1.2),
                at_most("p99 over the bare Java loop's", ratio(WEIRLINE, JAVA, "p99_ms"), 1.2),
            ],
            Workload::Idle => {
                vec![at_most("percent of a core", self.median(WEIRLINE, "cpu_percent"), 1.0)]
            }
            Workload::Postgres => vec![at_least("times Spring", ratio(BINARY, SPRING, rate), 2.0)],
            Workload::Isolation => vec![
                at_most("p99 to decide, in µs", self.median(BINARY, "decide_p99_us"), 100.0),
                at_most(
                    "p99 from its send to its dead letter, in ms",
                    self.median(BINARY, "p99_ms"),
                    10.0,
                ),
            ],
            Workload::Review => {
                let both =
                    |figure| [IN_SQLITE, IN_POSTGRES].map(|store| self.median(store, figure));
                let least = |figure| both(figure).into_iter().fold(f64::INFINITY, f64::min);
                let most = |figure| both(figure).into_iter().fold(0.0, f64::max);
                vec![
                    at_least(
                        "intake a second, in the slower store",
                        least("intake_per_s"),
                        20_000.0,
                    ),
                    at_least(
                        "replays a second, in the slower store",
                        least("replay_per_s"),
                        20_000.0,
                    ),
                    at_most("the slowest page, in ms", most("slowest_page_ms"), 200.0),
                    at_most("the slowest list, in ms", most("slowest_list_ms"), 200.0),
                ]
            }
            Workload::Audit => {
                vec![at_most("MiB resident", self.median(BINARY, "peak_rss_mib"), 256.0)]
            }
            Workload::Metrics => vec![at_most(
                "instructions when scraped, over those when not",
                ratio(SCRAPED, NOT_SCRAPED, "instructions_per_record"),
                1.03,
            )],
            Workload::Members => vec![
                at_least("2 members over 1", ratio(MEMBERS[1], MEMBERS[0], rate), 1.9),
                at_least("4 members over 1", ratio(MEMBERS[2], MEMBERS[0], rate), 3.8),
            ],
            Workload::Size => vec![
                at_most("times as long", 10.0 * ratio(SIZES[0], SIZES[1], rate), 10.0),
                at_most("MiB resident", self.median(SIZES[1], "peak_rss_mib"), 160.0),
            ],
            Workload::Http => {
                vec![at_least("share of the bare loop", ratio(BINARY, POSTER, rate), 0.9)]
            }
        }
    }
}
