//! Tests which holder each GPU is attributed to, by the `kubelet` and `hpc_jobs` receivers and by a
//! sidecar's `owner` key.

mod accounting;
mod lab;
mod pages;
mod slurm;

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use crate::support::agent::Agent;
use crate::support::backend::{Backend, OTLP_IN, relay};
use crate::support::kubelet::{Kubelet, Reply, listing};
use crate::support::nvidia::{self, FILE, dcgm, h100, mig, node, nvml};
use crate::support::peers::Prometheus;
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::sample::{Samples, parse_page};
use crate::support::{assert_contains, becomes};

const ALLOCATION: &str = "gpu_allocation_ratio";
const KEYS: &str = "gpu gpu_instance namespace pod hpc_job sharing";

/// A node with two whole cards, and a card with MIG instances of 3 slices and 1 slice. The first
/// two cards' minor numbers are swapped, so that code which mistakes one for an index fails.
fn scenario() -> String {
    let partitioned = h100(2).partitioned(&[mig(2, "3g.40gb"), mig(9, "1g.10gb")]);
    node([
        h100(0).with("minor_number", 1),
        h100(1).with("minor_number", 0),
        partitioned.with("minor_number", 2),
    ])
}

/// The share of a seven-slice card that a MIG instance of `slices` slices takes.
fn sevenths(slices: u8) -> f64 {
    f64::from(slices) / 7.0
}

/// Asserts that the allocation shares of a card never add up to more than 1, at any sample's time.
#[track_caller]
fn assert_shares_fit(samples: &Samples) {
    let mut allocations: Vec<_> = samples.select(ALLOCATION).collect();
    assert!(!allocations.is_empty());
    allocations.sort_by_key(|sample| sample.millis);
    let mut cards = BTreeMap::<_, BTreeMap<_, _>>::new();
    for simultaneous in allocations.chunk_by(|a, b| a.millis == b.millis) {
        for sample in simultaneous {
            let share = if sample.is_stale() { 0.0 } else { sample.value };
            cards.entry(&sample.labels["gpu_uuid"]).or_default().insert(&sample.labels, share);
        }
        for (uuid, shares) in &cards {
            assert!(
                shares.values().sum::<f64>() < 1.0 + 1e-9,
                "{uuid} at {}",
                simultaneous[0].millis
            );
        }
    }
}

#[test]
fn pods_are_attributed_as_they_come_and_go() {
    let kubelet = Kubelet::start(&[
        "ml/a GPU-0",
        "ml/b nvidia0/vgpu0",
        "ai/c GPU-1::1",
        "ai/d MIG-2-3g.40gb",
        "x/cpu",
    ]);
    let agent = Agent::start(&[&nvml(), &kubelet.receiver()], &scenario());
    let slice = format!("2 2 ai d mig {}", sevenths(3));
    agent.shows(
        ALLOCATION,
        KEYS,
        &["0 ml a exclusive 1", "1 ai c time_sliced 0.5", "1 ml b time_sliced 0.5", &slice],
    );
    agent.shows(
        &format!("{ALLOCATION} pod=d"),
        "node gpu_uuid model mig_profile container",
        &[&format!("n1 GPU-2 H100 3g.40gb main {}", sevenths(3))],
    );

    kubelet.list(&["ml/e GPU-0", "ai/c GPU-1::1", "ai/d MIG-2-3g.40gb", "ml/f GPU-7"]);
    agent.shows(ALLOCATION, KEYS, &["0 ml e exclusive 1", "1 ai c time_sliced 1", &slice]);
    agent.shows("gpu_allocation_unresolved", "pod device_id reason", &["f GPU-7 not_found 1"]);
    assert_eq!(agent.gpupipe.self_metric("gpupipe_owners_unresolved"), 1.0);
    assert_contains(&agent.gpupipe.process.log(), &["cannot resolve \"GPU-7\""]);

    // A pod goes on holding a GPU that has fallen off the bus.
    agent.change(&scenario().replacen("[[gpus]]", "[[gpus]]\nerror = 15", 1));
    agent.shows("gpu_up gpu=0", "", &["0"]);
    agent.wait_for_more_points(&format!("{ALLOCATION} pod=e"), 3);

    let samples = agent.backend.samples();
    assert_eq!(samples.history("pod=a"), "1 stale");
    assert_eq!(
        samples.select("pod=a").last().unwrap().millis,
        samples.select("pod=e").next().unwrap().millis
    );
    assert_eq!(
        samples.history("gpu_allocation_unresolved pod=a"),
        "",
        "a card that the driver reports late must not count as unresolved"
    );
    assert_shares_fit(&samples);
    agent.assert_in_order();
}

