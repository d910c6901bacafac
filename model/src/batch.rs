//! A batch of points, stored as a table. A batch is cleared and used again, so in steady state it
//! allocates nothing.

use std::ops::Range;

use crate::series_id::SeriesId;
use crate::{
    Buckets, Exemplar, ExponentialHistogram, Histogram, Number, Point, Stats, Summary, Timestamp,
    Value,
};

/// What the `value` field of a [`Row`] holds.
#[derive(Clone, Copy, Debug)]
enum ValueKind {
    None,
    Double,
    Int,
    /// The point is a histogram or a summary, and `value` is its index in `Arenas::distributions`.
    Distribution,
}

/// A histogram or summary in a batch. It has ranges into the [`Arenas`] where [`Value`] has slices.
#[derive(Clone, Debug)]
enum Distribution {
    Histogram {
        stats: Stats,
        bounds: Range<usize>,
        counts: Range<usize>,
    },
    Exponential {
        /// The histogram with its bucket counts left out.
        head: ExponentialHistogram<'static>,
        positive: Range<usize>,
        negative: Range<usize>,
    },
    Summary {
        count: u64,
        sum: f64,
        quantiles: Range<usize>,
    },
}

/// The variable-length parts of a batch's points. Removing a point leaves its entries here until the
/// batch is cleared.
#[derive(Debug, Default)]
struct Arenas {
    distributions: Vec<Distribution>,
    bounds: Vec<f64>,
    counts: Vec<u64>,
    quantiles: Vec<[f64; 2]>,
    exemplars: Vec<Exemplar>,
}

/// All of a point except its series. The fields are stored together because nearly every step of a
/// pipeline reads them all.
#[derive(Clone, Copy, Debug)]
struct Row {
    time: Timestamp,
    start: Timestamp,
    /// The bits of the number, so that no NaN is altered, or the index of a distribution.
    value: u64,
    /// The start and end of the point's exemplars in `Arenas::exemplars`.
    exemplars: (u32, u32),
    flags: u32,
    kind: ValueKind,
}

/// A sequence of points of any series. Points keep the sender's order, which is usually oldest first
/// within each series.
#[derive(Debug, Default)]
pub struct Batch {
    /// The series of each row.
    series: Vec<SeriesId>,
    rows: Vec<Row>,
    arenas: Arenas,
    is_whole: bool,
    memory_limit: Option<usize>,
}

/// Appends `items` to `arena`, and returns the range that they take there.
fn stash<T: Clone>(arena: &mut Vec<T>, items: &[T]) -> Range<usize> {
    let start = arena.len();
    arena.extend_from_slice(items);
    start..arena.len()
}

impl Batch {
    /// The memory limit, in bytes, from which a decoder works out how much it may put in this batch.
    pub fn memory_limit(&self) -> Option<usize> {
        self.memory_limit
    }

    /// Sets the [`memory_limit`](Self::memory_limit).
    pub fn set_memory_limit(&mut self, bytes: usize) {
        self.memory_limit = Some(bytes);
    }

    /// The number of points.
    #[inline]
    pub fn len(&self) -> usize {
        self.series.len()
    }

