//! Tests of counter and histogram increases, and of their form in checkpoints.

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

fn shown(increase: &Increase) -> Batch {
    let mut out = Batch::default();
    increase.push(point(None, 0, Value::None), &mut out);
    out
}

#[test]
fn a_first_value_is_a_baseline_unless_its_start_shows_that_it_is_new() {
    for (start, expected) in [(None, 0.0), (Some(-5), 0.0), (Some(5), 70.0), (Some(10), 0.0)] {
        let increase = CounterState::default().increase(&point(start, 10, number(70.0)), at(0));
        assert_eq!(increase.unwrap().number, expected, "{start:?}");
    }
}

#[test]
fn a_reset_shows_in_a_fall_or_in_a_new_start() {
    let mut counter = CounterState::default();
    let mut increase = |start, time, value| {
        counter.increase(&point(start, time, number(value)), at(0)).map(|increase| increase.number)
    };
    assert_eq!(increase(Some(10), 10, 100.0), Ok(0.0));
    assert_eq!(increase(Some(10), 20, 130.0), Ok(30.0));
    assert_eq!(increase(Some(10), 15, 110.0), Err(NoIncrease::Old));
    assert_eq!(increase(None, 25, f64::NAN), Err(NoIncrease::Unusable));
    assert_eq!(increase(None, 30, 4.0), Ok(4.0));
    assert_eq!(increase(Some(35), 40, 9.0), Ok(9.0));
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

fn exponential(scale: i32, zero_threshold: f64, offset: i32, counts: &[u64]) -> Value<'_> {
    Value::Exponential(ExponentialHistogram {
        stats: Stats { count: counts.iter().sum(), ..Stats::default() },
        scale,
        zero_threshold,
        positive: Some(Buckets { offset, counts }),
        ..Default::default()
    })
}

#[test]
fn buckets_within_a_wider_zero_threshold_move_to_the_zero_bucket() {
    let mut total = None;
    // At scale 0, the buckets from index 0 end at 2, 4 and 8.
    for value in [exponential(0, 0.0, 0, &[1, 2, 3]), exponential(0, 4.0, 2, &[10])] {
        Increase::of(&point(None, 1, value)).unwrap().add_to(&mut total);
    }
    let out = shown(&total.unwrap());
    let Value::Exponential(merged) = out.get(0).value else { panic!() };
    assert_eq!((merged.zero_threshold, merged.zero_count), (4.0, 3));
    assert_eq!(merged.positive, Some(Buckets { offset: 2, counts: &[13] }));
}

#[test]
fn an_exponential_bucket_that_falls_or_vanishes_is_a_reset() {
    for after_reset in [exponential(0, 0.0, 0, &[1, 9]), exponential(0, 0.0, 1, &[9])] {
        let mut counter = CounterState::default();
        counter.increase(&point(None, 1, exponential(0, 0.0, 0, &[2, 2])), at(0)).unwrap();
        let increase = counter.increase(&point(None, 2, after_reset), at(0)).unwrap();
        assert_eq!(shown(&increase).get(0).value, after_reset);
    }
}

#[test]
fn distributions_keep_their_checkpoint_encoding() {
    let stats = Stats { count: 3, sum: Some(2.0), ..Stats::default() };
    let explicit = Value::Histogram(Histogram { stats, bounds: &[2.0], counts: &[1, 2] });
    let summary = Value::Summary(crate::Summary { count: 3, sum: 2.0, quantiles: &[] });
    let cases: [(_, &[u8]); 3] = [
        (
            explicit,
            b"\x12\x19\x08\x03\x11\0\0\0\0\0\0\0\x40\x1a\x08\0\0\0\0\0\0\0\x40\x22\x02\x01\x02",
        ),
        (summary, b"\x12\x0d\x08\x03\x11\0\0\0\0\0\0\0\x40\x30\x01"),
        (
            exponential(3, 0.0, -2, &[1, 0, 2]),
            b"\x12\x10\x08\x03\x2a\x0c\x08\x06\x22\x04\x08\x03\x10\x01\x22\x02\x10\x02",
        ),
    ];
    for (value, bytes) in cases {
        assert_eq!(Increase::of(&point(None, 1, value)).unwrap().encode_to_vec(), bytes);
        assert_eq!(shown(&Increase::decode(bytes).unwrap()).get(0).value, value);
    }
}

/// Counts measurements into buckets at `scale`. Each measurement is given as its index at scale 8.
fn buckets(measurements: &[i32], scale: i32) -> BTreeMap<i32, u64> {
    let mut buckets = BTreeMap::new();
    for index in measurements {
        *buckets.entry(index >> (8 - scale)).or_default() += 1;
    }
    buckets
}

proptest! {
    /// Checks that adding up several senders' increases gives one histogram of all their
    /// measurements. Each sender reports cumulative histograms, whose scale falls over time as an
    /// OpenTelemetry SDK's does.
    #[test]
    fn exponential_increases_add_up_to_one_histogram_of_every_measurement(
        senders in prop::collection::vec(
            prop::collection::vec((prop::collection::vec(-3000..3000i32, 1..6), 0..3i32), 1..4),
            1..4,
        ),
    ) {
        let (mut total, mut all) = (None, Vec::new());
        for steps in senders {
            let (mut counter, mut measurements, mut scale) = (CounterState::default(), Vec::new(), 8);
            for (time, (more, fall)) in (10..).zip(steps) {
                measurements.extend(more);
                scale -= fall;
                let sparse = buckets(&measurements, scale);
                let (offset, last) = (*sparse.keys().min().unwrap(), *sparse.keys().max().unwrap());
                let counts: Vec<_> = (offset..=last).map(|at| *sparse.get(&at).unwrap_or(&0)).collect();
                let value = Value::Exponential(ExponentialHistogram {
                    stats: Stats { count: measurements.len() as u64, ..Stats::default() },
                    scale,
                    positive: Some(Buckets { offset, counts: &counts }),
                    ..Default::default()
                });
                counter.increase(&point(Some(1), time, value), at(0)).unwrap().add_to(&mut total);
            }
            all.extend(measurements);
        }
        let out = shown(&total.unwrap());
        let Value::Exponential(merged) = out.get(0).value else { panic!() };
        let Buckets { offset, counts } = merged.positive.unwrap();
        let found = (offset..).zip(counts.iter().copied()).filter(|&(_, count)| count > 0).collect();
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
        let total = total.unwrap();
        prop_assert!(2 * total.heap_bytes() <= total.max_heap_bytes());
        let restored = Increase::decode(&*total.encode_to_vec()).unwrap();
        let (before, after) = (shown(&total), shown(&restored));
        prop_assert_eq!(before.get(0).value, after.get(0).value);
    }
}
