//! Decides which waiting point a merged series forwards next, and when another replica takes over.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::time::{LOOKBACK, MILLISECOND};

use super::clocks::TOLERANCE;
use super::copies::{Copies, RETRY_WAIT, SPLIT_WAIT, is_gap};
use super::routes::Replica;
use super::series::{Call, MergedSeries, Role, Waiting};
use super::target::Target;

/// How long a line is waited for while its sender's shards are catching up.
const LAGGING_WAIT: Duration = Duration::from_secs(30);
/// How long a new series is waited for after the leader has sent later scrapes without it.
const PASSED_WAIT: Duration = Duration::from_secs(1);

/// What a series does next.
pub(super) enum Next {
    /// Forwards the waiting point at this position.
    Forward(usize),
    /// Waits for time to pass, or for another point.
    Wait,
    /// Does nothing until another point comes.
    Idle,
}

impl MergedSeries {
    /// Finds the waiting point to forward. If it is not the expected replica's, that point's replica
    /// becomes the target's leader.
    pub(super) fn next(&mut self, target: &mut Target, call: &mut Call<'_>) -> Next {
        let is_chosen = |w: &Waiting| self.is_chosen(w.replica, w.point.time, target, call);
        let chosen = self.waiting.iter().position(is_chosen);
        let mut position = match chosen {
            Some(position) => position,
            None => match self.failover(target, call) {
                Next::Forward(position) => position,
                Next::Idle => return self.fill_gap(target, call),
                Next::Wait => return Next::Wait,
            },
        };
        let Waiting { replica, point, .. } = &self.waiting[position];
        if let Some(missed) = self.missed_before(*replica, point.start, point.time, target) {
            position = missed;
        }
        let (replica, time) = (self.waiting[position].replica, self.waiting[position].point.time);
        if self.gap_wait(replica, time, target, call).is_some_and(|wait| self.waited(call) < wait) {
            return Next::Wait;
        }
        if chosen != Some(position) {
            if chosen.is_none()
                && let Some(expected) = self.expected(time, target, call)
            {
                self.copies.give_up_on(expected);
            }
            // Short-lived series that only one replica saw must not keep changing the leader.
            let may_switch = call.served.since(target.switched) >= LOOKBACK;
            if self.is_live || may_switch || target.is_leader_silent(call.served) {
                call.has_switched |= target.switch_to(replica, call.served);
            }
        }
        Next::Forward(position)
    }

    /// Finds a waiting point that is not yet due, but is from a scrape that the leader has missed. It is
    /// the last of a series that ended in the gap, and so no later point would release it.
    fn fill_gap(&self, target: &Target, call: &Call<'_>) -> Next {
        let interval = self.copies.interval();
        let marker = self.marker(target).filter(|_| self.copies.live(call.served).next().is_none());
        let gap_end = marker.filter(|&end| is_gap(self.last, end, interval)).unwrap_or_default();
        let is_missed = |waiting: &Waiting| {
            let time = waiting.point.time;
            target.has_gap_at(time) || (self.last + interval / 2..gap_end).contains(&time)
        };
        self.waiting.iter().position(is_missed).map_or(Next::Idle, Next::Forward)
    }

    /// The time of the point after the last, less a margin for jitter.
    fn next_due(&self) -> Timestamp {
        let interval = self.copies.interval();
        self.last + interval - interval / 50
    }

    /// How long a point has been due. The first call starts the wait.
    fn waited(&mut self, call: &Call<'_>) -> Duration {
        call.served.since(*self.blocked_since.get_or_insert(call.served))
    }

    /// The replica from which the point at `time` should come, unless none of those has a live copy.
    fn expected(&self, time: Timestamp, target: &Target, call: &Call<'_>) -> Option<Replica> {
        let replicas = [target.owner(time), self.replica, target.leader];
        replicas.into_iter().find(|&replica| self.copies.is_live(replica, call.served))
    }

    /// Whether the point of `replica` at `time` is the one to forward.
    pub(super) fn is_chosen(
        &self,
        replica: Replica,
        time: Timestamp,
        target: &Target,
        call: &Call<'_>,
    ) -> bool {
        if replica == target.owner(time) {
            return true;
        }
        // A series that has stopped with no marker keeps another replica's copy of its last scrape.
        let is_left_over = replica != self.replica
            && time < self.next_due()
            && is_gap(time, target.newest(), self.copies.interval());
        self.is_live
            && !is_left_over
            && self.expected(time, target, call).unwrap_or(self.replica) == replica
    }

