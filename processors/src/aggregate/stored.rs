//! The checkpoint, as protobuf. Fields may be added, and never changed or renumbered.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::Timestamp;
use gpupipe_model::counter::{CounterState, Increase};
use gpupipe_model::fingerprint::Fingerprints;
use gpupipe_model::store::Store;
use gpupipe_model::time::MAX_CHECKPOINT_AGE;
use prost::Message;

use super::cell::{self, Integral};
use super::member::{self, Rises, Tally};
use super::output::Material;
use super::target::{Form, Target};
use super::{Aggregate, group};
use crate::spelling::{flatten, labels};

/// Each window that has passed takes a walk over all members to close.
const MAX_WINDOWS: u32 = 1000;

#[derive(Message)]
pub(super) struct State {
    #[prost(uint64, tag = 1)]
    window_nanos: u64,
    #[prost(fixed64, tag = 2)]
    closed: u64,
    #[prost(fixed64, tag = 3)]
    began: u64,
    #[prost(fixed64, repeated, tag = 4)]
    fingerprint_key: Vec<u64>,
    #[prost(message, repeated, tag = 5)]
    rules: Vec<Rule>,
    #[prost(message, repeated, tag = 6)]
    groups: Vec<Group>,
    #[prost(message, repeated, tag = 7)]
    members: Vec<Member>,
}

#[derive(Message)]
struct Rule {
    #[prost(string, repeated, tag = 1)]
    signature: Vec<String>,
    #[prost(bool, tag = 2)]
    emitting: bool,
    #[prost(fixed64, tag = 3)]
    blind_until: u64,
}

#[derive(Message)]
struct Group {
    /// What members call it.
    #[prost(uint32, tag = 1)]
    id: u32,
    #[prost(uint32, tag = 2)]
    rule: u32,
    /// Values, rises or buckets: 0, 1 or 2.
    #[prost(uint32, tag = 3)]
    material: u32,
    #[prost(enumeration = "Form", tag = 4)]
    form: i32,
    #[prost(string, tag = 5)]
    unit: String,
    #[prost(string, repeated, tag = 6)]
    labels: Vec<String>,
    #[prost(string, repeated, tag = 7)]
    names: Vec<String>,
    #[prost(fixed64, tag = 8)]
    first_round_start: u64,
    #[prost(fixed64, tag = 9)]
    first_round_end: u64,
    #[prost(message, repeated, tag = 10)]
    cells: Vec<Cell>,
    #[prost(message, optional, tag = 11)]
    total: Option<Increase>,
    #[prost(fixed64, tag = 12)]
    since: u64,
    #[prost(bool, tag = 13)]
    emitting: bool,
}

#[derive(Message)]
struct Cell {
    #[prost(fixed64, tag = 1)]
    end: u64,
    /// The integral's two parts, the sum at the very end, the minimum and the maximum.
    #[prost(double, repeated, tag = 2)]
    figures: Vec<f64>,
    /// The two halves of the members' time; the samples at the very end; series; samples.
    #[prost(uint64, repeated, tag = 3)]
    counts: Vec<u64>,
    /// Starts and ends in turn.
    #[prost(fixed64, repeated, tag = 4)]
    spans: Vec<u64>,
    #[prost(fixed64, repeated, tag = 5)]
    newcomer_times: Vec<u64>,
    #[prost(double, repeated, tag = 6)]
    newcomer_means: Vec<f64>,
    #[prost(double, repeated, tag = 7)]
    means: Vec<f64>,
    #[prost(message, optional, tag = 8)]
    rise: Option<Increase>,
}

#[derive(Message)]
struct Member {
    #[prost(fixed64, tag = 1)]
    fingerprint: u64,
    #[prost(uint32, repeated, tag = 2)]
    groups: Vec<u32>,
    #[prost(fixed64, tag = 3)]
    time: u64,
    #[prost(fixed64, tag = 4)]
    born: u64,
    #[prost(double, tag = 5)]
    value: f64,
    #[prost(uint32, tag = 6)]
    interval_millis: u32,
    #[prost(fixed64, tag = 7)]
    tally_end: u64,
    #[prost(double, tag = 8)]
    base: f64,
    #[prost(double, tag = 9)]
    excess: f64,
    #[prost(uint32, tag = 10)]
    samples: u32,
    #[prost(uint64, tag = 11)]
    live_nanos: u64,
    #[prost(bool, tag = 12)]
    is_carried: bool,
    #[prost(message, optional, tag = 13)]
    counter: Option<CounterState>,
    #[prost(bool, tag = 14)]
    is_delta: bool,
}

