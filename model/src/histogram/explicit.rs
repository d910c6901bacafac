//! Arithmetic on the buckets of a histogram with explicit bounds.

use serde::{Deserialize, Serialize};

use crate::Histogram;

/// The bounds and counts of a histogram with explicit bounds.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct ExplicitBuckets {
    /// The upper bound of each bucket but the last, which reaches to infinity.
    pub bounds: Box<[f64]>,
    /// The measurements in each bucket. There is one more count than bounds, or there are neither.
    pub counts: Box<[u64]>,
}

impl ExplicitBuckets {
    /// Empty buckets with the same bounds.
    pub(super) fn zero(&self) -> Self {
        Self { bounds: self.bounds.clone(), counts: vec![0; self.counts.len()].into() }
    }

    /// Whether `histogram` has the same bounds and the same number of buckets.
    pub(super) fn matches(&self, histogram: &Histogram<'_>) -> bool {
        *self.bounds == *histogram.bounds && self.counts.len() == histogram.counts.len()
    }

    /// Adds the counts of a histogram that [`matches`](Self::matches) these buckets.
    pub(super) fn add(&mut self, counts: &[u64]) {
        for (count, &more) in self.counts.iter_mut().zip(counts) {
            *count = count.saturating_add(more);
        }
    }

    /// Adds buckets that may have other bounds.
    pub(super) fn merge(&mut self, other: &Self) {
        let bounds = other.bounds.iter().copied().chain([f64::INFINITY]);
        for (bound, &count) in bounds.zip(&other.counts) {
            self.add_at(bound, count);
        }
    }

    /// Adds measurements to the first bucket whose upper bound is no lower than `bound`.
    pub(super) fn add_at(&mut self, bound: f64, measurements: u64) {
        let index = self.bounds.partition_point(|&upper| upper < bound);
        if let Some(count) = self.counts.get_mut(index) {
            *count = count.saturating_add(measurements);
        }
    }

    /// Subtracts buckets with the same bounds. Gives up with `None` at a count that would go below 0.
    pub(super) fn subtract(&mut self, other: &Self) -> Option<()> {
        for (count, &less) in self.counts.iter_mut().zip(&other.counts) {
            *count = count.checked_sub(less)?;
        }
        Some(())
    }
}
