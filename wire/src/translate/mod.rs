//! What a point looks like to Prometheus, for both exporters that speak its protocols.
//!
//! OTLP follows the OpenTelemetry compatibility specification. What came in as Prometheus samples
//! keeps its names.

mod labels;
mod names;

use std::fmt::Write as _;

use gpupipe_model::cumulative::Refusal;
use gpupipe_model::{
    FamilyType, Kind, Metric, PROMETHEUS_TYPE_KEY, Point, STALE_NAN, Temporality, Value,
};
pub(crate) use labels::{SERVICE_INSTANCE, SERVICE_NAME, TargetKey, escaped};
pub use labels::{labels, target_info};
pub use names::{label_name, metric_name};
pub(crate) use names::{ucum, unit_word};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Rejections;

/// The metric that carries a resource's attributes under [`ResourceAttributes::TargetInfo`].
pub const TARGET_INFO: &str = "target_info";

/// Where resource attributes go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum ResourceAttributes {
    /// On every series, which never merges two of them.
    #[default]
    Labels,
    /// On one `target_info` series for each `job` and `instance`.
    TargetInfo,
}

/// The choices that the specification leaves open.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Add the unit and `_total` to names.
    pub suffixes: bool,
    /// Add the `otel_scope_*` labels.
    pub scope_labels: bool,
    /// Where resource attributes go.
    pub resource_attributes: ResourceAttributes,
}

impl Options {
    /// Whether resources get a `target_info` series.
    pub fn target_info(self) -> bool {
        self.resource_attributes == ResourceAttributes::TargetInfo
    }
}

/// All that a series' labels need to know of its metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LabelStyle {
    /// Prometheus samples, whose label names stay.
    Verbatim,
    /// An OTLP gauge or sum.
    Number,
    /// An OTLP histogram, whose buckets need `le`.
    Histogram,
    /// An OTLP summary, which needs `quantile`.
    Summary,
}

impl LabelStyle {
    /// The label that tells a point's parts apart.
    pub(crate) fn bound_label(self) -> Option<&'static str> {
        match self {
            Self::Histogram => Some("le"),
            Self::Summary => Some("quantile"),
            Self::Verbatim | Self::Number => None,
        }
    }
}

/// Why a point has no Prometheus form.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Unsupported {
    Temporality,
    Delta(Refusal),
    ExponentialHistogram,
    /// A histogram that cannot be a native one, and what is wrong with it.
    Native(&'static str),
    Nameless,
    NoValue,
}

impl From<Refusal> for Unsupported {
    fn from(refusal: Refusal) -> Self {
        Self::Delta(refusal)
    }
}

impl Unsupported {
    /// Counts one point of `metric`.
    pub fn count(self, metric: &Metric, rejections: &mut Rejections) {
        let (reason, advice) = match self {
            Self::Temporality => ("delta", "is neither cumulative nor delta"),
            Self::Delta(refusal) => (refusal.reason(), refusal.cause()),
            Self::ExponentialHistogram => (
                "unsupported",
                "is an exponential histogram; export OTLP, or remote write with `native_histograms`",
            ),
            Self::Native(fault) => ("unsupported", fault),
            Self::Nameless => ("no_name", "has no letter or digit in its name"),
            Self::NoValue => ("no_value", "has a point with no value"),
        };
        rejections.add(reason, 1, format_args!("the metric {:?} {advice}", metric.name));
    }
}

/// A metric under its Prometheus name.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Family {
    pub name: String,
    pub kind: FamilyType,
    pub style: LabelStyle,
}

/// The Prometheus name and type of `metric`, as samples. Deltas must be accumulated to fit it.
pub fn family(metric: &Metric, options: Options) -> Result<Family, Unsupported> {
    let (kind, style) = match metric.kind {
        Kind::Prometheus(kind) => {
            return Ok(Family { name: metric.name.clone(), kind, style: LabelStyle::Verbatim });
        }
        Kind::Gauge | Kind::Sum { monotonic: false, .. } => (FamilyType::Gauge, LabelStyle::Number),
        Kind::Sum { .. } => (FamilyType::Counter, LabelStyle::Number),
        Kind::Histogram(_) => (FamilyType::Histogram, LabelStyle::Histogram),
        Kind::Summary => (FamilyType::Summary, LabelStyle::Summary),
        Kind::ExponentialHistogram(_) => return Err(Unsupported::ExponentialHistogram),
    };
    Ok(Family { name: otlp_name(metric, options)?, kind, style })
}

/// The same for a histogram that goes out as a native one.
pub(crate) fn native_family(metric: &Metric, options: Options) -> Result<Family, Unsupported> {
    let (name, style) = if metric.is_native() && !metric.name.is_empty() && !metric.kind.is_delta()
    {
        (metric.name.clone(), LabelStyle::Verbatim)
    } else {
        (otlp_name(metric, options)?, LabelStyle::Number)
    };
    Ok(Family { name, kind: FamilyType::Histogram, style })
}

fn otlp_name(metric: &Metric, options: Options) -> Result<String, Unsupported> {
    if !matches!(
        metric.kind.temporality(),
        None | Some(Temporality::CUMULATIVE | Temporality::DELTA)
    ) {
        Err(Unsupported::Temporality)
    } else if !metric.name.contains(|c: char| c.is_ascii_alphanumeric()) {
        Err(Unsupported::Nameless)
    } else if options.suffixes && metric.metadata.get(PROMETHEUS_TYPE_KEY).is_none() {
        Ok(names::with_suffixes(metric))
    } else {
        // A metric that has crossed an OTLP hop from a Prometheus source already has its suffixes.
        Ok(metric_name(&metric.name))
    }
}

/// Refuses a point that has neither a value nor the flag that says so.
#[inline]
pub fn check(point: &Point<'_>) -> Result<(), Unsupported> {
    match point.value {
        Value::None if !point.is_stale() => Err(Unsupported::NoValue),
        _ => Ok(()),
    }
}

/// One of the samples that a point becomes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Part {
    Whole,
    Bucket(f64),
    Quantile(f64),
    Sum,
    Counter,
}

impl Part {
    /// What it adds to the family's name.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Whole | Self::Quantile(_) => "",
            Self::Bucket(_) => "_bucket",
            Self::Sum => "_sum",
            Self::Counter => "_count",
        }
    }

    /// If it adds a label: returns the name, and puts the value in `value`.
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

/// Visits the samples of a point. If it is a stale marker, so is each of them.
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
            summary.quantiles.iter().for_each(|&[rank, value]| visit(Part::Quantile(rank), value));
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
    visit(Part::Counter, count as f64);
}
