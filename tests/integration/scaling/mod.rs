//! Tests that several gateways which share a simulated fleet give the same results as a single
//! gateway.

#[cfg(feature = "kafka")]
mod broker;
mod config;
mod direct;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "kafka")]
mod snapshots;
#[cfg(feature = "kafka")]
mod takeover;

use std::collections::BTreeMap;

use crate::support::backend::{Backend, OTLP_IN};
use crate::support::process::Gpupipe;
use crate::support::sample::{Labels, Sample, Samples, counter_increase};
use crate::support::{eventually, now_millis};

/// The processors of gateways whose input is sharded by the label `key`. Windows are two seconds
/// long.
struct Sharding {
    key: &'static str,
    tables: &'static str,
    processors: &'static str,
}

/// A gateway setup whose input is sharded by tenant, with a series budget that some tenants exceed.
const BY_TENANT: Sharding = Sharding {
    key: "namespace",
    tables: "[processors.budget]\ntenant_label = 'namespace'\nmax_series_per_tenant = 6\noverflow = 'drop'
        [processors.aggregate]\nwindow = '2s'\ngrace = '4s'\nrules = [
        { match = 'gpu_allocation_ratio', by = ['namespace', 'simulated'], outputs = ['sum', 'avg', 'count', 'p50'] }]",
    processors: "['budget', 'aggregate']",
};

const BY_NODE: Sharding = Sharding {
    key: "node",
    tables: "[processors.gpu_accounting]\ninterval = '2s'
        [processors.aggregate]\nwindow = '2s'\ngrace = '4s'\nrules = [
        { match = 'gpu_allocation_ratio', by = ['node', 'namespace', 'simulated'], outputs = ['sum', 'count'] },
        { match = 'gpu_power_watts', by = ['node', 'simulated'], outputs = ['sum', 'avg', 'max', 'samples'] },
        { match = 'gpu_energy_joules_total', by = ['node', 'simulated'], outputs = ['rate', 'total'] }]",
    processors: "['gpu_accounting', 'aggregate']",
};

impl Sharding {
    fn config(&self, receiver: &str, backend: &Backend) -> String {
        let Self { key, tables, processors } = self;
        format!(
            "[receivers.in]\n{receiver}\n{tables}\n{}[pipelines.main]\nreceivers = ['in']\n\
             sharded_by = ['{key}']\nprocessors = {processors}\nexporters = ['out']",
            backend.remote_write()
        )
    }

    /// Starts a gateway that receives OTLP directly.
    fn gateway(&self, backend: &Backend) -> Gpupipe {
        Gpupipe::run(&self.config(OTLP_IN, backend))
    }
}

/// The keys of an exporter that sends everything to one gateway.
fn to_one(gateway: &Gpupipe) -> String {
    format!("type = 'otlp'\nendpoint = '{}'", gateway.otlp_grpc_url())
}

fn to_shards(gateways: &[Gpupipe], key: &str) -> String {
    let urls: Vec<_> = gateways.iter().map(Gpupipe::otlp_grpc_url).collect();
    format!("type = 'otlp'\nendpoints = {urls:?}\nshard_by = ['{key}']")
}

/// Starts simulated nodes whose pods come and go, and which send the same points to each of the
/// `exporters`. Node names end with `seed`, so that two fleets do not clash.
fn fleet(seed: u32, nodes: u32, exporters: &[String]) -> Gpupipe {
    let names: Vec<_> = (0..exporters.len()).map(|n| format!("out{n}")).collect();
    let tables =
        names.iter().zip(exporters).map(|(name, keys)| format!("[exporters.{name}]\n{keys}\n"));
    Gpupipe::run(&format!(
        "[receivers.simulator]\nseed = {seed}\nnodes = {nodes}\ninterval = '700ms'\npod_lifetime = '10s'
        [processors.relabel]\nrules = [
        {{ action = 'keep', source_labels = ['__name__'], regex = 'gpu_(allocation_ratio|power_watts|energy.*|kernel.*)' }},
        {{ source_labels = ['node'], target_label = 'node', replacement = '$1-{seed}' }}]
        {}[pipelines.main]\nreceivers = ['simulator']\nprocessors = ['relabel']\nexporters = {names:?}",
        tables.collect::<String>()
    ))
}

/// Values by series and timestamp.
type Table = BTreeMap<(Labels, i64), f64>;

fn is_close(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || (a - b).abs() <= 1e-9 * a.abs()
}

