//! Writes the counts of one card's XID errors or clock events as dcgm-exporter's `DCGM_EXP_*` metrics.
//!
//! As in dcgm-exporter, a card with no event in the window has a single series with the value 0,
//! without the label that names the event.

use std::collections::BTreeMap;
use std::time::Duration;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, SeriesKey, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Attribute, Batch, Labels, Metric, Origin, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::dcgm_labels::LabelStyle;
use super::event_counts::EventCounts;
use super::series::Input;

/// How a dialect writes the events of one field.
pub(super) struct EventFormat {
    pub style: LabelStyle,
    pub window: Duration,
    /// The metric for the count in the window. `None` if the counters file leaves it out.
    pub window_metric: Option<Metric>,
    /// The metric for the running total. `None` if there is no such output.
    pub total_metric: Option<Metric>,
}

/// A dialect's format for each field that has events. `None` if the dialect does not count them.
pub(super) struct EventFormats {
    pub xids: Option<EventFormat>,
    pub clock_events: Option<EventFormat>,
}

impl EventFormats {
    #[inline]
    pub(super) fn get(&self, field: Field) -> Option<&EventFormat> {
        match field {
            Field::XidErrors => self.xids.as_ref(),
            Field::ThrottleReasons => self.clock_events.as_ref(),
            _ => None,
        }
    }
}

/// What an output series counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
enum Statistic {
    /// The events in the sliding window.
    InWindow,
    /// The running total of the times that the event has begun.
    Total,
}

/// Identifies one output series of a card.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
struct OutputKey {
    statistic: Statistic,
    /// The XID code or the name of the clock event. Empty for the series with the value 0 that a
    /// card has while it has no events.
    event: String,
}

/// An output series that has been emitted and not yet marked stale.
#[derive(Deserialize, Serialize)]
struct LiveOutput {
    series: SeriesId,
    /// Whether the card's labels have changed since the series was made.
    is_outdated: bool,
}

/// One card's XID errors or its clock events, and the series that count them.
#[derive(Deserialize, Serialize)]
pub(super) struct Events {
    /// The field that the events are read from: the XID counters, or the mask of throttle reasons.
    pub field: Field,
    /// The card's labels, which every output series has.
    labels: Labels,
    origin: Origin,
    pub counts: EventCounts,
    outputs: BTreeMap<OutputKey, LiveOutput>,
    /// The timestamp of the newest input point.
    newest_input: Timestamp,
    /// The timestamp of the output points that were last emitted.
    last_emitted: Timestamp,
}

impl Events {
    pub(super) fn new(field: Field) -> Self {
        Self {
            field,
            labels: Labels::default(),
            origin: Origin::default(),
            counts: EventCounts::default(),
            outputs: BTreeMap::new(),
            newest_input: Timestamp(0),
            last_emitted: Timestamp(0),
        }
    }

    /// Starts to count the events of an input series. The outputs take that series' device labels.
    pub(super) fn add_source(&mut self, series: SeriesId, input: Input<'_>, format: &EventFormat) {
        self.counts.add_source(series, input.series);
        let labels = format.style.labels(input, &["xid", "severity"], &[]);
        if labels != self.labels || *input.series.origin != self.origin {
            self.labels = labels;
            self.origin = input.series.origin.clone();
            self.outdate();
        }
    }

    /// Makes the output series be worked out again.
    pub(super) fn outdate(&mut self) {
        for output in self.outputs.values_mut() {
            output.is_outdated = true;
        }
    }

    /// Counts the events in one point of an input series. A `value` of `None` ends that input.
    pub(super) fn observe(&mut self, series: SeriesId, time: Timestamp, value: Option<f64>) {
        self.newest_input = self.newest_input.max(time);
        match value {
            None => self.counts.end_source(series, time),
            Some(value) if !value.is_finite() => {}
            Some(count) if self.field == Field::XidErrors => {
                self.counts.observe_xids(series, time, count)
            }
            Some(mask) => self.counts.observe_mask(series, time, mask),
        }
    }

    /// Ends every output series with a stale marker.
    pub(super) fn end(&self, out: &mut Batch) {
        let time = self.last_emitted + MILLISECOND;
        out.extend(self.outputs.values().map(|output| Point::stale(output.series, time)));
    }

    /// Emits the counts at the timestamp of the newest input, unless that has been done already.
    /// Each output series that no longer has a count gets a stale marker.
    pub(super) fn emit(&mut self, format: &EventFormat, out: &mut Batch, store: &mut Store) {
        let time = self.newest_input;
        if self.last_emitted == time {
            return;
        }
        self.last_emitted = time;
        self.counts.slide(time, format.window);
        if let Some(series) = self.unchanged_zero() {
            out.push(Point::sample(series, time, 0.0));
            return;
        }
        let mut ended = std::mem::take(&mut self.outputs);
        for (key, value) in self.values() {
            let series = match ended.get(&key) {
                Some(output) if !output.is_outdated => Some(output.series),
                _ => self.intern(&key, format, store),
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
        let is_quiet = self.counts.in_window().next().is_none()
            && self.counts.totals.is_empty()
            && self.counts.is_reported();
        let (key, output) = self.outputs.first_key_value()?;
        let is_only_zero = self.outputs.len() == 1 && key.event.is_empty() && !output.is_outdated;
        (is_quiet && is_only_zero).then_some(output.series)
    }

    /// The current value of each output. Empty once every input series has ended.
    fn values(&self) -> Vec<(OutputKey, f64)> {
        let mut counts = Vec::new();
        if !self.counts.is_reported() {
            return counts;
        }
        let key = |statistic, event: &str| OutputKey { statistic, event: event.into() };
        for (event, count) in self.counts.in_window() {
            counts.push((key(Statistic::InWindow, event), count));
        }
        if counts.is_empty() {
            counts.push((key(Statistic::InWindow, ""), 0.0));
        }
        for (event, &total) in &self.counts.totals {
            counts.push((key(Statistic::Total, event), total));
        }
        counts
    }

    /// Finds or adds an output's series in the store. `None` if the output's metric is not wanted.
    fn intern(
        &self,
        output: &OutputKey,
        format: &EventFormat,
        store: &mut Store,
    ) -> Option<SeriesId> {
        let (metric, window) = match output.statistic {
            Statistic::InWindow => {
                (format.window_metric.clone()?, format.window.as_millis().to_string())
            }
            Statistic::Total => (format.total_metric.clone()?, String::new()),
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

    /// Calls `keep` with each input and live output series, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.counts.holds(keep);
        for output in self.outputs.values() {
            keep(output.series);
        }
    }
}
