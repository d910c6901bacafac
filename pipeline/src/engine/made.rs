//! The series that a component has made, so that they can be ended when a reload takes it away.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp};

/// The time of each live series' last point. It holds no series in the store.
#[derive(Default)]
pub(super) struct Made(HashMap<SeriesId, Timestamp>);

impl Made {
    /// A histogram's marker needs its buckets, so only numbers are remembered.
    pub(super) fn note<'a>(&mut self, points: impl Iterator<Item = Point<'a>>) {
        for point in points {
            match point.number() {
                Some(_) => self.0.insert(point.series, point.time),
                None => self.0.remove(&point.series),
            };
        }
    }

    pub(super) fn sweep(&mut self, store: &Store, now: Timestamp) {
        self.0.retain(|&series, last| now.since(*last) < LOOKBACK && store.contains(series));
    }

    /// Adds a marker for each series that has had no point since `silent_since`.
    pub(super) fn end(
        &mut self,
        silent_since: Timestamp,
        out: &mut Batch,
        store: &Store,
        now: Timestamp,
    ) {
        self.sweep(store, now);
        let ended = self.0.extract_if(|_, last| *last < silent_since);
        let after = |last: Timestamp| now.max(last + Duration::from_millis(1));
        out.extend(ended.map(|(series, last)| Point::stale(series, after(last))));
    }
}
