//! Tests an agent in a pod, against a real kubelet and API server. Only the GPUs are fake.

use serde_json::{Value, json};

use super::{ALLOCATION, assert_shares_fit, sevenths};
use crate::support::lab::Lab;
use crate::support::nvidia::{self, Gpu, h100, mig, node};
use crate::support::sample::{STALE, Sample, Samples};
use crate::support::{assert_contains, becomes, eventually};

const KEYS: &str = "gpu gpu_instance pod container team sharing";

/// The devices that the lab's device plugin offers: a resource name and a device id on each line.
const GPUS: &str = "nvidia.com/gpu GPU-00000000-1111-4222-8333-000000000000
nvidia.com/gpu.shared GPU-00000000-1111-4222-8333-000000000001 replicas=4
nvidia.com/mig-3g.40gb MIG-00000000-1111-5222-8333-000000000020
example.com/hami GPU-00000000-1111-4222-8333-000000000000-0
";

const CONFIG: &str = "
[receivers.nvml]
interval = '300ms'
kernel_log = ''
[receivers.kubelet]
interval = '300ms'
pod_labels = { team = 'example.com/team' }
[processors.relabel]
rules = [{ action = 'keep', source_labels = ['__name__'], regex = 'gpu_allocation_.*|gpu_source_up' }]
[exporters.file]
path = '/lab/out.jsonl'
[pipelines.main]
receivers = ['nvml', 'kubelet']
processors = ['relabel']
exporters = ['file']";

/// The lab node's GPUs. Card 1 is shared and runs `processes`, card 2 has MIG instances, and cards
/// 3 and 4 are the ones that `dra.yaml` claims.
fn scenario(processes: &str) -> String {
    let card = |n, last: u8| {
        h100(n).with_text("uuid", format!("GPU-00000000-1111-4222-8333-00000000000{last}"))
    };
    let instance = |id, profile, last: u8| -> Gpu {
        mig(id, profile).with_text("uuid", format!("MIG-00000000-1111-5222-8333-0000000000{last}"))
    };
    node([
        card(0, 0),
        card(1, 1).with("processes", format!("[{processes}]")),
        card(2, 2).partitioned(&[instance(2, "3g.40gb", 20), instance(9, "1g.10gb", 21)]),
        card(3, 6),
        card(4, 7).partitioned(&[instance(13, "1g.10gb", 70)]),
        card(5, 5),
    ])
}

impl Lab {
    /// Starts the lab with an agent pod, which has the lab's folder mounted at `/lab`.
    fn with_agent() -> Option<Self> {
        let lab = Self::start(GPUS)?;
        lab.write("agent.toml", CONFIG);
        lab.write(nvidia::FILE, &scenario(""));
        lab.apply(include_str!("../../../deploy/kubernetes/role.yaml"));
        lab.kubectl("create serviceaccount agent");
        lab.kubectl("create clusterrolebinding agent --clusterrole gpupipe-agent --serviceaccount default:agent");
        let sockets = "/var/lib/kubelet/pod-resources";
        lab.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent", "labels": {"app.kubernetes.io/name": "gpupipe"}}, "spec": {
            "serviceAccountName": "agent",
            "hostPID": true,
            "volumes": [{"name": "lab", "hostPath": {"path": lab.folder.path()}}, {"name": "sockets", "hostPath": {"path": sockets}}],
            "containers": [{
                "name": "gpupipe", "image": "lab/gpupipe:1", "args": ["run", "-c", "/lab/agent.toml"],
                "securityContext": {"capabilities": {"drop": ["ALL"]}},
                "env": [
                    {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
                    {"name": "STATE_DIRECTORY", "value": "/lab/state"},
                    {"name": "GPU_SCENARIO", "value": format!("/lab/{}", nvidia::FILE)},
                ],
                "volumeMounts": [{"name": "lab", "mountPath": "/lab"}, {"name": "sockets", "mountPath": sockets, "readOnly": true}],
            }],
        }}));
        Some(lab)
    }

    /// Every sample that the agent has written to its `file` exporter.
    fn samples(&self) -> Samples {
        let text =
            std::fs::read_to_string(self.folder.path().join("out.jsonl")).unwrap_or_default();
        let each = |value: &Value, key: &str| value[key].as_array().cloned().unwrap_or_default();
        let requests = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let scopes = requests
            .flat_map(|request| each(&request, "resourceMetrics"))
            .flat_map(|resource| each(&resource, "scopeMetrics"));
        let samples = scopes.flat_map(|scope| each(&scope, "metrics")).flat_map(|metric| {
            each(&metric["gauge"], "dataPoints").into_iter().map(move |point| {
                let text = |value: &Value| value.as_str().unwrap().to_owned();
                let labels = each(&point, "attributes").into_iter().map(|attribute| {
                    (text(&attribute["key"]), text(&attribute["value"]["stringValue"]))
                });
                Sample {
                    labels: labels.chain([("__name__".into(), text(&metric["name"]))]).collect(),
                    millis: text(&point["timeUnixNano"]).parse::<i64>().unwrap() / 1_000_000,
                    value: point["asDouble"].as_f64().unwrap_or(STALE),
                }
            })
        });
        Samples(samples.collect())
    }

    #[track_caller]
    fn shows(&self, selector: &str, keys: &str, expected: &[&str]) {
        becomes(|| self.samples().lines(selector, keys), expected);
    }

    /// Waits until a pod runs, and returns the pid that its first process has on the node.
    fn pid(&self, pod: &str) -> String {
        eventually(|| {
            let id = self.kubectl(&format!(
                "get pod {pod} -o jsonpath={{.status.containerStatuses[0].containerID}}"
            ));
            let tasks = self.run("exec ctr -n k8s.io tasks list", "");
            let task = id
                .strip_prefix("containerd://")
                .and_then(|id| tasks.lines().find(|line| line.starts_with(id)));
            task.map(|line| line.split_whitespace().nth(1).unwrap().to_owned()).ok_or(id)
        })
    }
}

