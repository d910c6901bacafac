//! Counts the points of series with no slot in their folds, at the times of those points.

use gpupipe_model::counter::{CounterState, NoIncrease, increase};
use gpupipe_model::store::Store;
use gpupipe_model::{Point, Timestamp, Value};

use super::copies::NO_READING;
use super::ended::EndedSeries;
use super::fold::FoldKind;
use super::member::{HealthSignal, Member, max_folding_bytes};
use super::outcome::Outcome;
use super::slot::LastSample;
use super::state::State;

impl State {
    /// Stores a new member of a fold, charges its memory to its tenant, and returns its index.
    pub(super) fn add_member(&mut self, member: Member) -> u32 {
        let fold = self.folds.resolve_mut(member.fold);
        fold.members += 1;
        fold.member_bytes += member.bytes();
        self.quotas.add_members(fold.tenant, 1, member.bytes());
        self.histograms.add_folded(member.histogram, member.flags.needs_review);
        self.members.insert(member)
    }

    pub(super) fn remove_member(&mut self, index: u32) -> Option<Member> {
        let member = self.members.remove(index)?;
        let fold = self.folds.resolve_mut(member.fold);
        fold.members -= 1;
        fold.member_bytes -= member.bytes();
        self.quotas.remove_members(fold.tenant, 1, member.bytes());
        self.histograms.remove_folded(member.histogram, member.flags.needs_review);
        Some(member)
    }

    /// Removes a member whose series ended at `time`, and remembers it in case it comes back.
    pub(super) fn end_member(&mut self, index: u32, time: Timestamp, store: &Store) {
        let Some(Member { fingerprint, counter, flags, .. }) = self.remove_member(index) else {
            return;
        };
        let ended = EndedSeries {
            time,
            counter,
            was_folded: !flags.is_passing,
            has_passed: flags.has_passed,
            needs_review: flags.needs_review,
        };
        self.recently_ended.add(fingerprint, ended, store);
    }

    /// Counts a member's last sample in its fold's steps before `next`, the time of what follows it.
    #[inline]
    pub(super) fn count_last_sample(&mut self, index: u32, next: Timestamp) {
        let member = &mut self.members.all[index as usize];
        member.fold = self.folds.resolve_merges(member.fold);
        if member.flags.is_passing {
            return;
        }
        let fold = &mut self.folds.all[member.fold as usize];
        fold.newest = fold.newest.max(next);
        fold.timeline.extend_to(next, &mut self.folds.grid);
        if member.has_sample() {
            let until = member.counts_until(next, fold);
            fold.add_span(member.counter.time(), until, member.counter.value, member.reading);
        }
    }