impl Cell {
    fn of(cell: &cell::Cell) -> Self {
        let (nanos, at_end) = (cell.member_nanos, cell.at_end);
        let (high, low) = ((nanos >> 64) as u64, nanos as u64);
        Self {
            end: cell.end.0,
            figures: vec![cell.integral.high, cell.integral.low, at_end.0, cell.min, cell.max],
            counts: vec![high, low, at_end.1.into(), cell.series.into(), cell.samples],
            spans: cell.spans.iter().flat_map(|&span| <[_; 2]>::from(span)).collect(),
            newcomer_times: cell.newcomers.iter().map(|own| own.0.0).collect(),
            newcomer_means: cell.newcomers.iter().map(|own| own.1).collect(),
            means: cell.means.clone(),
            rise: cell.rise.clone(),
        }
    }

    fn restore(self) -> Option<cell::Cell> {
        let &[high, low, at_end, min, max] = self.figures.first_chunk()?;
        let &[nanos_high, nanos_low, count_at_end, series, samples] = self.counts.first_chunk()?;
        let times = self.newcomer_times.into_iter().map(Timestamp);
        Some(cell::Cell {
            end: Timestamp(self.end),
            integral: Integral { high, low },
            member_nanos: u128::from(nanos_high) << 64 | u128::from(nanos_low),
            spans: self.spans.as_chunks().0.iter().map(|&[start, end]| (start, end)).collect(),
            at_end: (at_end, count_at_end as u32),
            newcomers: times.zip(self.newcomer_means).collect(),
            min,
            max,
            series: series as u32,
            samples,
            means: self.means,
            rise: self.rise,
        })
    }
}

impl Group {
    fn of(id: usize, group: &group::Group, store: &Store) -> Self {
        let own = group.outputs.first().map(|(_, _, (_, attrs))| flatten(&store.attrs[*attrs]));
        Self {
            id: id as u32,
            rule: group.rule as u32,
            material: group.material as u32,
            form: group.form.into(),
            unit: group.unit.clone(),
            labels: own.unwrap_or_default(),
            names: group.outputs.iter().map(|(_, _, (name, _))| name.clone()).collect(),
            first_round_start: group.first_round.start.0,
            first_round_end: group.first_round.end.0,
            cells: group.cells.iter().map(Cell::of).collect(),
            total: group.total.clone(),
            since: group.since.0,
            emitting: group.emitting,
        }
    }
}

impl Member {
    fn of(fingerprint: u64, member: &member::Member) -> Self {
        let Tally { end, base, excess, samples, live_nanos, is_carried } = member.tally;
        Self {
            fingerprint,
            groups: member.groups().to_vec(),
            time: member.time.0,
            born: member.born.0,
            value: member.value,
            interval_millis: member.interval,
            tally_end: end.0,
            base,
            excess,
            samples,
            live_nanos,
            is_carried,
            counter: member.rises().map(|rises| rises.counter.clone()),
            is_delta: member.rises().is_some_and(|rises| rises.is_delta),
        }
    }

    fn restore(self, groups: &HashMap<u32, u32>) -> member::Member {
        let Self { base, excess, samples, live_nanos, is_carried, is_delta, .. } = self;
        let end = Timestamp(self.tally_end);
        let mut member = member::Member::default();
        (member.time, member.born) = (Timestamp(self.time), Timestamp(self.born));
        (member.value, member.interval) = (self.value, self.interval_millis);
        member.tally = Tally { end, base, excess, samples, live_nanos, is_carried };
        member.set_groups(self.groups.iter().filter_map(|id| groups.get(id).copied()).collect());
        self.counter.into_iter().for_each(|counter| member.set_rises(Rises { counter, is_delta }));
        member
    }
}

