//! An engine in a process of its own, which can be measured and killed. It reads its job and its
//! orders on standard input, and writes its journal to standard output.

mod engine;
mod journal;
mod model;

use std::io::{BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use weirline_cli::Exit;

pub(crate) use self::engine::serve;
pub(crate) use self::journal::{Call, Journal, Pulse};
pub(crate) use self::model::Model;
use crate::Result;
use crate::clock::{self, SECOND};
use crate::lab::Settings;

#[derive(Deserialize, Serialize)]
pub(crate) struct Job {
    pub(crate) settings: Settings,
    pub(crate) model: Option<Model>,
    pub(crate) seed: u64,
    /// It rejects bad records, and writes each call down before it answers, as it may be killed.
    pub(crate) is_drill: bool,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) enum Order {
    /// Every call is refused.
    Outage,
    /// Every call takes this much longer.
    Delay(Duration),
    /// Ends either of those.
    Mend,
    Stop,
}

pub(crate) struct Member {
    child: Child,
    pulse: Arc<Mutex<Pulse>>,
    reader: Option<JoinHandle<()>>,
}

impl Member {
    pub(crate) fn start(job: &Job, journal: Arc<Mutex<Journal>>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        // Ctrl-C is not for it: it has to leave its group before that can be removed.
        command.arg("member").process_group(0);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (entries, pulse) =
            (BufReader::new(child.stdout.take().expect("a pipe")), Arc::<Mutex<Pulse>>::default());
        let latest = pulse.clone();
        let reader = std::thread::spawn(move || journal::read(entries, &journal, &latest));
        let mut member = Self { child, pulse, reader: Some(reader) };
        member.tell(job);
        Ok(member)
    }

    /// One that has ended does not hear it, which `check` finds.
    pub(crate) fn tell(&mut self, message: impl Serialize) {
        let line = serde_json::to_string(&message).expect("it is plain data") + "\n";
        let _ = self.child.stdin.as_mut().map(|input| input.write_all(line.as_bytes()));
    }

    pub(crate) fn pulse(&self) -> Pulse {
        *self.pulse.lock()
    }

    /// Fails if it has.
    pub(crate) fn check(&mut self) -> Result {
        let Some(status) = self.child.try_wait()?.filter(|status| !status.success()) else {
            return Ok(());
        };
        let said =
            self.child.stderr.take().map(std::io::read_to_string).transpose()?.unwrap_or_default();
        Err(Exit::failed(format!(
            "an engine ended ({status}): {}",
            said.trim().trim_start_matches("error: ")
        )))
    }

    /// Stops it gracefully.
    pub(crate) fn stop(&mut self) -> Result {
        self.tell(Order::Stop);
        clock::wait_for(3600 * SECOND, || Ok(self.child.try_wait()?.is_some()))?;
        self.reader.take().map(JoinHandle::join);
        self.check()
    }

    /// With SIGKILL.
    pub(crate) fn kill(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        self.reader.take().map(JoinHandle::join);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.tell(Order::Stop);
        let until = clock::now() + 5 * SECOND;
        while clock::now() < until && matches!(self.child.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(10));
        }
        self.kill();
    }
}
