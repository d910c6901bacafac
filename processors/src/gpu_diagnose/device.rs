//! What is known of one card or MIG instance, and the verdicts that it has.
//!
//! Three things keep verdicts from flapping. They are of means over a window; a threshold gives way
//! to a verdict that holds; and a change must last before it is shown.

use gpupipe_gpu::signals::Throttling;
use gpupipe_model::Timestamp;
use gpupipe_model::store::SeriesId;
use smallvec::SmallVec;

use super::Config;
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

/// More than there are critical codes.
const MAX_COUNTERS: usize = 64;

const HEALTH: [Verdict; 7] = [
    Verdict::ThermalThrottling,
    Verdict::HardwareThrottling,
    Verdict::PowerCapped,
    Verdict::EccErrorsRising,
    Verdict::RemapFailed,
    Verdict::CriticalXid,
    Verdict::ProfilingSilent,
];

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
    /// Each counter's last sample.
    counters: Vec<(SeriesId, Timestamp, f64)>,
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
    /// A counter's rise, and the seconds that it took. Its first sample has taken none.
    fn rise(&mut self, series: SeriesId, time: Timestamp, value: f64) -> Option<(f64, f64)> {
        let Some((_, then, last)) = self.counters.iter_mut().find(|(known, ..)| *known == series)
        else {
            (self.counters.len() < MAX_COUNTERS)
                .then(|| self.counters.push((series, time, value)))?;
            return Some((value, 0.0));
        };
        let rise =
            (if value < *last { value } else { value - *last }, time.since(*then).as_secs_f64());
        (time > *then).then(|| (*then, *last) = (time, value)).and(Some(rise))
    }

    /// True if a verdict should go out without waiting for the window to move.
    pub(super) fn observe(
        &mut self,
        signal: Signal,
        series: SeriesId,
        time: Timestamp,
        value: f64,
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
                if let Some((rise, seconds)) =
                    self.rise(series, time, value).filter(|&(_, seconds)| seconds > 0.0)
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
                urgent = self
                    .rise(series, time, value)
                    .filter(|&(rise, _)| rise > 0.0 && self.first < Some(time))
                    .map(|_| Verdict::CriticalXid);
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
        self.counters.iter().for_each(|&(series, ..)| keep(series));
    }
}
