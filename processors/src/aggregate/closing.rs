//! Closes one window of one group: sends its results, and forgets the series that have ended.

use gpupipe_model::store::Store;
use gpupipe_model::time::{EXPIRY, MILLISECOND};
use gpupipe_model::{Batch, Timestamp};

use super::completeness::Shares;
use super::input::Input;
use super::member_end::WindowEnd;
use super::output::InputKind;
use super::state::{Aggregate, State};
use super::target::Target;
use super::waiting::Waiting;
use super::windows::{MAX_BACKLOG, Window};

/// The memory that is reckoned for one entry of [`State::baselines`], with the table's spare room.
const BYTES_PER_BASELINE: usize = 64;

/// A window that is to close, and how.
#[derive(Clone, Copy)]
pub(super) struct Closing {
    window: Window,
    /// The time up to which series count as live.
    cutoff: Timestamp,
    /// The time that the results bear.
    timestamp: Timestamp,
    /// Whether a group that has no results gets stale markers.
    ends_outputs: bool,
}

impl Closing {
    /// Closes a window that is over.
    pub(super) fn at_end(window: Window) -> Self {
        Self { window, cutoff: window.end, timestamp: window.end, ends_outputs: true }
    }
}

impl Aggregate {
    pub(super) fn close_window(
        &mut self,
        index: u32,
        closing: Closing,
        out: &mut Batch,
        store: &Store,
        now: Timestamp,
    ) {
        let Closing { window, cutoff, timestamp, ends_outputs } = closing;
        let bytes_before = self.state.histogram_bytes_in(index);
        self.finish_members(index, closing, store, now);

        let State { groups, completeness, windows, .. } = &mut self.state;
        let group = &mut groups.all[index as usize];
        let accumulator = group.take_window(window);
        if let Some(accumulator) = &accumulator
            && let Some(rule) = completeness.get_mut(group.rule)
        {
            let observed = Window { start: window.start.max(rule.observed_since), end: cutoff };
            rule.add(
                timestamp,
                group.input_kind,
                Shares::of(accumulator, window, observed),
                windows,
            );
        }
        let has_result = accumulator.as_ref().is_some_and(|open| open.has_result());
        match accumulator {
            Some(accumulator) if has_result => {
                group.send_results(accumulator, window, timestamp, out)
            }
            _ if ends_outputs => group.send_stale_markers(timestamp, out),
            _ => {}
        }
        if !has_result {
            self.state.skip_silence(index);
        }
        let other_bytes = self.state.histogram_bytes.saturating_sub(bytes_before);
        self.state.histogram_bytes = other_bytes + self.state.histogram_bytes_in(index);
    }

    /// Completes every member's part in a group's closing window.
    fn finish_members(&mut self, index: u32, closing: Closing, store: &Store, now: Timestamp) {
        let Closing { window, cutoff, .. } = closing;
        let State { groups, members, windows, sources, failures, started_at, held_samples, .. } =
            &mut self.state;
        let group = &mut groups.all[index as usize];
        let fallback = group.interval_or(window.length());
        let mut list = std::mem::take(&mut group.members);
        let mut target = Target { group, windows, started_at: started_at.unwrap_or(now) };
        for &index in &list {
            let member = &mut members[index as usize];
            let held = member.held_samples();
            if held > 0 {
                for input in member.inputs_mut() {
                    input.learn_interval(sources.interval(input.source));
                }
                member.release_until(cutoff, &mut target);
                *held_samples = held_samples.saturating_sub(held - member.held_samples());
            }
            let interval = member.leader.interval.usual();
            target.group.interval = interval.or(target.group.interval);
            sources.set_interval(member.leader.source, interval);
        }

        let waiting = Waiting { sources, grace: self.grace, max_wait: self.max_wait, now };
        let end = WindowEnd { window, cutoff, fallback, waiting, failures, store };
        let (mut expired, mut shared) = (Vec::new(), Vec::new());
        list.retain(|&index| {
            let member = &mut members[index as usize];
            end.finish(member, &mut target);
            if end.has_expired(member) {
                expired.push(index);
                return false;
            }
            if member.last.has_value() && member.inputs().skip(1).any(has_stopped) {
                shared.push(index);
            }
            true
        });
        target.group.members = list;
        for index in shared {
            self.remove_stopped_standbys(index);
        }
        for index in expired {
            self.keep_baseline(index, store);
            self.remove_member(index);
        }
    }

