//! Rolls series up into groups, over windows that follow sample time.
//!
//! A series is live from each sample until its next, its stale marker, or five minutes later, as it
//! is in PromQL. `sum` and `avg` weigh the mean of its samples in a window by its live time there,
//! so it counts once however often it is sampled.
//!
//! Invariants:
//! - Each series that a rule matches is a [`Member`] of one [`Group`] for each such rule.
//! - A member tallies one window at a time, and hands that to its groups' cells when it moves on
//!   to the next or the window closes.
//! - Windows close in order, and each gives an output series one point at most.

mod cell;
mod config;
mod group;
mod member;
#[cfg(test)]
mod tests;

use std::time::Duration;

use crate::sample_time::MAX_AHEAD;
pub use config::Config;
use config::Rule;
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::ledger::{Count, Meter};
use gpupipe_pipeline::model::{Batch, Kind, Point, Temporality, Timestamp};
use gpupipe_pipeline::store::{Identities, SeriesId, SeriesMap, Store};
use group::Groups;
use member::{Member, Windows};
use slab::Slab;

const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
enum Plan {
    Unmatched,
    /// A rule matches, but no output is defined for its kind of point.
    Unsupported,
    /// A rule matches, but the store is full. Never remembered.
    NoRoom,
    Member(u32),
}

/// What became of a sample that a rule matched.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Aggregated,
    Late,
    Repeated,
    OutOfOrder,
    NotFinite,
    TooFarAhead,
    StoreFull,
}

impl Fate {
    const REASONS: [&str; 7] = [
        "aggregated",
        "late",
        "repeated",
        "out_of_order",
        "not_finite",
        "too_far_ahead",
        "store_full",
    ];
}

struct Aggregate {
    rules: Vec<Rule>,
    windows: Windows,
    grace: Duration,
    keep_input: bool,
    identities: Identities,
    /// By identity.
    plans: SeriesMap<Plan>,
    members: Slab<Member>,
    groups: Groups,
    /// By [`Fate`]. A sample is dropped only if the input is not kept.
    fates: [(Count, Option<Count>); Fate::REASONS.len()],
    unsupported: Count,
    live_members: Count,
}

impl Aggregate {
    fn new(
        rules: Vec<Rule>,
        window: Duration,
        grace: Duration,
        keep_input: bool,
        meter: &Meter,
    ) -> Self {
        let help = "Samples that a rule matched, by what became of them.";
        let samples =
            |fate| meter.count("gpupipe_aggregate_samples_total", help, &[("fate", fate)]);
        Self {
            rules,
            windows: Windows::new(window),
            grace,
            keep_input,
            identities: Identities::default(),
            plans: SeriesMap::default(),
            members: Slab::new(),
            groups: Groups::new(meter),
            fates: Fate::REASONS
                .map(|fate| (samples(fate), (!keep_input).then(|| meter.dropped(fate)))),
            unsupported: samples("unsupported"),
            live_members: meter.count("gpupipe_aggregate_series", "Series being aggregated.", &[]),
        }
    }

    #[cold]
    fn plan(&mut self, series: SeriesId, identity: SeriesId, store: &mut Store) -> Plan {
        let view = store.view(series);
        let matching = |&rule: &usize| self.rules[rule].selector.matches(&view);
        let rules: Vec<_> = (0..self.rules.len()).filter(matching).collect();
        let plan = match view.metric.kind {
            _ if rules.is_empty() => Plan::Unmatched,
            Kind::Gauge
            | Kind::Prometheus(_)
            | Kind::Sum { temporality: Temporality::CUMULATIVE, .. } => {
                if !store.has_room() {
                    return Plan::NoRoom;
                }
                let join = |rule: usize| self.groups.join(rule, &self.rules[rule], series, store);
                let groups = rules.into_iter().filter_map(join).collect();
                self.live_members.add(1);
                Plan::Member(self.members.insert(Member::new(identity, groups)) as u32)
            }
            _ => Plan::Unsupported,
        };
        self.plans.insert(identity, plan);
        plan
    }

    /// With nothing open, skips straight to the present: at the start, or after a jump of the clock.
    fn catch_up(&mut self, now: Timestamp) {
        if self.members.is_empty() && self.groups.is_empty() {
            self.windows.skip_to(now - self.grace);
        }
    }

    /// Closes the oldest window. Members count until `until`, and the points bear `stamp`.
    fn close(&mut self, until: Timestamp, stamp: Timestamp, stale_markers: bool, out: &mut Batch) {
        let Self { windows, members, groups, plans, .. } = self;
        let before = members.len();
        members.retain(|_, member| {
            let stays = member.close(until, windows, groups);
            if !stays {
                plans.remove(member.series);
            }
            stays
        });
        self.live_members.subtract((before - members.len()) as u64);
        let (start, end) = (windows.closed(), windows.advance());
        groups.close(start, end, |series, value| match value {
            Some(value) => out.push(Point::sample(series, stamp, value)),
            None if stale_markers => out.push(Point::stale(series, stamp)),
            None => {}
        });
    }
}

impl Processor for Aggregate {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(now);
        let horizon = now + MAX_AHEAD;
        let (mut fates, mut unsupported) = ([0; Fate::REASONS.len()], 0);
        batch.retain(|point| {
            let identity = self.identities.of(point.series, store);
            let plan = self.plans.get(identity);
            let fate = match plan.unwrap_or_else(|| self.plan(point.series, identity, store)) {
                Plan::Unmatched => return true,
                Plan::Unsupported => {
                    unsupported += 1;
                    return true;
                }
                Plan::NoRoom => Fate::StoreFull,
                Plan::Member(_) if point.time > horizon => Fate::TooFarAhead,
                Plan::Member(index) => {
                    self.members[index as usize].sample(&point, &self.windows, &mut self.groups)
                }
            };
            fates[fate as usize] += 1;
            self.keep_input
        });
        self.unsupported.add(unsupported);
        for ((samples, dropped), count) in self.fates.iter().zip(fates) {
            samples.add(count);
            dropped.as_ref().inspect(|dropped| dropped.add(count));
        }
    }

    fn tick(&mut self, out: &mut Batch, _: &mut Store, now: Timestamp) {
        self.catch_up(now);
        while self.windows.oldest_end() + self.grace <= now {
            let end = self.windows.oldest_end();
            self.close(end, end, true, out);
            self.catch_up(now);
        }
    }

    /// Open windows go out stamped with the present, a millisecond apart: the next process may
    /// close the same windows, and no timestamp may get two values. No series is ended.
    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.tick(out, store, now);
        let newest = self.members.iter().map(|(_, member)| member.time).max();
        let Some(newest) = newest else { return };
        let until = now.max(newest + MILLISECOND);
        let mut stamp = now.max(self.windows.closed() + MILLISECOND);
        while self.windows.closed() < newest {
            self.close(until.min(self.windows.oldest_end()), stamp, false, out);
            stamp = stamp + MILLISECOND;
        }
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.members.iter().for_each(|(_, member)| keep(member.series));
        self.groups.holds(keep);
    }
}
