//! The increases of counters and histograms.
//!
//! The values of several counters cannot be added up, since the sum would fall whenever one of them
//! ended or was reset. Their increases can.

mod distribution;
#[cfg(test)]
mod tests;

use distribution::Distribution;
use prost::Message;

use serde::{Deserialize, Serialize};

use crate::{Batch, Number, Point, Timestamp, Value};

/// The increase of a counter from one value to the next. A fall is a reset, after which all of
/// `current` is new. [`CounterState`] also uses start times, and handles histograms.
#[inline]
pub fn increase(previous: f64, current: f64) -> f64 {
    if current < previous { current.max(0.0) } else { (current - previous).max(0.0) }
}

/// How many timestamps of a delta series are remembered, to recognize a point that is sent twice.
const RECENT_DELTAS: usize = 16;
/// A special timestamp in a counter's state. It says that the series has been counted elsewhere, so
/// its first value here is only a baseline. See [`CounterState::seen_before`].
const SEEN_BEFORE: u64 = 1;

/// The increase of a counter, histogram or summary, or a sum of such increases.
///
/// Checkpoints hold this type: fields may be added, and never changed or renumbered.
#[derive(Clone, Message, Deserialize, Serialize)]
pub struct Increase {
    /// The increase of a counter. It is 0 for a histogram or a summary.
    #[prost(double, tag = 1)]
    pub number: f64,
    /// The increase of a histogram or a summary.
    #[prost(message, optional, boxed, tag = 2)]
    distribution: Option<Box<Distribution>>,
}

impl From<f64> for Increase {
    fn from(number: f64) -> Self {
        Self { number, distribution: None }
    }
}

impl Increase {
    /// The whole value of a point, as an increase. `None` for a stale marker, a number that is not
    /// finite, and a histogram with too many bounds.
    #[inline]
    pub fn of(point: &Point<'_>) -> Option<Self> {
        if point.is_stale() {
            return None;
        }
        match point.value {
            Value::Number(number) if number.as_f64().is_finite() => Some(number.as_f64().into()),
            Value::Number(_) => None,
            other => Distribution::of(other).map(Self::from_distribution),
        }
    }

    fn from_distribution(distribution: Distribution) -> Self {
        Self { number: 0.0, distribution: Some(Box::new(distribution)) }
    }

    /// An increase of nothing, with the same kind and buckets.
    pub fn zero(&self) -> Self {
        match &self.distribution {
            Some(distribution) => Self::from_distribution(distribution.zero()),
            None => Self::from(0.0),
        }
    }

    /// The bytes that the increase takes on the heap.
    pub fn heap_bytes(&self) -> usize {
        self.distribution.as_deref().map_or(0, Distribution::bytes)
    }

    /// The most heap bytes that a total with these buckets can take, together with one pending
    /// increase of the same size. Adding to the total does not change this.
    pub fn max_heap_bytes(&self) -> usize {
        2 * self.distribution.as_deref().map_or(0, Distribution::max_bytes)
    }

    /// Whether nothing was counted or measured.
    pub fn is_zero(&self) -> bool {
        let is_empty = |distribution: &Distribution| distribution.histogram.stats().count == 0;
        self.number == 0.0 && self.distribution.as_deref().is_none_or(is_empty)
    }

    /// Adds another increase. A histogram keeps its bounds, and `other` is converted to them.
    #[inline]
    pub fn add(&mut self, other: &Self) {
        self.number = (self.number + other.number).clamp(f64::MIN, f64::MAX);
        if let (Some(total), Some(more)) = (&mut self.distribution, &other.distribution) {
            total.histogram.merge(&more.histogram);
        }
    }

    /// Adds this increase to `total`. The first increase decides the total's kind and buckets.
    #[inline]
    pub fn add_to(&self, total: &mut Option<Self>) {
        total.get_or_insert_with(|| self.zero()).add(self);
    }

    /// Appends `point` to `out`, with this increase as its value. A stale marker stays a marker, and
    /// gets a histogram's buckets so that it ends the series of each.
    pub fn push(&self, point: Point<'_>, out: &mut Batch) {
        let value = match &self.distribution {
            Some(distribution) => distribution.value(),
            None if point.is_stale() => point.value,
            None => Value::Number(Number::Double(self.number)),
        };
        out.push(Point { value, ..point });
    }
}

/// What must be remembered of one series to work out its next increase.
///
/// Checkpoints hold this type: fields may be added, and never changed or renumbered.
#[derive(Clone, Message, Deserialize, Serialize)]
pub struct CounterState {
    /// The time of the newest point that was counted; 0 before the first.
    #[prost(fixed64, tag = 1)]
    time: u64,
    /// The value of the newest point, if the series is a cumulative number.
    #[prost(double, tag = 2)]
    pub value: f64,
    #[prost(message, optional, boxed, tag = 3)]
    extra: Option<Box<ExtraState>>,
}

