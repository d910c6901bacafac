//! The state that receivers keep across a restart or a reload.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpupipe_model::Timestamp;
use parking_lot::Mutex;

use super::recorder::Recorder;
use super::recovery::event::Event;
use crate::component::Stateful;
use crate::metrics::Meter;

/// A running receiver's state.
pub(super) struct Kept {
    /// The receiver's id.
    pub receiver: usize,
    name: String,
    state: Arc<Mutex<dyn Stateful>>,
}

#[derive(Default)]
pub(super) struct ReceiverStates {
    pub running: Vec<Kept>,
    /// The last state of each receiver, by name.
    pub saved: BTreeMap<String, Vec<u8>>,
}

impl ReceiverStates {
    /// Gives `state` what its receiver last saved, and saves its changes from now on.
    pub(super) fn keep(
        &mut self,
        receiver: usize,
        meter: &Meter,
        state: Arc<Mutex<dyn Stateful>>,
        now: Timestamp,
    ) {
        if let Some(saved) = self.saved.get(meter.name())
            && let Err(cause) = state.lock().restore(saved, now)
        {
            tracing::error!(parent: meter.span(), "starting afresh, since its state cannot be used: {cause}");
        }
        self.running.push(Kept { receiver, name: meter.name().to_owned(), state });
    }

    /// Saves the states that have changed. Returns whether any was logged.
    pub(super) fn save_changes(&mut self, mut recorder: Option<&mut Recorder>) -> bool {
        let mut is_logged = false;
        for Kept { name, state, .. } in &self.running {
            let Some(bytes) = state.lock().checkpoint() else { continue };
            if let Some(recorder) = &mut recorder {
                recorder.log(&Event::Receiver { name: name.clone() }, &bytes);
                is_logged = true;
            }
            self.saved.insert(name.clone(), bytes);
        }
        is_logged
    }
}
