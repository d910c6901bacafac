//! The totals by which a run's output is compared with its input.

use serde::Serialize;

/// The count, sum and maximum of one metric's samples. Stale markers are left out.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Tally {
    count: u64,
    sum: f64,
    max: f64,
}

impl Tally {
    #[inline]
    pub(crate) fn record(&mut self, value: f64) {
        if !value.is_nan() {
            self.add(Self { count: 1, sum: value, max: value });
        }
    }

    #[inline]
    pub(crate) fn add(&mut self, Self { count, sum, max }: Self) {
        *self = Self { count: self.count + count, sum: self.sum + sum, max: self.max.max(max) };
    }
}

/// The current time, in seconds since 1970.
pub(crate) fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
