//! The config of accounting, once it has been checked.

use std::time::Duration;

use gpupipe_gpu::activity::Thresholds;

/// The checked config of one accounting processor. [`Config`](super::Config) describes the keys.
pub(super) struct Settings {
    pub tenant_label: String,
    pub interval: Duration,
    pub thresholds: Thresholds,
    /// The labels to keep on the counters, other than the tenant's label.
    pub by: Vec<String>,
    pub max_gap: Duration,
    pub expire_after: Duration,
    /// The value of the `replica` label, which names this shard. It is set if this shard may have
    /// only a part of each usage counter.
    pub replica: Option<String>,
}
