//! The `gpu_verdict` series of one card or partition.

use std::time::Duration;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{LOOKBACK, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp};
use smallvec::SmallVec;

use super::config::Config;
use super::device::Device;
use super::verdict::Verdict;
use super::window::{BUCKETS, bucket};

/// Verdicts are repeated at least this often, however long the window.
const REPEAT: Duration = Duration::from_secs(30);

/// The most sources of one device. Past this limit, the source that has been silent longest is
/// replaced.
const MAX_SOURCES: usize = 4;

/// One label set under which a device is reported.
struct Source {
    /// A series with just the source's labels, from which verdict series are made. It never has
    /// points.
    anchor: SeriesId,
    /// The times of the source's first sample and its newest.
    first: Timestamp,
    last: Timestamp,
}

/// A card or partition, with the verdicts that are shown for it.
#[derive(Default)]
pub(super) struct Subject {
    /// The partition's id and profile. Empty for the card itself.
    pub instance: Box<str>,
    pub device: Device,
    /// The device's sources, oldest first. The verdicts have the labels of the first source.
    sources: SmallVec<[Source; 1]>,
    shown: Vec<(Verdict, SeriesId)>,
    /// The series whose labels were copied to make the verdict series that are now shown.
    shown_anchor: Option<SeriesId>,
    /// The time of the last points that went out.
    emitted: Timestamp,
    /// The time of the newest sample when the device was last judged.
    judged: Timestamp,
    /// A verdict must go out without waiting for the window to move.
    pub is_urgent: bool,
    /// When the device last had a value, by the clock.
    pub updated: Timestamp,
    /// Whether a stale marker has arrived for the device since its last value.
    pub has_ended: bool,
}

impl Subject {
    pub(super) fn new(instance: &str, now: Timestamp) -> Self {
        Self { instance: instance.into(), updated: now, ..Self::default() }
    }

    /// Records that a source has reported a value for the device at `time`. `anchor` is the series
    /// that has the source's labels. Returns the time of that source's first value.
    #[inline]
    pub(super) fn record_source(&mut self, anchor: SeriesId, time: Timestamp) -> Timestamp {
        if let Some(source) = self.sources.iter_mut().find(|source| source.anchor == anchor) {
            source.last = source.last.max(time);
            return source.first;
        }
        if self.sources.len() == MAX_SOURCES
            && let Some(oldest) = (0..MAX_SOURCES).min_by_key(|&nth| self.sources[nth].last)
        {
            self.sources.remove(oldest);
        }
        self.sources.push(Source { anchor, first: time, last: time });
        time
    }

    /// Judges the device and writes its verdicts, if the window has moved or one is urgent.
    pub(super) fn show_if_due(&mut self, config: &Config, out: &mut Batch, store: &mut Store) {
        let period = config.window.0.min(REPEAT * BUCKETS);
        let time = self.device.time;
        let has_moved = bucket(time, period) != bucket(self.judged, period);
        if !std::mem::take(&mut self.is_urgent) && !has_moved {
            return;
        }
        // Sources that have stopped reporting the device are forgotten. The verdicts take the
        // labels of the oldest source that remains.
        self.sources.retain(|source| time.since(source.last) <= LOOKBACK / 2);
        let Some(anchor) = self.sources.first().map(|source| source.anchor) else { return };
        let is_relabelled = self.shown_anchor.replace(anchor) != Some(anchor);

        let verdicts = self.device.judge(config);
        self.judged = time;
        self.emitted = time.max(self.emitted + MILLISECOND);
        let ended =
            self.shown.extract_if(.., |(verdict, _)| is_relabelled || !verdicts.contains(verdict));
        out.extend(ended.map(|(_, series)| Point::stale(series, self.emitted)));
        for verdict in verdicts {
            if self.shown.iter().all(|&(known, _)| known != verdict) {
                let metric = Field::Verdict.row().metric();
                self.shown.push((verdict, store.extend(anchor, metric, verdict.labels())));
            }
        }
        out.extend(self.shown.iter().map(|&(_, series)| Point::sample(series, self.emitted, 1.0)));
    }

    /// Ends every verdict that is shown with a stale marker.
    pub(super) fn end_verdicts(&mut self, out: &mut Batch) {
        if !self.shown.is_empty() {
            self.emitted = self.emitted + MILLISECOND;
            out.extend(self.shown.drain(..).map(|(_, series)| Point::stale(series, self.emitted)));
        }
    }

    /// Calls `keep` with each series that the device uses, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        let anchors = self.sources.iter().map(|source| source.anchor).chain(self.shown_anchor);
        for series in self.shown.iter().map(|&(_, series)| series).chain(anchors) {
            keep(series);
        }
        self.device.holds(keep);
    }
}
