//! What counts once in a group, and how its samples are spread over windows.

use std::time::Duration;

use gpupipe_model::store::SeriesId;
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::accumulator::EarlySeries;
use super::cards::CardMetric;
use super::input::{Input, Reading};
use super::interval::longest_step;
use super::leader::choose_leader;
use super::mean::RunningMean;
use super::outcome::Outcome;
use super::sample::Sample;
use super::target::Target;

/// The most samples that one input holds. Past this, the oldest has its turn in spite of any gap.
const MAX_HELD: usize = 4096;
/// The position of the input whose samples count.
const LEADER: usize = 0;

/// A series in one group, or all series that report one metric of one card there.
///
/// Only the leader's samples count. A standby takes its place when the leader ends or misses a sample.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Member {
    pub group: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub card: Option<CardMetric>,
    pub leader: Input,
    #[allow(clippy::box_collection, reason = "few members have any, and a box is smaller")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standbys: Option<Box<Vec<Input>>>,
    /// The time of the first sample; 0 before it.
    pub first_time: Timestamp,
    /// The time of the newest sample or marker of any input that has had its turn, and the newest
    /// value that has counted. The value is NaN once the member has ended.
    pub last: Sample,
    #[serde(default, skip_serializing_if = "RunningMean::is_unused")]
    pub mean: RunningMean,
    /// Whether the member ends and returns in normal operation, as a verdict does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_intermittent: bool,
    /// Whether the member has stopped because its target or card is down.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_failed: bool,
}

/// What became of a point that is neither late nor repeated.
#[inline]
fn accepted(point: &Point<'_>, sample: Sample) -> Outcome {
    if sample.has_value() || point.is_stale() { Outcome::Aggregated } else { Outcome::NotFinite }
}

impl Member {
    pub(super) fn new(group: u32, leader: Input) -> Self {
        Self {
            group,
            card: None,
            leader,
            standbys: None,
            first_time: Timestamp(0),
            last: Sample { time: Timestamp(0), value: f64::NAN },
            mean: RunningMean::default(),
            is_intermittent: false,
            has_failed: false,
        }
    }

    /// The leader, and then the standbys.
    #[inline]
    pub(super) fn inputs(&self) -> impl Iterator<Item = &Input> {
        let standbys = self.standbys.as_deref().map_or(&[][..], Vec::as_slice);
        std::iter::once(&self.leader).chain(standbys)
    }

    pub(super) fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Input> {
        let standbys = self.standbys.as_deref_mut().map_or(&mut [][..], Vec::as_mut_slice);
        std::iter::once(&mut self.leader).chain(standbys)
    }

    /// The position among [`inputs`](Self::inputs) of a series that feeds the member.
    #[inline]
    pub(super) fn position_of(&self, series: SeriesId) -> usize {
        if self.standbys.is_none() {
            return LEADER;
        }
        self.inputs().position(|input| input.series == Some(series)).unwrap_or(LEADER)
    }

    #[inline]
    pub(super) fn input_mut(&mut self, position: usize) -> &mut Input {
        match &mut self.standbys {
            Some(standbys) if position != LEADER => &mut standbys[position - 1],
            _ => &mut self.leader,
        }
    }

    /// The input of a series that feeds the member.
    #[inline]
    pub(super) fn input_of(&mut self, series: SeriesId) -> &mut Input {
        self.input_mut(self.position_of(series))
    }

    /// Ends the member after its last sample.
    pub(super) fn end(&mut self) {
        self.last.value = f64::NAN;
        for input in self.inputs_mut() {
            input.is_live = false;
        }
    }

    pub(super) fn held_samples(&self) -> usize {
        self.inputs().map(|input| input.held.len()).sum()
    }

    pub(super) fn histogram_bytes(&self) -> usize {
        self.inputs().map(Input::histogram_bytes).sum()
    }

