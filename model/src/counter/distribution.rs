//! The histogram or summary inside an increase, and its form in checkpoints.

use prost::bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType};
use prost::{DecodeError, Message};

use serde::{Deserialize, Serialize};

use crate::histogram::{HistogramAccumulator, MAX_SPAN};
use crate::{Buckets, ExponentialHistogram, Histogram, Stats, Summary, Value};

/// A histogram with more explicit bounds than this is not accumulated.
const MAX_BOUNDS: usize = 1024;
/// The memory reserved for each bucket that a total can grow to. It covers a bound, a count and the
/// allocator's waste.
const RESERVED_BYTES_PER_BUCKET: usize = 20;

/// A histogram or a summary, reduced to the parts that can be subtracted: the count, the sum and
/// the buckets.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Distribution {
    pub histogram: HistogramAccumulator,
    /// Whether the series is a summary. Quantiles cannot be added, so a summary is kept as a
    /// histogram with no buckets.
    is_summary: bool,
}

fn count_and_sum(count: u64, sum: Option<f64>) -> Stats {
    Stats { count, sum, min: None, max: None }
}

impl Distribution {
    /// Copies a point's value. `None` for a number, and for a histogram with too many bounds.
    pub(super) fn of(value: Value<'_>) -> Option<Self> {
        let histogram = match value {
            Value::Histogram(histogram) if histogram.bounds.len() <= MAX_BOUNDS => {
                let stats = count_and_sum(histogram.stats.count, histogram.stats.sum);
                Histogram { stats, ..histogram }.into()
            }
            Value::Exponential(mut histogram) => {
                histogram.stats = count_and_sum(histogram.stats.count, histogram.stats.sum);
                if !histogram.zero_threshold.is_finite() {
                    histogram.zero_threshold = 0.0;
                }
                histogram.into()
            }
            Value::Summary(summary) => {
                let stats = count_and_sum(summary.count, Some(summary.sum));
                Histogram { stats, ..Histogram::default() }.into()
            }
            Value::None | Value::Number(_) | Value::Histogram(_) => return None,
        };
        Some(Self { histogram, is_summary: matches!(value, Value::Summary(_)) })
    }

    /// The distribution as the value of a point.
    pub(super) fn value(&self) -> Value<'_> {
        if !self.is_summary {
            return self.histogram.value();
        }
        let Stats { count, sum, .. } = self.histogram.stats();
        Value::Summary(Summary { count, sum: sum.unwrap_or_default(), quantiles: &[] })
    }

    /// A distribution with the same buckets and no measurements.
    pub(super) fn zero(&self) -> Self {
        Self { histogram: self.histogram.zero(), ..*self }
    }

    /// The measurements gained since the `earlier` value. `None` if the series was reset.
    pub(super) fn since(&self, earlier: &Self) -> Option<Self> {
        Some(Self { histogram: self.histogram.since(&earlier.histogram)?, ..*self })
    }

    /// An estimate of the bytes that a boxed distribution takes.
    pub(super) fn bytes(&self) -> usize {
        Self::estimated_bytes(self.histogram.heap_bytes())
    }

    /// An upper bound on what [`bytes`](Self::bytes) can grow to, whatever is added.
    pub(super) fn max_bytes(&self) -> usize {
        size_of::<Self>() + self.histogram.max_buckets() * RESERVED_BYTES_PER_BUCKET
    }

    /// An upper bound on the [`bytes`](Self::bytes) of a distribution made from `value`.
    pub(super) fn bytes_for(value: Value<'_>) -> usize {
        Self::estimated_bytes(HistogramAccumulator::heap_bytes_for(value))
    }

    /// Adds the distribution's own size to that of its buckets, and a quarter for the allocator's waste.
    fn estimated_bytes(bucket_bytes: usize) -> usize {
        size_of::<Self>() + bucket_bytes + bucket_bytes / 4
    }
}

impl Default for Distribution {
    fn default() -> Self {
        Self { histogram: Histogram::default().into(), is_summary: false }
    }
}

/// A distribution is encoded and decoded as a [`StoredDistribution`].
impl Message for Distribution {
    fn encode_raw(&self, buf: &mut impl BufMut) {
        StoredDistribution::of(self).encode_raw(buf);
    }

