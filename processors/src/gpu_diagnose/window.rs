//! A sliding window over sample time, in a fixed number of buckets.

use std::time::Duration;

use gpupipe_model::Timestamp;

/// The window moves by a bucket at a time.
pub(super) const BUCKETS: u32 = 10;

/// The number of the bucket that `time` is in.
pub(super) fn bucket(time: Timestamp, window: Duration) -> u64 {
    time.0 / (window / BUCKETS).as_nanos().max(1) as u64
}

/// Sums of amounts, and of the weights that they are measured against.
#[derive(Clone, Default)]
pub(super) struct Window {
    /// By bucket number, modulo their count. The newest is still filling.
    sums: [[f32; 2]; BUCKETS as usize + 1],
    newest: u64,
}

impl Window {
    const LENGTH: u64 = BUCKETS as u64 + 1;

    pub(super) fn add(&mut self, bucket: u64, amount: f64, weight: f64) {
        for passed in (self.newest + 1..=bucket).take(Self::LENGTH as usize) {
            self.sums[(passed % Self::LENGTH) as usize] = [0.0; 2];
        }
        self.newest = self.newest.max(bucket);
        if self.newest - bucket < Self::LENGTH {
            let [sum, total] = &mut self.sums[(bucket % Self::LENGTH) as usize];
            (*sum, *total) = (*sum + amount as f32, *total + weight as f32);
        }
    }

    /// Of the window that ends in `bucket`.
    pub(super) fn sums(&self, bucket: u64) -> [f64; 2] {
        let first = bucket.max(self.newest).saturating_sub(BUCKETS.into());
        let buckets =
            (first..=self.newest).map(|number| self.sums[(number % Self::LENGTH) as usize]);
        buckets.fold([0.0; 2], |[sum, total], [a, b]| [sum + f64::from(a), total + f64::from(b)])
    }

    /// `None` if it is empty.
    pub(super) fn mean(&self, bucket: u64) -> Option<f64> {
        let [sum, total] = self.sums(bucket);
        (total > 0.0).then(|| sum / total)
    }
}
