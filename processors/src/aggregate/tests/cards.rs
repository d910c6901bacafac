//! Tests that a card counts once, however many senders report it.

use super::{Config, RATIO, line, output};
use crate::testing::{FakeBackend, Harness, STALE};

const CONFIG: &str = "rules = [{ match = 'gpu_power_watts', outputs = ['sum', 'count', 'samples'] }, \
    { match = 'gpu_energy_joules_total', outputs = ['total', 'rate'] }]";

/// The number of cards or other things that series with these labels count as.
fn count(metric: &str, labels: &[&str]) -> f64 {
    let mut harness =
        Harness::new::<Config>("rules = [{ match = '{__name__!=\"\"}', outputs = ['count'] }]");
    for labels in labels {
        harness.send(30, &[(&format!("{metric} {labels}"), 1.0)]);
    }
    let mut out = FakeBackend::default();
    out.add(harness.tick(70));
    out.sum(&format!("{metric}:count"))
}

#[test]
fn series_count_once_if_they_are_of_one_card_and_metric() {
    for (metric, first, second, expected) in [
        ("gpu_power_watts", "gpu_uuid=GPU-a scraper=1", "gpu_uuid=GPU-a type=other", 1.0),
        (
            "gpu_power_watts",
            "gpu_uuid=GPU-a gpu=0 node=n",
            "UUID=GPU-a gpu=0 Hostname=dcgm-exporter-x",
            1.0,
        ),
        ("gpu_power_watts", "gpu_uuid=GPU-a gpu=0 node=n", "gpu=0 node=n job=other", 1.0),
        ("gpu_power_watts", "gpu_uuid=GPU-a gpu=0 node=n", "gpu_uuid=GPU-a gpu=0 node=m", 2.0),
        ("gpu_power_watts", "gpu=0 node=n", "gpu=1 node=n", 2.0),
        ("gpu_power_watts", "gpu=0 node=n cluster=1", "gpu=0 node=n cluster=2", 2.0),
        ("gpu_power_watts", "gpu=0 scraper=1", "gpu=0 scraper=2", 2.0),
        (
            "DCGM_FI_DEV_POWER_USAGE",
            "UUID=GPU-a GPU_I_ID=1 pod=a",
            "UUID=GPU-a GPU_I_ID=2 pod=b",
            1.0,
        ),
        (
            "gpu_memory_used_bytes",
            "gpu_uuid=GPU-a gpu_instance=1",
            "gpu_uuid=GPU-a gpu_instance=2",
            2.0,
        ),
        ("gpu_allocation_ratio", "gpu_uuid=GPU-a pod=a", "gpu_uuid=GPU-a pod=b", 2.0),
        (
            "gpu_allocation_ratio",
            "gpu_uuid=GPU-a pod=a",
            "gpu_uuid=GPU-a exported_pod=a pod=b",
            1.0,
        ),
        ("gpu_xid_errors_total", "gpu_uuid=GPU-a xid=13", "gpu_uuid=GPU-a xid=79", 2.0),
        (
            "gpu_ecc_errors_total",
            "gpu_uuid=GPU-a type=correctable",
            "gpu_uuid=GPU-a type=uncorrectable",
            2.0,
        ),
        ("requests", "gpu_uuid=GPU-a scraper=1", "gpu_uuid=GPU-a scraper=2", 2.0),
    ] {
        assert_eq!(count(metric, &[first, second]), expected, "{metric} {first}, {second}");
        assert_eq!(count(metric, &[second, first]), expected, "{metric} {second}, {first}");
    }
}

#[test]
fn the_loss_of_one_of_two_senders_causes_no_gap_and_no_spike() {
    for (intervals, offset, sends_marker) in [
        ([10, 10], 0.0, false),
        ([10, 30], 1e9, false),
        ([30, 5], -1e5, true),
        ([15, 60], 1e9, true),
    ] {
        for lost in [0, 1] {
            let out = output(CONFIG, 610, |now| {
                let mut lines = Vec::new();
                for sender in [0, 1] {
                    let interval = intervals[sender];
                    let is_down = sender == lost && (200..400).contains(&now);
                    let is_marker = is_down && sends_marker && now - interval < 200;
                    if now % interval != 1 + 3 * sender as i64 || is_down && !is_marker {
                        continue;
                    }
                    let labels = format!("gpu_uuid=GPU-a job={sender}");
                    let energy = 1e6 + 500.0 * now as f64 + offset * sender as f64;
                    for (metric, value) in
                        [("gpu_power_watts", 500.0), ("gpu_energy_joules_total", energy)]
                    {
                        lines.push(line(
                            &format!("{metric} {labels}"),
                            now,
                            if is_marker { STALE } else { value },
                        ));
                    }
                }
                lines
            });
            let case = format!("{intervals:?}, sender {lost} lost");
            let each_window =
                |value| Vec::from_iter((1..=10).map(|n| format!("{value}@{}", n * 60))).join(" ");
            assert_eq!(out.history("gpu_power_watts:sum"), each_window(500), "{case}");
            assert_eq!(out.history("gpu_power_watts:count"), each_window(1), "{case}");
            assert_eq!(out.history(&format!("{RATIO} rule=1")), each_window(1), "{case}");
            // The total ends at the last sample of the sender that is left.
            let last_sample = 600 - intervals[1 - lost] + 1 + 3 * (1 - lost as i64);
            let total = out.increase("gpu_energy_joules:sum_total");
            assert!((total - 500.0 * (last_sample - 1) as f64).abs() < 1e-3, "{case}: {total}");
        }
    }
}

#[test]
fn a_second_sender_adds_no_samples() {
    let out = output(CONFIG, 130, |now| match now % 10 {
        phase @ (1 | 6) => {
            vec![line(&format!("gpu_power_watts gpu_uuid=GPU-a from={phase}"), now, 1.0)]
        }
        _ => Vec::new(),
    });
    assert_eq!(out.history("gpu_power_watts:samples"), "6@60 6@120");
}
