//! Counts one card's XID errors or clock events, each once however often it is reported.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use gpupipe_model::state::OrderedMap;
use gpupipe_model::store::{SeriesId, SeriesView};
use gpupipe_model::time::EXPIRY;
use gpupipe_model::{Timestamp, counter};
use serde::{Deserialize, Serialize};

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

/// How many masks of throttle reasons are kept, so that a late one can be put among them.
const MAX_MASKS: usize = 16;

/// An input series that events are counted from.
#[derive(Default, Deserialize, Serialize)]
struct Source {
    /// The series' `xid` and `severity` labels. Empty for a mask of throttle reasons.
    xid_code: Box<str>,
    severity: Box<str>,
    /// The time of the newest sample or stale marker.
    time: Timestamp,
    has_ended: bool,
    /// The newest value.
    value: Option<f64>,
    /// How many errors of its code the card has had, as far as this series has told.
    errors: f64,
}

/// A number of events of one kind at one time.
#[derive(Deserialize, Serialize)]
struct Occurrence {
    time: Timestamp,
    count: f64,
}

/// The counts of one card's XID errors, or of its clock events.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct EventCounts {
    sources: OrderedMap<SeriesId, Source>,
    /// The series whose masks are counted, and the newest masks with their times, oldest first.
    leader: Option<SeriesId>,
    masks: VecDeque<(Timestamp, u64)>,
    /// The occurrences in the window, by the name of the event.
    recent: BTreeMap<String, VecDeque<Occurrence>>,
    /// How often each clock event has begun.
    pub totals: BTreeMap<String, f64>,
}

impl EventCounts {
    /// Starts to count the events of an input series.
    pub(super) fn add_source(&mut self, id: SeriesId, series: SeriesView<'_>) {
        let (xid_code, severity) = (series.label("xid").into(), series.label("severity").into());
        self.sources.entry(id).or_insert(Source { xid_code, severity, ..Source::default() });
    }

    /// Records that an input series has ended. Its last value is kept, so that an XID during a failed
    /// scrape is still counted.
    pub(super) fn end_source(&mut self, series: SeriesId, time: Timestamp) {
        if let Some(source) = self.sources.get_mut(&series).filter(|source| time > source.time) {
            source.time = time;
            source.has_ended = true;
        }
    }

    /// Records the increase of an XID counter. The counter's first value is only a baseline. Of
    /// several senders of one counter, the first to report an error has it counted.
    pub(super) fn observe_xids(&mut self, series: SeriesId, time: Timestamp, value: f64) {
        let Some((position, _, source)) = self.sources.get_full_mut(&series) else { return };
        if time <= source.time {
            return;
        }
        source.time = time;
        source.has_ended = false;
        let increase = source.value.replace(value).map(|last| counter::increase(last, value));
        if increase == Some(0.0) {
            return;
        }
        let source = &self.sources[position];
        let is_same = |other: &&Source| {
            other.xid_code == source.xid_code && other.severity == source.severity
        };
        let counted =
            self.sources.values().filter(is_same).map(|same| same.errors).fold(0.0, f64::max);
        let errors = increase.map_or(counted, |increase| source.errors + increase);
        if errors > counted {
            self.record(source.xid_code.to_string(), time, errors - counted);
        }
        self.sources[position].errors = errors;
    }

    /// Records a series' mask of throttle reasons. Only one sender's masks are counted, until it has
    /// ended or missed a reading.
    pub(super) fn observe_mask(&mut self, series: SeriesId, time: Timestamp, mask: f64) {
        let Some(source) = self.sources.get_mut(&series) else { return };
        let (last_time, last_mask) = (source.time, source.value.filter(|_| !source.has_ended));
        if time > source.time {
            source.time = time;
            source.has_ended = false;
            source.value = Some(mask);
        }
        if self.leader != Some(series) {
            let interval = time.since(last_time);
            if let Some(leader) = self.leader.and_then(|leader| self.sources.get(&leader)) {
                let has_missed_one = last_time.since(leader.time) > interval / 2;
                if time < leader.time || !(leader.has_ended || has_missed_one) {
                    return;
                }
                if has_missed_one && let Some(missed) = last_mask {
                    self.count_mask(last_time, missed as u64);
                }
            }
            self.leader = Some(series);
        }
        self.count_mask(time, mask as u64);
    }

    /// Counts the clock events in a mask. The window counts every reading in which an event's bit is
    /// set, and the total counts only a change of the bit from 0 to 1.
    fn count_mask(&mut self, time: Timestamp, mask: u64) {
        let Err(position) = self.masks.binary_search_by_key(&time, |&(time, _)| time) else {
            return;
        };
        if position == 0 && self.masks.len() == MAX_MASKS {
            return;
        }
        let previous = position.checked_sub(1).map(|before| self.masks[before].1);
        let next = self.masks.get(position).map(|&(_, next)| next);
        if self.masks.len() == MAX_MASKS {
            self.masks.pop_front();
            self.masks.insert(position - 1, (time, mask));
        } else {
            self.masks.insert(position, (time, mask));
        }

        // A late mask takes the place of the step between its neighbours, which has been counted.
        let begun =
            |from: Option<u64>, to: Option<u64>| from.zip(to).map_or(0, |(from, to)| !from & to);
        let begun =
            (begun(previous, Some(mask)) | begun(Some(mask), next)) & !begun(previous, next);
        for (bit, &event) in CLOCK_EVENTS.iter().enumerate() {
            if (mask >> bit) & 1 == 1 {
                self.record(event.into(), time, 1.0);
            }
            if ((mask | begun) >> bit) & 1 == 1 {
                *self.totals.entry(event.into()).or_default() += ((begun >> bit) & 1) as f64;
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

    /// Forgets the events from before the `window` that ends at `time`.
    pub(super) fn slide(&mut self, time: Timestamp, window: Duration) {
        self.recent.retain(|_, occurrences| {
            occurrences.retain(|occurrence| time.since(occurrence.time) < window);
            !occurrences.is_empty()
        });
    }

    /// Each event in the window, with its count.
    pub(super) fn in_window(&self) -> impl Iterator<Item = (&str, f64)> {
        self.recent.iter().map(|(event, occurrences)| {
            (event.as_str(), occurrences.iter().map(|occurrence| occurrence.count).sum())
        })
    }

    /// Whether any input series has not ended.
    pub(super) fn is_reported(&self) -> bool {
        self.sources.values().any(|source| !source.has_ended)
    }

    /// Forgets the input series that have expired, or that ended long before `newest`.
    pub(super) fn retain_sources(
        &mut self,
        newest: Timestamp,
        is_planned: impl Fn(SeriesId) -> bool,
    ) {
        self.sources.retain(|&series, source| {
            is_planned(series) || source.has_ended && newest.since(source.time) < EXPIRY
        });
        self.leader.take_if(|leader| !self.sources.contains_key(&*leader));
    }

    /// Calls `keep` with each input series, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for &series in self.sources.keys() {
            keep(series);
        }
    }
}
