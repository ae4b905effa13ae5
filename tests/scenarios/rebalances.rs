//! P2 and P7 through hand-overs: no key on two members at once, and nothing repeated.

use std::thread::sleep;

use weirline::{Builder, Failure, Record};
use weirline_testkit::{Cluster, ClusterOptions, wait_until};

use crate::rig::*;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Eager,
    Cooperative,
    Consumer,
    Static,
}

impl Protocol {
    pub(crate) fn engine(self, rig: &Rig, member: usize) -> Builder {
        let engine = rig.engine().commit_interval(ms(10)).memory(1 << 20).concurrency(16);
        match self {
            Self::Eager => engine
                .property("partition.assignment.strategy", "range")
                .property("heartbeat.interval.ms", "100"),
            Self::Cooperative => engine.property("heartbeat.interval.ms", "100"),
            Self::Consumer => engine.property("group.protocol", "consumer"),
            Self::Static => engine.property("group.instance.id", format!("member-{member}")),
        }
    }
}

/// Slow enough for calls to be in flight, and records to be done out of order, at each hand-over.
async fn work(record: Record, slow: Switch) -> Result<(), Failure> {
    if slow.is_on() {
        tokio::time::sleep(ms(20 + record.offset() as u64 % 5 * 20)).await;
    }
    match record.offset() % 100 {
        7 if record.attempt() == 1 && slow.is_on() => Err(Failure::unavailable("once")),
        33 => Err(Failure::reject("bad")),
        _ => Ok(()),
    }
}

fn has_work(status: &weirline::Status) -> bool {
    status.partitions.iter().any(|partition| partition.applied > 0)
}

fn a_second_member_comes_and_goes(rig: &Rig, protocol: Protocol, times: usize) {
    rig.send(&rig.messages(3000 * times, 120, |_| "x".repeat(200)));
    let slow = Switch::new(true);
    let first = rig.start(protocol.engine(rig, 0), move |record| work(record, slow));
    for _ in 0..times {
        first.until("all partitions", |status| status.partitions.len() == 6 && has_work(status));
        let second = rig.start(protocol.engine(rig, 1), move |record| work(record, slow));
        second.until("work of its own", has_work);
        let status = second.stop();
        assert_eq!((status.in_flight, status.memory_bytes), (0, 0));
    }
    slow.set(false);
    rig.finish();
    first.until("its slots and memory back", |status| {
        (status.in_flight, status.memory_bytes) == (0, 0)
    });
    assert!(first.stop().rebalances as usize >= times);
}

#[test]
fn eager_hand_overs_repeat_nothing() {
    a_second_member_comes_and_goes(&Rig::new(6), Protocol::Eager, scaled(6, 30));
}

#[test]
fn cooperative_hand_overs_repeat_nothing() {
    a_second_member_comes_and_goes(&Rig::new(6), Protocol::Cooperative, scaled(6, 30));
}

#[test]
fn consumer_protocol_hand_overs_repeat_nothing() {
    a_second_member_comes_and_goes(&Rig::new(6), Protocol::Consumer, scaled(6, 30));
}

#[test]
fn the_defaults_work_on_kafka_2_8() {
    let cluster = Cluster::start(ClusterOptions { version: "2.8.2", ..ClusterOptions::default() });
    a_second_member_comes_and_goes(&Rig::on(cluster.client(), 6, &[]), Protocol::Cooperative, 2);
}

#[test]
fn three_members_restart_in_turn_with_no_exit_and_no_repeat() {
    for protocol in [Protocol::Eager, Protocol::Cooperative, Protocol::Consumer, Protocol::Static] {
        let rig = Rig::new(6);
        let slow = Switch::new(true);
        let start =
            |member| rig.start(protocol.engine(&rig, member), move |record| work(record, slow));
        let mut members: Vec<_> = (0..3).map(start).collect();
        wait_until("an even split", || {
            members.iter().all(|member| member.handle.status().partitions.len() == 2)
        });
        rig.send_good(30_000, 120);
        for turn in 0..scaled(3, 15) {
            members[0].until("work of its own", has_work);
            let before = members[1].handle.status().rebalances;
            members.remove(0).stop();
            members.push(start(turn % 3));
            members[2].until("work of its own", has_work);
            assert!(
                protocol != Protocol::Static || members[0].handle.status().rebalances == before
            );
        }
        slow.set(false);
        rig.finish();
        members.into_iter().for_each(|member| drop(member.stop()));
    }
}

