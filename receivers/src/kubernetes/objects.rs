//! Extracts what a pod, a job or a node says about GPUs. The rest of each object is never kept.
//!
//! All times are in seconds since 1970.

use std::collections::BTreeMap;

use gpupipe_model::Labels;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::Object;

use super::schema::{
    Condition, Container, ContainerStatus, JobSpec, NodeSpec, PodSpec, Status, StringMap,
};

/// Numbers of GPUs, by resource name.
pub(super) type GpuCounts = BTreeMap<String, u32>;

/// The config keys that say how to read GPUs, models and tenants from objects.
pub(super) struct Rules {
    pub resources: Vec<glob::Pattern>,
    pub model_labels: Vec<String>,
    pub pod_labels: StringMap,
}

/// A tenant's request for GPUs. The pods of one workload have equal requests.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Request {
    /// The namespace, and the labels that `pod_labels` selects.
    pub tenant: Labels,
    /// The number of GPUs of each resource.
    pub gpus: Vec<(String, u32)>,
    /// The GPU models that the pod can run on. Empty if any model will do.
    pub models: Vec<String>,
}

impl Request {
    /// Returns the value of the `model` label, which is empty unless exactly one model is
    /// requested.
    pub(super) fn model(&self) -> &str {
        if let [only] = &self.models[..] { only } else { "" }
    }

    pub(super) fn accepts_model(&self, model: &str) -> bool {
        self.models.is_empty() || self.models.iter().any(|accepted| accepted == model)
    }
}

/// The result of a pod or a job that has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Succeeded,
    Failed,
}

/// When and how a pod or a job ended.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub time: u64,
    pub outcome: Outcome,
}

/// A pod that asks for GPUs.
pub(super) struct Pod {
    pub request: Request,
    /// The name of the pod's node. Empty while the pod is queued.
    pub node: String,
    /// Whether a scheduling gate keeps the scheduler from placing the pod.
    pub is_gated: bool,
    /// The UID of the Job that the pod belongs to.
    pub job: Option<String>,
    /// Whether the pod has no controller to replace it, and is not being deleted. The end of such a
    /// pod is counted as the result of a job.
    pub is_bare: bool,
    pub created: u64,
    pub scheduled: Option<u64>,
    pub started: Option<u64>,
    pub ended: Option<End>,
}

/// A Job whose pods ask for GPUs.
pub(super) struct Job {
    pub request: Request,
    pub ended: Option<End>,
}

/// A node that offers GPUs.
pub(super) struct Node {
    pub name: String,
    pub model: String,
    pub gpus: GpuCounts,
    /// Whether the node is ready, and not cordoned.
    pub is_schedulable: bool,
}

/// Converts a Kubernetes time to seconds since 1970. The time 0 gives `None`, since that is what a
/// container has if it could not be started.
fn seconds(time: &Option<Time>) -> Option<u64> {
    u64::try_from(time.as_ref()?.0.as_second()).ok().filter(|&seconds| seconds > 0)
}

/// Parses a positive whole quantity as the API server writes it, where 1000 is `1k`.
fn quantity(text: &str) -> Option<u32> {
    let scales = [("Ki", 1 << 10), ("Mi", 1 << 20), ("k", 1000), ("M", 1_000_000), ("", 1)];
    let (digits, scale) =
        scales.iter().find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, scale)))?;
    let amount = (digits.parse::<f64>().ok()? * f64::from(*scale)) as u32;
    if amount > 0 { Some(amount) } else { None }
}

/// Returns an object's condition of the given type, if that condition is `True`.
fn true_condition<'a>(status: &'a Status, kind: &str) -> Option<&'a Condition> {
    status.conditions.iter().find(|condition| condition.kind == kind && condition.status == "True")
}

/// Returns when an object's condition of the given type became `True`.
fn true_since(status: &Status, kind: &str) -> Option<u64> {
    seconds(&true_condition(status, kind)?.last_transition_time)
}

/// Returns when a pod's first container started. Returns `None` if no container has started, or if
/// restarts have overwritten the record of some container's first run.
fn first_start(status: &Status) -> Option<u64> {
    let mut first = None::<u64>;
    for ContainerStatus { restart_count, state, last_state } in &status.container_statuses {
        let runs = [&last_state.terminated, &state.terminated, &state.running];
        let runs: Vec<_> = runs.into_iter().flatten().collect();
        if runs.len().max(1) <= *restart_count {
            return None;
        }
        first = runs.iter().filter_map(|run| seconds(&run.started_at)).chain(first).min();
    }
    first
}

/// Returns a pod's end, if the pod has ended. The time is when the last container finished, or else
/// the last change of a condition, or else the time that the pod was `created`.
fn pod_end(status: &Status, created: u64) -> Option<End> {
    let outcome = match status.phase.as_str() {
        "Succeeded" => Outcome::Succeeded,
        "Failed" => Outcome::Failed,
        _ => return None,
    };
    let containers = status.container_statuses.iter();
    let runs = containers.filter_map(|container| container.state.terminated.as_ref());
    let last_finish = runs.filter_map(|run| seconds(&run.finished_at)).max();
    let conditions = status.conditions.iter();
    let last_change =
        conditions.filter_map(|condition| seconds(&condition.last_transition_time)).max();
    Some(End { time: last_finish.or(last_change).unwrap_or(created), outcome })
}

