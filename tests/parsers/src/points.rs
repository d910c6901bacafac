//! A decoder's output, in a form that can be compared and encoded again.

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Labels, Metric, Origin, Point};
use gpupipe_wire::Encoder;

/// Decoded points, and the store that holds their series.
pub(crate) struct Points {
    pub batch: Batch,
    pub store: Store,
}

/// A point in a form that does not depend on its store, and in which a NaN equals itself.
#[derive(Debug, PartialEq)]
struct ComparablePoint<'a> {
    metric: &'a Metric,
    origin: &'a Origin,
    attrs: &'a Labels,
    /// The bits of the point's value, if the value is a number.
    bits: Option<u64>,
    /// The point's other fields, as debug text.
    details: String,
}

impl Points {
    pub(crate) fn new() -> Self {
        Self { batch: Batch::default(), store: Store::new(1 << 30) }
    }

    fn comparable(&self) -> Vec<ComparablePoint<'_>> {
        let mut points = Vec::new();
        for point in self.batch.iter() {
            let mut details =
                format!("{:?}", Point { series: SeriesId::PENDING, exemplars: &[], ..point });
            for exemplar in point.exemplars {
                let labels: Vec<_> = exemplar.attributes.iter().collect();
                details += &format!(
                    " {:?} {:?} {:?} {:?} {labels:?}",
                    exemplar.time, exemplar.value, exemplar.trace_id, exemplar.span_id
                );
            }
            let series = self.store.view(point.series);
            points.push(ComparablePoint {
                metric: series.metric,
                origin: series.origin,
                attrs: series.attrs,
                bits: point.number().map(f64::to_bits),
                details,
            });
        }
        points
    }

    /// Encodes the points, and returns the request and the number of points in it. Asserts that the
    /// encoder counted each point that it left out.
    pub(crate) fn encode(&self, mut encoder: impl Encoder) -> (Vec<u8>, usize) {
        let mut request = Vec::new();
        let mut points = 0;
        let rejections = encoder.encode(&self.batch, &self.store, &mut |chunk| {
            points += chunk.points;
            request.extend(chunk.bytes);
        });
        assert_eq!(points + rejections.total(), self.batch.len() as u64);
        (request, points as usize)
    }

    /// Asserts that `other` has the same points. The series may be in another order, but the points
    /// of each series may not.
    pub(crate) fn assert_same(&self, other: &Self) {
        let mut left = other.comparable();
        for point in self.comparable() {
            let of_series = |other: &ComparablePoint<'_>| {
                other.metric == point.metric
                    && other.origin == point.origin
                    && other.attrs == point.attrs
            };
            let found = left.iter().position(of_series).map(|index| left.remove(index));
            assert_eq!(Some(point), found, "among {left:?}");
        }
        assert_eq!(left, []);
    }
}
