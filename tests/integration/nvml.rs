//! The `nvml` receiver, through `dlopen` and the test library.

use std::collections::BTreeMap;

use crate::support::backend::{Backend, relay};
use crate::support::nvml::{FILE, change, gpu, node, receiver};
use crate::support::process::Gpupipe;
use crate::support::sample::labels;
use crate::support::{assert_contains, becomes, get};

fn agent(scenario: &str) -> (Gpupipe, Backend) {
    let backend = Backend::start();
    (Gpupipe::run_with(&relay(&receiver(), &backend.remote_write()), &[(FILE, scenario)]), backend)
}

/// GPU `n`, with `key` set to `value`, or left out if that is empty.
fn gpu_with(n: u64, key: &str, value: &str) -> String {
    let others: String =
        gpu(n).split_inclusive('\n').filter(|line| !line.starts_with(key)).collect();
    if value.is_empty() { others } else { format!("{others}{key} = {value}\n") }
}

#[test]
fn every_reading_has_its_portable_name_and_base_unit() {
    let (agent, backend) = agent(&node((0..8).map(gpu)));
    let expected = [
        ("gpu_up", 1.0),
        ("gpu_info vendor=nvidia driver_version=580.105.08 pci_bus_id=00000000:13:00.0", 1.0),
        ("gpu_kernel_active_ratio", 0.3),
        ("gpu_memory_active_ratio", 0.07),
        ("gpu_memory_used_bytes", 25_769_803_776.0),
        ("gpu_memory_free_bytes", 59_269_709_824.0),
        ("gpu_memory_reserved_bytes", 481_296_384.0),
        ("gpu_memory_total_bytes", 85_520_809_984.0),
        ("gpu_power_watts", 250.125),
        ("gpu_energy_joules_total", 5_000_000_000.123),
        ("gpu_temperature_celsius", 43.0),
        ("gpu_memory_temperature_celsius", 53.0),
        ("gpu_sm_clock_hertz", 1.98e9),
        ("gpu_memory_clock_hertz", 2.619e9),
    ];
    let series = |name| labels(&format!("{name} node=n1 gpu=3 gpu_uuid=GPU-3 model=H100"));
    let expected = BTreeMap::from(expected.map(|(name, value)| (series(name), value)));
    becomes(|| backend.samples().current("gpu=3"), expected);
    assert_eq!(agent.own("gpupipe_active_series"), 8.0 * 14.0);
    agent.assert_ledger_balances();
}

#[test]
fn a_missing_reading_is_absent_and_counted_and_never_zero() {
    let (agent, backend) = agent(&node([
        gpu_with(0, "power_milliwatts", ""),
        gpu_with(1, "power_milliwatts", "{ error = 999 }"),
        gpu_with(2, "power_milliwatts", "4294967295"),
        gpu(3),
    ]));
    becomes(|| backend.samples().current("gpu_temperature_celsius").len(), 4);
    assert_eq!(backend.samples().history("gpu_power_watts"), "250.125");
    assert_eq!(backend.samples().history("gpu_up"), "1");
    for reason in ["unsupported", "failed", "out_of_range"] {
        assert!(agent.own(&format!("gpupipe_readings_missing_total reason={reason}")) > 0.0);
    }
}

#[test]
fn a_gpu_that_falls_off_the_bus_is_down_and_its_readings_end() {
    let (agent, backend) = agent(&node([gpu(0), gpu(1)]));
    let up = || backend.samples().history("gpu_up gpu_uuid=GPU-0");
    becomes(up, "1");
    change(&agent, &node([gpu_with(0, "error", "15"), gpu(1)]));
    becomes(up, "1 0");
    change(&agent, &node([gpu(0), gpu(1)]));
    becomes(up, "1 0 1");
    assert_eq!(backend.samples().history("gpu_power_watts gpu=0"), "100.125 stale 100.125");
    assert_eq!(backend.samples().history("gpu_power_watts gpu=1"), "150.125");
}

#[test]
fn a_driver_that_comes_and_goes_is_followed() {
    let (agent, backend) = agent("error = 9");
    agent.process.logged("the NVIDIA driver is not loaded. Load it with");
    let up = || backend.samples().history("gpu_up");
    change(&agent, &node([gpu(0)]));
    becomes(up, "1");
    change(&agent, "error = 9");
    becomes(up, "1 0");
    assert_eq!(agent.own("gpupipe_driver_up"), 0.0);
}

#[test]
fn a_hung_driver_neither_repeats_old_values_nor_blocks_shutdown() {
    let (mut agent, backend) = agent(&node([gpu(0)]));
    becomes(|| backend.samples().history("gpu_up"), "1");
    change(&agent, &node([gpu_with(0, "delay_ms", "600000")]));
    becomes(|| backend.samples().history("gpu_power_watts"), "100.125 stale");
    assert_eq!(backend.samples().history("gpu_up"), "1 0");
    agent.process.signal("TERM");
    assert_eq!(agent.process.exit_code(), Some(0));
}

#[test]
fn with_no_driver_it_says_what_to_do_and_goes_on() {
    let agent = Gpupipe::run(&relay(
        "type = 'nvml'\nlibrary = './none.so'",
        "[exporters.out]\ntype = 'file'",
    ));
    agent.process.logged("cannot load");
    assert_contains(
        &agent.process.log(),
        &["none.so", "Install the NVIDIA driver", "`gpupipe demo`"],
    );
    assert_eq!(get(&format!("{}/healthz", agent.admin)).0, 200);
}
