//! The `aggregate` processor's checkpoint, as protobuf. Fields may be added, but never changed or
//! renumbered.

use ahash::HashMap;
use gpupipe_model::Timestamp;
use gpupipe_model::counter::{CounterState, Increase};
use gpupipe_model::store::Store;
use prost::Message;

use super::accumulator::{self, EarlySeries, LiveSpan, SamplesAtEnd, WeightedSum};
use super::group;
use super::group_spec::Format;
use super::member::{self, IncreaseTracker, RunningMean};
use crate::series_text::flatten;

#[derive(Message)]
pub(super) struct State {
    #[prost(uint64, tag = 1)]
    pub window_nanos: u64,
    #[prost(fixed64, tag = 2)]
    pub closed_until: u64,
    #[prost(fixed64, tag = 3)]
    pub started_at: u64,
    #[prost(fixed64, repeated, tag = 4)]
    pub fingerprint_key: Vec<u64>,
    #[prost(message, repeated, tag = 5)]
    pub rules: Vec<Rule>,
    #[prost(message, repeated, tag = 6)]
    pub groups: Vec<Group>,
    #[prost(message, repeated, tag = 7)]
    pub members: Vec<Member>,
}

#[derive(Message)]
pub(super) struct Rule {
    #[prost(string, repeated, tag = 1)]
    pub signature: Vec<String>,
    #[prost(bool, tag = 2)]
    pub is_emitting: bool,
    #[prost(fixed64, tag = 3)]
    pub observed_since: u64,
}

#[derive(Message)]
pub(super) struct Group {
    /// The number by which stored members refer to this group.
    #[prost(uint32, tag = 1)]
    pub id: u32,
    #[prost(uint32, tag = 2)]
    pub rule: u32,
    /// The group's kind of input: 0 for values, 1 for increases, 2 for buckets.
    #[prost(uint32, tag = 3)]
    pub input_kind: u32,
    #[prost(enumeration = "Format", tag = 4)]
    pub format: i32,
    #[prost(string, tag = 5)]
    pub unit: String,
    #[prost(string, repeated, tag = 6)]
    pub labels: Vec<String>,
    #[prost(string, repeated, tag = 7)]
    pub names: Vec<String>,
    #[prost(fixed64, tag = 8)]
    pub warm_up_start: u64,
    #[prost(fixed64, tag = 9)]
    pub warm_up_end: u64,
    #[prost(message, repeated, tag = 10)]
    pub accumulators: Vec<Accumulator>,
    #[prost(message, optional, tag = 11)]
    pub total: Option<Increase>,
    #[prost(fixed64, tag = 12)]
    pub total_start: u64,
    #[prost(bool, tag = 13)]
    pub is_emitting: bool,
}

#[derive(Message)]
pub(super) struct Accumulator {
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
pub(super) struct Member {
    #[prost(fixed64, tag = 1)]
    pub fingerprint: u64,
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
    fn of(live: &accumulator::Accumulator) -> Self {
        let WeightedSum { rounded, error } = live.weighted_sum;
        let nanos_high = (live.member_nanos >> 64) as u64;
        let nanos_low = live.member_nanos as u64;
        let count_at_end = live.at_end.count.into();
        Self {
            window_end: live.window_end.0,
            values: vec![rounded, error, live.at_end.sum, live.min, live.max],
            counts: vec![nanos_high, nanos_low, count_at_end, live.series.into(), live.samples],
            live_spans: live.live_spans.iter().flat_map(|span| [span.start, span.end]).collect(),
            early_times: live.early_series.iter().map(|series| series.first_time.0).collect(),
            early_means: live.early_series.iter().map(|series| series.mean).collect(),
            means: live.means.clone(),
            increase: live.increase.clone(),
        }
    }

    pub(super) fn restore(self) -> Option<accumulator::Accumulator> {
        let &[rounded, error, sum_at_end, min, max] = self.values.first_chunk()?;
        let &[nanos_high, nanos_low, count_at_end, series, samples] = self.counts.first_chunk()?;
        let (spans, _) = self.live_spans.as_chunks();
        let early_series = self.early_times.into_iter().zip(self.early_means);
        Some(accumulator::Accumulator {
            window_end: Timestamp(self.window_end),
            weighted_sum: WeightedSum { rounded, error },
            member_nanos: u128::from(nanos_high) << 64 | u128::from(nanos_low),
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
        })
    }
}

impl Group {
    pub(super) fn of(id: usize, group: &group::Group, store: &Store) -> Self {
        let labels = group.outputs.first().map(|output| flatten(&store.attrs[output.key.labels]));
        Self {
            id: id as u32,
            rule: group.rule as u32,
            input_kind: group.input_kind as u32,
            format: group.format.into(),
            unit: group.unit.clone(),
            labels: labels.unwrap_or_default(),
            names: group.outputs.iter().map(|output| output.key.name.clone()).collect(),
            warm_up_start: group.warm_up.start.0,
            warm_up_end: group.warm_up.end.0,
            accumulators: group.accumulators.iter().map(Accumulator::of).collect(),
            total: group.total.clone(),
            total_start: group.total_start.0,
            is_emitting: group.is_emitting,
        }
    }
}

impl Member {
    pub(super) fn of(fingerprint: u64, member: &member::Member) -> Self {
        Self {
            fingerprint,
            groups: member.groups().to_vec(),
            last_time: member.last_time.0,
            first_time: member.first_time.0,
            last_value: member.last_value,
            interval_millis: member.interval_millis,
            window_end: member.mean.window_end.0,
            base: member.mean.base,
            scaled_excess: member.mean.scaled_excess,
            samples: member.mean.samples,
            live_nanos: member.mean.live_nanos,
            is_carried: member.mean.is_carried,
            counter: member.increases().map(|tracker| tracker.counter.clone()),
            is_delta: member.increases().is_some_and(|tracker| tracker.is_delta),
        }
    }

    /// Rebuilds the member. `group_indexes` has the new index of each restored group, by stored id.
    pub(super) fn restore(self, group_indexes: &HashMap<u32, u32>) -> member::Member {
        let mut member = member::Member::default();
        member.last_time = Timestamp(self.last_time);
        member.first_time = Timestamp(self.first_time);
        member.last_value = self.last_value;
        member.interval_millis = self.interval_millis;
        member.mean = RunningMean {
            window_end: Timestamp(self.window_end),
            base: self.base,
            scaled_excess: self.scaled_excess,
            samples: self.samples,
            live_nanos: self.live_nanos,
            is_carried: self.is_carried,
        };
        let groups = self.groups.iter().filter_map(|id| group_indexes.get(id).copied());
        member.set_groups(groups.collect());
        if let Some(counter) = self.counter {
            member.set_increases(IncreaseTracker { counter, is_delta: self.is_delta });
        }
        member
    }
}
