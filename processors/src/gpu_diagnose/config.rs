//! The config of the `gpu_diagnose` processor, and its checks.

use std::time::Duration;

use gpupipe_gpu::activity::{Thresholds, check_ratio};
use gpupipe_model::time::LOOKBACK;
use gpupipe_pipeline::config::{ConfigError, Period};
use schemars::JsonSchema;
use serde::Deserialize;

/// `type = "gpu_diagnose"`. Ratios are means over the window.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How far back a verdict looks.
    pub(super) window: Period,
    /// Hysteresis: a verdict that holds is kept until its ratios are past their thresholds by this
    /// share of the threshold.
    pub(super) margin: f64,
    /// A device is `idle` while its best activity signal is under this ratio.
    pub(super) idle_below: f64,
    /// The least kernel activity for the `looks_busy` verdict.
    pub(super) kernel_busy_above: f64,
    /// The `looks_busy` verdict needs SM activity under this ratio.
    pub(super) sm_idle_below: f64,
    /// A device is `memory_bound` when its DRAM activity is at least this ratio and its tensor
    /// cores are not busy.
    pub(super) dram_busy_above: f64,
    /// A device with at least this much tensor activity is `compute_bound`.
    pub(super) tensor_busy_above: f64,
    /// A device with at least this much SM activity is `compute_bound`.
    pub(super) sm_busy_above: f64,
    /// The least SM activity for the `tensor_cores_unused` verdict.
    pub(super) sm_working_above: f64,
    /// The `tensor_cores_unused` verdict needs tensor activity under this ratio.
    pub(super) tensor_idle_below: f64,
    /// The least share of the time that a device must be throttled for `thermal_throttling` or
    /// `hardware_throttling`.
    pub(super) throttled_above: f64,
    /// The least share of the time that a device must be held at its power limit for
    /// `power_capped`.
    pub(super) power_capped_above: f64,
    /// The least number of correctable errors in the window for `ecc_errors_rising`.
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

    /// How long a device keeps its verdicts after a stale marker, so that one failed scrape does not
    /// end them. It is a fifth of the window, like the delay before a verdict changes.
    pub(super) fn grace(&self) -> Duration {
        (self.window.0 / 5).min(LOOKBACK)
    }

    /// Returns an error for the first config value that is out of range.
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
