//! Running totals of delta sums and histograms, by the OpenTelemetry data model.
//!
//! Invariants:
//! - A span of time counts once. A late delta is added if its span is known to be missing.
//! - A total's points only move forward in time, and leave room for a 0 before the first.
//! - A total that restarts has a later start time, which shows the reset.
//! - Totals age only while deltas arrive, so an outage expires none.
//! - The totals take about a quarter of the store's size at most. Past that, new series are refused.

mod covered;
#[cfg(test)]
mod tests;
mod value;
mod zero;

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::time::Duration;

use covered::Covered;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use value::TotalValue;
pub use zero::with_zero;

use crate::state::{StateError, StateReader, StateWriter};
use crate::store::{SeriesId, Store};
use crate::time::{EXPIRY, LOOKBACK, MAX_AHEAD, MILLISECOND};
use crate::{Kind, Point, Timestamp, Value};

/// The most that the time between two deltas, of any series, adds to the age of the totals.
const MAX_AGE_STEP: Duration = Duration::from_secs(60);
/// How long the totals are kept once no series has had a delta.
const MAX_IDLE: Duration = Duration::from_secs(3 * 3600);
/// How much further ahead than ever before a delta may be after a gap, and still be believed at once.
const MAX_CLOCK_JUMP: Duration = Duration::from_secs(10);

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
    /// The delta is older than the last one that was added, and may have been counted.
    Old,
    /// The value is missing or not finite, or would make a counter fall.
    Unusable,
    /// There is no memory for another total.
    Full,
    /// The delta is the first after its sender's clock has jumped into the future.
    Ahead,
}

impl Refusal {
    /// Every reason for refusing a delta, in the order of declaration, so that `refusal as usize`
    /// is its index.
    pub const ALL: [Self; 5] = [Self::Repeated, Self::Old, Self::Unusable, Self::Full, Self::Ahead];

    /// The `reason` label under which the dropped point is counted.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Repeated => "repeated",
            Self::Old => "out_of_order",
            Self::Unusable => "malformed",
            Self::Full => "store_full",
            Self::Ahead => "too_far_ahead",
        }
    }

    /// An explanation for the user, to follow the words "the metric `name`".
    pub fn cause(self) -> &'static str {
        match self {
            Self::Repeated => "has a delta that has been counted",
            Self::Old => "has an older delta that may have been counted",
            Self::Unusable => "has a delta that is missing, not finite, or a counter's fall",
            Self::Ahead => "has a delta from the future; check its sender's clock",
            Self::Full => "has deltas, and there is no room for their total; raise `memory_limit`",
        }
    }
}

/// The running total of one series.
#[derive(Deserialize, Serialize)]
struct Total {
    value: TotalValue,
    start: Timestamp,
    /// The time of the newest delta or stale marker.
    time: Timestamp,
    /// The time on the last output point. It may be a little later than `time`.
    output_time: Timestamp,
    /// When the last delta arrived, by [`Totals::clock`].
    updated: Timestamp,
    covered: Covered,
    /// Whether a stale marker has come since the last delta.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_ended: bool,
    /// The furthest that a believed delta has been ahead of gpupipe's clock, in whole seconds.
    #[serde(default)]
    lead_seconds: u32,
    /// The time of the last delta, if that was refused as a jump of the clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    doubted: Option<Timestamp>,
}

