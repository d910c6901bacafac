//! One input series of the `aggregate` processor, and how its samples are spread over windows.

use std::time::Duration;

use gpupipe_model::counter::{CounterState, NoIncrease};
use gpupipe_model::time::{EXPIRY, LOOKBACK};
use gpupipe_model::{Point, Timestamp};
use smallvec::SmallVec;

use super::accumulator::EarlySeries;
use super::group::Groups;
use super::outcome::Outcome;
use super::windows::Windows;

/// The factor by which samples are scaled down before they are summed, so that the sum cannot
/// overflow. It is a power of two, so it adds no rounding error.
const SCALE: f64 = 1.0 / (1u64 << 34) as f64;
const NO_GROUP: u32 = u32::MAX;

/// The indexes of the groups that one series belongs to.
pub(super) type GroupList = SmallVec<[u32; 4]>;

/// One series' mean and live time so far, in the window that the series has reached.
#[derive(Clone, Copy, Default)]
pub(super) struct RunningMean {
    /// The end of the window, or 0 if the series is in no window.
    pub window_end: Timestamp,
    /// The series' first sample in the window. Until there is one, its value from before the
    /// window.
    pub base: f64,
    /// The sum of the samples' differences from `base`, times [`SCALE`]. Summing differences makes
    /// the mean of a steady value exactly that value.
    pub scaled_excess: f64,
    pub samples: u32,
    pub live_nanos: u64,
    /// Whether the series counts in the window with an earlier value, having no sample there.
    pub is_carried: bool,
}

impl RunningMean {
    #[inline]
    fn add(&mut self, value: f64) {
        if self.samples == 0 {
            self.base = value;
        }
        self.scaled_excess += value * SCALE - self.base * SCALE;
        self.samples = self.samples.saturating_add(1);
    }

    fn value(&self) -> f64 {
        (self.base * SCALE + self.scaled_excess / f64::from(self.samples.max(1))) / SCALE
    }
}

/// What is needed to turn a series' points into increases, for `total`, `rate` and `histogram`.
pub(super) struct IncreaseTracker {
    pub counter: CounterState,
    pub is_delta: bool,
}

/// The fields that few members need, boxed to keep [`Member`] small.
#[derive(Default)]
struct Extra {
    /// All of the member's groups, if it has more than one.
    groups: GroupList,
    /// Present if any of the member's groups sums increases.
    increases: Option<IncreaseTracker>,
}

/// An input series that is being aggregated. There is a member for every such series, so the size
/// of this struct decides how many series a gateway can take.
pub(super) struct Member {
    /// The member's group if it has exactly one, and otherwise [`NO_GROUP`].
    only_group: u32,
    extra: Option<Box<Extra>>,
    /// The time of the series' newest sample or stale marker; 0 before the first.
    pub last_time: Timestamp,
    /// The time of the series' first point. Reset to 0 once the series' mean for its first window
    /// has been added to its groups.
    pub first_time: Timestamp,
    /// The series' newest value. NaN once the series has ended, or while its value is not finite.
    pub last_value: f64,
    /// The time between the series' last two samples; 0 if unknown.
    pub interval_millis: u32,
    pub mean: RunningMean,
}

impl Default for Member {
    fn default() -> Self {
        Self {
            only_group: NO_GROUP,
            extra: None,
            last_time: Timestamp(0),
            first_time: Timestamp(0),
            last_value: f64::NAN,
            interval_millis: 0,
            mean: RunningMean::default(),
        }
    }
}

impl Member {
    #[inline]
    pub(super) fn groups(&self) -> &[u32] {
        if self.only_group != NO_GROUP {
            return std::slice::from_ref(&self.only_group);
        }
        match &self.extra {
            Some(extra) => &extra.groups,
            None => &[],
        }
    }

    pub(super) fn set_groups(&mut self, groups: GroupList) {
        self.only_group = if let [only] = groups[..] { only } else { NO_GROUP };
        if groups.len() > 1 || self.extra.is_some() {
            self.extra.get_or_insert_default().groups = groups;
        }
    }

    #[inline]
    pub(super) fn increases(&self) -> Option<&IncreaseTracker> {
        self.extra.as_ref()?.increases.as_ref()
    }

    #[inline]
    fn increases_mut(&mut self) -> Option<&mut IncreaseTracker> {
        self.extra.as_mut()?.increases.as_mut()
    }

    pub(super) fn set_increases(&mut self, tracker: IncreaseTracker) {
        self.extra.get_or_insert_default().increases = Some(tracker);
    }

