use std::ops::Range;

use gpupipe_model::store::{MetricId, OriginId, SeriesKey, Store};
use gpupipe_model::{Batch, Kind, Metric, Origin, Point, Temporality, Value};

use super::common::{Attributes, read_resource, read_scope};
use super::points::{Met, PointReader, RawAttributes, Shape, as_guessed};
use crate::distinct::Distinct;
use crate::outcome::Cost;
use crate::proto::{Field, Fields, Put, each_field};
use crate::{DecodeError, Rejections, Spelling};

type Result<T> = std::result::Result<T, DecodeError>;

/// Consecutive points of one metric. The ranges are of `Request::spellings`.
struct Run {
    origin: Range<usize>,
    metric: Range<usize>,
    shape: Shape,
    points: usize,
}

/// A request whose points are in a batch, and whose series are not yet interned.
#[derive(Default)]
pub struct Request<'a> {
    /// Origins and metrics, each gathered into one message without its points:
    /// - origin: 1 resource, 2 its schema URL, 3 scope, 4 its schema URL;
    /// - metric: its own fields, with the temporality and monotonicity inside the data field.
    spellings: Vec<u8>,
    runs: Vec<Run>,
    /// The attributes of each point in the batch, by their number in `sets`.
    attributes: Vec<u32>,
    sets: Distinct<RawAttributes<'a>>,
    rejections: Rejections,
    cost: Cost,
}

/// Walks a protobuf request into the empty `batch`.
pub fn decode<'a>(body: &'a [u8], batch: &mut Batch) -> Result<Request<'a>> {
    let request = Request { cost: Cost::of(batch), ..Request::default() };
    let mut walk = Walk { request, reader: PointReader::default(), batch };
    each(body, 1, |resource_metrics| {
        let resource = envelope(resource_metrics)?;
        each(resource_metrics, 2, |scope_metrics| {
            walk.scope([resource, envelope(scope_metrics)?], scope_metrics)
        })
    })?;
    Ok(walk.request)
}

#[inline]
fn each<'a>(
    message: &'a [u8],
    wanted: u64,
    mut visit: impl FnMut(&'a [u8]) -> Result<()>,
) -> Result<()> {
    each_field(message, wanted, |field| visit(field.bytes()?))
}

/// The resource or scope of a `ResourceMetrics` or `ScopeMetrics`, and its schema URL.
type Envelope<'a> = [Option<&'a [u8]>; 2];

fn envelope(message: &[u8]) -> Result<Envelope<'_>> {
    let (mut found, mut fields) = ([None; 2], Fields(message));
    while let Some((number, field)) = fields.next()? {
        if let 1 | 3 = number {
            found[usize::from(number == 3)] = Some(field.bytes()?);
        }
    }
    Ok(found)
}

struct Walk<'a, 'b> {
    request: Request<'a>,
    reader: PointReader,
    batch: &'b mut Batch,
}

impl<'a> Walk<'a, '_> {
    fn scope(&mut self, envelopes: [Envelope<'_>; 2], scope_metrics: &'a [u8]) -> Result<()> {
        let spellings = &mut self.request.spellings;
        let start = spellings.len();
        for (number, bytes) in (1..).zip(envelopes.as_flattened()) {
            bytes.inspect(|bytes| spellings.put_bytes(number, bytes));
        }
        let origin = start..spellings.len();
        // A resource is copied for each of its scopes, so many scopes must not come free.
        self.request.cost.add(4 * origin.len())?;
        each(scope_metrics, 2, |metric| self.metric(origin.clone(), metric))
    }

    fn metric(&mut self, origin: Range<usize>, bytes: &'a [u8]) -> Result<()> {
        let spellings = &mut self.request.spellings;
        let start = spellings.len();
        let (mut data, mut fields) = (None, Fields(bytes));
        while let Some((number, field)) = fields.next()? {
            match number {
                1..=3 | 12 => spellings.put_bytes(number as u8, field.bytes()?),
                5 | 7 => data = Some((number, Shape::Number, field.bytes()?)),
                9 => data = Some((number, Shape::Histogram, field.bytes()?)),
                10 => data = Some((number, Shape::Exponential, field.bytes()?)),
                11 => data = Some((number, Shape::Summary, field.bytes()?)),
                _ => {}
            }
        }
        let Some((data_field, shape, data)) = data else {
            spellings.truncate(start);
            return Ok(());
        };

        let shared = origin.len() + spellings.len() - start;
        let first_row = self.batch.len();
        let (mut temporality, mut monotonic) = (0, 0);
        let mut fields = Fields(data);
        while let Some((number, field)) = fields.next()? {
            match (number, field) {
                (1, _) => self.point(shape, field.bytes()?, shared)?,
                (2, Field::Varint(value)) => temporality = value,
                (3, Field::Varint(value)) => monotonic = value,
                _ => {}
            }
        }
        let Request { spellings, runs, .. } = &mut self.request;
        let points = self.batch.len() - first_row;
        if points == 0 {
            spellings.truncate(start);
        } else {
            spellings.put_nested(data_field as u8, |out| {
                out.put_varint(2, temporality);
                out.put_varint(3, monotonic);
            });
            runs.push(Run { origin, metric: start..spellings.len(), shape, points });
        }
        Ok(())
    }

    #[inline(always)]
    fn point(&mut self, shape: Shape, bytes: &'a [u8], shared: usize) -> Result<()> {
        let Request { sets, cost, attributes, .. } = &mut self.request;
        let guess = sets.guess().filter(|_| shape == Shape::Number);
        let Some((point, guess)) = guess.and_then(|own| Some((as_guessed(bytes, own)?, own)))
        else {
            return self.any_point(shape, bytes, shared);
        };
        cost.add(shared + guess.bytes.len())?;
        self.batch.push(point);
        attributes.push(sets.confirm());
        Ok(())
    }

    #[inline(never)]
    fn any_point(&mut self, shape: Shape, bytes: &'a [u8], shared: usize) -> Result<()> {
        let request = &mut self.request;
        let Request { sets, cost, .. } = request;
        let (point, Met { attributes, is_guessed }) =
            self.reader.read(shape, bytes, sets.guess(), cost)?;
        cost.add(point.prometheus_series().saturating_mul(shared + attributes.bytes.len()))?;
        match fault(&point) {
            Some((reason, detail)) => request.rejections.add(reason, 1, detail),
            None => {
                self.batch.push(point);
                request.attributes.push(if is_guessed {
                    sets.confirm()
                } else {
                    sets.number(attributes)
                });
            }
        }
        Ok(())
    }
}

