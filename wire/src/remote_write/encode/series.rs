//! Writes one point as the remote write series that carry it.

use std::cell::Cell;

use gpupipe_model::{NAME_LABEL, Point};

use super::exemplars::Exemplars;
use super::fragment::{FragmentRef, put_label};
use super::metric::MetricEncoding;
use super::native;
use super::output::{Output, Sample, SeriesLabels};
use crate::proto::Put;
use crate::translate::{self, LabelStyle, Part, Unsupported};

/// Writes points, reusing its buffers for the fields that differ between them.
#[derive(Default)]
pub(super) struct Writer {
    /// The encoded `__name__` label of one sample of a classic histogram or summary.
    name_field: Vec<u8>,
    /// The encoded `le` or `quantile` label of a bucket or quantile.
    bound_field: Vec<u8>,
    /// The value of the `le` or `quantile` label.
    bound_text: String,
    /// The fields that follow a series' labels and sample: exemplars, histogram, metadata and start
    /// time.
    trailing_fields: Vec<u8>,
    exemplars: Exemplars,
    histograms: native::Writer,
}

impl Writer {
    /// Writes the series of `point`. On an error, nothing has been written.
    #[inline(always)]
    pub(super) fn put(
        &mut self,
        out: &mut impl Output,
        point: &Point<'_>,
        encoding: &MetricEncoding,
        labels: FragmentRef<'_>,
    ) -> Result<(), Unsupported> {
        let is_bare = point.exemplars.is_empty()
            && !encoding.has_start
            && encoding.series_metadata.is_empty();
        match point.number() {
            Some(value) if is_bare && !encoding.is_native => {
                out.put_series(
                    encoding.series_labels(labels),
                    Some(Sample { millis: point.time.millis(), value }),
                    &[],
                );
                Ok(())
            }
            _ => self.put_general(out, point, encoding, labels),
        }
    }

    /// The general path of [`put`](Self::put), for points that are more than one plain sample.
    #[inline(never)]
    fn put_general(
        &mut self,
        out: &mut impl Output,
        point: &Point<'_>,
        encoding: &MetricEncoding,
        labels: FragmentRef<'_>,
    ) -> Result<(), Unsupported> {
        let has_exemplars = !point.exemplars.is_empty() && encoding.has_exemplars;
        if has_exemplars {
            self.exemplars.sort(point, encoding.is_native);
        }
        if encoding.is_native {
            return self.put_native(out, point, encoding, labels, has_exemplars);
        }
        let Self { name_field, bound_field, bound_text, trailing_fields, exemplars, .. } = self;
        let has_queued = encoding.has_start || !encoding.series_metadata.is_empty();
        translate::samples(point, encoding.style, |part, value| {
            trailing_fields.clear();
            if has_exemplars {
                exemplars.put(trailing_fields, point, part);
            }
            if has_queued {
                encoding.put_queued(trailing_fields, point);
            }
            let sample = Some(Sample { millis: point.time.millis(), value });
            if part == Part::Whole {
                return out.put_series(encoding.series_labels(labels), sample, trailing_fields);
            }
            name_field.clear();
            put_label(name_field, NAME_LABEL, &[&encoding.text, part.suffix()]);
            bound_field.clear();
            if let Some(label) = part.bound(bound_text) {
                put_label(bound_field, label, &[bound_text]);
            }
            let name_position = &Cell::default();
            let series_labels =
                SeriesLabels { labels, name: name_field, name_position, bound: bound_field };
            out.put_series(series_labels, sample, trailing_fields);
        });
        Ok(())
    }

    fn put_native(
        &mut self,
        out: &mut impl Output,
        point: &Point<'_>,
        encoding: &MetricEncoding,
        labels: FragmentRef<'_>,
        has_exemplars: bool,
    ) -> Result<(), Unsupported> {
        let Self { trailing_fields, exemplars, histograms, .. } = self;
        trailing_fields.clear();
        if has_exemplars {
            exemplars.put(trailing_fields, point, Part::Whole);
        }
        trailing_fields.put_nested(4, |out| {
            histograms.put(out, point, encoding.style != LabelStyle::Verbatim)
        })?;
        encoding.put_queued(trailing_fields, point);
        out.put_series(encoding.series_labels(labels), None, trailing_fields);
        Ok(())
    }
}
