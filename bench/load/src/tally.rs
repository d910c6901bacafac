//! What a run is checked by.

use serde::Serialize;

/// Of one metric's samples, stale markers left out.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Tally {
    count: u64,
    sum: f64,
    max: f64,
}

impl Tally {
    #[inline]
    pub(crate) fn note(&mut self, value: f64) {
        if !value.is_nan() {
            self.add(Self { count: 1, sum: value, max: value });
        }
    }

    #[inline]
    pub(crate) fn add(&mut self, Self { count, sum, max }: Self) {
        *self = Self { count: self.count + count, sum: self.sum + sum, max: self.max.max(max) };
    }
}

/// Seconds since 1970.
pub(crate) fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
