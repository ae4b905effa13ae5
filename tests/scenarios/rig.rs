//! A topic and a group for one test, engines on them, and the checker that watches it all.

use std::fmt::Debug;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use rdkafka::consumer::BaseConsumer;
use rdkafka::producer::FutureProducer;
use tempfile::TempDir;
use weirline::{Builder, Engine, Error, Failure, Handle, PartitionStatus, Record, Status};
use weirline_testkit::{
    Answer, Checker, HttpServer, Kafka, Message, Place, Process, Request, Stored, Verdict, unique,
    wait_for, wait_until,
};

/// `full` when the long scenarios are asked for.
pub(crate) fn scaled<T>(short: T, full: T) -> T {
    if std::env::var_os("WEIRLINE_TEST_FULL").is_some() { full } else { short }
}

pub(crate) const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Gives up only when `progress` stands still, as a backlog may take any time on a busy machine.
#[track_caller]
pub(crate) fn wait_to_reach<T: PartialEq + Debug>(what: &str, goal: T, progress: impl Fn() -> T) {
    let mut seen = progress();
    while seen != goal {
        let what = format!("{what} to reach {goal:?}, after {seen:?}");
        seen = wait_for(&what, || Some(progress()).filter(|now| *now != seen));
    }
}

pub(crate) fn place(record: &Record) -> Place {
    Place::new(record.topic(), record.partition(), record.offset())
}

pub(crate) fn is(record: &Record, value: &str) -> bool {
    record.value() == Some(value.as_bytes())
}

pub(crate) async fn hang() -> Result<(), Failure> {
    std::future::pending().await
}

/// Rejects records whose value is `bad`.
pub(crate) async fn reject_bad(record: Record) -> Result<(), Failure> {
    if is(&record, "bad") { Err(Failure::reject("it is bad")) } else { Ok(()) }
}

