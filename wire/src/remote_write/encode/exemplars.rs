//! Writes exemplars in the form that Prometheus accepts.

use gpupipe_model::{Exemplar, Number, Point, Value};

use super::fragment::put_label;
use crate::proto::Put;
use crate::remote_write::protocol::MAX_EXEMPLAR_CHARS;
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

/// An exemplar's place in the output.
struct Entry {
    /// Identifies the sample that the exemplar belongs to. See [`bound`].
    bound: f64,
    time: u64,
    /// The exemplar's index in its point, or [`WRITTEN`].
    index: usize,
}

/// A placeholder that replaces an exemplar's index once the exemplar has been written.
const WRITTEN: usize = usize::MAX;

/// Writes a point's exemplars, each in the series of the sample that it belongs to.
#[derive(Default)]
pub(super) struct Exemplars {
    /// The point's exemplars, sorted by the upper bound of their bucket, and then by time.
    order: Vec<Entry>,
}

/// The sort key of a sample: a bucket's upper bound, or 0 for a whole point. `None` for the samples
/// that have no exemplars.
fn bound(part: Part) -> Option<f64> {
    match part {
        Part::Whole => Some(0.0),
        Part::Bucket(bound) => Some(bound),
        _ => None,
    }
}

impl Exemplars {
    /// Sorts the exemplars of `point` by their sample, and then oldest first, as Prometheus
    /// requires.
    pub(super) fn sort(&mut self, point: &Point<'_>, is_native: bool) {
        self.order.clear();
        for (index, exemplar) in point.exemplars.iter().enumerate() {
            let Some(value) = exemplar.value else { continue };
            let part = if is_native { Part::Whole } else { part(point, value.as_f64()) };
            if let Some(bound) = bound(part) {
                self.order.push(Entry { bound, time: exemplar.time.0, index });
            }
        }
        self.order.sort_unstable_by(|a, b| {
            a.bound.total_cmp(&b.bound).then(a.time.cmp(&b.time)).then(a.index.cmp(&b.index))
        });
    }

    /// Writes the exemplars that belong to `part` of the point last given to [`sort`](Self::sort).
    /// No exemplar is written twice.
    pub(super) fn put(&mut self, out: &mut Vec<u8>, point: &Point<'_>, part: Part) {
        let Some(bound) = bound(part) else { return };
        let first = self.order.partition_point(|entry| entry.bound.total_cmp(&bound).is_lt());
        for entry in &mut self.order[first..] {
            if entry.bound.total_cmp(&bound).is_ne() || entry.index == WRITTEN {
                break;
            }
            let exemplar = &point.exemplars[entry.index];
            entry.index = WRITTEN;
            let time = if exemplar.time.millis() == 0 { point.time } else { exemplar.time };
            out.put_nested(3, |out| {
                put_labels(out, exemplar);
                out.put_double(2, exemplar.value.map_or(0.0, Number::as_f64));
                out.put_varint(3, time.millis());
            });
        }
    }
}

/// Writes an exemplar's trace and span ids as labels. Its attributes are added only if they all fit
/// within Prometheus's limit.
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
            for (name, value) in &labels {
                put_label(out, name, &[value]);
            }
            return;
        }
    }
    for (name, id) in ids {
        put_label(out, name, &[hex(id, &mut [0; 32])]);
    }
}

fn hex<'a>(id: &[u8], buffer: &'a mut [u8; 32]) -> &'a str {
    for (digits, byte) in buffer.chunks_exact_mut(2).zip(id) {
        digits.copy_from_slice(
            &[byte >> 4, byte & 15].map(|nibble| b"0123456789abcdef"[nibble as usize]),
        );
    }
    str::from_utf8(&buffer[..2 * id.len()]).unwrap_or_default()
}
