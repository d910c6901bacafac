//! Puts a member's samples in order before they are counted.
//!
//! A sender with parallel queues delivers a backlog out of order. So the samples after a gap in a
//! series are held until the gap is filled, or until its samples are no longer awaited.

use std::collections::VecDeque;
use std::time::Duration;

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Point, Timestamp, Value};

use super::fold::FoldKind;
use super::member::{HealthSignal, Member};
use super::outcome::Outcome;
use super::state::{HeldSample, State};
use crate::sources::MAX_WAIT;

/// The shortest time between two samples that is taken for a gap, and not for an uneven sender.
const MIN_GAP: Duration = Duration::from_secs(5);
/// The memory of one held sample, in a queue whose capacity is up to twice its length.
pub(super) const HELD_SAMPLE_BYTES: usize = 2 * size_of::<HeldSample>();

impl State {
    /// Takes a point of the member at `index`.
    #[inline]
    pub(super) fn fold_point(
        &mut self,
        index: u32,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Outcome {
        if point.time > now + MAX_AHEAD {
            return Outcome::TooFarAhead;
        }
        let member = &mut self.members.all[index as usize];
        member.seen_at = self.sources.clock.at(now);
        self.sources.observe(member.source, point.time, now);

        let member = &self.members.all[index as usize];
        let can_wait = matches!(point.value, Value::Number(_) | Value::None)
            && point.time > member.counter.time();
        if can_wait && (member.flags.has_gap || self.awaits_before(member, point.time, now)) {
            self.hold(index, point, store, now);
            return Outcome::Folded;
        }
        self.count_point(index, point, store, now)
    }

    /// Whether samples of a member are missing before `time`, and may still arrive. A member that is
    /// first seen in a backlog may have earlier samples in it.
    #[inline]
    fn awaits_before(&self, member: &Member, time: Timestamp, now: Timestamp) -> bool {
        let interval_of_others = || {
            self.sources.interval(member.source).or(self.folds.resolve(member.fold).member_interval)
        };
        let Some(interval) = member.interval().or_else(interval_of_others) else { return false };
        let is_new = member.counter.time() == Timestamp(0);
        let last = if is_new { time - 2 * interval } else { member.counter.time() };
        // Deltas count in any order, and a health signal's change must not wait.
        time.since(last) > MIN_GAP.max(interval + interval / 2)
            && !member.flags.is_delta
            && !member.flags.is_passing
            && member.flags.health_signal == HealthSignal::No
            && self.sources.is_awaited(member.source, last, interval, MAX_WAIT, now)
    }

    #[cold]
    fn hold(&mut self, index: u32, point: &Point<'_>, store: &Store, now: Timestamp) {
        self.members.all[index as usize].flags.has_gap = true;
        let held = self.held_samples.entry(index).or_default();
        if let Err(position) = held.binary_search_by_key(&point.time, |sample| sample.time) {
            let value = if point.is_stale() { None } else { point.number().or(Some(f64::NAN)) };
            held.insert(position, HeldSample { time: point.time, start: point.start, value });
            self.folds.grid.bytes += HELD_SAMPLE_BYTES;
        }
        self.release(index, self.folds.grid.is_full(), store, now);
    }

    /// Counts the held samples of every member, up to a gap that is still awaited. With
    /// `ignores_gaps`, counts them all.
    pub(super) fn release_all(&mut self, ignores_gaps: bool, store: &Store, now: Timestamp) {
        let members: Vec<_> = self.held_samples.keys().copied().collect();
        for index in members {
            self.release(index, ignores_gaps, store, now);
        }
    }

    /// Does the same as [`release_all`](Self::release_all) for one member. A held stale marker may
    /// end the member.
    pub(super) fn release(
        &mut self,
        index: u32,
        ignores_gaps: bool,
        store: &Store,
        now: Timestamp,
    ) {
        while let Some(&sample) = self.held_samples.get(&index).and_then(VecDeque::front) {
            let Some(member) = self.members.all.get(index as usize) else { return };
            if !ignores_gaps && self.awaits_before(member, sample.time, now) {
                return;
            }
            let is_gauge = self.folds.resolve(member.fold).kind == FoldKind::Gauge;
            let held = &mut self.held_samples[&index];
            held.pop_front();
            let is_last = held.is_empty();
            self.folds.grid.bytes = self.folds.grid.bytes.saturating_sub(HELD_SAMPLE_BYTES);
            if is_last {
                self.held_samples.swap_remove(&index);
                self.members.all[index as usize].flags.has_gap = false;
            }
            // A series that came back after a marker stays a member, and as a gauge has no value
            // in between.
            let point = match sample.value {
                Some(value) => Point::sample(SeriesId::PENDING, sample.time, value),
                None if is_last => Point::stale(SeriesId::PENDING, sample.time),
                None if is_gauge => Point::sample(SeriesId::PENDING, sample.time, f64::NAN),
                None => continue,
            };
            self.count_point(index, &Point { start: sample.start, ..point }, store, now);
        }
    }

    /// Ends the members that have had no point for `expire_after` of service time.
    pub(super) fn expire_members(&mut self, expire_after: Duration, store: &Store, now: Timestamp) {
        let served = self.sources.clock.at(now);
        let is_silent =
            |(_, member): &(usize, &Member)| served.since(member.seen_at) >= expire_after;
        let expired: Vec<_> =
            self.members.all.iter().filter(is_silent).map(|(at, _)| at as u32).collect();
        for index in expired {
            self.release(index, true, store, now);
            let Some(member) = self.members.all.get(index as usize) else { continue };
            let last_time = member.counter.time().min(now);
            self.count_last_sample(index, member.expiry(self.folds.resolve(member.fold)).min(now));
            self.end_member(index, last_time, store);
        }
    }
}
