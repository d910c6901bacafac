//! A series' labels, encoded once.

use std::ops::Range;

use gpupipe_model::NAME_LABEL;
use gpupipe_model::store::{AttrsId, OriginId, SeriesId, SeriesKey, SeriesView, Store};
use hashbrown::HashTable;

use super::packed::Marks;
use crate::proto::{Put, varint_size};
use crate::translate::LabelStyle;

/// Label sets that [`Recent`] keeps room for.
const MAX_KEPT: usize = 8192;

/// A sorted label set as fields, and the places where the labels that vary belong.
#[derive(Clone, Copy)]
pub(super) struct Fragment<F = Box<[u8]>, M = Marks> {
    fields: F,
    name_at: u32,
    /// For `le` or `quantile`.
    bound_at: u32,
    pub marks: M,
}

/// One whose fields are in [`Recent`].
type Placed = Fragment<Range<usize>>;

/// One that is being written.
pub(super) type Lent<'a> = Fragment<&'a [u8], &'a Marks>;

#[inline(always)]
pub(super) fn put_label(out: &mut Vec<u8>, name: &str, value: &[&str]) {
    let field = |length: usize| 1 + varint_size(length as u64) + length;
    let length: usize = value.iter().map(|piece| piece.len()).sum();
    if let whole @ ..0x80 = name.len() + length + 4 {
        out.extend_from_slice(&[0x0a, whole as u8, 0x0a, name.len() as u8]);
        out.extend_from_slice(name.as_bytes());
        out.extend_from_slice(&[0x12, length as u8]);
    } else {
        out.put_header(1, field(name.len()) + field(length));
        out.put_bytes(1, name.as_bytes());
        out.put_header(2, length);
    }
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
    sets: HashTable<((OriginId, AttrsId), Placed)>,
    hasher: ahash::RandomState,
}

impl Recent {
    #[inline(always)]
    pub(super) fn get(&mut self, (series, key): (SeriesId, SeriesKey), store: &Store) -> Lent<'_> {
        let (Self { fields, sets, hasher }, key) = (self, (key.origin, key.attrs));
        let hash = hasher.hash_one(key);
        let (_, known) = match sets.find_entry(hash, |own| own.0 == key) {
            Ok(entry) => entry.into_mut(),
            Err(absent) => {
                let new = (key, Self::write(fields, store.view(series)));
                absent
                    .into_table()
                    .insert_unique(hash, new, |own| hasher.hash_one(own.0))
                    .into_mut()
            }
        };
        known.lend_with(&fields[known.fields.clone()])
    }

    #[inline(never)]
    fn write(out: &mut Vec<u8>, series: SeriesView<'_>) -> Placed {
        let (start, style) = (out.len(), LabelStyle::Verbatim);
        let (name_at, bound_at) = match series.origin.attributes() {
            None => put_labels(out, series.attrs.pairs().filter(|own| own.0 != NAME_LABEL), style),
            Some(_) => put_labels(out, series.labels().map(|own| (own.key, own.value)), style),
        };
        Fragment { fields: start..out.len(), name_at, bound_at, marks: Marks::default() }
    }

    pub(super) fn clear(&mut self) {
        self.fields.clear();
        self.sets.clear();
        self.fields.shrink_to(2 * crate::CHUNK_BYTES);
        self.sets.shrink_to(MAX_KEPT, |_| 0);
    }
}

impl<F> Fragment<F> {
    #[inline]
    fn lend_with<'a>(&'a self, fields: &'a [u8]) -> Lent<'a> {
        Fragment { fields, name_at: self.name_at, bound_at: self.bound_at, marks: &self.marks }
    }
}

impl Fragment {
    pub(super) fn new(labels: &[(String, String)], style: LabelStyle) -> Self {
        let (mut fields, pairs) =
            (Vec::new(), labels.iter().map(|(key, value)| (&**key, &**value)));
        let (name_at, bound_at) = put_labels(&mut fields, pairs, style);
        Self { fields: (*fields).into(), name_at, bound_at, marks: Marks::default() }
    }

    #[inline]
    pub(super) fn lend(&self) -> Lent<'_> {
        self.lend_with(&self.fields)
    }
}

impl<'a> Lent<'a> {
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.fields.len()
    }

    /// The fields before the name, between that and the bound, and after the bound.
    #[inline(always)]
    pub(super) fn pieces(&self) -> [&'a [u8]; 3] {
        let (front, after) = self.fields.split_at(self.bound_at as usize);
        let (before, between) = front.split_at(self.name_at as usize);
        [before, between, after]
    }
}
