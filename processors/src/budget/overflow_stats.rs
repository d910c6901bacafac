//! Counts the points over the budget by tenant and metric, and finds the label with the most
//! values, in bounded memory. These are the rows of `gpupipe_budget_overflow_points_total`.

use std::time::Duration;

use ahash::{HashMap, RandomState};
use gpupipe_gpu::holder::OWNER_LABELS;
use gpupipe_model::state::Slab;
use gpupipe_model::store::SeriesView;
use gpupipe_model::{NAME_LABEL, Timestamp};
use gpupipe_pipeline::metrics::Row;

use super::classic_histograms::histogram_name;
use super::config::Config;
use crate::series_text::{OTHER, clip};
use crate::value_type::BOUND_LABEL;

/// Once a tenant has this many entries, its further metrics share one entry, named `(other)`.
const MAX_METRICS_PER_TENANT: usize = 128;
/// Once there are this many entries, every tenant's further metrics share its `(other)` entry.
const MAX_METRICS: usize = 768;
/// Once there are this many entries, all further tenants share one entry, named `(other)`.
const MAX_ENTRIES: usize = 1024;
/// The most labels whose values are counted for one entry.
const MAX_LABELS: usize = 32;
/// The number of hashes kept to count a label's distinct values. Counts below this are exact, and
/// larger counts are good to about a sixth.
const SKETCH_SIZE: usize = 40;
/// Labels with at least this share of the highest count of values are tied for the highest. If
/// `request` has 100 values, `pod` is tied with it from 60 values.
const TIE_SHARE: f64 = 0.6;
/// How long an entry is kept after its last point. This is longer than the store keeps an idle
/// series, so an entry outlives the plans that refer to it.
const RETENTION: Duration = Duration::from_secs(600);

/// Identifies the entry of [`OverflowStats`] in which a series' points are counted.
#[derive(Clone, Copy, Debug)]
pub(super) struct StatsId(u16);

/// The default refers to no entry, so points are not counted.
impl Default for StatsId {
    fn default() -> Self {
        Self(u16::MAX)
    }
}

/// Estimates the number of a label's distinct values from the smallest of their hashes: the more
/// values there are, the smaller those hashes get. This is a k-minimum-values sketch.
struct LabelCardinality {
    label: String,
    /// At most [`SKETCH_SIZE`] hashes, sorted.
    smallest_hashes: Vec<u32>,
}

impl LabelCardinality {
    fn add(&mut self, hash: u32) {
        if let Err(position) = self.smallest_hashes.binary_search(&hash)
            && position < SKETCH_SIZE
        {
            self.smallest_hashes.truncate(SKETCH_SIZE - 1);
            self.smallest_hashes.insert(position, hash);
        }
    }

    fn estimate(&self) -> f64 {
        match self.smallest_hashes.get(SKETCH_SIZE - 1) {
            Some(&largest) => (SKETCH_SIZE - 1) as f64 * f64::from(u32::MAX) / f64::from(largest),
            None => self.smallest_hashes.len() as f64,
        }
    }
}

/// The statistics of one tenant's metric that is over the budget.
struct Entry {
    /// The hash of the tenant and the metric.
    key: u64,
    tenant_key: u64,
    tenant: String,
    metric: String,
    labels: Vec<LabelCardinality>,
    points: u64,
    /// When `points` was last seen to have grown; 0 until the entry is first checked for expiry.
    active_at: Timestamp,
    /// The value of `points` at `active_at`.
    points_when_active: u64,
}

impl Entry {
    fn add_label_value(&mut self, label: &str, value_hash: u32) {
        if let Some(known) = self.labels.iter_mut().find(|known| known.label == label) {
            known.add(value_hash);
        } else if self.labels.len() < MAX_LABELS {
            let smallest_hashes = vec![value_hash];
            self.labels.push(LabelCardinality { label: label.into(), smallest_hashes });
        }
    }

    /// The label with the most distinct values, or an empty string if no label has two.
    ///
    /// Labels that vary together, such as a pod and its card, are tied. A tie goes to a label in
    /// `shed`, and then to a label that names a card's holder.
    fn top_label(&self, config: &Config) -> &str {
        let highest = self.labels.iter().map(LabelCardinality::estimate).fold(1.0, f64::max);
        let threshold = (highest * TIE_SHARE).max(2.0);
        let tied = || self.labels.iter().filter(|known| known.estimate() >= threshold);
        for preferred in config.shed.iter().map(String::as_str).chain(OWNER_LABELS) {
            if let Some(known) = tied().find(|known| known.label == preferred) {
                return &known.label;
            }
        }
        tied().find(|known| known.estimate() == highest).map_or("", |known| &known.label)
    }
}

