//! One input series, and how its samples are spread over windows.

use std::time::Duration;

use gpupipe_pipeline::model::{Point, Timestamp};
use gpupipe_pipeline::store::SeriesId;
use smallvec::SmallVec;

use super::Fate;
use super::cell::Cell;
use super::group::Groups;

/// How long a value holds with no further sample: PromQL's default.
const LOOKBACK: Duration = Duration::from_secs(300);
/// Keeps a sum of samples from overflowing. As a power of two it rounds nothing.
const SCALE: f64 = 1.0 / (1u64 << 34) as f64;

/// Windows are (start, end], aligned to the epoch.
pub(super) struct Windows {
    nanos: u64,
    /// The end of the last window that has closed.
    closed: Timestamp,
}

impl Windows {
    pub(super) fn new(length: Duration) -> Self {
        Self { nanos: length.as_nanos() as u64, closed: Timestamp(0) }
    }

    pub(super) fn closed(&self) -> Timestamp {
        self.closed
    }

    pub(super) fn oldest_end(&self) -> Timestamp {
        Timestamp(self.closed.0.saturating_add(self.nanos))
    }

    /// The start of the window that ends at `end`.
    #[inline]
    pub(super) fn start(&self, end: Timestamp) -> Timestamp {
        Timestamp(end.0.saturating_sub(self.nanos))
    }

    /// Closes the oldest window, and returns its end.
    pub(super) fn advance(&mut self) -> Timestamp {
        self.closed = self.oldest_end();
        self.closed
    }

    /// Closes every window that ends by `time`.
    pub(super) fn skip_to(&mut self, time: Timestamp) {
        self.closed = self.closed.max(Timestamp(time.0 - time.0 % self.nanos));
    }

    /// The end of the open window that holds `time`.
    #[inline]
    fn end_of(&self, time: Timestamp) -> Timestamp {
        let oldest = self.oldest_end();
        if time <= oldest { oldest } else { Timestamp(time.0.div_ceil(self.nanos) * self.nanos) }
    }
}

/// A member's part in one window, kept until its mean there is known.
#[derive(Clone, Copy, Default)]
struct Tally {
    /// The window's end; 0 for none.
    end: Timestamp,
    /// Its first sample, or until then the value carried in.
    base: f64,
    /// The samples' scaled differences from `base`, so that a steady value is its own mean.
    excess: f64,
    samples: u32,
    live_nanos: u64,
}

pub(super) struct Member {
    pub series: SeriesId,
    groups: SmallVec<[u32; 4]>,
    /// Of its newest sample or marker; 0 before the first.
    pub time: Timestamp,
    /// Of its first point, until the first tally is settled; then 0.
    born: Timestamp,
    /// NaN once it has ended, or while it has no finite reading.
    value: f64,
    /// Milliseconds between its last two samples; 0 if unknown.
    interval: u32,
    tally: Tally,
}

impl Member {
    pub(super) fn new(series: SeriesId, groups: SmallVec<[u32; 4]>) -> Self {
        let (time, born, interval, tally) = Default::default();
        Self { series, groups, time, born, value: f64::NAN, interval, tally }
    }

    #[inline]
    fn is_live(&self) -> bool {
        !self.value.is_nan()
    }

    #[inline]
    fn each_cell(&self, end: Timestamp, groups: &mut Groups, change: impl Fn(&mut Cell)) {
        self.groups.iter().for_each(|&group| change(groups.cell(group, end)));
    }