#[test]
fn without_full_nvml_access_attribution_is_partial() {
    let kubelet =
        Kubelet::start(&["ml/a GPU-0", "ml/b nvidia0", "ai/c nvidia2/gi9", "ai/d MIG-2-3g.40gb"]);
    let agent = Agent::start(&[&dcgm(), &kubelet.receiver()], &scenario());
    let unknown = format!("2 2 unknown {}", sevenths(3));
    let slice = format!("2 9 ai c mig {}", sevenths(1));
    agent.shows(ALLOCATION, KEYS, &["0 ml a exclusive 1", "1 ml b exclusive 1", &unknown, &slice]);

    kubelet.list(&["ml/a GPU-0", "ai/d MIG-2-3g.40gb"]);
    let unprivileged = Agent::start(
        &[&nvml(), &kubelet.receiver()],
        &node([h100(0), h100(1), h100(2).partitioned(&[])]),
    );
    unprivileged.shows(ALLOCATION, KEYS, &["0 ml a exclusive 1", "2 unknown 1"]);

    let alone = Agent::start(&[&(kubelet.receiver() + "shared_by = 'mps'")], "");
    alone.shows(ALLOCATION, "node gpu_uuid pod sharing", &["n1 GPU-0 a exclusive 1"]);
    alone.shows("gpu_allocation_unresolved", "pod", &["d 1"]);
    kubelet.list(&["ml/a GPU-0::0"]);
    alone.shows(ALLOCATION, "sharing", &["mps 1"]);
}

#[test]
fn while_the_kubelet_fails_the_mapping_is_kept_and_then_the_owner_is_unknown() {
    let mut kubelet = Kubelet::start(&["ml/a GPU-0"]);
    // The cards are read seldom, since each check decodes all that a backend has had.
    let cards = nvml().replace("200ms", "1s");
    let [long_hold, short_hold] = ["hold = '1h'", "hold = '300ms'"].map(|hold| {
        Agent::start(&[&cards, &(kubelet.receiver() + hold)], &node([h100(0), h100(1)]))
    });
    for fault in
        [None, Some(Reply::RateLimited), Some(Reply::Bytes(vec![0xff; 9])), Some(Reply::Never)]
    {
        for agent in [&long_hold, &short_hold] {
            agent.shows("gpu_source_up source=kubelet", "", &["1"]);
            agent.shows(ALLOCATION, KEYS, &["0 ml a exclusive 1"]);
        }
        match fault {
            Some(reply) => kubelet.answer(reply),
            None => {
                kubelet.stop();
                // An agent logs only the first error of an outage, and the stop can cut off a call
                // of those that run. An agent that starts now is sure to have its connection refused.
                let late = Agent::start(&[&nvml(), &kubelet.receiver()], &node([h100(0)]));
                becomes(|| late.gpupipe.process.log().contains("cannot reach the kubelet"), true);
            }
        }
        short_hold.shows(ALLOCATION, KEYS, &["0 unknown 1", "1 unknown 1"]);
        long_hold.shows("gpu_source_up source=kubelet", "", &["0"]);
        long_hold.wait_for_more_points("gpu_power_watts", 4);

        // The kubelet restarts, and at first lists no pods.
        kubelet.list(&[]);
        kubelet.restart();
        long_hold.wait_for_more_points(ALLOCATION, 3);
        kubelet.list(&["ml/a GPU-0"]);
    }
    assert_eq!(long_hold.history(ALLOCATION), "1");
    assert_contains(
        &long_hold.gpupipe.process.log(),
        &["rejected by rate limit", "not a list of pods", "did not answer"],
    );
    assert_shares_fit(&short_hold.backend.samples());
}

