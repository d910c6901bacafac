//! Native histograms, whose sparse buckets become the model's dense ones.

use gpupipe_model::store::SeriesId;
use gpupipe_model::{
    Buckets, ExponentialHistogram, Histogram, Point, STALE_NAN, Stats, Timestamp, Value,
};

use super::{Result, Shape, reject_time, start_time};
use crate::Rejections;
use crate::outcome::{Cost, MAX_BUCKETS, push_bucket};
use crate::proto::{Field, Fields};
use crate::remote_write::{CUSTOM_SCHEMA, SCHEMAS, counts_agree};

const GAUGE_HINT: u64 = 3;
/// What a histogram and each of its buckets add to a request's cost, as they do in OTLP.
const HISTOGRAM_COST: usize = 1024;
const BUCKET_COST: usize = 32;

/// The ledger's reason, and the cause.
type Fault = (&'static str, &'static str);

const FRACTIONAL: Fault = ("unsupported", "a native histogram's counts are not whole numbers");
const DISORDERED: Fault = ("malformed", "a native histogram's spans do not fit its buckets");

/// The buckets of one sign.
#[derive(Default)]
struct Side {
    spans: Vec<(i32, u32)>,
    sparse: Vec<u64>,
    dense: Vec<u64>,
}

/// Reads histograms. It lends each one the memory for its lists.
#[derive(Default)]
pub(super) struct Reader {
    /// Positive, then negative.
    sides: [Side; 2],
    bounds: Vec<f64>,
}

#[derive(Default)]
struct Scalars {
    count: u64,
    sum: f64,
    schema: i32,
    zero_count: u64,
    zero_threshold: f64,
    millis: i64,
    start: i64,
    fault: Option<Fault>,
}

impl Scalars {
    /// A float histogram is taken if it has nothing that an integer one cannot say.
    fn whole(&mut self, count: f64) -> u64 {
        if count as u64 as f64 != count {
            self.fault = Some(FRACTIONAL);
        }
        count as u64
    }
}

impl Side {
    /// `role` counts from the field of the spans.
    fn read(&mut self, role: u64, field: Field<'_>, scalars: &mut Scalars) -> Result<()> {
        match role {
            0 => push_bucket(&mut self.spans, read_span(field.bytes()?)?),
            1 => field.each_varint(|zigzag| {
                let delta = (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64);
                let count = self.sparse.last().unwrap_or(&0).checked_add_signed(delta);
                if count.is_none() {
                    scalars.fault = Some(("malformed", "a native histogram has a negative count"));
                }
                push_bucket(&mut self.sparse, count.unwrap_or_default())
            }),
            _ => field.each_fixed64(|bits| {
                push_bucket(&mut self.sparse, scalars.whole(f64::from_bits(bits)))
            }),
        }
    }

    /// Fills `dense` from the index `first`, or from that of the first bucket. Returns which it was.
    fn spread(&mut self, mut first: Option<i64>) -> std::result::Result<Option<i64>, Fault> {
        let (mut index, mut counts) = (0, &self.sparse[..]);
        for (nth, &(gap, length)) in self.spans.iter().enumerate() {
            let own = counts.split_off(..length as usize).filter(|_| nth == 0 || gap >= 0);
            let own = own.ok_or(DISORDERED)?;
            index += i64::from(gap);
            if !own.is_empty() {
                let at = usize::try_from(index - *first.get_or_insert(index));
                let at = at.map_err(|_| DISORDERED)?;
                if at + own.len() > MAX_BUCKETS {
                    return Err(("unsupported", "a native histogram spans over 65536 buckets"));
                }
                self.dense.resize(at, 0);
                self.dense.extend_from_slice(own);
            }
            index += i64::from(length);
        }
        if counts.is_empty() { Ok(first) } else { Err(DISORDERED) }
    }
}

fn read_span(bytes: &[u8]) -> Result<(i32, u32)> {
    let (mut span, mut fields) = ((0, 0), Fields(bytes));
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => span.0 = field.sint32()?,
            2 => span.1 = field.varint()? as u32,
            _ => {}
        }
    }
    Ok(span)
}

