//! A group's open windows, as its members see them.

use gpupipe_model::Timestamp;
use gpupipe_model::time::EXPIRY;

use super::group::Group;
use super::windows::{MAX_BACKLOG, Windows};

/// What a member counts its samples into.
pub(super) struct Target<'a> {
    pub group: &'a mut Group,
    pub windows: &'a Windows,
    /// When the processor began to see samples.
    pub started_at: Timestamp,
}

impl Target<'_> {
    /// The end of the window that holds `time`, or of the oldest open window if that has closed.
    pub(super) fn open_window_end(&self, time: Timestamp) -> Timestamp {
        self.windows.containing(time.max(Timestamp(self.group.closed_until.0 + 1))).end
    }

    /// Records in the open windows that a member was missing between two times. The middle of a very
    /// long gap is left out, which bounds the number of open windows.
    pub(super) fn add_missing(&mut self, from: Timestamp, until: Timestamp) {
        let mut from = from.max(self.group.closed_until);
        let expired_at = from + EXPIRY;
        while from < until {
            if from >= expired_at {
                from = from.max(until - MAX_BACKLOG);
            }
            let window_end = self.windows.after(from).end;
            let to = until.min(window_end);
            self.group.accumulator(window_end).missing_seconds += to.since(from).as_secs_f64();
            from = to;
        }
    }
}
