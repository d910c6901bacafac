//! The table of all folds and fold sets.

use std::collections::BTreeSet;
use std::sync::Arc;

use ahash::{HashMap, HashSet};
use gpupipe_model::counter::Increase;
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::state::Slab;
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Metric, Timestamp};
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::fold::{Fold, FoldKind};
use super::quota::Quotas;
use super::shed::{FoldLabels, OVERFLOW_LABEL, OVERFLOW_VALUE, Shape};
use super::tenant::Pool;
use super::timeline::{Grid, Timeline};
use crate::value_type::MergeMethod;

/// The most ended folds whose last timestamps are remembered one by one.
const MAX_ENDED_FOLDS: usize = 28_000;

/// All folds of one tenant's metric.
#[derive(Deserialize, Serialize)]
pub(super) struct FoldSet {
    /// The hash of the tenant and the metric's name.
    pub key: u64,
    pub tenant: u32,
    /// The [shedding level](super::shed), which says how many labels these folds have lost.
    pub level: usize,
    /// Whether the set's first series was a number or one of OTLP's distributions. A series of
    /// another shape is not folded at all: it cannot be added to these folds, and a fold of its own
    /// would have the same name in Prometheus.
    pub shape: Shape,
    pub folds: HashSet<u32>,
    /// The number of folds that have been merged into others, and have yet to be ended. The set is
    /// kept until then, since a new set would start at level 0 and could create those series again.
    pub merged: u32,
    /// Whether the set was made under an earlier config. Its folds then take no room, and end once
    /// their members have moved, unless a new set needs the same series and adopts them.
    pub is_retired: bool,
}

/// What is needed to find or create the fold for one series.
pub(super) struct FoldRequest {
    pub series: SeriesId,
    /// The number of series that Prometheus would store for a new fold.
    pub cost: u32,
    pub configured_method: Option<MergeMethod>,
    /// The time after which a new fold's points would begin.
    pub begins_after: Timestamp,
    /// The total that a new fold would start with, which also sets a histogram's buckets.
    pub initial_total: Increase,
}

/// The output series that a series is folded into at some shedding level.
pub(super) struct FoldTarget {
    pub key: u64,
    pub labels: FoldLabels,
}

/// An entry in the index of fold sets by size. Entries sort by their fields, in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(super) struct SetSize {
    /// The set's tenant, or `None` in the ranking of all tenants' sets together.
    pub tenant: Option<u32>,
    pub folds: usize,
    pub set: u32,
}

/// All folds and fold sets, with their indexes.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Folds {
    #[serde(skip)]
    pub config: Arc<Config>,
    pub fingerprints: Fingerprints,
    pub all: Slab<Fold>,
    pub by_key: HashMap<u64, u32>,
    pub sets: Slab<FoldSet>,
    sets_by_key: HashMap<u64, u32>,
    /// The fold sets that still have a label to lose. Each is listed twice: in its tenant's
    /// ranking, and in the ranking of all sets.
    sets_by_size: BTreeSet<SetSize>,
    /// The keys of the folds that were just created. Each stays here until the budget has checked
    /// whether a series that passes unchanged has the same name and labels.
    pub new_keys: Vec<u64>,
    pub grid: Grid,
    /// The sum of every fold's [`bytes`](Fold::bytes).
    pub fold_bytes: usize,
    /// The last timestamp of each ended fold, by key. A new fold with that key must begin later.
    ended_at: HashMap<u64, Timestamp>,
    /// The last timestamp of all folds that are no longer in `ended_at`.
    all_ended_at: Timestamp,
}

impl Folds {
    pub(super) fn set_config(&mut self, config: Arc<Config>) {
        self.grid.interval = config.fold_interval.0;
        self.config = config;
    }

    /// An estimate of the memory of the folds and their steps.
    pub(super) fn bytes(&self) -> usize {
        self.all.len() * 2 * size_of::<Fold>() + self.grid.bytes
    }

    /// Computes the folds' keys again, since they depend on `tenant_label`.
    pub(super) fn rekey(&mut self, store: &Store) {
        self.forget_ended();
        self.by_key.clear();
        for (index, fold) in self.all.iter_mut() {
            let view = store.view(fold.series);
            fold.key =
                FoldLabels::unchanged(&view).key(view.metric, &self.config, self.fingerprints);
            self.by_key.insert(fold.key, index as u32);
        }
    }

    fn forget_ended(&mut self) {
        let ended_at = std::mem::take(&mut self.ended_at);
        self.all_ended_at = ended_at.into_values().fold(self.all_ended_at, Timestamp::max);
    }