fn pod(name: &str, team: &str, resource: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"example.com/team": team}},
        "spec": {"containers": [{"name": "main", "image": "lab/busybox:1", "resources": {"limits": {resource: 1}}}]}})
}

#[test]
fn pods_of_every_kind_are_attributed_by_a_real_kubelet() {
    let Some(lab) = Lab::with_agent() else { return };
    lab.shows("gpu_source_up", "source", &["kubelet 1", "nvml 1"]);

    lab.apply(pod("whole", "red", "nvidia.com/gpu"));
    for name in ["share-a", "share-b"] {
        lab.apply(pod(name, "blue", "nvidia.com/gpu.shared"));
    }
    // This pod's GPU is requested by a native sidecar: an init container that keeps running.
    let mut slice = pod("slice", "red", "nvidia.com/mig-3g.40gb");
    slice["spec"]["initContainers"] = slice["spec"]["containers"].take();
    slice["spec"]["initContainers"][0]["restartPolicy"] = "Always".into();
    slice["spec"]["containers"] = json!([{"name": "app", "image": "lab/busybox:1"}]);
    lab.apply(slice);
    let mut hami = pod("hami", "red", "example.com/hami");
    hami["metadata"]["annotations"] = json!({"hami.io/vgpu-devices-allocated": "GPU-00000000-1111-4222-8333-000000000005,NVIDIA,3000,0:;"});
    lab.apply(hami);
    lab.apply(include_str!("../../kube-lab/dra.yaml"));
    let slices = [
        format!("2 2 slice main red mig {}", sevenths(3)),
        format!("4 13 dra mig {}", sevenths(1)),
    ];
    let everyone = [
        "0 whole main red exclusive 1",
        "1 share-a main blue time_sliced 0.5",
        "1 share-b main blue time_sliced 0.5",
        &slices[0],
        "3 dra exclusive 1",
        &slices[1],
        "5 hami main red time_sliced 1",
    ];
    lab.shows(ALLOCATION, KEYS, &everyone);

    // Process 1 belongs to the node, so its use of the GPU must be attributed to no pod.
    let processes = [(lab.pid("share-a"), 3000, 60), ("1".into(), 50, 5)];
    let processes = processes.map(|(pid, bytes, sm)| {
        format!("{{ pid = {pid}, used_bytes = {bytes}, percents = [[{sm}, 0, 0, 0]] }}")
    });
    lab.write(nvidia::FILE, &scenario(&processes.join(", ")));
    lab.shows(
        "gpu_allocation_memory_bytes gpu=1",
        "pod team",
        &["share-a blue 3000", "share-b blue 0"],
    );
    lab.shows("gpu_allocation_kernel_active_ratio gpu=1", "pod", &["share-a 0.6", "share-b 0"]);
    assert_contains(
        &lab.kubectl("exec agent -- sh -c gpupipe${IFS}doctor||true"),
        &["7 pods, 6 of them with GPUs"],
    );

    // Wait for all pods first, because a kubelet restart fails pods that are not yet running.
    lab.kubectl("wait --for=condition=Ready pods --all --timeout=60s");
    let ended = || lab.samples().select(ALLOCATION).filter(|sample| sample.is_stale()).count();
    let before = ended();
    lab.run("restart kubelet 2", "");
    becomes(|| lab.samples().history("gpu_source_up source=kubelet"), "1 0 1");
    lab.kubectl("delete pod whole share-b --wait=false");
    lab.apply(pod("next", "green", "nvidia.com/gpu"));
    lab.shows(
        ALLOCATION,
        KEYS,
        &[&["0 next main green exclusive 1", "1 share-a main blue time_sliced 1"], &everyone[3..]]
            .concat(),
    );
    assert_eq!(ended() - before, 2, "the restart ended an allocation");

    lab.kubectl("label node gpu-node nvidia.com/gpu.sharing-strategy=mps");
    lab.kubectl("label pod share-a example.com/team=green --overwrite");
    lab.shows(&format!("{ALLOCATION} gpu=1"), KEYS, &["1 share-a main green mps 1"]);
    lab.shows("gpu_allocation_kernel_active_ratio", "", &[]);
    lab.kubectl("delete pod next share-a slice dra hami --wait=false");
    lab.shows(ALLOCATION, KEYS, &[]);
    assert_shares_fit(&lab.samples());
}
