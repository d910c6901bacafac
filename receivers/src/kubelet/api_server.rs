//! What only the API server knows about this node. Each kind is watched from when it is first
//! needed, so a node that needs none costs the server nothing.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpupipe_gpu::holder::Sharing;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use kube::api::{NotUsed, Object};
use serde::Deserialize;

use super::dra::{self, Slice};
use super::mirror::{Kind, Mirror, Objects};
use crate::cluster;
use crate::owners::Holder;

/// Where HAMi's and Volcano's schedulers write the GPUs that they chose.
const CHOICES: [&str; 2] = ["hami.io/vgpu-devices-allocated", "volcano.sh/vgpu-ids-new"];
/// NVIDIA's label of a node, and GKE's.
const STRATEGIES: [&str; 2] =
    ["nvidia.com/gpu.sharing-strategy", "cloud.google.com/gke-gpu-sharing-strategy"];

const PODS: Kind = Kind {
    group: "",
    versions: &["v1"],
    name: "Pod",
    node_field: "spec.nodeName",
    purpose: "pod labels, HAMi's GPUs and each pod's part of a shared GPU",
};
const NODES: Kind = Kind {
    group: "",
    versions: &["v1"],
    name: "Node",
    node_field: "metadata.name",
    purpose: "telling MPS from time-slicing, which `shared_by` can do too",
};
const SLICES: Kind = Kind {
    group: "resource.k8s.io",
    versions: &["v1", "v1beta2", "v1beta1"],
    name: "ResourceSlice",
    node_field: "spec.nodeName",
    purpose: "the GPUs of DRA claims",
};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Named {
    name: String,
    #[serde(rename = "containerID")]
    id: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    init_containers: Vec<Named>,
    containers: Vec<Named>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    init_container_statuses: Vec<Named>,
    container_statuses: Vec<Named>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct PodFacts {
    /// The chosen labels, under their names in series.
    pub labels: Holder,
    /// Each running container's id, and its name.
    pub containers: Vec<(String, String)>,
    /// The UUIDs that HAMi or Volcano gave to each container, if either placed the pod.
    pub chosen: Option<BTreeMap<String, Vec<String>>>,
}

/// An annotation has a `;` after each container and a `:` after each device. Newer versions list
/// the init containers too, first.
pub(super) fn chosen_gpus(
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

fn facts(pod: Object<PodSpec, PodStatus>, wanted: &BTreeMap<String, String>) -> PodFacts {
    let (metadata, status) = (pod.metadata, pod.status.unwrap_or_default());
    let (own, annotations) =
        (metadata.labels.unwrap_or_default(), metadata.annotations.unwrap_or_default());
    let label = |(name, key): (&String, &String)| {
        Some((name.clone(), own.get(key).filter(|value| !value.is_empty())?.clone()))
    };
    let statuses = status.init_container_statuses.into_iter().chain(status.container_statuses);
    let running = |Named { name, id }| Some((id.split_once("://")?.1.to_owned(), name));
    let [init, main] = [&pod.spec.init_containers, &pod.spec.containers]
        .map(|containers| containers.iter().map(|own| own.name.as_str()).collect::<Vec<_>>());
    let annotation = CHOICES.iter().find_map(|&key| annotations.get(key));
    PodFacts {
        labels: wanted.iter().filter_map(label).collect(),
        containers: statuses.filter_map(running).collect(),
        chosen: annotation.map(|annotation| chosen_gpus(annotation, &init, &main)),
    }
}

pub(super) struct ApiServer {
    /// As for [`cluster::connect`]. With none, the server is never used.
    kubeconfig: Option<PathBuf>,
    node: String,
    pod_labels: BTreeMap<String, String>,
    meter: Meter,
    log: Throttle,
    client: Option<kube::Client>,
    pods: Option<Mirror<PodFacts>>,
    slices: Option<Mirror<Slice>>,
    strategy: Option<Mirror<Sharing>>,
}

impl ApiServer {
    pub(super) fn new(
        kubeconfig: Option<PathBuf>,
        node: String,
        pod_labels: BTreeMap<String, String>,
        meter: Meter,
    ) -> Self {
        let (log, client, pods, slices, strategy) = Default::default();
        Self { kubeconfig, node, pod_labels, meter, log, client, pods, slices, strategy }
    }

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
            tracing::warn!("receiver `{}`: {text}", self.meter.name());
        }
    }

    pub(super) fn adds_labels(&self) -> bool {
        !self.pod_labels.is_empty()
    }

    /// `None` if it has not been heard.
    pub(super) async fn pods(&mut self) -> Option<Objects<PodFacts>> {
        if self.pods.is_none() {
            let (client, wanted) = (self.client().await?, self.pod_labels.clone());
            let keep = move |pod| facts(pod, &wanted);
            self.pods = Some(Mirror::start(client, &PODS, &self.node, &self.meter, keep));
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

    pub(super) async fn slices(&mut self) -> Option<Vec<Slice>> {
        if self.slices.is_none() {
            let client = self.client().await?;
            let keep = |slice: Object<dra::SliceSpec, NotUsed>| slice.spec.into();
            self.slices = Some(Mirror::start(client, &SLICES, &self.node, &self.meter, keep));
        }
        self.slices.as_mut()?.read(|slices| slices.values().cloned().collect()).await
    }

    /// How the node's labels say that its GPUs are shared.
    pub(super) async fn sharing(&mut self) -> Option<Sharing> {
        if self.strategy.is_none() {
            let client = self.client().await?;
            let keep = |node: Object<NotUsed, NotUsed>| {
                let labels = node.metadata.labels.unwrap_or_default();
                let is_mps = |&key: &&str| labels.get(key).is_some_and(|value| value == "mps");
                if STRATEGIES.iter().any(is_mps) { Sharing::Mps } else { Sharing::TimeSliced }
            };
            self.strategy = Some(Mirror::start(client, &NODES, &self.node, &self.meter, keep));
        }
        self.strategy.as_mut()?.read(|nodes| nodes.values().next().copied()).await?
    }
}
