//! The points that a fold has yet to send, in the order of their timestamps.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::counter::Increase;
use serde::{Deserialize, Serialize};

use crate::value_type::{GaugeMerger, MergeMethod};

/// The longest time for which a fold's points are filled in at once.
pub(super) const MAX_BACKLOG: Duration = Duration::from_secs(7200);
/// The smallest difference between two timestamps.
pub(super) const NANOSECOND: Duration = Duration::from_nanos(1);
/// The number of steps that a fold may have however short memory is.
const MIN_STEPS: usize = 4;
/// The most steps that a fold has.
const MAX_STEPS: usize = 8192;

/// One point of a fold, while its members' samples are being collected.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Step {
    pub time: Timestamp,
    /// The increases of the samples since the step before.
    pub increase: Option<Increase>,
    /// The members' values at `time`, combined by the fold's method.
    pub gauge: GaugeMerger,
    /// Whether any member was live at `time`.
    pub has_members: bool,
}

impl Step {
    pub(super) fn has_increase(&self) -> bool {
        self.increase.as_ref().is_some_and(|increase| !increase.is_zero())
    }

    fn add_increase(&mut self, increase: Option<Increase>) {
        match (&mut self.increase, increase) {
            (Some(sum), Some(increase)) => sum.add(&increase),
            (None, increase) => self.increase = increase,
            (Some(_), None) => {}
        }
    }
}

/// What all timelines share: the time between steps, and the memory for them.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Grid {
    /// Steps are at the multiples of this, which is `fold_interval`.
    pub interval: Duration,
    /// The memory of all steps, and of the samples that wait behind a gap.
    pub bytes: usize,
    pub max_bytes: usize,
    /// The steps that were given up for lack of memory, and have yet to be reported.
    pub skipped_steps: u64,
}

impl Grid {
    pub(super) fn is_full(&self) -> bool {
        self.bytes >= self.max_bytes
    }

    /// The last multiple of the interval that is not after `time`.
    pub(super) fn floor(&self, time: Timestamp) -> Timestamp {
        let interval = (self.interval.as_nanos() as u64).max(1);
        Timestamp(time.0 - time.0 % interval)
    }

    /// The first multiple of the interval that is after `time`.
    fn after(&self, time: Timestamp) -> Timestamp {
        self.floor(time) + self.interval.max(NANOSECOND)
    }
}

/// The open steps of one fold.
///
/// The timeline is extended to each sample's time before the sample is counted. So no member has
/// yet been counted past the last step, and a step that is appended misses nothing.
#[derive(Deserialize, Serialize)]
pub(super) struct Timeline {
    /// The time of the last step that was closed. Every open step is later.
    pub closed_until: Timestamp,
    pub steps: VecDeque<Step>,
    /// The most memory that one step takes.
    step_bytes: usize,
}

impl Timeline {
    /// Creates the timeline of a fold whose total has the buckets of `total`, if any.
    pub(super) fn new(closed_until: Timestamp, total: &Increase) -> Self {
        // A queue's capacity is up to twice its length.
        let step_bytes = 2 * size_of::<Step>() + total.max_heap_bytes() / 2;
        Self { closed_until, steps: VecDeque::new(), step_bytes }
    }

    pub(super) fn bytes(&self) -> usize {
        self.steps.len() * self.step_bytes
    }

    #[inline]
    fn end(&self) -> Timestamp {
        self.steps.back().map_or(self.closed_until, |step| step.time)
    }

    /// Whether nothing has been counted in any open step.
    pub(super) fn is_blank(&self) -> bool {
        self.steps.iter().all(|step| !step.has_members && !step.has_increase())
    }

    /// Appends steps until there is one at or after `time`, unless `time` is closed.
    #[inline]
    pub(super) fn extend_to(&mut self, time: Timestamp, grid: &mut Grid) {
        while self.end() < time {
            if self.steps.len() >= MAX_STEPS || (self.steps.len() >= MIN_STEPS && grid.is_full()) {
                self.halve(grid);
            }
            let earliest = time - MAX_BACKLOG.min(grid.interval.saturating_mul(MAX_STEPS as u32));
            let time = grid.after(self.end().max(earliest));
            self.steps.push_back(Step { time, ..Step::default() });
            grid.bytes += self.step_bytes;
        }
    }

