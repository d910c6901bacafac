//! Compares the gauge outputs with a slow, obvious reference implementation, over generated input.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::{Config, config};
use crate::testing::{Harness, STALE, at};

const WINDOW: i64 = 60;

/// A generated input series.
#[derive(Debug)]
struct Series {
    tenant: u8,
    /// The series' values by second. The last is `None`, which is its stale marker.
    points: BTreeMap<i64, Option<f64>>,
}

impl Series {
    /// The time of the series' point at `index`, counted from 0.
    fn time_of(&self, index: usize) -> i64 {
        *self.points.keys().nth(index).unwrap()
    }

    /// The series' samples in the window that ends at `end`.
    fn samples(&self, end: i64) -> Vec<f64> {
        self.points.range(end - WINDOW + 1..=end).filter_map(|(_, value)| *value).collect()
    }

    /// The series' newest value at `second`, or `None` if the series is not live then.
    fn value_at(&self, second: i64) -> Option<f64> {
        let (_, value) = self.points.range(..=second).next_back()?;
        *value
    }
}

fn any_series() -> impl Strategy<Value = Series> {
    let values = prop::collection::vec(-1000..1000i32, 2..12);
    (0..2u8, 1..100i64, 1..WINDOW, values).prop_map(|(tenant, mut time, interval, values)| {
        let mut points = BTreeMap::new();
        for value in values {
            points.insert(time, Some(f64::from(value) / 8.0));
            time += interval;
        }
        points.insert(time, None);
        Series { tenant, points }
    })
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The value with which each live series of a group counts at `second`, in the window that ends at
/// `end`: the mean of the series' samples in that window, or with no samples, its newest value.
fn live_values(group: &[&Series], second: i64, end: i64) -> Vec<f64> {
    let warm_up_start = group.iter().map(|series| series.time_of(0)).min().unwrap();
    let warm_up_end = group.iter().map(|series| series.time_of(1)).min().unwrap();
    let mut values = Vec::new();
    for series in group {
        let first_time = series.time_of(0);
        let is_backdated = first_time < warm_up_end
            && first_time <= end
            && (warm_up_start..first_time).contains(&second);
        let newest = if is_backdated { Some(0.0) } else { series.value_at(second) };
        let Some(newest) = newest else { continue };
        let samples = series.samples(end);
        values.push(if samples.is_empty() { newest } else { mean(&samples) });
    }
    values
}

/// The `sum`, `avg`, `min`, `max`, `count` and `p75` of one group in the window that ends at `end`,
/// found by asking at each second which series are live. Empty if the window has no sample.
fn expected_outputs(group: &[&Series], end: i64) -> Vec<f64> {
    let mut samples_by_series: Vec<_> = group.iter().map(|series| series.samples(end)).collect();
    samples_by_series.retain(|samples| !samples.is_empty());
    if samples_by_series.is_empty() {
        return Vec::new();
    }
    let samples = samples_by_series.concat();
    let min = samples.iter().copied().fold(f64::INFINITY, f64::min);
    let max = samples.iter().copied().fold(f64::NEG_INFINITY, f64::max);

    let mut seconds: Vec<_> =
        (end - WINDOW..end).map(|second| live_values(group, second, end)).collect();
    seconds.retain(|values| !values.is_empty());
    if seconds.is_empty() {
        seconds.push(live_values(group, end, end));
    }
    let values = seconds.concat();
    let sum = values.iter().sum::<f64>() / seconds.len() as f64;

    let mut means: Vec<_> = samples_by_series.iter().map(|samples| mean(samples)).collect();
    means.sort_by(f64::total_cmp);
    let p75 = means[(means.len() - 1) * 3 / 4];
    vec![sum, mean(&values), min, max, means.len() as f64, p75]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    /// Checks that the gauge outputs equal those of the slow reference implementation, although the
    /// process restarts once. The samples of every other series arrive `delay` seconds late, which
    /// is within the grace period.
    #[test]
    fn outputs_equal_the_reference(
        input in prop::collection::vec(any_series(), 1..7),
        delay in 0..10i64,
        restart in 1..400i64,
    ) {
        let config = config("w", "'sum', 'avg', 'min', 'max', 'count', 'p75'");
        let mut harness = Harness::new::<Config>(&config);
        let mut results = BTreeMap::<_, Vec<f64>>::new();
        for now in 0..1100 {
            for (index, Series { tenant, points }) in input.iter().enumerate() {
                let time = if index % 2 == 1 { now - delay } else { now };
                if let Some(value) = points.get(&time) {
                    harness.send_at(now, time, &[(&format!("w t={tenant} node={index}"), value.unwrap_or(STALE))]);
                }
            }
            for point in harness.tick_batch(now).iter().filter(|point| !point.is_stale()) {
                let Ok(tenant) = harness.store.view(point.series).label("t").parse::<u8>() else { continue };
                results.entry((tenant, point.time)).or_default().push(point.number().unwrap());
            }
            if now == restart {
                harness.recover();
            }
            if now % 97 == 0 {
                harness.sweep();
            }
        }
        for tenant in 0..2 {
            let group: Vec<_> = input.iter().filter(|series| series.tenant == tenant).collect();
            for end in (1..18).map(|window| window * WINDOW) {
                let expected = expected_outputs(&group, end);
                let found = results.remove(&(tenant, at(end))).unwrap_or_default();
                let is_close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-9);
                prop_assert!(is_close && found.len() == expected.len(), "{tenant}@{end}: {found:?}, not {expected:?}");
            }
        }
        prop_assert!(results.is_empty());
    }
}