/// The state that only histograms, summaries and deltas need. It is boxed to keep counters small.
#[derive(Clone, Message, Deserialize, Serialize)]
struct ExtraState {
    /// The newest value of a cumulative histogram or summary.
    #[prost(message, optional, boxed, tag = 1)]
    last: Option<Box<Distribution>>,
    /// The times of the newest deltas, oldest first.
    #[prost(fixed64, repeated, tag = 2)]
    recent: Vec<u64>,
}

/// The heap bytes of an [`ExtraState`], without its distribution.
const EXTRA_STATE_BYTES: usize = size_of::<ExtraState>() + RECENT_DELTAS * size_of::<u64>();

/// Why a point gives no increase.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoIncrease {
    /// The point has been counted already, or a later point has.
    Old,
    /// The point is NaN, an infinity, a stale marker, or a histogram with too many bounds.
    Unusable,
}

impl CounterState {
    /// The state of a series whose newest point had this time and value.
    pub fn at(time: Timestamp, value: f64) -> Self {
        Self { time: time.0, value, extra: None }
    }

    /// The state of a series that has been counted elsewhere. Its first value is only a baseline,
    /// whatever its start time says.
    pub fn seen_before() -> Self {
        Self::at(Timestamp(SEEN_BEFORE), f64::NAN)
    }

    /// Records a point without working out an increase, as for a gauge.
    #[inline]
    pub fn record(&mut self, time: Timestamp, value: f64) {
        self.time = time.0;
        self.value = value;
    }

    /// The time of the newest point that was counted or recorded.
    pub fn time(&self) -> Timestamp {
        Timestamp(self.time)
    }

    /// The bytes that the state takes on the heap.
    pub fn heap_bytes(&self) -> usize {
        let Some(extra) = &self.extra else { return 0 };
        EXTRA_STATE_BYTES + extra.last.as_deref().map_or(0, Distribution::bytes)
    }

    /// An upper bound on [`heap_bytes`](Self::heap_bytes) once `point` has been counted.
    pub fn heap_bytes_for(point: &Point<'_>, is_delta: bool) -> usize {
        EXTRA_STATE_BYTES + if is_delta { 0 } else { Distribution::bytes_for(point.value) }
    }

    /// The increase from the previous point of a cumulative series to `point`.
    ///
    /// A first value is only a baseline, unless the series started after `watched_since`. The caller
    /// promises that it has not seen and forgotten any series since that time.
    #[inline]
    pub fn increase(
        &mut self,
        point: &Point<'_>,
        watched_since: Timestamp,
    ) -> Result<Increase, NoIncrease> {
        if point.time <= self.time() {
            return Err(NoIncrease::Old);
        }
        let whole = Increase::of(point).ok_or(NoIncrease::Unusable)?;
        let is_first = self.time <= SEEN_BEFORE;
        let counted_until = if is_first { watched_since } else { self.time() };
        // A start time after the last counted point means that the counter began anew. A start
        // equal to the point's own time does not, since that is what a sender gives when it doesn't
        // know the start.
        let has_new_start =
            self.time != SEEN_BEFORE && counted_until < point.start && point.start < point.time;
        let is_baseline = is_first && !has_new_start;

        let previous = self.value;
        self.record(point.time, whole.number);
        let Some(distribution) = &whole.distribution else {
            let number = if is_baseline {
                0.0
            } else if has_new_start {
                whole.number.max(0.0)
            } else {
                increase(previous, whole.number)
            };
            return Ok(number.into());
        };

        let previous = self.extra.get_or_insert_default().last.replace(distribution.clone());
        if is_baseline {
            return Ok(whole.zero());
        }
        if !has_new_start
            && let Some(previous) = previous
            && let Some(gained) = distribution.since(&previous)
        {
            return Ok(Increase::from_distribution(gained));
        }
        Ok(whole)
    }

    /// The value of a delta point, unless it has been counted already. Deltas may come in any
    /// order, but one that is older than all of the remembered ones is taken for a repeat.
    pub fn delta(&mut self, point: &Point<'_>) -> Result<Increase, NoIncrease> {
        let delta = Increase::of(point).ok_or(NoIncrease::Unusable)?;
        let recent = &mut self.extra.get_or_insert_default().recent;
        match recent.binary_search(&point.time.0) {
            Err(at) if at > 0 || recent.len() < RECENT_DELTAS => recent.insert(at, point.time.0),
            _ => return Err(NoIncrease::Old),
        }
        if recent.len() > RECENT_DELTAS {
            recent.remove(0);
        }
        self.time = self.time.max(point.time.0);
        Ok(delta)
    }
}