/// A switch that a test flips and a handler reads.
#[derive(Clone, Copy)]
pub(crate) struct Switch(&'static AtomicBool);

impl Switch {
    pub(crate) fn new(on: bool) -> Self {
        Self(Box::leak(Box::new(AtomicBool::new(on))))
    }

    pub(crate) fn set(self, on: bool) {
        self.0.store(on, SeqCst);
    }

    pub(crate) fn is_on(self) -> bool {
        self.0.load(SeqCst)
    }

    pub(crate) async fn wait_while_on(self) {
        while self.is_on() {
            tokio::time::sleep(ms(10)).await;
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Counter(&'static AtomicUsize);

impl Counter {
    pub(crate) fn new() -> Self {
        Self(Box::leak(Box::default()))
    }

    /// Gives the new count.
    pub(crate) fn add(self) -> usize {
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub(crate) fn get(self) -> usize {
        self.0.load(SeqCst)
    }
}

/// An engine on a thread of its own.
pub(crate) struct Running {
    pub(crate) handle: Handle,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

impl Running {
    pub(crate) fn start<F>(engine: Builder, run: impl FnOnce(Builder) -> F) -> Self
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let (handle, run) = (engine.handle(), run(engine));
        Self { handle, thread: Some(std::thread::spawn(|| pollster::block_on(run))) }
    }

    #[track_caller]
    pub(crate) fn until(&self, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
        wait_for(what, || {
            let has_ended = self.thread.as_ref().is_some_and(JoinHandle::is_finished);
            let status = Some(self.handle.status()).filter(&holds);
            assert!(status.is_some() || !has_ended, "the engine ended before {what}");
            status
        })
    }

    #[track_caller]
    pub(crate) fn partition(
        &self,
        number: i32,
        holds: impl Fn(&PartitionStatus) -> bool,
    ) -> PartitionStatus {
        let find = |status: &Status| {
            status.partitions.iter().find(|p| p.partition == number && holds(p)).cloned()
        };
        find(&self.until("a partition's state", |status| find(status).is_some())).unwrap()
    }

    /// Waits for it to end by itself.
    #[track_caller]
    pub(crate) fn outcome(mut self) -> Result<(), Error> {
        wait_until("the engine to end", || self.thread.as_ref().unwrap().is_finished());
        self.thread.take().unwrap().join().unwrap()
    }

    #[track_caller]
    pub(crate) fn stop(self) -> Status {
        let handle = self.handle.clone();
        handle.stop();
        self.outcome().unwrap();
        handle.status()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let (true, Some(thread)) = (std::thread::panicking(), self.thread.take()) {
            let status = serde_json::to_string(&self.handle.status()).unwrap();
            eprintln!("status: {status:.3000}");
            if thread.is_finished() {
                eprintln!("outcome: {:?}", thread.join());
            }
        }
        self.handle.stop();
    }
}

pub(crate) struct Rig {
    pub(crate) kafka: Kafka,
    pub(crate) topic: String,
    pub(crate) group: String,
    pub(crate) dead_letter_topic: String,
    pub(crate) checker: Checker,
    pub(crate) onlooker: BaseConsumer,
    pub(crate) producer: FutureProducer,
    pub(crate) partitions: usize,
    pub(crate) folder: TempDir,
    dead_letters_seen: parking_lot::Mutex<Vec<Stored>>,
}

impl Rig {
    pub(crate) fn new(partitions: usize) -> Self {
        Self::on(Kafka::shared(), partitions, &[])
    }

    pub(crate) fn on(kafka: Kafka, partitions: usize, topic_config: &[(&str, &str)]) -> Self {
        let (topic, group) = (unique("payments"), unique("billing"));
        kafka.create(&topic, partitions as i32, topic_config);
        Self {
            dead_letter_topic: format!("{group}.dlq"),
            checker: Checker::default(),
            onlooker: kafka.consumer(&group),
            producer: kafka.producer(&[]),
            folder: TempDir::new().unwrap(),
            dead_letters_seen: Default::default(),
            kafka,
            topic,
            group,
            partitions,
        }
    }

    pub(crate) fn change_group(&mut self) {
        self.group = unique("billing");
        self.dead_letter_topic = format!("{}.dlq", self.group);
        self.onlooker = self.kafka.consumer(&self.group);
    }

    /// Produces records that the checker does not wait for.
    pub(crate) fn send_unchecked(&self, messages: &[Message]) -> Vec<Place> {
        Kafka::produce(&self.producer, &self.topic, messages)
    }

    pub(crate) fn send(&self, messages: &[Message]) -> Vec<Place> {
        let places = self.send_unchecked(messages);
        for (place, message) in places.iter().zip(messages) {
            self.checker.expect(place.clone(), message.key.as_deref());
        }
        places
    }

    /// Produces records whose timestamps are so many minutes ago.
    pub(crate) fn send_aged(&self, minutes: i64, messages: &[Message]) {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
        Kafka::produce_as_of(&self.producer, &self.topic, messages, Some(now - minutes * 60_000));
    }

    /// Records that take turns over `keys` keys, which take turns over the partitions.
    pub(crate) fn messages(
        &self,
        count: usize,
        keys: usize,
        value: impl Fn(usize) -> String,
    ) -> Vec<Message> {
        let one = |n| {
            Message::new((n % keys % self.partitions) as i32, format!("key-{}", n % keys), value(n))
        };
        (0..count).map(one).collect()
    }

    pub(crate) fn send_good(&self, count: usize, keys: usize) -> Vec<Place> {
        self.send(&self.messages(count, keys, |_| "good".into()))
    }

    /// Sends good records of other keys until `done`.
    #[track_caller]
    pub(crate) fn keep_busy_until(&self, what: &str, done: impl Fn() -> bool) {
        wait_until(what, || {
            self.send(&[Message::new(0, unique("other"), "good")]);
            done()
        });
    }

    /// With budgets that run out in well under a second.
    pub(crate) fn engine(&self) -> Builder {
        Engine::builder(self.kafka.brokers(), &self.group)
            .topic(&self.topic)
            .commit_interval(ms(50))
            .retry_attempts(3)
            .retry_backoff(ms(20))
            .retry_max_backoff(ms(200))
    }

    /// Runs a handler whose calls the checker sees.
    pub(crate) fn start<F, Fut>(&self, engine: Builder, handler: F) -> Running
    where
        F: Fn(Record) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send,
    {
        let (checker, handler) = (self.checker.clone(), Arc::new(handler));
        let checked = move |record: Record| {
            let (call, handler) = (checker.begin([place(&record)]), handler.clone());
            async move { handler(record).await.map(|()| call.applied()) }
        };
        Running::start(engine, |engine| engine.run(checked))
    }

    /// An endpoint whose calls the checker sees.
    pub(crate) fn serve<F, Fut>(&self, answer: F) -> HttpServer
    where
        F: Fn(Request) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output: Into<Answer> + Send> + Send,
    {
        self.serve_on(HttpServer::unused_port(), answer)
    }

    pub(crate) fn serve_on<F, Fut>(&self, port: u16, answer: F) -> HttpServer
    where
        F: Fn(Request) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output: Into<Answer> + Send> + Send,
    {
        let checker = self.checker.clone();
        HttpServer::start_on(port, move |request: Request| {
            let (call, answer) = (checker.begin([request.place()]), answer.clone());
            async move {
                let answer: Answer = answer(request).await.into();
                if (200..300).contains(&answer.status) {
                    call.applied();
                }
                answer
            }
        })
    }

    /// Runs the binary on a config of this topic and group. `settings` are lines of dotted keys.
    pub(crate) fn binary(&self, arguments: &str, settings: &str) -> Process {
        Process::start(&mut self.command(arguments, settings))
    }

    pub(crate) fn command(&self, arguments: &str, settings: &str) -> Command {
        let path = self.folder.path().join(unique("config"));
        let (brokers, topic, group) = (self.kafka.brokers(), &self.topic, &self.group);
        let source = format!(
            "kafka.brokers = {brokers:?}\nsource.topics = [{topic:?}]\nsource.group = {group:?}"
        );
        std::fs::write(&path, format!("{source}\n{settings}")).unwrap();
        let mut command = weirline(arguments);
        command.arg("-c").arg(path);
        command
    }

    /// Each partition's commit, or -1.
    pub(crate) fn committed(&self) -> Vec<i64> {
        let commits = self.kafka.commits(&self.onlooker, &self.topic);
        commits.into_iter().map(|commit| commit.map_or(-1, |(offset, _)| offset)).collect()
    }

    #[track_caller]
    pub(crate) fn wait_for_commits(&self, expected: &[i64]) {
        wait_to_reach("the commits", expected.to_vec(), || self.committed());
    }

    #[track_caller]
    pub(crate) fn wait_until_drained(&self) {
        self.wait_for_commits(&self.kafka.ends(&self.topic));
    }

    /// All dead letters so far, which the checker is told of.
    pub(crate) fn dead_letters(&self) -> Vec<Stored> {
        let all = self.kafka.read(&self.dead_letter_topic);
        let mut known = std::mem::replace(&mut *self.dead_letters_seen.lock(), all.clone());
        for letter in &all {
            match known.iter().position(|old| old.message == letter.message) {
                Some(at) => drop(known.swap_remove(at)),
                None => self.checker.dead_letter(letter.origin()),
            }
        }
        all
    }

    pub(crate) fn verdict(&self) -> Verdict {
        self.dead_letters();
        self.checker.verdict()
    }

    /// Waits for the commit to reach the end, checks that each record was handled once and in
    /// order, and gives the dead letters.
    #[track_caller]
    pub(crate) fn finish(&self) -> Vec<Stored> {
        self.wait_until_drained();
        let letters = self.dead_letters();
        let verdict = self.checker.verdict();
        assert!(verdict.is_perfect(), "{verdict}");
        letters
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::env::var_os("WEIRLINE_TEST_BROKERS")
            .is_some_and(|named| named == self.kafka.brokers())
        {
            let private = ["replay", "holds", "retry-1", "retry-2"]
                .map(|name| format!("{}.{name}", self.topic));
            let own = private.iter().map(String::as_str).chain(["dlq", "review"]);
            own.for_each(|name| self.kafka.delete(&format!("{}.{name}", self.group)));
            self.kafka.delete(&self.topic);
        }
    }
}

pub(crate) fn weirline(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirline-under-test"));
    command.args(arguments.split_whitespace()).env_remove("RUST_LOG");
    command
}

/// Where a process says that its admin port or its console is.
#[track_caller]
pub(crate) fn address_in(process: &Process) -> String {
    wait_for("its port", || {
        let said = process.stdout() + &process.stderr();
        Some(format!("http://{}", said.split_once(" is at http://")?.1.split_once(['\n', '"'])?.0))
    })
}

/// The status code and the body.
pub(crate) fn get(url: &str) -> Option<(u16, String)> {
    let answer =
        reqwest::blocking::Client::builder().no_proxy().build().unwrap().get(url).send().ok()?;
    Some((answer.status().as_u16(), answer.text().ok()?))
}

pub(crate) fn origins(letters: &[Stored]) -> Vec<Place> {
    let mut places: Vec<_> = letters.iter().map(Stored::origin).collect();
    places.sort();
    places
}

#[track_caller]
pub(crate) fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
