//! Tests of the `scrape` receiver's target discovery, by `file_sd` and `dns_sd`.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::sync::Arc;

use hickory_resolver::proto::op::ResponseCode;
use hickory_resolver::proto::rr::RData;
use hickory_resolver::proto::rr::rdata::SRV;
use parking_lot::Mutex;
use serde_json::json;

use crate::support::backend::{Backend, TEXT, relay};
use crate::support::dns::name_server;
use crate::support::peers::Prometheus;
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::sample::{Labels, Samples};
use crate::support::{assert_contains, becomes};

/// Starts a server that is both the scrape target, serving `a 1`, and the backend. Also returns its
/// address.
fn backend() -> (Backend, String) {
    let backend = Backend::start();
    backend.serve("/metrics", TEXT, "a 1\n");
    let address = backend.url["http://".len()..].to_owned();
    (backend, address)
}

fn config(backend: &Backend, keys: &str) -> String {
    let receiver = format!("type = 'scrape'\ninterval = '100ms'\ntimeout = '30s'\n{keys}");
    relay(&receiver, &backend.remote_write())
}

/// The text of a `file_sd` file that lists `address` once under each of these instance names.
fn listing(address: &str, instances: &str) -> String {
    let group = |name| json!({ "targets": [address], "labels": { "instance": name } });
    serde_json::Value::from_iter(instances.split_whitespace().map(group)).to_string()
}

/// The `instance` labels of the targets that are being scraped, separated by spaces.
fn live_instances(backend: &Backend) -> String {
    let up = backend.samples().current("up").into_keys();
    up.map(|labels| labels["instance"].clone()).collect::<Vec<_>>().join(" ")
}

/// Waits until discovery by `mechanism` has failed twice more, so that one whole refresh has seen
/// the fault.
fn wait_for_failures(gpupipe: &Gpupipe, mechanism: &str) {
    let failures =
        || gpupipe.self_metric(&format!("gpupipe_discovery_failures_total mechanism={mechanism}"));
    let before = failures();
    becomes(|| failures() >= before + 2.0, true);
}

fn assert_in_order(samples: &Samples) {
    let mut newest = BTreeMap::new();
    for sample in &samples.0 {
        assert!(newest.insert(&sample.labels, sample.millis) < Some(sample.millis), "{sample:?}");
    }
}

#[test]
fn files_give_the_series_that_prometheus_stores() {
    let (backend, address) = backend();
    let page =
        "a{job=\"page\",rack=\"\",exported_job=\"x\"} 1\nb{rack=\"r\",instance=\"page\"} 2\n";
    backend.serve("/metrics", TEXT, page);
    backend.serve("/my%20probe?module=a%26b&target=n1", TEXT, "c 3\n");
    let folder = tempfile::tempdir().unwrap();
    let json = json!([
        { "targets": [address, address], "labels": { "rack": "é", "__meta_x": "y", "none": "" } },
        { "targets": ["http://nowhere/metrics"] },
        { "targets": [] },
    ]);
    let yaml = format!(
        "# probes\n- targets:\n  - {address}\n  labels:\n    __metrics_path__: /my probe\n    \
         __param_target: n1\n    __param_module: a&b\n    instance: n1\n    job: probe\n    gpus: 8\n\
         - targets: ['{address}']\n  labels: {{rack: é, __meta_x: y}}\n"
    );
    std::fs::write(folder.path().join("a.json"), json.to_string()).unwrap();
    std::fs::write(folder.path().join("b.yml"), yaml).unwrap();
    let files = ["*.json", "*.yml"].map(|pattern| folder.path().join(pattern));

    for honor in [false, true] {
        let Some(oracle) = Prometheus::start(&format!(
            "scrape_configs: [{{job_name: in, scrape_interval: 1s, honor_labels: {honor}, \
             file_sd_configs: [{{files: {files:?}}}]}}]"
        )) else {
            return;
        };
        let sink = Backend::start();
        let gpupipe =
            Gpupipe::run(&config(&sink, &format!("file_sd = {files:?}\nhonor_labels = {honor}")));
        becomes(|| oracle.values("sum(up)"), [2.0]);
        let comparable = |mut series: BTreeMap<Labels, f64>| {
            series.retain(|labels, _| !labels["__name__"].starts_with("scrape_"));
            series
        };
        let expected = comparable(oracle.query("{__name__=~'.+'}"));
        assert_eq!(expected.len(), 5);
        becomes(|| comparable(sink.samples().current("")), expected);
        let skipped = |reason| {
            gpupipe.self_metric(&format!("gpupipe_scrape_targets_skipped reason={reason}"))
        };
        assert_eq!(["duplicate", "invalid"].map(skipped), [2.0, 1.0]);
    }
}

