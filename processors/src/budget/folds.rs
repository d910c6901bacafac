//! The table of all folds, and how room is made for another fold.
//!
//! All folds of one tenant's metric form a [`FoldSet`], and have lost the same labels, so that a
//! classic histogram's series stay together. When the fold reserve is full, the set with the most
//! folds goes up one [shedding level](super::shed), and its folds merge. For example, 40 folds by
//! `gpu` and `pod` may become 8 folds by `gpu`. So no series is refused while any fold has a label
//! left to lose.

use std::collections::BTreeSet;
use std::sync::Arc;

use ahash::{HashMap, HashSet};
use gpupipe_model::counter::Increase;
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::{Metric, Timestamp};
use slab::Slab;

use super::config::Config;
use super::fold::{Fold, FoldKind, MemberStats};
use super::member::max_folding_bytes;
use super::outcome::Outcome;
use super::quota::Quotas;
use super::shed::{FoldLabels, OVERFLOW_LABEL, OVERFLOW_VALUE, Shape};
use super::tenant::Pool;
use crate::value_type::MergeMethod;

/// All folds of one tenant's metric.
pub(super) struct FoldSet {
    /// The hash of the tenant and the metric's name.
    pub key: u64,
    tenant: u32,
    /// The [shedding level](super::shed), which says how many labels these folds have lost.
    pub level: usize,
    /// Whether the set's first series was a number or one of OTLP's distributions. A series of
    /// another shape is not folded at all: it cannot be added to these folds, and a fold of its own
    /// would have the same name in Prometheus.
    pub shape: Shape,
    folds: HashSet<u32>,
    /// The number of folds that have been merged into others, and have yet to be ended. The set is
    /// kept until then, since a new set would start at level 0 and could create those series again.
    merged: u32,
}

/// What is needed to find or create the fold for one series.
pub(super) struct FoldRequest {
    pub series: SeriesId,
    /// The number of series that Prometheus would store for a new fold.
    pub cost: u32,
    pub method: MergeMethod,
    pub is_forced_gauge: bool,
    /// The total that a new fold would start with, which also sets a histogram's buckets.
    pub initial_total: Increase,
}

/// The output series that a series is folded into at some shedding level.
pub(super) struct FoldTarget {
    pub key: u64,
    pub labels: FoldLabels,
}

/// An entry in the index of fold sets by size. Entries sort by their fields, in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SetSize {
    /// The set's tenant, or `None` in the ranking of all tenants' sets together.
    tenant: Option<u32>,
    folds: usize,
    set: u32,
}

/// All folds and fold sets, with their indexes.
pub(super) struct Folds {
    config: Arc<Config>,
    pub fingerprints: Fingerprints,
    pub all: Slab<Fold>,
    by_key: HashMap<u64, u32>,
    pub sets: Slab<FoldSet>,
    sets_by_key: HashMap<u64, u32>,
    /// The fold sets that still have a label to lose. Each is listed twice: in its tenant's
    /// ranking, and in the ranking of all sets.
    sets_by_size: BTreeSet<SetSize>,
    /// The keys of the folds that were just created. Each stays here until the budget has checked
    /// whether a series that passes unchanged has the same name and labels.
    pub new_keys: Vec<u64>,
}

