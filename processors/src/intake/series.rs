//! The state of one merged series, and how its points and its stale marker are forwarded.

use std::time::Duration;

use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::copies::Copies;
use super::kept_point::KeptPoint;
use super::routes::Replica;
use super::splice::{Splice, Step};
use super::target::Target;
use crate::stored::is_default;

/// What one call works with.
pub(super) struct Call<'a> {
    pub out: &'a mut Batch,
    pub store: &'a Store,
    pub now: Timestamp,
    /// The service time.
    pub served: Timestamp,
    /// Whether nothing is waited for, because memory is short or the state is being discarded.
    pub is_forced: bool,
    /// The memory of the waiting points of all series.
    pub waiting_bytes: usize,
    /// The number of points in `out` that did not come straight from the input.
    pub released: usize,
    /// Whether the series has changed its target's leader.
    pub has_switched: bool,
    /// Whether the series has left a gap in its target's forwarded scrapes.
    pub has_left_gap: bool,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Waiting {
    pub replica: Replica,
    pub point: KeptPoint,
    /// Whether the point is lower than its replica's previous one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_fallen: bool,
}

/// What a series is, where that changes how its copies are merged.
#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
pub(super) enum Role {
    #[default]
    Plain,
    Delta,
    /// Prometheus's `up`, which is 0 when one replica's scrape has failed.
    Up,
}

/// One output series, and its replicas' copies.
#[derive(Deserialize, Serialize)]
pub(super) struct MergedSeries {
    pub output: SeriesId,
    /// The position of the series' target.
    pub target: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
    /// The service time at which a point last arrived.
    pub heard: Timestamp,
    /// The time of the first forwarded point.
    pub first: Timestamp,
    /// The time and the replica of the newest forwarded point.
    pub last: Timestamp,
    pub replica: Replica,
    /// Whether that point exists and is not a stale marker.
    pub is_live: bool,
    pub copies: Copies,
    pub splice: Splice,
    /// The points after `last` that have not been forwarded, in order of time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting: Vec<Waiting>,
    /// The service time since which a point has been due.
    #[serde(default, skip_serializing_if = "is_default")]
    pub blocked_since: Option<Timestamp>,
    /// Whether the series is in the list of those that a tick reviews.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_listed: bool,
}

impl MergedSeries {
    /// Creates a series that is taken to have its target's `interval`, until its own is known.
    pub(super) fn new(
        output: SeriesId,
        view: SeriesView<'_>,
        target: u32,
        interval: Duration,
    ) -> Self {
        let role = match &*view.metric.name {
            _ if view.metric.kind.is_delta() => Role::Delta,
            "up" => Role::Up,
            _ => Role::Plain,
        };
        Self {
            output,
            target,
            role,
            heard: Timestamp(0),
            first: Timestamp(0),
            last: Timestamp(0),
            replica: Replica::default(),
            is_live: false,
            copies: Copies::expecting(interval),
            splice: Splice::default(),
            waiting: Vec::new(),
            blocked_since: None,
            is_listed: false,
        }
    }

    /// Forwards a point that is later than the last, and is not a stale marker.
    pub(super) fn forward(
        &mut self,
        replica: Replica,
        point: Point<'_>,
        has_fallen: bool,
        target: &mut Target,
        call: &mut Call<'_>,
    ) {
        let interval = self.copies.interval();
        if replica == target.owner(point.time) {
            call.has_left_gap |= target.has_gap_before(point.time) && target.allows_review();
            target.interval = self.copies.known_interval().unwrap_or(target.interval);
            let usual = if target.interval.is_zero() { interval } else { target.interval };
            target.record(replica, point.time, usual, call.served);
        }
        let last = self.is_live.then_some(self.last);
        let step = Step { last, interval, is_new_replica: replica != self.replica, has_fallen };
        let spliced = match self.role {
            Role::Delta => self.splice.next_delta(point, step),
            Role::Plain | Role::Up => self.splice.next_total(point, step, call.store),
        };
        self.replica = replica;
        if let Some(point) = spliced {
            self.is_live = true;
            self.emit(point, call);
        }
    }

    /// The time of the marker with which the series would end. One that is part of a forwarded page
    /// comes first, so that a series ends when the one that replaces it begins.
    pub(super) fn marker(&self, target: &Target) -> Option<Timestamp> {
        let ended = self.copies.ended_after(self.last);
        let best = ended.max_by_key(|copy| {
            (target.has_scrape_at(copy.replica, copy.last), copy.replica == self.replica, copy.last)
        });
        best.map(|copy| copy.last)
    }

    /// Ends the series if every live replica has ended it. Returns whether a marker still waits.
    pub(super) fn end_if_due(&mut self, target: &Target, call: &mut Call<'_>) -> bool {
        // A series that has had no point here may still be live in the backend, from an earlier run.
        let may_end = self.is_live || self.last == Timestamp(0) && self.copies.len() > 1;
        let Some(time) = self.marker(target).filter(|_| may_end) else {
            return false;
        };
        if self.copies.live(call.served).next().is_none()
            && !self.awaits_before_marker(time, target, call)
        {
            self.end(Point::stale(self.output, time), call);
            return false;
        }
        true
    }

    /// Forwards a stale marker.
    pub(super) fn end(&mut self, marker: Point<'_>, call: &mut Call<'_>) {
        self.is_live = false;
        self.emit(marker, call);
    }

    /// Adds a point to the output, and discards the waiting points that it makes needless.
    fn emit(&mut self, point: Point<'_>, call: &mut Call<'_>) {
        call.out.push(point);
        if self.last == Timestamp(0) {
            self.first = point.time;
        }
        self.last = point.time;
        self.blocked_since = None;
        let passed = self.waiting.partition_point(|waiting| waiting.point.time <= point.time);
        for waiting in self.waiting.drain(..passed) {
            call.waiting_bytes -= waiting.point.bytes();
        }
    }

    /// Frees the memory that a backlog has left.
    pub(super) fn shrink(&mut self) {
        self.waiting.shrink_to(4);
    }

    /// The memory of the waiting points.
    pub(super) fn waiting_bytes(&self) -> usize {
        self.waiting.iter().map(|waiting| waiting.point.bytes()).sum()
    }
}
