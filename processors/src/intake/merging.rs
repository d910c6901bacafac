//! Chooses the points of one merged series from those of its replicas.
//!
//! The points of the target's leader go straight through. Any other point waits, and is discarded
//! when a later one is forwarded. If the leader misses a point instead, the waiting ones are
//! forwarded, so the series goes on with no gap and in order.

use gpupipe_model::{Point, Timestamp};

use super::copies::is_gap;
use super::failover::Next;
use super::kept_point::KeptPoint;
use super::routes::Replica;
use super::series::{Call, MergedSeries, Role, Waiting};
use super::splice::level_of;
use super::target::Target;

/// The most points that wait in one series.
const MAX_WAITING: usize = 512;

impl MergedSeries {
    /// Takes a replica's point of the output series. Returns whether the passing of time may now
    /// release anything.
    pub(super) fn add(
        &mut self,
        replica: Replica,
        point: Point<'_>,
        target: &mut Target,
        call: &mut Call<'_>,
    ) -> bool {
        self.heard = call.served;
        let arrival = self.copies.observe(replica, point, call.now, call.served);
        target.progress.observe_scrape(replica, point, call.now, call.served);
        let level = level_of(point);
        // With no previous point of the replica, only a deep fall is taken for a reset.
        let has_fallen = level < arrival.previous_level.unwrap_or(self.splice.level / 2.0);
        let is_only_copy = self.copies.len() == 1;

        if point.time <= self.last {
            let may_pass =
                (arrival.is_out_of_order || point.time < self.first) && !point.is_stale();
            if is_only_copy || may_pass && self.claim_late(replica, point.time, target) {
                call.out.push(point);
            }
        } else if point.is_stale() {
            let is_alone = is_only_copy && (self.is_live || !target.has_followers);
            if is_alone
                && self.waiting.is_empty()
                && !arrival.is_out_of_order
                && !self.awaits_before_marker(point.time, target, call)
            {
                self.end(point, call);
            }
        } else if self.role == Role::Up && level == 0.0 && self.is_up_elsewhere(point.time, call) {
            // The target is up, and only this replica has failed to reach it.
        } else if self.goes_straight_through(replica, point, target, call) {
            self.forward(replica, point, has_fallen, target, call);
        } else {
            self.keep(Waiting { replica, point: KeptPoint::new(point), has_fallen }, target, call);
        }
        self.review(target, call)
    }

    fn goes_straight_through(
        &self,
        replica: Replica,
        point: Point<'_>,
        target: &Target,
        call: &Call<'_>,
    ) -> bool {
        let is_first = |other: &Waiting| {
            other.point.time > point.time
                || !self.is_chosen(other.replica, other.point.time, target, call)
        };
        self.is_chosen(replica, point.time, target, call)
            && self.waiting.iter().all(is_first)
            && self.missed_before(replica, point.start, point.time, target).is_none()
            && self.gap_wait(replica, point.time, target, call).is_none()
    }

    fn is_up_elsewhere(&self, time: Timestamp, call: &Call<'_>) -> bool {
        let interval = self.copies.interval();
        let mut live = self.copies.live(call.served);
        live.any(|copy| {
            copy.level > 0.0 && !is_gap(copy.last, time, interval) && copy.last <= time + interval
        })
    }

    /// Whether a point that is out of order, or from before the series' first, is forwarded.
    fn claim_late(&self, replica: Replica, time: Timestamp, target: &mut Target) -> bool {
        if self.copies.has(target.owner(time)) {
            target.claim(replica, time, self.copies.interval())
        } else {
            replica == self.replica
        }
    }

    /// Adds a point to those that wait, unless it is a repeat or there is no room.
    fn keep(&mut self, new: Waiting, target: &mut Target, call: &mut Call<'_>) {
        let time = new.point.time;
        let position = self.waiting.partition_point(|other| other.point.time <= time);
        let earlier = self.waiting[..position].iter().rev();
        if earlier.take_while(|other| other.point.time == time).any(|o| o.replica == new.replica) {
            return;
        }
        call.waiting_bytes += new.point.bytes();
        if self.waiting.len() < 4 {
            self.waiting.reserve_exact(1);
        }
        self.waiting.insert(position, new);

        let max_bytes = call.store.max_bytes() / 4;
        let is_full = |series: &Self, call: &Call<'_>| {
            series.waiting.len() > MAX_WAITING || call.waiting_bytes > max_bytes
        };
        if is_full(self, call) {
            let was_forced = std::mem::replace(&mut call.is_forced, true);
            self.review(target, call);
            call.is_forced = was_forced;
        }
        if is_full(self, call)
            && let Some(newest) = self.waiting.pop()
        {
            call.waiting_bytes -= newest.point.bytes();
        }
    }

    /// Forwards the waiting points and the stale marker that have become due. Returns whether the
    /// passing of time may release more.
    pub(super) fn review(&mut self, target: &mut Target, call: &mut Call<'_>) -> bool {
        let before = call.out.len();
        let is_waiting = loop {
            match self.next(target, call) {
                Next::Forward(position) => {
                    let Waiting { replica, point, has_fallen } = self.waiting.remove(position);
                    call.waiting_bytes -= point.bytes();
                    self.forward(replica, point.point(self.output), has_fallen, target, call);
                }
                Next::Wait => break true,
                Next::Idle => break self.end_if_due(target, call),
            }
        };
        call.released += call.out.len() - before;
        is_waiting
    }
}
