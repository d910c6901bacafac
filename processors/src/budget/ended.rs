//! Remembers the series that have ended in the last few minutes, in bounded memory.
//!
//! A failed scrape ends all of a node's series, and the next scrape brings them back. Those series
//! are not new to the backend, and a counter's increase across the gap must count. Also, an old
//! sample that arrives after its series' stale marker must not start the series again.

use ahash::HashMap;
use gpupipe_model::Timestamp;
use gpupipe_model::counter::CounterState;
use gpupipe_model::store::Store;
use gpupipe_model::time::LOOKBACK;
use serde::{Deserialize, Serialize};

use super::slot::LastSample;
use crate::stored::is_default;

/// The memory of one ended series in a hash table, apart from a histogram's buckets.
const ENTRY_BYTES: usize = 80;
/// The memory that one generation may take however small the store is. It is for just under as many
/// series as a hash table with 2^15 buckets holds before it doubles.
const MIN_GENERATION_BYTES: usize = 28_000 * ENTRY_BYTES;

/// What is remembered of a series after it has ended.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct EndedSeries {
    /// When the series ended. Only a point with a later timestamp starts the series again.
    pub time: Timestamp,
    /// The series' last sample.
    pub counter: CounterState,
    /// Whether the series was being folded. Otherwise it was passing unchanged.
    #[serde(skip_serializing_if = "is_default")]
    pub was_folded: bool,
    /// Whether the backend has samples of the series itself.
    #[serde(skip_serializing_if = "is_default")]
    pub has_passed: bool,
    /// Whether the config has changed since the series was folded.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_review: bool,
}

impl EndedSeries {
    /// A series that passed unchanged until it ended at `time`.
    pub(super) fn passed(time: Timestamp, last: LastSample) -> Self {
        let counter = CounterState::at(last.time, last.value);
        Self { time, counter, has_passed: true, ..Self::default() }
    }

    fn bytes(&self) -> usize {
        ENTRY_BYTES + self.counter.heap_bytes()
    }
}

/// The series that ended in one period, by fingerprint.
#[derive(Default, Deserialize, Serialize)]
struct Generation {
    series: HashMap<u64, EndedSeries>,
    bytes: usize,
    /// When the period began, by gpupipe's clock.
    start: Timestamp,
}

/// The recently ended series, in two generations. Every five minutes of service time, or sooner if
/// the current generation is full, the previous generation is forgotten.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct RecentlyEnded {
    current: Generation,
    previous: Generation,
    /// The service time at which a generation last began for its age.
    rotated_at: Timestamp,
    now: Timestamp,
}

impl RecentlyEnded {
    /// Starts an empty record at `now`, when the service time is `served`.
    pub(super) fn start(&mut self, now: Timestamp, served: Timestamp) {
        (self.current.start, self.previous.start) = (now, now);
        (self.now, self.rotated_at) = (now, served);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.current.series.is_empty() && self.previous.series.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        self.current.bytes + self.previous.bytes
    }

    pub(super) fn get(&self, fingerprint: u64) -> Option<&EndedSeries> {
        self.current.series.get(&fingerprint).or_else(|| self.previous.series.get(&fingerprint))
    }

    pub(super) fn add(&mut self, fingerprint: u64, ended: EndedSeries, store: &Store) {
        if self.current.bytes >= MIN_GENERATION_BYTES.max(store.max_bytes() / 64) {
            self.rotate();
        }
        self.current.bytes += ended.bytes();
        if let Some(replaced) = self.current.series.insert(fingerprint, ended) {
            self.current.bytes = self.current.bytes.saturating_sub(replaced.bytes());
        }
    }

    /// Records that the config has changed.
    pub(super) fn mark_for_review(&mut self) {
        for ended in self.current.series.values_mut().chain(self.previous.series.values_mut()) {
            ended.needs_review = ended.was_folded;
        }
    }

    /// The time since which this record is complete: a series that started later cannot have ended
    /// and been forgotten.
    #[inline]
    pub(super) fn complete_since(&self) -> Timestamp {
        self.previous.start
    }

    /// Sets the clocks, and starts a new generation every five minutes.
    pub(super) fn advance_to(&mut self, now: Timestamp, served: Timestamp) {
        self.now = now;
        if served.since(self.rotated_at) >= LOOKBACK {
            self.rotated_at = served;
            self.rotate();
        }
    }

    fn rotate(&mut self) {
        let empty = Generation { start: self.now, ..Generation::default() };
        self.previous = std::mem::replace(&mut self.current, empty);
    }
}
