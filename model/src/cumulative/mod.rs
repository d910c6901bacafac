//! Running totals of delta sums and histograms, by the OpenTelemetry data model.
//!
//! Invariants:
//! - A total's time only rises, so a repeated point counts once.
//! - A total that begins again has a later start time, which shows the reset.
//! - The totals take about a quarter of the store's size at most. Past that, new series are refused.

mod amount;
#[cfg(test)]
mod tests;

use std::collections::hash_map::Entry;
use std::time::Duration;

use amount::Amount;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::store::{SeriesId, Store};
use crate::time::EXPIRY;
use crate::time::MAX_AHEAD;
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

/// Why a point is not added.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Refusal {
    Repeated,
    Old,
    Unusable,
    Full,
}

impl Refusal {
    /// In the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Repeated, Self::Old, Self::Unusable, Self::Full];

    /// The ledger's word for it.
    pub fn reason(self) -> &'static str {
        ["repeated", "out_of_order", "malformed", "store_full"][self as usize]
    }

    /// The rest of a sentence about the metric.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Repeated => "has a delta that has been counted",
            Self::Old => "has a delta that is older than its total",
            Self::Unusable => "has a delta that is missing, not finite, or a counter's fall",
            Self::Full => "has deltas, and there is no room for their total; raise `memory_limit`",
        }
    }
}

struct Total {
    amount: Amount,
    start: Timestamp,
    time: Timestamp,
    /// The time that its last point was given, which may be a little later.
    stamp: Timestamp,
    /// By the clock, when it last took a point.
    updated: Timestamp,
    is_ended: bool,
}

impl Total {
    fn point<'a>(&'a self, delta: &Point<'a>) -> Point<'a> {
        Point { start: self.start, time: self.stamp, value: self.amount.value(), ..*delta }
    }

    fn bytes(amount: &Amount) -> usize {
        2 * size_of::<(SeriesId, Self)>() + amount.most_bytes()
    }
}

/// What a delta gives.
pub struct Added<'a> {
    /// The total, with the delta's series, time, flags and exemplars.
    pub point: Point<'a>,
    /// If this began the total again: the time of the last point of the one before.
    pub restarted_after: Option<Timestamp>,
}

/// The totals of any number of series.
pub struct Accumulator {
    totals: ahash::HashMap<SeriesId, Total>,
    bytes: usize,
    on_gap: OnGap,
    in_millis: bool,
}

impl Accumulator {
    /// One with no totals.
    pub fn new(on_gap: OnGap) -> Self {
        Self { totals: Default::default(), bytes: 0, on_gap, in_millis: false }
    }

    /// For Prometheus, which refuses two samples in one millisecond: such a point is moved to the
    /// next, and a total that begins again leaves one free for its 0.
    pub fn in_millis(self) -> Self {
        Self { in_millis: true, ..self }
    }

    /// Adds a delta. A stale marker ends the total, and comes back with all of its buckets.
    pub fn add<'a>(
        &'a mut self,
        delta: &Point<'a>,
        store: &Store,
        now: Timestamp,
    ) -> Result<Added<'a>, Refusal> {
        let is_astray = |total: &Total| (delta.time..total.time).contains(&(now + MAX_AHEAD));
        let in_millis = self.in_millis;
        let stamp = |last: Timestamp, millis| match in_millis {
            true => delta.time.max(last.whole_millis() + Duration::from_millis(millis)),
            false => delta.time,
        };
        let entry = match self.totals.entry(delta.series) {
            Entry::Occupied(total) if delta.time == total.get().time => Err(Refusal::Repeated),
            Entry::Occupied(total) if delta.time < total.get().time && !is_astray(total.get()) => {
                Err(Refusal::Old)
            }
            entry => Ok(entry),
        }?;
        if delta.is_stale() {
            let Entry::Occupied(total) = entry else {
                return Ok(Added { point: *delta, restarted_after: None });
            };
            let total = total.into_mut();
            let after = if delta.time > total.time { total.stamp } else { Timestamp(0) };
            (total.time, total.stamp, total.is_ended) = (delta.time, stamp(after, 1), true);
            return Ok(Added { point: total.point(delta), restarted_after: None });
        }
        if !is_usable(delta.value, store.view(delta.series).metric.kind) {
            return Err(Refusal::Unusable);
        }

        let limit = store.max_bytes() / 4;
        let has_start = delta.start.0 != 0 && delta.start < delta.time;
        let mut begin = |start, freed| {
            let amount = Amount::of(delta.value);
            let bytes = self.bytes - freed + Total::bytes(&amount);
            if bytes > limit.max(self.bytes) {
                return Err(Refusal::Full);
            }
            self.bytes = bytes;
            Ok(Total {
                amount,
                start,
                time: delta.time,
                stamp: delta.time,
                updated: now,
                is_ended: false,
            })
        };
        // A start that equals the time is the data model's way to say that it is unknown.
        let start = if has_start { delta.start } else { delta.time };
        let (total, restarted_after) = match entry {
            Entry::Vacant(_) if !store.has_room() => return Err(Refusal::Full),
            Entry::Vacant(entry) => (entry.insert(begin(start, 0)?), None),
            Entry::Occupied(entry) => {
                let total = entry.into_mut();
                let (last, is_later) = (total.time, delta.time > total.time);
                let joins = !has_start
                    || delta.start == last
                    || delta.start > last && self.on_gap == OnGap::Continue;
                if is_later && joins && !total.is_ended && total.amount.add(delta.value) {
                    (total.time, total.stamp, total.updated) =
                        (delta.time, stamp(total.stamp, 1), now);
                    (total, None)
                } else {
                    // An overlap's own start could be that of the total which it replaces.
                    let start = if is_later { start.max(last) } else { start };
                    let after = is_later.then_some(total.stamp);
                    *total = begin(start, Total::bytes(&total.amount))?;
                    total.stamp = after.map_or(delta.time, |after| stamp(after, 2));
                    (total, after)
                }
            }
        };
        Ok(Added { point: total.point(delta), restarted_after })
    }

    /// Ends the total of a stale marker's series, if it has one.
    pub fn end(&mut self, marker: &Point<'_>) {
        if let Some(total) = self.totals.get_mut(&marker.series) {
            total.is_ended = true;
        }
    }

    /// Forgets the totals that have had no point for a long time.
    pub fn expire(&mut self, now: Timestamp) {
        self.totals.retain(|_, total| now.since(total.updated) < EXPIRY);
        self.bytes = self.totals.values().map(|total| Total::bytes(&total.amount)).sum();
    }

    /// Names the series that have a total.
    pub fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.totals.keys().for_each(|&series| keep(series));
    }

    /// The number of totals.
    pub fn series(&self) -> usize {
        self.totals.len()
    }
}

/// False for what would spoil a total for good.
fn is_usable(value: Value<'_>, kind: Kind) -> bool {
    match value {
        Value::Number(number) => {
            let may_fall = matches!(kind, Kind::Sum { monotonic: false, .. });
            number.as_f64().is_finite() && (may_fall || number.as_f64() >= 0.0)
        }
        Value::Histogram(own) => own.stats.sum.is_none_or(f64::is_finite),
        Value::Exponential(own) => own.stats.sum.is_none_or(f64::is_finite),
        Value::None | Value::Summary(_) => false,
    }
}
