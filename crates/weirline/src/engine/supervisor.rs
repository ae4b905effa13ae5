//! Turns the death of any actor or helper task into a stop with an error, never a quiet stall.
//!
//! Nothing is restarted in place: a new process starts from the safe prefix, with no state left
//! over from whatever went wrong.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use ractor::{Actor, ActorCell, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::task::AbortHandle;

use super::shared::Shared;
use crate::Error;

const DISMISSED: &str = "dismissed";

#[derive(Clone)]
pub(crate) struct Supervisor {
    shared: Arc<Shared>,
    root: ActorRef<()>,
}

impl Supervisor {
    pub(crate) async fn start(shared: &Arc<Shared>) -> Result<Self, Error> {
        let (root, _) =
            Actor::spawn(None, Root(shared.clone()), ()).await.map_err(Error::internal)?;
        Ok(Self { shared: shared.clone(), root })
    }

    pub(crate) async fn spawn<A: Actor<Arguments = ()>>(
        &self,
        actor: A,
    ) -> Result<ActorRef<A::Msg>, Error> {
        let spawned = Actor::spawn_linked(None, actor, (), self.root.get_cell()).await;
        Ok(spawned.map_err(Error::internal)?.0)
    }

    pub(crate) fn watch(
        &self,
        task: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) -> AbortHandle {
        let shared = self.shared.clone();
        let watched = AssertUnwindSafe(task).catch_unwind().map(move |outcome| {
            if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::internal("a task panicked")))
            {
                shared.fail(error);
            }
        });
        tokio::spawn(watched).abort_handle()
    }
}

/// Ends an actor that is no longer needed. Any other end is a death.
pub(crate) fn dismiss(actor: &ActorCell) {
    actor.stop(Some(DISMISSED.into()));
}

struct Root(Arc<Shared>);

impl Actor for Root {
    type Msg = ();
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<()>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<()>,
        event: SupervisionEvent,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let cause = match event {
            SupervisionEvent::ActorFailed(_, cause) => cause.to_string(),
            SupervisionEvent::ActorTerminated(_, _, reason)
                if reason.as_deref() != Some(DISMISSED) =>
            {
                reason.unwrap_or_default()
            }
            _ => return Ok(()),
        };
        self.0.fail(Error::Internal(format!("an actor died: {cause}")));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rdkafka::mocking::MockCluster;

    use crate::chunk::ChunkWriter;
    use crate::engine::assignment::Assignment;
    use crate::engine::mailbox::Mail;
    use crate::engine::partition_actor::PartitionMessage;
    use crate::{DeadLetterPolicy, Engine};

    async fn outcome_after(harm: impl FnOnce(&Assignment)) -> String {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("t", 1, 1).unwrap();
        let engine = Engine::builder(cluster.bootstrap_servers(), "g").topic("t");
        let engine = engine
            .property("group.protocol", "consumer")
            .dead_letter_policy(DeadLetterPolicy::Stop);
        let handle = engine.handle();
        let running = tokio::spawn(engine.run(|_| async { Ok(()) }));
        while handle.status().partitions.is_empty() {
            assert!(!running.is_finished());
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        harm(&handle.shared.get().unwrap().assignments()[0]);
        let ended = tokio::time::timeout(Duration::from_secs(120), running).await;
        ended.expect("a quiet stall").unwrap().unwrap_err().to_string()
    }

    #[tokio::test]
    async fn an_actor_that_panics_stops_the_engine_with_its_cause() {
        let outcome = outcome_after(|assignment| {
            let mut writer = ChunkWriter::with_capacity(1, 0);
            writer.push(-5, 0, None, None, &[]);
            let chunk = writer.finish("t".into(), 0).map(|chunk| assignment.mailbox.hold(chunk));
            assert!(assignment.mailbox.queue.push(Mail { chunk, fetched_to: 0 }).is_ok());
            assignment.actor.cast(PartitionMessage::Collect).unwrap();
        });
        assert!(outcome.await.ends_with("an actor died: a chunk arrived out of order"));
    }

    #[tokio::test]
    async fn an_actor_that_is_killed_stops_the_engine() {
        assert!(
            outcome_after(|assignment| assignment.retries.kill()).await.contains("an actor died")
        );
    }
}
