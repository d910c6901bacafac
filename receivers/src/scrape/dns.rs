//! Targets from DNS records. Only a look-up that gets no answer leaves them as they were.

use std::num::NonZeroU16;
use std::time::Duration;

use gpupipe_net::dns::{Kind, Query, Resolver};
use gpupipe_pipeline::config::ConfigError;
use schemars::JsonSchema;
use serde::Deserialize;

use super::discovery::{List, Source};
use super::group::Group;

/// One of `dns_sd`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "dns_sd")]
pub(super) struct Config {
    /// With no final dot, it is also tried in the search domains of `/etc/resolv.conf`.
    name: String,
    /// The records to ask for.
    #[serde(default, rename = "type")]
    kind: Kind,
    /// Needed for `A` and `AAAA`, whose records have none.
    port: Option<NonZeroU16>,
    /// The server to ask, instead of those in `/etc/resolv.conf`: an IP address, with a port unless
    /// that is 53. The hosts that SRV records name are still resolved by the system.
    #[serde(default)]
    name_server: String,
}

impl Config {
    pub(super) fn build(&self) -> Result<Query, ConfigError> {
        let port = self.port.map(NonZeroU16::get);
        let query = Query::new(("name", &self.name), self.kind, port, &self.name_server)?;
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

pub(super) struct Lookups {
    resolver: Resolver,
    /// The last answer, sorted.
    addresses: Vec<String>,
}

impl From<Resolver> for Lookups {
    fn from(resolver: Resolver) -> Self {
        Self { resolver, addresses: Vec::new() }
    }
}

impl Source for Lookups {
    const MECHANISM: &str = "dns";
    const REFRESH: Duration = Duration::from_secs(30);

    async fn ask(&mut self, faults: &mut Vec<String>) -> Option<Vec<List>> {
        let name = self.resolver.name();
        let fault =
            |cause| format!("cannot look up {name}, so its targets stay as they were: {cause}");
        let mut addresses =
            self.resolver.look_up().await.map_err(|cause| faults.push(fault(cause))).ok()?;
        addresses.sort();
        (addresses != self.addresses).then(|| {
            self.addresses.clone_from(&addresses);
            vec![List { source: name.into(), groups: [Group::of(addresses)].into() }]
        })
    }
}
