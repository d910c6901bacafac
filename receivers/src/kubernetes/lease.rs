//! The Lease by which replicas agree on who watches, and on how far events have been counted.
//!
//! Every write is conditional on the version that was read. A Lease has run out once it has not
//! changed for its duration by the reader's own clock, so the replicas' clocks need not agree.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use tokio::time::Instant;

/// Seconds since 1970, in decimal. It never goes back.
const COUNTED_UNTIL: &str = "gpupipe/counted-until";

pub(super) enum Standing {
    Follows,
    Leads {
        /// Another has held it, or could have, since the last call.
        is_new: bool,
        counted_until: Option<u64>,
    },
}

pub(super) struct Candidate {
    api: Api<Lease>,
    name: String,
    identity: String,
    duration: Duration,
    /// The last version that was read, and since when it has stood.
    seen: Option<(Option<String>, Instant)>,
}

impl Candidate {
    /// An empty `namespace` is the client's.
    pub(super) fn new(
        client: kube::Client,
        (namespace, name): (&str, &str),
        duration: Duration,
    ) -> Self {
        let api = match namespace {
            "" => Api::default_namespaced(client),
            _ => Api::namespaced(client, namespace),
        };
        let host = gpupipe_pipeline::shard::Shard::default().replica();
        let identity = format!("{host}_{:08x}", fastrand::u32(..));
        Self { api, name: name.into(), identity, duration, seen: None }
    }

    pub(super) fn client(&self) -> kube::Client {
        self.api.clone().into_client()
    }

    /// Takes or renews the Lease if it can. If it held it already, it notes that events are counted
    /// `until` then. If that `is_last`, it leaves the Lease free.
    pub(super) async fn stand(
        &mut self,
        until: Option<u64>,
        is_last: bool,
    ) -> Result<Standing, String> {
        let attempt = tokio::time::timeout(self.duration / 2, self.attempt(until, is_last)).await;
        let name = &self.name;
        match attempt {
            Ok(Ok(standing)) => Ok(standing),
            // Another has written it since it was read. The next reading says who.
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => {
                self.seen = None;
                Ok(Standing::Follows)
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

    async fn attempt(&mut self, until: Option<u64>, is_last: bool) -> kube::Result<Standing> {
        let mut lease = self.api.get_opt(&self.name).await?.unwrap_or_default();
        let version = lease.resource_version();
        let unchanged = self.seen.take().filter(|(seen, _)| *seen == version);
        let since = self.seen.insert(unchanged.unwrap_or((version.clone(), Instant::now()))).1;
        let counted_until = lease.annotations().get(COUNTED_UNTIL).and_then(|own| own.parse().ok());
        let (spec, now) = (lease.spec.get_or_insert_default(), MicroTime(jiff::Timestamp::now()));
        let holder = spec.holder_identity.take().unwrap_or_default();
        let duration = spec.lease_duration_seconds.and_then(|own| own.try_into().ok());
        let is_free = holder.is_empty()
            || since.elapsed() > duration.map_or(self.duration, Duration::from_secs);
        let is_new = holder != self.identity;
        if is_new && (!is_free || is_last) {
            return Ok(Standing::Follows);
        } else if is_new {
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |own| own.saturating_add(1)));
        }
        spec.holder_identity = Some(self.identity.clone()).filter(|_| !is_last);
        (spec.renew_time, spec.lease_duration_seconds) =
            (Some(now), Some(self.duration.as_secs() as i32));
        if let Some(until) = until.filter(|_| !is_new).max(counted_until) {
            lease.annotations_mut().insert(COUNTED_UNTIL.into(), until.to_string());
        }
        lease.metadata.name = Some(self.name.clone());
        match version {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        Ok(Standing::Leads { is_new, counted_until })
    }
}
