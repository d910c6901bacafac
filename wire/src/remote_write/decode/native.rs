//! Reads native histograms, and turns their sparse buckets into the model's dense ones.

use gpupipe_model::store::SeriesId;
use gpupipe_model::{
    Buckets, ExponentialHistogram, Histogram, Point, STALE_NAN, Stats, Timestamp, Value,
};

use super::raw::PointKind;
use super::time::{reject_time, start_time};
use crate::error::Result;
use crate::limits::{Cost, MAX_BUCKETS, push_bucket};
use crate::proto::{Field, Fields};
use crate::rejections::{PointError, Rejections};
use crate::remote_write::protocol::{CUSTOM_SCHEMA, SCHEMAS, counts_agree};

/// The reset hint that marks a gauge histogram.
const GAUGE_HINT: u64 = 3;
/// The bytes that a histogram adds to a request's expanded size.
const HISTOGRAM_COST: usize = 1024;
/// The bytes that each bucket adds to a request's expanded size, as in OTLP.
const BUCKET_COST: usize = 32;

const FRACTIONAL: PointError =
    PointError::unsupported("a native histogram's counts are not whole numbers");
const BAD_SPANS: PointError =
    PointError::malformed("a native histogram's spans do not fit its buckets");

/// A run of consecutive buckets.
#[derive(Clone, Copy, Default)]
struct Span {
    /// The distance from the end of the previous span, or the index at which the first span starts.
    gap: i32,
    length: u32,
}

/// A histogram's positive or negative buckets.
#[derive(Default)]
struct Side {
    spans: Vec<Span>,
    /// The counts of the buckets that the spans cover.
    sparse: Vec<u64>,
    /// The counts of all buckets from the first to the last, empty ones included.
    dense: Vec<u64>,
}

/// Reads native histograms. Each point borrows its lists from the reader, so none allocates.
#[derive(Default)]
pub(super) struct Reader {
    positive: Side,
    negative: Side,
    bounds: Vec<f64>,
}

/// The fields of a histogram that are not lists.
#[derive(Default)]
struct Scalars {
    count: u64,
    sum: f64,
    schema: i32,
    zero_count: u64,
    zero_threshold: f64,
    millis: i64,
    start: i64,
    /// Why the histogram must be rejected, if reading its fields found a reason.
    error: Option<PointError>,
}

impl Scalars {
    /// Converts a float histogram's count to an integer. A fractional count rejects the histogram.
    fn whole_count(&mut self, count: f64) -> u64 {
        if count as u64 as f64 != count {
            self.error = Some(FRACTIONAL);
        }
        count as u64
    }
}

impl Side {
    /// Reads one protobuf field of a histogram's positive or negative buckets. `role` is 0 for a
    /// span, 1 for integer deltas and 2 for float counts.
    fn read(&mut self, role: u64, field: Field<'_>, scalars: &mut Scalars) -> Result<()> {
        match role {
            0 => push_bucket(&mut self.spans, read_span(field.bytes()?)?),
            1 => field.each_varint(|zigzag| {
                let delta = (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64);
                let count = self.sparse.last().unwrap_or(&0).checked_add_signed(delta);
                if count.is_none() {
                    scalars.error =
                        Some(PointError::malformed("a native histogram has a negative count"));
                }
                push_bucket(&mut self.sparse, count.unwrap_or_default())
            }),
            _ => field.each_fixed64(|bits| {
                push_bucket(&mut self.sparse, scalars.whole_count(f64::from_bits(bits)))
            }),
        }
    }

    /// Expands the sparse bucket counts into `dense`, which includes the empty buckets. It starts
    /// at the bucket index `first`, or at the first span if that is `None`. Returns the index at
    /// which `dense` starts.
    fn make_dense(
        &mut self,
        mut first: Option<i64>,
    ) -> std::result::Result<Option<i64>, PointError> {
        let mut index = 0;
        let mut counts = &self.sparse[..];
        for (nth, &Span { gap, length }) in self.spans.iter().enumerate() {
            if nth > 0 && gap < 0 {
                return Err(BAD_SPANS);
            }
            let covered = counts.split_off(..length as usize).ok_or(BAD_SPANS)?;
            index += i64::from(gap);
            if !covered.is_empty() {
                let at = usize::try_from(index - *first.get_or_insert(index));
                let at = at.map_err(|_| BAD_SPANS)?;
                if at + covered.len() > MAX_BUCKETS {
                    return Err(PointError::unsupported(
                        "a native histogram spans over 65536 buckets",
                    ));
                }
                self.dense.resize(at, 0);
                self.dense.extend_from_slice(covered);
            }
            index += i64::from(length);
        }
        if counts.is_empty() { Ok(first) } else { Err(BAD_SPANS) }
    }
}

fn read_span(bytes: &[u8]) -> Result<Span> {
    let mut span = Span::default();
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => span.gap = field.sint32()?,
            2 => span.length = field.varint()? as u32,
            _ => {}
        }
    }
    Ok(span)
}

