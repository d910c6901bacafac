//! The intake stage as a processor.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::Processor;

pub(super) struct Intake;

impl Processor for Intake {
    fn process(&mut self, _batch: &mut Batch, _store: &mut Store, _now: Timestamp) {}

    fn has_state(&self) -> bool {
        true
    }
}
