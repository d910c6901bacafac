//! A histogram or a summary that owns its buckets, and can be added and subtracted.

use std::collections::BTreeMap;

use prost::Message;

use crate::{Batch, Buckets, ExponentialHistogram, Histogram, Point, Stats, Summary, Value};

const MAX_BOUNDS: usize = 1024;
/// From the first exponential bucket of a sign to its last. The SDKs keep 160.
const MAX_SPAN: i64 = 320;
/// A bound and a count, or an entry of a `BTreeMap`.
const BYTES_PER_BUCKET: usize = 20;

/// It is part of checkpoints: fields may be added, and never changed or renumbered.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Distribution {
    #[prost(uint64, tag = 1)]
    count: u64,
    #[prost(double, optional, tag = 2)]
    sum: Option<f64>,
    #[prost(double, repeated, tag = 3)]
    bounds: Vec<f64>,
    /// One more than bounds, or none.
    #[prost(uint64, repeated, tag = 4)]
    counts: Vec<u64>,
    #[prost(message, optional, tag = 5)]
    exponential: Option<Exponential>,
    /// It has only a count and a sum: quantiles cannot be added.
    #[prost(bool, tag = 6)]
    is_summary: bool,
}

#[derive(Clone, PartialEq, Message)]
struct Exponential {
    #[prost(sint32, tag = 1)]
    scale: i32,
    #[prost(uint64, tag = 2)]
    zero_count: u64,
    #[prost(double, tag = 3)]
    zero_threshold: f64,
    /// By index, and never 0.
    #[prost(btree_map = "sint32, uint64", tag = 4)]
    positive: BTreeMap<i32, u64>,
    #[prost(btree_map = "sint32, uint64", tag = 5)]
    negative: BTreeMap<i32, u64>,
}

fn raise(count: &mut u64, by: u64) {
    *count = count.saturating_add(by);
}

fn span(side: &BTreeMap<i32, u64>) -> i64 {
    let ends = side.first_key_value().zip(side.last_key_value());
    ends.map_or(0, |((&first, _), (&last, _))| i64::from(last) - i64::from(first) + 1)
}

impl Exponential {
    fn of(histogram: &ExponentialHistogram<'_>) -> Self {
        let side = |side: Option<Buckets<'_>>| {
            let Buckets { offset, counts } = side.unwrap_or_default();
            (offset..=i32::MAX).zip(counts.iter().copied()).filter(|&(_, n)| n > 0).collect()
        };
        let ExponentialHistogram { scale, zero_count, zero_threshold, .. } = *histogram;
        let (positive, negative) = (side(histogram.positive), side(histogram.negative));
        let zero_threshold = if zero_threshold.is_finite() { zero_threshold } else { 0.0 };
        let mut own = Self { scale, zero_count, zero_threshold, positive, negative };
        own.fit();
        own
    }

    /// Joins each 2^`steps` neighbouring buckets, which is exact.
    fn coarsen(&mut self, steps: u32) {
        self.scale = self.scale.saturating_sub_unsigned(steps);
        for side in [&mut self.positive, &mut self.negative] {
            for (index, count) in std::mem::take(side) {
                raise(side.entry(index >> steps.min(31)).or_default(), count);
            }
        }
    }

    fn fit(&mut self) {
        while span(&self.positive).max(span(&self.negative)) > MAX_SPAN {
            self.coarsen(1);
        }
    }

    /// Takes the coarser scale and the wider zero bucket of the two.
    fn align(&mut self, other: &Self) {
        if other.scale < self.scale {
            self.coarsen(self.scale.abs_diff(other.scale));
        }
        self.zero_threshold = self.zero_threshold.max(other.zero_threshold);
        let Self { scale, zero_count, zero_threshold, positive, negative } = self;
        let upper = |index: i32| ((f64::from(index) + 1.0) * (-f64::from(*scale)).exp2()).exp2();
        for side in [positive, negative] {
            while let Some(lowest) = side.first_entry()
                && *zero_threshold > 0.0
                && upper(*lowest.key()) <= *zero_threshold
            {
                raise(zero_count, lowest.remove());
            }
        }
    }

    /// A copy of `other` with the same buckets as `self`, which may change for that.
    fn meet(&mut self, other: &Self) -> Self {
        let mut other = other.clone();
        self.align(&other);
        other.align(self);
        other
    }

    fn add(&mut self, other: &Self) {
        let Self { zero_count, positive, negative, .. } = self.meet(other);
        raise(&mut self.zero_count, zero_count);
        for (own, theirs) in [(&mut self.positive, positive), (&mut self.negative, negative)] {
            theirs.into_iter().for_each(|(index, n)| raise(own.entry(index).or_default(), n));
        }
        self.fit();
    }

    fn subtract(&mut self, other: &Self) -> Option<()> {
        let Self { zero_count, positive, negative, .. } = self.meet(other);
        self.zero_count = self.zero_count.checked_sub(zero_count)?;
        for (own, theirs) in [(&mut self.positive, positive), (&mut self.negative, negative)] {
            for (index, count) in theirs {
                let left = own.remove(&index)?.checked_sub(count)?;
                own.extend((left > 0).then_some((index, left)));
            }
        }
        Some(())
    }
}

