//! The samples of one moment. A page or a request may hold hours, which the clock must pass through.

use std::time::Duration;

use gpupipe_model::{Batch, Timestamp};

/// The most by which the times of one slice differ.
const SPAN: Duration = Duration::from_millis(999);

pub(crate) struct Slice {
    pub batch: Batch,
    pub first: Timestamp,
    pub last: Timestamp,
}

impl Slice {
    /// The slices of `batch`, oldest first.
    pub(super) fn split(batch: Batch) -> Vec<Self> {
        let times = || batch.iter().map(|point| point.time);
        let Some((first, last)) = times().min().zip(times().max()) else { return Vec::new() };
        if last <= first + SPAN {
            return vec![Self { batch, first, last }];
        }
        let mut rows: Vec<_> = (0..batch.len()).collect();
        rows.sort_by_key(|&row| batch.get(row).time);
        let mut slices: Vec<Self> = Vec::new();
        for point in rows.into_iter().map(|row| batch.get(row)) {
            if slices.last().is_none_or(|slice| point.time > slice.first + SPAN) {
                let mut own = Batch::default();
                own.set_whole(batch.is_whole());
                slices.push(Self { batch: own, first: point.time, last: point.time });
            }
            if let Some(slice) = slices.last_mut() {
                slice.batch.push(point);
                slice.last = point.time;
            }
        }
        slices
    }
}
