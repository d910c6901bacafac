//! What goes wrong in a run, and when.

use std::ops::Range;

use fastrand::Rng;

use super::clock::{MINUTE, Millis, SECOND};
use super::disk::Condition;
use super::gateway::REFOLDING_EDITS;

/// When the first fault may come. A source that has never been heard is not waited for.
pub(super) const WARM_UP: Millis = 45 * SECOND;
/// The time after the last fault in which senders catch up, and results go out.
pub(super) const COOL_DOWN: Millis = 4 * MINUTE;
/// The longest that a sender is cut off. With its backoff and its skew, that is within `max_wait`.
const MAX_CUT: Millis = 170 * SECOND;
/// The time in which the faults of one episode begin, and the least time between two episodes.
const EPISODE: Millis = 30 * SECOND;
/// How long the gateway may take to write its state again after that has been deleted.
const REPAIR: Millis = 20 * SECOND;

/// The end of a process at a disk operation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Crash {
    /// The number of operations that succeed first.
    pub after: u64,
    pub cuts_power: bool,
    pub downtime: Millis,
}

/// Something that happens to the gateway, its disk or its backend.
#[derive(Clone, Debug)]
pub(super) enum Event {
    /// The first crash ends the running process, and each later one the process that follows.
    Crashes(Vec<Crash>),
    Restart {
        downtime: Millis,
    },
    /// The config is edited. Each bit selects one edit.
    Reload {
        edits: u16,
    },
    Disk(Condition),
    DeleteState,
    Backend {
        is_down: bool,
    },
}

/// How a target's samples get to the gateway, and what goes wrong on the way.
#[derive(Clone, Debug)]
pub(super) struct Route {
    /// The number of parallel streams among which the series are divided.
    pub shards: usize,
    pub max_scrapes_per_request: usize,
    pub max_backoff: Millis,
    /// Whether some acknowledged requests are sent again.
    pub repeats: bool,
    /// Whether some requests of a backlog overtake others.
    pub reorders: bool,
    /// The times at which the sender cannot reach the gateway.
    pub cuts: Vec<Range<Millis>>,
    /// Extra scrapes: when each is taken, and how far its timestamp is ahead.
    pub future_scrapes: Vec<(Millis, Millis)>,
    /// For an HA pair, the times at which each replica does not scrape.
    pub replicas: Option<[Vec<Range<Millis>>; 2]>,
    /// How much later the second replica scrapes.
    pub replica_shift: Millis,
}

impl Route {
    pub(super) const DIRECT: Self = Self {
        shards: 1,
        max_scrapes_per_request: 1,
        max_backoff: SECOND,
        repeats: false,
        reorders: false,
        cuts: Vec::new(),
        future_scrapes: Vec::new(),
        replicas: None,
        replica_shift: 0,
    };

