//! Translates points to Prometheus's names, labels and samples, for the `remote_write` and
//! `prometheus` exporters.
//!
//! OTLP metrics follow the OpenTelemetry compatibility specification. Metrics that were received as
//! Prometheus samples keep their names.

mod labels;
mod names;
mod options;
mod samples;

use gpupipe_model::cumulative::Refusal;
use gpupipe_model::{FamilyType, Kind, Metric, PROMETHEUS_TYPE_KEY, Point, Temporality, Value};
pub(crate) use labels::{SERVICE_INSTANCE, SERVICE_NAME, TargetKey, escaped};
pub use labels::{labels, target_info};
pub use names::{label_name, metric_name};
pub(crate) use names::{ucum, unit_word};
pub use options::{LabelStyle, Options, ResourceAttributes};
pub use samples::{Part, samples};

use crate::Rejections;

/// The metric that carries a resource's attributes under [`ResourceAttributes::TargetInfo`].
pub const TARGET_INFO: &str = "target_info";

/// Why a point has no Prometheus form.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unsupported {
    /// The metric is neither cumulative nor delta.
    Temporality,
    /// A delta point cannot be added to its series' total.
    Delta(Refusal),
    /// The point is an exponential histogram, and native histograms are not being written.
    ExponentialHistogram,
    /// A histogram cannot be written as a native histogram, for this reason.
    Native(&'static str),
    /// The metric's name has no letter or digit.
    Nameless,
    /// The point has no value, and is not a stale marker.
    NoValue,
}

impl From<Refusal> for Unsupported {
    fn from(refusal: Refusal) -> Self {
        Self::Delta(refusal)
    }
}

impl Unsupported {
    /// Counts one point of `metric` as rejected for this reason.
    pub fn count(self, metric: &Metric, rejections: &mut Rejections) {
        let (reason, advice) = match self {
            Self::Temporality => ("delta", "is neither cumulative nor delta"),
            Self::Delta(refusal) => (refusal.reason(), refusal.cause()),
            Self::ExponentialHistogram => (
                "unsupported",
                "is an exponential histogram; export OTLP, or remote write with `native_histograms`",
            ),
            Self::Native(cause) => ("unsupported", cause),
            Self::Nameless => ("no_name", "has no letter or digit in its name"),
            Self::NoValue => ("no_value", "has a point with no value"),
        };
        rejections.add(reason, 1, format_args!("the metric {:?} {advice}", metric.name));
    }
}

/// A metric's Prometheus name and type.
#[derive(Debug)]
pub struct Family {
    /// The family's name, without a suffix such as `_bucket`.
    pub name: String,
    /// The family's type.
    pub kind: FamilyType,
    /// How the labels of the family's series are translated.
    pub style: LabelStyle,
}

/// The Prometheus name and type of `metric`, when it is written as float samples. The caller must
/// convert deltas to cumulative values.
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

/// Like [`family`], for a histogram that is written as a native histogram.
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
    let temporality = metric.kind.temporality();
    if !matches!(temporality, None | Some(Temporality::CUMULATIVE | Temporality::DELTA)) {
        return Err(Unsupported::Temporality);
    }
    if !metric.name.contains(|c: char| c.is_ascii_alphanumeric()) {
        return Err(Unsupported::Nameless);
    }
    // A metric that came from a Prometheus source over OTLP already has its suffixes.
    if options.suffixes && metric.metadata.get(PROMETHEUS_TYPE_KEY).is_none() {
        return Ok(names::with_suffixes(metric));
    }
    Ok(metric_name(&metric.name))
}

/// Rejects a point that has no value and is not a stale marker.
#[inline]
pub fn check(point: &Point<'_>) -> Result<(), Unsupported> {
    match point.value {
        Value::None if !point.is_stale() => Err(Unsupported::NoValue),
        _ => Ok(()),
    }
}
