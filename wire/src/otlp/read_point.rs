//! Reads OTLP data points from protobuf.

use std::ops::Range;

use gpupipe_model::store::SeriesId;
use gpupipe_model::{
    Buckets, Exemplar, ExponentialHistogram, Histogram, Number, Point, Stats, Summary, Timestamp,
    Value,
};

use super::common::Attributes;
use super::point_kind::PointKind;
use crate::error::{DecodeError, Result};
use crate::limits::{Cost, push_bucket};
use crate::proto::{Field, Fields};

/// The tag of a number point's attribute: field 7, length-delimited.
const ATTRIBUTE_TAG: u8 = 7 << 3 | 2;

/// A point's encoded attributes: the bytes from its first attribute field to the end of its last.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RawAttributes<'a> {
    pub bytes: &'a [u8],
    /// Whether no other field lies between the attribute fields.
    is_contiguous: bool,
}

/// A point's encoded attributes, and whether they were the predicted ones.
pub(super) struct FoundAttributes<'a> {
    pub attributes: RawAttributes<'a>,
    pub is_guessed: bool,
}

/// Reads points. Each point borrows its lists from the reader, so none allocates.
#[derive(Default)]
pub(super) struct PointReader {
    bounds: Vec<f64>,
    /// The bucket counts. An explicit histogram uses the first list, and an exponential histogram
    /// has its positive buckets in the first and its negative buckets in the second.
    counts: [Vec<u64>; 2],
    quantiles: Vec<[f64; 2]>,
    exemplars: Vec<Exemplar>,
}

/// The parts of a point's value that are not lists, for all kinds of point.
#[derive(Default)]
struct Scalars {
    number: Option<Number>,
    stats: Stats,
    scale: i32,
    zero_count: u64,
    zero_threshold: f64,
    /// The offsets of the positive and the negative buckets.
    offsets: [Option<i32>; 2],
}