#[inline]
fn fault(point: &Point<'_>) -> Option<(&'static str, &'static str)> {
    match point.value {
        _ if point.time.0 == 0 => Some(("bad_timestamp", "a point has no time")),
        Value::Histogram(h)
            if h.counts.len() != h.bounds.len() + 1 && h.counts.len() + h.bounds.len() > 0 =>
        {
            Some(("malformed", "a histogram needs one more count than bounds"))
        }
        _ => None,
    }
}

impl Request<'_> {
    /// Names each point's series, and removes those whose description is not valid.
    pub fn intern(self, batch: &mut Batch, store: &mut Store) -> Rejections {
        let Self { spellings, runs, attributes, sets, mut rejections, .. } = self;
        let mut found = vec![None; sets.len()];
        let (mut runs, mut attributes) = (runs.iter(), attributes.into_iter());
        let mut origin: Option<(&Range<usize>, Result<OriginId>)> = None;
        let mut current: Option<(Result<(OriginId, MetricId)>, Shape)> = None;
        let mut left = 0;
        let syntax = Spelling::Otlp.into();
        batch.assign(|| {
            if left == 0 {
                let run = runs.next()?;
                origin.take_if(|(spelled, _)| **spelled != run.origin);
                let (_, origin) = origin.get_or_insert_with(|| {
                    let bytes = &spellings[run.origin.clone()];
                    (&run.origin, store.origins.spelled(syntax, bytes, || read_origin(bytes)))
                });
                let bytes = &spellings[run.metric.clone()];
                let metric = store.metrics.spelled(syntax, bytes, || read_metric(bytes));
                current = Some((origin.clone().and_then(|o| Ok((o, metric?))), run.shape));
                left = run.points;
            }
            left -= 1;
            let (set, (parts, shape)) = (attributes.next()?, current.as_ref()?);
            if let (&Ok((origin, metric)), Some(attrs)) = (parts, found[set as usize]) {
                return Some(store.series(SeriesKey { metric, origin, attrs }));
            }
            let bytes = sets.get(set).bytes;
            // The bytes begin with an attribute's tag, so they tell the shapes apart themselves.
            let read = || Attributes::read_all(bytes, shape.numbers().0);
            let key = parts.clone().and_then(|(origin, metric)| {
                Ok(SeriesKey { metric, origin, attrs: store.attrs.spelled(syntax, bytes, read)? })
            });
            let key = key.map_err(|error| rejections.add("malformed", 1, error)).ok()?;
            found[set as usize] = Some(key.attrs);
            Some(store.series(key))
        });
        rejections
    }
}

#[cold]
fn read_origin(spelling: &[u8]) -> Result<Origin> {
    let (mut origin, mut fields) = (Origin::default(), Fields(spelling));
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

#[cold]
fn read_metric(spelling: &[u8]) -> Result<Metric> {
    let (mut metric, mut metadata) = (Metric::default(), Attributes::default());
    let mut fields = Fields(spelling);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => metric.name = field.text()?.into(),
            2 => metric.description = field.text()?.into(),
            3 => metric.unit = field.text()?.into(),
            12 => metadata.add(field.bytes()?)?,
            data_field => {
                let mut data = Fields(field.bytes()?);
                let mut next = || data.next()?.map_or(Ok(0), |(_, field)| field.varint());
                let (temporality, monotonic) = (Temporality(next()? as i32), next()? != 0);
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
