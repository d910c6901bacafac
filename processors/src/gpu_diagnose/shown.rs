//! The `gpu_verdict` series of one card or partition.

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{LOOKBACK, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::verdict::Verdict;

/// The most reporters of one device. Past this limit, the one that has been silent longest is
/// replaced.
const MAX_REPORTERS: usize = 4;

/// One label set under which a device is reported.
#[derive(Deserialize, Serialize)]
struct Reporter {
    /// A series with just those labels.
    anchor: SeriesId,
    /// The times of the reporter's first sample and its newest.
    first: Timestamp,
    last: Timestamp,
}

/// A verdict's series that has not been ended.
#[derive(Deserialize, Serialize)]
struct Series {
    verdict: Verdict,
    id: SeriesId,
    /// The time of the series' newest point.
    time: Timestamp,
}

/// The verdicts that are shown for one device.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Shown {
    /// The device's reporters, oldest first. The verdicts have the labels of the first.
    reporters: SmallVec<[Reporter; 1]>,
    series: Vec<Series>,
    /// The series whose labels were copied to make `series`.
    anchor: Option<SeriesId>,
    /// The time at which the verdicts last went out together.
    emitted: Timestamp,
}

impl Shown {
    /// Records that the device has a value at `time` under the labels of `anchor`. Returns the time
    /// of the first such value.
    #[inline]
    pub(super) fn record_reporter(&mut self, anchor: SeriesId, time: Timestamp) -> Timestamp {
        if let Some(known) = self.reporters.iter_mut().find(|known| known.anchor == anchor) {
            known.last = known.last.max(time);
            return known.first;
        }
        if self.reporters.len() == MAX_REPORTERS
            && let Some(oldest) = (0..MAX_REPORTERS).min_by_key(|&nth| self.reporters[nth].last)
        {
            self.reporters.remove(oldest);
        }
        self.reporters.push(Reporter { anchor, first: time, last: time });
        time
    }

    /// Writes a point for each of the device's `verdicts` at `time`, and ends all others.
    pub(super) fn show(
        &mut self,
        verdicts: &[Verdict],
        time: Timestamp,
        out: &mut Batch,
        store: &mut Store,
    ) {
        // Reporters that have stopped are forgotten, and the oldest that remains gives the labels.
        self.reporters.retain(|reporter| time.since(reporter.last) <= LOOKBACK / 2);
        let Some(anchor) = self.reporters.first().map(|first| first.anchor) else { return };
        let is_relabelled = self.anchor.replace(anchor) != Some(anchor);
        let time = time.max(self.emitted + MILLISECOND);
        self.emitted = time;
        // A verdict that was shown early may be ahead of `time`, and has not ended.
        let has_ended = |series: &mut Series| {
            is_relabelled || series.time < time && !verdicts.contains(&series.verdict)
        };
        for series in self.series.extract_if(.., has_ended) {
            out.push(Point::stale(series.id, time.max(series.time + MILLISECOND)));
        }
        for &verdict in verdicts {
            self.add(verdict, anchor, store);
        }
        for series in self.series.iter_mut().filter(|series| series.time < time) {
            series.time = time;
            out.push(Point::sample(series.id, time, 1.0));
        }
    }

    /// Writes the first point of a verdict that must not wait for the device's other series.
    pub(super) fn show_early(
        &mut self,
        verdict: Verdict,
        time: Timestamp,
        out: &mut Batch,
        store: &mut Store,
    ) {
        if self.series.is_empty() {
            let is_live = |reporter: &&Reporter| time.since(reporter.last) <= LOOKBACK / 2;
            let reporter = self.reporters.iter().find(is_live).or(self.reporters.last());
            self.anchor = reporter.map(|reporter| reporter.anchor);
        }
        let time = time.max(self.emitted + MILLISECOND);
        if let Some(anchor) = self.anchor
            && let Some(series) = self.add(verdict, anchor, store)
        {
            series.time = time;
            out.push(Point::sample(series.id, time, 1.0));
        }
    }

    /// Adds and returns a verdict's series. `None` if the verdict is shown already.
    fn add(
        &mut self,
        verdict: Verdict,
        anchor: SeriesId,
        store: &mut Store,
    ) -> Option<&mut Series> {
        if self.series.iter().any(|series| series.verdict == verdict) {
            return None;
        }
        let id = store.extend(anchor, Field::Verdict.row().metric(), verdict.labels());
        self.series.push(Series { verdict, id, time: Timestamp(0) });
        self.series.last_mut()
    }

    /// Ends every verdict that is shown with a stale marker.
    pub(super) fn end(&mut self, out: &mut Batch) {
        let Some(newest) = self.series.iter().map(|series| series.time).max() else { return };
        self.emitted = self.emitted.max(newest) + MILLISECOND;
        out.extend(self.series.drain(..).map(|series| Point::stale(series.id, self.emitted)));
    }

    /// Calls `keep` with each series in use, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        let anchors = self.reporters.iter().map(|reporter| reporter.anchor).chain(self.anchor);
        for series in self.series.iter().map(|series| series.id).chain(anchors) {
            keep(series);
        }
    }
}
