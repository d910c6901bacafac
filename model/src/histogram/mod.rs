//! The one accumulator for histograms, with explicit or exponential buckets.
//!
//! There are two ways to add to a [`HistogramAccumulator`], and both use the same bucket arithmetic:
//! - [`add_delta`](HistogramAccumulator::add_delta) takes the next interval of one series, and
//!   refuses a change of bucket layout. [`cumulative`](crate::cumulative) uses it.
//! - [`merge`](HistogramAccumulator::merge) takes the increase of any series, and converts its
//!   buckets to the accumulator's layout. [`counter`](crate::counter) uses it.
//!
//! Counts saturate and sums stay finite, because senders choose the values.

mod explicit;
mod exponential;

use explicit::ExplicitBuckets;
use exponential::ExponentialBuckets;
pub(crate) use exponential::MAX_SPAN;

use serde::{Deserialize, Serialize};

use crate::{ExponentialHistogram, Histogram, Stats, Value};

/// A histogram that owns its buckets, and can be added to and subtracted from.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct HistogramAccumulator {
    stats: Stats,
    layout: Layout,
}

/// The buckets of either kind of histogram.
#[derive(Clone, Debug, Deserialize, Serialize)]
enum Layout {
    Explicit(ExplicitBuckets),
    Exponential(Box<ExponentialBuckets>),
}

impl From<Histogram<'_>> for HistogramAccumulator {
    fn from(Histogram { stats, bounds, counts }: Histogram<'_>) -> Self {
        let buckets = ExplicitBuckets { bounds: bounds.into(), counts: counts.into() };
        Self { stats, layout: Layout::Explicit(buckets) }
    }
}

impl From<ExponentialHistogram<'_>> for HistogramAccumulator {
    fn from(histogram: ExponentialHistogram<'_>) -> Self {
        let buckets = Box::new(ExponentialBuckets::of(&histogram));
        Self { stats: histogram.stats, layout: Layout::Exponential(buckets) }
    }
}

