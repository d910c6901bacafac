//! Tests of `nvml` and `dcgm` on scenarios built from what `nvidia-smi -q` printed on real cards
//! under load.

use std::collections::BTreeMap;

use crate::nvml::assert_pynvml_agrees;
use crate::support::agent::Agent;
use crate::support::needs;
use crate::support::nvidia::{Gpu, dcgm, node_with, nvml};

const MIB: f64 = 1_048_576.0;

/// Parses a capture's `nvidia-smi -q` section into paths and values, such as `Clocks/SM` and `1980
/// MHz`. Values of "N/A" are left out.
fn query(capture: &str) -> Vec<(String, &str)> {
    let section =
        capture.split("# load :: query (-q)").nth(1).unwrap().split("# load ::").next().unwrap();
    let mut headings = Vec::new();
    let mut lines = Vec::new();
    for line in section.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#')) {
        let depth = line.len() - line.trim_start().len();
        let (name, value) = line.split_once(" : ").unwrap_or((line, ""));
        headings.retain(|&(above, _)| above < depth);
        headings.push((depth, name.trim()));
        // The outermost heading only names the GPU.
        let below_gpu = if depth > 0 { &headings[1..] } else { &headings[..] };
        let path: Vec<_> = below_gpu.iter().map(|(_, name)| *name).collect();
        if !["", "N/A"].contains(&value.trim()) {
            lines.push((path.join("/"), value.trim()));
        }
    }
    lines
}

/// Maps a path in `nvidia-smi -q` to a scenario key, with the factor that converts to the
/// scenario's unit. A factor of 0 marks a text value.
const KEYS: [(&str, &str, f64); 30] = [
    ("Product Name", "name", 0.0),
    ("GPU UUID", "uuid", 0.0),
    ("Serial Number", "serial", 0.0),
    ("VBIOS Version", "vbios", 0.0),
    ("PCI/Bus Id", "pci_bus_id", 0.0),
    ("PCI/Replays Since Reset", "pcie_replays", 1.0),
    ("PCI/Tx Throughput", "pcie_tx_kib", 1.0),
    ("Fan Speed", "fan_percent", 1.0),
    ("Performance State", "performance_state", 1.0),
    ("Clocks Event Reasons Counters/SW Power Capping", "power_violation_ns", 1e3),
    ("FB Memory Usage/Total", "memory_total_bytes", MIB),
    ("FB Memory Usage/Reserved", "memory_reserved_bytes", MIB),
    ("FB Memory Usage/Used", "memory_used_bytes", MIB),
    ("FB Memory Usage/Free", "memory_free_bytes", MIB),
    ("Utilization/GPU", "gpu_percent", 1.0),
    ("Utilization/Memory", "memory_percent", 1.0),
    ("Utilization/Encoder", "encoder_percent", 1.0),
    ("Utilization/Decoder", "decoder_percent", 1.0),
    ("ECC Errors/Volatile/DRAM Correctable", "ecc_corrected", 1.0),
    ("ECC Errors/Volatile/DRAM Uncorrectable", "ecc_uncorrected", 1.0),
    ("Remapped Rows/Correctable Error", "remapped_correctable", 1.0),
    ("Temperature/GPU Current Temp", "celsius", 1.0),
    ("Temperature/Memory Current Temp", "memory_celsius", 1.0),
    ("GPU Power Readings/Average Power Draw", "milliwatts", 1e3),
    ("GPU Power Readings/Instantaneous Power Draw", "instant_milliwatts", 1e3),
    ("GPU Power Readings/Current Power Limit", "enforced_limit_milliwatts", 1e3),
    ("Clocks/SM", "sm_megahertz", 1.0),
    ("Clocks/Memory", "memory_megahertz", 1.0),
    ("GPU Instance ID", "id", 1.0),
    ("Compute Instance ID", "compute_id", 1.0),
];

fn number(text: &str) -> f64 {
    text.trim_start_matches('P').split(' ').next().unwrap().parse().expect(text)
}

