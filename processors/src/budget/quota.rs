//! The count of live series and of new ones, against each limit.

use std::collections::VecDeque;
use std::sync::Arc;

use gpupipe_model::Timestamp;
use slab::Slab;

use super::{Config, Fate};

/// Tenants with no series are remembered for their churn, up to this many.
const MAX_IDLE_TENANTS: usize = 50_000;

/// What a series is counted as.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Class {
    /// It goes out as it came, and leaves the fold reserve alone.
    Plain,
    /// It is in the health reserve, which is on top of the limits.
    Health,
    /// It is in the part of that which is kept for signals that have gone off.
    Alarm,
    /// A folded series. The reserve is kept for these, and they may use any other room.
    Fold,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Quota {
    pub limit: Option<u64>,
    reserve: u64,
    pub plain: u64,
    pub folds: u64,
}

impl Quota {
    fn new(limit: Option<u64>, config: &Config) -> Self {
        Self { limit, reserve: config.reserve_of(limit.unwrap_or(0)), plain: 0, folds: 0 }
    }

    fn fits(&self, class: Class, cost: u64) -> bool {
        self.limit.is_none_or(|limit| {
            self.plain + self.folds + cost <= limit
                && (class == Class::Fold || self.plain + cost <= limit - self.reserve)
        })
    }

    /// Whether that many more folded series would stay within the reserve.
    pub(super) fn has_reserve(&self, cost: u64) -> bool {
        self.limit.is_none() || self.folds + cost <= self.reserve
    }
}

/// New series by the minute. A minute counts until all of it is over an hour ago.
#[derive(Default)]
pub(super) struct Churn {
    pub minutes: VecDeque<(u64, u64)>,
}

impl Churn {
    fn minute(now: Timestamp) -> u64 {
        now.millis() / 60_000
    }

    pub(super) fn recent(&mut self, now: Timestamp) -> u64 {
        while self.minutes.pop_front_if(|(at, _)| *at + 60 < Self::minute(now)).is_some() {}
        self.minutes.iter().map(|(_, count)| count).sum()
    }

    fn add(&mut self, count: u64, now: Timestamp) {
        match self.minutes.back_mut() {
            Some((at, sum)) if *at >= Self::minute(now) => *sum += count,
            _ => self.minutes.push_back((Self::minute(now), count)),
        }
    }
}

#[derive(Default)]
pub(super) struct Tenant {
    /// Empty for the series that have no tenant.
    pub name: Arc<str>,
    pub quota: Quota,
    health: u64,
    alarms: u64,
    pub churn: Churn,
    /// Its series that are being folded, and their memory.
    pub folded: u64,
    folded_bytes: u64,
    /// Whatever else has its position.
    pub users: u32,
    /// Points that have gone out, and that count at two earlier times.
    pub points: u64,
    pub marks: [(Timestamp, u64); 2],
}

impl Tenant {
    fn is_idle(&self) -> bool {
        self.quota.plain
            + self.quota.folds
            + self.health
            + self.alarms
            + self.folded
            + u64::from(self.users)
            == 0
    }
}

/// Whether one who has `own` of a pool, of which `free` is left, may take `more`. It may have up to
/// `weight` times what it leaves, so there is always some for whoever comes later.
fn is_fair(own: u64, more: u64, free: u64, weight: u64) -> bool {
    more <= free && own < free.saturating_mul(weight)
}

pub(super) struct Quotas {
    config: Arc<Config>,
    pub total: Quota,
    pub health: u64,
    pub alarms: u64,
    folded_bytes: u64,
    pub tenants: Slab<Tenant>,
    by_name: ahash::HashMap<Arc<str>, u32>,
    /// Rises, and wraps, whenever there may be room that there was not before.
    pub epoch: u32,
}

impl Quotas {
    pub(super) fn new(config: Arc<Config>) -> Self {
        let total = Quota::new(config.max_series, &config);
        let (health, alarms, folded_bytes, tenants, by_name, epoch) = Default::default();
        Self { config, total, health, alarms, folded_bytes, tenants, by_name, epoch }
    }

    /// The position of a tenant. Unless something is charged to it, [`close`](Self::close) it.
    pub(super) fn open(&mut self, name: &str, now: Timestamp) -> u32 {
        self.by_name.get(name).copied().unwrap_or_else(|| {
            let (name, marks) = (Arc::<str>::from(name), [(now, 0); 2]);
            let quota = Quota::new(self.config.limit_of(&name), &self.config);
            let tenant = Tenant { name: name.clone(), quota, marks, ..Tenant::default() };
            *self.by_name.entry(name).or_insert(self.tenants.insert(tenant) as u32)
        })
    }

    /// Forgets a tenant that has nothing.
    pub(super) fn close(&mut self, tenant: u32) {
        let is_over = |own: &Tenant| own.is_idle() && own.churn.minutes.is_empty();
        if self.tenants.get(tenant as usize).is_some_and(is_over) {
            self.by_name.remove(&self.tenants.remove(tenant as usize).name);
        }
    }

    #[inline]
    pub(super) fn tenant(&mut self, tenant: u32) -> &mut Tenant {
        &mut self.tenants[tenant as usize]
    }