impl HistogramAccumulator {
    /// The accumulated histogram, as the value of a point.
    pub fn value(&self) -> Value<'_> {
        let stats = self.stats;
        match &self.layout {
            Layout::Explicit(ExplicitBuckets { bounds, counts }) => {
                Value::Histogram(Histogram { stats, bounds, counts })
            }
            Layout::Exponential(buckets) => {
                Value::Exponential(ExponentialHistogram { stats, ..buckets.view() })
            }
        }
    }

    /// The count, sum, minimum and maximum of all measurements.
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// An accumulator with the same bucket layout and no measurements.
    pub fn zero(&self) -> Self {
        let layout = match &self.layout {
            Layout::Explicit(buckets) => Layout::Explicit(buckets.zero()),
            Layout::Exponential(buckets) => Layout::Exponential(Box::new(buckets.zero())),
        };
        Self { stats: Stats { sum: self.stats.sum.map(|_| 0.0), ..Stats::default() }, layout }
    }

    /// Adds the next interval of the same series. Returns false, and changes nothing, if `delta` is
    /// of another kind, or has other bounds or another zero threshold.
    ///
    /// If an interval with measurements lacks a sum, a minimum or a maximum, the total loses that
    /// statistic too.
    pub fn add_delta(&mut self, delta: Value<'_>) -> bool {
        let stats = match (&mut self.layout, delta) {
            (Layout::Explicit(buckets), Value::Histogram(delta)) if buckets.matches(&delta) => {
                buckets.add(delta.counts);
                delta.stats
            }
            (Layout::Exponential(buckets), Value::Exponential(delta))
                if buckets.zero_threshold == delta.zero_threshold =>
            {
                buckets.add(&delta);
                delta.stats
            }
            _ => return false,
        };
        // An interval with no measurements has no meaningful sum, minimum or maximum.
        if self.stats.count == 0 {
            self.stats = stats;
        } else if stats.count > 0 {
            self.stats = Stats {
                count: self.stats.count.saturating_add(stats.count),
                sum: self.stats.sum.zip(stats.sum).map(|(a, b)| add_finite(a, b)),
                min: self.stats.min.zip(stats.min).map(|(a, b)| a.min(b)),
                max: self.stats.max.zip(stats.max).map(|(a, b)| a.max(b)),
            };
        }
        true
    }

    /// Adds a histogram of another series, whatever its bucket layout.
    ///
    /// Explicit bounds stay as they are, and the result is exact at every bound that both have.
    /// Exponential buckets take the coarser scale and the wider zero bucket. A sum that is missing
    /// or not finite is skipped, so that one series cannot spoil the total of many. The result has
    /// no minimum or maximum.
    pub fn merge(&mut self, other: &Self) {
        let mut sum = self.stats.sum;
        if let Some(more) = other.stats.sum.filter(|more| more.is_finite()) {
            sum = sum.map(|sum| add_finite(sum, more));
        }
        let count = self.stats.count.saturating_add(other.stats.count);
        self.stats = Stats { count, sum, min: None, max: None };

        match (&mut self.layout, &other.layout) {
            (Layout::Explicit(buckets), Layout::Explicit(more)) if !more.counts.is_empty() => {
                buckets.merge(more);
            }
            // The other histogram has no explicit buckets, so all of its measurements go in the
            // last bucket, which reaches to infinity.
            (Layout::Explicit(buckets), _) => buckets.add_at(f64::INFINITY, other.stats.count),
            (Layout::Exponential(buckets), Layout::Exponential(more)) => buckets.merge(more),
            (Layout::Exponential(_), Layout::Explicit(_)) => {}
        }
    }

    /// The measurements that a cumulative series has gained since its `earlier` value. `None` if
    /// the series was reset: a count fell, or the explicit bounds changed.
    pub fn since(&self, earlier: &Self) -> Option<Self> {
        let count = self.stats.count.checked_sub(earlier.stats.count)?;
        let sum = self.stats.sum.map(|sum| earlier.stats.sum.map_or(0.0, |before| sum - before));
        if self.bounds() != earlier.bounds() {
            return None;
        }
        let mut layout = self.layout.clone();
        match (&mut layout, &earlier.layout) {
            (Layout::Explicit(buckets), Layout::Explicit(before)) => buckets.subtract(before)?,
            (Layout::Exponential(buckets), Layout::Exponential(before)) => {
                buckets.subtract(before)?;
            }
            _ => {}
        }
        Some(Self { stats: Stats { count, sum, min: None, max: None }, layout })
    }

    /// The bytes that the buckets take on the heap.
    pub fn heap_bytes(&self) -> usize {
        match &self.layout {
            Layout::Explicit(buckets) => explicit_bytes(&buckets.bounds, &buckets.counts),
            Layout::Exponential(buckets) => exponential_bytes(buckets.len()),
        }
    }

    /// The most buckets that the accumulator can have, whatever is added.
    pub fn max_buckets(&self) -> usize {
        match &self.layout {
            Layout::Explicit(buckets) => buckets.counts.len(),
            Layout::Exponential(_) => 2 * MAX_SPAN,
        }
    }

    /// The most that [`heap_bytes`](Self::heap_bytes) can grow to, whatever is added.
    pub fn max_heap_bytes(&self) -> usize {
        match &self.layout {
            Layout::Explicit(_) => self.heap_bytes(),
            Layout::Exponential(_) => exponential_bytes(self.max_buckets()),
        }
    }

    /// An upper bound on the [`heap_bytes`](Self::heap_bytes) of an accumulator made from `value`.
    pub fn heap_bytes_for(value: Value<'_>) -> usize {
        match value {
            Value::Histogram(histogram) => explicit_bytes(histogram.bounds, histogram.counts),
            Value::Exponential(histogram) => {
                let sides = [histogram.positive, histogram.negative].into_iter().flatten();
                exponential_bytes(sides.map(|side| side.counts.len().min(MAX_SPAN)).sum())
            }
            Value::None | Value::Number(_) | Value::Summary(_) => 0,
        }
    }

    /// The explicit bounds. An exponential histogram has none.
    fn bounds(&self) -> &[f64] {
        match &self.layout {
            Layout::Explicit(buckets) => &buckets.bounds,
            Layout::Exponential(_) => &[],
        }
    }
}

/// Adds two numbers, stopping short of the infinities.
fn add_finite(a: f64, b: f64) -> f64 {
    (a + b).clamp(f64::MIN, f64::MAX)
}

fn explicit_bytes(bounds: &[f64], counts: &[u64]) -> usize {
    size_of_val(bounds) + size_of_val(counts)
}

fn exponential_bytes(buckets: usize) -> usize {
    size_of::<ExponentialBuckets>() + buckets * size_of::<u64>()
}