    #[inline]
    pub(super) fn sample(
        &mut self,
        point: &Point<'_>,
        windows: &Windows,
        groups: &mut Groups,
    ) -> Fate {
        let (time, value) = (point.time, point.number().filter(|value| value.is_finite()));
        let open = time > windows.closed;
        let end = windows.end_of(time);
        if time == self.time && !point.is_stale() {
            return Fate::Repeated;
        } else if time < self.time {
            // It may be a repeat, so it is left out of the mean. It can still be an extreme.
            if let Some(value) = value.filter(|_| open) {
                self.each_cell(end, groups, |cell| cell.note_extreme(value));
            }
            return if open { Fate::OutOfOrder } else { Fate::Late };
        }

        if self.interval == 0 {
            self.note_early_point(time, groups);
        }
        if self.is_live() {
            self.hold(time, false, windows, groups);
            self.interval = time.since(self.time).min(LOOKBACK).as_millis() as u32;
        }
        (self.time, self.value) = (time, value.unwrap_or(f64::NAN));
        match value {
            _ if !open => Fate::Late,
            Some(value) => {
                let tally = self.tally(end, windows, groups);
                let first = tally.samples == 0;
                tally.base = if first { value } else { tally.base };
                tally.excess += value * SCALE - tally.base * SCALE;
                tally.samples = tally.samples.saturating_add(1);
                self.each_cell(end, groups, |cell| cell.add_sample(value, first, time == end));
                Fate::Aggregated
            }
            None if point.is_stale() => Fate::Aggregated,
            None => Fate::NotFinite,
        }
    }

    #[cold]
    fn note_early_point(&mut self, time: Timestamp, groups: &mut Groups) {
        let first = self.time.0 == 0;
        self.born = if first { time } else { self.born };
        self.groups.iter().for_each(|&group| groups.first_round(group).note(time, first));
    }

    /// Its tally for the window that ends at `end`, which is no earlier than the last one's.
    #[inline]
    fn tally(&mut self, end: Timestamp, windows: &Windows, groups: &mut Groups) -> &mut Tally {
        if self.tally.end != end {
            self.settle(windows, groups);
            self.tally = Tally { end, base: self.value, ..Tally::default() };
        }
        &mut self.tally
    }

    /// Hands the tally to its groups.
    fn settle(&mut self, windows: &Windows, groups: &mut Groups) {
        let Tally { end, base, excess, samples, live_nanos } = std::mem::take(&mut self.tally);
        if end.0 == 0 {
            return;
        }
        let mean = (base * SCALE + excess / f64::from(samples.max(1))) / SCALE;
        let born = Some(std::mem::take(&mut self.born)).filter(|&born| born > windows.start(end));
        for &group in &self.groups {
            let born = born.filter(|&born| groups.first_round(group).includes(born));
            groups.cell(group, end).add_mean(mean, live_nanos, born);
        }
    }

    /// Counts it as live in the open windows, from its last sample until `until`. It also counts in
    /// a window in which it has no sample, if it holds to that window's end.
    #[inline]
    fn hold(&mut self, until: Timestamp, closing: bool, windows: &Windows, groups: &mut Groups) {
        let last = until.min(self.time + LOOKBACK);
        let mut from = self.time.max(windows.closed);
        while from < last {
            let end = windows.end_of(Timestamp(from.0 + 1));
            let to = last.min(end);
            let unsampled = self.time <= windows.start(end);
            let carried = unsampled && if closing { to == until } else { to == end && end < until };
            self.tally(end, windows, groups).live_nanos += to.0 - from.0;
            self.each_cell(end, groups, |cell| {
                cell.add_life(from, to, carried.then_some(self.value))
            });
            from = to;
        }
    }

    /// Completes its part in the oldest window, which is cut off at `until`. False if it is over,
    /// and has left its groups.
    ///
    /// With no sample in the window it takes part only while its next is not overdue. So a window
    /// shorter than the interval is still whole, and a silent node is left out, not made up.
    pub(super) fn close(
        &mut self,
        until: Timestamp,
        windows: &Windows,
        groups: &mut Groups,
    ) -> bool {
        let due = self.time + Duration::from_millis(u64::from(self.interval) * 3 / 2);
        if self.is_live() && (self.time > windows.closed || due >= until) {
            self.hold(until, true, windows, groups);
        }
        if self.tally.end <= windows.oldest_end() {
            self.settle(windows, groups);
        }
        let over = if self.is_live() { self.time + LOOKBACK } else { self.time } <= until;
        if over {
            self.groups.iter().for_each(|&group| groups.leave(group));
        }
        !over
    }
}
