//! One fold, which is an output series that combines series with no slot, and the points it sends.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::counter::Increase;
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Metric, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::copies::{NO_READING, Reading};
use super::timeline::{Grid, Step, Timeline};
use crate::value_type::{MergeMethod, ValueType};

/// How a fold computes its value from its members, the input series that it combines.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(super) enum FoldKind {
    /// The fold combines its members' last values by a [`MergeMethod`], such as their sum or maximum.
    Gauge,
    /// The fold is a counter or a histogram that starts at 0, and adds up its members' increases.
    Cumulative,
    /// Each of the fold's points is the sum of its members' deltas since the point before.
    Delta,
}

impl FoldKind {
    pub(super) fn of(metric: &Metric) -> Self {
        if !ValueType::of(metric).sums_increases() {
            Self::Gauge
        } else if metric.kind.is_delta() {
            Self::Delta
        } else {
            Self::Cumulative
        }
    }
}

/// An output series that combines input series with no slot.
#[derive(Deserialize, Serialize)]
pub(super) struct Fold {
    pub series: SeriesId,
    /// The hash of the fold's name and labels, from [`super::shed::FoldLabels::key`].
    pub key: u64,
    pub tenant: u32,
    /// The index of the [`FoldSet`](super::folds::FoldSet) for the fold's tenant and metric.
    pub set: u32,
    /// The number of series that Prometheus stores for the fold.
    pub cost: u32,
    /// An estimate of the memory of the fold and its series.
    pub bytes: usize,
    pub kind: FoldKind,
    /// The method of the rule in `folds` that makes the fold a gauge, whatever its metric's type.
    pub configured_method: Option<MergeMethod>,
    /// The configured method, or else the one that suits the metric's name.
    #[serde(skip, default = "sum")]
    pub method: MergeMethod,
    /// The value of the fold's last step. A histogram has the buckets of the fold's first member.
    pub total: Increase,
    pub timeline: Timeline,
    /// The start time of a cumulative fold's points; 0 until the fold has sent a point.
    pub start: Timestamp,
    /// The timestamp of the newest point of any member.
    pub newest: Timestamp,
    /// The timestamp of the last point or stale marker of the fold's series.
    pub sent_at: Timestamp,
    /// Whether the fold has sent a point, and no stale marker since.
    pub is_emitting: bool,
    /// The index of the fold with fewer labels that has taken over this fold's members, if any.
    pub merged_into: Option<u32>,
    pub members: u64,
    pub member_bytes: usize,
    /// The latest time between two samples of any member, which a new member is expected to have too.
    pub member_interval: Option<Duration>,
    /// How far each reading of a card has been counted, by [key](super::copies::reading_key).
    pub readings: HashMap<u64, Reading>,
    /// While steps are being closed, the time of the last step that is complete.
    #[serde(skip)]
    pub complete_until: Timestamp,
}

fn sum() -> MergeMethod {
    MergeMethod::Sum
}

impl Fold {
    /// Counts a member as live, with `value`, in the steps from `from` on that are before `until`.
    #[inline]
    pub(super) fn add_span(
        &mut self,
        mut from: Timestamp,
        until: Timestamp,
        value: f64,
        reading: u64,
    ) {
        let is_gauge = self.kind == FoldKind::Gauge;
        if is_gauge && reading != NO_READING && value.is_finite() && from < until {
            let counted_until = &mut self.readings.entry(reading).or_default().counted_until;
            from = from.max(*counted_until);
            *counted_until = until.max(*counted_until);
        }
        for step in self.timeline.steps_in(from, until) {
            step.has_members = true;
            if is_gauge {
                step.gauge.add(self.method, value);
            }
        }
    }

    #[inline]
    pub(super) fn add_increase(&mut self, time: Timestamp, increase: &Increase, grid: &mut Grid) {
        let step = self.timeline.step_for(time, grid);
        step.increase.get_or_insert_with(|| self.total.zero()).add(increase);
    }

    /// Gives a gauge an extra point at `time`, or as soon after it as can be. A series that moves
    /// between the fold and a slot at that time then neither counts twice nor is missing.
    pub(super) fn add_point_at(&mut self, time: Timestamp, grid: &mut Grid) {
        if self.kind == FoldKind::Gauge {
            self.timeline.insert_step(time.max(self.newest).whole_millis(), grid);
        }
    }

    /// Changes how the fold is computed. A gauge that turns out to be a counter goes on from its last
    /// value, and not from 0.
    pub(super) fn set_kind(&mut self, kind: FoldKind) {
        if self.kind == FoldKind::Gauge && kind != FoldKind::Gauge && self.is_emitting {
            self.start = self.sent_at;
        }
        self.kind = kind;
    }

