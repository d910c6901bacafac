//! Generates `docs/metrics-reference.md` from the GPU catalogue and from a process that runs every
//! component, and checks that the page is current.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use gpupipe_gpu::catalogue::{self, ROWS, Row, Scope};

use super::{assert_is_current, head, row};
use crate::support::process::{Gpupipe, Process, SERVICE};
use crate::support::sample::parse_page;
use crate::support::{eventually, get, in_repository, needs, nvidia};

/// A config that makes gpupipe register every self-metric. Port 1 is used for peers that are down,
/// since nothing listens there.
const CONFIG: &str = r#"
state_dir = "state"
telemetry.endpoint = "http://127.0.0.1:1"
[receivers]
simulator = { nodes = 1, interval = "200ms", story = true }
coolant = { path = "none", seconds = 1 }
kubelet.socket = "none"
kubernetes.kubeconfig = "kubeconfig"
kafka.brokers = ["127.0.0.1:1"]
scrape.file_sd = ["targets.json"]
remote_write = { listen = "127.0.0.1:0", auth.bearer_token_file = "token" }
[processors]
gpu_normalize = {}
gpu_accounting.interval = "200ms"
gpu_diagnose = {}
delta_to_cumulative = {}
aggregate = { window = "1s", grace = "0s", rules = [{ match = "gpu_up", outputs = ["sum"] }] }
relabel.rules = [{ action = "labeldrop", regex = "gpu|gpu_uuid" }]
budget = { tenant_label = "namespace", max_series_per_tenant = 20 }
[exporters]
prometheus.listen = "127.0.0.1:0"
otlp = { endpoint = "http://shards.test:1", shard_by = ["node"], discover.name_server = "127.0.0.1:1" }
shards = { type = "otlp", endpoints = ["http://127.0.0.1:1"], shard_by = ["node"] }
[pipelines.shown]
receivers = ["simulator"]
processors = ["gpu_normalize", "gpu_accounting", "gpu_diagnose", "aggregate"]
exporters = ["prometheus"]
[pipelines.rest]
receivers = ["simulator", "coolant", "nvml", "kubelet", "kubernetes", "scrape", "remote_write"]
processors = ["delta_to_cumulative", "relabel", "budget"]
exporters = ["shards"]
[pipelines.kafka]
receivers = ["kafka"]
exporters = ["otlp"]
[receivers.nvml]
"#;

const KUBECONFIG: &str = "{ current-context: a, clusters: [{ name: a, cluster: { server: 'http://127.0.0.1:1' } }], \
                          contexts: [{ name: a, context: { cluster: a } }] }";

/// The names of gpupipe's self-metrics, found by searching the source code.
fn names_in_source() -> BTreeSet<String> {
    let folders = [
        "src",
        "pipeline",
        "receivers",
        "processors",
        "exporters",
        "wire",
        "gpu",
        "model",
        "net",
        "status",
    ]
    .map(in_repository);
    let mut grep = Command::new("grep");
    let found =
        grep.args(["-rohE", "--include=*.rs", "\"gpupipe_[a-z_]+\""]).args(folders).output();
    let found = String::from_utf8(found.unwrap().stdout).unwrap();
    let names = found.lines().map(|name| name.trim_matches('"').to_owned());
    // The delivery probe is not a self-metric: it is sent only to test a backend.
    names.filter(|name| name != "gpupipe_delivery_probe").collect()
}

/// A Markdown table row for each metric family on a Prometheus page, by family name.
fn families(page: &str) -> BTreeMap<String, String> {
    let samples = parse_page(page);
    let comments = |word: &'static str| {
        page.lines().filter_map(move |line| line.strip_prefix(word)?.split_once(' '))
    };
    let kinds: BTreeMap<_, _> = comments("# TYPE ").collect();
    let family = |(name, help): (&str, &str)| {
        let selector =
            if kinds[name] == "histogram" { format!("{name}_count") } else { name.into() };
        let labels: BTreeSet<_> =
            samples.select(&selector).flat_map(|sample| sample.labels.keys()).collect();
        let labels =
            labels.into_iter().filter(|key| !["__name__", "simulated"].contains(&key.as_str()));
        let labels: Vec<_> = labels.map(|key| format!("`{key}`")).collect();
        (name.to_owned(), row(&[&format!("`{name}`"), kinds[name], &labels.join(", "), help]))
    };
    comments("# HELP ").map(family).collect()
}

