//! The limits that a config sets, for the status page and `gpupipe preview` to show.

use std::collections::BTreeMap;

use serde::Deserialize;

/// The keys of a `budget`, `gpu_accounting` or `gpu_diagnose` table that reports need. Other keys
/// are ignored, and values are not validated here, since building the processor does that.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// The label that names a series' tenant.
    pub tenant_label: Option<String>,
    /// The limit on the series of all tenants together.
    pub max_series: Option<u64>,
    /// The series limit of each tenant that is not listed in `tenants`.
    pub max_series_per_tenant: Option<u64>,
    /// Series limits by tenant name.
    pub tenants: BTreeMap<String, u64>,
    /// The limit on new series in an hour.
    pub max_new_per_hour: Option<u64>,
    /// What the budget does with series over a limit.
    pub overflow: Option<String>,
    /// Whether health signals have a reserve on top of the limits.
    pub protect_health: Option<bool>,
    /// The size of the reserve for health signals, in series.
    pub health_reserve: Option<u64>,
    /// The activity under which a device is idle.
    pub idle_below: Option<f64>,
    /// The kernel activity that a device must reach to be diagnosed as looking busy while doing
    /// little work.
    pub kernel_busy_above: Option<f64>,
    /// The activity of the streaming multiprocessors (SMs) under which a device that runs kernels
    /// is diagnosed as looking busy while doing little work.
    pub sm_idle_below: Option<f64>,
}
