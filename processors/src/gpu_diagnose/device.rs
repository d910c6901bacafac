//! What is known of one card or MIG instance, and the verdicts that it has.
//!
//! Three things keep verdicts from flapping: they are based on means over a window, the thresholds
//! are relaxed for a verdict that already holds, and a change must last before it is shown.

use std::time::Duration;

use gpupipe_gpu::throttling::Throttling;
use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::config::Config;
use super::input::Signal;
use super::verdict::{Hysteresis, Means, Verdict};
use super::window::{Window, bucket};

/// The verdicts about a device's health. A device can have any number of them at once. Saved state
/// has them in this order.
const HEALTH: [Verdict; 7] = [
    Verdict::ThermalThrottling,
    Verdict::HardwareThrottling,
    Verdict::PowerCapped,
    Verdict::EccErrorsRising,
    Verdict::RemapFailed,
    Verdict::CriticalXid,
    Verdict::ProfilingSilent,
];

/// One value of one of a device's series.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub signal: Signal,
    pub time: Timestamp,
    pub value: f64,
    /// How much a counter has increased since its previous sample, if that is to be counted.
    pub increase: Option<f64>,
    /// The time since the series' previous sample.
    pub elapsed: Duration,
}

/// The times of the first and the newest of a device's activity samples since its last long gap.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct ActivityRun {
    first: Timestamp,
    last: Timestamp,
}

/// The recent readings and the current verdicts of one card or partition.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Device {
    /// A window for each [`Ratio`](super::input::Ratio), in that order.
    activity: [Window; 5],
    run: Option<ActivityRun>,
    /// The shares of the readings that had heat, hardware or the power cap as a throttle reason.
    #[serde(skip_serializing_if = "Window::is_unused")]
    heat_reason: Window,
    #[serde(skip_serializing_if = "Window::is_unused")]
    hardware_reason: Window,
    #[serde(skip_serializing_if = "Window::is_unused")]
    power_cap_reason: Window,
    #[serde(skip_serializing_if = "Window::is_unused")]
    thermal_seconds: Window,
    #[serde(skip_serializing_if = "Window::is_unused")]
    power_seconds: Window,
    #[serde(skip_serializing_if = "Window::is_unused")]
    errors: Window,
    /// When the condition of each verdict in [`HEALTH`] was last met. `None` unless the verdict holds.
    found: [Option<Timestamp>; HEALTH.len()],
    workload: Option<Verdict>,
    /// Since when the readings have not fitted the current workload verdict.
    mismatch_since: Option<Timestamp>,
    /// When the unbroken run of activity samples began in which the current workload verdict was
    /// reached. It is kept so that the first verdict after a long gap is shown without the usual
    /// delay.
    judged_run: Option<Timestamp>,
    /// The time of the device's first sample.
    first: Option<Timestamp>,
    /// The time of the device's newest sample.
    pub time: Timestamp,
}

impl Device {
    /// Records a sample. Returns true if it raises a verdict that must be shown without waiting for
    /// the window to move.
    pub(super) fn observe(&mut self, sample: Sample, config: &Config) -> bool {
        let Sample { signal, time, value, .. } = sample;
        let at = bucket(time, config.window.0);
        self.first.get_or_insert(time);
        self.time = self.time.max(time);
        match signal {
            Signal::Activity(ratio) => {
                self.activity[ratio as usize].add(at, value, 1.0);
                self.extend_run(time, config.window.0);
                false
            }
            Signal::ThrottleReasons => {
                let mask = Throttling(value as u64);
                self.heat_reason.add(at, mask.by_heat().into(), 1.0);
                self.hardware_reason.add(at, mask.by_hardware().into(), 1.0);
                self.power_cap_reason.add(at, mask.by_power_cap().into(), 1.0);
                false
            }
            Signal::ThermalSeconds | Signal::PowerSeconds | Signal::CorrectableErrors => {
                self.add_increase(sample, at);
                false
            }
            Signal::RemapFailed => value > 0.0 && self.raise(Verdict::RemapFailed),
            Signal::Silence => value == 0.0 && self.raise(Verdict::ProfilingSilent),
            Signal::CriticalXids => {
                sample.increase.is_some_and(|count| count > 0.0) && self.raise(Verdict::CriticalXid)
            }
            Signal::Holder { .. } => false,
        }
    }

    /// Forgets the activity, which is the last holder's, because a new one has held the device from
    /// `since` on. Returns true if that ends a verdict.
    pub(super) fn change_holder(&mut self, since: Timestamp, config: &Config) -> bool {
        let has_earlier_activity = self.run.is_some_and(|run| run.first < since);
        if !has_earlier_activity || self.time.since(since) > config.window.0 {
            return false;
        }
        self.activity = Default::default();
        self.run = None;
        self.mismatch_since = None;
        self.workload.take().is_some()
    }

