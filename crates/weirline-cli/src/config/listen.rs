//! Where a port listens, and who may use it: `[admin]`, and part of `[recovery]`.

use std::net::{Ipv4Addr, SocketAddr};

use weirline_admin::Port;

use super::document::Section;
use super::values::{address, text, texts};

#[derive(Clone)]
pub(crate) struct Listen {
    section: &'static str,
    pub(crate) address: SocketAddr,
    is_default: bool,
    pub(crate) token: Option<String>,
    pub(crate) hosts: Vec<String>,
}

impl Listen {
    pub(crate) const ADMIN: Self = Self::by_default("admin", 9464);
    pub(crate) const CONSOLE: Self = Self::by_default("recovery", 9465);

    const fn by_default(section: &'static str, port: u16) -> Self {
        let address = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), port);
        Self { section, address, is_default: true, token: None, hosts: Vec::new() }
    }

    pub(super) fn read(self, root: &Section<'_>) -> Self {
        let section = root.section(self.section);
        let (given, token) = (section.get("listen", address), section.get("token", text));
        let hosts = section.get("hosts", texts).unwrap_or_default();
        if hosts.iter().any(|host| host.contains([':', '/'])) {
            section.complain(
                "hosts",
                r#"expected names with no scheme or port, such as ["weirline.example.com"]"#,
            );
        }
        if let Some(Err(why)) = token.as_deref().map(Port::check_token) {
            section.complain("token", why);
        }
        Self {
            address: given.unwrap_or(self.address),
            is_default: given.is_none(),
            token,
            hosts,
            ..self
        }
    }

    /// If the default port is taken, as by another member, any free one will do.
    pub(crate) fn bind<T, E: std::fmt::Display>(
        &self,
        bind: impl Fn(SocketAddr, Option<&str>, &[String]) -> Result<T, E>,
    ) -> std::io::Result<T> {
        let at = |address| bind(address, self.token.as_deref(), &self.hosts);
        let bound = at(self.address).or_else(|why| {
            if self.is_default { at((self.address.ip(), 0).into()) } else { Err(why) }
        });
        bound.map_err(|why| {
            std::io::Error::other(format!(
                "cannot listen on {}: {why}; set {}.listen",
                self.address, self.section
            ))
        })
    }
}
