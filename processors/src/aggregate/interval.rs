//! Estimates how often a series is sampled.

use std::time::Duration;

use gpupipe_model::time::EXPIRY;
use serde::{Deserialize, Serialize};

/// The last four times between a series' samples, in milliseconds and newest first. 0 if unknown.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Interval([u32; 4]);

#[inline]
fn millis(step: Duration) -> u32 {
    (step.min(EXPIRY).as_millis() as u32).max(1)
}

/// The longest time between two samples that is no gap, for a series of this `interval`.
#[inline]
pub(super) fn longest_step(interval: Duration) -> Duration {
    interval + interval / 2
}

impl Interval {
    /// The interval of a series that is sampled after each `step`.
    pub(super) fn steady(step: Duration) -> Self {
        Self([millis(step); 4])
    }

    #[inline]
    pub(super) fn record(&mut self, step: Duration) {
        let [a, b, c, _] = self.0;
        self.0 = [millis(step), a, b, c];
    }

    /// The usual time between samples. It is the second longest of the four, so that neither one gap
    /// nor the short step of a change of phase moves it.
    #[inline]
    pub(super) fn usual(self) -> Option<Duration> {
        let [a, b, c, d] = self.0;
        let second_longest = a.max(b).min(c.max(d)).max(a.min(b)).max(c.min(d));
        (second_longest > 0).then(|| Duration::from_millis(second_longest.into()))
    }

    /// Whether the last four steps were about equal.
    pub(super) fn is_steady(self) -> bool {
        let shortest = self.0.into_iter().min().unwrap_or_default();
        shortest > 0 && self.0.iter().all(|&step| step <= shortest + shortest / 4)
    }
}
