//! Tests of the outputs that are computed from increases: `total`, `rate` and `histogram`.

use gpupipe_model::{FamilyType, Histogram, Kind, Metric, Point, Stats, Temporality, Value};
use proptest::prelude::*;

use super::{Config, config, results, sample_count};
use crate::testing::{FakeBackend, Harness, STALE, at};

const DELTA: Temporality = Temporality(1);

fn harness(metric: &str, outputs: &str) -> Harness {
    Harness::new::<Config>(&config(metric, outputs))
}

#[test]
fn a_total_adds_increases_and_a_new_pods_lifetime_value_is_no_spike() {
    let mut harness = harness("e_total", "'total', 'rate'");
    harness.send(10, &[("e_total t=a pod=old", 1e9)]);
    harness.send(40, &[("e_total t=a pod=old", 1e9 + 60.0)]);
    assert_eq!(
        results(harness.tick(70)),
        ["e:sum_total t=a @10 0", "e:sum_total t=a @60 60", "e_total:rate t=a @60 1"]
    );
    harness.send(70, &[("e_total t=a pod=old", STALE), ("e_total t=a pod=new", 2e9)]);
    harness.send(90, &[("e_total t=a pod=new", 2e9 + 25.0)]);
    harness.send(110, &[("e_total t=a pod=new", 5.0)]);
    harness.send(120, &[("e_total t=a pod=new", STALE)]);
    assert_eq!(
        results(harness.tick(130)),
        ["e:sum_total t=a @120 90", "e_total:rate t=a @120 0.5"]
    );
    assert_eq!(
        results(harness.tick(190)),
        ["e:sum_total t=a @180 stale", "e_total:rate t=a @180 stale"]
    );
    harness.tick(2000);
    harness.sweep();
    assert_eq!(harness.store.interned_series(), 0);
}

#[test]
fn short_lived_pods_count_in_full_if_they_say_when_they_began() {
    let mut harness = harness("jobs", "'total'");
    let mut out = FakeBackend::default();
    let kind = Kind::Sum { temporality: Temporality::CUMULATIVE, monotonic: true };
    harness.tick(0);
    for pod in 1..=20 {
        let series = harness.series_of(&format!("jobs t=a pod={pod}"), kind);
        let only = Point { start: at(pod * 10 - 5), ..Point::sample(series, at(pod * 10), 3.0) };
        // A sender's retry delivers the pod's only sample again, after the pod's stale marker.
        harness.process(pod * 10, [only, Point::stale(series, at(pod * 10 + 1)), only]);
        out.add(results(harness.tick(pod * 10)));
    }
    out.add(results(harness.tick(250)));
    assert_eq!(out.history("jobs:sum_total"), "0@10 18@60 36@120 54@180 60@240");
}

#[test]
fn a_late_increase_carries_into_the_next_window() {
    let mut harness = harness("e_total", "'total'");
    harness.send(10, &[("e_total t=a", 5.0)]);
    assert_eq!(results(harness.tick(70)), ["e:sum_total t=a @10 0", "e:sum_total t=a @60 0"]);
    harness.send_at(75, 50, &[("e_total t=a", 12.0), ("e_total t=a", STALE)]);
    assert_eq!(results(harness.tick(130)), ["e:sum_total t=a @120 7"]);
    assert_eq!(sample_count(&harness, "late"), 2.0);
}

#[test]
fn a_gauge_has_no_total_and_an_untyped_series_has_what_the_rule_asks_for() {
    let mut harness =
        Harness::new::<Config>("rules = [{ match = '{t=\"a\"}', outputs = ['total'] }]");
    harness.store.describe(Metric::prometheus("memory_total", FamilyType::Gauge));
    for (time, value) in [(10, 1.0), (50, 3.0)] {
        let names = ["memory_total", "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", "requests"];
        for name in names {
            harness.send(time, &[(&format!("{name} t=a"), value)]);
        }
    }
    assert_eq!(results(harness.tick(70)), ["requests:sum_total @10 0", "requests:sum_total @60 2"]);
    assert_eq!(sample_count(&harness, "unsupported"), 4.0);
}

#[test]
fn deltas_count_once_whatever_their_order_and_have_no_max() {
    let mut harness = harness("jobs", "'total', 'max'");
    let series = harness.series_of("jobs t=a", Kind::Sum { temporality: DELTA, monotonic: true });
    let points = [(30, 1.0), (10, 2.0), (30, 1.0), (10, 2.0), (40, f64::NAN), (50, 4.0)];
    harness.process(50, points.map(|(time, value)| Point::sample(series, at(time), value)));
    assert_eq!(results(harness.tick(70)), ["jobs:sum_total t=a @30 0", "jobs:sum_total t=a @60 7"]);
    assert_eq!(
        ["aggregated", "repeated", "not_finite"].map(|outcome| sample_count(&harness, outcome)),
        [3.0, 2.0, 1.0]
    );
}

#[test]
fn a_classic_histogram_is_matched_by_its_family_and_keeps_its_bounds() {
    let mut harness = harness("h", "'histogram'");
    for (time, pod, below, all) in
        [(10, 1, 5.0, 9.0), (10, 2, 0.0, 0.0), (50, 1, 6.0, 12.0), (50, 2, 2.0, 2.0)]
    {
        let lines = [
            ("h_bucket le=1", below),
            ("h_bucket le=+Inf", all),
            ("h_count", all),
            ("h_sum", all / 2.0),
        ];
        for (line, value) in lines {
            harness.send(time, &[(&format!("{line} t=a pod={pod}"), value)]);
        }
    }
    let mut lines = results(harness.tick(70));
    lines.retain(|line| !line.ends_with("@10 0"));
    assert_eq!(
        lines,
        [
            "h:histogram_bucket le=1 t=a @60 3",
            "h:histogram_bucket le=+Inf t=a @60 5",
            "h:histogram_count t=a @60 5",
            "h:histogram_sum t=a @60 2.5",
        ]
    );
}

