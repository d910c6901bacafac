//! One output series that has several inputs, and the rounds in which their samples are merged.
//!
//! A round has at most one sample of each input, from [`ROUND`] of sample time, and gives one point.
//! Samples wait in their inputs' queues until no input's sample for the round is awaited. So the
//! points do not depend on when the samples arrive, or on how they are split into requests.

use std::collections::VecDeque;
use std::time::Duration;

use gpupipe_model::counter::CounterState;
use gpupipe_model::state::OrderedMap;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{EXPIRY, LOOKBACK, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use crate::sample_time::next_interval;
use crate::sources::{MAX_WAIT, SourceId, Sources};
use crate::value_type::{GaugeMerger, MergeMethod, ValueType};

/// The longest span of sample time in one round.
const ROUND: Duration = Duration::from_secs(5);
/// How long a round with a new input waits for more new inputs. A sender delivers all of one scrape
/// in less time.
const JOIN_WAIT: Duration = Duration::from_secs(5);
/// The interval that is assumed for an input that has had only one sample.
const ASSUMED_INTERVAL: Duration = Duration::from_secs(60);

/// A point of an input. A stale marker has no value.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Sample {
    pub time: Timestamp,
    pub start: Timestamp,
    pub value: Option<f64>,
}

impl Sample {
    pub(super) fn of(point: &Point<'_>) -> Self {
        Self { time: point.time, start: point.start, value: point.number() }
    }
}

/// The only input that an output series has had.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct SingleInput {
    /// The input's fingerprint.
    pub input: u64,
    /// The time of the newest sample or marker; 0 before the first.
    time: Timestamp,
    /// The newest finite value.
    value: f64,
    is_finite: bool,
    has_ended: bool,
}

impl SingleInput {
    pub(super) fn new(input: u64) -> Self {
        Self { input, value: f64::NAN, ..Self::default() }
    }

    pub(super) fn has_sent(&self) -> bool {
        self.time > Timestamp(0)
    }

    /// Records a point that goes out unmerged.
    #[inline]
    pub(super) fn record(&mut self, point: &Point<'_>) {
        if point.time > self.time {
            let value = point.number().filter(|value| value.is_finite());
            self.time = point.time;
            self.value = value.unwrap_or(self.value);
            self.is_finite = value.is_some();
            self.has_ended = point.is_stale();
        }
    }
}

/// One input series of a [`Merge`].
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Input {
    /// `None` until the input has had a point since the merge began.
    pub series: Option<SeriesId>,
    pub source: SourceId,
    /// The newest value that has been merged.
    counter: CounterState,
    /// The time of the newest sample or marker that has been merged.
    last: Timestamp,
    has_ended: bool,
    /// Whether the newest sample is a finite number. If not, `counter` has an older value.
    is_finite: bool,
    /// The usual time between samples, once that is known.
    interval: Option<Duration>,
    /// The samples that are yet to be merged, oldest first.
    pub queue: VecDeque<Sample>,
}

impl Input {
    /// Queues a sample. Returns false if it is a repeat, or if a later one has been merged.
    pub(super) fn add(&mut self, sample: Sample) -> bool {
        if sample.time <= self.last {
            return false;
        }
        match self.queue.binary_search_by_key(&sample.time, |queued| queued.time) {
            Ok(_) => return false,
            Err(position) => self.queue.insert(position, sample),
        }
        true
    }

    /// Takes a sample as the input's newest, and returns its increase as a counter.
    fn take(&mut self, sample: Sample) -> f64 {
        if self.last > Timestamp(0) {
            let elapsed = sample.time.since(self.last);
            self.interval = Some(next_interval(self.interval, elapsed));
        }
        self.last = sample.time;
        self.has_ended = sample.value.is_none();
        self.is_finite = sample.value.is_some_and(f64::is_finite);
        let Some(value) = sample.value else { return 0.0 };
        let point =
            Point { start: sample.start, ..Point::sample(SeriesId::PENDING, sample.time, value) };
        let increase = self.counter.increase(&point, Timestamp(u64::MAX));
        increase.map_or(0.0, |increase| increase.number)
    }

    /// Whether the input counts in a round at `time`.
    fn is_live(&self, time: Timestamp) -> bool {
        !self.has_ended && self.last > Timestamp(0) && time.since(self.last) < LOOKBACK
    }

    /// The time of the input's second sample from `start` on, which belongs to the next round.
    fn second_from(&self, start: Timestamp) -> Option<Timestamp> {
        let position = if self.last >= start { 0 } else { 1 };
        Some(self.queue.get(position)?.time)
    }

    /// Whether a round from `start` to `end` must wait for a sample of this input.
    fn is_awaited(&self, start: Timestamp, end: Timestamp, context: &Context<'_>) -> bool {
        if self.has_ended || self.last == Timestamp(0) || self.last >= start {
            return false;
        }
        let next = self.queue.front().map(|sample| sample.time);
        let is_missing = match self.interval {
            Some(interval) => {
                let due = self.last + interval;
                due < end && next.is_none_or(|next| next > due + interval / 2)
            }
            None => next.is_none() && self.is_live(start),
        };
        let interval = self.interval.unwrap_or(ASSUMED_INTERVAL);
        is_missing
            && context.sources.is_awaited(self.source, self.last, interval, MAX_WAIT, context.now)
    }
}

/// What a merge needs to close its rounds.
pub(super) struct Context<'a> {
    pub method: MergeMethod,
    pub sources: &'a Sources,
    pub store: &'a Store,
    pub now: Timestamp,
}

