//! Each tenant against its budget, from the budget's own metrics.

use std::collections::BTreeMap;

use gpupipe_pipeline::metrics::{Reading, Registry};
use serde_json::{Value, json};

use super::named;
use crate::{Layout, Part};

pub(crate) fn of(layout: &Layout, registry: &Registry) -> Value {
    let readings = registry.read();
    let parts = layout.pipelines.iter().flat_map(|own| &own.processors);
    // The copies of one budget in several pipelines share their metrics.
    let budgets: BTreeMap<_, _> =
        parts.filter(|part| part.kind == "budget").map(|part| (&part.name, part)).collect();
    json!({
        "configured": !budgets.is_empty(),
        "simulated": layout.is_simulated(),
        "active_series": named(&readings, "gpupipe_active_series").first().map(|own| own.value),
        "budgets": budgets.values().map(|part| budget(part, &readings)).collect::<Vec<_>>(),
    })
}

fn budget(part: &Part, readings: &[Reading]) -> Value {
    let own = |name| named(readings, name).iter().filter(|own| own.label("processor") == part.name);
    let by = |name, key| -> BTreeMap<_, _> {
        own(name).map(|own| (own.label(key), own.value)).collect()
    };
    let mut tenants = BTreeMap::<_, Value>::new();
    for (key, name) in [
        ("series", "gpupipe_budget_tenant_series"),
        ("max_series", "gpupipe_budget_tenant_max_series"),
        ("folded_series", "gpupipe_budget_tenant_folded_series"),
        ("points_per_second", "gpupipe_budget_tenant_points_per_second"),
    ] {
        for (tenant, value) in by(name, "tenant") {
            tenants.entry(tenant).or_default()[key] = value.into();
        }
    }
    let mut blamed: Vec<_> = own("gpupipe_budget_overflow_points_total").collect();
    blamed.sort_by(|a, b| b.value.total_cmp(&a.value));
    let blame = |own: &Reading| {
        let [tenant, metric, label] = ["tenant", "metric", "label"].map(|key| own.label(key));
        json!({ "tenant": tenant, "metric": metric, "label": label, "points": own.value })
    };
    json!({
        "name": part.name,
        "tenant_label": part.limits.tenant_label,
        "overflow": part.limits.overflow.as_deref().unwrap_or("fold"),
        "max_series": part.limits.max_series,
        "series": by("gpupipe_budget_series", "pool"),
        "points": by("gpupipe_budget_points_total", "fate"),
        "tenants": tenants,
        "blame": blamed.into_iter().map(blame).collect::<Vec<_>>(),
    })
}
