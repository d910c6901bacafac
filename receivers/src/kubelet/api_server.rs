//! Looks up what only the API server knows about this node: its pods, ResourceSlices and labels.
//! Each kind is watched from when it is first needed, so a node that needs none of them costs the
//! server nothing.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpupipe_gpu::holder::Sharing;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use kube::api::{NotUsed, Object};
use serde::Deserialize;

use super::dra::{self, Slice};
use super::object_cache::{NodeScopedKind, ObjectCache, Objects};
use crate::cluster::{self, WatchedKind};
use crate::owners::Holder;

/// The pod annotations in which HAMi's and Volcano's schedulers write the GPUs that they assigned.
const ASSIGNMENT_ANNOTATIONS: [&str; 2] =
    ["hami.io/vgpu-devices-allocated", "volcano.sh/vgpu-ids-new"];
/// The node labels in which NVIDIA's device plugin and GKE say how the node's GPUs are shared.
const SHARING_LABELS: [&str; 2] =
    ["nvidia.com/gpu.sharing-strategy", "cloud.google.com/gke-gpu-sharing-strategy"];

const PODS: NodeScopedKind = NodeScopedKind {
    kind: WatchedKind {
        group: "",
        versions: &["v1"],
        name: "Pod",
        purpose: "pod labels, HAMi's GPUs and each pod's part of a shared GPU",
    },
    node_field: "spec.nodeName",
};
const NODES: NodeScopedKind = NodeScopedKind {
    kind: WatchedKind {
        group: "",
        versions: &["v1"],
        name: "Node",
        purpose: "telling MPS from time-slicing, which `shared_by` can do too",
    },
    node_field: "metadata.name",
};
const SLICES: NodeScopedKind = NodeScopedKind {
    kind: WatchedKind {
        group: "resource.k8s.io",
        versions: &["v1", "v1beta2", "v1beta1"],
        name: "ResourceSlice",
        purpose: "the GPUs of DRA claims",
    },
    node_field: "spec.nodeName",
};

/// A container in a pod's spec or status. Only the status has the id, as `<runtime>://<id>`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ContainerEntry {
    name: String,
    #[serde(rename = "containerID")]
    id: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    init_containers: Vec<ContainerEntry>,
    containers: Vec<ContainerEntry>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    init_container_statuses: Vec<ContainerEntry>,
    container_statuses: Vec<ContainerEntry>,
}

/// A container that the runtime has created.
#[derive(Clone, Debug)]
pub(super) struct RunningContainer {
    /// The runtime's id of the container, as it appears in cgroup paths.
    pub id: String,
    pub name: String,
}

/// What is kept of one pod.
#[derive(Clone, Debug, Default)]
pub(super) struct PodFacts {
    /// The pod's labels that `pod_labels` selects, under the names that they get in series.
    pub labels: Holder,
    pub containers: Vec<RunningContainer>,
    /// The UUIDs of the GPUs that HAMi or Volcano assigned, by container name. `None` if neither
    /// scheduled the pod.
    pub assigned_gpus: Option<BTreeMap<String, Vec<String>>>,
}

/// Parses HAMi's or Volcano's annotation into GPU UUIDs by container name.
///
/// The annotation has a `;` after each container and a `:` after each device. It names no
/// containers, and follows the order of the pod's `main` containers. Newer versions list the `init`
/// ones first.
pub(super) fn parse_assigned_gpus(
    annotation: &str,
    init: &[&str],
    main: &[&str],
) -> BTreeMap<String, Vec<String>> {
    let entries: Vec<_> = annotation.split_terminator(';').collect();
    let names = if entries.len() > main.len() { [init, main].concat() } else { main.to_vec() };
    let uuids = |entry: &str| {
        let devices = entry.split(':').filter_map(|device| device.split_once(','));
        devices.map(|(uuid, _)| uuid.to_owned()).filter(|uuid| !uuid.is_empty()).collect()
    };
    names.into_iter().zip(entries).map(|(name, entry)| (name.into(), uuids(entry))).collect()
}

fn names(containers: &[ContainerEntry]) -> Vec<&str> {
    containers.iter().map(|container| container.name.as_str()).collect()
}

