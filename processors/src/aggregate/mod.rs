//! Rolls series up into groups, over windows that follow sample time.
//!
//! A series is live from each sample until its next, its stale marker, or five minutes later, as it
//! is in PromQL. `sum` and `avg` weigh the mean of its samples in a window by its live time there,
//! so it counts once however often it is sampled.
//!
//! Invariants:
//! - Each series that a rule matches is a [`Member`] of one group for each such rule, and for each
//!   [material](output::Material) of its outputs that the series has.
//! - A member tallies one window at a time, and hands that to its groups' cells when it moves on
//!   to the next or the window closes.
//! - Windows close in order, and each gives an output series one point at most.

mod cell;
mod completeness;
mod config;
mod group;
mod member;
mod output;
mod stored;
mod target;
#[cfg(test)]
mod tests;
mod windows;

use std::time::Duration;

use completeness::Completeness;
pub use config::Config;
use config::Rule;
use gpupipe_model::counter::CounterState;
use gpupipe_model::fingerprint::Fingerprints;
use gpupipe_model::store::growth;
use gpupipe_model::store::{Identities, SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp, Value};
use gpupipe_pipeline::component::{Context, Processor, Stateful};
use gpupipe_pipeline::metrics::Counter;
use gpupipe_pipeline::metrics::Gauge;
use group::Groups;
use member::Member;
use slab::Slab;
use smallvec::SmallVec;
use target::Target;
use windows::Windows;

use crate::handover::Handover;
use crate::spelling::spell;

#[derive(Clone, Copy)]
enum Plan {
    Unmatched,
    /// A rule matches, but none of its outputs is defined for this kind of point.
    Unsupported,
    /// A rule matches, but the series can't be taken now. Never remembered.
    Refused(Fate),
    Member(u32),
}

/// A [`Plan`] that is remembered, in one word.
#[derive(Clone, Copy)]
struct Known(u32);

impl Known {
    const UNMATCHED: u32 = u32::MAX;
    const UNSUPPORTED: u32 = u32::MAX - 1;

    #[inline]
    fn plan(self) -> Plan {
        match self.0 {
            Self::UNMATCHED => Plan::Unmatched,
            Self::UNSUPPORTED => Plan::Unsupported,
            index => Plan::Member(index),
        }
    }

    fn member(self) -> Option<usize> {
        (self.0 < Self::UNSUPPORTED).then_some(self.0 as usize)
    }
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
    /// Only ticks tell its time. That of a batch may be ahead of samples which are yet to come.
    is_replayed: bool,
    identities: Identities,
    /// By identity. Each member is in here or in `restored`.
    plans: SeriesMap<Known>,
    members: Slab<Member>,
    /// Of the members' last histograms.
    histogram_bytes: usize,
    groups: Groups,
    completeness: Completeness,
    /// When it, or the process whose checkpoint it has, began to take samples.
    began: Option<Timestamp>,
    /// Samples have gone by that it has not seen, and its windows have yet to be told.
    is_late: bool,
    /// No window closes before this.
    resumed: Timestamp,
    handover: Handover<stored::State>,
    fingerprints: Fingerprints,
    /// The members that have no series yet, by fingerprint.
    restored: ahash::HashMap<u64, u32>,
    name: String,
    /// By [`Fate`]. A sample is dropped only if the input is not kept.
    fates: [(Counter, Option<Counter>); Fate::REASONS.len()],
    unsupported: Counter,
    live_members: Gauge,
}

impl Aggregate {
    fn new(
        rules: Vec<Rule>,
        window: Duration,
        grace: Duration,
        keep_input: bool,
        Context { meter, shard, .. }: &Context<'_>,
    ) -> Self {
        let help = "Samples that a rule matched, by what became of them.";
        let samples =
            |fate| meter.counter("gpupipe_aggregate_samples_total", help, &[("fate", fate)]);
        Self {
            completeness: Completeness::new(rules.len(), meter, &shard.replica()),
            rules,
            windows: Windows::new(window),
            grace,
            keep_input,
            is_replayed: shard.is_replayed,
            identities: Identities::default(),
            plans: SeriesMap::default(),
            members: Slab::new(),
            histogram_bytes: 0,
            groups: Groups::new(meter),
            began: None,
            is_late: false,
            resumed: Timestamp(0),
            handover: Handover::default(),
            fingerprints: Fingerprints::default(),
            restored: Default::default(),
            name: meter.name().into(),
            fates: Fate::REASONS
                .map(|fate| (samples(fate), (!keep_input).then(|| meter.dropped(fate)))),
            unsupported: samples("unsupported"),
            live_members: meter.gauge("gpupipe_aggregate_series", "Series being aggregated.", &[]),
        }
    }