    /// Counts a point that directly follows the last of the only input, as nearly all points do.
    /// `None` for any other point, which is for [`add_point`](Self::add_point).
    #[inline]
    pub(super) fn add_next_point(
        &mut self,
        point: &Point<'_>,
        target: &mut Target<'_>,
    ) -> Option<Outcome> {
        let input = &mut self.leader;
        let is_next = self.standbys.is_none()
            && input.is_live
            && input.held.is_empty()
            && point.time > input.last_time.max(target.group.closed_until)
            && input.is_next(point.time)
            && !input.is_delta();
        if !is_next {
            return None;
        }
        let sample = Sample::of(point, input.counter.is_some());
        let reading = input.read(point, sample, target.started_at);
        let outcome = accepted(point, reading.sample);
        self.apply(LEADER, reading, false, target);
        Some(outcome)
    }

    /// Counts or holds any point of the input at `position`.
    pub(super) fn add_point(
        &mut self,
        position: usize,
        point: &Point<'_>,
        target: &mut Target<'_>,
    ) -> Outcome {
        let is_late = point.time <= target.group.closed_until;
        let input = self.input_mut(position);
        let sample = Sample::of(point, input.counter.is_some());
        if input.is_delta() {
            return self.add_delta(point, sample, target);
        }
        if point.time == input.last_time && !point.is_stale() {
            return Outcome::Repeated;
        }
        if point.time < input.last_time {
            if is_late {
                return Outcome::Late;
            }
            if position == LEADER && sample.has_value() {
                self.add_old_sample(sample, target);
            }
            return Outcome::OutOfOrder;
        }
        if is_late {
            input.was_late = true;
            let reading = input.read(point, sample, target.started_at);
            self.apply_any(position, reading, target);
            return Outcome::Late;
        }
        if !input.hold(sample) {
            return Outcome::Repeated;
        }
        input.hold_details(point);
        accepted(point, sample)
    }

    /// Counts a delta, which needs no earlier point and so is never held.
    fn add_delta(&mut self, point: &Point<'_>, sample: Sample, target: &mut Target<'_>) -> Outcome {
        let reading = self.leader.read(point, sample, target.started_at);
        let is_repeat = reading.sample.has_value() && reading.increase.is_none();
        let outcome = if is_repeat { Outcome::Repeated } else { accepted(point, reading.sample) };
        if !is_repeat && point.time >= self.last.time {
            self.apply_any(LEADER, reading, target);
        } else if let Some(increase) = &reading.increase {
            target.group.add_increase(target.open_window_end(point.time), increase);
        }
        if point.time <= target.group.closed_until { Outcome::Late } else { outcome }
    }

    /// Counts a sample whose turn has passed. It may be a repeat, which would skew the mean, so it
    /// counts only for the minimum and the maximum.
    fn add_old_sample(&self, sample: Sample, target: &mut Target<'_>) {
        let window_end = target.open_window_end(sample.time);
        let accumulator = target.group.accumulator(window_end);
        accumulator.update_min_max(sample.value);
        if sample.time < self.first_time {
            accumulator.missing_seconds +=
                self.leader.interval.usual().unwrap_or_default().as_secs_f64();
        }
    }

    /// Counts the held samples that need wait no longer. Returns true if one had its turn early,
    /// because too many are held or `is_memory_full`.
    ///
    /// With standbys, samples wait for their window to close, when all senders' can be compared.
    pub(super) fn release(
        &mut self,
        is_memory_full: bool,
        now: Timestamp,
        target: &mut Target<'_>,
    ) -> bool {
        let is_forced = is_memory_full || self.inputs().any(|input| input.held.len() > MAX_HELD);
        if is_forced {
            self.inputs_mut().for_each(|input| input.learn_interval(None));
            self.release_oldest(Timestamp(u64::MAX), target);
        }
        if self.standbys.is_none() {
            self.leader.learn_interval_if_timely(now);
            while self.leader.can_release() && self.release_oldest(Timestamp(u64::MAX), target) {}
            self.free_empty_buffer();
        }
        is_forced
    }

