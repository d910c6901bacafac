//! One processor in a chain, with the records that let a reload end the processor's series.

use std::sync::Arc;

use ahash::HashSet;
use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::recipe::{LinkRecipe, Recipe};
use super::staleness::StalenessTracker;
use crate::component::Processor;
use crate::metrics::{Counter, Meter};

/// A processor, and what the engine keeps beside the processor.
pub(super) struct Link {
    pub processor: Box<dyn Processor>,
    pub meter: Meter,
    pub kind: LinkKind,
    produced: Counter,
    records: Records,
}

/// Why a processor is in a chain.
#[derive(Clone, PartialEq)]
pub(super) enum LinkKind {
    /// The processor is in the config. It has no recipe in a chain that no engine runs.
    Configured(Option<Arc<Recipe>>),
    /// The processor is a [`PassThrough`].
    Placeholder,
    /// The processor only reads points, and is neither saved nor replayed.
    Observer,
}

/// What the engine remembers about a processor's output.
#[derive(Default, Deserialize, Serialize)]
struct Records {
    /// The series that the processor has emitted from its ticks and flushes.
    emitted: StalenessTracker,
    /// After a reload: the time of the old processor's last full output. Cleared once this
    /// processor has produced a full output.
    old_complete_at: Option<Timestamp>,
    old_outputs: Option<OldOutputs>,
}

/// How a renaming processor mapped series before a reload changed the processor.
#[derive(Deserialize, Serialize)]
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
    pub(super) fn new(processor: Box<dyn Processor>, meter: &Meter, kind: LinkKind) -> Self {
        Self {
            processor,
            meter: meter.clone(),
            kind,
            produced: meter.produced(),
            records: Records::default(),
        }
    }

    /// Creates a [`PassThrough`] link whose stale markers are counted in `meter`.
    pub(super) fn pass_through(meter: &Meter) -> Self {
        Self::new(Box::new(PassThrough), meter, LinkKind::Placeholder)
    }

    pub(super) fn is_configured(&self) -> bool {
        matches!(self.kind, LinkKind::Configured(_))
    }

    /// The recipe of a processor from the config.
    pub(super) fn recipe(&self) -> Option<&Arc<Recipe>> {
        match &self.kind {
            LinkKind::Configured(recipe) => recipe.as_ref(),
            LinkKind::Placeholder | LinkKind::Observer => None,
        }
    }

    /// Whether this link's processor has the name and the type of `old`'s.
    pub(super) fn succeeds(&self, old: &Link) -> bool {
        let is_same_type =
            self.recipe().zip(old.recipe()).is_some_and(|(new, old)| new.kind == old.kind);
        is_same_type && self.meter.name() == old.meter.name()
    }

    /// Describes the link for a snapshot or the log.
    pub(super) fn describe(&self) -> LinkRecipe {
        LinkRecipe {
            name: self.meter.name().to_owned(),
            recipe: self.recipe().cloned(),
            has_state: self.processor.has_state(),
        }
    }

    /// Writes the link's records, and the processor's state if `with_processor`.
    pub(super) fn save(
        &self,
        state: &mut StateWriter,
        with_processor: bool,
    ) -> Result<(), StateError> {
        state.write(&(&self.records, with_processor))?;
        if with_processor { self.processor.save(state) } else { Ok(()) }
    }

    pub(super) fn load(
        &mut self,
        state: &mut StateReader<'_>,
        store: &mut Store,
    ) -> Result<(), StateError> {
        let with_processor;
        (self.records, with_processor) = state.read()?;
        if with_processor { self.processor.load(state, store) } else { Ok(()) }
    }

    /// Records the output series that `old` gave for each input series. An old output series gets a
    /// stale marker if this link's processor then maps the input to a different series.
    pub(super) fn remember_outputs_of(&mut self, old: &Link, store: &Store, now: Timestamp) {
        let mut by_input = SeriesMap::default();
        for series in store.all_series() {
            let earlier =
                old.records.old_outputs.as_ref().and_then(|outputs| outputs.by_input.get(series));
            if let Some(output) = earlier.or_else(|| old.processor.renamed(series)) {
                by_input.insert(series, output);
            }
        }
        self.records.old_outputs = Some(OldOutputs { by_input, reloaded_at: now });
    }

    /// Puts a batch through the processor. After a reload, also adds stale markers for the output
    /// series that the processor no longer gives.
    #[inline]
    pub(super) fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        let _span = self.meter.span().enter();
        let Some(old_outputs) = &mut self.records.old_outputs else {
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
        self.records.emitted.record((first_row..out.len()).map(|row| out.get(row)));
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
        self.records.emitted.emit_stale_markers(silent_since, out, store, now);
        self.record_output(out, first_row);
    }

    /// Adds the processor's due results to `out`. The first full output after a reload is followed
    /// by stale markers for the series that only the old processor made.
    pub(super) fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        let first_row = out.len();
        self.meter.span().in_scope(|| self.processor.tick(out, store, now));
        self.record_output(out, first_row);
        if let Some(complete_at) = self.processor.complete_at()
            && self.records.old_complete_at.is_some_and(|old| complete_at > old)
        {
            self.records.old_complete_at = None;
            self.end_series(complete_at, out, store, complete_at);
        }
    }

    pub(super) fn suspend(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        let first_row = out.len();
        self.meter.span().in_scope(|| self.processor.suspend(out, store, now));
        self.record_output(out, first_row);
    }

    pub(super) fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        let first_row = out.len();
        self.meter.span().in_scope(|| self.processor.flush(out, store, now));
        self.record_output(out, first_row);
    }

    pub(super) fn sweep(&mut self, store: &Store, now: Timestamp) {
        self.records.emitted.sweep(store, now);
        self.records.old_outputs.take_if(|outputs| now.since(outputs.reloaded_at) > LOOKBACK);
    }

    /// Gives the state of `old`, whose keys a reload has changed, to this link's processor.
    pub(super) fn inherit(
        &mut self,
        mut old: Link,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        if self.processor.renames() {
            self.remember_outputs_of(&old, store, now);
        }
        self.records.old_complete_at = old.processor.complete_at();
        self.records.emitted = old.records.emitted;
        let first_row = out.len();
        self.meter.span().in_scope(|| self.processor.inherit(&mut *old.processor, out, store, now));
        self.record_output(out, first_row);
    }

    /// Flushes a processor that a reload has removed, and ends all of its series.
    pub(super) fn remove(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.flush(out, store, now);
        self.end_series(Timestamp(u64::MAX), out, store, now);
    }
}
