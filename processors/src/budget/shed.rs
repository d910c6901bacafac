//! What is left of a series' labels at each level of folding.
//!
//! At level `n` it has lost the first `n + 1` of `shed`. At the last, which is the number of those,
//! it has lost all that it can.

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::holder::DEVICE_LABELS;
use gpupipe_model::fingerprint::Fingerprints;
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesView, Store};
use gpupipe_model::{Kind, Labels, Metric, Origin, Resource, Temporality};
use gpupipe_pipeline::shard::REPLICA_LABEL;
use gpupipe_wire::translate::{self, Options, ResourceAttributes};

use super::Config;
use crate::nature::{BOUND_LABEL, histogram_line};

/// The label that every folded series has.
pub(super) const OVERFLOW: (&str, &str) = ("otel_metric_overflow", "true");

/// The labels of a folded series. Each stays with the resource or the point, where it was.
pub(super) struct Remains {
    pub resource: Labels,
    pub attrs: Labels,
}

/// A metric as Prometheus sees it. Series lose what told them apart when they are folded, so
/// metrics that look the same there must share their folds.
pub(super) struct Name {
    text: String,
    /// Empty for a number. Otherwise the kind of OTLP histogram or summary.
    pub form: &'static str,
}

impl Name {
    pub(super) fn of(metric: &Metric) -> Self {
        let temporality = Temporality::CUMULATIVE;
        let (kind, form) = match metric.kind {
            Kind::Prometheus(_) => return Self { text: metric.name.clone(), form: "" },
            Kind::Sum { monotonic, .. } => (Kind::Sum { temporality, monotonic }, ""),
            Kind::Histogram(_) => (Kind::Histogram(temporality), "histogram"),
            Kind::ExponentialHistogram(_) => (Kind::Histogram(temporality), "exponential"),
            Kind::Summary => (Kind::Summary, "summary"),
            Kind::Gauge => (Kind::Gauge, ""),
        };
        let resource_attributes = ResourceAttributes::Labels;
        let options = Options { suffixes: true, scope_labels: false, resource_attributes };
        let family = translate::family(&Metric { kind, ..metric.clone() }, options);
        let text = family.map_or_else(|_| metric.name.clone(), |own| own.name);
        // Deltas and totals cannot be added to each other, so they fold apart.
        Self { text: if metric.kind.is_delta() { text + " delta" } else { text }, form }
    }

    /// Equal for the lines of a classic histogram, and for an OTLP one that has the same lines.
    pub(super) fn tier_key(&self, tenant: &str, fingerprints: Fingerprints) -> u64 {
        match (self.form, histogram_line(&self.text)) {
            ("", None) => fingerprints.of_words([tenant, &self.text]),
            ("", Some((family, _))) => fingerprints.of_words([tenant, family, "lines"]),
            ("exponential", _) => fingerprints.of_words([tenant, &self.text, self.form]),
            _ => fingerprints.of_words([tenant, &self.text, "lines"]),
        }
    }
}

impl Config {
    pub(super) fn last_level(&self) -> usize {
        self.shed.len()
    }

    /// `level` is `None` for a series that loses nothing.
    pub(super) fn remains(&self, series: &SeriesView<'_>, level: Option<usize>) -> Remains {
        let name = &series.metric.name;
        let is_allocation = name == Field::Allocation.row().name;
        let stays = |key: &str| {
            let is_listed = |list: &[String]| list.iter().any(|own| own == key);
            is_listed(&self.keep)
                || self.tenant_label.as_deref() == Some(key)
                || key == "simulated"
                || key == BOUND_LABEL && name.ends_with("_bucket")
                || is_allocation && DEVICE_LABELS.contains(&key)
                || level.is_none_or(|level| {
                    self.shed.get(..=level).is_some_and(|lost| !is_listed(lost))
                })
        };
        let replica = self.replica_of(series).filter(|_| level.is_some());
        let is_set = |key: &str| key == OVERFLOW.0 || key == REPLICA_LABEL && replica.is_some();
        let kept = series.labels().filter(|label| !is_set(label.key) && stays(label.key));
        let (mut attrs, resource): (Vec<_>, Vec<_>) = kept
            .map(|label| (label.key, label.value))
            .partition(|(key, _)| series.attrs.get(key).is_some());
        attrs.push(OVERFLOW);
        attrs.extend(replica.map(|name| (REPLICA_LABEL, name)));
        attrs.sort_unstable();
        Remains { resource: Labels::from_pairs(resource), attrs: Labels::from_pairs(attrs) }
    }
}

impl Remains {
    pub(super) fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut pairs: Vec<_> = self.resource.pairs().chain(self.attrs.pairs()).collect();
        pairs.sort_unstable();
        pairs.into_iter()
    }

    /// Equal for what is one series to a backend.
    pub(super) fn key(&self, metric: &Metric, config: &Config, fingerprints: Fingerprints) -> u64 {
        let Name { text, form } = Name::of(metric);
        let mut labels: Vec<_> =
            self.pairs().map(|(key, value)| (translate::label_name(key), value)).collect();
        labels.sort_unstable();
        let labels = labels.iter().flat_map(|(key, value)| [&**key, value]);
        let tenant = self.pairs().find(|(key, _)| config.tenant_label.as_deref() == Some(key));
        fingerprints
            .of_words([&*text, form, tenant.unwrap_or_default().1].into_iter().chain(labels))
    }

    pub(super) fn intern(self, metric: Metric, store: &mut Store) -> SeriesId {
        let Self { resource: attributes, attrs } = self;
        let resource =
            (!attributes.is_empty()).then(|| Resource { attributes, ..Resource::default() });
        let origin = store.origins.intern(Origin { resource, ..Origin::default() });
        let key =
            SeriesKey { metric: store.describe(metric), origin, attrs: store.attrs.intern(attrs) };
        store.series(key)
    }
}
