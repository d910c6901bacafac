//! Decides which steps of the folds are complete, and sends their points.
//!
//! A step is complete once its time has come, and no member has a sample up to that time that is
//! still [awaited](crate::sources). After an outage it must also be one that every source has
//! reached, since any source's backlog may bring new members.

use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::time::{LOOKBACK, MILLISECOND, ServiceClock};
use gpupipe_model::{Batch, Timestamp};

use super::fold::{Fold, FoldKind};
use super::gaps::HELD_SAMPLE_BYTES;
use super::member::Member;
use super::state::State;
use super::timeline::NANOSECOND;
use crate::sources::MAX_WAIT;

/// How late a sample may arrive without being taken for part of a backlog.
const USUAL_DELAY: Duration = Duration::from_secs(2);
/// About the most points that the folds send in one tick, while they catch up.
const MAX_POINTS_AT_ONCE: usize = 200_000;

impl State {
    /// Sends the points of all complete steps, and removes the folds that have ended.
    pub(super) fn close_steps(&mut self, store: &Store, out: &mut Batch, now: Timestamp) {
        self.release_all(false, store, now);
        self.follow_backlog(now);
        let until = if self.outage_end.is_some() { self.sources_reached } else { now };
        for (_, fold) in self.folds.all.iter_mut() {
            fold.complete_until = until;
        }
        self.wait_for_members(now);

        let max_steps = (MAX_POINTS_AT_ONCE / self.folds.all.len().max(1)).max(2);
        let due = self.folds.grid.floor(now);
        self.is_waiting = self.outage_end.is_some();
        for (_, fold) in self.folds.all.iter_mut().filter(|(_, fold)| fold.merged_into.is_none()) {
            let (timeline, grid) = (&mut fold.timeline, &mut self.folds.grid);
            timeline.extend_to(grid.floor(fold.complete_until), grid);
            let times = timeline.steps.iter().take(max_steps).map(|step| step.time);
            let last = times.take_while(|&time| time <= fold.complete_until).last();
            fold.complete_until = last.unwrap_or(timeline.closed_until);
            self.is_waiting |= fold.complete_until < due;
        }
        self.count_last_samples(false, now);
        self.emit(out, now);
    }

    /// Sends all that can go out early without changing a later point.
    pub(super) fn close_early(&mut self, store: &Store, out: &mut Batch, now: Timestamp) {
        if self.outage_end.is_none() {
            self.release_all(true, store, now);
        }
        for (_, fold) in self.folds.all.iter_mut().filter(|(_, fold)| fold.merged_into.is_none()) {
            fold.add_point_at(fold.newest, &mut self.folds.grid);
        }
        self.close_steps(store, out, now);
        for (_, fold) in self.folds.all.iter_mut() {
            fold.emit_total_early(out);
        }
    }

    /// Closes every step, complete or not. The last one is moved up to the present.
    pub(super) fn close_all(&mut self, store: &Store, out: &mut Batch, now: Timestamp) {
        self.release_all(true, store, now);
        for (_, fold) in self.folds.all.iter_mut().filter(|(_, fold)| fold.merged_into.is_none()) {
            let end = now.max(fold.newest).max(fold.timeline.closed_until + MILLISECOND);
            fold.timeline.extend_to(end, &mut self.folds.grid);
            if let Some(last) = fold.timeline.steps.back_mut() {
                last.time = end;
            }
            fold.complete_until = end;
        }
        self.count_last_samples(true, now);
        self.emit(out, now);
    }

    /// Finds the time that all sources have reached, and notices when an outage's backlog is over.
    pub(super) fn follow_backlog(&mut self, now: Timestamp) {
        let slowest =
            self.outage_end.and_then(|end| self.sources.slowest_before(end, MAX_WAIT, now));
        if slowest.is_none() {
            self.outage_end = None;
        }
        self.sources_reached = slowest.map_or(now, |newest| newest - MILLISECOND);
    }

    /// Keeps each fold's steps open from the time of the first sample that is awaited.
    fn wait_for_members(&mut self, now: Timestamp) {
        let (clock, fold_interval) = (self.sources.clock, self.folds.grid.interval);
        for (_, member) in self.members.all.iter_mut() {
            member.fold = self.folds.resolve_merges(member.fold);
            let fold = &mut self.folds.all[member.fold as usize];
            if member.flags.has_gap && !member.has_sample() {
                fold.complete_until = fold.complete_until.min(fold.timeline.closed_until);
            }
            let Some(due) = next_sample_due(member, fold, clock, fold_interval) else { continue };
            if due > fold.complete_until {
                continue;
            }
            let (last, interval) = (member.counter.time(), member.expected_interval(fold));
            let reading = fold.readings.get(&member.reading);
            let has_other_copy =
                reading.is_some_and(|known| known.counted_until >= last + interval);
            if !has_other_copy
                && self.sources.is_awaited(member.source, last, interval, MAX_WAIT, now)
            {
                fold.complete_until = due - NANOSECOND;
            }
        }
    }

