//! Counts live series, new series and folding memory against the budget's limits, overall and for
//! each tenant.

use std::sync::Arc;

use ahash::HashMap;
use gpupipe_model::Timestamp;
use gpupipe_model::state::Slab;
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::outcome::Outcome;
use super::slot::Charge;
use super::tenant::{PointsAt, Pool, Quota, Tenant};

/// The most tenants with no live series that are remembered for their new series in the last hour.
const MAX_IDLE_TENANTS: usize = 50_000;
/// Limits a tenant's share of the extra room that is reserved for health signals: it may hold only
/// as much as it leaves free. Of 90,000 series, the first tenant to flood the reserve gets 45,000,
/// and the second 22,500.
const TENANT_HEALTH_WEIGHT: u64 = 1;
/// Limits the share of the reserve for health signals that goes to series with no tenant. They
/// describe the fleet's cards, so they may hold nine times as much as they leave free: 81,000 of
/// 90,000.
const FLEET_HEALTH_WEIGHT: u64 = 9;
/// Limits a tenant's share of the memory for folding: it may hold four times as much as it leaves
/// free. Of 100 MB, the first tenant to flood it gets 80 MB, and the second 16 MB.
const MEMORY_WEIGHT: u64 = 4;

/// The use of every limit, overall and by tenant. A tenant is named by its index in `tenants`.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Quotas {
    #[serde(skip)]
    config: Arc<Config>,
    /// The use of `max_series`.
    pub total: Quota,
    /// All tenants' live series in [`Pool::Health`].
    pub health: u64,
    /// All tenants' live series in [`Pool::Alarm`].
    pub alarms: u64,
    /// All tenants' live series in [`Pool::Displaced`].
    displaced: u64,
    folding_bytes: u64,
    pub tenants: Slab<Tenant>,
    tenants_by_name: HashMap<Arc<str>, u32>,
    /// A number that changes whenever room may have been freed, so that refused series are tried
    /// again only then. It wraps around.
    #[serde(skip)]
    pub epoch: u32,
}

impl Quotas {
    /// Sets the limits. What is in use stays charged, whether or not it fits.
    pub(super) fn set_config(&mut self, config: Arc<Config>) {
        self.total.set_limit(config.max_series, &config);
        for (_, tenant) in self.tenants.iter_mut() {
            tenant.quota.set_limit(config.limit_of(&tenant.name), &config);
        }
        self.config = config;
        self.epoch = self.epoch.wrapping_add(1);
    }

    /// Returns the index of the tenant with this name, adding the tenant if it is new. A caller
    /// that may charge nothing to it must then call [`remove_if_unused`](Self::remove_if_unused).
    pub(super) fn find_or_add_tenant(&mut self, name: &str, now: Timestamp) -> u32 {
        if let Some(&index) = self.tenants_by_name.get(name) {
            return index;
        }
        let name = Arc::<str>::from(name);
        let no_points = PointsAt { time: now, points: 0 };
        let mut quota = Quota::default();
        quota.set_limit(self.config.limit_of(&name), &self.config);
        let index = self.tenants.insert(Tenant {
            name: name.clone(),
            quota,
            rate_start: no_points,
            next_rate_start: no_points,
            ..Tenant::default()
        }) as u32;
        self.tenants_by_name.insert(name, index);
        index
    }

    /// Forgets a tenant if it has no live series, and no record of new series.
    pub(super) fn remove_if_unused(&mut self, index: u32) {
        let Some(tenant) = self.tenants.get(index as usize) else { return };
        if tenant.is_idle() && tenant.churn.minutes.is_empty() {
            self.tenants_by_name.remove(&tenant.name);
            self.tenants.remove(index as usize);
        }
    }

    #[inline]
    pub(super) fn tenant_mut(&mut self, index: u32) -> &mut Tenant {
        &mut self.tenants[index as usize]
    }

