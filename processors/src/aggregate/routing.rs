//! Takes each point of a batch to the members that its series feeds.

use gpupipe_model::counter::CounterState;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Batch, Point, Timestamp, Value};

use super::failures::Subject;
use super::group::OutputKey;
use super::outcome::{BatchCounts, Outcome};
use super::plan::{NO_MEMBER, Plan, Route};
use super::planning::NewSeries;
use super::state::{Aggregate, State};
use super::target::Target;

/// The memory that is reckoned for a held sample, with its buffer's spare room.
const BYTES_PER_HELD_SAMPLE: usize = 32;

impl Aggregate {
    pub(super) fn add_batch(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        self.state.begin(now);
        let latest_allowed = now + MAX_AHEAD;
        let mut counts = BatchCounts::default();
        batch.retain(|point| {
            let identity = self.identities.of(point.series, store);
            let is_too_far_ahead = point.time > latest_allowed;
            let plan = match self.current_plan(identity) {
                Some(plan) => Ok(plan),
                None => {
                    let series = NewSeries { received: point.series, identity, time: point.time };
                    self.plan_series(&series, is_too_far_ahead, store, now)
                }
            };
            let outcome = match plan.map(Plan::route) {
                Ok(Route::Unmatched) => None,
                Ok(Route::Unsupported) => {
                    counts.unsupported += 1;
                    None
                }
                Ok(_) if is_too_far_ahead => Some(Outcome::TooFarAhead),
                Ok(Route::LeftOut) => Some(Outcome::Aggregated),
                Ok(Route::Member(first)) => {
                    Some(self.add_to_members(first, identity, &point, store, now))
                }
                Err(refusal) => Some(refusal),
            };
            if let Some(outcome) = outcome {
                counts.add(outcome);
            }
            let flags = plan.map_or(0, Plan::flags);
            if flags & Plan::IS_SIGNAL != 0 && !is_too_far_ahead {
                self.record_signal(&point, store, now);
            }
            let is_passed_on = outcome.is_none() || self.keep_input;
            is_passed_on
                && (flags & Plan::MAY_COLLIDE == 0 || !self.drop_if_output(identity, store))
        });
        self.metrics.samples.add(&counts);
    }

    /// The plan of a series, unless the series needs a new one.
    #[inline]
    fn current_plan(&mut self, series: SeriesId) -> Option<Plan> {
        let plan = self.plans.by_series.get(series)?;
        match plan.route() {
            Route::Member(first)
                if self.state.members[first as usize].input_of(series).needs_plan =>
            {
                None
            }
            _ => Some(plan),
        }
    }

