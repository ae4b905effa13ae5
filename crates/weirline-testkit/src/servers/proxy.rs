//! A TCP proxy on loopback that can cut, refuse and delay connections, and counts bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::{RUNTIME, free_port};

#[derive(Default)]
struct State {
    refusing: AtomicBool,
    cut: Notify,
    /// How many more connections to cut right after they have sent `COMMIT`.
    commits_to_cut: AtomicU64,
    answered: AtomicU64,
    delay: Mutex<Duration>,
}

/// Forwards a port of its own to a port on loopback.
pub struct Proxy {
    port: u16,
    state: Arc<State>,
    accepting: JoinHandle<()>,
}

impl Proxy {
    /// Starts forwarding to `target`.
    pub fn start(target: u16) -> Self {
        let port = free_port();
        let listener =
            RUNTIME.block_on(TcpListener::bind(("127.0.0.1", port))).expect("a free port");
        let state = Arc::<State>::default();
        let shared = state.clone();
        let accepting = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(forward(client, target, shared.clone()));
            }
        });
        Self { port, state, accepting }
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Cuts every connection.
    pub fn cut(&self) {
        self.state.cut.notify_waiters();
    }

    /// Cuts every connection and each new one, or stops doing so.
    pub fn refuse(&self, refusing: bool) {
        self.state.refusing.store(refusing, Relaxed);
        self.cut();
    }

    /// Has every answer arrive this much later.
    pub fn delay(&self, delay: Duration) {
        *self.state.delay.lock() = delay;
    }

    /// Has the next `count` SQL commits reach the server, and their answers lost.
    pub fn cut_at_commit(&self, count: u64) {
        self.state.commits_to_cut.store(count, Relaxed);
    }

    /// How many of those are still to come.
    pub fn commits_to_cut(&self) -> u64 {
        self.state.commits_to_cut.load(Relaxed)
    }

    /// The bytes that the server has sent.
    pub fn bytes_answered(&self) -> u64 {
        self.state.answered.load(Relaxed)
    }
}

async fn forward(mut client: TcpStream, target: u16, state: Arc<State>) -> std::io::Result<()> {
    let cut = state.cut.notified();
    if state.refusing.load(Relaxed) {
        return Ok(());
    }
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut asks, mut to_client), (mut answers, mut to_server)) =
        (client.split(), server.split());
    let (on_the_way, mut arriving) = tokio::sync::mpsc::channel(1024);
    let take = async {
        let (mut buffer, on_the_way) = (vec![0; 64 << 10], on_the_way);
        while let count @ 1.. = answers.read(&mut buffer).await? {
            state.answered.fetch_add(count as u64, Relaxed);
            let due = Instant::now() + *state.delay.lock();
            let _ = on_the_way.send((due, buffer[..count].to_vec())).await;
        }
        Ok::<_, std::io::Error>(())
    };
    let give = async {
        while let Some((due, bytes)) = arriving.recv().await {
            if due > Instant::now() {
                tokio::time::sleep_until(due).await;
            }
            to_client.write_all(&bytes).await?;
        }
        Ok(())
    };
    let answer = async { tokio::try_join!(take, give).map(drop) };
    let ask = async {
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = asks.read(&mut buffer).await? {
            to_server.write_all(&buffer[..count]).await?;
            let take_one =
                || state.commits_to_cut.try_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            if buffer[..count].ends_with(b"COMMIT\0") && take_one().is_ok() {
                break;
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = ask => ended,
        ended = answer => ended,
        () = cut => Ok(()),
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.accepting.abort();
        self.cut();
    }
}