    /// Counts all held samples up to `until`, whatever gaps they leave.
    pub(super) fn release_until(&mut self, until: Timestamp, target: &mut Target<'_>) {
        self.inputs_mut().for_each(|input| input.learn_interval(None));
        while self.release_oldest(until, target) {}
        self.free_empty_buffer();
    }

    fn free_empty_buffer(&mut self) {
        if self.standbys.is_none() && self.leader.held.is_empty() {
            self.leader.held.shrink_to_fit();
        }
    }

    /// The oldest held sample of any input, and that input's position.
    pub(super) fn oldest_held(&self) -> Option<(usize, Sample)> {
        let heads = self.inputs().enumerate();
        let heads = heads.filter_map(|(position, input)| Some((position, *input.held.first()?)));
        heads.min_by_key(|(_, sample)| sample.order())
    }

    /// Counts the oldest held sample, and returns false if there is none up to `until`.
    fn release_oldest(&mut self, until: Timestamp, target: &mut Target<'_>) -> bool {
        if let Some((position, sample)) = self.oldest_held()
            && sample.time <= until
            && let Some(series) = target.group.outputs.first().map(|output| output.series)
            && let Some(reading) = self.input_mut(position).read_oldest(series, target.started_at)
        {
            self.apply_any(position, reading, target);
            return true;
        }
        false
    }

    /// The live input whose next sample is due last, and its interval.
    pub(super) fn last_due(&self, fallback: Duration) -> Option<(&Input, Duration)> {
        let live = self.inputs().filter(|input| input.is_live);
        live.map(|input| (input, input.interval.usual().unwrap_or(fallback)))
            .max_by_key(|(input, interval)| input.last_time + *interval)
    }

    /// Counts a reading that may follow a gap, and records what the gap has left missing.
    fn apply_any(&mut self, position: usize, reading: Reading, target: &mut Target<'_>) {
        let Sample { time, .. } = reading.sample;
        let mut ended_early = false;
        if !self.last.has_value() {
            let was_seen = self.input_mut(position).last_time.0 > 0;
            if was_seen && reading.sample.has_value() && self.is_missing_until(time) {
                target.add_missing(self.last.time, time);
            }
        } else if let Some((input, interval)) = self.last_due(LOOKBACK)
            && time > input.last_time + longest_step(interval)
        {
            if !reading.sample.has_value() {
                // The marker is later than the next sample would have been.
                self.extend_live_time(input.last_time + interval, target);
                ended_early = true;
            } else if input.is_regular() {
                target.add_missing(input.last_time, time - interval);
            }
        }
        self.apply(position, reading, ended_early, target);
    }

    /// Whether a member that has ended and returns at `time` should have been there all along.
    pub(super) fn is_missing_until(&self, time: Timestamp) -> bool {
        self.has_failed || !self.is_intermittent && time.since(self.last.time) <= LOOKBACK
    }