    /// Creates a route with no cuts yet. The samples of a tenant over its budget stay in one stream,
    /// since slots go to the series that come first.
    fn random(is_node: bool, rng: &mut Rng) -> Self {
        Self {
            shards: if is_node { rng.usize(1..=2) } else { 1 },
            max_scrapes_per_request: rng.choice([1, 3, 20]).unwrap(),
            max_backoff: rng.choice([1, 5, 20]).unwrap() * SECOND,
            repeats: rng.bool(),
            reorders: rng.u8(..4) == 0,
            replicas: (rng.u8(..3) == 0).then(Default::default),
            ..Self::DIRECT
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Schedule {
    /// The events in the order of their times.
    pub events: Vec<(Millis, Event)>,
    /// The route of each target.
    pub routes: Vec<Route>,
    pub snapshot_interval: Millis,
    pub end: Millis,
    /// Whether every series must be that of the undisturbed run, and not only the totals.
    pub is_exact: bool,
}

fn downtime(rng: &mut Rng) -> Millis {
    let longest = rng.choice([SECOND, 10 * SECOND, 100 * SECOND]).unwrap();
    rng.i64(1..longest)
}

impl Schedule {
    /// The schedule in which nothing goes wrong.
    pub(super) fn undisturbed(nodes: usize, end: Millis) -> Self {
        let routes = vec![Route::DIRECT; nodes + 1];
        Self { events: Vec::new(), routes, snapshot_interval: 5 * MINUTE, end, is_exact: true }
    }

    /// Creates a schedule of several episodes, each of a few faults that overlap. One episode has an
    /// outage of the gateway that lasts for `outage`.
    pub(super) fn random(nodes: usize, outage: Millis, rng: &mut Rng) -> Self {
        let mut schedule = Self {
            events: Vec::new(),
            routes: (0..=nodes).map(|target| Route::random(target < nodes, rng)).collect(),
            snapshot_interval: rng.i64(10 * SECOND..5 * MINUTE),
            end: WARM_UP,
            is_exact: true,
        };
        let episodes = rng.usize(3..=5);
        let outage_episode = rng.usize(..episodes);
        for episode in 0..episodes {
            schedule.add_episode((episode == outage_episode).then_some(outage), rng);
        }
        schedule.events.sort_by_key(|event| event.0);
        schedule.end += COOL_DOWN;
        schedule
    }

    /// Adds the faults that keep only the totals. Reloads move series between folds and slots, and each
    /// node gets an HA pair whose replicas scrape at different moments, and take turns at being down.
    pub(super) fn add_inexact_faults(&mut self, rng: &mut Rng) {
        self.is_exact = false;
        for (_, event) in &mut self.events {
            if let Event::Reload { edits } = event {
                *edits |= rng.u16(..) & REFOLDING_EDITS;
            }
        }
        let nodes = self.routes.len() - 1;
        for route in &mut self.routes[..nodes] {
            let mut gaps: [Vec<_>; 2] = Default::default();
            let starts = (WARM_UP..self.end - COOL_DOWN).step_by(4 * MINUTE as usize);
            for (turn, start) in starts.enumerate() {
                gaps[turn % 2].push(start..start + rng.i64(SECOND..2 * MINUTE));
            }
            route.replicas = Some(gaps);
            route.replica_shift = rng.i64(SECOND..5 * SECOND);
        }
    }

    fn add_episode(&mut self, outage: Option<Millis>, rng: &mut Rng) {
        // Deleted state is lost for good if the process ends, or the disk fails, before it is written
        // again. And a near timestamp from the future is noticed only if the next scrape comes first.
        match rng.u8(..6) {
            0 | 1 => {
                self.events.push((self.end, Event::DeleteState));
                self.end += REPAIR;
            }
            2 => {
                let route = rng.usize(..self.routes.len());
                self.routes[route].future_scrapes.push((self.end, rng.i64(3 * MINUTE..9 * MINUTE)));
                self.end += 2 * EPISODE;
            }
            _ => {}
        }
        let start = self.end;
        let mut kinds: Vec<_> = (0..8).collect();
        rng.shuffle(&mut kinds);
        for &kind in &kinds[..rng.usize(1..=4)] {
            let at = start + rng.i64(0..EPISODE);
            let duration = self.add_fault(kind, at, rng);
            self.end = self.end.max(at + duration);
        }
        let at = start + rng.i64(0..EPISODE);
        let mut crashes = Vec::new();
        for _ in 0..rng.u8(1..=3) {
            let after = rng.u64(..30);
            crashes.push(Crash { after, cuts_power: rng.bool(), downtime: downtime(rng) });
        }
        crashes[0].downtime = outage.unwrap_or(crashes[0].downtime);
        let downtime: Millis = crashes.iter().map(|crash| crash.downtime + 10 * SECOND).sum();
        self.events.push((at, Event::Crashes(crashes)));
        self.end = self.end.max(at) + downtime + EPISODE;
    }

    /// Adds a fault of the given kind, and returns how long it lasts.
    fn add_fault(&mut self, kind: u8, at: Millis, rng: &mut Rng) -> Millis {
        let duration = rng.i64(SECOND..MAX_CUT);
        let mut add = |time, event| self.events.push((time, event));
        match kind {
            0 => add(at, Event::Restart { downtime: duration }),
            1 | 2 => {
                add(at, Event::Reload { edits: rng.u16(..) & !REFOLDING_EDITS });
                add(at + duration, Event::Reload { edits: rng.u16(..) & !REFOLDING_EDITS });
            }
            3 => {
                let condition = if rng.bool() { Condition::Full } else { Condition::ReadOnly };
                add(at, Event::Disk(condition));
                add(at + duration, Event::Disk(Condition::Healthy));
            }
            4 => {
                add(at, Event::Backend { is_down: true });
                add(at + duration, Event::Backend { is_down: false });
            }
            5 | 6 => {
                for route in &mut self.routes {
                    match &mut route.replicas {
                        Some(gaps) if kind == 5 => gaps[rng.usize(..2)].push(at..at + duration),
                        _ if kind == 6 && rng.bool() => route.cuts.push(at..at + duration),
                        _ => {}
                    }
                }
            }
            _ => {
                let route = rng.usize(..self.routes.len());
                let scrapes = &mut self.routes[route].future_scrapes;
                // Two scrapes in a row from the future are believed.
                if scrapes.last().is_none_or(|last| last.0 + MINUTE < at) {
                    scrapes.push((at, rng.i64(120 * MINUTE..6000 * MINUTE)));
                }
                return 0;
            }
        }
        duration
    }
}
