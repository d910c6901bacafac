//! The four kinds of data point, both ways.

use std::ops::Range;

use gpupipe_model::store::SeriesId;
use gpupipe_model::{
    Buckets, Exemplar, ExponentialHistogram, Histogram, Kind, Number, Point, Stats, Summary,
    Timestamp, Value,
};

use super::common::{Attributes, put_attributes};
use crate::DecodeError;
use crate::outcome::{Cost, push_bucket};
use crate::proto::{Field, Fields, Put};

type Result<T> = std::result::Result<T, DecodeError>;

/// Of a number point's attribute.
const ATTRIBUTE_TAG: u8 = 7 << 3 | 2;

/// A kind of data point message.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Shape {
    Number,
    Histogram,
    Exponential,
    Summary,
}

impl Shape {
    pub(super) fn of(kind: Kind) -> Self {
        match kind {
            Kind::Gauge | Kind::Sum { .. } | Kind::Prometheus(_) => Self::Number,
            Kind::Histogram(_) => Self::Histogram,
            Kind::ExponentialHistogram(_) => Self::Exponential,
            Kind::Summary => Self::Summary,
        }
    }

    /// The numbers of the attributes, flags and exemplars fields. A summary has no exemplars.
    #[inline]
    pub(super) fn numbers(self) -> (u8, u8, Option<u8>) {
        match self {
            Self::Number => (7, 8, Some(5)),
            Self::Histogram => (9, 10, Some(8)),
            Self::Exponential => (1, 10, Some(11)),
            Self::Summary => (7, 8, None),
        }
    }
}

/// The bytes from a point's first attribute field to the end of its last.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RawAttributes<'a> {
    pub bytes: &'a [u8],
    /// No other field is among them.
    is_solid: bool,
}

/// A point's attributes, and whether they were found to be the guess.
pub(super) struct Met<'a> {
    pub attributes: RawAttributes<'a>,
    pub is_guessed: bool,
}

/// Reads points. It lends each one the memory for its lists.
#[derive(Default)]
pub(super) struct PointReader {
    bounds: Vec<f64>,
    /// A histogram's counts; or the positive and the negative ones.
    counts: [Vec<u64>; 2],
    quantiles: Vec<[f64; 2]>,
    exemplars: Vec<Exemplar>,
}

/// The fields that hold a point's value, whichever its shape.
#[derive(Default)]
struct Scalars {
    number: Option<Number>,
    stats: Stats,
    scale: i32,
    zero_count: u64,
    zero_threshold: f64,
    offsets: [Option<i32>; 2],
}