#[test]
fn a_pod_that_leaves_while_the_agent_is_down_is_ended_at_its_next_start() {
    let (state, backend) = (tempfile::tempdir().unwrap(), Backend::start());
    let kubelet = Kubelet::start(&[]);
    let config = format!(
        "state_dir = '{}'\n[receivers.nvml]\n{}\n[receivers.kubelet]\n{}\n{}\n\
         [pipelines.main]\nreceivers = ['nvml', 'kubelet']\nexporters = ['out']",
        state.path().display(),
        nvml(),
        kubelet.receiver(),
        backend.remote_write()
    );
    let run = |whole: &str, signal: &str| {
        kubelet.list(&[&format!("ml/{whole} GPU-0"), "ml/stays MIG-9-1g.10gb"]);
        let mut gpupipe =
            Gpupipe::run_with(&config, &[(FILE, &scenario()), (nvidia::KERNEL_LOG, "")]);
        becomes(
            || backend.samples().lines(&format!("{ALLOCATION} gpu=0"), "pod"),
            [format!("{whole} 1")],
        );
        gpupipe.process.signal(signal);
        assert_eq!(gpupipe.process.exit_code(), (signal == "TERM").then_some(0));
    };
    run("a", "TERM");
    run("b", "KILL");
    run("c", "TERM");
    assert_eq!(["pod=a", "pod=b"].map(|pod| backend.samples().history(pod)), ["1 stale"; 2]);
    assert_shares_fit(&backend.samples());

    // Replace the state with the checkpoint that format version 1 stored after the first run.
    std::fs::remove_dir_all(state.path().join("recovery")).unwrap();
    std::fs::create_dir(state.path().join("checkpoints")).unwrap();
    std::fs::write(
        state.path().join("checkpoints/kubelet"),
        include_bytes!("../../samples/allocations-v1"),
    )
    .unwrap();
    backend.clear();
    run("b", "TERM");
    assert_eq!(backend.samples().history("pod=a"), "stale");
    assert!(backend.samples().select("pod=stays").all(|sample| !sample.is_stale()));
}

#[test]
fn a_reply_of_six_megabytes_is_taken() {
    let uuid = "GPU-00000000-1111-4222-8333-000000000000";
    let tokens: String = (0..83_000).map(|n| format!(" {uuid}-memory-{n}")).collect();
    let reply = listing(&[format!("ml/a{tokens}")]);
    assert!(matches!(&reply, Reply::Bytes(bytes) if bytes.len() > 6_000_000));
    let kubelet = Kubelet::start(&[]);
    kubelet.answer(reply);
    let receiver = kubelet.receiver().replace("100ms", "1h");
    let agent = Agent::start(&[&nvml(), &receiver], &node([h100(0).with_text("uuid", uuid)]));
    agent.shows(ALLOCATION, KEYS, &["0 ml a time_sliced 1"]);
}

#[test]
fn replacing_every_pod_a_hundred_times_adds_no_device_series() {
    let kubelet = Kubelet::start(&["x/cpu"]);
    let agent = Agent::start(&[&nvml(), &kubelet.receiver().replace("100ms", "20ms")], &scenario());
    let device_series = || -> BTreeSet<_> {
        let all = agent.backend.samples().0.into_iter().map(|sample| sample.labels);
        all.filter(|labels| labels["__name__"] != ALLOCATION).collect()
    };
    agent.wait_for_more_points("gpu_sm_active_ratio gpu_instance=9", 3);
    let before = device_series();
    let mut seen = BTreeSet::new();
    for n in 0..100 {
        agent.backend.clear();
        let ids = ["GPU-0", "GPU-1::0", "GPU-1::1", "MIG-9-1g.10gb"].into_iter().enumerate();
        kubelet.answer(listing(
            &ids.map(|(nth, id)| format!("ml/p{n}-{nth} {id}")).collect::<Vec<_>>(),
        ));
        becomes(|| agent.current(&format!("pod=p{n}-3")).is_empty(), false);
        seen.extend(device_series());
    }
    agent.wait_for_more_points("gpu_sm_active_ratio gpu_instance=9", 3);
    seen.extend(device_series());
    assert_eq!(seen, before);
    assert_eq!(agent.current(ALLOCATION).len(), 4);
}

