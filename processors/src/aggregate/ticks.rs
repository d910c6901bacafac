//! What a tick does: it closes the windows that are due and await nothing, and forgets unused state.

use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::time::{EXPIRY, SWEEP_INTERVAL};
use gpupipe_model::{Batch, Timestamp};

use super::closing::Closing;
use super::schedule::Recovery;
use super::state::{Aggregate, State};
use super::waiting::Waiting;
use super::windows::Window;

/// The number of members after which a tick closes no further window, so that a long backlog does
/// not stall the pipeline.
const MEMBERS_PER_TICK: usize = 1 << 20;
/// How long the last value of a counter that has left its group is remembered.
const BASELINE_RETENTION: Duration = Duration::from_secs(24 * 3600);

impl Aggregate {
    pub(super) fn close_due_windows(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.state.begin(now);
        self.start_recovery(now);
        if !self.is_recovering(now) {
            self.state.make_due(now - self.grace);
        }

        let mut closed_until = vec![self.state.schedule.due_until; self.rules.len()];
        let mut budget = MEMBERS_PER_TICK;
        let group_count = self.state.groups.all.len();
        let mut due_groups = std::mem::take(&mut self.state.schedule.due_groups);
        due_groups.retain(|&index| {
            let Some(open) = self.close_group_windows(index, &mut budget, out, store, now) else {
                return false;
            };
            let rule = &mut closed_until[self.state.groups.all[index as usize].rule];
            *rule = open.start.min(*rule);
            true
        });
        self.state.schedule.due_groups = due_groups;
        if self.state.groups.all.len() < group_count {
            self.plans.retry_left_out();
        }

        let State { completeness, windows, .. } = &mut self.state;
        for (index, (rule, until)) in completeness.iter_mut().zip(closed_until).enumerate() {
            while let Some((time, ratio)) = rule.take_point(until, windows) {
                self.ratio_labels.send(index, time, ratio, out, store);
            }
        }
        if now.since(self.state.schedule.swept_at) >= SWEEP_INTERVAL {
            self.state.schedule.swept_at = now;
            self.state.sweep();
        }
    }

    /// Closes a group's due windows, and returns the first that has to stay open. Removes a group that
    /// has nothing left to send.
    fn close_group_windows(
        &mut self,
        index: u32,
        budget: &mut usize,
        out: &mut Batch,
        store: &Store,
        now: Timestamp,
    ) -> Option<Window> {
        loop {
            let State { groups, members, windows, sources, schedule, .. } = &mut self.state;
            let group = &mut groups.all[index as usize];
            if group.members.is_empty() && group.accumulators.is_empty() && !group.is_emitting {
                groups.remove(index);
                return None;
            }
            let window = group.next_window(windows);
            if window.end > schedule.due_until {
                group.is_due = false;
                return None;
            }
            let waiting = Waiting { sources, grace: self.grace, max_wait: self.max_wait, now };
            if *budget == 0 || waiting.holds_up(group, members, window) {
                return Some(window);
            }
            *budget = budget.saturating_sub(group.members.len() + 1);
            self.close_window(index, Closing::at_end(window), out, store, now);
        }
    }

    /// Starts or extends a recovery, if service has been paused for longer than `grace`.
    fn start_recovery(&mut self, now: Timestamp) {
        let State { schedule, groups, windows, sources, .. } = &mut self.state;
        let until = windows.floor(now);
        if std::mem::take(&mut schedule.paused) <= self.grace || until <= schedule.due_until {
            return;
        }
        let served = sources.clock.at(now);
        let under_way = schedule.recovery.as_ref();
        schedule.recovery = Some(Recovery {
            until,
            earliest_end: served + self.grace,
            latest_end: under_way
                .map_or(served + self.max_wait.max(self.grace), |recovery| recovery.latest_end),
            groups: groups.all.iter().map(|(index, _)| index as u32).collect(),
        });
    }

    /// Whether a recovery is under way. Ends one whose sources have all caught up.
    fn is_recovering(&mut self, now: Timestamp) -> bool {
        let State { schedule, groups, members, sources, windows, .. } = &mut self.state;
        let Some(recovery) = &mut schedule.recovery else { return false };
        let waiting = Waiting { sources, grace: self.grace, max_wait: self.max_wait, now };
        let last_window = windows.containing(recovery.until);
        let span = Window { start: schedule.due_until, ..last_window };
        while let Some(&index) = recovery.groups.last() {
            if let Some(group) = groups.all.get_mut(index as usize)
                && waiting.awaits_any(group, members, span, group.interval_or(last_window.length()))
            {
                break;
            }
            recovery.groups.pop();
        }
        let served = sources.clock.at(now);
        let has_caught_up = recovery.groups.is_empty() && served >= recovery.earliest_end;
        if has_caught_up || served >= recovery.latest_end {
            schedule.recovery = None;
        }
        schedule.recovery.is_some()
    }
}

impl State {
    /// Makes the windows that end by `time` due.
    fn make_due(&mut self, time: Timestamp) {
        let due_until = self.windows.floor(time);
        if due_until > self.schedule.due_until {
            self.schedule.due_until = due_until;
            for (index, group) in self.groups.all.iter_mut() {
                self.schedule.add_due_group(index as u32, group);
            }
        }
    }

    /// The time up to which every group has closed its windows.
    fn closed_until(&self) -> Timestamp {
        let due = self.schedule.due_groups.iter().map(|&index| &self.groups.all[index as usize]);
        due.map(|group| group.next_window(&self.windows).start)
            .fold(self.schedule.due_until, Timestamp::min)
    }

    /// Forgets the sources, cards, failures and baselines that no member needs.
    fn sweep(&mut self) {
        let closed_until = self.closed_until();
        let members = &self.members;
        self.sources.sweep(|keep| {
            for input in members.iter().flat_map(|(_, member)| member.inputs()) {
                keep(input.source);
            }
        });
        self.cards.retain(members.iter().filter_map(|(_, member)| member.card));
        self.failures.forget_before(closed_until - EXPIRY);
        self.baselines.retain(|_, counter| closed_until.since(counter.time()) < BASELINE_RETENTION);
        self.imported_members.retain(|_, index| {
            members.get(*index as usize).is_some_and(|member| member.leader.series.is_none())
        });
        self.measure();
    }
}