/// A number point that has just its times, its value and the attributes that were guessed.
#[inline(always)]
pub(super) fn as_guessed(mut bytes: &[u8], guess: RawAttributes<'_>) -> Option<Point<'static>> {
    let (mut start, mut time, mut value) = (0, 0, Value::None);
    let mut unmet = Some(guess.bytes).filter(|_| guess.is_solid);
    while let [tag, rest @ ..] = bytes {
        if *tag == ATTRIBUTE_TAG {
            bytes = bytes.strip_prefix(unmet.take()?)?;
            continue;
        }
        let (word, rest) = rest.split_first_chunk()?;
        let word = u64::from_le_bytes(*word);
        match tag {
            0x11 => start = word,
            0x19 => time = word,
            0x21 => value = Value::Number(Number::Double(f64::from_bits(word))),
            0x31 => value = Value::Number(Number::Int(word as i64)),
            _ => return None,
        }
        bytes = rest;
    }
    let (series, start, time) = (SeriesId::PENDING, Timestamp(start), Timestamp(time));
    let is_whole = unmet.is_none_or(<[u8]>::is_empty) && guess.is_solid && time.0 > 0;
    is_whole.then_some(Point { series, time, start, flags: 0, value, exemplars: &[] })
}

impl PointReader {
    /// The point, and its attributes. Those are not walked if they are the `guess`.
    #[inline(always)]
    pub(super) fn read<'a>(
        &mut self,
        shape: Shape,
        bytes: &'a [u8],
        guess: Option<RawAttributes<'a>>,
        cost: &mut Cost,
    ) -> Result<(Point<'_>, Met<'a>)> {
        self.exemplars.clear();
        if shape != Shape::Number {
            self.bounds.clear();
            self.counts.iter_mut().for_each(Vec::clear);
            self.quantiles.clear();
        }
        let (attributes_field, flags_field, exemplars_field) = shape.numbers();
        let (mut start, mut time, mut flags) = (0, 0, 0);
        let (mut scalars, mut attributes) = (Scalars::default(), None);
        let guess = guess.filter(|own| own.is_solid && !own.bytes.is_empty()).map(|own| own.bytes);
        let (mut fields, mut is_solid, mut is_guessed) = (Fields(bytes), true, false);
        loop {
            let from = bytes.len() - fields.0.len();
            let Some((number, field)) = fields.next()? else { break };
            match u8::try_from(number).unwrap_or(0) {
                number if number == attributes_field => {
                    let first = guess.filter(|_| attributes.is_none());
                    let rest = first.and_then(|guess| bytes[from..].strip_prefix(guess));
                    (fields.0, is_guessed) = (rest.unwrap_or(fields.0), rest.is_some());
                    let all: &mut Range<usize> = attributes.get_or_insert(from..from);
                    is_solid &=
                        std::mem::replace(&mut all.end, bytes.len() - fields.0.len()) == from;
                }
                2 => start = field.fixed64()?,
                3 => time = field.fixed64()?,
                number if number == flags_field => flags = field.varint()? as u32,
                number if Some(number) == exemplars_field => {
                    cost.add(0)?;
                    self.exemplars.push(read_exemplar(field.bytes()?)?);
                }
                number => self.read_value(shape, number, field, &mut scalars)?,
            }
        }
        if shape == Shape::Exponential {
            // A byte on the wire can be a bucket, which takes eight here and more as JSON.
            cost.expand(32 * (self.counts[0].len() + self.counts[1].len()))?;
        }
        let point = Point {
            series: SeriesId::PENDING,
            time: Timestamp(time),
            start: Timestamp(start),
            flags,
            value: self.value(shape, &scalars),
            exemplars: &self.exemplars,
        };
        let attributes = RawAttributes { bytes: &bytes[attributes.unwrap_or_default()], is_solid };
        Ok((point, Met { attributes, is_guessed }))
    }

    #[inline]
    fn read_value(
        &mut self,
        shape: Shape,
        number: u8,
        field: Field<'_>,
        scalars: &mut Scalars,
    ) -> Result<()> {
        use Shape::{Exponential, Histogram, Summary};
        let stats = &mut scalars.stats;
        match (shape, number) {
            (Shape::Number, 4) => scalars.number = Some(Number::Double(field.double()?)),
            (Shape::Number, 6) => scalars.number = Some(Number::Int(field.fixed64()? as i64)),
            (Shape::Number, _) => {}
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
    fn value(&self, shape: Shape, scalars: &Scalars) -> Value<'_> {
        let &Scalars { number, stats, scale, zero_count, zero_threshold, offsets } = scalars;
        let side = |n: usize| offsets[n].map(|offset| Buckets { offset, counts: &self.counts[n] });
        match shape {
            Shape::Number => number.map_or(Value::None, Value::Number),
            Shape::Histogram => {
                Value::Histogram(Histogram { stats, bounds: &self.bounds, counts: &self.counts[0] })
            }
            Shape::Exponential => Value::Exponential(ExponentialHistogram {
                stats,
                scale,
                zero_count,
                zero_threshold,
                positive: side(0),
                negative: side(1),
            }),
            Shape::Summary => Value::Summary(Summary {
                count: stats.count,
                sum: stats.sum.unwrap_or(0.0),
                quantiles: &self.quantiles,
            }),
        }
    }
}

fn read_buckets(bytes: &[u8], counts: &mut Vec<u64>) -> Result<i32> {
    let (mut offset, mut fields) = (0, Fields(bytes));
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => offset = field.sint32()?,
            2 => field.each_varint(|count| push_bucket(counts, count))?,
            _ => {}
        }
    }
    Ok(offset)
}

