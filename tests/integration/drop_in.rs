//! Tests `configs/dcgm-exporter.toml` against real pages, counters files and NVIDIA's dashboard.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use crate::support::nvidia::{self, FILE, Gpu, a100, node, node_with};
use crate::support::peers::Prometheus;
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::sample::{Labels, Samples, parse_page};
use crate::support::{assert_contains, becomes, eventually, get, needs};

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/dcgm-exporter.toml");
const MIB: f64 = 1_048_576.0;

/// A gpupipe that runs the config which replaces dcgm-exporter, on fake GPUs.
struct DropIn {
    gpupipe: Gpupipe,
    _libraries: tempfile::TempDir,
}

impl DropIn {
    fn start(scenario: &str, variables: &[(&str, &str)], files: &[(&str, &str)]) -> Self {
        let libraries = nvidia::installed_as(&["libnvidia-ml.so.1", "libdcgm.so.3"]);
        let mut command = Command::new(GPUPIPE);
        command.args(["run", "-c", "config.toml"]).env("LD_LIBRARY_PATH", libraries.path()).envs([
            ("GPU_SCENARIO", FILE),
            ("GPUPIPE_ADMIN", "127.0.0.1:0"),
            ("DCGM_EXPORTER_LISTEN", "127.0.0.1:0"),
            ("DCGM_EXPORTER_INTERVAL", "200"),
            ("NODE_NAME", "n1"),
        ]);
        let config = std::fs::read_to_string(CONFIG).unwrap();
        let files = [files, &[(FILE, scenario), ("config.toml", &config)]].concat();
        let process = Process::start(command.envs(variables.iter().copied()), &files);
        Self { gpupipe: Gpupipe::once_ready(process), _libraries: libraries }
    }

    fn page(&self) -> Samples {
        parse_page(&self.gpupipe.page())
    }
}

/// The DCGM fields on the real pages. Each row has the field, its key in a scenario, and the factor
/// that converts the page's value to the scenario's unit.
const FIELDS: [(&str, &str, f64); 26] = [
    ("DEV_SM_CLOCK", "sm_megahertz", 1.0),
    ("DEV_MEM_CLOCK", "memory_megahertz", 1.0),
    ("DEV_MEMORY_TEMP", "memory_celsius", 1.0),
    ("DEV_GPU_TEMP", "celsius", 1.0),
    ("DEV_POWER_USAGE", "milliwatts", 1e3),
    ("DEV_TOTAL_ENERGY_CONSUMPTION", "millijoules", 1.0),
    ("DEV_PCIE_REPLAY_COUNTER", "pcie_replays", 1.0),
    ("DEV_GPU_UTIL", "gpu_percent", 1.0),
    ("DEV_MEM_COPY_UTIL", "memory_percent", 1.0),
    ("DEV_ENC_UTIL", "encoder_percent", 1.0),
    ("DEV_DEC_UTIL", "decoder_percent", 1.0),
    ("DEV_XID_ERRORS", "last_xid", 1.0),
    ("DEV_FB_FREE", "memory_free_bytes", MIB),
    ("DEV_FB_USED", "memory_used_bytes", MIB),
    ("DEV_FB_RESERVED", "memory_reserved_bytes", MIB),
    ("DEV_NVLINK_BANDWIDTH_TOTAL", "link_kib_per_second", 1.0),
    ("DEV_VGPU_LICENSE_STATUS", "vgpu_licensed", 1.0),
    ("DEV_UNCORRECTABLE_REMAPPED_ROWS", "remapped_uncorrectable", 1.0),
    ("DEV_CORRECTABLE_REMAPPED_ROWS", "remapped_correctable", 1.0),
    ("DEV_ROW_REMAP_FAILURE", "remap_failure", 1.0),
    ("PROF_GR_ENGINE_ACTIVE", "engine_percent", 100.0),
    ("PROF_SM_ACTIVE", "sm_percent", 100.0),
    ("PROF_PIPE_TENSOR_ACTIVE", "tensor_percent", 100.0),
    ("PROF_DRAM_ACTIVE", "dram_percent", 100.0),
    ("PROF_PCIE_TX_BYTES", "pcie_tx_mib", 1.0 / MIB),
    ("PROF_PCIE_RX_BYTES", "pcie_rx_mib", 1.0 / MIB),
];

