//! One point, as a view into a [`Batch`](super::Batch). Field names follow OTLP's.

use crate::series_id::SeriesId;
use crate::{Labels, Timestamp};

/// The bits of the NaN with which Prometheus ends a series.
pub const STALE_NAN: u64 = 0x7ff0_0000_0000_0002;

/// OTLP's flag for a point with no recorded value, which is its stale marker.
const NO_RECORDED_VALUE: u32 = 1;

/// One point of one series.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point<'a> {
    /// The series that it belongs to.
    pub series: SeriesId,
    /// When it was measured.
    pub time: Timestamp,
    /// When its sum or histogram began; 0 if unknown.
    pub start: Timestamp,
    /// OTLP's data point flags.
    pub flags: u32,
    /// What was measured.
    pub value: Value<'a>,
    /// Single measurements that went into it.
    pub exemplars: &'a [Exemplar],
}

impl Point<'_> {
    /// A plain number. Prometheus's stale NaN becomes a [stale marker](Self::stale).
    #[inline]
    pub fn sample(series: SeriesId, time: Timestamp, value: f64) -> Self {
        let (flags, value) = match value.to_bits() {
            STALE_NAN => (NO_RECORDED_VALUE, Value::None),
            _ => (0, Value::Number(Number::Double(value))),
        };
        Self { series, time, start: Timestamp(0), flags, value, exemplars: &[] }
    }

    /// The marker that ends a series.
    pub fn stale(series: SeriesId, time: Timestamp) -> Self {
        Self::sample(series, time, f64::from_bits(STALE_NAN))
    }

    /// Whether this ends its series, in either protocol's spelling.
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.flags & NO_RECORDED_VALUE != 0
            || matches!(self.value, Value::Number(Number::Double(v)) if v.to_bits() == STALE_NAN)
    }

    /// The value, if it is a number and not a stale marker.
    #[inline]
    pub fn number(&self) -> Option<f64> {
        match self.value {
            Value::Number(number) if !self.is_stale() => Some(number.as_f64()),
            _ => None,
        }
    }

    /// How many series Prometheus stores for this point.
    #[inline]
    pub fn prometheus_series(&self) -> usize {
        match self.value {
            // A bucket per bound, the `+Inf` bucket, `_count`, and `_sum` if there is one.
            Value::Histogram(h) => h.bounds.len() + 2 + usize::from(h.stats.sum.is_some()),
            Value::Summary(summary) => summary.quantiles.len() + 2,
            Value::None | Value::Number(_) | Value::Exponential(_) => 1,
        }
    }
}

/// What a point holds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Value<'a> {
    None,
    Number(Number),
    Histogram(Histogram<'a>),
    Exponential(ExponentialHistogram<'a>),
    Summary(Summary<'a>),
}

/// OTLP keeps integers apart, since not all of them fit a double.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Number {
    Double(f64),
    Int(i64),
}

impl Number {
    /// The nearest double.
    #[inline]
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Double(value) => value,
            Self::Int(value) => value as f64,
        }
    }
}

/// What both kinds of histogram say about all their measurements.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Stats {
    pub count: u64,
    pub sum: Option<f64>,
    pub min: Option<f64>,
    pub max: Option<f64>,
}

/// Counts are per bucket. There is one more count than bounds, or there are neither.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Histogram<'a> {
    pub stats: Stats,
    pub bounds: &'a [f64],
    pub counts: &'a [u64],
}

/// A histogram whose bounds are powers of 2^(2^-scale).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct ExponentialHistogram<'a> {
    pub stats: Stats,
    pub scale: i32,
    pub zero_count: u64,
    pub zero_threshold: f64,
    pub positive: Option<Buckets<'a>>,
    pub negative: Option<Buckets<'a>>,
}

/// Consecutive buckets of an exponential histogram, from index `offset`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Buckets<'a> {
    pub offset: i32,
    pub counts: &'a [u64],
}

impl Buckets<'_> {
    /// The index and count of each bucket that has measurements.
    pub(crate) fn non_empty(self) -> impl Iterator<Item = (i32, u64)> {
        (self.offset..=i32::MAX).zip(self.counts.iter().copied()).filter(|&(_, count)| count > 0)
    }
}

/// Quantiles are pairs of rank and value.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Summary<'a> {
    pub count: u64,
    pub sum: f64,
    pub quantiles: &'a [[f64; 2]],
}

/// One measurement, and the trace that it was made in.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Exemplar {
    pub time: Timestamp,
    pub value: Option<Number>,
    pub trace_id: Option<[u8; 16]>,
    pub span_id: Option<[u8; 8]>,
    pub attributes: Labels,
}
