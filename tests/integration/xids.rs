//! Tests the counting of XID errors from NVML's events, DCGM and the kernel log.

use crate::handover::run_command;
use crate::support::agent::Agent;
use crate::support::backend::{Backend, relay};
use crate::support::nvidia::{FILE, KERNEL_LOG, dcgm, h100, mig, node, nvml};
use crate::support::process::Gpupipe;
use crate::support::{assert_contains, becomes, needs};

/// A kernel log line that reports an XID of the card on PCI bus `bus`.
fn line(bus: &str, rest: &str) -> String {
    format!("4,1,1,-;NVRM: Xid (PCI:0000:{bus}:00): {rest}\n")
}

/// Waits until the XID counters above 0 are `expected`. Checks again after a few more readings, by
/// when an event that is counted twice would show.
#[track_caller]
fn counts(agent: &Agent, expected: &[&str]) {
    let nonzero = || {
        let mut lines = Vec::new();
        for (labels, count) in agent.current("gpu_xid_errors_total") {
            if count > 0.0 {
                let keys = ["gpu", "pci_bus_id", "xid", "severity"];
                let mut words: Vec<_> =
                    keys.iter().filter_map(|key| labels.get(*key).cloned()).collect();
                words.push(count.to_string());
                lines.push(words.join(" "));
            }
        }
        lines.sort();
        lines
    };
    becomes(nonzero, expected);
    agent.wait_for_more_points("gpu_source_up", 6);
    assert_eq!(nonzero(), expected);
}

#[test]
fn each_event_counts_once_whichever_sources_see_it() {
    let gpus = |xids| node([h100(0), h100(1).partitioned(&[mig(2, "3g.40gb")]).with("xids", xids)]);
    for receivers in [&[&*nvml()][..], &[&dcgm()], &[&nvml(), &dcgm()]] {
        // An XID from before the agent started is not counted.
        let files = [(FILE, &*gpus("[48]")), (KERNEL_LOG, &line("11", "48, old"))];
        let agent = Agent::start_with(receivers, &files);
        agent.shows("gpu_xid_errors_total xid=48", "gpu", &["0 0", "1 0"]);
        agent.shows("gpu_source_up", "", &["1"; 2][..receivers.len()]);
        agent.wait_for_more_points("gpu_up", 6);
        assert_eq!(agent.history("gpu_last_xid"), "");

        agent.change(&gpus("[48, 13, 13, 94, 74]"));
        agent.log_kernel(
            &["13, a", "13, b", "94, c", "74, d"].map(|rest| line("11", rest)).concat(),
        );
        counts(&agent, &["1 13 warning 2", "1 74 critical 1", "1 94 warning 1"]);
        agent.shows("gpu_last_xid", "gpu", &["1 74"]);
        assert!(agent.history("gpu_xid_errors_total xid=94").starts_with("0 1"));
        assert_contains(
            &agent.gpupipe.process.log(),
            &["XID 94 on GPU 1", "restart the application"],
        );
        agent.assert_in_order();
    }
}

#[test]
fn xid_79_arrives_though_its_gpu_is_gone() {
    for receiver in [nvml(), dcgm()] {
        let agent = Agent::start(&[&receiver], &node([h100(0), h100(1)]));
        agent.shows("gpu_xid_errors_total xid=79", "", &["0", "0"]);
        agent.change(&node([h100(0).with_all("error=15 xids=[79]"), h100(1)]));
        counts(&agent, &["0 79 critical 1"]);
        agent.shows("gpu_up", "gpu", &["0 0", "1 1"]);
    }
}

#[test]
fn the_kernel_log_has_what_nvml_misses() {
    let gpus = |first: &str| node([h100(0).with_all(first), h100(1).with("events_error", 4)]);
    let agent = Agent::start(&[&nvml()], &gpus(""));
    agent.shows("gpu_xid_errors_total xid=62", "", &["0", "0"]);
    agent.change(&gpus("xids=[145]"));
    let lines = [
        ("11", "62, halt"),
        ("10", "145, RLW_RX Nonfatal"),
        ("10", "149, NETIR Fatal"),
        ("9b", "79, gone"),
    ];
    agent.log_kernel(&lines.map(|(bus, rest)| line(bus, rest)).concat());
    counts(
        &agent,
        &[
            "0 145 warning 1",
            "0 149 critical 1",
            "00000000:9B:00.0 79 critical 1",
            "1 62 critical 1",
        ],
    );
}

