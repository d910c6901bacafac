//! Tests of sharding by the `otlp` exporter, with `endpoints` or `discover`, and of a second tier
//! that merges the shards' results.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::sync::Arc;

use hickory_resolver::proto::op::ResponseCode;
use hickory_resolver::proto::rr::RData;
use hickory_resolver::proto::rr::rdata::SRV;
use parking_lot::Mutex;

use super::*;
use crate::support::backend::{REMOTE_WRITE_IN, relay};
use crate::support::dns::name_server;
use crate::support::otlp::numbers;
use crate::support::process::{GPUPIPE, Process};
use crate::support::{becomes, free_address, prompb};

#[test]
fn three_gateways_give_each_tenant_what_one_does() {
    for sharding in [BY_TENANT, BY_NODE] {
        let one = Backend::start();
        let three = Backend::start();
        let single = sharding.gateway(&one);
        let shards = [(); 3].map(|()| sharding.gateway(&three));
        let fleet = fleet(1, 8, &[to_one(&single), to_shards(&shards, sharding.key)]);
        let until = wait_for_window(&one, 4000);
        stop(fleet);
        assert_same(&one, &three, until, is_comparable);
        if sharding.key == "namespace" {
            assert!(
                single.self_metric("gpupipe_points_dropped_total reason=max_series_per_tenant")
                    > 0.0
            );
        }
        shards.into_iter().chain([single]).for_each(stop);
        if sharding.key == "node" {
            assert_same_usage(&one, &three);
        }
    }
}

#[test]
fn a_key_that_moves_leaves_no_counter_with_two_writers() {
    let backend = Backend::start();
    let gateways = ["old", "new"].map(|replica| {
        Gpupipe::run(&format!(
            "replica = '{replica}'\n[receivers.in]\n{REMOTE_WRITE_IN}\n{}[processors]
            gpu_accounting = {{ interval = '200ms' }}
            budget = {{ tenant_label = 'node', max_series_per_tenant = 40, fold_reserve = 0.5, fold_interval = '200ms' }}
            [pipelines.main]\nreceivers = ['in']\nsharded_by = ['node']
            processors = ['gpu_accounting', 'budget']\nexporters = ['out']",
            backend.remote_write()
        ))
    });
    let start = now_millis();
    for (gateway, steps) in gateways.iter().zip([0..8, 8..16]) {
        for step in steps {
            let pods = (0..30).map(|n| format!("steps_total node=n pod=p{n}"));
            let series = pods.chain(["gpu_energy_joules_total node=n gpu_uuid=a".into()]);
            let samples = series.map(|text| Sample::new(&text, now_millis(), f64::from(step)));
            prompb::write(&gateway.remote_write_url(), &Vec::from_iter(samples));
            std::thread::sleep(std::time::Duration::from_millis(250));
        }
    }
    // The old gateway still waits for the node, so the last points of its usage counter and its folded
    // counter come after the new one's first. A stop ends that wait.
    gateways.into_iter().for_each(stop);
    // Together the gateways must count an increase of 14 for each input series: it grew by 1 on each
    // of 15 steps, and neither gateway saw the step across the move.
    let total_increase =
        |selector| increases(&backend, selector, start + 600_000).values().sum::<f64>();
    let joules = total_increase("gpu_usage_energy_joules_total");
    assert!((joules - 14.0).abs() < 1e-9, "{joules}");
    let folded = backend.samples().select("steps_total pod=p29").count();
    assert_eq!(folded, 0);
    let admitted = backend
        .samples()
        .current("steps_total")
        .keys()
        .filter(|labels| labels.contains_key("pod"))
        .count();
    assert_eq!(
        total_increase("steps_total otel_metric_overflow=true"),
        14.0 * (30 - admitted) as f64,
    );
}

/// Runs one of the shipped configs with these environment variables, and two-second windows.
fn shipped(config: &str, variables: &[(&str, &str)]) -> Gpupipe {
    let mut command = Command::new(GPUPIPE);
    command.args(["run", "-c", "c"]).envs(variables.iter().copied()).env("GPUPIPE_WINDOW", "2s");
    command.envs(["GPUPIPE_ADMIN", "GPUPIPE_OTLP_GRPC"].map(|name| (name, "127.0.0.1:0")));
    Gpupipe::once_ready(Process::start(&mut command, &[("c", config)]))
}

