//! Tests of the Helm chart in a real Kubernetes cluster, with a real Prometheus. The NVIDIA test
//! library simulates the GPUs.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::security::pki::Pki;
use crate::support::lab::{Lab, ROOT};
use crate::support::nvidia::{self, h100, node};
use crate::support::process::{GPUPIPE, Process};
use crate::support::sample::{counter_increase, parse_page};
use crate::support::{assert_contains, becomes, eventually, needs, now_millis};

const PROMETHEUS: &str = "http://10.244.0.1:9090";

impl Lab {
    fn query(&self, promql: &str) -> Vec<Value> {
        let escaped: String = promql.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let answer = serde_json::from_str::<Value>(
            &self.get(&format!("{PROMETHEUS}/api/v1/query?query={escaped}")),
        );
        answer.unwrap_or_default()["data"]["result"].as_array().cloned().unwrap_or_default()
    }

    fn value(&self, promql: &str) -> Option<f64> {
        self.query(promql).first()?["value"][1].as_str()?.parse().ok()
    }

    /// Every point of the first series that `selector` matches, as a time in seconds and a value.
    fn points(&self, selector: &str) -> Vec<(f64, f64)> {
        let series = self.query(&format!("{selector}[30m]"));
        let points =
            series.first().and_then(|first| first["values"].as_array()).into_iter().flatten();
        points
            .map(|point| (point[0].as_f64().unwrap(), point[1].as_str().unwrap().parse().unwrap()))
            .collect()
    }

    /// A counter's total increase, across its resets.
    fn increase(&self, selector: &str) -> f64 {
        let values: Vec<_> = self.points(selector).into_iter().map(|(_, value)| value).collect();
        values.windows(2).map(|pair| counter_increase(pair[0], pair[1])).sum()
    }

    fn install(&self) {
        self.write(nvidia::FILE, &node([h100(0).with("sm_percent", 0), h100(5)]));
        self.kubectl("label node gpu-node nvidia.com/gpu.product=H100");
        let Pki { ca, cert, key } = Pki::naming(&["gpupipe-gateway.default.svc.cluster.local"]);
        self.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "secret"},
            "stringData": {"token": "open-sesame", "ca.crt": ca, "tls.crt": cert, "tls.key": key}}));
        for n in 0..2 {
            // The lab has no storage class, so make the volumes by hand. Kubernetes does not change
            // the owner of a host folder, so make each one writable by all.
            let path = self.folder.path().join(format!("volume-{n}"));
            std::fs::create_dir(&path).unwrap();
            std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o777)).unwrap();
            self.apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("v{n}")},
                "spec": {"capacity": {"storage": "2Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": path}}}));
        }
        let values = json!({
            "image": {"repository": "lab/gpupipe", "tag": "1"},
            "backend": {"url": format!("{PROMETHEUS}/api/v1/write")},
            "tokenSecret": "secret",
            "tlsSecret": "secret",
            "agent": {
                "interval": "1s",
                "env": [{"name": "GPU_SCENARIO", "value": format!("/lab/{}", nvidia::FILE)}],
                "volumes": [{"name": "lab", "hostPath": {"path": self.folder.path()}}],
                "volumeMounts": [{"name": "lab", "mountPath": "/lab"}],
            },
            "gateway": {"interval": "1s", "window": "5s", "grace": "25s"},
        });
        self.run(
            &format!("exec helm install gpupipe {ROOT}/deploy/helm/gpupipe --wait -f -"),
            &values.to_string(),
        );
    }

    /// Seconds from a pod's creation to the time in the pod's field at the JSONPath `path`.
    fn seconds_until(&self, pod: &str, path: &str) -> f64 {
        let times = self.kubectl(&format!(
            "-n ml get pod {pod} -o jsonpath={{.metadata.creationTimestamp}},{{{path}}}"
        ));
        let (created, then) = times.split_once(',').unwrap();
        let [created, then] = [created, then].map(|time| humantime::parse_rfc3339(time).unwrap());
        then.duration_since(created).unwrap().as_secs_f64()
    }
}

