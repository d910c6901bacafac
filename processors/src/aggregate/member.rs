//! One input series, and how its samples are spread over windows.

use std::time::Duration;

use gpupipe_model::counter::{CounterState, NoIncrease};
use gpupipe_model::time::{EXPIRY, LOOKBACK};
use gpupipe_model::{Point, Timestamp};
use smallvec::SmallVec;

use super::Fate;
use super::cell::Cell;
use super::group::Groups;
use super::windows::Windows;

/// Keeps a sum of samples from overflowing. As a power of two it rounds nothing.
const SCALE: f64 = 1.0 / (1u64 << 34) as f64;

/// A member's part in one window, kept until its mean there is known.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// The window's end; 0 for none.
    pub end: Timestamp,
    /// Its first sample, or until then the value carried in.
    pub base: f64,
    /// The samples' scaled differences from `base`, so that a steady value is its own mean.
    pub excess: f64,
    pub samples: u32,
    pub live_nanos: u64,
    /// It counts in the window, though it has no sample there.
    pub is_carried: bool,
}

/// What a member has if any of its groups adds up rises.
pub(super) struct Rises {
    pub counter: CounterState,
    pub is_delta: bool,
}

/// What few members have.
#[derive(Default)]
struct Extra {
    /// All of its groups, if it has several.
    groups: SmallVec<[u32; 4]>,
    rises: Option<Rises>,
}

const NO_GROUP: u32 = u32::MAX;

/// There is one for each series, so its size decides how many a gateway can take.
pub(super) struct Member {
    /// Its group, if it has just one.
    group: u32,
    extra: Option<Box<Extra>>,
    /// Of its newest sample or marker; 0 before the first.
    pub time: Timestamp,
    /// Of its first point, until the first tally is settled; then 0.
    pub born: Timestamp,
    /// NaN once it has ended, or while it has no finite reading.
    pub value: f64,
    /// Milliseconds between its last two samples; 0 if unknown.
    pub interval: u32,
    pub tally: Tally,
}

impl Default for Member {
    fn default() -> Self {
        let (extra, time, born, interval, tally) = Default::default();
        Self { group: NO_GROUP, extra, time, born, value: f64::NAN, interval, tally }
    }
}

impl Member {
    #[inline]
    pub(super) fn groups(&self) -> &[u32] {
        match &self.extra {
            _ if self.group != NO_GROUP => std::slice::from_ref(&self.group),
            Some(extra) => &extra.groups,
            None => &[],
        }
    }

    pub(super) fn set_groups(&mut self, groups: SmallVec<[u32; 4]>) {
        self.group = if let [only] = groups[..] { only } else { NO_GROUP };
        if groups.len() > 1 || self.extra.is_some() {
            self.extra.get_or_insert_default().groups = groups;
        }
    }

    #[inline]
    pub(super) fn rises(&self) -> Option<&Rises> {
        self.extra.as_ref()?.rises.as_ref()
    }

    pub(super) fn set_rises(&mut self, rises: Rises) {
        self.extra.get_or_insert_default().rises = Some(rises);
    }

    /// Makes it a member of `new`. One from a checkpoint may have had others, under other rules.
    pub(super) fn regroup(&mut self, new: SmallVec<[u32; 4]>, is_delta: bool, groups: &mut Groups) {
        self.groups().iter().for_each(|&group| groups.leave(group));
        for &group in &new {
            groups.enter(group);
            let Tally { end, base, live_nanos, .. } = self.tally;
            if end.0 > 0 && !self.groups().contains(&group) {
                // It will be handed the whole tally, so it must know of all that time.
                let to = self.time.min(end);
                groups.cell(group, end).add_life(
                    to - Duration::from_nanos(live_nanos),
                    to,
                    Some(base),
                );
            }
        }
        if self.rises().is_none() && new.iter().any(|&group| groups.has_rises(group)) {
            self.set_rises(Rises { counter: CounterState::default(), is_delta });
        }
        self.set_groups(new);
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.rises().map_or(0, |rises| rises.counter.heap_bytes())
    }

    #[inline]
    fn is_live(&self) -> bool {
        !self.value.is_nan()
    }