fn read_quantile(bytes: &[u8]) -> Result<[f64; 2]> {
    let (mut pair, mut fields) = ([0.0; 2], Fields(bytes));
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

    let (mut exemplar, mut attributes) = (Exemplar::default(), Attributes::default());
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

/// Writes every field of a point but its attributes.
#[inline]
pub(super) fn put_point(out: &mut Vec<u8>, shape: Shape, point: &Point<'_>) {
    if point.start.0 != 0 {
        out.put_fixed64(2, point.start.0);
    }
    out.put_fixed64(3, point.time.0);
    match point.value {
        Value::None => {}
        Value::Number(number) => put_number(out, 4, number),
        Value::Histogram(histogram) => put_histogram(out, &histogram),
        Value::Exponential(histogram) => put_exponential(out, &histogram),
        Value::Summary(summary) => put_summary(out, &summary),
    }
    let (_, flags_field, exemplars_field) = shape.numbers();
    if let Some(number) = exemplars_field {
        point.exemplars.iter().for_each(|e| out.put_nested(number, |out| put_exemplar(out, e)));
    }
    out.put_nonzero(flags_field, point.flags.into());
}

/// Points and exemplars number their double differently, and their integer alike.
#[inline]
fn put_number(out: &mut Vec<u8>, double_field: u8, number: Number) {
    match number {
        Number::Double(value) => out.put_double(double_field, value),
        Number::Int(value) => out.put_fixed64(6, value as u64),
    }
}

fn put_stats(out: &mut Vec<u8>, stats: &Stats, min_field: u8) {
    out.put_fixed64(4, stats.count);
    for (number, value) in [(5, stats.sum), (min_field, stats.min), (min_field + 1, stats.max)] {
        value.inspect(|&value| out.put_double(number, value));
    }
}

fn put_packed(out: &mut Vec<u8>, number: u8, items: impl ExactSizeIterator<Item = [u8; 8]>) {
    if items.len() > 0 {
        out.put_header(number, 8 * items.len());
        items.for_each(|item| out.extend_from_slice(&item));
    }
}

fn put_histogram(out: &mut Vec<u8>, histogram: &Histogram<'_>) {
    put_stats(out, &histogram.stats, 11);
    put_packed(out, 6, histogram.counts.iter().map(|count| count.to_le_bytes()));
    put_packed(out, 7, histogram.bounds.iter().map(|bound| bound.to_le_bytes()));
}

fn put_exponential(out: &mut Vec<u8>, histogram: &ExponentialHistogram<'_>) {
    put_stats(out, &histogram.stats, 12);
    out.put_sint32(6, histogram.scale);
    out.put_fixed64(7, histogram.zero_count);
    for (number, side) in [(8, histogram.positive), (9, histogram.negative)] {
        let Some(Buckets { offset, counts }) = side else { continue };
        out.put_nested(number, |out| {
            out.put_sint32(1, offset);
            out.put_nested(2, |out| counts.iter().for_each(|&count| out.put_raw_varint(count)));
        });
    }
    out.put_double(14, histogram.zero_threshold);
}

fn put_summary(out: &mut Vec<u8>, summary: &Summary<'_>) {
    out.put_fixed64(4, summary.count);
    out.put_double(5, summary.sum);
    for &[rank, value] in summary.quantiles {
        out.put_nested(6, |out| {
            out.put_double(1, rank);
            out.put_double(2, value);
        });
    }
}

fn put_exemplar(out: &mut Vec<u8>, exemplar: &Exemplar) {
    out.put_fixed64(2, exemplar.time.0);
    exemplar.value.inspect(|&number| put_number(out, 3, number));
    exemplar.span_id.inspect(|id| out.put_bytes(4, id));
    exemplar.trace_id.inspect(|id| out.put_bytes(5, id));
    put_attributes(out, 7, &exemplar.attributes);
}