/// What a round waits for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wait {
    /// Missing samples, and further new inputs.
    ForAll,
    /// Missing samples only, since a whole scraped page has no further inputs to bring.
    ForKnownInputs,
    Never,
}

/// An output series that has several inputs.
#[derive(Deserialize, Serialize)]
pub(super) struct Merge {
    /// The series under which the merged points go out.
    pub series: SeriesId,
    /// The inputs, by their fingerprints.
    pub inputs: OrderedMap<u64, Input>,
    /// The first values of the inputs as counters, plus all of their increases.
    total: f64,
    /// The time of the last point that went out.
    sent: Timestamp,
    /// The service time at which a new input joined, until its first round has closed.
    pub joined: Option<Timestamp>,
    /// The input that the oldest round waits for. Other inputs' samples cannot close that round.
    pub awaited: Option<u64>,
}

impl Merge {
    pub(super) fn new(series: SeriesId) -> Self {
        let inputs = OrderedMap::default();
        Self { series, inputs, total: 0.0, sent: Timestamp(0), joined: None, awaited: None }
    }

    /// Adds the input that had the output to itself, and whose points went out unmerged.
    pub(super) fn adopt(&mut self, single: SingleInput, source: SourceId) {
        let mut input = Input { source, ..Input::default() };
        input.take(Sample { time: single.time, value: Some(single.value), ..Sample::default() });
        input.has_ended = single.has_ended;
        input.is_finite &= single.is_finite;
        self.total = input.counter.value;
        self.sent = single.time;
        self.inputs.insert(single.input, input);
    }

    /// Whether any input has not ended.
    pub(super) fn has_open_input(&self) -> bool {
        self.inputs.values().any(|input| !input.has_ended)
    }

    /// The time of the oldest queued sample.
    pub(super) fn oldest(&self) -> Option<Timestamp> {
        self.inputs.values().filter_map(|input| Some(input.queue.front()?.time)).min()
    }

    /// Closes each round that need not wait. Returns the number of samples that have been merged.
    pub(super) fn close_rounds(
        &mut self,
        wait: Wait,
        context: &Context<'_>,
        out: &mut Batch,
    ) -> usize {
        let mut merged = 0;
        self.awaited = None;
        while let Some(start) = self.oldest() {
            let next_round = self.inputs.values().filter_map(|input| input.second_from(start));
            let next_round = next_round.filter(|&time| time > start).min();
            let end = next_round.unwrap_or(Timestamp(u64::MAX)).min(start + ROUND);
            if wait != Wait::Never {
                // The input that reports last is the one whose sample is worth another look.
                let awaited = self.inputs.iter();
                let awaited = awaited.filter(|(_, input)| input.is_awaited(start, end, context));
                self.awaited = awaited.max_by_key(|(_, input)| input.last).map(|(&key, _)| key);
                let served = context.sources.clock.at(context.now);
                let may_grow = wait == Wait::ForAll
                    && next_round.is_none()
                    && self.joined.is_some_and(|joined| served.since(joined) < JOIN_WAIT);
                if self.awaited.is_some() || may_grow {
                    break;
                }
            }
            merged += self.close_round(start, end, context, out);
        }
        merged
    }

    /// Merges each input's oldest sample if that is from before `end`, and emits the result. Returns
    /// the number of those samples.
    fn close_round(
        &mut self,
        start: Timestamp,
        end: Timestamp,
        context: &Context<'_>,
        out: &mut Batch,
    ) -> usize {
        let (mut time, mut merged) = (start, 0);
        for input in self.inputs.values_mut() {
            let is_in_round = |sample: &&Sample| sample.time < end || sample.time == start;
            let Some(&sample) = input.queue.front().filter(is_in_round) else { continue };
            input.queue.pop_front();
            self.total += input.take(sample);
            // A counter's whole value is added only if no point has gone out yet. Later it would
            // show as an increase that never happened.
            if self.sent == Timestamp(0) && input.is_finite {
                self.total += input.counter.value;
            }
            time = time.max(sample.time);
            merged += 1;
        }
        self.joined = None;
        // The first input's point may have gone out unmerged for this round, and the merged point
        // then follows it. The samples of an older round count only towards later points.
        if self.sent.since(time) < ROUND {
            self.sent = time.max(self.sent + MILLISECOND);
            out.push(self.point(context));
        }
        merged
    }

    /// The merged point at `sent`. It is a stale marker if no input is left.
    fn point(&self, context: &Context<'_>) -> Point<'static> {
        let mut live = self.inputs.values().filter(|input| input.is_live(self.sent)).peekable();
        if live.peek().is_none() {
            return Point::stale(self.series, self.sent);
        }
        let mut merger = GaugeMerger::default();
        for input in live.filter(|input| input.is_finite) {
            merger.add(context.method, input.counter.value);
        }
        let sums_increases = context.method == MergeMethod::Sum
            && ValueType::of(context.store.view(self.series).metric).sums_increases();
        let value = match merger.result(context.method) {
            Some(_) if sums_increases => self.total,
            merged => merged.unwrap_or(f64::NAN),
        };
        Point::sample(self.series, self.sent, value)
    }

    /// Forgets the inputs that the merge has long gone on without.
    pub(super) fn remove_expired(&mut self) {
        self.inputs
            .retain(|_, input| !input.queue.is_empty() || self.sent.since(input.last) < EXPIRY);
    }
}
