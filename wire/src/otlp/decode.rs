//! Decodes an OTLP metrics request from protobuf into a batch, and interns its series.

use std::ops::Range;

use gpupipe_model::store::{MetricId, OriginId, SeriesKey, Store};
use gpupipe_model::{Batch, Kind, Metric, Origin, Point, Temporality, Value};

use super::common::{Attributes, read_resource, read_scope};
use super::point_kind::PointKind;
use super::read_point::{FoundAttributes, PointReader, RawAttributes, as_guessed};
use crate::distinct::Distinct;
use crate::error::Result;
use crate::limits::Cost;
use crate::proto::{Field, Fields, Put, each_field};
use crate::raw_key::RawKeyKind;
use crate::rejections::{MALFORMED, PointError, Rejections};

/// Consecutive points of one metric. The ranges locate its cache keys in `Request::raw_keys`.
struct Run {
    origin: Range<usize>,
    metric: Range<usize>,
    point_kind: PointKind,
    points: usize,
}

/// A request whose points are in a batch, and whose series are not yet interned.
#[derive(Default)]
pub struct Request<'a> {
    /// The raw-bytes cache keys of origins and metrics. Each is a protobuf message with no points:
    /// - an origin has 1: resource, 2: its schema URL, 3: scope, 4: its schema URL;
    /// - a metric has its usual fields, with only temporality and monotonicity in the data field.
    raw_keys: Vec<u8>,
    runs: Vec<Run>,
    /// For each point in the batch, the number of its attribute set in `sets`.
    attributes: Vec<u32>,
    sets: Distinct<RawAttributes<'a>>,
    rejections: Rejections,
    cost: Cost,
}

/// Reads a protobuf request into `batch`, which must be empty.
pub fn decode<'a>(body: &'a [u8], batch: &mut Batch) -> Result<Request<'a>> {
    let request = Request { cost: Cost::of(batch), ..Request::default() };
    let mut reader = RequestReader { request, reader: PointReader::default(), batch };
    each_message(body, 1, |resource_metrics| {
        let resource = envelope(resource_metrics)?;
        each_message(resource_metrics, 2, |scope_metrics| {
            reader.scope(resource, envelope(scope_metrics)?, scope_metrics)
        })
    })?;
    Ok(reader.request)
}

#[inline]
fn each_message<'a>(
    message: &'a [u8],
    wanted: u64,
    mut visit: impl FnMut(&'a [u8]) -> Result<()>,
) -> Result<()> {
    each_field(message, wanted, |field| visit(field.bytes()?))
}

/// The fields of a `ResourceMetrics` or `ScopeMetrics` that apply to all the metrics inside it.
#[derive(Clone, Copy, Default)]
struct Envelope<'a> {
    /// The encoded resource or scope.
    message: Option<&'a [u8]>,
    schema_url: Option<&'a [u8]>,
}

fn envelope(message: &[u8]) -> Result<Envelope<'_>> {
    let mut envelope = Envelope::default();
    let mut fields = Fields(message);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => envelope.message = Some(field.bytes()?),
            3 => envelope.schema_url = Some(field.bytes()?),
            _ => {}
        }
    }
    Ok(envelope)
}

/// The state of [`decode`] while it reads a request.
struct RequestReader<'a, 'b> {
    request: Request<'a>,
    reader: PointReader,
    batch: &'b mut Batch,
}

