//! The folded series, and how room is found for another.
//!
//! All folds of one tenant's metric are at one [level](super::shed), so a histogram's lines stay
//! together. When the reserve is full, the metric with the most folds goes up a level. So nothing is
//! refused while any fold has a label left to lose.

use std::collections::BTreeSet;
use std::sync::Arc;

use ahash::{HashMap, HashSet};
use gpupipe_model::counter::Increase;
use gpupipe_model::fingerprint::Fingerprints;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Metric, Timestamp};
use slab::Slab;

use super::fold::{Census, Fold, Way};
use super::quota::{Class, Quotas};
use super::shed::Remains;
use super::{Config, Fate, folding};
use crate::nature::Method;

/// The folds of one tenant's metric.
pub(super) struct Tier {
    pub key: u64,
    pub tenant: u32,
    pub level: usize,
    /// The [form](super::shed::Name::form) of its first series. Another would give the same lines.
    pub form: &'static str,
    folds: HashSet<u32>,
    /// Those that have been merged and have yet to end. Until then the level must not fall, or
    /// another fold could be the same series.
    merged: u32,
}

/// A series that needs a fold.
pub(super) struct Seeker {
    pub series: SeriesId,
    /// What a fold made for it would have.
    pub cost: u32,
    pub method: Method,
    pub is_gauge: bool,
    pub zero: Increase,
}

pub(super) struct Folds {
    config: Arc<Config>,
    pub fingerprints: Fingerprints,
    pub all: Slab<Fold>,
    by_key: HashMap<u64, u32>,
    pub tiers: Slab<Tier>,
    tiers_by_key: HashMap<u64, u32>,
    /// The tiers that can still go up, as owner, size and position. Each is here under its tenant,
    /// and under `None`.
    by_size: BTreeSet<(Option<u32>, usize, u32)>,
    /// The keys of the folds made since this was last emptied.
    pub made: Vec<u64>,
}

impl Folds {
    pub(super) fn new(config: Arc<Config>) -> Self {
        let (fingerprints, all, by_key, tiers, tiers_by_key, by_size, made) = Default::default();
        Self { config, fingerprints, all, by_key, tiers, tiers_by_key, by_size, made }
    }

    pub(super) fn has(&self, key: u64) -> bool {
        self.by_key.contains_key(&key)
    }

    /// The fold that has the members of the one at `index`.
    #[inline]
    pub(super) fn current(&self, mut index: u32) -> u32 {
        while let Some(next) = self.all[index as usize].merged_into {
            index = next;
        }
        index
    }