    /// Keeps the readings when a reload changes the length of the window from `old` to `new`.
    pub(super) fn resize_windows(&mut self, old: Duration, new: Duration) {
        let others = [
            &mut self.heat_reason,
            &mut self.hardware_reason,
            &mut self.power_cap_reason,
            &mut self.thermal_seconds,
            &mut self.power_seconds,
            &mut self.errors,
        ];
        for window in self.activity.iter_mut().chain(others) {
            window.resize(old, new, self.time);
        }
    }

    /// The health verdicts that hold.
    pub(super) fn raised(&self) -> impl Iterator<Item = Verdict> {
        HEALTH.into_iter().zip(self.found).filter_map(|(verdict, found)| found.and(Some(verdict)))
    }

    /// Extends the device's unbroken run of activity samples to `time`. After a gap of more than
    /// `window`, a new run starts with no workload verdict.
    fn extend_run(&mut self, time: Timestamp, window: Duration) {
        if let Some(run) = &mut self.run
            && time.since(run.last) <= window
        {
            run.last = run.last.max(time);
            return;
        }
        self.run = Some(ActivityRun { first: time, last: time });
        self.workload = None;
    }

    /// Adds the increase of a throttling or error counter to the bucket `at` of the counter's window.
    fn add_increase(&mut self, sample: Sample, at: u64) {
        let Some(amount) = sample.increase else { return };
        let window = match sample.signal {
            Signal::ThermalSeconds => &mut self.thermal_seconds,
            Signal::PowerSeconds => &mut self.power_seconds,
            _ => &mut self.errors,
        };
        window.add(at, amount, sample.elapsed.as_secs_f64());
    }

    /// Starts or renews a health verdict. Returns true if the verdict did not hold before.
    fn raise(&mut self, verdict: Verdict) -> bool {
        let Some(position) = HEALTH.iter().position(|&known| known == verdict) else {
            return false;
        };
        self.found[position].replace(self.time).is_none()
    }

    /// Updates and returns the device's verdicts, as of its newest sample.
    pub(super) fn judge(&mut self, config: &Config) -> SmallVec<[Verdict; 4]> {
        let time = self.time;
        let window = config.window.0;
        let at = bucket(time, window);
        let [kernel, engine, sm, tensor, dram] =
            self.activity.each_ref().map(|ratios| ratios.mean(at));
        let means = Means { kernel, engine, sm, tensor, dram };
        // A mean over less than half a window says too little to be used.
        let is_long_enough = |first: Timestamp| time.since(first) >= window / 2;
        // A run that has been judged stays long enough when a reload makes the window longer.
        let is_active = self.run.is_some_and(|run| {
            let has_enough = is_long_enough(run.first) || self.judged_run == Some(run.first);
            has_enough && time.since(run.last) <= window / 2
        });
        self.update_workload(means, is_active, config);

        let has_history = self.first.is_some_and(is_long_enough);
        let share = |readings: &Window| if has_history { readings.mean(at) } else { None };
        let mut verdicts: SmallVec<_> = self.workload.into_iter().collect();
        for (verdict, found) in HEALTH.into_iter().zip(&mut self.found) {
            let hysteresis = Hysteresis::new(found.is_some(), config);
            let is_found = match verdict {
                Verdict::ThermalThrottling => {
                    hysteresis.above(share(&self.heat_reason), config.throttled_above)
                        || hysteresis.above(share(&self.thermal_seconds), config.throttled_above)
                }
                Verdict::HardwareThrottling => {
                    hysteresis.above(share(&self.hardware_reason), config.throttled_above)
                }
                Verdict::PowerCapped => {
                    hysteresis.above(share(&self.power_cap_reason), config.power_capped_above)
                        || hysteresis.above(share(&self.power_seconds), config.power_capped_above)
                }
                Verdict::EccErrorsRising => {
                    hysteresis.above(Some(self.errors.total(at)), config.ecc_errors.into())
                }
                Verdict::ProfilingSilent => is_active && means.are_silent(),
                _ => false,
            };
            let hold = if verdict == Verdict::CriticalXid { config.xid_hold.0 } else { window };
            if is_found {
                *found = Some(time);
            } else if found.is_some_and(|then| time.since(then) >= hold) {
                *found = None;
            }
            if found.is_some() {
                verdicts.push(verdict);
            }
        }
        verdicts
    }

    /// Changes the workload verdict once another has fitted for a fifth of the window, or at once
    /// for the first verdict of an activity run. A device that is not `is_active` has too few recent
    /// activity samples, and no workload verdict fits it.
    fn update_workload(&mut self, means: Means, is_active: bool, config: &Config) {
        let fitting = if is_active { means.workload(self.workload, config) } else { None };
        if fitting == self.workload {
            self.mismatch_since = None;
        } else {
            self.mismatch_since.get_or_insert(self.time);
        }
        let run_start = if is_active { self.run.map(|run| run.first) } else { None };
        let is_first_of_run = is_active && self.judged_run != run_start;
        let has_lasted =
            self.mismatch_since.is_some_and(|since| self.time.since(since) >= config.window.0 / 5);
        if is_first_of_run || has_lasted {
            self.workload = fitting;
            self.mismatch_since = None;
            self.judged_run = run_start;
        }
    }
}
