//! The series that have ended lately, in fixed memory.
//!
//! A failed scrape ends all of a node's series, and the next brings them back. They are not new to
//! the backend then, and a counter's rise across the gap must count. And a sample that comes after
//! its series' marker must not begin the series again.

use ahash::HashMap;
use gpupipe_model::Timestamp;
use gpupipe_model::counter::CounterState;
use gpupipe_model::time::LOOKBACK;

/// In each of two generations. A table of 2^15 places holds this many.
const MAX_SERIES: usize = 28_000;

#[derive(Clone, Copy)]
pub(super) struct End {
    /// No point up to this time begins it again.
    pub time: Timestamp,
    /// Its last number, and the time of that.
    pub last: (Timestamp, f64),
    pub was_folded: bool,
}

impl End {
    pub(super) fn folded(time: Timestamp, counter: &CounterState) -> Self {
        Self { time, last: (counter.time(), counter.value), was_folded: true }
    }
}

#[derive(Default)]
pub(super) struct Ended {
    /// By fingerprint, the newer first.
    generations: [HashMap<u64, End>; 2],
    /// When each began.
    since: [Timestamp; 2],
    now: Timestamp,
}

impl Ended {
    pub(super) fn is_empty(&self) -> bool {
        self.generations.iter().all(HashMap::is_empty)
    }

    pub(super) fn get(&self, fingerprint: u64) -> Option<End> {
        self.generations.iter().find_map(|own| own.get(&fingerprint)).copied()
    }

    /// The older first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, End)> {
        self.generations.iter().rev().flatten().map(|(&fingerprint, &end)| (fingerprint, end))
    }

    pub(super) fn add(&mut self, fingerprint: u64, end: End) {
        if self.generations[0].len() >= MAX_SERIES {
            self.turn();
        }
        self.generations[0].insert(fingerprint, end);
    }

    /// No series that began after this has been seen and forgotten.
    pub(super) fn complete_since(&self, now: Timestamp) -> Timestamp {
        self.since[1].max(now - LOOKBACK)
    }

    pub(super) fn age(&mut self, now: Timestamp) {
        self.now = now;
        if now.since(self.since[0]) >= LOOKBACK {
            self.turn();
        }
    }

    fn turn(&mut self) {
        self.generations = [HashMap::default(), std::mem::take(&mut self.generations[0])];
        self.since = [self.now, self.since[0]];
    }
}
