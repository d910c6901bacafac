//! Remembers the series that have ended in the last few minutes, in bounded memory.
//!
//! A failed scrape ends all of a node's series, and the next scrape brings them back. Those series
//! are not new to the backend, and a counter's increase across the gap must count. Also, an old
//! sample that arrives after its series' stale marker must not start the series again.

use ahash::HashMap;
use gpupipe_model::Timestamp;
use gpupipe_model::counter::CounterState;
use gpupipe_model::time::LOOKBACK;

/// The most ended series in one generation. It is just under what a hash table with 2^15 buckets
/// holds before it doubles.
const MAX_SERIES: usize = 28_000;

/// The newest sample of a series.
#[derive(Clone, Copy)]
pub(super) struct LastSample {
    /// The sample's timestamp, by its sender's clock; 0 if there has been no sample.
    pub time: Timestamp,
    /// The sample's value; NaN if the sample is not a number.
    pub value: f64,
}

impl LastSample {
    pub(super) const NONE: Self = Self { time: Timestamp(0), value: f64::NAN };

    pub(super) fn of(counter: &CounterState) -> Self {
        Self { time: counter.time(), value: counter.value }
    }
}

/// What is remembered of a series after it has ended.
#[derive(Clone, Copy)]
pub(super) struct EndedSeries {
    /// When the series ended. Only a point with a later timestamp starts the series again.
    pub time: Timestamp,
    pub last: LastSample,
    /// Whether the series was being folded. Otherwise it was passing unchanged.
    pub was_folded: bool,
}

/// The series that ended in one period, by fingerprint.
#[derive(Default)]
struct Generation {
    series: HashMap<u64, EndedSeries>,
    start: Timestamp,
}

/// The recently ended series, in two generations. Every five minutes, or sooner if the current
/// generation is full, the previous generation is forgotten.
#[derive(Default)]
pub(super) struct RecentlyEnded {
    current: Generation,
    previous: Generation,
    now: Timestamp,
}

impl RecentlyEnded {
    pub(super) fn is_empty(&self) -> bool {
        self.current.series.is_empty() && self.previous.series.is_empty()
    }

    pub(super) fn get(&self, fingerprint: u64) -> Option<EndedSeries> {
        let current = self.current.series.get(&fingerprint);
        current.or_else(|| self.previous.series.get(&fingerprint)).copied()
    }

    /// Every ended series with its fingerprint, the previous generation first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&u64, &EndedSeries)> {
        self.previous.series.iter().chain(&self.current.series)
    }

    pub(super) fn add(&mut self, fingerprint: u64, ended: EndedSeries) {
        if self.current.series.len() >= MAX_SERIES {
            self.rotate();
        }
        self.current.series.insert(fingerprint, ended);
    }

    /// The time since which this record is complete: a series that started later cannot have ended
    /// and been forgotten.
    pub(super) fn complete_since(&self, now: Timestamp) -> Timestamp {
        self.previous.start.max(now - LOOKBACK)
    }

    /// Sets the clock, and starts a new generation if the current one is five minutes old.
    pub(super) fn advance_to(&mut self, now: Timestamp) {
        self.now = now;
        if now.since(self.current.start) >= LOOKBACK {
            self.rotate();
        }
    }

    fn rotate(&mut self) {
        let empty = Generation { series: HashMap::default(), start: self.now };
        self.previous = std::mem::replace(&mut self.current, empty);
    }
}