#[test]
fn targets_follow_their_file_and_outlast_a_broken_one() {
    let (backend, address) = backend();
    let keys = format!("file_sd = ['*.json']\ntargets = ['{}']", backend.url);
    let gpupipe =
        Gpupipe::run_with(&config(&backend, &keys), &[("t.json", &listing(&address, "x y"))]);
    becomes(|| live_instances(&backend), format!("{address} x y"));

    gpupipe.process.write("t.json", "[\n{\"targets\": [");
    wait_for_failures(&gpupipe, "file");
    assert_eq!(gpupipe.self_metric("gpupipe_scrape_targets"), 3.0);
    let log = gpupipe.process.log();
    assert_contains(&log, &["t.json, so its targets stay as they were", "at line 2"]);
    assert_eq!(log.matches("t.json").count(), 1);

    gpupipe.process.write("t.json", &listing(&address, "y z"));
    becomes(|| live_instances(&backend), format!("{address} y z"));
    gpupipe.process.write("t.json", &listing(&address, "x y"));
    becomes(|| live_instances(&backend), format!("{address} x y"));
    std::fs::remove_file(gpupipe.process.path("t.json")).unwrap();
    becomes(|| live_instances(&backend), address.clone());

    becomes(|| backend.samples().current("").len(), 6);
    let samples = backend.samples();
    assert_eq!(samples.history("a instance=x"), "1 stale 1 stale");
    assert_eq!(samples.history("up instance=y"), "1 stale");
    assert_in_order(&samples);
    assert_eq!(gpupipe.self_metric("gpupipe_active_series"), 6.0);
    gpupipe.assert_drained();
}

/// Tests that a target keeps its series when a new `file_sd` file changes its address. The file is
/// replaced by swapping a symbolic link, which is how the kubelet updates a ConfigMap.
#[test]
fn a_swapped_link_is_seen_and_a_target_that_moves_keeps_its_series() {
    let (moved, new) = backend();
    let (backend, old) = backend();
    moved.serve("/metrics", TEXT, "a 2\n");
    let gpupipe = Gpupipe::run(&config(&backend, "file_sd = ['t.json']"));
    gpupipe.process.logged("there is no file ");
    let path = |name: &str| gpupipe.process.path(name);
    let publish = |version: &str, address| {
        std::fs::create_dir(path(version)).unwrap();
        std::fs::write(path(version).join("t.json"), listing(address, "x")).unwrap();
        symlink(version, path("..new")).unwrap();
        std::fs::rename(path("..new"), path("..data")).unwrap();
    };
    publish("..1", &old);
    symlink("..data/t.json", path("t.json")).unwrap();
    becomes(|| backend.samples().history("a"), "1");
    publish("..2", &new);
    becomes(|| backend.samples().history("a"), "1 2");
    assert_in_order(&backend.samples());
}

