//! What is known of each replica's copy of one series: how far it has come, and whether it is live.

use std::time::Duration;

use gpupipe_model::{Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::routes::Replica;
use super::splice::level_of;
use crate::stored::is_default;

/// The most replicas that are remembered for a series. Another replaces the one that is most behind.
const MAX_COPIES: usize = 8;
/// The interval that is assumed until a replica has sent a series twice.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);
/// The longest interval that is believed.
const MAX_INTERVAL: Duration = Duration::from_secs(3600);
/// The longest that a sender waits before it tries again, as vmagent does after an outage.
pub(super) const RETRY_WAIT: Duration = Duration::from_secs(75);
/// How far apart the parts of a page may arrive. Each of Prometheus's shards may keep its part for
/// five seconds.
pub(super) const SPLIT_WAIT: Duration = Duration::from_secs(6);

/// Whether a scrape is missing between those at `earlier` and `later`.
pub(super) fn is_gap(earlier: Timestamp, later: Timestamp, interval: Duration) -> bool {
    later > earlier + interval + interval / 2
}

/// One replica's copy of a series.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct SeriesCopy {
    pub replica: Replica,
    /// The time of the newest point.
    pub last: Timestamp,
    /// The time between the newest two values. Zero while it is unknown.
    step_millis: u32,
    /// The newest value, or the newest count of a histogram.
    pub level: f64,
    /// Whether the newest point is a stale marker.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_ended: bool,
    /// The service time since which only other replicas have sent the series.
    #[serde(default, skip_serializing_if = "is_default")]
    silent_since: Option<Timestamp>,
    /// Whether another replica has taken over since the newest point.
    #[serde(default, skip_serializing_if = "is_default")]
    is_overtaken: bool,
}

/// What a point is to the replica that sent it.
pub(super) struct Arrival {
    /// Whether the replica has already sent a later point.
    pub is_out_of_order: bool,
    /// The level of the replica's previous point, if it has one that is not a stale marker.
    pub previous_level: Option<f64>,
}

/// The copies of a series.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Copies {
    all: Vec<SeriesCopy>,
    /// The time between a replica's points. Zero while it is unknown.
    interval_millis: u32,
    /// When a point last arrived.
    arrived: Timestamp,
    /// The service time until which a replica that was silent before an outage may return with a
    /// backlog.
    #[serde(default, skip_serializing_if = "is_default")]
    returns_until: Timestamp,
}

impl Copies {
    /// Creates the copies of a series that is expected to have this `interval`, or zero if unknown.
    pub(super) fn expecting(interval: Duration) -> Self {
        Self { interval_millis: interval.min(MAX_INTERVAL).as_millis() as u32, ..Self::default() }
    }

    /// Records that `point` has arrived from `replica`.
    pub(super) fn observe(
        &mut self,
        replica: Replica,
        point: Point<'_>,
        now: Timestamp,
        served: Timestamp,
    ) -> Arrival {
        let previous_arrival = std::mem::replace(&mut self.arrived, now);
        if is_gap(previous_arrival, now, self.interval()) {
            self.resume(is_gap(point.time, now, self.interval()), served);
        }
        let position = self.all.iter().position(|copy| copy.replica == replica);
        let position = position.unwrap_or_else(|| self.add(replica));
        for copy in &mut self.all {
            copy.silent_since.get_or_insert(served);
        }
        let copy = &mut self.all[position];
        copy.silent_since = None;
        copy.is_overtaken = false;
        let arrival = Arrival {
            is_out_of_order: point.time < copy.last,
            previous_level: (!copy.is_ended).then_some(copy.level),
        };
        if point.time <= copy.last {
            return arrival;
        }
        if !copy.is_ended && !point.is_stale() {
            // It takes two steps in a row to move the estimate, so a gap or early scrape does not.
            let step = point.time.since(copy.last).min(MAX_INTERVAL);
            // A long step in a backlog may be one over scrapes that have yet to arrive. Of replicas
            // that are on time, at least one arrives this long after the others.
            let is_backlog = now.since(previous_arrival) < step / MAX_COPIES as u32;
            let step = step.as_millis() as u32;
            let previous = std::mem::replace(&mut copy.step_millis, step);
            self.interval_millis = match (self.interval_millis, previous) {
                (0, _) => step,
                (known, 0) => known.min(step),
                (known, _) if is_backlog => known.min(step.max(previous)),
                (known, _) => known.clamp(step.min(previous), step.max(previous)),
            };
        }
        (copy.last, copy.level, copy.is_ended) = (point.time, level_of(point), point.is_stale());
        arrival
    }

