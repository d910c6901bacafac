//! Tests of the `kubernetes` receiver against a fake API server: a cluster too large for the lab,
//! and a leader that freezes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};
use tiny_http::{Method, Response, Server};

use crate::support::backend::{Backend, relay};
use crate::support::becomes;
use crate::support::process::Gpupipe;

/// Pod number `n`, which requests one GPU. Every fifth pod is pending, and the others run eight to
/// a node.
fn pod(n: usize) -> Value {
    let node = if n.is_multiple_of(5) { String::new() } else { format!("node-{}", n / 10) };
    json!({
        "metadata": {"name": format!("pod-{n}"), "uid": format!("{n:032x}"), "namespace": format!("team-{}", n / 5 % 200),
            "creationTimestamp": "2020-01-01T00:00:00Z", "annotations": {"note": "x".repeat(500)}},
        "spec": {"nodeName": node, "containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]},
    })
}

fn node(n: usize) -> Value {
    let status = json!({"allocatable": {"nvidia.com/gpu": "9"}, "conditions": [{"type": "Ready", "status": "True"}]});
    json!({"metadata": {"name": format!("node-{n}")}, "spec": {}, "status": status})
}

/// A fake API server that lists pods and nodes, and stores one Lease.
struct ApiServer {
    server: Arc<Server>,
    /// The number of objects listed so far.
    listed: Arc<AtomicUsize>,
}

impl ApiServer {
    fn start(pods: usize) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let incoming = server.clone();
        let mut lease = Value::Null;
        // Watch requests are kept open and never answered.
        let mut watches = Vec::new();
        let listed = Arc::new(AtomicUsize::new(0));
        let progress = listed.clone();
        std::thread::spawn(move || {
            for (version, mut request) in incoming.incoming_requests().enumerate() {
                let url = request.url().to_owned();
                let number = |key| {
                    url.split(['?', '&'])
                        .find_map(|parameter| parameter.strip_prefix(key)?.parse().ok())
                };
                let list = |count: usize, item: fn(usize) -> Value| {
                    let first = number("continue=").unwrap_or(0);
                    let end = count.min(first + number("limit=").unwrap_or(count));
                    let next = (end < count).then(|| end.to_string());
                    progress.fetch_add(end - first, Relaxed);
                    let items: Vec<_> = (first..end).map(item).collect();
                    (
                        200,
                        json!({"metadata": {"resourceVersion": "1", "continue": next}, "items": items}),
                    )
                };
                let failure = |code, reason| {
                    (code, json!({"status": "Failure", "code": code, "reason": reason}))
                };
                let (status, body) = match request.method() {
                    _ if url.contains("watch=true") => {
                        watches.push(request);
                        continue;
                    }
                    _ if url.contains("/pods") => list(pods, pod),
                    _ if url.contains("/nodes") => list(pods / 10, node),
                    _ if url.contains("/jobs") => list(0, pod),
                    Method::Get if lease.is_null() => failure(404, "NotFound"),
                    Method::Get => (200, lease.clone()),
                    _ => match serde_json::from_reader::<_, Value>(request.as_reader()).unwrap() {
                        new if new["metadata"]["resourceVersion"]
                            == lease["metadata"]["resourceVersion"] =>
                        {
                            lease = new;
                            lease["metadata"]["resourceVersion"] = version.to_string().into();
                            (200, lease.clone())
                        }
                        _ => failure(409, "Conflict"),
                    },
                };
                request
                    .respond(Response::from_string(body.to_string()).with_status_code(status))
                    .ok();
            }
        });
        Self { server, listed }
    }

    /// Starts a gpupipe whose `kubernetes` receiver watches this server.
    fn watcher(&self, keys: &str, backend: &Backend) -> Gpupipe {
        let kubeconfig = json!({"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", self.server.server_addr())}}]});
        let config = relay(
            &format!("type = 'kubernetes'\nkubeconfig = 'k'\n{keys}"),
            &backend.remote_write(),
        );
        let config = format!("memory_limit = '128MiB'\n{config}");
        Gpupipe::run_with(&config, &[("k", &kubeconfig.to_string())])
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

fn total(backend: &Backend, name: &str) -> f64 {
    backend.samples().current(name).values().sum()
}

#[test]
fn a_hundred_thousand_pods_take_little_memory() {
    let server = ApiServer::start(100_000);
    let backend = Backend::start();
    let gpupipe = server.watcher("interval = '5s'", &backend);
    becomes(|| server.listed.load(Relaxed) > 25_000, true);
    becomes(|| server.listed.load(Relaxed) > 65_000, true);
    becomes(
        || ["gpu_queue_pending_gpus", "gpu_node_free_gpus"].map(|name| total(&backend, name)),
        [20_000.0, 10_000.0],
    );
    assert_eq!(gpupipe.self_metric("gpupipe_api_server_errors_total"), 0.0);
    let peak = gpupipe.process.peak_memory();
    eprintln!("peak: {peak} MiB");
    assert!(peak < 100, "{peak} MiB");
}

#[test]
fn one_replica_watches_and_another_takes_over_from_it() {
    let server = ApiServer::start(10);
    let backends = [(); 3].map(|()| Backend::start());
    let start =
        |at: usize| server.watcher("interval = '200ms'\nlease_duration = '4s'", &backends[at]);
    let is_leader = |replica: &Gpupipe| replica.self_metric("gpupipe_kubernetes_leader") == 1.0;
    let first = start(0);
    becomes(|| total(&backends[0], "gpu_queue_pending_gpus"), 2.0);
    let mut second = start(1);
    // Wait for longer than the Lease lasts, to show that the leader renews it.
    becomes(|| backends[0].samples().select("gpu_node_free_gpus").count() > 30, true);
    assert!(is_leader(&first) && !is_leader(&second) && backends[1].requests().is_empty());

    // A leader that was frozen must notice, when it resumes, that it has been replaced.
    first.process.signal("STOP");
    becomes(|| total(&backends[1], "gpu_queue_pending_gpus"), 2.0);
    first.process.signal("CONT");
    first.process.logged("no longer");
    drop(first);

    let third = start(2);
    second.process.signal("TERM");
    assert_eq!(second.process.exit_code(), Some(0));
    becomes(|| is_leader(&third) && total(&backends[2], "gpu_queue_pending_gpus") == 2.0, true);
    assert!(
        backends.iter().all(|backend| !backend.samples().0.iter().any(|sample| sample.is_stale()))
    );
}
