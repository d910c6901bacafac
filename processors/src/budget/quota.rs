//! The count of live series, against each limit.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpupipe_pipeline::ledger::{Count, Meter};
use slab::Slab;

use super::Config;

/// The limit that refused a series.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Limit {
    Total,
    Tenant,
    /// The store has no room.
    Memory,
}

impl Limit {
    pub(super) const ALL: [Self; 3] = [Self::Total, Self::Tenant, Self::Memory];

    /// The reason in the ledger: the key of the limit, where the budget has one.
    pub(super) fn key(self) -> &'static str {
        match self {
            Self::Total => "max_series",
            Self::Tenant => "max_series_per_tenant",
            Self::Memory => "store_full",
        }
    }
}

/// What a series is counted against.
#[derive(Clone, Copy)]
pub(super) enum Account {
    /// The health reserve, which is on top of the limits.
    Reserve,
    /// The overall limit alone.
    Total,
    /// The overall limit, and this tenant's.
    Tenant(u32),
}

#[derive(Clone, Copy)]
struct Quota {
    used: u64,
    limit: u64,
}

impl Quota {
    fn new(limit: Option<u64>) -> Self {
        Self { used: 0, limit: limit.unwrap_or(u64::MAX) }
    }

    fn fits(self, cost: u32) -> bool {
        u64::from(cost) <= self.limit - self.used
    }
}

pub(super) struct Quotas {
    total: (Quota, Count),
    reserve: (Quota, Count),
    /// Only tenants that have a limit and a series.
    tenants: Slab<(Quota, Arc<str>)>,
    by_name: ahash::HashMap<Arc<str>, u32>,
    named_limits: BTreeMap<String, u64>,
    default_limit: Option<u64>,
}

impl Quotas {
    pub(super) fn new(config: &Config, meter: &Meter) -> Self {
        let help = "Live series that the budget has admitted.";
        let gauge = |pool| meter.count("gpupipe_budget_series", help, &[("pool", pool)]);
        Self {
            total: (Quota::new(config.max_series), gauge("limit")),
            reserve: (Quota::new(Some(config.health_reserve)), gauge("health_reserve")),
            tenants: Slab::new(),
            by_name: Default::default(),
            named_limits: config.tenants.clone(),
            default_limit: config.max_series_per_tenant,
        }
    }

    /// Charges a new series to `tenant`, which is empty if it has none.
    pub(super) fn open(&mut self, tenant: &str, cost: u32) -> Result<Account, Limit> {
        let limit = self.named_limits.get(tenant).copied().or(self.default_limit);
        let account = match self.by_name.get(tenant) {
            Some(&index) => Account::Tenant(index),
            None if tenant.is_empty() || limit.is_none() => Account::Total,
            None if !Quota::new(limit).fits(cost) => return Err(Limit::Tenant),
            None if !self.total.0.fits(cost) => return Err(Limit::Total),
            None => {
                let name = Arc::<str>::from(tenant);
                let index = self.tenants.insert((Quota::new(limit), name.clone())) as u32;
                self.by_name.insert(name, index);
                Account::Tenant(index)
            }
        };
        self.charge(account, cost).map(|()| account)
    }

    /// The account's pool and its gauge, and its tenant's quota.
    fn parts(&mut self, account: Account) -> (&mut (Quota, Count), Option<&mut Quota>) {
        match account {
            Account::Reserve => (&mut self.reserve, None),
            Account::Total => (&mut self.total, None),
            Account::Tenant(index) => (&mut self.total, Some(&mut self.tenants[index as usize].0)),
        }
    }

    /// Takes all of `cost`, or nothing.
    pub(super) fn charge(&mut self, account: Account, cost: u32) -> Result<(), Limit> {
        let ((pool, gauge), tenant) = self.parts(account);
        if tenant.as_ref().is_some_and(|tenant| !tenant.fits(cost)) {
            return Err(Limit::Tenant);
        } else if !pool.fits(cost) {
            return Err(Limit::Total);
        }
        tenant.into_iter().chain([pool]).for_each(|quota| quota.used += u64::from(cost));
        gauge.add(cost.into());
        Ok(())
    }

    pub(super) fn refund(&mut self, account: Account, cost: u32) {
        let ((pool, gauge), tenant) = self.parts(account);
        tenant.into_iter().chain([pool]).for_each(|quota| quota.used -= u64::from(cost));
        gauge.subtract(cost.into());
        if let Account::Tenant(index) = account
            && self.tenants[index as usize].0.used == 0
        {
            self.by_name.remove(&self.tenants.remove(index as usize).1);
        }
    }
}
