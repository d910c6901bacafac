//! Finds the folds for new members, and makes room for them.
//!
//! All folds of one tenant's metric form a [`FoldSet`], and have lost the same labels, so that a
//! classic histogram's series stay together. When the fold reserve is full, the set with the most
//! folds goes up one [shedding level](super::shed), and its folds merge. For example, 40 folds by
//! `gpu` and `pod` may become 8 folds by `gpu`. So no series is refused while any fold has a label
//! left to lose.

use gpupipe_model::Timestamp;
use gpupipe_model::store::{SeriesId, Store};

use super::fold::Fold;
use super::folds::{FoldRequest, FoldSet, FoldTarget, Folds, SetSize};
use super::member::max_folding_bytes;
use super::outcome::Outcome;
use super::quota::Quotas;
use super::shed::FoldLabels;
use super::tenant::Pool;

impl Folds {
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
            let mut new_series = 0;
            let mut new_bytes = 0;
            for request in requests {
                let target = self.target(request.series, level, store);
                match self.by_key.get(&target.key) {
                    Some(&fold) if self.is_retired(fold) => {
                        new_cost += u64::from(self.resolve(fold).cost)
                    }
                    Some(_) => {}
                    None => {
                        new_cost += u64::from(request.cost);
                        new_series += u64::from(request.cost);
                        new_bytes += request.initial_total.max_heap_bytes();
                    }
                }
                targets.push(target);
            }
            if new_cost == 0 {
                return Ok(targets);
            }
            if let Some(largest) = self.set_to_shrink(set, new_cost, new_series, quotas, store, now)
            {
                self.shed_label(largest, quotas, store, now);
                continue;
            }

            quotas.check_room(tenant, Pool::Fold, new_cost)?;
            // A fold may be created in a full store, so that totals stay right, while folds take under
            // a quarter of it. Otherwise the store would grow with every new tenant and name.
            if new_series > 0 && !store.has_room() && self.fold_bytes >= store.max_bytes() / 4 {
                return Err(Outcome::StoreFull);
            }
            if new_bytes > 0 && !quotas.has_memory(tenant, new_bytes, max_folding_bytes(store)) {
                return Err(Outcome::StoreFull);
            }
            quotas.charge_churn(tenant, Pool::Fold, new_series, now);
            return Ok(targets);
        }
    }

    /// The fold set that must lose a label before `set` can have `cost` more series, if any must
    /// and can. `new_series` of them are new to the backend.
    ///
    /// If a fold reserve is full, that is the largest set that draws on the reserve. If anything
    /// else is in the way, such as memory or `max_new_per_hour`, it is `set` itself.
    fn set_to_shrink(
        &self,
        set: u32,
        cost: u64,
        new_series: u64,
        quotas: &mut Quotas,
        store: &Store,
        now: Timestamp,
    ) -> Option<u32> {
        let FoldSet { tenant, level, ref folds, .. } = self.sets[set as usize];
        let can_shrink = level < self.config.last_level();
        let is_blocked = !store.has_room()
            || quotas.check_churn(tenant, Pool::Fold, new_series, now).is_err()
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
            if self.by_key.get(&target.key).is_none_or(|&known| self.resolve_merges(known) != index)
            {
                self.merge(index, target, quotas, store, now);
            }
        }
    }

    /// Hands the members and the open steps of the fold at `index` to the fold for `target`.
    /// The old fold gives up its room at once, and is ended when the new fold next sends a point.
    fn merge(
        &mut self,
        index: u32,
        target: FoldTarget,
        quotas: &mut Quotas,
        store: &mut Store,
        now: Timestamp,
    ) {
        let Fold { series, tenant, set, cost, configured_method, ref total, ref timeline, .. } =
            self.all[index as usize];
        let (initial_total, begins_after) = (total.zero(), timeline.closed_until);
        let request = FoldRequest { series, cost, configured_method, begins_after, initial_total };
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
        // The old fold is taken out so that both can be changed, and gets its position back.
        let Some(mut old) = self.all.remove(index as usize) else { return };
        let new = &mut self.all[new_index as usize];
        quotas.remove_members(tenant, old.members, old.member_bytes);
        quotas.add_members(new.tenant, old.members, old.member_bytes);
        new.absorb(&mut old, &mut self.grid);
        old.merged_into = Some(new_index);
        self.all.insert(old);
    }
}
