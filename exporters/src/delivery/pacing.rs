//! The backoff after a failed request, and the adaptive size of requests. Neither reads a clock.

use std::time::Duration;

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// The longest `Retry-After` that is obeyed.
const MAX_REQUESTED_WAIT: Duration = Duration::from_secs(300);
/// How many requests the backend must accept before requests of twice the size are tried. The
/// number doubles each time that the larger size fails, up to [`MAX_SUCCESSES_TO_GROW`].
const FIRST_SUCCESSES_TO_GROW: u32 = 16;
const MAX_SUCCESSES_TO_GROW: u32 = 1024;

/// The wait before a retry, in two parts.
pub(super) struct Backoff {
    /// The part of the wait before a retry that applies even during shutdown.
    pub least: Duration,
    /// The rest of the wait before a retry, which is skipped during shutdown.
    pub rest: Duration,
}

impl Backoff {
    /// The wait after `failures` earlier failures in a row, and at least what the backend has
    /// `requested`.
    pub(super) fn new(failures: u32, requested: Option<Duration>) -> Self {
        let backoff = (FIRST_BACKOFF * (1 << failures.min(16))).min(MAX_BACKOFF);
        // Jitter keeps a fleet of agents from retrying all at once.
        let jitter = backoff.mul_f64(fastrand::f64() / 2.0);
        let asked = requested.map(|wait| wait.min(MAX_REQUESTED_WAIT) + jitter.min(wait / 10));
        let least = asked.unwrap_or_default().max(FIRST_BACKOFF / 2);
        Self { least, rest: (backoff - jitter).saturating_sub(least) }
    }
}

/// The largest uncompressed request to send to a backend.
///
/// The size halves when a request seems too large, and doubles after a run of successes. So a
/// passing fault is soon forgotten, and a real limit is seldom exceeded.
pub(super) struct RequestSize {
    ceiling: usize,
    bytes: usize,
    /// The requests that have been accepted at the current size.
    accepted: u32,
    /// The accepted requests after which the size doubles.
    successes_to_grow: u32,
    /// Whether the request size has just doubled, and is not yet known to work.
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

    /// Whether a request of `plain` bytes tries out a size that has just doubled.
    pub(super) fn is_trial(&self, plain: usize) -> bool {
        self.is_on_trial && plain > self.bytes / 2
    }

    pub(super) fn note_accepted(&mut self) {
        self.accepted += 1;
        if self.accepted >= self.successes_to_grow {
            if self.is_on_trial {
                self.successes_to_grow = FIRST_SUCCESSES_TO_GROW;
            }
            self.accepted = 0;
            self.is_on_trial = self.bytes < self.ceiling;
            self.bytes = self.ceiling.min(self.bytes * 2);
        }
    }

    pub(super) fn note_too_large(&mut self, plain: usize) {
        if std::mem::take(&mut self.is_on_trial) {
            self.successes_to_grow = MAX_SUCCESSES_TO_GROW.min(self.successes_to_grow * 2);
        }
        self.bytes = self.bytes.min(plain.div_ceil(2)).max(1);
        self.accepted = 0;
    }

    /// Restores the largest request size. It is called once the failures that lowered the size
    /// prove to be due to a single item, or not to be due to size at all.
    pub(super) fn reset(&mut self) {
        *self = Self::new(self.ceiling);
    }
}
