//! Records which replica's scrapes of a target are forwarded at each time, so that all lines of a
//! page come from one replica, however the page is split over requests.

use std::hash::{Hash, Hasher};
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::store::SeriesView;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::copies::{Copies, SPLIT_WAIT, is_gap};
use super::routes::Replica;

/// The most stretches that a target remembers.
const MAX_STRETCHES: usize = 32;

/// A run of forwarded scrapes from one replica, with none missing.
#[derive(Deserialize, Serialize)]
struct Stretch {
    replica: Replica,
    first: Timestamp,
    last: Timestamp,
}

/// What the replicas scrape as one page, or send as one OTLP resource.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Target {
    /// The positions of the target's merged series.
    pub members: Vec<u32>,
    /// The replica whose next scrape is forwarded.
    pub leader: Replica,
    /// Whether any other replica has sent a point.
    pub has_followers: bool,
    /// The time between scrapes. Zero while it is unknown.
    pub interval: Duration,
    /// The service time at which the leader was last heard from.
    pub leader_heard: Timestamp,
    /// The service time at which a line was last forwarded long after others of its scrape.
    lagged: Timestamp,
    /// The service time at which the leader last changed.
    pub switched: Timestamp,
    points_since_switch: usize,
    #[serde(default)]
    points_since_review: usize,
    /// How far each replica has come, in any of the target's series.
    pub progress: Copies,
    /// In order of time.
    stretches: Vec<Stretch>,
}

/// The hash by which the target of a merged series is found.
pub(super) fn key_of(series: SeriesView<'_>) -> u64 {
    let mut hasher = SipHasher13::new();
    ["cluster", "prometheus", "job", "instance"].map(|label| series.label(label)).hash(&mut hasher);
    if series.label("instance").is_empty() {
        ["node", "Hostname"].map(|label| series.label(label)).hash(&mut hasher);
    }
    series.origin.attributes().hash(&mut hasher);
    hasher.finish()
}

impl Target {
    pub(super) fn new(leader: Replica) -> Self {
        Self { leader, ..Self::default() }
    }

    /// Records that a point has arrived from `replica`.
    pub(super) fn hear(&mut self, replica: Replica, served: Timestamp) {
        self.points_since_switch += 1;
        self.points_since_review += 1;
        if replica == self.leader {
            self.leader_heard = served;
        } else {
            self.has_followers = true;
        }
    }

    /// The time of the newest forwarded scrape.
    pub(super) fn newest(&self) -> Timestamp {
        self.stretches.last().map_or(Timestamp(0), |stretch| stretch.last)
    }

    /// Whether a scrape is missing between the forwarded ones and `time`.
    pub(super) fn has_gap_before(&self, time: Timestamp) -> bool {
        !self.interval.is_zero() && is_gap(self.newest(), time, self.interval)
    }

    /// Whether the scrape that `replica` took at `time` has been forwarded.
    pub(super) fn has_scrape_at(&self, replica: Replica, time: Timestamp) -> bool {
        let position = self.stretches.partition_point(|stretch| stretch.last < time);
        let stretch = self.stretches.get(position);
        stretch.is_some_and(|stretch| stretch.replica == replica && stretch.first <= time)
    }

    /// Whether the scrape that `replica` took just before `time` has been forwarded.
    pub(super) fn has_scrape_before(&self, replica: Replica, time: Timestamp) -> bool {
        let before = self.stretches.iter().rfind(|stretch| stretch.first < time);
        before.is_some_and(|stretch| {
            stretch.replica == replica && !is_gap(stretch.last, time, self.interval)
        })
    }

    /// Whether the forwarded scrapes have gone past `time`, and left a gap that a scrape then fills.
    pub(super) fn has_gap_at(&self, time: Timestamp) -> bool {
        let position = self.stretches.partition_point(|stretch| stretch.last < time);
        let Some([before, after]) = self.stretches.get(position.wrapping_sub(1)..=position) else {
            return false;
        };
        (before.last + self.interval / 2..after.first).contains(&time)
            && is_gap(before.last, after.first, self.interval)
    }

    /// Returns whether every series is reviewed after a gap. As for a change of leader, that takes
    /// enough points since the last time to pay for it.
    pub(super) fn allows_review(&mut self) -> bool {
        let is_allowed = self.points_since_review > self.members.len() / 4;
        if is_allowed {
            self.points_since_review = 0;
        }
        is_allowed
    }

    /// The replica whose scrapes are forwarded at `time`.
    pub(super) fn owner(&self, time: Timestamp) -> Replica {
        let position = self.stretches.partition_point(|stretch| stretch.last < time);
        self.stretches.get(position).map_or(self.leader, |stretch| stretch.replica)
    }

    /// Whether some lines are arriving long after others, as when a sender's shards catch up.
    pub(super) fn has_lagging_lines(&self, served: Timestamp) -> bool {
        served.since(self.lagged) <= SPLIT_WAIT
    }

    /// Whether the leader has missed a scrape.
    pub(super) fn is_leader_silent(&self, served: Timestamp) -> bool {
        !self.interval.is_zero() && is_gap(self.leader_heard + SPLIT_WAIT, served, self.interval)
    }

    /// Records that a line of the owner's scrape at `time` has been forwarded.
    pub(super) fn record(
        &mut self,
        replica: Replica,
        time: Timestamp,
        interval: Duration,
        served: Timestamp,
    ) {
        if is_gap(time, self.newest(), interval) {
            self.lagged = served;
        }
        let position = self.stretches.partition_point(|stretch| stretch.last < time);
        if self.stretches.get(position).is_none_or(|stretch| time < stretch.first) {
            self.insert(position, replica, time, interval);
        }
    }

    /// Returns whether a scrape that `replica` has sent out of order is forwarded. It is, unless
    /// another replica's scrape has been forwarded for that time.
    pub(super) fn claim(&mut self, replica: Replica, time: Timestamp, interval: Duration) -> bool {
        let position = self.stretches.partition_point(|stretch| stretch.last < time);
        let next = self.stretches.get(position);
        if let Some(stretch) = next.filter(|stretch| stretch.first <= time) {
            return stretch.replica == replica;
        }
        let previous = position.checked_sub(1).map(|before| &self.stretches[before]);
        let is_covered = previous.into_iter().chain(next).any(|stretch| {
            let distance = time.since(stretch.last).max(stretch.first.since(time));
            stretch.replica != replica && distance < interval / 2
        });
        if !is_covered {
            self.insert(position, replica, time, interval);
        }
        !is_covered
    }

    /// Adds a scrape before the stretch at `position`, and joins it to its neighbours.
    fn insert(&mut self, position: usize, replica: Replica, time: Timestamp, interval: Duration) {
        self.stretches.insert(position, Stretch { replica, first: time, last: time });
        for later in [position + 1, position] {
            if let Some(earlier) = later.checked_sub(1)
                && let Some([one, two]) = self.stretches.get_mut(earlier..=later)
                && one.replica == two.replica
                && !is_gap(one.last, two.first, interval)
            {
                one.last = two.last;
                self.stretches.remove(later);
            }
        }
        if self.stretches.len() > MAX_STRETCHES {
            self.stretches.remove(0);
        }
    }

    /// Makes `replica` the leader, and returns whether the leader has changed. Every series is
    /// reviewed after a change, so one is refused until enough points have come to pay for that.
    pub(super) fn switch_to(&mut self, replica: Replica, served: Timestamp) -> bool {
        if replica == self.leader || self.points_since_switch <= self.members.len() / 4 {
            return false;
        }
        self.leader = replica;
        self.leader_heard = served;
        self.switched = served;
        self.points_since_switch = 0;
        true
    }
}
