//! The rises of counters and histograms. Their values cannot be added up, since the sum would fall
//! whenever one of them ended or began again; their rises can.

mod distribution;
#[cfg(test)]
mod tests;

use distribution::Distribution;
use prost::Message;

use crate::{Batch, Number, Point, Timestamp, Value};

/// The increase of a counter from one value to the next. A fall is a reset, after which all of
/// `current` is new. [`CounterState`] also uses start times, and handles histograms.
#[inline]
pub fn increase(previous: f64, current: f64) -> f64 {
    if current < previous { current.max(0.0) } else { (current - previous).max(0.0) }
}

/// How many of a delta series' last points are told from repeats.
const RECENT: usize = 16;
/// In place of a time.
const SEEN_BEFORE: u64 = 1;

/// A rise, or a sum of rises. It is part of checkpoints, as is [`CounterState`]: fields may be added, and
/// never changed or renumbered.
#[derive(Clone, Message)]
pub struct Increase {
    #[prost(double, tag = 1)]
    pub number: f64,
    /// If there is one, `number` is 0.
    #[prost(message, optional, boxed, tag = 2)]
    distribution: Option<Box<Distribution>>,
}

impl From<f64> for Increase {
    fn from(number: f64) -> Self {
        Self { number, distribution: None }
    }
}

impl Increase {
    /// `None` for a marker, and for what would spoil a sum.
    #[inline]
    pub fn of(point: &Point<'_>) -> Option<Self> {
        match point.value {
            _ if point.is_stale() => None,
            Value::Number(number) => {
                Some(number.as_f64()).filter(|n| n.is_finite()).map(Self::from)
            }
            other => {
                Some(Self { number: 0.0, distribution: Some(Distribution::of(other)?.into()) })
            }
        }
    }

    /// Nothing, in the same shape.
    pub fn zero(&self) -> Self {
        Self { number: 0.0, distribution: self.distribution.as_ref().map(|own| own.zero().into()) }
    }

    pub fn heap_bytes(&self) -> usize {
        self.distribution.as_ref().map_or(0, |own| own.bytes())
    }

    /// What a total in this shape can grow to, with the rises on their way to it. Adding to it does
    /// not change this.
    pub fn most_bytes(&self) -> usize {
        self.distribution.as_ref().map_or(0, |own| 2 * own.most_bytes())
    }

    pub fn is_zero(&self) -> bool {
        self.number == 0.0 && self.distribution.as_ref().is_none_or(|own| own.is_empty())
    }

    #[inline]
    pub fn add(&mut self, rise: &Self) {
        self.number = (self.number + rise.number).clamp(f64::MIN, f64::MAX);
        if let (Some(own), Some(rise)) = (&mut self.distribution, &rise.distribution) {
            own.add(rise);
        }
    }

    /// Adds itself to `total`, which takes its shape if it has none yet.
    #[inline]
    pub fn add_to(&self, total: &mut Option<Self>) {
        total.get_or_insert_with(|| self.zero()).add(self);
    }

    /// Adds `point` to `out` with this as its value. A marker stays one, and ends every bucket.
    pub fn push(&self, point: Point<'_>, out: &mut Batch) {
        match &self.distribution {
            Some(distribution) => distribution.push(point, out),
            None if point.is_stale() => out.push(point),
            None => out.push(Point { value: Value::Number(Number::Double(self.number)), ..point }),
        }
    }
}

/// What is remembered of one series, to tell its next rise.
#[derive(Clone, Message)]
pub struct CounterState {
    /// Of the newest point that counted; 0 before the first.
    #[prost(fixed64, tag = 1)]
    time: u64,
    /// Its value, unless it is a distribution or a delta.
    #[prost(double, tag = 2)]
    pub value: f64,
    #[prost(message, optional, boxed, tag = 3)]
    rare: Option<Box<Rare>>,
}

#[derive(Clone, Message)]
struct Rare {
    #[prost(message, optional, boxed, tag = 1)]
    last: Option<Box<Distribution>>,
    /// The times of the newest deltas, in order.
    #[prost(fixed64, repeated, tag = 2)]
    recent: Vec<u64>,
}

/// Why a point gives no rise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoIncrease {
    /// It has been counted, or a later one has.
    Old,
    /// NaN, an infinity, a marker, or a histogram with too many bounds.
    Unusable,
}

impl CounterState {
    /// One whose last point was this number.
    pub fn at(time: Timestamp, value: f64) -> Self {
        Self { time: time.0, value, rare: None }
    }

    /// One whose first value is a baseline whatever its start, since it has counted elsewhere.
    pub fn seen_before() -> Self {
        Self::at(Timestamp(SEEN_BEFORE), f64::NAN)
    }

    /// Takes a point that gives no rise, such as a gauge's.
    #[inline]
    pub fn note(&mut self, time: Timestamp, value: f64) {
        (self.time, self.value) = (time.0, value);
    }

    pub fn time(&self) -> Timestamp {
        Timestamp(self.time)
    }

    pub fn heap_bytes(&self) -> usize {
        self.rare.as_ref().map_or(0, |rare| {
            let last = rare.last.as_ref().map_or(0, |last| last.bytes());
            size_of::<Rare>() + RECENT * size_of::<u64>() + last
        })
    }

    /// At most what `point` would make [`heap_bytes`](Self::heap_bytes).
    pub fn heap_bytes_for(point: &Point<'_>, is_delta: bool) -> usize {
        let last = if is_delta { 0 } else { Distribution::bytes_for(point.value) };
        size_of::<Rare>() + RECENT * size_of::<u64>() + last
    }

    /// The rise to a cumulative point. A first value is only a baseline, unless its series began
    /// after `watched`: since then, no series can have been seen and forgotten.
    #[inline]
    pub fn increase(
        &mut self,
        point: &Point<'_>,
        watched: Timestamp,
    ) -> Result<Increase, NoIncrease> {
        if point.time <= self.time() {
            return Err(NoIncrease::Old);
        }
        let amount = Increase::of(point).ok_or(NoIncrease::Unusable)?;
        let is_first = self.time <= SEEN_BEFORE;
        // A sender that doesn't know the start gives the point's own time.
        let began = self.time != SEEN_BEFORE
            && point.start > if is_first { watched } else { self.time() }
            && point.start < point.time;
        let before = std::mem::replace(&mut self.value, amount.number);
        self.time = point.time.0;
        let last = amount
            .distribution
            .as_ref()
            .and_then(|own| self.rare.get_or_insert_default().last.replace(own.clone()));
        Ok(match (&amount.distribution, last) {
            _ if is_first && !began => amount.zero(),
            (None, _) if began => amount.number.max(0.0).into(),
            (None, _) => increase(before, amount.number).into(),
            (Some(own), Some(last)) if !began => match own.since(&last) {
                Some(rise) => Increase { number: 0.0, distribution: Some(rise.into()) },
                None => amount,
            },
            (Some(_), _) => amount,
        })
    }

    /// A delta point's own value, once. Deltas may come in any order.
    pub fn delta(&mut self, point: &Point<'_>) -> Result<Increase, NoIncrease> {
        let amount = Increase::of(point).ok_or(NoIncrease::Unusable)?;
        let recent = &mut self.rare.get_or_insert_default().recent;
        match recent.binary_search(&point.time.0) {
            Err(at) if at > 0 || recent.len() < RECENT => recent.insert(at, point.time.0),
            _ => return Err(NoIncrease::Old),
        }
        if recent.len() > RECENT {
            recent.remove(0);
        }
        self.time = self.time.max(point.time.0);
        Ok(amount)
    }
}