    #[cold]
    fn plan(
        &mut self,
        series: SeriesId,
        identity: SeriesId,
        is_ahead: bool,
        store: &mut Store,
    ) -> Plan {
        let view = store.view(series);
        let matching =
            self.rules.iter().enumerate().filter_map(|(at, rule)| rule.targets(at, &view));
        let plan = match matching.reduce(|mut all, more| {
            all.extend(more);
            all
        }) {
            None => Known::UNMATCHED,
            Some(targets) if targets.is_empty() => Known::UNSUPPORTED,
            Some(_) if is_ahead => return Plan::Refused(Fate::TooFarAhead),
            Some(_) if !store.has_room() => return Plan::Refused(Fate::StoreFull),
            Some(targets) => self.admit(targets, series, identity, store),
        };
        self.plans.insert(identity, Known(plan));
        Known(plan).plan()
    }

    fn admit(
        &mut self,
        targets: Vec<Target>,
        series: SeriesId,
        identity: SeriesId,
        store: &mut Store,
    ) -> u32 {
        let open = |target: Target| {
            let rule = &self.rules[target.rule];
            self.groups.open(target, rule, store)
        };
        let groups: SmallVec<_> = targets.into_iter().filter_map(open).collect();
        let view = store.view(series);
        let fingerprint =
            (!self.restored.is_empty()).then(|| self.fingerprints.of(&store.view(identity)));
        let index = fingerprint.and_then(|own| self.restored.remove(&own)).unwrap_or_else(|| {
            self.live_members.add(1);
            self.members.reserve_exact(growth(self.members.len(), self.members.capacity()));
            self.members.insert(Member::default()) as u32
        });
        let member = &mut self.members[index as usize];
        member.regroup(groups, view.metric.kind.is_delta(), &mut self.groups);
        index
    }

    /// The members that have a series, with its identity.
    fn named_members(&self) -> impl Iterator<Item = (SeriesId, usize)> {
        self.plans.iter().filter_map(|(series, plan)| Some((series, plan.member()?)))
    }

    /// Takes a point whose buckets must be remembered, if there is room for them.
    fn take_histogram(
        &mut self,
        index: u32,
        point: &Point<'_>,
        watched: Timestamp,
        most: usize,
    ) -> Fate {
        let member = &mut self.members[index as usize];
        let others = self.histogram_bytes.saturating_sub(member.heap_bytes());
        // The last quarter is for the series that it has, whose buckets may grow.
        let most = if member.heap_bytes() == 0 { most / 4 * 3 } else { most };
        if others + self.groups.histogram_bytes + CounterState::heap_bytes_for(point, false) > most
        {
            return Fate::StoreFull;
        }
        let fate = member.take(point, watched, &self.windows, &mut self.groups);
        self.histogram_bytes = others + member.heap_bytes();
        fate
    }

    /// Takes up a checkpoint. With nothing open, skips straight to the present: at the start, or
    /// after a jump of the clock.
    fn catch_up(&mut self, store: &mut Store, now: Timestamp) {
        if self.handover.take_crash() {
            (self.is_late, self.completeness.crashed) = (true, now);
        }
        let state = self.handover.take();
        if std::mem::take(&mut self.is_late) || state.is_some() {
            self.completeness.blind(now);
        }
        if let Some(state) = state {
            self.take_up(state, store, now);
        }
        self.began.get_or_insert(now);
        if self.members.is_empty() && self.groups.is_empty() {
            self.windows.skip_to(now - self.grace);
        }
    }

    /// Closes the oldest window. Members count until `until`, and the points bear `stamp`.
    fn close(
        &mut self,
        until: Timestamp,
        stamp: Timestamp,
        ends: bool,
        out: &mut Batch,
        store: &mut Store,
    ) {
        let Self { windows, members, groups, plans, histogram_bytes, .. } = self;
        let before = members.len();
        *histogram_bytes = 0;
        members.retain(|_, member| {
            let stays = member.close(until, windows, groups);
            *histogram_bytes += if stays { member.heap_bytes() } else { 0 };
            stays
        });
        if members.len() < before {
            plans.retain(|plan| plan.member().is_none_or(|index| members.contains(index)));
        }
        self.live_members.subtract((before - members.len()) as u64);
        self.restored.retain(|_, index| members.contains(*index as usize));
        groups.close(windows, (stamp, ends), &mut self.completeness, out);
        self.completeness.close(windows, (stamp, ends), out, store);
        windows.advance();
    }
}

