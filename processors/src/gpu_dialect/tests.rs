//! Tests of `gpu_dialect`, which send it the portable series of one card.

use gpupipe_model::Point;

use super::Config;
use crate::testing::{Harness, STALE, at};

const CARD: &str = "gpu=0 gpu_uuid=U model=M node=n";
const INFO: &str = "gpu_info vendor=nvidia pci_bus_id=P driver_version=580";
const AS_DCGM: &str =
    " DCGM_FI_DRIVER_VERSION=580 Hostname=n UUID=U device=nvidia0 gpu=0 modelName=M pci_bus_id=P";

/// Sends samples of the test card, and returns each output point but `gpu_info` as `series value`.
fn send(harness: &mut Harness, time: i64, samples: &[(&str, f64)]) -> Vec<String> {
    let mut point = |&(series, value): &(&str, f64)| {
        Point::sample(harness.series(&format!("{series} {CARD}")), at(time), value)
    };
    let points: Vec<_> = samples.iter().map(&mut point).collect();
    let batch = harness.process(time, points);
    let line = |point: Point<'_>| {
        let value = point.number().map_or("stale".into(), |value| value.to_string());
        format!("{} {value}", harness.series_text(point.series))
    };
    let lines: Vec<_> =
        batch.iter().map(line).filter(|line| !line.starts_with("gpu_info")).collect();
    harness.sweep();
    lines
}

/// Sends samples of the test card followed by its `gpu_info`, and returns the output points without
/// the DCGM labels that every series has.
fn send_dcgm(harness: &mut Harness, time: i64, samples: &[(&str, f64)]) -> Vec<String> {
    let brief = |line: String| {
        let words =
            line.split(' ').filter(|word| !AS_DCGM.split(' ').any(|common| common == *word));
        let words: Vec<_> = words.collect();
        assert_eq!(words.len() + 7, line.split(' ').count(), "{line}");
        words.join(" ")
    };
    send(harness, time, &[samples, &[(INFO, 1.0)]].concat()).into_iter().map(brief).collect()
}

const READINGS: [(&str, f64); 4] = [
    ("gpu_kernel_active_ratio", 0.57),
    ("gpu_memory_used_bytes gpu_instance=7 mig_profile=1g.5gb", 7_340_031.0),
    ("gpu_energy_joules_total", 6890.956),
    ("gpu_throttle_seconds_total reason=thermal", 1.5),
];

#[test]
fn the_classic_names_have_the_classic_units() {
    assert_eq!(
        send_dcgm(&mut Harness::new::<Config>("to = 'dcgm'"), 1, &READINGS),
        [
            "DCGM_FI_DEV_GPU_UTIL 57",
            "DCGM_FI_DEV_FB_USED GPU_I_ID=7 GPU_I_PROFILE=1g.5gb 6",
            "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION 6890956",
            "DCGM_FI_DEV_THERMAL_VIOLATION 1500000000",
        ]
    );
}

#[test]
fn the_new_names_have_base_units_and_a_lower_case_hostname() {
    let lines = send(
        &mut Harness::new::<Config>("to = 'dcgm-4.9'"),
        1,
        &[(INFO, 1.0), READINGS[0], READINGS[3]],
    );
    let labels = "DCGM_FI_SYSTEM_DRIVER_VERSION=580 UUID=U device=nvidia0 gpu=0 hostname=n modelName=M pci_bus_id=P";
    assert_eq!(
        lines,
        [
            format!("DCGM_FI_DEV_GPU_UTIL_RATIO {labels} 0.57"),
            format!("DCGM_FI_DEV_GPU_THERMAL_THROTTLE_SECONDS_TOTAL {labels} 1.5"),
        ]
    );
}

#[test]
fn opentelemetry_gets_its_conventions_and_the_rest_passes() {
    let more = [(INFO, 1.0), ("gpu_up", 0.0), ("gpu_ecc_errors_total type=uncorrectable", 2.0)];
    let lines =
        send(&mut Harness::new::<Config>("to = 'otel'"), 1, &[&more, &READINGS[..]].concat());
    let card = "hw.id=U hw.model=M hw.name=gpu0";
    let expected = [
        format!("hw.status {card} hw.state=ok hw.type=gpu 0"),
        format!("hw.status {card} hw.state=failed hw.type=gpu 1"),
        format!("hw.errors error.type=uncorrected {card} hw.type=gpu 2"),
        format!("hw.gpu.utilization hw.gpu.task=general {card} 0.57"),
        "hw.gpu.memory.usage hw.id=U/7 hw.model=M hw.name=gpu0/7 1g.5gb hw.parent=U 7340031".into(),
        format!("hw.energy {card} hw.type=gpu 6890.956"),
    ];
    for (line, expected) in lines.iter().zip(&expected) {
        let common = [" host.name=n", " hw.driver_version=580", " hw.vendor=nvidia"];
        assert!(common.iter().all(|label| line.contains(label)), "{line}");
        assert_eq!(
            common.iter().fold(line.clone(), |line, label| line.replace(label, "")),
            *expected
        );
    }
    assert_eq!(lines[6..], [format!("gpu_throttle_seconds_total {CARD} reason=thermal 1.5")]);
}

