//! The replicas of a backend, and which of them owns a key.
//!
//! Ownership is by rendezvous hashing: each member scores each key, and the highest wins. So a
//! member that comes or goes moves only the keys that it wins. Senders of every release must agree,
//! so the hashes never change.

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

/// Each has a queue, with its files.
pub(crate) const MAX_MEMBERS: usize = 256;

/// By their [`id`].
pub(super) type Members = BTreeMap<u64, Url>;

fn hash(seed: u64, text: &str) -> u64 {
    let mut hasher = SipHasher13::new_with_keys(seed, 0);
    hasher.write(text.as_bytes());
    hasher.finish()
}

/// Of the host and port alone, so that senders which differ in protocol or TLS still agree.
pub(crate) fn id(url: &Url) -> u64 {
    hash(0, &url.host_and_port().to_ascii_lowercase())
}

/// `None` if there is no member.
pub(super) fn owner(key: &str, members: impl Iterator<Item = u64>) -> Option<u64> {
    members.max_by_key(|&member| (hash(member, key), member))
}

/// The `discover` table.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "discover")]
pub(crate) struct Discover {
    /// SRV names a StatefulSet's pods, whose names outlast their addresses. A name that begins with
    /// `_` takes the records' ports too.
    #[serde(rename = "type")]
    kind: Kind,
    /// The time between look-ups. One that fails or finds nothing changes nothing.
    refresh: Period,
    /// How long a member may be missing from the answers before its keys move.
    leave_after: Period<true>,
    /// The server to ask, instead of those in `/etc/resolv.conf`.
    name_server: String,
}

impl Default for Discover {
    fn default() -> Self {
        let (refresh, leave_after) = (Period::seconds(10), Period::seconds(120));
        Self { kind: Kind::Srv, refresh, leave_after, name_server: String::new() }
    }
}

/// Where the members come from.
#[derive(Clone)]
pub(crate) enum Source {
    List(Vec<Url>),
    Dns { query: Box<Query>, refresh: Duration, tracker: MemberTracker },
}

impl Discover {
    /// The members are the servers that the host of `endpoint` stands for.
    pub(crate) fn build(self, endpoint: Url) -> Result<Source, ConfigError> {
        let host = endpoint.host();
        if host.starts_with('[') || host.parse::<std::net::Ipv4Addr>().is_ok() {
            let fix = "write the name of a headless Service in it, or list `endpoints` instead";
            return Err(ConfigError::new("endpoint", "`discover` needs a DNS name", fix));
        }
        // A name such as `_otlp._tcp.…` asks for one port's records. Any other gives every port's.
        let port =
            Some(endpoint.port()).filter(|_| self.kind != Kind::Srv || !host.starts_with('_'));
        let query = Query::new(("endpoint", host), self.kind, port, &self.name_server);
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

/// The members that DNS has named lately. A pod that restarts is missing for a while, and must keep
/// its keys: it has their open windows.
#[derive(Clone)]
pub(crate) struct MemberTracker {
    pub(super) endpoint: Url,
    leave_after: Duration,
    /// Each with the time since which it is missing.
    members: BTreeMap<u64, (Url, Option<Instant>)>,
}

impl MemberTracker {
    /// Goes on from the members that a predecessor had.
    pub(super) fn inherit(&mut self, members: &Members) {
        let own = |(&id, url): (&u64, &Url)| {
            Some((id, (self.endpoint.with_server(&url.host_and_port())?, None)))
        };
        self.members = members.iter().filter_map(own).collect();
    }

    /// Takes an answer. An empty one changes nothing, since there would be nowhere to move keys to.
    pub(super) fn update(&mut self, servers: &[String], now: Instant) -> Members {
        let urls = servers.iter().filter_map(|server| self.endpoint.with_server(server));
        let named: Members = urls.map(|url| (id(&url), url)).collect();
        self.members.retain(|id, (_, missing)| {
            named.is_empty()
                || named.contains_key(id)
                || now - *missing.get_or_insert(now) < self.leave_after
        });
        for (id, url) in named {
            if self.members.len() < MAX_MEMBERS || self.members.contains_key(&id) {
                self.members.insert(id, (url, None));
            }
        }
        self.members.iter().map(|(&id, (url, _))| (id, url.clone())).collect()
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
        (0..10_000).map(|n| members.iter().position(|&own| own == owner(n)).unwrap()).collect()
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
            let share = after.iter().filter(|&&own| own == member).count();
            assert!((1850..2150).contains(&share), "{share}");
        }
    }

    #[test]
    fn a_member_leaves_only_after_it_has_been_missing_for_a_while() {
        let source = Discover::default().build("http://gateways:1".parse().unwrap()).unwrap();
        let (Source::Dns { mut tracker, .. }, start) = (source, Instant::now()) else {
            unreachable!()
        };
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
