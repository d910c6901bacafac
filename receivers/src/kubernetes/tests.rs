//! Tests of the GPU queue's gauges and events, with made-up objects in place of an API server.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use serde_json::{Value, from_value, json};

use super::cache::{ClusterCache, EventKind};
use super::objects::{Outcome, Rules};
use super::{Config, capacity};
use crate::queue_metrics::Page;

const GPU: &str = "nvidia.com/gpu";
const PRODUCT: &str = "nvidia.com/gpu.product";

fn time(second: u64) -> String {
    format!("1970-01-01T00:{:02}:{:02}Z", second / 60, second % 60)
}

fn container(gpus: u32) -> Value {
    json!({"resources": {"limits": {GPU: gpus.to_string(), "cpu": "500m"}}})
}

/// Returns a pending pod that was created at second 10. An empty `node` leaves the pod queued.
fn pod(uid: &str, gpus: u32, node: &str) -> Value {
    json!({
        "metadata": {"uid": uid, "namespace": "ml", "creationTimestamp": time(10)},
        "spec": {"nodeName": node, "containers": [container(gpus)]},
        "status": {"phase": "Pending"},
    })
}

fn condition(kind: &str, second: u64) -> Value {
    json!([{"type": kind, "status": "True", "lastTransitionTime": time(second), "lastProbeTime": null}])
}

struct Cluster {
    cache: ClusterCache,
    rules: Rules,
}

impl Cluster {
    fn new(counted_until: u64) -> Self {
        Self {
            cache: ClusterCache::new(counted_until, 100),
            rules: Config::default().rules().unwrap(),
        }
    }

    fn node(&mut self, name: &str, model: &str, gpus: u32, is_cordoned: bool) {
        let node = json!({
            "metadata": {"name": name, "labels": {PRODUCT: model}},
            "spec": {"unschedulable": is_cordoned},
            "status": {"allocatable": {GPU: gpus.to_string()}, "conditions": condition("Ready", 1)},
        });
        let node = self.rules.node(from_value(node).unwrap()).unwrap();
        assert!(self.cache.put_node(self.cache.id(name), node).is_ok());
    }

    /// Stores a pod, and returns whether there was room for the pod.
    fn put(&mut self, pod: &Value) -> bool {
        let id = self.cache.id(pod["metadata"]["uid"].as_str().unwrap());
        self.cache.put_pod(id, self.rules.pod(from_value(pod.clone()).unwrap()).unwrap()).is_ok()
    }

    fn events(&mut self, until: u64) -> Vec<(EventKind, String)> {
        self.cache.take_events(until).map(|event| (event.kind, event.model)).collect()
    }

    /// Formats each series of the gauge `name` as `<value of label>=<the gauge's value>`.
    fn gauge(&self, name: &str, label: &str) -> String {
        let mut page = Page::default();
        let mut batch = Batch::default();
        let mut store = Store::new(1 << 20);
        capacity::report(&self.cache, 100, &mut page);
        page.fill(Timestamp(1), &mut batch, &mut store);
        let points = batch.iter().map(|point| (store.view(point.series), point.number().unwrap()));
        let points = points.filter(|(view, _)| view.metric.name == name);
        let mut lines: Vec<_> =
            points.map(|(view, value)| format!("{}={value}", view.label(label))).collect();
        lines.sort();
        lines.join(" ")
    }
}

#[test]
fn a_pod_needs_the_peak_of_its_init_and_main_containers() {
    let mut sidecar = container(1);
    sidecar["restartPolicy"] = "Always".into();
    for (init, expected) in [
        (json!([]), 3),
        (json!([container(8), container(2)]), 8),
        (json!([sidecar, container(8)]), 9),
        (json!([container(3), sidecar]), 4),
    ] {
        let mut cluster = Cluster::new(0);
        let mut pod = pod("a", 1, "");
        pod["spec"] = json!({"initContainers": init, "containers": [container(1), container(2)]});
        cluster.put(&pod);
        assert_eq!(cluster.gauge("gpu_queue_pending_gpus", "namespace"), format!("ml={expected}"));
    }
}

#[test]
fn only_gpus_count_however_they_are_spelt() {
    let mut cluster = Cluster::new(0);
    let mut pod = pod("a", 1, "");
    let limits = json!({"nvidia.com/mig-1g.10gb": "1k", "nvidia.com/gpumem": "3000", GPU: "0"});
    pod["spec"]["containers"][0]["resources"]["limits"] = limits;
    cluster.put(&pod);
    assert_eq!(cluster.gauge("gpu_queue_pending_gpus", "resource"), "nvidia.com/mig-1g.10gb=1000");
    assert_eq!(cluster.gauge("gpu_queue_oldest_seconds", "namespace"), "ml=90");
}

