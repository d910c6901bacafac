//! Splits a batch by time. One page or request may span hours, which the clock must step through.

use std::time::Duration;

use gpupipe_model::{Batch, Timestamp};

/// The most by which the timestamps in one slice differ.
const MAX_SPAN: Duration = Duration::from_millis(999);

/// How far a slice may be ahead of one that comes after it, and still be taken to be on time.
const MAX_LEAD: Duration = Duration::from_secs(30);

/// The samples of one page or request that are less than a second apart.
pub(crate) struct Slice {
    pub batch: Batch,
    /// The earliest timestamp in the batch.
    pub first: Timestamp,
    /// The latest timestamp in the batch.
    pub last: Timestamp,
}

impl Slice {
    /// Whether this slice is from a clock that is ahead, given that the input had reached `reached`
    /// before it. That shows in `next`, a later slice that goes on from there.
    pub(super) fn is_ahead_of(&self, next: &Self, reached: Timestamp) -> bool {
        next.first >= reached && next.first + MAX_LEAD < self.first
    }

    /// Splits a batch into slices, oldest first.
    pub(super) fn split(batch: Batch) -> Vec<Self> {
        let times = || batch.iter().map(|point| point.time);
        let (Some(first), Some(last)) = (times().min(), times().max()) else { return Vec::new() };
        if last <= first + MAX_SPAN {
            return vec![Self { batch, first, last }];
        }
        let mut rows: Vec<_> = (0..batch.len()).collect();
        rows.sort_by_key(|&row| batch.get(row).time);
        let mut slices: Vec<Self> = Vec::new();
        for row in rows {
            let point = batch.get(row);
            if let Some(slice) = slices.last_mut()
                && point.time <= slice.first + MAX_SPAN
            {
                slice.batch.push(point);
                slice.last = point.time;
                continue;
            }
            let mut part = Batch::default();
            part.set_whole(batch.is_whole());
            part.push(point);
            slices.push(Self { batch: part, first: point.time, last: point.time });
        }
        slices
    }
}
