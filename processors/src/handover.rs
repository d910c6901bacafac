//! State that one process leaves at shutdown, and the next takes up once.
//!
//! It is no use after a crash: the process that had it has sent later results. So the checkpoint is
//! emptied before any goes out, and an empty one tells the next process of the crash.

use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::Stateful;
use prost::Message;

#[derive(Default)]
pub(crate) struct Handover<T> {
    is_kept: bool,
    /// The last process ended without leaving its state.
    has_crashed: bool,
    /// Restored, and waiting for a store to be taken up with.
    found: Option<T>,
    /// What the checkpoint should now hold.
    due: Option<Vec<u8>>,
}

impl<T> Handover<T> {
    /// Whether there is a `state_dir`.
    pub(crate) fn is_kept(&self) -> bool {
        self.is_kept
    }

    pub(crate) fn take(&mut self) -> Option<T> {
        self.found.take()
    }

    /// True once, if the last process ended without leaving its state.
    pub(crate) fn take_crash(&mut self) -> bool {
        std::mem::take(&mut self.has_crashed)
    }

    /// Whether, in a tick, results may go out.
    pub(crate) fn is_done(&self) -> bool {
        self.due.is_none()
    }

    pub(crate) fn leave(&mut self, state: Vec<u8>) {
        self.due = Some(state);
    }
}

impl<T: Message + Default> Stateful for Handover<T> {
    fn attach(&mut self) {
        (self.is_kept, self.due) = (true, Some(Vec::new()));
    }

    fn detach(&mut self) {
        (self.is_kept, self.due) = (false, None);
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