#[test]
fn a_revoke_starts_no_new_work() {
    let rig = Rig::new(2);
    rig.send_good(2000, 2);
    let slow = Switch::new(true);
    let handler = move |_| async move {
        tokio::time::sleep(ms(if slow.is_on() { 1000 } else { 0 })).await;
        Ok(())
    };
    // Were the key's queue worked off first, this would outlast the test's patience.
    let first = rig.start(rig.engine().shutdown_timeout(ms(600_000)), handler);
    first.until("work", has_work);
    let second = rig.start(rig.engine(), handler);
    second.until("work of its own", has_work);
    slow.set(false);
    rig.wait_until_drained();
    assert!(rig.verdict().is_perfect());
    first.stop();
    second.stop();
}

#[test]
fn a_hand_over_that_waits_for_a_hung_call_does_not_lose_the_member_its_place() {
    let rig = Rig::new(2);
    rig.send_good(2, 2);
    let engine = || rig.engine().property("max.poll.interval.ms", "8000").timeout(ms(600_000));
    let first = rig.start(engine(), |_| hang());
    first.until("two hung calls", |status| status.in_flight == 2);
    let second = rig.start(engine(), reject_bad);
    second.until("its record", |status| status.applied == 1);

    let kept = &first.handle.status().partitions[0];
    assert!(kept.blocked_by.as_ref().is_some_and(|record| record.attempts == 1), "{kept:?}");
    assert!(rig.verdict().overlapped.is_empty());
}

#[test]
fn a_frozen_member_wakes_and_neither_runs_nor_commits_what_it_has_lost() {
    let settings =
        ["group.consumer.min.session.timeout.ms=6000", "group.consumer.session.timeout.ms=6000"];
    let cluster = Cluster::start(ClusterOptions {
        settings: settings.map(String::from).into(),
        ..ClusterOptions::default()
    });
    for property in ["'session.timeout.ms' = 6000", "'group.protocol' = 'consumer'"] {
        let rig = Rig::on(cluster.client(), 2, &[]);
        rig.send_good(2000, 20);
        let calls = Counter::new();
        let slow = rig.serve(move |_| async move {
            calls.add();
            tokio::time::sleep(ms(200)).await;
            200
        });
        let quick = rig.serve(|_| async { 200 });
        let start = |url| {
            rig.binary("run", &format!("sink.http.url = {url:?}\nsource.properties.{property}\nprocessing.concurrency = 4"))
        };
        let mut frozen = start(slow.url());
        wait_until("some work", || calls.get() > 20);
        frozen.signal("STOP");
        let mut other = start(quick.url());
        rig.wait_for_commits(&[1000, 1000]);
        // An empty group accepts a commit from anyone.
        other.signal("TERM");
        other.wait();

        let before = calls.get();
        frozen.signal("CONT");
        wait_until("it to rejoin", || frozen.stderr().matches("assigned").count() == 2);
        sleep(ms(1500));
        // Requests that it was writing as it froze can still land.
        assert!(calls.get() - before <= 4, "{} more calls", calls.get() - before);
        assert_eq!(rig.committed(), [1000, 1000]);
    }
}

#[test]
fn a_member_that_its_twin_fences_off_ends_with_an_error() {
    let rig = Rig::new(1);
    let first = rig.start(Protocol::Static.engine(&rig, 0), reject_bad);
    first.until("its partition", |status| status.partitions.len() == 1);
    let twin = rig.start(Protocol::Static.engine(&rig, 0), reject_bad);
    assert_mentions(&first.outcome().unwrap_err().to_string().to_lowercase(), &["fenced"]);
    rig.send_good(10, 2);
    rig.finish();
    twin.stop();
}
