//! Turns the death of any actor or helper task into a stop with an error, never a quiet stall.
//!
//! Nothing is restarted in place: a new process starts from the safe prefix, with no state left
//! over from whatever went wrong.

use std::sync::Arc;

use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::task::AbortHandle;

use super::shared::Shared;
use crate::Error;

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
        let task = tokio::spawn(task);
        let (abort, shared) = (task.abort_handle(), self.shared.clone());
        tokio::spawn(async move {
            match task.await {
                Ok(Err(error)) => shared.fail(error),
                Err(error) if error.is_panic() => shared.fail(Error::internal(error)),
                _ => {}
            }
        });
        abort
    }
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
        if let SupervisionEvent::ActorFailed(_, cause) = event {
            self.0.fail(Error::Internal(format!("an actor died: {cause}")));
        }
        Ok(())
    }
}