    /// Makes the fold with this `key` send no point until after `time`, which its series has reached.
    pub(super) fn continue_after(&mut self, key: u64, time: Timestamp) {
        let Some(&index) = self.by_key.get(&key) else { return };
        let fold = &mut self.all[index as usize];
        fold.sent_at = fold.sent_at.max(time);
        fold.timeline.skip_to(time + MILLISECOND, &mut self.grid);
    }

    /// The fold key of an input series that has the overflow label, and `None` for any other
    /// series. Such a series was folded by an upstream budget, and may be identical to one of these
    /// folds.
    pub(super) fn upstream_fold_key(&self, series: &SeriesView<'_>) -> Option<u64> {
        if series.label(OVERFLOW_LABEL) != OVERFLOW_VALUE {
            return None;
        }
        let labels = FoldLabels::unchanged(series);
        Some(labels.key(series.metric, &self.config, self.fingerprints))
    }

    /// Whether a backend would see an input series as the same series as one of these folds.
    pub(super) fn collides_with(&self, series: &SeriesView<'_>) -> bool {
        self.upstream_fold_key(series).is_some_and(|key| self.by_key.contains_key(&key))
    }

    /// Follows merges from the fold at `index`, and returns the fold that now has its members.
    #[inline]
    pub(super) fn resolve_merges(&self, mut index: u32) -> u32 {
        while let Some(next) = self.all[index as usize].merged_into {
            index = next;
        }
        index
    }

    /// The fold that has the members of the fold at `index`.
    #[inline]
    pub(super) fn resolve(&self, index: u32) -> &Fold {
        &self.all[self.resolve_merges(index) as usize]
    }

    #[inline]
    pub(super) fn resolve_mut(&mut self, index: u32) -> &mut Fold {
        let index = self.resolve_merges(index);
        &mut self.all[index as usize]
    }

    /// Whether the members of the fold at `index` are in a [retired](FoldSet::is_retired) set.
    pub(super) fn is_retired(&self, index: u32) -> bool {
        self.sets[self.resolve(index).set as usize].is_retired
    }

    /// [Retires](FoldSet::is_retired) a set, and frees the room of its folds.
    pub(super) fn retire(&mut self, index: u32, quotas: &mut Quotas) {
        let set = &self.sets[index as usize];
        if set.is_retired {
            return;
        }
        let cost = set.folds.iter().map(|&fold| u64::from(self.all[fold as usize].cost)).sum();
        quotas.refund(set.tenant, Pool::Fold, cost);
        self.sets_by_key.remove(&set.key);
        self.update_set(index, |set| set.is_retired = true);
    }

    /// Returns the index of the fold set with this `key`, creating it at `level` if need be.
    pub(super) fn find_or_create_set(
        &mut self,
        key: u64,
        tenant: u32,
        level: usize,
        shape: Shape,
        quotas: &mut Quotas,
    ) -> u32 {
        *self.sets_by_key.entry(key).or_insert_with(|| {
            quotas.tenant_mut(tenant).fold_sets += 1;
            let set = FoldSet {
                key,
                tenant,
                level,
                shape,
                folds: HashSet::default(),
                merged: 0,
                is_retired: false,
            };
            self.sets.insert(set) as u32
        })
    }

    pub(super) fn remove_set_if_empty(&mut self, index: u32, quotas: &mut Quotas) {
        let set = &self.sets[index as usize];
        if set.folds.is_empty() && set.merged == 0 {
            quotas.tenant_mut(set.tenant).fold_sets -= 1;
            if !set.is_retired {
                self.sets_by_key.remove(&set.key);
            }
            self.sets.remove(index as usize);
        }
    }

    /// Applies `update` to a fold set, and keeps the index of sets by size up to date.
    pub(super) fn update_set(&mut self, index: u32, update: impl FnOnce(&mut FoldSet)) {
        let entries = |set: &FoldSet| {
            let folds = set.folds.len();
            [None, Some(set.tenant)].map(|tenant| SetSize { tenant, folds, set: index })
        };
        let set = &mut self.sets[index as usize];
        for entry in entries(set) {
            self.sets_by_size.remove(&entry);
        }
        update(set);
        if set.level < self.config.last_level() && !set.folds.is_empty() && !set.is_retired {
            self.sets_by_size.extend(entries(set));
        }
    }

    /// The largest fold set that has a label left to lose, of one tenant or (with `None`) of all.
    pub(super) fn largest_set(&self, tenant: Option<u32>) -> Option<&SetSize> {
        let first = SetSize { tenant, folds: 0, set: 0 };
        let last = SetSize { tenant, folds: usize::MAX, set: 0 };
        self.sets_by_size.range(first..=last).next_back()
    }

