//! Discovers scrape targets from DNS records. The previous targets are kept only when a look-up
//! gets no answer.

use std::num::NonZeroU16;
use std::time::Duration;

use gpupipe_net::dns::{Kind, Query, Resolver};
use gpupipe_pipeline::config::ConfigError;
use schemars::JsonSchema;
use serde::Deserialize;

use super::group::Group;
use super::source::{Source, TargetList};

/// One entry of `dns_sd`: a DNS name whose records are targets.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "dns_sd")]
pub(super) struct Config {
    /// The name to look up. With no final dot, it is also tried in the search domains of
    /// `/etc/resolv.conf`.
    name: String,
    /// The type of the records to ask for.
    #[serde(default, rename = "type")]
    kind: Kind,
    /// The port to scrape. Needed for `A` and `AAAA`, whose records have no port.
    port: Option<NonZeroU16>,
    /// The server to ask, instead of the servers in `/etc/resolv.conf`: an IP address, with a port
    /// unless the port is 53. The hosts that SRV records name are still resolved by the system.
    #[serde(default)]
    name_server: String,
}

impl Config {
    /// Validates the entry, and returns the query to make.
    pub(super) fn build(&self) -> Result<Query, ConfigError> {
        let port = self.port.map(NonZeroU16::get);
        let query = Query::new("name", &self.name, self.kind, port, &self.name_server)?;
        match (self.kind, port) {
            (Kind::Srv, Some(_)) => {
                let fix = "leave it out, or set type = \"A\"";
                Err(ConfigError::new("port", "an SRV record has its own port", fix))
            }
            (Kind::A | Kind::Aaaa, None) => {
                Err(ConfigError::new("type", "such a record has no port", "set `port`"))
            }
            _ => Ok(query),
        }
    }
}

/// The targets of one DNS name.
pub(super) struct DnsSource {
    resolver: Resolver,
    /// The addresses in the last answer, sorted.
    addresses: Vec<String>,
}

impl DnsSource {
    pub(super) fn new(resolver: Resolver) -> Self {
        Self { resolver, addresses: Vec::new() }
    }
}

impl Source for DnsSource {
    const MECHANISM: &str = "dns";
    const MAX_REFRESH_INTERVAL: Duration = Duration::from_secs(30);

    async fn refresh(&mut self, errors: &mut Vec<String>) -> Option<Vec<TargetList>> {
        let name = self.resolver.name();
        let mut addresses = match self.resolver.look_up().await {
            Ok(addresses) => addresses,
            Err(cause) => {
                errors.push(format!(
                    "cannot look up {name}, so its targets stay as they were: {cause}"
                ));
                return None;
            }
        };
        addresses.sort();
        if addresses == self.addresses {
            return None;
        }
        self.addresses.clone_from(&addresses);
        Some(vec![TargetList { source: name.into(), groups: [Group::of(addresses)].into() }])
    }
}
