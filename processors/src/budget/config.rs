use std::collections::BTreeMap;

use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::matching::Selector;
use serde::Deserialize;

use super::Budget;

/// `type = "budget"`
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The limit on all live series together.
    pub(super) max_series: Option<u64>,
    /// The label that names a series' tenant. A series without it has none.
    pub(super) tenant_label: Option<String>,
    /// The limit of each tenant that `tenants` doesn't name.
    pub(super) max_series_per_tenant: Option<u64>,
    /// The limits of particular tenants.
    pub(super) tenants: BTreeMap<String, u64>,
    /// How long a series keeps its slot with no point.
    pub(super) expire_after: Period,
    /// What happens to a series with no slot. Only `drop`.
    #[serde(rename = "overflow")]
    _overflow: Overflow,
    /// Series that draw on the health reserve.
    pub(super) protect: Vec<Selector>,
    /// Health signals, and gpupipe's own metrics, do so too.
    pub(super) protect_health: bool,
    /// The size of that reserve, which is on top of the limits.
    pub(super) health_reserve: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Overflow {
    Drop,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_series: None,
            tenant_label: None,
            max_series_per_tenant: None,
            tenants: BTreeMap::new(),
            expire_after: Period::seconds(600),
            _overflow: Overflow::Drop,
            protect: Vec::new(),
            protect_health: true,
            health_reserve: 100_000,
        }
    }
}

impl component::Config<dyn Processor> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        let per_tenant = self.max_series_per_tenant.is_some() || !self.tenants.is_empty();
        if !per_tenant && self.max_series.is_none() {
            let fix = "set `max_series`, or `tenant_label` and `max_series_per_tenant`";
            return Err(ConfigError::new("max_series", "the budget has no limit", fix));
        }
        if per_tenant && self.tenant_label.as_ref().is_none_or(String::is_empty) {
            let key = if self.tenants.is_empty() { "max_series_per_tenant" } else { "tenants" };
            let fix = "say which label names the tenant, as in tenant_label = \"namespace\"";
            return Err(ConfigError::new(
                key,
                "tenants have limits, but nothing tells them apart",
                fix,
            ));
        }
        Ok(Box::new(Budget::new(self, &context.meter)))
    }
}
