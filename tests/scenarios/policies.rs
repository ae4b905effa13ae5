//! A partition that pauses at a bad record, a hot key, and the limits on rate and concurrency.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use weirline::{DeadLetterPolicy, Failure, Record, State};
use weirline_testkit::{Message, wait_until};

use crate::rig::*;

#[test]
fn a_bad_record_pauses_only_its_partition_through_restarts_until_it_is_evicted_or_passes() {
    let rig = Rig::new(2);
    let values = ["good", "bad", "good", "mendable", "good"];
    rig.send(&values.map(|value| Message::new(0, "key", value)));
    rig.send(&[Message::new(1, "other", "good")]);
    let is_mended = Switch::new(false);
    let handler = move |record: Record| async move {
        match is(&record, "mendable") && !is_mended.is_on() {
            true => Err(Failure::reject("not yet")),
            false => reject_bad(record).await,
        }
    };
    let start =
        || rig.start(rig.engine().dead_letter_policy(DeadLetterPolicy::PausePartition), handler);
    let paused_at = |running: &Running, offset| {
        running.partition(0, |it| {
            it.state == State::Paused
                && it.blocked_by.as_ref().is_some_and(|by| by.offset == offset)
        })
    };
    let first = start();
    paused_at(&first, 1);
    rig.wait_for_commits(&[1, 1]);
    let second = start();
    first.stop();
    assert_eq!(paused_at(&second, 1).blocked_by.unwrap().error, "it is bad");
    rig.send(&[Message::new(1, "other", "good"), Message::new(0, "neighbour", "good")]);
    rig.wait_for_commits(&[1, 2]);
    assert_eq!((rig.checker.applied(), rig.dead_letters().len()), (3, 0));

    second.handle.resume(&rig.topic, 0).unwrap();
    second.partition(0, |it| {
        it.state == State::Paused && it.blocked_by.as_ref().is_some_and(|by| by.attempts == 2)
    });
    second.handle.evict(&rig.topic, 0, 1).unwrap();
    paused_at(&second, 3);
    is_mended.set(true);
    second.handle.resume(&rig.topic, 0).unwrap();
    let letters = rig.finish();
    assert_eq!((letters.len(), letters[0].header("x-error-class")), (1, Some("Evicted")));
}

#[test]
fn a_hot_key_holds_up_no_neighbour_and_the_status_names_it() {
    let (rig, is_slow) = (Rig::new(1), Switch::new(true));
    let key = |n: usize| if n.is_multiple_of(2) { "acct-\u{1b}hot".into() } else { n.to_string() };
    rig.send(&Vec::from_iter((0..10_000).map(|n| Message::new(0, key(n), ""))));
    let running = rig.start(rig.engine().timeout(ms(600_000)), move |record| async move {
        if record.offset() == 2 {
            is_slow.wait_while_on().await;
        }
        Ok(())
    });
    let hot = running.partition(0, |it| it.applied == 5001).hot_key.unwrap();
    assert_eq!((hot.key.as_deref(), hot.offset, hot.waiting), (Some(r"acct-\x1bhot"), 2, 4998));
    is_slow.set(false);
    rig.finish();
    assert!(running.handle.status().partitions[0].hot_key.is_none());
}

