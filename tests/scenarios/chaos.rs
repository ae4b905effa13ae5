//! Three engine processes on three brokers, while members, brokers and connections fail.

use std::thread::sleep;

use weirline_testkit::{
    Cluster, ClusterOptions, HttpServer, Message, Place, Process, Request, wait_until,
};

use crate::rig::*;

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
fn serve(rig: &Rig) -> HttpServer {
    let (checker, topic) = (rig.checker.clone(), rig.topic.clone());
    HttpServer::start(move |request: Request| {
        let text = str::from_utf8(&request.body).unwrap().trim_matches(['[', ']']);
        let numbers: Vec<usize> = text.split(',').map(|number| number.parse().unwrap()).collect();
        let call = checker.begin(
            numbers
                .iter()
                .map(|n| Place::new(&topic, (n % PARTITIONS) as i32, (n / PARTITIONS) as i64)),
        );
        async move {
            tokio::time::sleep(ms(20)).await;
            if numbers.iter().any(|n| n % 5003 == 7) {
                return 422;
            }
            call.applied();
            200
        }
    })
}

/// The broker that leads the group's partition of the offsets topic.
fn coordinator(rig: &Rig) -> usize {
    let java_hash =
        rig.group.bytes().fold(0i32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    let leaders = rig.kafka.leaders("__consumer_offsets");
    leaders[java_hash.unsigned_abs() as usize % leaders.len()].0 as usize
}

#[test]
fn nothing_is_lost_or_reordered() {
    let (faults, records) = scaled((6, 60_000), (108, 2_052_000));
    let settings = [
        "broker.session.timeout.ms=4000",
        "broker.heartbeat.interval.ms=500",
        "min.insync.replicas=2",
    ];
    let options = ClusterOptions {
        brokers: 3,
        proxied: true,
        settings: settings.map(String::from).into(),
        ..ClusterOptions::default()
    };
    let mut cluster = Cluster::start(options);
    let rig = Rig::on(cluster.client(), PARTITIONS, &[]);
    let server = serve(&rig);
    let settings = format!(
        "sink.http.url = {:?}\nbatch.max_records = 25\nprocessing.concurrency = {CONCURRENCY}\n\
         source.properties.'session.timeout.ms' = 6000",
        server.url()
    );
    let start = || {
        let member = rig.binary("run", &settings);
        wait_until("a member to join", || member.stderr().contains("assigned"));
        member
    };
    let mut members: Vec<Process> = (0..3).map(|_| start()).collect();

    use Fault::*;
    let kinds =
        [KillMember, FreezeMember, RestartMember, CutConnections, KillLeader, KillCoordinator];
    let mut rng = fastrand::Rng::with_seed(7);
    let mut plan = kinds.repeat(faults / kinds.len());
    rng.shuffle(&mut plan);
    for (round, &fault) in plan.iter().enumerate() {
        let numbers = round * records / faults..(round + 1) * records / faults;
        let applied = rig.checker.applied();
        rig.send(&Vec::from_iter(numbers.map(|n| {
            Message::new((n % PARTITIONS) as i32, (n % KEYS).to_string(), n.to_string())
        })));
        wait_until("work in flight", || rig.checker.applied() > applied);
        let member = rng.usize(..3);
        match fault {
            KillMember | RestartMember => {
                members[member].signal(if fault == KillMember { "KILL" } else { "TERM" });
                assert_eq!(members[member].wait(), (fault == RestartMember).then_some(0));
                members[member] = start();
            }
            FreezeMember => {
                members[member].signal("STOP");
                sleep(ms(rng.u64(5000..10_000)));
                members[member].signal("CONT");
            }
            CutConnections => (0..3).for_each(|broker| cluster.proxy(broker).cut()),
            KillLeader | KillCoordinator => {
                let leader = rig.kafka.leaders(&rig.topic)[rng.usize(..PARTITIONS)].0 as usize;
                let broker = if fault == KillLeader { leader } else { coordinator(&rig) };
                cluster.kill(broker);
                let all_have = |copies| {
                    [&*rig.topic, "__consumer_offsets"]
                        .iter()
                        .flat_map(|topic| rig.kafka.leaders(topic))
                        .all(|(_, found)| found == copies)
                };
                wait_until("a new leader", || all_have(2));
                cluster.launch(broker);
                wait_until("the broker to catch up", || all_have(3));
            }
        }
        assert!(members.iter_mut().all(|member| member.exit_status().is_none()), "a member exited");
    }

    rig.wait_until_drained();
    let verdict = rig.verdict();
    println!("{records} records, {faults} faults: {verdict}");
    assert!(
        verdict.lost.is_empty() && verdict.reordered.is_empty() && verdict.unexpected.is_empty(),
        "{verdict}"
    );
    // Only a request that was on its way when its member died or froze can land late.
    assert!(
        verdict.overlapped.len() + verdict.stale.len() <= faults / 3 * CONCURRENCY * 25,
        "{verdict}"
    );
    assert!(
        rig.dead_letters().iter().all(|letter| letter.header("x-error-class") == Some("Rejected"))
    );
}
