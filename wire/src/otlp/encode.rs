//! Encodes batches as OTLP metrics requests in protobuf.

use std::cell::Cell;

use gpupipe_model::store::{AttrsId, MetricId, OriginId, SeriesKey, Store};
use gpupipe_model::{
    Batch, FamilyType, Kind, Labels, Metric, Origin, PROMETHEUS_TYPE_KEY, Temporality,
};

use super::common::{put_attributes, put_resource, put_scope};
use super::point_kind::PointKind;
use super::write_point::put_point;
use crate::cache::Cache;
use crate::limits::CHUNK_BYTES;
use crate::proto::Put;
use crate::{Chunk, Encoder, Rejections, translate};

/// An origin, encoded as the fields of a `ResourceMetrics` and of a `ScopeMetrics`.
struct OriginFields {
    resource: Vec<u8>,
    scope: Vec<u8>,
}

/// A metric, encoded without its points.
struct MetricFields {
    /// The name, description, unit and metadata.
    header: Vec<u8>,
    /// The field number of the data message, which says the metric's kind.
    data_field: u8,
    /// The data message's temporality and monotonicity.
    data: Vec<u8>,
    point_kind: PointKind,
}

/// The sort key that groups rows: the indexes of the first rows with the same origin and metric.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    origin: u32,
    metric: u32,
}

/// A row of the batch, with its place in the output.
#[derive(Clone, Copy)]
struct Row {
    rank: Rank,
    index: u32,
    key: SeriesKey,
}

/// Writes OTLP. Points are grouped by resource, scope and metric, and otherwise keep their order.
#[derive(Default)]
pub struct OtlpEncoder {
    fragments: Fragments,
    rows: Vec<Row>,
    /// The index of the batch's first row for each origin, and for each metric within an origin. An
    /// origin's own entry has `None` for the metric.
    ranks: ahash::HashMap<(OriginId, Option<MetricId>), u32>,
    /// The size of the last chunk, as a guess at the next.
    capacity: usize,
    lengths: Lengths,
}

/// The length of the last message of each kind, as a guess at the next one's.
#[derive(Default)]
struct Lengths {
    resource: Cell<usize>,
    scope: Cell<usize>,
    metric: Cell<usize>,
    data: Cell<usize>,
    point: Cell<usize>,
}

/// The caches of encoded origins, metrics and attribute sets.
#[derive(Default)]
struct Fragments {
    origins: Cache<OriginId, OriginFields>,
    metrics: Cache<(MetricId, u32), MetricFields>,
    attributes: Cache<(AttrsId, PointKind), Box<[u8]>>,
}

impl OriginFields {
    /// Encodes `origin`. Also returns the size on the heap, for the cache.
    fn new(origin: &Origin) -> (Self, usize) {
        let mut resource = Vec::new();
        let mut scope = Vec::new();
        if let Some(value) = &origin.resource {
            resource.put_nested(1, |out| put_resource(out, value));
        }
        resource.put_text(3, &origin.resource_schema_url);
        if let Some(value) = &origin.scope {
            scope.put_nested(1, |out| put_scope(out, value));
        }
        scope.put_text(3, &origin.scope_schema_url);
        let size = resource.capacity() + scope.capacity();
        (Self { resource, scope }, size)
    }
}

impl MetricFields {
    /// Encodes `metric`. Also returns the size on the heap, for the cache.
    fn new(metric: &Metric) -> (Self, usize) {
        let mut header = Vec::new();
        header.put_text(1, &metric.name);
        header.put_text(2, &metric.description);
        if let Kind::Prometheus(family) = metric.kind {
            header.put_text(3, &translate::ucum(&metric.unit));
            put_attributes(
                &mut header,
                12,
                &Labels::from_pairs([(PROMETHEUS_TYPE_KEY, family.word())]),
            );
        } else {
            header.put_text(3, &metric.unit);
            put_attributes(&mut header, 12, &metric.metadata);
        }
        let (data_field, temporality, monotonic) = match metric.kind {
            Kind::Gauge => (5, None, false),
            Kind::Sum { temporality, monotonic } => (7, Some(temporality), monotonic),
            Kind::Histogram(temporality) => (9, Some(temporality), false),
            Kind::ExponentialHistogram(temporality) => (10, Some(temporality), false),
            Kind::Summary => (11, None, false),
            Kind::Prometheus(family) => match sum_monotonicity(family, &metric.name) {
                Some(monotonic) => (7, Some(Temporality::CUMULATIVE), monotonic),
                None => (5, None, false),
            },
        };
        let mut data = Vec::new();
        data.put_nonzero(2, temporality.map_or(0, |temporality| temporality.0 as u64));
        data.put_nonzero(3, monotonic.into());
        let size = header.capacity() + data.capacity();
        (Self { header, data_field, data, point_kind: PointKind::of(metric.kind) }, size)
    }
}

/// Whether a Prometheus sample becomes a monotonic sum or a non-monotonic one. `None` if it becomes
/// a gauge.
fn sum_monotonicity(family: FamilyType, name: &str) -> Option<bool> {
    match family {
        FamilyType::Counter => Some(true),
        // `_sum` is not monotonic, because it falls when an observation is negative.
        FamilyType::Histogram | FamilyType::Summary if name.ends_with("_sum") => Some(false),
        FamilyType::Histogram => Some(true),
        FamilyType::Summary if name.ends_with("_count") => Some(true),
        FamilyType::Summary => None,
        FamilyType::Info | FamilyType::StateSet => Some(false),
        FamilyType::Unknown | FamilyType::Gauge | FamilyType::GaugeHistogram => None,
    }
}

