//! Engine processes on three brokers, while members, brokers and connections fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;

use parking_lot::Mutex;
use weirline::{State, Status};
use weirline_testkit::{
    Cluster, ClusterOptions, HttpServer, Message, Place, Process, Request, Stored, Verdict,
    wait_until,
};

use crate::rig::*;
use crate::transactions::expect_each_once;

const PARTITIONS: usize = 12;
const KEYS: usize = 6000;
const CONCURRENCY: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    KillMember,
    FreezeMember,
    RestartMember,
    CutConnections,
    KillLeader,
    KillCoordinator,
}

/// Each value is its record's number, from which its place follows.
fn place_of(topic: &str, n: usize) -> Place {
    Place::new(topic, (n % PARTITIONS) as i32, (n / PARTITIONS) as i64)
}

fn is_bad(n: usize) -> bool {
    n % 1009 == 7
}

/// `refusal` is the answer to a bad record, if there is any.
fn serve(rig: &Rig, refusal: impl Fn(usize) -> Option<u16> + Send + Sync + 'static) -> HttpServer {
    let (checker, topic, refusal) = (rig.checker.clone(), rig.topic.clone(), Arc::new(refusal));
    HttpServer::start(move |request: Request| {
        let text = str::from_utf8(&request.body).unwrap().trim_matches(['[', ']']);
        let numbers: Vec<usize> = text.split(',').map(|number| number.parse().unwrap()).collect();
        let call = checker.begin(numbers.iter().map(|&n| place_of(&topic, n)));
        let refused = numbers.into_iter().filter(|&n| is_bad(n)).find_map(&*refusal);
        async move {
            tokio::time::sleep(ms(20)).await;
            refused.unwrap_or_else(|| {
                call.applied();
                200
            })
        }
    })
}

fn into(server: &HttpServer) -> String {
    format!("sink.http.url = {:?}\nbatch.max_records = 25", server.url())
}

/// A consumer group with a topic of its own.
struct Group<'a> {
    rig: &'a Rig,
    settings: String,
    members: Vec<Process>,
}

impl<'a> Group<'a> {
    fn start(rig: &'a Rig, size: usize, settings: String) -> Self {
        let settings = format!("source.properties.'session.timeout.ms' = 6000\n{settings}");
        let mut group = Self { rig, settings, members: Vec::new() };
        group.members = (0..size).map(|_| group.rig.binary("run", &group.settings)).collect();
        wait_until("the members to join", || {
            group.members.iter().all(|it| it.stderr().contains("assigned"))
        });
        group
    }
}

fn three_brokers() -> Cluster {
    let settings = [
        "broker.session.timeout.ms=4000",
        "broker.heartbeat.interval.ms=500",
        "min.insync.replicas=2",
    ];
    let settings = settings.map(String::from).into();
    Cluster::start(ClusterOptions {
        brokers: 3,
        proxied: true,
        settings,
        ..ClusterOptions::default()
    })
}

