//! The running engine: its threads and actors, and how they start and stop.

pub(crate) mod assignment;
mod catch_up;
mod committer;
mod feed;
pub(crate) mod fetch_wait;
mod gaps;
pub(crate) mod guests;
mod lease;
pub(crate) mod mailbox;
mod membership;
mod monitor;
mod partition_actor;
mod poll_loop;
mod publisher;
pub(crate) mod pulse;
mod releaser;
mod retry_actor;
pub(crate) mod shared;
pub(crate) mod stage;
mod starts;
mod supervisor;
mod surveyor;
mod transaction;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use rdkafka::consumer::Consumer as _;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use self::committer::Committer;
use self::membership::Membership;
use self::publisher::Publisher;
use self::shared::Shared;
use self::supervisor::Supervisor;
use crate::calls::handler::Handler;
use crate::calls::roster::Summons;
use crate::calls::threads::Threads;
use crate::calls::watchdog;
use crate::kafka::context::{CONSUMER, Context};
use crate::kafka::transactions::Transactor;
use crate::kafka::{Consumer, preparation, properties, raw};
use crate::settings::Settings;
use crate::{Error, Handle};

/// Leaving the group takes a round trip or two. Without it, the group waits out the session.
const LEAVE_TIME: Duration = Duration::from_secs(2);

/// Runs the engine on a thread of its own, and waits for it on the caller's executor.
pub(crate) async fn run<H: Handler>(
    settings: Settings,
    handler: Arc<H>,
    handle: Handle,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let stop = handle.stop.clone();
    let _stop_when_dropped = stop.clone().drop_guard();
    let (report, mut outcome) = oneshot::channel();
    let engine = move || drop(report.send(on_engine_thread(settings, handler, &handle)));
    let thread = std::thread::Builder::new().name("weirline-engine".into());
    thread.spawn(engine).map_err(Error::internal)?;

    let outcome = match select(&mut outcome, pin!(shutdown)).await {
        Either::Left((outcome, _)) => outcome,
        Either::Right(((), outcome)) => {
            stop.cancel();
            outcome.await
        }
    };
    outcome.map_err(|_| Error::internal("its thread panicked"))?
}

fn on_engine_thread<H: Handler>(
    settings: Settings,
    handler: Arc<H>,
    handle: &Handle,
) -> Result<(), Error> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().thread_name("weirline-kafka").build();
    let runtime = runtime.map_err(Error::internal)?;
    let threads = Threads::new(handler).map_err(Error::internal)?;
    let shared = Arc::new(Shared::new(settings, threads, handle.stop.clone()));
    handle.shared.get_or_init(|| shared.clone());

    let outcome = runtime.block_on(serve(&shared));
    // A request to a broker that is gone may still be blocking one of its threads.
    runtime.shutdown_background();
    let last = shared.board.lock().roster.close();
    shared.summon(Some(Summons::Hire(last)));
    shared.threads.close();
    outcome.and(shared.take_failure())
}

async fn serve(shared: &Arc<Shared>) -> Result<(), Error> {
    raw::check_release().map_err(Error::Kafka)?;
    let prepare = blocking(shared, |shared| {
        let plan = preparation::prepare(&shared.client, &shared.private_topics, &shared.stop)?;
        let transactor = shared.settings.transacts.then(|| Transactor::connect(&shared.settings));
        Ok::<_, Error>((plan, transactor.transpose()?))
    });
    let Some((plan, transactor)) = shared.stop.run_until_cancelled(prepare).await.transpose()?
    else {
        return Ok(());
    };
    let (settings, planned) = (&shared.settings, Arc::new(plan.partitions));
    let refused = |error| Error::Kafka(format!("the consumer cannot start: {error}"));
    let config = properties::consumer(settings, plan.reach);
    let connect = |shared: &Shared| Context::connect(&shared.settings, config, Some(CONSUMER));
    let Some(consumer) = shared.stop.run_until_cancelled(blocking(shared, connect)).await else {
        return Ok(());
    };
    let consumer: Arc<Consumer> = Arc::new(consumer?);
    let topics: Vec<_> = settings.topics.iter().map(String::as_str).collect();

    let sources = planned.iter().filter(|partition| settings.topics.contains(&partition.topic));
    shared.update(|scheduler, _| scheduler.set_group_partitions(sources.count()));
    let supervisor = Supervisor::start(shared).await?;
    if settings.uses_dead_letters() {
        let (publisher, inbox) = mpsc::unbounded_channel();
        supervisor.watch(Publisher::new(shared)?.serve(inbox));
        shared.publisher.get_or_init(|| publisher);
    }
    let committer = supervisor.spawn(Committer::new(shared, &consumer, transactor)).await?;
    supervisor.watch(watchdog::watch(shared.clone()));
    let mut helpers = vec![
        supervisor.watch(committer::keep_time(shared.clone(), committer.clone())),
        supervisor.watch(surveyor::survey(shared.clone(), consumer.clone())),
        supervisor.watch(monitor::watch(shared.clone(), consumer.clone())),
    ];
    helpers.extend(settings.tokens.clone().map(|tokens| supervisor.watch(tokens.keep_fresh())));
    helpers
        .extend(settings.holds_keys().then(|| supervisor.watch(releaser::serve(shared.clone()))));
    if settings.until_caught_up {
        let stop = catch_up::stop_when_caught_up(
            shared.clone(),
            consumer.clone(),
            committer.clone(),
            planned.clone(),
        );
        helpers.push(supervisor.watch(stop));
    }
    consumer.subscribe(&topics).map_err(refused)?;
    let (events, inbox) = mpsc::unbounded_channel();
    let poll_loop = poll_loop::spawn(shared.clone(), consumer.clone(), events)?;

    let membership =
        Membership { shared, consumer, supervisor, committer, poll_loop: &poll_loop, planned };
    if let Some(Err(error)) = shared.stop.run_until_cancelled(membership.follow(inbox)).await {
        shared.fail(error);
    }

    let deadline = Instant::now() + settings.shutdown_timeout;
    let leave_time = LEAVE_TIME.min(settings.shutdown_timeout / 8);
    helpers.iter().for_each(|helper| helper.abort());
    membership.release(&shared.assignments(), deadline - leave_time).await;
    supervisor::dismiss(&membership.committer);
    drop(membership);
    let deadline = deadline.min(Instant::now() + LEAVE_TIME);
    if timeout_at(deadline, poll_loop.close()).await.is_err() {
        tracing::warn!("stopping without having left the group, as the brokers do not answer");
    }
    Ok(())
}

/// Makes a blocking call to the Kafka client off the engine's thread.
pub(crate) async fn blocking<C, T>(on: &Arc<C>, call: impl FnOnce(&C) -> T + Send + 'static) -> T
where
    C: Send + Sync + 'static,
    T: Send + 'static,
{
    let on = on.clone();
    let answer = tokio::task::spawn_blocking(move || call(&on)).await;
    answer.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