impl OtlpEncoder {
    fn sort_rows(&mut self, batch: &Batch, store: &Store) {
        self.rows.clear();
        self.ranks.clear();
        for (index, &series) in (0..).zip(batch.series()) {
            let key = store.key(series);
            let rank = match self.rows.last() {
                Some(last) if (last.key.origin, last.key.metric) == (key.origin, key.metric) => {
                    last.rank
                }
                _ => {
                    let mut rank =
                        |metric| *self.ranks.entry((key.origin, metric)).or_insert(index);
                    Rank { origin: rank(None), metric: rank(Some(key.metric)) }
                }
            };
            self.rows.push(Row { rank, index, key });
        }
        self.rows.sort_unstable_by_key(|row| (row.rank, row.index));
    }
}

/// Writes rows from the front of `rows` until the chunk is full.
struct Writer<'a> {
    fragments: &'a mut Fragments,
    rows: &'a [Row],
    batch: &'a Batch,
    store: &'a Store,
    weights: &'a [u32],
    lengths: &'a Lengths,
    points: u64,
}

impl Writer<'_> {
    /// The next row, unless the chunk is full.
    #[inline]
    fn peek(&self, out: &[u8]) -> Option<Row> {
        self.rows.first().copied().filter(|_| out.len() < CHUNK_BYTES)
    }

    fn origin(&mut self, id: OriginId) -> &OriginFields {
        self.fragments.origins.get(id, self.store, || OriginFields::new(&self.store.origins[id]))
    }

    fn put_resource(&mut self, out: &mut Vec<u8>, first: Row) {
        let resource = |row: Row| {
            let origin = &self.store.origins[row.key.origin];
            (&origin.resource, &origin.resource_schema_url)
        };
        let wanted = resource(first);
        out.extend_from_slice(&self.origin(first.key.origin).resource);
        let mut next = Some(first);
        while let Some(row) = next {
            out.put_like(2, &self.lengths.scope, |out| self.put_scope(out, row));
            next = self.peek(out).filter(|&row| resource(row) == wanted);
        }
    }

    fn put_scope(&mut self, out: &mut Vec<u8>, first: Row) {
        out.extend_from_slice(&self.origin(first.key.origin).scope);
        let mut next = Some(first);
        while let Some(row) = next {
            out.put_like(2, &self.lengths.metric, |out| self.put_metric(out, row));
            next = self.peek(out).filter(|row| row.key.origin == first.key.origin);
        }
    }

    fn put_metric(&mut self, out: &mut Vec<u8>, first: Row) {
        let store = self.store;
        let id = first.key.metric;
        let Fragments { metrics, attributes, .. } = &mut *self.fragments;
        let metric = metrics
            .get((id, store.metrics.revision(id)), store, || MetricFields::new(&store.metrics[id]));
        out.extend_from_slice(&metric.header);
        out.put_like(metric.data_field, &self.lengths.data, |out| {
            while let Some(Row { key, index, .. }) = self.rows.split_off_first() {
                let fields = attributes.get((key.attrs, metric.point_kind), store, || {
                    let mut fields = Vec::new();
                    put_attributes(
                        &mut fields,
                        metric.point_kind.field_numbers().attributes,
                        &store.attrs[key.attrs],
                    );
                    (fields.as_slice().into(), fields.len())
                });
                out.put_like(1, &self.lengths.point, |out| {
                    out.extend_from_slice(fields);
                    put_point(out, metric.point_kind, &self.batch.get(*index as usize));
                });
                self.points += self.weights.get(*index as usize).map_or(1, |&weight| weight.into());
                if out.len() >= CHUNK_BYTES
                    || self.rows.first().is_none_or(|row| row.rank != first.rank)
                {
                    break;
                }
            }
            out.extend_from_slice(&metric.data);
        });
    }
}

impl OtlpEncoder {
    /// Encodes `batch`. In a chunk's number of points, each row counts as its entry in `weights`,
    /// or as 1 if it has none.
    pub(super) fn encode_weighted(
        &mut self,
        batch: &Batch,
        weights: &[u32],
        store: &Store,
        emit: &mut dyn FnMut(Chunk),
    ) {
        self.sort_rows(batch, store);
        let Self { fragments, rows, capacity, lengths, .. } = self;
        let mut writer = Writer { fragments, rows, batch, store, weights, lengths, points: 0 };
        while !writer.rows.is_empty() {
            let mut bytes = Vec::with_capacity(*capacity + *capacity / 8);
            while let Some(row) = writer.peek(&bytes) {
                bytes.put_like(1, &lengths.resource, |out| writer.put_resource(out, row));
            }
            *capacity = bytes.len();
            emit(Chunk { bytes, points: std::mem::take(&mut writer.points) });
        }
    }
}

impl Encoder for OtlpEncoder {
    fn encode(&mut self, batch: &Batch, store: &Store, emit: &mut dyn FnMut(Chunk)) -> Rejections {
        self.encode_weighted(batch, &[], store, emit);
        Rejections::default()
    }

    fn sweep(&mut self) {
        self.fragments.origins.sweep();
        self.fragments.metrics.sweep();
        self.fragments.attributes.sweep();
        self.rows = Vec::new();
        self.ranks = Default::default();
    }
}