    /// Records a line of a scrape, where the copies are those of a whole page.
    #[inline]
    pub(super) fn observe_scrape(
        &mut self,
        replica: Replica,
        line: Point<'_>,
        now: Timestamp,
        served: Timestamp,
    ) {
        if !self.all.iter().any(|copy| copy.replica == replica && copy.last == line.time) {
            self.observe(replica, Point::sample(line.series, line.time, 0.0), now, served);
        }
    }

    /// Restarts the silence of the copies that were up to date when all of them fell silent, since an
    /// outage says nothing about any one replica. If the first to return has a backlog, the others
    /// are given the time that a sender may take to try again.
    #[cold]
    fn resume(&mut self, has_backlog: bool, served: Timestamp) {
        let max_silence = self.max_silence();
        let extra =
            if has_backlog { RETRY_WAIT.saturating_sub(max_silence) } else { Duration::ZERO };
        let newest = self.all.iter().map(|copy| copy.last).max().unwrap_or_default();
        for copy in &mut self.all {
            if newest.since(copy.last) < max_silence {
                copy.silent_since = Some(served + extra);
            } else if has_backlog {
                self.returns_until = served + RETRY_WAIT;
            }
        }
    }

    fn add(&mut self, replica: Replica) -> usize {
        if self.all.len() >= MAX_COPIES {
            self.all.sort_by_key(|copy| copy.last);
            self.all.remove(0);
        }
        self.all.reserve_exact(1);
        self.all.push(SeriesCopy { replica, is_ended: true, ..SeriesCopy::default() });
        self.all.len() - 1
    }

    /// The time between a replica's points, if it is known.
    pub(super) fn known_interval(&self) -> Option<Duration> {
        (self.interval_millis > 0).then(|| Duration::from_millis(self.interval_millis.into()))
    }

    pub(super) fn interval(&self) -> Duration {
        self.known_interval().unwrap_or(DEFAULT_INTERVAL)
    }

    /// How long a copy may be silent, while others are not, until it is no longer waited for.
    pub(super) fn max_silence(&self) -> Duration {
        let interval = self.interval();
        (interval * 4).clamp(SPLIT_WAIT, interval + RETRY_WAIT)
    }

    /// The copies that have neither ended nor fallen silent.
    fn reporting(&self, served: Timestamp) -> impl Iterator<Item = &SeriesCopy> {
        let max_silence = self.max_silence();
        self.all.iter().filter(move |copy| {
            !copy.is_ended && copy.silent_since.is_none_or(|at| served.since(at) < max_silence)
        })
    }

    /// The copies that have not ended, fallen silent or been overtaken.
    pub(super) fn live(&self, served: Timestamp) -> impl Iterator<Item = &SeriesCopy> {
        self.reporting(served).filter(|copy| !copy.is_overtaken)
    }

    /// Whether a replica other than `replica` may still send a scrape from before `time`.
    pub(super) fn has_other_behind(
        &self,
        replica: Replica,
        time: Timestamp,
        served: Timestamp,
    ) -> bool {
        let interval = self.interval();
        let is_behind = |copy: &SeriesCopy| {
            copy.replica != replica && !copy.is_ended && copy.last + interval + interval / 50 < time
        };
        if served < self.returns_until {
            return self.all.iter().any(is_behind);
        }
        self.reporting(served).any(is_behind)
    }

    pub(super) fn is_live(&self, replica: Replica, served: Timestamp) -> bool {
        self.live(served).any(|copy| copy.replica == replica)
    }

    /// Stops waiting for the copy of `replica` until its next point, except to fill a gap.
    pub(super) fn give_up_on(&mut self, replica: Replica) {
        if let Some(copy) = self.all.iter_mut().find(|copy| copy.replica == replica) {
            copy.is_overtaken = true;
        }
    }

    pub(super) fn has(&self, replica: Replica) -> bool {
        self.all.iter().any(|copy| copy.replica == replica)
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    /// The copies that have ended with a stale marker after `last`.
    pub(super) fn ended_after(&self, last: Timestamp) -> impl Iterator<Item = &SeriesCopy> {
        self.all.iter().filter(move |copy| copy.is_ended && copy.last > last)
    }
}