    /// Forgets the tenants that have no live series, and have had no new series for an hour.
    pub(super) fn sweep(&mut self, now: Timestamp) {
        let mut idle_tenants = 0;
        self.tenants.retain(|_, tenant| {
            let has_churn = tenant.churn.in_last_hour(now) > 0;
            if !tenant.is_idle() {
                return true;
            }
            idle_tenants += 1;
            if has_churn && idle_tenants <= MAX_IDLE_TENANTS {
                return true;
            }
            self.tenants_by_name.remove(&tenant.name);
            false
        });
        self.epoch = self.epoch.wrapping_add(1);
    }

    /// Whether a tenant that has `held` of a shared resource may take `more` of the `free` rest. It
    /// may hold up to `weight` times what it leaves free, so some is always left for later tenants.
    /// Without a `tenant_label` there are no other tenants, and all of it may be taken.
    fn is_within_fair_share(&self, held: u64, more: u64, free: u64, weight: u64) -> bool {
        let weight = if self.config.tenant_label.is_some() { weight } else { u64::MAX };
        more <= free && held < free.saturating_mul(weight)
    }

    /// The number of series that still fit in a pool of the health reserve. `None` for other pools.
    fn free_in_health_reserve(&self, pool: Pool) -> Option<u64> {
        let for_alarms = self.config.health_reserve / 10;
        let for_health = self.config.health_reserve - for_alarms;
        match pool {
            Pool::Health => Some(for_health.saturating_sub(self.health)),
            Pool::Alarm => Some(for_alarms.saturating_sub(self.alarms)),
            Pool::Regular | Pool::Fold | Pool::Displaced => None,
        }
    }

    /// Checks that `cost` more live series of a tenant fit in `pool`. The error names the limit.
    pub(super) fn check_room(&self, tenant: u32, pool: Pool, cost: u64) -> Result<(), Outcome> {
        let tenant = &self.tenants[tenant as usize];
        if let Some(free) = self.free_in_health_reserve(pool) {
            let weight =
                if tenant.name.is_empty() { FLEET_HEALTH_WEIGHT } else { TENANT_HEALTH_WEIGHT };
            let held = if pool == Pool::Alarm { tenant.alarms } else { tenant.health };
            if !self.is_within_fair_share(held, cost, free, weight) {
                return Err(Outcome::OverTotalLimit);
            }
            return Ok(());
        }
        if !tenant.quota.fits(pool, cost) {
            return Err(Outcome::OverTenantLimit);
        }
        if !self.total.fits(pool, cost) {
            return Err(Outcome::OverTotalLimit);
        }
        Ok(())
    }

    /// Counts `cost` more live series of a tenant in `pool`, whether or not they fit.
    pub(super) fn charge(&mut self, tenant: u32, pool: Pool, cost: u64) {
        for count in self.live_counts(tenant, pool) {
            *count += cost;
        }
    }

    /// Frees the room of `cost` live series that were [charged](Self::charge) earlier.
    pub(super) fn refund(&mut self, tenant: u32, pool: Pool, cost: u64) {
        for count in self.live_counts(tenant, pool) {
            *count -= cost;
        }
        self.epoch = self.epoch.wrapping_add(1);
    }

    /// Frees the room that a slot took up.
    pub(super) fn refund_charge(&mut self, charge: Charge) {
        self.refund(charge.tenant, charge.pool, charge.cost.into());
    }

    /// Charges the room that a slot had under an earlier config, and returns whether it still fits.
    ///
    /// A tenant's share of the reserve for health signals depends on the order in which series
    /// arrived. So a health signal keeps its slot if the reserve has room, whatever that share.
    pub(super) fn charge_again(&mut self, Charge { tenant, pool, cost }: Charge) -> bool {
        let fits = match self.free_in_health_reserve(pool) {
            Some(free) => u64::from(cost) <= free,
            None => self.check_room(tenant, pool, cost.into()).is_ok(),
        };
        if fits {
            self.charge(tenant, pool, cost.into());
        }
        fits
    }

