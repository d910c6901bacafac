//! The `gpupipe_budget_*` metrics, in which the budget reports on itself.

use std::cmp::Reverse;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::metrics::{Counter, Gauge, Meter, Row, Table};

use super::config::Config;
use super::outcome::Outcome;
use super::overflow_stats::OverflowStats;
use super::quota::Quotas;
use super::tenant::{PointsAt, Tenant};
use crate::series_text::{OTHER, clip};

/// The most tenants that the budget's metrics name. The rest are added up under `(other)`.
const MAX_NAMED_TENANTS: usize = 500;
/// A tenant's rate of points is averaged over one to two of these periods, since senders deliver
/// their points in bursts.
const RATE_PERIOD: Duration = Duration::from_secs(60);

/// The counters for one [`Outcome`].
struct OutcomeCounter {
    points: Counter,
    /// The pipeline's count of dropped points, if points with this outcome go no further.
    dropped: Option<Counter>,
}

/// One processor's part of a gauge. The gauge is shared with the processor's other copies, and with
/// its successor after a reload, so each adds only its part, and takes that off when it is dropped.
struct GaugeShare {
    gauge: Gauge,
    value: u64,
}

impl GaugeShare {
    fn set(&mut self, value: u64) {
        self.gauge.add(value);
        self.gauge.subtract(self.value);
        self.value = value;
    }
}

impl Drop for GaugeShare {
    fn drop(&mut self) {
        self.gauge.subtract(self.value);
    }
}

/// The handles of all of the budget's metrics.
pub(super) struct BudgetMetrics {
    /// The counters of points, in the order of [`Outcome::ALL`].
    outcomes: [OutcomeCounter; Outcome::ALL.len()],
    /// The points that the budget has inserted into passing batches.
    pub produced: Counter,
    pub skipped_points: Counter,
    series_in_limit: GaugeShare,
    series_in_health_reserve: GaugeShare,
    tenant_series: Table,
    tenant_limits: Table,
    tenant_folded_series: Table,
    tenant_rates: Table,
    overflow_points: Table,
}

impl BudgetMetrics {
    pub(super) fn new(config: &Config, meter: &Meter) -> Self {
        let outcome_counter = |outcome: Outcome| {
            let help =
                "Points by what the budget did with them, or under `report`, would have done.";
            let label = outcome.label();
            let is_dropped = !outcome.goes_out(config.is_report_only());
            OutcomeCounter {
                points: meter.counter("gpupipe_budget_points_total", help, &[("fate", label)]),
                dropped: is_dropped.then(|| meter.dropped(label)),
            }
        };
        let series_gauge = |pool| {
            let help = "Live series that the budget has admitted or made.";
            let gauge = meter.gauge("gpupipe_budget_series", help, &[("pool", pool)]);
            GaugeShare { gauge, value: 0 }
        };
        Self {
            outcomes: Outcome::ALL.map(outcome_counter),
            produced: meter.produced(),
            skipped_points: meter.counter(
                "gpupipe_budget_skipped_points_total",
                "Points of folded series that were not filled in after a backlog, for lack of memory.",
                &[],
            ),
            series_in_limit: series_gauge("limit"),
            series_in_health_reserve: series_gauge("health_reserve"),
            tenant_series: meter.table(
                "gpupipe_budget_tenant_series",
                "The tenant's live series that count against its limit.",
            ),
            tenant_limits: meter.table("gpupipe_budget_tenant_max_series", "The tenant's limit."),
            tenant_folded_series: meter.table(
                "gpupipe_budget_tenant_folded_series",
                "The tenant's series that have no slot, and are being folded.",
            ),
            tenant_rates: meter.table(
                "gpupipe_budget_tenant_points_per_second",
                "The tenant's points that went out, over the last minute or two.",
            ),
            overflow_points: meter.table(
                "gpupipe_budget_overflow_points_total",
                "Points of series with no slot, and the label that has the most values among those.",
            ),
        }
    }

    /// Counts a batch's points. `counts` has a number for each of [`Outcome::ALL`].
    pub(super) fn count_points(&self, counts: [u64; Outcome::ALL.len()]) {
        for (counter, count) in self.outcomes.iter().zip(counts) {
            counter.points.add(count);
            if let Some(dropped) = &counter.dropped {
                dropped.add(count);
            }
        }
    }

    pub(super) fn set_live_series(&mut self, quotas: &Quotas) {
        self.series_in_limit.set(quotas.total.used());
        self.series_in_health_reserve.set(quotas.health + quotas.alarms);
    }

    /// Updates the metrics that have a `tenant` label. If there are too many tenants to name them
    /// all, those with the most folded series come first, and then those with the most live series.
    pub(super) fn publish_tenants(&self, quotas: &mut Quotas, now: Timestamp) {
        for (_, tenant) in quotas.tenants.iter_mut() {
            if now.since(tenant.next_rate_start.time) >= RATE_PERIOD {
                tenant.rate_start = tenant.next_rate_start;
                tenant.next_rate_start = PointsAt { time: now, points: tenant.points };
            }
        }
        let mut tenants: Vec<_> = quotas.tenants.iter().map(|(_, tenant)| tenant).collect();
        if tenants.len() > MAX_NAMED_TENANTS {
            tenants.select_nth_unstable_by_key(MAX_NAMED_TENANTS, |tenant| {
                Reverse((tenant.members, tenant.quota.used()))
            });
        }
        self.tenant_series.set(rows(&tenants, |tenant| Some(tenant.quota.used() as f64)));
        self.tenant_limits.set(rows(&tenants, |tenant| Some(tenant.quota.limit? as f64)));
        self.tenant_folded_series
            .set(rows(&tenants, |tenant| (tenant.members > 0).then_some(tenant.members as f64)));
        self.tenant_rates.set(rows(&tenants, |tenant| {
            let seconds = now.since(tenant.rate_start.time).as_secs_f64().max(1.0);
            Some((tenant.points - tenant.rate_start.points) as f64 / seconds)
        }));
    }

    pub(super) fn publish_overflow(&self, stats: &OverflowStats, config: &Config) {
        self.overflow_points.set(stats.rows(config));
    }
}

/// A row for each of the first [`MAX_NAMED_TENANTS`] tenants, and one row with the sum of the rest.
/// A tenant for which `value_of` gives `None` is left out.
fn rows(tenants: &[&Tenant], value_of: impl Fn(&Tenant) -> Option<f64>) -> Vec<Row> {
    let (named, others) = tenants.split_at(tenants.len().min(MAX_NAMED_TENANTS));
    let mut rows = Vec::new();
    for tenant in named {
        if let Some(value) = value_of(tenant) {
            rows.push((vec![("tenant", clip(&tenant.name).into())], value));
        }
    }
    let other_values = others.iter().filter_map(|tenant| value_of(tenant));
    if let Some(sum) = other_values.reduce(|sum, value| sum + value) {
        rows.push((vec![("tenant", OTHER.into())], sum));
    }
    rows
}
