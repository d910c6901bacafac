//! Matches a new series against the rules, and makes it an input in each of its groups.

use gpupipe_model::Timestamp;
use gpupipe_model::store::{SeriesId, SeriesView, Store, growth};

use super::cards::{self, CardMetric};
use super::failures::Subject;
use super::group::{Found, Group};
use super::group_spec::GroupSpec;
use super::input::{Counter, Input};
use super::member::Member;
use super::outcome::Outcome;
use super::plan::{Plan, Plans, Route};
use super::state::{Aggregate, State};
use super::windows::MAX_BACKLOG;

/// The most series that can report one metric of one card at once. Further ones are refused.
const MAX_SENDERS: usize = 128;

/// A series that is being planned.
pub(super) struct NewSeries {
    /// The series as it was received.
    pub received: SeriesId,
    pub identity: SeriesId,
    /// The time of the series' point.
    pub time: Timestamp,
}

/// What is the same for a series in all of its groups.
struct Traits {
    card: Option<CardMetric>,
    is_delta: bool,
    is_intermittent: bool,
    /// The series' fingerprint, if anything is stored by fingerprint.
    fingerprint: Option<u64>,
}

impl Aggregate {
    fn flags_of(&self, series: &SeriesView<'_>) -> u32 {
        let name = &*series.metric.name;
        let mut flags = 0;
        if Subject::of_signal(name).is_some() {
            flags |= Plan::IS_SIGNAL;
        }
        if self.name_patterns.iter().any(|pattern| pattern.matches(name)) {
            flags |= Plan::MAY_COLLIDE;
        }
        flags
    }

    /// Makes and stores the plan of a series that has none, or whose inputs need one. An error says
    /// why a matching series cannot be taken now; its next sample is then tried afresh.
    #[cold]
    pub(super) fn plan_series(
        &mut self,
        series: &NewSeries,
        is_too_far_ahead: bool,
        store: &mut Store,
        now: Timestamp,
    ) -> Result<Plan, Outcome> {
        let view = store.view(series.received);
        let flags = self.flags_of(&view);
        let mut is_matched = false;
        let mut specs = Vec::new();
        for (index, rule) in self.rules.iter().enumerate() {
            if let Some(rule_specs) = GroupSpec::for_series(&view, rule, index) {
                is_matched = true;
                specs.extend(rule_specs);
            }
        }
        if !specs.is_empty() && is_too_far_ahead {
            return Err(Outcome::TooFarAhead);
        }
        let is_complete = self.join_groups(series, &specs, flags, store, now);
        if let Some(plan) = self.plans.by_series.get(series.identity) {
            return Ok(plan);
        }
        let route = if !is_complete {
            return Err(Outcome::StoreFull);
        } else if !specs.is_empty() {
            self.plans.has_left_out = true;
            Route::LeftOut
        } else if is_matched {
            Route::Unsupported
        } else {
            Route::Unmatched
        };
        let plan = Plan::new(route, flags);
        self.plans.by_series.insert(series.identity, plan);
        Ok(plan)
    }

    /// Puts a series in those groups of `specs` that it is not in. Returns false if it was refused by
    /// any for lack of room.
    fn join_groups(
        &mut self,
        series: &NewSeries,
        specs: &[GroupSpec],
        flags: u32,
        store: &mut Store,
        now: Timestamp,
    ) -> bool {
        let mut list = self.plans.members_of(series.identity, &mut self.state.members);
        let mut traits = None;
        let mut is_complete = true;
        for spec in specs {
            let is_in =
                |group| list.iter().any(|&index| self.state.members[index as usize].group == group);
            let group = match self.state.groups.find(spec, store) {
                Found::Collision => {
                    self.metrics.collisions.add(1);
                    continue;
                }
                Found::Group(group) if is_in(group) => continue,
                _ if !store.has_room() => {
                    is_complete = false;
                    continue;
                }
                Found::Group(group) => group,
                Found::Nothing => self.add_group(spec, series.time, store, now),
            };
            let traits = traits.get_or_insert_with(|| self.state.traits_of(series, store));
            match self.add_input(group, series, traits, store) {
                Some(index) => list.push(index),
                None => is_complete = false,
            }
        }
        if is_complete && let Some(Traits { fingerprint: Some(fingerprint), .. }) = traits {
            self.state.baselines.remove(&fingerprint);
        }
        for &index in &list {
            self.state.members[index as usize].input_of(series.identity).needs_plan = !is_complete;
        }
        self.plans.set_members(series.identity, list, flags, &mut self.state.members);
        is_complete
    }