#[test]
fn the_second_tier_merges_partials_into_what_one_gateway_gives() {
    let one = Backend::start();
    let merged = Backend::start();
    let raw = Backend::start();
    let single = Gpupipe::run(
        &relay(OTLP_IN, &one.remote_write())
            .replace("exporters = ", "processors = ['aggregate']\nexporters = ")
            .replace(
                "[pipelines",
                "[processors.aggregate]\nwindow = '2s'\ngrace = '4s'\nkeep_input = false\nrules = [
        { match = 'gpu_power_watts', by = ['model'], outputs = ['sum', 'max'] },
        { match = 'gpu_kernel_active_ratio', by = ['model'], outputs = ['sum', 'count'] },
        { match = 'gpu_energy_joules_total', by = ['model'], outputs = ['total'] }]\n[pipelines",
            ),
    );
    let variables = [("GPUPIPE_BACKEND", &*merged.url), ("GPUPIPE_GRACE", "8s")];
    let second = shipped(include_str!("../../../configs/fleet.toml"), &variables);
    let shards = ["a", "b", "c"].map(|replica| {
        let fleet = ("GPUPIPE_FLEET", &*second.otlp_grpc_url());
        let backend = ("GPUPIPE_BACKEND", &*raw.url);
        let variables = [fleet, backend, ("GPUPIPE_GRACE", "4s"), ("GPUPIPE_REPLICA", replica)];
        shipped(include_str!("../../../configs/shard.toml"), &variables)
    });
    // Let the gateway that merges the shards' results run for one window before any data is sent.
    // If a shard's running total began before that gateway started, the gateway would take its
    // first value as a starting point, and not count it.
    std::thread::sleep(std::time::Duration::from_secs(2));
    let _fleet = fleet(1, 8, &[to_one(&single), to_shards(&shards, "node")]);
    let until = wait_for_window(&one, 5000);
    assert_same(&one, &merged, until, |name| name.contains(':'));
    let replicas =
        merged.samples().lines("gpupipe_aggregate_completeness_ratio processor=rollup rule=1", "");
    assert!(replicas.len() > 1 && replicas.iter().all(|ratio| ratio == "1"), "{replicas:?}");
}

/// The number of distinct shard keys, which are values of the `node` label.
const KEYS: usize = 40;

/// The state folder and address of a sharding gpupipe, and four backends for it to shard over.
struct Fixture {
    backends: [Backend; 4],
    state: tempfile::TempDir,
    listen: String,
    requests: i64,
}

impl Fixture {
    fn new() -> Self {
        let backends = [(); 4].map(|()| Backend::start());
        let state = tempfile::tempdir().unwrap();
        Self { backends, state, listen: free_address(), requests: 0 }
    }

    fn config(&self, keys: &str) -> String {
        let exporter = format!("[exporters.out]\ntype = 'otlp'\nprotocol = 'http'\n{keys}");
        let receiver = REMOTE_WRITE_IN.replace("127.0.0.1:0", &self.listen);
        format!(
            "reload_on_change = false\nstate_dir = {:?}\n{}",
            self.state.path(),
            relay(&receiver, &exporter)
        )
    }

    /// A config that shards over the backends with these indexes.
    fn over(&self, members: &[usize]) -> String {
        let urls: Vec<_> = members.iter().map(|&at| &self.backends[at].url).collect();
        self.config(&format!("endpoints = {urls:?}\nshard_by = ['node']"))
    }

    /// Sends one sample for each key, and returns the request's number, which is also the samples'
    /// timestamp and value.
    fn send(&mut self) -> i64 {
        self.requests += 1;
        let sample = |n| Sample::new(&format!("a node=n{n}"), self.requests, self.requests as f64);
        let url = format!("http://{}/api/v1/write", self.listen);
        let samples = Vec::from_iter((0..KEYS).map(sample));
        becomes(|| prompb::write(&url, &samples), 204);
        self.requests
    }

    /// For each key, the index of the backend that has its sample from this request. Asserts that
    /// no sample arrived twice.
    fn owners(&self, request: i64) -> BTreeMap<String, usize> {
        let mut owners = BTreeMap::new();
        for (at, backend) in self.backends.iter().enumerate() {
            for sample in
                numbers(&backend.export()).0.into_iter().filter(|sample| sample.millis == request)
            {
                assert_eq!(owners.insert(sample.labels["node"].clone(), at), None);
            }
        }
        owners
    }

    /// Waits until every key's sample from this request has arrived, and returns each key's
    /// backend.
    #[track_caller]
    fn wait_for_owners(&self, request: i64) -> BTreeMap<String, usize> {
        eventually(|| {
            let owners = self.owners(request);
            if owners.len() == KEYS { Ok(owners) } else { Err(request) }
        })
    }

    /// Asserts that every request has arrived in full, and that each series is in order at each
    /// backend.
    #[track_caller]
    fn assert_all_delivered(&self) {
        for request in 1..=self.requests {
            self.wait_for_owners(request);
        }
        for backend in &self.backends {
            let mut newest = BTreeMap::new();
            for Sample { labels, millis, .. } in numbers(&backend.export()).0 {
                assert!(newest.insert(labels, millis) < Some(millis));
            }
        }
    }
}

/// Asserts that the keys of the backend `except` have all moved, and that no other key has.
#[track_caller]
fn assert_only_moved(
    before: &BTreeMap<String, usize>,
    after: &BTreeMap<String, usize>,
    except: usize,
) {
    assert!(
        before.values().any(|&owner| owner == except)
            && after.values().all(|&owner| owner != except)
    );
    assert!(
        before.iter().all(|(key, &owner)| owner == except || after[key] == owner),
        "{before:?} {after:?}"
    );
}

