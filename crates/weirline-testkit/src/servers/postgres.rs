//! A real PostgreSQL server on loopback, with TLS and default durability.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::{Child, Command};

use tempfile::TempDir;

use super::free_port;
use super::process::when_gone;

/// A PostgreSQL server whose superuser `postgres` needs no password.
pub struct Postgres {
    port: u16,
    folder: TempDir,
    janitor: Child,
}

fn program(name: &str) -> PathBuf {
    let releases = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let on_debian =
        releases.map(|release| release.path().join("bin").join(name)).filter(|path| path.exists());
    on_debian.max().unwrap_or_else(|| name.into())
}

fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| {
        panic!("cannot run {command:?}: {error}; scripts/test installs it")
    });
    let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

impl Postgres {
    /// Starts a new server, with more settings as `name=value`.
    pub fn start(settings: &[&str]) -> Self {
        let folder = TempDir::with_prefix("weirline-postgres-").expect("a temporary folder");
        std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o777))
            .expect("its mode");
        let janitor = when_gone(
            "kill -QUIT \"$(head -n1 \"$1/data/postmaster.pid\")\"; sleep 1; rm -rf \"$1\"",
            folder.path(),
        );
        let server = Self { port: free_port(), folder, janitor };
        server.as_owner("initdb", "-D data -U postgres -A trust -E UTF8 --no-locale -N");
        server.as_owner("openssl", "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout data/server.key -out server.crt -subj /CN=test -addext subjectAltName=IP:127.0.0.1");
        let own = format!(
            "port={}\nlisten_addresses='127.0.0.1'\nunix_socket_directories=''\nssl=on\nssl_cert_file='../server.crt'\nmax_connections=200",
            server.port
        );
        std::fs::write(
            server.folder.path().join("data/postgresql.conf"),
            [&[&*own], settings].concat().join("\n"),
        )
        .expect("a config");
        server.launch();
        server
    }

    /// The server refuses to run as root.
    fn as_owner(&self, name: &str, arguments: &str) {
        let is_root = self.folder.path().metadata().expect("the folder").uid() == 0;
        let mut command = Command::new(if is_root { "runuser".into() } else { program(name) });
        if is_root {
            command.args(["-u", "postgres", "--"]).arg(program(name));
        }
        output_of(command.args(arguments.split(' ')).current_dir(self.folder.path())).expect(name);
    }

    /// Starts a server that was stopped.
    pub fn launch(&self) {
        self.as_owner("pg_ctl", "-s -w -D data -l log start");
    }

    /// Stops it with no checkpoint, so that its next start is a crash recovery.
    pub fn crash(&self) {
        self.as_owner("pg_ctl", "-s -w -D data -m immediate stop");
    }

    /// Its port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The self-signed certificate, which is for 127.0.0.1.
    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("server.crt")
    }

    /// The superuser's URL of a database, with no TLS.
    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}?sslmode=disable", self.port)
    }

    /// Runs SQL in UTC, and gives its rows as lines of values between bars.
    #[track_caller]
    pub fn sql(&self, database: &str, sql: &str) -> String {
        let mut psql = Command::new(program("psql"));
        psql.args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-c", sql]).arg(self.url(database));
        output_of(psql.env("PGTZ", "UTC").env("PGCLIENTENCODING", "UTF8")).expect(sql)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        drop(self.janitor.stdin.take());
        let _ = self.janitor.wait();
    }
}
