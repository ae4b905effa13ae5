//! The plain consumer of the incident: one record at a time, with a call to the partner's API on
//! its error path.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientContext, Message, Offset};
use weirline_cli::Exit;

use super::MEMBERS;
use crate::Result;
use crate::clock::{self, Nanos, SECOND};
use crate::history::{History, Lanes};
use crate::lab::{Cluster, Commits, Feed, Sighting};
use crate::member::Call;

/// What it takes to book a payment.
const WORK: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Diary {
    calls: Mutex<Vec<Call>>,
    set_aside: Mutex<Vec<Sighting>>,
    rebalances: Mutex<Vec<Nanos>>,
    assigned: AtomicI64,
    is_over: AtomicBool,
}

struct Context(Arc<Diary>);

impl ClientContext for Context {}

impl ConsumerContext for Context {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        match rebalance {
            Rebalance::Assign(given) => {
                self.0.assigned.fetch_add(given.count() as i64, Relaxed);
            }
            Rebalance::Revoke(taken) => {
                self.0.assigned.fetch_sub(taken.count() as i64, Relaxed);
                self.0.rebalances.lock().push(clock::now());
            }
            Rebalance::Error(_) => {}
        }
    }
}

pub(super) struct SerialGroup {
    diary: Arc<Diary>,
    threads: Vec<JoinHandle<()>>,
    commits: Commits,
}

#[derive(serde::Deserialize)]
struct Payment<'a> {
    occurred_at: &'a str,
}

impl SerialGroup {
    pub(super) fn start(
        cluster: &Cluster,
        feed: &Feed,
        max_poll: Duration,
        api: &str,
    ) -> Result<Self> {
        let (group, diary) = (cluster.new_group(), Arc::<Diary>::default());
        let milliseconds = |time: Duration| time.as_millis().to_string();
        let config = cluster.client(&[
            ("group.id", &group),
            ("auto.offset.reset", "earliest"),
            ("enable.auto.offset.store", "false"),
            ("heartbeat.interval.ms", "1000"),
            ("max.poll.interval.ms", &milliseconds(max_poll)),
            ("session.timeout.ms", &milliseconds(max_poll.min(Duration::from_secs(45)))),
        ]);
        let mut started =
            Self { diary, threads: Vec::new(), commits: Commits::of(cluster, &group, feed)? };
        for _ in 0..MEMBERS {
            let consumer: BaseConsumer<_> =
                config.create_with_context(Context(started.diary.clone())).map_err(Exit::failed)?;
            consumer.subscribe(&[&feed.topic]).map_err(Exit::failed)?;
            let client =
                reqwest::Client::builder().no_proxy().timeout(max_poll.mul_f64(1.2)).build();
            let request = client.map_err(Exit::failed)?.get(api);
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            started
                .threads
                .push(std::thread::spawn(move || runtime.block_on(consume(&consumer, &request))));
        }
        Ok(started)
    }

    pub(super) fn wait_until_formed(&self, partitions: u32) -> Result {
        clock::wait_for(60 * SECOND, || {
            Ok(self.diary.assigned.load(Relaxed) == i64::from(partitions))
        })
        .map(drop)
    }

    pub(super) fn settled(&self) -> u64 {
        (self.diary.calls.lock().len() + self.diary.set_aside.lock().len()) as u64
    }

    fn stop(&mut self) {
        self.diary.is_over.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }

    /// Also gives the times of its rebalances.
    pub(super) fn finish(mut self) -> Result<(History, Vec<Nanos>)> {
        self.stop();
        let Diary { calls, set_aside, rebalances, .. } = &*self.diary;
        let (calls, dead_letters) = (std::mem::take(&mut *calls.lock()), set_aside.lock().clone());
        let history =
            History { calls, dead_letters, commits: self.commits.read()?, lanes: Lanes::Key };
        Ok((history, rebalances.lock().clone()))
    }
}

impl Drop for SerialGroup {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn consume(consumer: &BaseConsumer<Context>, api: &reqwest::RequestBuilder) {
    let diary = &consumer.context().0;
    while !diary.is_over.load(Relaxed) {
        let Some(Ok(message)) = consumer.poll(Duration::from_millis(100)) else { continue };
        // Either fails if the partition has gone to another member.
        let _ = match handle(&message, diary, api).await {
            true => consumer.store_offset_from_message(&message),
            false => consumer.seek(
                message.topic(),
                message.partition(),
                Offset::Offset(message.offset()),
                Duration::ZERO,
            ),
        };
    }
}

/// Says whether the record is dealt with.
async fn handle(
    message: &BorrowedMessage<'_>,
    diary: &Diary,
    api: &reqwest::RequestBuilder,
) -> bool {
    let (began, partition, offset) = (clock::now(), message.partition(), message.offset());
    let payment = serde_json::from_slice::<Payment<'_>>(message.payload().unwrap_or_default());
    if payment.is_ok_and(|it| it.occurred_at.parse::<jiff::Timestamp>().is_ok()) {
        std::thread::sleep(WORK);
        let offsets = [offset as u32].into_iter().collect();
        diary.calls.lock().push(Call {
            began,
            ended: clock::now(),
            is_applied: true,
            partition: partition as u32,
            offsets,
        });
        return true;
    }
    let run_is_over = async {
        while !diary.is_over.load(Relaxed) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let has_answer = tokio::select! {
        answer = api.try_clone().expect("it has no body").send() => answer.is_ok(),
        () = run_is_over => false,
    };
    let sighting =
        Sighting { partition: partition as usize, offset: offset as usize, at: clock::now() };
    diary.set_aside.lock().extend(has_answer.then_some(sighting));
    has_answer
}