    /// Moves the member into `new_groups`. A member that was restored from a checkpoint may have
    /// been in other groups, under the previous config's rules.
    pub(super) fn join(&mut self, new_groups: GroupList, is_delta: bool, groups: &mut Groups) {
        self.leave_groups(groups);
        let RunningMean { window_end, base, live_nanos, .. } = self.mean;
        let mut needs_increases = false;
        for &index in &new_groups {
            let group = groups.get_mut(index);
            group.members += 1;
            needs_increases |= group.sums_increases();
            if window_end.0 > 0 && !self.groups().contains(&index) {
                // The series is joining this group in the middle of a window. Its mean will be
                // weighted by all the time for which it has been live in the window, so record that
                // the group was live for that time too.
                let to = self.last_time.min(window_end);
                let accumulator = group.accumulator(window_end);
                accumulator.add_live_span(to - Duration::from_nanos(live_nanos), to);
                accumulator.add_carried_value(base);
            }
        }
        if needs_increases && self.increases().is_none() {
            self.set_increases(IncreaseTracker { counter: CounterState::default(), is_delta });
        }
        self.set_groups(new_groups);
    }

    fn leave_groups(&self, groups: &mut Groups) {
        for &index in self.groups() {
            groups.get_mut(index).members -= 1;
        }
    }

    /// The memory that the member needs to remember its last histogram or its recent deltas.
    pub(super) fn heap_bytes(&self) -> usize {
        self.increases().map_or(0, |tracker| tracker.counter.heap_bytes())
    }

    #[inline]
    fn is_live(&self) -> bool {
        !self.last_value.is_nan()
    }

    /// Adds a point of the series to its groups. A counter's first value counts as an increase only
    /// if the counter started after `watched_since`; see [`CounterState::increase`].
    #[inline]
    pub(super) fn add_point(
        &mut self,
        point: &Point<'_>,
        watched_since: Timestamp,
        windows: &Windows,
        groups: &mut Groups,
    ) -> Outcome {
        let mut value = point.number().filter(|value| value.is_finite());
        let Some(tracker) = self.increases_mut() else {
            return self.add_value(point, value, windows, groups);
        };
        let is_delta = tracker.is_delta;
        let increase = if is_delta {
            tracker.counter.delta(point)
        } else {
            tracker.counter.increase(point, watched_since)
        };
        if let Ok(increase) = &increase {
            // The increase of a late point goes to the oldest open window.
            let window_end = windows.end_of(point.time);
            for &index in self.groups() {
                groups.add_increase(index, window_end, increase);
            }
        }
        // The code that tracks when a series is live needs a number for each point, and treats a
        // point without one as the series' end. A histogram has no single number, so it is given a
        // placeholder of 0.
        let is_histogram = point.number().is_none() && !point.is_stale();
        if is_histogram && !matches!(increase, Err(NoIncrease::Unusable)) {
            value = Some(0.0);
        }
        // Deltas may arrive in any order, so an older delta counts unless it is a repeat.
        match self.add_value(point, value, windows, groups) {
            Outcome::OutOfOrder if is_delta && increase.is_ok() => Outcome::Aggregated,
            Outcome::OutOfOrder if is_delta => Outcome::Repeated,
            outcome => outcome,
        }
    }

    /// Counts a point toward the series' live time, its mean, and its groups' minimum and maximum.
    /// `value` is `None` for a stale marker, and for a value that is not finite.
    #[inline]
    fn add_value(
        &mut self,
        point: &Point<'_>,
        value: Option<f64>,
        windows: &Windows,
        groups: &mut Groups,
    ) -> Outcome {
        let time = point.time;
        let is_late = time <= windows.closed_until();
        let window_end = windows.end_of(time);
        if time == self.last_time && !point.is_stale() {
            return Outcome::Repeated;
        }
        if time < self.last_time {
            if is_late {
                return Outcome::Late;
            }
            // An out-of-order sample may be a duplicate, which would skew the mean, so it is left
            // out of that. It still updates the minimum and maximum, which a duplicate cannot
            // change.
            if let Some(value) = value {
                for &index in self.groups() {
                    groups.get_mut(index).accumulator(window_end).update_min_max(value);
                }
            }
            return Outcome::OutOfOrder;
        }

        if self.interval_millis == 0 {
            self.record_for_warm_up(time, groups);
        }
        if self.is_live() {
            self.extend_live_time(time, false, windows, groups);
            self.interval_millis = time.since(self.last_time).min(LOOKBACK).as_millis() as u32;
        }
        self.last_time = time;
        self.last_value = value.unwrap_or(f64::NAN);
        if is_late {
            return Outcome::Late;
        }
        let Some(value) = value else {
            return if point.is_stale() { Outcome::Aggregated } else { Outcome::NotFinite };
        };
        self.enter_window(window_end, windows, groups);
        let is_first = self.mean.samples == 0;
        self.mean.add(value);
        for &index in self.groups() {
            let accumulator = groups.get_mut(index).accumulator(window_end);
            accumulator.add_sample(value, is_first, time == window_end);
        }
        Outcome::Aggregated
    }

