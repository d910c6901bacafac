//! Who is over the budget, on which metric, and for which label, in fixed memory.

use std::time::Duration;

use ahash::{HashMap, RandomState};
use gpupipe_gpu::holder::OWNER_LABELS;
use gpupipe_model::store::SeriesView;
use gpupipe_model::{NAME_LABEL, Timestamp};
use gpupipe_pipeline::metrics::Row;
use slab::Slab;

use super::{Config, families};
use crate::nature::BOUND_LABEL;
use crate::spelling::{OTHER, clip};

/// Past these, a tenant's further metrics are one entry; and past that, so are further tenants.
const MAX_METRICS_EACH: usize = 128;
const MAX_METRICS: usize = 768;
const MAX_ENTRIES: usize = 1024;
const MAX_LABELS: usize = 32;
/// Counts up to this are exact, and beyond it good to a sixth.
const SKETCH: usize = 40;
/// Labels that come this near to the most values are as much to blame.
const TIE: f64 = 0.6;
/// Longer than the store keeps an idle series, and so a plan that names an entry.
const MEMORY: Duration = Duration::from_secs(600);

/// Names an entry.
#[derive(Clone, Copy, Debug)]
pub(super) struct Culprit(u16);

impl Culprit {
    pub(super) const UNKNOWN: Self = Self(u16::MAX);
}

/// The least hashes of a label's values, from which their number follows.
#[derive(Default)]
struct Values(Vec<u32>);

impl Values {
    fn add(&mut self, hash: u32) {
        if let Err(at @ ..SKETCH) = self.0.binary_search(&hash) {
            self.0.truncate(SKETCH - 1);
            self.0.insert(at, hash);
        }
    }

    fn count(&self) -> f64 {
        let estimate = |&last: &u32| (SKETCH - 1) as f64 * f64::from(u32::MAX) / f64::from(last);
        self.0.get(SKETCH - 1).map_or(self.0.len() as f64, estimate)
    }
}

struct Entry {
    key: u64,
    tenant_key: u64,
    tenant: String,
    metric: String,
    labels: Vec<(String, Values)>,
    points: u64,
    /// When that was last seen to rise, and to what.
    mark: (Timestamp, u64),
}

impl Entry {
    /// The label with the most values. Of those that go together, such as a pod and its card, the
    /// one that is shed or that names a holder.
    fn label(&self, config: &Config) -> &str {
        let most = self.labels.iter().map(|(_, values)| values.count()).fold(1.0, f64::max);
        let near = || self.labels.iter().filter(|(_, own)| own.count() >= (most * TIE).max(2.0));
        let mut likely = config.shed.iter().map(|own| &**own).chain(OWNER_LABELS);
        let found = likely.find_map(|name| near().find(|(key, _)| key == name));
        found.or_else(|| near().find(|(_, own)| own.count() == most)).map_or("", |(key, _)| key)
    }
}

#[derive(Default)]
pub(super) struct Blame {
    entries: Slab<Entry>,
    by_key: HashMap<u64, u16>,
    /// How many entries each tenant has.
    sizes: HashMap<u64, usize>,
    hasher: RandomState,
}

impl Blame {
    /// Notes a series that has no slot.
    pub(super) fn observe(&mut self, series: &SeriesView<'_>, config: &Config) -> Culprit {
        let family = families::name(series);
        let (tenant, metric) = (config.tenant_of(series), family.unwrap_or(&series.metric.name));
        let size = self.sizes.get(&self.hasher.hash_one(tenant)).copied().unwrap_or(0);
        let choices = [
            (tenant, metric, size < MAX_METRICS_EACH && self.entries.len() < MAX_METRICS),
            (tenant, OTHER, self.entries.len() < MAX_ENTRIES),
        ];
        let is_open = |&(tenant, metric, has_room): &(&str, &str, bool)| {
            has_room || self.by_key.contains_key(&self.hasher.hash_one((tenant, metric)))
        };
        let (tenant, name, _) = choices.into_iter().find(is_open).unwrap_or((OTHER, OTHER, true));
        let key = self.hasher.hash_one((tenant, name));
        let index = *self.by_key.entry(key).or_insert_with(|| {
            let tenant_key = self.hasher.hash_one(tenant);
            *self.sizes.entry(tenant_key).or_default() += 1;
            let (tenant, metric, (labels, points, mark)) =
                (clip(tenant), clip(name), Default::default());
            let (tenant, metric) = (tenant.into(), metric.into());
            self.entries.insert(Entry { key, tenant_key, tenant, metric, labels, points, mark })
                as u16
        });

        let known = &mut self.entries[usize::from(index)].labels;
        let labels = series.labels().filter(|label| family.is_none() || label.key != BOUND_LABEL);
        for (key, value) in
            [(NAME_LABEL, metric)].into_iter().chain(labels.map(|own| (clip(own.key), own.value)))
        {
            let at = known.iter().position(|(own, _)| own == key).unwrap_or(known.len());
            if at == known.len() && at < MAX_LABELS {
                known.push((key.into(), Values::default()));
            }
            if let Some((_, values)) = known.get_mut(at) {
                values.add(self.hasher.hash_one(value) as u32);
            }
        }
        Culprit(index)
    }

    #[inline]
    pub(super) fn count(&mut self, Culprit(index): Culprit) {
        if let Some(entry) = self.entries.get_mut(index.into()) {
            entry.points += 1;
        }
    }

    /// Forgets those that have long been within the budget, and gives a row for each of the others.
    pub(super) fn review(&mut self, config: &Config, now: Timestamp) -> Vec<Row> {
        self.entries.retain(|_, entry| {
            if entry.mark.1 != entry.points || entry.mark.0.0 == 0 {
                entry.mark = (now, entry.points);
            }
            let stays = now.since(entry.mark.0) < MEMORY;
            if !stays {
                self.by_key.remove(&entry.key);
                self.sizes.entry(entry.tenant_key).and_modify(|size| *size -= 1);
            }
            stays
        });
        self.sizes.retain(|_, size| *size > 0);
        let row = |(_, entry): (usize, &Entry)| {
            let labels = [
                ("tenant", &*entry.tenant),
                ("metric", &entry.metric),
                ("label", entry.label(config)),
            ];
            (labels.map(|(key, value)| (key, value.to_owned())).into(), entry.points as f64)
        };
        self.entries.iter().map(row).collect()
    }
}