    #[inline]
    fn add_to_members(
        &mut self,
        first: u32,
        series: SeriesId,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Outcome {
        let mut worst = Outcome::Aggregated;
        let mut index = first;
        while index != NO_MEMBER {
            let State { members, groups, windows, sources, started_at, .. } = &mut self.state;
            let member = &mut members[index as usize];
            let input = member.input_of(series);
            let next = input.next_member;
            sources.observe(input.source, point.time, now);
            let group = &mut groups.all[member.group as usize];
            let mut target = Target { group, windows, started_at: started_at.unwrap_or(now) };
            let outcome = match point.value {
                Value::Number(_) | Value::None => match member.add_next_point(point, &mut target) {
                    Some(outcome) => outcome,
                    None => self.add_any_point(index, series, point, store, now),
                },
                _ => self.add_histogram(index, series, point, store, now),
            };
            worst = worst.max(outcome);
            index = next;
        }
        worst
    }

    /// Adds a point that may have to be held. Held samples may take a quarter of the store's memory.
    fn add_any_point(
        &mut self,
        index: u32,
        series: SeriesId,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Outcome {
        self.note_backlog(index, series, point.time, now);
        let State { members, groups, windows, started_at, held_samples, .. } = &mut self.state;
        let member = &mut members[index as usize];
        let group = &mut groups.all[member.group as usize];
        let mut target = Target { group, windows, started_at: started_at.unwrap_or(now) };
        let is_memory_full = *held_samples * BYTES_PER_HELD_SAMPLE > store.max_bytes() / 4;
        let held_by_others = held_samples.saturating_sub(member.held_samples());
        let outcome = member.add_point(member.position_of(series), point, &mut target);
        if member.release(is_memory_full, now, &mut target) {
            self.metrics.unheld_samples.add(1);
        }
        if target.group.interval.is_none() {
            target.group.interval = member.leader.estimated_interval();
        }
        *held_samples = held_by_others + member.held_samples();
        outcome
    }

    /// Lets a new group begin with the window of its oldest sample.
    ///
    /// If that window is already due, the group has begun with a backlog, and cannot know which other
    /// sources have one. It waits until no series has joined for the length of a window.
    fn note_backlog(&mut self, index: u32, series: SeriesId, time: Timestamp, now: Timestamp) {
        let State { members, groups, windows, sources, schedule, .. } = &mut self.state;
        let member = &mut members[index as usize];
        let group = &mut groups.all[member.group as usize];
        let Some(oldest) = group.oldest_sample else { return };
        if time >= oldest && !member.input_of(series).is_new() {
            return;
        }
        group.oldest_sample = Some(oldest.min(time));
        if windows.containing(time).end + self.grace < now {
            let quiet_until = sources.clock.at(now) + self.window.max(self.grace);
            group.settles_at = quiet_until.min(group.created_at + self.max_wait);
            schedule.add_due_group(member.group, group);
        }
    }

    /// Adds a histogram point to a member, if there is memory to remember its buckets.
    ///
    /// Histograms may use a quarter of the store's memory, and new series only three quarters of
    /// that, so that known series have room for more buckets. With a store of 64 MiB, new series
    /// are refused at 12 MiB and known series at 16 MiB.
    fn add_histogram(
        &mut self,
        index: u32,
        series: SeriesId,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Outcome {
        let member_bytes = self.state.members[index as usize].histogram_bytes();
        let mut max_bytes = store.max_bytes() / 4;
        if member_bytes == 0 {
            max_bytes = max_bytes / 4 * 3;
        }
        if self.state.histogram_bytes + CounterState::heap_bytes_for(point, false) > max_bytes {
            return Outcome::StoreFull;
        }
        let bytes = |state: &State| {
            let member = &state.members[index as usize];
            member.histogram_bytes() + state.groups.all[member.group as usize].histogram_bytes()
        };
        let other_bytes = self.state.histogram_bytes.saturating_sub(bytes(&self.state));
        let outcome = self.add_any_point(index, series, point, store, now);
        self.state.histogram_bytes = other_bytes + bytes(&self.state);
        outcome
    }

    /// Records what a point of `up`, `gpu_up` or `gpu_source_up` says, whether or not a rule matches it.
    fn record_signal(&mut self, point: &Point<'_>, store: &Store, now: Timestamp) {
        let view = store.view(point.series);
        let Some(subject) = Subject::of_signal(&view.metric.name) else { return };
        if point.number() == Some(0.0) && !self.state.failures.record(subject, &view, point.time) {
            self.metrics.unrecorded_failures.add(1);
        }
        // `up` shows that a target goes on, even when all of its matching series have stopped.
        if subject == Subject::Target
            && let Some(source) = self.state.sources.find(&view)
        {
            self.state.sources.observe(source, point.time, now);
        }
    }

    /// Whether a series is one that a group produces. Its point is then counted as dropped, since a
    /// backend would refuse two values for one series.
    fn drop_if_output(&mut self, series: SeriesId, store: &Store) -> bool {
        let view = store.view(series);
        if view.origin.attributes().is_some_and(|resource| !resource.is_empty()) {
            return false;
        }
        let mut name = std::mem::take(&mut self.name_buffer);
        name.clear();
        name.push_str(&view.metric.name);
        let key = OutputKey { name, labels: store.key(series).attrs };
        let is_output = self.state.groups.by_output.contains_key(&key);
        self.name_buffer = key.name;
        self.metrics.dropped_collisions.add(u64::from(is_output));
        is_output
    }
}