    /// Reports a series' first or second point to its groups. The first point in a group starts the
    /// group's warm-up period, and the first time that any series has a second point ends it.
    #[cold]
    fn record_for_warm_up(&mut self, time: Timestamp, groups: &mut Groups) {
        let is_first = self.last_time.0 == 0;
        if is_first {
            self.first_time = time;
        }
        for &index in self.groups() {
            groups.get_mut(index).warm_up.record(time, is_first);
        }
    }

    /// Moves the running mean on to the window that ends at `window_end`, after flushing the mean
    /// of the window before. A member never moves back to an earlier window.
    #[inline]
    fn enter_window(&mut self, window_end: Timestamp, windows: &Windows, groups: &mut Groups) {
        if self.mean.window_end != window_end {
            self.flush_mean(windows, groups);
            self.mean = RunningMean { window_end, base: self.last_value, ..RunningMean::default() };
        }
    }

    /// Adds the finished mean to the accumulators of the member's groups, and resets the mean.
    fn flush_mean(&mut self, windows: &Windows, groups: &mut Groups) {
        let finished = std::mem::take(&mut self.mean);
        if finished.window_end.0 == 0 {
            return;
        }
        let mean = finished.value();
        let counts_in_window = finished.samples > 0 || finished.is_carried;
        let first_time = std::mem::take(&mut self.first_time);
        let started_in_window = first_time > windows.start(finished.window_end);
        for &index in self.groups() {
            let group = groups.get_mut(index);
            let is_early = started_in_window && group.warm_up.includes(first_time);
            let is_ranked = group.has_percentiles && counts_in_window;
            let accumulator = group.accumulator(finished.window_end);
            accumulator.add_mean(mean, finished.live_nanos);
            if is_early {
                accumulator.add_early_series(EarlySeries { first_time, mean });
            }
            if is_ranked {
                accumulator.means.push(mean);
            }
        }
    }

    /// Counts the series as live in the open windows, from its last sample until `until`, for five
    /// minutes at most. `until` is the time of its next point, or if `is_closing`, the time at
    /// which the oldest window is cut off.
    ///
    /// The last value is carried into each window that has no sample of the series, if the series
    /// is live to that window's end. With 10 s windows, samples at 5 s and 35 s carry the first
    /// value into the windows that end at 20 s and 30 s.
    #[inline]
    fn extend_live_time(
        &mut self,
        until: Timestamp,
        is_closing: bool,
        windows: &Windows,
        groups: &mut Groups,
    ) {
        let live_until = until.min(self.last_time + LOOKBACK);
        let mut from = self.last_time.max(windows.closed_until());
        while from < live_until {
            let window_end = windows.end_of(Timestamp(from.0 + 1));
            let to = live_until.min(window_end);
            let has_no_sample = self.last_time <= windows.start(window_end);
            let lasts_to_end =
                if is_closing { to == until } else { to == window_end && window_end < until };
            let is_carried = has_no_sample && lasts_to_end;

            self.enter_window(window_end, windows, groups);
            self.mean.live_nanos += to.0 - from.0;
            self.mean.is_carried |= is_carried;
            for &index in self.groups() {
                let accumulator = groups.get_mut(index).accumulator(window_end);
                accumulator.add_live_span(from, to);
                if is_carried {
                    accumulator.add_carried_value(self.last_value);
                }
            }
            from = to;
        }
    }

    /// Completes the series' part in the oldest window, which is cut off at `until`. Returns false
    /// if the series has ended, in which case the member has left its groups.
    ///
    /// A series with no sample in the window counts only until its next sample is overdue by half
    /// an interval: a series sampled every 30 s counts for 45 s. So a window that is shorter than
    /// the interval still has every series, and no values are made up for a silent node.
    pub(super) fn close_window(
        &mut self,
        until: Timestamp,
        windows: &Windows,
        groups: &mut Groups,
    ) -> bool {
        if self.is_live() {
            let allowed_silence = Duration::from_millis(u64::from(self.interval_millis) * 3 / 2);
            let is_overdue = self.last_time + allowed_silence < until;
            // A sender of deltas sends nothing when it has nothing to add, so a silent delta series
            // is never counted as missing.
            let is_delta = self.increases().is_some_and(|tracker| tracker.is_delta);
            if self.last_time > windows.closed_until() || !is_overdue {
                self.extend_live_time(until, true, windows, groups);
            } else if !is_delta {
                for &index in self.groups() {
                    groups.get_mut(index).missing += 1;
                }
            }
        }
        if self.mean.window_end <= windows.oldest_end() {
            self.flush_mean(windows, groups);
        }
        if self.last_time + LOOKBACK <= until {
            self.last_value = f64::NAN;
        }
        // A counter is remembered after it ends, so that its increase across a gap counts exactly
        // once.
        let retention = if self.increases().is_some() { EXPIRY } else { Duration::ZERO };
        if self.is_live() || self.last_time + retention > until {
            return true;
        }
        self.leave_groups(groups);
        false
    }
}
