//! How large a backend's requests may be, and how long to wait after a failure. Neither reads a clock.

use std::time::Duration;

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// The longest `Retry-After` that is obeyed.
const MAX_REQUESTED_WAIT: Duration = Duration::from_secs(300);
/// Requests that must be accepted before twice the size is tried: at first, and after many such
/// trials have failed.
const FIRST_SUCCESSES_TO_GROW: u32 = 16;
const MAX_SUCCESSES_TO_GROW: u32 = 1024;

/// The wait after a failure.
pub(super) struct Backoff {
    /// Obeyed even while shutting down.
    pub least: Duration,
    pub rest: Duration,
}

impl Backoff {
    /// `failures` came before this one, in a row.
    pub(super) fn new(failures: u32, requested: Option<Duration>) -> Self {
        let backoff = (FIRST_BACKOFF * (1 << failures.min(16))).min(MAX_BACKOFF);
        // Jitter, so that a fleet of agents doesn't return all at once.
        let jitter = backoff.mul_f64(fastrand::f64() / 2.0);
        let asked = requested.map(|wait| wait.min(MAX_REQUESTED_WAIT) + jitter.min(wait / 10));
        let least = asked.unwrap_or_default().max(FIRST_BACKOFF / 2);
        Self { least, rest: (backoff - jitter).saturating_sub(least) }
    }
}

/// The plain size of a request. It halves when one seems too large and doubles after a run of
/// successes, so a passing fault is soon forgotten and a true limit is seldom tried.
pub(super) struct RequestSize {
    ceiling: usize,
    bytes: usize,
    /// Requests accepted at this size, and how many it takes to grow.
    accepted: u32,
    successes_to_grow: u32,
    /// It has just doubled.
    is_on_trial: bool,
}

impl RequestSize {
    pub(super) fn new(ceiling: usize) -> Self {
        Self {
            ceiling,
            bytes: ceiling,
            accepted: 0,
            successes_to_grow: FIRST_SUCCESSES_TO_GROW,
            is_on_trial: false,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether a request of `plain` bytes is larger than what has worked since one was too large.
    pub(super) fn is_trial(&self, plain: usize) -> bool {
        self.is_on_trial && plain > self.bytes / 2
    }

    pub(super) fn note_accepted(&mut self) {
        self.accepted += 1;
        if self.accepted >= self.successes_to_grow {
            self.successes_to_grow =
                if self.is_on_trial { FIRST_SUCCESSES_TO_GROW } else { self.successes_to_grow };
            (self.accepted, self.is_on_trial) = (0, self.bytes < self.ceiling);
            self.bytes = self.ceiling.min(self.bytes * 2);
        }
    }

    pub(super) fn note_too_large(&mut self, plain: usize) {
        if std::mem::take(&mut self.is_on_trial) {
            self.successes_to_grow = MAX_SUCCESSES_TO_GROW.min(self.successes_to_grow * 2);
        }
        (self.bytes, self.accepted) = (self.bytes.min(plain.div_ceil(2)).max(1), 0);
    }

    /// One item was the cause, or size was none, so requests need not stay small.
    pub(super) fn reset(&mut self) {
        *self = Self::new(self.ceiling);
    }
}
