use std::time::Duration;

use gpupipe_gpu::activity::{Thresholds, check_ratio};
use gpupipe_pipeline::config::{ConfigError, Period};
use schemars::JsonSchema;
use serde::Deserialize;

/// `type = "gpu_diagnose"`. Ratios are means over the window.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How far back a verdict looks.
    pub(super) window: Period,
    /// A verdict that holds is kept until its ratios are this share past their thresholds.
    pub(super) margin: f64,
    /// `idle`: the device's best activity signal is under this.
    pub(super) idle_below: f64,
    /// `looks_busy` needs this much kernel activity.
    pub(super) kernel_busy_above: f64,
    /// `looks_busy` needs SM activity under this.
    pub(super) sm_idle_below: f64,
    /// `memory_bound`: DRAM activity is at least this, and the tensor cores are not busy.
    pub(super) dram_busy_above: f64,
    /// This much tensor activity is `compute_bound`.
    pub(super) tensor_busy_above: f64,
    /// This much SM activity is `compute_bound`.
    pub(super) sm_busy_above: f64,
    /// `tensor_cores_unused` needs this much SM activity.
    pub(super) sm_working_above: f64,
    /// `tensor_cores_unused` needs tensor activity under this.
    pub(super) tensor_idle_below: f64,
    /// `thermal_throttling` and `hardware_throttling`: for at least this share of the time.
    pub(super) throttled_above: f64,
    /// `power_capped`: for at least this share of the time.
    pub(super) power_capped_above: f64,
    /// `ecc_errors_rising`: at least this many correctable errors in the window.
    pub(super) ecc_errors: u32,
    /// How long `critical_xid` lasts after the event.
    pub(super) xid_hold: Period,
}

impl Default for Config {
    fn default() -> Self {
        let thresholds = Thresholds::default();
        Self {
            window: Period::seconds(300),
            margin: 0.15,
            idle_below: thresholds.idle_below,
            kernel_busy_above: thresholds.kernel_busy_above,
            sm_idle_below: thresholds.sm_idle_below,
            dram_busy_above: 0.85,
            tensor_busy_above: 0.4,
            sm_busy_above: 0.8,
            sm_working_above: 0.5,
            tensor_idle_below: 0.02,
            throttled_above: 0.05,
            power_capped_above: 0.5,
            ecc_errors: 10,
            xid_hold: Period::seconds(3600),
        }
    }
}

impl Config {
    /// The thresholds that decide whether a device is working.
    pub(super) fn thresholds(&self) -> Thresholds {
        Thresholds {
            idle_below: self.idle_below,
            kernel_busy_above: self.kernel_busy_above,
            sm_idle_below: self.sm_idle_below,
        }
    }

    /// Refuses values that are out of range.
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        self.thresholds().check()?;
        let ratios = [
            ("margin", self.margin),
            ("dram_busy_above", self.dram_busy_above),
            ("tensor_busy_above", self.tensor_busy_above),
            ("sm_busy_above", self.sm_busy_above),
            ("sm_working_above", self.sm_working_above),
            ("tensor_idle_below", self.tensor_idle_below),
            ("throttled_above", self.throttled_above),
            ("power_capped_above", self.power_capped_above),
        ];
        for (key, ratio) in ratios {
            check_ratio(key, ratio)?;
        }
        if self.window.0 < Duration::from_secs(1) {
            return Err(ConfigError::new(
                "window",
                "the window is too short",
                "write \"1s\" or more",
            ));
        } else if self.ecc_errors == 0 {
            return Err(ConfigError::new(
                "ecc_errors",
                "every GPU has 0 errors or more",
                "write 1 or more",
            ));
        }
        Ok(())
    }
}
