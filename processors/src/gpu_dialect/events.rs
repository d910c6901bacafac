//! Counts one card's XID errors or clock events, as dcgm-exporter's `DCGM_EXP_*` metrics do.
//!
//! As in dcgm-exporter, a card with no event in the window has a single series with the value 0,
//! without the label that names the event.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ahash::HashMap;
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, SeriesKey, Store};
use gpupipe_model::{Attribute, Batch, Labels, Metric, Origin, Point, Timestamp, counter};

use super::dcgm_labels::LabelStyle;
use super::series::Input;

/// dcgm-exporter's names for the clock events, indexed by their bit in the mask of throttle reasons.
const CLOCK_EVENTS: [&str; 11] = [
    "gpu_idle",
    "clocks_setting",
    "power_cap",
    "hw_slowdown",
    "sync_boost",
    "sw_thermal",
    "hw_thermal",
    "hw_power_brake",
    "display_clocks",
    "board_limit",
    "reliability",
];

/// The most timestamps that are kept for one kind of event. Past the limit, the oldest count is
/// added to the next oldest. That count then leaves the window late, but is never lost.
const MAX_OCCURRENCES: usize = 1024;

/// An input series that events are counted from.
#[derive(Default)]
struct Source {
    /// The series' `xid` label. Empty for a mask of throttle reasons.
    xid_code: String,
    last_value: Option<f64>,
}

/// A number of events of one kind at one time.
struct Occurrence {
    time: Timestamp,
    count: f64,
}

/// What an output series counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Statistic {
    /// The events in the sliding window.
    InWindow,
    /// The running total of the times that the event has begun.
    Total,
}

/// Identifies one output series of a card.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OutputKey {
    statistic: Statistic,
    /// The XID code or the name of the clock event. Empty for the series with the value 0 that a
    /// card has while it has no events.
    event: String,
}

/// An output series that has been emitted and not yet marked stale.
struct LiveOutput {
    series: SeriesId,
    /// Whether the card's labels have changed since the series was made.
    is_outdated: bool,
}

/// The counts of one card's XID errors, or of its clock events.
pub(super) struct Events {
    /// The field that the events are read from: the XID counters, or the mask of throttle reasons.
    pub field: Field,
    style: LabelStyle,
    window: Duration,
    /// The metric for the count in the window. `None` if the counters file leaves it out.
    window_metric: Option<Metric>,
    /// The metric for the running total. `None` if there is no such output.
    total_metric: Option<Metric>,
    /// The card's labels, which every output series has.
    labels: Labels,
    origin: Origin,
    sources: HashMap<SeriesId, Source>,
    /// The occurrences in the window, oldest first, by the name of the event.
    recent: BTreeMap<String, VecDeque<Occurrence>>,
    totals: BTreeMap<String, f64>,
    outputs: BTreeMap<OutputKey, LiveOutput>,
    /// The timestamp of the newest input point.
    newest_input: Timestamp,
    /// The timestamp of the output points that were last emitted.
    last_emitted: Timestamp,
}

impl Events {
    pub(super) fn new(
        field: Field,
        style: LabelStyle,
        window: Duration,
        window_metric: Option<Metric>,
        total_metric: Option<Metric>,
    ) -> Self {
        Self {
            field,
            style,
            window,
            window_metric,
            total_metric,
            labels: Labels::default(),
            origin: Origin::default(),
            sources: HashMap::default(),
            recent: BTreeMap::new(),
            totals: BTreeMap::new(),
            outputs: BTreeMap::new(),
            newest_input: Timestamp(0),
            last_emitted: Timestamp(0),
        }
    }

    /// Starts to count the events of an input series. The outputs take that series' device labels.
    pub(super) fn add_source(&mut self, series: SeriesId, input: Input<'_>) {
        self.sources.entry(series).or_default().xid_code = input.series.label("xid").into();
        let labels = self.style.labels(input, &["xid", "severity"], &[]);
        if labels != self.labels || *input.series.origin != self.origin {
            self.labels = labels;
            self.origin = input.series.origin.clone();
            for output in self.outputs.values_mut() {
                output.is_outdated = true;
            }
        }
    }

    /// Counts the events in one point of an input series. A `value` of `None` ends that input.
    /// Returns true for the first new timestamp since [`emit`](Self::emit) was last called.
    pub(super) fn observe(
        &mut self,
        series: SeriesId,
        time: Timestamp,
        value: Option<f64>,
    ) -> bool {
        let was_due = self.newest_input > self.last_emitted;
        self.newest_input = self.newest_input.max(time);
        match value {
            None => {
                self.sources.remove(&series);
            }
            Some(value) if !value.is_finite() => {}
            Some(count) if self.field == Field::XidErrors => self.observe_xids(series, time, count),
            Some(mask) => self.observe_clock_events(series, time, mask),
        }
        !was_due && self.newest_input > self.last_emitted
    }

    /// Records the increase of an XID counter. The counter's first value is only a baseline.
    fn observe_xids(&mut self, series: SeriesId, time: Timestamp, value: f64) {
        let Some(source) = self.sources.get_mut(&series) else { return };
        let Some(last) = source.last_value.replace(value) else { return };
        let increase = counter::increase(last, value);
        if increase > 0.0 {
            let code = source.xid_code.clone();
            self.record(code, time, increase);
        }
    }