/// The samples up to `until` whose metric name is `wanted`. Asserts that a sample which arrived
/// twice has the same value both times.
fn table(samples: Samples, until: i64, wanted: impl Fn(&str) -> bool) -> Table {
    let mut table = Table::new();
    for Sample { labels, millis, value } in samples.0 {
        if millis <= until && wanted(&labels["__name__"]) {
            let before = table.insert((labels.clone(), millis), value);
            assert!(
                before.is_none_or(|before| is_close(before, value)),
                "{labels:?} at {millis}: {before:?}, {value}"
            );
        }
    }
    table
}

/// The end time of the newest window for which `backend` has an aggregate.
fn newest_window(backend: &Backend) -> i64 {
    let results = backend
        .samples()
        .0
        .into_iter()
        .filter(|sample| sample.labels["__name__"].ends_with(":sum"));
    results.map(|sample| sample.millis).max().unwrap_or(0)
}

/// Waits until `backend` has an aggregate for a window that ends more than `millis` from now.
/// Returns now plus `millis`.
#[track_caller]
fn wait_for_window(backend: &Backend, millis: i64) -> i64 {
    let until = now_millis() + millis;
    eventually(|| {
        if newest_window(backend) > until { Ok(until) } else { Err("the windows do not close") }
    })
}

/// Waits until `other` has exactly the samples that `one` has, up to `until`. Requires at least
/// eight aggregates, so that two empty backends do not pass.
#[track_caller]
fn assert_same(one: &Backend, other: &Backend, until: i64, wanted: impl Fn(&str) -> bool) {
    let expected = table(one.samples(), until, &wanted);
    assert!(expected.keys().filter(|(labels, _)| labels["__name__"].contains(':')).count() >= 8);
    eventually(|| {
        let found = table(other.samples(), until, &wanted);
        let keys = expected.keys().chain(found.keys());
        let pairs = keys.map(|key| (key, expected.get(key), found.get(key)));
        let mut wrong = pairs.filter(|(_, a, b)| !a.zip(*b).is_some_and(|(a, b)| is_close(*a, *b)));
        wrong.next().map_or(Ok(()), |first| Err(format!("{first:?}, and {} more", wrong.count())))
    });
}

/// The increase of each counter called `name` at each timestamp, as a query would compute it. As in
/// Prometheus, a sample that is no newer than the previous one is ignored.
fn increases(backend: &Backend, name: &str, until: i64) -> Table {
    let mut last = BTreeMap::new();
    let mut increases = Table::new();
    for Sample { labels, millis, value } in
        backend.samples().select(name).filter(|sample| sample.millis <= until)
    {
        let (time, before) = *last.entry(labels.clone()).or_insert((*millis, *value));
        if *millis > time && !value.is_nan() {
            increases.insert((labels.clone(), *millis), counter_increase(before, *value));
            last.insert(labels.clone(), (*millis, *value));
        }
    }
    increases
}

/// Each tenant's usage, from the last value of each counter.
fn usage(backend: &Backend) -> BTreeMap<String, f64> {
    let mut totals = BTreeMap::new();
    for (labels, value) in backend.samples().current("") {
        if labels["__name__"].starts_with("gpu_usage") {
            let words =
                ["__name__", "namespace", "state", "signal"].map(|key| labels.get(key).cloned());
            *totals.entry(words.map(Option::unwrap_or_default).join(" ")).or_default() += value;
        }
    }
    totals
}

#[track_caller]
fn assert_same_usage(one: &Backend, other: &Backend) {
    let expected = usage(one);
    assert!(expected.len() > 8, "{expected:?}");
    eventually(|| {
        let found = usage(other);
        let is_same = found.keys().eq(expected.keys())
            && expected.iter().all(|(key, &total)| is_close(total, found[key]));
        if is_same { Ok(()) } else { Err((found, &expected)) }
    });
}

fn stop(mut gpupipe: Gpupipe) {
    gpupipe.process.signal("TERM");
    assert_eq!(gpupipe.process.exit_code(), Some(0));
}

/// Whether a metric should be equal across deployments. Usage counters and the completeness ratio
/// are not, since their timestamps and labels depend on the gateway.
fn is_comparable(name: &str) -> bool {
    !name.starts_with("gpu_usage") && !name.starts_with("gpupipe")
}

#[cfg(not(feature = "kafka"))]
#[test]
fn kafka() {
    crate::support::needs::skip("a build with `--features kafka`");
}
