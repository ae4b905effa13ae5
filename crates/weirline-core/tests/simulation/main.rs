//! A seeded simulation of a consumer group, which drives the real scheduler through faults.
//!
//! Safety is checked after every step, and once the faults end everything must drain.
//! `WEIRLINE_SEED=n` replays one run with its events printed, and `WEIRLINE_RUNS=n` sets how many
//! run.

mod faults;
mod holding;
mod log;
mod member;
mod oracle;
mod world;

use std::panic::{RefUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use world::{Tally, World};

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect("a number"))
}

#[test]
fn every_run_keeps_a_held_key_in_order_and_releases_it() {
    let reached = ["crash with a hold", "release", "wait for a release"];
    run_all(5, holding::run, &reached);
}

#[test]
fn every_run_is_safe_and_drains() {
    let prints = variable("WEIRLINE_SEED").is_some();
    let reached = [
        "crash",
        "hand-over",
        "lost partitions",
        "outage",
        "lost ack",
        "failed commit",
        "timeout",
        "eviction",
        "conviction",
        "credit",
        "parked",
        "stop",
        "skipped by metadata",
        "repeat",
        "receipt",
        "output held back",
        "blocked",
        "postponed",
        "taken back",
        "left out behind a suspect",
    ];
    run_all(1, |seed| World::new(seed, prints).run(), &reached);
}

/// Makes one in `share` of the runs, and checks that they have `reached` these often enough.
fn run_all(share: u64, run: impl Fn(u64) -> Tally + Sync + RefUnwindSafe, reached: &[&str]) {
    if let Some(seed) = variable("WEIRLINE_SEED") {
        return println!("{:?}", run(seed));
    }
    let runs =
        variable("WEIRLINE_RUNS").or(std::env::var_os("WEIRLINE_TEST_FULL").map(|_| 200_000));
    let (runs, next) = (runs.unwrap_or(10_000) / share, AtomicU64::new(0));
    let work = || {
        let mut total = Tally::default();
        while let seed = next.fetch_add(1, Relaxed)
            && seed < runs
        {
            total.add(catch_unwind(|| run(seed)).unwrap_or_else(|_| {
                next.store(runs, Relaxed);
                panic!("replay this failure with WEIRLINE_SEED={seed}");
            }));
        }
        total
    };
    let mut total = Tally::default();
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().for_each(|thread| total.add(thread.join().expect("a run failed")));
    });
    println!("{runs} runs: {total:?}");
    // A simulation that stopped reaching these would pass for nothing.
    for name in reached {
        assert!(total.0.get(name).is_some_and(|&count| count > runs / 200), "too few of {name}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(World::new(seed, false).run().0, World::new(seed, false).run().0);
    }
}

#[test]
fn a_stuck_record_is_named_when_host_and_guest_each_queue_behind_the_other() {
    assert!(World::new(50_855, false).run().0["eviction"] > 0);
}