#[test]
fn counts_outlast_a_reload_and_a_crash_and_include_what_was_logged_meanwhile() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("kern.log");
    let log_xids = |count| std::fs::write(&log, line("10", "62, halt").repeat(count)).unwrap();
    let backend = Backend::start();
    let receiver = nvml().replace(&format!("'{KERNEL_LOG}'"), &format!("{log:?}"));
    let config = format!(
        "state_dir = {:?}\n{}",
        folder.path().join("state"),
        relay(&receiver, &backend.remote_write())
    );
    let start = || Gpupipe::run_with(&config, &[(FILE, &node([h100(0)]))]);

    log_xids(0);
    let agent = Agent { gpupipe: start(), backend };
    agent.shows("gpu_xid_errors_total xid=62", "", &["0"]);
    log_xids(1);
    counts(&agent, &["0 62 critical 1"]);
    assert!(agent.gpupipe.reload(&config.replace("200ms", "100ms")));
    agent.wait_for_more_points("gpu_up", 2);
    counts(&agent, &["0 62 critical 1"]);

    let Agent { gpupipe, backend } = agent;
    drop(gpupipe);
    log_xids(3);
    counts(&Agent { gpupipe: start(), backend }, &["0 62 critical 3"]);
}

#[test]
fn with_nothing_to_see_xids_there_is_no_zero() {
    let agent = Agent::start_with(&[&nvml()], &[(FILE, &node([h100(0).with("events_error", 4)]))]);
    agent.wait_for_more_points("gpu_up", 2);
    assert_eq!(agent.history("gpu_xid_errors_total"), "");
    assert_contains(&agent.gpupipe.process.log(), &["cannot read", KERNEL_LOG, "CAP_SYSLOG"]);
}

#[test]
fn a_real_log_of_a_hung_gpu_is_counted_while_it_hangs() {
    let Some(log) = needs::data("data/kernel-log/xid-119.log") else { return };
    let gpu = h100(0).with_text("pci_bus_id", "00000000:9B:00.0");
    let agent = Agent::start(&[&(nvml() + "timeout = '1h'")], &node([gpu.clone()]));
    agent.shows("gpu_up", "", &["1"]);
    agent.change(&node([gpu.with("hang", true)]));
    agent.log_kernel(&std::fs::read_to_string(log).unwrap());
    counts(&agent, &["0 119 critical 5"]);
}

#[test]
fn letting_go_of_the_driver_or_stopping_loses_none() {
    for receiver in [nvml(), dcgm()] {
        let mut agent = Agent::start(&[&receiver.replace("200ms", "1h")], &node([h100(0)]));
        agent.shows("gpu_xid_errors_total xid=48", "", &["0"]);
        agent.change(&node([h100(0).with("xids", "[48]")]));
        run_command(&agent, "driver release");
        agent.shows("gpu_xid_errors_total xid=48", "", &["1"]);
        run_command(&agent, "driver resume");
        agent.shows("gpu_up", "", &["1"]);
        agent.change(&node([h100(0).with("xids", "[48, 48]")]));
        agent.gpupipe.process.signal("TERM");
        assert_eq!(agent.gpupipe.process.exit_code(), Some(0));
        assert_eq!(agent.history("gpu_xid_errors_total xid=48"), "0 1 2");
    }
}

#[test]
fn dcgm_reports_xids_of_compute_instances_and_keeps_them_when_a_gpu_leaves_its_list() {
    let gpus = |xids, second| {
        node([
            h100(0).partitioned(&[mig(2, "3g.40gb").with("xids", xids)]),
            h100(1).with_all(second),
        ])
    };
    let agent = Agent::start(&[&dcgm()], &gpus("[]", ""));
    agent.shows("gpu_up", "gpu", &["0 1", "1 1"]);
    agent.change(&gpus("[31]", "error=15"));
    counts(&agent, &["0 31 warning 1"]);
    agent.shows("gpu_up", "gpu", &["0 1", "1 0"]);
    assert_eq!(agent.gpupipe.process.log().matches("dcgmStartEmbedded").count(), 1);
}

#[test]
fn an_xid_from_before_its_gpu_was_identified_counts_once_and_moves_to_the_gpu() {
    let agent = Agent::start(&[&nvml()], "error = 9");
    agent.log_kernel(&line("10", "119, at the start"));
    becomes(|| agent.history("gpu_xid_errors_total pci_bus_id=00000000:10:00.0"), "0 1");
    agent.change(&node([h100(0)]));
    counts(&agent, &["0 119 critical 1"]);
    assert_eq!(agent.history("gpu_xid_errors_total gpu=0 xid=119"), "1");
}
