//! The point of 0 with which a total begins.

use crate::{ExponentialHistogram, Histogram, Number, Point, Stats, Timestamp, Value};

/// Calls `use_zero` with a point at `time` that has the series and buckets of `total`, and has
/// counted nothing.
pub fn with_zero<R>(
    total: &Point<'_>,
    time: Timestamp,
    use_zero: impl FnOnce(Point<'_>) -> R,
) -> R {
    let empty = |stats: Stats| Stats { sum: stats.sum.map(|_| 0.0), ..Stats::default() };
    let zero = Point::sample(total.series, time, 0.0);
    let counts;
    let value = match total.value {
        Value::Histogram(histogram) => {
            counts = vec![0; histogram.counts.len()];
            let stats = empty(histogram.stats);
            Value::Histogram(Histogram { stats, counts: &counts, ..histogram })
        }
        Value::Exponential(ExponentialHistogram { stats, scale, zero_threshold, .. }) => {
            let stats = empty(stats);
            Value::Exponential(ExponentialHistogram {
                stats,
                scale,
                zero_threshold,
                ..Default::default()
            })
        }
        Value::Number(Number::Int(_)) => Value::Number(Number::Int(0)),
        _ => zero.value,
    };
    use_zero(Point { value, ..zero })
}