impl PodFacts {
    /// Extracts the facts of a pod. `pod_labels` maps each series label to the pod label to copy.
    fn of(pod: Object<PodSpec, PodStatus>, pod_labels: &BTreeMap<String, String>) -> Self {
        let mut facts = Self::default();

        let labels = pod.metadata.labels.unwrap_or_default();
        for (name, key) in pod_labels {
            if let Some(value) = labels.get(key).filter(|value| !value.is_empty()) {
                facts.labels.insert(name.clone(), value.clone());
            }
        }

        let status = pod.status.unwrap_or_default();
        let statuses = status.init_container_statuses.into_iter().chain(status.container_statuses);
        for ContainerEntry { name, id } in statuses {
            if let Some((_runtime, id)) = id.split_once("://") {
                facts.containers.push(RunningContainer { id: id.to_owned(), name });
            }
        }

        let annotations = pod.metadata.annotations.unwrap_or_default();
        if let Some(text) = ASSIGNMENT_ANNOTATIONS.iter().find_map(|&key| annotations.get(key)) {
            let init = names(&pod.spec.init_containers);
            let main = names(&pod.spec.containers);
            facts.assigned_gpus = Some(parse_assigned_gpus(text, &init, &main));
        }
        facts
    }
}

/// The agent's view of the API server, limited to the objects of one node.
pub(super) struct ApiServer {
    /// The path to give to [`cluster::connect`]. `None` if the API server must never be used.
    kubeconfig: Option<PathBuf>,
    node: String,
    pod_labels: BTreeMap<String, String>,
    meter: Meter,
    log: Throttle,
    client: Option<kube::Client>,
    pods: Option<ObjectCache<PodFacts>>,
    slices: Option<ObjectCache<Slice>>,
    sharing: Option<ObjectCache<Sharing>>,
}

impl ApiServer {
    pub(super) fn new(
        kubeconfig: Option<PathBuf>,
        node: String,
        pod_labels: BTreeMap<String, String>,
        meter: Meter,
    ) -> Self {
        Self {
            kubeconfig,
            node,
            pod_labels,
            meter,
            log: Throttle::default(),
            client: None,
            pods: None,
            slices: None,
            sharing: None,
        }
    }

    /// Returns the client, creating it at the first use. Being outside a cluster is worth a warning
    /// only if `pod_labels` is set.
    async fn client(&mut self) -> Option<kube::Client> {
        if self.client.is_none() {
            match cluster::connect(self.kubeconfig.as_ref()?).await {
                Ok(None) if self.adds_labels() => {
                    self.warn(format_args!("cannot use the API server: {}", cluster::NO_CLUSTER));
                }
                Ok(client) => self.client = client,
                Err(cause) => self.warn(format_args!("cannot use the API server: {cause}")),
            }
        }
        self.client.clone()
    }

    fn warn(&self, text: std::fmt::Arguments<'_>) {
        if self.log.allows() {
            tracing::warn!(parent: self.meter.span(), "{text}");
        }
    }

    /// Whether the config copies any pod labels to series.
    pub(super) fn adds_labels(&self) -> bool {
        !self.pod_labels.is_empty()
    }

    /// Returns the node's pods, or `None` if the API server has not listed them.
    pub(super) async fn pods(&mut self) -> Option<Objects<PodFacts>> {
        if self.pods.is_none() {
            let client = self.client().await?;
            let pod_labels = self.pod_labels.clone();
            let extract = move |pod| PodFacts::of(pod, &pod_labels);
            self.pods = Some(ObjectCache::start(client, &PODS, &self.node, &self.meter, extract));
        }
        let pods = self.pods.as_mut()?.read(Objects::clone).await?;
        if pods.is_empty() {
            let node = &self.node;
            self.warn(format_args!(
                "the API server has no pod on node {node:?}. Set `node` or $NODE_NAME"
            ));
        }
        Some(pods)
    }

    /// Returns the node's ResourceSlices, or `None` if the API server has not listed them.
    pub(super) async fn slices(&mut self) -> Option<Vec<Slice>> {
        if self.slices.is_none() {
            let client = self.client().await?;
            let extract = |slice: Object<dra::SliceSpec, NotUsed>| slice.spec.into();
            self.slices =
                Some(ObjectCache::start(client, &SLICES, &self.node, &self.meter, extract));
        }
        self.slices.as_mut()?.read(|slices| slices.values().cloned().collect()).await
    }

    /// Returns how the node's GPUs are shared, according to the node's labels. Returns `None` if
    /// the API server has not listed the node.
    pub(super) async fn sharing(&mut self) -> Option<Sharing> {
        if self.sharing.is_none() {
            let client = self.client().await?;
            let extract = |node: Object<NotUsed, NotUsed>| {
                let labels = node.metadata.labels.unwrap_or_default();
                let is_mps = |&key: &&str| labels.get(key).is_some_and(|value| value == "mps");
                if SHARING_LABELS.iter().any(is_mps) { Sharing::Mps } else { Sharing::TimeSliced }
            };
            self.sharing =
                Some(ObjectCache::start(client, &NODES, &self.node, &self.meter, extract));
        }
        self.sharing.as_mut()?.read(|nodes| nodes.values().next().copied()).await?
    }
}
