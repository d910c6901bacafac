//! Reads stored points. A [`Point`] borrows its buckets, so it is read through types that own them.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::store::SeriesId;
use crate::{
    Batch, Buckets, Exemplar, ExponentialHistogram, Histogram, Number, Point, Stats, Summary,
    Timestamp, Value,
};

/// A [`Point`] that owns its value.
#[derive(Deserialize)]
pub(super) struct OwnedPoint {
    series: SeriesId,
    time: Timestamp,
    start: Timestamp,
    flags: u32,
    value: OwnedValue,
    exemplars: Vec<Exemplar>,
}

#[derive(Deserialize)]
enum OwnedValue {
    None,
    Number(Number),
    Histogram {
        stats: Stats,
        bounds: Vec<f64>,
        counts: Vec<u64>,
    },
    Exponential {
        stats: Stats,
        scale: i32,
        zero_count: u64,
        zero_threshold: f64,
        positive: Option<OwnedBuckets>,
        negative: Option<OwnedBuckets>,
    },
    Summary {
        count: u64,
        sum: f64,
        quantiles: Vec<[f64; 2]>,
    },
}

#[derive(Deserialize)]
struct OwnedBuckets {
    offset: i32,
    counts: Vec<u64>,
}

impl OwnedBuckets {
    fn view(&self) -> Buckets<'_> {
        Buckets { offset: self.offset, counts: &self.counts }
    }
}

impl OwnedPoint {
    pub(super) fn view(&self) -> Point<'_> {
        let value = match self.value {
            OwnedValue::None => Value::None,
            OwnedValue::Number(number) => Value::Number(number),
            OwnedValue::Histogram { stats, ref bounds, ref counts } => {
                Value::Histogram(Histogram { stats, bounds, counts })
            }
            OwnedValue::Exponential {
                stats,
                scale,
                zero_count,
                zero_threshold,
                ref positive,
                ref negative,
            } => Value::Exponential(ExponentialHistogram {
                stats,
                scale,
                zero_count,
                zero_threshold,
                positive: positive.as_ref().map(OwnedBuckets::view),
                negative: negative.as_ref().map(OwnedBuckets::view),
            }),
            OwnedValue::Summary { count, sum, ref quantiles } => {
                Value::Summary(Summary { count, sum, quantiles })
            }
        };
        let Self { series, time, start, flags, ref exemplars, .. } = *self;
        Point { series, time, start, flags, value, exemplars }
    }
}

/// A batch is stored as its points.
impl Serialize for Batch {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Batch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let points = Vec::<OwnedPoint>::deserialize(deserializer)?;
        let mut batch = Self::default();
        batch.extend(points.iter().map(OwnedPoint::view));
        Ok(batch)
    }
}
