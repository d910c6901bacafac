//! The servers that a DNS name stands for.
//!
//! That a name does not exist is an answer: a headless service with no pods says so.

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

/// The type of the records to ask for.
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

/// A question, checked.
#[derive(Clone)]
pub struct Query {
    name: Name,
    kind: RecordType,
    port: Option<u16>,
    server: Option<SocketAddr>,
}

impl Query {
    /// `key` is where the config has `name`. A `port` stands in for the records' own, and with no
    /// `name_server` those in `/etc/resolv.conf` are asked.
    pub fn new(
        (key, name): (&'static str, &str),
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
        let server = (!name_server.is_empty()).then(|| {
            let bare = |_| name_server.parse().map(|ip: IpAddr| SocketAddr::new(ip, 53));
            name_server.parse().or_else(bare).map_err(|_| {
                let fix = "write one such as \"10.0.0.2\" or \"127.0.0.1:8600\"";
                ConfigError::new("name_server", "this is not an IP address", fix)
            })
        });
        Ok(Self { name, kind, port, server: server.transpose()? })
    }

    /// Reads the system's settings, if it needs them.
    pub fn open(self) -> Result<Resolver, StartError> {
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
        Ok(Resolver { query: self, names, resolver })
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

/// Asks one question, as often as it is told to.
pub struct Resolver {
    query: Query,
    names: Vec<Name>,
    resolver: TokioResolver,
}

impl Resolver {
    /// The name that it looks up.
    pub fn name(&self) -> String {
        self.query.name.to_string()
    }

    fn address(&self, record: &RData) -> Option<String> {
        let at = |ip: IpAddr| Some(SocketAddr::new(ip, self.query.port?).to_string());
        match record {
            _ if record.record_type() != self.query.kind => None,
            RData::A(own) => at(own.0.into()),
            RData::AAAA(own) => at(own.0.into()),
            // A lone dot says that there is no such service.
            RData::SRV(own) if !own.target.is_root() => {
                let port = self.query.port.unwrap_or(own.port);
                Some(format!("{}:{port}", own.target.to_ascii().trim_end_matches('.')))
            }
            _ => None,
        }
    }

    /// Each server as `host:port`. An error means that no answer came.
    pub async fn look_up(&self) -> Result<Vec<String>, String> {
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
