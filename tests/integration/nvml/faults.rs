//! Tests the `nvml` receiver with missing readings, failing GPUs, and drivers that come and go.

use crate::support::agent::Agent;
use crate::support::nvidia::{h100, library_without, node, node_with, nvml, receiver};
use crate::support::{assert_contains, becomes, get, needs};

#[test]
fn a_missing_reading_is_absent_and_counted_and_never_zero() {
    let power = |n, value| h100(n).with("milliwatts", value);
    let gpus = [
        h100(0).without("milliwatts"),
        power(1, "{ error = 999 }"),
        power(2, "4294967295"),
        h100(3).with_all("sm_percent=nan tensor_percent=100.2 dram_percent=250"),
        power(4, "{ error = 4 }"),
    ];
    let agent = Agent::start(&[&nvml()], &node(gpus));
    becomes(|| agent.current("gpu_temperature_celsius").len(), 5);
    assert_eq!(agent.history("gpu_power_watts"), "250.125");
    assert_eq!(agent.history("gpu_up"), "1");
    let ratios = ["sm", "tensor", "dram"]
        .map(|part| agent.history(&format!("gpu_{part}_active_ratio gpu=3")));
    assert_eq!(ratios, ["", "1", ""]);
    for reason in ["unsupported", "failed", "out_of_range", "no_permission"] {
        assert!(
            agent.gpupipe.self_metric(&format!("gpupipe_readings_missing_total reason={reason}"))
                > 0.0
        );
    }
}

#[test]
fn an_old_library_costs_only_the_symbols_that_it_lacks() {
    let folder = tempfile::tempdir().unwrap();
    let lacking = [
        "nvmlGpmQueryDeviceSupport",
        "nvmlDeviceGetFieldValues",
        "nvmlDeviceGetMemoryInfo_v2",
        "nvmlDeviceGetCurrentClocksEventReasons",
        "nvmlDeviceGetMigMode",
        "nvmlEventSetCreate",
    ];
    let agent = Agent::start(
        &[&receiver("nvml", &library_without(&lacking, folder.path()))],
        &node([h100(0)]),
    );
    agent.shows("gpu_throttle_reasons", "", &["1028"]);
    agent.shows("gpu_memory_total_bytes", "", &["85520809984"]);
    assert_eq!(agent.history("gpu_up"), "1");
    for name in ["gpu_sm_active_ratio", "gpu_ecc_errors_total", "gpu_memory_reserved_bytes"] {
        assert_eq!(agent.history(name), "", "{name}");
    }
}

#[test]
fn a_gpu_that_falls_off_the_bus_is_down_and_its_readings_end() {
    let agent = Agent::start(&[&nvml()], &node([h100(0), h100(1), h100(2).with("error", 15)]));
    agent.shows("gpu_up", "gpu gpu_uuid", &["0 GPU-0 1", "1 GPU-1 1", "2 0"]);
    agent.change(&node([h100(0).with("error", 15), h100(1), h100(2)]));
    agent.shows("gpu_up", "gpu gpu_uuid", &["0 GPU-0 0", "1 GPU-1 1", "2 GPU-2 1"]);
    agent.change(&node([h100(0), h100(1), h100(2)]));
    becomes(|| agent.history("gpu_power_watts gpu=0"), "100.125 stale 100.125");
    assert_eq!(agent.history("gpu_up gpu=0"), "1 0 1");
    assert_eq!(agent.history("gpu_power_watts gpu=1"), "150.125");
    assert_contains(
        &agent.gpupipe.process.log(),
        &["GPU 0 is down: it has fallen off the bus", "GPU 0 is back"],
    );
}

#[test]
fn a_reloaded_driver_is_picked_up_and_a_gpu_that_it_no_longer_lists_stays_down() {
    let agent = Agent::start(&[&nvml()], &node((0..3).map(h100)));
    becomes(|| agent.current("gpu_up").len(), 3);
    agent.change(&node_with("driver_version = '590'", [h100(0), h100(2)]));
    let keys = "gpu_uuid gpu driver_version";
    agent.shows("gpu_up", keys, &["GPU-0 0 1", "GPU-1 1 0", "GPU-2 1 1"]);
    agent.shows("gpu_info", keys, &["GPU-0 0 590 1", "GPU-1 1 580.105.08 1", "GPU-2 1 590 1"]);
    agent.wait_for_more_points("gpu_up gpu_uuid=GPU-1", 2);

    // A new card at the missing card's PCI address ends the missing card's series.
    agent.change(&node_with(
        "driver_version = '591'",
        [h100(0), h100(1).with_text("uuid", "GPU-new"), h100(2)],
    ));
    agent.shows("gpu_up", keys, &["GPU-0 0 1", "GPU-2 2 1", "GPU-new 1 1"]);
    agent.assert_in_order();
}

