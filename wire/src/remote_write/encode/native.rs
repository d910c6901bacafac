//! Native histograms, from the model's dense buckets.

use gpupipe_model::{Buckets, Point, STALE_NAN, Stats, Value};

use crate::proto::Put;
use crate::remote_write::{CUSTOM_SCHEMA, SCHEMAS, counts_agree};
use crate::translate::Unsupported;

/// What the specification gives an OTLP histogram that has none.
const DEFAULT_ZERO_THRESHOLD: f64 = 1e-128;
/// Field 16, with a length.
const CUSTOM_VALUES_TAG: [u8; 2] = [0x82, 0x01];

/// Writes histograms. It keeps the memory for their buckets.
#[derive(Default)]
pub(super) struct Writer {
    /// Prometheus's index and the count of each bucket of a sign that is not empty.
    filled: Vec<(i64, u64)>,
}

/// Prometheus would refuse the whole request, so a histogram that breaks its rules is left out.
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
    /// Writes the fields of a `Histogram`. `is_otlp` unless it came as a native one.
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
            Value::Exponential(own) if own.scale >= *SCHEMAS.start() => {
                let [positive, negative] =
                    [own.positive, own.negative].map(Option::unwrap_or_default);
                let counts = positive.counts.iter().chain(negative.counts);
                put_stats(out, own.stats, counts.chain([&own.zero_count]))?;
                let schema = own.scale.min(*SCHEMAS.end());
                out.put_sint32(4, schema);
                let is_unset = is_otlp && own.zero_threshold == 0.0;
                out.put_double(
                    5,
                    if is_unset { DEFAULT_ZERO_THRESHOLD } else { own.zero_threshold },
                );
                out.put_varint(6, own.zero_count);
                for (number, side) in [(8, negative), (11, positive)] {
                    // Prometheus numbers a bucket by its upper bound, and OTLP by its lower.
                    let steps = own.scale.abs_diff(schema).min(63);
                    self.put_side(out, number, side, |index| (index >> steps) + 1)?;
                }
            }
            Value::Exponential(_) => return Err(Unsupported::Native("has a scale below -4")),
            Value::Histogram(own) => {
                put_stats(out, own.stats, own.counts.iter())?;
                if !own.bounds.is_sorted_by(|a, b| a < b)
                    || !own.bounds.iter().all(|&bound| bound < f64::INFINITY)
                {
                    return Err(Unsupported::Native(
                        "has bounds that do not rise, or are infinite",
                    ));
                }
                out.put_sint32(4, CUSTOM_SCHEMA);
                self.put_side(out, 11, Buckets { offset: 0, counts: own.counts }, |index| index)?;
                out.extend_from_slice(&CUSTOM_VALUES_TAG);
                out.put_raw_varint(8 * own.bounds.len() as u64);
                own.bounds.iter().for_each(|bound| out.extend_from_slice(&bound.to_le_bytes()));
            }
            Value::None | Value::Number(_) | Value::Summary(_) => return Err(Unsupported::NoValue),
        }
        out.put_varint(15, point.time.millis());
        Ok(())
    }

    /// The spans as field `number`, and the deltas as the next. The counts add up to an `i64`.
    fn put_side(
        &mut self,
        out: &mut Vec<u8>,
        number: u8,
        side: Buckets<'_>,
        renumber: impl Fn(i64) -> i64,
    ) -> Result<(), Unsupported> {
        self.filled.clear();
        for (index, &count) in (i64::from(side.offset)..).zip(side.counts).filter(|own| *own.1 > 0)
        {
            match self.filled.last_mut() {
                Some((last, total)) if *last == renumber(index) => *total += count,
                _ => self.filled.push((renumber(index), count)),
            }
        }
        let mut next = 0;
        for span in self.filled.chunk_by(|a, b| a.0 + 1 == b.0) {
            let gap = i32::try_from(span[0].0 - next);
            let gap = gap.map_err(|_| Unsupported::Native("has a bucket beyond the last index"))?;
            out.put_nested(number, |out| {
                out.put_sint32(1, gap);
                out.put_varint(2, span.len() as u64);
            });
            next = span[0].0 + span.len() as i64;
        }
        if !self.filled.is_empty() {
            out.put_nested(number + 1, |out| {
                let mut last = 0;
                for &(_, count) in &self.filled {
                    let delta = count as i64 - std::mem::replace(&mut last, count as i64);
                    out.put_raw_varint(((delta << 1) ^ (delta >> 63)) as u64);
                }
            });
        }
        Ok(())
    }
}
