//! A sliding window over sample time, in a fixed number of buckets.

use std::time::Duration;

use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

/// The number of buckets in a window. The window moves by one bucket at a time.
pub(super) const BUCKETS: u32 = 10;

/// The number of the bucket that `time` is in.
pub(super) fn bucket(time: Timestamp, window: Duration) -> u64 {
    time.0 / bucket_nanos(window)
}

fn bucket_nanos(window: Duration) -> u64 {
    (window / BUCKETS).as_nanos().clamp(1, u64::MAX.into()) as u64
}

/// The totals of one bucket, in single precision to keep each device small.
/// It is saved as a pair, without its fields' names.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(from = "(f32, f32)", into = "(f32, f32)")]
struct Sums {
    amount: f32,
    weight: f32,
}

impl From<(f32, f32)> for Sums {
    fn from((amount, weight): (f32, f32)) -> Self {
        Self { amount, weight }
    }
}

impl From<Sums> for (f32, f32) {
    fn from(sums: Sums) -> Self {
        (sums.amount, sums.weight)
    }
}

/// A sliding window of amounts and their weights, such as throttled seconds and elapsed seconds.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Window {
    /// Each bucket's sums, at the bucket's number modulo the array's length. The newest bucket is
    /// still filling.
    sums: [Sums; BUCKETS as usize + 1],
    /// The number of the newest bucket.
    newest: u64,
}

impl Window {
    const LENGTH: u64 = BUCKETS as u64 + 1;

    /// Adds an amount and its weight to a bucket. A bucket that has left the window is ignored.
    pub(super) fn add(&mut self, bucket: u64, amount: f64, weight: f64) {
        for passed in (self.newest + 1..=bucket).take(Self::LENGTH as usize) {
            self.sums[(passed % Self::LENGTH) as usize] = Sums::default();
        }
        self.newest = self.newest.max(bucket);
        if self.newest - bucket < Self::LENGTH {
            let sums = &mut self.sums[(bucket % Self::LENGTH) as usize];
            sums.amount += amount as f32;
            sums.weight += weight as f32;
        }
    }

    /// Whether nothing has ever been added.
    pub(super) fn is_unused(&self) -> bool {
        self.newest == 0 && self.sums[0].weight == 0.0
    }

    /// Moves the sums from the buckets of the window `old` to those of `new`, each by its middle.
    /// `newest` is the time of the newest sample.
    pub(super) fn resize(&mut self, old: Duration, new: Duration, newest: Timestamp) {
        let before = std::mem::take(self);
        let length = bucket_nanos(old);
        for number in before.newest.saturating_sub(BUCKETS.into())..=before.newest {
            let sums = before.sums[(number % Self::LENGTH) as usize];
            if sums.weight > 0.0 {
                let middle = Timestamp(number.saturating_mul(length).saturating_add(length / 2));
                self.add(bucket(middle.min(newest), new), sums.amount.into(), sums.weight.into());
            }
        }
    }

    /// The buckets of the window that ends in `bucket`.
    fn buckets(&self, bucket: u64) -> impl Iterator<Item = Sums> {
        let first = bucket.max(self.newest).saturating_sub(BUCKETS.into());
        (first..=self.newest).map(|number| self.sums[(number % Self::LENGTH) as usize])
    }

    /// The total amount in the window that ends in `bucket`.
    pub(super) fn total(&self, bucket: u64) -> f64 {
        self.buckets(bucket).map(|sums| f64::from(sums.amount)).sum()
    }

    /// The amount per unit of weight in the window that ends in `bucket`. `None` for an empty window.
    pub(super) fn mean(&self, bucket: u64) -> Option<f64> {
        let weight: f64 = self.buckets(bucket).map(|sums| f64::from(sums.weight)).sum();
        if weight > 0.0 { Some(self.total(bucket) / weight) } else { None }
    }
}
