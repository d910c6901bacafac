//! Tests of running totals: restarts, timestamps, limits and exponential buckets.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::{Buckets, ExponentialHistogram, Histogram, Labels, Metric, Number, Stats, Temporality};

fn at(seconds: u64) -> Timestamp {
    Timestamp(seconds * 1_000_000_000)
}

fn series(store: &mut Store, name: &str) -> SeriesId {
    let kind = Kind::Sum { temporality: Temporality::DELTA, monotonic: true };
    let key =
        store.plain_key(Metric { name: name.into(), kind, ..Metric::default() }, Labels::default());
    store.series(key)
}

fn delta(series: SeriesId, start: u64, time: u64, value: Value<'_>) -> Point<'_> {
    Point { start: at(start), value, ..Point::sample(series, at(time), 0.0) }
}

/// Adds deltas given as a start, a time and a value, and shows each total as `value@start`.
fn run(on_gap: OnGap, deltas: &[(u64, u64, f64)]) -> String {
    let (mut store, mut totals) = (Store::new(1 << 20), Accumulator::new(on_gap));
    let series = series(&mut store, "m");
    let add = |&(start, time, value)| {
        let point = Point { start: at(start), ..Point::sample(series, at(time), value) };
        match totals.add(&point, &store, at(100)) {
            Ok(Added { point, .. }) => match point.number() {
                Some(total) => format!("{total}@{}", point.start.0 / at(1).0),
                None => "stale".into(),
            },
            Err(refusal) => refusal.reason().into(),
        }
    };
    deltas.iter().map(add).collect::<Vec<_>>().join(" ")
}

#[test]
fn sums_follow_the_data_model() {
    let stale = f64::from_bits(crate::STALE_NAN);
    for (deltas, expected) in [
        (
            &[(1, 2, 5.0), (2, 3, 1.0), (2, 3, 1.0), (1, 2, 5.0)][..],
            "5@1 6@1 repeated out_of_order",
        ),
        (&[(1, 2, 5.0), (4, 5, 7.0), (5, 6, 1.0)], "5@1 7@4 8@4"),
        (&[(1, 3, 5.0), (1, 4, 7.0)], "5@1 7@3"),
        (&[(0, 2, 5.0), (0, 9, 1.0), (10, 10, 1.0)], "5@1 6@1 7@1"),
        (
            &[(1, 2, 5.0), (2, 3, f64::NAN), (2, 3, -1.0), (2, 3, 1.0)],
            "5@1 malformed malformed 6@1",
        ),
        (&[(1, 2, 5.0), (2, 3, stale), (1, 2, 5.0), (3, 4, 1.0)], "5@1 stale out_of_order 1@3"),
        (
            &[
                (3, 4, 1.0),
                (6, 7, 2.0),
                (4, 5, 4.0),
                (4, 5, 4.0),
                (1, 2, 8.0),
                (2, 4, 1.0),
                (5, 6, 1.0),
            ],
            "1@3 2@6 6@6 out_of_order 14@6 out_of_order 15@6",
        ),
        (
            &[(0, 5, 1.0), (0, 9, 2.0), (0, 7, 4.0), (0, 7, 4.0), (0, 5, 1.0)],
            "1@4 3@4 7@4 out_of_order out_of_order",
        ),
        (&[(1, 9999, 5.0), (2, 3, 1.0), (3, 4, 1.0)], "5@1 1@2 2@2"),
    ] {
        assert_eq!(run(OnGap::Restart, deltas), expected);
    }
    assert_eq!(run(OnGap::Continue, &[(1, 2, 5.0), (4, 5, 7.0), (3, 6, 1.0)]), "5@1 12@1 1@5");
}

#[test]
fn for_prometheus_each_point_and_each_0_has_a_millisecond_of_its_own() {
    let (mut store, mut totals) =
        (Store::new(1 << 20), Accumulator::new(OnGap::Restart).in_millis());
    let series = series(&mut store, "m");
    let micros = [(1, 5000), (5000, 5300), (5400, 5500), (5500, 5600), (20_000, 20_001)];
    let found = micros.map(|(start, time)| {
        let point = Point::sample(series, Timestamp(time * 1000), 1.0);
        let added = totals.add(&Point { start: Timestamp(start * 1000), ..point }, &store, at(0));
        let Added { point, zero_time, .. } = added.unwrap();
        (point.time.millis(), point.number().unwrap(), zero_time.map(Timestamp::millis))
    });
    let expected =
        [(5, 1.0, Some(1)), (6, 2.0, None), (8, 1.0, Some(7)), (9, 2.0, None), (20, 1.0, Some(19))];
    assert_eq!(found, expected);
}

#[test]
fn integers_stay_exact_and_new_bounds_begin_again() {
    let (mut store, mut totals) = (Store::new(1 << 20), Accumulator::new(OnGap::Restart));
    let (sum, histogram) = (series(&mut store, "sum"), series(&mut store, "histogram"));
    let mut check = |series, time, value, expected| {
        let point = delta(series, time - 1, time, value);
        assert_eq!(totals.add(&point, &store, at(0)).unwrap().point.value, expected);
    };
    let int = |value| Value::Number(Number::Int(value));
    check(sum, 2, int(1 << 60), int(1 << 60));
    check(sum, 3, int(1), int((1 << 60) + 1));
    check(sum, 4, int(i64::MAX), Value::Number(Number::Double(9.0 * 2f64.powi(60))));

    let of = |bounds, counts: &'static [u64], [sum, min, max]: [f64; 3]| {
        let (sum, min, max) = (Some(sum), Some(min), Some(max));
        let stats = Stats { count: counts.iter().sum(), sum, min, max };
        Value::Histogram(Histogram { stats, bounds, counts })
    };
    let (first, other) = (of(&[1.0], &[1, 0], [0.5; 3]), of(&[2.0], &[0, 1], [3.0; 3]));
    check(histogram, 2, first, first);
    check(histogram, 3, of(&[1.0], &[0, 1], [3.0; 3]), of(&[1.0], &[1, 1], [3.5, 0.5, 3.0]));
    check(histogram, 4, other, other);
}