impl Distribution {
    /// `None` for a number, or if it has too many bounds.
    pub(super) fn of(value: Value<'_>) -> Option<Self> {
        let plain = |count, sum: Option<f64>| Self { count, sum, ..Self::default() };
        Some(match value {
            Value::Histogram(Histogram { stats, bounds, counts }) if bounds.len() <= MAX_BOUNDS => {
                Self {
                    bounds: bounds.into(),
                    counts: counts.into(),
                    ..plain(stats.count, stats.sum)
                }
            }
            Value::Exponential(own) => {
                let exponential = Some(Exponential::of(&own));
                Self { exponential, ..plain(own.stats.count, own.stats.sum) }
            }
            Value::Summary(own) => Self { is_summary: true, ..plain(own.count, Some(own.sum)) },
            _ => return None,
        })
    }

    pub(super) fn bytes(&self) -> usize {
        let sparse = self.exponential.as_ref().map_or(0, |e| e.positive.len() + e.negative.len());
        size_of::<Self>() + (self.counts.len() + sparse) * BYTES_PER_BUCKET
    }

    pub(super) fn most_bytes(&self) -> usize {
        let sparse = self.exponential.as_ref().map_or(0, |_| 2 * MAX_SPAN as usize);
        size_of::<Self>() + (self.counts.len() + sparse) * BYTES_PER_BUCKET
    }

    /// At least the [`bytes`](Self::bytes) of what [`of`](Self::of) gives.
    pub(super) fn bytes_for(value: Value<'_>) -> usize {
        let side = |side: Option<Buckets<'_>>| {
            side.map_or(0, |own| {
                own.counts.iter().filter(|&&count| count > 0).count().min(MAX_SPAN as usize)
            })
        };
        let buckets = match value {
            Value::Histogram(own) => own.counts.len(),
            Value::Exponential(own) => side(own.positive) + side(own.negative),
            _ => 0,
        };
        size_of::<Self>() + buckets * BYTES_PER_BUCKET
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn zero(&self) -> Self {
        let empty = |&Exponential { scale, zero_threshold, .. }| Exponential {
            scale,
            zero_threshold,
            ..Exponential::default()
        };
        Self {
            count: 0,
            sum: self.sum.map(|_| 0.0),
            bounds: self.bounds.clone(),
            counts: vec![0; self.counts.len()],
            exponential: self.exponential.as_ref().map(empty),
            is_summary: self.is_summary,
        }
    }

    /// Its own explicit bounds stand. A bucket of `other` counts under the first that is no lower
    /// than its own, so the result is exact at every bound that both have.
    pub(super) fn add(&mut self, other: &Self) {
        raise(&mut self.count, other.count);
        if let (Some(sum), Some(more)) = (&mut self.sum, other.sum.filter(|sum| sum.is_finite())) {
            *sum = (*sum + more).clamp(f64::MIN, f64::MAX);
        }
        let unsorted = other.counts.is_empty().then_some((f64::INFINITY, other.count));
        let bounds = other.bounds.iter().copied().chain([f64::INFINITY]);
        for (bound, count) in bounds.zip(other.counts.iter().copied()).chain(unsorted) {
            let at = self.bounds.partition_point(|&own| own < bound);
            self.counts.get_mut(at).into_iter().for_each(|own| raise(own, count));
        }
        if let (Some(own), Some(other)) = (&mut self.exponential, &other.exponential) {
            own.add(other);
        }
    }

    /// What has been added to `earlier`. `None` if it has begun again.
    pub(super) fn since(&self, earlier: &Self) -> Option<Self> {
        let mut rise = self.clone();
        rise.count = self.count.checked_sub(earlier.count)?;
        rise.sum = self.sum.map(|sum| earlier.sum.map_or(0.0, |before| sum - before));
        if self.bounds != earlier.bounds {
            return None;
        }
        for (count, before) in rise.counts.iter_mut().zip(&earlier.counts) {
            *count = count.checked_sub(*before)?;
        }
        if let (Some(own), Some(before)) = (&mut rise.exponential, &earlier.exponential) {
            own.subtract(before)?;
        }
        Some(rise)
    }

    pub(super) fn push(&self, point: Point<'_>, out: &mut Batch) {
        let Self { count, sum, .. } = *self;
        let stats = Stats { count, sum, ..Stats::default() };
        let Some(exponential) = &self.exponential else {
            let value = if self.is_summary {
                Value::Summary(Summary { count, sum: sum.unwrap_or_default(), quantiles: &[] })
            } else {
                Value::Histogram(Histogram { stats, bounds: &self.bounds, counts: &self.counts })
            };
            return out.push(Point { value, ..point });
        };
        let dense = |side: &BTreeMap<i32, u64>| {
            let (&first, _) = side.first_key_value()?;
            let indexes = (first..=i32::MAX).take(span(side).min(MAX_SPAN) as usize);
            Some((first, indexes.map(|at| side.get(&at).copied().unwrap_or(0)).collect::<Vec<_>>()))
        };
        let sides = [&exponential.positive, &exponential.negative].map(dense);
        let [positive, negative] = sides
            .each_ref()
            .map(|side| side.as_ref().map(|(offset, counts)| Buckets { offset: *offset, counts }));
        let Exponential { scale, zero_count, zero_threshold, .. } = *exponential;
        let histogram =
            ExponentialHistogram { stats, scale, zero_count, zero_threshold, positive, negative };
        out.push(Point { value: Value::Exponential(histogram), ..point });
    }
}