#[test]
fn a_removed_replicas_backlog_is_routed_again_and_nothing_else_moves() {
    let mut fixture = Fixture::new();
    let gpupipe = Gpupipe::run(&fixture.over(&[0, 1, 2]));
    let request = fixture.send();
    let first = fixture.wait_for_owners(request);
    assert_eq!(BTreeSet::from_iter(first.values()).len(), 3);

    fixture.backends[2].refuse_with(Some(503));
    fixture.send();
    let waiting = fixture.send();
    let others = first.values().filter(|&&owner| owner != 2).count();
    becomes(|| fixture.owners(waiting).len(), others);
    gpupipe.assert_points_add_up(Some(2.0 * (KEYS - others) as f64));

    assert!(gpupipe.reload(&fixture.over(&[1, 0])));
    let request = fixture.send();
    let second = fixture.wait_for_owners(request);
    assert_only_moved(&first, &second, 2);
    assert_eq!(fixture.wait_for_owners(waiting), second);

    assert!(gpupipe.reload(&fixture.over(&[0, 1, 3])));
    gpupipe.assert_drained();
    let request = fixture.send();
    assert_only_moved(&fixture.wait_for_owners(request), &second, 3);
    fixture.assert_all_delivered();
    gpupipe.assert_drained();
    // The exporter has a queue for each of the three backends that it shards over, and one for the
    // data that arrived before it had discovered any backend.
    becomes(|| std::fs::read_dir(fixture.state.path().join("queues")).unwrap().count(), 4);
}

#[test]
fn queues_outlast_a_crash_and_a_change_of_members() {
    let mut fixture = Fixture::new();
    for backend in &fixture.backends {
        backend.refuse_with(Some(503));
    }
    let plain = Gpupipe::run(&fixture.config(&format!("endpoint = '{}'", fixture.backends[3].url)));
    let request = fixture.send();
    drop(plain);

    // While one backend refuses its part of a request, the other parts arrive, exactly once.
    fixture.backends[0].refuse_with(None);
    let sharded = Gpupipe::run(&fixture.over(&[0, 1]));
    becomes(|| sharded.self_metric("gpupipe_send_retries_total") >= 2.0, true);
    assert!((1..KEYS).contains(&fixture.owners(request).len()));
    fixture.backends[1].refuse_with(None);
    sharded.assert_drained();
    for backend in &fixture.backends {
        backend.refuse_with(Some(503));
    }
    let waiting = fixture.send();
    drop(sharded);

    let moved = Gpupipe::run(&fixture.over(&[2, 3]));
    fixture.send();
    for backend in &fixture.backends {
        backend.refuse_with(None);
    }
    fixture.assert_all_delivered();
    assert!(fixture.wait_for_owners(waiting).values().all(|&owner| owner >= 2));
    moved.assert_drained();
}

fn record(backend: &Backend) -> RData {
    let port = backend.url.rsplit(':').next().unwrap().parse().unwrap();
    RData::SRV(SRV::new(0, 0, port, "localhost.".parse().unwrap()))
}

#[test]
fn members_follow_dns() {
    let mut fixture = Fixture::new();
    let records: Vec<_> = fixture.backends.iter().map(record).collect();
    let zone = Arc::new(Mutex::new(Err(ResponseCode::NXDomain)));
    let gpupipe = Gpupipe::run(&fixture.config(&format!(
        "endpoint = 'http://_otlp._tcp.gateways.example'\nshard_by = ['node']\n\
         discover = {{ name_server = '{}', refresh = '100ms', leave_after = '1s' }}",
        name_server(&zone)
    )));
    let request = fixture.send();
    gpupipe.process.logged("there is no such");
    *zone.lock() = Ok(records[..3].to_vec());
    let first = fixture.wait_for_owners(request);

    *zone.lock() = Err(ResponseCode::ServFail);
    let failures = gpupipe.self_metric("gpupipe_shard_lookup_failures_total");
    becomes(|| gpupipe.self_metric("gpupipe_shard_lookup_failures_total") > failures + 15.0, true);
    let request = fixture.send();
    assert_eq!(fixture.wait_for_owners(request), first);

    fixture.backends[2].refuse_with(Some(503));
    let request = fixture.send();
    *zone.lock() = Ok(records[..2].to_vec());
    assert_only_moved(&first, &fixture.wait_for_owners(request), 2);
    fixture.assert_all_delivered();
    gpupipe.assert_drained();
}

#[test]
fn a_discovered_replica_that_is_down_from_the_start_holds_up_no_other() {
    let fixture = Fixture::new();
    fixture.backends[3].refuse_with(Some(503));
    let zone = Arc::new(Mutex::new(Ok(fixture.backends.iter().map(record).collect())));
    let exporter = format!(
        "[exporters.out]\ntype = 'otlp'\nprotocol = 'http'\nshard_by = ['node']
        endpoint = 'http://_otlp._tcp.gateways.example'\ndiscover = {{ name_server = '{}' }}",
        name_server(&zone)
    );
    let _gpupipe =
        Gpupipe::run(&relay("type = 'simulator'\nnodes = 20\ninterval = '100ms'", &exporter));
    let times = |backend: &Backend| {
        BTreeSet::from_iter(numbers(&backend.export()).0.iter().map(|sample| sample.millis)).len()
    };
    becomes(|| fixture.backends[..3].iter().any(|backend| times(backend) > 10), true);
}
