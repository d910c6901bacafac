//! Finds the store's metric and label set for a series' raw bytes. Nothing is parsed or allocated
//! for bytes that the store has seen before.

use gpupipe_model::store::{AttrsId, MetricId, Store};
use gpupipe_model::{
    Attribute, FamilyType, Kind, LabelScratch, Labels, Metric, NAME_LABEL, PROMETHEUS_NATIVE_KEY,
    PROMETHEUS_TYPE_KEY, Temporality,
};

use super::raw::{DistinctParts, NO_NAME, PointKind, RawSeries, Run};
use super::symbols::Symbols;
use crate::error::{DecodeError, Result};
use crate::limits::check_label_count;
use crate::proto::{Fields, Put, each_field};
use crate::raw_key::RawKeyKind;
use crate::remote_write::label::{copy_plain_labels, read_label};
use crate::remote_write::metadata::Metadata;
use crate::translate;

/// The number of label sets that are looked up in the store together.
const LOOKUP_GROUP: usize = 64;

/// Resolves the names and label sets of one request to ids in the store.
pub(super) struct SeriesResolver<'a> {
    symbols: Option<Symbols<'a>>,
    parts: DistinctParts<'a>,
    /// The metrics found so far, indexed by the number of their name in `parts`.
    metrics: Vec<Option<MetricId>>,
    /// The label sets found so far, indexed by their number in `parts`.
    attrs: Vec<Option<AttrsId>>,
    /// A buffer in which raw-bytes cache keys are built.
    raw_key: Vec<u8>,
}

impl<'a> SeriesResolver<'a> {
    pub(super) fn new(symbols: Option<Symbols<'a>>, parts: DistinctParts<'a>) -> Self {
        let metrics = vec![None; parts.names.len()];
        let attrs = vec![None; parts.label_sets.len()];
        Self { symbols, parts, metrics, attrs, raw_key: Vec::new() }
    }

    /// Looks up a remote write 1.0 request's label sets in the store, several at a time. Only those
    /// that can be copied without a full parse are looked up here.
    pub(super) fn find_usual_labels(&mut self, store: &mut Store) {
        let mut scratch = LabelScratch::default();
        let mut numbers = Vec::new();
        for first in (0..self.attrs.len()).step_by(LOOKUP_GROUP) {
            scratch.clear();
            for number in first..self.attrs.len().min(first + LOOKUP_GROUP) {
                let pieces = self.parts.label_sets.get(number as u32).pieces;
                if scratch.add(|set| copy_plain_labels(pieces, set)) {
                    numbers.push(number);
                }
            }
            for (number, found) in numbers.drain(..).zip(store.attrs.intern_scratch(&scratch)) {
                self.attrs[number] = found;
            }
        }
    }

    /// Returns the metric and the label set of the series that the consecutive points in `run`
    /// belong to.
    #[inline]
    pub(super) fn resolve(&mut self, run: &Run, store: &mut Store) -> Result<(MetricId, AttrsId)> {
        let known =
            self.metrics[run.series.name as usize].filter(|_| run.point_kind == PointKind::Sample);
        match known.zip(self.attrs[run.series.labels as usize]) {
            Some(both) => Ok(both),
            None => self.look_up(run, known, store),
        }
    }

    /// Looks up a series' metric and label set in the store, unless this request has already
    /// resolved them. `metric` is the metric if it is known.
    fn look_up(
        &mut self,
        &Run { series, point_kind, .. }: &Run,
        metric: Option<MetricId>,
        store: &mut Store,
    ) -> Result<(MetricId, AttrsId)> {
        let raw = self.parts.raw(series);
        let metric = match (metric, point_kind) {
            (Some(known), _) => known,
            (None, PointKind::Sample) => self.sample_metric(&raw, store)?,
            (None, point_kind) => self.native_metric(&raw, point_kind, store)?,
        };
        // Remember the metric for the rest of the request only in remote write 1.0. In 2.0, any
        // later series may carry new metadata for it.
        if point_kind == PointKind::Sample && self.symbols.is_none() {
            self.metrics[series.name as usize] = Some(metric);
        }
        let attrs = match self.attrs[series.labels as usize] {
            Some(known) => known,
            None => self.attrs(&raw, store)?,
        };
        self.attrs[series.labels as usize] = Some(attrs);
        Ok((metric, attrs))
    }

