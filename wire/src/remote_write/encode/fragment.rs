//! A series' labels, encoded once.

use std::ops::Range;

use gpupipe_pipeline::model::{NAME_LABEL, Timestamp};
use gpupipe_pipeline::store::{AttrsId, OriginId, SeriesId, SeriesKey, Store};

use crate::proto::{Put, varint_size};
use crate::translate::LabelStyle;

/// Label sets that [`Recent`] keeps room for.
const MAX_KEPT: usize = 8192;

/// A sorted label set as fields, and the places where the labels that vary belong.
#[derive(Clone, Copy)]
pub(super) struct Fragment<F = Box<[u8]>> {
    fields: F,
    name_at: u32,
    /// For `le` or `quantile`.
    bound_at: u32,
}

/// One that is being written.
pub(super) type Lent<'a> = Fragment<&'a [u8]>;

#[inline]
pub(super) fn put_label(out: &mut Vec<u8>, name: &str, value: &[&str]) {
    let field = |length: usize| 1 + varint_size(length as u64) + length;
    let length = value.iter().map(|piece| piece.len()).sum();
    out.put_header(1, field(name.len()) + field(length));
    out.put_bytes(1, name.as_bytes());
    out.put_header(2, length);
    value.iter().for_each(|piece| out.extend_from_slice(piece.as_bytes()));
}

/// Appends the fields, and returns the two places among them.
#[inline]
fn put_labels<'a>(
    out: &mut Vec<u8>,
    labels: impl Iterator<Item = (&'a str, &'a str)>,
    style: LabelStyle,
) -> (u32, u32) {
    let (start, mut name_at, mut bound_at) = (out.len(), 0, 0);
    // The first byte nearly always decides, and saves a call.
    let precedes = |a: &str, b: &str| match a.bytes().next().cmp(&b.bytes().next()) {
        std::cmp::Ordering::Equal => a < b,
        order => order.is_lt(),
    };
    for (name, value) in labels {
        put_label(out, name, &[value]);
        if precedes(name, NAME_LABEL) {
            name_at = (out.len() - start) as u32;
        }
        if precedes(name, style.bound_label().unwrap_or(NAME_LABEL)) {
            bound_at = (out.len() - start) as u32;
        }
    }
    (name_at, bound_at)
}

/// The label sets of one chunk that need no translation. Those are quick to write again, and would
/// take a tenth of a series' memory if they were kept.
#[derive(Default)]
pub(super) struct Recent {
    fields: Vec<u8>,
    places: ahash::HashMap<(OriginId, AttrsId), (Range<usize>, u32)>,
}

impl Recent {
    #[inline]
    pub(super) fn get(&mut self, (series, key): (SeriesId, SeriesKey), store: &Store) -> Lent<'_> {
        let (place, name_at) = self.places.entry((key.origin, key.attrs)).or_insert_with(|| {
            let (start, labels) = (self.fields.len(), store.view(series).labels());
            let pairs = labels.map(|label| (label.key, label.value));
            let (name_at, _) = put_labels(&mut self.fields, pairs, LabelStyle::Verbatim);
            (start..self.fields.len(), name_at)
        });
        Fragment { fields: &self.fields[place.clone()], name_at: *name_at, bound_at: *name_at }
    }

    pub(super) fn clear(&mut self) {
        self.fields.clear();
        self.places.clear();
        self.fields.shrink_to(2 * crate::CHUNK_BYTES);
        self.places.shrink_to(MAX_KEPT);
    }
}

impl Fragment {
    pub(super) fn new(labels: &[(String, String)], style: LabelStyle) -> Self {
        let (mut fields, pairs) = (Vec::new(), labels.iter().map(|(key, value)| (&**key, &**value)));
        let (name_at, bound_at) = put_labels(&mut fields, pairs, style);
        Self { fields: (*fields).into(), name_at, bound_at }
    }

    pub(super) fn size(&self) -> usize {
        self.fields.len()
    }

    #[inline]
    pub(super) fn lend(&self) -> Lent<'_> {
        Fragment { fields: &self.fields, name_at: self.name_at, bound_at: self.bound_at }
    }
}

impl Lent<'_> {
    /// Begins a series, with its name and bound labels. The caller appends `rest` more bytes.
    #[inline]
    pub(super) fn begin(&self, out: &mut Vec<u8>, [name, bound]: [&[u8]; 2], rest: usize) {
        out.put_header(1, self.fields.len() + name.len() + bound.len() + rest);
        let (before, after) = self.fields.split_at(self.name_at as usize);
        out.extend_from_slice(before);
        out.extend_from_slice(name);
        if bound.is_empty() {
            out.extend_from_slice(after);
        } else {
            let (between, after) = after.split_at((self.bound_at - self.name_at) as usize);
            [between, bound, after].iter().for_each(|piece| out.extend_from_slice(piece));
        }
    }

    /// A series of one sample, and the fields `more`.
    #[inline]
    pub(super) fn put_sample(
        &self,
        out: &mut Vec<u8>,
        own: [&[u8]; 2],
        (time, value): (Timestamp, f64),
        more: &[u8],
    ) {
        let sample_size = 10 + varint_size(time.millis());
        self.begin(out, own, 2 + sample_size + more.len());
        out.put_header(2, sample_size);
        out.put_double(1, value);
        out.put_varint(2, time.millis());
        if !more.is_empty() {
            out.extend_from_slice(more);
        }
    }
}
