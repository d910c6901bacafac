//! The members (replicas) of a sharded backend, and which member owns each key.
//!
//! Ownership is by rendezvous hashing: each member scores each key, and the highest score wins. So
//! a member that joins or leaves moves only its own keys. Senders of different releases must agree
//! on the owners, so the hashes must never change.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::time::Duration;

use gpupipe_net::dns::{Kind, Query};
use gpupipe_net::http::Url;
use gpupipe_pipeline::config::{ConfigError, Period, Step};
use schemars::JsonSchema;
use serde::Deserialize;
use siphasher::sip::SipHasher13;
use tokio::time::Instant;

/// The most members of one exporter. Each member costs a queue and its open files.
pub(crate) const MAX_MEMBERS: usize = 256;

/// The members' URLs, by member [`id`].
pub(super) type Members = BTreeMap<u64, Url>;

fn hash(seed: u64, text: &str) -> u64 {
    let mut hasher = SipHasher13::new_with_keys(seed, 0);
    hasher.write(text.as_bytes());
    hasher.finish()
}

/// A member's id. It hashes only the host and port, so senders that differ in protocol or TLS
/// agree.
pub(crate) fn id(url: &Url) -> u64 {
    hash(0, &url.host_and_port().to_ascii_lowercase())
}

/// The id of the member that owns `key`, or `None` if there are no members.
pub(super) fn owner(key: &str, members: impl Iterator<Item = u64>) -> Option<u64> {
    members.max_by_key(|&member| (hash(member, key), member))
}

/// A hash of what decides each series' owner: the `labels` of its key, and the `members`.
pub(super) fn layout_id(labels: &[String], members: &[u64]) -> u64 {
    let labels = labels.iter().fold(0, |seed, label| hash(seed, label));
    members.iter().fold(labels, |seed, member| hash(seed, &member.to_string()))
}

/// The `discover` table, which finds a backend's replicas in DNS.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "discover")]
pub(crate) struct Discover {
    /// The type of DNS record. SRV gives a StatefulSet's pod names, which outlast the pods'
    /// addresses. If the name begins with `_`, the records' ports are used too.
    #[serde(rename = "type")]
    kind: Kind,
    /// The time between look-ups. A look-up that fails or finds nothing leaves the members
    /// unchanged.
    refresh: Period,
    /// How long a member may be missing from DNS answers before its keys move.
    leave_after: Period<true>,
    /// The DNS server to ask, instead of the servers in `/etc/resolv.conf`.
    name_server: String,
}

impl Default for Discover {
    fn default() -> Self {
        Self {
            kind: Kind::Srv,
            refresh: Period::seconds(10),
            leave_after: Period::seconds(120),
            name_server: String::new(),
        }
    }
}

/// Where a sharded exporter's members come from: a fixed list, or DNS.
#[derive(Clone)]
pub(crate) enum Source {
    List(Vec<Url>),
    Dns { query: Box<Query>, refresh: Duration, tracker: MemberTracker },
}

impl Discover {
    /// Validates the table. The members will be the servers that the host of `endpoint` resolves
    /// to.
    pub(crate) fn build(self, endpoint: Url) -> Result<Source, ConfigError> {
        let host = endpoint.host();
        if host.starts_with('[') || host.parse::<std::net::Ipv4Addr>().is_ok() {
            let fix = "write the name of a headless Service in it, or list `endpoints` instead";
            return Err(ConfigError::new("endpoint", "`discover` needs a DNS name", fix));
        }
        // An SRV name such as `_otlp._tcp.…` has one port's records, whose port is used. Any other
        // name has a record for every port of the Service, so the port comes from the URL.
        let uses_record_ports = self.kind == Kind::Srv && host.starts_with('_');
        let port = if uses_record_ports { None } else { Some(endpoint.port()) };
        let query = Query::new("endpoint", host, self.kind, port, &self.name_server);
        let query = query.map_err(|mut error| {
            if error.path == [Step::Key("name_server")] {
                error.path.insert(0, Step::Key("discover"));
            }
            error
        })?;
        let tracker =
            MemberTracker { endpoint, leave_after: self.leave_after.0, members: BTreeMap::new() };
        Ok(Source::Dns { query: query.into(), refresh: self.refresh.0, tracker })
    }
}

