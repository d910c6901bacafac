use std::collections::BTreeMap;

use gpupipe_model::NAME_LABEL;
use gpupipe_model::matching::Selector;
use gpupipe_model::store::SeriesView;
use gpupipe_model::time::MAX_OUTPUT_INTERVAL;
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::shard::{REPLICA_LABEL, Shard};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Budget;
use crate::nature::Method;

/// The default of `health_reserve`.
pub const HEALTH_RESERVE: u64 = 100_000;

/// `type = "budget"`
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The limit on all live series together.
    pub(super) max_series: Option<u64>,
    /// The label that names a series' tenant. A series without it counts only against `max_series`.
    pub(super) tenant_label: Option<String>,
    /// The limit of each tenant that `tenants` doesn't name.
    pub(super) max_series_per_tenant: Option<u64>,
    /// The limits of particular tenants.
    pub(super) tenants: BTreeMap<String, u64>,
    /// A slot frees at its series' stale marker, or after this long with no point. Below `5m`,
    /// expiry sends a marker.
    pub(super) expire_after: Period,
    /// The limit on each tenant's new series in any hour. With no `tenant_label`, on all.
    pub(super) max_new_per_hour: Option<u64>,
    /// What happens to a series with no slot. `drop`: its points are dropped until a slot frees,
    /// and there is no fold reserve. `report`: nothing, but the budget's metrics show what `fold`
    /// would do.
    pub(super) overflow: Overflow,
    /// The labels that folded series lose first, in order.
    pub(super) shed: Vec<String>,
    /// The labels that folded series never lose.
    pub(super) keep: Vec<String>,
    /// How often folded series go out.
    pub(super) fold_interval: Period,
    /// The share of each limit, rounded up, that is kept for folded series.
    pub(super) fold_reserve: f64,
    /// How gauges fold, where not as the catalogue says or by sum. The first that matches counts.
    pub(super) folds: Vec<FoldRule>,
    /// Series that draw on the health reserve.
    pub(super) protect: Vec<Selector>,
    /// Health signals draw on the reserve too: XIDs, ECC, retired pages, remapped rows, link errors
    /// and health watches in any exporter's names, `gpu_up`, `gpu_source_up`, `gpu_profiling_up`,
    /// `gpu_verdict`, `up`, and `gpupipe_*`.
    pub(super) protect_health: bool,
    /// The series in the reserve for health signals, which is on top of the limits.
    pub(super) health_reserve: u64,
    /// Allows tenants that span shards, and labels folded series with `replica`.
    partial: bool,
    /// The shard's name, if the input is split or the budget is partial.
    #[serde(skip)]
    replica: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(super) enum Overflow {
    Fold,
    Drop,
    /// Everything passes, and the budget's metrics say what folding would do.
    Report,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "fold_rule")]
pub(super) struct FoldRule {
    /// A series that matches is a gauge, even if it is called `…_count`.
    #[serde(rename = "match")]
    pub selector: Selector,
    /// How its values become one.
    #[serde(rename = "as")]
    pub method: Method,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_series: None,
            tenant_label: None,
            max_series_per_tenant: None,
            tenants: BTreeMap::new(),
            expire_after: Period::seconds(600),
            max_new_per_hour: None,
            overflow: Overflow::Fold,
            shed: Vec::new(),
            keep: Vec::new(),
            fold_interval: Period::seconds(15),
            fold_reserve: 0.1,
            folds: Vec::new(),
            protect: Vec::new(),
            protect_health: true,
            health_reserve: HEALTH_RESERVE,
            partial: false,
            replica: None,
        }
    }
}

impl Config {
    /// The part of `limit` that is kept for folded series.
    pub(super) fn reserve_of(&self, limit: u64) -> u64 {
        // In millionths, since a tenth of 30 is over 3 in floating point.
        let share = if self.overflow == Overflow::Drop { 0.0 } else { self.fold_reserve * 1e6 };
        (u128::from(limit) * share.round() as u128).div_ceil(1_000_000) as u64
    }

    /// `tenant` is empty for the series that have none.
    pub(super) fn limit_of(&self, tenant: &str) -> Option<u64> {
        let limit = self.tenants.get(tenant).copied().or(self.max_series_per_tenant);
        limit.filter(|_| !tenant.is_empty())
    }

    /// The label that a folded series of `series` needs, to stay apart from other shards' folds.
    pub(super) fn replica_of(&self, series: &SeriesView<'_>) -> Option<&str> {
        self.replica.as_deref().filter(|&own| self.partial || series.label(REPLICA_LABEL) == own)
    }

    /// Refuses a budget whose tenants could span shards, unless it says so.
    fn place(&mut self, shard: &Shard) -> Result<(), ConfigError> {
        self.replica = (self.partial || !shard.key.is_empty()).then(|| shard.replica());
        let is_whole = |label: &str| self.partial || self.tenant_label.as_deref() == Some(label);
        let what = ("tenant_label", "each shard would grant a tenant its whole limit");
        shard.require_exact(what, is_whole, "shard by the tenant's label alone")?;
        self.partial |= shard.can_lose_keys();
        Ok(())
    }

    fn check(&self) -> Result<(), ConfigError> {
        let per_tenant = self.max_series_per_tenant.is_some() || !self.tenants.is_empty();
        let stays = |label: &&String| {
            *label == NAME_LABEL
                || self.keep.iter().chain(&self.tenant_label).any(|own| own == *label)
        };
        let (key, cause, fix) =
            if !per_tenant && self.max_series.or(self.max_new_per_hour).is_none() {
                let fix = "set `max_series`, or `tenant_label` and `max_series_per_tenant`";
                ("max_series", "the budget has no limit".into(), fix)
            } else if per_tenant && self.tenant_label.is_none() {
                let key = if self.tenants.is_empty() { "max_series_per_tenant" } else { "tenants" };
                let fix = "say which label names the tenant, as in tenant_label = \"namespace\"";
                (key, "tenants have limits, but nothing tells them apart".into(), fix)
            } else if !(0.0..=1.0).contains(&self.fold_reserve) {
                let fix = "write it as a number from 0 to 1, such as 0.1 for a tenth";
                ("fold_reserve", "the reserve is a share of each limit".into(), fix)
            } else if let Some(label) = self.shed.iter().find(stays) {
                ("shed", format!("a folded series never loses `{label}`"), "remove it from `shed`")
            } else {
                return Ok(());
            };
        Err(ConfigError::new(key, cause, fix))
    }
}

impl component::Config<dyn Processor> for Config {
    fn build(mut self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        self.tenant_label.take_if(|label| label.is_empty());
        self.check()?;
        self.place(&context.shard)?;
        if self.fold_interval.0 > MAX_OUTPUT_INTERVAL && !context.shard.is_replayed {
            tracing::warn!(
                "processor `{}`: a `fold_interval` over 4m leaves gaps in queries, since \
                 Prometheus looks back only 5m",
                context.meter.name()
            );
        }
        Ok(Box::new(Budget::new(self, &context.meter)))
    }
}
