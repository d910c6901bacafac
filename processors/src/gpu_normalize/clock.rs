//! The clocks by which `gpu_normalize` judges a sample's timestamp and its own waits.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::time::ServiceClock;

/// A point that is at least this old when it arrives is taken to be part of a sender's backlog.
const BACKLOG_AGE: Duration = Duration::from_secs(30);

/// The circumstances of one call of the processor.
#[derive(Clone, Copy)]
pub(super) struct Now {
    /// gpupipe's clock, with which samples' timestamps are compared.
    pub wall: Timestamp,
    /// The service time, in which all waits and expiries are measured.
    pub served: Timestamp,
    /// Whether the call brings a batch that holds only entire pages.
    pub is_whole: bool,
}

impl Now {
    pub(super) fn on(clock: ServiceClock, wall: Timestamp) -> Self {
        Self { wall, served: clock.at(wall), is_whole: false }
    }

    /// Whether a point of `time` is old enough to be part of a sender's backlog.
    pub(super) fn is_old(self, time: Timestamp) -> bool {
        self.wall.since(time) >= BACKLOG_AGE
    }
}
