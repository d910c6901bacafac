//! What a pod, a job or a node says about GPUs. The rest of each object is never kept.

use std::collections::BTreeMap;

use gpupipe_model::Labels;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::Object;
use serde::Deserialize;

/// By resource.
pub(super) type Amounts = BTreeMap<String, u32>;
type FileCache = BTreeMap<String, String>;

/// The keys of the config that say how to read objects.
pub(super) struct Rules {
    pub resources: Vec<glob::Pattern>,
    pub model_labels: Vec<String>,
    pub pod_labels: FileCache,
}

/// Who asks for what. The pods of one workload share it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Request {
    pub tenant: Labels,
    pub gpus: Vec<(String, u32)>,
    /// Those that it can run on. Empty for any.
    pub models: Vec<String>,
}

impl Request {
    /// Empty unless it asks for just one.
    pub(super) fn model(&self) -> &str {
        if let [only] = &self.models[..] { only } else { "" }
    }
}

/// When something ended, and whether well. Times are seconds since 1970.
pub(super) type End = (u64, bool);

pub(super) struct Pod {
    pub request: Request,
    /// Empty while it is queued.
    pub node: String,
    pub is_gated: bool,
    /// The UID of the Job that it belongs to.
    pub job: Option<String>,
    /// Nothing will replace it, and nobody has cancelled it, so its end is a job's result.
    pub is_bare: bool,
    pub created: u64,
    pub scheduled: Option<u64>,
    pub started: Option<u64>,
    pub ended: Option<End>,
}

pub(super) struct Job {
    pub request: Request,
    pub ended: Option<End>,
}

pub(super) struct Node {
    pub model: String,
    pub gpus: Amounts,
    /// It is ready, and not cordoned.
    pub is_open: bool,
}

macro_rules! lean {
    ($(struct $name:ident { $($(#[$meta:meta])* $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub(super) struct $name { $($(#[$meta])* $field: $kind,)* }
    )*};
}

lean! {
    struct PodSpec {
        node_name: String,
        node_selector: FileCache,
        affinity: Affinity,
        scheduling_gates: Vec<serde::de::IgnoredAny>,
        init_containers: Vec<Container>,
        containers: Vec<Container>,
    }
    struct Container {
        resources: Resources,
        restart_policy: String,
    }
    struct Resources {
        limits: FileCache,
    }
    struct Affinity {
        node_affinity: NodeAffinity,
    }
    struct NodeAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        required: NodeSelector,
    }
    struct NodeSelector {
        node_selector_terms: Option<Vec<Term>>,
    }
    struct Term {
        match_expressions: Vec<Expression>,
    }
    struct Expression {
        key: String,
        operator: String,
        values: Vec<String>,
    }
    struct Status {
        phase: String,
        conditions: Vec<Condition>,
        container_statuses: Vec<ContainerStatus>,
        allocatable: FileCache,
    }
    struct Condition {
        #[serde(rename = "type")]
        kind: String,
        status: String,
        last_transition_time: Option<Time>,
    }
    struct ContainerStatus {
        restart_count: usize,
        state: State,
        last_state: State,
    }
    struct State {
        running: Option<Run>,
        terminated: Option<Run>,
    }
    struct Run {
        started_at: Option<Time>,
        finished_at: Option<Time>,
    }
    struct JobSpec {
        template: Template,
    }
    struct Template {
        metadata: TemplateMeta,
        spec: PodSpec,
    }
    struct TemplateMeta {
        labels: FileCache,
    }
    struct NodeSpec {
        unschedulable: bool,
    }
}

/// A container that could not be started has the time 0.
fn seconds(time: &Option<Time>) -> Option<u64> {
    u64::try_from(time.as_ref()?.0.as_second()).ok().filter(|&seconds| seconds > 0)
}

/// A whole number, as the API server writes it: `1000` is `1k`.
fn quantity(text: &str) -> Option<u32> {
    let scales = [("Ki", 1 << 10), ("Mi", 1 << 20), ("k", 1000), ("M", 1_000_000), ("", 1)];
    let (digits, scale) =
        scales.iter().find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, scale)))?;
    Some((digits.parse::<f64>().ok()? * f64::from(*scale)) as u32).filter(|&amount| amount > 0)
}

impl Status {
    /// The condition, if it holds.
    fn holds(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|own| own.kind == kind && own.status == "True")
    }

    /// `None` too if a restart has overwritten it.
    fn first_start(&self) -> Option<u64> {
        let mut first = None::<u64>;
        for ContainerStatus { restart_count, state, last_state } in &self.container_statuses {
            let runs = [&last_state.terminated, &state.terminated, &state.running];
            let runs: Vec<_> = runs.into_iter().flatten().collect();
            if runs.len().max(1) <= *restart_count {
                return None;
            }
            first = runs.iter().filter_map(|run| seconds(&run.started_at)).chain(first).min();
        }
        first
    }
}

