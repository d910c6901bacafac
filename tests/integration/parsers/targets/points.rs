//! What a decoder made, in a form that can be compared and encoded.

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Labels, Metric, Origin, Point};
use gpupipe_wire::Encoder;

pub(super) struct Points {
    pub batch: Batch,
    pub store: Store,
}

/// A point's series, its bits if it is a number, and the rest as text, where a NaN equals itself.
pub(super) type Flat<'a> = (&'a Metric, &'a Origin, &'a Labels, Option<u64>, String);

impl Points {
    pub(super) fn new() -> Self {
        Self { batch: Batch::default(), store: Store::new(1 << 30) }
    }

    pub(super) fn flat(&self) -> Vec<Flat<'_>> {
        let flat = |point: Point<'_>| {
            let (series, bits) = (self.store.view(point.series), point.number().map(f64::to_bits));
            let rest = Point { series: SeriesId::PENDING, exemplars: &[], ..point };
            let exemplars = point.exemplars.iter().map(|own| {
                let labels: Vec<_> = own.attributes.iter().collect();
                (own.time, own.value, own.trace_id, own.span_id, labels)
            });
            let rest = format!("{rest:?} {:?}", exemplars.collect::<Vec<_>>());
            (series.metric, series.origin, series.attrs, bits, rest)
        };
        self.batch.iter().map(flat).collect()
    }

    /// The request, and how many points are in it. The others must have been counted.
    pub(super) fn encode(&self, mut encoder: impl Encoder) -> (Vec<u8>, usize) {
        let (mut request, mut points) = (Vec::new(), 0);
        let rejections = encoder.encode(&self.batch, &self.store, &mut |chunk| {
            points += chunk.points;
            request.extend(chunk.bytes);
        });
        assert_eq!(points + rejections.total(), self.batch.len() as u64);
        (request, points as usize)
    }

    /// Series may be regrouped, but each keeps its points in order.
    pub(super) fn assert_same(&self, other: &Self) {
        let mut left = other.flat();
        for point in self.flat() {
            let of_series = |own: &Flat<'_>| (own.0, own.1, own.2) == (point.0, point.1, point.2);
            let found = left.iter().position(of_series).map(|at| left.remove(at));
            assert_eq!(Some(point), found, "among {left:?}");
        }
        assert_eq!(left, []);
    }
}
