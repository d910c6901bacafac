//! Decides whether a device is working. Accounting, verdicts and the status page all use this
//! module, so that they agree.

use gpupipe_pipeline::config::ConfigError;
use serde::{Deserialize, Serialize};

/// A GPU whose kernels run for this share of the time cannot have an SM activity of exactly 0.
const SILENT_MIN_KERNEL_ACTIVITY: f64 = 0.5;

/// How many readings in a row must show [silent](is_silent) profiling before gpupipe reports it. A
/// job that has just begun looks silent once, because the signals cover different spans of time.
pub const SILENT_READINGS: u32 = 3;

/// The tolerance when a ratio is compared with a threshold. In single precision, 0.05 may become
/// 0.049999997.
const ROUNDING: f64 = 1e-6;

/// Whether the profiling counters have stopped without an error: they read exactly 0 while kernels
/// run. Passed on, those zeros would make a busy GPU look idle.
pub fn is_silent(kernel: Option<f64>, engine: Option<f64>, sm: Option<f64>) -> bool {
    let highest = engine.into_iter().chain(sm).reduce(f64::max);
    highest == Some(0.0) && kernel.is_some_and(|kernel| kernel >= SILENT_MIN_KERNEL_ACTIVITY)
}

/// The activity ratios that decide whether a device is idle, only looks busy, or is working.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Thresholds {
    /// A device is idle while its best activity signal is under this ratio.
    pub idle_below: f64,
    /// A device can be classed as only looking busy when its kernel activity is at least this
    /// ratio.
    pub kernel_busy_above: f64,
    /// A device can be classed as only looking busy when its SM (multiprocessor) activity is under
    /// this ratio.
    pub sm_idle_below: f64,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { idle_below: 0.05, kernel_busy_above: 0.8, sm_idle_below: 0.1 }
    }
}

impl Thresholds {
    /// Returns an error for a threshold that is not from 0 to 1. The config keys have the same
    /// names as the fields.
    pub fn check(&self) -> Result<(), ConfigError> {
        check_ratio("idle_below", self.idle_below)?;
        check_ratio("kernel_busy_above", self.kernel_busy_above)?;
        check_ratio("sm_idle_below", self.sm_idle_below)
    }
}

/// Returns an error for the config key `key` unless `ratio` is from 0 to 1.
pub fn check_ratio(key: &'static str, ratio: f64) -> Result<(), ConfigError> {
    if (0.0..=1.0).contains(&ratio) {
        return Ok(());
    }
    let fix = "write a ratio from 0 to 1, as in 0.05 for 5%";
    Err(ConfigError::new(key, "this is not between 0 and 1", fix))
}

/// What a device is doing.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum State {
    /// Almost nothing runs on the device.
    Idle,
    /// Kernels run nearly all the time and use almost none of the device, as in a hung collective.
    /// Accounting bills this state as idle.
    LooksBusy,
    /// The device does real work.
    Working,
}

/// A measure of a device's activity.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Signal {
    /// The share of the multiprocessors that have work. This is the most informative signal.
    Sm,
    /// The share of the time in which the graphics and compute engine has work.
    Engine,
    /// The share of the time in which any kernel runs, however small. This is the least informative
    /// signal.
    Kernel,
}

/// A device's activity ratios, at one moment or as means over a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Activity {
    kernel: Option<f64>,
    engine: Option<f64>,
    sm: Option<f64>,
}

impl Activity {
    /// Takes a device's ratios, and leaves out those that mean nothing: the kernel activity of a MIG
    /// instance, which is 0 whatever runs, and the zeros of [silent](is_silent) profiling.
    #[inline]
    pub fn new(kernel: Option<f64>, engine: Option<f64>, sm: Option<f64>, is_mig: bool) -> Self {
        let kernel = if is_mig { None } else { kernel };
        if is_silent(kernel, engine, sm) {
            return Self { kernel, engine: None, sm: None };
        }
        Self { kernel, engine, sm }
    }

    /// The share of the time in which a kernel runs. A MIG instance has no such reading, so the
    /// activity of its graphics and compute engine is used instead.
    #[inline]
    pub fn kernel(self) -> Option<f64> {
        self.kernel.or(self.engine)
    }

    /// The share of the device's multiprocessors (SMs) that have work. `None` unless the profiling
    /// counters work.
    #[inline]
    pub fn sm(self) -> Option<f64> {
        self.sm
    }

    /// The best measure of work that the device has, and which signal that is.
    #[inline]
    pub fn best(self) -> Option<(f64, Signal)> {
        let sm = self.sm.map(|ratio| (ratio, Signal::Sm));
        let engine = self.engine.map(|ratio| (ratio, Signal::Engine));
        sm.or(engine).or(self.kernel.map(|ratio| (ratio, Signal::Kernel)))
    }

    /// Classifies the device as idle, only looking busy, or working. `None` if it has no activity
    /// signal.
    #[inline]
    pub fn classify(self, thresholds: &Thresholds) -> Option<State> {
        let (best, _) = self.best()?;
        let is_under = |ratio: f64, threshold: f64| ratio + ROUNDING < threshold;
        let runs_kernels = self
            .kernel()
            .is_some_and(|kernel| kernel > 0.0 && !is_under(kernel, thresholds.kernel_busy_above));
        if runs_kernels && self.sm.is_some_and(|sm| is_under(sm, thresholds.sm_idle_below)) {
            Some(State::LooksBusy)
        } else if is_under(best, thresholds.idle_below) {
            Some(State::Idle)
        } else {
            Some(State::Working)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_judged_by_its_best_signal() {
        for (kernel, engine, sm, is_mig, state) in [
            (Some(1.0), None, Some(0.07), false, Some(State::LooksBusy)),
            (Some(0.5), None, Some(0.07), false, Some(State::Working)),
            (Some(0.3), None, Some(0.02), false, Some(State::Idle)),
            (Some(0.05), None, None, false, Some(State::Working)),
            (Some(1.0), Some(0.0), Some(0.0), false, Some(State::Working)),
            (Some(0.0), Some(1.0), Some(0.02), true, Some(State::LooksBusy)),
            (Some(0.0), None, None, true, None),
        ] {
            let activity = Activity::new(kernel, engine, sm, is_mig);
            assert_eq!(activity.classify(&Thresholds::default()), state, "{activity:?}");
        }
    }
}