impl Rules {
    fn gpus(&self, amounts: &FileCache) -> impl Iterator<Item = (String, u32)> {
        let gpus =
            amounts.iter().filter(|(name, _)| self.resources.iter().any(|own| own.matches(name)));
        gpus.filter_map(|(name, amount)| Some((name.clone(), quantity(amount)?)))
    }

    /// The most that it needs at once: in a step of its start, or when all of its containers run.
    fn demand(&self, spec: &PodSpec) -> Amounts {
        let (mut running, mut most) = (Amounts::new(), Amounts::new());
        let steps = spec.init_containers.iter().map(|own| (own, own.restart_policy == "Always"));
        for (container, stays) in steps.chain(spec.containers.iter().map(|own| (own, true))) {
            for (name, amount) in self.gpus(&container.resources.limits) {
                let total = amount.saturating_add(running.get(&name).copied().unwrap_or(0));
                running.extend(stays.then(|| (name.clone(), total)));
                most.entry(name).and_modify(|most| *most = total.max(*most)).or_insert(total);
            }
        }
        most
    }

    fn model(&self, labels: &FileCache) -> Option<String> {
        self.model_labels.iter().find_map(|key| labels.get(key)).cloned()
    }

    fn models(&self, spec: &PodSpec) -> Vec<String> {
        let names_models =
            |own: &&Expression| own.operator == "In" && self.model_labels.contains(&own.key);
        // Any of the terms will do, so one that names no model allows all.
        let terms = spec.affinity.node_affinity.required.node_selector_terms.iter().flatten();
        let listed = terms
            .map(|term| Some(term.match_expressions.iter().find(names_models)?.values.clone()));
        let listed = || listed.collect::<Option<Vec<_>>>().unwrap_or_default().concat();
        let mut models = self.model(&spec.node_selector).map_or_else(listed, |only| vec![only]);
        models.sort();
        models.dedup();
        models
    }

    /// `None` if it is for no GPU.
    fn request(
        &self,
        owner: &ObjectMeta,
        labels: Option<&FileCache>,
        spec: &PodSpec,
    ) -> Option<Request> {
        let gpus = Some(Vec::from_iter(self.demand(spec))).filter(|gpus| !gpus.is_empty())?;
        let chosen =
            self.pod_labels.iter().filter_map(|(name, key)| Some((&**name, &**labels?.get(key)?)));
        let tenant = Labels::from_pairs(chosen.chain([("namespace", owner.namespace.as_deref()?)]));
        Some(Request { tenant, gpus, models: self.models(spec) })
    }

    pub(super) fn pod(
        &self,
        Object { metadata, spec, status, .. }: Object<PodSpec, Status>,
    ) -> Option<Pod> {
        let request = self.request(&metadata, metadata.labels.as_ref(), &spec)?;
        let (status, created) =
            (status.unwrap_or_default(), seconds(&metadata.creation_timestamp)?);
        let controller = metadata
            .owner_references
            .into_iter()
            .flatten()
            .find(|own| own.controller == Some(true));
        let ended = || {
            let runs =
                status.container_statuses.iter().filter_map(|own| own.state.terminated.as_ref());
            let changes =
                status.conditions.iter().filter_map(|own| seconds(&own.last_transition_time));
            let time = runs.filter_map(|run| seconds(&run.finished_at)).max().or(changes.max());
            (time.unwrap_or(created), status.phase == "Succeeded")
        };
        Some(Pod {
            request,
            is_gated: !spec.scheduling_gates.is_empty(),
            is_bare: controller.is_none() && metadata.deletion_timestamp.is_none(),
            job: controller.filter(|own| own.kind == "Job").map(|own| own.uid),
            created,
            scheduled: status
                .holds("PodScheduled")
                .and_then(|own| seconds(&own.last_transition_time)),
            started: status.first_start(),
            ended: matches!(&*status.phase, "Succeeded" | "Failed").then(ended),
            node: spec.node_name,
        })
    }

    pub(super) fn job(
        &self,
        Object { metadata, spec, status, .. }: Object<JobSpec, Status>,
    ) -> Option<Job> {
        let Template { metadata: TemplateMeta { labels }, spec } = &spec.template;
        let status = status.unwrap_or_default();
        let end =
            |(kind, is_well)| Some((seconds(&status.holds(kind)?.last_transition_time)?, is_well));
        let ended = [("Complete", true), ("Failed", false)].into_iter().find_map(end);
        Some(Job { request: self.request(&metadata, Some(labels), spec)?, ended })
    }

    pub(super) fn node(
        &self,
        Object { metadata, spec, status, .. }: Object<NodeSpec, Status>,
    ) -> Option<Node> {
        let status = status?;
        Some(Node {
            gpus: Some(Amounts::from_iter(self.gpus(&status.allocatable)))
                .filter(|own| !own.is_empty())?,
            model: metadata.labels.and_then(|labels| self.model(&labels)).unwrap_or_default(),
            is_open: !spec.unschedulable && status.holds("Ready").is_some(),
        })
    }
}
