//! The boundaries of the aggregation windows.

use std::time::Duration;

use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

/// The age of the oldest window that a group gives at its start, or at the end of a long silence.
/// Prometheus refuses much older samples.
pub(super) const MAX_BACKLOG: Duration = Duration::from_secs(65 * 60);
/// How long the windows from before a change of length are remembered.
const HISTORY: Duration = Duration::from_secs(24 * 3600);

/// A span of time that includes its end and not its start.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Window {
    pub(super) fn length(self) -> Duration {
        self.end.since(self.start)
    }
}

/// A span of time whose windows have one length. It starts where the one before it ends.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct Era {
    until: Timestamp,
    window_nanos: u64,
}

/// Windows that are aligned to the Unix epoch. With 60 s windows, a sample at 120 s belongs to the
/// window from 60 s to 120 s.
#[derive(Deserialize, Serialize)]
pub(super) struct Windows {
    window_nanos: u64,
    /// The eras before the length was last changed, oldest first.
    earlier: Vec<Era>,
}

impl Windows {
    pub(super) fn new(length: Duration) -> Self {
        Self { window_nanos: length.as_nanos() as u64, earlier: Vec::new() }
    }

    pub(super) fn length(&self) -> Duration {
        Duration::from_nanos(self.window_nanos)
    }

    /// The era that holds `time`, and its start.
    fn era(&self, time: Timestamp) -> (Timestamp, Era) {
        let mut start = Timestamp(0);
        for &era in &self.earlier {
            if time <= era.until {
                return (start, era);
            }
            start = era.until;
        }
        (start, Era { until: Timestamp(u64::MAX), window_nanos: self.window_nanos })
    }

    /// The window that holds `time`.
    pub(super) fn containing(&self, time: Timestamp) -> Window {
        let (era_start, Era { until, window_nanos }) = self.era(time);
        let end = time.0.div_ceil(window_nanos).saturating_mul(window_nanos);
        Window {
            start: Timestamp(end.saturating_sub(window_nanos)).max(era_start),
            end: Timestamp(end).min(until),
        }
    }

    /// The first window that ends after `time`.
    pub(super) fn after(&self, time: Timestamp) -> Window {
        self.containing(Timestamp(time.0.saturating_add(1)))
    }

    /// The last end of a window at or before `time`.
    pub(super) fn floor(&self, time: Timestamp) -> Timestamp {
        self.after(time).start
    }

    /// Changes the length of the windows after `time`. The window that is open then keeps its start,
    /// and gets the first end of the new length. Earlier windows stay as they are.
    pub(super) fn change_length(&mut self, length: Duration, time: Timestamp) {
        let start = self.after(time).start;
        let (_, before) = self.era(start);
        let end = Self::new(length).after(time).end;
        self.earlier.retain(|era| era.until < start && time.since(era.until) < HISTORY);
        self.earlier.push(Era { until: start, ..before });
        self.earlier.push(Era { until: end, window_nanos: u64::MAX });
        self.window_nanos = length.as_nanos() as u64;
    }
}
