//! Overwrites the tenant label of a sender's series with the tenant of the sender's credential.
//!
//! - The tenant label is set on the point, and also on the OTLP resource if there is one, since
//!   `target_info` has only the resource's labels.
//! - Any other spelling that a later step would read as the tenant label is overwritten too.
//! - An overwritten value is kept under `sent_<key>`, so that series which differed only in that
//!   value stay apart. Prometheus's prefix `exported_` would not do, because `gpu_normalize` trusts
//!   labels with that prefix.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use gpupipe_gpu::holder::DEVICE_LABELS;
use gpupipe_model::store::{AttrsId, OriginId, SeriesId, SeriesKey, SeriesMap, Store};
use gpupipe_model::{Attribute, Batch, Labels};
use gpupipe_net::http::Tenant;
use gpupipe_pipeline::config::ConfigError;
use gpupipe_wire::cache::Cache;
use gpupipe_wire::translate::label_name;

const SENT: &str = "sent_";
const EXPORTED: &str = "exported_";
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// Groups of label names that `gpu_normalize` or `gpu_dialect` turns into one another.
const SYNONYMS: [&[&str]; 4] = [
    &["namespace", "pod_namespace", "k8s_namespace_name"],
    &["pod", "pod_name", "k8s_pod_name"],
    &["container", "container_name", "k8s_container_name"],
    &["hpc_job", "job_id"],
];

/// Returns a label's name as the strictest OTLP-to-Prometheus translation writes it, with each run
/// of underscores collapsed into one.
fn flattened(key: &str) -> String {
    let mut name: Vec<char> = label_name(key).chars().collect();
    name.dedup_by(|a, b| *a == '_' && *b == '_');
    name.into_iter().collect()
}

/// The name of the tenant label, and the other names that would be read as that label.
pub(crate) struct TenantLabel {
    /// The name as configured.
    key: String,
    /// The name after [`flattened`].
    flat: String,
    synonyms: &'static [&'static str],
}

impl TenantLabel {
    /// Refuses a label whose value a sender could set indirectly, through other labels.
    pub(super) fn new(key: String) -> Result<Self, ConfigError> {
        let flat = flattened(&key);
        // These labels cannot hold the tenant, because the translation to Prometheus's names or
        // `gpu_normalize` derives them from other labels, or renames them.
        let is_derived = ["", "job", "instance", "le", "quantile"].contains(&flat.as_str())
            || DEVICE_LABELS.contains(&flat.as_str()) && flat != "node"
            || ["_", EXPORTED, "otel_"].iter().any(|prefix| flat.starts_with(prefix));
        if is_derived {
            let cause = "this label has a meaning of its own, so a sender could get round it";
            return Err(ConfigError::new("tenant_label", cause, "use one such as \"tenant\""));
        }
        let synonyms = SYNONYMS.into_iter().find(|names| names.contains(&flat.as_str()));
        Ok(Self { key, flat, synonyms: synonyms.unwrap_or_default() })
    }

    /// Returns `labels` with every spelling of the tenant label set to `tenant`.
    fn force(&self, labels: &Labels, tenant: &str) -> Labels {
        let mut out = Vec::with_capacity(labels.len() + 1);
        let mut added = HashSet::new();
        let mut forced = HashSet::new();
        for label in labels.as_received() {
            let flat = flattened(label.key);
            let bare = flat.trim_start_matches(EXPORTED);
            if bare != self.flat && !self.synonyms.contains(&bare) {
                out.push(label.into());
                continue;
            }
            if label.value.is_empty() {
                continue;
            }
            // Of the names that translate to the same Prometheus name, such as `a.b` and `a_b`,
            // keep only one. The translation would otherwise join their values into one.
            if flat != self.flat && forced.insert(flat) {
                out.push(Attribute::text(label.key, tenant));
            }
            if label.value != tenant {
                let mut key = format!("{SENT}{}", label.key);
                while labels.get(&key).is_some() || !added.insert(key.clone()) {
                    key.insert_str(0, SENT);
                }
                out.push(Attribute::text(key, label.value));
            }
        }
        out.push(Attribute::text(&self.key, tenant));
        out.into_iter().collect()
    }
}

/// Maps the series that senders write to the same series with the tenant label enforced. Each
/// receiver has one binder, whose caches are keyed by the tenant's number.
pub(super) struct TenantBinder {
    label: TenantLabel,
    /// For each series as sent: the tenant that sent it last, and that tenant's series.
    series: SeriesMap<(u32, SeriesId)>,
    attrs: Cache<(u32, AttrsId), Option<AttrsId>>,
    origins: Cache<(u32, OriginId), Option<OriginId>>,
    last_sweep: Instant,
}

