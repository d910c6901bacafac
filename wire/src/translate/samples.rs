//! Breaks a point into the float samples that Prometheus stores for it.
use std::fmt::Write as _;

use gpupipe_model::{Point, STALE_NAN, Value};

use super::options::LabelStyle;

/// One of the samples that a point becomes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// The only sample of a point that is a single number.
    Whole,
    /// A histogram's cumulative bucket with this upper bound.
    Bucket(f64),
    /// A summary's quantile of this rank.
    Quantile(f64),
    /// The `_sum` of a histogram or summary.
    Sum,
    /// The `_count` of a histogram or summary.
    Count,
}

impl Part {
    /// The suffix that this sample adds to its family's name.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Whole | Self::Quantile(_) => "",
            Self::Bucket(_) => "_bucket",
            Self::Sum => "_sum",
            Self::Count => "_count",
        }
    }

    /// For a bucket or quantile, returns `le` or `quantile` and sets `value` to that label's value.
    pub fn bound(self, value: &mut String) -> Option<&'static str> {
        let (style, bound) = match self {
            Self::Bucket(bound) => (LabelStyle::Histogram, bound),
            Self::Quantile(rank) => (LabelStyle::Summary, rank),
            _ => return None,
        };
        value.clear();
        match bound {
            f64::INFINITY => value.push_str("+Inf"),
            f64::NEG_INFINITY => value.push_str("-Inf"),
            _ => write!(value, "{bound}").ok()?,
        }
        style.bound_label()
    }
}

/// Visits the samples of a point. If the point is a stale marker, so is each sample.
#[inline]
pub fn samples(point: &Point<'_>, style: LabelStyle, mut visit: impl FnMut(Part, f64)) {
    let stale = point.is_stale();
    let mut visit =
        |part, value| visit(part, if stale { f64::from_bits(STALE_NAN) } else { value });
    let (sum, count) = match (point.value, style) {
        (Value::Number(number), _) => return visit(Part::Whole, number.as_f64()),
        (Value::Histogram(histogram), _) => {
            let mut total = 0u64;
            for (&bound, &count) in histogram.bounds.iter().zip(histogram.counts) {
                total = total.saturating_add(count);
                if bound != f64::INFINITY {
                    visit(Part::Bucket(bound), total as f64);
                }
            }
            visit(Part::Bucket(f64::INFINITY), histogram.stats.count as f64);
            (histogram.stats.sum, histogram.stats.count)
        }
        (Value::Summary(summary), _) => {
            for &[rank, value] in summary.quantiles {
                visit(Part::Quantile(rank), value);
            }
            (Some(summary.sum), summary.count)
        }
        (Value::None, LabelStyle::Verbatim | LabelStyle::Number) => return visit(Part::Whole, 0.0),
        (Value::None, LabelStyle::Histogram) => {
            visit(Part::Bucket(f64::INFINITY), 0.0);
            (Some(0.0), 0)
        }
        (Value::None, LabelStyle::Summary) => (Some(0.0), 0),
        (Value::Exponential(_), _) => return,
    };
    if let Some(sum) = sum {
        visit(Part::Sum, sum);
    }
    visit(Part::Count, count as f64);
}
