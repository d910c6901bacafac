//! Tests that no reload changes a total.

use gpupipe_model::{Batch, Histogram, Kind, Point, Stats, Temporality, Value};
use proptest::prelude::*;

use crate::budget::Config;
use crate::testing::{FakeBackend, Harness, STALE, at};

/// Each has room for a total of every metric.
const CONFIGS: [&str; 9] = [
    "max_series = 1000",
    "max_series = 30\nfold_reserve = 0.5",
    "max_series = 31\nfold_reserve = 0.5\nfold_interval = '4s'",
    "max_series = 20\nfold_reserve = 1.0\nshed = ['pod']\nfold_interval = '25s'",
    "max_series = 40\nfold_reserve = 0.7\nshed = ['gpu', 'pod']\nkeep = ['t']",
    "max_series = 20\noverflow = 'report'\nfold_reserve = 0.6",
    "tenant_label = 't'\nmax_series_per_tenant = 20\nfold_reserve = 0.6\nshed = ['pod']",
    "tenant_label = 't'\nmax_series_per_tenant = 20\nfold_reserve = 0.6\nshed = ['pod']\ntenants = { 0 = 99 }",
    "tenant_label = 'gpu'\nmax_series_per_tenant = 14\nfold_reserve = 0.8",
];
const PODS: i64 = 6;

/// A scrape of every pod. Each has a gauge, a counter, a delta and both kinds of histogram.
fn scrape(harness: &mut Harness, time: i64, has_failed: bool) -> Batch {
    let mut batch = Batch::default();
    for pod in 0..PODS {
        let labels = format!("t={} gpu={} pod={pod}", pod % 2, pod % 3);
        let count = 1000 + time * (pod + 1);
        let value = if has_failed { STALE } else { count as f64 };
        for name in ["w", "e_total", "h_bucket le=+Inf", "h_count"] {
            batch.push(Point::sample(harness.series(&format!("{name} {labels}")), at(time), value));
        }
        let delta = Kind::Sum { temporality: Temporality(1), monotonic: true };
        batch.push(Point::sample(harness.series_of(&format!("d {labels}"), delta), at(time), 1.0));
        let series =
            harness.series_of(&format!("o {labels}"), Kind::Histogram(Temporality::CUMULATIVE));
        let stats = Stats { count: count as u64, ..Stats::default() };
        let value = Value::Histogram(Histogram { stats, bounds: &[], counts: &[count as u64] });
        batch.push(Point { value, ..Point::sample(series, at(time), 0.0) });
    }
    batch
}

/// The sum that a query at `time` gives for the series of `selector`.
fn sum_at(backend: &FakeBackend, selector: &str, time: f64) -> f64 {
    let value = |points: &[(f64, Option<f64>)]| points.iter().rfind(|point| point.0 <= time)?.1;
    backend.select(selector).filter_map(|(_, points)| value(points)).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: ProptestConfig::default().cases / 8, ..Default::default() })]

    #[test]
    fn any_reloads_change_no_total(
        first in 0..CONFIGS.len(),
        scrapes in prop::collection::vec((prop::collection::vec(0..CONFIGS.len(), 0..3), 0..6u8), 1..8),
    ) {
        let mut harness = Harness::new::<Config>(CONFIGS[first]);
        let (mut out, mut truth) = (FakeBackend::default(), FakeBackend::default());
        let calm = (Vec::new(), 1);
        let mut time = 1;
        for (reloads, event) in [&calm].into_iter().chain(&scrapes).chain([&calm; 4]) {
            for &config in reloads {
                out.add(harness.reload::<Config>(CONFIGS[config], time));
            }
            let input = scrape(&mut harness, time, *event == 0);
            truth.add(harness.lines(&input));
            let passed = harness.process(time, input.iter());
            out.add(harness.lines(&passed));
            for now in time..time + 10 {
                out.add(harness.tick(now));
            }
            time += 10;
        }
        out.add(harness.flush(time - 1));

        for counter in ["e_total", "h_bucket", "h_count", "o_count"] {
            prop_assert_eq!(out.increase(counter), truth.increase(counter), "{}", counter);
        }
        let deltas = |backend: &FakeBackend| {
            backend.select("d").flat_map(|(_, points)| points).filter_map(|point| point.1).sum::<f64>()
        };
        prop_assert_eq!(deltas(&out), deltas(&truth));
        prop_assert_eq!(out.sum("w"), truth.sum("w"));
        // The gauges only rise. A fold shows a marker at its next point, so that time is left out.
        if scrapes.iter().all(|&(_, event)| event > 0) {
            for time in (0..time).map(|time| time as f64) {
                prop_assert!(sum_at(&out, "w", time) <= sum_at(&truth, "w", time), "at {}", time);
            }
        }
    }
}

#[test]
fn a_gauge_moves_at_one_timestamp_and_the_new_limit_holds() {
    let config = |limit| format!("max_series = {limit}\nfold_interval = '10s'");
    let mut harness = Harness::new::<Config>(&config(2));
    let mut out = FakeBackend::default();
    for (time, limit) in [(1, 2), (11, 9), (21, 2), (31, 2)] {
        harness.reload::<Config>(&config(limit), time);
        out.add(harness.submit(time, false, &[("w pod=1", time, 1.0), ("w pod=2", time, 2.0)]));
        out.add(harness.tick(time + 9));
    }
    assert_eq!(out.history("pod=2"), "2@11 stale@21");
    assert_eq!(out.history("otel_metric_overflow=true"), "2@10 stale@11 2@21 2@30 2@40");
    assert_eq!(harness.metric("gpupipe_budget_series", "limit"), 2.0);
}

#[test]
fn a_sample_that_was_folded_does_not_pass_when_it_is_sent_again() {
    let mut harness = Harness::new::<Config>("max_series = 1");
    harness.send(1, &[("e_total pod=1", 5.0)]);
    harness.reload::<Config>("max_series = 9", 2);
    assert_eq!(harness.send(11, &[("e_total pod=1", 6.0)]), ["e_total pod=1"]);
    assert_eq!(harness.send_at(12, 1, &[("e_total pod=1", 5.0)]), [""; 0]);
}

#[test]
fn a_lower_limit_under_drop_ends_the_series_that_no_longer_fit() {
    let mut harness = Harness::new::<Config>("max_series = 2\noverflow = 'drop'");
    harness.send(1, &[("a", 1.0), ("b", 1.0)]);
    harness.reload::<Config>("max_series = 1\noverflow = 'drop'", 2);
    assert_eq!(harness.submit(3, false, &[("b", 3, 1.0), ("a", 3, 1.0)]), ["b @3 stale", "a @3 1"]);
}
