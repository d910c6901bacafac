//! Targets from DNS records.
//!
//! That a name does not exist is an answer, and ends its targets: a headless service with no pods
//! says so. Only a look-up that gets no answer leaves them as they were.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::time::Duration;

use gpupipe_pipeline::component::StartError;
use gpupipe_pipeline::config::ConfigError;
use hickory_resolver::config::{NameServerConfig, ResolverConfig, ResolverOpts};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::{Name, RData, RecordType};
use hickory_resolver::{TokioResolver, system_conf};
use serde::Deserialize;

use super::discovery::{List, Source};
use super::group::Group;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Kind {
    #[default]
    Srv,
    A,
    Aaaa,
}

/// One of `dns_sd`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Config {
    name: String,
    #[serde(default, rename = "type")]
    kind: Kind,
    /// For A and AAAA, whose records have none.
    port: Option<NonZeroU16>,
    /// The server to ask, instead of those in `/etc/resolv.conf`.
    #[serde(default)]
    name_server: String,
}

pub(super) struct Query {
    name: Name,
    kind: RecordType,
    port: u16,
    server: Option<SocketAddr>,
}

impl Config {
    pub(super) fn build(&self) -> Result<Query, ConfigError> {
        let name = Name::from_str_relaxed(&self.name).ok().filter(|name| name.num_labels() > 0);
        let fix = "write one such as \"dcgm-exporter.gpu.svc.cluster.local\", with no port";
        let name = name.ok_or_else(|| ConfigError::new("name", "this is not a DNS name", fix))?;
        let (kind, port) = match (self.kind, self.port) {
            (Kind::Srv, None) => (RecordType::SRV, 0),
            (Kind::A, Some(port)) => (RecordType::A, port.get()),
            (Kind::Aaaa, Some(port)) => (RecordType::AAAA, port.get()),
            (Kind::Srv, Some(_)) => {
                let fix = "leave it out, or set type = \"A\"";
                return Err(ConfigError::new("port", "an SRV record has its own port", fix));
            }
            (_, None) => {
                return Err(ConfigError::new("type", "such a record has no port", "set `port`"));
            }
        };
        let server = (!self.name_server.is_empty()).then(|| {
            let bare = |_| self.name_server.parse().map(|ip: IpAddr| SocketAddr::new(ip, 53));
            self.name_server.parse().or_else(bare).map_err(|_| {
                let fix = "write one such as \"10.0.0.2\" or \"127.0.0.1:8600\"";
                ConfigError::new("name_server", "this is not an IP address", fix)
            })
        });
        Ok(Query { name, kind, port, server: server.transpose()? })
    }
}

impl Query {
    pub(super) fn open(self) -> Result<Lookups, StartError> {
        let failed = |cause: &dyn std::fmt::Display| {
            StartError(format!("cannot look up {} ({cause}). Set `name_server`", self.name))
        };
        let (config, mut options) = match self.server {
            None => system_conf::read_system_conf().map_err(|error| failed(&error))?,
            Some(address) => {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                server.connections.iter_mut().for_each(|own| own.port = address.port());
                (ResolverConfig::from_name_servers(vec![server]), ResolverOpts::default())
            }
        };
        // A cached "no such name" would hide a new service for as long as its zone says.
        options.cache_size = 0;
        (options.positive_max_ttl, options.negative_max_ttl) =
            (Some(Duration::ZERO), Some(Duration::ZERO));
        let names = candidates(&self.name, config.search(), options.ndots);
        let resolver = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        let resolver = resolver.with_options(options).build().map_err(|error| failed(&error))?;
        Ok(Lookups { query: self, names, resolver, addresses: Vec::new() })
    }
}

/// The full names that `name` may stand for, in the order of `resolv.conf`. The resolver would try
/// them too, but reports only on the last, which would turn a failure into "no such name".
fn candidates(name: &Name, search: &[Name], ndots: usize) -> Vec<Name> {
    let search = search.iter().filter(|_| !name.is_fqdn());
    let mut names: Vec<_> = search.flat_map(|domain| name.clone().append_domain(domain)).collect();
    let mut bare = name.clone();
    bare.set_fqdn(true);
    names.insert(if usize::from(name.num_labels()) > ndots { 0 } else { names.len() }, bare);
    names
}

pub(super) struct Lookups {
    query: Query,
    names: Vec<Name>,
    resolver: TokioResolver,
    /// The last answer, sorted.
    addresses: Vec<String>,
}

impl Lookups {
    fn address(&self, record: &RData) -> Option<String> {
        let at = |ip: IpAddr| Some(SocketAddr::new(ip, self.query.port).to_string());
        match record {
            _ if record.record_type() != self.query.kind => None,
            RData::A(own) => at(own.0.into()),
            RData::AAAA(own) => at(own.0.into()),
            // A lone dot says that there is no such service.
            RData::SRV(own) if !own.target.is_root() => {
                Some(format!("{}:{}", own.target.to_ascii().trim_end_matches('.'), own.port))
            }
            _ => None,
        }
    }

    async fn look_up(&self) -> Result<Vec<String>, String> {
        let mut failure = None;
        for name in &self.names {
            match self.resolver.lookup(name.clone(), self.query.kind).await {
                Ok(found) if !found.answers().is_empty() => {
                    return Ok(found
                        .answers()
                        .iter()
                        .filter_map(|own| self.address(&own.data))
                        .collect());
                }
                Err(error) if !error.is_no_records_found() => failure = Some(error.to_string()),
                _ => {}
            }
        }
        failure.map_or(Ok(Vec::new()), Err)
    }
}

impl Source for Lookups {
    const MECHANISM: &str = "dns";
    const REFRESH: Duration = Duration::from_secs(30);

    async fn ask(&mut self, faults: &mut Vec<String>) -> Option<Vec<List>> {
        let name = self.query.name.to_string();
        let fault =
            |cause| format!("cannot look up {name}, so its targets stay as they were: {cause}");
        let mut addresses = self.look_up().await.map_err(|cause| faults.push(fault(cause))).ok()?;
        addresses.sort();
        (addresses != self.addresses).then(|| {
            self.addresses.clone_from(&addresses);
            vec![List { source: name.into(), groups: [Group::of(addresses)].into() }]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_tried_in_the_search_domains() {
        let search = [Name::from_ascii("svc.local").unwrap()];
        for (name, expected) in
            [("a", "a.svc.local. a."), ("a.b", "a.b. a.b.svc.local."), ("a.", "a.")]
        {
            let names = candidates(&Name::from_ascii(name).unwrap(), &search, 1);
            assert_eq!(names.iter().map(Name::to_ascii).collect::<Vec<_>>().join(" "), expected);
        }
    }
}