fn six_decimals(samples: impl IntoIterator<Item = (Labels, f64)>) -> BTreeMap<Labels, String> {
    samples.into_iter().map(|(labels, value)| (labels, format!("{value:.6}"))).collect()
}

/// Builds the fake card that would give this dcgm-exporter page. Also returns the series that
/// gpupipe must serve for that card.
fn card_of(page: &Samples) -> (Gpu, BTreeMap<Labels, String>) {
    let blank = || Gpu::default().with_all("memory_total_bytes=0 memory_reserved_bytes=0");
    let mut gpu = blank().with_all("profiling=true links=1");
    let mut instances = BTreeMap::new();
    let mut expected = Vec::new();
    for sample in &page.0 {
        let mut labels = sample.labels.clone();
        let name = labels["__name__"].replace("DCGM_FI_", "");
        let &(_, key, scale) = FIELDS.iter().find(|(field, ..)| *field == name).expect(&name);
        for (label, key) in [("UUID", "uuid"), ("modelName", "name"), ("pci_bus_id", "pci_bus_id")]
        {
            if let Some(text) = labels.get(label) {
                gpu = gpu.with_text(key, text);
            }
        }
        // gpupipe reports a whole card's readings once, and not for each MIG instance.
        let device = match labels
            .get("GPU_I_ID")
            .filter(|_| name.starts_with("PROF_") || name.starts_with("DEV_FB_"))
        {
            Some(id) => instances.entry(id.clone()).or_insert_with(|| {
                blank()
                    .with("id", id)
                    .with_text("uuid", id)
                    .with_text("name", format!("MIG {}", labels["GPU_I_PROFILE"]))
            }),
            None => {
                labels.retain(|key, _| !key.starts_with("GPU_I_"));
                &mut gpu
            }
        };
        let value =
            if key == "milliwatts" { (sample.value * scale).round() } else { sample.value * scale };
        device.0.insert(key.into(), format!("{value:?}"));
        labels.retain(|key, _| !["container", "namespace", "pod"].contains(&&**key));
        // A memory temperature or XID of zero means "no reading", so gpupipe leaves it out.
        if sample.value != 0.0 || !["DEV_MEMORY_TEMP", "DEV_XID_ERRORS"].contains(&&*name) {
            expected.push((labels, sample.value));
        }
    }
    let instances: Vec<_> = instances.into_values().collect();
    if !instances.is_empty() {
        gpu = gpu.partitioned(&instances);
    }
    (gpu, six_decimals(expected))
}

#[test]
fn real_pages_come_out_again_with_the_same_names_labels_and_values() {
    let Some(pages) = needs::data("data/dcgm-exporter") else { return };
    for file in [
        "l4-r580",
        "t4-r580",
        "vgpu-a100-40c-r580",
        "a100-mig-disabled-r520",
        "a100-mig-4-instances-r520",
    ] {
        let real =
            parse_page(&std::fs::read_to_string(pages.join(format!("{file}.prom"))).unwrap());
        let (gpu, expected) = card_of(&real);
        let first = &real.0[0].labels;
        let version = first.get("DCGM_FI_DRIVER_VERSION").map_or("", String::as_str);
        let scenario = node_with(&format!("driver_version = '{version}'"), [gpu]);
        let drop_in = DropIn::start(&scenario, &[("NODE_NAME", &first["Hostname"])], &[]);
        let names: BTreeSet<_> = real.0.iter().map(|sample| &sample.labels["__name__"]).collect();
        let ours = || {
            drop_in
                .page()
                .current("")
                .into_iter()
                .filter(|(labels, _)| names.contains(&labels["__name__"]))
        };
        assert!(expected.len() > 8, "{file}");
        becomes(|| six_decimals(ours()), expected);
    }
}

