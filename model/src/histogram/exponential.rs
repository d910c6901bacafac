//! Arithmetic on the buckets of an exponential histogram.
//!
//! Lowering the scale by one step joins each pair of neighbouring buckets, and so halves every
//! index. No measurement ends up in a wrong bucket, so histograms of any two scales can be added at
//! the lower one.

use serde::{Deserialize, Serialize};

use crate::{Buckets, ExponentialHistogram, Stats};

/// The most buckets from the first to the last of one sign. The OpenTelemetry SDKs keep 160.
pub(crate) const MAX_SPAN: usize = 320;

/// After this many steps down in scale every index is 0 or -1, and further steps change nothing.
const MAX_STEPS: u32 = 31;

/// The buckets of an exponential histogram, at most [`MAX_SPAN`] for each sign.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct ExponentialBuckets {
    scale: i32,
    zero_count: u64,
    /// Measurements no further from 0 than this are in `zero_count`.
    pub zero_threshold: f64,
    positive: Side,
    negative: Side,
}

impl ExponentialBuckets {
    /// Copies the buckets of `histogram`, at a lower scale if they would not fit otherwise.
    pub(super) fn of(histogram: &ExponentialHistogram<'_>) -> Self {
        let mut buckets = Self { zero_threshold: histogram.zero_threshold, ..Self::default() };
        buckets.add(histogram);
        buckets
    }

    /// Empty buckets with the same scale and zero threshold.
    pub(super) fn zero(&self) -> Self {
        Self { scale: self.scale, zero_threshold: self.zero_threshold, ..Self::default() }
    }

    /// The buckets as a histogram with empty statistics.
    pub(super) fn view(&self) -> ExponentialHistogram<'_> {
        ExponentialHistogram {
            stats: Stats::default(),
            scale: self.scale,
            zero_count: self.zero_count,
            zero_threshold: self.zero_threshold,
            positive: self.positive.view(),
            negative: self.negative.view(),
        }
    }

    /// The number of buckets stored, for both signs.
    pub(super) fn len(&self) -> usize {
        self.positive.counts.len() + self.negative.counts.len()
    }

    /// Adds a histogram with the same zero threshold. The result has the finest scale that neither
    /// histogram is coarser than, and at which the buckets fit.
    pub(super) fn add(&mut self, more: &ExponentialHistogram<'_>) {
        let positive = more.positive.unwrap_or_default();
        let negative = more.negative.unwrap_or_default();
        let (positive_range, negative_range) = (IndexRange::of(positive), IndexRange::of(negative));

        // The scale of a histogram with no buckets is ignored, so that an empty histogram cannot
        // lower the resolution of the sum.
        if self.len() == 0 {
            self.scale = more.scale;
        } else if positive_range.is_some() || negative_range.is_some() {
            self.downscale_to(more.scale);
        }
        let steps = more.scale.abs_diff(self.scale);
        let fits = |extra: &u32| {
            self.positive.has_room_for(positive_range, steps, *extra)
                && self.negative.has_room_for(negative_range, steps, *extra)
        };
        let extra = (0..MAX_STEPS).find(fits).unwrap_or(MAX_STEPS);
        self.downscale(extra);

        self.positive.add(positive, steps.saturating_add(extra));
        self.negative.add(negative, steps.saturating_add(extra));
        self.zero_count = self.zero_count.saturating_add(more.zero_count);
    }

    /// Adds buckets that may have another zero threshold.
    pub(super) fn merge(&mut self, other: &Self) {
        let other = self.align(other);
        self.add(&other.view());
    }

    /// Subtracts buckets of any scale and zero threshold. Gives up with `None` at a count that
    /// would go below 0.
    pub(super) fn subtract(&mut self, other: &Self) -> Option<()> {
        let other = self.align(other);
        self.zero_count = self.zero_count.checked_sub(other.zero_count)?;
        self.positive.subtract(&other.positive)?;
        self.negative.subtract(&other.negative)
    }

    /// Brings `self` and a copy of `other` to the coarser scale and the wider zero bucket of the
    /// two, and returns the copy.
    fn align(&mut self, other: &Self) -> Self {
        let mut other = other.clone();
        if self.len() > 0 && other.len() > 0 {
            self.downscale_to(other.scale);
            other.downscale_to(self.scale);
        }
        let threshold = self.zero_threshold.max(other.zero_threshold);
        self.widen_zero_bucket(threshold);
        other.widen_zero_bucket(threshold);
        other
    }

    /// Lowers the scale to `scale`, unless it is that low already.
    fn downscale_to(&mut self, scale: i32) {
        if scale < self.scale {
            self.downscale(self.scale.abs_diff(scale));
        }
    }

    fn downscale(&mut self, steps: u32) {
        if steps == 0 {
            return;
        }
        self.scale = self.scale.saturating_sub_unsigned(steps);
        for side in [&mut self.positive, &mut self.negative] {
            let fine = std::mem::take(side);
            side.add(fine.view().unwrap_or_default(), steps);
        }
    }

    /// Sets the zero threshold, and moves the buckets that lie wholly within it to `zero_count`.
    fn widen_zero_bucket(&mut self, threshold: f64) {
        self.zero_threshold = threshold;
        if threshold <= 0.0 {
            return;
        }
        let log2_of_base = (-f64::from(self.scale)).exp2();
        for side in [&mut self.positive, &mut self.negative] {
            for (index, count) in (side.offset..=i32::MAX).zip(&mut side.counts) {
                let upper_bound = ((f64::from(index) + 1.0) * log2_of_base).exp2();
                if upper_bound > threshold || upper_bound.is_nan() {
                    break;
                }
                self.zero_count = self.zero_count.saturating_add(std::mem::take(count));
            }
            side.trim();
        }
    }
}

