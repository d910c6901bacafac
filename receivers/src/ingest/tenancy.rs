//! Forces a sender's tenant on its series.
//!
//! - The tenant label is set on the point, and on the resource if there is one, since
//!   `target_info` has only the resource's labels.
//! - So is each other spelling that the sender used and that a later step would read as the label.
//! - A value that is replaced stays, under `sent_<key>`, or series that differed only in it would
//!   become one. Prometheus's `exported_` would not do: `gpu_normalize` believes that label.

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

/// Labels that `gpu_normalize` or `gpu_dialect` turns into one another.
const SYNONYMS: [&[&str]; 4] = [
    &["namespace", "pod_namespace", "k8s_namespace_name"],
    &["pod", "pod_name", "k8s_pod_name"],
    &["container", "container_name", "k8s_container_name"],
    &["hpc_job", "job_id"],
];

/// A key as the harshest translator writes it, with each run of underscores as one.
fn flattened(key: &str) -> String {
    let mut name: Vec<char> = label_name(key).chars().collect();
    name.dedup_by(|a, b| (*a, *b) == ('_', '_'));
    name.into_iter().collect()
}

/// The tenant label, in all of its spellings.
pub(crate) struct TenantLabel {
    key: String,
    flat: String,
    synonyms: &'static [&'static str],
}

impl TenantLabel {
    pub(super) fn new(key: String) -> Result<Self, ConfigError> {
        let flat = flattened(&key);
        // Translation and `gpu_normalize` make these from other labels, or move them aside.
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

    fn force(&self, labels: &Labels, tenant: &str) -> Labels {
        let (mut out, mut added) = (Vec::with_capacity(labels.len() + 1), HashSet::new());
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
            // Spellings that translate alike would have their values joined, so only one stays.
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

/// One receiver's plans, by the tenant's number.
pub(super) struct Tenancy {
    label: TenantLabel,
    /// For the tenant that sent each series last.
    series: SeriesMap<(u32, SeriesId)>,
    attrs: Cache<(u32, AttrsId), Option<AttrsId>>,
    origins: Cache<(u32, OriginId), Option<OriginId>>,
    swept: Instant,
}

impl Tenancy {
    pub(super) fn new(label: TenantLabel) -> Self {
        let (series, attrs, origins) = Default::default();
        Self { label, series, attrs, origins, swept: Instant::now() }
    }

    /// Moves every point to its series under `tenant`.
    pub(super) fn bind(&mut self, tenant: &Tenant, batch: &mut Batch, store: &mut Store) {
        if self.swept.elapsed() > SWEEP_INTERVAL {
            self.attrs.sweep();
            self.origins.sweep();
            self.swept = Instant::now();
        }
        batch.retain_map(|point| match self.series.get(point.series) {
            Some((number, bound)) if number == tenant.number && store.renew(bound) => Some(bound),
            _ => Some(self.plan(tenant, point.series, store)),
        });
    }

    #[cold]
    fn plan(&mut self, tenant: &Tenant, series: SeriesId, store: &mut Store) -> SeriesId {
        let key = store.key(series);
        let known = self.attrs.get((tenant.number, key.attrs), store, || (None, 0));
        let attrs = known.filter(|&own| store.attrs.contains(own)).unwrap_or_else(|| {
            store.attrs.intern(self.label.force(&store.attrs[key.attrs], &tenant.name))
        });
        *known = Some(attrs);

        let known = self.origins.get((tenant.number, key.origin), store, || (None, 0));
        let origin = known.filter(|&own| store.origins.contains(own)).unwrap_or_else(|| {
            let mut origin = store.origins[key.origin].clone();
            if let Some(resource) = &mut origin.resource {
                resource.attributes = self.label.force(&resource.attributes, &tenant.name);
            }
            store.origins.intern(origin)
        });
        *known = Some(origin);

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
    fn a_plan_serves_neither_another_tenant_nor_past_a_sweep() {
        let mut tenancy = Tenancy::new(TenantLabel::new("team".into()).unwrap());
        let mut store = Store::new(0);
        for (number, name) in [(0, "a"), (1, "b"), (1, "b"), (0, "a")] {
            let metric = Metric::prometheus("m", FamilyType::Gauge);
            let key = store.plain_key(metric, labels("gpu=0"));
            let (sent, mut batch) = (store.series(key), Batch::default());
            batch.extend([1, 2].map(|time| Point::sample(sent, Timestamp(time), 0.0)));
            tenancy.bind(&Tenant { number, name: name.into() }, &mut batch, &mut store);
            let found: Vec<_> = batch.iter().map(|p| store.view(p.series).label("team")).collect();
            assert_eq!(found, [name; 2]);
            assert_eq!(store.sweep(Sweep::Full, |keep| keep(sent)), 1);
        }
    }
}
