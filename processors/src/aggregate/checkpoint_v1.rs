//! Reads the `aggregate` processor's checkpoint of version 1, which is protobuf.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::Timestamp;
use gpupipe_model::counter::{CounterState, Increase};
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::state::StateError;
use gpupipe_model::store::Store;
use prost::Message;

use super::accumulator::{self, EarlySeries, LiveSpan, SamplesAtEnd, WeightedSum};
use super::group::{self, Found};
use super::group_spec::{Format, GroupSpec};
use super::input::{Counter, Input};
use super::interval::Interval;
use super::mean::RunningMean;
use super::member;
use super::output::InputKind;
use super::sample::Sample;
use super::state::Aggregate;
use super::warm_up::WarmUp;
use super::windows::Windows;
use crate::series_text::unflatten;
use crate::sources::SourceId;

#[derive(Message)]
struct Checkpoint {
    #[prost(uint64, tag = 1)]
    window_nanos: u64,
    #[prost(fixed64, tag = 2)]
    closed_until: u64,
    #[prost(fixed64, tag = 3)]
    started_at: u64,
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
    is_emitting: bool,
    #[prost(fixed64, tag = 3)]
    observed_since: u64,
}

#[derive(Message)]
struct Group {
    /// The number by which stored members refer to this group.
    #[prost(uint32, tag = 1)]
    id: u32,
    #[prost(uint32, tag = 2)]
    rule: u32,
    /// The group's kind of input: 0 for values, 1 for increases, 2 for buckets.
    #[prost(uint32, tag = 3)]
    input_kind: u32,
    #[prost(enumeration = "Format", tag = 4)]
    format: i32,
    #[prost(string, tag = 5)]
    unit: String,
    #[prost(string, repeated, tag = 6)]
    labels: Vec<String>,
    #[prost(string, repeated, tag = 7)]
    names: Vec<String>,
    #[prost(fixed64, tag = 8)]
    warm_up_start: u64,
    #[prost(fixed64, tag = 9)]
    warm_up_end: u64,
    #[prost(message, repeated, tag = 10)]
    accumulators: Vec<Accumulator>,
    #[prost(message, optional, tag = 11)]
    total: Option<Increase>,
    #[prost(fixed64, tag = 12)]
    total_start: u64,
    #[prost(bool, tag = 13)]
    is_emitting: bool,
}

#[derive(Message)]
struct Accumulator {
    #[prost(fixed64, tag = 1)]
    window_end: u64,
    /// Five numbers: the weighted sum, its rounding error, the sum of the samples at the window's
    /// end, the minimum and the maximum.
    #[prost(double, repeated, tag = 2)]
    values: Vec<f64>,
    /// Five counts: the high and low halves of the members' live time, the samples at the window's
    /// end, the series, and all samples.
    #[prost(uint64, repeated, tag = 3)]
    counts: Vec<u64>,
    /// The start and the end of each live span, in turn.
    #[prost(fixed64, repeated, tag = 4)]
    live_spans: Vec<u64>,
    #[prost(fixed64, repeated, tag = 5)]
    early_times: Vec<u64>,
    #[prost(double, repeated, tag = 6)]
    early_means: Vec<f64>,
    #[prost(double, repeated, tag = 7)]
    means: Vec<f64>,
    #[prost(message, optional, tag = 8)]
    increase: Option<Increase>,
}

