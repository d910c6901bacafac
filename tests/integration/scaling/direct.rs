//! `otlp` with `endpoints` or `discover`, and the second tier.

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
    for plan in [BY_TENANT, BY_NODE] {
        let (one, three) = (Backend::start(), Backend::start());
        let (single, shards) = (plan.gateway(&one), [(); 3].map(|()| plan.gateway(&three)));
        let fleet = fleet(1, 8, &[to_one(&single), to_shards(&shards, plan.key)]);
        let until = windows_pass(&one, 4000);
        stop(fleet);
        assert_same(&one, &three, until, is_comparable);
        if plan.key == "namespace" {
            assert!(single.own("gpupipe_points_dropped_total reason=max_series_per_tenant") > 0.0);
        }
        shards.into_iter().chain([single]).for_each(stop);
        if plan.key == "node" {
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
    for (gateway, rounds) in gateways.iter().zip([0..8, 8..16]) {
        for round in rounds {
            let pods = (0..30).map(|n| format!("steps_total node=n pod=p{n}"));
            let series = pods.chain(["gpu_energy_joules_total node=n gpu_uuid=a".into()]);
            let samples = series.map(|own| Sample::new(&own, now_millis(), f64::from(round)));
            prompb::write(&gateway.remote_write_url(), &Vec::from_iter(samples));
            std::thread::sleep(std::time::Duration::from_millis(250));
        }
    }
    // The old gateway goes on with both. Each series gains 1 a round, and none across the move.
    let gain = |selector| rises(&backend, selector, start + 600_000).values().sum::<f64>();
    becomes(|| gain("gpu_usage_energy_joules_total"), 14.0);
    let folded = backend.samples().select("steps_total pod=p29").count();
    assert_eq!(folded, 0);
    let admitted = backend
        .samples()
        .current("steps_total")
        .keys()
        .filter(|own| own.contains_key("pod"))
        .count();
    becomes(|| gain("steps_total otel_metric_overflow=true"), 14.0 * (30 - admitted) as f64);
}

fn shipped(config: &str, variables: &[(&str, &str)]) -> Gpupipe {
    let mut command = Command::new(GPUPIPE);
    command.args(["run", "-c", "c"]).envs(variables.iter().copied()).env("GPUPIPE_WINDOW", "2s");
    command.envs(["GPUPIPE_ADMIN", "GPUPIPE_OTLP_GRPC"].map(|name| (name, "127.0.0.1:0")));
    Gpupipe::once_ready(Process::start(&mut command, &[("c", config)]))
}

#[test]
fn the_second_tier_merges_partials_into_what_one_gateway_gives() {
    let (one, merged, raw) = (Backend::start(), Backend::start(), Backend::start());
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
        let (fleet, backend) =
            (("GPUPIPE_FLEET", &*second.otlp_grpc_url()), ("GPUPIPE_BACKEND", &*raw.url));
        let variables = [fleet, backend, ("GPUPIPE_GRACE", "4s"), ("GPUPIPE_REPLICA", replica)];
        shipped(include_str!("../../../configs/shard.toml"), &variables)
    });
    // A partial total that began before the second tier did is only a baseline to it.
    std::thread::sleep(std::time::Duration::from_secs(2));
    let _fleet = fleet(1, 8, &[to_one(&single), to_shards(&shards, "node")]);
    let until = windows_pass(&one, 5000);
    assert_same(&one, &merged, until, |name| name.contains(':'));
    let replicas =
        merged.samples().lines("gpupipe_aggregate_completeness_ratio processor=rollup rule=1", "");
    assert!(replicas.len() > 1 && replicas.iter().all(|ratio| ratio == "1"), "{replicas:?}");
}

const KEYS: usize = 40;

/// A sender, and the backends that it can shard over.
struct Rig {
    backends: [Backend; 4],
    state: tempfile::TempDir,
    listen: String,
    rounds: i64,
}

