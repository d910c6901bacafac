//! Converts the scrapes that arrive after a newer scrape of their card.
//!
//! Each is converted on a copy of the card that has had no other scrape, so the card's own holders
//! and outputs do not change. The [`Gap`] that the scrape falls into says which derived series end
//! with it, and what the XID counts were.

use std::time::Duration;

use gpupipe_gpu::xid;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Point, Timestamp};

use super::card::Card;
use super::card_line::{CardLine, Sample};
use super::clock::Now;
use super::history::Gap;
use super::holder::{Holder, Partition};
use super::jumps::CLOCK_TOLERANCE;
use super::late_scrape::LateScrape;
use super::line;
use super::presence::Presence;
use super::xids::Xids;

/// How long a late scrape is kept after its last line. Each of vmagent's queues waits for up to a
/// minute between attempts.
pub(super) const LATE_RETENTION: Duration = Duration::from_secs(75);

/// The most late scrapes that one card keeps after a batch. Past that the oldest is finished.
pub(super) const MAX_LATE_SCRAPES: usize = 256;

impl Card {
    /// Moves on to the scrape at `time`, and records what may still arrive from before it. The
    /// current scrape must have been closed. `may_be_split` says that senders split scrapes.
    pub(super) fn begin_scrape(&mut self, time: Timestamp, may_be_split: bool, now: Now) {
        let previous = self.scrape.time;
        let is_complete = self.scrape.is_whole || self.scrape.is_complete();
        if !is_complete && (may_be_split || self.scrape.lacks_lines()) {
            let outputs = self.outputs.iter().filter(|output| output.emitted_time == previous);
            let emitted = outputs.map(|output| output.series).collect();
            let late = LateScrape {
                emitted,
                arrived: now.served,
                was_newest: true,
                has_derived: true,
                ..Default::default()
            };
            self.late_scrapes.insert(previous, late);
        }
        if self.history.has_room_between(previous, time) {
            let counts = self.xids.counters.iter().map(|(&code, counter)| (code, counter.count()));
            self.history.add_gap(Gap {
                start: previous,
                end: time,
                series_at_start: self.live_derived_series(),
                series_at_end: None,
                xids_at_start: counts.filter(|&(_, count)| count > 0.0).collect(),
                is_clock_jump: time.since(now.wall) > self.scrape.ahead + CLOCK_TOLERANCE,
            });
        }
        self.history.add_step(previous, time);
        self.jumped_to = None;
        self.scrape.begin_next(time, now.wall);
    }

    /// Records the derived series of a scrape that has just closed, if the scrape ends a gap.
    pub(super) fn record_end_of_gap(&mut self) {
        if self.history.gap_before(self.scrape.time).is_some() {
            let live = self.live_derived_series();
            if let Some(gap) = self.history.gap_before(self.scrape.time) {
                gap.series_at_end = Some(union(live, &gap.series_at_start));
            }
        }
    }

    /// The derived series that have a value, other than the XID counters.
    fn live_derived_series(&self) -> Vec<SeriesId> {
        let live = self.derived.live.iter().map(|&(series, _)| series);
        live.filter(|&series| !self.xids.has_series(series)).collect()
    }

    /// The number of samples in the card's backlog and late scrapes.
    pub(super) fn waiting_samples(&self) -> usize {
        let late = self.late_scrapes.values().map(|late| late.samples.len());
        self.backlog.sample_count() + late.sum::<usize>()
    }

    /// Whether a late scrape has as many lines as the card has now, and no other holders.
    pub(super) fn matches_newest_scrape(&self, lines: &[(CardLine, Sample)]) -> bool {
        let is_live = |holder: u16| self.holders[usize::from(holder)].presence.is_live;
        lines.len() == self.scrape.expected_lines()
            && lines
                .iter()
                .all(|(line, sample)| sample.value.is_some() && line.holder.is_none_or(is_live))
    }

    /// Emits the readings of a late scrape that have not been emitted yet. Returns the copy of the
    /// card that has had the scrape.
    pub(super) fn emit_late_readings(
        &self,
        time: Timestamp,
        late: &mut LateScrape,
        lines: &[(CardLine, Sample)],
        out: &mut Batch,
        store: &Store,
    ) -> Self {
        let mut copy = self.copy_for(time, lines.len() < self.scrape.expected_lines());
        let mut points = Batch::default();
        for (line, sample) in lines {
            if line.has_new_details && sample.value.is_some() {
                copy.derived.add_details(&line::details(store.view(line.series), self.vendor));
            }
            copy.add_sample(line, *sample, &mut points);
        }
        copy.close_scrape(false, &mut points);
        out.extend(points.iter().filter(|point| late.emitted.insert(point.series)));
        copy
    }