    /// Counts a point of the member at `index`. A stale marker ends the member.
    #[inline]
    pub(super) fn count_point(
        &mut self,
        index: u32,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Outcome {
        let member = &self.members.all[index as usize];
        let last = LastSample::of(&member.counter);
        if point.is_stale() {
            if point.time >= last.time {
                self.count_last_sample(index, point.time);
                let member = &self.members.all[index as usize];
                if let Some(reading) =
                    self.folds.resolve_mut(member.fold).readings.get_mut(&member.reading)
                {
                    reading.newest.take_if(|&mut newest| newest == last.time);
                }
                self.end_member(index, point.time.min(now), store);
            }
            return Outcome::Folded;
        }

        let is_gauge = self.folds.resolve(member.fold).kind == FoldKind::Gauge;
        let is_delta = member.flags.is_delta;
        if point.time <= last.time && (!is_delta || member.flags.has_passed) {
            if !is_gauge && point.time < member.baseline.time {
                self.count_before_baseline(index, point);
            }
            return outcome_of(point);
        }
        if !is_gauge && let Err(outcome) = self.check_countable(index, point, store) {
            return outcome;
        }
        if point.time > last.time {
            self.count_last_sample(index, point.time);
            self.record_timing(index, point.time);
        }
        if is_gauge {
            let member = &mut self.members.all[index as usize];
            member.counter.record(point.time, point.number().unwrap_or(f64::NAN));
            if member.reading != NO_READING && member.counter.value.is_finite() {
                let reading =
                    self.folds.resolve_mut(member.fold).readings.entry(member.reading).or_default();
                reading.newest = reading.newest.max(Some(point.time));
            }
            return Outcome::Folded;
        }
        self.count_increase(index, point, last)
    }

    /// Counts what a counter gained from `point` to the later sample that arrived as its first. A point
    /// so old that the series may since have been counted and forgotten adds nothing.
    #[cold]
    fn count_before_baseline(&mut self, index: u32, point: &Point<'_>) {
        let Some(value) = point.number().filter(|value| value.is_finite()) else { return };
        if point.time <= self.recently_ended.complete_since() {
            return;
        }
        let member = &mut self.members.all[index as usize];
        let later = std::mem::replace(&mut member.baseline, LastSample { time: point.time, value });
        let fold = self.folds.resolve_merges(member.fold);
        let gained = increase(value, later.value).into();
        self.folds.all[fold as usize].add_increase(later.time, &gained, &mut self.folds.grid);
    }

    /// Checks that a point has an increase, and that there is memory to work it out.
    #[inline]
    fn check_countable(&self, index: u32, point: &Point<'_>, store: &Store) -> Result<(), Outcome> {
        let member = &self.members.all[index as usize];
        match point.number() {
            Some(number) if !number.is_finite() => return Err(Outcome::Unfoldable),
            Some(_) if !member.flags.is_delta => return Ok(()),
            _ => {}
        }
        // A delta's recent timestamps and a histogram's last buckets take memory on the heap.
        let needed = CounterState::heap_bytes_for(point, member.flags.is_delta);
        let growth = needed.saturating_sub(member.counter.heap_bytes());
        let tenant = self.folds.resolve(member.fold).tenant;
        if growth > 0 && !self.quotas.has_memory(tenant, growth, max_folding_bytes(store)) {
            return Err(Outcome::StoreFull);
        }
        Ok(())
    }

    /// Records what a member's new sample at `time` shows of its interval and its lateness.
    #[inline]
    fn record_timing(&mut self, index: u32, time: Timestamp) {
        let member = &mut self.members.all[index as usize];
        let fold = self.folds.resolve_mut(member.fold);
        if member.has_sample() {
            member.record_gap(time.since(member.counter.time()));
            fold.member_interval = member.interval();
            self.sources.set_interval(member.source, fold.member_interval);
        }
        member.flags.is_resumed = false;
        member.flags.is_late = time + member.expected_interval(fold) <= fold.timeline.closed_until;
        if member.flags.health_signal == HealthSignal::LastPointSent && !member.flags.is_passing {
            member.flags.health_signal = HealthSignal::LastPointFolded;
        }
    }

    /// Adds to a member's fold the increase from its `last` sample to `point`.
    #[inline]
    fn count_increase(&mut self, index: u32, point: &Point<'_>, last: LastSample) -> Outcome {
        let member = &mut self.members.all[index as usize];
        let fold_index = self.folds.resolve_merges(member.fold);
        let fold = &mut self.folds.all[fold_index as usize];
        let bytes_before = member.counter.heap_bytes();
        let increase = if member.flags.is_delta {
            member.counter.delta(point)
        } else {
            member.counter.increase(point, self.recently_ended.complete_since())
        };
        let bytes = member.counter.heap_bytes();
        if bytes != bytes_before {
            fold.member_bytes = fold.member_bytes + bytes - bytes_before;
            self.quotas.resize_memory(fold.tenant, bytes_before, bytes);
        }
        match increase {
            Ok(mut increase) if !member.flags.is_passing => {
                if member.reading != NO_READING && !member.flags.is_delta {
                    let next = LastSample::of(&member.counter);
                    let reading = fold.readings.entry(member.reading).or_default();
                    increase.number = reading.increase(last, next, increase.number);
                }
                let is_plain_counter =
                    member.reading == NO_READING && !member.flags.is_delta && bytes == 0;
                if last.time == Timestamp(0) && is_plain_counter && increase.is_zero() {
                    member.baseline = LastSample::of(&member.counter);
                }
                if member.flags.has_passed && !increase.is_zero() {
                    // With a slot, the series itself would show this increase a second time.
                    member.flags.health_signal = HealthSignal::No;
                }
                fold.add_increase(point.time, &increase, &mut self.folds.grid);
            }
            Err(NoIncrease::Unusable) => return Outcome::Unfoldable,
            Ok(_) | Err(NoIncrease::Old) => {}
        }
        outcome_of(point)
    }

    /// Makes each fold follow its metric's current type. Remote write can send a metric's type long
    /// after its first samples, which turns a gauge's fold into a counter's.
    pub(super) fn update_fold_kinds(&mut self, store: &Store) {
        for (_, fold) in self.folds.all.iter_mut() {
            if fold.configured_method.is_none() {
                fold.set_kind(FoldKind::of(store.view(fold.series).metric));
            }
        }
    }
}

/// The outcome of a point that has been counted. A summary's quantiles are lost.
#[inline]
fn outcome_of(point: &Point<'_>) -> Outcome {
    match point.value {
        Value::Summary(summary) if !summary.quantiles.is_empty() => Outcome::Unfoldable,
        _ => Outcome::Folded,
    }
}