#[test]
fn each_counters_file_gives_its_own_names_types_and_help() {
    let Some(folder) = needs::data("data/counters") else { return };
    let files: Vec<_> =
        std::fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    assert_eq!(files.len(), 5);
    for file in files {
        let text = std::fs::read_to_string(&file).unwrap();
        let rows = text.lines().filter(|line| !line.starts_with('#') && !line.trim().is_empty());
        let rows: Vec<Vec<_>> = rows.map(|row| row.split(',').map(str::trim).collect()).collect();
        let card = a100(3).with("link_kib_per_second", 0);
        let drop_in = DropIn::start(
            &node([card.clone()]),
            &[("DCGM_EXPORTER_COLLECTORS", file.to_str().unwrap())],
            &[],
        );
        becomes(|| drop_in.page().sum("gpu_source_up"), 2.0);
        becomes(|| drop_in.page().current("gpu_info").len(), 1);
        drop_in.gpupipe.process.write(FILE, &node([card.with("xids", "[31]")]));

        let metrics = || rows.iter().filter(|row| row[1] != "label");
        let served = || {
            drop_in
                .page()
                .0
                .into_iter()
                .filter(|sample| !sample.labels["__name__"].starts_with("gpu_"))
        };
        let names =
            || served().map(|sample| sample.labels["__name__"].clone()).collect::<BTreeSet<_>>();
        becomes(names, metrics().map(|row| row[0].to_owned()).collect::<BTreeSet<_>>());
        let page = drop_in.gpupipe.page();
        for name in names() {
            let row = metrics().find(|row| row[0] == name).unwrap();
            assert_contains(
                &page,
                &[&format!("# HELP {name} {}\n# TYPE {name} {}\n", row[2], row[1])],
            );
        }
        for label in rows.iter().filter(|row| row[1] == "label") {
            assert!(served().all(|sample| sample.labels[label[0]] == "580.105.08"));
        }
        let busy =
            served().find(|s| s.labels["__name__"].to_uppercase().contains("GPU_UTIL")).unwrap();
        assert_eq!(
            busy.value,
            if busy.labels["__name__"].ends_with("_RATIO") { 0.3 } else { 30.0 }
        );
    }
}

#[test]
fn a_field_that_does_not_exist_is_shown_with_its_line_and_the_real_one() {
    let mut check = Command::new(GPUPIPE);
    let files = [
        ("c.csv", "# Ours\nDCGM_FI_DEV_SM_UTIL, gauge, From a guide\n"),
        ("c.toml", &std::fs::read_to_string(CONFIG).unwrap()),
    ];
    let mut check = Process::start(
        check.args(["check", "-c", "c.toml"]).env("DCGM_EXPORTER_COLLECTORS", "c.csv"),
        &files,
    );
    assert_eq!(check.exit_code(), Some(2));
    assert_contains(
        &check.log(),
        &["c.csv:2: DCGM has no field `DCGM_FI_DEV_SM_UTIL`", "`DCGM_FI_PROF_SM_ACTIVE`"],
    );
}

