//! Where series are written: to plain bytes, or straight to snappy.

use std::cell::Cell;

use super::fragment::Lent;
use crate::proto::{Put, varint_size};
use crate::snappy::Position;

/// A name label, and where it was last written.
pub(super) type NameField<'a> = (&'a [u8], &'a Cell<Position>);

/// The labels of a series.
#[derive(Clone, Copy)]
pub(super) struct Head<'a> {
    pub labels: Lent<'a>,
    pub name: NameField<'a>,
    /// The `le` or `quantile` label, or nothing.
    pub bound: &'a [u8],
}

impl Head<'_> {
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.labels.size() + self.name.0.len() + self.bound.len()
    }
}

/// A time in milliseconds, and a value.
pub(super) type Sample = (u64, f64);

/// The size of a sample's message, without its tag and length.
#[inline]
pub(super) fn sample_size((millis, _): Sample) -> usize {
    10 + varint_size(millis)
}

pub(super) trait Out {
    fn plain_size(&self) -> usize;

    /// Appends fields of the request.
    fn put(&mut self, fields: &[u8]);

    /// Appends a series that ends in the fields `more`.
    fn put_series(&mut self, head: Head<'_>, sample: Option<Sample>, more: &[u8]);
}

impl Out for Vec<u8> {
    fn plain_size(&self) -> usize {
        self.len()
    }

    fn put(&mut self, fields: &[u8]) {
        self.extend_from_slice(fields);
    }

    #[inline]
    fn put_series(&mut self, head: Head<'_>, sample: Option<Sample>, more: &[u8]) {
        self.put_header(1, head.size() + sample.map_or(0, |own| 2 + sample_size(own)) + more.len());
        let [before, between, after] = head.labels.pieces();
        for piece in [before, head.name.0, between, head.bound, after] {
            self.extend_from_slice(piece);
        }
        if let Some(sample @ (millis, value)) = sample {
            self.put_header(2, sample_size(sample));
            self.put_double(1, value);
            self.put_varint(2, millis);
        }
        self.extend_from_slice(more);
    }
}
