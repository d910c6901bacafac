//! Decides whether a window must wait for samples that may still arrive.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::state::Slab;

use super::group::Group;
use super::input::Input;
use super::interval::longest_step;
use super::member::Member;
use super::windows::Window;
use crate::sources::{Sources, reorder_wait};

/// A window does not wait if at most one in this many of its group's members is awaited.
const NEGLIGIBLE_ONE_IN: usize = 1000;

/// What is needed to tell whether a missing sample may still arrive.
pub(super) struct Waiting<'a> {
    pub sources: &'a Sources,
    pub grace: Duration,
    pub max_wait: Duration,
    pub now: Timestamp,
}

/// What one input has of a window.
enum Coverage {
    /// The input is live at the window's end, and has no gap since this time.
    Since(Timestamp),
    /// The sample after the one at this time may still arrive.
    AwaitedAfter(Timestamp),
    /// The input has ended, or has a gap that will stay.
    Partial,
}

impl Waiting<'_> {
    /// Whether a group's `window` must stay open.
    ///
    /// Once more than a negligible share of the members is awaited, part of the fleet is cut off. All
    /// members are then waited for, in the windows up to `max_wait` from now.
    pub(super) fn holds_up(
        &self,
        group: &mut Group,
        members: &Slab<Member>,
        window: Window,
    ) -> bool {
        if self.sources.clock.at(self.now) < group.settles_at {
            return true;
        }
        let fallback = group.interval_or(window.length());
        if window.end > group.waits_for_all_until {
            let is_awaited =
                |index: &&u32| self.is_awaited(&members[**index as usize], window, fallback);
            let negligible = group.members.len() / NEGLIGIBLE_ONE_IN;
            if group.members.iter().filter(is_awaited).nth(negligible).is_none() {
                return false;
            }
            group.waits_for_all_until = self.now + self.max_wait;
        }
        self.awaits_any(group, members, window, fallback)
    }

    /// Whether any member of a group is awaited. The search starts at the member that it last found,
    /// so it takes one step for as long as that member is missing.
    pub(super) fn awaits_any(
        &self,
        group: &mut Group,
        members: &Slab<Member>,
        window: Window,
        fallback: Duration,
    ) -> bool {
        let first = group.awaited_position.min(group.members.len());
        for position in (first..group.members.len()).chain(0..first) {
            if self.is_awaited(&members[group.members[position] as usize], window, fallback) {
                group.awaited_position = position;
                return true;
            }
        }
        false
    }

    /// Whether a sample of a member may still arrive that no other of its senders makes up for.
    /// `fallback` is the interval of a series that has had only one sample.
    fn is_awaited(&self, member: &Member, window: Window, fallback: Duration) -> bool {
        if member.last.time > window.end {
            return false;
        }
        let mut covered_since = Timestamp(u64::MAX);
        let mut awaited_after = Timestamp(u64::MAX);
        let mut longest_interval = Duration::ZERO;
        for input in member.inputs() {
            let interval =
                input.expected_interval(self.sources.interval(input.source)).unwrap_or(fallback);
            longest_interval = longest_interval.max(interval);
            match self.coverage(input, interval, window) {
                Coverage::Since(time) => covered_since = covered_since.min(time),
                Coverage::AwaitedAfter(time) => awaited_after = awaited_after.min(time),
                Coverage::Partial => {}
            }
        }
        covered_since > awaited_after.max(window.start) + longest_step(longest_interval)
    }

    fn coverage(&self, input: &Input, interval: Duration, window: Window) -> Coverage {
        if !input.is_regular() {
            return Coverage::Partial;
        }
        let is_awaited =
            |last| self.sources.is_awaited(input.source, last, interval, self.max_wait, self.now);
        // A sample that is due just after the end may be stamped just before it.
        let latest_due = window.end + (interval / 10).min(self.grace);
        let mut last = input.is_live.then_some(input.last_time);
        let mut since = Timestamp(0);
        for next in &input.held {
            match last {
                Some(last) if last + interval > latest_due => return Coverage::Since(since),
                Some(last) if next.time <= last + longest_step(interval) => {}
                Some(last) => {
                    // The request with the missing samples may be retried while its source's other
                    // requests get through.
                    let retried_by =
                        next.time + reorder_wait(next.time.since(last)).min(self.max_wait);
                    if next.time - interval > window.start
                        && (self.now < retried_by || is_awaited(last))
                    {
                        return Coverage::AwaitedAfter(last);
                    }
                    since = next.time;
                }
                None => since = next.time,
            }
            if next.time > window.end {
                return Coverage::Since(since);
            }
            last = next.has_value().then_some(next.time);
        }
        match last {
            Some(last) if last + interval > latest_due => Coverage::Since(since),
            Some(last) if is_awaited(last) => Coverage::AwaitedAfter(last),
            _ => Coverage::Partial,
        }
    }
}
