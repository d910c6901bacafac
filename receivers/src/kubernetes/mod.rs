//! Reports the cluster's GPU queue, free capacity and job results, from the API server.
//!
//! Of the processes that share a [`lease`], only the holder watches the cluster. Invariants:
//! - An event is counted by its own time, and only after the Lease records that this time is
//!   counted. The next holder goes on from the recorded time, so nothing is counted twice.
//! - No points are sent while the Lease cannot be renewed, or while a watch is behind.
//! - All holders write the same series, so a holder that gives up the Lease ends no series.

mod cache;
mod capacity;
mod lease;
mod objects;
mod replica;
mod schema;
#[cfg(test)]
mod tests;
mod totals;
mod watch;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Flag, Period};
use gpupipe_pipeline::engine::Appender;
use lease::LeaseSettings;
use objects::Rules;
use replica::{Replica, Settings};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{cluster, owners};

/// `type = "kubernetes"`
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// `false` turns the receiver off. This lets an environment variable switch it.
    enabled: Flag,
    /// The time between two points of each series.
    interval: Period,
    /// The resources that count as GPUs. A `*` stands for any text.
    resources: Vec<String>,
    /// The labels of a node that may name its GPU model, in order of preference.
    model_labels: Vec<String>,
    /// Labels that tell tenants apart, beside `namespace`, and the pod label that each is taken
    /// from.
    #[serde(deserialize_with = "cluster::pod_labels")]
    #[schemars(with = "cluster::PodLabels")]
    pod_labels: BTreeMap<String, String>,
    /// The name of the Lease by which the replicas elect the one that watches the cluster.
    lease: String,
    /// The Lease's namespace. By default the pod's, or the kubeconfig's.
    lease_namespace: String,
    /// How long the Lease lasts without being renewed. After that, another replica takes over.
    lease_duration: Period,
    /// How to reach the API server. By default `$KUBECONFIG`, else the pod's service account.
    kubeconfig: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        let list = |words: &[&str]| words.iter().map(|&word| word.into()).collect();
        Self {
            enabled: Flag(true),
            interval: Period::seconds(15),
            resources: list(&[
                "nvidia.com/gpu",
                "nvidia.com/gpu.shared",
                "nvidia.com/mig-*",
                "amd.com/gpu",
            ]),
            model_labels: list(&[
                "nvidia.com/gpu.product",
                "amd.com/gpu.product-name",
                "cloud.google.com/gke-accelerator",
                "karpenter.k8s.aws/instance-gpu-name",
            ]),
            pod_labels: BTreeMap::new(),
            lease: "gpupipe-queue".into(),
            lease_namespace: String::new(),
            lease_duration: Period::seconds(15),
            kubeconfig: PathBuf::new(),
        }
    }
}

impl Config {
    /// Validates the keys that say how to read GPUs, models and tenants from objects.
    fn rules(&self) -> Result<Rules, ConfigError> {
        let patterns = self.resources.iter().map(|text| glob::Pattern::new(text).ok());
        let resources = patterns.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
        let resources = resources.ok_or_else(|| {
            let fix = "write a list such as [\"nvidia.com/gpu\", \"nvidia.com/mig-*\"]";
            ConfigError::new("resources", "these are not the names of resources", fix)
        })?;
        Ok(Rules {
            resources,
            model_labels: self.model_labels.clone(),
            pod_labels: self.pod_labels.clone(),
        })
    }
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        cluster::check_pod_labels(&self.pod_labels, &["resource", "result", "le"])?;
        let is_name = |name: &str| {
            name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
        };
        let fix = "use lower-case letters, digits and `-`";
        if self.lease.is_empty() || !is_name(&self.lease) {
            return Err(ConfigError::new("lease", "this is not a Lease's name", fix));
        }
        if !is_name(&self.lease_namespace) {
            return Err(ConfigError::new("lease_namespace", "this is not a namespace", fix));
        }
        if !(3..=3600).contains(&self.lease_duration.0.as_secs()) {
            return Err(ConfigError::new("lease_duration", "it is out of range", "write 3s to 1h"));
        }
        let settings = Settings {
            rules: Arc::new(self.rules()?),
            interval: self.interval.0,
            kubeconfig: context.resolve_unless_empty(&self.kubeconfig).unwrap_or_default(),
            lease: LeaseSettings {
                name: self.lease,
                namespace: self.lease_namespace,
                duration: self.lease_duration.0,
            },
        };
        Ok(Box::new(Kubernetes { is_enabled: self.enabled.0, settings }))
    }
}

struct Kubernetes {
    is_enabled: bool,
    settings: Settings,
}

impl Receiver for Kubernetes {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        if !self.is_enabled {
            return Ok(owners::disabled(stop));
        }
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        if self.settings.kubeconfig.as_os_str().is_empty()
            && !is_set("KUBECONFIG")
            && !is_set("KUBERNETES_SERVICE_HOST")
        {
            return Err(StartError(cluster::NO_CLUSTER.into()));
        }
        Ok(Box::pin(Replica::new(self.settings, appender).run(stop)))
    }
}
