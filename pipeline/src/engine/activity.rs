//! Measures the time in which a pipeline took no input, because gpupipe was down or refusing.

use std::time::Duration;

use gpupipe_model::Timestamp;

/// The longest time between two steps of a pipeline that is served. Ticks come several times a second,
/// so a longer gap means that the process was frozen, or that the clock has jumped.
const MAX_GAP: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default)]
pub(super) struct Activity {
    /// When the pipeline last took a step. 0 before its first.
    pub active_at: Timestamp,
    /// Whether the pipeline has refused input since its last step.
    pub has_refused: bool,
}

impl Activity {
    /// Returns how long the pipeline was paused before the step that it takes `now`, if it was.
    pub(super) fn resume(&mut self, now: Timestamp) -> Option<Duration> {
        let has_refused = std::mem::take(&mut self.has_refused);
        let gap = now.since(self.active_at);
        let was_paused = self.active_at != Timestamp(0) && (has_refused || gap > MAX_GAP);
        was_paused.then_some(gap)
    }
}
