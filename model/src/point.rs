//! One point, as a view into a [`Batch`](super::Batch). Field names follow OTLP's.

use serde::{Deserialize, Serialize};

use crate::series_id::SeriesId;
use crate::{Labels, Timestamp};

/// The bits of the NaN with which Prometheus ends a series.
pub const STALE_NAN: u64 = 0x7ff0_0000_0000_0002;

/// OTLP's flag for a point with no recorded value, which is its stale marker.
const NO_RECORDED_VALUE: u32 = 1;

/// One point of one series.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Point<'a> {
    /// The series that the point belongs to.
    pub series: SeriesId,
    /// When the value was measured.
    pub time: Timestamp,
    /// When the sum or histogram started counting; 0 if unknown.
    pub start: Timestamp,
    /// OTLP's data point flags.
    pub flags: u32,
    /// What was measured.
    pub value: Value<'a>,
    /// Examples of the single measurements that make up the value.
    pub exemplars: &'a [Exemplar],
}

impl Point<'_> {
    /// A point that holds a number. Prometheus's stale NaN becomes a [stale marker](Self::stale).
    #[inline]
    pub fn sample(series: SeriesId, time: Timestamp, value: f64) -> Self {
        let (flags, value) = match value.to_bits() {
            STALE_NAN => (NO_RECORDED_VALUE, Value::None),
            _ => (0, Value::Number(Number::Double(value))),
        };
        Self { series, time, start: Timestamp(0), flags, value, exemplars: &[] }
    }

    /// A stale marker: the point that tells a backend that a series has ended.
    pub fn stale(series: SeriesId, time: Timestamp) -> Self {
        Self::sample(series, time, f64::from_bits(STALE_NAN))
    }

    /// Whether the point is a stale marker, by OTLP's flag or by Prometheus's special NaN.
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
            // Prometheus stores a histogram as one series for each bound, one for the `+Inf`
            // bucket, one for `_count`, and one for `_sum` if there is a sum.
            Value::Histogram(h) => h.bounds.len() + 2 + usize::from(h.stats.sum.is_some()),
            Value::Summary(summary) => summary.quantiles.len() + 2,
            Value::None | Value::Number(_) | Value::Exponential(_) => 1,
        }
    }
}

/// The value of a point.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Value<'a> {
    /// No value, as in a stale marker.
    None,
    /// The value of a gauge, a sum or a Prometheus sample.
    Number(Number),
    /// A histogram with explicit bounds.
    Histogram(Histogram<'a>),
    /// A histogram with exponential bounds.
    Exponential(ExponentialHistogram<'a>),
    /// A count, a sum and some quantiles.
    Summary(Summary<'a>),
}

/// A double or an integer. OTLP keeps integers apart, since not all of them fit a double.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Number {
    /// A floating-point number.
    Double(f64),
    /// A whole number.
    Int(i64),
}

impl Number {
    /// The number as the nearest double.
    #[inline]
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Double(value) => value,
            Self::Int(value) => value as f64,
        }
    }
}

/// The statistics that both kinds of histogram keep over all of their measurements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Stats {
    /// The number of measurements.
    pub count: u64,
    /// The sum of the measurements, if the sender gave one.
    pub sum: Option<f64>,
    /// The smallest measurement, if the sender gave it.
    pub min: Option<f64>,
    /// The largest measurement, if the sender gave it.
    pub max: Option<f64>,
}

/// A histogram with explicit bounds. There is one more count than bounds, or there are neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Histogram<'a> {
    /// The count, sum, minimum and maximum of the measurements.
    pub stats: Stats,
    /// The upper bound of each bucket but the last, which reaches to infinity.
    pub bounds: &'a [f64],
    /// The measurements in each bucket. Unlike Prometheus's, a count leaves out the lower buckets.
    pub counts: &'a [u64],
}

/// A histogram whose bounds are powers of 2^(2^-scale).
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct ExponentialHistogram<'a> {
    /// The count, sum, minimum and maximum of the measurements.
    pub stats: Stats,
    /// The resolution: there are 2^scale buckets between one power of two and the next.
    pub scale: i32,
    /// The number of measurements that are no further from 0 than `zero_threshold`.
    pub zero_count: u64,
    /// How far from 0 the zero bucket reaches.
    pub zero_threshold: f64,
    /// The buckets for measurements above the zero bucket.
    pub positive: Option<Buckets<'a>>,
    /// The buckets for measurements below the zero bucket, by their absolute value.
    pub negative: Option<Buckets<'a>>,
}

/// Consecutive buckets of an exponential histogram.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Buckets<'a> {
    /// The index of the first bucket.
    pub offset: i32,
    /// The measurements in each bucket.
    pub counts: &'a [u64],
}

impl Buckets<'_> {
    /// The index and count of each bucket that has measurements.
    pub(crate) fn non_empty(self) -> impl Iterator<Item = (i32, u64)> {
        (self.offset..=i32::MAX).zip(self.counts.iter().copied()).filter(|&(_, count)| count > 0)
    }
}

/// A summary: quantiles that the sender has worked out, with a count and a sum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Summary<'a> {
    /// The number of measurements.
    pub count: u64,
    /// The sum of the measurements.
    pub sum: f64,
    /// Pairs of a rank from 0 to 1 and the value at that rank.
    pub quantiles: &'a [[f64; 2]],
}

/// One measurement, and the trace that it was made in.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Exemplar {
    /// When the measurement was made.
    pub time: Timestamp,
    /// The measured value.
    pub value: Option<Number>,
    /// The trace in which the measurement was made.
    pub trace_id: Option<[u8; 16]>,
    /// The span in which the measurement was made.
    pub span_id: Option<[u8; 8]>,
    /// The measurement's attributes that its series does not have.
    pub attributes: Labels,
}
