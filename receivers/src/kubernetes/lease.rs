//! Leader election through a Kubernetes Lease, which also records how far events have been counted.
//!
//! Every write is conditional on the version that was read. A Lease has expired once it has not
//! changed for its duration by the reader's own clock, so the replicas' clocks need not agree.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use tokio::time::Instant;

/// The Lease's annotation that holds the time up to which events have been counted, in decimal
/// seconds since 1970. The time never goes back.
const COUNTED_UNTIL: &str = "gpupipe/counted-until";

/// Which Lease to use, and how long the Lease lasts without being renewed.
pub(super) struct LeaseSettings {
    pub name: String,
    /// The Lease's namespace. Empty for the client's default namespace.
    pub namespace: String,
    pub duration: Duration,
}

/// What a replica means to do with the Lease.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Intent {
    /// Acquire the Lease if it is free, or renew it.
    Hold,
    /// Write the Lease a last time and leave it free, at shutdown.
    Release,
}

/// A replica's role after an update of the Lease.
#[derive(Debug)]
pub(super) enum Role {
    Follower,
    Leader {
        /// Whether another replica has held the Lease, or could have, since the last update.
        is_new: bool,
        /// The time up to which the Lease said that events were counted, before this update.
        counted_until: Option<u64>,
    },
}

/// A version of the Lease, and when this replica first read that version.
struct Observed {
    version: Option<String>,
    since: Instant,
}

/// One replica's part in the leader election.
pub(super) struct Candidate {
    api: Api<Lease>,
    name: String,
    identity: String,
    duration: Duration,
    observed: Option<Observed>,
}

impl Candidate {
    pub(super) fn new(client: kube::Client, settings: &LeaseSettings) -> Self {
        let api = match settings.namespace.as_str() {
            "" => Api::default_namespaced(client),
            namespace => Api::namespaced(client, namespace),
        };
        let host = gpupipe_pipeline::shard::Shard::default().replica();
        let identity = format!("{host}_{:08x}", fastrand::u32(..));
        Self {
            api,
            name: settings.name.clone(),
            identity,
            duration: settings.duration,
            observed: None,
        }
    }

    pub(super) fn client(&self) -> kube::Client {
        self.api.clone().into_client()
    }

    /// Acquires, renews or releases the Lease, and returns the replica's role. If the replica
    /// already held the Lease, the same write records that events are counted up to `count_until`.
    pub(super) async fn update(
        &mut self,
        count_until: Option<u64>,
        intent: Intent,
    ) -> Result<Role, String> {
        let timeout = self.duration / 2;
        let attempt = tokio::time::timeout(timeout, self.try_update(count_until, intent)).await;
        let name = &self.name;
        match attempt {
            Ok(Ok(role)) => Ok(role),
            // Another replica wrote the Lease after it was read. The next read shows the holder.
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => {
                self.observed = None;
                Ok(Role::Follower)
            }
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => Err(format!(
                "may not use the Lease `{name}`. Grant it `get`, `create` and `update` on leases"
            )),
            Ok(Err(error)) => {
                Err(format!("cannot use the Lease `{name}` ({error}). It will keep trying"))
            }
            Err(_) => Err("the API server does not answer. It will keep trying".into()),
        }
    }

    /// Records the `version` that was just read, and returns how long the Lease has had that
    /// version.
    fn unchanged_for(&mut self, version: &Option<String>) -> Duration {
        match &self.observed {
            Some(observed) if observed.version == *version => observed.since.elapsed(),
            _ => {
                self.observed = Some(Observed { version: version.clone(), since: Instant::now() });
                Duration::ZERO
            }
        }
    }

    /// Reads the Lease, and writes it back if this replica holds it or may take it.
    async fn try_update(&mut self, count_until: Option<u64>, intent: Intent) -> kube::Result<Role> {
        let mut lease = self.api.get_opt(&self.name).await?.unwrap_or_default();
        let version = lease.resource_version();
        let unchanged_for = self.unchanged_for(&version);
        let counted_until =
            lease.annotations().get(COUNTED_UNTIL).and_then(|text| text.parse().ok());
        let spec = lease.spec.get_or_insert_default();
        let holder = spec.holder_identity.take().unwrap_or_default();
        let duration = spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok());
        let duration = duration.map_or(self.duration, Duration::from_secs);
        let is_free = holder.is_empty() || unchanged_for > duration;
        let is_new = holder != self.identity;
        if is_new && (!is_free || intent == Intent::Release) {
            return Ok(Role::Follower);
        }

        let now = MicroTime(jiff::Timestamp::now());
        if is_new {
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        if intent == Intent::Hold {
            spec.holder_identity = Some(self.identity.clone());
        }
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(self.duration.as_secs() as i32);
        let until = if is_new { counted_until } else { count_until.max(counted_until) };
        if let Some(until) = until {
            lease.annotations_mut().insert(COUNTED_UNTIL.into(), until.to_string());
        }
        lease.metadata.name = Some(self.name.clone());
        match version {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        Ok(Role::Leader { is_new, counted_until })
    }
}
