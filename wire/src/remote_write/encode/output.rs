//! The destination of encoded series, and its implementation for uncompressed bytes.

use std::cell::Cell;

use super::fragment::FragmentRef;
use crate::proto::{Put, varint_size};
use crate::snappy::Position;

/// All the labels of a series, encoded.
#[derive(Clone, Copy)]
pub(super) struct SeriesLabels<'a> {
    pub labels: FragmentRef<'a>,
    /// The encoded `__name__` label.
    pub name: &'a [u8],
    /// Where `name` was last written in the snappy output.
    pub name_position: &'a Cell<Position>,
    /// The encoded `le` or `quantile` label. Empty if the series has neither.
    pub bound: &'a [u8],
}

impl SeriesLabels<'_> {
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.labels.size() + self.name.len() + self.bound.len()
    }
}

/// A float sample.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub millis: u64,
    pub value: f64,
}

impl Sample {
    /// The size of the sample's message, without its tag and length.
    #[inline]
    pub(super) fn size(self) -> usize {
        10 + varint_size(self.millis)
    }
}

/// A buffer to which the encoder appends a request's fields.
pub(super) trait Output {
    /// The uncompressed size of the current chunk.
    fn plain_size(&self) -> usize;

    /// Appends top-level fields that are already encoded.
    fn put(&mut self, fields: &[u8]);

    /// Appends a series: its labels, its sample if it has one, and then the encoded fields `more`.
    fn put_series(
        &mut self,
        series_labels: SeriesLabels<'_>,
        sample: Option<Sample>,
        trailing_fields: &[u8],
    );
}

impl Output for Vec<u8> {
    fn plain_size(&self) -> usize {
        self.len()
    }

    fn put(&mut self, fields: &[u8]) {
        self.extend_from_slice(fields);
    }

    #[inline]
    fn put_series(
        &mut self,
        series_labels: SeriesLabels<'_>,
        sample: Option<Sample>,
        trailing_fields: &[u8],
    ) {
        self.put_header(
            1,
            series_labels.size()
                + sample.map_or(0, |sample| 2 + sample.size())
                + trailing_fields.len(),
        );
        let [before, between, after] = series_labels.labels.pieces();
        for piece in [before, series_labels.name, between, series_labels.bound, after] {
            self.extend_from_slice(piece);
        }
        if let Some(sample) = sample {
            self.put_header(2, sample.size());
            self.put_double(1, sample.value);
            self.put_varint(2, sample.millis);
        }
        self.extend_from_slice(trailing_fields);
    }
}