#[test]
fn the_group_never_passes_its_rate_limit_as_members_come_go_and_are_killed() {
    const RATE: usize = 200;
    let (rig, calls) = (Rig::new(4), Counter::new());
    rig.send_unchecked(&rig.messages(100_000, 1000, |n| n.to_string()));
    // Every tenth call is a failure, whose retry counts too.
    let server = weirline_testkit::HttpServer::start(move |_| async move {
        if calls.add().is_multiple_of(10) { 500 } else { 200 }
    });
    let settings = format!(
        "processing.rate_limit = {RATE}\nsource.properties.'session.timeout.ms' = 6000\nsink.http.url = {:?}",
        server.url()
    );
    let (started, mut members) = (Instant::now(), vec![rig.binary("run", &settings)]);
    for signal in [None, None, Some("TERM"), Some("KILL")] {
        match signal {
            None => members.push(rig.binary("run", &settings)),
            Some(signal) => members.remove(0).signal(signal),
        }
        wait_until("a member to join", || {
            members.iter().all(|member| member.stderr().contains("assigned"))
        });
        let (from, before) = (Instant::now(), calls.get());
        wait_until("more calls", || calls.get() >= before + 3 * RATE);
        // A slow machine can only make these smaller.
        assert!(
            (calls.get() - before) as f64
                <= 1.05 * RATE as f64 * from.elapsed().as_secs_f64() + 64.0
        );
    }
    assert!(calls.get() as f64 <= 1.05 * RATE as f64 * started.elapsed().as_secs_f64());
}

#[test]
fn concurrency_rises_to_what_the_sink_takes_and_follows_it_through_a_hand_over() {
    let (rig, limit, serving) =
        (Rig::new(4), Arc::new(AtomicUsize::new(40)), Arc::new(AtomicUsize::new(0)));
    rig.send_good(150_000, 2000);
    let (is_slow, capacity) = (Switch::new(true), limit.clone());
    let handler = move |_| {
        let (serving, capacity) = (serving.clone(), capacity.clone());
        async move {
            if !is_slow.is_on() {
                return Ok(());
            }
            let has_room = |calls: usize| (calls < capacity.load(SeqCst)).then_some(calls + 1);
            serving
                .try_update(SeqCst, SeqCst, has_room)
                .map_err(|_| Failure::unavailable("full"))?;
            tokio::time::sleep(ms(50)).await;
            serving.fetch_sub(1, SeqCst);
            Ok(())
        }
    };
    let first = rig.start(rig.engine().auto_concurrency(1000), handler.clone());
    first.until("the sink's limit", |status| {
        status.failed_calls > 0 && (32..=48).contains(&status.concurrency)
    });
    limit.store(10, SeqCst);
    first.until("the lower limit", |status| status.concurrency <= 12);
    let second = rig.start(rig.engine().auto_concurrency(1000), handler);
    first.stop();
    limit.store(80, SeqCst);
    second.until("the higher limit", |status| status.concurrency >= 64);
    is_slow.set(false);
    assert!(rig.finish().is_empty());
}

#[test]
fn settings_that_cannot_keep_their_promise_together_are_refused_with_the_reason() {
    let rig = Rig::new(1);
    let (delays, holds) = ("retry.topic_delays = ['30s']", "dead_letter.policy = 'hold_key'");
    let (stdout, transactions) =
        ("[sink.stdout]", "sink.kafka = { topic = 't', delivery = 'exactly_once' }");
    for (settings, why) in [
        ([delays, "dead_letter.policy = 'stop'", stdout], "let later records pass"),
        ([delays, "dead_letter.policy = 'pause_partition'", stdout], "let later records pass"),
        ([delays, holds, stdout], "let later records pass"),
        (
            [delays, "", "sink.sqlite = { path = 'x', table = 't', mode = 'upsert' }"],
            "could undo a later one",
        ),
        ([holds, "processing.ordering = 'none'", stdout], "needs ordering"),
        ([holds, "dead_letter.payload = 'reference'", stdout], "are copied to a topic"),
        ([holds, "", transactions], "a transaction puts off"),
        (
            ["source.properties.'isolation.level' = 'read_uncommitted'", "", transactions],
            "needs read_committed",
        ),
        (["processing.rate_limit = 0", "", stdout], "at least 0.01"),
        (["processing.concurrency = 'automatic'", "", stdout], r#"or "auto""#),
    ] {
        let mut check = rig.binary("check --offline", &settings.join("\n"));
        assert_eq!(check.wait(), Some(2));
        assert_mentions(&check.stderr(), &[why, "has 1 problem"]);
    }
}
