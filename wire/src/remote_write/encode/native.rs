//! Writes native histograms, turning the model's dense buckets into spans and deltas.

use gpupipe_model::{Buckets, Point, STALE_NAN, Stats, Value};

use crate::proto::Put;
use crate::remote_write::protocol::{CUSTOM_SCHEMA, SCHEMAS, counts_agree};
use crate::translate::Unsupported;

/// The zero threshold that the compatibility specification gives an OTLP histogram that has none.
const DEFAULT_ZERO_THRESHOLD: f64 = 1e-128;
/// The tag of a histogram's custom bounds: field 16, length-delimited.
const CUSTOM_VALUES_TAG: [u8; 2] = [0x82, 0x01];

/// A bucket that is not empty.
struct Bucket {
    /// The bucket's index, as Prometheus numbers it.
    index: i64,
    count: u64,
}

/// Writes native histograms, reusing one buffer for their buckets.
#[derive(Default)]
pub(super) struct Writer {
    /// The positive or the negative buckets of the histogram being written.
    filled: Vec<Bucket>,
}

/// Writes a histogram's count and sum. A histogram that breaks Prometheus's rules is rejected here,
/// because Prometheus would refuse the whole request.
fn put_stats<'a>(
    out: &mut Vec<u8>,
    Stats { count, sum, .. }: Stats,
    buckets: impl Iterator<Item = &'a u64>,
) -> Result<(), Unsupported> {
    let sum = sum.ok_or(Unsupported::Native("has a histogram with no sum"))?;
    if !counts_agree(buckets, count, sum) || i64::try_from(count).is_err() {
        return Err(Unsupported::Native("has buckets that do not add up to their count"));
    }
    out.put_varint(1, count);
    out.put_double(3, if sum.to_bits() == STALE_NAN { f64::NAN } else { sum });
    Ok(())
}

impl Writer {
    /// Writes the fields of a `Histogram` message. `is_otlp` is false if the point was received as
    /// a native histogram.
    pub(super) fn put(
        &mut self,
        out: &mut Vec<u8>,
        point: &Point<'_>,
        is_otlp: bool,
    ) -> Result<(), Unsupported> {
        match point.value {
            _ if point.time.millis() == 0 => {
                return Err(Unsupported::Native("has a time that rounds to 0"));
            }
            _ if point.is_stale() => {
                out.put_varint(1, 0);
                out.put_fixed64(3, STALE_NAN);
            }
            Value::Exponential(histogram) if histogram.scale >= *SCHEMAS.start() => {
                let [positive, negative] =
                    [histogram.positive, histogram.negative].map(Option::unwrap_or_default);
                let counts = positive.counts.iter().chain(negative.counts);
                put_stats(out, histogram.stats, counts.chain([&histogram.zero_count]))?;
                let schema = histogram.scale.min(*SCHEMAS.end());
                out.put_sint32(4, schema);
                let is_unset = is_otlp && histogram.zero_threshold == 0.0;
                out.put_double(
                    5,
                    if is_unset { DEFAULT_ZERO_THRESHOLD } else { histogram.zero_threshold },
                );
                out.put_varint(6, histogram.zero_count);
                for (number, side) in [(8, negative), (11, positive)] {
                    // Prometheus numbers a bucket by its upper bound, and OTLP by its lower.
                    let steps = histogram.scale.abs_diff(schema).min(63);
                    self.put_side(out, number, side, |index| (index >> steps) + 1)?;
                }
            }
            Value::Exponential(_) => return Err(Unsupported::Native("has a scale below -4")),
            Value::Histogram(histogram) => {
                put_stats(out, histogram.stats, histogram.counts.iter())?;
                if !histogram.bounds.is_sorted_by(|a, b| a < b)
                    || !histogram.bounds.iter().all(|&bound| bound < f64::INFINITY)
                {
                    return Err(Unsupported::Native(
                        "has bounds that do not rise, or are infinite",
                    ));
                }
                out.put_sint32(4, CUSTOM_SCHEMA);
                self.put_side(out, 11, Buckets { offset: 0, counts: histogram.counts }, |index| {
                    index
                })?;
                out.extend_from_slice(&CUSTOM_VALUES_TAG);
                out.put_raw_varint(8 * histogram.bounds.len() as u64);
                for bound in histogram.bounds {
                    out.extend_from_slice(&bound.to_le_bytes());
                }
            }
            Value::None | Value::Number(_) | Value::Summary(_) => return Err(Unsupported::NoValue),
        }
        out.put_varint(15, point.time.millis());
        Ok(())
    }

    /// Writes the spans of `side` as field `number`, and its deltas as the next field. `renumber`
    /// maps an OTLP bucket index to Prometheus's. The counts must add up to no more than an `i64`
    /// holds.
    fn put_side(
        &mut self,
        out: &mut Vec<u8>,
        number: u8,
        side: Buckets<'_>,
        renumber: impl Fn(i64) -> i64,
    ) -> Result<(), Unsupported> {
        self.filled.clear();
        for (index, &count) in (i64::from(side.offset)..).zip(side.counts) {
            if count == 0 {
                continue;
            }
            let index = renumber(index);
            match self.filled.last_mut() {
                Some(last) if last.index == index => last.count += count,
                _ => self.filled.push(Bucket { index, count }),
            }
        }
        let mut next = 0;
        for span in self.filled.chunk_by(|a, b| a.index + 1 == b.index) {
            let gap = i32::try_from(span[0].index - next);
            let gap = gap.map_err(|_| Unsupported::Native("has a bucket beyond the last index"))?;
            out.put_nested(number, |out| {
                out.put_sint32(1, gap);
                out.put_varint(2, span.len() as u64);
            });
            next = span[0].index + span.len() as i64;
        }
        if !self.filled.is_empty() {
            out.put_nested(number + 1, |out| {
                let mut last = 0;
                for &Bucket { count, .. } in &self.filled {
                    let delta = count as i64 - std::mem::replace(&mut last, count as i64);
                    out.put_raw_varint(((delta << 1) ^ (delta >> 63)) as u64);
                }
            });
        }
        Ok(())
    }
}
