//! Tracks the series that a component has generated, so that they get stale markers when a reload
//! removes the component.

use std::time::Duration;

use gpupipe_model::state::OrderedMap;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

/// The time of the last point of each live series. Tracking a series does not keep the series in
/// the store.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct StalenessTracker(OrderedMap<SeriesId, Timestamp>);

impl StalenessTracker {
    /// Records the times of `points`, and forgets the series that they end. Only series of plain
    /// numbers are tracked, because a histogram's stale marker needs the histogram's buckets.
    pub(super) fn record<'a>(&mut self, points: impl Iterator<Item = Point<'a>>) {
        for point in points {
            match point.number() {
                Some(_) => self.0.insert(point.series, point.time),
                None => self.0.swap_remove(&point.series),
            };
        }
    }

    /// Forgets the series that have left the store, or are too old for a query to see.
    pub(super) fn sweep(&mut self, store: &Store, now: Timestamp) {
        self.0.retain(|&series, last| now.since(*last) < LOOKBACK && store.contains(series));
    }

    /// Adds to `out` a stale marker for each series that has had no point since `silent_since`.
    pub(super) fn emit_stale_markers(
        &mut self,
        silent_since: Timestamp,
        out: &mut Batch,
        store: &Store,
        now: Timestamp,
    ) {
        self.sweep(store, now);
        for (series, last) in self.0.extract_if(.., |_, last| *last < silent_since) {
            out.push(Point::stale(series, now.max(last + Duration::from_millis(1))));
        }
    }
}
