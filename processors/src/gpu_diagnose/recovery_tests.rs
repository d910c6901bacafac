//! Tests that crashes, reloads, outages, repeats and changes of holder give the right verdicts.

use std::ops::Range;

use proptest::prelude::*;

use super::Config;
use crate::testing::{FakeBackend, Harness, STALE};

type Sample = (String, i64, f64);

const CARD: &str = "gpu=0 gpu_uuid=U node=n";

/// One scrape of a card that trains until 900 s, then hangs, and has a critical XID at 1,510 s.
fn scrape(time: i64) -> Vec<Sample> {
    let sm = if time < 900 { 0.9 } else { 0.01 };
    let samples = [
        ("gpu_kernel_active_ratio", 1.0),
        ("gpu_sm_active_ratio", sm),
        ("gpu_xid_errors_total xid=79 severity=critical", f64::from(time >= 1510)),
        ("gpu_ecc_errors_total type=correctable", (time.min(2000) / 10) as f64),
    ];
    samples.map(|(series, value)| (format!("{series} {CARD}"), time, value)).into()
}

fn scrapes(times: Range<i64>) -> Vec<Sample> {
    times.step_by(10).flat_map(scrape).collect()
}

struct Run {
    harness: Harness,
    out: FakeBackend,
}

impl Run {
    fn new() -> Self {
        Self { harness: Harness::new::<Config>(""), out: FakeBackend::default() }
    }

    fn submit(&mut self, now: i64, samples: &[Sample]) {
        self.out.add(self.harness.submit(now, false, samples).split_off(samples.len()));
        self.out.add(self.harness.tick(now));
    }

    /// Sends each scrape on time, with an allocation for each of `holders`.
    fn live(&mut self, times: Range<i64>, holders: &[&str]) -> &mut Self {
        for time in times.step_by(10) {
            let mut samples = scrape(time);
            for holder in holders {
                samples.push((format!("gpu_allocation_ratio {holder} {CARD}"), time, 1.0));
            }
            self.submit(time, &samples);
        }
        self
    }

    fn workload(&self) -> Vec<String> {
        self.out.live("kind=workload", "verdict")
    }
}

#[test]
fn an_outage_with_a_repeated_and_shuffled_backlog_changes_no_point() {
    let mut run = Run::new();
    run.live(0..400, &[]).harness.recover();
    run.harness.pause(3600);
    run.out.add(run.harness.tick(4000));
    for (nth, series) in (0..).zip(["xid", "kernel", "ecc", "sm"]) {
        for times in [2000..4000, 300..2000, 300..2000] {
            let mut backlog = scrapes(times);
            backlog.retain(|(name, ..)| name.contains(series));
            run.submit(4000 + nth * 3, &backlog);
        }
    }
    run.live(4000..4100, &[]);
    assert_eq!(run.out.0, Run::new().live(0..4100, &[]).out.0);
    assert!(run.out.history("verdict=critical_xid").starts_with("1@1510 1@1530"));
}

#[test]
fn scrapes_that_are_swapped_or_split_change_no_point() {
    let mut run = Run::new();
    run.live(0..100, &[]);
    for time in (100..2000).step_by(100) {
        for sample in [scrape(time + 10), scrape(time)].concat() {
            run.submit(time + 10, &[sample]);
        }
        run.live(time + 20..time + 100, &[]);
    }
    assert_eq!(run.out.0, Run::new().live(0..2000, &[]).out.0);
}

#[test]
fn a_critical_xid_does_not_wait_for_missing_series() {
    for (last, time) in [(1500, 1510), (1400, 1510)] {
        let mut run = Run::new();
        run.live(0..last + 10, &[]).submit(time, &scrape(time)[2..3]);
        run.submit(time + 5, &[]);
        assert_eq!(run.out.history("verdict=critical_xid"), "1@1510");
    }
}

