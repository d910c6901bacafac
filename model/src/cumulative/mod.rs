//! Running totals of delta sums and histograms, by the OpenTelemetry data model.
//!
//! Invariants:
//! - A total's time only moves forward, so a repeated point counts once.
//! - A total that restarts has a later start time, which shows the reset.
//! - The totals take about a quarter of the store's size at most. Past that, new series are refused.

#[cfg(test)]
mod tests;
mod value;

use std::collections::hash_map::Entry;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use value::TotalValue;

use crate::store::{SeriesId, Store};
use crate::time::{EXPIRY, MAX_AHEAD};
use crate::{Kind, Point, Timestamp, Value};

/// What happens when a point does not start where the last one ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum OnGap {
    /// The total begins again, as the data model says: a point may have been lost.
    #[default]
    Restart,
    /// The total goes on. This suits senders that skip the intervals in which nothing happened.
    Continue,
}

/// Why a delta is not added to its total.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// The delta has the same time as the last one that was added.
    Repeated,
    /// The delta is older than the last one that was added.
    Old,
    /// The value is missing or not finite, or would make a counter fall.
    Unusable,
    /// There is no memory for another total.
    Full,
}

impl Refusal {
    /// Every reason for refusing a delta, in the order of declaration, so that `refusal as usize`
    /// is its index.
    pub const ALL: [Self; 4] = [Self::Repeated, Self::Old, Self::Unusable, Self::Full];

    /// The `reason` label under which the dropped point is counted.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Repeated => "repeated",
            Self::Old => "out_of_order",
            Self::Unusable => "malformed",
            Self::Full => "store_full",
        }
    }

    /// An explanation for the user, to follow the words "the metric `name`".
    pub fn cause(self) -> &'static str {
        match self {
            Self::Repeated => "has a delta that has been counted",
            Self::Old => "has a delta that is older than its total",
            Self::Unusable => "has a delta that is missing, not finite, or a counter's fall",
            Self::Full => "has deltas, and there is no room for their total; raise `memory_limit`",
        }
    }
}

/// The running total of one series.
struct Total {
    value: TotalValue,
    start: Timestamp,
    /// The time of the last delta or stale marker.
    time: Timestamp,
    /// The time on the last output point. Under [`Accumulator::in_millis`] it may be later than
    /// `time`.
    output_time: Timestamp,
    /// When the last delta arrived, by gpupipe's clock.
    updated: Timestamp,
    /// Whether a stale marker has come since the last delta.
    is_ended: bool,
}

impl Total {
    /// A total that begins with `delta`.
    fn new(delta: &Point<'_>, now: Timestamp) -> Self {
        Self {
            value: TotalValue::of(delta.value),
            // A start that equals the time is the data model's way to say that it is unknown.
            start: known_start(delta).unwrap_or(delta.time),
            time: delta.time,
            output_time: delta.time,
            updated: now,
            is_ended: false,
        }
    }

    /// Whether `delta` carries on from the last delta, so that the total need not restart.
    fn is_continued_by(&self, delta: &Point<'_>, on_gap: OnGap) -> bool {
        if self.is_ended || delta.time <= self.time {
            return false;
        }
        match known_start(delta) {
            None => true,
            Some(start) => start == self.time || start > self.time && on_gap == OnGap::Continue,
        }
    }

    /// The output point for `delta`, once it has been added.
    fn point<'a>(&'a self, delta: &Point<'a>) -> Point<'a> {
        Point { start: self.start, time: self.output_time, value: self.value.value(), ..*delta }
    }

    /// The most memory that the total and its place in the hash map can take.
    fn bytes(&self) -> usize {
        2 * size_of::<(SeriesId, Self)>() + self.value.max_heap_bytes()
    }
}

/// The start time of a delta, unless the sender left it out or gave an impossible one.
fn known_start(delta: &Point<'_>) -> Option<Timestamp> {
    (delta.start.0 != 0 && delta.start < delta.time).then_some(delta.start)
}

/// A series' running total after a delta has been added, and whether the delta restarted the total.
pub struct Added<'a> {
    /// The total, with the delta's series, time, flags and exemplars.
    pub point: Point<'a>,
    /// If the delta restarted the total: the time of the old total's last point.
    pub restarted_after: Option<Timestamp>,
}

/// The running totals of any number of series.
pub struct Accumulator {
    totals: ahash::HashMap<SeriesId, Total>,
    /// The sum of [`Total::bytes`] over all totals.
    bytes: usize,
    on_gap: OnGap,
    in_millis: bool,
}

impl Accumulator {
    /// An accumulator with no totals.
    pub fn new(on_gap: OnGap) -> Self {
        Self { totals: Default::default(), bytes: 0, on_gap, in_millis: false }
    }