#[test]
fn it_has_the_computed_series_the_health_route_and_the_variables() {
    let counters = [
        "XID_ERRORS_COUNT",
        "XID_ERRORS_TOTAL",
        "CLOCK_EVENTS_COUNT",
        "GPU_HEALTH_STATUS",
        "P2P_STATUS",
    ];
    let counters = counters.map(|name| format!("DCGM_EXP_{name}, gauge, x\n")).concat();
    let variables = [
        ("DCGM_EXPORTER_COLLECTORS", "c.csv"),
        ("DCGM_REMOTE_HOSTENGINE_INFO", "engine:5555"),
        ("DCGM_EXPORTER_NO_HOSTNAME", "true"),
        ("DCGM_EXPORTER_USE_OLD_NAMESPACE", "1"),
        ("DCGM_EXPORTER_REPLACE_BLANKS_IN_MODEL_NAME", "True"),
        ("DCGM_EXPORTER_XID_COUNT_WINDOW_SIZE", "600000"),
    ];
    let gpus = |first| {
        node([a100(0).with_text("name", "NVIDIA  A100").with_all(first), a100(1).without("links")])
    };
    let drop_in = DropIn::start(&gpus(""), &variables, &[("c.csv", &counters)]);
    becomes(
        || drop_in.page().current("DCGM_EXP_GPU_HEALTH_STATUS health_error_code=DCGM_FR_OK").len(),
        16,
    );
    becomes(|| drop_in.page().current("DCGM_EXP_XID_ERRORS_COUNT").len(), 2);
    drop_in.gpupipe.process.write(FILE, &gpus("xids=[13,13] incidents=[[16,20,4]]"));
    let card = "UUID=GPU-0 device=nvidia0 gpu=0 modelName=NVIDIA-A100 pci_bus_id=00000000:10:00.0"
        .replace("UUID", "uuid");
    let expected = crate::support::agent::table(
        &card,
        "DCGM_EXP_XID_ERRORS_COUNT xid=13 window_size_in_ms=600000 2
         DCGM_EXP_XID_ERRORS_TOTAL xid=13 severity=warning 2
         DCGM_EXP_GPU_HEALTH_STATUS health_watch=MEM health_error_code=DCGM_FR_VOLATILE_DBE_DETECTED 20
         DCGM_EXP_P2P_STATUS peer_gpu=1 link_status=NotSupported 5",
    );
    becomes(
        || {
            drop_in
                .page()
                .current("")
                .into_iter()
                .filter(|(labels, _)| expected.contains_key(labels))
                .collect::<BTreeMap<_, _>>()
        },
        expected.clone(),
    );
    assert!(
        drop_in
            .page()
            .sum("DCGM_EXP_CLOCK_EVENTS_COUNT clock_event=power_cap window_size_in_ms=300000")
            > 0.0
    );
    assert_eq!(
        get(&drop_in.gpupipe.process.logged("serving ").replace("metrics", "health")),
        (200, "OK\n".into())
    );
    assert_contains(&drop_in.gpupipe.process.log(), &["dcgmConnect \"engine:5555\""]);
    drop_in.gpupipe.assert_drained();
}

#[test]
fn every_query_of_nvidias_dashboard_has_data_in_a_real_prometheus() {
    let Some(dashboard) = needs::data("data/grafana/dcgm-exporter-dashboard.json") else { return };
    let drop_in = DropIn::start(&node([a100(1), nvidia::h100(2)]), &[], &[]);
    let target = drop_in.gpupipe.process.logged("serving http://").replace("/metrics", "");
    let scrape = format!(
        "scrape_configs: [{{job_name: gpus, scrape_interval: 1s, static_configs: [{{targets: ['{target}']}}]}}]"
    );
    let Some(prometheus) = Prometheus::start(&scrape) else { return };

    let dashboard: serde_json::Value =
        serde_json::from_str(&std::fs::read_to_string(dashboard).unwrap()).unwrap();
    let list = |value: &serde_json::Value| value.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let queries: Vec<_> = targets
        .map(|t| t["expr"].as_str().unwrap().replace("$instance", &target).replace("$gpu", "0|1"))
        .collect();
    let expected = [
        &[41.0, 42.0][..],
        &[41.5],
        &[150.125, 200.125],
        &[350.25],
        &[1.98e9; 2],
        &[10.0, 20.0],
        &[8192.0, 16384.0],
        &[0.54; 2],
    ];
    assert_eq!(queries.len(), expected.len());
    for (query, expected) in queries.iter().zip(expected) {
        becomes(|| prometheus.values(query), expected);
    }
    for variable in list(&dashboard["templating"]["list"]) {
        if let Some(rest) =
            variable["query"].as_str().and_then(|query| query.strip_prefix("label_values("))
        {
            let (metric, label) = rest.trim_end_matches(')').split_once(", ").unwrap();
            eventually(|| {
                let found = prometheus.query(metric);
                if found.keys().any(|labels| labels.contains_key(label)) {
                    Ok(())
                } else {
                    Err(label)
                }
            });
        }
    }
}