impl Total {
    /// A total that begins with `delta`, and the time of its 0. `previous` is the series' last
    /// total, if `delta` is later than that.
    fn new(delta: &Point<'_>, previous: Option<&Self>, updated: Timestamp) -> (Self, Timestamp) {
        let mut start = known_start(delta).unwrap_or(delta.time);
        let mut output_time = delta.time;
        // With no previous total, the backend may still have a sample of one at the start time. It
        // would also refuse a 0 that is very old.
        let mut earliest = start.max(delta.time - LOOKBACK) + MILLISECOND;
        if let Some(previous) = previous {
            // The new total starts no earlier than the old total's last point. Otherwise a delta
            // that overlaps the old total could give both the same start time, and a backend would
            // not see the reset.
            start = start.max(previous.time);
            output_time = output_time.max(previous.output_time.whole_millis() + 2 * MILLISECOND);
            earliest = start.max(previous.output_time + MILLISECOND);
        }
        let zero_time = earliest.min(output_time - MILLISECOND);
        let total = Self {
            value: TotalValue::of(delta.value),
            start: start.min(zero_time),
            time: delta.time,
            output_time,
            updated,
            covered: Covered::since(span(delta).start),
            is_ended: false,
            lead_seconds: previous.map_or(0, |previous| previous.lead_seconds),
            doubted: None,
        };
        (total, zero_time)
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

    /// Refuses the first delta after a jump into the future, since believing it would misdate every
    /// later one. A second, later one shows that the clock is steadily ahead.
    fn check_clock(&mut self, delta: &Point<'_>, now: Timestamp) -> Result<(), Refusal> {
        let lead = delta.time.since(now);
        let known_lead = Duration::from_secs(self.lead_seconds.into());
        let has_jumped =
            lead > known_lead + MAX_CLOCK_JUMP && span(delta).start > self.time + MAX_CLOCK_JUMP;
        let is_confirmed = self.doubted.take().is_some_and(|doubted| delta.time > doubted);
        if has_jumped && !is_confirmed {
            self.doubted = Some(delta.time);
            return Err(Refusal::Ahead);
        }
        self.lead_seconds = self.lead_seconds.max(lead_seconds(delta, now));
        Ok(())
    }

    /// Adds a delta that is older than the last, if its span is missing. Returns whether it did.
    fn add_late(&mut self, delta: &Point<'_>) -> bool {
        let span = span(delta);
        if self.is_ended || !self.covered.lacks(&span) || !self.value.add(delta.value) {
            return false;
        }
        self.covered.fill(span);
        self.output_time = self.output_time + MILLISECOND;
        true
    }

    /// Gives the next output point the time `time`, or else the first that is free.
    fn move_output(&mut self, time: Timestamp, in_millis: bool) {
        let free = if in_millis {
            self.output_time.whole_millis() + MILLISECOND
        } else {
            self.output_time + Duration::from_nanos(1)
        };
        self.output_time = time.max(free);
    }

    /// The output point for `delta`, once it has been added.
    fn point<'a>(&'a self, delta: &Point<'a>) -> Point<'a> {
        Point { start: self.start, time: self.output_time, value: self.value.value(), ..*delta }
    }

    fn is_expired(&self, clock: Timestamp) -> bool {
        clock.since(self.updated) >= EXPIRY
    }

    /// The most memory that the total and its place in the hash map can take.
    fn bytes(&self) -> usize {
        2 * size_of::<(SeriesId, Self)>() + self.value.max_heap_bytes() + self.covered.heap_bytes()
    }
}

/// The start time of a delta, unless the sender left it out or gave an impossible one.
fn known_start(delta: &Point<'_>) -> Option<Timestamp> {
    (delta.start.0 != 0 && delta.start < delta.time).then_some(delta.start)
}

/// How far a delta is ahead of gpupipe's clock, in whole seconds.
fn lead_seconds(delta: &Point<'_>, now: Timestamp) -> u32 {
    delta.time.since(now).as_secs().try_into().unwrap_or(u32::MAX)
}

/// The time that a delta covers. With no start, that is one nanosecond.
fn span(delta: &Point<'_>) -> Range<Timestamp> {
    known_start(delta).unwrap_or(delta.time - Duration::from_nanos(1))..delta.time
}

/// A series' running total after a delta has been added.
pub struct Added<'a> {
    /// The total, with the delta's series, flags and exemplars.
    pub point: Point<'a>,
    /// If the total begins with this delta: the time for [a 0](with_zero) before `point`, without
    /// which `increase()` would miss the delta.
    pub zero_time: Option<Timestamp>,
    /// Whether the total that begins replaces an earlier one.
    pub is_restart: bool,
}

impl<'a> Added<'a> {
    fn continued(point: Point<'a>) -> Self {
        Self { point, zero_time: None, is_restart: false }
    }
}

/// The stored state of an [`Accumulator`].
#[derive(Default, Deserialize, Serialize)]
struct Totals {
    by_series: ahash::HashMap<SeriesId, Total>,
    /// The clock by which totals age. Only deltas advance it, so a replay of them restores it.
    clock: Timestamp,
    /// When the last delta arrived, by gpupipe's clock.
    last_arrival: Timestamp,
}

/// The running totals of any number of series.
pub struct Accumulator {
    totals: Totals,
    /// The sum of [`Total::bytes`] over all totals.
    bytes: usize,
    on_gap: OnGap,
    in_millis: bool,
}

impl Accumulator {
    /// An accumulator with no totals.
    pub fn new(on_gap: OnGap) -> Self {
        Self { totals: Totals::default(), bytes: 0, on_gap, in_millis: false }
    }

    /// Gives each output point of a series a millisecond of its own, since Prometheus refuses two
    /// samples in one.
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
        let Self { totals: Totals { by_series, clock, last_arrival }, bytes, .. } = self;
        *clock = *clock + now.since(*last_arrival).min(MAX_AGE_STEP);
        *last_arrival = now;
        let clock = *clock;
        let check = || {
            let kind = store.view(delta.series).metric.kind;
            if is_usable(delta.value, kind) { Ok(()) } else { Err(Refusal::Unusable) }
        };
        // Accounts for a total's new size. A total that may not grow is refused.
        let mut resize = |old: usize, new: usize, may_refuse: bool| {
            let resized = *bytes - old + new;
            if may_refuse && resized > (*bytes).max(store.max_bytes() / 4) {
                return Err(Refusal::Full);
            }
            *bytes = resized;
            Ok(())
        };

