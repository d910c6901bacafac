//! Completes a member's part in a closing window: how long it was live after its last sample, and
//! whether it has ended or is missing.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::store::Store;
use gpupipe_model::time::{EXPIRY, LOOKBACK, MILLISECOND};

use super::failures::Failures;
use super::input::Input;
use super::interval::longest_step;
use super::member::Member;
use super::target::Target;
use super::waiting::Waiting;
use super::windows::Window;

/// A closing window, and the evidence on why a member has stopped.
pub(super) struct WindowEnd<'a> {
    pub window: Window,
    /// The window's end, or the present if the window is closed early.
    pub cutoff: Timestamp,
    /// The interval of a series that has had only one sample.
    pub fallback: Duration,
    pub waiting: Waiting<'a>,
    pub failures: &'a Failures,
    pub store: &'a Store,
}

impl WindowEnd<'_> {
    /// Completes the part of a member whose held samples have been released up to the cutoff.
    pub(super) fn finish(&self, member: &mut Member, target: &mut Target<'_>) {
        let mut missing_since = self.missing_from_warm_up(member, target);
        if member.first_time.0 > 0 && member.last.time <= self.cutoff {
            if member.last.has_value() {
                missing_since = self.finish_live(member, target);
            }
            if !member.last.has_value() && self.is_missing_after_end(member) {
                missing_since = Some(member.last.time);
            }
        }
        for input in member.inputs_mut() {
            input.was_late = false;
        }
        let is_in_window = member.mean.window_end == self.window.end;
        if let Some(since) = missing_since {
            target.add_missing(
                since.max(self.window.start).min(self.cutoff - MILLISECOND),
                self.cutoff,
            );
            let is_counted = is_in_window && member.mean.is_counted();
            target.group.accumulator(self.window.end).absent_series += u32::from(!is_counted);
        }
        if is_in_window {
            member.flush_mean(target);
        }
    }

    /// The window's start, if the member first reported just too late for its group's first window.
    fn missing_from_warm_up(&self, member: &Member, target: &Target<'_>) -> Option<Timestamp> {
        let warm_up = target.group.warm_up;
        if warm_up.start <= self.window.start || warm_up.start > self.cutoff {
            return None;
        }
        let first =
            if member.first_time.0 > 0 { member.first_time } else { member.oldest_held()?.1.time };
        let is_missing =
            first > self.cutoff && warm_up.includes(first) && first < warm_up.start + self.fallback;
        is_missing.then_some(self.window.start)
    }

    /// Extends a live member to the cutoff, or until its next sample was due. Returns the time of its
    /// last sample if it is missing since then, and ends it if its source has gone on without it.
    fn finish_live(&self, member: &mut Member, target: &mut Target<'_>) -> Option<Timestamp> {
        let Some((input, interval)) = member.last_due(self.fallback) else {
            member.end();
            return None;
        };
        let last = input.last_time;
        let (due, overdue) = (last + interval, last + longest_step(interval));
        let next = member.oldest_held().map(|(_, sample)| sample);
        let is_on_time = due > self.cutoff
            || next.is_some_and(|next| next.time <= overdue)
            || self.cutoff < self.window.end && overdue > self.cutoff;
        if is_on_time {
            self.extend_to_cutoff(member, target);
            return None;
        }
        let is_regular = input.is_regular();
        let returns = next.is_some_and(|next| next.has_value());
        let is_lost = next.is_none() && self.is_lost(input, interval);
        if returns && last > self.window.start {
            self.extend_to_cutoff(member, target);
        } else {
            member.extend_live_time(due, target);
        }
        if is_regular && (returns || is_lost) {
            return Some(last);
        }
        member.end();
        None
    }

    fn extend_to_cutoff(&self, member: &mut Member, target: &mut Target<'_>) {
        member.extend_live_time(self.cutoff, target);
        if member.last.time + LOOKBACK >= self.cutoff {
            member.carry(self.window.end, target);
        }
    }

    /// Whether an input's next sample is missing because it or its source is behind.
    fn is_lost(&self, input: &Input, interval: Duration) -> bool {
        let Waiting { sources, max_wait, now, .. } = self.waiting;
        input.was_late
            || !sources.has_passed(input.source, input.last_time, interval)
            || sources.is_awaited(input.source, input.last_time, interval, max_wait, now)
    }

    /// Whether a member that has ended should still be there: it is known to return, or its target
    /// or card has been down since it ended.
    fn is_missing_after_end(&self, member: &mut Member) -> bool {
        let interval = member.leader.interval.usual().unwrap_or(self.fallback);
        let has_failed = member.leader.series.is_some_and(|series| {
            let failed_between = |from, to| {
                self.failures.any_between(
                    &self.store.view(series),
                    !member.is_intermittent,
                    from,
                    to,
                )
            };
            let ended = member.last.time;
            !self.failures.is_empty()
                && (member.has_failed
                    || failed_between(ended - interval / 2, ended + longest_step(interval)))
                && failed_between(self.window.start - interval, self.cutoff + interval / 2)
        });
        member.has_failed = has_failed;
        let returns_at = member.leader.held.first().filter(|next| next.has_value());
        has_failed || returns_at.is_some_and(|next| member.is_missing_until(next.time))
    }

    /// Whether a member can be forgotten. One that has ended is remembered for a while, in case it
    /// returns. One that is missing counts as such for longer, and a counter keeps its last value.
    pub(super) fn has_expired(&self, member: &Member) -> bool {
        let is_kept_long = member.last.has_value() || member.leader.counter.is_some();
        let retention = if is_kept_long { EXPIRY } else { LOOKBACK };
        member.last.time + retention <= self.cutoff
            && !member.has_failed
            && member.held_samples() == 0
    }
}
