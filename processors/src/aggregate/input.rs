//! One series as the input of one member: where it has got to, and the samples that wait their turn.

use std::time::Duration;

use gpupipe_model::counter::{CounterState, Increase, NoIncrease};
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::interval::{Interval, longest_step};
use super::sample::Sample;
use crate::sources::SourceId;

/// How many steps between a new series' samples its interval is estimated from, at most.
const STEPS_TO_ESTIMATE: usize = 8;

/// What a held sample of a counter has beside its number.
#[derive(Clone, Deserialize, Serialize)]
struct HeldDetail {
    time: Timestamp,
    start: Timestamp,
    /// The point's whole value.
    whole: Increase,
}

/// What is needed to turn a series' points into increases.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Counter {
    pub state: CounterState,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_delta: bool,
    /// For a standby, its increase since the last sample that the member counted.
    pub uncounted: f64,
    /// The details of the held samples that have a start time or are histograms, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    details: Vec<HeldDetail>,
}

impl Counter {
    pub(super) fn new(state: CounterState, is_delta: bool) -> Box<Self> {
        Box::new(Self { state, is_delta, ..Self::default() })
    }

    /// The increase that `point` brings. A first value is one only if the counter started within the
    /// five minutes before it, and after the processor did.
    #[inline]
    fn increase(
        &mut self,
        point: &Point<'_>,
        started_at: Timestamp,
    ) -> Result<Increase, NoIncrease> {
        if self.is_delta {
            return self.state.delta(point);
        }
        self.state.increase(point, started_at.max(point.time - LOOKBACK))
    }
}

/// A sample whose turn has come, with what it adds if its series is a counter.
pub(super) struct Reading {
    pub sample: Sample,
    pub increase: Option<Increase>,
    /// The counter's sample before this one. Its time is 0 if there was none.
    pub baseline: Sample,
}

/// A series that feeds a member. There is one for every aggregated series, so the size of this
/// struct decides how many series a gateway can take.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Input {
    /// The series' identity. `None` if a reload has taken the series out of the group, or if the
    /// input is from a checkpoint of version 1 and its series has not been seen since.
    pub series: Option<SeriesId>,
    /// The series as it was received, if that differs from its identity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub received: Option<SeriesId>,
    /// The next member that the series feeds. See [`Plans`](super::plan::Plans).
    #[serde(skip)]
    pub next_member: u32,
    /// Whether the series may belong in a group that it is not in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_plan: bool,
    pub source: SourceId,
    /// The time of the newest sample or marker that has had its turn; 0 before the first.
    pub last_time: Timestamp,
    pub is_live: bool,
    /// Whether a sample has come late since the last window closed. The series has then not stopped,
    /// although its source may be far ahead of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_late: bool,
    pub interval: Interval,
    /// The samples after `last_time` that wait their turn, oldest first.
    #[serde(default, skip_serializing_if = "SmallVec::is_empty")]
    pub held: SmallVec<[Sample; 2]>,
    /// Present if the member's group sums increases.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counter: Option<Box<Counter>>,
}

impl Input {
    #[inline]
    pub(super) fn is_delta(&self) -> bool {
        self.counter.as_ref().is_some_and(|counter| counter.is_delta)
    }

    /// Whether the series is expected at each interval. Some senders of deltas send nothing when they
    /// have nothing to add.
    pub(super) fn is_regular(&self) -> bool {
        !self.is_delta() || self.interval.is_steady()
    }

    /// Whether the series has had no sample yet.
    pub(super) fn is_new(&self) -> bool {
        self.last_time.0 == 0 && self.held.is_empty()
    }

    /// The time of the newest sample, held or not.
    pub(super) fn newest(&self) -> Timestamp {
        self.held.last().map_or(self.last_time, |sample| sample.time)
    }

    /// Whether a sample at `time` leaves no room for another after the last.
    #[inline]
    pub(super) fn is_next(&self, time: Timestamp) -> bool {
        self.interval.usual().is_some_and(|usual| time <= self.last_time + longest_step(usual))
    }

    /// Whether the oldest held sample can have its turn without waiting for an earlier one.
    pub(super) fn can_release(&self) -> bool {
        let Some(oldest) = self.held.first() else { return false };
        self.is_next(oldest.time) || self.last_time.0 == 0 && self.interval.usual().is_some()
    }

    /// The first few times between the last sample and the held ones, shortest first.
    fn held_steps(&self) -> SmallVec<[Duration; STEPS_TO_ESTIMATE]> {
        let mut steps = SmallVec::new();
        let mut previous = self.is_live.then_some(self.last_time);
        for sample in self.held.iter().take(STEPS_TO_ESTIMATE) {
            let time = sample.has_value().then_some(sample.time);
            if let (Some(previous), Some(time)) = (previous, time) {
                steps.push(time.since(previous));
            }
            previous = time;
        }
        steps.sort_unstable();
        steps
    }

