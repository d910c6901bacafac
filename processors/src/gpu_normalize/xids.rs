//! Counts a card's XID errors from the lines that dcgm-exporter has about them.
//!
//! Each kind of line misses some events, and no kind invents any. So the count of a code is the
//! highest count that any one kind of line has shown.

use std::collections::BTreeMap;
use std::time::Duration;

use gpupipe_gpu::xid;
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Timestamp, counter};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::stored::is_default;

/// The most XID codes that are counted for one card.
const MAX_CODES: usize = 128;

/// A kind of line that reports XID errors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum XidSource {
    /// The gauge of the last XID code. It keeps its value until the next XID, so only a change of
    /// value is an event.
    LastCode,
    /// The exporter's counter of the XIDs with this code.
    Total(u16),
    /// The exporter's count of the XIDs with this code in a sliding window.
    Window(u16),
}

/// What one of the exporter's two counting metrics has shown for one XID code.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
struct ExporterCount {
    /// The number of events that the metric has shown so far.
    events: f64,
    last_value: f64,
    last_time: Timestamp,
    /// Whether the metric has had a stale marker since its last value.
    is_stale: bool,
}

/// The number of XID errors with one code on one card.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct XidCounter {
    /// How often the gauge of the last XID code has changed to this code.
    #[serde(default, skip_serializing_if = "is_default")]
    gauge_changes: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    total: ExporterCount,
    #[serde(default, skip_serializing_if = "is_default")]
    window: ExporterCount,
    /// Whether a late scrape has shown this code, which is then at least one event.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_in_late_scrape: bool,
    /// The code's `gpu_xid_errors_total` series, once it has been emitted.
    pub series: Option<SeriesId>,
}

impl XidCounter {
    pub(super) fn count(&self) -> f64 {
        let late = f64::from(self.is_in_late_scrape);
        self.gauge_changes.max(self.total.events).max(self.window.events).max(late)
    }
}

/// The XID counters of one card.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Xids {
    /// A counter for each XID code.
    pub counters: BTreeMap<u16, XidCounter>,
    /// The values of the last-XID gauge at `gauge_time`. Each MIG instance has a line of that gauge.
    #[serde(default, skip_serializing_if = "is_default")]
    codes: SmallVec<[u16; 4]>,
    /// The values of the last-XID gauge in the scrape before `gauge_time`.
    #[serde(default, skip_serializing_if = "is_default")]
    previous_codes: SmallVec<[u16; 4]>,
    gauge_time: Timestamp,
    /// Whether the last-XID gauge has had a stale marker since its last value.
    #[serde(default, skip_serializing_if = "is_default")]
    is_gauge_stale: bool,
}

impl Xids {
    /// Starts a counter at 0 for each critical XID code, so that a query sees the first increase.
    pub(super) fn with_critical_codes() -> Self {
        let counters = xid::CRITICAL.into_iter().map(|code| (code as u16, XidCounter::default()));
        Self { counters: counters.collect(), ..Self::default() }
    }

    /// Finds or adds a code's counter. `None` for 0, which is no XID, and past [`MAX_CODES`].
    pub(super) fn counter(&mut self, code: u16) -> Option<&mut XidCounter> {
        let fits = self.counters.len() < MAX_CODES || self.counters.contains_key(&code);
        if code == 0 || !fits {
            return None;
        }
        Some(self.counters.entry(code).or_default())
    }

    /// The count of one code.
    pub(super) fn count(&self, code: u16) -> f64 {
        self.counters.get(&code).map_or(0.0, XidCounter::count)
    }

    /// Whether `series` is that of one of the counters.
    pub(super) fn has_series(&self, series: SeriesId) -> bool {
        self.counters.values().any(|counter| counter.series == Some(series))
    }

    /// Moves all timestamps back, after a correction of the exporter's clock.
    pub(super) fn rewind(&mut self, by: Duration) {
        self.gauge_time = self.gauge_time - by;
        for counter in self.counters.values_mut() {
            for count in [&mut counter.total, &mut counter.window] {
                count.last_time = count.last_time - by;
            }
        }
    }

    /// Counts the XIDs that one point shows. `value` is `None` for a stale marker or a placeholder.
    pub(super) fn observe(&mut self, source: XidSource, time: Timestamp, value: Option<f64>) {
        let count = match source {
            XidSource::LastCode => return self.observe_last_code(time, value),
            XidSource::Total(code) => self.counter(code).map(|counter| &mut counter.total),
            XidSource::Window(code) => self.counter(code).map(|counter| &mut counter.window),
        };
        let Some(count) = count else { return };
        let Some(value) = value else {
            count.is_stale |= time > count.last_time;
            return;
        };
        // Points with the same timestamp are copies of one count, made for each holder or MIG
        // instance. Only the highest of them is used.
        if time > count.last_time || time == count.last_time && value > count.last_value {
            count.events += match source {
                XidSource::Total(_) => counter::increase(count.last_value, value),
                // The exporter's count of XIDs in a sliding window falls as events leave the
                // window. Such a fall is not a counter reset, and adds no events.
                _ => (value - count.last_value).max(0.0),
            };
            count.last_value = value;
            count.last_time = time;
            count.is_stale = false;
        }
    }

    fn observe_last_code(&mut self, time: Timestamp, value: Option<f64>) {
        let Some(code) = value else {
            self.is_gauge_stale |= time > self.gauge_time;
            return;
        };
        if time > self.gauge_time {
            self.gauge_time = time;
            self.is_gauge_stale = false;
            self.previous_codes = std::mem::take(&mut self.codes);
        }
        let code = code as u16;
        if time < self.gauge_time || self.codes.contains(&code) || self.codes.len() >= MAX_CODES {
            return;
        }
        self.codes.push(code);
        let is_new = !self.previous_codes.contains(&code);
        if let Some(counter) = self.counter(code)
            && is_new
        {
            counter.gauge_changes += 1.0;
        }
    }

    /// Forgets the last values of XID lines that have gone stale, so that a line that returns with
    /// the same value is a new event. Call this only when the card's other lines have arrived, which
    /// shows that the XID lines did not just miss a scrape.
    pub(super) fn confirm_absences(&mut self) {
        if std::mem::take(&mut self.is_gauge_stale) {
            self.codes.clear();
        }
        for counter in self.counters.values_mut() {
            for count in [&mut counter.total, &mut counter.window] {
                if std::mem::take(&mut count.is_stale) {
                    count.last_value = 0.0;
                }
            }
        }
    }
}