        // An expired total counts as absent, so that no result depends on when it is removed.
        let total = match by_series.entry(delta.series) {
            Entry::Occupied(entry) if !entry.get().is_expired(clock) => entry.into_mut(),
            _ if delta.is_stale() => return Ok(Added::continued(*delta)),
            entry => {
                check()?;
                let freed = match &entry {
                    Entry::Occupied(expired) => expired.get().bytes(),
                    Entry::Vacant(_) => 0,
                };
                if !store.has_room() {
                    return Err(Refusal::Full);
                }
                let (mut total, zero_time) = Total::new(delta, None, clock);
                total.lead_seconds = lead_seconds(delta, now);
                resize(freed, total.bytes(), true)?;
                let point = entry.insert_entry(total).into_mut().point(delta);
                return Ok(Added { point, zero_time: Some(zero_time), is_restart: false });
            }
        };
        total.check_clock(delta, now)?;
        let old_bytes = total.bytes();
        let is_later = delta.time > total.time;
        if let Err(refusal) = check_order(delta.time, total.time, now) {
            if delta.is_stale() || check().is_err() || !total.add_late(delta) {
                return Err(refusal);
            }
            total.updated = clock;
            resize(old_bytes, total.bytes(), false)?;
            return Ok(Added::continued(total.point(delta)));
        }
        if delta.is_stale() {
            if !is_later {
                total.output_time = Timestamp(0);
            }
            total.time = delta.time;
            total.move_output(delta.time, self.in_millis);
            total.is_ended = true;
            return Ok(Added::continued(total.point(delta)));
        }
        check()?;

        let gap = total.time..span(delta).start;
        if total.is_continued_by(delta, self.on_gap) && total.value.add(delta.value) {
            total.time = delta.time;
            total.move_output(delta.time, self.in_millis);
            total.updated = clock;
            total.covered.add_gap(gap);
            resize(old_bytes, total.bytes(), false)?;
            return Ok(Added::continued(total.point(delta)));
        }

        let (mut restarted, zero_time) = Total::new(delta, is_later.then_some(&*total), clock);
        let new_bytes = restarted.bytes();
        resize(old_bytes, new_bytes, true)?;
        if is_later {
            std::mem::swap(&mut restarted.covered, &mut total.covered);
            restarted.covered.add_gap(gap);
            resize(new_bytes, restarted.bytes(), false)?;
        }
        *total = restarted;
        Ok(Added { point: total.point(delta), zero_time: Some(zero_time), is_restart: is_later })
    }

    /// Ends the total of a stale marker's series, unless it has a newer delta.
    pub fn end(&mut self, marker: &Point<'_>) {
        if let Some(total) = self.totals.by_series.get_mut(&marker.series) {
            total.is_ended |= marker.time >= total.time;
        }
    }

    /// Forgets the totals that have had no delta for [`EXPIRY`] while others had, and all totals
    /// after three hours with no delta.
    pub fn expire(&mut self, now: Timestamp) {
        let Totals { by_series, clock, last_arrival } = &mut self.totals;
        let is_idle = now.since(*last_arrival) >= MAX_IDLE;
        by_series.retain(|_, total| !is_idle && !total.is_expired(*clock));
        self.count_bytes();
    }

    /// Leaves `duration`, in which gpupipe was down or refusing, out of the time with no delta.
    pub fn pause(&mut self, duration: Duration) {
        self.totals.last_arrival = self.totals.last_arrival + duration;
    }

    fn count_bytes(&mut self) {
        self.bytes = self.totals.by_series.values().map(Total::bytes).sum();
    }

    /// Forgets all totals.
    pub fn clear(&mut self) {
        self.totals = Totals::default();
        self.bytes = 0;
    }

    /// Moves the totals of `old` to this accumulator, which keeps its own settings.
    pub fn take_over(&mut self, old: &mut Self) {
        self.totals = std::mem::take(&mut old.totals);
        self.bytes = std::mem::take(&mut old.bytes);
    }

    /// Writes the totals.
    pub fn save(&self, state: &mut StateWriter) -> Result<(), StateError> {
        state.write(&self.totals)
    }

    /// Replaces the totals with those that [`save`](Self::save) wrote.
    pub fn load(&mut self, state: &mut StateReader<'_>) -> Result<(), StateError> {
        self.totals = state.read()?;
        self.count_bytes();
        Ok(())
    }

    /// The totals as stored state of their own, or no bytes if there are none.
    pub fn to_bytes(&self, store: &Store) -> Result<Vec<u8>, StateError> {
        if self.totals.by_series.is_empty() {
            return Ok(Vec::new());
        }
        let mut state = StateWriter::default();
        self.save(&mut state)?;
        state.finish(store)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) returned.
    pub fn load_bytes(&mut self, saved: &[u8], store: &mut Store) -> Result<(), StateError> {
        if saved.is_empty() { Ok(()) } else { self.load(&mut StateReader::open(saved, store)?) }
    }

    /// Passes each series that has a total to `keep`, so that the store does not evict it.
    pub fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.totals.by_series.keys().for_each(|&series| keep(series));
    }

    /// The number of totals.
    pub fn series(&self) -> usize {
        self.totals.by_series.len()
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
