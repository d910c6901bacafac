//! The state of the `aggregate` processor, and the steps that change it: planning a new series,
//! adding a histogram, and closing a window.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::counter::CounterState;
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::identity::Identities;
use gpupipe_model::store::{SeriesId, SeriesMap, Store, growth};
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::metrics::Gauge;
use slab::Slab;
use tracing::Span;

use super::completeness::Completeness;
use super::config::Config;
use super::group::Groups;
use super::group_spec::GroupSpec;
use super::member::{GroupList, Member};
use super::outcome::{Outcome, SampleCounters};
use super::plan::{PackedPlan, Plan};
use super::rule::Rule;
use super::stored;
use super::windows::{Closing, Windows};
use crate::handover::Handover;

/// The `aggregate` processor.
pub(super) struct Aggregate {
    pub rules: Vec<Rule>,
    pub windows: Windows,
    pub grace: Duration,
    pub keep_input: bool,
    /// Whether the input is replayed from Kafka. Only ticks may then move the windows on, since a
    /// batch's time can be ahead of samples that are yet to come.
    pub is_replayed: bool,
    pub identities: Identities,
    /// The plan for each input series, by the series' identity.
    pub plans: SeriesMap<PackedPlan>,
    /// The series being aggregated. Either `plans` or `restored_members` refers to each of them.
    pub members: Slab<Member>,
    /// The memory that the members use to remember their last histograms.
    histogram_bytes: usize,
    pub groups: Groups,
    pub completeness: Completeness,
    /// When the processor began to see samples. A checkpoint carries this across a restart.
    pub started_at: Option<Timestamp>,
    /// True after a crash, or after a reload has added the processor, until `completeness` has been
    /// told that samples were missed.
    pub has_missed_samples: bool,
    /// No window closes before this time, so that after a restart senders can deliver their
    /// backlog.
    pub paused_until: Timestamp,
    pub handover: Handover<stored::State>,
    pub fingerprints: Fingerprints,
    /// The members from a checkpoint whose series have not been seen again yet, by fingerprint.
    pub restored_members: HashMap<u64, u32>,
    pub span: Span,
    pub sample_counters: SampleCounters,
    pub member_gauge: Gauge,
}

impl Drop for Aggregate {
    fn drop(&mut self) {
        // Subtract this processor's series from the gauge of series being aggregated. The gauge is
        // not set to 0, because the processor's other copies and its successor after a reload count
        // their series in it too.
        self.member_gauge.subtract(self.members.len() as u64);
    }
}

impl Aggregate {
    pub(super) fn new(config: Config, context: &Context<'_>) -> Self {
        let Context { meter, shard, .. } = context;
        Self {
            completeness: Completeness::new(config.rules.len(), meter, &shard.replica()),
            rules: config.rules,
            windows: Windows::new(config.window.0),
            grace: config.grace.0,
            keep_input: config.keep_input,
            is_replayed: shard.is_replayed,
            identities: Identities::default(),
            plans: SeriesMap::default(),
            members: Slab::new(),
            histogram_bytes: 0,
            groups: Groups::new(meter),
            started_at: None,
            has_missed_samples: false,
            paused_until: Timestamp(0),
            handover: Handover::default(),
            fingerprints: Fingerprints::default(),
            restored_members: HashMap::default(),
            span: meter.span().clone(),
            sample_counters: SampleCounters::new(meter, config.keep_input),
            member_gauge: meter.gauge("gpupipe_aggregate_series", "Series being aggregated.", &[]),
        }
    }

    /// Matches a new series against the rules, and stores its plan. An error says why a matching
    /// series cannot be taken now; nothing is stored then, so its next sample is tried afresh.
    #[cold]
    pub(super) fn plan_series(
        &mut self,
        series: SeriesId,
        identity: SeriesId,
        is_too_far_ahead: bool,
        store: &mut Store,
    ) -> Result<Plan, Outcome> {
        let view = store.view(series);
        let mut is_matched = false;
        let mut specs = Vec::new();
        for (index, rule) in self.rules.iter().enumerate() {
            if let Some(rule_specs) = GroupSpec::for_series(&view, rule, index) {
                is_matched = true;
                specs.extend(rule_specs);
            }
        }
        let plan = if !is_matched {
            Plan::Unmatched
        } else if specs.is_empty() {
            Plan::Unsupported
        } else if is_too_far_ahead {
            return Err(Outcome::TooFarAhead);
        } else if !store.has_room() {
            return Err(Outcome::StoreFull);
        } else {
            Plan::Member(self.add_member(specs, series, identity, store))
        };
        self.plans.insert(identity, PackedPlan::new(plan));
        Ok(plan)
    }