#[test]
fn at_the_limit_established_targets_keep_their_place() {
    let (backend, address) = backend();
    let keys = "file_sd = ['*.json']\nmax_targets = 2";
    let gpupipe =
        Gpupipe::run_with(&config(&backend, keys), &[("t.json", &listing(&address, "y z"))]);
    let skipped =
        |reason| gpupipe.self_metric(&format!("gpupipe_scrape_targets_skipped reason={reason}"));
    becomes(|| live_instances(&backend), "y z");
    gpupipe.process.write("t.json", &listing(&address, "w x y z"));
    gpupipe.process.write("u.json", &listing("127.0.0.1:1", "z"));
    becomes(|| ["over_limit", "conflict"].map(skipped), [2.0, 1.0]);
    assert_contains(&gpupipe.process.log(), &["raise `max_targets`", "its own `instance`"]);

    gpupipe.process.write("t.json", &listing(&address, "w x z"));
    becomes(|| live_instances(&backend), "w z");
    assert_eq!(backend.samples().history("up instance=z"), "1");
}

#[test]
fn targets_follow_dns_and_outlast_a_failed_look_up() {
    let (backend, address) = backend();
    backend.serve("/gpus?a=b", TEXT, "a 2\n");
    let port: u16 = address.rsplit(':').next().unwrap().parse().unwrap();
    let v4 = RData::A("127.0.0.1".parse().unwrap());
    let zone = Arc::new(Mutex::new(Ok(vec![
        v4.clone(),
        RData::AAAA("::1".parse().unwrap()),
        RData::SRV(SRV::new(0, 0, port, "localhost.".parse().unwrap())),
    ])));
    let server = name_server(&zone);
    let keys = format!(
        "labels = {{ __metrics_path__ = '/gpus', __param_a = 'b' }}\ndns_sd = [\n\
         {{ name = 'gpus.example', type = 'A', port = {port}, name_server = '{server}' }},\n\
         {{ name = 'gpus.example', type = 'AAAA', port = {port}, name_server = '{server}' }},\n\
         {{ name = '_metrics._tcp.gpus.example', name_server = '{server}' }}]"
    );
    let gpupipe = Gpupipe::run(&config(&backend, &keys));
    becomes(|| live_instances(&backend), format!("{address} [::1]:{port} localhost:{port}"));
    assert_eq!(backend.samples().history(&format!("a instance=localhost:{port}")), "2");

    for code in [ResponseCode::ServFail, ResponseCode::Refused] {
        *zone.lock() = Err(code);
        for _ in 0..3 {
            wait_for_failures(&gpupipe, "dns");
        }
        assert_eq!(gpupipe.self_metric("gpupipe_scrape_targets"), 3.0);
    }
    gpupipe.process.logged("cannot look up gpus.");
    *zone.lock() = Ok(vec![v4.clone()]);
    becomes(|| live_instances(&backend), address.clone());
    *zone.lock() = Err(ResponseCode::NXDomain);
    becomes(|| backend.samples().current("").len(), 0);
    *zone.lock() = Ok(vec![v4]);
    becomes(|| backend.samples().history(&format!("a instance={address}")), "2 stale 2");
}

#[test]
fn a_config_that_cannot_work_is_refused_with_its_fix() {
    for (keys, fix) in [
        ("file_sd = ['targets']", "targets/*.json"),
        ("file_sd = ['[.json']", "invalid range"),
        ("dns_sd = [{ name = 'a.example:9400' }]", "with no port"),
        ("dns_sd = [{ name = 'a.example', type = 'A' }]", "set `port`"),
        ("dns_sd = [{ name = 'a.example', port = 1 }]", "type = \"A\""),
        ("dns_sd = [{ name = 'a.example', name_server = 'ns' }]", "10.0.0.2"),
        ("file_sd = ['a.json']\nlabels = { instance = 'i' }", "the same `instance`"),
        ("file_sd = ['a.json']\nlabels = { __scheme__ = 'ftp' }", "neither http nor https"),
    ] {
        let config = relay(&format!("type = 'scrape'\n{keys}"), "[exporters.out]\ntype = 'file'");
        let mut command = Command::new(GPUPIPE);
        let mut check = Process::start(command.args(["check", "-c", "c"]), &[("c", &config)]);
        assert_eq!(check.exit_code(), Some(2), "{keys}");
        assert_contains(&check.log(), &[fix]);
    }
}
