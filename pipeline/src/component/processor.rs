//! The trait of components that change points on their way through a pipeline.

use std::time::Duration;

use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::{Batch, Timestamp};

use super::stateful::Stateful;

/// A step of a pipeline. A processor does no I/O and reads no clock.
///
/// Every point that a processor removes must be counted with
/// [`Meter::dropped`](crate::metrics::Meter::dropped).
pub trait Processor: Send {
    /// Changes, removes or adds points in `batch`. Added points must be counted with
    /// [`Meter::produced`](crate::metrics::Meter::produced).
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp);

    /// Adds to `out` the results that have become due. Called several times a second.
    fn tick(&mut self, _out: &mut Batch, _store: &mut Store, _now: Timestamp) {}

    /// Adds to `out` the results that would be lost if the processor stopped now.
    fn flush(&mut self, _out: &mut Batch, _store: &mut Store, _now: Timestamp) {}

    /// Calls `keep` with each series whose id the processor depends on, so that no sweep of the
    /// store removes the series.
    fn holds(&self, _keep: &mut dyn FnMut(SeriesId)) {}

    /// Describes what the processor's rules would do to a new series, with a sentence for each
    /// step, for `gpupipe explain`.
    fn explain(&self, _series: SeriesView<'_>) -> Vec<String> {
        Vec::new()
    }

    /// The longest time from a sample's arrival until the processor has emitted all of its results.
    fn delay(&self) -> Duration {
        Duration::ZERO
    }

    /// Suspends or resumes the counters that the processor makes. Suspended counters are not
    /// emitted and do not keep their increases, because an earlier process may have counted the
    /// same input.
    fn withhold_totals(&mut self, _is_on: bool) {}

    /// Tells the processor that a reload has added it, so that it has missed earlier samples.
    fn added_by_reload(&mut self) {}

    /// A hash of the settings that the processor's state depends on. A reload passes the old
    /// processor's state to the changed one only if their hashes are equal.
    fn state_compatibility(&self) -> u64 {
        0
    }

    /// The time of the last full output, in which every series that the processor still makes had
    /// a point. After a reload, the old processor's series that are missing from a full output get
    /// stale markers.
    fn complete_at(&self) -> Option<Timestamp> {
        None
    }

    /// Whether the processor maps each input series to at most one output series, and reports the
    /// mapping in [`renamed`](Self::renamed). A reload then ends the output series that the new
    /// mapping no longer gives.
    fn renames(&self) -> bool {
        false
    }

    /// The output series that the processor last mapped the input `series` to.
    fn renamed(&self, _series: SeriesId) -> Option<SeriesId> {
        None
    }

    /// Returns the processor itself, if it has state to keep across a restart.
    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        None
    }
}
