//! Several gateways beside one, on a simulated fleet.

#[cfg(feature = "kafka")]
mod broker;
mod config;
mod direct;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "kafka")]
mod takeover;

use std::collections::BTreeMap;

use crate::support::backend::{Backend, OTLP_IN};
use crate::support::process::Gpupipe;
use crate::support::sample::{Labels, Sample, Samples};
use crate::support::{eventually, now_millis};

/// What gateways do with input that is split by one label. Windows are two seconds long.
struct Plan {
    key: &'static str,
    tables: &'static str,
    processors: &'static str,
}

/// The budget is too small for some tenants.
const BY_TENANT: Plan = Plan {
    key: "namespace",
    tables: "[processors.budget]\ntenant_label = 'namespace'\nmax_series_per_tenant = 6\noverflow = 'drop'
        [processors.aggregate]\nwindow = '2s'\ngrace = '4s'\nrules = [
        { match = 'gpu_allocation_ratio', by = ['namespace', 'simulated'], outputs = ['sum', 'avg', 'count', 'p50'] }]",
    processors: "['budget', 'aggregate']",
};

const BY_NODE: Plan = Plan {
    key: "node",
    tables: "[processors.gpu_accounting]\ninterval = '2s'
        [processors.aggregate]\nwindow = '2s'\ngrace = '4s'\nrules = [
        { match = 'gpu_allocation_ratio', by = ['node', 'namespace', 'simulated'], outputs = ['sum', 'count'] },
        { match = 'gpu_power_watts', by = ['node', 'simulated'], outputs = ['sum', 'avg', 'max', 'samples'] },
        { match = 'gpu_energy_joules_total', by = ['node', 'simulated'], outputs = ['rate', 'total'] }]",
    processors: "['gpu_accounting', 'aggregate']",
};

impl Plan {
    fn config(&self, receiver: &str, backend: &Backend) -> String {
        let Self { key, tables, processors } = self;
        format!(
            "[receivers.in]\n{receiver}\n{tables}\n{}[pipelines.main]\nreceivers = ['in']\n\
             sharded_by = ['{key}']\nprocessors = {processors}\nexporters = ['out']",
            backend.remote_write()
        )
    }

    /// A gateway that is sent OTLP.
    fn gateway(&self, backend: &Backend) -> Gpupipe {
        Gpupipe::run(&self.config(OTLP_IN, backend))
    }
}

/// The keys of an exporter to one gateway.
fn to_one(gateway: &Gpupipe) -> String {
    format!("type = 'otlp'\nendpoint = '{}'", gateway.otlp_grpc_url())
}

fn to_shards(gateways: &[Gpupipe], key: &str) -> String {
    let urls: Vec<_> = gateways.iter().map(Gpupipe::otlp_grpc_url).collect();
    format!("type = 'otlp'\nendpoints = {urls:?}\nshard_by = ['{key}']")
}

/// Simulated nodes whose pods come and go, and which send the same points to each of the `exporters`.
/// Fleets of different `seed` have nodes of different names.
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

type Table = BTreeMap<(Labels, i64), f64>;

fn is_close(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || (a - b).abs() <= 1e-9 * a.abs()
}

/// The samples whose name is `wanted`, up to `until`. One that came twice must have one value.
fn table(samples: Samples, until: i64, wanted: impl Fn(&str) -> bool) -> Table {
    let mut table = Table::new();
    for Sample { labels, millis, value } in samples.0 {
        if millis <= until && wanted(&labels["__name__"]) {
            let before = table.insert((labels.clone(), millis), value);
            assert!(
                before.is_none_or(|own| is_close(own, value)),
                "{labels:?} at {millis}: {before:?}, {value}"
            );
        }
    }
    table
}

/// The end of the newest window of which `backend` has a result.
fn newest_window(backend: &Backend) -> i64 {
    let results =
        backend.samples().0.into_iter().filter(|own| own.labels["__name__"].ends_with(":sum"));
    results.map(|own| own.millis).max().unwrap_or(0)
}

/// Waits until `backend` has the result of a window that ends `millis` from now, and returns that time.
#[track_caller]
fn windows_pass(backend: &Backend, millis: i64) -> i64 {
    let until = now_millis() + millis;
    eventually(|| {
        (newest_window(backend) > until).then_some(until).ok_or("the windows do not close")
    })
}

/// Waits until `other` has just the samples that `one` has, up to `until`. There must be many results.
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

/// What a query takes each counter called `name` to have gained at each time: a fall is a reset. As
/// in Prometheus, a point that is no newer than the last is refused.
fn rises(backend: &Backend, name: &str, until: i64) -> Table {
    let (mut last, mut rises) = (BTreeMap::new(), Table::new());
    for Sample { labels, millis, value } in
        backend.samples().select(name).filter(|own| own.millis <= until)
    {
        let (time, before) = *last.entry(labels.clone()).or_insert((*millis, *value));
        if *millis > time && !value.is_nan() {
            rises.insert(
                (labels.clone(), *millis),
                if *value < before { *value } else { value - before },
            );
            last.insert(labels.clone(), (*millis, *value));
        }
    }
    rises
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
            && expected.iter().all(|(key, &own)| is_close(own, found[key]));
        is_same.then_some(()).ok_or((found, &expected))
    });
}

fn stop(mut gpupipe: Gpupipe) {
    gpupipe.process.signal("TERM");
    assert_eq!(gpupipe.process.exit_code(), Some(0));
}

/// Neither usage nor completeness, whose times and labels are each gateway's own.
fn is_comparable(name: &str) -> bool {
    !name.starts_with("gpu_usage") && !name.starts_with("gpupipe")
}

#[cfg(not(feature = "kafka"))]
#[test]
fn kafka() {
    crate::support::needs::skip("a build with `--features kafka`");
}
