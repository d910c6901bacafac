//! Tests of the verdicts for one card, from series in the portable schema.

use std::ops::Range;

use super::Config;
use crate::testing::{FakeBackend, Harness, STALE};

const CARD: &str = "gpu=0 gpu_uuid=U job=j";
const NONE: [&str; 0] = [];

/// A `gpu_diagnose` processor, and the verdicts that it has written.
struct Diagnosis {
    harness: Harness,
    out: FakeBackend,
}

/// The samples for a device with these kernel, SM, tensor and DRAM activity ratios.
fn load([kernel, sm, tensor, dram]: [f64; 4]) -> Vec<(&'static str, f64)> {
    vec![
        ("gpu_kernel_active_ratio", kernel),
        ("gpu_sm_active_ratio", sm),
        ("gpu_tensor_active_ratio", tensor),
        ("gpu_dram_active_ratio", dram),
    ]
}

const TRAINING: [f64; 4] = [1.0, 0.9, 0.6, 0.5];

impl Diagnosis {
    fn new(config: &str) -> Self {
        Self { harness: Harness::new::<Config>(config), out: FakeBackend::default() }
    }

    /// Sends samples every ten seconds, and gives the verdicts at the end.
    fn run(
        &mut self,
        times: Range<i64>,
        samples: impl Fn(i64) -> Vec<(&'static str, f64)>,
    ) -> Vec<String> {
        for time in times.step_by(10) {
            let samples: Vec<_> = samples(time)
                .into_iter()
                .map(|(series, value)| (format!("{series} {CARD}"), time, value))
                .collect();
            let lines = self.harness.submit(time, false, &samples).split_off(samples.len());
            self.out.add([lines, self.harness.tick(time)].concat());
            self.harness.sweep();
        }
        self.out
            .live("gpu_verdict", "gpu_instance verdict")
            .iter()
            .map(|line| line.replace(" 1", ""))
            .collect()
    }

    /// How many times a verdict has begun.
    fn verdict_starts(&self) -> usize {
        let begins = |points: &Vec<(f64, Option<f64>)>| {
            points.split(|point| point.1.is_none()).filter(|run| !run.is_empty()).count()
        };
        self.out.0.values().map(begins).sum()
    }
}

#[test]
fn each_kind_of_workload_gets_its_verdict() {
    for (activity, expected) in [
        ([0.0, 0.0, 0.0, 0.0], &["idle"][..]),
        ([1.0, 0.01, 0.0, 0.0], &["looks_busy"]),
        (TRAINING, &["compute_bound"]),
        // These ratios are typical of LLM decoding.
        ([1.0, 0.9, 0.01, 0.9], &["memory_bound"]),
        ([1.0, 0.9, 0.0, 0.3], &["tensor_cores_unused"]),
        ([0.5, 0.3, 0.1, 0.2], &[]),
        ([1.0, 0.0, 0.0, 0.0], &["profiling_silent"]),
    ] {
        let mut diagnosis = Diagnosis::new("");
        assert_eq!(diagnosis.run(0..140, |_| load(activity)), NONE, "it is too early");
        assert_eq!(diagnosis.run(140..200, |_| load(activity)), expected, "{activity:?}");
        assert!(
            diagnosis
                .out
                .0
                .keys()
                .all(|series| series.contains("action=") && series.contains(CARD))
        );
    }
    assert_eq!(Diagnosis::new("").run(0..300, |_| vec![("gpu_kernel_active_ratio", 1.0)]), NONE);
    assert_eq!(
        Diagnosis::new("idle_below = 0.6\nwindow = '1m'")
            .run(0..60, |_| load([0.5, 0.3, 0.1, 0.2])),
        ["idle"]
    );
}

#[test]
fn each_mig_instance_has_its_own() {
    let samples = |_| {
        vec![
            ("gpu_engine_active_ratio gpu_instance=2", 0.0),
            ("gpu_tensor_active_ratio gpu_instance=9", 0.7),
        ]
    };
    assert_eq!(Diagnosis::new("").run(0..300, samples), ["2 idle", "9 compute_bound"]);
}

#[test]
fn verdicts_do_not_flap() {
    // DRAM activity drifts across its threshold, more slowly than the window moves.
    let mut diagnosis = Diagnosis::new("");
    diagnosis.run(0..7200, |time| load([1.0, 0.6, 0.1, 0.85 + 0.04 * (time as f64 / 300.0).cos()]));
    assert_eq!(diagnosis.verdict_starts(), 1);

    // A training job pauses for one minute in ten to save its state.
    let mut diagnosis = Diagnosis::new("");
    diagnosis.run(0..7200, |time| load(if time % 600 >= 540 { [0.0; 4] } else { TRAINING }));
    assert_eq!(diagnosis.verdict_starts(), 1);

    // The card overheats every few minutes.
    let mut diagnosis = Diagnosis::new("");
    diagnosis.run(0..7200, |time| {
        vec![("gpu_throttle_reasons", if time % 500 < 30 { 64.0 } else { 0.0 })]
    });
    assert_eq!(diagnosis.verdict_starts(), 1);
}

#[test]
fn a_verdict_follows_a_lasting_change_and_ends_with_its_device() {
    let mut diagnosis = Diagnosis::new("");
    assert_eq!(diagnosis.run(0..600, |_| load(TRAINING)), ["compute_bound"]);
    assert_eq!(diagnosis.run(600..1020, |_| load([0.0; 4])), ["idle"]);
    // One failed scrape does not end the verdict.
    diagnosis.run(1020..1030, |_| load([STALE; 4]));
    assert_eq!(diagnosis.run(1030..1100, |_| load([0.0; 4])), ["idle"]);
    assert_eq!(diagnosis.verdict_starts(), 2);
    diagnosis.run(1100..1110, |_| load([STALE; 4]));
    assert_eq!(diagnosis.run(1110..1200, |_| Vec::new()), NONE);
    diagnosis.run(1200..2200, |_| Vec::new());
    assert_eq!(diagnosis.harness.store.interned_series(), 0);
}

#[test]
fn a_verdict_does_not_come_back_after_a_gap() {
    let mut diagnosis = Diagnosis::new("");
    diagnosis.run(0..400, |_| load([0.0; 4]));
    diagnosis.run(400..1000, |_| Vec::new());
    assert_eq!(diagnosis.run(1000..1120, |_| load(TRAINING)), NONE);
}

#[test]
fn each_fault_gets_its_verdict_and_loses_it() {
    type Value = fn(f64) -> f64;
    let cases: [(&str, Value, &[&str]); 13] = [
        ("gpu_throttle_reasons", |_| 1.0, &[]),
        ("gpu_throttle_reasons", |_| 4.0, &["power_capped"]),
        ("gpu_throttle_reasons", |_| 32.0, &["thermal_throttling"]),
        ("gpu_throttle_reasons", |_| 72.0, &["thermal_throttling"]),
        ("gpu_throttle_reasons", |_| 136.0, &["hardware_throttling"]),
        (
            "gpu_throttle_seconds_total reason=thermal",
            |time| 900.0 + time / 10.0,
            &["thermal_throttling"],
        ),
        ("gpu_throttle_seconds_total reason=power", |time| time * 0.9, &["power_capped"]),
        ("gpu_throttle_seconds_total reason=power", |time| 900.0 + time / 10.0, &[]),
        ("gpu_ecc_errors_total type=correctable", |time| time / 10.0, &["ecc_errors_rising"]),
        ("gpu_ecc_errors_total type=correctable", |_| 5000.0, &[]),
        ("gpu_row_remap_failed", |_| 1.0, &["remap_failed"]),
        ("gpu_xid_errors_total xid=13 severity=warning", |time| time, &[]),
        ("gpu_profiling_up reason=paused", |_| 0.0, &[]),
    ];
    for (series, value, expected) in cases {
        let mut diagnosis = Diagnosis::new("");
        assert_eq!(
            diagnosis.run(0..300, |time| vec![(series, value(time as f64))]),
            expected,
            "{series}"
        );
        let calm = if series.contains("_total") { value(290.0) } else { 0.0 };
        assert_eq!(diagnosis.run(300..1000, |_| vec![(series, calm)]), NONE, "{series}");
    }
    assert_eq!(
        Diagnosis::new("").run(0..10, |_| vec![("gpu_profiling_up reason=silent", 0.0)]),
        ["profiling_silent"]
    );
}

#[test]
fn a_critical_xid_is_shown_at_once_and_for_its_hold() {
    let mut diagnosis = Diagnosis::new("");
    let xid = "gpu_xid_errors_total xid=79 severity=critical";
    assert_eq!(diagnosis.run(0..100, |_| vec![(xid, 0.0)]), NONE);
    assert_eq!(diagnosis.run(100..110, |_| vec![(xid, 1.0)]), ["critical_xid"]);
    assert_eq!(diagnosis.run(110..3700, |_| vec![(xid, 1.0)]), ["critical_xid"]);
    assert_eq!(diagnosis.run(3700..3740, |_| vec![(xid, 1.0)]), NONE);
    let rare = "gpu_xid_errors_total xid=171 severity=critical";
    assert_eq!(diagnosis.run(3740..3750, |_| vec![(rare, 1.0)]), ["critical_xid"]);
    assert_eq!(
        Diagnosis::new("").run(0..100, |_| vec![(xid, 1.0)]),
        NONE,
        "a restart raises no old one"
    );
}

#[test]
fn a_backlog_gets_the_verdicts_that_it_would_have_had() {
    let activity = |time| load(if time < 900 { TRAINING } else { [0.0; 4] });
    let mut live = Diagnosis::new("");
    let mut late = Diagnosis::new("");
    live.run(0..1800, activity);
    let series = |nth: usize| {
        (0..1800).step_by(10).map(move |time| {
            (format!("{} {CARD}", activity(time)[nth].0), time, activity(time)[nth].1)
        })
    };
    let backlog: Vec<_> = (0..4).flat_map(series).collect();
    late.out.add(late.harness.submit(1800, false, &backlog).split_off(backlog.len()));
    assert_eq!((&late.out.0, late.verdict_starts()), (&live.out.0, 2));
}
