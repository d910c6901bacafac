//! Tests of the `dcgm` receiver on the NVIDIA test library, alone and together with `nvml`.

use crate::nvml::expected_of_h100;
use crate::support::agent::{Agent, table};
use crate::support::nvidia::{
    FILE, a100, dcgm, h100, library_without, mig, node, node_with, nvml, receiver,
};
use crate::support::process::Gpupipe;
use crate::support::sample::Labels;
use crate::support::{assert_contains, becomes};

/// The keys of a `dcgm` receiver that connects to a host engine, which the test library simulates.
fn remote() -> String {
    dcgm() + "host = 'engine:5555'\n"
}

fn expected_with_health() -> std::collections::BTreeMap<Labels, f64> {
    let watches = ["pcie", "nvlink", "mem", "inforom", "thermal", "power", "driver", "all"];
    let health = watches.map(|watch| format!("gpu_health_status watch={watch} 0\n")).concat();
    table("node=n1 gpu=3 gpu_uuid=GPU-3 model=H100", &health)
        .into_iter()
        .chain(expected_of_h100())
        .collect()
}

#[test]
fn it_reads_what_nvml_does_and_the_health_watches() {
    let agent = Agent::start(&[&dcgm()], &node((0..4).map(h100)));
    becomes(|| agent.current("gpu=3"), expected_with_health());
    agent.change(&node((0..4).map(|n| {
        h100(n).with_all(
            "links=18 link_kib_per_second=1e6 incidents=[[16,10,85],[16,20,80],[1024,10,9999]]",
        )
    })));
    agent.shows("gpu_health_status gpu=3 watch=mem", "error", &["row_remap_failure 2"]);
    agent.shows("gpu_health_status gpu=3 watch=all", "error", &["9999 1"]);
    agent.shows("gpu_link_bytes_per_second gpu=3", "", &["36864000000"]);
    agent.gpupipe.assert_drained();
}

#[test]
fn beside_nvml_each_series_goes_out_once() {
    let slow = dcgm().replace("200ms", "300ms");
    let gpus = |last| node([h100(0), h100(1), a100(2), last]);
    let agent = Agent::start(&[&nvml(), &slow], &gpus(h100(3)));
    becomes(|| agent.current("gpu=3"), expected_with_health());
    agent.shows("gpu_sm_active_ratio gpu=2", "", &["0.82"]);
    agent.shows("gpu_profiling_up gpu=2", "reason", &["1"]);

    // NVML reports memory in bytes and DCGM in whole MiB. NVML's value is sent until NVML fails.
    agent.change(&gpus(h100(3).with("memory_used_bytes", 1_048_577)));
    agent.shows("gpu_memory_used_bytes gpu=3", "", &["1048577"]);
    agent.backend.clear();
    agent.wait_for_more_points("gpu_health_status gpu=3 watch=all", 3);
    assert_eq!(agent.history("gpu_memory_used_bytes gpu=3"), "1048577");
    agent.change(&format!("error = 9\n{}", gpus(h100(3).with("memory_used_bytes", 1_048_577))));
    agent.shows("gpu_source_up", "source", &["dcgm 1", "nvml 0"]);
    becomes(|| agent.history("gpu_memory_used_bytes gpu=3"), "1048577 1048576");
    assert_eq!(agent.history("gpu_up"), "1");
    agent.assert_in_order();
}

#[test]
fn dcgm_does_not_overrule_a_gpu_that_needs_a_reset() {
    let agent =
        Agent::start(&[&nvml(), &dcgm()], &node([h100(0).with("milliwatts", "{ error = 16 }")]));
    agent.wait_for_more_points("gpu_health_status watch=all", 2);
    agent.shows("gpu_up", "", &["0"]);
}

#[test]
fn an_engine_that_goes_blank_is_down_and_restarted_and_one_blank_gpu_is_lost() {
    let gpus = |keys, first| node_with(keys, [a100(0).with_all(first), a100(1)]);
    let agent = Agent::start(&[&dcgm()], &gpus("", ""));
    agent.shows("gpu_up", "gpu", &["0 1", "1 1"]);
    agent.change(&gpus("dcgm.blank = true", ""));
    agent.shows("gpu_source_up", "", &["0"]);
    becomes(|| agent.gpupipe.process.log().matches("dcgmStartEmbedded").count() > 2, true);
    assert!(!agent.history("gpu_up").contains('0'));
    agent.change(&gpus("", "error=999"));
    agent.shows("gpu_up", "gpu", &["0 0", "1 1"]);
    agent.shows("gpu_source_up", "", &["1"]);
}

