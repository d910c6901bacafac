//! One member's mean in one window.

use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

/// The factor by which samples are scaled down before they are summed, so that the sum cannot
/// overflow. It is a power of two, so it adds no rounding error.
const SCALE: f64 = 1.0 / (1u64 << 34) as f64;

/// A member's mean and live time so far, in the window that it has reached.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct RunningMean {
    /// The end of the window, or 0 if the member is in no window.
    pub window_end: Timestamp,
    /// The first sample in the window. Until there is one, the value from before the window.
    pub base: f64,
    /// The sum of the samples' differences from `base`, times [`SCALE`]. Summing differences makes
    /// the mean of a steady value exactly that value.
    pub scaled_excess: f64,
    pub samples: u32,
    pub live_nanos: u64,
    /// Whether the member counts in the window with an earlier value, having no sample there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_carried: bool,
}

impl RunningMean {
    #[inline]
    pub(super) fn add(&mut self, value: f64) {
        if self.samples == 0 {
            self.base = value;
        }
        self.scaled_excess += value * SCALE - self.base * SCALE;
        self.samples = self.samples.saturating_add(1);
    }

    pub(super) fn value(&self) -> f64 {
        (self.base * SCALE + self.scaled_excess / f64::from(self.samples.max(1))) / SCALE
    }

    /// Whether the member counts in the window.
    #[inline]
    pub(super) fn is_counted(&self) -> bool {
        self.samples > 0 || self.is_carried
    }

    pub(super) fn is_unused(&self) -> bool {
        self.window_end.0 == 0
    }
}