/// The fast path: reads a number point that has only its times, its value and the predicted
/// attributes `guess`. Returns `None` for any other point.
#[inline(always)]
pub(super) fn as_guessed(mut bytes: &[u8], guess: RawAttributes<'_>) -> Option<Point<'static>> {
    let mut start = 0;
    let mut time = 0;
    let mut value = Value::None;
    let mut expected = Some(guess.bytes).filter(|_| guess.is_contiguous);
    while let [tag, rest @ ..] = bytes {
        if *tag == ATTRIBUTE_TAG {
            bytes = bytes.strip_prefix(expected.take()?)?;
            continue;
        }
        let (word, rest) = rest.split_first_chunk()?;
        let word = u64::from_le_bytes(*word);
        match tag {
            // The tags of the fixed64 fields 2 (start), 3 (time), 4 (double) and 6 (integer).
            0x11 => start = word,
            0x19 => time = word,
            0x21 => value = Value::Number(Number::Double(f64::from_bits(word))),
            0x31 => value = Value::Number(Number::Int(word as i64)),
            _ => return None,
        }
        bytes = rest;
    }
    if !expected.is_none_or(<[u8]>::is_empty) || !guess.is_contiguous || time == 0 {
        return None;
    }
    Some(Point {
        series: SeriesId::PENDING,
        time: Timestamp(time),
        start: Timestamp(start),
        flags: 0,
        value,
        exemplars: &[],
    })
}

impl PointReader {
    /// Reads any point, and finds its encoded attributes. Attributes that equal `guess` are skipped
    /// with one comparison.
    #[inline(always)]
    pub(super) fn read<'a>(
        &mut self,
        point_kind: PointKind,
        bytes: &'a [u8],
        guess: Option<RawAttributes<'a>>,
        cost: &mut Cost,
    ) -> Result<(Point<'_>, FoundAttributes<'a>)> {
        self.exemplars.clear();
        if point_kind != PointKind::Number {
            self.bounds.clear();
            for counts in &mut self.counts {
                counts.clear();
            }
            self.quantiles.clear();
        }
        let numbers = point_kind.field_numbers();
        let guess = guess.filter(|guess| guess.is_contiguous && !guess.bytes.is_empty());
        let mut start = 0;
        let mut time = 0;
        let mut flags = 0;
        let mut scalars = Scalars::default();
        let mut attributes: Option<Range<usize>> = None;
        let mut is_contiguous = true;
        let mut is_guessed = false;
        let mut fields = Fields(bytes);
        loop {
            let from = bytes.len() - fields.0.len();
            let Some((number, field)) = fields.next()? else { break };
            match u8::try_from(number).unwrap_or(0) {
                number if number == numbers.attributes => {
                    is_guessed = false;
                    if attributes.is_none()
                        && let Some(guess) = guess
                        && let Some(rest) = bytes[from..].strip_prefix(guess.bytes)
                    {
                        fields.0 = rest;
                        is_guessed = true;
                    }
                    let all = attributes.get_or_insert(from..from);
                    is_contiguous &= all.end == from;
                    all.end = bytes.len() - fields.0.len();
                }
                2 => start = field.fixed64()?,
                3 => time = field.fixed64()?,
                number if number == numbers.flags => flags = field.varint()? as u32,
                number if Some(number) == numbers.exemplars => {
                    cost.add(0)?;
                    self.exemplars.push(read_exemplar(field.bytes()?)?);
                }
                number => self.read_value(point_kind, number, field, &mut scalars)?,
            }
        }
        if point_kind == PointKind::Exponential {
            // Count each bucket towards the request's size limit. A bucket can be one byte on the
            // wire, but takes eight in memory and more as JSON.
            cost.expand(32 * (self.counts[0].len() + self.counts[1].len()))?;
        }
        let point = Point {
            series: SeriesId::PENDING,
            time: Timestamp(time),
            start: Timestamp(start),
            flags,
            value: self.value(point_kind, &scalars),
            exemplars: &self.exemplars,
        };
        let attributes =
            RawAttributes { bytes: &bytes[attributes.unwrap_or_default()], is_contiguous };
        Ok((point, FoundAttributes { attributes, is_guessed }))
    }

    #[inline]
    fn read_value(
        &mut self,
        point_kind: PointKind,
        number: u8,
        field: Field<'_>,
        scalars: &mut Scalars,
    ) -> Result<()> {
        use PointKind::{Exponential, Histogram, Summary};
        let stats = &mut scalars.stats;
        match (point_kind, number) {
            (PointKind::Number, 4) => scalars.number = Some(Number::Double(field.double()?)),
            (PointKind::Number, 6) => scalars.number = Some(Number::Int(field.fixed64()? as i64)),
            (PointKind::Number, _) => {}
            (_, 4) => stats.count = field.fixed64()?,
            (_, 5) => stats.sum = Some(field.double()?),
            (Histogram, 6) => {
                field.each_fixed64(|count| push_bucket(&mut self.counts[0], count))?
            }
            (Histogram, 7) => {
                field.each_fixed64(|bits| push_bucket(&mut self.bounds, f64::from_bits(bits)))?
            }
            (Histogram, 11) | (Exponential, 12) => stats.min = Some(field.double()?),
            (Histogram, 12) | (Exponential, 13) => stats.max = Some(field.double()?),
            (Exponential, 6) => scalars.scale = field.sint32()?,
            (Exponential, 7) => scalars.zero_count = field.fixed64()?,
            (Exponential, 8 | 9) => {
                let side = usize::from(number - 8);
                scalars.offsets[side] = Some(read_buckets(field.bytes()?, &mut self.counts[side])?);
            }
            (Exponential, 14) => scalars.zero_threshold = field.double()?,
            (Summary, 6) => push_bucket(&mut self.quantiles, read_quantile(field.bytes()?)?)?,
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn value(&self, point_kind: PointKind, scalars: &Scalars) -> Value<'_> {
        let &Scalars { number, stats, scale, zero_count, zero_threshold, offsets } = scalars;
        let side = |n: usize| offsets[n].map(|offset| Buckets { offset, counts: &self.counts[n] });
        match point_kind {
            PointKind::Number => number.map_or(Value::None, Value::Number),
            PointKind::Histogram => {
                Value::Histogram(Histogram { stats, bounds: &self.bounds, counts: &self.counts[0] })
            }
            PointKind::Exponential => Value::Exponential(ExponentialHistogram {
                stats,
                scale,
                zero_count,
                zero_threshold,
                positive: side(0),
                negative: side(1),
            }),
            PointKind::Summary => Value::Summary(Summary {
                count: stats.count,
                sum: stats.sum.unwrap_or(0.0),
                quantiles: &self.quantiles,
            }),
        }
    }
}

/// Appends the counts of a `Buckets` message to `counts`, and returns its offset.
fn read_buckets(bytes: &[u8], counts: &mut Vec<u64>) -> Result<i32> {
    let mut offset = 0;
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => offset = field.sint32()?,
            2 => field.each_varint(|count| push_bucket(counts, count))?,
            _ => {}
        }
    }
    Ok(offset)
}

/// Reads a quantile's rank and value.
fn read_quantile(bytes: &[u8]) -> Result<[f64; 2]> {
    let mut pair = [0.0; 2];
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        if let 1 | 2 = number {
            pair[number as usize - 1] = field.double()?;
        }
    }
    Ok(pair)
}

fn read_exemplar(bytes: &[u8]) -> Result<Exemplar> {
    fn id<const N: usize>(field: Field<'_>) -> Result<Option<[u8; N]>> {
        let wrong = |_| DecodeError::malformed("an exemplar's trace or span id has the wrong size");
        let bytes = Some(field.bytes()?).filter(|bytes| !bytes.is_empty());
        bytes.map(|bytes| bytes.try_into().map_err(wrong)).transpose()
    }

    let mut exemplar = Exemplar::default();
    let mut attributes = Attributes::default();
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        match number {
            2 => exemplar.time = Timestamp(field.fixed64()?),
            3 => exemplar.value = Some(Number::Double(field.double()?)),
            4 => exemplar.span_id = id(field)?,
            5 => exemplar.trace_id = id(field)?,
            6 => exemplar.value = Some(Number::Int(field.fixed64()? as i64)),
            7 => attributes.add(field.bytes()?)?,
            _ => {}
        }
    }
    Ok(Exemplar { attributes: attributes.finish(), ..exemplar })
}