fn spec(gpus: u32, command: Option<&str>) -> Value {
    let resources = json!({"limits": {"nvidia.com/gpu": gpus}});
    let container = json!({"name": "main", "image": "lab/busybox:1", "resources": resources, "command": command.map(|program| [program])});
    json!({"containers": [container], "restartPolicy": "Never"})
}

fn pod(namespace: &str, name: &str, gpus: u32) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name}, "spec": spec(gpus, None)})
}

#[test]
fn usage_and_the_queue_reach_prometheus_through_a_rolling_restart() {
    let Some(program) = needs::program("prometheus") else { return };
    let Some(lab) = Lab::start("nvidia.com/gpu GPU-0\nnvidia.com/gpu GPU-5\n") else { return };
    lab.write("prometheus.yml", "");
    let flags = "--config.file=prometheus.yml --storage.tsdb.path=data \
                 --web.enable-remote-write-receiver --web.listen-address=10.244.0.1:9090";
    let mut command =
        lab.command(&format!("exec {} {flags}", program.canonicalize().unwrap().display()));
    let mut prometheus = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    for namespace in ["ml", "ads"] {
        lab.kubectl(&format!("create namespace {namespace}"));
    }
    lab.install();
    becomes(|| lab.value("gpu_node_free_gpus{node='gpu-node', model='H100'}"), Some(2.0));

    lab.apply(pod("ads", "first", 2));
    becomes(|| lab.value("gpu_node_free_gpus"), Some(0.0));
    lab.apply(pod("ml", "waits", 1));
    becomes(|| lab.value("gpu_queue_pending_gpus{namespace='ml'}"), Some(1.0));
    for state in ["busy", "idle"] {
        let usage =
            format!("sum(gpu_usage_seconds_total{{namespace='ads', state='{state}'}}) > bool 0");
        becomes(|| lab.value(&usage), Some(1.0));
    }
    becomes(|| lab.value("gpu_queue_oldest_seconds{namespace='ml'} >= bool 5"), Some(1.0));
    lab.kubectl("-n ads delete pod first");
    becomes(|| lab.value("gpu_queue_start_seconds_count{namespace='ml', model='H100'}"), Some(1.0));
    let waited = lab.seconds_until(
        "waits",
        ".status.conditions[?(@.type==\"PodScheduled\")].lastTransitionTime",
    );
    let started =
        lab.seconds_until("waits", ".status.containerStatuses[0].state.running.startedAt");
    assert!(waited >= 5.0);
    assert_eq!(lab.value("gpu_queue_pending_gpus{namespace='ml'}"), Some(0.0));

    // These jobs end while the Lease passes to another gateway. The failing job is retried once, so
    // it runs two pods.
    for (name, command) in [("good", "true"), ("bad", "false")] {
        lab.apply(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"namespace": "ads", "name": name},
            "spec": {"backoffLimit": 1, "template": {"spec": spec(1, Some(command))}}}));
    }
    let before = lab.kubectl("get lease gpupipe-queue -o jsonpath={.spec.holderIdentity}");
    let began = now_millis() as f64 / 1e3;
    lab.kubectl("rollout restart statefulset gpupipe-gateway");
    lab.kubectl("rollout status statefulset gpupipe-gateway --timeout=180s");
    let restarted = now_millis() / 1000;
    assert_ne!(lab.kubectl("get lease gpupipe-queue -o jsonpath={.spec.holderIdentity}"), before);
    becomes(|| lab.value(&format!("max(timestamp(gpu_up:count)) > bool {restarted}")), Some(1.0));

    for (selector, expected) in [
        ("gpu_queue_wait_seconds_count{namespace='ml'}", 1.0),
        ("gpu_queue_wait_seconds_sum{namespace='ml'}", waited),
        ("gpu_queue_start_seconds_sum{namespace='ml'}", started),
        ("gpu_queue_wait_seconds_count{namespace='ads'}", 4.0),
        ("gpu_jobs_finished_total{namespace='ads', result='succeeded'}", 1.0),
        ("gpu_jobs_finished_total{namespace='ads', result='failed'}", 1.0),
    ] {
        assert_eq!(lab.increase(selector), expected, "{selector}");
    }

    // Find the gateway that receives the node's samples now. The agent may have sent to the other
    // gateway at first, before DNS listed both.
    let owner = lab.query("topk(1, timestamp(gpu_up:count))")[0]["metric"]["replica"].clone();
    let readings = lab.points("gpu_power_watts{gpu='0'}");
    assert!(readings.windows(2).all(|pair| pair[1].0 - pair[0].0 < 2.5), "{readings:?}");
    let windows = lab.points(&format!("gpu_power_watts:sum{{replica={owner}}}"));
    assert!(
        windows[0].0 < began && windows.windows(2).all(|pair| pair[1].0 - pair[0].0 == 5.0),
        "{windows:?}"
    );
    assert!(windows.iter().all(|&(_, watts)| watts == 450.25), "{windows:?}");
    assert_eq!(
        lab.value(&format!(
            "min(min_over_time(gpupipe_aggregate_completeness_ratio{{replica={owner}}}[30m]))"
        )),
        Some(1.0)
    );
    assert_eq!(lab.value("sum(resets(gpu_usage_seconds_total{namespace='ml'}[30m]))"), Some(0.0));
    for address in lab.kubectl("get pods -o jsonpath={.items[*].status.podIP}").split(' ') {
        let metrics = parse_page(&lab.get(&format!("http://{address}:8888/metrics")));
        let losses = ["gpupipe_points_dropped_total", "gpupipe_aggregate_samples_total fate=late"];
        assert!(
            !metrics.0.is_empty() && losses.map(|name| metrics.sum(name)) == [0.0; 2],
            "{metrics:?}"
        );
    }

    lab.kubectl(&format!("apply --dry-run=server -f {ROOT}/deploy/kubernetes/sidecar.yaml"));
    drop(lab);
    eventually(|| prometheus.try_wait().unwrap().ok_or("Prometheus outlives the lab"));
}

