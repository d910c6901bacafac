//! Looks up the servers behind a DNS name, for scrape targets and sharded exporters.
//!
//! "No such name" is an empty result and not an error, because that is how DNS describes a headless
//! Service with no pods.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use gpupipe_pipeline::component::StartError;
use gpupipe_pipeline::config::ConfigError;
use hickory_resolver::config::{NameServerConfig, ResolverConfig, ResolverOpts};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::{Name, RData, RecordType};
use hickory_resolver::{TokioResolver, system_conf};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The type of DNS record to ask for.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "UPPERCASE")]
#[allow(missing_docs)]
#[schemars(inline)]
pub enum Kind {
    #[default]
    Srv,
    A,
    Aaaa,
}

/// A validated DNS query.
#[derive(Clone)]
pub struct Query {
    name: Name,
    kind: RecordType,
    port: Option<u16>,
    server: Option<SocketAddr>,
}

impl Query {
    /// Validates a query for `name`, which the config has under `key`.
    ///
    /// `port` overrides the ports of SRV records. If `name_server` is empty, the servers in
    /// `/etc/resolv.conf` are asked.
    pub fn new(
        key: &'static str,
        name: &str,
        kind: Kind,
        port: Option<u16>,
        name_server: &str,
    ) -> Result<Self, ConfigError> {
        let name = Name::from_str_relaxed(name).ok().filter(|name| name.num_labels() > 0);
        let fix = "write one such as \"dcgm-exporter.gpu.svc.cluster.local\", with no port";
        let name = name.ok_or_else(|| ConfigError::new(key, "this is not a DNS name", fix))?;
        let kind = match kind {
            Kind::Srv => RecordType::SRV,
            Kind::A => RecordType::A,
            Kind::Aaaa => RecordType::AAAA,
        };
        let server =
            if name_server.is_empty() { None } else { Some(parse_name_server(name_server)?) };
        Ok(Self { name, kind, port, server })
    }

    /// Builds the resolver. Reads `/etc/resolv.conf` unless the query has its own name server.
    pub fn open(self) -> Result<Resolver, StartError> {
        let failed = |cause: &dyn std::fmt::Display| {
            StartError(format!("cannot look up {} ({cause}). Set `name_server`", self.name))
        };
        let (config, mut options) = match self.server {
            None => system_conf::read_system_conf().map_err(|error| failed(&error))?,
            Some(address) => {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                for connection in &mut server.connections {
                    connection.port = address.port();
                }
                (ResolverConfig::from_name_servers(vec![server]), ResolverOpts::default())
            }
        };
        // Turn the resolver's cache off. A cached "no such name" would hide a new service until the
        // answer expired, which takes as long as the DNS zone chooses.
        options.cache_size = 0;
        options.positive_max_ttl = Some(Duration::ZERO);
        options.negative_max_ttl = Some(Duration::ZERO);
        let names = candidates(&self.name, config.search(), options.ndots);
        let resolver = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        let resolver = resolver.with_options(options).build().map_err(|error| failed(&error))?;
        Ok(Resolver { query: self, names, resolver })
    }
}

/// Parses an IP address with an optional port, which is 53 by default.
fn parse_name_server(text: &str) -> Result<SocketAddr, ConfigError> {
    if let Ok(ip) = text.parse::<IpAddr>() {
        return Ok(SocketAddr::new(ip, 53));
    }
    text.parse().map_err(|_| {
        let fix = "write one such as \"10.0.0.2\" or \"127.0.0.1:8600\"";
        ConfigError::new("name_server", "this is not an IP address", fix)
    })
}

/// Expands `name` with the search domains, in the order that `resolv.conf` gives.
///
/// hickory can do this search, but reports only the last name's result, which would turn an earlier
/// failure into "no such name".
fn candidates(name: &Name, search: &[Name], ndots: usize) -> Vec<Name> {
    let search = search.iter().filter(|_| !name.is_fqdn());
    let mut names: Vec<_> = search.flat_map(|domain| name.clone().append_domain(domain)).collect();
    let mut bare = name.clone();
    bare.set_fqdn(true);
    names.insert(if usize::from(name.num_labels()) > ndots { 0 } else { names.len() }, bare);
    names
}

/// Runs one DNS query repeatedly, with no cache.
pub struct Resolver {
    query: Query,
    names: Vec<Name>,
    resolver: TokioResolver,
}

impl Resolver {
    /// The DNS name that is looked up.
    pub fn name(&self) -> String {
        self.query.name.to_string()
    }

    /// The `host:port` in a record, if the record is of the type that was asked for.
    fn address(&self, record: &RData) -> Option<String> {
        let with_port = |ip: IpAddr| Some(SocketAddr::new(ip, self.query.port?).to_string());
        match record {
            _ if record.record_type() != self.query.kind => None,
            RData::A(ip) => with_port(ip.0.into()),
            RData::AAAA(ip) => with_port(ip.0.into()),
            // An SRV record whose target is a lone dot says that there is no such service.
            RData::SRV(service) if !service.target.is_root() => {
                let port = self.query.port.unwrap_or(service.port);
                Some(format!("{}:{port}", service.target.to_ascii().trim_end_matches('.')))
            }
            _ => None,
        }
    }

    /// Returns each server as `host:port`, or an error if DNS gave no answer.
    ///
    /// The debug log of each answer goes to the caller's current span.
    pub async fn look_up(&self) -> Result<Vec<String>, String> {
        let kind = self.query.kind;
        let mut failure = None;
        for name in &self.names {
            match self.resolver.lookup(name.clone(), kind).await {
                Ok(found) if !found.answers().is_empty() => {
                    let records = found.answers().iter();
                    let servers: Vec<_> =
                        records.filter_map(|record| self.address(&record.data)).collect();
                    tracing::debug!(%name, %kind, ?servers, "DNS answered");
                    return Ok(servers);
                }
                Err(error) if !error.is_no_records_found() => {
                    tracing::debug!(%name, %kind, %error, "DNS look-up failed");
                    failure = Some(error.to_string());
                }
                _ => tracing::debug!(%name, %kind, "DNS has no such record"),
            }
        }
        match failure {
            Some(cause) => Err(cause),
            None => Ok(Vec::new()),
        }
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