/// Statistics of the series that have no slot, with an entry for each tenant and metric.
#[derive(Default)]
pub(super) struct OverflowStats {
    entries: Slab<Entry>,
    by_key: HashMap<u64, u16>,
    /// The number of each tenant's entries, by the hash of the tenant's name.
    entries_per_tenant: HashMap<u64, usize>,
    hasher: RandomState,
}

impl OverflowStats {
    /// Records the labels of a series that has no slot, and returns the entry for its points.
    pub(super) fn add_series(&mut self, series: &SeriesView<'_>, config: &Config) -> StatsId {
        let histogram = histogram_name(series);
        let metric = histogram.unwrap_or(&series.metric.name);
        let index = self.choose_entry(config.tenant_of(series), metric);
        let entry = &mut self.entries[usize::from(index)];
        entry.add_label_value(NAME_LABEL, self.hasher.hash_one(metric) as u32);
        for label in series.labels() {
            if histogram.is_none() || label.key != BOUND_LABEL {
                entry.add_label_value(clip(label.key), self.hasher.hash_one(label.value) as u32);
            }
        }
        StatsId(index)
    }

    /// Returns the entry for a tenant's metric, or a shared `(other)` entry if there is no room.
    fn choose_entry(&mut self, tenant: &str, metric: &str) -> u16 {
        let tenant_entries = self.entries_per_tenant.get(&self.hasher.hash_one(tenant));
        let has_room_for_metric = tenant_entries
            .is_none_or(|&count| count < MAX_METRICS_PER_TENANT)
            && self.entries.len() < MAX_METRICS;
        if has_room_for_metric || self.by_key.contains_key(&self.key(tenant, metric)) {
            return self.find_or_create(tenant, metric);
        }
        if self.entries.len() < MAX_ENTRIES || self.by_key.contains_key(&self.key(tenant, OTHER)) {
            return self.find_or_create(tenant, OTHER);
        }
        self.find_or_create(OTHER, OTHER)
    }

    fn key(&self, tenant: &str, metric: &str) -> u64 {
        self.hasher.hash_one((tenant, metric))
    }

    fn find_or_create(&mut self, tenant: &str, metric: &str) -> u16 {
        let key = self.key(tenant, metric);
        if let Some(&index) = self.by_key.get(&key) {
            return index;
        }
        let tenant_key = self.hasher.hash_one(tenant);
        *self.entries_per_tenant.entry(tenant_key).or_default() += 1;
        let index = self.entries.insert(Entry {
            key,
            tenant_key,
            tenant: clip(tenant).into(),
            metric: clip(metric).into(),
            labels: Vec::new(),
            points: 0,
            active_at: Timestamp(0),
            points_when_active: 0,
        }) as u16;
        self.by_key.insert(key, index);
        index
    }

    #[inline]
    pub(super) fn count_point(&mut self, StatsId(index): StatsId) {
        if let Some(entry) = self.entries.get_mut(index.into()) {
            entry.points += 1;
        }
    }

    /// Forgets the entries that have had no point for ten minutes.
    pub(super) fn expire(&mut self, now: Timestamp) {
        self.entries.retain(|_, entry| {
            if entry.points != entry.points_when_active || entry.active_at.0 == 0 {
                entry.active_at = now;
                entry.points_when_active = entry.points;
            }
            if now.since(entry.active_at) < RETENTION {
                return true;
            }
            self.by_key.remove(&entry.key);
            self.entries_per_tenant.entry(entry.tenant_key).and_modify(|count| *count -= 1);
            false
        });
        self.entries_per_tenant.retain(|_, count| *count > 0);
    }

    /// The series of `gpupipe_budget_overflow_points_total`, one for each entry.
    pub(super) fn rows(&self, config: &Config) -> impl Iterator<Item = Row> {
        self.entries.iter().map(|(_, entry)| {
            let labels = vec![
                ("tenant", entry.tenant.clone()),
                ("metric", entry.metric.clone()),
                ("label", entry.top_label(config).to_owned()),
            ];
            (labels, entry.points as f64)
        })
    }
}
