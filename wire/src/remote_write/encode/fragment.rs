//! Encodes a label set once, so that its bytes can be copied for each sample.

use std::cell::Cell;
use std::ops::Range;

use gpupipe_model::NAME_LABEL;
use gpupipe_model::store::{AttrsId, OriginId, SeriesId, SeriesKey, SeriesView, Store};
use hashbrown::HashTable;

use crate::proto::{Put, varint_size};
use crate::snappy::Position;
use crate::translate::LabelStyle;

/// The number of label sets that [`ChunkLabels`] keeps capacity for between chunks.
const MAX_KEPT: usize = 8192;

/// A sorted label set, encoded as protobuf fields, without the labels that vary between its series.
#[derive(Clone, Copy)]
pub(super) struct Fragment<F = Box<[u8]>, M = LastWrite> {
    fields: F,
    /// The offset in `fields` at which `__name__` belongs.
    name_at: u32,
    /// The offset in `fields` at which `le` or `quantile` belongs.
    bound_at: u32,
    pub last_write: M,
}

/// An encoded label set whose bytes are a range of the buffer in [`ChunkLabels`].
type ChunkFragment = Fragment<Range<usize>>;

/// A borrowed view of an encoded label set, as it is passed to the encoder's output.
pub(super) type FragmentRef<'a> = Fragment<&'a [u8], &'a LastWrite>;

/// Where a label set was last written in the snappy output, and what was written around it.
#[derive(Default)]
pub(super) struct LastWrite {
    /// The output positions of the label set's three pieces: the labels before `__name__`, those
    /// between it and the `le` or `quantile` label, and those after that.
    pub pieces: [Cell<Position>; 3],
    /// The size of the series that last had these labels. It is written just before the first
    /// piece.
    pub size: Cell<usize>,
    /// The protobuf framing and the value of the sample that was last written right after these
    /// labels, or 0 if none was.
    pub sample_prefix: Cell<u128>,
    /// The time of the sample that last followed these labels.
    pub millis: Cell<u64>,
}

/// Appends a label field. Its value is the pieces of `value`, joined.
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
    for piece in value {
        out.extend_from_slice(piece.as_bytes());
    }
}

/// Appends sorted labels as protobuf fields. Returns the offsets at which `__name__` and the `le`
/// or `quantile` label belong.
#[inline]
fn put_labels<'a>(
    out: &mut Vec<u8>,
    labels: impl Iterator<Item = (&'a str, &'a str)>,
    style: LabelStyle,
) -> (u32, u32) {
    let start = out.len();
    let mut name_at = 0;
    let mut bound_at = 0;
    // Compare two label names by their first bytes before comparing them whole. That nearly always
    // decides the order, and saves a call to `memcmp`.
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

/// A cache of the encoded label sets that need no translation from OTLP. It lasts for one chunk
/// only: they are quick to encode again, and keeping them longer would take a tenth of the memory
/// that a series uses.
#[derive(Default)]
pub(super) struct ChunkLabels {
    fields: Vec<u8>,
    sets: HashTable<((OriginId, AttrsId), ChunkFragment)>,
    hasher: ahash::RandomState,
}

impl ChunkLabels {
    #[inline(always)]
    pub(super) fn get(
        &mut self,
        series: SeriesId,
        key: SeriesKey,
        store: &Store,
    ) -> FragmentRef<'_> {
        let Self { fields, sets, hasher } = self;
        let key = (key.origin, key.attrs);
        let hash = hasher.hash_one(key);
        let (_, known) = match sets.find_entry(hash, |(known, _)| *known == key) {
            Ok(entry) => entry.into_mut(),
            Err(absent) => {
                let new = (key, Self::write(fields, store.view(series)));
                absent
                    .into_table()
                    .insert_unique(hash, new, |(known, _)| hasher.hash_one(known))
                    .into_mut()
            }
        };
        known.borrowed_with(&fields[known.fields.clone()])
    }

    #[inline(never)]
    fn write(out: &mut Vec<u8>, series: SeriesView<'_>) -> ChunkFragment {
        let start = out.len();
        let style = LabelStyle::Verbatim;
        let (name_at, bound_at) = match series.origin.attributes() {
            None => {
                put_labels(out, series.attrs.pairs().filter(|&(key, _)| key != NAME_LABEL), style)
            }
            Some(_) => {
                put_labels(out, series.labels().map(|label| (label.key, label.value)), style)
            }
        };
        Fragment { fields: start..out.len(), name_at, bound_at, last_write: LastWrite::default() }
    }

    pub(super) fn clear(&mut self) {
        self.fields.clear();
        self.sets.clear();
        self.fields.shrink_to(2 * crate::limits::CHUNK_BYTES);
        self.sets.shrink_to(MAX_KEPT, |_| 0);
    }
}

impl<F> Fragment<F> {
    #[inline]
    fn borrowed_with<'a>(&'a self, fields: &'a [u8]) -> FragmentRef<'a> {
        Fragment {
            fields,
            name_at: self.name_at,
            bound_at: self.bound_at,
            last_write: &self.last_write,
        }
    }
}

impl Fragment {
    pub(super) fn new(labels: &[(String, String)], style: LabelStyle) -> Self {
        let mut fields = Vec::new();
        let pairs = labels.iter().map(|(key, value)| (&**key, &**value));
        let (name_at, bound_at) = put_labels(&mut fields, pairs, style);
        Self { fields: (*fields).into(), name_at, bound_at, last_write: LastWrite::default() }
    }

    #[inline]
    pub(super) fn borrowed(&self) -> FragmentRef<'_> {
        self.borrowed_with(&self.fields)
    }
}

impl<'a> FragmentRef<'a> {
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.fields.len()
    }

    /// Splits the encoded labels in three: those before `__name__`, those between it and the `le`
    /// or `quantile` label, and those after that.
    #[inline(always)]
    pub(super) fn pieces(&self) -> [&'a [u8]; 3] {
        let (front, after) = self.fields.split_at(self.bound_at as usize);
        let (before, between) = front.split_at(self.name_at as usize);
        [before, between, after]
    }
}
