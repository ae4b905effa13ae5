//! The sink that a config names.

use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use weirline::Builder;
use weirline_sinks::{HttpSink, StdoutSink};

pub(crate) enum Sink {
    Http(HttpSink),
    Stdout(StdoutSink),
}

impl Sink {
    pub(crate) async fn run(self, engine: Builder) -> Result<(), weirline::Error> {
        match self {
            Self::Http(sink) => sink.run(engine).await,
            Self::Stdout(sink) => sink.run(engine).await,
        }
    }

    /// Says whether it can be reached, without writing to it.
    pub(crate) fn probe(&self) -> Result<String, String> {
        let Self::Http(sink) = self else {
            return Ok("standard output".into());
        };
        let address = sink.address();
        let connect = |to| TcpStream::connect_timeout(&to, Duration::from_secs(3));
        let connected = address.to_socket_addrs().and_then(|all| {
            let no_address = Err(std::io::ErrorKind::AddrNotAvailable.into());
            all.fold(no_address, |so_far, to| so_far.or_else(|_| connect(to)))
        });
        match connected {
            Ok(_) => Ok(format!("{address} accepts connections; nothing was posted")),
            Err(error) => Err(format!(
                "cannot connect to {address}: {error}. Check sink.http.url, and that the service is up"
            )),
        }
    }
}
