//! Points in a table. A batch is cleared and used again, so in steady state it allocates nothing.

use std::ops::Range;

use crate::series_id::SeriesId;
use crate::{
    Buckets, Exemplar, ExponentialHistogram, Histogram, Number, Point, Stats, Summary, Timestamp,
    Value,
};

/// How to read a row's `value`.
#[derive(Clone, Copy, Debug)]
enum Form {
    None,
    Double,
    Int,
    /// An index into `Arenas::distributions`.
    Distribution,
}

/// A histogram or summary, with ranges of the arenas where [`Value`] has slices.
#[derive(Clone, Debug)]
enum Distribution {
    Histogram {
        stats: Stats,
        bounds: Range<usize>,
        counts: Range<usize>,
    },
    Exponential {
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

/// What does not fit a row. Removing a row leaves its entries here until the batch is cleared.
#[derive(Debug, Default)]
struct Arenas {
    distributions: Vec<Distribution>,
    bounds: Vec<f64>,
    counts: Vec<u64>,
    quantiles: Vec<[f64; 2]>,
    exemplars: Vec<Exemplar>,
}

/// A point, but for its series. Nearly every step reads all of it.
#[derive(Clone, Copy, Debug)]
struct Row {
    time: Timestamp,
    start: Timestamp,
    /// Bits, so that no NaN is altered.
    value: u64,
    /// Start and end in `Arenas::exemplars`.
    exemplars: (u32, u32),
    flags: u32,
    form: Form,
}

/// A run of points, of any series, oldest first within each series as far as the sender kept to it.
#[derive(Debug, Default)]
pub struct Batch {
    /// As long as `rows`.
    series: Vec<SeriesId>,
    rows: Vec<Row>,
    arenas: Arenas,
    is_whole: bool,
    memory_limit: Option<usize>,
}

fn stash<T: Clone>(arena: &mut Vec<T>, items: &[T]) -> Range<usize> {
    let start = arena.len();
    arena.extend_from_slice(items);
    start..arena.len()
}

impl Batch {
    /// The memory by which a decoder limits what it puts in here.
    pub fn memory_limit(&self) -> Option<usize> {
        self.memory_limit
    }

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

    /// Whether it is all that its source had at one time, as a scraped page is. A sender may split
    /// what it pushes anywhere.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// See [`is_whole`](Self::is_whole).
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

    /// Makes it equal to `other`.
    pub fn copy_of(&mut self, other: &Self) -> &mut Self {
        self.clear();
        self.extend(other.iter());
        self.is_whole = other.is_whole;
        self
    }

    /// Whether this has grown too large to be worth keeping in a pool.
    pub fn is_oversized(&self) -> bool {
        let Arenas { counts, quantiles, exemplars, .. } = &self.arenas;
        self.series.capacity() + exemplars.capacity() > 1 << 16
            || counts.capacity() + quantiles.capacity() > 1 << 20
    }

    /// Adds a point at the end.
    #[inline(always)]
    pub fn push(&mut self, point: Point<'_>) {
        let (form, value) = match point.value {
            Value::None => (Form::None, 0),
            Value::Number(Number::Double(value)) => (Form::Double, value.to_bits()),
            Value::Number(Number::Int(value)) => (Form::Int, value as u64),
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
        self.rows.push(Row { time, start, value, exemplars, flags, form });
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
        let &Row { time, start, value, exemplars: (first, end), flags, form } = row;
        let value = match form {
            Form::None => Value::None,
            Form::Double => Value::Number(Number::Double(f64::from_bits(value))),
            Form::Int => Value::Number(Number::Int(value as i64)),
            Form::Distribution => self.arenas.distribution(value as usize),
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

    /// The same, for a decoder that has yet to name the points' series, and need not see them.
    #[inline]
    pub fn assign(&mut self, mut next: impl FnMut() -> Option<SeriesId>) {
        self.series.clear();
        self.rows.retain(|_| next().map(|series| self.series.push(series)).is_some());
    }

    /// Moves the last `points` to the front.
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
        points.into_iter().for_each(|point| self.push(point));
    }
}

impl Arenas {
    fn add(&mut self, distribution: Distribution) -> (Form, u64) {
        self.distributions.push(distribution);
        (Form::Distribution, self.distributions.len() as u64 - 1)
    }

    fn add_histogram(&mut self, Histogram { stats, bounds, counts }: Histogram<'_>) -> (Form, u64) {
        let (bounds, counts) = (stash(&mut self.bounds, bounds), stash(&mut self.counts, counts));
        self.add(Distribution::Histogram { stats, bounds, counts })
    }

    fn add_exponential(&mut self, histogram: ExponentialHistogram<'_>) -> (Form, u64) {
        let mut side = |side: Option<Buckets<'_>>| {
            let counts = stash(&mut self.counts, side.unwrap_or_default().counts);
            (side.map(|Buckets { offset, .. }| Buckets { offset, counts: &[] }), counts)
        };
        let (positive, negative) = (side(histogram.positive), side(histogram.negative));
        let ExponentialHistogram { stats, scale, zero_count, zero_threshold, .. } = histogram;
        let head = ExponentialHistogram {
            stats,
            scale,
            zero_count,
            zero_threshold,
            positive: positive.0,
            negative: negative.0,
        };
        self.add(Distribution::Exponential { head, positive: positive.1, negative: negative.1 })
    }

    fn add_summary(&mut self, Summary { count, sum, quantiles }: Summary<'_>) -> (Form, u64) {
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