#[test]
fn a_critical_xid_outlasts_a_restart_of_its_machine() {
    let mut run = Run::new();
    run.live(0..1600, &[]).submit(2900, &[]);
    assert_eq!(run.out.sum("verdict=critical_xid"), 0.0);
    assert_eq!(run.live(3000..3100, &[]).out.sum("verdict=critical_xid"), 1.0);
}

#[test]
fn a_reload_keeps_verdicts_and_readings() {
    let mut run = Run::new();
    run.live(0..1600, &[]);
    let windows = ["1h", "2m", "7m", "5m"];
    for (window, time) in windows.into_iter().zip((1600..).step_by(100)) {
        run.harness.reload::<Config>(&format!("window = '{window}'"), time);
        let verdicts = run.live(time..time + 100, &[]).out.live("gpu_verdict", "verdict");
        assert_eq!(verdicts, ["critical_xid 1", "ecc_errors_rising 1", "looks_busy 1"], "{window}");
    }
}

#[test]
fn a_new_holder_does_not_get_the_last_ones_verdict() {
    let mut run = Run::new();
    assert_eq!(run.live(0..900, &["pod=a"]).workload(), ["compute_bound 1"]);
    run.submit(900, &[(format!("gpu_allocation_ratio pod=a {CARD}"), 900, STALE)]);
    assert!(run.live(900..910, &["pod=b"]).workload().is_empty());
    assert_eq!(run.out.sum("verdict=ecc_errors_rising"), 1.0, "health is the device's");
    assert_eq!(run.live(910..1090, &["pod=b"]).workload(), ["looks_busy 1"]);
}

#[test]
fn a_further_sharer_or_a_second_sender_of_the_holder_ends_no_verdict() {
    let first = "pod=a sharing=time_sliced";
    for second in ["pod=b sharing=time_sliced", "pod=a job=other"] {
        let mut run = Run::new();
        run.live(0..400, &[first]).live(400..420, &[first, second]);
        assert_eq!(run.workload(), ["compute_bound 1"], "{second}");
    }
}

#[test]
fn held_samples_are_read_once_they_fill_their_share_of_memory() {
    let mut run = Run::new();
    run.live(0..100, &[]).harness.store.set_max_bytes(8 << 10);
    run.submit(1000, &scrapes(200..800));
    assert_eq!(run.harness.metric("gpupipe_diagnose_early_samples_total", "test"), 240.0);
    assert_eq!(run.workload(), ["compute_bound 1"]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn a_recovery_changes_no_output(
        steps in prop::collection::vec(
            (prop::collection::vec((0..6usize, 0..3usize, -25..5i64, 0..6u8), 0..12), 0..40i64, any::<bool>()),
            1..40,
        ),
    ) {
        let series = [
            "gpu_kernel_active_ratio",
            "gpu_sm_active_ratio",
            "gpu_xid_errors_total xid=79 severity=critical",
            "gpu_throttle_seconds_total reason=thermal",
            "gpu_allocation_ratio pod=a",
            "gpu_allocation_ratio pod=b",
        ];
        let senders = [CARD, "gpu=0 gpu_uuid=U node=m job=other", "rack=1"];
        let [mut steady, mut crashing] = [(); 2].map(|()| Harness::new::<Config>("window = '1m'"));
        let mut now = 100;
        for (request, elapsed, crashes) in steps {
            now += elapsed;
            let sample = |&(nth, sender, offset, value): &(usize, usize, i64, u8)| {
                let value = if value == 5 { STALE } else { f64::from(value) / 4.0 };
                (format!("{} {}", series[nth], senders[sender]), now + offset, value)
            };
            let samples: Vec<_> = request.iter().map(sample).collect();
            if crashes {
                crashing.recover();
            }
            prop_assert_eq!(steady.submit(now, false, &samples), crashing.submit(now, false, &samples));
            prop_assert_eq!(steady.tick(now), crashing.tick(now));
        }
    }
}
