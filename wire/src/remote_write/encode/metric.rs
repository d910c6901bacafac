//! What the encoder works out once for each metric: its name label, its metadata, and how its
//! points are written.
use std::cell::Cell;

use gpupipe_model::{FamilyType, Kind, Metric, NAME_LABEL, Point};

use super::extras::Extras;
use super::fragment::{FragmentRef, put_label};
use super::output::{Output, SeriesLabels};
use crate::proto::Put;
use crate::remote_write::metadata::Metadata;
use crate::remote_write::protocol::{QUEUED_METADATA, QUEUED_START};
use crate::snappy::Position;
use crate::translate::{self, Family, LabelStyle, Options, Unsupported};

/// How a metric's points are written.
pub(super) struct MetricEncoding {
    /// The metric's Prometheus name.
    pub text: String,
    /// The encoded `__name__` label.
    field: Vec<u8>,
    /// Where the encoded `__name__` label was last written in the snappy output.
    written_at: Cell<Position>,
    pub style: LabelStyle,
    pub is_delta: bool,
    pub is_native: bool,
    pub has_start: bool,
    pub has_exemplars: bool,
    /// For 2.0: the metadata, encoded as a field of each series.
    pub series_metadata: Vec<u8>,
    /// For 1.0: the metadata, encoded as a field of the request.
    request_metadata: Vec<u8>,
    /// How many times the encoder's caches had been swept when this metric's 1.0 metadata was last
    /// written. The metadata is written again after each sweep.
    metadata_sweep: Option<u32>,
}

impl MetricEncoding {
    pub(super) fn new(
        metric: &Metric,
        options: Options,
        extras: Extras,
    ) -> Result<Self, Unsupported> {
        // A histogram with custom bucket bounds is written as a native histogram only in remote
        // write 2.0. A 1.0 receiver may not support that, and a classic histogram carries the same
        // data.
        let is_native = extras.native_histograms
            && (matches!(metric.kind, Kind::ExponentialHistogram(_))
                || metric.is_native() && extras.for_v2);
        let family = if is_native { translate::native_family } else { translate::family };
        let Family { name: text, kind, style } = family(metric, options)?;
        let mut field = Vec::new();
        let mut series_metadata = Vec::new();
        let mut request_metadata = Vec::new();
        put_label(&mut field, NAME_LABEL, &[&text]);
        let unit = translate::unit_word(metric);
        let metadata = Metadata::new(kind, &metric.description, &unit);
        if extras.metadata && !metadata.is_empty() {
            if extras.for_v2 {
                series_metadata.put_nested(QUEUED_METADATA, |out| metadata.put(out, b""));
            } else {
                request_metadata.put_nested(3, |out| metadata.put(out, text.as_bytes()));
            }
        }
        Ok(Self {
            text,
            field,
            written_at: Cell::default(),
            style,
            is_delta: metric.kind.is_delta(),
            is_native,
            has_start: extras.for_v2 && kind != FamilyType::Gauge,
            has_exemplars: extras.exemplars,
            series_metadata,
            request_metadata,
            metadata_sweep: None,
        })
    }

    /// An estimate of the encoding's size on the heap, for the cache.
    pub(super) fn size(&self) -> usize {
        2 * self.field.len() + self.series_metadata.len() + self.request_metadata.len()
    }

    /// Writes the 1.0 metadata, unless it has been written since the encoder's last sweep.
    #[inline]
    pub(super) fn put_metadata(&mut self, out: &mut impl Output, sweeps: u32) {
        if self.metadata_sweep != Some(sweeps) {
            self.metadata_sweep = Some(sweeps);
            out.put(&self.request_metadata);
        }
    }

    #[inline(always)]
    pub(super) fn series_labels<'a>(&'a self, labels: FragmentRef<'a>) -> SeriesLabels<'a> {
        SeriesLabels { labels, name: &self.field, name_position: &self.written_at, bound: &[] }
    }

    /// Writes the fields that the queued layout adds to a series for 2.0.
    #[inline]
    pub(super) fn put_queued(&self, out: &mut Vec<u8>, point: &Point<'_>) {
        out.extend_from_slice(&self.series_metadata);
        // A start time that equals the point's time means that the start is unknown.
        if self.has_start && point.start.millis() < point.time.millis() {
            out.put_nonzero(QUEUED_START, point.start.millis());
        }
    }
}
