//! Tracks a new group's warm-up: the first moments, in which only some of its series have reported.
//! Series that appear in that time are counted from its start, so that a restart of gpupipe does
//! not show as a dip in every sum.

use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

/// The time from a group's first sample until any of its series has a second point.
///
/// Nodes report in turn, so a series that first appears during the warm-up existed all along, and
/// counts from the start of the warm-up. If ten nodes each report every 10 s, the first at 0 s and
/// the last at 9 s, the warm-up lasts from 0 s to 10 s, and all ten count from 0 s.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct WarmUp {
    pub start: Timestamp,
    pub end: Timestamp,
}

impl WarmUp {
    /// The warm-up of a group that has had no sample yet.
    pub(super) const NOT_STARTED: Self =
        Self { start: Timestamp(u64::MAX), end: Timestamp(u64::MAX) };

    /// Records a series' point: a first point may start the warm-up, and a later point may end it.
    pub(super) fn record(&mut self, time: Timestamp, is_first_of_series: bool) {
        if is_first_of_series {
            self.start = self.start.min(time);
        } else {
            self.end = self.end.min(time);
        }
    }

    pub(super) fn includes(&self, time: Timestamp) -> bool {
        time < self.end
    }
}