impl<'a> RequestReader<'a, '_> {
    fn scope(
        &mut self,
        resource: Envelope<'_>,
        scope: Envelope<'_>,
        scope_metrics: &'a [u8],
    ) -> Result<()> {
        let raw_keys = &mut self.request.raw_keys;
        let start = raw_keys.len();
        for (number, bytes) in [
            (1, resource.message),
            (2, resource.schema_url),
            (3, scope.message),
            (4, scope.schema_url),
        ] {
            if let Some(bytes) = bytes {
                raw_keys.put_bytes(number, bytes);
            }
        }
        let origin = start..raw_keys.len();
        // Count the origin towards the request's size limit once for each scope, because the
        // resource is copied for each of its scopes.
        self.request.cost.add(4 * origin.len())?;
        each_message(scope_metrics, 2, |metric| self.metric(origin.clone(), metric))
    }

    fn metric(&mut self, origin: Range<usize>, bytes: &'a [u8]) -> Result<()> {
        let raw_keys = &mut self.request.raw_keys;
        let start = raw_keys.len();
        let mut data = None;
        let mut fields = Fields(bytes);
        while let Some((number, field)) = fields.next()? {
            match number {
                1..=3 | 12 => raw_keys.put_bytes(number as u8, field.bytes()?),
                5 | 7 => data = Some((number, PointKind::Number, field.bytes()?)),
                9 => data = Some((number, PointKind::Histogram, field.bytes()?)),
                10 => data = Some((number, PointKind::Exponential, field.bytes()?)),
                11 => data = Some((number, PointKind::Summary, field.bytes()?)),
                _ => {}
            }
        }
        let Some((data_field, point_kind, data)) = data else {
            raw_keys.truncate(start);
            return Ok(());
        };

        let shared = origin.len() + raw_keys.len() - start;
        let first_row = self.batch.len();
        let mut temporality = 0;
        let mut monotonic = 0;
        let mut fields = Fields(data);
        while let Some((number, field)) = fields.next()? {
            match (number, field) {
                (1, _) => self.point(point_kind, field.bytes()?, shared)?,
                (2, Field::Varint(value)) => temporality = value,
                (3, Field::Varint(value)) => monotonic = value,
                _ => {}
            }
        }
        let Request { raw_keys, runs, .. } = &mut self.request;
        let points = self.batch.len() - first_row;
        if points == 0 {
            raw_keys.truncate(start);
        } else {
            raw_keys.put_nested(data_field as u8, |out| {
                out.put_varint(2, temporality);
                out.put_varint(3, monotonic);
            });
            runs.push(Run { origin, metric: start..raw_keys.len(), point_kind, points });
        }
        Ok(())
    }

    /// Reads a point, by the fast path if it is a plain number with the predicted attributes.
    /// `shared` is the encoded size of its origin and metric.
    #[inline(always)]
    fn point(&mut self, point_kind: PointKind, bytes: &'a [u8], shared: usize) -> Result<()> {
        let Request { sets, cost, attributes, .. } = &mut self.request;
        if point_kind == PointKind::Number
            && let Some(guess) = sets.guess()
            && let Some(point) = as_guessed(bytes, guess)
        {
            cost.add(shared + guess.bytes.len())?;
            self.batch.push(point);
            attributes.push(sets.confirm());
            return Ok(());
        }
        self.general_point(point_kind, bytes, shared)
    }

    #[inline(never)]
    fn general_point(
        &mut self,
        point_kind: PointKind,
        bytes: &'a [u8],
        shared: usize,
    ) -> Result<()> {
        let request = &mut self.request;
        let Request { sets, cost, .. } = request;
        let (point, FoundAttributes { attributes, is_guessed }) =
            self.reader.read(point_kind, bytes, sets.guess(), cost)?;
        cost.add(point.prometheus_series().saturating_mul(shared + attributes.bytes.len()))?;
        match point_error(&point) {
            Some(PointError { reason, detail }) => request.rejections.add(reason, 1, detail),
            None => {
                self.batch.push(point);
                let set = if is_guessed { sets.confirm() } else { sets.number(attributes) };
                request.attributes.push(set);
            }
        }
        Ok(())
    }
}

/// Returns the reason to reject `point`, or `None` if it is valid.
#[inline]
fn point_error(point: &Point<'_>) -> Option<PointError> {
    match point.value {
        _ if point.time.0 == 0 => {
            Some(PointError { reason: "bad_timestamp", detail: "a point has no time" })
        }
        Value::Histogram(histogram)
            if histogram.counts.len() != histogram.bounds.len() + 1
                && histogram.counts.len() + histogram.bounds.len() > 0 =>
        {
            Some(PointError::malformed("a histogram needs one more count than bounds"))
        }
        _ => None,
    }
}