    /// Returns a series' metric name.
    pub(super) fn name(&self, series: &RawSeries<'a>) -> Result<&'a str> {
        let name = match self.symbols {
            Some(_) => text(series.name)?,
            None => read_label(series.name)?.1,
        };
        if name.is_empty() { Err(DecodeError::malformed(NO_NAME)) } else { Ok(name) }
    }

    /// Interns a series' labels, without its name.
    #[inline]
    pub(super) fn attrs(&mut self, series: &RawSeries<'a>, store: &mut Store) -> Result<AttrsId> {
        let raw_key = &mut self.raw_key;
        raw_key.clear();
        let Some(symbols) = &self.symbols else {
            for piece in series.labels {
                raw_key.extend_from_slice(piece);
            }
            let syntax = RawKeyKind::RemoteWriteV1.into();
            return store.attrs.intern_bytes(syntax, raw_key, || labels_from_v1_key(raw_key));
        };
        let mut is_named = false;
        symbols.each_label(series.labels[0], |key, value| {
            // Leave the first `__name__` label out of the cache key. A second one stays in, so that
            // the series is rejected when the key is parsed.
            if key == NAME_LABEL.as_bytes() && !is_named {
                is_named = true;
            } else {
                raw_key.put_bytes(1, key);
                raw_key.put_bytes(2, value);
            }
            Ok(())
        })?;
        let syntax = RawKeyKind::RemoteWriteV2.into();
        store.attrs.intern_bytes(syntax, raw_key, || labels_from_v2_key(raw_key))
    }

    /// Interns the metric of a float sample, and applies any new 2.0 metadata to it.
    #[inline]
    fn sample_metric(&self, series: &RawSeries<'a>, store: &mut Store) -> Result<MetricId> {
        let untyped = || Ok(Metric::prometheus(self.name(series)?, FamilyType::Unknown));
        let Some(symbols) = &self.symbols else {
            return store.metrics.intern_bytes(
                RawKeyKind::RemoteWriteV1.into(),
                series.name,
                untyped,
            );
        };
        let id =
            store.metrics.intern_bytes(RawKeyKind::RemoteWriteV2.into(), series.name, untyped)?;
        let metadata = symbols.metadata(series.labels[1]);
        let known = &store.metrics[id];
        let has_new_metadata = metadata.family != FamilyType::Unknown
            && known.kind != Kind::Prometheus(metadata.family)
            || known.description.is_empty() && !metadata.help.is_empty();
        if has_new_metadata && metadata.fits(&known.name) {
            describe(known.name.clone(), metadata, store);
        }
        Ok(id)
    }

    /// Interns the metric of a native histogram.
    fn native_metric(
        &mut self,
        series: &RawSeries<'a>,
        point_kind: PointKind,
        store: &mut Store,
    ) -> Result<MetricId> {
        let name = self.name(series)?;
        let Metadata { help, unit, .. } = match &self.symbols {
            Some(symbols) => symbols.metadata(series.labels[1]),
            // 1.0 sends metadata apart from the series, so read it from the family's `_count`
            // metric.
            None => {
                let line = || Ok(Metric::prometheus(format!("{name}_count"), FamilyType::Unknown));
                let id: Result<_> =
                    store.metrics.intern_bytes(RawKeyKind::CountOf.into(), name.as_bytes(), line);
                let Metric { description, unit, .. } = &store.metrics[id?];
                Metadata::new(FamilyType::Histogram, description, unit)
            }
        };
        let raw_key = &mut self.raw_key;
        raw_key.clear();
        raw_key.put_varint(1, u64::from(point_kind != PointKind::Exponential));
        for piece in [name.as_bytes(), help, unit] {
            raw_key.put_bytes(2, piece);
        }
        let syntax = RawKeyKind::NativeHistogram.into();
        // A stale marker does not say which kind of buckets its histogram has. Use the metric with
        // custom bounds if the store has it, or else the exponential one.
        if point_kind == PointKind::StaleMarker {
            if let Ok(custom) = store.metrics.intern_bytes(syntax, raw_key, || Err(())) {
                return Ok(custom);
            }
            raw_key[1] = 0;
        }
        store.metrics.intern_bytes(syntax, raw_key, || native_metric_from_key(raw_key))
    }
}

/// Builds a native histogram's metric from its cache key: field 1 is 0 for exponential buckets, and
/// field 2 is repeated for the name, help and unit.
#[cold]
fn native_metric_from_key(raw_key: &[u8]) -> Result<Metric> {
    let mut pieces = Vec::new();
    each_field(raw_key, 2, |piece| {
        pieces.push(piece.text().unwrap_or_default());
        Ok(())
    })?;
    let [name, help, unit] = pieces.try_into().unwrap_or_default();
    let kind = if raw_key[1] == 0 { Kind::ExponentialHistogram } else { Kind::Histogram };
    let family = FamilyType::Histogram.word();
    Ok(Metric {
        name: name.into(),
        kind: kind(Temporality::CUMULATIVE),
        description: help.into(),
        unit: translate::ucum(unit),
        metadata: Labels::from_pairs([
            (PROMETHEUS_TYPE_KEY, family),
            (PROMETHEUS_NATIVE_KEY, "true"),
        ]),
    })
}

pub(super) fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| DecodeError::malformed("a string is not UTF-8"))
}