#[derive(Message)]
struct Member {
    #[prost(fixed64, tag = 1)]
    fingerprint: u64,
    #[prost(uint32, repeated, tag = 2)]
    groups: Vec<u32>,
    #[prost(fixed64, tag = 3)]
    last_time: u64,
    #[prost(fixed64, tag = 4)]
    first_time: u64,
    #[prost(double, tag = 5)]
    last_value: f64,
    #[prost(uint32, tag = 6)]
    interval_millis: u32,
    #[prost(fixed64, tag = 7)]
    window_end: u64,
    #[prost(double, tag = 8)]
    base: f64,
    #[prost(double, tag = 9)]
    scaled_excess: f64,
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

impl Accumulator {
    fn restore(self) -> Option<accumulator::Accumulator> {
        let &[rounded, error, sum_at_end, min, max] = self.values.first_chunk()?;
        let &[nanos_high, nanos_low, count_at_end, series, samples] = self.counts.first_chunk()?;
        let (spans, _) = self.live_spans.as_chunks();
        let early_series = self.early_times.into_iter().zip(self.early_means);
        Some(accumulator::Accumulator {
            weighted_sum: WeightedSum { rounded, error },
            member_nanos: [nanos_high, nanos_low],
            live_spans: spans.iter().map(|&[start, end]| LiveSpan { start, end }).collect(),
            at_end: SamplesAtEnd { sum: sum_at_end, count: count_at_end as u32 },
            early_series: early_series
                .map(|(time, mean)| EarlySeries { first_time: Timestamp(time), mean })
                .collect(),
            min,
            max,
            series: series as u32,
            samples,
            means: self.means,
            increase: self.increase,
            ..accumulator::Accumulator::new(Timestamp(self.window_end))
        })
    }
}

impl Member {
    /// Rebuilds the member for one of its groups. Its series is not known until it is seen again.
    fn restore(&self, group: u32, sums_increases: bool, source: SourceId) -> member::Member {
        let last = Sample { time: Timestamp(self.last_time), value: self.last_value };
        let mut input =
            Input { source, last_time: last.time, is_live: last.has_value(), ..Input::default() };
        if self.interval_millis > 0 {
            input.interval = Interval::steady(Duration::from_millis(self.interval_millis.into()));
        }
        if sums_increases {
            input.counter =
                Some(Counter::new(self.counter.clone().unwrap_or_default(), self.is_delta));
        }
        member::Member {
            // The time of the first sample is 0 in the checkpoint once its window has closed.
            first_time: Timestamp(self.first_time.max(1)),
            last,
            mean: RunningMean {
                window_end: Timestamp(self.window_end),
                base: self.base,
                scaled_excess: self.scaled_excess,
                samples: self.samples,
                live_nanos: self.live_nanos,
                is_carried: self.is_carried,
            },
            ..member::Member::new(group, input)
        }
    }
}

impl Aggregate {
    /// Restores the groups and members of the rules that have not changed since the checkpoint, under
    /// the checkpoint's length of window.
    pub(super) fn import_v1(
        &mut self,
        payload: &[u8],
        store: &mut Store,
        now: Timestamp,
    ) -> Result<(), StateError> {
        if payload.is_empty() {
            // A running process emptied its checkpoint, so it has crashed with its state.
            self.state.has_missed_samples = true;
            return Ok(());
        }
        let checkpoint = Checkpoint::decode(payload).map_err(StateError::invalid)?;
        let (&[first_key, second_key], 1..) =
            (&checkpoint.fingerprint_key[..], checkpoint.window_nanos)
        else {
            return Err(StateError::Damaged);
        };
        let closed_until = Timestamp(checkpoint.closed_until);
        let state = &mut self.state;
        state.windows = Windows::new(Duration::from_nanos(checkpoint.window_nanos));
        state.fingerprints = Fingerprints(first_key, second_key);
        state.started_at = Some(Timestamp(checkpoint.started_at));
        state.schedule.due_until = closed_until;
        state.groups.removed_until = closed_until;
        for rule in &mut state.completeness {
            (rule.observed_since, rule.sent_until) = (now, closed_until);
        }

        let rule_indexes: Vec<_> =
            checkpoint.rules.iter().map(|rule| self.import_rule(rule)).collect();
        let mut group_indexes = HashMap::default();
        for group in checkpoint.groups {
            let id = group.id;
            if let Some(&Some(rule)) = rule_indexes.get(group.rule as usize)
                && let Some(index) = self.import_group(group, rule, closed_until, store)
            {
                group_indexes.insert(id, index);
            }
        }
        let state = &mut self.state;
        let source = state.sources.unknown();
        state.sources.observe(source, closed_until, now);
        for stored in checkpoint.members {
            for &index in stored.groups.iter().filter_map(|id| group_indexes.get(id)) {
                let group = &mut state.groups.all[index as usize];
                let member =
                    state.members.insert(stored.restore(index, group.sums_increases(), source))
                        as u32;
                group.members.push(member);
                state.imported_members.insert((stored.fingerprint, index), member);
            }
        }
        state.measure();
        Ok(())
    }

    /// Returns a stored rule's index in the current config, or `None` if the rule has changed.
    fn import_rule(&mut self, stored: &Rule) -> Option<usize> {
        let index = self.rules.iter().position(|rule| rule.signature() == stored.signature)?;
        let completeness = &mut self.state.completeness[index];
        completeness.is_emitting = stored.is_emitting;
        completeness.observed_since = Timestamp(stored.observed_since);
        Some(index)
    }

    /// Recreates a stored group under the rule at index `rule`, and returns the group's new index.
    fn import_group(
        &mut self,
        stored: Group,
        rule: usize,
        closed_until: Timestamp,
        store: &mut Store,
    ) -> Option<u32> {
        let spec = GroupSpec {
            rule,
            input_kind: *InputKind::ALL.get(stored.input_kind as usize)?,
            format: stored.format(),
            labels: unflatten(&stored.labels),
            unit: stored.unit,
            names: stored.names,
        };
        let Found::Nothing = self.state.groups.find(&spec, store) else { return None };
        let group = group::Group {
            warm_up: WarmUp {
                start: Timestamp(stored.warm_up_start),
                end: Timestamp(stored.warm_up_end),
            },
            accumulators: stored
                .accumulators
                .into_iter()
                .filter_map(Accumulator::restore)
                .collect(),
            total: stored.total,
            total_start: Timestamp(stored.total_start),
            is_emitting: stored.is_emitting,
            ..group::Group::new(&spec, &self.rules[rule], closed_until, store)
        };
        (!group.outputs.is_empty()).then(|| self.state.groups.insert(group))
    }
}
