//! A point that outlives its batch.

use gpupipe_model::store::SeriesId;
use gpupipe_model::{Batch, Number, Point, Timestamp, Value};
use serde::{Deserialize, Serialize};

use crate::stored::is_default;

/// A point without its series. A plain number takes no allocation.
#[derive(Deserialize, Serialize)]
pub(super) struct KeptPoint {
    pub time: Timestamp,
    #[serde(default, skip_serializing_if = "is_default")]
    pub start: Timestamp,
    value: KeptValue,
}

#[derive(Deserialize, Serialize)]
enum KeptValue {
    Number(Number),
    /// A batch of one point, which has buckets, exemplars or flags.
    Other(Box<Batch>),
}

impl KeptPoint {
    /// Copies a point. The caller must hold the point's series.
    pub(super) fn new(point: Point<'_>) -> Self {
        let value = match point.value {
            Value::Number(number) if point.flags == 0 && point.exemplars.is_empty() => {
                KeptValue::Number(number)
            }
            _ => {
                let mut batch = Box::<Batch>::default();
                batch.push(point);
                KeptValue::Other(batch)
            }
        };
        Self { time: point.time, start: point.start, value }
    }

    /// The point, as one of `series`.
    pub(super) fn point(&self, series: SeriesId) -> Point<'_> {
        let plain = Point { start: self.start, ..Point::stale(series, self.time) };
        match &self.value {
            KeptValue::Number(number) => Point { flags: 0, value: Value::Number(*number), ..plain },
            KeptValue::Other(batch) => {
                batch.iter().next().map_or(plain, |point| Point { series, ..point })
            }
        }
    }

    /// An estimate of the point's memory, which is the same after a restart.
    pub(super) fn bytes(&self) -> usize {
        let KeptValue::Other(batch) = &self.value else { return size_of::<Self>() };
        let point_bytes = |point: Point<'_>| {
            let numbers = match point.value {
                Value::Exponential(histogram) => {
                    let sides = [histogram.positive, histogram.negative];
                    sides.iter().flatten().map(|side| side.counts.len()).sum()
                }
                _ => 2 * point.prometheus_series(),
            };
            let labels = point.exemplars.iter().map(|exemplar| exemplar.attributes.heap_bytes());
            8 * numbers + size_of_val(point.exemplars) + labels.sum::<usize>()
        };
        1024 + batch.iter().map(point_bytes).sum::<usize>()
    }
}
