//! Tests the `nvml` receiver, which loads the fake NVIDIA library with `dlopen`.

mod faults;

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use crate::support::agent::{Agent, table};
use crate::support::nvidia::{self, FILE, a100, h100, mig, node, nvml};
use crate::support::process::Process;
use crate::support::sample::Labels;
use crate::support::{becomes, eventually, needs};

/// Every series that the receiver must report for the card `h100(3)`, with its value.
pub(crate) fn expected_of_h100() -> BTreeMap<Labels, f64> {
    let xids = [48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143];
    let xids =
        xids.map(|xid| format!("gpu_xid_errors_total xid={xid} severity=critical 0\n")).concat();
    table("node=n1 gpu=3 gpu_uuid=GPU-3 model=H100", &(xids + include_str!("h100.txt")))
}

/// Asserts that `agent` reports every reading that NVIDIA's Python bindings get from `scenario`.
/// Returns the number of readings compared, or `None` if the bindings are not installed.
#[track_caller]
pub(crate) fn assert_pynvml_agrees(agent: &Agent, scenario: &str) -> Option<usize> {
    let bindings = needs::program("pynvml.py")?;
    let libraries = nvidia::installed_as(&["libnvidia-ml.so.1"]);
    let mut python = Command::new("python3");
    python.args(["-B", "read.py"]).env("PYTHONPATH", bindings.parent()?);
    python.env("LD_LIBRARY_PATH", libraries.path()).env("GPU_SCENARIO", FILE);
    let mut python =
        Process::start(&mut python, &[("read.py", include_str!("read.py")), (FILE, scenario)]);
    assert_eq!(python.exit_code(), Some(0));
    let theirs = table("", &python.read("stdout"));
    eventually(|| {
        let ours = agent.current("");
        let differs = |(labels, value): &(&Labels, &f64)| {
            let same = ours
                .iter()
                .filter(|(found, _)| labels.iter().all(|(k, v)| found.get(k) == Some(v)));
            same.map(|(_, value)| value).ne([*value])
        };
        match theirs.iter().find(differs) {
            Some(reading) => Err(reading),
            None => Ok(Some(theirs.len())),
        }
    })
}

#[test]
fn every_reading_has_its_portable_name_and_base_unit() {
    let agent = Agent::start(&[&nvml()], &node((0..8).map(h100)));
    becomes(|| agent.current("gpu=3"), expected_of_h100());
    becomes(
        || agent.gpupipe.self_metric("gpupipe_active_series") as usize,
        8 * expected_of_h100().len() + 1,
    );
    agent.shows("gpu_source_up", "node source", &["n1 nvml 1"]);
    agent.gpupipe.assert_drained();
}

#[test]
fn cards_that_report_a_shared_or_zero_uuid_stay_separate_cards() {
    for reported in
        ["GPU-5b1c7a02-1111-4222-8333-0123456789ab", "GPU-00000000-0000-0000-0000-000000000000"]
    {
        let cards = (0..2).map(|index| h100(index).with_text("reported_uuid", reported));
        let agent = Agent::start(&[&nvml()], &node(cards));
        agent.shows("gpu_up", "gpu", &["0 1", "1 1"]);
        agent.shows("gpu_power_watts", "gpu", &["0 100.125", "1 150.125"]);

        // Both cards report the same UUID, and the card that answers first may be labelled with it
        // until the other card answers. So compare only the series that have not ended.
        agent.wait_for_more_points("gpu_power_watts gpu=1", 3);
        let live = agent.current("gpu_power_watts");
        let uuids: BTreeSet<_> = live.keys().map(|labels| &labels["gpu_uuid"]).collect();
        assert_eq!(live.len(), 2, "{live:?}");
        assert_eq!(uuids.len(), 2, "{live:?}");
        assert!(uuids.iter().all(|uuid| *uuid != reported), "{live:?}");
    }
}

#[test]
fn nvidias_own_bindings_read_the_same() {
    let busy = "[{ pid = 7, used_bytes = 4096 }, { pid = 8, used_bytes = 8192 }]";
    let instances = [mig(2, "3g.40gb").with("processes", busy), mig(9, "1g.10gb")];
    let scenario =
        node([h100(0).with("processes", busy), h100(1).partitioned(&instances), a100(2)]);
    let agent = Agent::start(&[&(nvml() + "processes = true")], &scenario);
    assert!(assert_pynvml_agrees(&agent, &scenario).is_none_or(|readings| readings > 140));
}

