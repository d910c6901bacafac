//! The names and labels of a request's series, as unparsed bytes.
use crate::distinct::Distinct;

pub(super) const NO_NAME: &str = "a series has no __name__";

/// A series' name and labels, as they were sent.
#[derive(Clone, Copy)]
pub(super) struct RawSeries<'a> {
    /// The series' metric name. In remote write 1.0 this is the whole encoded `__name__` label, and
    /// in 2.0 the name itself.
    pub name: &'a [u8],
    /// The series' labels, in two pieces. In remote write 1.0, they are the label fields before and
    /// after the name, which are the same for all of a GPU's metrics. In 2.0, they are the fields
    /// with the label references, and the metadata.
    pub labels: [&'a [u8]; 2],
}

/// The kind of a point, which decides the kind of its metric.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PointKind {
    /// A float sample.
    Sample,
    /// A native histogram with exponential buckets.
    Exponential,
    /// A native histogram with custom bucket bounds.
    Custom,
    /// A native histogram's stale marker, which does not say which kind of buckets its series has.
    StaleMarker,
}

/// The labels of a [`RawSeries`], without the name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RawLabels<'a> {
    pub pieces: [&'a [u8]; 2],
    /// Whether these are 1.0 label fields with no other field among them. Only such label sets are
    /// deduplicated and predicted.
    pub is_contiguous: bool,
}

/// The distinct names and label sets of a request.
#[derive(Default)]
pub(super) struct DistinctParts<'a> {
    pub names: Distinct<&'a [u8]>,
    pub label_sets: Distinct<RawLabels<'a>>,
}

/// A series, as the numbers of its name and label set in [`DistinctParts`].
#[derive(Clone, Copy)]
pub(super) struct NumberedSeries {
    pub name: u32,
    pub labels: u32,
}

impl<'a> DistinctParts<'a> {
    #[inline]
    pub(super) fn number(&mut self, series: RawSeries<'a>, is_contiguous: bool) -> NumberedSeries {
        let labels = RawLabels { pieces: series.labels, is_contiguous };
        let labels = if is_contiguous {
            self.label_sets.number(labels)
        } else {
            self.label_sets.push(labels)
        };
        NumberedSeries { name: self.names.number(series.name), labels }
    }

    pub(super) fn raw(&self, NumberedSeries { name, labels }: NumberedSeries) -> RawSeries<'a> {
        RawSeries { name: self.names.get(name), labels: self.label_sets.get(labels).pieces }
    }
}

/// Consecutive points in the batch that belong to one series.
pub(super) struct Run {
    pub series: NumberedSeries,
    pub points: u32,
    pub point_kind: PointKind,
}
