//! Connecting, with TLS as `psql` does it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use native_tls::{Certificate, TlsConnector};
use postgres_native_tls::MakeTlsConnector;
use reqwest::Url;
use tokio::task::AbortHandle;
use tokio_postgres::config::{SslMode, TargetSessionAttrs};
use tokio_postgres::{Client, Config};
use weirline::Failure;

use super::broken;
use crate::sql::quoted;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

type MakeConnector = Box<dyn FnOnce() -> native_tls::Result<TlsConnector> + Send>;

/// A PostgreSQL server, and how to reach it.
#[derive(Clone)]
pub struct PostgresServer {
    config: Config,
    /// Made at first use, as loading the system's certificates takes longer than most commands.
    tls: Arc<LazyLock<native_tls::Result<TlsConnector>, MakeConnector>>,
}

/// A connection that closes when it is dropped.
pub struct PostgresConnection {
    /// Its client.
    pub client: Client,
    driver: AbortHandle,
}

// Closing the socket rolls back what a cancelled call left open.
impl Drop for PostgresConnection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl PostgresServer {
    /// Reads a URL as `psql` does. No message quotes it, as it may hold a password.
    pub fn parse(url: &str) -> Result<Self, String> {
        // The client knows neither `sslrootcert` nor the modes that verify.
        let (address, query) = url.split_once('?').unwrap_or((url, ""));
        let is_tls_option =
            |pair: &&str| pair.starts_with("sslmode=") || pair.starts_with("sslrootcert=");
        let (tls_options, others): (Vec<_>, Vec<_>) =
            query.split_terminator('&').partition(is_tls_option);
        let tls_options =
            Url::parse(&format!("tls:?{}", tls_options.join("&"))).expect("any query parses");
        let option =
            |name| tls_options.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value);

        let rest = if others.is_empty() {
            address.into()
        } else {
            format!("{address}?{}", others.join("&"))
        };
        let mut config: Config = rest.parse().ok().filter(|config: &Config| !config.get_hosts().is_empty() || !config.get_hostaddrs().is_empty())
            .ok_or("not a usable URL; write one such as \"postgres://user:password@host:5432/database\"")?;
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        if config.get_application_name().is_none() {
            config.application_name("weirline");
        }

        let (mode, roots) = (option("sslmode"), option("sslrootcert"));
        let ssl_mode = match mode.as_deref() {
            None => config.get_ssl_mode(),
            Some("disable") => SslMode::Disable,
            Some("allow" | "prefer") => SslMode::Prefer,
            Some("require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(_) => {
                return Err(
                    "sslmode must be disable, prefer, require, verify-ca or verify-full".into()
                );
            }
        };
        config.ssl_mode(ssl_mode);
        let mut tls = TlsConnector::builder();
        tls.danger_accept_invalid_certs(
            roots.is_none() && !mode.as_deref().is_some_and(|mode| mode.starts_with("verify")),
        );
        tls.danger_accept_invalid_hostnames(
            mode.as_deref() != Some("verify-full") && roots.as_deref() != Some("system"),
        );
        if let Some(path) = roots.filter(|path| path != "system") {
            let unusable =
                |error: &dyn std::fmt::Display| format!("cannot use sslrootcert {path}: {error}");
            let pem = std::fs::read(&*path).map_err(|error| unusable(&error))?;
            tls.disable_built_in_roots(true);
            for certificate in
                Certificate::stack_from_pem(&pem).map_err(|error| unusable(&error))?
            {
                tls.add_root_certificate(certificate);
            }
        }
        Ok(Self { config, tls: Arc::new(LazyLock::new(Box::new(move || tls.build()))) })
    }

    /// The role that it connects as, quoted for SQL.
    pub fn role(&self) -> String {
        self.config.get_user().map_or("CURRENT_USER".into(), quoted)
    }

    /// Connects, on the current tokio runtime. `patience` is how long the server lets a statement
    /// run or a transaction sit idle. That frees the locks of a process that has frozen.
    pub async fn connect(&self, patience: Duration) -> Result<PostgresConnection, Failure> {
        let tls = (**self.tls)
            .as_ref()
            .map_err(|why| Failure::fatal(format!("TLS cannot start: {why}")))?;
        let tls = MakeTlsConnector::new(tls.clone());
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, self.config.connect(tls)).await;
        let (client, driver) = connecting
            .map_err(|_| Failure::unavailable("PostgreSQL does not answer"))?
            .map_err(broken)?;
        let connection = PostgresConnection { client, driver: tokio::spawn(driver).abort_handle() };
        let limit = patience.as_millis().clamp(1, i32::MAX as u128);
        // A commit that a crash of the server could undo must not be acknowledged.
        let settings = format!(
            "SET idle_in_transaction_session_timeout = {limit}; SET statement_timeout = {limit}; \
             SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'"
        );
        connection.client.batch_execute(&settings).await.map_err(broken)?;
        Ok(connection)
    }

    /// Asks over a connection of its own, and blocks for 15 s at most.
    pub fn ask<T>(
        &self,
        question: impl AsyncFnOnce(&Client) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(Failure::fatal)?;
        let answer = async { question(&self.connect(CONNECT_TIMEOUT).await?.client).await };
        let answer =
            runtime.block_on(async { tokio::time::timeout(3 * CONNECT_TIMEOUT, answer).await });
        answer.map_err(|_| Failure::unavailable("PostgreSQL does not answer"))?
    }
}
