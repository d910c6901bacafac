//! Staleness for sources that are polled: a series that was in a source's last reading, and is
//! missing from the next reading, gets a stale marker.

use std::time::Duration;

use ahash::{HashMap, HashSet};
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Batch, Point, Timestamp};

/// The series of a source's last reading.
#[derive(Default)]
pub struct Snapshot {
    time: Timestamp,
    /// When a reload stopped the source's receiver. Cleared once the new receiver claims or reads
    /// the source.
    pub(super) stopped_at: Option<Timestamp>,
    /// The time of each series' newest point.
    series: HashMap<SeriesId, Timestamp>,
    /// An empty map that the next reading fills, kept to reuse its allocation.
    scratch: HashMap<SeriesId, Timestamp>,
}

impl Snapshot {
    /// Whether the reading had `series`.
    pub fn contains(&self, series: SeriesId) -> bool {
        self.series.contains_key(&series)
    }

    /// Records `batch` as the source's last reading, and adds stale markers to the batch for the
    /// series that have disappeared. Returns how many duplicate points were removed from the batch.
    pub fn advance(&mut self, batch: &mut Batch, time: Timestamp) -> u64 {
        let current = &mut self.scratch;
        let repeats = batch.retain(|point| {
            let is_newer = current.get(&point.series).is_none_or(|&newest| point.time > newest);
            if is_newer {
                current.insert(point.series, point.time);
            }
            is_newer
        });
        let readings = batch.len();
        for (series, newest) in self.series.drain() {
            // As in Prometheus, a sample with an explicit timestamp gets no stale marker: its
            // source may yet send a sample that is older than the marker.
            if newest == self.time && !current.contains_key(&series) {
                batch.push(Point::stale(series, time));
            }
        }
        // Stale markers go first, so that an ended pod frees its slots in a budget before the
        // series of the pod that replaces it arrive.
        batch.rotate(batch.len() - readings);
        std::mem::swap(&mut self.series, &mut self.scratch);
        self.time = time;
        self.stopped_at = None;
        repeats
    }

    /// Adds to `out` stale markers for the snapshot's series, except those that are still `live` in
    /// another source.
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
