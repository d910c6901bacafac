//! What one group has accumulated in one window, and the outputs that are computed from it.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::counter::Increase;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::output::Output;
use super::sample::Sample;
use super::warm_up::WarmUp;

/// The factor that turns a duration in nanoseconds into a weight for a time-weighted mean. A year
/// weighs less than 1, so a value times its weight cannot overflow. The factor is a power of two,
/// so multiplying by it adds no rounding error.
const WEIGHT_PER_NANO: f64 = 1.0 / (1u64 << 55) as f64;
/// The most separate spans of time that a group records for when its series were live in one
/// window. When a 65th span is added, the two closest spans are joined, and the gap between them
/// counts as live time.
const MAX_SPANS: usize = 64;

/// A weighted sum that carries its rounding errors along (compensated summation), so that the mean
/// of a steady 409.692 is exactly 409.692.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct WeightedSum {
    pub rounded: f64,
    /// The difference between the exact sum and `rounded`.
    pub error: f64,
}

impl WeightedSum {
    #[inline]
    fn add(&mut self, value: f64, weight: f64) {
        let product = value * weight;
        let sum = self.rounded + product;
        let absorbed = sum - self.rounded;
        let sum_error = (self.rounded - (sum - absorbed)) + (product - absorbed);
        let product_error = value.mul_add(weight, -product);
        self.error += sum_error + product_error;
        self.rounded = sum;
    }

    fn divided_by(self, weight: f64) -> f64 {
        let rough = self.rounded / weight;
        let correction = ((-rough).mul_add(weight, self.rounded) + self.error) / weight;
        if correction.is_finite() { rough + correction } else { rough }
    }
}

/// A span of time in which at least one series of a group was live, in nanoseconds since 1970.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct LiveSpan {
    pub start: u64,
    pub end: u64,
}

/// The sum and count of the samples whose timestamp is exactly a window's end. Their series are
/// live for no time in that window, so these samples decide `sum` and `avg` only if no other series
/// of the group was live in it.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct SamplesAtEnd {
    pub sum: f64,
    pub count: u32,
}

/// A series that may have first appeared during its group's [`WarmUp`], the time just after the
/// group's first sample. If it did, it is counted as live from the start of that time.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct EarlySeries {
    pub first_time: Timestamp,
    /// The mean of the series' samples in the window.
    pub mean: f64,
}

/// The running results of one group in one window.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Accumulator {
    pub window_end: Timestamp,
    /// The sum over the group's series of each one's mean times its live time.
    pub weighted_sum: WeightedSum,
    /// The sum of the live times of the group's series, as its high and low 64 bits.
    pub member_nanos: [u64; 2],
    /// When any of the group's series was live. The spans are sorted, and do not touch.
    pub live_spans: SmallVec<[LiveSpan; 1]>,
    pub at_end: SamplesAtEnd,
    /// The series whose live time may be extended back to the start of the group's warm-up.
    pub early_series: Vec<EarlySeries>,
    pub min: f64,
    pub max: f64,
    /// The newest sample. Of several with one time, the greatest.
    pub last: Sample,
    /// The number of series that count in the window.
    pub series: u32,
    /// The number of series that should count in the window, and do not.
    pub absent_series: u32,
    /// The sum of the times for which series were missing.
    pub missing_seconds: f64,
    pub samples: u64,
    /// Each series' mean in the window. Empty unless one of the outputs is a percentile.
    pub means: Vec<f64>,
    /// The sum of the series' increases, for the outputs `total`, `increase`, `rate` and `histogram`.
    pub increase: Option<Increase>,
}

impl Accumulator {
    pub(super) fn new(window_end: Timestamp) -> Self {
        Self {
            window_end,
            weighted_sum: WeightedSum::default(),
            member_nanos: [0; 2],
            live_spans: SmallVec::new(),
            at_end: SamplesAtEnd::default(),
            early_series: Vec::new(),
            min: f64::INFINITY,
            max: f64::NEG_INFINITY,
            last: Sample { time: Timestamp(0), value: f64::NAN },
            series: 0,
            absent_series: 0,
            missing_seconds: 0.0,
            samples: 0,
            means: Vec::new(),
            increase: None,
        }
    }

    #[inline]
    pub(super) fn update_min_max(&mut self, value: f64) {
        self.min = self.min.min(value);
        self.max = self.max.max(value);
    }

    #[inline]
    fn update_last(&mut self, sample: Sample) {
        if (sample.time, sample.value) > (self.last.time, self.last.value) {
            self.last = sample;
        }
    }