/// Builds a scenario for the NVIDIA test library from a capture.
fn scenario(capture: &str) -> String {
    let lines = query(capture);
    let mut gpu = Gpu::default();
    let mut instances = Vec::new();
    // Processes by GPU instance id. The id is empty for a card without MIG.
    let mut processes = BTreeMap::<_, Vec<String>>::new();
    let mut instance_id = "";
    let mut pid = "";
    let mut listed = capture.lines().filter_map(|line| line.strip_prefix("  MIG "));
    for (path, value) in &lines {
        match path.as_str() {
            "MIG Device/Index" => {
                let words: Vec<_> =
                    listed.next().unwrap().split([' ', ')']).filter(|w| !w.is_empty()).collect();
                let name = format!("NVIDIA H100 80GB HBM3 MIG {}", words[0]);
                instances.push(Gpu::default().with_text("name", name).with_text("uuid", words[4]));
            }
            "Processes/GPU instance ID" => instance_id = value,
            path if path.ends_with("/Process ID") => pid = value,
            path if path.ends_with("/Used GPU Memory") => {
                let process = format!("{{ pid = {pid}, used_bytes = {} }}", number(value) * MIB);
                processes.entry(instance_id).or_default().push(process);
            }
            _ => {}
        }
        let (device, path) = match path.strip_prefix("MIG Device/") {
            Some(path) => (instances.last_mut().unwrap(), path.trim_start_matches("Shared ")),
            None => (&mut gpu, path.as_str()),
        };
        for &(_, key, scale) in KEYS.iter().filter(|(known, ..)| *known == path) {
            let value = if scale > 0.0 {
                (number(value) * scale).round().to_string()
            } else {
                format!("'{value}'")
            };
            device.0.insert(key.into(), value);
        }
    }
    // The captures have zeros in place of the card's UUID, which gpupipe would replace.
    gpu = gpu.with_text("uuid", "GPU-12345678-0000-4000-8000-000000000000");
    let running = |device: Gpu| {
        let entries = processes
            .get(device.0.get("id").map_or("", String::as_str))
            .cloned()
            .unwrap_or_default();
        device.with("processes", format!("[{}]", entries.join(", ")))
    };
    let instances: Vec<_> = instances.into_iter().map(running).collect();
    let gpu = if instances.is_empty() { running(gpu) } else { gpu.partitioned(&instances) };
    let version = lines.iter().find(|(path, _)| path == "Driver Version").unwrap().1;
    node_with(&format!("driver_version = '{version}'"), [gpu])
}

/// What a test expects of a capture: pairs of a selector and the series that it must match. Each
/// series is written as its `gpu_instance`, `mig_profile` and `pid` labels, and then its value.
type Expected<'a> = &'a [(&'a str, &'a [&'a str])];

fn check(file: &str, expected: Expected<'_>) {
    let Some(path) = needs::data(&format!("data/nvidia-smi/{file}")) else { return };
    let scenario = scenario(&std::fs::read_to_string(path).unwrap());
    let nvml = Agent::start(&[&(nvml() + "processes = true")], &scenario);
    let dcgm = Agent::start(&[&dcgm()], &scenario);
    for agent in [&nvml, &dcgm] {
        agent.shows("gpu_up", "", &["1"]);
    }
    for (selector, series) in expected {
        nvml.shows(selector, "gpu_instance mig_profile pid", series);
        if !selector.starts_with("gpu_process") {
            dcgm.shows(selector, "gpu_instance mig_profile", series);
        }
    }
    assert!(assert_pynvml_agrees(&nvml, &scenario).is_none_or(|readings| readings > 18));
}

#[test]
fn an_h100() {
    check(
        "h100-80gb-hbm3-r590.48.01.txt",
        &[
            ("gpu_kernel_active_ratio", &["1"]),
            ("gpu_power_limit_watts", &["700"]),
            ("gpu_memory_used_bytes", &["20780679168"]),
            (
                "gpu_process_memory_bytes",
                &["11327 2690646016", "11328 1616904192", "11345 16452157440"],
            ),
            ("gpu_fan_speed_ratio", &[]),
        ],
    );
}

#[test]
fn an_h100_with_mig() {
    check(
        "h100-mig-r590.48.01.txt",
        &[
            ("gpu_power_watts", &["432.21"]),
            ("gpu_pcie_replays_total", &["9"]),
            (
                "gpu_memory_used_bytes",
                &[
                    "10 1g.10gb 9437184",
                    "2 3g.40gb 11629756416",
                    "3 2g.20gb 17825792",
                    "9 1g.10gb 9437184",
                ],
            ),
            ("gpu_process_memory_bytes pid=21198", &["2 3g.40gb 21198 7847542784"]),
            ("gpu_kernel_active_ratio", &[]),
            ("gpu_remapped_rows_total", &[]),
        ],
    );
}

#[test]
fn an_l40s() {
    check(
        "l40s-r595.80.txt",
        &[
            ("gpu_sm_clock_hertz", &["2520000000"]),
            ("gpu_throttle_seconds_total", &["204.642816"]),
            ("gpu_memory_temperature_celsius", &[]),
        ],
    );
}

#[test]
fn a_consumer_card() {
    check(
        "geforce-rtx-4080-super-r595.71.05.txt",
        &[
            ("gpu_fan_speed_ratio", &["0"]),
            ("gpu_performance_state", &["2"]),
            ("gpu_ecc_errors_total", &[]),
        ],
    );
}