#[test]
fn link_traffic_is_a_rate_and_link_errors_a_sum_over_all_links() {
    let agent =
        Agent::start(&[&nvml()], &node([h100(0).with_all("links=18 link_kib_per_second=1e6")]));
    for (name, links) in
        [("gpu_link_bytes_per_second", 18.0), ("gpu_link_port_bytes_per_second", 1.0)]
    {
        let near = |value: &f64| (value / (links * 2.0 * 1024e6) - 1.0).abs() < 0.01;
        eventually(|| agent.current(name).into_values().find(near).ok_or(name));
    }
    agent.shows("gpu_link_errors_total type=dl_crc", "", &["630"]);
}

#[test]
fn a_card_without_gpm_says_so_and_has_sampled_pcie_traffic() {
    let agent =
        Agent::start(&[&nvml()], &node([a100(0), h100(1).with("gpm_status", "{ error = 4 }")]));
    agent.shows("gpu_profiling_up", "gpu reason", &["0 unsupported 0", "1 no_permission 0"]);
    agent.shows("gpu_pcie_sampled_receive_bytes_per_second", "gpu", &["0 13312"]);
    assert_eq!(agent.history("gpu_sm_active_ratio"), "");
}

#[test]
fn mig_instances_are_followed_across_repartitioning() {
    let layout = |instances: &[_]| node([h100(0).partitioned(instances)]);
    let agent = Agent::start(&[&nvml()], &node([h100(0)]));
    let keys = "gpu_instance mig_profile";
    agent.shows("gpu_sm_active_ratio", keys, &["0.82"]);

    // The two compute instances of one GPU instance share its memory.
    let second = mig(2, "1c.3g.40gb").with_all("compute_id=1 uuid='MIG-other'");
    agent.change(&layout(&[mig(2, "1c.3g.40gb"), second, mig(9, "1g.10gb")]));
    agent.shows("gpu_sm_active_ratio", keys, &["2 3g.40gb 0.02", "9 1g.10gb 0.09"]);
    agent.shows("gpu_memory_used_bytes", keys, &["2 3g.40gb 2147483648", "9 1g.10gb 9663676416"]);
    agent.shows(
        "gpu_instance_info gpu_instance=2",
        "compute_instance mig_uuid",
        &["0 MIG-2-1c.3g.40gb 1", "1 MIG-other 1"],
    );
    agent.shows("gpu_power_watts", keys, &["100.125"]);
    agent.shows("gpu_kernel_active_ratio", keys, &[]);

    agent.change(&layout(&[mig(2, "7g.80gb")]));
    agent.shows("gpu_sm_active_ratio", keys, &["2 7g.80gb 0.02"]);
    assert_eq!(agent.history("gpu_sm_active_ratio mig_profile=7g.80gb"), "0.02");
    assert_eq!(agent.history("gpu_power_watts"), "100.125");
    agent.assert_in_order();
}

#[test]
fn processes_come_and_go_and_are_bounded() {
    let running = |processes: &str| node([h100(0).with("processes", format!("[{processes}]"))]);
    let two = running(
        "{ pid = 7, used_bytes = 4096, percents = [[20, 1, 0, 0], [40, 3, 0, 0]] }, { pid = 8, used_bytes = 1 }",
    );
    let agent = Agent::start(&[&(nvml() + "processes = true")], &two);
    agent.shows("gpu_process_memory_bytes", "pid", &["7 4096", "8 1"]);
    agent.shows("gpu_process_kernel_active_ratio", "pid", &["7 0.3", "8 0"]);
    agent.shows("gpu_process_memory_active_ratio", "pid", &["7 0.02", "8 0"]);

    let many: Vec<_> =
        (100..400).map(|pid| format!("{{ pid = {pid}, used_bytes = {pid} }}")).collect();
    agent.change(&running(&many.join(", ")));
    becomes(
        || agent.current("gpu_process_memory_bytes").into_values().sum::<f64>(),
        f64::from((144..400).sum::<u32>()),
    );
    assert!(agent.gpupipe.self_metric("gpupipe_readings_missing_total reason=over_limit") >= 44.0);

    agent.change(&running(""));
    becomes(
        || agent.gpupipe.self_metric("gpupipe_active_series") as usize,
        expected_of_h100().len() + 1,
    );

    let quiet = Agent::start(&[&nvml()], &two);
    quiet.wait_for_more_points("gpu_up", 2);
    assert_eq!(quiet.history("pid=7"), "");
}