impl Folds {
    pub(super) fn new(config: Arc<Config>) -> Self {
        Self {
            config,
            fingerprints: Fingerprints::default(),
            all: Slab::new(),
            by_key: HashMap::default(),
            sets: Slab::new(),
            sets_by_key: HashMap::default(),
            sets_by_size: BTreeSet::new(),
            new_keys: Vec::new(),
        }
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
            let set = FoldSet { key, tenant, level, shape, folds: HashSet::default(), merged: 0 };
            self.sets.insert(set) as u32
        })
    }

    pub(super) fn remove_set_if_empty(&mut self, index: u32, quotas: &mut Quotas) {
        let set = &self.sets[index as usize];
        if set.folds.is_empty() && set.merged == 0 {
            quotas.tenant_mut(set.tenant).fold_sets -= 1;
            self.sets_by_key.remove(&set.key);
            self.sets.remove(index as usize);
        }
    }

    /// Applies `update` to a fold set, and keeps the index of sets by size up to date.
    fn update_set(&mut self, index: u32, update: impl FnOnce(&mut FoldSet)) {
        let entries = |set: &FoldSet| {
            let folds = set.folds.len();
            [None, Some(set.tenant)].map(|tenant| SetSize { tenant, folds, set: index })
        };
        let set = &mut self.sets[index as usize];
        for entry in entries(set) {
            self.sets_by_size.remove(&entry);
        }
        update(set);
        if set.level < self.config.last_level() && !set.folds.is_empty() {
            self.sets_by_size.extend(entries(set));
        }
    }

    fn target(&self, series: SeriesId, level: usize, store: &Store) -> FoldTarget {
        let view = store.view(series);
        let labels = FoldLabels::at_level(&view, level, &self.config);
        FoldTarget { key: labels.key(view.metric, &self.config, self.fingerprints), labels }
    }

    /// Finds or creates a fold in `set` for every request, and returns their indexes in order.
    /// Labels are shed as needed to make room. On an error, no request gets a fold.
    pub(super) fn place(
        &mut self,
        set: u32,
        requests: &[FoldRequest],
        quotas: &mut Quotas,
        store: &mut Store,
        now: Timestamp,
    ) -> Result<Vec<u32>, Outcome> {
        let targets = self.make_room(set, requests, quotas, store, now)?;
        let mut folds = Vec::with_capacity(requests.len());
        for (request, target) in requests.iter().zip(targets) {
            let metric = store.view(request.series).metric.clone();
            folds.push(self.find_or_create(set, target, metric, request, quotas, store));
        }
        Ok(folds)
    }

    /// Sheds labels until the folds that the requests need will fit, and returns those folds.
    fn make_room(
        &mut self,
        set: u32,
        requests: &[FoldRequest],
        quotas: &mut Quotas,
        store: &mut Store,
        now: Timestamp,
    ) -> Result<Vec<FoldTarget>, Outcome> {
        loop {
            let FoldSet { tenant, level, .. } = self.sets[set as usize];
            let mut targets = Vec::with_capacity(requests.len());
            let mut new_cost = 0;
            let mut new_bytes = 0;
            for request in requests {
                let target = self.target(request.series, level, store);
                if !self.by_key.contains_key(&target.key) {
                    new_cost += u64::from(request.cost);
                    new_bytes += request.initial_total.max_heap_bytes();
                }
                targets.push(target);
            }
            if new_cost == 0 {
                return Ok(targets);
            }
            if let Some(largest) = self.set_to_shrink(set, new_cost, quotas, store, now) {
                self.shed_label(largest, quotas, store, now);
                continue;
            }

            quotas.check_room(tenant, Pool::Fold, new_cost)?;
            // A fold may be created in a full store, so that totals stay right, but only up to 125%
            // of the store's limit. Otherwise the store would grow with every new tenant and name.
            if !store.has_room() && store.bytes() >= store.max_bytes() / 4 * 5 {
                return Err(Outcome::StoreFull);
            }
            if new_bytes > 0 && !quotas.has_memory(tenant, new_bytes, max_folding_bytes(store)) {
                return Err(Outcome::StoreFull);
            }
            quotas.charge_churn(tenant, Pool::Fold, new_cost, now);
            return Ok(targets);
        }
    }

    /// The fold set that must lose a label before `set` can have `cost` more series, if any must
    /// and can.
    ///
    /// If a fold reserve is full, that is the largest set that draws on the reserve. If anything
    /// else is in the way, such as memory or `max_new_per_hour`, it is `set` itself.
    fn set_to_shrink(
        &self,
        set: u32,
        cost: u64,
        quotas: &mut Quotas,
        store: &Store,
        now: Timestamp,
    ) -> Option<u32> {
        let FoldSet { tenant, level, ref folds, .. } = self.sets[set as usize];
        let can_shrink = level < self.config.last_level();
        let is_blocked = !store.has_room()
            || quotas.check_churn(tenant, Pool::Fold, cost, now).is_err()
            || quotas.check_room(tenant, Pool::Fold, cost).is_err();

        let tenant_quota = quotas.tenants[tenant as usize].quota;
        for (ranking, quota) in [(Some(tenant), tenant_quota), (None, quotas.total)] {
            if quota.fits_in_fold_reserve(cost) {
                continue;
            }
            // The set with the most folds must lose a label. In that comparison, the set that asks
            // for room counts with the size that it would grow to.
            let grown = SetSize { tenant: ranking, folds: folds.len() + cost as usize, set };
            match self.largest_set(ranking) {
                Some(largest) if !can_shrink || *largest > grown => return Some(largest.set),
                _ if can_shrink => return Some(set),
                _ => {}
            }
        }
        if can_shrink && is_blocked { Some(set) } else { None }
    }

    /// The largest fold set that has a label left to lose, of one tenant or (with `None`) of all.
    fn largest_set(&self, tenant: Option<u32>) -> Option<&SetSize> {
        let first = SetSize { tenant, folds: 0, set: 0 };
        let last = SetSize { tenant, folds: usize::MAX, set: 0 };
        self.sets_by_size.range(first..=last).next_back()
    }

    /// Raises a fold set's shedding level, and merges its folds into those of the new level, which
    /// never take more room. If the new folds might exceed `max_new_per_hour`, the set goes
    /// straight to the last level.
    fn shed_label(&mut self, set: u32, quotas: &mut Quotas, store: &mut Store, now: Timestamp) {
        let FoldSet { tenant, level, ref folds, .. } = self.sets[set as usize];
        let mut folds: Vec<_> = folds.iter().copied().collect();
        folds.sort_unstable();
        let cost = folds.iter().map(|&index| u64::from(self.all[index as usize].cost)).sum();
        let new_level = match quotas.check_churn(tenant, Pool::Fold, cost, now) {
            Ok(()) => level + 1,
            Err(_) => self.config.last_level(),
        };
        self.update_set(set, |set| set.level = new_level);
        for index in folds {
            let fold = &self.all[index as usize];
            let target = self.target(fold.series, new_level, store);
            if target.key != fold.key {
                self.merge(index, target, quotas, store, now);
            }
        }
    }

    /// Hands the members and the pending increase of the fold at `index` to the fold for `target`.
    /// The old fold gives up its room at once, and is ended when the folds next send their points.
    fn merge(
        &mut self,
        index: u32,
        target: FoldTarget,
        quotas: &mut Quotas,
        store: &mut Store,
        now: Timestamp,
    ) {
        let Fold { series, tenant, set, cost, method, is_forced_gauge, ref total, .. } =
            self.all[index as usize];
        let request =
            FoldRequest { series, cost, method, is_forced_gauge, initial_total: total.zero() };
        quotas.refund(tenant, Pool::Fold, cost.into());
        if !self.by_key.contains_key(&target.key) {
            quotas.charge_churn(tenant, Pool::Fold, cost.into(), now);
        }
        let metric = store.view(series).metric.clone();
        let new_index = self.find_or_create(set, target, metric, &request, quotas, store);
        self.update_set(set, |set| {
            set.folds.remove(&index);
            set.merged += 1;
        });
        if let Some((old, new)) = self.all.get2_mut(index as usize, new_index as usize) {
            old.merged_into = Some(new_index);
            if let Some(increase) = old.pending.take() {
                new.add_increase(&increase);
            }
            new.newest = new.newest.max(old.newest);
        }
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
        if let Some(&index) = self.by_key.get(&key) {
            return self.resolve_merges(index);
        }
        let tenant = self.sets[set as usize].tenant;
        quotas.charge(tenant, Pool::Fold, request.cost.into());
        quotas.resize_memory(tenant, 0, request.initial_total.max_heap_bytes());
        let kind = if request.is_forced_gauge { FoldKind::Gauge } else { FoldKind::of(&metric) };
        let index = self.all.insert(Fold {
            series: labels.intern(metric, store),
            key,
            tenant,
            set,
            cost: request.cost,
            kind,
            method: request.method,
            is_forced_gauge: request.is_forced_gauge,
            total: request.initial_total.clone(),
            pending: None,
            start: Timestamp(0),
            newest: Timestamp(0),
            is_emitting: false,
            merged_into: None,
            members: MemberStats::default(),
        }) as u32;
        self.by_key.insert(key, index);
        self.new_keys.push(key);
        self.update_set(set, |set| {
            set.folds.insert(index);
        });
        index
    }

    /// Removes a fold that has ended, and to which no member refers any longer.
    pub(super) fn remove(&mut self, index: u32, quotas: &mut Quotas) {
        let fold = self.all.remove(index as usize);
        quotas.resize_memory(fold.tenant, fold.total.max_heap_bytes(), 0);
        self.by_key.remove(&fold.key);
        if fold.merged_into.is_some() {
            self.sets[fold.set as usize].merged -= 1;
        } else {
            self.update_set(fold.set, |set| {
                set.folds.remove(&index);
            });
            quotas.refund(fold.tenant, Pool::Fold, fold.cost.into());
        }
        self.remove_set_if_empty(fold.set, quotas);
    }
}