#[test]
fn receivers_that_merge_must_share_all_their_pipelines() {
    let mut check = Gpupipe::start(
        "[receivers.nvml]\n[receivers.dcgm]\n[exporters.file]\n\
         [pipelines.a]\nreceivers = ['nvml', 'dcgm']\nexporters = ['file']\n\
         [pipelines.b]\nreceivers = ['dcgm']\nexporters = ['file']",
        &[],
    );
    assert_eq!(check.exit_code(), Some(2));
    assert_contains(&check.log(), &["config.toml:10:13", "list `nvml` here too"]);
}

#[test]
fn blanks_give_no_series() {
    let odd = a100(0)
        .without("memory_celsius fan_percent")
        .with_all("pcie_replays=2147483634 millijoules=2147483700");
    let odd = odd
        .with("milliwatts", "{ error = 4 }")
        .with("serial", "{ error = 4 }")
        .with("celsius", "{ error = 999 }");
    let agent = Agent::start(&[&dcgm()], &node([odd, a100(1).with("profiling", false)]));
    agent.shows("gpu_energy_joules_total gpu=0", "", &["2147483.7"]);
    agent.shows("gpu_profiling_up", "gpu reason", &["0 1", "1 unsupported 0"]);
    agent.shows("gpu_info gpu=0", "serial", &["1"]);
    for name in [
        "memory_temperature_celsius",
        "fan_speed_ratio",
        "pcie_replays_total",
        "power_watts",
        "temperature_celsius",
    ] {
        assert_eq!(agent.history(&format!("gpu_{name} gpu=0")), "", "{name}");
    }
    assert_eq!(agent.history("gpu_up"), "1");
    assert!(agent.gpupipe.self_metric("gpupipe_readings_missing_total reason=no_permission") > 0.0);
}

#[test]
fn dcgm_3_works_without_its_newer_fields_and_calls() {
    let folder = tempfile::tempdir().unwrap();
    let library = library_without(&["dcgmGetValuesSince_v2"], folder.path());
    let old = |gpu| node_with("dcgm = { old = true, passes = 9 }", [gpu]);
    let agent = Agent::start(
        &[&receiver("dcgm", &library)],
        &old(a100(0).with("incidents", "[[1, 10, 3]]")),
    );
    agent.shows("gpu_health_status watch=pcie", "error", &["pci_replay_rate 1"]);
    agent.shows(
        "gpu_link_errors_total",
        "type",
        &["data_crc 32", "flit_crc 31", "recovery 34", "replay 33"],
    );
    agent.shows("gpu_tensor_active_ratio", "", &["0.54"]);
    assert_eq!(agent.history("gpu_fp64_active_ratio"), "");
    agent.change(&old(a100(0).with("xids", "[48]")));
    becomes(|| agent.history("gpu_xid_errors_total xid=48"), "0 1");
}

#[test]
fn mig_instances_are_followed_across_repartitioning() {
    let layout = |instances: &[_]| node([a100(0), a100(1).partitioned(instances)]);
    let agent = Agent::start(&[&dcgm()], &layout(&[mig(7, "1g.5gb"), mig(5, "2g.10gb")]));
    let keys = "gpu_instance mig_profile";
    agent.shows("gpu_sm_active_ratio gpu=1", keys, &["5 2g.10gb 0.05", "7 1g.5gb 0.07"]);
    agent.change(&layout(&[mig(7, "3g.20gb")]));
    agent.shows("gpu_sm_active_ratio gpu=1", keys, &["7 3g.20gb 0.07"]);
    agent.shows("gpu_memory_used_bytes gpu=1", keys, &["7 3g.20gb 7516192768"]);
    agent.shows("gpu_power_watts gpu=1", keys, &["150.125"]);
}

#[test]
fn a_host_engine_that_restarts_or_goes_is_followed() {
    let engine = |keys: &str, watts: u32| {
        node_with(&format!("dcgm = {{ {keys} }}"), [a100(0).with("milliwatts", watts * 1000)])
    };
    let agent = Agent::start(&[&remote()], &engine("down = true", 1));
    agent.gpupipe.process.logged("cannot reach nv-hostengine at engine:5555. Start it");
    agent.change(&engine("", 1));
    agent.shows("gpu_power_watts", "", &["1"]);
    agent.change(&engine("restarts = 1", 2));
    agent.shows("gpu_power_watts", "", &["2"]);
    agent.shows("gpu_sm_active_ratio", "", &["0.82"]);
    agent.change(&engine("down = true", 2));
    agent.shows("gpu_source_up", "", &["0"]);
    agent.shows("gpu_power_watts", "", &[]);
    assert!(!agent.history("gpu_up").contains('0'));
    assert_contains(
        &agent.gpupipe.process.log(),
        &["dcgmConnect \"engine:5555\" persist=0 unix=0"],
    );
}

