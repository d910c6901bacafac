//! The events of the input log.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::store::Sweep;
use serde::{Deserialize, Serialize};

use crate::engine::recipe::PipelineRecipe;

/// What a pipeline's processors are asked to do.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(in crate::engine) enum Step {
    /// Process a batch.
    Input,
    Tick,
    /// Give early results, since the process is stopping and its state is kept.
    Suspend,
    /// Give all results, since the process is stopping and its state is not kept.
    Flush,
}

/// The start of a log record. Some events are followed by more bytes.
#[derive(Deserialize, Serialize)]
pub(in crate::engine) enum Event {
    /// The pipelines at these positions took a step. For [`Step::Input`], the batch follows.
    Run { step: Step, pipelines: Vec<usize>, now: Timestamp, store_has_room: bool },
    /// A pipeline took no input for `duration`, up to `now`.
    Pause { pipeline: usize, duration: Duration, now: Timestamp },
    /// The store was swept. The series that it evicted follow.
    Sweep { reason: Sweep, now: Timestamp },
    /// These pipelines replaced the running ones.
    Reload {
        pipelines: Vec<PipelineRecipe>,
        now: Timestamp,
        store_has_room: bool,
        max_store_bytes: usize,
    },
    /// A receiver's state changed. All of that state follows.
    Receiver { name: String },
    /// The queues durably have the output of every event up to this number.
    Queued { through: u64 },
}
