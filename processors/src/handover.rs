//! A processor's state, saved at a clean shutdown and restored once by the next process.
//!
//! The saved state is useless after a crash, because the process that restored it has sent later
//! results. So the checkpoint is emptied before any result goes out, and an empty checkpoint tells
//! the next process that there was a crash.

use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::Stateful;
use prost::Message;

/// Saves a processor's state of type `T` at shutdown, and offers it again after a restart.
#[derive(Default)]
pub(crate) struct Handover<T> {
    is_kept: bool,
    /// Whether the previous process ended without saving its state.
    has_crashed: bool,
    /// The state that was read from the checkpoint, until the processor takes it.
    found: Option<T>,
    /// The bytes that must be written to the checkpoint next, if any.
    due: Option<Vec<u8>>,
}

impl<T> Handover<T> {
    /// Whether state is saved at all, which needs a `state_dir`.
    pub(crate) fn is_kept(&self) -> bool {
        self.is_kept
    }

    /// Returns the restored state, once.
    pub(crate) fn take(&mut self) -> Option<T> {
        self.found.take()
    }

    /// Returns true, once, if the previous process ended without saving its state.
    pub(crate) fn take_crash(&mut self) -> bool {
        std::mem::take(&mut self.has_crashed)
    }

    /// Whether no checkpoint write is pending, so that a tick may emit results.
    pub(crate) fn is_done(&self) -> bool {
        self.due.is_none()
    }

    /// Queues `state` to be written to the checkpoint for the next process.
    pub(crate) fn leave(&mut self, state: Vec<u8>) {
        self.due = Some(state);
    }
}

impl<T: Message + Default> Stateful for Handover<T> {
    fn attach(&mut self) {
        self.is_kept = true;
        self.due = Some(Vec::new());
    }

    fn detach(&mut self) {
        self.is_kept = false;
        self.due = None;
    }

    fn restore(&mut self, state: &[u8], _: Timestamp) -> Result<(), String> {
        self.has_crashed = state.is_empty();
        if !state.is_empty() {
            self.found = Some(T::decode(state).map_err(|_| "it is another processor's")?);
            self.due = Some(Vec::new());
        }
        Ok(())
    }

    fn checkpoint(&mut self) -> Option<Vec<u8>> {
        self.due.take()
    }
}