/// Asserts that the two PromQL joins in `docs/owners.md` give this power and memory for each pod.
#[track_caller]
fn assert_joins(prometheus: &Prometheus, watts: &[&str], gibibytes: &[&str]) {
    let by_pod = |promql: &str| -> Vec<String> {
        let found = prometheus.query(&format!("sum by (pod) (round({promql}, 0.001))"));
        found.iter().map(|(labels, value)| format!("{} {value}", labels["pod"])).collect()
    };
    let power =
        "max by (gpu_uuid) (gpu_power_watts) * on(gpu_uuid) group_right() gpu_allocation_ratio";
    let memory = "gpu_memory_used_bytes * on(gpu_uuid, gpu_instance) group_right() (gpu_allocation_ratio > bool 0)";
    assert_contains(include_str!("../../../docs/owners.md"), &[power, memory]);
    becomes(|| by_pod(power), watts);
    becomes(|| by_pod(&format!("({memory}) / 2^30")), gibibytes);
    // A card's shares never add up to more than 1, even in the millisecond when its holder changes.
    let most = prometheus
        .values("max(max_over_time((sum by (gpu_uuid) (gpu_allocation_ratio))[10s:1ms]))");
    assert_eq!(most, [1.0]);
}

#[test]
fn the_joins_are_right_in_prometheus_across_a_handover() {
    let Some(prometheus) = Prometheus::start("") else { return };
    let shared = ["t0/a GPU-1::0", "t1/b GPU-1::1", "t2/c GPU-1::2", "t3/d GPU-1::3"];
    let kubelet = Kubelet::start(&[&shared[..], &["t0/m MIG-2-3g.40gb"]].concat());
    let partitioned =
        h100(2).with("milliwatts", 280_000).partitioned(&[mig(2, "3g.40gb"), mig(9, "1g.10gb")]);
    let _agent = Gpupipe::run_with(
        &format!(
            "[receivers.nvml]\n{}\n[receivers.kubelet]\n{}\n[exporters.remote_write]\nurl = '{}/api/v1/write'\n\
             [pipelines.main]\nreceivers = ['nvml', 'kubelet']\nexporters = ['remote_write']",
            nvml(),
            kubelet.receiver(),
            prometheus.url
        ),
        &[
            (FILE, &node([h100(1).with("milliwatts", 400_000), partitioned])),
            (nvidia::KERNEL_LOG, ""),
        ],
    );
    assert_joins(
        &prometheus,
        &["a 100", "b 100", "c 100", "d 100", "m 120"],
        &["a 8", "b 8", "c 8", "d 8", "m 2"],
    );
    assert_eq!(prometheus.values("sum by (node) (gpu_power_watts{gpu='0'})"), [400.0]);
    kubelet.list(&["t0/a GPU-1::0", "t1/e GPU-1::1", "t0/n MIG-2-3g.40gb", "t1/o MIG-9-1g.10gb"]);
    assert_joins(&prometheus, &["a 200", "e 200", "n 120", "o 40"], &["a 8", "e 8", "n 2", "o 9"]);
}

/// Runs gpupipe with a config from `configs/`, and the fake NVIDIA library in the loader's path.
/// The caller must keep the returned folder, which holds the library.
fn shipped(
    config: &str,
    variables: &[(&str, &str)],
    files: &[(&str, &str)],
) -> (Gpupipe, tempfile::TempDir) {
    let libraries = nvidia::installed_as(&["libnvidia-ml.so.1", "libdcgm.so.4"]);
    let mut command = Command::new(GPUPIPE);
    command.args(["run", "-c", "config.toml"]).env("LD_LIBRARY_PATH", libraries.path());
    command.envs([("GPU_SCENARIO", FILE), ("GPUPIPE_ADMIN", "127.0.0.1:0"), ("NODE_NAME", "n1")]);
    command
        .env_remove("KUBECONFIG")
        .env_remove("KUBERNETES_SERVICE_HOST")
        .envs(variables.iter().copied());
    let files = [files, &[("config.toml", config)]].concat();
    (Gpupipe::once_ready(Process::start(&mut command, &files)), libraries)
}