    #[inline]
    fn each_cell(&self, end: Timestamp, groups: &mut Groups, change: impl Fn(&mut Cell)) {
        self.groups().iter().for_each(|&group| change(groups.cell(group, end)));
    }

    /// `watched` is as for [`CounterState::increase`].
    #[inline]
    pub(super) fn take(
        &mut self,
        point: &Point<'_>,
        watched: Timestamp,
        windows: &Windows,
        groups: &mut Groups,
    ) -> Fate {
        let level = point.number().filter(|value| value.is_finite());
        let Some(Rises { counter, is_delta }) =
            self.extra.as_mut().and_then(|own| own.rises.as_mut())
        else {
            return self.sample(point, level, windows, groups);
        };
        let is_delta = *is_delta;
        let rise = if is_delta { counter.delta(point) } else { counter.increase(point, watched) };
        if let Ok(rise) = &rise {
            // That of a late point goes to the oldest open window.
            let end = windows.end_of(point.time);
            self.groups().iter().for_each(|&group| groups.add_rise(group, end, rise));
        }
        // A histogram has no level, but is live like any other series.
        let is_histogram = point.number().is_none() && !point.is_stale();
        let level =
            level.or((is_histogram && !matches!(rise, Err(NoIncrease::Unusable))).then_some(0.0));
        match self.sample(point, level, windows, groups) {
            Fate::OutOfOrder if is_delta && rise.is_ok() => Fate::Aggregated,
            Fate::OutOfOrder if is_delta => Fate::Repeated,
            fate => fate,
        }
    }

    #[inline]
    fn sample(
        &mut self,
        point: &Point<'_>,
        value: Option<f64>,
        windows: &Windows,
        groups: &mut Groups,
    ) -> Fate {
        let time = point.time;
        let open = time > windows.closed();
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
        self.groups().iter().for_each(|&group| groups.first_round(group).note(time, first));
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
        let Tally { end, base, excess, samples, live_nanos, is_carried } =
            std::mem::take(&mut self.tally);
        if end.0 == 0 {
            return;
        }
        let mean = (base * SCALE + excess / f64::from(samples.max(1))) / SCALE;
        let born = Some(std::mem::take(&mut self.born)).filter(|&born| born > windows.start(end));
        for &group in self.groups() {
            let born = born.filter(|&born| groups.first_round(group).includes(born));
            let is_ranked = groups.has_percentiles(group) && (samples > 0 || is_carried);
            let cell = groups.cell(group, end);
            cell.add_mean(mean, live_nanos, born);
            cell.means.extend(is_ranked.then_some(mean));
        }
    }

    /// Counts it as live in the open windows, from its last sample until `until`. It also counts in
    /// a window in which it has no sample, if it holds to that window's end.
    #[inline]
    fn hold(&mut self, until: Timestamp, closing: bool, windows: &Windows, groups: &mut Groups) {
        let last = until.min(self.time + LOOKBACK);
        let mut from = self.time.max(windows.closed());
        while from < last {
            let end = windows.end_of(Timestamp(from.0 + 1));
            let to = last.min(end);
            let unsampled = self.time <= windows.start(end);
            let carried = unsampled && if closing { to == until } else { to == end && end < until };
            let tally = self.tally(end, windows, groups);
            tally.live_nanos += to.0 - from.0;
            tally.is_carried |= carried;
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
        // A sender of deltas is silent when there is nothing to add.
        let is_expected = self.rises().is_none_or(|rises| !rises.is_delta);
        if self.is_live() && (self.time > windows.closed() || due >= until) {
            self.hold(until, true, windows, groups);
        } else if self.is_live() && is_expected {
            self.groups().iter().for_each(|&group| groups.miss(group));
        }
        if self.tally.end <= windows.oldest_end() {
            self.settle(windows, groups);
        }
        if self.time + LOOKBACK <= until {
            self.value = f64::NAN;
        }
        // A counter is remembered, so that its rise across a gap counts, and counts once.
        let memory = if self.rises().is_some() { EXPIRY } else { Duration::ZERO };
        let over = !self.is_live() && self.time + memory <= until;
        if over {
            self.groups().iter().for_each(|&group| groups.leave(group));
        }
        !over
    }
}