impl Rig {
    fn new() -> Self {
        let (backends, state) = ([(); 4].map(|()| Backend::start()), tempfile::tempdir().unwrap());
        Self { backends, state, listen: free_address(), rounds: 0 }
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

    fn over(&self, members: &[usize]) -> String {
        let urls: Vec<_> = members.iter().map(|&at| &self.backends[at].url).collect();
        self.config(&format!("endpoints = {urls:?}\nshard_by = ['node']"))
    }

    /// Sends a sample of each key, whose value is the round's number.
    fn send(&mut self) -> i64 {
        self.rounds += 1;
        let sample = |n| Sample::new(&format!("a node=n{n}"), self.rounds, self.rounds as f64);
        let (url, samples) =
            (format!("http://{}/api/v1/write", self.listen), Vec::from_iter((0..KEYS).map(sample)));
        becomes(|| prompb::write(&url, &samples), 204);
        self.rounds
    }

    /// The backend that has each key's sample of `round`. None may have come twice.
    fn owners(&self, round: i64) -> BTreeMap<String, usize> {
        let mut owners = BTreeMap::new();
        for (at, backend) in self.backends.iter().enumerate() {
            for sample in numbers(&backend.export()).0.into_iter().filter(|own| own.millis == round)
            {
                assert_eq!(owners.insert(sample.labels["node"].clone(), at), None);
            }
        }
        owners
    }

    #[track_caller]
    fn all_of(&self, round: i64) -> BTreeMap<String, usize> {
        eventually(|| Some(self.owners(round)).filter(|own| own.len() == KEYS).ok_or(round))
    }

    /// Every round has arrived, and at each backend in order.
    #[track_caller]
    fn assert_whole(&self) {
        (1..=self.rounds).for_each(|round| drop(self.all_of(round)));
        for backend in &self.backends {
            let mut newest = BTreeMap::new();
            for Sample { labels, millis, .. } in numbers(&backend.export()).0 {
                assert!(newest.insert(labels, millis) < Some(millis));
            }
        }
    }
}

/// The keys that `before` did not give to `except` must be where they were.
#[track_caller]
fn assert_only_moved(
    before: &BTreeMap<String, usize>,
    after: &BTreeMap<String, usize>,
    except: usize,
) {
    assert!(before.values().any(|&own| own == except) && after.values().all(|&own| own != except));
    assert!(
        before.iter().all(|(key, &own)| own == except || after[key] == own),
        "{before:?} {after:?}"
    );
}

#[test]
fn a_removed_replicas_backlog_is_routed_again_and_nothing_else_moves() {
    let mut rig = Rig::new();
    let gpupipe = Gpupipe::run(&rig.over(&[0, 1, 2]));
    let round = rig.send();
    let first = rig.all_of(round);
    assert_eq!(BTreeSet::from_iter(first.values()).len(), 3);

    rig.backends[2].refuse_with(Some(503));
    let (_, waiting) = (rig.send(), rig.send());
    let others = first.values().filter(|&&own| own != 2).count();
    becomes(|| rig.owners(waiting).len(), others);
    gpupipe.assert_ledger_adds_up(Some(2.0 * (KEYS - others) as f64));

    assert!(gpupipe.reload(&rig.over(&[1, 0])));
    let round = rig.send();
    let second = rig.all_of(round);
    assert_only_moved(&first, &second, 2);
    assert_eq!(rig.all_of(waiting), second);

    assert!(gpupipe.reload(&rig.over(&[0, 1, 3])));
    gpupipe.assert_ledger_balances();
    let round = rig.send();
    assert_only_moved(&rig.all_of(round), &second, 3);
    rig.assert_whole();
    gpupipe.assert_ledger_balances();
    // One for each member, and the one from before the first layout.
    becomes(|| std::fs::read_dir(rig.state.path().join("queues")).unwrap().count(), 4);
}

#[test]
fn queues_outlast_a_crash_and_a_change_of_members() {
    let mut rig = Rig::new();
    rig.backends.iter().for_each(|backend| backend.refuse_with(Some(503)));
    let plain = Gpupipe::run(&rig.config(&format!("endpoint = '{}'", rig.backends[3].url)));
    let round = rig.send();
    drop(plain);

    // While one part of a request is refused, the others arrive, and just once.
    rig.backends[0].refuse_with(None);
    let sharded = Gpupipe::run(&rig.over(&[0, 1]));
    becomes(|| sharded.own("gpupipe_send_retries_total") >= 2.0, true);
    assert!((1..KEYS).contains(&rig.owners(round).len()));
    rig.backends[1].refuse_with(None);
    sharded.assert_ledger_balances();
    rig.backends.iter().for_each(|backend| backend.refuse_with(Some(503)));
    let waiting = rig.send();
    drop(sharded);

    let moved = Gpupipe::run(&rig.over(&[2, 3]));
    rig.send();
    rig.backends.iter().for_each(|backend| backend.refuse_with(None));
    rig.assert_whole();
    assert!(rig.all_of(waiting).values().all(|&own| own >= 2));
    moved.assert_ledger_balances();
}

fn record(backend: &Backend) -> RData {
    let port = backend.url.rsplit(':').next().unwrap().parse().unwrap();
    RData::SRV(SRV::new(0, 0, port, "localhost.".parse().unwrap()))
}

#[test]
fn members_follow_dns() {
    let mut rig = Rig::new();
    let records: Vec<_> = rig.backends.iter().map(record).collect();
    let zone = Arc::new(Mutex::new(Err(ResponseCode::NXDomain)));
    let gpupipe = Gpupipe::run(&rig.config(&format!(
        "endpoint = 'http://_otlp._tcp.gateways.example'\nshard_by = ['node']\n\
         discover = {{ name_server = '{}', refresh = '100ms', leave_after = '1s' }}",
        name_server(&zone)
    )));
    let round = rig.send();
    gpupipe.process.logged("there is no such");
    *zone.lock() = Ok(records[..3].to_vec());
    let first = rig.all_of(round);

    *zone.lock() = Err(ResponseCode::ServFail);
    let failures = gpupipe.own("gpupipe_shard_lookup_failures_total");
    becomes(|| gpupipe.own("gpupipe_shard_lookup_failures_total") > failures + 15.0, true);
    let round = rig.send();
    assert_eq!(rig.all_of(round), first);

    rig.backends[2].refuse_with(Some(503));
    let round = rig.send();
    *zone.lock() = Ok(records[..2].to_vec());
    assert_only_moved(&first, &rig.all_of(round), 2);
    rig.assert_whole();
    gpupipe.assert_ledger_balances();
}

#[test]
fn a_discovered_replica_that_is_down_from_the_start_holds_up_no_other() {
    let rig = Rig::new();
    rig.backends[3].refuse_with(Some(503));
    let zone = Arc::new(Mutex::new(Ok(rig.backends.iter().map(record).collect())));
    let exporter = format!(
        "[exporters.out]\ntype = 'otlp'\nprotocol = 'http'\nshard_by = ['node']
        endpoint = 'http://_otlp._tcp.gateways.example'\ndiscover = {{ name_server = '{}' }}",
        name_server(&zone)
    );
    let _gpupipe =
        Gpupipe::run(&relay("type = 'simulator'\nnodes = 20\ninterval = '100ms'", &exporter));
    let times = |backend: &Backend| {
        BTreeSet::from_iter(numbers(&backend.export()).0.iter().map(|own| own.millis)).len()
    };
    becomes(|| rig.backends[..3].iter().any(|own| times(own) > 10), true);
}
