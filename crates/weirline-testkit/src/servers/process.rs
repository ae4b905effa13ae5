//! A child process that never outlives the test that started it.

use std::fs::File;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use tempfile::TempDir;

/// A child process with its output in files. It is killed when dropped, or when this process dies.
pub struct Process {
    child: Child,
    janitor: Child,
    output: TempDir,
}

/// Runs `script` once this process has gone, even if it was killed or ran no destructor.
pub(crate) fn when_gone(script: &str, argument: impl AsRef<std::ffi::OsStr>) -> Child {
    let mut command = Command::new("sh");
    command.arg("-c").arg(format!("trap '' INT; read _; {script}")).arg("janitor").arg(argument);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("sh")
}

impl Process {
    /// Starts `command`.
    pub fn start(command: &mut Command) -> Self {
        let output = TempDir::with_prefix("weirline-process-").expect("a temporary folder");
        let file = |name| File::create(output.path().join(name)).expect("an output file");
        let child = command.stdin(Stdio::null()).stdout(file("out")).stderr(file("err")).spawn();
        let child = child
            .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        let janitor = when_gone(&format!("kill -9 {}; rm -rf \"$1\"", child.id()), output.path());
        Self { child, janitor, output }
    }

    /// Sends a signal such as `TERM`, `KILL`, `STOP` or `CONT`, if the process is still running.
    pub fn signal(&mut self, name: &str) {
        if self.exit_status().is_none() {
            let script = format!("kill -{name} {}", self.child.id());
            assert!(Command::new("sh").args(["-c", &script]).status().expect("sh").success());
        }
    }

    /// How it ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().expect("the child's status")?;
        // Its id may be given to another process now.
        let _ = self.janitor.kill();
        Some(status)
    }

    /// Waits for it to end, and gives its exit code, or `None` if a signal ended it.
    #[track_caller]
    pub fn wait(&mut self) -> Option<i32> {
        super::wait_for("a process to exit", || self.exit_status()).code()
    }

    /// What it has written to standard output.
    pub fn stdout(&self) -> String {
        read(&self.output.path().join("out"))
    }

    /// How many bytes that is.
    pub fn stdout_size(&self) -> u64 {
        self.output.path().join("out").metadata().expect("its output file").len()
    }

    /// What it has written to standard error.
    pub fn stderr(&self) -> String {
        read(&self.output.path().join("err"))
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }
}

/// A size in Linux's status of a process that is alive, in bytes. `VmHWM` is the most that it has had
/// resident.
pub fn memory_of(process_id: u32, field: &str) -> Option<usize> {
    let status = std::fs::read_to_string(format!("/proc/{process_id}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(line.trim_end_matches("kB").trim().parse::<usize>().ok()? << 10)
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).expect("a readable file")).into_owned()
}

impl Drop for Process {
    fn drop(&mut self) {
        for child in [&mut self.janitor, &mut self.child] {
            let _ = child.kill();
            let _ = child.wait();
        }
        if std::thread::panicking() {
            let stderr = self.stderr();
            eprintln!(
                "process {} ended with:\n{}",
                self.id(),
                &stderr[stderr.ceil_char_boundary(stderr.len().saturating_sub(1500))..]
            );
        }
    }
}