    /// Decides whether a replica that is not chosen takes over, because it has a point that the
    /// chosen one should have sent by now.
    fn failover(&mut self, target: &Target, call: &Call<'_>) -> Next {
        let interval = self.copies.interval();
        let due = if self.is_live { self.next_due() } else { Timestamp(0) };
        let Some(overdue) = self.waiting.iter().find(|waiting| waiting.point.time >= due) else {
            self.blocked_since = None;
            return Next::Idle;
        };
        let (replica, time) = (overdue.replica, overdue.point.time);
        let take_over = Next::Forward(self.first_of(replica));
        if call.is_forced {
            return take_over;
        }
        let is_lagging = target.has_lagging_lines(call.served);

        if !self.is_live {
            let waited = self.waited(call);
            let has_passed =
                !target.interval.is_zero() && target.newest() >= time + target.interval;
            let wait = match (is_lagging, has_passed) {
                (true, _) => target.interval + LAGGING_WAIT,
                (false, true) => PASSED_WAIT,
                (false, false) => target.interval + SPLIT_WAIT,
            };
            let is_due = waited >= wait || target.is_leader_silent(call.served);
            return if is_due { take_over } else { Next::Wait };
        }
        if self.expected(time, target, call).is_none() {
            // The rest of a new leader's page may still be on its way.
            let is_leader_new = call.served.since(target.switched) < interval.min(SPLIT_WAIT);
            return if is_leader_new { Next::Wait } else { take_over };
        }
        // A replica whose clock is ahead does not show that one which is on time has missed anything.
        let present = call.now + TOLERANCE;
        let is_evidence = |time: Timestamp| time <= present || self.last > present;
        if !is_evidence(time) {
            return Next::Wait;
        }
        let has_sent_other_lines = target.newest() > self.last + interval / 2;
        let second = self.waiting.iter().find(|waiting| waiting.point.time >= due + interval);
        if !has_sent_other_lines && second.is_some_and(|second| is_evidence(second.point.time)) {
            return take_over;
        }
        let wait = if is_lagging { LAGGING_WAIT } else { interval.min(SPLIT_WAIT) };
        if self.waited(call) >= wait { take_over } else { Next::Wait }
    }

    /// The position of the oldest waiting point of a replica that has one.
    fn first_of(&self, replica: Replica) -> usize {
        self.waiting.iter().position(|waiting| waiting.replica == replica).unwrap_or_default()
    }

    /// The position of another replica's waiting point, if that replica has what `replica` missed
    /// before its point from `start` to `time`.
    pub(super) fn missed_before(
        &self,
        replica: Replica,
        start: Timestamp,
        time: Timestamp,
        target: &Target,
    ) -> Option<usize> {
        let interval = self.copies.interval();
        let missed = if !self.is_live && target.has_gap_before(time) {
            Timestamp(0)..=time - MILLISECOND
        } else if !self.is_live {
            Timestamp(0)..=time - interval - interval / 2
        } else if self.role == Role::Delta && start != Timestamp(0) && start < time {
            self.last..=start
        } else if is_gap(self.last + interval, time, interval)
            && target.has_scrape_before(replica, time)
        {
            // The series is back on the page, and another replica may just have seen it first.
            self.next_due()..=time - interval
        } else if is_gap(self.last, time, interval) {
            self.last + interval / 2..=time - MILLISECOND
        } else {
            return None;
        };
        let is_missed = |w: &&Waiting| w.replica != replica && missed.contains(&w.point.time);
        Some(self.first_of(self.waiting.iter().find(is_missed)?.replica))
    }

    /// How long to wait, if there is a gap before the point of `replica` at `time` that another replica
    /// may still fill. A new series may have begun in a gap of its target.
    pub(super) fn gap_wait(
        &self,
        replica: Replica,
        time: Timestamp,
        target: &Target,
        call: &Call<'_>,
    ) -> Option<Duration> {
        let interval = self.copies.interval();
        if call.is_forced || self.is_live && !is_gap(self.last, time, interval) {
            return None;
        }
        let longest = self.copies.max_silence() + RETRY_WAIT;
        let is_behind = |copies: &Copies| copies.has_other_behind(replica, time, call.served);
        if target.has_gap_before(time) && is_behind(&target.progress) {
            return Some(longest);
        }
        if !self.is_live {
            return None;
        }
        // If the replica had its previous scrape forwarded, the series was not on that page, unless it
        // is in a part of a backlog that has yet to come.
        let may_have_been_absent = target.has_scrape_before(replica, time);
        let is_backlog = is_gap(time, call.now, interval);
        if is_behind(&self.copies) && (is_backlog || !may_have_been_absent) {
            return Some(if may_have_been_absent { LAGGING_WAIT } else { longest });
        }
        // A series that began in a backlog may be in a shard that another replica has yet to send.
        let lacks_copy =
            target.progress.live(call.served).any(|other| !self.copies.has(other.replica));
        (lacks_copy && !may_have_been_absent).then_some(LAGGING_WAIT)
    }

    /// Whether the series waits to end with a marker at `time`, because a gap before it may be filled.
    pub(super) fn awaits_before_marker(
        &self,
        time: Timestamp,
        target: &Target,
        call: &Call<'_>,
    ) -> bool {
        let wait = self.gap_wait(self.replica, time, target, call);
        self.is_live && wait.is_some_and(|wait| call.served.since(self.heard) < wait)
    }
}
