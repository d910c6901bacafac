//! The boundaries of the aggregation windows, and which windows are still open.

use std::time::Duration;

use gpupipe_model::Timestamp;

/// How the points of a closing window are sent.
#[derive(Clone, Copy)]
pub(super) struct Closing {
    /// The timestamp of the points: the window's end, or the present at shutdown.
    pub timestamp: Timestamp,
    /// Whether output series that have stopped get stale markers. False at shutdown.
    pub sends_stale_markers: bool,
}

/// Windows of one length, aligned to the Unix epoch. A window includes its end and not its start:
/// with 60 s windows, a sample at 120 s belongs to the window from 60 s to 120 s.
pub(super) struct Windows {
    /// The length of a window.
    nanos: u64,
    /// The end of the last window that has closed.
    closed_until: Timestamp,
}

impl Windows {
    pub(super) fn new(length: Duration) -> Self {
        Self { nanos: length.as_nanos() as u64, closed_until: Timestamp(0) }
    }

    pub(super) fn length(&self) -> Duration {
        Duration::from_nanos(self.nanos)
    }

    #[inline]
    pub(super) fn closed_until(&self) -> Timestamp {
        self.closed_until
    }

    /// The end of the oldest open window, which is the next to close.
    pub(super) fn oldest_end(&self) -> Timestamp {
        Timestamp(self.closed_until.0.saturating_add(self.nanos))
    }

    /// The start of the window that ends at `end`.
    #[inline]
    pub(super) fn start(&self, end: Timestamp) -> Timestamp {
        Timestamp(end.0.saturating_sub(self.nanos))
    }

    /// Closes the oldest window.
    pub(super) fn advance(&mut self) {
        self.closed_until = self.oldest_end();
    }

    /// Closes every window that ends by `time`.
    pub(super) fn skip_to(&mut self, time: Timestamp) {
        self.closed_until = self.closed_until.max(Timestamp(time.0 - time.0 % self.nanos));
    }

    /// The end of the window that holds `time`. If that window has closed, the end of the oldest
    /// open window.
    #[inline]
    pub(super) fn end_of(&self, time: Timestamp) -> Timestamp {
        let oldest = self.oldest_end();
        if time <= oldest { oldest } else { Timestamp(time.0.div_ceil(self.nanos) * self.nanos) }
    }
}
