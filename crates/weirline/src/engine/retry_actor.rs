//! The actor that ends one partition's waits: backoffs, probes and the gathering of batches.
//!
//! The scheduler decides the times. Waiting records take no slot and no task of their own.

use std::sync::Arc;

use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::task::AbortHandle;
use weirline_core::{PartitionId, Time};

use super::shared::Shared;

pub(crate) enum RetryMessage {
    WakeAt(Time),
    Ring,
}

pub(crate) struct RetryActor {
    pub(crate) shared: Arc<Shared>,
    pub(crate) id: PartitionId,
}

/// The timer that is set.
pub(crate) struct Alarm(Time, AbortHandle);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.1.abort();
    }
}

impl Actor for RetryActor {
    type Msg = RetryMessage;
    type State = Option<Alarm>;
    type Arguments = ();

    async fn pre_start(
        &self,
        _: ActorRef<Self::Msg>,
        (): (),
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(None)
    }

    async fn handle(
        &self,
        myself: ActorRef<Self::Msg>,
        message: RetryMessage,
        alarm: &mut Option<Alarm>,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            // Requests from different workers can pass each other, and waking early is harmless.
            RetryMessage::WakeAt(at) if alarm.as_ref().is_some_and(|set| set.0 <= at) => {}
            RetryMessage::WakeAt(at) => {
                let timer =
                    myself.send_after(at.saturating_sub(self.shared.now()), || RetryMessage::Ring);
                *alarm = Some(Alarm(at, timer.abort_handle()));
            }
            RetryMessage::Ring => {
                *alarm = None;
                self.shared.update(|scheduler, now| scheduler.wake(self.id, now));
            }
        }
        Ok(())
    }
}
