//! The budget's own metrics.

use std::cmp::Reverse;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::metrics::Gauge;
use gpupipe_pipeline::metrics::{Counter, Meter, Table};

use super::blame::Blame;
use super::config::Overflow;
use super::quota::{Quotas, Tenant};
use super::{Config, Fate};
use crate::spelling::{OTHER, clip};

const MAX_TENANTS: usize = 500;
/// A rate covers between one and two of these, since senders come in bursts.
const RATE_PERIOD: Duration = Duration::from_secs(60);

pub(super) struct Report {
    /// By [`Fate`]: points, and the same in the ledger if they go no further.
    fates: [(Counter, Option<Counter>); Fate::ALL.len()],
    pub produced: Counter,
    /// The limit's, and the health reserve's; each with this copy's part in it.
    pools: [(Gauge, u64); 2],
    series: Table,
    limits: Table,
    folded: Table,
    rates: Table,
    overflow: Table,
}

/// The gauges are shared with its copies and successors.
impl Drop for Report {
    fn drop(&mut self) {
        self.pools.iter().for_each(|(gauge, own)| gauge.subtract(*own));
    }
}

impl Report {
    pub(super) fn new(config: &Config, meter: &Meter) -> Self {
        let fate = |fate: Fate| {
            let help =
                "Points by what the budget did with them, or under `report`, would have done.";
            let is_lost = fate != Fate::Passed && config.overflow != Overflow::Report;
            let points =
                meter.counter("gpupipe_budget_points_total", help, &[("fate", fate.word())]);
            (points, is_lost.then(|| meter.dropped(fate.word())))
        };
        let help = "Live series that the budget has admitted or made.";
        let pool = |pool| (meter.gauge("gpupipe_budget_series", help, &[("pool", pool)]), 0);
        Self {
            fates: Fate::ALL.map(fate),
            produced: meter.produced(),
            pools: ["limit", "health_reserve"].map(pool),
            series: meter.table(
                "gpupipe_budget_tenant_series",
                "The tenant's live series that count against its limit.",
            ),
            limits: meter.table("gpupipe_budget_tenant_max_series", "The tenant's limit."),
            folded: meter.table(
                "gpupipe_budget_tenant_folded_series",
                "The tenant's series that have no slot, and are being folded.",
            ),
            rates: meter.table(
                "gpupipe_budget_tenant_points_per_second",
                "The tenant's points that went out, over the last minute or two.",
            ),
            overflow: meter.table(
                "gpupipe_budget_overflow_points_total",
                "Points of series with no slot, and the label that has the most values among those.",
            ),
        }
    }

    pub(super) fn count(&self, points: [u64; Fate::ALL.len()]) {
        for ((all, dropped), points) in self.fates.iter().zip(points) {
            all.add(points);
            dropped.iter().for_each(|dropped| dropped.add(points));
        }
    }

    pub(super) fn set_pools(&mut self, quotas: &Quotas) {
        let used = [quotas.total.plain + quotas.total.folds, quotas.health + quotas.alarms];
        for ((gauge, own), used) in self.pools.iter_mut().zip(used) {
            gauge.add(used);
            gauge.subtract(std::mem::replace(own, used));
        }
    }

    /// Names the tenants that are furthest over, and then the largest.
    pub(super) fn publish(
        &self,
        quotas: &mut Quotas,
        blame: &mut Blame,
        config: &Config,
        now: Timestamp,
    ) {
        let series = |own: &Tenant| own.quota.plain + own.quota.folds;
        let mut tenants: Vec<_> = quotas.tenants.iter_mut().map(|(_, tenant)| tenant).collect();
        for tenant in tenants.iter_mut().filter(|own| now.since(own.marks[1].0) >= RATE_PERIOD) {
            tenant.marks = [tenant.marks[1], (now, tenant.points)];
        }
        if tenants.len() > MAX_TENANTS {
            tenants
                .select_nth_unstable_by_key(MAX_TENANTS, |own| Reverse((own.folded, series(own))));
        }
        let (named, others) = tenants.split_at(tenants.len().min(MAX_TENANTS));
        let set = |table: &Table, value: &dyn Fn(&Tenant) -> Option<f64>| {
            let rest = others.iter().filter_map(|own| value(own)).reduce(|a, b| a + b);
            let rows = named.iter().map(|own| (clip(&own.name), value(own))).chain([(OTHER, rest)]);
            table.set(
                rows.filter_map(|(name, value)| Some((vec![("tenant", name.into())], value?))),
            );
        };
        set(&self.series, &|own| Some(series(own) as f64));
        set(&self.limits, &|own| own.quota.limit.map(|limit| limit as f64));
        set(&self.folded, &|own| (own.folded > 0).then_some(own.folded as f64));
        set(&self.rates, &|own| {
            let (since, before) = own.marks[0];
            Some((own.points - before) as f64 / now.since(since).as_secs_f64().max(1.0))
        });
        self.overflow.set(blame.review(config, now));
    }
}
