//! The fields of Kubernetes' pods, jobs and nodes that are parsed. All other fields are skipped,
//! which saves time and memory in a large cluster.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;

/// A map of labels, or of resource names to quantities.
pub(super) type StringMap = BTreeMap<String, String>;

/// Declares structs that deserialize from Kubernetes' JSON, with every field optional.
macro_rules! api_structs {
    ($(struct $name:ident { $($(#[$meta:meta])* $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub(super) struct $name { $($(#[$meta])* pub $field: $kind,)* }
    )*};
}

api_structs! {
    struct PodSpec {
        node_name: String,
        node_selector: StringMap,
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
        limits: StringMap,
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
    // The status of a pod, a job or a node. Each kind fills only some of the fields.
    struct Status {
        phase: String,
        conditions: Vec<Condition>,
        container_statuses: Vec<ContainerStatus>,
        allocatable: StringMap,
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
        labels: StringMap,
    }
    struct NodeSpec {
        unschedulable: bool,
    }
}
