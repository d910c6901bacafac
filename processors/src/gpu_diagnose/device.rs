//! What is known of one card or MIG instance, and the verdicts that it has.
//!
//! Three things keep verdicts from flapping. They are of means over a window; a threshold gives way
//! to a verdict that holds; and a change must last before it is shown.

use std::time::Duration;

use gpupipe_gpu::throttling::Throttling;
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Timestamp, counter};
use smallvec::SmallVec;

use super::config::Config;
use super::verdict::{Judge, Means, Verdict};
use super::window::{Window, bucket};

/// What a series tells.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Signal {
    /// Kernel, engine, SM, tensor or DRAM activity, by number.
    Activity(u8),
    ThrottleReasons,
    ThermalSeconds,
    PowerSeconds,
    CorrectableErrors,
    RemapFailed,
    CriticalXids,
    Silence,
}

/// The most counter series of one device: more than there are critical XID codes, for two sources.
const MAX_COUNTERS: usize = 128;

/// How long a source of a counter may be silent before another takes over.
const MAX_SILENCE: Duration = Duration::from_secs(60);

const HEALTH: [Verdict; 7] = [
    Verdict::ThermalThrottling,
    Verdict::HardwareThrottling,
    Verdict::PowerCapped,
    Verdict::EccErrorsRising,
    Verdict::RemapFailed,
    Verdict::CriticalXid,
    Verdict::ProfilingSilent,
];

/// The last sample of one counter series.
struct LastSample {
    series: SeriesId,
    signal: Signal,
    time: Timestamp,
    value: f64,
}

#[derive(Default)]
pub(super) struct Device {
    activity: [Window; 5],
    /// When the present run of activity samples began, and its last.
    activity_span: Option<(Timestamp, Timestamp)>,
    /// The share of readings with heat, hardware and the power cap among their reasons.
    reasons: [Window; 3],
    thermal_seconds: Window,
    power_seconds: Window,
    errors: Window,
    counters: Vec<LastSample>,
    /// When each of [`HEALTH`] was last found.
    found: [Option<Timestamp>; HEALTH.len()],
    workload: Option<Verdict>,
    /// Since when something else has fitted.
    misfit: Option<Timestamp>,
    /// The start of the run that it was reached in. A run's first verdict need not wait.
    judged_since: Option<Timestamp>,
    /// The times of its first sample and its newest.
    first: Option<Timestamp>,
    pub time: Timestamp,
}

impl Device {
    /// A counter's increase, and the seconds that it took. Its first sample has taken none.
    fn increase(&mut self, sample: LastSample) -> Option<(f64, f64)> {
        let Some(last) = self.counters.iter_mut().find(|last| last.series == sample.series) else {
            if self.counters.len() >= MAX_COUNTERS {
                self.counters.retain(|last| sample.time.since(last.time) <= LOOKBACK);
            }
            if self.counters.len() >= MAX_COUNTERS {
                return None;
            }
            let value = sample.value;
            self.counters.push(sample);
            return Some((value, 0.0));
        };
        if sample.time <= last.time {
            return Some((0.0, 0.0));
        }
        let increase = counter::increase(last.value, sample.value);
        let seconds = sample.time.since(last.time).as_secs_f64();
        *last = sample;
        Some((increase, seconds))
    }

    /// Whether `series` is the oldest source of `signal` that still reports. Only that one counts,
    /// so that two sources do not double a card's errors.
    fn is_leading(&self, series: SeriesId, signal: Signal, time: Timestamp) -> bool {
        let is_live =
            |last: &&LastSample| last.signal == signal && time.since(last.time) <= MAX_SILENCE;
        self.counters.iter().find(is_live).is_none_or(|last| last.series == series)
    }

