//! The value of a running total: a number or a histogram.

use serde::{Deserialize, Serialize};

use crate::histogram::HistogramAccumulator;
use crate::{Number, Value};

/// The sum of the deltas of one series.
#[derive(Deserialize, Serialize)]
pub(super) enum TotalValue {
    Number(Number),
    Histogram(Box<HistogramAccumulator>),
}

impl TotalValue {
    /// A total that begins with the delta `first`.
    pub(super) fn of(first: Value<'_>) -> Self {
        match first {
            Value::Histogram(histogram) => Self::Histogram(Box::new(histogram.into())),
            Value::Exponential(histogram) => Self::Histogram(Box::new(histogram.into())),
            Value::Number(number) => Self::Number(number),
            Value::None | Value::Summary(_) => Self::Number(Number::Int(0)),
        }
    }

    /// Adds a delta. Returns false, and changes nothing, if the delta is of another kind or has
    /// another bucket layout.
    pub(super) fn add(&mut self, delta: Value<'_>) -> bool {
        match (self, delta) {
            (Self::Number(total), Value::Number(delta)) => {
                *total = add_numbers(*total, delta);
                true
            }
            (Self::Number(_), _) => false,
            (Self::Histogram(total), _) => total.add_delta(delta),
        }
    }

    /// The total, as the value of a point.
    pub(super) fn value(&self) -> Value<'_> {
        match self {
            Self::Number(number) => Value::Number(*number),
            Self::Histogram(histogram) => histogram.value(),
        }
    }

    /// The most bytes that the total can take on the heap, whatever is added.
    pub(super) fn max_heap_bytes(&self) -> usize {
        match self {
            Self::Number(_) => 0,
            Self::Histogram(total) => size_of::<HistogramAccumulator>() + total.max_heap_bytes(),
        }
    }
}

/// Adds two numbers. Integers stay exact until they overflow, and doubles stay finite.
fn add_numbers(a: Number, b: Number) -> Number {
    if let (Number::Int(a), Number::Int(b)) = (a, b)
        && let Some(sum) = a.checked_add(b)
    {
        return Number::Int(sum);
    }
    Number::Double((a.as_f64() + b.as_f64()).clamp(f64::MIN, f64::MAX))
}