/// The Markdown table row for one entry of the GPU catalogue.
fn catalogue_row(entry: &Row) -> String {
    let series = |name: &str, labels: &[(&str, &str)]| {
        let labels: Vec<_> =
            labels.iter().map(|(key, value)| format!("{key}=\"{value}\"")).collect();
        if labels.is_empty() {
            format!("`{name}`")
        } else {
            format!("`{name}{{{}}}`", labels.join(", "))
        }
    };
    let mut marks = String::new();
    if entry.scope == Scope::Device {
        marks += " †";
    }
    if entry.health {
        marks += " ♥";
    }
    let dcgm = entry.dcgm.map(|dcgm| match (dcgm.classic.0, dcgm.new.0) {
        (classic, new) if classic == new => format!("`{classic}`"),
        (classic, new) => format!("`{classic}`, `{new}`"),
    });
    row(&[
        &(series(entry.name, entry.label.as_slice()) + &marks),
        entry.help,
        &format!("{:?}", entry.fold).to_lowercase(),
        &dcgm.unwrap_or_default(),
        &entry.otel.map(|otel| series(otel.name, otel.attributes)).unwrap_or_default(),
    ])
}

#[test]
fn the_reference_of_metrics_is_current() {
    let Some(program) = needs::example() else { return };
    let config = format!("{SERVICE}{CONFIG}{}", nvidia::nvml());
    let files = [
        ("c", &*config),
        ("kubeconfig", KUBECONFIG),
        ("token", "t"),
        ("targets.json", "[]"),
        (nvidia::FILE, ""),
    ];
    let mut command = Command::new(program);
    command.args(["run", "-c", "c"]).env("GPU_SCENARIO", nvidia::FILE).env_remove("KUBECONFIG");
    let gpupipe = Gpupipe::once_ready(Process::start(&mut command, &files));
    get(&gpupipe.remote_write_url());

    let mut wanted = names_in_source();
    wanted.extend(
        ["seconds", "active_seconds", "energy_joules"]
            .map(|quantity| format!("gpu_usage_{quantity}_total")),
    );
    let found = eventually(|| {
        let mut found = families(&gpupipe.page());
        found.extend(families(&get(&format!("{}/metrics", gpupipe.admin)).1));
        let missing: Vec<_> = wanted.iter().filter(|name| !found.contains_key(*name)).collect();
        if missing.is_empty() {
            Ok(found)
        } else {
            Err(("CONFIG does not bring these about", missing))
        }
    });
    let table = |prefix: &str| -> String {
        let belongs = |name: &str| {
            name.starts_with(prefix) && !name.contains(':') && catalogue::row_of(name).is_none()
        };
        let rows = found.iter().filter(|(name, _)| belongs(name)).map(|(_, row)| &**row);
        head(&["Metric", "Type", "Labels", "Meaning"]) + &rows.collect::<String>()
    };
    let body = [
        "[What the metrics mean](metrics.md) has their labels and sources.\n\n## GPUs\n\n\
         A name that ends in `_total` is a counter, and the rest are gauges. † belongs to each MIG instance, or to the\n\
         card if it has none. ♥ is a health signal, which [no budget holds back](budget.md). DCGM's names lack their\n\
         `DCGM_FI_`, and the second is that of dcgm-exporter 4.9.\n\n",
        &head(&["Metric", "Meaning", "Folds by", "DCGM", "OpenTelemetry"]),
        &ROWS.iter().map(catalogue_row).collect::<String>(),
        "\n## Usage and the queue\n\nFrom [`gpu_accounting`](usage.md) and [`kubernetes`](kubernetes.md#the-kubernetes-receiver), with their default labels.\n\n",
        &table("gpu_"),
        "\n## gpupipe's own\n\n",
        &table("gpupipe_"),
    ];
    assert_is_current("metrics-reference.md", "Metrics reference", &body.concat());
}