    fn add_group(
        &mut self,
        spec: &GroupSpec,
        first_sample: Timestamp,
        store: &mut Store,
        now: Timestamp,
    ) -> u32 {
        let State { windows, schedule, groups, sources, .. } = &mut self.state;
        let present = if schedule.due_until.0 > 0 { schedule.due_until } else { now };
        let taken_until = groups.removed_until.max(present - MAX_BACKLOG);
        let mut group = Group::new(spec, &self.rules[spec.rule], taken_until, store);
        group.closed_until = windows.floor(taken_until);
        group.oldest_sample = Some(first_sample.max(group.closed_until));
        group.created_at = sources.clock.at(now);
        groups.insert(group)
    }

    /// Makes a series an input in a group, and returns the index of its member.
    fn add_input(
        &mut self,
        group: u32,
        series: &NewSeries,
        traits: &Traits,
        store: &Store,
    ) -> Option<u32> {
        let imported = self.state.take_imported_member(group, traits.fingerprint);
        let State { members, groups, sources, baselines, .. } = &mut self.state;
        let mut input = Input {
            series: Some(series.identity),
            received: (series.received != series.identity).then_some(series.received),
            source: sources.of(&store.view(series.received)),
            ..Input::default()
        };
        if groups.all[group as usize].sums_increases() {
            let baseline = traits.fingerprint.and_then(|fingerprint| baselines.get(&fingerprint));
            input.counter =
                Some(Counter::new(baseline.cloned().unwrap_or_default(), traits.is_delta));
        }

        if let Some(index) = traits.card.and_then(|card| self.plans.find_card(group, card, members))
        {
            if let Some(duplicate) = imported {
                members[duplicate as usize].end();
            }
            let standbys = members[index as usize].standbys.get_or_insert_default();
            if standbys.len() + 1 >= MAX_SENDERS {
                return None;
            }
            standbys.reserve_exact(1);
            standbys.push(input);
            return Some(index);
        }
        let index = match imported {
            Some(index) => {
                let leader = &mut members[index as usize].leader;
                (leader.series, leader.received, leader.source) =
                    (input.series, input.received, input.source);
                index
            }
            None => {
                members.reserve_exact(growth(members.len(), members.capacity()));
                let index = members.insert(Member::new(group, input)) as u32;
                groups.all[group as usize].members.push(index);
                index
            }
        };
        let member = &mut members[index as usize];
        (member.card, member.is_intermittent) = (traits.card, traits.is_intermittent);
        self.plans.add_card(index, members);
        Some(index)
    }

    /// Rebuilds all that follows from the state, once that has been read or changed as a whole.
    pub(super) fn index_state(&mut self, store: &Store) {
        self.plans = Plans::default();
        self.state.groups.index_outputs();
        let mut inputs = Vec::new();
        for (index, member) in self.state.members.iter() {
            self.plans.add_card(index as u32, &self.state.members);
            inputs.extend(member.inputs().filter_map(|input| Some((input.series?, index as u32))));
        }
        for (series, index) in inputs {
            let flags = self.flags_of(&store.view(series));
            let mut list = self.plans.members_of(series, &mut self.state.members);
            list.push(index);
            self.plans.set_members(series, list, flags, &mut self.state.members);
        }
        self.update_gauges();
    }
}

impl State {
    fn traits_of(&mut self, series: &NewSeries, store: &Store) -> Traits {
        let view = store.view(series.received);
        let row = cards::row_of(&view);
        let is_delta = view.metric.kind.is_delta();
        let needs_fingerprint = !self.baselines.is_empty() || !self.imported_members.is_empty();
        Traits {
            card: row.and_then(|row| self.cards.metric_of(&view, row, self.fingerprints)),
            is_delta,
            is_intermittent: is_delta || row.is_some_and(cards::is_intermittent),
            fingerprint: needs_fingerprint
                .then(|| self.fingerprints.of(&store.view(series.identity))),
        }
    }

    /// The member that a checkpoint of version 1 had in `group` for the series with this fingerprint.
    fn take_imported_member(&mut self, group: u32, fingerprint: Option<u64>) -> Option<u32> {
        let index = self.imported_members.remove(&(fingerprint?, group))?;
        let member = self.members.get(index as usize)?;
        (member.group == group && member.leader.series.is_none() && member.card.is_none())
            .then_some(index)
    }
}