impl Reader {
    /// Reads one histogram. Returns `None`, and counts it in `rejections`, if it cannot be
    /// accepted.
    pub(super) fn read(
        &mut self,
        bytes: &[u8],
        created: Option<i64>,
        cost: &mut Cost,
        rejections: &mut Rejections,
    ) -> Result<Option<(PointKind, Point<'_>)>> {
        let scalars = self.read_fields(bytes)?;
        let Some(time) = Timestamp::from_millis(scalars.millis).filter(|time| time.0 > 0) else {
            reject_time(scalars.millis, rejections);
            return Ok(None);
        };
        let is_stale = scalars.sum.to_bits() == STALE_NAN;
        let offsets = if is_stale { Ok([None; 2]) } else { self.make_dense(&scalars) };
        let buckets = self.positive.dense.len() + self.negative.dense.len() + self.bounds.len();
        cost.expand(HISTOGRAM_COST + BUCKET_COST * buckets)?;
        let offsets = match offsets {
            Ok(offsets) => offsets,
            Err(error) => {
                rejections.add(error.reason, 1, error.detail);
                return Ok(None);
            }
        };

        let Scalars { count, sum, schema: scale, zero_count, zero_threshold, .. } = scalars;
        let stats =
            Stats { count, sum: Some(if is_stale { 0.0 } else { sum }), ..Stats::default() };
        let (point_kind, value) = if scale == CUSTOM_SCHEMA {
            self.positive.dense.resize(self.bounds.len() + 1, 0);
            let bounds = &self.bounds;
            let counts = &self.positive.dense;
            (PointKind::Custom, Value::Histogram(Histogram { stats, bounds, counts }))
        } else if is_stale {
            (PointKind::StaleMarker, Value::None)
        } else {
            let [positive, negative] = offsets;
            let positive = positive.map(|offset| Buckets { offset, counts: &self.positive.dense });
            let negative = negative.map(|offset| Buckets { offset, counts: &self.negative.dense });
            let histogram = ExponentialHistogram {
                stats,
                scale,
                zero_count,
                zero_threshold,
                positive,
                negative,
            };
            (PointKind::Exponential, Value::Exponential(histogram))
        };
        let start = start_time(scalars.start, created, time);
        Ok(Some((
            point_kind,
            Point { start, value, ..Point::sample(SeriesId::PENDING, time, sum) },
        )))
    }

    fn read_fields(&mut self, bytes: &[u8]) -> Result<Scalars> {
        self.bounds.clear();
        for Side { spans, sparse, dense } in [&mut self.positive, &mut self.negative] {
            spans.clear();
            sparse.clear();
            dense.clear();
        }
        let mut scalars = Scalars::default();
        let mut fields = Fields(bytes);
        while let Some((number, field)) = fields.next()? {
            match number {
                1 => scalars.count = field.varint()?,
                2 => scalars.count = scalars.whole_count(field.double()?),
                3 => scalars.sum = field.double()?,
                4 => scalars.schema = field.sint32()?,
                5 => scalars.zero_threshold = field.double()?,
                6 => scalars.zero_count = field.varint()?,
                7 => scalars.zero_count = scalars.whole_count(field.double()?),
                8..=10 => self.negative.read(number - 8, field, &mut scalars)?,
                11..=13 => self.positive.read(number - 11, field, &mut scalars)?,
                // Refuse a gauge histogram: read as a counter, each of its falls would be a reset.
                14 if field.varint()? == GAUGE_HINT => {
                    scalars.error =
                        Some(PointError::unsupported("gauge histograms are not supported"));
                }
                15 => scalars.millis = field.varint()? as i64,
                16 => field
                    .each_fixed64(|bits| push_bucket(&mut self.bounds, f64::from_bits(bits)))?,
                17 => scalars.start = field.varint()? as i64,
                _ => {}
            }
        }
        Ok(scalars)
    }

    /// Validates the histogram and makes its buckets dense. Returns the OTLP offsets of the
    /// positive and the negative buckets.
    fn make_dense(
        &mut self,
        scalars: &Scalars,
    ) -> std::result::Result<[Option<i32>; 2], PointError> {
        if let Some(error) = scalars.error {
            return Err(error);
        }
        let Self { positive, negative, .. } = self;
        let counts = positive.sparse.iter().chain(&negative.sparse).chain([&scalars.zero_count]);
        if !counts_agree(counts, scalars.count, scalars.sum) {
            return Err(PointError::malformed(
                "a native histogram's buckets do not add up to its count",
            ));
        }
        if scalars.schema == CUSTOM_SCHEMA {
            positive.make_dense(Some(0))?;
            let is_valid = self.bounds.is_sorted_by(|a, b| a < b)
                && self.bounds.iter().all(|&bound| bound < f64::INFINITY)
                && positive.dense.len() <= self.bounds.len() + 1
                && negative.sparse.is_empty()
                && scalars.zero_count == 0;
            if !is_valid {
                return Err(PointError::malformed(
                    "a native histogram's bounds do not fit its buckets",
                ));
            }
            return Ok([None; 2]);
        }
        if !SCHEMAS.contains(&scalars.schema) {
            return Err(PointError::unsupported(
                "a native histogram's schema is not -53, or -4 to 8",
            ));
        }
        // Prometheus numbers a bucket by its upper bound, and OTLP by its lower.
        let offset = |side: &mut Side| {
            let offset = side.make_dense(None)?.map(|first| i32::try_from(first - 1));
            offset.transpose().map_err(|_| BAD_SPANS)
        };
        Ok([offset(positive)?, offset(negative)?])
    }
}
