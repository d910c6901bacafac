//! dcgm-exporter's counts of one card's XIDs or clock events. As there, a card with none in the
//! window has a single 0, without the label that names the event.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ahash::HashMap;
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, SeriesKey, Store};
use gpupipe_model::{Attribute, Batch, Labels, Metric, Origin, Point, Timestamp, counter};

use super::Input;
use super::dcgm::Style;

/// By bit.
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
/// Past this, the two oldest times of an event become the later of them. It then leaves the window
/// late, and is never lost.
const MAX_TIMES: usize = 1024;

/// An input's XID code, and its last value.
#[derive(Default)]
struct Source {
    code: String,
    last: Option<f64>,
}

/// Whether it is the running total, and the event.
type Output = (bool, String);

pub(super) struct Events {
    is_xid: bool,
    style: Style,
    window: Duration,
    /// The count in the window, and the running total.
    metrics: [Option<Metric>; 2],
    device: (Labels, Origin),
    sources: HashMap<SeriesId, Source>,
    recent: BTreeMap<String, VecDeque<(Timestamp, f64)>>,
    totals: BTreeMap<String, f64>,
    /// With whether each still has the present device labels.
    outputs: BTreeMap<Output, (SeriesId, bool)>,
    /// Of the newest input, and of the last outputs.
    newest: Timestamp,
    emitted: Timestamp,
}

impl Events {
    pub(super) fn new(
        field: Field,
        style: Style,
        window: Duration,
        count: Option<Metric>,
        total: Option<Metric>,
    ) -> Self {
        let (device, sources, recent, totals, outputs, newest, emitted) = Default::default();
        let (is_xid, metrics) = (field == Field::XidErrors, [count, total]);
        Self {
            is_xid,
            style,
            window,
            metrics,
            device,
            sources,
            recent,
            totals,
            outputs,
            newest,
            emitted,
        }
    }

    /// Takes a series as an input, and its device labels as the outputs'.
    pub(super) fn follow(&mut self, series: SeriesId, input: Input<'_>) {
        self.sources.entry(series).or_default().code = input.series.label("xid").into();
        let device =
            (self.style.labels(input, &["xid", "severity"], &[]), input.series.origin.clone());
        if device != self.device {
            self.device = device;
            self.outputs.values_mut().for_each(|(_, is_current)| *is_current = false);
        }
    }

    /// `None` ends the input. True if the outputs have now become due.
    pub(super) fn observe(
        &mut self,
        series: SeriesId,
        time: Timestamp,
        value: Option<f64>,
    ) -> bool {
        let was_due = self.newest > self.emitted;
        self.newest = self.newest.max(time);
        match (self.sources.get_mut(&series), value) {
            (Some(source), Some(value)) if self.is_xid && value.is_finite() => {
                // The first value is a baseline, and a lower one follows a restart.
                let rise = source.last.replace(value).map(|last| counter::increase(last, value));
                if let Some(rise) = rise.filter(|&rise| rise > 0.0) {
                    let code = source.code.clone();
                    self.note(code, time, rise);
                }
            }
            (Some(source), Some(mask)) if mask.is_finite() => {
                let before = source.last.replace(mask).map(|before| before as u64);
                let set =
                    CLOCK_EVENTS.iter().enumerate().filter(|(bit, _)| mask as u64 >> bit & 1 == 1);
                for (bit, &event) in set {
                    self.note(event.into(), time, 1.0);
                    *self.totals.entry(event.into()).or_default() +=
                        f64::from(before.is_some_and(|before| before >> bit & 1 == 0));
                }
            }
            (_, None) => drop(self.sources.remove(&series)),
            _ => {}
        }
        !was_due && self.newest > self.emitted
    }

    fn note(&mut self, event: String, time: Timestamp, mut count: f64) {
        let times = self.recent.entry(event).or_default();
        if times.len() == MAX_TIMES {
            let oldest = times.pop_front().unwrap_or_default().1;
            *times.front_mut().map_or(&mut count, |(_, count)| count) += oldest;
        }
        times.push_back((time, count));
    }

    pub(super) fn emit(&mut self, out: &mut Batch, store: &mut Store) {
        let time = self.newest;
        if std::mem::replace(&mut self.emitted, time) == time {
            return;
        }
        self.recent.retain(|_, times| {
            times.retain(|&(then, _)| time.since(then) < self.window);
            !times.is_empty()
        });
        let counts = self
            .recent
            .iter()
            .map(|(event, times)| (event.clone(), times.iter().map(|t| t.1).sum()));
        let counts = counts.chain(self.recent.is_empty().then_some((String::new(), 0.0)));
        let totals = self.totals.iter().map(|(event, &total)| ((true, event.clone()), total));
        let values: Vec<_> =
            counts.map(|(event, count)| ((false, event), count)).chain(totals).collect();

        let mut old = std::mem::take(&mut self.outputs);
        for (output, value) in values.into_iter().filter(|_| !self.sources.is_empty()) {
            let kept =
                old.get(&output).filter(|(_, is_current)| *is_current).map(|&(series, _)| series);
            if let Some(series) = kept.or_else(|| self.intern(&output, store)) {
                old.retain(|_, (known, _)| *known != series);
                out.push(Point::sample(series, time, value));
                self.outputs.insert(output, (series, true));
            }
        }
        out.extend(old.into_values().map(|(series, _)| Point::stale(series, time)));
    }

    fn intern(&self, (is_total, event): &Output, store: &mut Store) -> Option<SeriesId> {
        let metric = self.metrics[usize::from(*is_total)].clone()?;
        let window = if *is_total { String::new() } else { self.window.as_millis().to_string() };
        let own = [
            (if self.is_xid { "xid" } else { "clock_event" }, event),
            ("window_size_in_ms", &window),
        ];
        let own = own.into_iter().filter(|(_, value)| !value.is_empty());
        let own = own.map(|(key, value)| Attribute::text(key, value));
        let key = SeriesKey {
            metric: store.describe(metric),
            origin: store.origins.intern(self.device.1.clone()),
            attrs: store
                .attrs
                .intern(self.device.0.iter().map(Attribute::from).chain(own).collect()),
        };
        Some(store.series(key))
    }

    pub(super) fn retain(&mut self, is_live: impl Fn(SeriesId) -> bool) {
        self.sources.retain(|&series, _| is_live(series));
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.outputs.values().for_each(|&(series, _)| keep(series));
    }
}
