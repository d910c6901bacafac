//! Tests a whole pipeline: GPU metrics pass `relabel`, `aggregate` and `budget`, and arrive in a
//! real Prometheus and Collector.

use std::collections::{BTreeMap, BTreeSet};

use gpupipe_gpu::catalogue::{self, Scope};

use crate::support::backend::{Backend, TEXT};
use crate::support::peers::{Collector, Prometheus};
use crate::support::process::Gpupipe;
use crate::support::sample::{Labels, Samples, labels};
use crate::support::{becomes, eventually, needs, nvidia, otlp};

/// A Prometheus, and two Collectors whose output can be read: one for each OTLP transport.
struct Backends {
    prometheus: Prometheus,
    collectors: [(Collector, Backend); 2],
}

impl Backends {
    fn start() -> Option<Self> {
        let collector = || {
            let sink = Backend::start();
            Some((Collector::forwarding_to(&sink.url)?, sink))
        };
        Some(Self { prometheus: Prometheus::start("")?, collectors: [collector()?, collector()?] })
    }

    fn config(&self) -> String {
        let [(first, _), (second, _)] = &self.collectors;
        format!(
            "[exporters]\n\
             remote_write = {{ url = '{}/api/v1/write' }}\n\
             grpc = {{ type = 'otlp', endpoint = '{}' }}\n\
             http = {{ type = 'otlp', endpoint = '{}', protocol = 'http' }}\n\
             [pipelines.main]\nreceivers = ['in']\nprocessors = ['relabel', 'aggregate', 'budget']\n\
             exporters = ['remote_write', 'grpc', 'http']\n",
            self.prometheus.url, first.grpc, second.http
        )
    }

    /// Waits until every backend has exactly the series `expected`. Series that describe the scrape
    /// or the aggregation rules are ignored.
    fn expect(&self, expected: &BTreeMap<Labels, f64>) {
        let compare = |mut found: BTreeMap<Labels, f64>| {
            found.retain(|labels, _| {
                !labels["__name__"].starts_with("scrape_") && !labels.contains_key("rule")
            });
            let close = |a: f64, b: f64| (a - b).abs() <= 1e-12 * b.abs();
            let lacking =
                |these: &BTreeMap<Labels, f64>, those: &BTreeMap<Labels, f64>| -> Vec<_> {
                    let lacks = |(key, value): &(Labels, f64)| {
                        !those.get(key).is_some_and(|&v| close(v, *value))
                    };
                    these.clone().into_iter().filter(lacks).take(5).collect()
                };
            let (missing, unexpected) = (lacking(expected, &found), lacking(&found, expected));
            if missing.is_empty() && unexpected.is_empty() {
                Ok(())
            } else {
                Err((missing, unexpected))
            }
        };
        eventually(|| compare(self.prometheus.query("{__name__=~'.+'}")));
        for (_, sink) in &self.collectors {
            eventually(|| compare(Samples::current(&otlp::numbers(&sink.export()), "")));
        }
    }
}

const PAGE_RULES: &str = r"
metric_relabel_configs:
- {action: drop, source_labels: [__name__], regex: 'DCGM_FI_DEV_(ENC|DEC)_UTIL'}
- {action: labeldrop, regex: 'device|pci_bus_id|DCGM_FI_DRIVER_VERSION'}
- {source_labels: [modelName], regex: '(?:NVIDIA|Tesla|GRID) (\w+).*', target_label: model}
";

const PAGE_PROCESSORS: &str = r#"
[processors.relabel]
file = "rules.yml"
[processors.aggregate]
window = "1s"
grace = "1s"
rules = [{ match = '{__name__=~"DCGM.+"}', by = ["instance", "model"], outputs = ["sum", "avg", "min", "max", "count"] }]
[processors.budget]
tenant_label = "namespace"
tenants = { runai-reservation = 3 }
overflow = "drop"
"#;

/// A query for the metrics `names`, with each one's name in the label `name`. A page repeats a card's
/// figures for each pod and MIG instance, and the query has them once.
fn once_for_each_card<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let query = |name: &String| {
        let named = format!("label_replace({name}, 'name', '{name}', '', '')");
        let card = "name, instance, model, gpu, UUID";
        match catalogue::row_of(name).map(|row| row.scope) {
            Some(Scope::Card) => format!("max by ({card}) ({named})"),
            Some(Scope::Device) => format!("max by ({card}, GPU_I_ID) ({named})"),
            None => named,
        }
    };
    names.map(query).collect::<Vec<_>>().join(" or ")
}