/// Tracks the members that DNS has named recently.
///
/// A restarting pod is missing from DNS for a while. It keeps its keys until `leave_after`, because
/// it holds their open aggregation windows.
#[derive(Clone)]
pub(crate) struct MemberTracker {
    pub(super) endpoint: Url,
    leave_after: Duration,
    members: BTreeMap<u64, TrackedMember>,
}

#[derive(Clone)]
struct TrackedMember {
    url: Url,
    missing_since: Option<Instant>,
}

impl MemberTracker {
    /// Starts from the members that the exporter had before a reload.
    pub(super) fn inherit(&mut self, members: &Members) {
        self.members.clear();
        for (&id, old_url) in members {
            if let Some(url) = self.endpoint.with_server(&old_url.host_and_port()) {
                self.members.insert(id, TrackedMember { url, missing_since: None });
            }
        }
    }

    /// Applies a DNS answer, and returns the current members. An empty answer removes no member,
    /// because the keys would have nowhere to move.
    pub(super) fn update(&mut self, servers: &[String], now: Instant) -> Members {
        let urls = servers.iter().filter_map(|server| self.endpoint.with_server(server));
        let named: Members = urls.map(|url| (id(&url), url)).collect();
        self.members.retain(|id, member| {
            named.is_empty()
                || named.contains_key(id)
                || now - *member.missing_since.get_or_insert(now) < self.leave_after
        });
        for (id, url) in named {
            if self.members.len() < MAX_MEMBERS || self.members.contains_key(&id) {
                self.members.insert(id, TrackedMember { url, missing_since: None });
            }
        }
        self.members.iter().map(|(&id, member)| (id, member.url.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(members: usize) -> Vec<u64> {
        (0..members).map(|n| id(&format!("http://gateway-{n}:4317").parse().unwrap())).collect()
    }

    fn owners(members: &[u64]) -> Vec<usize> {
        let owner = |n| owner(&format!("node=n{n}"), members.iter().copied()).unwrap();
        (0..10_000)
            .map(|n| members.iter().position(|&member| member == owner(n)).unwrap())
            .collect()
    }

    #[test]
    fn the_hashes_are_those_of_every_release() {
        assert_eq!(ids(1), [12_530_364_114_786_462_992]);
        assert_eq!(owners(&ids(3))[..12], [2, 1, 2, 0, 2, 2, 0, 0, 0, 1, 2, 2]);
    }

    #[test]
    fn a_new_member_takes_its_share_and_nothing_else_moves() {
        let (before, after) = (owners(&ids(4)), owners(&ids(5)));
        assert!(before.iter().zip(&after).all(|(before, after)| after == before || *after == 4));
        for member in 0..5 {
            let share = after.iter().filter(|&&owner| owner == member).count();
            assert!((1850..2150).contains(&share), "{share}");
        }
    }

    #[test]
    fn a_member_leaves_only_after_it_has_been_missing_for_a_while() {
        let source = Discover::default().build("http://gateways:1".parse().unwrap()).unwrap();
        let Source::Dns { mut tracker, .. } = source else { unreachable!() };
        let start = Instant::now();
        for (seconds, answer, expected) in [
            (0, "a:1 b:1", "a b"),
            (10, "a:1", "a b"),
            (100, "a:1 b:1", "a b"),
            (200, "a:1 c:1", "a b c"),
            (319, "a:1 c:1", "a b c"),
            (320, "a:1 c:1", "a c"),
            (999, "", "a c"),
        ] {
            let servers: Vec<_> = answer.split_whitespace().map(String::from).collect();
            let members = tracker.update(&servers, start + Duration::from_secs(seconds));
            let mut hosts: Vec<_> = members.values().map(Url::host).collect();
            hosts.sort_unstable();
            assert_eq!(hosts.join(" "), expected, "at {seconds} s");
        }
    }
}