#[test]
fn a_sidecar_claims_what_it_can_see() {
    let backend = Backend::start();
    let gateway = Gpupipe::run(&relay(OTLP_IN, &backend.remote_write()));
    let variables =
        [("POD_NAMESPACE", "ml"), ("POD_NAME", "a"), ("GPUPIPE_GATEWAY", &gateway.otlp_grpc_url())];
    let scenario = node([h100(0), h100(1).partitioned(&[mig(2, "3g.40gb")])]);
    let (sidecar, _libraries) =
        shipped(include_str!("../../../configs/sidecar.toml"), &variables, &[(FILE, &scenario)]);
    let agent = Agent { gpupipe: gateway, backend };
    agent.shows(
        ALLOCATION,
        KEYS,
        &["0 ml a exclusive 1", &format!("1 2 ml a mig {}", sevenths(3))],
    );
    agent.shows("gpu_power_watts gpu=0", "pod", &["100.125"]);
    sidecar.process.signal("TERM");
    agent.shows(ALLOCATION, KEYS, &[]);
}

#[test]
fn the_stand_in_for_dcgm_exporter_has_pods_and_jobs() {
    let kubelet = Kubelet::start(&["ml/a GPU-0", "ai/d MIG-2-3g.40gb"]);
    let (jobs, socket) = (tempfile::tempdir().unwrap(), kubelet.socket());
    std::fs::write(jobs.path().join("1"), "77\n").unwrap();
    let variables = [
        ("DCGM_EXPORTER_LISTEN", "127.0.0.1:0"),
        ("DCGM_EXPORTER_INTERVAL", "500"),
        ("DCGM_EXPORTER_KUBERNETES", "true"),
        ("DCGM_POD_RESOURCES_KUBELET_SOCKET", socket.to_str().unwrap()),
        ("DCGM_HPC_JOB_MAPPING_DIR", jobs.path().to_str().unwrap()),
    ];
    let (gpupipe, _libraries) = shipped(
        include_str!("../../../configs/dcgm-exporter.toml"),
        &variables,
        &[(FILE, &scenario())],
    );
    let used = || {
        parse_page(&gpupipe.page())
            .lines("DCGM_FI_DEV_FB_USED", "gpu GPU_I_ID namespace pod container hpc_job")
    };
    becomes(used, ["0 ml a main 0", "1 77 8192", "2 2 ai d main 2048", "2 9 9216"]);
}

#[test]
fn amds_partitions_are_found_by_their_topology() {
    let sys = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        std::fs::create_dir_all(sys.path().join(name).parent().unwrap()).unwrap();
        std::fs::write(sys.path().join(name), text).unwrap();
    };
    for (card, bus, mode) in [(0, "19", "SPX"), (1, "1a", "DPX")] {
        write(
            &format!("drm/card{card}/device/uevent"),
            &format!("DRIVER=amdgpu\nPCI_SLOT_NAME=0000:{bus}:00.0"),
        );
        write(&format!("drm/card{card}/device/current_compute_partition"), mode);
        write(&format!("drm/card{card}/device/gpu_busy_percent"), "5");
    }
    write("kfd/kfd/topology/nodes/0/properties", "location_id 0\ndomain 0\ndrm_render_minor 0");
    for (render, location, device) in [
        (128, 0x1900, "0000:19:00.0"),
        (136, 0x1a00, "0000:1a:00.0"),
        (137, 0x1a01, "amdgpu_xcp_7"),
    ] {
        write(
            &format!("kfd/kfd/topology/nodes/{render}/properties"),
            &format!("location_id {location}\ndomain 0\ndrm_render_minor {render}"),
        );
        write(&format!("drm/renderD{render}/dev"), "");
        std::os::unix::fs::symlink(
            format!("../../../{device}"),
            sys.path().join(format!("drm/renderD{render}/device")),
        )
        .unwrap();
    }
    let kubelet = Kubelet::start(&["ml/a 0000:19:00.0", "ml/b 0000:1a:00.0", "ml/c amdgpu_xcp_7"]);
    let amd = format!("type = 'amd'\ninterval = '100ms'\nsysfs = '{}/drm'", sys.path().display());
    Agent::start(&[&amd, &kubelet.receiver()], "").shows(
        ALLOCATION,
        KEYS,
        &["0 ml a exclusive 1", "1 ml b mig 0.5", "1 ml c mig 0.5"],
    );
}