    /// Gives each output point of a series a millisecond of its own, since Prometheus refuses two
    /// samples in one. A total that restarts also leaves a millisecond free for a sample of 0.
    pub fn in_millis(self) -> Self {
        Self { in_millis: true, ..self }
    }

    /// Adds a delta to the total of its series. A stale marker ends the total, and is returned with
    /// all of the total's buckets.
    pub fn add<'a>(
        &'a mut self,
        delta: &Point<'a>,
        store: &Store,
        now: Timestamp,
    ) -> Result<Added<'a>, Refusal> {
        let in_millis = self.in_millis;
        let output_time = |previous: Timestamp, gap_millis| {
            if !in_millis {
                return delta.time;
            }
            delta.time.max(previous.whole_millis() + Duration::from_millis(gap_millis))
        };
        let entry = self.totals.entry(delta.series);
        if let Entry::Occupied(total) = &entry {
            check_order(delta.time, total.get().time, now)?;
        }
        if delta.is_stale() {
            let Entry::Occupied(total) = entry else {
                return Ok(Added { point: *delta, restarted_after: None });
            };
            let total = total.into_mut();
            let previous = if delta.time > total.time { total.output_time } else { Timestamp(0) };
            total.time = delta.time;
            total.output_time = output_time(previous, 1);
            total.is_ended = true;
            return Ok(Added { point: total.point(delta), restarted_after: None });
        }
        if !is_usable(delta.value, store.view(delta.series).metric.kind) {
            return Err(Refusal::Unusable);
        }

        let mut new_total = |freed_bytes| {
            let total = Total::new(delta, now);
            let bytes = self.bytes - freed_bytes + total.bytes();
            if bytes > self.bytes.max(store.max_bytes() / 4) {
                return Err(Refusal::Full);
            }
            self.bytes = bytes;
            Ok(total)
        };
        let total = match entry {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if !store.has_room() => return Err(Refusal::Full),
            Entry::Vacant(entry) => {
                let total = entry.insert(new_total(0)?);
                return Ok(Added { point: total.point(delta), restarted_after: None });
            }
        };
        if total.is_continued_by(delta, self.on_gap) && total.value.add(delta.value) {
            total.time = delta.time;
            total.output_time = output_time(total.output_time, 1);
            total.updated = now;
            return Ok(Added { point: total.point(delta), restarted_after: None });
        }

        let mut restarted = new_total(total.bytes())?;
        let mut restarted_after = None;
        if delta.time > total.time {
            // The new total starts no earlier than the old total's last point. Otherwise a delta
            // that overlaps the old total could give both the same start time, and a backend would
            // not see the reset.
            restarted.start = restarted.start.max(total.time);
            restarted.output_time = output_time(total.output_time, 2);
            restarted_after = Some(total.output_time);
        }
        *total = restarted;
        Ok(Added { point: total.point(delta), restarted_after })
    }

    /// Ends the total of a stale marker's series, if it has one.
    pub fn end(&mut self, marker: &Point<'_>) {
        if let Some(total) = self.totals.get_mut(&marker.series) {
            total.is_ended = true;
        }
    }

    /// Forgets the totals that have had no delta for [`EXPIRY`].
    pub fn expire(&mut self, now: Timestamp) {
        self.totals.retain(|_, total| now.since(total.updated) < EXPIRY);
        self.bytes = self.totals.values().map(Total::bytes).sum();
    }

    /// Passes each series that has a total to `keep`, so that the store does not evict it.
    pub fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.totals.keys().for_each(|&series| keep(series));
    }

    /// The number of totals.
    pub fn series(&self) -> usize {
        self.totals.len()
    }
}

/// Refuses a delta whose `time` is not after the `last` one. As an exception, if `last` is far in
/// the future, and so came from a wrong clock, an earlier delta with a plausible time is accepted.
fn check_order(time: Timestamp, last: Timestamp, now: Timestamp) -> Result<(), Refusal> {
    if time > last {
        return Ok(());
    }
    if time == last {
        return Err(Refusal::Repeated);
    }
    let horizon = now + MAX_AHEAD;
    let was_clock_corrected = time <= horizon && horizon < last;
    if was_clock_corrected { Ok(()) } else { Err(Refusal::Old) }
}

/// Whether a delta can be added. NaN, an infinity or a counter's fall would spoil a total for good.
fn is_usable(value: Value<'_>, kind: Kind) -> bool {
    match value {
        Value::Number(number) => {
            let may_fall = matches!(kind, Kind::Sum { monotonic: false, .. });
            number.as_f64().is_finite() && (may_fall || number.as_f64() >= 0.0)
        }
        Value::Histogram(histogram) => histogram.stats.sum.is_none_or(f64::is_finite),
        Value::Exponential(histogram) => histogram.stats.sum.is_none_or(f64::is_finite),
        Value::None | Value::Summary(_) => false,
    }
}