#[test]
fn values_whose_timestamps_stop_are_withdrawn_and_never_repeated() {
    let gpus = |keys, first| node_with(keys, [a100(0).with_all(first), a100(1)]);
    let agent = Agent::start(&[&(dcgm() + "host = '/run/engine.sock'")], &gpus("", ""));
    agent.shows("gpu_up", "gpu", &["0 1", "1 1"]);
    agent.change(&gpus("", "frozen=true celsius=99"));
    agent.shows("gpu_up", "gpu", &["0 0", "1 1"]);
    let samples = agent.backend.samples();
    assert!(
        samples.select("gpu_temperature_celsius").filter(|sample| sample.value == 99.0).count()
            <= 2
    );

    agent.change(&gpus("dcgm.frozen = true", "frozen=true"));
    agent.shows("gpu_source_up", "", &["0"]);
    agent.shows("gpu_power_watts", "", &[]);
    becomes(|| agent.gpupipe.process.log().matches("unix=1").count() > 2, true);
    agent.change(&gpus("", ""));
    agent.shows("gpu_up", "gpu", &["0 1", "1 1"]);
    becomes(|| agent.history("gpu_source_up"), "1 0 1");
}

#[test]
fn a_call_that_hangs_for_one_gpu_holds_up_no_other() {
    let agent = Agent::start(&[&(dcgm() + "timeout = '1s'")], &node([a100(0), a100(1)]));
    agent.shows("gpu_up", "gpu", &["0 1", "1 1"]);
    agent.change(&node([a100(0).with("hang", true), a100(1)]));
    agent.shows("gpu_up", "gpu", &["0 0", "1 1"]);
    agent.wait_for_more_points("gpu_sm_active_ratio gpu=1", 3);
}

#[test]
fn while_another_profiler_has_the_counters_the_rest_goes_on_and_they_come_back() {
    let taken = node_with("dcgm.profiler = true", [a100(0)]);
    let agent = Agent::start(&[&dcgm()], &taken);
    // Let another program take the GPU's profiling counters twice: first before gpupipe starts, and
    // then while gpupipe is reading them.
    for _ in 0..2 {
        agent.change(&taken);
        agent.shows("gpu_profiling_up", "reason", &["in_use 0"]);
        agent.shows("gpu_sm_active_ratio", "", &[]);
        agent.wait_for_more_points("gpu_power_watts", 2);
        agent.change(&node([a100(0)]));
        agent.shows("gpu_profiling_up", "reason", &["1"]);
    }
    assert_eq!(agent.history("gpu_sm_active_ratio"), "0.82 stale 0.82");
    assert_eq!(agent.history("gpu_power_watts"), "100.125");
}

#[test]
fn profiling_that_reads_zero_while_kernels_run_is_watched_again() {
    let agent =
        Agent::start(&[&dcgm()], &node([a100(9).with_all("engine_percent=0 sm_percent=0")]));
    agent.shows("gpu_profiling_up", "reason", &["silent 0"]);
    becomes(
        || agent.gpupipe.process.log().matches("dcgmWatchFields for profiling").count() > 2,
        true,
    );
    assert_eq!(
        agent.history("gpu_sm_active_ratio") + &agent.history("gpu_tensor_active_ratio"),
        ""
    );
    assert_eq!(agent.history("gpu_profiling_up reason=silent"), "0");
}

#[test]
fn a_counters_file_chooses_the_fields_and_those_outside_the_catalogue_pass() {
    let counters = "\u{feff}DCGM_FI_DEV_FB_USED_BYTES, gauge, x\r\nDCGM_FI_DEV_PCIE_LINK_GEN, gauge, x\r\n\
                    DCGM_FI_DEV_BAR1_USED_BYTES, gauge, too new\r\nDCGM_FI_DEV_MINOR_NUMBER, label, x\r\n\
                    DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT, gauge, x";
    let scenario = node([a100(1).with_all("pcie_generation=4 minor_number=6")]);
    let agent = Agent::start_with(
        &[&(dcgm() + "counters = 'c.csv'")],
        &[(FILE, &scenario), ("c.csv", counters)],
    );
    agent.shows("gpu_info", "DCGM_FI_DEV_MINOR_NUMBER", &["6 1"]);
    let mut readings = agent.current("gpu=0");
    readings
        .retain(|labels, _| !["gpu_info", "gpu_xid_errors_total"].contains(&&*labels["__name__"]));
    let expected = "gpu_up 1\ngpu_memory_used_bytes 8589934592\nDCGM_FI_DEV_PCIE_LINK_GEN 4";
    assert_eq!(readings, table("node=n1 gpu=0 gpu_uuid=GPU-1 model=A100", expected));
    assert_contains(
        &agent.gpupipe.process.log(),
        &["too old for the fields [1601]", "_CURRENT is not a field of a GPU"],
    );
}
