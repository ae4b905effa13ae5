//! A batch gives the same result as its records one by one.

use std::sync::Arc;

use parking_lot::Mutex;
use weirline::{DeadLetterPolicy, Error, Failure, Record, Screen, Screening};
use weirline_testkit::Place;

use crate::rig::*;

const BAD: [usize; 3] = [7, 300, 301];

/// Gives the sizes of the batches that were tried.
fn three_bad_of_a_thousand(fail: fn(Vec<usize>) -> Failure) -> Vec<usize> {
    let rig = Rig::new(1);
    let places =
        rig.send(&rig.messages(1000, 40, |n| if BAD.contains(&n) { "bad" } else { "good" }.into()));
    let (checker, sizes) = (rig.checker.clone(), Arc::new(Mutex::new(Vec::new())));
    let seen = sizes.clone();
    let handler = move |batch: Vec<Record>| {
        let call = checker.begin(batch.iter().map(place));
        assert!(batch.is_sorted_by_key(Record::offset));
        seen.lock().push(batch.len());
        let bad: Vec<_> = (0..batch.len()).filter(|&at| is(&batch[at], "bad")).collect();
        async move { bad.is_empty().then(|| call.applied()).ok_or_else(|| fail(bad)) }
    };
    let engine = rig.engine().batch_max_records(200).batch_max_wait(ms(500));
    let running = Running::start(engine, |engine| engine.run_batch(handler));

    assert_eq!(origins(&rig.finish()), BAD.map(|n| places[n].clone()) as [Place; 3]);
    running.stop();
    let sizes = sizes.lock().clone();
    assert_eq!(sizes.iter().max(), Some(&200));
    sizes
}

#[test]
fn a_rejected_batch_is_split_until_the_bad_records_stand_alone() {
    assert!(three_bad_of_a_thousand(|_| Failure::reject("a constraint")).len() < 200);
}

#[test]
fn a_batch_that_names_its_bad_records_takes_few_calls() {
    assert!(three_bad_of_a_thousand(|bad| Failure::reject("a constraint").blame(bad)).len() < 40);
}

#[test]
fn a_batch_that_fails_for_no_clear_reason_or_panics_is_split_too() {
    three_bad_of_a_thousand(|_| Failure::retry("oops"));
    three_bad_of_a_thousand(|_| panic!("oops"));
}

struct CountingScreen(Counter);

impl Screen for CountingScreen {
    fn screen(&self, record: &mut Record) -> Result<Screening, Failure> {
        self.0.add();
        if is(record, "bad") { Err(Failure::reject("it is bad")) } else { Ok(Screening::Pass) }
    }
}

#[test]
fn a_batch_goes_on_without_the_records_that_its_rules_reject_and_pays_for_their_dead_letters() {
    const RECORDS: usize = 4000;
    for concurrency in [1, 64] {
        let rig = Rig::new(1);
        let value = |n| if n % 20 == 7 { "bad" } else { "good" }.into();
        let places = rig.send(&rig.messages(RECORDS, 1999, value));
        let (checker, screenings, retried) = (rig.checker.clone(), Counter::new(), Counter::new());
        let handler = move |batch: Vec<Record>| {
            batch.iter().filter(|record| record.attempt() > 1).for_each(|_| _ = retried.add());
            checker.begin(batch.iter().map(place)).applied();
            Ok(())
        };
        // A batch has more bad records than the burst.
        let engine =
            rig.engine().concurrency(concurrency).batch_max_records(1000).dead_letter_burst(10);
        let running = Running::start(engine.screen(CountingScreen(screenings)), |engine| {
            engine.run_blocking_batch(handler)
        });

        assert_eq!(origins(&rig.finish()), Vec::from_iter(places.into_iter().skip(7).step_by(20)));
        running.stop();
        assert_eq!(retried.get(), 0);
        assert!(screenings.get() < RECORDS * 6 / 5, "{} screenings", screenings.get());
    }
}

#[test]
fn under_the_stop_policy_a_batch_goes_no_further_than_the_record_that_its_rules_reject() {
    let rig = Rig::new(1);
    rig.send(&rig.messages(9, 9, |n| if n == 4 { "bad" } else { "good" }.into()));
    let (handled, screen) = (Counter::new(), CountingScreen(Counter::new()));
    let engine = rig.engine().concurrency(1).dead_letter_policy(DeadLetterPolicy::Stop);
    let run = engine.screen(screen).run_blocking_batch(move |batch: Vec<Record>| {
        batch.iter().for_each(|_| _ = handled.add());
        Ok(())
    });
    assert!(matches!(pollster::block_on(run), Err(Error::BadRecord { .. })));
    assert_eq!((handled.get(), rig.committed()), (4, vec![4]));
}

#[test]
fn a_batch_that_never_fills_runs_when_its_wait_is_over() {
    let rig = Rig::new(1);
    rig.send_good(5, 2);
    let checker = rig.checker.clone();
    let handler = move |batch: Vec<Record>| {
        checker.begin(batch.iter().map(place)).applied();
        Ok(())
    };
    let running = Running::start(rig.engine().batch_max_wait(ms(300)), |engine| {
        engine.run_blocking_batch(handler)
    });
    rig.finish();
    running.stop();
}
