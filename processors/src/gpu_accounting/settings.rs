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
    /// The shard's name, if the counters are partial.
    pub replica: Option<String>,
    /// The input can be replayed, so the processor must settle the same samples at the same times
    /// whenever it reads them.
    pub is_replayed: bool,
}