#[test]
fn a_series_ends_when_a_label_from_its_value_or_from_gpu_info_changes() {
    let mut harness = Harness::new::<Config>("to = 'dcgm'");
    send_dcgm(&mut harness, 1, &[("gpu_power_watts", 1.0), ("gpu_last_xid", 13.0)]);
    assert_eq!(
        send_dcgm(&mut harness, 2, &[("gpu_last_xid", 31.0)]),
        [
            "DCGM_FI_DEV_XID_ERRORS err_code=13 err_msg=engine exception stale",
            "DCGM_FI_DEV_XID_ERRORS err_code=31 err_msg=page fault 31",
        ]
    );
    let upgraded = [(INFO, STALE), (&*INFO.replace("580", "590"), 1.0), ("gpu_power_watts", 2.0)];
    assert_eq!(
        send(&mut harness, 3, &upgraded),
        [
            format!("DCGM_FI_DEV_POWER_USAGE{AS_DCGM} stale"),
            format!("DCGM_FI_DEV_POWER_USAGE{} 2", AS_DCGM.replace("580", "590")),
        ]
    );
    assert_eq!(harness.metric("gpupipe_points_produced_total", "test"), 2.0);
}

#[test]
fn xids_are_counted_in_a_window() {
    let mut harness = Harness::new::<Config>("to = 'dcgm'\nxid_window = '30s'");
    let mut counts = |time, value| {
        let lines = send_dcgm(
            &mut harness,
            time,
            &[("gpu_xid_errors_total xid=79 severity=critical", value)],
        );
        let prefix = "DCGM_EXP_XID_ERRORS_COUNT window_size_in_ms=30000 ";
        lines.iter().filter_map(|line| line.strip_prefix(prefix)).collect::<Vec<_>>().join(", ")
    };
    assert_eq!(counts(0, 5.0), "0");
    assert_eq!(counts(10, 7.0), "xid=79 2, stale");
    assert_eq!(counts(20, 1.0), "xid=79 3");
    assert_eq!(counts(40, 1.0), "xid=79 1");
    assert_eq!(counts(50, 1.0), "0, xid=79 stale");
    assert_eq!(counts(60, STALE), "stale");
}

#[test]
fn clock_events_are_counted_by_reading_and_by_beginning() {
    let mut harness = Harness::new::<Config>("to = 'dcgm'");
    let readings = (1..).zip([1.0, 4.0, 4.0, 0.0, 68.0]);
    let last = readings
        .map(|(time, mask)| send_dcgm(&mut harness, time, &[("gpu_throttle_reasons", mask)]));
    assert_eq!(
        last.collect::<Vec<_>>()[4],
        [
            "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS 68",
            "DCGM_EXP_CLOCK_EVENTS_COUNT clock_event=gpu_idle window_size_in_ms=300000 1",
            "DCGM_EXP_CLOCK_EVENTS_COUNT clock_event=hw_thermal window_size_in_ms=300000 1",
            "DCGM_EXP_CLOCK_EVENTS_COUNT clock_event=power_cap window_size_in_ms=300000 3",
            "DCGM_EXP_CLOCK_EVENTS_TOTAL clock_event=gpu_idle 0",
            "DCGM_EXP_CLOCK_EVENTS_TOTAL clock_event=hw_thermal 1",
            "DCGM_EXP_CLOCK_EVENTS_TOTAL clock_event=power_cap 2",
        ]
    );
}

#[test]
fn other_series_pass_and_expired_series_are_forgotten() {
    let mut harness = Harness::new::<Config>("to = 'dcgm'");
    let foreign = ["gpu_power_watts rack=1", "DCGM_FI_DEV_GPU_TEMP UUID=U gpu=0", "up job=x"];
    assert_eq!(harness.send(1, &foreign.map(|series| (series, 1.0))), foreign);
    send_dcgm(&mut harness, 1, &[("gpu_throttle_reasons", 4.0)]);
    assert!(harness.store.interned_series() > 0);
    harness.tick(1000);
    harness.sweep();
    assert_eq!(harness.store.interned_series(), 0);
}