/// The buckets of one sign. Neither the first count nor the last is 0.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct Side {
    /// The index of the first bucket.
    offset: i32,
    counts: Vec<u64>,
}

impl Side {
    /// The buckets as a point holds them. `None` if there are none.
    fn view(&self) -> Option<Buckets<'_>> {
        (!self.counts.is_empty()).then_some(Buckets { offset: self.offset, counts: &self.counts })
    }

    /// The range that covers both these buckets and `more`.
    fn range_with(&self, more: IndexRange) -> IndexRange {
        let Some(range) = self.view().and_then(IndexRange::of) else { return more };
        IndexRange { first: range.first.min(more.first), last: range.last.max(more.last) }
    }

    /// Whether the buckets `more`, which are `steps` finer, can be added within [`MAX_SPAN`] once
    /// the scale is lowered by `extra` steps.
    fn has_room_for(&self, more: Option<IndexRange>, steps: u32, extra: u32) -> bool {
        let Some(more) = more else { return true };
        let IndexRange { first, last } = self.range_with(more.downscaled(steps)).downscaled(extra);
        (last.abs_diff(first) as usize) < MAX_SPAN
    }

    /// Adds buckets whose scale is `steps` finer. The caller has made sure that they fit.
    fn add(&mut self, more: Buckets<'_>, steps: u32) {
        let Some(range) = IndexRange::of(more) else { return };
        let IndexRange { first, last } = self.range_with(range.downscaled(steps));
        let length = last.abs_diff(first) as usize + 1;
        if length != self.counts.len() {
            let mut counts = vec![0; length];
            if !self.counts.is_empty() {
                let start = self.offset.abs_diff(first) as usize;
                counts[start..start + self.counts.len()].copy_from_slice(&self.counts);
            }
            *self = Self { offset: first, counts };
        }
        for (index, count) in more.non_empty() {
            let position = downscale_index(index, steps).abs_diff(self.offset) as usize;
            self.counts[position] = self.counts[position].saturating_add(count);
        }
    }

    /// Subtracts buckets of the same scale. Gives up with `None` at a count that would go below 0.
    fn subtract(&mut self, other: &Self) -> Option<()> {
        for (index, less) in other.view().unwrap_or_default().non_empty() {
            let position = usize::try_from(index.checked_sub(self.offset)?).ok()?;
            let count = self.counts.get_mut(position)?;
            *count = count.checked_sub(less)?;
        }
        self.trim();
        Some(())
    }

    /// Removes the empty buckets at both ends.
    fn trim(&mut self) {
        let Some(IndexRange { first, last }) = self.view().and_then(IndexRange::of) else {
            *self = Self::default();
            return;
        };
        self.counts.truncate(last.abs_diff(self.offset) as usize + 1);
        self.counts.drain(..first.abs_diff(self.offset) as usize);
        self.counts.shrink_to_fit();
        self.offset = first;
    }
}

/// The indexes of the first and the last bucket that are not empty.
#[derive(Clone, Copy)]
struct IndexRange {
    first: i32,
    last: i32,
}

impl IndexRange {
    /// The range of `buckets`. `None` if they are all empty.
    fn of(buckets: Buckets<'_>) -> Option<Self> {
        // Buckets past the highest possible index are ignored.
        let possible = (i32::MAX.abs_diff(buckets.offset) as usize).saturating_add(1);
        let counts = &buckets.counts[..buckets.counts.len().min(possible)];
        let index = |position: usize| buckets.offset.saturating_add_unsigned(position as u32);
        Some(Self {
            first: index(counts.iter().position(|&count| count > 0)?),
            last: index(counts.iter().rposition(|&count| count > 0)?),
        })
    }

    fn downscaled(self, steps: u32) -> Self {
        Self { first: downscale_index(self.first, steps), last: downscale_index(self.last, steps) }
    }
}

/// The index that a bucket has once the scale is lowered by `steps`.
fn downscale_index(index: i32, steps: u32) -> i32 {
    index >> steps.min(MAX_STEPS)
}
