//! `/api/v1/tenants`: each tenant's GPU-hours since the process started, and their cost.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::clock;
use crate::fleet_state::FleetState;
use crate::usage::{Account, UsageKind, add_optional};

/// The body of `/api/v1/tenants`.
#[derive(Serialize)]
pub(crate) struct Tenants {
    /// Whether any pipeline has a `gpu_accounting` processor.
    configured: bool,
    simulated: bool,
    /// Whether some usage is missing from the view, because the status page ran out of memory.
    partial: bool,
    currency: String,
    pipelines: Vec<Pipeline>,
}

/// The usage that one pipeline has counted.
#[derive(Serialize)]
struct Pipeline {
    name: String,
    tenant_label: String,
    /// For how long the pipeline's usage has been counted.
    seconds: u32,
    totals: Usage,
    /// Usage by tenant name. Time with no tenant is under the empty name.
    tenants: BTreeMap<String, Usage>,
}

/// The GPU-hours, energy and costs of one tenant, or of all tenants together.
#[derive(Default, Serialize)]
struct Usage {
    /// Busy, idle and unknown hours together. Unknown hours with no tenant are left out, since the
    /// GPU may have been free.
    allocated_hours: f64,
    busy_hours: f64,
    idle_hours: f64,
    unknown_hours: f64,
    unallocated_hours: f64,
    kernel_hours: Option<f64>,
    sm_hours: Option<f64>,
    kilowatt_hours: Option<f64>,
    /// The cost of the allocated hours.
    cost: Option<f64>,
    idle_cost: Option<f64>,
    unallocated_cost: Option<f64>,
    /// Hours on models that have no price, which the costs leave out.
    unpriced_hours: f64,
}

impl Usage {
    /// Adds the usage of one GPU model, whose hourly price is `price`.
    fn add(&mut self, account: &Account, has_tenant: bool, price: Option<f64>) {
        let hours = |kind| account.amount(kind).map(|seconds| seconds / 3600.0);
        let busy = hours(UsageKind::Busy).unwrap_or_default();
        let idle = hours(UsageKind::Idle).unwrap_or_default();
        let unknown = hours(UsageKind::Unknown).unwrap_or_default();
        let unallocated = hours(UsageKind::Unallocated).unwrap_or_default();
        let allocated = busy + idle + if has_tenant { unknown } else { 0.0 };
        self.allocated_hours += allocated;
        self.busy_hours += busy;
        self.idle_hours += idle;
        self.unknown_hours += unknown;
        self.unallocated_hours += unallocated;
        add_optional(&mut self.kernel_hours, hours(UsageKind::Kernel));
        add_optional(&mut self.sm_hours, hours(UsageKind::Sm));
        let joules = account.amount(UsageKind::Joules);
        add_optional(&mut self.kilowatt_hours, joules.map(|joules| joules / 3.6e6));
        add_optional(&mut self.cost, price.map(|price| price * allocated));
        add_optional(&mut self.idle_cost, price.map(|price| price * idle));
        add_optional(&mut self.unallocated_cost, price.map(|price| price * unallocated));
        if price.is_none() {
            self.unpriced_hours += allocated + unallocated;
        }
    }
}

/// Describes the usage that each pipeline with `gpu_accounting` has counted.
pub(crate) fn of(fleet_state: &FleetState) -> Tenants {
    let config_outline = fleet_state.config_outline();
    let now = clock::now();
    let mut view = Tenants {
        configured: config_outline.has("gpu_accounting"),
        simulated: false,
        partial: fleet_state.contents(now).usage_memory.has_refused_lately(now),
        currency: config_outline.settings.currency.clone(),
        pipelines: Vec::new(),
    };
    for outline in &config_outline.pipelines {
        // The accounts are copied, so that taps do not wait while prices are looked up.
        let contents = fleet_state.contents(now);
        let Some(totals) = contents.usage.get(outline.name.as_str()) else { continue };
        let accounts = totals.accounts.clone();
        let seconds = now.saturating_sub(totals.started);
        view.simulated |= totals.is_simulated;
        drop(contents);

        let mut pipeline = Pipeline {
            name: outline.name.clone(),
            tenant_label: outline.tenant_label().into(),
            seconds,
            totals: Usage::default(),
            tenants: BTreeMap::new(),
        };
        for (key, account) in accounts {
            let price = config_outline.settings.price(&key.model);
            let has_tenant = !key.tenant.is_empty();
            pipeline.totals.add(&account, has_tenant, price);
            pipeline.tenants.entry(key.tenant).or_default().add(&account, has_tenant, price);
        }
        view.pipelines.push(pipeline);
    }
    view
}
