//! Which windows are due to close, and the hold on all of them after a pause.

use std::time::Duration;

use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

use super::group::Group;

/// The time after a pause in which senders deliver their backlogs. No further window falls due in it,
/// because any backlog may have series that a group does not know yet.
#[derive(Deserialize, Serialize)]
pub(super) struct Recovery {
    /// The end of the last window that ended before service resumed.
    pub until: Timestamp,
    /// The service time before which the recovery does not end.
    pub earliest_end: Timestamp,
    /// The service time at which the recovery ends, whatever is still awaited.
    pub latest_end: Timestamp,
    /// The groups that may still await a sample from before `until`.
    pub groups: Vec<u32>,
}

/// Keeps a tick from visiting the groups that have nothing to do.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Schedule {
    /// The end of the last window that is due to close.
    pub due_until: Timestamp,
    /// The groups that may have an open window up to `due_until`.
    pub due_groups: Vec<u32>,
    /// How long service has been paused since the last tick.
    pub paused: Duration,
    pub recovery: Option<Recovery>,
    /// When unused state was last looked for.
    pub swept_at: Timestamp,
}

impl Schedule {
    pub(super) fn add_due_group(&mut self, index: u32, group: &mut Group) {
        if !std::mem::replace(&mut group.is_due, true) {
            self.due_groups.push(index);
        }
    }
}