fn job_end(status: &Status) -> Option<End> {
    if let Some(time) = true_since(status, "Complete") {
        return Some(End { time, outcome: Outcome::Succeeded });
    }
    Some(End { time: true_since(status, "Failed")?, outcome: Outcome::Failed })
}

impl Rules {
    /// Picks the GPU resources out of a map of resource names to quantities.
    fn gpus(&self, resources: &StringMap) -> impl Iterator<Item = (String, u32)> {
        let is_gpu = |name: &str| self.resources.iter().any(|pattern| pattern.matches(name));
        let gpus = resources.iter().filter(move |(name, _)| is_gpu(name));
        gpus.filter_map(|(name, amount)| Some((name.clone(), quantity(amount)?)))
    }

    /// Returns the most GPUs that a pod needs at once: either while one of its init containers
    /// runs, or when all of its containers run. A sidecar's GPUs count from the sidecar's start on.
    fn peak_demand(&self, spec: &PodSpec) -> GpuCounts {
        let mut running = GpuCounts::new();
        let mut peak = GpuCounts::new();
        let mut start = |container: &Container, keeps_running: bool| {
            for (name, amount) in self.gpus(&container.resources.limits) {
                let total = amount.saturating_add(running.get(&name).copied().unwrap_or(0));
                if keeps_running {
                    running.insert(name.clone(), total);
                }
                let peak = peak.entry(name).or_default();
                *peak = total.max(*peak);
            }
        };
        for container in &spec.init_containers {
            let is_sidecar = container.restart_policy == "Always";
            start(container, is_sidecar);
        }
        for container in &spec.containers {
            start(container, true);
        }
        peak
    }

    /// Finds the GPU model in a node's labels or a pod's node selector.
    fn model(&self, labels: &StringMap) -> Option<String> {
        self.model_labels.iter().find_map(|key| labels.get(key)).cloned()
    }

    /// Returns the GPU models that a pod's node selector or required affinity allows, sorted. The
    /// result is empty if any model is allowed.
    fn allowed_models(&self, spec: &PodSpec) -> Vec<String> {
        if let Some(model) = self.model(&spec.node_selector) {
            return vec![model];
        }
        let mut models = Vec::new();
        for term in spec.affinity.node_affinity.required.node_selector_terms.iter().flatten() {
            let on_model = term.match_expressions.iter().find(|expression| {
                expression.operator == "In" && self.model_labels.contains(&expression.key)
            });
            // A node need match only one of the affinity's terms, so a term that names no GPU model
            // lets the pod run on any model.
            let Some(expression) = on_model else { return Vec::new() };
            models.extend_from_slice(&expression.values);
        }
        models.sort();
        models.dedup();
        models
    }

    /// Builds the request of a pod, or of a Job's pod template. Returns `None` if it asks for no
    /// GPU.
    fn request(
        &self,
        metadata: &ObjectMeta,
        pod_labels: Option<&StringMap>,
        spec: &PodSpec,
    ) -> Option<Request> {
        let gpus = Vec::from_iter(self.peak_demand(spec));
        if gpus.is_empty() {
            return None;
        }
        let namespace = metadata.namespace.as_deref()?;
        let selected = self
            .pod_labels
            .iter()
            .filter_map(|(name, key)| Some((name.as_str(), pod_labels?.get(key)?.as_str())));
        let tenant = Labels::from_pairs(selected.chain([("namespace", namespace)]));
        Some(Request { tenant, gpus, models: self.allowed_models(spec) })
    }

    /// Reads a pod. Returns `None` if the pod asks for no GPU.
    pub(super) fn pod(&self, pod: Object<PodSpec, Status>) -> Option<Pod> {
        let Object { metadata, spec, status, .. } = pod;
        let request = self.request(&metadata, metadata.labels.as_ref(), &spec)?;
        let status = status.unwrap_or_default();
        let created = seconds(&metadata.creation_timestamp)?;
        let mut owners = metadata.owner_references.into_iter().flatten();
        let controller = owners.find(|owner| owner.controller == Some(true));
        Some(Pod {
            request,
            is_gated: !spec.scheduling_gates.is_empty(),
            is_bare: controller.is_none() && metadata.deletion_timestamp.is_none(),
            job: controller.filter(|owner| owner.kind == "Job").map(|job| job.uid),
            created,
            scheduled: true_since(&status, "PodScheduled"),
            started: first_start(&status),
            ended: pod_end(&status, created),
            node: spec.node_name,
        })
    }

    /// Reads a Job. Returns `None` if the Job's pods ask for no GPU.
    pub(super) fn job(&self, job: Object<JobSpec, Status>) -> Option<Job> {
        let template = &job.spec.template;
        let request =
            self.request(&job.metadata, Some(&template.metadata.labels), &template.spec)?;
        Some(Job { request, ended: job.status.as_ref().and_then(job_end) })
    }

    /// Reads a node. Returns `None` if the node offers no GPU.
    pub(super) fn node(&self, node: Object<NodeSpec, Status>) -> Option<Node> {
        let Object { metadata, spec, status, .. } = node;
        let status = status?;
        let gpus = GpuCounts::from_iter(self.gpus(&status.allocatable));
        if gpus.is_empty() {
            return None;
        }
        Some(Node {
            name: metadata.name?,
            gpus,
            model: metadata.labels.and_then(|labels| self.model(&labels)).unwrap_or_default(),
            is_schedulable: !spec.unschedulable && true_condition(&status, "Ready").is_some(),
        })
    }
}