#[test]
fn a_flood_costs_no_established_total_and_expires() {
    let (mut store, mut totals) = (Store::new(1 << 16), Accumulator::new(OnGap::Restart));
    let all: Vec<_> = (0..1000).map(|n| series(&mut store, &format!("m{n}"))).collect();
    let add = |totals: &mut Accumulator, series, time| {
        let point = Point::sample(series, at(time), 1.0);
        totals.add(&point, &store, at(time)).map(|added| added.point.number())
    };
    let taken = all.iter().filter(|&&series| add(&mut totals, series, 1).is_ok()).count();
    assert!((50..500).contains(&taken), "{taken}");
    assert_eq!(add(&mut totals, all[999], 2), Err(Refusal::Full));
    totals.expire(at(4000));
    assert_eq!(totals.series(), taken, "an outage expires nothing");
    for minute in 0..15 {
        assert_eq!(add(&mut totals, all[0], 4000 + 60 * minute), Ok(Some(minute as f64 + 2.0)));
    }
    totals.expire(at(5000));
    assert_eq!((totals.series(), add(&mut totals, all[999], 5000)), (1, Ok(Some(1.0))));
    totals.expire(at(5000) + MAX_IDLE);
    assert_eq!(totals.series(), 0);
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_exponential_total_has_every_count_in_the_bucket_that_holds_its_own(
        deltas in vec((-4..20i32, prop_oneof![-400..400i32, i32::MIN..i32::MAX - 9], vec(0..3u64, 0..9)), 1..6),
    ) {
        let (mut store, mut totals) = (Store::new(1 << 20), Accumulator::new(OnGap::Restart));
        let series = series(&mut store, "m");
        for (nth, (scale, offset, counts)) in deltas.iter().enumerate() {
            let negative = Some(Buckets { offset: *offset, counts });
            let value = Value::Exponential(ExponentialHistogram { scale: *scale, negative, ..Default::default() });
            let point = delta(series, nth as u64 + 1, nth as u64 + 2, value);
            let Value::Exponential(total) = totals.add(&point, &store, at(0)).unwrap().point.value else {
                panic!("it changed its kind")
            };
            let mut expected = BTreeMap::new();
            for (scale, offset, counts) in &deltas[..=nth] {
                for (index, count) in (i64::from(*offset)..).zip(counts).filter(|(_, count)| **count > 0) {
                    *expected.entry(index >> (scale - total.scale)).or_insert(0) += count;
                }
            }
            let Buckets { offset, counts } = total.negative.unwrap_or_default();
            let found = (i64::from(offset)..).zip(counts.iter().copied()).filter(|(_, count)| *count > 0);
            prop_assert_eq!(found.collect::<BTreeMap<_, _>>(), expected);
            prop_assert!(counts.len() <= 320 && total.positive.is_none());
        }
    }
}

#[test]
fn one_delta_from_the_future_costs_only_itself() {
    let once = [(90, 91, 1.0), (391, 392, 2.0), (391, 392, 2.0), (92, 93, 4.0)];
    assert_eq!(run(OnGap::Continue, &once), "1@90 too_far_ahead too_far_ahead 5@90");
    let steadily = [(90, 91, 1.0), (391, 392, 2.0), (392, 393, 4.0), (393, 394, 8.0)];
    assert_eq!(run(OnGap::Continue, &steadily), "1@90 too_far_ahead 5@90 13@90");
}
