//! Writes OTLP data points as protobuf.
use gpupipe_model::{
    Buckets, Exemplar, ExponentialHistogram, Histogram, Number, Point, Stats, Summary, Value,
};

use super::common::put_attributes;
use super::point_kind::PointKind;
use crate::proto::Put;

/// Writes every field of a point except its attributes.
#[inline]
pub(super) fn put_point(out: &mut Vec<u8>, point_kind: PointKind, point: &Point<'_>) {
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
    let numbers = point_kind.field_numbers();
    if let Some(number) = numbers.exemplars {
        for exemplar in point.exemplars {
            out.put_nested(number, |out| put_exemplar(out, exemplar));
        }
    }
    out.put_nonzero(numbers.flags, point.flags.into());
}

/// Writes the value of a point or an exemplar. Both use field 6 for an integer, but they differ in
/// `double_field`.
#[inline]
fn put_number(out: &mut Vec<u8>, double_field: u8, number: Number) {
    match number {
        Number::Double(value) => out.put_double(double_field, value),
        Number::Int(value) => out.put_fixed64(6, value as u64),
    }
}

/// Writes a histogram's count, sum, minimum and maximum. The maximum's field follows `min_field`.
fn put_stats(out: &mut Vec<u8>, stats: &Stats, min_field: u8) {
    out.put_fixed64(4, stats.count);
    for (number, value) in [(5, stats.sum), (min_field, stats.min), (min_field + 1, stats.max)] {
        if let Some(value) = value {
            out.put_double(number, value);
        }
    }
}

fn put_packed(out: &mut Vec<u8>, number: u8, items: impl ExactSizeIterator<Item = [u8; 8]>) {
    if items.len() > 0 {
        out.put_header(number, 8 * items.len());
        for item in items {
            out.extend_from_slice(&item);
        }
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
            out.put_nested(2, |out| {
                for &count in counts {
                    out.put_raw_varint(count);
                }
            });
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
    if let Some(number) = exemplar.value {
        put_number(out, 3, number);
    }
    if let Some(id) = &exemplar.span_id {
        out.put_bytes(4, id);
    }
    if let Some(id) = &exemplar.trace_id {
        out.put_bytes(5, id);
    }
    put_attributes(out, 7, &exemplar.attributes);
}