    /// Forgets the tenants that have had nothing for an hour.
    pub(super) fn sweep(&mut self, now: Timestamp) {
        let mut idle = 0;
        self.tenants.retain(|_, tenant| {
            let has_churn = tenant.churn.recent(now) > 0;
            idle += usize::from(tenant.is_idle());
            let stays = !tenant.is_idle() || has_churn && idle <= MAX_IDLE_TENANTS;
            if !stays {
                self.by_name.remove(&tenant.name);
            }
            stays
        });
        self.epoch = self.epoch.wrapping_add(1);
    }

    /// With no tenants, there is nobody to leave a share for.
    fn weight(&self, usual: u64) -> u64 {
        if self.config.tenant_label.is_some() { usual } else { u64::MAX }
    }

    /// What is left of the class's part of the health reserve, if it has one.
    pub(super) fn free_health(&self, class: Class) -> Option<u64> {
        let (size, for_alarms) = (self.config.health_reserve, self.config.health_reserve / 10);
        match class {
            Class::Health => Some((size - for_alarms).saturating_sub(self.health)),
            Class::Alarm => Some(for_alarms.saturating_sub(self.alarms)),
            Class::Plain | Class::Fold => None,
        }
    }

    /// Whether `cost` more live series fit.
    pub(super) fn fits(&self, tenant: u32, class: Class, cost: u64) -> Result<(), Fate> {
        let own = &self.tenants[tenant as usize];
        if let Some(free) = self.free_health(class) {
            // The series with no tenant are the fleet's own cards.
            let weight = self.weight(if own.name.is_empty() { 9 } else { 1 });
            let held = if class == Class::Alarm { own.alarms } else { own.health };
            return is_fair(held, cost, free, weight).then_some(()).ok_or(Fate::OverTotal);
        }
        own.quota.fits(class, cost).then_some(()).ok_or(Fate::OverTenant)?;
        self.total.fits(class, cost).then_some(()).ok_or(Fate::OverTotal)
    }

    /// Counts live series, whether or not they fit.
    pub(super) fn charge(&mut self, tenant: u32, class: Class, cost: u64) {
        self.counts(tenant, class).into_iter().for_each(|count| *count += cost);
    }

    pub(super) fn refund(&mut self, tenant: u32, class: Class, cost: u64) {
        self.counts(tenant, class).into_iter().for_each(|count| *count -= cost);
        self.epoch = self.epoch.wrapping_add(1);
    }

    fn counts(&mut self, tenant: u32, class: Class) -> [&mut u64; 2] {
        let own = &mut self.tenants[tenant as usize];
        match class {
            Class::Plain => [&mut own.quota.plain, &mut self.total.plain],
            Class::Health => [&mut own.health, &mut self.health],
            Class::Alarm => [&mut own.alarms, &mut self.alarms],
            Class::Fold => [&mut own.quota.folds, &mut self.total.folds],
        }
    }

    fn churn_limit(&self, tenant: u32, class: Class) -> Option<u64> {
        let has_none = self.tenants[tenant as usize].name.is_empty();
        let is_exempt =
            self.free_health(class).is_some() || has_none && self.config.tenant_label.is_some();
        let limit = self.config.max_new_per_hour.filter(|_| !is_exempt)?;
        Some(if class == Class::Fold { limit } else { limit - self.config.reserve_of(limit) })
    }

    /// Whether `count` more new series fit in the hour.
    pub(super) fn fits_new(
        &mut self,
        tenant: u32,
        class: Class,
        count: u64,
        now: Timestamp,
    ) -> Result<(), Fate> {
        let limit = self.churn_limit(tenant, class).filter(|_| count > 0);
        let fits = limit.is_none_or(|limit| self.tenant(tenant).churn.recent(now) + count <= limit);
        fits.then_some(()).ok_or(Fate::OverChurn)
    }

    pub(super) fn charge_new(&mut self, tenant: u32, class: Class, count: u64, now: Timestamp) {
        if count > 0 && self.churn_limit(tenant, class).is_some() {
            self.tenant(tenant).churn.add(count, now);
        }
    }

    /// An estimate of the memory of the tenants, and of the series being folded.
    pub(super) fn bytes(&self) -> usize {
        self.tenants.len() * 2 * size_of::<Tenant>() + self.folded_bytes as usize
    }

    /// Whether the series being folded may take `bytes` more, of the `most` that all share.
    pub(super) fn fits_folded(&self, tenant: u32, bytes: usize, most: usize) -> bool {
        let free = (most as u64).saturating_sub(self.folded_bytes);
        is_fair(self.tenants[tenant as usize].folded_bytes, bytes as u64, free, self.weight(4))
    }

    /// Notes that a series being folded for `tenant` has gone from `before` to `after` bytes.
    pub(super) fn resize_folded(&mut self, tenant: u32, before: usize, after: usize) {
        let own = &mut self.tenants[tenant as usize];
        own.folded = own.folded + u64::from(before == 0) - u64::from(after == 0);
        self.resize_bytes(tenant, before, after);
    }

    /// The same for a fold's own buckets.
    pub(super) fn resize_bytes(&mut self, tenant: u32, before: usize, after: usize) {
        let own = &mut self.tenants[tenant as usize];
        for bytes in [&mut own.folded_bytes, &mut self.folded_bytes] {
            *bytes = *bytes + after as u64 - before as u64;
        }
    }
}