fn add_label<'a>(labels: &mut Vec<Attribute<'a>>, name: &'a str, value: &'a str) -> Result<()> {
    if name.is_empty() {
        return Err(DecodeError::malformed("a label has no name"));
    }
    if name == NAME_LABEL {
        return Err(DecodeError::malformed("__name__ is repeated"));
    }
    labels.push(Attribute::text(name, value));
    check_label_count(labels.len())
}

/// Parses the cache key of a 1.0 label set, which is its label fields.
#[cold]
fn labels_from_v1_key(raw_key: &[u8]) -> Result<Labels> {
    let mut labels = Vec::new();
    each_field(raw_key, 1, |label| {
        let (name, value) = read_label(label.bytes()?)?;
        add_label(&mut labels, name, value)
    })?;
    Labels::prometheus(labels).map_err(DecodeError::malformed)
}

/// Parses the cache key of a 2.0 label set, which is its names and values in turn.
#[cold]
fn labels_from_v2_key(raw_key: &[u8]) -> Result<Labels> {
    let mut labels = Vec::new();
    let mut strings = Fields(raw_key);
    while let (Some((_, name)), Some((_, value))) = (strings.next()?, strings.next()?) {
        add_label(&mut labels, name.text()?, value.text()?)?;
    }
    Labels::prometheus(labels).map_err(DecodeError::malformed)
}

/// Applies a 1.0 `Metadata` message to each metric of its family.
pub(super) fn describe_family(bytes: &[u8], store: &mut Store) -> Result<()> {
    let (name, metadata) = Metadata::read(bytes)?;
    let name = text(name)?;
    for suffix in metadata.family.suffixes().iter().filter(|_| !name.is_empty()) {
        describe(format!("{name}{suffix}"), metadata, store);
    }
    Ok(())
}

/// Sets the type, help and unit of the metric `name`, unless the store is full.
#[cold]
fn describe(name: String, metadata: Metadata<'_>, store: &mut Store) {
    if !store.is_full() {
        let description = text(metadata.help).unwrap_or_default().to_owned();
        let unit = text(metadata.unit).unwrap_or_default().to_owned();
        store.describe(Metric { description, unit, ..Metric::prometheus(name, metadata.family) });
    }
}