    /// Returns the index of the fold for `target`. If there is no such fold, creates it in `set`
    /// and charges it to the set's tenant, without checking for room.
    pub(super) fn find_or_create(
        &mut self,
        set: u32,
        target: FoldTarget,
        metric: Metric,
        request: &FoldRequest,
        quotas: &mut Quotas,
        store: &mut Store,
    ) -> u32 {
        let FoldTarget { key, labels } = target;
        let configured_method = request.configured_method;
        let kind =
            if configured_method.is_some() { FoldKind::Gauge } else { FoldKind::of(&metric) };
        let method = configured_method.unwrap_or_else(|| MergeMethod::of(&metric.name));
        if let Some(&index) = self.by_key.get(&key) {
            let index = self.resolve_merges(index);
            if self.is_retired(index) {
                self.adopt(index, set, quotas);
                let fold = &mut self.all[index as usize];
                if (fold.kind, fold.method) != (kind, method) {
                    fold.timeline.skip_to(fold.newest, &mut self.grid);
                }
                fold.set_kind(kind);
                (fold.configured_method, fold.method) = (configured_method, method);
            }
            return index;
        }
        let tenant = self.sets[set as usize].tenant;
        quotas.charge(tenant, Pool::Fold, request.cost.into());
        quotas.resize_memory(tenant, 0, request.initial_total.max_heap_bytes());
        let bytes = size_of::<Fold>()
            + metric.name.len()
            + labels.resource.heap_bytes()
            + labels.attrs.heap_bytes();
        self.fold_bytes += bytes;
        let sent_at = self.ended_at.remove(&key).unwrap_or(self.all_ended_at);
        let begins_after = request.begins_after.max(sent_at + MILLISECOND);
        let index = self.all.insert(Fold {
            series: labels.intern(metric, store),
            key,
            tenant,
            set,
            cost: request.cost,
            bytes,
            kind,
            configured_method,
            method,
            total: request.initial_total.clone(),
            timeline: Timeline::new(begins_after, &request.initial_total),
            start: Timestamp(0),
            newest: Timestamp(0),
            sent_at,
            is_emitting: false,
            merged_into: None,
            members: 0,
            member_bytes: 0,
            member_interval: None,
            readings: HashMap::default(),
            complete_until: Timestamp(0),
        }) as u32;
        self.by_key.insert(key, index);
        self.new_keys.push(key);
        self.update_set(set, |set| {
            set.folds.insert(index);
        });
        index
    }

    /// Moves a retired fold into `set`, and charges it to that set's tenant.
    fn adopt(&mut self, index: u32, set: u32, quotas: &mut Quotas) {
        let tenant = self.sets[set as usize].tenant;
        let fold = &mut self.all[index as usize];
        let bytes = fold.member_bytes + fold.total.max_heap_bytes();
        quotas.remove_members(fold.tenant, fold.members, bytes);
        quotas.add_members(tenant, fold.members, bytes);
        quotas.charge(tenant, Pool::Fold, fold.cost.into());
        let retired_set = fold.set;
        (fold.tenant, fold.set) = (tenant, set);
        self.update_set(retired_set, |set| {
            set.folds.remove(&index);
        });
        self.update_set(set, |set| {
            set.folds.insert(index);
        });
        self.remove_set_if_empty(retired_set, quotas);
    }

    /// Removes a fold that has ended, and to which no member refers any longer.
    pub(super) fn remove(&mut self, index: u32, quotas: &mut Quotas) {
        let Some(fold) = self.all.remove(index as usize) else { return };
        quotas.resize_memory(fold.tenant, fold.total.max_heap_bytes(), 0);
        self.fold_bytes -= fold.bytes;
        if self.by_key.get(&fold.key) == Some(&index) {
            self.by_key.remove(&fold.key);
        }
        if self.ended_at.len() >= MAX_ENDED_FOLDS {
            self.forget_ended();
        }
        self.ended_at.insert(fold.key, fold.sent_at);
        if fold.merged_into.is_some() {
            self.sets[fold.set as usize].merged -= 1;
        } else {
            self.update_set(fold.set, |set| {
                set.folds.remove(&index);
            });
            if !self.sets[fold.set as usize].is_retired {
                quotas.refund(fold.tenant, Pool::Fold, fold.cost.into());
            }
        }
        self.remove_set_if_empty(fold.set, quotas);
    }
}