    fn encoded_len(&self) -> usize {
        StoredDistribution::of(self).encoded_len()
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buf: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let mut stored = StoredDistribution::of(self);
        stored.merge_field(tag, wire_type, buf, context)?;
        *self = stored.restore();
        Ok(())
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}

/// A [`Distribution`] in a checkpoint. Fields may be added, and never changed or renumbered.
#[derive(Message)]
struct StoredDistribution {
    #[prost(uint64, tag = 1)]
    count: u64,
    #[prost(double, optional, tag = 2)]
    sum: Option<f64>,
    #[prost(double, repeated, tag = 3)]
    bounds: Vec<f64>,
    #[prost(uint64, repeated, tag = 4)]
    counts: Vec<u64>,
    #[prost(message, optional, tag = 5)]
    exponential: Option<StoredExponential>,
    #[prost(bool, tag = 6)]
    is_summary: bool,
}

/// The buckets of an exponential histogram in a checkpoint. Empty buckets are left out.
#[derive(Message)]
struct StoredExponential {
    #[prost(sint32, tag = 1)]
    scale: i32,
    #[prost(uint64, tag = 2)]
    zero_count: u64,
    #[prost(double, tag = 3)]
    zero_threshold: f64,
    #[prost(message, repeated, tag = 4)]
    positive: Vec<StoredBucket>,
    #[prost(message, repeated, tag = 5)]
    negative: Vec<StoredBucket>,
}

/// One exponential bucket in a checkpoint, encoded as an entry of a protobuf `map<sint32, uint64>`.
#[derive(Message)]
struct StoredBucket {
    #[prost(sint32, tag = 1)]
    index: i32,
    #[prost(uint64, tag = 2)]
    count: u64,
}

impl StoredDistribution {
    fn of(distribution: &Distribution) -> Self {
        let Stats { count, sum, .. } = distribution.histogram.stats();
        let mut stored =
            Self { count, sum, is_summary: distribution.is_summary, ..Self::default() };
        match distribution.histogram.value() {
            Value::Histogram(histogram) => {
                stored.bounds = histogram.bounds.into();
                stored.counts = histogram.counts.into();
            }
            Value::Exponential(histogram) => {
                stored.exponential = Some(StoredExponential {
                    scale: histogram.scale,
                    zero_count: histogram.zero_count,
                    zero_threshold: histogram.zero_threshold,
                    positive: to_sparse(histogram.positive),
                    negative: to_sparse(histogram.negative),
                });
            }
            Value::None | Value::Number(_) | Value::Summary(_) => {}
        }
        stored
    }

    fn restore(&self) -> Distribution {
        let stats = count_and_sum(self.count, self.sum);
        let histogram = match &self.exponential {
            None => Histogram { stats, bounds: &self.bounds, counts: &self.counts }.into(),
            Some(stored) => {
                let (mut positive, mut negative) = ([0; MAX_SPAN], [0; MAX_SPAN]);
                HistogramAccumulator::from(ExponentialHistogram {
                    stats,
                    scale: stored.scale,
                    zero_count: stored.zero_count,
                    zero_threshold: stored.zero_threshold,
                    positive: to_dense(&stored.positive, &mut positive),
                    negative: to_dense(&stored.negative, &mut negative),
                })
            }
        };
        Distribution { histogram, is_summary: self.is_summary }
    }
}

fn to_sparse(buckets: Option<Buckets<'_>>) -> Vec<StoredBucket> {
    let non_empty = buckets.unwrap_or_default().non_empty();
    non_empty.map(|(index, count)| StoredBucket { index, count }).collect()
}

/// Lays stored buckets out in `counts`. Buckets that do not fit are left out; only a damaged
/// checkpoint has any.
fn to_dense<'a>(stored: &[StoredBucket], counts: &'a mut [u64; MAX_SPAN]) -> Option<Buckets<'a>> {
    let offset = stored.iter().map(|bucket| bucket.index).min()?;
    for bucket in stored {
        if let Some(count) = counts.get_mut(bucket.index.abs_diff(offset) as usize) {
            *count = bucket.count;
        }
    }
    Some(Buckets { offset, counts })
}
