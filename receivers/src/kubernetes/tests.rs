use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use serde_json::{Value, from_value, json};

use super::books::What;
use super::*;

const GPU: &str = "nvidia.com/gpu";
const PRODUCT: &str = "nvidia.com/gpu.product";

fn time(second: u64) -> String {
    format!("1970-01-01T00:{:02}:{:02}Z", second / 60, second % 60)
}

fn container(gpus: u32) -> Value {
    json!({"resources": {"limits": {GPU: gpus.to_string(), "cpu": "500m"}}})
}

/// Created in second 10.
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
    books: Books,
    rules: Rules,
}

impl Cluster {
    fn new(floor: u64) -> Self {
        Self { books: Books::new(floor, 100), rules: Config::default().rules().unwrap() }
    }

    fn node(&mut self, name: &str, model: &str, gpus: u32, is_cordoned: bool) {
        let node = json!({
            "metadata": {"labels": {PRODUCT: model}},
            "spec": {"unschedulable": is_cordoned},
            "status": {"allocatable": {GPU: gpus.to_string()}, "conditions": condition("Ready", 1)},
        });
        let node = self.rules.node(from_value(node).unwrap()).unwrap();
        assert!(self.books.put_node(self.books.id(name), (name.into(), node)));
    }

    fn put(&mut self, pod: &Value) -> bool {
        let id = self.books.id(pod["metadata"]["uid"].as_str().unwrap());
        self.books.put_pod(id, self.rules.pod(from_value(pod.clone()).unwrap()).unwrap())
    }

    fn events(&mut self, until: u64) -> Vec<(What, String)> {
        self.books.settle(until).map(|event| (event.what, event.model)).collect()
    }

    /// Each series of the gauge `name` as its `label` and its value.
    fn gauge(&self, name: &str, label: &str) -> String {
        let (mut page, mut batch, mut store) =
            (Page::default(), Batch::default(), Store::new(1 << 20));
        capacity::report(&self.books, 100, &mut page);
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
fn a_pod_needs_the_larger_of_its_start_and_its_run() {
    let mut sidecar = container(1);
    sidecar["restartPolicy"] = "Always".into();
    for (init, expected) in [
        (json!([]), 3),
        (json!([container(8), container(2)]), 8),
        (json!([sidecar, container(8)]), 9),
        (json!([container(3), sidecar]), 4),
    ] {
        let (mut cluster, mut pod) = (Cluster::new(0), pod("a", 1, ""));
        pod["spec"] = json!({"initContainers": init, "containers": [container(1), container(2)]});
        cluster.put(&pod);
        assert_eq!(cluster.gauge("gpu_queue_pending_gpus", "namespace"), format!("ml={expected}"));
    }
}

#[test]
fn only_gpus_count_however_they_are_spelt() {
    let (mut cluster, mut pod) = (Cluster::new(0), pod("a", 1, ""));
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
        // It fits as things are; it would not fit anyway; it can run elsewhere; it is not ready to.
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
    let (mut first, mut pod) = (Cluster::new(0), pod("a", 1, ""));
    first.node("n", "H", 8, false);
    first.put(&pod);
    pod["spec"]["nodeName"] = "n".into();
    pod["status"]["conditions"] = condition("PodScheduled", 40);
    pod["status"]["containerStatuses"] = json!([{"state": {"running": {"startedAt": time(55)}}}]);
    first.put(&pod);
    assert_eq!(first.events(50), [(What::Scheduled(30), "H".into())]);

    let run = |from| json!({"terminated": {"startedAt": time(from), "finishedAt": time(from + 5)}});
    let restarted = |count, last| json!([{"restartCount": count, "lastState": run(last), "state": run(last + 10)}]);
    pod["status"]["containerStatuses"] = restarted(1, 55);
    first.books.pods.begin_list();
    first.put(&pod);
    assert_eq!(first.events(99), [(What::Started(45), "H".into())]);
    let mut second = Cluster::new(50);
    second.put(&pod);
    assert_eq!(second.events(99), [(What::Started(45), String::new())]);

    // A later restart must not pass for the first start.
    (pod["status"]["containerStatuses"], pod["status"]["phase"]) =
        (restarted(2, 65), "Failed".into());
    let mut third = Cluster::new(60);
    third.put(&pod);
    assert_eq!(third.events(99), [(What::Ended(false), String::new())]);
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
        cluster.books.put_job(cluster.books.id("j"), job);
    }
    assert_eq!(cluster.events(99), [(What::Ended(false), "H".into())]);
}

#[test]
fn it_remembers_only_so_many_and_forgets_what_a_list_lacks() {
    let mut cluster = Cluster::new(0);
    assert_eq!((0..150).filter(|n| cluster.put(&pod(&n.to_string(), 1, ""))).count(), 100);
    cluster.books.pods.begin_list();
    cluster.put(&pod("7", 1, ""));
    cluster.books.pods.end_list();
    assert_eq!(cluster.gauge("gpu_queue_pending_pods", "namespace"), "ml=1");
}
