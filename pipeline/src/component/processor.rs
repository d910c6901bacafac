//! The trait of components that change points on their way through a pipeline.

use std::any::Any;
use std::time::Duration;

use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::{Batch, Timestamp};

/// A step of a pipeline. A processor does no I/O and reads no clock.
///
/// Every point that a processor removes must be counted with
/// [`Meter::dropped`](crate::metrics::Meter::dropped).
///
/// After a crash, the engine [loads](Self::load) a processor's last saved state and repeats every
/// call since then. The processor must then reach the same state and output, bit for bit. So neither
/// may depend on the order of series ids or of a hash map, on a random key that is not saved, on the
/// size of the store, or on whether a series that the processor does not [hold](Self::holds) has
/// been evicted.
pub trait Processor: Any + Send {
    /// Changes, removes or adds points in `batch`. Added points must be counted with
    /// [`Meter::produced`](crate::metrics::Meter::produced).
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp);

    /// Adds to `out` the results that have become due. Called several times a second.
    fn tick(&mut self, _out: &mut Batch, _store: &mut Store, _now: Timestamp) {}

    /// Tells the processor that its pipeline has taken no input for `duration`, because gpupipe was
    /// down or refusing. That time must not count as waiting or as silence: pass it to a
    /// [`ServiceClock`](gpupipe_model::time::ServiceClock).
    fn pause(&mut self, _duration: Duration) {}

    /// Adds to `out` the results that can be given early without changing any later result. Called
    /// at a shutdown after which the next process goes on with the processor's state.
    fn suspend(&mut self, _out: &mut Batch, _store: &mut Store, _now: Timestamp) {}

    /// Adds to `out` all results that the processor still has. Called last of all, when its state is
    /// about to be discarded: at a shutdown with no `state_dir`, or when a reload removes it.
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

    /// Tells a new processor that it has missed earlier samples, because a reload has added it or
    /// its state was lost.
    fn added_by_reload(&mut self) {}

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

    /// Whether the processor's results depend on earlier input, so that its pipeline must log its
    /// input.
    fn has_state(&self) -> bool {
        false
    }

    /// Writes the processor's state.
    fn save(&self, _state: &mut StateWriter) -> Result<(), StateError> {
        Ok(())
    }

    /// Reads all that [`save`](Self::save) wrote. The processor is new, and has the same config as
    /// the one that was saved.
    fn load(&mut self, _state: &mut StateReader<'_>, _store: &mut Store) -> Result<(), StateError> {
        Ok(())
    }

    /// Reads the payload of a checkpoint of version 1, the format before snapshots. The processor is
    /// new, and its config may differ from that of the checkpoint's writer.
    fn import_checkpoint(
        &mut self,
        _payload: &[u8],
        _store: &mut Store,
        _now: Timestamp,
    ) -> Result<(), StateError> {
        Ok(())
    }

    /// Takes over the state of `old`, which is of the same type and has other keys, so that no total
    /// changes. Points that end what cannot be carried over go into `out`. The processor is new, and
    /// `old` is dropped afterwards with no [`flush`](Self::flush).
    fn inherit(
        &mut self,
        _old: &mut dyn Any,
        _out: &mut Batch,
        _store: &mut Store,
        _now: Timestamp,
    ) {
    }
}