impl Request<'_> {
    /// Gives each point in `batch` its series id. Removes the points whose resource, scope, metric
    /// or attributes are not valid.
    pub fn intern(self, batch: &mut Batch, store: &mut Store) -> Rejections {
        let Self { raw_keys, runs, attributes, sets, mut rejections, .. } = self;
        let mut found = vec![None; sets.len()];
        let mut runs = runs.iter();
        let mut attributes = attributes.into_iter();
        let mut origin: Option<(&Range<usize>, Result<OriginId>)> = None;
        let mut current: Option<(Result<(OriginId, MetricId)>, PointKind)> = None;
        let mut left = 0;
        let syntax = RawKeyKind::Otlp.into();
        batch.assign(|| {
            if left == 0 {
                let run = runs.next()?;
                origin.take_if(|(range, _)| **range != run.origin);
                let (_, origin) = origin.get_or_insert_with(|| {
                    let bytes = &raw_keys[run.origin.clone()];
                    (&run.origin, store.origins.intern_bytes(syntax, bytes, || read_origin(bytes)))
                });
                let bytes = &raw_keys[run.metric.clone()];
                let metric = store.metrics.intern_bytes(syntax, bytes, || read_metric(bytes));
                current = Some((origin.clone().and_then(|o| Ok((o, metric?))), run.point_kind));
                left = run.points;
            }
            left -= 1;
            let set = attributes.next()?;
            let (parts, point_kind) = current.as_ref()?;
            if let (&Ok((origin, metric)), Some(attrs)) = (parts, found[set as usize]) {
                return Some(store.series(SeriesKey { metric, origin, attrs }));
            }
            let bytes = sets.get(set).bytes;
            // The raw attribute bytes are enough as a cache key. Kinds of point keep their
            // attributes in different field numbers, but the bytes begin with a tag that includes
            // that number.
            let read = || Attributes::read_all(bytes, point_kind.field_numbers().attributes);
            let key = parts.clone().and_then(|(origin, metric)| {
                Ok(SeriesKey {
                    metric,
                    origin,
                    attrs: store.attrs.intern_bytes(syntax, bytes, read)?,
                })
            });
            let key = key.map_err(|error| rejections.add(MALFORMED, 1, error)).ok()?;
            found[set as usize] = Some(key.attrs);
            Some(store.series(key))
        });
        rejections
    }
}

/// Parses an origin's cache key.
#[cold]
fn read_origin(raw_key: &[u8]) -> Result<Origin> {
    let mut origin = Origin::default();
    let mut fields = Fields(raw_key);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => origin.resource = Some(read_resource(field.bytes()?)?),
            2 => origin.resource_schema_url = field.text()?.into(),
            3 => origin.scope = Some(read_scope(field.bytes()?)?),
            _ => origin.scope_schema_url = field.text()?.into(),
        }
    }
    Ok(origin)
}

/// Parses a metric's cache key.
#[cold]
fn read_metric(raw_key: &[u8]) -> Result<Metric> {
    let mut metric = Metric::default();
    let mut metadata = Attributes::default();
    let mut fields = Fields(raw_key);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => metric.name = field.text()?.into(),
            2 => metric.description = field.text()?.into(),
            3 => metric.unit = field.text()?.into(),
            12 => metadata.add(field.bytes()?)?,
            data_field => {
                let mut data = Fields(field.bytes()?);
                let mut next = || data.next()?.map_or(Ok(0), |(_, field)| field.varint());
                let temporality = Temporality(next()? as i32);
                let monotonic = next()? != 0;
                metric.kind = match data_field {
                    5 => Kind::Gauge,
                    7 => Kind::Sum { temporality, monotonic },
                    9 => Kind::Histogram(temporality),
                    10 => Kind::ExponentialHistogram(temporality),
                    _ => Kind::Summary,
                };
            }
        }
    }
    Ok(Metric { metadata: metadata.finish(), ..metric })
}
