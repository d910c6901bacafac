//! One processor in a chain, with its checkpoint file and the records that let a reload end the
//! processor's series.

use std::path::Path;
use std::sync::Arc;

use ahash::HashSet;
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp};

use super::checkpoint::Checkpoint;
use super::staleness::StalenessTracker;
use crate::component::{Deferred, Processor, StartError};
use crate::metrics::{Counter, Meter};

/// A processor, and what the engine keeps beside the processor.
pub(super) struct Link {
    pub processor: Box<dyn Processor>,
    pub meter: Meter,
    /// Whether the processor is a [`PassThrough`] or an observer, and so is not in the config.
    pub is_internal: bool,
    produced: Counter,
    checkpoint: Option<Arc<Checkpoint>>,
    /// The series that the processor has emitted from its ticks and flushes.
    emitted: StalenessTracker,
    /// After a reload: the time of the old processor's last full output. Cleared once this
    /// processor has produced a full output.
    old_complete_at: Option<Timestamp>,
    old_outputs: Option<OldOutputs>,
}

/// How a renaming processor mapped series before a reload changed the processor.
struct OldOutputs {
    /// The old output series of each input series. An entry is removed when the input series has
    /// its first point after the reload.
    by_input: SeriesMap<SeriesId>,
    reloaded_at: Timestamp,
}

/// The first point that an input series has had since a reload.
struct FirstPoint {
    input: SeriesId,
    old_output: SeriesId,
    time: Timestamp,
}

/// A processor that changes nothing. It takes the place of a renaming processor that a reload has
/// removed, so that the renamed series still get stale markers.
struct PassThrough;

impl Processor for PassThrough {
    fn process(&mut self, _: &mut Batch, _: &mut Store, _: Timestamp) {}

    fn renames(&self) -> bool {
        true
    }

    fn renamed(&self, series: SeriesId) -> Option<SeriesId> {
        Some(series)
    }
}

impl Link {
    pub(super) fn new(processor: Box<dyn Processor>, meter: &Meter) -> Self {
        Self {
            processor,
            meter: meter.clone(),
            is_internal: false,
            produced: meter.produced(),
            checkpoint: None,
            emitted: StalenessTracker::default(),
            old_complete_at: None,
            old_outputs: None,
        }
    }

    /// Creates a [`PassThrough`] link whose stale markers are counted in `meter`.
    pub(super) fn pass_through(meter: &Meter) -> Self {
        Self::internal(Box::new(PassThrough), meter)
    }

    pub(super) fn internal(processor: Box<dyn Processor>, meter: &Meter) -> Self {
        Self { is_internal: true, ..Self::new(processor, meter) }
    }

    /// Restores a stateful processor from its checkpoint under `state_dir`, and keeps the file for
    /// later checkpoints.
    pub(super) fn restore(&mut self, state_dir: &Path) -> Result<(), StartError> {
        let meter = &self.meter;
        if let Some(state) = self.processor.stateful() {
            let file = Checkpoint::open(state_dir, Some(meter.pipeline()), meter, state)
                .map_err(|error| error.in_component(meter))?;
            self.checkpoint = Some(Arc::new(file));
        }
        Ok(())
    }

    /// Returns the blocking write of the processor's state, if a checkpoint is due.
    pub(super) fn due_checkpoint(&mut self) -> Option<Deferred> {
        self.checkpoint.as_ref()?.due_write(self.processor.stateful()?)
    }

    /// Records the output series that `old` gave for each input series. An old output series gets a
    /// stale marker if this link's processor then maps the input to a different series.
    pub(super) fn remember_outputs_of(&mut self, old: &Link, store: &Store, now: Timestamp) {
        let mut by_input = SeriesMap::default();
        for series in store.all_series() {
            let earlier = old.old_outputs.as_ref().and_then(|outputs| outputs.by_input.get(series));
            if let Some(output) = earlier.or_else(|| old.processor.renamed(series)) {
                by_input.insert(series, output);
            }
        }
        self.old_outputs = Some(OldOutputs { by_input, reloaded_at: now });
    }