impl Aggregate {
    pub(super) fn encode(&self, store: &Store) -> Vec<u8> {
        let scores = self.rules.iter().zip(&self.completeness.rules);
        let mut bytes = State {
            window_nanos: self.windows.length().as_nanos() as u64,
            closed: self.windows.closed().0,
            began: self.began.unwrap_or_default().0,
            fingerprint_key: vec![self.fingerprints.0, self.fingerprints.1],
            rules: scores
                .map(|(rule, score)| Rule {
                    signature: rule.signature(),
                    emitting: score.emitting,
                    blind_until: score.blind_until.0,
                })
                .collect(),
            ..State::default()
        }
        .encode_to_vec();
        // Messages concatenate, so the whole state is never in memory twice.
        for (id, group) in &self.groups.groups {
            let groups = vec![Group::of(id, group, store)];
            bytes.extend(State { groups, ..State::default() }.encode_to_vec());
        }
        let waiting = self.restored.iter().map(|(&own, &at)| (own, &self.members[at as usize]));
        let known = self
            .named_members()
            .map(|(series, at)| (self.fingerprints.of(&store.view(series)), &self.members[at]));
        for (fingerprint, member) in waiting.chain(known) {
            let members = vec![Member::of(fingerprint, member)];
            bytes.extend(State { members, ..State::default() }.encode_to_vec());
        }
        bytes
    }

    /// Goes on with the groups of the rules that have not changed.
    pub(super) fn take_up(&mut self, state: State, store: &mut Store, now: Timestamp) {
        let (length, closed) = (self.windows.length(), Timestamp(state.closed));
        let max_age = MAX_CHECKPOINT_AGE.min(length * MAX_WINDOWS) + length + self.grace;
        let &[first, second] = &state.fingerprint_key[..] else { return };
        if Duration::from_nanos(state.window_nanos) != length || now.since(closed) > max_age {
            let why = "its checkpoint is too old, or has another `window`";
            return tracing::warn!("processor `{}`: starting afresh, since {why}", self.name);
        }
        self.windows.skip_to(closed);
        (self.fingerprints, self.began) =
            (Fingerprints(first, second), Some(Timestamp(state.began)));
        // Senders have kept what they could not deliver meanwhile.
        self.resumed = now + self.grace;

        let today =
            |rule: &Rule| self.rules.iter().position(|own| own.signature() == rule.signature);
        let positions: Vec<_> = state.rules.iter().map(today).collect();
        for (rule, &at) in state.rules.iter().zip(&positions) {
            if let Some(score) = at.map(|at| &mut self.completeness.rules[at]) {
                (score.emitting, score.blind_until) = (rule.emitting, Timestamp(rule.blind_until));
            }
        }
        let restore = |group: Group| {
            let rule = (*positions.get(group.rule as usize)?)?;
            let material = *Material::ALL.get(group.material as usize)?;
            let (form, labels) = (group.form(), labels(&group.labels));
            let Group { unit, names, .. } = group;
            let target = Target { rule, material, form, unit, labels, names };
            let index = self.groups.open(target, &self.rules[rule], store)?;
            let own = &mut self.groups.groups[index as usize];
            own.first_round.start = Timestamp(group.first_round_start);
            own.first_round.end = Timestamp(group.first_round_end);
            own.cells = group.cells.into_iter().filter_map(Cell::restore).collect();
            (own.total, own.since, own.emitting) =
                (group.total, Timestamp(group.since), group.emitting);
            Some((group.id, index))
        };
        let groups = state.groups.into_iter().filter_map(restore).collect();
        for member in state.members {
            let (fingerprint, member) = (member.fingerprint, member.restore(&groups));
            if !member.groups().is_empty() && !self.restored.contains_key(&fingerprint) {
                member.groups().iter().for_each(|&group| self.groups.enter(group));
                self.restored.insert(fingerprint, self.members.insert(member) as u32);
                self.live_members.add(1);
            }
        }
    }
}