    /// Counts each member's last sample in the steps that are about to be closed. With `is_final`,
    /// it also stands in for samples that are still awaited.
    fn count_last_samples(&mut self, is_final: bool, now: Timestamp) {
        let served = self.sources.clock.at(now);
        for (_, member) in self.members.all.iter_mut() {
            member.fold = self.folds.resolve_merges(member.fold);
            let fold = &mut self.folds.all[member.fold as usize];
            let has_steps = fold.complete_until > fold.timeline.closed_until;
            if !has_steps || member.flags.is_passing || !member.has_sample() {
                continue;
            }
            let (last, interval) = (member.counter.time(), member.expected_interval(fold));
            // A series that is too far behind to be waited for counts while its samples keep coming.
            // If it is far behind the other members too, it is a replay of a series that is gone.
            let is_still_arriving = member.flags.is_late
                && served.since(member.seen_at) <= interval + interval / 2
                && fold.newest.min(now).since(last) < LOOKBACK;
            let mut until = fold.complete_until + NANOSECOND;
            if is_final && self.sources.is_awaited(member.source, last, interval, MAX_WAIT, now) {
                until = until.min(last + LOOKBACK);
            } else if !is_still_arriving {
                until = until.min(member.expiry(fold));
            }
            let newest_copy = fold.readings.get(&member.reading).and_then(|reading| reading.newest);
            if let Some(newest) = newest_copy.filter(|&newest| newest > last) {
                until = until.min(newest);
            }
            fold.add_span(last, until, member.counter.value, member.reading);
        }
    }

    /// Sends the points of the complete steps. Stale markers go first, to make room in the backend.
    fn emit(&mut self, out: &mut Batch, now: Timestamp) {
        self.end_merged_folds(out, now);
        for (_, fold) in self.folds.all.iter_mut() {
            if let Some(step) = fold.timeline.steps.front()
                && step.time <= fold.complete_until
                && !fold.is_live_at(step)
            {
                fold.emit_stale_marker(step.time, out);
            }
        }

        let mut ended = Vec::new();
        let mut step_bytes = 0;
        for (index, fold) in self.folds.all.iter_mut() {
            if fold.merged_into.is_some() || fold.complete_until <= fold.timeline.closed_until {
                step_bytes += fold.timeline.bytes();
                continue;
            }
            let points_before = out.len();
            fold.emit_complete_steps(out);
            self.quotas.tenant_mut(fold.tenant).points += (out.len() - points_before) as u64;
            step_bytes += fold.timeline.bytes();
            let oldest = fold.timeline.closed_until - LOOKBACK;
            fold.readings.retain(|_, reading| {
                reading.counted_until >= oldest || reading.newest >= Some(oldest)
            });
            if fold.members == 0 && !fold.is_emitting && fold.timeline.is_blank() {
                ended.push(index as u32);
            }
        }
        for index in ended {
            self.folds.remove(index, &mut self.quotas);
        }
        let held_samples: usize = self.held_samples.values().map(|held| held.len()).sum();
        self.folds.grid.bytes = step_bytes + held_samples * HELD_SAMPLE_BYTES;
    }

    /// Ends the merged folds. A gauge ends at the next step of the fold that has taken over from it,
    /// once that is due, so that the two neither overlap nor leave a gap.
    fn end_merged_folds(&mut self, out: &mut Batch, now: Timestamp) {
        let mut ended = Vec::new();
        for (index, _) in self.folds.all.iter().filter(|(_, fold)| fold.merged_into.is_some()) {
            let target = self.folds.resolve(index as u32);
            let next = target.timeline.steps.front().map(|step| step.time);
            match next.filter(|&time| time <= now.max(target.complete_until)) {
                Some(time) => ended.push((index, time)),
                None if target.kind != FoldKind::Gauge => ended.push((index, now)),
                None => {}
            }
        }
        for (index, time) in ended {
            self.folds.all[index].emit_stale_marker(time, out);
            self.folds.remove(index as u32, &mut self.quotas);
        }
    }
}

/// The earliest time that a member's next sample may have. `None` if the fold need not wait for it.
fn next_sample_due(
    member: &Member,
    fold: &Fold,
    clock: ServiceClock,
    fold_interval: Duration,
) -> Option<Timestamp> {
    if member.flags.is_passing || !member.has_sample() {
        return None;
    }
    let last = member.counter.time();
    if let Some(interval) = member.shortest_interval(fold) {
        return Some(last + interval);
    }
    // With no interval to go by, a second sample is waited for only if there may be a backlog.
    let is_behind = member.seen_at > clock.at(last) + fold_interval.max(USUAL_DELAY);
    is_behind.then_some(last + NANOSECOND)
}
