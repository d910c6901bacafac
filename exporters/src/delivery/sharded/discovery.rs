//! Keeps a sharded exporter's members up to date from DNS.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_net::dns::Resolver;
use gpupipe_net::http::Url;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::members::{MAX_MEMBERS, MemberTracker, Members};
use super::router::Routes;

/// The longest wait between look-ups while there are no members, so that an agent which starts
/// before its gateways finds them soon.
const MAX_WAIT_WITHOUT_MEMBERS: Duration = Duration::from_secs(2);

/// The members that each exporter last found in DNS, by exporter name. They survive a reload.
#[derive(Default)]
pub(super) struct KnownMembers(Mutex<HashMap<String, LastLookUp>>);

struct LastLookUp {
    /// The `host:port` of the exporter's `endpoint`.
    endpoint: String,
    members: Arc<Members>,
}

impl KnownMembers {
    /// The last members of `exporter`, unless its `endpoint` has changed.
    pub(super) fn get(&self, exporter: &str, endpoint: &Url) -> Option<Arc<Members>> {
        let known = self.0.lock();
        let last = known.get(exporter).filter(|last| last.endpoint == endpoint.host_and_port())?;
        Some(last.members.clone())
    }

    fn set(&self, exporter: &str, endpoint: &Url, members: Arc<Members>) {
        let last = LastLookUp { endpoint: endpoint.host_and_port(), members };
        self.0.lock().insert(exporter.into(), last);
    }
}

/// Routes requests to `members` from now on, and logs the members if they have changed.
pub(super) fn set_members(routes: &Routes, members: Members, meter: &Meter) {
    let help = "The endpoints that a sharded exporter divides its keys among.";
    meter.gauge("gpupipe_shard_members", help, &[]).set(members.len() as u64);
    let mut state = routes.state.lock();
    if *state.members != members {
        let mut servers: Vec<_> = members.values().map(Url::host_and_port).collect();
        servers.sort();
        tracing::info!(parent: meter.span(), "sharding over {}", servers.join(", "));
        state.members = Arc::new(members);
    }
}

/// The task that looks up a sharded exporter's members, once every `refresh`.
pub(super) struct Discovery {
    pub resolver: Resolver,
    pub refresh: Duration,
    pub tracker: MemberTracker,
    pub routes: Arc<Routes>,
    pub known: Arc<KnownMembers>,
    pub meter: Meter,
}

impl Discovery {
    pub(super) async fn run(self) {
        let Self { resolver, refresh, mut tracker, routes, known, meter } = self;
        let help =
            "Look-ups of a sharded exporter's endpoints that failed, or found none or too many.";
        let failures = meter.counter("gpupipe_shard_lookup_failures_total", help, &[]);
        let log = Throttle::default();
        loop {
            let answer = resolver.look_up().await;
            let members = tracker.update(answer.as_deref().unwrap_or_default(), Instant::now());
            let fault = match answer {
                Ok(servers) if servers.is_empty() => Some("there is no such record".into()),
                Ok(servers) if servers.len() > MAX_MEMBERS => {
                    Some(format!("only {MAX_MEMBERS} are used"))
                }
                other => other.err(),
            };
            if let Some(cause) = fault {
                failures.add(1);
                if log.allows() {
                    tracing::warn!(parent: meter.span(), "looking up {}: {cause}", resolver.name());
                }
            }
            let wait =
                if members.is_empty() { refresh.min(MAX_WAIT_WITHOUT_MEMBERS) } else { refresh };
            set_members(&routes, members, &meter);
            let members = routes.state.lock().members.clone();
            known.set(meter.name(), &tracker.endpoint, members);
            tokio::time::sleep(wait).await;
        }
    }
}