    /// Records the clock events in a mask of throttle reasons. The window counts every reading in
    /// which an event's bit is set, and the total counts only a change of the bit from 0 to 1.
    fn observe_clock_events(&mut self, series: SeriesId, time: Timestamp, mask: f64) {
        let Some(source) = self.sources.get_mut(&series) else { return };
        let previous_mask = source.last_value.replace(mask);
        for (bit, &event) in CLOCK_EVENTS.iter().enumerate() {
            let is_set = |mask: f64| (mask as u64 >> bit) & 1 == 1;
            if !is_set(mask) {
                continue;
            }
            self.record(event.into(), time, 1.0);
            let total = self.totals.entry(event.into()).or_default();
            if previous_mask.is_some_and(|previous| !is_set(previous)) {
                *total += 1.0;
            }
        }
    }

    fn record(&mut self, event: String, time: Timestamp, count: f64) {
        let occurrences = self.recent.entry(event).or_default();
        if occurrences.len() == MAX_OCCURRENCES
            && let Some(oldest) = occurrences.pop_front()
        {
            occurrences[0].count += oldest.count;
        }
        occurrences.push_back(Occurrence { time, count });
    }

    /// Emits the counts at the timestamp of the newest input, unless that has been done already.
    /// Each output series that no longer has a count gets a stale marker.
    pub(super) fn emit(&mut self, out: &mut Batch, store: &mut Store) {
        let time = self.newest_input;
        if self.last_emitted == time {
            return;
        }
        self.last_emitted = time;
        self.recent.retain(|_, occurrences| {
            occurrences.retain(|occurrence| time.since(occurrence.time) < self.window);
            !occurrences.is_empty()
        });
        if let Some(series) = self.unchanged_zero() {
            out.push(Point::sample(series, time, 0.0));
            return;
        }
        let mut ended = std::mem::take(&mut self.outputs);
        for (key, value) in self.counts() {
            let series = match ended.get(&key) {
                Some(output) if !output.is_outdated => Some(output.series),
                _ => self.intern(&key, store),
            };
            let Some(series) = series else { continue };
            ended.retain(|_, output| output.series != series);
            out.push(Point::sample(series, time, value));
            self.outputs.insert(key, LiveOutput { series, is_outdated: false });
        }
        out.extend(ended.into_values().map(|output| Point::stale(output.series, time)));
    }

    /// A shortcut for a card with no events, whose only output is one series with the value 0.
    /// Returns that series if it was also the only output last time. Most cards are in this state,
    /// and the shortcut saves allocating memory for them.
    fn unchanged_zero(&self) -> Option<SeriesId> {
        let is_quiet = self.recent.is_empty() && self.totals.is_empty() && !self.sources.is_empty();
        let (key, output) = self.outputs.first_key_value()?;
        let is_only_zero = self.outputs.len() == 1 && key.event.is_empty() && !output.is_outdated;
        (is_quiet && is_only_zero).then_some(output.series)
    }

    /// The current value of each output. Empty once every input series has ended.
    fn counts(&self) -> Vec<(OutputKey, f64)> {
        let mut counts = Vec::new();
        if self.sources.is_empty() {
            return counts;
        }
        let key = |statistic, event: &str| OutputKey { statistic, event: event.into() };
        for (event, occurrences) in &self.recent {
            let count = occurrences.iter().map(|occurrence| occurrence.count).sum();
            counts.push((key(Statistic::InWindow, event), count));
        }
        if self.recent.is_empty() {
            counts.push((key(Statistic::InWindow, ""), 0.0));
        }
        for (event, &total) in &self.totals {
            counts.push((key(Statistic::Total, event), total));
        }
        counts
    }

    /// Finds or adds an output's series in the store. `None` if the output's metric is not wanted.
    fn intern(&self, output: &OutputKey, store: &mut Store) -> Option<SeriesId> {
        let (metric, window) = match output.statistic {
            Statistic::InWindow => {
                (self.window_metric.clone()?, self.window.as_millis().to_string())
            }
            Statistic::Total => (self.total_metric.clone()?, String::new()),
        };
        let event_label = if self.field == Field::XidErrors { "xid" } else { "clock_event" };
        let added = [(event_label, &output.event), ("window_size_in_ms", &window)]
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(key, value)| Attribute::text(key, value));
        let labels = self.labels.iter().map(Attribute::from).chain(added).collect();
        let key = SeriesKey {
            metric: store.describe(metric),
            origin: store.origins.intern(self.origin.clone()),
            attrs: store.attrs.intern(labels),
        };
        Some(store.series(key))
    }

    /// Forgets the input series for which `is_live` is false.
    pub(super) fn retain_sources(&mut self, is_live: impl Fn(SeriesId) -> bool) {
        self.sources.retain(|&series, _| is_live(series));
    }

    /// Calls `keep` with each live output series, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for output in self.outputs.values() {
            keep(output.series);
        }
    }
}
