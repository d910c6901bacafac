//! The name and labels of a series' fold, at each level of label shedding.
//!
//! At level `n` a fold has lost the first `n + 1` labels in `shed`. At the last level, which is the
//! length of `shed`, it has lost every label that it can. With `shed = ["container", "pod"]`, level
//! 0 loses `container`, level 1 also loses `pod`, and level 2 is one series for the whole tenant.

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::holder::DEVICE_LABELS;
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesView, Store};
use gpupipe_model::{Kind, Labels, Metric, Origin, Resource, Temporality};
use gpupipe_pipeline::shard::REPLICA_LABEL;
use gpupipe_wire::translate::{self, Options, ResourceAttributes};
use serde::{Deserialize, Serialize};

use super::config::Config;
use crate::value_type::{BOUND_LABEL, split_histogram_suffix};

/// The label that marks a series as a fold. OpenTelemetry's SDKs use the same label for overflow.
pub(super) const OVERFLOW_LABEL: &str = "otel_metric_overflow";
pub(super) const OVERFLOW_VALUE: &str = "true";

/// What one point of a metric holds: a number, or one of OTLP's distributions.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(super) enum Shape {
    Number,
    Histogram,
    Exponential,
    Summary,
}

impl Shape {
    pub(super) fn of(metric: &Metric) -> Self {
        match metric.kind {
            Kind::Prometheus(_) | Kind::Sum { .. } | Kind::Gauge => Self::Number,
            Kind::Histogram(_) => Self::Histogram,
            Kind::ExponentialHistogram(_) => Self::Exponential,
            Kind::Summary => Self::Summary,
        }
    }

    /// The text that stands for the shape in hashes. Snapshots store such hashes, so the text
    /// must not change.
    fn hash_input(self) -> &'static str {
        match self {
            Self::Number => "",
            Self::Histogram => "histogram",
            Self::Exponential => "exponential",
            Self::Summary => "summary",
        }
    }
}

/// The name by which a metric's folds are told apart, which is based on its name in Prometheus.
///
/// Series lose the labels that told them apart when they are folded. So two metrics that Prometheus
/// sees as one, such as `power_watts` and OTLP's `power` in `W`, must share their folds.
fn fold_name(metric: &Metric) -> String {
    let temporality = Temporality::CUMULATIVE;
    let kind = match metric.kind {
        Kind::Prometheus(_) => return metric.name.clone(),
        Kind::Sum { monotonic, .. } => Kind::Sum { temporality, monotonic },
        Kind::Histogram(_) | Kind::ExponentialHistogram(_) => Kind::Histogram(temporality),
        Kind::Summary | Kind::Gauge => metric.kind,
    };
    let resource_attributes = ResourceAttributes::Labels;
    let options = Options { suffixes: true, scope_labels: false, resource_attributes };
    let name = match translate::family(&Metric { kind, ..metric.clone() }, options) {
        Ok(family) => family.name,
        Err(_) => metric.name.clone(),
    };
    // Deltas and cumulative totals cannot be added to each other, so they get separate folds.
    if metric.kind.is_delta() { name + " delta" } else { name }
}

/// The key of the [`FoldSet`](super::folds::FoldSet) for a tenant's metric. It is equal for all
/// series of a classic histogram, and for an OTLP histogram or summary with the same name.
pub(super) fn fold_set_key(metric: &Metric, tenant: &str, fingerprints: Fingerprints) -> u64 {
    let name = fold_name(metric);
    match Shape::of(metric) {
        Shape::Number => match split_histogram_suffix(&name) {
            Some((family, _)) => fingerprints.of_words([tenant, family, "lines"]),
            None => fingerprints.of_words([tenant, &name]),
        },
        Shape::Histogram | Shape::Summary => fingerprints.of_words([tenant, &name, "lines"]),
        shape @ Shape::Exponential => fingerprints.of_words([tenant, &name, shape.hash_input()]),
    }
}

/// The labels of a fold. Each label stays where the input had it, on the resource or on the point.
pub(super) struct FoldLabels {
    pub resource: Labels,
    pub attrs: Labels,
}

impl FoldLabels {
    /// The labels of the fold that `series` belongs to at a shedding level.
    pub(super) fn at_level(series: &SeriesView<'_>, level: usize, config: &Config) -> Self {
        let name = &series.metric.name;
        let is_allocation = name == Field::Allocation.row().name;
        let is_never_shed = |key: &str| {
            config.keep.iter().any(|kept| kept == key)
                || config.tenant_label.as_deref() == Some(key)
                || key == "simulated"
                || (key == BOUND_LABEL && name.ends_with("_bucket"))
                || (is_allocation && DEVICE_LABELS.contains(&key))
        };
        let is_shed = |key: &str| {
            level >= config.last_level() || config.shed[..=level].iter().any(|shed| shed == key)
        };
        Self::select(series, config.replica_of(series), |key| is_never_shed(key) || !is_shed(key))
    }

    /// All labels of a series that an upstream budget has folded already.
    pub(super) fn unchanged(series: &SeriesView<'_>) -> Self {
        Self::select(series, None, |_| true)
    }

    /// The labels of `series` that `is_kept` accepts, with the overflow label and any `replica`.
    fn select(
        series: &SeriesView<'_>,
        replica: Option<&str>,
        is_kept: impl Fn(&str) -> bool,
    ) -> Self {
        let mut resource = Vec::new();
        let mut attrs = vec![(OVERFLOW_LABEL, OVERFLOW_VALUE)];
        if let Some(replica) = replica {
            attrs.push((REPLICA_LABEL, replica));
        }
        for label in series.labels() {
            let is_replaced =
                label.key == OVERFLOW_LABEL || (label.key == REPLICA_LABEL && replica.is_some());
            if is_replaced || !is_kept(label.key) {
                continue;
            }
            if series.attrs.get(label.key).is_some() {
                attrs.push((label.key, label.value));
            } else {
                resource.push((label.key, label.value));
            }
        }
        attrs.sort_unstable();
        Self { resource: Labels::from_pairs(resource), attrs: Labels::from_pairs(attrs) }
    }

    /// The resource's labels and the point's labels together, sorted.
    pub(super) fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut pairs: Vec<_> = self.resource.pairs().chain(self.attrs.pairs()).collect();
        pairs.sort_unstable();
        pairs.into_iter()
    }

    /// The hash that identifies the fold of `metric` with these labels. It is equal for folds that
    /// a Prometheus backend would see as one series.
    pub(super) fn key(&self, metric: &Metric, config: &Config, fingerprints: Fingerprints) -> u64 {
        let mut tenant = "";
        let mut translated = Vec::new();
        for (key, value) in self.pairs() {
            if config.tenant_label.as_deref() == Some(key) {
                tenant = value;
            }
            translated.push((translate::label_name(key), value));
        }
        translated.sort_unstable();
        let name = fold_name(metric);
        let heading = [name.as_str(), Shape::of(metric).hash_input(), tenant];
        let labels = translated.iter().flat_map(|(key, value)| [&**key, value]);
        fingerprints.of_words(heading.into_iter().chain(labels))
    }

    /// Adds the series of `metric` with these labels to the store, and returns its id.
    pub(super) fn intern(self, metric: Metric, store: &mut Store) -> SeriesId {
        let mut origin = Origin::default();
        if !self.resource.is_empty() {
            origin.resource = Some(Resource { attributes: self.resource, ..Resource::default() });
        }
        let origin = store.origins.intern(origin);
        let metric = store.describe(metric);
        let attrs = store.attrs.intern(self.attrs);
        store.series(SeriesKey { metric, origin, attrs })
    }
}