    fn remove_stopped_standbys(&mut self, index: u32) {
        let members = &mut self.state.members;
        let stopped = members[index as usize].inputs().skip(1).filter(|input| has_stopped(input));
        for series in stopped.filter_map(|input| input.series).collect::<Vec<_>>() {
            self.plans.unlink(series, index, members);
        }
        members[index as usize].standbys.take_if(|standbys| {
            standbys.retain(|standby| !has_stopped(standby));
            standbys.is_empty()
        });
    }

    /// Remembers the last value of an expired member's counter, so that what it gains before it returns
    /// still counts. Baselines may take a sixteenth of the store's memory.
    fn keep_baseline(&mut self, index: u32, store: &Store) {
        let State { members, baselines, fingerprints, .. } = &mut self.state;
        let member = &members[index as usize];
        let (Some(series), Some(counter)) = (member.leader.series, &member.leader.counter) else {
            return;
        };
        let fingerprint = fingerprints.of(&store.view(series));
        // A card's counter that has ended may go on under another holder's labels, and count there.
        let may_count_elsewhere = member.card.is_some() && !member.last.has_value();
        if may_count_elsewhere || counter.state.heap_bytes() > 0 {
            baselines.remove(&fingerprint);
        } else if baselines.len() * BYTES_PER_BASELINE < store.max_bytes() / 16 {
            baselines.insert(fingerprint, counter.state.clone());
        } else {
            self.metrics.unkept_baselines.add(1);
        }
    }

    /// Removes a member that is no longer on its group's list.
    fn remove_member(&mut self, index: u32) {
        let members = &mut self.state.members;
        let inputs = members[index as usize].inputs();
        for series in inputs.filter_map(|input| input.series).collect::<Vec<_>>() {
            self.plans.unlink(series, index, members);
        }
        self.plans.remove_card(index, members);
        members.remove(index as usize);
    }

    /// Closes all windows of a group that have data, without waiting, and ends no output series.
    ///
    /// The windows that are not due are stamped with the present, a millisecond apart, and not with
    /// their ends. Another process may close the same windows, and a series must not get two values
    /// for one time.
    pub(super) fn close_all_windows(
        &mut self,
        index: u32,
        out: &mut Batch,
        store: &Store,
        now: Timestamp,
    ) {
        let State { groups, members, windows, .. } = &self.state;
        let inputs = groups.all[index as usize]
            .members
            .iter()
            .flat_map(|&index| members[index as usize].inputs());
        let newest = inputs.map(Input::newest).max().unwrap_or_default();
        let due_until = windows.floor(now - self.grace);
        let mut timestamp = now.max(due_until + MILLISECOND);
        let mut stamped_until = due_until;
        loop {
            let State { groups, windows, .. } = &self.state;
            let group = &groups.all[index as usize];
            let window = group.next_window(windows);
            if window.start >= newest && group.accumulators.is_empty() {
                return;
            }
            let mut closing = Closing { ends_outputs: false, ..Closing::at_end(window) };
            if window.end > due_until {
                while stamped_until < window.start {
                    stamped_until = windows.after(stamped_until).end;
                    timestamp = timestamp + MILLISECOND;
                }
                closing.timestamp = timestamp;
                closing.cutoff = window.end.min(now.max(newest + MILLISECOND));
            }
            self.close_window(index, closing, out, store, now);
        }
    }
}

/// Whether a standby has ended or fallen silent.
fn has_stopped(standby: &Input) -> bool {
    !standby.is_live && standby.held.is_empty()
}

impl State {
    /// Skips the windows in the middle of a very long silence of a whole group, such as weeks in which
    /// gpupipe was down. They would have no results, and closing each would stall the pipeline.
    fn skip_silence(&mut self, index: u32) {
        let group = &mut self.groups.all[index as usize];
        let mut resumes_at = group.accumulators.first().map(|open| open.window_end);
        for &index in &group.members {
            let member = &self.members[index as usize];
            let next = match member.oldest_held() {
                _ if member.last.time > group.closed_until => member.last.time,
                Some((_, held)) if member.last.time + EXPIRY <= group.closed_until => held.time,
                _ => return,
            };
            resumes_at = Some(resumes_at.map_or(next, |earliest| earliest.min(next)));
        }
        if let Some(time) = resumes_at {
            group.closed_until = group.closed_until.max(self.windows.floor(time - MAX_BACKLOG));
        }
    }

    /// The memory of the histograms in one group and its members.
    fn histogram_bytes_in(&self, index: u32) -> usize {
        let group = &self.groups.all[index as usize];
        if group.input_kind != InputKind::Buckets {
            return 0;
        }
        let members =
            group.members.iter().map(|&index| self.members[index as usize].histogram_bytes());
        group.histogram_bytes() + members.sum::<usize>()
    }
}