    /// Gives up every other step, but not the last. Their increases go into the steps that follow.
    #[cold]
    fn halve(&mut self, grid: &mut Grid) {
        let before = self.steps.len();
        let mut old = std::mem::take(&mut self.steps);
        while let Some(mut step) = old.pop_back() {
            step.add_increase(old.pop_back().and_then(|skipped| skipped.increase));
            self.steps.push_front(step);
        }
        let skipped = before - self.steps.len();
        grid.bytes = grid.bytes.saturating_sub(skipped * self.step_bytes);
        grid.skipped_steps += skipped as u64;
    }

    /// Adds a step between the regular ones. No member may have been counted past `time`.
    pub(super) fn insert_step(&mut self, time: Timestamp, grid: &mut Grid) {
        self.extend_to(time, grid);
        if time > self.closed_until
            && self.steps.len() < MAX_STEPS
            && !grid.is_full()
            && let Err(position) = self.steps.binary_search_by_key(&time, |step| step.time)
        {
            self.steps.insert(position, Step { time, ..Step::default() });
            grid.bytes += self.step_bytes;
        }
    }

    /// The step that the increase of a sample at `time` belongs to. For a late sample, that is the
    /// first open step.
    #[inline]
    pub(super) fn step_for(&mut self, time: Timestamp, grid: &mut Grid) -> &mut Step {
        self.extend_to(time.max(self.closed_until + NANOSECOND), grid);
        let position = self.steps.partition_point(|step| step.time < time);
        &mut self.steps[position]
    }

    /// The steps from `from` on that are before `until`.
    #[inline]
    pub(super) fn steps_in(
        &mut self,
        from: Timestamp,
        until: Timestamp,
    ) -> impl Iterator<Item = &mut Step> {
        let first = self.steps.partition_point(|step| step.time < from);
        self.steps.range_mut(first..).take_while(move |step| step.time < until)
    }

    /// Removes and returns the first step, unless it is after `until`.
    pub(super) fn close_step(&mut self, until: Timestamp) -> Option<Step> {
        if self.steps.front()?.time > until {
            return None;
        }
        let step = self.steps.pop_front()?;
        self.closed_until = step.time;
        if self.steps.capacity() > 4 * self.steps.len().max(MIN_STEPS) {
            self.steps.shrink_to(2 * self.steps.len());
        }
        Some(step)
    }

    /// Gives up the steps that are not after `time`. Their increases go into the next step.
    pub(super) fn skip_to(&mut self, time: Timestamp, grid: &mut Grid) {
        self.extend_to(time + NANOSECOND, grid);
        while let Some(skipped) = self.close_step(time) {
            self.steps[0].add_increase(skipped.increase);
        }
        self.closed_until = self.closed_until.max(time);
    }

    /// Moves what `other` has counted into this timeline, which then begins after `floor`. A step
    /// that one of the two has skipped would be short, and so is given up.
    pub(super) fn merge(
        &mut self,
        other: &mut Self,
        floor: Timestamp,
        method: MergeMethod,
        grid: &mut Grid,
    ) {
        let end = grid.after((self.end().max(other.end()) - NANOSECOND).max(floor));
        self.extend_to(end, grid);
        other.extend_to(end, grid);
        let both_begun = self.closed_until.max(other.closed_until);
        self.closed_until = self.closed_until.min(other.closed_until).max(floor);
        grid.bytes = grid.bytes.saturating_sub(self.bytes() + other.bytes());

        let mut merged: BTreeMap<Timestamp, (Step, bool)> = BTreeMap::new();
        for step in self.steps.drain(..).chain(other.steps.drain(..)) {
            let Some((known, is_whole)) = merged.get_mut(&step.time) else {
                let is_whole = step.time <= both_begun;
                merged.insert(step.time, (step, is_whole));
                continue;
            };
            *is_whole = true;
            known.has_members |= step.has_members;
            known.gauge.merge(method, step.gauge);
            known.add_increase(step.increase);
        }
        let mut carried = None;
        for (time, (mut step, is_whole)) in merged {
            step.add_increase(carried.take());
            if is_whole && time > floor {
                self.steps.push_back(step);
            } else {
                carried = step.increase;
            }
        }
        grid.bytes += self.bytes();
    }
}
