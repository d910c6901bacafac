//! What a rule makes of one series: the group or groups that it belongs to.

use gpupipe_model::store::SeriesView;
use gpupipe_model::{FamilyType, Kind, Labels, Metric, PROMETHEUS_TYPE_KEY, Temporality};

use super::config::Rule;
use super::output::{Material, Output};
use crate::nature::{BOUND_LABEL, Nature, histogram_line};

/// How the input came, which is how the results go out. The numbers are in checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, prost::Enumeration)]
#[repr(i32)]
pub(super) enum Form {
    Prometheus = 0,
    Number = 1,
    Histogram = 2,
    Exponential = 3,
}

/// A group, as it is known before it exists.
pub(super) struct Target {
    /// Its rule's position.
    pub rule: usize,
    pub material: Material,
    pub form: Form,
    pub unit: String,
    pub labels: Labels,
    /// Of the rule's outputs of that material, in order.
    pub names: Vec<String>,
}

impl Rule {
    pub(super) fn outputs_of(&self, material: Material) -> impl Iterator<Item = Output> {
        self.outputs.iter().copied().filter(move |output| output.material() == material)
    }

    /// The groups of `series` under this rule, which is at `position`. `None` if the rule doesn't
    /// match it, and empty if it does but no output applies.
    pub(super) fn targets(&self, position: usize, series: &SeriesView<'_>) -> Option<Vec<Target>> {
        let (metric, is_named) = (series.metric, self.selector.matches(series));
        let wants = |material| self.outputs_of(material).next().is_some();
        // A classic histogram is also matched by its family's name, for that output alone.
        let line = histogram_line(&metric.name).filter(|(family, _)| {
            wants(Material::Buckets)
                && (is_named || self.selector.matches_as(family, series))
                && Nature::of(metric) == Nature::HistogramLine
        });
        if !is_named && line.is_none() {
            return None;
        }
        let nature = Nature::of(metric);
        let is_number = is_named && nature.is_number();
        let may_fall =
            metric.kind.is_delta() && matches!(metric.kind, Kind::Sum { monotonic: false, .. });
        let applies = |&material: &Material| match material {
            Material::Values => is_number && !metric.kind.is_delta(),
            Material::Rises => {
                is_number && !may_fall && (nature.rises() || nature == Nature::Unknown)
            }
            Material::Buckets => nature == Nature::Histogram || line.is_some(),
        };
        let form = match metric.kind {
            Kind::Prometheus(_) => Form::Prometheus,
            Kind::Histogram(_) => Form::Histogram,
            Kind::ExponentialHistogram(_) => Form::Exponential,
            _ => Form::Number,
        };
        let target = |material| {
            let line = line.filter(|_| material == Material::Buckets);
            let (stem, suffix) = line.unwrap_or((&metric.name, ""));
            let labels = series.labels().map(|label| (label.key, label.value));
            let pairs = self.group(labels, line.map(|_| BOUND_LABEL));
            let name = |output| self.output_name(stem, output) + suffix;
            let names = self.outputs_of(material).map(name).collect();
            let (unit, labels) = (metric.unit.clone(), Labels::from_pairs(pairs));
            Target { rule: position, material, form, unit, labels, names }
        };
        Some(
            Material::ALL
                .into_iter()
                .filter(|&own| wants(own))
                .filter(applies)
                .map(target)
                .collect(),
        )
    }
}

impl Target {
    /// The metric of one of its outputs.
    pub(super) fn metric(&self, name: &str, output: Output) -> Metric {
        let temporality = Temporality::CUMULATIVE;
        let has_unit = !matches!(output, Output::Counter | Output::Samples | Output::Rate);
        let unit = if has_unit { self.unit.clone() } else { String::new() };
        let (family, kind) = match (output, self.form) {
            (Output::Total, _) => (FamilyType::Counter, Kind::Sum { temporality, monotonic: true }),
            (Output::Histogram, Form::Exponential) => {
                (FamilyType::Histogram, Kind::ExponentialHistogram(temporality))
            }
            (Output::Histogram, _) => (FamilyType::Histogram, Kind::Histogram(temporality)),
            _ => (FamilyType::Gauge, Kind::Gauge),
        };
        if self.form == Form::Prometheus {
            return Metric { unit, ..Metric::prometheus(name, family) };
        }
        // The name is final: a Prometheus exporter escapes it, and adds no suffix.
        let metadata = Labels::from_pairs([(PROMETHEUS_TYPE_KEY, family.word())]);
        Metric { name: name.into(), kind, unit, metadata, ..Metric::default() }
    }
}
