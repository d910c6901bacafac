//! Staleness for sources that are polled: whatever a source had last time and lacks now has ended.

use std::time::Duration;

use ahash::{HashMap, HashSet};
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Batch, Point, Timestamp};

/// The series of a source's last reading.
#[derive(Default)]
pub struct Snapshot {
    time: Timestamp,
    /// When a reload stopped the receiver that made it, unless a successor has renewed it.
    pub(super) left: Option<Timestamp>,
    /// The time of each series' newest point.
    series: HashMap<SeriesId, Timestamp>,
    /// The map before last, kept for its memory.
    spare: HashMap<SeriesId, Timestamp>,
}

impl Snapshot {
    /// Whether the reading had `series`.
    pub fn contains(&self, series: SeriesId) -> bool {
        self.series.contains_key(&series)
    }

    /// Makes `batch` the last reading, and adds markers to it. Returns how many repeats it removed.
    pub fn advance(&mut self, batch: &mut Batch, time: Timestamp) -> u64 {
        let current = &mut self.spare;
        let repeats = batch.retain(|point| {
            let fresh = current.get(&point.series).is_none_or(|&newest| point.time > newest);
            if fresh {
                current.insert(point.series, point.time);
            }
            fresh
        });
        let readings = batch.len();
        for (series, newest) in self.series.drain() {
            // As in Prometheus, a sample that brought its own time gets no marker: its source
            // may yet send one from before now.
            if newest == self.time && !current.contains_key(&series) {
                batch.push(Point::stale(series, time));
            }
        }
        // Markers go first, so that a pod's place in a budget is free for its successor.
        batch.rotate(batch.len() - readings);
        std::mem::swap(&mut self.series, &mut self.spare);
        (self.time, self.left) = (time, None);
        repeats
    }

    /// Adds markers for its series, but for those that are `live` elsewhere.
    pub(super) fn end(mut self, live: &HashSet<SeriesId>, out: &mut Batch, time: Timestamp) {
        let mut markers = Batch::default();
        self.advance(&mut markers, time.max(self.time + Duration::from_millis(1)));
        out.extend(markers.iter().filter(|marker| !live.contains(&marker.series)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.series.is_empty()
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.series.keys().copied().for_each(keep);
    }
}