    /// Puts a batch through the processor. After a reload, also adds stale markers for the output
    /// series that the processor no longer gives.
    #[inline]
    pub(super) fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        let _span = self.meter.span().enter();
        let Some(old_outputs) = &mut self.old_outputs else {
            return self.processor.process(batch, store, now);
        };
        let mut first_points = Vec::new();
        for point in batch.iter() {
            if let Some(old_output) = old_outputs.by_input.get(point.series) {
                old_outputs.by_input.remove(point.series);
                first_points.push(FirstPoint { input: point.series, old_output, time: point.time });
            }
        }
        self.processor.process(batch, store, now);
        if first_points.is_empty() {
            return;
        }
        let mut in_batch: HashSet<_> = batch.series().iter().copied().collect();
        let before = batch.len();
        for FirstPoint { input, old_output, time } in first_points {
            let has_ended =
                self.processor.renamed(input) != Some(old_output) && store.contains(old_output);
            if has_ended && in_batch.insert(old_output) {
                batch.push(Point::stale(old_output, time));
            }
        }
        // Stale markers go first, so that an ended series frees its slot in a budget before the
        // series that replaces it arrives.
        let markers = batch.len() - before;
        batch.rotate(markers);
        self.produced.add(markers as u64);
    }

    /// Counts and tracks the points that this link has added to `out`, from row `first_row` on.
    fn record_output(&mut self, out: &Batch, first_row: usize) {
        self.produced.add((out.len() - first_row) as u64);
        self.emitted.record((first_row..out.len()).map(|row| out.get(row)));
    }

    /// Adds to `out` a stale marker for each emitted series with no point since `silent_since`.
    fn end_series(
        &mut self,
        silent_since: Timestamp,
        out: &mut Batch,
        store: &Store,
        now: Timestamp,
    ) {
        let first_row = out.len();
        self.emitted.emit_stale_markers(silent_since, out, store, now);
        self.record_output(out, first_row);
    }

    /// Adds the processor's due results to `out`. The first full output after a reload is followed
    /// by stale markers for the series that only the old processor made.
    pub(super) fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        if self.checkpoint.as_ref().is_some_and(|file| file.is_writing()) {
            return;
        }
        let first_row = out.len();
        self.meter.span().in_scope(|| self.processor.tick(out, store, now));
        self.record_output(out, first_row);
        if let Some(complete_at) = self.processor.complete_at()
            && self.old_complete_at.is_some_and(|old| complete_at > old)
        {
            self.old_complete_at = None;
            self.end_series(complete_at, out, store, complete_at);
        }
    }

    pub(super) fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        let first_row = out.len();
        self.meter.span().in_scope(|| self.processor.flush(out, store, now));
        self.record_output(out, first_row);
    }

    pub(super) fn sweep(&mut self, store: &Store, now: Timestamp) {
        self.emitted.sweep(store, now);
        self.old_outputs.take_if(|outputs| now.since(outputs.reloaded_at) > LOOKBACK);
    }

    /// Flushes `old` into `out`, and gives its state to this link's processor. The state passes as
    /// it would through a restart, but in memory.
    pub(super) fn inherit_state(
        &mut self,
        mut old: Link,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        if let Some(stateful) = old.processor.stateful() {
            stateful.attach();
        }
        old.flush(out, store, now);
        let state = old.processor.stateful().and_then(|stateful| stateful.checkpoint());
        if let Some(stateful) = self.processor.stateful() {
            if let Err(cause) = stateful.restore(&state.unwrap_or_default(), now) {
                let span = self.meter.span();
                tracing::error!(parent: span, "starting afresh: {cause}");
            }
            if old.checkpoint.is_some() {
                stateful.attach();
            } else {
                // Restoring can make a checkpoint due. With no checkpoint file the engine would
                // never ask for that checkpoint, so it is taken and discarded here.
                stateful.checkpoint();
            }
        }
        if self.processor.renames() {
            self.remember_outputs_of(&old, store, now);
        }
        self.old_complete_at = old.processor.complete_at();
        self.checkpoint = old.checkpoint;
        self.emitted = old.emitted;
    }

    /// Flushes a processor that a reload has removed, and ends all of its series. Returns the write
    /// of the processor's last checkpoint.
    pub(super) fn remove(
        &mut self,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) -> Option<Deferred> {
        if let Some(stateful) = self.processor.stateful() {
            stateful.detach();
        }
        self.flush(out, store, now);
        self.end_series(Timestamp(u64::MAX), out, store, now);
        self.due_checkpoint()
    }
}
