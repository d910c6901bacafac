//! The config of the `gpu_accounting` processor, and its checks.

use gpupipe_gpu::activity::Thresholds;
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::shard::REPLICA_LABEL;
use schemars::JsonSchema;
use serde::Deserialize;

use super::processor::Accounting;
use super::settings::Settings;

/// `type = "gpu_accounting"`
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The label of an allocation that names its tenant.
    tenant_label: String,
    /// The time between the counters' points, by the samples' timestamps. A sample waits about half
    /// of it for earlier samples to arrive.
    interval: Period,
    /// A held device counts as idle while its best activity signal is under this ratio.
    idle_below: f64,
    /// A device only looks busy, and counts as idle, while its kernel activity is at least this and
    /// its SM activity is under `sm_idle_below`.
    kernel_busy_above: f64,
    /// The SM activity under which a device with `kernel_busy_above` of kernel activity only looks busy.
    sm_idle_below: f64,
    /// The other labels to keep, of the card or of the holder. `simulated` is always kept. Agents
    /// that each account for their own cards need `node`.
    by: Vec<String>,
    /// How long a reading or an allocation stays valid when no newer sample of it arrives.
    max_gap: Period,
    /// A card that is silent for this long has left the fleet, and a counter that has had nothing
    /// to count for this long ends. Time in which gpupipe is down or refusing does not count.
    expire_after: Period,
    /// Allows counters that span shards, and labels them with `replica`.
    partial: bool,
}

impl Default for Config {
    fn default() -> Self {
        let thresholds = Thresholds::default();
        Self {
            tenant_label: "namespace".into(),
            interval: Period::seconds(15),
            idle_below: thresholds.idle_below,
            kernel_busy_above: thresholds.kernel_busy_above,
            sm_idle_below: thresholds.sm_idle_below,
            by: vec!["node".into(), "model".into()],
            max_gap: Period(gpupipe_model::time::MAX_SCRAPE_GAP),
            expire_after: Period::seconds(3600),
            partial: false,
        }
    }
}

impl component::Config<dyn Processor> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        let Self { tenant_label, interval, mut by, max_gap, expire_after, partial, .. } = self;
        let thresholds = Thresholds {
            idle_below: self.idle_below,
            kernel_busy_above: self.kernel_busy_above,
            sm_idle_below: self.sm_idle_below,
        };
        thresholds.check()?;
        let is_reserved = |label: &String| ["", "__name__", "state", "signal"].contains(&&**label);
        let reserved_error = |key| {
            let cause =
                "the counters cannot keep `state`, `signal`, `__name__` or a label with no name";
            ConfigError::new(key, cause, "choose another label")
        };
        if is_reserved(&tenant_label) {
            return Err(reserved_error("tenant_label"));
        }
        if by.iter().any(is_reserved) {
            return Err(reserved_error("by"));
        }
        if expire_after.0 < max_gap.0.max(2 * interval.0) {
            let cause = "cards would be forgotten between their samples";
            let fix = "make `expire_after` at least `max_gap`, and twice `interval`";
            return Err(ConfigError::new("expire_after", cause, fix));
        }
        let shard = &context.shard;
        // If `by` lists the tenant's label, that label may describe the card, as a cluster's name
        // does. It is then not checked as a label that only holders have.
        let holder_labels = Some(&tenant_label).filter(|label| !by.contains(label));
        crate::cards::require_whole(shard, holder_labels)?;
        let is_whole = |label: &str| partial || by.iter().any(|kept| kept == label);
        let cause = "each shard has only a part of the counters";
        shard.require_exact("by", cause, is_whole, "add `{}` to `by`")?;
        let replica = (partial || shard.can_lose_keys()).then(|| shard.replica());
        by.retain(|label| replica.is_none() || label != REPLICA_LABEL);
        // The `simulated` label is always kept, so that usage from simulated GPUs is never mistaken
        // for real usage.
        by.push("simulated".into());
        by.retain(|label| *label != tenant_label);
        let settings = Settings {
            tenant_label,
            interval: interval.0,
            thresholds,
            by,
            max_gap: max_gap.0,
            expire_after: expire_after.0,
            replica,
        };
        Ok(Box::new(Accounting::new(settings, &context.meter)))
    }
}
