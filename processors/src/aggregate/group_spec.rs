//! Works out which groups a rule puts a series in, and describes those groups' output metrics.

use gpupipe_model::store::SeriesView;
use gpupipe_model::{FamilyType, Kind, Labels, Metric, PROMETHEUS_TYPE_KEY, Temporality};
use serde::{Deserialize, Serialize};

use super::output::{InputKind, Output};
use super::rule::Rule;
use crate::value_type::{BOUND_LABEL, ValueType, split_histogram_suffix};

/// Whether a group's input is Prometheus series, OTLP numbers or one of OTLP's histograms. The
/// group's results have the same form. Checkpoints of version 1 store the variants' numbers.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, prost::Enumeration)]
#[repr(i32)]
pub(super) enum Format {
    Prometheus = 0,
    OtlpNumber = 1,
    OtlpHistogram = 2,
    OtlpExponential = 3,
}

impl Format {
    fn of(kind: Kind) -> Self {
        match kind {
            Kind::Prometheus(_) => Self::Prometheus,
            Kind::Histogram(_) => Self::OtlpHistogram,
            Kind::ExponentialHistogram(_) => Self::OtlpExponential,
            _ => Self::OtlpNumber,
        }
    }
}

/// Everything that is needed to find a group, or to create it.
pub(super) struct GroupSpec {
    /// The index of the group's rule in the config.
    pub rule: usize,
    pub input_kind: InputKind,
    pub format: Format,
    pub unit: String,
    pub labels: Labels,
    /// The metric names of the rule's outputs for `input_kind`, in the config's order.
    pub names: Vec<String>,
}

impl GroupSpec {
    /// The groups that `rule` puts `series` in. `None` if the rule does not match the series, and
    /// an empty list if it matches but none of its outputs applies to the series' metric type.
    pub(super) fn for_series(
        series: &SeriesView<'_>,
        rule: &Rule,
        rule_index: usize,
    ) -> Option<Vec<Self>> {
        let metric = series.metric;
        let matches_by_name = rule.selector.matches(series);
        let has_outputs = |input_kind| rule.outputs_of(input_kind).next().is_some();
        // For the `histogram` output alone, a classic histogram is also matched by its family's
        // name: `match = "latency"` takes `latency_bucket`, `latency_sum` and `latency_count`.
        let classic_histogram = split_histogram_suffix(&metric.name).filter(|(family, _)| {
            has_outputs(InputKind::Buckets)
                && (matches_by_name || rule.selector.matches_as(family, series))
                && ValueType::of(metric) == ValueType::HistogramPart
        });
        if !matches_by_name && classic_histogram.is_none() {
            return None;
        }

        let metric_type = ValueType::of(metric);
        let is_number = matches_by_name && metric_type.is_number();
        let is_delta = metric.kind.is_delta();
        let may_decrease = is_delta && matches!(metric.kind, Kind::Sum { monotonic: false, .. });
        let may_be_counter = metric_type.sums_increases() || metric_type == ValueType::Unknown;
        let mut specs = Vec::new();
        for input_kind in InputKind::ALL {
            let applies = match input_kind {
                InputKind::Values => is_number && !is_delta,
                InputKind::Increases => is_number && may_be_counter && !may_decrease,
                InputKind::Buckets => {
                    metric_type == ValueType::Histogram || classic_histogram.is_some()
                }
            };
            if !applies || !has_outputs(input_kind) {
                continue;
            }
            let classic_histogram = classic_histogram.filter(|_| input_kind == InputKind::Buckets);
            let (stem, suffix) = classic_histogram.unwrap_or((&metric.name, ""));
            let bound_label = classic_histogram.map(|_| BOUND_LABEL);
            let labels = series.labels().map(|label| (label.key, label.value));
            let name = |output| rule.output_name(stem, output) + suffix;
            specs.push(Self {
                rule: rule_index,
                input_kind,
                format: Format::of(metric.kind),
                unit: metric.unit.clone(),
                labels: Labels::from_pairs(rule.group_labels(labels, bound_label)),
                names: rule.outputs_of(input_kind).map(name).collect(),
            });
        }
        Some(specs)
    }

    /// The name, type and unit of the metric that carries one of the group's outputs.
    pub(super) fn output_metric(&self, name: &str, output: Output) -> Metric {
        let temporality = Temporality::CUMULATIVE;
        let has_unit = !matches!(output, Output::Count | Output::Samples | Output::Rate);
        let unit = if has_unit { self.unit.clone() } else { String::new() };
        let (family, kind) = match (output, self.format) {
            (Output::Total, _) => (FamilyType::Counter, Kind::Sum { temporality, monotonic: true }),
            (Output::Histogram, Format::OtlpExponential) => {
                (FamilyType::Histogram, Kind::ExponentialHistogram(temporality))
            }
            (Output::Histogram, _) => (FamilyType::Histogram, Kind::Histogram(temporality)),
            _ => (FamilyType::Gauge, Kind::Gauge),
        };
        if self.format == Format::Prometheus {
            return Metric { unit, ..Metric::prometheus(name, family) };
        }
        // Giving the Prometheus type marks the name as final: a Prometheus exporter escapes such a
        // name, but adds no suffix for the unit or the type.
        let metadata = Labels::from_pairs([(PROMETHEUS_TYPE_KEY, family.word())]);
        Metric { name: name.into(), kind, unit, metadata, ..Metric::default() }
    }
}