#[test]
fn a_driver_that_comes_late_hangs_and_goes_is_followed() {
    let agent = Agent::start(&[&(nvml() + "timeout = '500ms'")], "error = 9");
    agent.gpupipe.process.logged("the NVIDIA driver is not loaded. Load it with");
    agent.shows("gpu_source_up", "", &["0"]);
    agent.change("hang = true");
    agent.gpupipe.process.logged("a call into the driver has not returned");
    agent.wait_for_more_points("gpu_source_up", 3);
    agent.change(&node([h100(0)]));
    agent.shows("gpu_up", "", &["1"]);
    agent.change("error = 9");
    agent.shows("gpu_up", "", &["0"]);
    becomes(|| agent.history("gpu_source_up"), "0 1 0");
    assert_eq!(agent.gpupipe.self_metric("gpupipe_driver_up"), 0.0);
}

#[test]
fn the_other_gpus_do_not_wait_for_one_that_hangs() {
    let agent =
        Agent::start(&[&(nvml() + "timeout = '1h'")], &node([h100(0).with("hang", true), h100(1)]));
    agent.wait_for_more_points("gpu_power_watts gpu=1", 5);
    assert_eq!(agent.history("gpu=0"), "");
}

#[test]
fn a_hang_repeats_no_old_value_piles_up_no_threads_and_does_not_block_shutdown() {
    let mut agent = Agent::start(&[&(nvml() + "timeout = '1s'")], &node([h100(0), h100(1)]));
    let hung = node([h100(0).with("hang", true), h100(1)]);
    agent.shows("gpu_up", "gpu", &["0 1", "1 1"]);
    agent.change(&hung);
    agent.shows("gpu_up", "gpu", &["0 0", "1 1"]);
    agent.wait_for_more_points("gpu_up gpu=0", 5);
    assert_eq!(agent.history("gpu_power_watts gpu=0"), "100.125 stale");
    assert_eq!(
        agent.gpupipe.process.threads().iter().filter(|name| name.starts_with("gpu-")).count(),
        3
    );

    agent.change(&node([h100(0).with("milliwatts", 7000), h100(1)]));
    becomes(|| agent.history("gpu_power_watts gpu=0"), "100.125 stale 7");
    agent.change(&hung);
    agent.shows("gpu_up", "gpu", &["0 0", "1 1"]);
    agent.gpupipe.process.signal("TERM");
    assert_eq!(agent.gpupipe.process.exit_code(), Some(0));
}

#[test]
fn profiling_that_reads_zero_while_kernels_run_is_withheld_and_flagged() {
    let zeros = "engine_percent=0 sm_percent=0 tensor_percent=0";
    let agent = Agent::start(&[&nvml()], &node([h100(0).with_all(zeros), h100(9).with_all(zeros)]));
    agent.shows("gpu_profiling_up", "gpu reason", &["0 1", "1 silent 0"]);
    assert_eq!(
        ["0", "1"].map(|gpu| agent.history(&format!("gpu_sm_active_ratio gpu={gpu}"))),
        ["0", ""]
    );
    agent.change(&node([h100(0), h100(9)]));
    agent.shows("gpu_profiling_up", "gpu reason", &["0 1", "1 1"]);
}

#[test]
fn with_no_library_it_says_what_to_do_and_goes_on() {
    let agent = Agent::start(&[&receiver("nvml", "./none.so".as_ref())], "");
    agent.gpupipe.process.logged("cannot load");
    assert_contains(
        &agent.gpupipe.process.log(),
        &["none.so", "Install the NVIDIA driver", "`gpupipe demo`"],
    );
    assert_eq!(get(&format!("{}/healthz", agent.gpupipe.admin)).0, 200);
}

#[test]
fn nvidias_real_library_with_no_driver_gives_the_right_message() {
    let Some(library) = needs::program("libnvidia-ml.so.1") else { return };
    if needs::no_module("nvidia").is_none() {
        return;
    }
    let agent = Agent::start(&[&receiver("nvml", &library)], "");
    agent.gpupipe.process.logged("the NVIDIA driver is not loaded");
}

#[test]
fn every_symbol_that_is_called_is_in_the_real_library() {
    let Some(list) = needs::data("data/nvml-symbols/r590.48.01.txt") else { return };
    let real = std::fs::read_to_string(list).unwrap();
    let words = include_str!("../../../receivers/src/nvml/library.rs")
        .split(|c: char| !c.is_alphanumeric() && c != '_');
    let called: Vec<_> = words
        .filter(|w| {
            w.starts_with("nvml")
                && !w.ends_with("_t")
                && w.chars().nth(4).is_some_and(char::is_uppercase)
        })
        .collect();
    assert!(called.len() > 40);
    for symbol in called.into_iter().filter(|&symbol| symbol != "nvmlReturn") {
        assert!(real.split_whitespace().any(|known| known == symbol), "{symbol}");
    }
}