    /// Takes over the members of `other`, and all that it has counted and not sent.
    pub(super) fn absorb(&mut self, other: &mut Self, grid: &mut Grid) {
        let shown_until =
            |fold: &Self| if fold.is_emitting { fold.timeline.closed_until } else { fold.sent_at };
        let floor = shown_until(self).max(shown_until(other));
        self.add_steps_of(other, grid);
        other.add_steps_of(self, grid);
        self.timeline.merge(&mut other.timeline, floor, self.method, grid);
        self.newest = self.newest.max(other.newest);
        self.members += std::mem::take(&mut other.members);
        self.member_bytes += std::mem::take(&mut other.member_bytes);
        self.member_interval = self.member_interval.or(other.member_interval);
        for (key, reading) in other.readings.drain() {
            let known = self.readings.entry(key).or_default();
            if reading.counted_until > known.counted_until {
                *known = reading;
            }
        }
    }

    /// Adds a step wherever `other` has one that no member of this fold has passed.
    fn add_steps_of(&mut self, other: &Self, grid: &mut Grid) {
        for step in other.timeline.steps.iter().filter(|step| step.time >= self.newest) {
            self.timeline.insert_step(step.time, grid);
        }
    }

    /// Whether the fold has a point at `step`. Otherwise its series has ended by then.
    pub(super) fn is_live_at(&self, step: &Step) -> bool {
        match self.kind {
            FoldKind::Gauge => step.gauge.result(self.method).is_some(),
            FoldKind::Cumulative | FoldKind::Delta => step.has_members || step.has_increase(),
        }
    }

    /// Ends the fold's series with a stale marker, unless it has sent no point since its last
    /// marker.
    pub(super) fn emit_stale_marker(&mut self, time: Timestamp, out: &mut Batch) {
        if self.is_emitting {
            self.is_emitting = false;
            self.sent_at = time.max(self.sent_at + MILLISECOND);
            self.total.push(Point::stale(self.series, self.sent_at), out);
        }
    }

    /// Closes the steps that are complete, and sends their points.
    pub(super) fn emit_complete_steps(&mut self, out: &mut Batch) {
        loop {
            let previous_time = self.timeline.closed_until;
            let Some(step) = self.timeline.close_step(self.complete_until) else { return };
            if !self.is_live_at(&step) {
                self.emit_stale_marker(step.time, out);
                continue;
            }
            match self.kind {
                FoldKind::Gauge => {
                    self.total.number = step.gauge.result(self.method).unwrap_or_default();
                    let point = self.next_point(Timestamp(0), step.time);
                    self.total.push(point, out);
                }
                FoldKind::Delta => {
                    let Some(increase) = step.increase else { continue };
                    increase.push(self.next_point(previous_time, step.time), out);
                }
                FoldKind::Cumulative => {
                    if self.start.0 == 0 && !step.has_increase() {
                        self.emit_zero(step.time, out);
                        continue;
                    }
                    if self.start.0 == 0 {
                        self.emit_zero(
                            (previous_time + MILLISECOND).min(step.time - MILLISECOND),
                            out,
                        );
                    }
                    if let Some(increase) = &step.increase {
                        self.total.add(increase);
                    }
                    let point = self.next_point(self.start, step.time);
                    self.total.push(point, out);
                }
            }
        }
    }

    /// Sends a counter's total so far, ahead of its first open step. That step's point is unchanged.
    pub(super) fn emit_total_early(&mut self, out: &mut Batch) {
        let Some(step) = self.timeline.steps.front() else { return };
        let (Some(increase), step_time) = (&step.increase, step.time) else { return };
        let first_time = self.sent_at.max(self.timeline.closed_until) + MILLISECOND;
        let has_room = first_time + MILLISECOND < step_time;
        if self.kind != FoldKind::Cumulative || increase.is_zero() || !has_room {
            return;
        }
        if self.start.0 == 0 {
            self.emit_zero(first_time, out);
        }
        // The increase leaves its step, or else a fold that takes this one over would send it again.
        let step = &mut self.timeline.steps[0];
        step.has_members = true;
        if let Some(increase) = step.increase.take() {
            self.total.add(&increase);
        }
        let time = self.newest.whole_millis().clamp(first_time, step_time - MILLISECOND);
        let point = self.next_point(self.start, time);
        self.total.push(point, out);
    }

    /// Sends a counter's first point. It is 0, since a query takes the first value as its baseline.
    fn emit_zero(&mut self, time: Timestamp, out: &mut Batch) {
        let point = self.next_point(time, time);
        self.start = point.time;
        self.total.push(Point { start: self.start, ..point }, out);
    }

    /// The next point of the fold's series, whose value [`Increase::push`] fills in.
    fn next_point(&mut self, start: Timestamp, time: Timestamp) -> Point<'static> {
        self.is_emitting = true;
        self.sent_at = time.max(self.sent_at + MILLISECOND);
        Point { start, ..Point::sample(self.series, self.sent_at, 0.0) }
    }
}