    /// The series' interval, or an estimate of it from the held samples.
    pub(super) fn estimated_interval(&self) -> Option<Duration> {
        self.interval.usual().or_else(|| {
            let steps = self.held_steps();
            steps.get(steps.len().checked_sub(1)? / 2).copied()
        })
    }

    /// The same, given the interval of another series of the source. A failover between replicas makes
    /// one step short, so steps that are single or uneven do not show a shorter interval than that.
    pub(super) fn expected_interval(&self, of_source: Option<Duration>) -> Option<Duration> {
        self.interval.usual().or_else(|| {
            let estimate = self.estimated_interval()?;
            let is_even = matches!(self.held_steps()[..],
                [shortest, .., longest] if longest <= shortest + shortest / 4);
            Some(of_source.filter(|_| !is_even).map_or(estimate, |other| other.max(estimate)))
        })
    }

    /// Takes the estimate of the interval as known.
    pub(super) fn learn_interval(&mut self, of_source: Option<Duration>) {
        if self.interval.usual().is_none()
            && let Some(estimate) = self.expected_interval(of_source)
        {
            self.interval = Interval::steady(estimate);
        }
    }

    /// Learns the interval of a new series from three evenly spaced samples, if the newest has come
    /// on time. A backlog teaches nothing, since its earlier samples may be yet to come.
    pub(super) fn learn_interval_if_timely(&mut self, now: Timestamp) {
        if self.interval.usual().is_none()
            && self.held.len() <= STEPS_TO_ESTIMATE
            && let [shortest, .., longest] = self.held_steps()[..]
            && longest <= shortest + shortest / 4
            && now.since(self.newest()) < shortest
        {
            self.learn_interval(None);
        }
    }

    /// Holds a sample until its turn. Returns false if it is held already.
    pub(super) fn hold(&mut self, sample: Sample) -> bool {
        let found = self.held.binary_search_by_key(&sample.order(), |held| held.order());
        let Err(position) = found else { return false };
        self.held.insert(position, sample);
        true
    }

    /// Keeps the start time and the buckets of a counter's point whose sample is held.
    pub(super) fn hold_details(&mut self, point: &Point<'_>) {
        if let Some(counter) = &mut self.counter
            && (point.start.0 > 0 || point.number().is_none())
            && let Some(whole) = Increase::of(point)
        {
            let position = counter.details.partition_point(|detail| detail.time < point.time);
            let detail = HeldDetail { time: point.time, start: point.start, whole };
            counter.details.insert(position, detail);
        }
    }

    /// Reads a point that need not be held.
    #[inline]
    pub(super) fn read(
        &mut self,
        point: &Point<'_>,
        mut sample: Sample,
        started_at: Timestamp,
    ) -> Reading {
        let Some(counter) = &mut self.counter else {
            return Reading { sample, increase: None, baseline: sample };
        };
        let baseline = Sample { time: counter.state.time(), value: counter.state.value };
        let increase = counter.increase(point, started_at);
        if matches!(increase, Err(NoIncrease::Unusable)) {
            sample.value = f64::NAN;
        }
        Reading { sample, increase: increase.ok(), baseline }
    }

    /// Removes and reads the oldest held sample. It is made a point again under the id `series`,
    /// which may be any.
    pub(super) fn read_oldest(
        &mut self,
        series: SeriesId,
        started_at: Timestamp,
    ) -> Option<Reading> {
        let sample = *self.held.first()?;
        self.held.remove(0);
        let mut point = Point::sample(series, sample.time, sample.value);
        if let Some(counter) = &mut self.counter
            && counter.details.first().is_some_and(|detail| detail.time == sample.time)
        {
            let HeldDetail { start, whole, .. } = counter.details.remove(0);
            point.start = start;
            if whole.heap_bytes() > 0 {
                let mut batch = Batch::default();
                whole.push(point, &mut batch);
                return Some(self.read(&batch.get(0), sample, started_at));
            }
        }
        Some(self.read(&point, sample, started_at))
    }

    /// Moves on to a sample that has had its turn.
    #[inline]
    pub(super) fn advance(&mut self, sample: Sample) {
        if self.is_live && sample.has_value() {
            let step = sample.time.since(self.last_time);
            if self.interval.usual().is_some() || self.is_delta() {
                self.interval.record(step);
            } else {
                self.interval = Interval::steady(step);
            }
        }
        self.last_time = sample.time;
        self.is_live = sample.has_value();
    }

    /// The memory that the input needs for histograms, and to remember recent deltas.
    pub(super) fn histogram_bytes(&self) -> usize {
        let Some(counter) = &self.counter else { return 0 };
        let held: usize = counter.details.iter().map(|detail| detail.whole.heap_bytes()).sum();
        counter.state.heap_bytes() + held
    }
}
