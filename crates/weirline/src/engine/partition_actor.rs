//! The actor that takes one partition's chunks from the poll loop into the scheduler.

use std::sync::Arc;

use ractor::{Actor, ActorProcessingErr, ActorRef};
use weirline_core::PartitionId;

use super::mailbox::{Mail, Mailbox};
use super::shared::Shared;

/// Records travel through the mailbox, as ractor's own queue has no bound.
pub(crate) enum PartitionMessage {
    /// There is mail.
    Collect,
    /// Free the chunks that a few slow records keep alive.
    Unpin,
}

pub(crate) struct PartitionActor {
    pub(crate) shared: Arc<Shared>,
    pub(crate) id: PartitionId,
    pub(crate) mailbox: Arc<Mailbox>,
}

impl Actor for PartitionActor {
    type Msg = PartitionMessage;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Self::Msg>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<Self::Msg>,
        message: PartitionMessage,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        self.shared.update(|scheduler, now| match message {
            PartitionMessage::Collect => {
                while let Some(Mail { chunk, fetched_to }) = self.mailbox.queue.pop() {
                    if let Some(chunk) = chunk {
                        scheduler.admit(self.id, chunk, now);
                    }
                    scheduler.skip_to(self.id, fetched_to, now);
                }
            }
            PartitionMessage::Unpin => scheduler.unpin(self.id, now),
        });
        Ok(())
    }
}
