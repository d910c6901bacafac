//! The settings of the `budget` processor, and what they mean for a given series or tenant.

use std::collections::BTreeMap;

use gpupipe_gpu::catalogue::is_health_signal;
use gpupipe_model::NAME_LABEL;
use gpupipe_model::matching::Selector;
use gpupipe_model::store::SeriesView;
use gpupipe_model::time::MAX_OUTPUT_INTERVAL;
use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::shard::{REPLICA_LABEL, Shard};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::value_type::{MergeMethod, ValueType};

/// The default number of series in the budget's reserve for health signals.
pub const HEALTH_RESERVE: u64 = 100_000;

/// `type = "budget"`
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The limit on all live series together.
    pub(super) max_series: Option<u64>,
    /// The label that names a series' tenant. A series without this label counts only against
    /// `max_series`.
    pub(super) tenant_label: Option<String>,
    /// The limit on the live series of each tenant that is not listed in `tenants`.
    pub(super) max_series_per_tenant: Option<u64>,
    /// The limits on the live series of particular tenants, by name.
    pub(super) tenants: BTreeMap<String, u64>,
    /// How long a series can go without a point before its slot is freed, not counting time in which
    /// gpupipe was down or refusing. A stale marker frees the slot at once. If this is below `5m`, an
    /// expired series is sent a stale marker.
    pub(super) expire_after: Period,
    /// The limit on each tenant's new series in any hour. With no `tenant_label`, the limit on all
    /// new series.
    pub(super) max_new_per_hour: Option<u64>,
    /// What happens to a series with no slot. `fold`: it is combined with others into fewer series.
    /// `drop`: its points are dropped until a slot frees, and there is no fold reserve. `report`:
    /// it passes unchanged, but the budget's metrics show what `fold` would do.
    pub(super) overflow: Overflow,
    /// The labels that folded series lose first, in order.
    pub(super) shed: Vec<String>,
    /// The labels that folded series never lose.
    pub(super) keep: Vec<String>,
    /// The time between the points of folded series, by their samples' timestamps.
    pub(super) fold_interval: Period,
    /// The share of each limit, rounded up, that is kept for folded series. With 0.1 and a limit of
    /// 5,000, 4,500 series pass unchanged.
    pub(super) fold_reserve: f64,
    /// Rules for combining gauges, in place of the default: the catalogue's method for a GPU
    /// metric, and otherwise the sum. The first rule that matches applies.
    pub(super) folds: Vec<FoldRule>,
    /// Series that draw on the health reserve before the limits.
    pub(super) protect: Vec<Selector>,
    /// Whether health signals draw on the health reserve too: XIDs, ECC, retired pages, remapped
    /// rows, link errors and health watches in any exporter's names, `gpu_up`, `gpu_source_up`,
    /// `gpu_profiling_up`, `gpu_verdict`, `up`, and `gpupipe_*`.
    pub(super) protect_health: bool,
    /// The number of series in the reserve for health signals, which is on top of the limits.
    pub(super) health_reserve: u64,
    /// Allows tenants that span shards, and labels folded series with `replica`.
    partial: bool,
    /// The name of this process's shard, if the input is sharded or the budget is partial.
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
    /// The series that the rule applies to. They are treated as gauges, even if they are called
    /// `…_count`.
    #[serde(rename = "match")]
    pub selector: Selector,
    /// How the values of several series are combined into one.
    #[serde(rename = "as")]
    pub method: MergeMethod,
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
    /// Whether the budget only reports what it would do, and lets every point pass.
    pub(super) fn is_report_only(&self) -> bool {
        self.overflow == Overflow::Report
    }

    /// Whether `other` places series as this config does, apart from the limits of tenants.
    pub(super) fn has_same_rules(&self, other: &Self) -> bool {
        self.fold_signature() == other.fold_signature()
            && self.overflow == other.overflow
            && self.protect.iter().map(Selector::text).eq(other.protect.iter().map(Selector::text))
            && (self.protect_health, self.health_reserve)
                == (other.protect_health, other.health_reserve)
            && (self.partial, &self.replica) == (other.partial, &other.replica)
    }

    /// The settings that decide what is folded and how, as the text that a checkpoint of version 1
    /// has. The tenant label comes first.
    pub(super) fn fold_signature(&self) -> Vec<String> {
        let limit_text =
            |limit: Option<u64>| limit.map_or(String::new(), |limit| limit.to_string());
        let mut signature = vec![
            self.tenant_label.clone().unwrap_or_default(),
            self.shed.join(","),
            self.keep.join(","),
            limit_text(self.max_series),
            limit_text(self.max_new_per_hour),
            self.fold_reserve_of(1_000_000).to_string(),
        ];
        for rule in &self.folds {
            signature.push(format!("{} {}", rule.selector.text(), rule.method.word()));
        }
        signature
    }

    /// The part of `limit` that is kept for folds. By default that is 3 of 30, and 4 of 31.
    pub(super) fn fold_reserve_of(&self, limit: u64) -> u64 {
        if self.overflow == Overflow::Drop {
            return 0;
        }
        // The share is applied in whole millionths, because in floating point 0.07 of 100 is just
        // over 7, which would round up to 8.
        let millionths = (self.fold_reserve * 1e6).round() as u128;
        (u128::from(limit) * millionths).div_ceil(1_000_000) as u64
    }

    /// The name of the series' tenant, or an empty string if the series has no tenant.
    pub(super) fn tenant_of<'a>(&self, series: &SeriesView<'a>) -> &'a str {
        self.tenant_label.as_ref().map_or("", |label| series.label(label))
    }

    /// The limit on a tenant's live series. The series with no tenant have no such limit.
    pub(super) fn limit_of(&self, tenant: &str) -> Option<u64> {
        if tenant.is_empty() {
            return None;
        }
        self.tenants.get(tenant).copied().or(self.max_series_per_tenant)
    }

    /// Whether the series is a health signal, and health signals are protected.
    pub(super) fn is_protected_health_signal(&self, series: &SeriesView<'_>) -> bool {
        self.protect_health && is_health_signal(&series.metric.name)
    }

    /// Whether the series draws on the health reserve before the limits.
    pub(super) fn protects(&self, series: &SeriesView<'_>) -> bool {
        self.is_protected_health_signal(series)
            || (self.protect_health && series.metric.name.starts_with("gpupipe_"))
            || self.protect.iter().any(|selector| selector.matches(series))
    }

    /// The method of the first rule in `folds` that matches the series, which is then folded as a
    /// gauge. The rules do not apply to deltas, or to OTLP histograms and summaries.
    pub(super) fn configured_method(&self, series: &SeriesView<'_>) -> Option<MergeMethod> {
        let rule = self.folds.iter().find(|rule| rule.selector.matches(series))?;
        if !ValueType::of(series.metric).is_number() || series.metric.kind.is_delta() {
            return None;
        }
        Some(rule.method)
    }

    /// The highest [shedding level](super::shed), at which a fold has lost every label that it can.
    pub(super) fn last_level(&self) -> usize {
        self.shed.len()
    }

    /// The value of the `replica` label that the series' fold needs, if any, to stay apart from the
    /// folds of other shards.
    pub(super) fn replica_of(&self, series: &SeriesView<'_>) -> Option<&str> {
        let replica = self.replica.as_deref();
        replica.filter(|&name| self.partial || series.label(REPLICA_LABEL) == name)
    }

    /// Checks the settings, and records which shard the budget runs in.
    pub(super) fn prepare(&mut self, context: &Context<'_>) -> Result<(), ConfigError> {
        self.tenant_label.take_if(|label| label.is_empty());
        self.check()?;
        self.bind_to_shard(&context.shard)?;
        if self.fold_interval.0 > MAX_OUTPUT_INTERVAL && !context.shard.is_replayed {
            tracing::warn!(
                parent: context.meter.span(),
                "a `fold_interval` over 4m leaves gaps in queries, since Prometheus looks back \
                 only 5m"
            );
        }
        Ok(())
    }

    fn check(&self) -> Result<(), ConfigError> {
        let has_tenant_limits = self.max_series_per_tenant.is_some() || !self.tenants.is_empty();
        if !has_tenant_limits && self.max_series.is_none() && self.max_new_per_hour.is_none() {
            let fix = "set `max_series`, or `tenant_label` and `max_series_per_tenant`";
            return Err(ConfigError::new("max_series", "the budget has no limit", fix));
        }
        if has_tenant_limits && self.tenant_label.is_none() {
            return Err(ConfigError::new(
                if self.tenants.is_empty() { "max_series_per_tenant" } else { "tenants" },
                "tenants have limits, but nothing tells them apart",
                "say which label names the tenant, as in tenant_label = \"namespace\"",
            ));
        }
        if !(0.0..=1.0).contains(&self.fold_reserve) {
            return Err(ConfigError::new(
                "fold_reserve",
                "the reserve is a share of each limit",
                "write it as a number from 0 to 1, such as 0.1 for a tenth",
            ));
        }
        for label in &self.shed {
            let is_tenant_label = self.tenant_label.as_ref() == Some(label);
            if label == NAME_LABEL || is_tenant_label || self.keep.contains(label) {
                let cause = format!("a folded series never loses `{label}`");
                return Err(ConfigError::new("shed", cause, "remove it from `shed`"));
            }
        }
        Ok(())
    }

    /// Records the shard's name. Refuses a budget whose tenants could span shards, unless the
    /// budget is `partial`.
    fn bind_to_shard(&mut self, shard: &Shard) -> Result<(), ConfigError> {
        if self.partial || !shard.key.is_empty() {
            self.replica = Some(shard.replica());
        }
        let may_shard_by =
            |label: &str| self.partial || self.tenant_label.as_deref() == Some(label);
        let cause = "each shard would grant a tenant its whole limit";
        let remedy = "shard by the tenant's label alone";
        shard.require_exact("tenant_label", cause, may_shard_by, remedy)?;
        self.partial |= shard.can_lose_keys();
        Ok(())
    }
}