#[test]
fn cumulative_and_delta_histograms_merge_and_end_in_every_bucket() {
    let mut harness = harness("h", "'histogram'");
    let mut out = FakeBackend::default();
    let cumulative = harness.series_of("h t=a pod=1", Kind::Histogram(Temporality::CUMULATIVE));
    let delta = harness.series_of("h t=a pod=2", Kind::Histogram(DELTA));
    for (series, time, counts, sum) in [
        (cumulative, 10, [50, 50], 1.0),
        (cumulative, 20, [51, 52], 3.0),
        (delta, 20, [10, 20], f64::NAN),
        (cumulative, 30, [0, 4], 8.0),
    ] {
        let stats = Stats { count: counts.iter().sum(), sum: Some(sum), ..Stats::default() };
        let value = Value::Histogram(Histogram { stats, bounds: &[1.0], counts: &counts });
        harness.process(time, [Point { value, ..Point::sample(series, at(time), 0.0) }]);
    }
    out.add(results(harness.tick(400)));
    let parts = ["le=1", "le=inf", "h:histogram_count", "h:histogram_sum"];
    assert_eq!(
        parts.map(|part| out.history(part)),
        [11, 37, 37, 10].map(|n| format!("0@10 {n}@60 stale@120"))
    );
}

#[test]
fn histograms_are_refused_once_their_memory_is_full() {
    let mut harness = harness("h", "'histogram'");
    harness.store = gpupipe_model::store::Store::new(4 << 20);
    let value = Value::Histogram(Histogram {
        bounds: &[1.0; 1000],
        counts: &[0; 1001],
        ..Histogram::default()
    });
    for (time, tenant) in (0..100).map(|tenant| (1, tenant)).chain([(2, 0)]) {
        let series = harness.series_of(&format!("h t={tenant}"), Kind::Histogram(DELTA));
        harness.process(time, [Point { value, ..Point::sample(series, at(time), 0.0) }]);
    }
    // New histograms may take 768 KiB, which is room for 19 of them at 40 kB each. So 20 samples
    // are aggregated: one from each of those 19, and a second from the first histogram.
    assert_eq!(
        ["aggregated", "store_full"].map(|outcome| sample_count(&harness, outcome)),
        [20.0, 81.0]
    );
}

#[test]
fn a_counter_is_remembered_across_a_gap_of_hours() {
    let mut harness = harness("e_total", "'total', 'increase'");
    let mut out = FakeBackend::default();
    for (time, value) in [(10, 100.0), (50, 110.0), (7210, 500.0), (7250, 510.0)] {
        out.add(harness.tick(time));
        harness.sweep();
        harness.send(time, &[("e_total t=a", value)]);
    }
    out.add(harness.tick(7270));
    assert_eq!(out.increase("e:sum_total"), 410.0);
    assert_eq!(out.sum("e_total:increase"), 400.0);
}

/// One sample of a generated counter.
#[derive(Clone, Copy)]
struct Delivery {
    arrives_at: i64,
    time: i64,
    pod: usize,
    value: f64,
}

/// What happens at one step of a generated counter. Any other event number is an ordinary sample.
const RESET: u8 = 0;
const DELAY_PAST_GRACE: u8 = 1;
const FAILED_SCRAPE: u8 = 2;
const REPEAT: u8 = 3;

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    /// Checks that the `total` output ends at the sum of all increases of some generated counters,
    /// although the process restarts once. Each counter has a start time and some steps. A step is
    /// the time since the last sample, the increase, and a number that picks an event.
    #[test]
    fn a_total_ends_at_the_sum_of_every_increase(
        pods in prop::collection::vec((0..200i64, prop::collection::vec((2..90i64, 0..50u32, 0..8u8), 1..10)), 1..6),
        restart in 1..600i64,
    ) {
        let mut deliveries = Vec::new();
        let mut expected = 0.0;
        for (pod, (start, steps)) in pods.into_iter().enumerate() {
            let mut sample = Delivery { arrives_at: start, time: start, pod, value: 1e6 };
            deliveries.push(sample);
            for (gap, increase, event) in steps {
                let increase = f64::from(increase);
                expected += increase;
                sample.time += gap;
                if event == RESET && increase < sample.value {
                    sample.value = 0.0;
                }
                sample.value += increase;
                let delay = if event == DELAY_PAST_GRACE { 100 } else { 0 };
                sample.arrives_at = sample.arrives_at.max(sample.time + delay);
                if event == FAILED_SCRAPE {
                    deliveries.push(Delivery { time: sample.time - 1, value: STALE, ..sample });
                }
                deliveries.push(sample);
                if event == REPEAT {
                    deliveries.push(sample);
                }
            }
        }

        let config = config("e_total", "'total', 'rate'");
        let mut harness = Harness::new::<Config>(&config);
        let mut out = FakeBackend::default();
        for now in 0..1500 {
            for sample in deliveries.iter().filter(|sample| sample.arrives_at == now) {
                let series = format!("e_total t=a pod={}", sample.pod);
                harness.send_at(now, sample.time, &[(&series, sample.value)]);
            }
            if now == restart {
                harness.recover();
            }
            out.add(harness.tick(now));
        }
        let values = |name| out.select(name).flat_map(|(_, points)| points).filter_map(|&(_, value)| value);
        prop_assert!(values("e:sum_total").is_sorted());
        prop_assert_eq!(values("e:sum_total").last(), Some(expected));
        prop_assert!((values("e_total:rate").sum::<f64>() * 60.0 - expected).abs() < 1e-6);
    }
}
