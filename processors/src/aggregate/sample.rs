//! A sample, reduced to its time and one number.

use gpupipe_model::{Point, Timestamp, Value};
use serde::{Deserialize, Serialize};

/// A series' value at one time.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Sample {
    pub time: Timestamp,
    /// NaN for a stale marker, and for a value that is not finite. 0 for a histogram.
    pub value: f64,
}

impl Sample {
    /// Reduces a point. A histogram is a value only if `takes_histograms`.
    #[inline]
    pub(super) fn of(point: &Point<'_>, takes_histograms: bool) -> Self {
        let value = match point.value {
            _ if point.is_stale() => f64::NAN,
            Value::Number(number) if number.as_f64().is_finite() => number.as_f64(),
            Value::Histogram(_) | Value::Exponential(_) if takes_histograms => 0.0,
            _ => f64::NAN,
        };
        Self { time: point.time, value }
    }

    /// Whether the series is live after this sample.
    #[inline]
    pub(super) fn has_value(self) -> bool {
        !self.value.is_nan()
    }

    /// The sample's place in its series. A marker comes after a value of the same time.
    pub(super) fn order(self) -> (Timestamp, bool) {
        (self.time, !self.has_value())
    }
}
