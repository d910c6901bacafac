//! `/api/v1/cardinality`: each tenant's series against its limit, from the `budget` processors' metrics.

use std::collections::BTreeMap;

use gpupipe_pipeline::metrics::{Reading, Registry};
use serde_json::{Value, json};

use super::values::{readings_of, value_of};
use crate::outline::{ComponentOutline, ConfigOutline};

/// Describes every budget of the running config.
pub(crate) fn of(config_outline: &ConfigOutline, registry: &Registry) -> Value {
    let readings = registry.read();
    let parts = config_outline.pipelines.iter().flat_map(|pipeline| &pipeline.processors);
    // List each budget once, even if several pipelines use it, since its copies share their
    // metrics.
    let budgets: BTreeMap<_, _> =
        parts.filter(|part| part.kind == "budget").map(|part| (&part.name, part)).collect();
    json!({
        "configured": !budgets.is_empty(),
        "simulated": config_outline.is_simulated(),
        "active_series": value_of(&readings, "gpupipe_active_series"),
        "budgets": budgets.values().map(|part| budget(part, &readings)).collect::<Vec<_>>(),
    })
}

/// Describes one budget: its limits, its tenants, and the metrics that exceed the limits.
fn budget(part: &ComponentOutline, readings: &[Reading]) -> Value {
    let metric = |name| {
        readings_of(readings, name).iter().filter(|reading| reading.label("processor") == part.name)
    };
    let by_label = |name, key| -> BTreeMap<_, _> {
        metric(name).map(|reading| (reading.label(key), reading.value)).collect()
    };
    let mut tenants = BTreeMap::<_, Value>::new();
    for (key, name) in [
        ("series", "gpupipe_budget_tenant_series"),
        ("max_series", "gpupipe_budget_tenant_max_series"),
        ("folded_series", "gpupipe_budget_tenant_folded_series"),
        ("points_per_second", "gpupipe_budget_tenant_points_per_second"),
    ] {
        for (tenant, value) in by_label(name, "tenant") {
            tenants.entry(tenant).or_default()[key] = value.into();
        }
    }
    let mut blamed: Vec<_> = metric("gpupipe_budget_overflow_points_total").collect();
    blamed.sort_by(|a, b| b.value.total_cmp(&a.value));
    let blame = |reading: &Reading| {
        json!({
            "tenant": reading.label("tenant"),
            "metric": reading.label("metric"),
            "label": reading.label("label"),
            "points": reading.value,
        })
    };
    json!({
        "name": part.name,
        "tenant_label": part.limits.tenant_label,
        "overflow": part.limits.overflow.as_deref().unwrap_or("fold"),
        "max_series": part.limits.max_series,
        "series": by_label("gpupipe_budget_series", "pool"),
        "points": by_label("gpupipe_budget_points_total", "fate"),
        "tenants": tenants,
        "blame": blamed.into_iter().map(blame).collect::<Vec<_>>(),
    })
}
