//! The series that Prometheus stores for one histogram or summary.

use gpupipe_model::{Batch, Histogram, Point, Stats, Summary, Value};

/// Every bucket bound or quantile that a series has had. The backend keeps those that it loses.
#[derive(Default)]
pub(super) struct Parts {
    /// As bits, sorted.
    bounds: Vec<u64>,
    summary: bool,
    has_sum: bool,
}

/// Its bounds as bits, and whether it has a sum.
fn shape<'a>(point: &Point<'a>) -> (impl Iterator<Item = u64> + 'a, bool) {
    let (bounds, quantiles, has_sum) = match point.value {
        Value::Histogram(h) => (h.bounds, &[][..], h.stats.sum.is_some()),
        Value::Summary(summary) => (&[][..], summary.quantiles, true),
        _ => Default::default(),
    };
    (bounds.iter().chain(quantiles.iter().map(|[rank, _]| rank)).map(|b| b.to_bits()), has_sum)
}

impl Parts {
    /// `None` for a point that is one series.
    pub(super) fn of(point: &Point<'_>) -> Option<Box<Self>> {
        let summary = matches!(point.value, Value::Summary(_));
        (summary || matches!(point.value, Value::Histogram(_))).then(|| {
            let mut parts = Box::new(Self { summary, ..Self::default() });
            parts.add(point);
            parts
        })
    }

    /// How many series `point` would add.
    pub(super) fn growth(&self, point: &Point<'_>) -> u32 {
        let (bounds, has_sum) = shape(point);
        let new = bounds.filter(|bound| self.bounds.binary_search(bound).is_err()).count();
        new as u32 + u32::from(has_sum && !self.has_sum)
    }

    pub(super) fn add(&mut self, point: &Point<'_>) {
        let (bounds, has_sum) = shape(point);
        self.bounds.extend(bounds);
        self.bounds.sort_unstable();
        self.bounds.dedup();
        self.has_sum |= has_sum;
    }

    /// Adds `marker` to `out`, in a shape that ends every part.
    pub(super) fn end(&self, marker: Point<'_>, out: &mut Batch) {
        let mut bounds: Vec<_> = self.bounds.iter().copied().map(f64::from_bits).collect();
        bounds.sort_unstable_by(f64::total_cmp);
        let quantiles: Vec<_> = bounds.iter().map(|&rank| [rank, 0.0]).collect();
        let counts = vec![0; bounds.len() + 1];
        let value = if self.summary {
            Value::Summary(Summary { count: 0, sum: 0.0, quantiles: &quantiles })
        } else {
            let stats = Stats { sum: self.has_sum.then_some(0.0), ..Stats::default() };
            Value::Histogram(Histogram { stats, bounds: &bounds, counts: &counts })
        };
        out.push(Point { value, ..marker });
    }
}
