//! The config of accounting, once it has been checked.

use std::time::Duration;

use gpupipe_gpu::activity::Thresholds;

pub(super) struct Settings {
    pub tenant_label: String,
    pub interval: Duration,
    pub thresholds: Thresholds,
    /// Without the tenant's label.
    pub by: Vec<String>,
    pub max_gap: Duration,
    pub expire_after: Duration,
    /// The shard's name, if the counters are partial.
    pub replica: Option<String>,
    /// It must settle the same samples at the same times whenever it reads them.
    pub is_replayed: bool,
}