/// Renders the chart with these `--set` values, and returns the manifests or Helm's error. `None`
/// if Helm is not installed.
fn render(values: &str) -> Option<Result<String, String>> {
    let mut helm = Command::new(needs::kube_lab()?.join("lab-programs/bin/helm"));
    helm.args(["template", "t", &format!("{ROOT}/deploy/helm/gpupipe"), "--set", values]);
    let output = helm.output().unwrap();
    let [manifests, error] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Some(if output.status.success() { Ok(manifests) } else { Err(error) })
}

#[test]
fn every_config_of_the_chart_passes_check() {
    let mut manifests = vec![include_str!("../../../deploy/kubernetes/sidecar.yaml").to_owned()];
    let mut variants = vec![
        "agent.receiver=amd,agent.apiAccess=false",
        "podLabels.team=a/b,tenantLabel=team,agent.privileged=true",
    ];
    if cfg!(feature = "kafka") {
        variants.push("kafka.brokers={a:1,b:1},kafka.secret=s,kafka.keys=tls = {}");
    }
    for values in variants {
        let Some(rendered) = render(&format!("backend.url=http://a/write,{values}")) else {
            return;
        };
        manifests.push(rendered.unwrap());
    }
    let configs: Vec<_> =
        manifests.iter().flat_map(|manifest| manifest.split("gpupipe.toml: |\n").skip(1)).collect();
    assert_eq!(configs.len(), 2 * manifests.len() - 1);
    for config in configs.into_iter().map(|rest| rest.split("\n---").next().unwrap()) {
        let mut command = Command::new(GPUPIPE);
        assert_eq!(
            Process::start(command.args(["check", "-c", "c"]), &[("c", config)]).exit_code(),
            Some(0)
        );
    }
    for (values, cause) in [
        ("gateway.replicas=2", "set backend.url"),
        ("backend.url=http://a,gateway.replica=3", "replica"),
        ("backend.url=http://a,agent.interval=10", "interval"),
        ("backend.url=http://a,podLabels.my-team=x", "my-team"),
        ("backend.url=http://a,podLabels.model=x", "model"),
        ("backend.url=http://a,kafka.brokers={a:1},tlsSecret=s", "use kafka.secret"),
        ("backend.url=http://a,tenantLabel=team", "a key of podLabels"),
    ] {
        assert_contains(&render(values).unwrap().unwrap_err(), &[cause]);
    }
}