    /// Counts a reading of the input at `position`. The member was live up to it, unless it had ended
    /// or `ended_early`.
    #[inline]
    fn apply(
        &mut self,
        position: usize,
        mut reading: Reading,
        ended_early: bool,
        target: &mut Target<'_>,
    ) {
        let sample = reading.sample;
        let is_newest = sample.time >= self.last.time;
        if is_newest {
            if self.last.has_value() && !ended_early {
                self.extend_live_time(sample.time, target);
            }
            self.last.time = sample.time;
        }
        let (has_ended, newest_time) = (!self.last.has_value(), self.last.time);
        let input = self.input_mut(position);
        let previous_time = input.last_time;
        input.advance(sample);
        // The marker of a card's old series may have its turn before the new series has arrived.
        let outlasts_marker = position != LEADER && has_ended && input.is_next(newest_time);
        if previous_time == self.first_time || self.first_time.0 == 0 {
            self.record_for_warm_up(sample, target);
        }
        if let Some(standbys) = &mut self.standbys
            && !choose_leader(
                &mut self.leader,
                standbys,
                position,
                is_newest || outlasts_marker,
                &mut reading,
            )
        {
            return;
        }
        self.last.value = sample.value;
        if !sample.has_value() {
            return;
        }
        self.has_failed = false;
        let is_in_mean = sample.time <= self.mean.window_end && is_newest;
        let window_end =
            if is_in_mean { self.mean.window_end } else { target.open_window_end(sample.time) };
        if let Some(increase) = &reading.increase {
            target.group.add_increase(window_end, increase);
        }
        if sample.time > target.group.closed_until && window_end >= self.mean.window_end {
            self.enter_window(window_end, target);
            target.group.accumulator(window_end).add_sample(sample, !self.mean.is_counted());
            self.mean.add(sample.value);
        }
    }

    /// Reports the member's first sample, or the point after it, to the group's warm-up.
    #[cold]
    fn record_for_warm_up(&mut self, sample: Sample, target: &mut Target<'_>) {
        if self.first_time.0 > 0 {
            target.group.warm_up.record(sample.time, false);
        } else if sample.has_value() {
            self.first_time = sample.time;
            target.group.warm_up.record(sample.time, true);
        }
    }

    /// Moves the running mean on to the window that ends at `window_end`.
    #[inline]
    fn enter_window(&mut self, window_end: Timestamp, target: &mut Target<'_>) {
        if self.mean.window_end != window_end {
            self.flush_mean(target);
            self.mean = RunningMean { window_end, base: self.last.value, ..RunningMean::default() };
        }
    }

    /// Adds the finished mean to the group's accumulator, and resets the mean.
    pub(super) fn flush_mean(&mut self, target: &mut Target<'_>) {
        let finished = std::mem::take(&mut self.mean);
        if finished.is_unused() {
            return;
        }
        let (mean, first_time) = (finished.value(), self.first_time);
        let group = &mut *target.group;
        let is_early = first_time > group.closed_until
            && group.warm_up.includes(first_time)
            && target.windows.containing(first_time).end == finished.window_end;
        let is_ranked = group.has_percentiles && finished.is_counted();
        let accumulator = group.accumulator(finished.window_end);
        accumulator.add_mean(mean, finished.live_nanos);
        if is_early {
            accumulator.add_early_series(EarlySeries { first_time, mean });
        }
        if is_ranked {
            accumulator.means.push(mean);
        }
    }

    /// Counts the member as live in the open windows from its last sample until `until`, for five
    /// minutes at most.
    ///
    /// The last value is carried into each window that it outlasts. With 10 s windows, samples at 5 s
    /// and 35 s carry the first value into the windows that end at 20 s and 30 s.
    #[inline]
    pub(super) fn extend_live_time(&mut self, until: Timestamp, target: &mut Target<'_>) {
        let live_until = until.min(self.last.time + LOOKBACK);
        let mut from = self.last.time.max(target.group.closed_until);
        while from < live_until {
            if from >= self.mean.window_end {
                self.enter_window(target.windows.after(from).end, target);
            }
            let window_end = self.mean.window_end;
            let to = live_until.min(window_end);
            self.mean.live_nanos += to.0 - from.0;
            target.group.accumulator(window_end).add_live_span(from, to);
            if to == window_end && window_end < until {
                self.carry(window_end, target);
            }
            from = to;
        }
    }

    /// Counts the member in a window with its last value, unless it has a sample there.
    pub(super) fn carry(&mut self, window_end: Timestamp, target: &mut Target<'_>) {
        self.enter_window(window_end, target);
        if !self.mean.is_counted() {
            self.mean.is_carried = true;
            target.group.accumulator(window_end).add_carried(self.last);
        }
    }
}