    /// The tenant's count of live series in `pool`, and the overall count.
    fn live_counts(&mut self, tenant: u32, pool: Pool) -> [&mut u64; 2] {
        let tenant = &mut self.tenants[tenant as usize];
        match pool {
            Pool::Regular => [&mut tenant.quota.regular, &mut self.total.regular],
            Pool::Health => [&mut tenant.health, &mut self.health],
            Pool::Alarm => [&mut tenant.alarms, &mut self.alarms],
            Pool::Fold => [&mut tenant.quota.folds, &mut self.total.folds],
            Pool::Displaced => [&mut tenant.displaced, &mut self.displaced],
        }
    }

    /// The limit on a tenant's new series in an hour, for a series in `pool`. With
    /// `max_new_per_hour = 100`, that is 90 for regular series and 100 for folds. The health
    /// reserve has no such limit, and neither do the series that lack a configured `tenant_label`.
    fn churn_limit(&self, tenant: u32, pool: Pool) -> Option<u64> {
        let limit = self.config.max_new_per_hour?;
        if self.config.tenant_label.is_some() && self.tenants[tenant as usize].name.is_empty() {
            return None;
        }
        match pool {
            Pool::Regular => Some(limit - self.config.fold_reserve_of(limit)),
            Pool::Fold => Some(limit),
            Pool::Health | Pool::Alarm | Pool::Displaced => None,
        }
    }

    /// Checks that `count` more new series of a tenant fit within `max_new_per_hour`.
    pub(super) fn check_churn(
        &mut self,
        tenant: u32,
        pool: Pool,
        count: u64,
        now: Timestamp,
    ) -> Result<(), Outcome> {
        if count > 0
            && let Some(limit) = self.churn_limit(tenant, pool)
            && self.tenant_mut(tenant).churn.in_last_hour(now) + count > limit
        {
            return Err(Outcome::OverChurnLimit);
        }
        Ok(())
    }

    /// Counts new series against `max_new_per_hour`, if that limit applies to them.
    pub(super) fn charge_churn(&mut self, tenant: u32, pool: Pool, count: u64, now: Timestamp) {
        if count > 0 && self.churn_limit(tenant, pool).is_some() {
            self.tenant_mut(tenant).churn.add(count, now);
        }
    }

    /// An estimate of the memory of the tenants' records, and of the series being folded.
    pub(super) fn bytes(&self) -> usize {
        self.tenants.len() * 2 * size_of::<Tenant>() + self.folding_bytes as usize
    }

    /// Whether a tenant may use `bytes` more memory for folding, of the `max_bytes` that all share.
    pub(super) fn has_memory(&self, tenant: u32, bytes: usize, max_bytes: usize) -> bool {
        let free = (max_bytes as u64).saturating_sub(self.folding_bytes);
        let held = self.tenants[tenant as usize].folding_bytes;
        self.is_within_fair_share(held, bytes as u64, free, MEMORY_WEIGHT)
    }

    /// Counts `count` more input series as being folded for a tenant, with their memory.
    pub(super) fn add_members(&mut self, tenant: u32, count: u64, bytes: usize) {
        self.tenant_mut(tenant).members += count;
        self.resize_memory(tenant, 0, bytes);
    }

    pub(super) fn remove_members(&mut self, tenant: u32, count: u64, bytes: usize) {
        self.tenant_mut(tenant).members -= count;
        self.resize_memory(tenant, bytes, 0);
    }

    /// Records that one of a tenant's folds, or one of their members, has gone from `before` to
    /// `after` bytes.
    pub(super) fn resize_memory(&mut self, tenant: u32, before: usize, after: usize) {
        let tenant = &mut self.tenants[tenant as usize];
        for bytes in [&mut tenant.folding_bytes, &mut self.folding_bytes] {
            *bytes = *bytes + after as u64 - before as u64;
        }
    }
}
