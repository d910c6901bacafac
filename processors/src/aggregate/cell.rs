//! What one group has gathered in one window.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::counter::Increase;
use smallvec::SmallVec;

use super::group::FirstRound;
use super::output::Output;

/// Scales nanoseconds, exactly, so that a year weighs under 1 and no product overflows.
const WEIGHT: f64 = 1.0 / (1u64 << 55) as f64;
/// Beyond this many separate spans of life in one window, the shortest gap counts as live.
const MAX_SPANS: usize = 64;

/// A sum of products that keeps its rounding errors, so that a steady 409.692 comes out as 409.692.
#[derive(Clone, Copy, Default)]
pub(super) struct Integral {
    pub high: f64,
    pub low: f64,
}

impl Integral {
    #[inline]
    fn add(&mut self, value: f64, weight: f64) {
        let product = value * weight;
        let sum = self.high + product;
        let absorbed = sum - self.high;
        let sum_error = (self.high - (sum - absorbed)) + (product - absorbed);
        self.low += sum_error + value.mul_add(weight, -product);
        self.high = sum;
    }

    fn over(self, weight: f64) -> f64 {
        let rough = self.high / weight;
        let correction = ((-rough).mul_add(weight, self.high) + self.low) / weight;
        if correction.is_finite() { rough + correction } else { rough }
    }
}

pub(super) struct Cell {
    pub end: Timestamp,
    pub integral: Integral,
    /// The sum of the members' live time.
    pub member_nanos: u128,
    /// When any member was live: sorted, and apart from each other.
    pub spans: SmallVec<[(u64, u64); 1]>,
    /// The sum and number of the samples at the very end, which have no time to be live for. They
    /// are the result only if there is nothing else.
    pub at_end: (f64, u32),
    /// The first sample's time, and the mean, of members that may be of the first round.
    pub newcomers: Vec<(Timestamp, f64)>,
    pub min: f64,
    pub max: f64,
    pub series: u32,
    pub samples: u64,
    /// Each series' mean, if an output is a percentile.
    pub means: Vec<f64>,
    /// The sum of the members' rises, if the outputs are made of those.
    pub rise: Option<Increase>,
}

impl Cell {
    pub(super) fn new(end: Timestamp) -> Self {
        let (integral, member_nanos, spans, at_end, newcomers, series, samples) =
            Default::default();
        let (min, max) = (f64::INFINITY, f64::NEG_INFINITY);
        Self {
            end,
            integral,
            member_nanos,
            spans,
            at_end,
            newcomers,
            min,
            max,
            series,
            samples,
            means: Vec::new(),
            rise: None,
        }
    }

    #[inline]
    pub(super) fn note_extreme(&mut self, value: f64) {
        (self.min, self.max) = (self.min.min(value), self.max.max(value));
    }

    /// `first` is whether it is its series' first in this window.
    #[inline]
    pub(super) fn add_sample(&mut self, value: f64, first: bool, at_end: bool) {
        self.note_extreme(value);
        self.samples += 1;
        self.series += u32::from(first);
        if at_end {
            self.at_end = (self.at_end.0 + value, self.at_end.1 + 1);
        }
    }

    /// A member was live from `from` to `to`. A `carried` value stands in for its samples.
    #[inline]
    pub(super) fn add_life(&mut self, from: Timestamp, to: Timestamp, carried: Option<f64>) {
        match &mut self.spans[..] {
            [.., (start, end)] if (*start..=*end).contains(&from.0) => *end = to.0.max(*end),
            _ => self.insert_span(from.0, to.0),
        }
        if let Some(value) = carried {
            self.note_extreme(value);
            self.series += 1;
        }
    }

    /// A member's whole part in the window. `born` is given if it may be of the first round.
    pub(super) fn add_mean(&mut self, mean: f64, live_nanos: u64, born: Option<Timestamp>) {
        self.integral.add(mean, live_nanos as f64 * WEIGHT);
        self.member_nanos += u128::from(live_nanos);
        if let Some(born) = born {
            // In a gateway's first window, every series is one.
            let Self { newcomers, .. } = self;
            if newcomers.len() == newcomers.capacity() {
                newcomers.reserve_exact(newcomers.len() / 8 + 4);
            }
            newcomers.push((born, mean));
        }
    }

    /// Counts the members of the first round from its start, or from the window's `start`.
    pub(super) fn backdate(&mut self, round: &FirstRound, start: Timestamp) {
        let from = round.start.max(start);
        for (born, mean) in std::mem::take(&mut self.newcomers) {
            if round.includes(born) && born > from {
                self.add_life(from, born, None);
                self.add_mean(mean, born.0 - from.0, None);
            }
        }
    }

    fn insert_span(&mut self, from: u64, to: u64) {
        let first = self.spans.partition_point(|&(_, end)| end < from);
        let after = self.spans.partition_point(|&(start, _)| start <= to);
        let widen = |(from, to): (u64, u64), (start, end)| (from.min(start), to.max(end));
        let merged = self.spans.drain(first..after).fold((from, to), widen);
        self.spans.insert(first, merged);
        if self.spans.len() > MAX_SPANS {
            let gap = |&at: &usize| self.spans[at].0 - self.spans[at - 1].1;
            let at = (1..self.spans.len()).min_by_key(gap).unwrap_or(1);
            self.spans[at - 1].1 = self.spans.remove(at).1;
        }
    }

    /// Whether any series counts in it. One that only ended in it does not.
    pub(super) fn has_result(&self) -> bool {
        self.series > 0 || self.rise.is_some()
    }

    /// For `total` and `histogram`, only this window's part.
    pub(super) fn result(&mut self, output: Output, length: Duration) -> f64 {
        let rise = self.rise.as_ref().map_or(0.0, |rise| rise.number);
        let live_nanos: u64 = self.spans.iter().map(|(start, end)| end - start).sum();
        match output {
            Output::Sum if live_nanos == 0 => self.at_end.0,
            Output::Avg if live_nanos == 0 => self.at_end.0 / f64::from(self.at_end.1.max(1)),
            Output::Sum => self.integral.over(live_nanos as f64 * WEIGHT),
            Output::Avg => self.integral.over(self.member_nanos as f64 * WEIGHT),
            Output::Min => self.min,
            Output::Max => self.max,
            Output::Counter => self.series.into(),
            Output::Samples => self.samples as f64,
            Output::Percentile(_) if self.means.is_empty() => f64::NAN,
            Output::Percentile(percentile) => {
                let rank = percentile.rank(self.means.len());
                *self.means.select_nth_unstable_by(rank, f64::total_cmp).1
            }
            Output::Total | Output::Histogram => rise,
            Output::Rate => rise / length.as_secs_f64(),
        }
    }
}
