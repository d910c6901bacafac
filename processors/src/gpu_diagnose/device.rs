//! What is known of one card or MIG instance, and the verdicts that it has.
//!
//! Three things keep verdicts from flapping: they are based on means over a window, the thresholds
//! are relaxed for a verdict that already holds, and a change must last before it is shown.

use std::time::Duration;

use gpupipe_gpu::throttling::Throttling;
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Timestamp, counter};
use smallvec::SmallVec;

use super::config::Config;
use super::verdict::{Hysteresis, Means, Verdict};
use super::window::{Window, bucket};

/// The activity ratios that verdicts depend on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ratio {
    Kernel,
    Engine,
    Sm,
    Tensor,
    Dram,
}

/// What a series measures about its device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Signal {
    Activity(Ratio),
    ThrottleReasons,
    ThermalSeconds,
    PowerSeconds,
    CorrectableErrors,
    RemapFailed,
    CriticalXids,
    /// `gpu_profiling_up`, which is 0 while the profiling counters are silent.
    Silence,
}

/// The most counter series that are tracked for one device. It leaves room for two sources that
/// each report every critical XID code.
const MAX_COUNTERS: usize = 128;

/// How long a source of a counter may be silent before another takes over.
const MAX_SILENCE: Duration = Duration::from_secs(60);

/// The verdicts about a device's health. A device can have any number of them at once.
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
    pub series: SeriesId,
    pub signal: Signal,
    pub time: Timestamp,
    pub value: f64,
}

/// How much a counter has increased since its previous sample.
struct Increase {
    amount: f64,
    /// The time since the previous sample. It is zero for a counter's first sample.
    elapsed: Duration,
}

/// The times of the first and the newest of a device's activity samples since its last long gap.
#[derive(Clone, Copy)]
struct ActivityRun {
    first: Timestamp,
    last: Timestamp,
}

/// The recent readings and the current verdicts of one card or partition.
#[derive(Default)]
pub(super) struct Device {
    /// A window for each [`Ratio`].
    activity: [Window; 5],
    run: Option<ActivityRun>,
    /// The shares of the readings that had heat, hardware or the power cap as a throttle reason.
    heat_reason: Window,
    hardware_reason: Window,
    power_cap_reason: Window,
    thermal_seconds: Window,
    power_seconds: Window,
    errors: Window,
    /// The last sample of each counter series, in the order in which the series appeared.
    counters: Vec<Sample>,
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
    /// Records a counter's sample, and returns the increase. A first sample's increase is its whole
    /// value. `None` if the device has no room for another counter.
    fn increase(&mut self, sample: Sample) -> Option<Increase> {
        let Some(last) = self.counters.iter_mut().find(|last| last.series == sample.series) else {
            if self.counters.len() >= MAX_COUNTERS {
                self.counters.retain(|last| sample.time.since(last.time) <= LOOKBACK);
            }
            if self.counters.len() >= MAX_COUNTERS {
                return None;
            }
            self.counters.push(sample);
            return Some(Increase { amount: sample.value, elapsed: Duration::ZERO });
        };
        if sample.time <= last.time {
            return Some(Increase { amount: 0.0, elapsed: Duration::ZERO });
        }
        let amount = counter::increase(last.value, sample.value);
        let elapsed = sample.time.since(last.time);
        *last = sample;
        Some(Increase { amount, elapsed })
    }

    /// Whether a counter's sample is to be counted. When several series report the same counter,
    /// only the oldest that still reports is counted, so that a card's errors are not doubled. A
    /// series that has reported within `interval`, the time since this series' previous sample,
    /// counts as still reporting, however long that interval is.
    fn is_leading(&self, sample: Sample, interval: Duration) -> bool {
        let max_silence = MAX_SILENCE.max(interval);
        let is_live = |last: &&Sample| {
            last.signal == sample.signal && sample.time.since(last.time) <= max_silence
        };
        self.counters.iter().find(is_live).is_none_or(|last| last.series == sample.series)
    }

    /// Records a sample. Returns true if it raises a verdict that must be shown without waiting for
    /// the window to move. `source_since` is the time of the first sample that the series' source
    /// gave for this device.
    pub(super) fn observe(
        &mut self,
        sample: Sample,
        source_since: Timestamp,
        config: &Config,
    ) -> bool {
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
                let Some(increase) = self.increase(sample) else { return false };
                // The XID counts in a source's first report raise no verdict, because those errors
                // may be weeks old, and the GPU may have been reset since.
                let is_recent = !increase.elapsed.is_zero() || source_since < time;
                increase.amount > 0.0 && is_recent && self.raise(Verdict::CriticalXid)
            }
        }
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
        let Some(Increase { amount, elapsed }) = self.increase(sample) else { return };
        // A counter's first value is the card's whole past, and so is not counted.
        if elapsed.is_zero() || !self.is_leading(sample, elapsed) {
            return;
        }
        let window = match sample.signal {
            Signal::ThermalSeconds => &mut self.thermal_seconds,
            Signal::PowerSeconds => &mut self.power_seconds,
            _ => &mut self.errors,
        };
        window.add(at, amount, elapsed.as_secs_f64());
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
        let is_active = self
            .run
            .is_some_and(|run| is_long_enough(run.first) && time.since(run.last) <= window / 2);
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

    /// Passes each counter's series to `keep`, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for last in &self.counters {
            keep(last.series);
        }
    }
}
