//! Exemplars, in the form that Prometheus takes.

use gpupipe_model::{Exemplar, Number, Point, Value};

use super::fragment::put_label;
use crate::proto::Put;
use crate::remote_write::MAX_EXEMPLAR_CHARS;
use crate::translate::{self, Part};

/// Which of a point's samples an exemplar belongs to.
fn part(point: &Point<'_>, value: f64) -> Part {
    match point.value {
        Value::Histogram(histogram) => {
            let bucket = histogram.bounds.partition_point(|&bound| bound < value);
            Part::Bucket(histogram.bounds.get(bucket).copied().unwrap_or(f64::INFINITY))
        }
        _ => Part::Whole,
    }
}

/// A point's exemplars as fields of a series, each with the sample that it belongs to.
#[derive(Default)]
pub(super) struct Exemplars {
    /// Sorted. Each is a bound, a time, and a position in the point until it has been written.
    order: Vec<(f64, u64, usize)>,
}

fn bound(part: Part) -> Option<f64> {
    match part {
        Part::Whole => Some(0.0),
        Part::Bucket(bound) => Some(bound),
        _ => None,
    }
}

impl Exemplars {
    /// Takes those of `point`. Prometheus wants each series' exemplars oldest first.
    pub(super) fn sort(&mut self, point: &Point<'_>, is_native: bool) {
        self.order.clear();
        self.order.extend(point.exemplars.iter().enumerate().filter_map(|(nth, exemplar)| {
            let value = exemplar.value?.as_f64();
            let bound = bound(if is_native { Part::Whole } else { part(point, value) })?;
            Some((bound, exemplar.time.0, nth))
        }));
        self.order.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then((a.1, a.2).cmp(&(b.1, b.2))));
    }

    /// Writes those that belong to `part` of the point that was sorted, each once.
    pub(super) fn put(&mut self, out: &mut Vec<u8>, point: &Point<'_>, part: Part) {
        let Some(bound) = bound(part) else { return };
        let first = self.order.partition_point(|own| own.0.total_cmp(&bound).is_lt());
        let own = self.order[first..].iter_mut().take_while(|own| own.0.total_cmp(&bound).is_eq());
        for (_, _, nth) in own.take_while(|own| own.2 != usize::MAX) {
            let exemplar = &point.exemplars[std::mem::replace(nth, usize::MAX)];
            let time = if exemplar.time.millis() == 0 { point.time } else { exemplar.time };
            out.put_nested(3, |out| {
                put_labels(out, exemplar);
                out.put_double(2, exemplar.value.map_or(0.0, Number::as_f64));
                out.put_varint(3, time.millis());
            });
        }
    }
}

/// The ids, and the attributes too if all of them fit beside those.
fn put_labels(out: &mut Vec<u8>, exemplar: &Exemplar) {
    let ids = [
        ("span_id", exemplar.span_id.as_ref().map(|id| &id[..])),
        ("trace_id", exemplar.trace_id.as_ref().map(|id| &id[..])),
    ];
    let ids = ids.into_iter().filter_map(|(name, id)| Some((name, id?)));
    if !exemplar.attributes.is_empty() {
        let mut labels = translate::escaped(exemplar.attributes.iter());
        for (name, id) in ids.clone() {
            labels.insert(name.into(), hex(id, &mut [0; 32]).into());
        }
        let chars = labels.iter().map(|(name, value)| name.len() + value.chars().count());
        if chars.sum::<usize>() <= MAX_EXEMPLAR_CHARS {
            return labels.iter().for_each(|(name, value)| put_label(out, name, &[value]));
        }
    }
    ids.for_each(|(name, id)| put_label(out, name, &[hex(id, &mut [0; 32])]));
}

fn hex<'a>(id: &[u8], buffer: &'a mut [u8; 32]) -> &'a str {
    for (digits, byte) in buffer.chunks_exact_mut(2).zip(id) {
        digits
            .copy_from_slice(&[byte >> 4, byte & 15].map(|own| b"0123456789abcdef"[own as usize]));
    }
    str::from_utf8(&buffer[..2 * id.len()]).unwrap_or_default()
}
