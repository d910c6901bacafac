//! Tracks how many series Prometheus stores for one OTLP histogram or summary.

use gpupipe_model::{Batch, Histogram, Point, Stats, Summary, Value};
use serde::{Deserialize, Serialize};

/// Every bucket bound or quantile that a series has had. Each stays a live series in the backend
/// when later points lack it, so a histogram whose bounds go from 1 and 2 to 1 and 5 has three.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct SeenBounds {
    /// The bits of each bound or quantile, sorted.
    bits: Vec<u64>,
    is_summary: bool,
    has_sum: bool,
}

/// The bits of each of a histogram's bucket bounds, or of each of a summary's quantiles.
fn bound_bits<'a>(point: &Point<'a>) -> impl Iterator<Item = u64> + 'a {
    let bounds = match point.value {
        Value::Histogram(histogram) => histogram.bounds,
        _ => &[],
    };
    let quantiles = match point.value {
        Value::Summary(summary) => summary.quantiles,
        _ => &[],
    };
    let quantiles = quantiles.iter().map(|[quantile, _]| quantile);
    bounds.iter().chain(quantiles).map(|bound| bound.to_bits())
}

fn has_sum(point: &Point<'_>) -> bool {
    match point.value {
        Value::Histogram(histogram) => histogram.stats.sum.is_some(),
        Value::Summary(_) => true,
        _ => false,
    }
}

impl SeenBounds {
    /// The bounds of a series' first point. `None` for a point that is a single series in
    /// Prometheus.
    pub(super) fn of(point: &Point<'_>) -> Option<Box<Self>> {
        let is_summary = match point.value {
            Value::Histogram(_) => false,
            Value::Summary(_) => true,
            _ => return None,
        };
        let mut bounds = Box::new(Self { is_summary, ..Self::default() });
        bounds.add(point);
        Some(bounds)
    }

    /// The number of series that `point` would add to the backend.
    pub(super) fn extra_cost(&self, point: &Point<'_>) -> u32 {
        let new_bounds = bound_bits(point).filter(|bits| self.bits.binary_search(bits).is_err());
        new_bounds.count() as u32 + u32::from(has_sum(point) && !self.has_sum)
    }

    pub(super) fn add(&mut self, point: &Point<'_>) {
        self.bits.extend(bound_bits(point));
        self.bits.sort_unstable();
        self.bits.dedup();
        self.has_sum |= has_sum(point);
    }

    /// Sends `marker` with every bound that has been seen, so that it ends all of their series.
    pub(super) fn emit_stale_marker(&self, marker: Point<'_>, out: &mut Batch) {
        let mut bounds: Vec<_> = self.bits.iter().copied().map(f64::from_bits).collect();
        bounds.sort_unstable_by(f64::total_cmp);
        if self.is_summary {
            let quantiles: Vec<_> = bounds.iter().map(|&quantile| [quantile, 0.0]).collect();
            let summary = Summary { count: 0, sum: 0.0, quantiles: &quantiles };
            out.push(Point { value: Value::Summary(summary), ..marker });
        } else {
            let counts = vec![0; bounds.len() + 1];
            let stats = Stats { sum: self.has_sum.then_some(0.0), ..Stats::default() };
            let histogram = Histogram { stats, bounds: &bounds, counts: &counts };
            out.push(Point { value: Value::Histogram(histogram), ..marker });
        }
    }
}