/// The gauge is shared with its copies and successors.
impl Drop for Aggregate {
    fn drop(&mut self) {
        self.live_members.subtract(self.members.len() as u64);
    }
}

impl Processor for Aggregate {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        if !self.is_replayed {
            self.catch_up(store, now);
        }
        let (horizon, watched) = (now + MAX_AHEAD, self.began.unwrap_or(now).max(now - LOOKBACK));
        let (mut fates, mut unsupported) = ([0; Fate::REASONS.len()], 0);
        batch.retain(|point| {
            let (identity, is_ahead) =
                (self.identities.of(point.series, store), point.time > horizon);
            let plan = self.plans.get(identity).map(Known::plan);
            let fate = match plan
                .unwrap_or_else(|| self.plan(point.series, identity, is_ahead, store))
            {
                Plan::Unmatched => return true,
                Plan::Unsupported => {
                    unsupported += 1;
                    return true;
                }
                Plan::Refused(fate) => fate,
                Plan::Member(_) if is_ahead => Fate::TooFarAhead,
                Plan::Member(index) if matches!(point.value, Value::Number(_) | Value::None) => {
                    self.members[index as usize].take(
                        &point,
                        watched,
                        &self.windows,
                        &mut self.groups,
                    )
                }
                Plan::Member(index) => {
                    self.take_histogram(index, &point, watched, store.max_bytes() / 4)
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

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        if !self.handover.is_done() || now < self.resumed {
            return;
        }
        while self.windows.oldest_end() + self.grace <= now {
            let end = self.windows.oldest_end();
            self.close(end, end, true, out, store);
            self.catch_up(store, now);
        }
    }

    /// With no checkpoint to put them in, open windows go out stamped with the present, a
    /// millisecond apart: the next process may close the same windows, and no timestamp may get two
    /// values. No series is ended.
    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        if self.handover.is_kept() {
            // Windows that are due stay open too: senders may be waiting with their samples.
            return self.handover.leave(self.encode(store));
        } else if self.is_replayed {
            // The next reader builds them again.
            return;
        }
        self.tick(out, store, now);
        let newest = self.members.iter().map(|(_, member)| member.time).max();
        let Some(newest) = newest else { return };
        let until = now.max(newest + MILLISECOND);
        let mut stamp = now.max(self.windows.closed() + MILLISECOND);
        while self.windows.closed() < newest || self.groups.has_open_cells() {
            self.close(until.min(self.windows.oldest_end()), stamp, false, out, store);
            stamp = stamp + MILLISECOND;
        }
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.named_members().for_each(|(series, _)| keep(series));
        self.groups.holds(keep);
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let mut is_taken = false;
        let mut rule = |(at, rule): (usize, &Rule)| {
            let result = match rule.targets(at, &series) {
                None => "does not match".into(),
                Some(targets) if targets.is_empty() => {
                    "matches, but none of its outputs applies to this kind of metric".into()
                }
                Some(targets) => {
                    is_taken = true;
                    let names = |own: &Target| {
                        own.names
                            .iter()
                            .map(|name| spell(name, own.labels.pairs()))
                            .collect::<Vec<_>>()
                    };
                    format!(
                        "counts it in {}",
                        targets.iter().flat_map(names).collect::<Vec<_>>().join(", ")
                    )
                }
            };
            format!("rule {} ({}) {result}", at + 1, rule.selector.text())
        };
        let mut lines: Vec<_> = self.rules.iter().enumerate().map(&mut rule).collect();
        if is_taken && !self.keep_input {
            lines.push("it goes no further, since `keep_input` is false".into());
        }
        lines
    }

    fn delay(&self) -> Duration {
        self.windows.length() + self.grace
    }

    fn withhold_totals(&mut self, is_on: bool) {
        self.groups.is_withholding = is_on;
    }

    fn join_late(&mut self) {
        self.is_late = true;
    }

    fn lineage(&self) -> u64 {
        self.windows.length().as_nanos() as u64
    }

    fn complete_at(&self) -> Option<Timestamp> {
        Some(self.windows.closed())
    }

    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        Some(&mut self.handover)
    }
}