    /// Finds or makes the tier with this `key`.
    pub(super) fn tier(
        &mut self,
        key: u64,
        tenant: u32,
        (level, form): (usize, &'static str),
        quotas: &mut Quotas,
    ) -> u32 {
        *self.tiers_by_key.entry(key).or_insert_with(|| {
            quotas.tenant(tenant).users += 1;
            self.tiers.insert(Tier {
                key,
                tenant,
                level,
                form,
                folds: HashSet::default(),
                merged: 0,
            }) as u32
        })
    }

    /// Forgets a tier that has no fold.
    pub(super) fn close_tier(&mut self, index: u32, quotas: &mut Quotas) {
        let tier = &self.tiers[index as usize];
        if tier.folds.is_empty() && tier.merged == 0 {
            quotas.tenant(tier.tenant).users -= 1;
            self.tiers_by_key.remove(&self.tiers.remove(index as usize).key);
        }
    }

    /// Changes a tier, and keeps `by_size` true.
    fn change<R>(&mut self, index: u32, change: impl FnOnce(&mut Tier) -> R) -> R {
        let tier = &mut self.tiers[index as usize];
        let entries =
            |tier: &Tier| [None, Some(tier.tenant)].map(|owner| (owner, tier.folds.len(), index));
        for entry in entries(tier) {
            self.by_size.remove(&entry);
        }
        let result = change(tier);
        if tier.level < self.config.last_level() && !tier.folds.is_empty() {
            self.by_size.extend(entries(tier));
        }
        result
    }

    fn remains(&self, series: SeriesId, level: usize, store: &Store) -> (u64, Remains) {
        let view = store.view(series);
        let remains = self.config.remains(&view, Some(level));
        (remains.key(view.metric, &self.config, self.fingerprints), remains)
    }

    /// The folds in `tier` for all of `seekers`, in order, or for none.
    pub(super) fn place(
        &mut self,
        tier: u32,
        seekers: &[Seeker],
        quotas: &mut Quotas,
        store: &mut Store,
        now: Timestamp,
    ) -> Result<Vec<u32>, Fate> {
        loop {
            let Tier { tenant, level, .. } = self.tiers[tier as usize];
            let places: Vec<_> =
                seekers.iter().map(|own| self.remains(own.series, level, store)).collect();
            let missing = seekers.iter().zip(&places).filter(|(_, (key, _))| !self.has(*key));
            let need: u64 = missing.clone().map(|(seeker, _)| u64::from(seeker.cost)).sum();
            let bytes = missing.map(|(seeker, _)| seeker.zero.most_bytes()).sum();
            if need > 0 {
                if let Some(crowded) = self.crowded(tier, need, quotas, store.has_room(), now) {
                    self.raise(crowded, quotas, store, now);
                    continue;
                }
                quotas.fits(tenant, Class::Fold, need)?;
                // Past this, the store would grow with every new tenant and name.
                let has_room = store.bytes() < store.max_bytes() / 4 * 5;
                let has_room = (store.has_room() || has_room)
                    && (bytes == 0 || quotas.fits_folded(tenant, bytes, folding::max_bytes(store)));
                has_room.then_some(()).ok_or(Fate::StoreFull)?;
                quotas.charge_new(tenant, Class::Fold, need, now);
            }
            let open = |(seeker, place): (&Seeker, (u64, Remains))| {
                let metric = store.view(seeker.series).metric.clone();
                self.open(tier, place, metric, seeker, quotas, store)
            };
            return Ok(seekers.iter().zip(places).map(open).collect());
        }
    }

    /// The tier that must go up before `tier` can have `need` more series.
    fn crowded(
        &self,
        tier: u32,
        need: u64,
        quotas: &mut Quotas,
        has_room: bool,
        now: Timestamp,
    ) -> Option<u32> {
        let Tier { tenant, level, ref folds, .. } = self.tiers[tier as usize];
        let own = (level < self.config.last_level()).then_some((folds.len() + need as usize, tier));
        let largest = |owner| {
            let others = self.by_size.range((owner, 0, 0)..=(owner, usize::MAX, 0)).next_back();
            others.map(|&(_, size, index)| (size, index)).max(own).map(|(_, index)| index)
        };
        let is_blocked = !has_room
            || quotas.fits_new(tenant, Class::Fold, need, now).is_err()
            || quotas.fits(tenant, Class::Fold, need).is_err();
        let reserves = [(Some(tenant), quotas.tenant(tenant).quota), (None, quotas.total)];
        let mut full = reserves.into_iter().filter(|(_, quota)| !quota.has_reserve(need));
        full.find_map(|(owner, _)| largest(owner)).or(own.filter(|_| is_blocked).map(|_| tier))
    }

    /// Merges a tier's folds into those of the next level. That never takes more room.
    fn raise(&mut self, tier: u32, quotas: &mut Quotas, store: &mut Store, now: Timestamp) {
        let Tier { tenant, level, ref folds, .. } = self.tiers[tier as usize];
        let mut folds: Vec<_> = folds.iter().copied().collect();
        folds.sort_unstable();
        let cost = folds.iter().map(|&at| u64::from(self.all[at as usize].cost)).sum();
        let may_churn = quotas.fits_new(tenant, Class::Fold, cost, now).is_ok();
        let level = if may_churn { level + 1 } else { self.config.last_level() };
        self.change(tier, |own| own.level = level);
        for index in folds {
            let Fold { series, cost, method, is_gauge, key, .. } = self.all[index as usize];
            let place = self.remains(series, level, store);
            if place.0 == key {
                continue;
            }
            quotas.refund(tenant, Class::Fold, cost.into());
            quotas.charge_new(
                tenant,
                Class::Fold,
                if self.has(place.0) { 0 } else { cost.into() },
                now,
            );
            let seeker = Seeker {
                series,
                cost,
                method,
                is_gauge,
                zero: self.all[index as usize].total.zero(),
            };
            let metric = store.view(series).metric.clone();
            let target = self.open(tier, place, metric, &seeker, quotas, store);
            self.change(tier, |own| {
                own.folds.remove(&index);
                own.merged += 1;
            });
            if let Some((old, new)) = self.all.get2_mut(index as usize, target as usize) {
                old.merged_into = Some(target);
                old.pending.take().iter().for_each(|rise| new.add(rise));
                new.newest = new.newest.max(old.newest);
            }
        }
    }

    /// Finds a fold, or makes and charges it.
    pub(super) fn open(
        &mut self,
        tier: u32,
        (key, remains): (u64, Remains),
        metric: Metric,
        seeker: &Seeker,
        quotas: &mut Quotas,
        store: &mut Store,
    ) -> u32 {
        if let Some(&index) = self.by_key.get(&key) {
            return self.current(index);
        }
        let tenant = self.tiers[tier as usize].tenant;
        quotas.charge(tenant, Class::Fold, seeker.cost.into());
        quotas.resize_bytes(tenant, 0, seeker.zero.most_bytes());
        let index = self.all.insert(Fold {
            way: if seeker.is_gauge { Way::Gauge } else { Way::of(&metric) },
            is_gauge: seeker.is_gauge,
            series: remains.intern(metric, store),
            key,
            tenant,
            tier,
            cost: seeker.cost,
            method: seeker.method,
            total: seeker.zero.clone(),
            pending: None,
            start: Timestamp(0),
            newest: Timestamp(0),
            is_emitting: false,
            merged_into: None,
            census: Census::default(),
        }) as u32;
        self.by_key.insert(key, index);
        self.made.push(key);
        self.change(tier, |own| own.folds.insert(index));
        index
    }

    /// Removes a fold that no member names, and that has ended.
    pub(super) fn remove(&mut self, index: u32, quotas: &mut Quotas) {
        let Fold { key, tenant, tier, cost, merged_into, total, .. } =
            self.all.remove(index as usize);
        quotas.resize_bytes(tenant, total.most_bytes(), 0);
        self.by_key.remove(&key);
        if merged_into.is_some() {
            self.tiers[tier as usize].merged -= 1;
        } else {
            self.change(tier, |own| own.folds.remove(&index));
            quotas.refund(tenant, Class::Fold, cost.into());
        }
        self.close_tier(tier, quotas);
    }
}