    /// A copy of the card that has had no line, and has begun a scrape at `time`.
    fn copy_for(&self, time: Timestamp, is_partial: bool) -> Self {
        let mut copy = Self::new(self.up_series, self.vendor, self.variants_key, self.updated);
        let outputs = self.outputs.iter();
        copy.outputs =
            outputs.map(|output| output.for_late_scrape(self.vendor, is_partial)).collect();
        for holder in &self.holders {
            let new = Holder::new(holder.owner.clone(), holder.partition);
            copy.holders.push(Holder { series: holder.series, ..new });
        }
        for Partition { instance, .. } in &self.partitions {
            copy.partitions
                .push(Partition { instance: instance.clone(), presence: Presence::default() });
        }
        copy.xids = Xids::default();
        copy.silent_scrapes = self.silent_scrapes;
        copy.derived.details = self.derived.details.clone();
        copy.derived.info_series = self.derived.info_series;
        copy.derived.has_had_readings = self.derived.has_had_readings;
        copy.scrape.begin_next(time, time);
        copy
    }

    /// Emits the derived series of the late scrape that `copy` has had.
    pub(super) fn emit_late_derived(
        &mut self,
        mut copy: Self,
        is_native: bool,
        out: &mut Batch,
        store: &mut Store,
    ) {
        let time = copy.scrape.time;
        let shown_xids = std::mem::take(&mut copy.xids);
        copy.emit_derived(is_native, out, store);
        let Some(gap) = self.history.take_gap_at(time) else { return };
        if copy.scrape.has_lines() {
            self.emit_late_xids(time, &shown_xids, &gap, out);
        }

        // A series ends only between scrapes with none missing, and never if it is live now.
        let live = self.live_derived_series();
        let mut end = |before: &[SeriesId], after: &[SeriesId], time| {
            let ended = before.iter().filter(|old| !after.contains(old) && !live.contains(old));
            out.extend(ended.map(|&series| Point::stale(series, time)));
        };
        let series = copy.live_derived_series();
        if self.history.has_room_between(gap.start, time) {
            self.history.add_gap(Gap {
                end: time,
                series_at_end: Some(series.clone()),
                ..gap.clone()
            });
        } else {
            end(&gap.series_at_start, &series, time);
        }
        if self.history.has_room_between(time, gap.end) {
            self.history.add_gap(Gap { start: time, series_at_start: series, ..gap });
        } else if let Some(series_at_end) = &gap.series_at_end {
            end(&series, series_at_end, gap.end);
        }
    }

    /// Emits the XID counts that are known for a late scrape. An XID that the scrape has `shown` is
    /// dated by the newer scrape that counts it, so until then its count is not known.
    fn emit_late_xids(&mut self, time: Timestamp, shown: &Xids, gap: &Gap, out: &mut Batch) {
        for (&code, counter) in &self.xids.counters {
            let at_start = gap.xids_at_start.iter().find(|&&(known, _)| known == code);
            let count = at_start.map_or(0.0, |&(_, count)| count);
            let existed = count > 0.0 || xid::CRITICAL.contains(&code.into());
            let is_known = shown.count(code) == 0.0 || counter.count() == count;
            if let Some(series) = counter.series
                && existed
                && is_known
            {
                out.push(Point::sample(series, time, count));
            }
        }
        // A code from before the card's first scrape may be weeks old.
        if gap.start > Timestamp(0) {
            for &code in shown.counters.keys().filter(|&&code| shown.count(code) > 0.0) {
                if let Some(counter) = self.xids.counter(code) {
                    counter.is_in_late_scrape = true;
                }
            }
        }
    }
}

/// The series of `first`, and then those of `second` that it lacks.
fn union(mut first: Vec<SeriesId>, second: &[SeriesId]) -> Vec<SeriesId> {
    for series in second {
        if !first.contains(series) {
            first.push(*series);
        }
    }
    first
}