/// Tests that real dcgm-exporter pages reach the backends with the right values after relabelling
/// and aggregation. The expected values come from a second Prometheus, which scrapes the same pages
/// with the same relabel rules and does the aggregation in PromQL.
#[test]
fn real_dcgm_exporter_pages_arrive_with_the_values_that_prometheus_computes() {
    let Some(folder) = needs::data("data/dcgm-exporter") else { return };
    let Some(backends) = Backends::start() else { return };
    let mut pages = BTreeMap::new();
    for entry in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let server = Backend::start();
        server.serve("/metrics", TEXT, std::fs::read(entry.path()).unwrap());
        pages.insert(entry.file_name().into_string().unwrap(), server);
    }
    assert!(pages.len() >= 10);
    let urls: Vec<_> = pages.values().map(|server| server.url.as_str()).collect();
    let instances: Vec<_> = urls.iter().map(|url| &url["http://".len()..]).collect();

    let oracle = Prometheus::start(&format!(
        "scrape_configs:\n- job_name: in\n  scrape_interval: 1s\n  static_configs: [{{targets: {instances:?}}}]{}",
        PAGE_RULES.replace('\n', "\n  ")
    ))
    .unwrap();
    let receiver =
        format!("[receivers.in]\ntype = 'scrape'\ninterval = '500ms'\ntargets = {urls:?}");
    let config = format!("{receiver}\n{PAGE_PROCESSORS}\n{}", backends.config());
    let gpupipe = Gpupipe::run_with(&config, &[("rules.yml", PAGE_RULES)]);

    becomes(|| oracle.values("sum(up)"), [pages.len() as f64]);
    let mut expected = oracle.query("{__name__=~'DCGM.+|up'}");
    let names: BTreeSet<_> = expected.keys().map(|labels| &labels["__name__"]).collect();
    let named = once_for_each_card(names.into_iter().filter(|name| *name != "up"));
    for output in ["sum", "avg", "min", "max", "count"] {
        for (mut labels, value) in
            oracle.query(&format!("{output} by (name, instance, model) ({named})"))
        {
            let name = labels.remove("name").unwrap();
            labels.insert("__name__".into(), format!("{name}:{output}"));
            expected.insert(labels, value);
        }
    }
    // The tenant that is over its series budget keeps only its first three series. It also keeps
    // its GPU health series, such as XID errors, which do not count against the limit.
    let before = expected.len();
    expected.retain(|labels, _| {
        let name = labels["__name__"].trim_start_matches("DCGM_FI_DEV_");
        labels.get("namespace").is_none_or(|tenant| tenant != "runai-reservation")
            || ["SM_CLOCK", "MEM_CLOCK", "GPU_TEMP", "XID_ERRORS"].contains(&name)
            || name.contains("REMAP")
    });
    assert!((500..before).contains(&expected.len()), "{} of {before}", expected.len());
    backends.expect(&expected);

    let h100 = &pages["h100x8-pod-labels-r580-excerpt.prom"].url["http://".len()..];
    let power =
        |output| format!("DCGM_FI_DEV_POWER_USAGE:{output}{{instance='{h100}', model='H100'}}");
    let found = ["count", "sum", "max"].map(|output| backends.prometheus.values(&power(output))[0]);
    assert_eq!(found.map(|value| format!("{value:.6}")), ["8.000000", "583.767000", "113.611000"]);
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total kind=receiver"), 0.0);
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total kind=exporter"), 0.0);
    assert!(gpupipe.self_metric("gpupipe_points_dropped_total reason=max_series_per_tenant") > 0.0);
}

const NODE_PROCESSORS: &str = r#"
[processors.relabel]
rules = [
  { action = "keep", source_labels = ["__name__"], regex = "gpu_(power_watts|kernel_active_ratio|up)" },
  { action = "labeldrop", regex = "gpu_uuid|model" },
  { source_labels = ["gpu"], regex = "[0-3]", target_label = "team", replacement = "a" },
  { source_labels = ["gpu"], regex = "[4-7]", target_label = "team", replacement = "b" },
]
[processors.aggregate]
window = "1s"
grace = "1s"
rules = [{ match = "gpu_power_watts", by = ["node"], outputs = ["sum", "avg", "min", "max", "count"] }]
[processors.budget]
tenant_label = "team"
max_series_per_tenant = 8
tenants = { b = 2 }
overflow = "drop"
"#;

#[test]
fn an_eight_gpu_node_arrives_with_the_right_values() {
    let Some(backends) = Backends::start() else { return };
    let config =
        format!("[receivers.in]\n{}\n{NODE_PROCESSORS}\n{}", nvidia::nvml(), backends.config());
    // Team b's series budget fits one GPU, which must be GPU 4. GPUs are read in parallel, so make
    // GPUs 5 to 7 hang until GPU 4's series have been admitted.
    let node = |ready| nvidia::node((0..8).map(|n| nvidia::h100(n).with("hang", n >= ready)));
    let agent = Gpupipe::run_with(&config, &[(nvidia::FILE, &node(5))]);
    becomes(|| backends.prometheus.values("gpu_power_watts{gpu='4'}"), [300.125]);
    agent.process.write(nvidia::FILE, &node(8));

    let mut expected = BTreeMap::new();
    for gpu in 0..8u8 {
        let device = format!("node=n1 gpu={gpu} team={}", if gpu < 4 { "a" } else { "b" });
        let mut expect = |name, value| expected.insert(labels(&format!("{name} {device}")), value);
        expect("gpu_up", 1.0);
        // Team b's series budget admits the readings of only one of its GPUs. The aggregates still
        // cover all eight GPUs of the node.
        if gpu <= 4 {
            expect("gpu_power_watts", 100.125 + 50.0 * f64::from(gpu));
            expect("gpu_kernel_active_ratio", f64::from(gpu) / 10.0);
        }
    }
    for (output, value) in
        [("sum", 2201.0), ("avg", 275.125), ("min", 100.125), ("max", 450.125), ("count", 8.0)]
    {
        expected.insert(labels(&format!("gpu_power_watts:{output} node=n1")), value);
    }
    backends.expect(&expected);
}