const SHARED: [(&str, f64); 4] = [
    ("gpu_kernel_active_ratio", 0.8),
    ("gpu_power_watts", 400.0),
    ("gpu_allocation_ratio namespace=a pod=p team=t sharing=time_sliced", 0.5),
    ("gpu_allocation_ratio hpc_job=7 sharing=time_sliced", 0.5),
];

/// Sends samples of the test card, and returns the output points with only their holders' labels.
/// The allocation series are left out.
fn send_holders(harness: &mut Harness, time: i64, samples: &[(&str, f64)]) -> Vec<String> {
    let brief = |line: String| {
        let is_kept = |word: &&str| {
            !word.contains('=')
                || ["name", "pod", "team", "job"].iter().any(|name| word.contains(name))
                    && !word.to_lowercase().starts_with("host")
                    && !word.starts_with("hw.")
        };
        line.split(' ').filter(is_kept).collect::<Vec<_>>().join(" ").replace("DCGM_FI_DEV_", "")
    };
    send(harness, time, samples)
        .into_iter()
        .filter(|line| !line.starts_with("gpu_allocation"))
        .map(brief)
        .collect()
}

#[test]
fn holders_are_joined_back_on_and_sums_stay_right() {
    let joined = |config: &str| send_holders(&mut Harness::new::<Config>(config), 1, &SHARED);
    let copies = ["GPU_UTIL namespace=a pod=p team=t 80", "GPU_UTIL hpc_job=7 80"];
    assert_eq!(joined("to = 'dcgm'"), [copies[0], copies[1], "POWER_USAGE 400"]);
    assert_eq!(
        joined("to = 'dcgm'\nrepeat_shared = true")[2..],
        ["POWER_USAGE namespace=a pod=p team=t 400", "POWER_USAGE hpc_job=7 400"]
    );
    assert_eq!(joined("to = 'dcgm'\nowners = false"), ["GPU_UTIL 80", "POWER_USAGE 400"]);
    assert_eq!(
        joined("to = 'dcgm'\nold_labels = true")[0],
        "GPU_UTIL pod_name=p pod_namespace=a team=t 80"
    );
    assert_eq!(
        joined("to = 'otel'")[0],
        "hw.gpu.utilization k8s.namespace.name=a k8s.pod.name=p team=t 0.8"
    );
}

#[test]
fn a_change_of_holder_ends_the_old_holders_series() {
    let mut harness = Harness::new::<Config>("to = 'dcgm'");
    let [a, b] = ["a", "b"].map(|pod| format!("gpu_allocation_ratio pod={pod} sharing=exclusive"));
    let (power, unknown) =
        (("gpu_power_watts", 1.0), ("gpu_allocation_ratio sharing=unknown", 1.0));
    assert_eq!(send_holders(&mut harness, 1, &[power, (&a, 1.0)]), ["POWER_USAGE pod=a 1"]);
    send_holders(&mut harness, 3, &[(&a, STALE), (&b, 1.0)]);
    assert_eq!(
        send_holders(&mut harness, 2, &[power]),
        ["POWER_USAGE pod=a 1"],
        "it was read before that"
    );
    assert_eq!(
        send_holders(&mut harness, 4, &[power]),
        ["POWER_USAGE pod=a stale", "POWER_USAGE pod=b 1"]
    );
    assert_eq!(
        send_holders(&mut harness, 5, &[power, (&b, STALE), unknown]),
        ["POWER_USAGE pod=b stale", "POWER_USAGE 1"]
    );
}

#[test]
fn a_new_exclusive_holder_ends_one_that_got_no_marker() {
    let mut harness = Harness::new::<Config>("to = 'dcgm'");
    let power = ("gpu_power_watts", 1.0);
    send_holders(&mut harness, 1, &[power, ("gpu_allocation_ratio pod=a sharing=exclusive", 1.0)]);
    let lines = send_holders(
        &mut harness,
        2,
        &[power, ("gpu_allocation_ratio pod=b sharing=exclusive", 1.0)],
    );
    assert_eq!(lines, ["POWER_USAGE pod=a stale", "POWER_USAGE pod=b 1"]);
}

#[test]
fn an_instances_holder_gets_its_readings_and_not_the_cards() {
    let samples = [
        ("gpu_allocation_ratio gpu_instance=1 pod=a sharing=mig", 0.4),
        ("gpu_memory_used_bytes gpu_instance=1", 0.0),
        ("gpu_memory_used_bytes gpu_instance=2", 0.0),
        ("gpu_power_watts", 1.0),
    ];
    assert_eq!(
        send_holders(&mut Harness::new::<Config>("to = 'dcgm'"), 1, &samples),
        ["FB_USED pod=a 0", "FB_USED 0", "POWER_USAGE 1"]
    );
}