    /// Whether there are no points.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.series.is_empty()
    }

    /// Each point's series.
    #[inline]
    pub fn series(&self) -> &[SeriesId] {
        &self.series
    }

    /// Whether the batch has everything that its source had at one time, as a scraped page does. A
    /// pushed request is not whole, since a sender may split its data anywhere.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Sets [`is_whole`](Self::is_whole).
    pub fn set_whole(&mut self, is_whole: bool) {
        self.is_whole = is_whole;
    }

    /// Removes every point and keeps the memory.
    pub fn clear(&mut self) {
        self.is_whole = false;
        self.series.clear();
        self.rows.clear();
        let Arenas { distributions, bounds, counts, quantiles, exemplars } = &mut self.arenas;
        distributions.clear();
        bounds.clear();
        counts.clear();
        quantiles.clear();
        exemplars.clear();
    }

    /// Replaces the batch's contents with a copy of `other`.
    pub fn copy_of(&mut self, other: &Self) -> &mut Self {
        self.clear();
        self.extend(other.iter());
        self.is_whole = other.is_whole;
        self
    }

    /// Whether the batch has reserved too much memory to be worth keeping in a pool.
    pub fn is_oversized(&self) -> bool {
        let Arenas { counts, quantiles, exemplars, .. } = &self.arenas;
        self.series.capacity() + exemplars.capacity() > 1 << 16
            || counts.capacity() + quantiles.capacity() > 1 << 20
    }

    /// Adds a point at the end.
    #[inline(always)]
    pub fn push(&mut self, point: Point<'_>) {
        let (kind, value) = match point.value {
            Value::None => (ValueKind::None, 0),
            Value::Number(Number::Double(value)) => (ValueKind::Double, value.to_bits()),
            Value::Number(Number::Int(value)) => (ValueKind::Int, value as u64),
            Value::Histogram(histogram) => self.arenas.add_histogram(histogram),
            Value::Exponential(histogram) => self.arenas.add_exponential(histogram),
            Value::Summary(summary) => self.arenas.add_summary(summary),
        };
        let exemplars = match point.exemplars {
            [] => 0..0,
            some => stash(&mut self.arenas.exemplars, some),
        };
        self.series.push(point.series);
        let Point { time, start, flags, .. } = point;
        let exemplars = (exemplars.start as u32, exemplars.end as u32);
        self.rows.push(Row { time, start, value, exemplars, flags, kind });
    }

    /// Replaces the exemplars of the point in `row`.
    pub fn set_exemplars(&mut self, row: usize, exemplars: impl IntoIterator<Item = Exemplar>) {
        let first = self.arenas.exemplars.len();
        self.arenas.exemplars.extend(exemplars);
        self.rows[row].exemplars = (first as u32, self.arenas.exemplars.len() as u32);
    }

    /// The point in `row`, which must be below [`len`](Self::len).
    #[inline(always)]
    pub fn get(&self, row: usize) -> Point<'_> {
        self.point(self.series[row], &self.rows[row])
    }

    #[inline(always)]
    fn point(&self, series: SeriesId, row: &Row) -> Point<'_> {
        let &Row { time, start, value, exemplars: (first, end), flags, kind } = row;
        let value = match kind {
            ValueKind::None => Value::None,
            ValueKind::Double => Value::Number(Number::Double(f64::from_bits(value))),
            ValueKind::Int => Value::Number(Number::Int(value as i64)),
            ValueKind::Distribution => self.arenas.distribution(value as usize),
        };
        let exemplars = self.arenas.exemplars.get(first as usize..end as usize).unwrap_or_default();
        Point { series, time, start, flags, value, exemplars }
    }

    /// The points, in order.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Point<'_>> {
        self.series.iter().zip(&self.rows).map(|(&series, row)| self.point(series, row))
    }

    /// Moves each point to the series that `decide` gives, or removes it on `None`. Points are
    /// visited once, in order. Returns how many were removed.
    #[inline]
    pub fn retain_map(&mut self, mut decide: impl FnMut(Point<'_>) -> Option<SeriesId>) -> u64 {
        let before = self.len();
        let mut kept = 0;
        for row in 0..before {
            let Some(series) = decide(self.get(row)) else { continue };
            if kept != row {
                self.rows[kept] = self.rows[row];
            }
            self.series[kept] = series;
            kept += 1;
        }
        self.series.truncate(kept);
        self.rows.truncate(kept);
        (before - kept) as u64
    }

    /// Gives each point the series that `next` returns, or removes the point on `None`. This is
    /// [`retain_map`](Self::retain_map) for a decoder, which need not look at the points.
    #[inline]
    pub fn assign(&mut self, mut next: impl FnMut() -> Option<SeriesId>) {
        self.series.clear();
        self.rows.retain(|_| {
            let Some(series) = next() else { return false };
            self.series.push(series);
            true
        });
    }

    /// Moves the given number of points from the end of the batch to the front.
    pub fn rotate(&mut self, points: usize) {
        self.series.rotate_right(points);
        self.rows.rotate_right(points);
    }

    /// Removes the points for which `keep` is false. Returns how many.
    #[inline]
    pub fn retain(&mut self, mut keep: impl FnMut(Point<'_>) -> bool) -> u64 {
        self.retain_map(|point| keep(point).then_some(point.series))
    }
}

impl<'a> Extend<Point<'a>> for Batch {
    fn extend<I: IntoIterator<Item = Point<'a>>>(&mut self, points: I) {
        for point in points {
            self.push(point);
        }
    }
}

impl Arenas {
    fn add(&mut self, distribution: Distribution) -> (ValueKind, u64) {
        self.distributions.push(distribution);
        (ValueKind::Distribution, self.distributions.len() as u64 - 1)
    }

    fn add_histogram(
        &mut self,
        Histogram { stats, bounds, counts }: Histogram<'_>,
    ) -> (ValueKind, u64) {
        let (bounds, counts) = (stash(&mut self.bounds, bounds), stash(&mut self.counts, counts));
        self.add(Distribution::Histogram { stats, bounds, counts })
    }

    fn add_exponential(&mut self, histogram: ExponentialHistogram<'_>) -> (ValueKind, u64) {
        let positive = stash(&mut self.counts, histogram.positive.unwrap_or_default().counts);
        let negative = stash(&mut self.counts, histogram.negative.unwrap_or_default().counts);
        let without_counts = |side: Buckets<'_>| Buckets { offset: side.offset, counts: &[] };
        let ExponentialHistogram { stats, scale, zero_count, zero_threshold, .. } = histogram;
        let head = ExponentialHistogram {
            stats,
            scale,
            zero_count,
            zero_threshold,
            positive: histogram.positive.map(without_counts),
            negative: histogram.negative.map(without_counts),
        };
        self.add(Distribution::Exponential { head, positive, negative })
    }

    fn add_summary(&mut self, Summary { count, sum, quantiles }: Summary<'_>) -> (ValueKind, u64) {
        let quantiles = stash(&mut self.quantiles, quantiles);
        self.add(Distribution::Summary { count, sum, quantiles })
    }

    fn distribution(&self, index: usize) -> Value<'_> {
        match self.distributions[index].clone() {
            Distribution::Histogram { stats, bounds, counts } => Value::Histogram(Histogram {
                stats,
                bounds: &self.bounds[bounds],
                counts: &self.counts[counts],
            }),
            Distribution::Exponential { head, positive, negative } => {
                Value::Exponential(ExponentialHistogram {
                    positive: head
                        .positive
                        .map(|b| Buckets { counts: &self.counts[positive], ..b }),
                    negative: head
                        .negative
                        .map(|b| Buckets { counts: &self.counts[negative], ..b }),
                    ..head
                })
            }
            Distribution::Summary { count, sum, quantiles } => {
                Value::Summary(Summary { count, sum, quantiles: &self.quantiles[quantiles] })
            }
        }
    }
}