impl Reader {
    /// The point, unless it is rejected.
    pub(super) fn read(
        &mut self,
        bytes: &[u8],
        created: Option<i64>,
        cost: &mut Cost,
        rejections: &mut Rejections,
    ) -> Result<Option<(Shape, Point<'_>)>> {
        let scalars = self.read_fields(bytes)?;
        let Some(time) = Timestamp::from_millis(scalars.millis).filter(|time| time.0 > 0) else {
            reject_time(scalars.millis, rejections);
            return Ok(None);
        };
        let is_stale = scalars.sum.to_bits() == STALE_NAN;
        let offsets = if is_stale { Ok([None; 2]) } else { self.spread(&scalars) };
        let buckets = self.sides[0].dense.len() + self.sides[1].dense.len() + self.bounds.len();
        cost.expand(HISTOGRAM_COST + BUCKET_COST * buckets)?;
        let offsets = match offsets {
            Ok(offsets) => offsets,
            Err((reason, cause)) => {
                rejections.add(reason, 1, cause);
                return Ok(None);
            }
        };

        let Scalars { count, sum, schema: scale, zero_count, zero_threshold, .. } = scalars;
        let stats =
            Stats { count, sum: Some(if is_stale { 0.0 } else { sum }), ..Stats::default() };
        let (shape, value) = if scale == CUSTOM_SCHEMA {
            self.sides[0].dense.resize(self.bounds.len() + 1, 0);
            let (bounds, counts) = (&self.bounds, &self.sides[0].dense);
            (Shape::Custom, Value::Histogram(Histogram { stats, bounds, counts }))
        } else if is_stale {
            (Shape::Marker, Value::None)
        } else {
            let [positive, negative] = [0, 1].map(|side| {
                offsets[side].map(|offset| Buckets { offset, counts: &self.sides[side].dense })
            });
            let histogram = ExponentialHistogram {
                stats,
                scale,
                zero_count,
                zero_threshold,
                positive,
                negative,
            };
            (Shape::Exponential, Value::Exponential(histogram))
        };
        let start = start_time(scalars.start, created, time);
        Ok(Some((shape, Point { start, value, ..Point::sample(SeriesId::PENDING, time, sum) })))
    }

    fn read_fields(&mut self, bytes: &[u8]) -> Result<Scalars> {
        self.bounds.clear();
        for Side { spans, sparse, dense } in &mut self.sides {
            spans.clear();
            sparse.clear();
            dense.clear();
        }
        let (mut own, mut fields) = (Scalars::default(), Fields(bytes));
        while let Some((number, field)) = fields.next()? {
            match number {
                1 => own.count = field.varint()?,
                2 => own.count = own.whole(field.double()?),
                3 => own.sum = field.double()?,
                4 => own.schema = field.sint32()?,
                5 => own.zero_threshold = field.double()?,
                6 => own.zero_count = field.varint()?,
                7 => own.zero_count = own.whole(field.double()?),
                8..=10 => self.sides[1].read(number - 8, field, &mut own)?,
                11..=13 => self.sides[0].read(number - 11, field, &mut own)?,
                // Taken for a counter, its falls would be resets.
                14 if field.varint()? == GAUGE_HINT => {
                    own.fault = Some(("unsupported", "gauge histograms are not supported"));
                }
                15 => own.millis = field.varint()? as i64,
                16 => field
                    .each_fixed64(|bits| push_bucket(&mut self.bounds, f64::from_bits(bits)))?,
                17 => own.start = field.varint()? as i64,
                _ => {}
            }
        }
        Ok(own)
    }

    /// Checks what was read and makes its buckets dense. Returns each side's offset, as in OTLP.
    fn spread(&mut self, own: &Scalars) -> std::result::Result<[Option<i32>; 2], Fault> {
        own.fault.map_or(Ok(()), Err)?;
        let [positive, negative] = &mut self.sides;
        let counts = positive.sparse.iter().chain(&negative.sparse).chain([&own.zero_count]);
        if !counts_agree(counts, own.count, own.sum) {
            return Err(("malformed", "a native histogram's buckets do not add up to its count"));
        }
        if own.schema == CUSTOM_SCHEMA {
            positive.spread(Some(0))?;
            let is_valid = self.bounds.is_sorted_by(|a, b| a < b)
                && self.bounds.iter().all(|&bound| bound < f64::INFINITY)
                && positive.dense.len() <= self.bounds.len() + 1
                && negative.sparse.is_empty()
                && own.zero_count == 0;
            let fault = ("malformed", "a native histogram's bounds do not fit its buckets");
            return is_valid.then_some([None; 2]).ok_or(fault);
        } else if !SCHEMAS.contains(&own.schema) {
            return Err(("unsupported", "a native histogram's schema is not -53, or -4 to 8"));
        }
        // Prometheus numbers a bucket by its upper bound, and OTLP by its lower.
        let offset = |side: &mut Side| {
            let offset = side.spread(None)?.map(|first| i32::try_from(first - 1));
            offset.transpose().map_err(|_| DISORDERED)
        };
        Ok([offset(positive)?, offset(negative)?])
    }
}
