//! The part of a queue's state that its receipts watch.

use super::state::State;

/// What a receipt waits on.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Progress {
    /// The position before which points may be acknowledged.
    pub acknowledged: u64,
    /// The position from which no point will ever be written.
    pub withdrawn: Option<u64>,
    /// Whether there is something to sync or to write again, and no task that will do it.
    pub is_unattended: bool,
}

impl Progress {
    pub(super) fn of(state: &State, tasks: usize) -> Self {
        let has_work = !state.is_syncing() && (state.has_unsynced() || state.is_stuck());
        Self {
            acknowledged: state.ack_position(),
            withdrawn: state.withdrawn(),
            is_unattended: tasks == 0 && has_work,
        }
    }
}
