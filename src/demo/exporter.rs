//! The exporter that passes the demo pipeline's output to the narrator.

use std::sync::Arc;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{Deferred, Exporter, StartError, Stop, Task};
use parking_lot::Mutex;

use super::narrator::Narrator;
use super::observations::Observations;

/// An exporter that records the demo's observations, and runs the narrator as its task.
pub(super) struct DemoExporter {
    observations: Arc<Mutex<Observations>>,
    narrator: Narrator,
}

impl DemoExporter {
    pub(super) fn new(narrator: Narrator) -> Self {
        Self { observations: Arc::default(), narrator }
    }
}

impl Exporter for DemoExporter {
    fn start(&mut self, stop: Stop) -> Result<Task, StartError> {
        let story = self.narrator.clone().tell(self.observations.clone());
        Ok(Box::pin(async move {
            stop.run_until_cancelled(story).await;
            stop.cancelled().await;
        }))
    }

    fn write(&mut self, batch: &Batch, store: &Store, _: Timestamp) -> Option<Deferred> {
        self.observations.lock().record(batch, store);
        None
    }
}