#[test]
fn free_gpus_are_fragmented_only_if_gathering_them_would_help() {
    let mut cluster = Cluster::new(0);
    for (name, model, is_cordoned) in
        [("a", "H", false), ("b", "H", false), ("c", "H", true), ("d", "L", false)]
    {
        cluster.node(name, model, 8, is_cordoned);
    }
    let mut finished = pod("f", 2, "a");
    finished["status"]["phase"] = "Succeeded".into();
    for pod in [pod("a", 5, "a"), pod("b", 6, "b"), finished] {
        cluster.put(&pod);
    }
    assert_eq!(cluster.gauge("gpu_node_free_gpus", "node"), "a=3 b=2 c=0 d=8");
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
        "nodeSelectorTerms": [{"matchExpressions": [{"key": PRODUCT, "operator": "In", "values": ["H"]}]}]}}});
    for (wanted, key, value, fragmented, blocked) in [
        (4, "nodeSelector", json!({PRODUCT: "H"}), "a=3 b=2 c=0 d=0", "=0 H=4"),
        (5, "affinity", affinity, "a=3 b=2 c=0 d=0", "=0 H=5"),
        // None of the pods below counts as blocked by free GPUs being scattered over nodes. In
        // order: the pod fits already, there are too few free GPUs in all, the pod can run on
        // another model, and the pod has a scheduling gate.
        (3, "nodeSelector", json!({PRODUCT: "H"}), "a=0 b=0 c=0 d=0", "=0 H=0"),
        (6, "nodeSelector", json!({PRODUCT: "H"}), "a=0 b=0 c=0 d=0", "=0 H=0"),
        (4, "nodeSelector", json!({}), "a=0 b=0 c=0 d=0", "=0"),
        (9, "schedulingGates", json!([{"name": "quota"}]), "a=0 b=0 c=0 d=0", "=0"),
    ] {
        let mut queued = pod("q", wanted, "");
        queued["spec"][key] = value;
        cluster.put(&queued);
        assert_eq!(cluster.gauge("gpu_node_fragmented_gpus", "node"), fragmented, "{queued}");
        assert_eq!(cluster.gauge("gpu_queue_blocked_gpus", "model"), blocked, "{queued}");
    }
}

#[test]
fn each_event_counts_once_whoever_holds_the_lease() {
    let mut first = Cluster::new(0);
    let mut pod = pod("a", 1, "");
    first.node("n", "H", 8, false);
    first.put(&pod);
    pod["spec"]["nodeName"] = "n".into();
    pod["status"]["conditions"] = condition("PodScheduled", 40);
    pod["status"]["containerStatuses"] = json!([{"state": {"running": {"startedAt": time(55)}}}]);
    first.put(&pod);
    assert_eq!(first.events(50), [(EventKind::Scheduled(30), "H".into())]);

    let run = |from| json!({"terminated": {"startedAt": time(from), "finishedAt": time(from + 5)}});
    let restarted = |count, last| json!([{"restartCount": count, "lastState": run(last), "state": run(last + 10)}]);
    pod["status"]["containerStatuses"] = restarted(1, 55);
    first.cache.pods.begin_list();
    first.put(&pod);
    assert_eq!(first.events(99), [(EventKind::Started(45), "H".into())]);
    let mut second = Cluster::new(50);
    second.put(&pod);
    assert_eq!(second.events(99), [(EventKind::Started(45), String::new())]);

    // A container's restart must not be counted as the pod's first start.
    pod["status"]["containerStatuses"] = restarted(2, 65);
    pod["status"]["phase"] = "Failed".into();
    let mut third = Cluster::new(60);
    third.put(&pod);
    assert_eq!(third.events(99), [(EventKind::Ended(Outcome::Failed), String::new())]);
}

#[test]
fn a_job_has_one_result_however_many_pods_it_took() {
    let mut cluster = Cluster::new(0);
    cluster.node("n", "H", 8, false);
    for uid in ["a", "b"] {
        let mut pod = pod(uid, 1, "n");
        pod["status"]["phase"] = "Failed".into();
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j", "controller": true}]);
        cluster.put(&pod);
    }
    for kind in ["FailureTarget", "Failed", "Failed"] {
        let spec = json!({"template": {"spec": {"containers": [container(1)]}}});
        let job = json!({"metadata": {"namespace": "ml"}, "spec": spec, "status": {"conditions": condition(kind, 30)}});
        let job = cluster.rules.job(from_value(job).unwrap()).unwrap();
        cluster.cache.put_job(cluster.cache.id("j"), job).unwrap();
    }
    assert_eq!(cluster.events(99), [(EventKind::Ended(Outcome::Failed), "H".into())]);
}

#[test]
fn the_cache_is_bounded_and_drops_objects_that_a_new_list_lacks() {
    let mut cluster = Cluster::new(0);
    assert_eq!((0..150).filter(|n| cluster.put(&pod(&n.to_string(), 1, ""))).count(), 100);
    cluster.cache.pods.begin_list();
    cluster.put(&pod("7", 1, ""));
    cluster.cache.pods.end_list();
    assert_eq!(cluster.gauge("gpu_queue_pending_pods", "namespace"), "ml=1");
}