impl TenantBinder {
    pub(super) fn new(label: TenantLabel) -> Self {
        Self {
            label,
            series: SeriesMap::default(),
            attrs: Cache::default(),
            origins: Cache::default(),
            last_sweep: Instant::now(),
        }
    }

    /// Moves every point of `batch` to the series that has `tenant` in its tenant label.
    pub(super) fn bind(&mut self, tenant: &Tenant, batch: &mut Batch, store: &mut Store) {
        if self.last_sweep.elapsed() > SWEEP_INTERVAL {
            self.attrs.sweep();
            self.origins.sweep();
            self.last_sweep = Instant::now();
        }
        batch.retain_map(|point| match self.series.get(point.series) {
            Some((number, bound)) if number == tenant.number && store.renew(bound) => Some(bound),
            _ => Some(self.plan(tenant, point.series, store)),
        });
    }

    /// Interns the tenant's version of `series`, and caches the mapping.
    #[cold]
    fn plan(&mut self, tenant: &Tenant, series: SeriesId, store: &mut Store) -> SeriesId {
        let key = store.key(series);
        let cached = self.attrs.get((tenant.number, key.attrs), store, || (None, 0));
        let attrs = cached.filter(|&id| store.attrs.contains(id)).unwrap_or_else(|| {
            store.attrs.intern(self.label.force(&store.attrs[key.attrs], &tenant.name))
        });
        *cached = Some(attrs);

        let cached = self.origins.get((tenant.number, key.origin), store, || (None, 0));
        let origin = cached.filter(|&id| store.origins.contains(id)).unwrap_or_else(|| {
            let mut origin = store.origins[key.origin].clone();
            if let Some(resource) = &mut origin.resource {
                resource.attributes = self.label.force(&resource.attributes, &tenant.name);
            }
            store.origins.intern(origin)
        });
        *cached = Some(origin);

        let bound = store.series(SeriesKey { attrs, origin, ..key });
        self.series.insert(series, (tenant.number, bound));
        bound
    }
}

#[cfg(test)]
mod tests {
    use gpupipe_model::store::Sweep;
    use gpupipe_model::{FamilyType, Metric, Point, Timestamp};

    use super::*;

    fn labels(text: &str) -> Labels {
        text.split_whitespace()
            .filter_map(|pair| pair.split_once('='))
            .map(|(key, value)| Attribute::text(key, value))
            .collect()
    }

    #[test]
    fn every_spelling_is_forced_and_what_was_sent_is_kept() {
        for (key, sent, expected) in [
            ("team", "a=1", "a=1 team=me"),
            ("team", "team=me", "team=me"),
            ("team", "team= exported_team=", "team=me"),
            ("team", "team=x sent_team=y", "team=me sent_team=y sent_sent_team=x"),
            ("a_b", "a.b=x a__b=me a-b=y", "a_b=me sent_a.b=x sent_a-b=y"),
            ("a.b", "a_b=x", "a.b=me sent_a_b=x"),
            ("t", "exported.t=me exported_t=x", "t=me exported.t=me sent_exported_t=x"),
            ("pod", "k8s.pod.name=x", "pod=me k8s.pod.name=me sent_k8s.pod.name=x"),
            ("k8s.pod.name", "pod=x", "pod=me k8s.pod.name=me sent_pod=x"),
            (
                "namespace",
                "exported_exported_pod_namespace=x",
                "namespace=me exported_exported_pod_namespace=me sent_exported_exported_pod_namespace=x",
            ),
        ] {
            let label = TenantLabel::new(key.into()).unwrap();
            let forced = label.force(&labels(sent), "me");
            assert_eq!(forced, labels(expected), "{sent}");
            assert_eq!(label.force(&forced, "me"), forced, "a second gateway changes {sent}");
        }
    }

    #[test]
    fn a_cached_series_is_not_reused_for_another_tenant_or_after_a_sweep() {
        let mut binder = TenantBinder::new(TenantLabel::new("team".into()).unwrap());
        let mut store = Store::new(0);
        for (number, name) in [(0, "a"), (1, "b"), (1, "b"), (0, "a")] {
            let metric = Metric::prometheus("m", FamilyType::Gauge);
            let key = store.plain_key(metric, labels("gpu=0"));
            let sent = store.series(key);
            let mut batch = Batch::default();
            batch.extend([1, 2].map(|time| Point::sample(sent, Timestamp(time), 0.0)));
            binder.bind(&Tenant { number, name: name.into() }, &mut batch, &mut store);
            let found: Vec<_> = batch.iter().map(|p| store.view(p.series).label("team")).collect();
            assert_eq!(found, [name; 2]);
            assert_eq!(store.sweep(Sweep::Full, |keep| keep(sent)), 1);
        }
    }
}
