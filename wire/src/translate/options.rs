//! The settings of the translation to Prometheus's form.
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where the attributes of an OTLP resource go in Prometheus's form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum ResourceAttributes {
    /// As labels on every series. Series from different resources always stay apart.
    #[default]
    Labels,
    /// As labels on one `target_info` series for each `job` and `instance`.
    TargetInfo,
}

/// The choices that the OpenTelemetry compatibility specification leaves open.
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

/// How a metric's labels are translated. Metrics with the same style can share translated label
/// sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LabelStyle {
    /// Prometheus samples, whose labels are kept as they are.
    Verbatim,
    /// An OTLP gauge or sum.
    Number,
    /// An OTLP histogram, whose buckets need `le`.
    Histogram,
    /// An OTLP summary, which needs `quantile`.
    Summary,
}

impl LabelStyle {
    /// The label that tells a point's buckets or quantiles apart: `le` or `quantile`.
    pub(crate) fn bound_label(self) -> Option<&'static str> {
        match self {
            Self::Histogram => Some("le"),
            Self::Summary => Some("quantile"),
            Self::Verbatim | Self::Number => None,
        }
    }
}