/// The broker that leads the group's partition of the offsets topic.
fn coordinator(rig: &Rig) -> usize {
    let java_hash =
        rig.group.bytes().fold(0i32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    let leaders = rig.kafka.leaders("__consumer_offsets");
    leaders[java_hash.unsigned_abs() as usize % leaders.len()].0 as usize
}

/// Sends each group its records, and strikes all of them while those are in flight. `after` is told
/// how many were sent, once the cluster has recovered.
fn unleash(
    cluster: &mut Cluster,
    groups: &mut [Group<'_>],
    (faults, records): (usize, usize),
    after: impl Fn(usize),
) {
    use Fault::*;
    let kinds =
        [KillMember, FreezeMember, RestartMember, CutConnections, KillLeader, KillCoordinator];
    let mut rng = fastrand::Rng::with_seed(7);
    let mut plan = kinds.repeat(faults / kinds.len());
    rng.shuffle(&mut plan);
    for (round, &fault) in plan.iter().enumerate() {
        let numbers = round * records / faults..(round + 1) * records / faults;
        let message =
            |n: usize| Message::new((n % PARTITIONS) as i32, (n % KEYS).to_string(), n.to_string());
        let (messages, applied) =
            (Vec::from_iter(numbers.clone().map(message)), groups[0].rig.checker.applied());
        groups.iter().rev().for_each(|group| drop(group.rig.send(&messages)));
        wait_until("work in flight", || groups[0].rig.checker.applied() > applied);
        let member = rng.usize(..groups[0].members.len());
        let mut signal =
            |name| groups.iter_mut().for_each(|group| group.members[member].signal(name));
        match fault {
            KillMember | RestartMember => {
                signal(if fault == KillMember { "KILL" } else { "TERM" });
                for Group { rig, settings, members } in &mut *groups {
                    assert_eq!(members[member].wait(), (fault == RestartMember).then_some(0));
                    members[member] = rig.binary("run", settings);
                }
                wait_until("them to join", || {
                    groups.iter().all(|it| it.members[member].stderr().contains("assigned"))
                });
            }
            FreezeMember => {
                signal("STOP");
                sleep(ms(rng.u64(5000..10_000)));
                signal("CONT");
            }
            CutConnections => (0..3).for_each(|broker| cluster.proxy(broker).cut()),
            KillLeader | KillCoordinator => {
                let rig = groups[rng.usize(..groups.len())].rig;
                let leader = rig.kafka.leaders(&rig.topic)[rng.usize(..PARTITIONS)].0 as usize;
                let broker = if fault == KillLeader { leader } else { coordinator(rig) };
                cluster.kill(broker);
                let all_have = |copies| {
                    let topics = [&*rig.topic, "__consumer_offsets"];
                    topics
                        .iter()
                        .flat_map(|topic| rig.kafka.leaders(topic))
                        .all(|(_, found)| found == copies)
                };
                wait_until("a new leader", || all_have(2));
                cluster.launch(broker);
                wait_until("the broker to catch up", || all_have(3));
            }
        }
        let mut members = groups.iter_mut().flat_map(|group| &mut group.members);
        assert!(members.all(|member| member.exit_status().is_none()), "a member exited");
        after(numbers.end);
    }
}

fn evict_what_pauses(member: &Process) {
    let url = address_in(member);
    let status: Status = serde_json::from_str(&get(&format!("{url}/status")).unwrap().1).unwrap();
    for it in status.partitions.into_iter().filter(|it| it.state == State::Paused) {
        let (partition, offset) = (it.partition, it.blocked_by.map_or(-1, |by| by.offset));
        let command = format!("evict --admin {url} --partition {partition} --offset {offset}");
        weirline(&command).output().unwrap();
    }
}

#[track_caller]
fn assert_in_order(verdict: &Verdict, faults: usize) {
    println!("{faults} faults: {verdict}");
    assert!(
        verdict.lost.is_empty() && verdict.reordered.is_empty() && verdict.unexpected.is_empty(),
        "{verdict}"
    );
    // Only a request that was on its way when its member died or froze can land late.
    assert!(
        verdict.overlapped.len() + verdict.stale.len() <= faults / 3 * CONCURRENCY * 25,
        "{verdict}"
    );
}

#[test]
fn nothing_is_lost_or_reordered() {
    let (size, mut cluster) = (scaled((6, 60_000), (108, 2_052_000)), three_brokers());
    let rig = Rig::on(cluster.client(), PARTITIONS, &[]);
    let server = serve(&rig, |_| Some(422));
    let settings = format!("{}\nprocessing.concurrency = {CONCURRENCY}", into(&server));
    let mut groups = [Group::start(&rig, 3, settings)];
    unleash(&mut cluster, &mut groups, size, |_| {});
    rig.wait_until_drained();
    assert_in_order(&rig.verdict(), size.0);
    assert!(
        rig.dead_letters().iter().all(|letter| letter.header("x-error-class") == Some("Rejected"))
    );
}

#[test]
fn every_policy_keeps_its_promises() {
    let (size, mut cluster) = (scaled((6, 24_000), (36, 216_000)), three_brokers());
    let [holding, postponing, transacting, pausing] =
        [(); 4].map(|()| Rig::on(cluster.client(), PARTITIONS, &[]));

    // A bad record is mended a round after its own, so that its key's next ones follow it.
    static MENDED_BELOW: AtomicUsize = AtomicUsize::new(0);
    let strict = serve(&holding, |n| (n >= MENDED_BELOW.load(SeqCst)).then_some(422));
    let holds = format!(
        "{}\nprocessing.concurrency = {CONCURRENCY}\ndead_letter.policy = 'hold_key'",
        into(&strict)
    );
    let calls = Mutex::new(BTreeMap::<usize, u32>::new());
    let flaky = serve(&postponing, move |n| {
        (*calls.lock().entry(n).and_modify(|seen| *seen += 1).or_default() < 9).then_some(500)
    });
    let retries = format!(
        "{}\nprocessing = {{ concurrency = 'auto', rate_limit = 4000 }}\nretry = {{ attempts = 1, topic_delays = {:?} }}",
        into(&flaky),
        ["500ms"; 5]
    );
    transacting.kafka.create("clean", 3, &[]);
    let transactions =
        "sink.kafka = { topic = 'clean', delivery = 'exactly_once' }\nprocessing.rate_limit = 1500";
    let picky = serve(&pausing, |_| Some(422));
    let pauses = format!(
        "{}\nprocessing.concurrency = {CONCURRENCY}\ndead_letter.policy = 'pause_partition'",
        into(&picky)
    );
    let mut groups = [
        Group::start(&holding, 2, holds.clone()),
        Group::start(&postponing, 2, retries),
        Group::start(&transacting, 2, transactions.into()),
        Group::start(&pausing, 2, pauses),
    ];
    let review = |mended_below| {
        MENDED_BELOW.store(mended_below, SeqCst);
        for command in ["recover --until-caught-up", "dlq replay --all --yes"] {
            assert_eq!(holding.binary(command, &holds).wait(), Some(0));
        }
    };
    unleash(&mut cluster, &mut groups, size, |sent| {
        review(sent.saturating_sub(2 * size.1 / size.0))
    });

    wait_to_reach("the released records", size.1, || {
        review(usize::MAX);
        holding.checker.applied()
    });
    assert_in_order(&holding.checker.verdict(), size.0);
    let followers = holding.kafka.read(&holding.dead_letter_topic).into_iter();
    assert_ne!(
        followers.filter(|letter| letter.header("x-error-class") == Some("HeldKey")).count(),
        0
    );

    assert!(pausing.dead_letters().is_empty());
    wait_to_reach("the commits past each eviction", pausing.kafka.ends(&pausing.topic), || {
        groups[3].members.iter().for_each(evict_what_pauses);
        pausing.committed()
    });
    assert_in_order(&pausing.verdict(), size.0);
    assert_eq!(pausing.checker.applied(), (0..size.1).filter(|&n| !is_bad(n)).count());

    wait_to_reach("the records left to retry", 0, || postponing.verdict().lost.len());
    let first_stage = format!("{}.{}.retry-1", postponing.group, postponing.topic);
    assert_ne!(postponing.kafka.read(&first_stage).len(), 0);

    let number = |output: &Stored| {
        str::from_utf8(output.message.value.as_ref().unwrap()).unwrap().parse().unwrap()
    };
    assert!(
        expect_each_once(&transacting, "clean", |output| place_of(
            &transacting.topic,
            number(output)
        ))
        .is_empty()
    );
}
