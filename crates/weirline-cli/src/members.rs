//! Asks running members, at their admin ports.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use reqwest::Url;
use reqwest::blocking::{Client, RequestBuilder};
use serde::de::DeserializeOwned;
use weirline::Status;
use weirline_admin::Order;

use crate::config::{Config, Listen};
use crate::exit::Exit;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Options {
    /// A member's admin port, such as http://10.0.0.7:9464; may be repeated [default: admin.listen]
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    admin: Vec<Url>,
}

fn parse_url(text: &str) -> Result<Url, String> {
    let whole = if text.contains("://") { text.into() } else { format!("http://{text}") };
    let url =
        Url::parse(&whole).ok().filter(|url| url.scheme().starts_with("http") && url.has_host());
    url.ok_or_else(|| "expected a URL such as http://127.0.0.1:9464".into())
}

pub(crate) struct Members {
    pub(crate) urls: Vec<Url>,
    /// The config's, if there is one.
    group: Option<String>,
    token: Option<String>,
    client: Client,
}

/// Without any password.
pub(crate) fn shown(url: &Url) -> String {
    url.origin().ascii_serialization()
}

impl Members {
    /// Members that are named can be asked with no config.
    pub(crate) fn find(path: &Path, options: &Options) -> Result<Self, Exit> {
        let config =
            (path.exists() || options.admin.is_empty()).then(|| Config::load(path)).transpose()?;
        let group = config.as_ref().map(|config| config.engine.client().group().into());
        let Listen { address, token, .. } = config.map_or(Listen::ADMIN, |config| config.admin);
        let own = if address.ip().is_unspecified() {
            SocketAddr::from((Ipv4Addr::LOCALHOST, address.port()))
        } else {
            address
        };
        let mut urls = options.admin.clone();
        urls.extend(
            urls.is_empty()
                .then(|| parse_url(&own.to_string()))
                .transpose()
                .map_err(Exit::usage)?,
        );
        let client = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .timeout(PATIENCE)
            .build();
        Ok(Self { urls, group, token, client: client.map_err(Exit::failed)? })
    }

    pub(crate) fn status(&self, url: &Url) -> Result<Status, String> {
        let status: Status = self.ask(url, "status", |url| self.client.get(url))?;
        match &self.group {
            Some(group) if !status.group.is_empty() && status.group != *group => Err(format!(
                "{} is a member of group {:?}, and not of {group:?}. A member logs its admin port as it starts; name that with --admin",
                shown(url),
                status.group
            )),
            _ => Ok(status),
        }
    }

    /// Gives the partitions that it was done to.
    pub(crate) fn order(&self, url: &Url, order: &Order) -> Result<Vec<String>, String> {
        let order = Order { group: self.status(url)?.group, ..order.clone() };
        let body = serde_json::to_vec(&order).expect("it is plain data");
        self.ask(url, "control", |url| {
            self.client.post(url).header("content-type", "application/json").body(body)
        })
    }

    fn ask<T: DeserializeOwned>(
        &self,
        member: &Url,
        path: &str,
        request: impl FnOnce(Url) -> RequestBuilder,
    ) -> Result<T, String> {
        let (request, name) = (request(member.join(path).expect("a plain path")), shown(member));
        let answer = self.token.iter().fold(request, RequestBuilder::bearer_auth).send();
        let (code, body) = answer.and_then(|answer| Ok((answer.status(), answer.bytes()?))).map_err(|_| {
            format!("no engine answers at {name}. Name a member with --admin, or ask the brokers with `weirline status --group`")
        })?;
        let refusal = || {
            Some(
                serde_json::from_slice::<serde_json::Value>(&body).ok()?["error"]
                    .as_str()?
                    .to_owned(),
            )
        };
        let read = serde_json::from_slice(&body).ok().filter(|_| code.is_success());
        read.ok_or_else(|| {
            format!(
                "{name}: {}",
                refusal().unwrap_or_else(|| format!(
                    "HTTP {code} is not the answer of a Weirline engine"
                ))
            )
        })
    }
}