    /// Counts a sample. `is_first` says whether it is its series' first sample in this window.
    #[inline]
    pub(super) fn add_sample(&mut self, sample: Sample, is_first: bool) {
        self.update_min_max(sample.value);
        self.update_last(sample);
        self.samples += 1;
        self.series += u32::from(is_first);
        if sample.time == self.window_end {
            self.at_end.sum += sample.value;
            self.at_end.count += 1;
        }
    }

    /// Counts a series that has no sample in this window, with its value from an earlier window.
    #[inline]
    pub(super) fn add_carried(&mut self, sample: Sample) {
        self.update_min_max(sample.value);
        self.update_last(sample);
        self.series += 1;
    }

    /// Records that one of the group's series was live from `from` to `to`.
    #[inline]
    pub(super) fn add_live_span(&mut self, from: Timestamp, to: Timestamp) {
        match self.live_spans.last_mut() {
            Some(last) if (last.start..=last.end).contains(&from.0) => {
                last.end = last.end.max(to.0);
            }
            _ => self.insert_span(LiveSpan { start: from.0, end: to.0 }),
        }
    }

    /// Inserts a live span in order, and merges it with the spans that it touches.
    fn insert_span(&mut self, mut new: LiveSpan) {
        let spans = &mut self.live_spans;
        let first = spans.partition_point(|span| span.end < new.start);
        let after = spans.partition_point(|span| span.start <= new.end);
        for touched in spans.drain(first..after) {
            new.start = new.start.min(touched.start);
            new.end = new.end.max(touched.end);
        }
        spans.insert(first, new);
        if spans.len() > MAX_SPANS {
            let gap_before = |&index: &usize| spans[index].start - spans[index - 1].end;
            let index = (1..spans.len()).min_by_key(gap_before).unwrap_or(1);
            spans[index - 1].end = spans.remove(index).end;
        }
    }

    /// Adds a series' mean in this window, weighted by the time for which the series was live.
    pub(super) fn add_mean(&mut self, mean: f64, live_nanos: u64) {
        self.weighted_sum.add(mean, live_nanos as f64 * WEIGHT_PER_NANO);
        let [high, low] = self.member_nanos;
        let (low, carry) = low.overflowing_add(live_nanos);
        self.member_nanos = [high + u64::from(carry), low];
    }

    pub(super) fn add_early_series(&mut self, series: EarlySeries) {
        // In the first window after a start, this list gets every series of the group. To save
        // memory it grows by an eighth at a time, where `push` would double it.
        if self.early_series.len() == self.early_series.capacity() {
            self.early_series.reserve_exact(self.early_series.len() / 8 + 4);
        }
        self.early_series.push(series);
    }

    /// Counts the series that appeared during the group's warm-up as live since the warm-up
    /// started, or since `window_start` if that is later.
    pub(super) fn backdate_early_series(&mut self, warm_up: &WarmUp, window_start: Timestamp) {
        let from = warm_up.start.max(window_start);
        for EarlySeries { first_time, mean } in std::mem::take(&mut self.early_series) {
            if warm_up.includes(first_time) && first_time > from {
                self.add_live_span(from, first_time);
                self.add_mean(mean, first_time.0 - from.0);
            }
        }
    }

    /// Whether any series counts in this window. A series with only a stale marker there does not.
    pub(super) fn has_result(&self) -> bool {
        self.series > 0 || self.increase.is_some()
    }

    /// The value of `output` for this window. For `total` and `histogram` it is only this window's
    /// increase, since the group keeps the running total.
    pub(super) fn result(&mut self, output: Output, window_length: Duration) -> f64 {
        let increase = self.increase.as_ref().map_or(0.0, |increase| increase.number);
        let live_nanos: u64 = self.live_spans.iter().map(|span| span.end - span.start).sum();
        let [high, low] = self.member_nanos.map(u128::from);
        let member_nanos = high << 64 | low;
        match output {
            Output::Sum if live_nanos == 0 => self.at_end.sum,
            Output::Avg if live_nanos == 0 => self.at_end.sum / f64::from(self.at_end.count.max(1)),
            Output::Sum => self.weighted_sum.divided_by(live_nanos as f64 * WEIGHT_PER_NANO),
            Output::Avg => self.weighted_sum.divided_by(member_nanos as f64 * WEIGHT_PER_NANO),
            Output::Min => self.min,
            Output::Max => self.max,
            Output::Last => self.last.value,
            Output::Count => self.series.into(),
            Output::Samples => self.samples as f64,
            Output::Percentile(_) if self.means.is_empty() => f64::NAN,
            Output::Percentile(percentile) => {
                let rank = percentile.rank(self.means.len());
                let (_, mean, _) = self.means.select_nth_unstable_by(rank, f64::total_cmp);
                *mean
            }
            Output::Total | Output::Increase | Output::Histogram => increase,
            Output::Rate => increase / window_length.as_secs_f64(),
        }
    }
}