    /// Puts a series in the groups that `specs` describe, and returns the index of its member.
    fn add_member(
        &mut self,
        specs: Vec<GroupSpec>,
        series: SeriesId,
        identity: SeriesId,
        store: &mut Store,
    ) -> u32 {
        let mut groups = GroupList::new();
        for spec in specs {
            let rule = &self.rules[spec.rule];
            if let Some(group) = self.groups.find_or_create(spec, rule, store) {
                groups.push(group);
            }
        }
        let index = match self.take_restored_member(identity, store) {
            Some(index) => index,
            None => {
                self.member_gauge.add(1);
                self.members.reserve_exact(growth(self.members.len(), self.members.capacity()));
                self.members.insert(Member::default()) as u32
            }
        };
        let is_delta = store.view(series).metric.kind.is_delta();
        self.members[index as usize].join(groups, is_delta, &mut self.groups);
        index
    }

    /// The index of the member that a checkpoint had for the series `identity`, if it had one.
    fn take_restored_member(&mut self, identity: SeriesId, store: &Store) -> Option<u32> {
        if self.restored_members.is_empty() {
            return None;
        }
        self.restored_members.remove(&self.fingerprints.of(&store.view(identity)))
    }

    /// The identity of each series being aggregated, with the index of its member. Members from a
    /// checkpoint are left out until their series is seen again.
    pub(super) fn member_series(&self) -> impl Iterator<Item = (SeriesId, usize)> {
        self.plans.iter().filter_map(|(identity, plan)| Some((identity, plan.member()?)))
    }

    /// Adds a histogram point to a member's groups, if there is memory to remember its buckets.
    ///
    /// Histograms may use a quarter of the store's memory, and new series only three quarters of
    /// that, so that known series have room for more buckets. With a store of 64 MiB, new series
    /// are refused at 12 MiB and known series at 16 MiB.
    pub(super) fn add_histogram(
        &mut self,
        member_index: u32,
        point: &Point<'_>,
        watched_since: Timestamp,
        store: &Store,
    ) -> Outcome {
        let member = &mut self.members[member_index as usize];
        let mut max_bytes = store.max_bytes() / 4;
        if member.heap_bytes() == 0 {
            max_bytes = max_bytes / 4 * 3;
        }
        let other_members_bytes = self.histogram_bytes.saturating_sub(member.heap_bytes());
        let point_bytes = CounterState::heap_bytes_for(point, false);
        if other_members_bytes + self.groups.histogram_bytes + point_bytes > max_bytes {
            return Outcome::StoreFull;
        }
        let outcome = member.add_point(point, watched_since, &self.windows, &mut self.groups);
        self.histogram_bytes = other_members_bytes + member.heap_bytes();
        outcome
    }

    /// Closes the oldest window, sends its results, and forgets the series that have ended. Live
    /// time counts up to `until`, which is the window's end except at shutdown.
    pub(super) fn close_window(
        &mut self,
        until: Timestamp,
        closing: Closing,
        out: &mut Batch,
        store: &mut Store,
    ) {
        let members_before = self.members.len();
        self.histogram_bytes = 0;
        self.members.retain(|_, member| {
            let is_kept = member.close_window(until, &self.windows, &mut self.groups);
            if is_kept {
                self.histogram_bytes += member.heap_bytes();
            }
            is_kept
        });
        let ended = members_before - self.members.len();
        if ended > 0 {
            self.plans
                .retain(|plan| plan.member().is_none_or(|index| self.members.contains(index)));
        }
        self.member_gauge.subtract(ended as u64);
        self.restored_members.retain(|_, index| self.members.contains(*index as usize));

        self.groups.close_window(&self.windows, closing, &mut self.completeness, out);
        self.completeness.close_window(&self.windows, closing, out, store);
        self.windows.advance();
    }
}
