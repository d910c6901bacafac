//! Tests `gpupipe doctor`, and `gpupipe run` with no config.

use std::process::Command;

use crate::support::nvidia::{self, FILE, KERNEL_LOG, a100, h100, mig, node, node_with};
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::sample::parse_page;
use crate::support::{assert_contains, becomes, needs};

const NVML: &str = "libnvidia-ml.so.1";
const DCGM: &str = "libdcgm.so.4";

/// Runs `gpupipe doctor`. Returns its exit code, and its report with single spaces between words.
fn doctor(scenario: &str, has_dcgm: bool) -> (Option<i32>, String) {
    let library = nvidia::library();
    let mut command = Command::new(GPUPIPE);
    command.args([
        "doctor",
        "--kernel-log",
        KERNEL_LOG,
        "--sysfs",
        ".",
        "--kubelet-socket",
        "none",
    ]);
    command.arg("--nvml-library").arg(&library).arg("--dcgm-library");
    command.arg(if has_dcgm { &*library } else { "./none.so".as_ref() }).env("GPU_SCENARIO", FILE);
    let mut doctor = Process::start(&mut command, &[(FILE, scenario), (KERNEL_LOG, "")]);
    let status = doctor.exit_code();
    assert!(!doctor.log().contains("for profiling"));
    (status, doctor.read("stdout").split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Scenario keys that clear the memory faults which the test cards have by default.
const HEALTHY: &str = "ecc_uncorrected=0 remap_pending=0";

#[test]
fn doctor_names_each_gap_and_its_fix() {
    let partitioned = h100(1).partitioned(&[mig(2, "3g.40gb")]).with("events_error", 4);
    let scenario = node(
        [
            h100(3).with("clock_events", 72),
            partitioned,
            a100(2).with("milliwatts", "{ error = 4 }"),
        ]
        .map(|gpu| gpu.with_all(HEALTHY)),
    );
    let (status, report) = doctor(&scenario, false);
    assert_eq!(status, Some(0));
    assert_contains(
        &report,
        &[
            "ok NVIDIA driver 580.105.08",
            "ok GPU 0 H100 GPU-3 30% busy, 82% of SMs, 24576 MiB used, 250 W, 43 °C",
            "gap GPU 0 heat or its power supply",
            "MIG 3g.40gb",
            "ok GPM SM, tensor and memory activity on GPU 0, 1",
            "gap DCGM cannot load ./none.so",
            "Install NVIDIA's datacenter-gpu-manager",
            "gap XID events none from NVML on GPU 1",
            "ok kernel log",
            "gap permissions some figures are denied on GPU 2 Run as root",
            "- AMD",
            "- kubelet no socket",
        ],
    );
    assert_contains(&doctor(&scenario, true).1, &["ok DCGM nv-hostengine at 127.0.0.1:5555 has 3"]);
}

#[test]
fn doctor_fails_on_a_sick_gpu_or_none() {
    let healthy = || h100(0).with_all(HEALTHY);
    for (scenario, finding) in [
        (
            "error = 18".into(),
            "FAIL NVIDIA the NVIDIA library and kernel module are of different versions",
        ),
        (
            node([healthy(), h100(1).with("error", 15)]),
            "FAIL GPU 1 is down: it has fallen off the bus",
        ),
        (
            node([healthy(), h100(1).with("hang", true)]),
            "FAIL GPU 1 is down: a call into the driver",
        ),
        (
            node([healthy().with("remap_failure", 1)]),
            "FAIL GPU 0 a memory row could not be remapped",
        ),
    ] {
        let (status, report) = doctor(&scenario, false);
        assert_eq!(status, Some(1));
        assert_contains(&report, &[finding]);
    }
}

/// Starts `gpupipe run` with no config, and with `libraries` in the loader's path.
fn run(libraries: &tempfile::TempDir, scenario: &str) -> Process {
    let mut command = Command::new(GPUPIPE);
    command.arg("run").env("LD_LIBRARY_PATH", libraries.path()).env("GPU_SCENARIO", FILE);
    command.envs([("GPUPIPE_ADMIN", "127.0.0.1:0"), ("GPUPIPE_LISTEN", "127.0.0.1:0")]);
    Process::start(&mut command, &[(FILE, scenario)])
}

#[test]
fn with_no_config_it_serves_the_gpus_and_takes_dcgm_only_where_needed() {
    let libraries = nvidia::installed_as(&[NVML, DCGM]);
    for (scenario, sources, call) in [
        (node([h100(0)]), 1.0, "nvmlInit"),
        (node([a100(0)]), 2.0, "dcgmWatchFields"),
        (node_with("dcgm.down = true", [a100(0)]), 2.0, "dcgmStartEmbedded"),
    ] {
        let gpupipe = Gpupipe::once_ready(run(&libraries, &scenario));
        becomes(|| parse_page(&gpupipe.page()).sum("gpu_power_watts gpu_uuid=GPU-0"), 100.125);
        becomes(|| parse_page(&gpupipe.page()).sum("gpu_source_up"), sources);
        gpupipe.process.logged(call);
    }
}

#[test]
fn with_no_config_and_no_gpu_it_points_to_the_demo() {
    if needs::no_module("amdgpu").is_none() {
        return;
    }
    let libraries = nvidia::installed_as(&[NVML]);
    let mut run = run(&libraries, "error = 9");
    assert_eq!(run.exit_code(), Some(1));
    assert_contains(&run.log(), &["found no GPU", "driver is not loaded", "`gpupipe demo`"]);
}
