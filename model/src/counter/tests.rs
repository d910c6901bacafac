use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::store::SeriesId;
use crate::{Buckets, ExponentialHistogram, Histogram, Stats};

fn at(seconds: i64) -> Timestamp {
    Timestamp((1_800_000_000 + seconds) as u64 * 1_000_000_000)
}

fn point(start: Option<i64>, time: i64, value: Value<'_>) -> Point<'_> {
    let start = start.map_or(Timestamp(0), at);
    Point { start, value, ..Point::sample(SeriesId::PENDING, at(time), 0.0) }
}

fn number(value: f64) -> Value<'static> {
    Value::Number(Number::Double(value))
}

fn shown(amount: &Increase) -> Batch {
    let mut out = Batch::default();
    amount.push(point(None, 0, Value::None), &mut out);
    out
}

#[test]
fn a_first_value_is_a_baseline_unless_its_start_shows_that_it_is_new() {
    for (start, expected) in [(None, 0.0), (Some(-5), 0.0), (Some(5), 70.0), (Some(10), 0.0)] {
        let rise = CounterState::default().increase(&point(start, 10, number(70.0)), at(0));
        assert_eq!(rise.unwrap().number, expected, "{start:?}");
    }
}

#[test]
fn a_reset_shows_in_a_fall_or_in_a_new_start() {
    let mut counter = CounterState::default();
    let mut rise = |start, time, value| {
        counter.increase(&point(start, time, number(value)), at(0)).map(|rise| rise.number)
    };
    assert_eq!(rise(Some(10), 10, 100.0), Ok(0.0));
    assert_eq!(rise(Some(10), 20, 130.0), Ok(30.0));
    assert_eq!(rise(Some(10), 15, 110.0), Err(NoIncrease::Old));
    assert_eq!(rise(None, 25, f64::NAN), Err(NoIncrease::Unusable));
    assert_eq!(rise(None, 30, 4.0), Ok(4.0));
    assert_eq!(rise(Some(35), 40, 9.0), Ok(9.0));
}

#[test]
fn deltas_count_once_in_any_order() {
    let mut counter = CounterState::default();
    let times = [3, 1, 3, 2, 1].into_iter().chain(10..40).chain([2, 39]);
    let counted = times.filter(|&time| counter.delta(&point(None, time, number(1.0))).is_ok());
    assert_eq!(counted.count(), 33);
}

#[test]
fn other_bounds_count_under_the_next_one_up() {
    let mut total = None;
    for (bounds, counts) in
        [(&[1.0, 5.0][..], &[1, 1, 1][..]), (&[2.0, 5.0, 9.0], &[10, 20, 30, 40])]
    {
        let stats = Stats { count: counts.iter().sum(), sum: Some(2.0), ..Stats::default() };
        let value = Value::Histogram(Histogram { stats, bounds, counts });
        Increase::of(&point(None, 1, value)).unwrap().add_to(&mut total);
    }
    let stats = Stats { count: 103, sum: Some(4.0), ..Stats::default() };
    let expected = Histogram { stats, bounds: &[1.0, 5.0], counts: &[1, 31, 71] };
    assert_eq!(shown(&total.unwrap()).get(0).value, Value::Histogram(expected));
}

/// Measurements are given as their bucket at scale 8.
fn buckets(measurements: &[i32], scale: i32) -> BTreeMap<i32, u64> {
    let mut buckets = BTreeMap::new();
    measurements.iter().for_each(|index| *buckets.entry(index >> (8 - scale)).or_default() += 1);
    buckets
}

proptest! {
    /// Each sender reports all its measurements so far, at a scale that falls as an SDK's does.
    #[test]
    fn exponential_rises_add_up_to_one_histogram_of_every_measurement(
        senders in prop::collection::vec(
            prop::collection::vec((prop::collection::vec(-3000..3000i32, 1..6), 0..3i32), 1..4),
            1..4,
        ),
    ) {
        let (mut total, mut all) = (None, Vec::new());
        for steps in senders {
            let (mut counter, mut own, mut scale) = (CounterState::default(), Vec::new(), 8);
            for (time, (more, fall)) in (10..).zip(steps) {
                own.extend(more);
                scale -= fall;
                let sparse = buckets(&own, scale);
                let (offset, last) = (*sparse.keys().min().unwrap(), *sparse.keys().max().unwrap());
                let counts: Vec<_> = (offset..=last).map(|at| *sparse.get(&at).unwrap_or(&0)).collect();
                let value = Value::Exponential(ExponentialHistogram {
                    stats: Stats { count: own.len() as u64, ..Stats::default() },
                    scale,
                    positive: Some(Buckets { offset, counts: &counts }),
                    ..Default::default()
                });
                counter.increase(&point(Some(1), time, value), at(0)).unwrap().add_to(&mut total);
            }
            all.extend(own);
        }
        let out = shown(&total.unwrap());
        let Value::Exponential(merged) = out.get(0).value else { panic!() };
        let Buckets { offset, counts } = merged.positive.unwrap();
        let found = (offset..).zip(counts.iter().copied()).filter(|own| own.1 > 0).collect();
        prop_assert_eq!(buckets(&all, merged.scale), found);
        prop_assert!(counts.len() <= 320 && merged.stats.count == all.len() as u64);
    }

    #[test]
    fn no_exponential_histogram_causes_a_panic(
        shapes in prop::collection::vec((any::<i32>(), any::<i32>(), any::<[u64; 3]>(), any::<f64>()), 1..4),
    ) {
        let (mut counter, mut total) = (CounterState::default(), None);
        for (time, (scale, offset, counts, zero_threshold)) in (1..).zip(shapes) {
            let side = Some(Buckets { offset, counts: &counts });
            let value = Value::Exponential(ExponentialHistogram {
                scale, zero_threshold, positive: side, negative: side, ..Default::default()
            });
            counter.increase(&point(Some(0), time, value), at(-1)).unwrap().add_to(&mut total);
        }
        prop_assert_eq!(shown(&total.unwrap()).len(), 1);
    }
}