    /// True if a verdict should go out without waiting for the window to move. `source_since` is
    /// the time of the first sample that the series' source gave for this device.
    pub(super) fn observe(
        &mut self,
        signal: Signal,
        series: SeriesId,
        time: Timestamp,
        value: f64,
        source_since: Timestamp,
        config: &Config,
    ) -> bool {
        let (window, at) = (config.window.0, bucket(time, config.window.0));
        self.first.get_or_insert(time);
        self.time = self.time.max(time);
        let mut urgent = None;
        match signal {
            Signal::Activity(nth) => {
                self.activity[usize::from(nth)].add(at, value, 1.0);
                let run = self.activity_span.filter(|&(_, last)| time.since(last) <= window);
                self.workload = self.workload.filter(|_| run.is_some());
                self.activity_span =
                    Some(run.map_or((time, time), |(first, last)| (first, last.max(time))));
            }
            Signal::ThrottleReasons => {
                let mask = Throttling(value as u64);
                let reasons = [mask.by_heat(), mask.by_hardware(), mask.by_power_cap()];
                self.reasons
                    .iter_mut()
                    .zip(reasons)
                    .for_each(|(own, is)| own.add(at, is.into(), 1.0));
            }
            Signal::ThermalSeconds | Signal::PowerSeconds | Signal::CorrectableErrors => {
                // A first value is the card's past.
                if let Some((rise, seconds)) = self
                    .increase(LastSample { series, signal, time, value })
                    .filter(|&(_, seconds)| seconds > 0.0)
                    && self.is_leading(series, signal, time)
                {
                    match signal {
                        Signal::ThermalSeconds => self.thermal_seconds.add(at, rise, seconds),
                        Signal::PowerSeconds => self.power_seconds.add(at, rise, seconds),
                        _ => self.errors.add(at, rise, seconds),
                    }
                }
            }
            Signal::RemapFailed => urgent = (value > 0.0).then_some(Verdict::RemapFailed),
            Signal::Silence => urgent = (value == 0.0).then_some(Verdict::ProfilingSilent),
            // What a device has when it is first seen may be weeks old, and a reset ago.
            Signal::CriticalXids => {
                let increase = self.increase(LastSample { series, signal, time, value });
                let is_new = |(increase, seconds): (f64, f64)| {
                    increase > 0.0 && (seconds > 0.0 || source_since < time)
                };
                urgent = increase.is_some_and(is_new).then_some(Verdict::CriticalXid);
            }
        }
        let found = HEALTH.iter().zip(&mut self.found).find(|(own, _)| Some(**own) == urgent);
        found.is_some_and(|(_, found)| found.replace(self.time).is_none())
    }

    /// The verdicts at its newest sample.
    pub(super) fn judge(&mut self, config: &Config) -> SmallVec<[Verdict; 4]> {
        let (time, window) = (self.time, config.window.0);
        let at = bucket(time, window);
        let [kernel, engine, sm, tensor, dram] = self.activity.each_ref().map(|own| own.mean(at));
        let means = Means { kernel, engine, sm, tensor, dram };
        // A mean over a moment says little.
        let is_ripe = |first: Timestamp| time.since(first) >= window / 2;
        let is_active = self
            .activity_span
            .is_some_and(|(first, last)| is_ripe(first) && time.since(last) <= window / 2);
        let fitting = means.workload(self.workload, config).filter(|_| is_active);
        self.misfit = (fitting != self.workload).then(|| self.misfit.unwrap_or(time));
        let is_first =
            self.activity_span.is_some_and(|(first, _)| self.judged_since != Some(first));
        if is_active && is_first || self.misfit.is_some_and(|since| time.since(since) >= window / 5)
        {
            (self.workload, self.misfit) = (fitting, None);
            self.judged_since = self.activity_span.map(|(first, _)| first).filter(|_| is_active);
        }

        let has_run = self.first.is_some_and(is_ripe);
        let share = |own: &Window| own.mean(at).filter(|_| has_run);
        let [heat, hardware, power_cap] = self.reasons.each_ref().map(share);
        let either = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(f64::max);
        let mut verdicts: SmallVec<_> = self.workload.into_iter().collect();
        for (verdict, found) in HEALTH.into_iter().zip(&mut self.found) {
            let judge = Judge::new(found.is_some(), config);
            let is_found = match verdict {
                Verdict::ThermalThrottling => {
                    judge.above(either(heat, share(&self.thermal_seconds)), config.throttled_above)
                }
                Verdict::HardwareThrottling => judge.above(hardware, config.throttled_above),
                Verdict::PowerCapped => judge.above(
                    either(power_cap, share(&self.power_seconds)),
                    config.power_capped_above,
                ),
                Verdict::EccErrorsRising => {
                    judge.above(Some(self.errors.sums(at)[0]), config.ecc_errors.into())
                }
                Verdict::ProfilingSilent => is_active && means.are_silent(),
                _ => false,
            };
            let hold = if verdict == Verdict::CriticalXid { config.xid_hold.0 } else { window };
            *found =
                if is_found { Some(time) } else { found.filter(|&then| time.since(then) < hold) };
            verdicts.extend(found.map(|_| verdict));
        }
        verdicts
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.counters.iter().for_each(|last| keep(last.series));
    }
}
