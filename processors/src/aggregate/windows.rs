//! Which windows are open.

use std::time::Duration;

use gpupipe_model::Timestamp;

/// Windows are (start, end], aligned to the epoch.
pub(super) struct Windows {
    nanos: u64,
    /// The end of the last window that has closed.
    closed: Timestamp,
}

impl Windows {
    pub(super) fn new(length: Duration) -> Self {
        Self { nanos: length.as_nanos() as u64, closed: Timestamp(0) }
    }

    pub(super) fn length(&self) -> Duration {
        Duration::from_nanos(self.nanos)
    }

    #[inline]
    pub(super) fn closed(&self) -> Timestamp {
        self.closed
    }

    pub(super) fn oldest_end(&self) -> Timestamp {
        Timestamp(self.closed.0.saturating_add(self.nanos))
    }

    /// The start of the window that ends at `end`.
    #[inline]
    pub(super) fn start(&self, end: Timestamp) -> Timestamp {
        Timestamp(end.0.saturating_sub(self.nanos))
    }

    /// Closes the oldest window.
    pub(super) fn advance(&mut self) {
        self.closed = self.oldest_end();
    }

    /// Closes every window that ends by `time`.
    pub(super) fn skip_to(&mut self, time: Timestamp) {
        self.closed = self.closed.max(Timestamp(time.0 - time.0 % self.nanos));
    }

    /// The end of the open window that holds `time`.
    #[inline]
    pub(super) fn end_of(&self, time: Timestamp) -> Timestamp {
        let oldest = self.oldest_end();
        if time <= oldest { oldest } else { Timestamp(time.0.div_ceil(self.nanos) * self.nanos) }
    }
}
